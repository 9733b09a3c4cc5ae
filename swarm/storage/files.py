"""Atomic and durable writes, reads with plain errors, and JSON-lines logs that survive a crash."""

import errno
import os
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import xxhash
from msgspec import Struct

from swarm.errors import UsageError

T = TypeVar("T")

FORMAT_VERSION = 2
_TAIL_BYTES = 2**18
_RENAME_WAITS_S = (0.01, 0.05, 0.2, 0.5, 1.0, 2.0) if sys.platform == "win32" else ()

# How a recipe describes its model. It is stored with a run and its weights, and only the recipe reads it.
StoredRecipe = dict[str, Any] | None


def write_bytes(path: Path, content: bytes, private: bool = False) -> None:
    temporary, mode = temporary_path(path), 0o600 if private else 0o666
    temporary.unlink(missing_ok=True)
    try:
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content)
        publish(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def write_json(path: Path, value: Struct | Mapping[str, object], private: bool = False) -> None:
    write_bytes(path, msgspec.json.format(msgspec.json.encode(value)) + b"\n", private)


def temporary_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.draft")


def publish(temporary: Path, path: Path) -> None:
    """Rename a finished file or folder into place, so that a crash leaves either the old one or the new."""
    sync(temporary)
    rename(temporary, path)
    sync(path.parent)


def rename(old: Path, new: Path) -> None:
    """Retries on Windows, which refuses while a reader or a virus scanner has either path, or a file in it, open."""
    for wait_s in _RENAME_WAITS_S:
        with suppress(PermissionError):
            old.replace(new)
            return
        time.sleep(wait_s)
    old.replace(new)


def sync(path: Path) -> None:
    if path.is_dir() and os.name == "nt":  # Windows cannot open a directory
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        sync_descriptor(descriptor)
    except OSError as error:
        # Some network and FUSE file systems cannot sync a directory. A file that cannot be synced is still an error.
        if not (path.is_dir() and error.errno in (errno.EINVAL, errno.ENOTSUP)):
            raise
    finally:
        os.close(descriptor)


def sync_within(folder: Path) -> None:
    for entry in (*folder.rglob("*"), folder):
        sync(entry)


def sync_descriptor(descriptor: int) -> None:
    if sys.platform == "darwin":  # there, fsync stops at the drive's cache
        import fcntl

        with suppress(OSError):  # a network file system may not have this
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


class NewerFormatError(UsageError):
    def __init__(self, path: Path, found: int) -> None:
        super().__init__(f"{path} has format {found} and this swarm reads up to {FORMAT_VERSION}: upgrade swarm")


class _Versioned(Struct):
    format_version: int


def read_json(path: Path, kind: type[T], versioned: bool = False) -> T:
    try:
        content = path.read_bytes()
        if versioned and (found := msgspec.json.decode(content, type=_Versioned).format_version) > FORMAT_VERSION:
            raise NewerFormatError(path, found)
        return msgspec.json.decode(content, type=kind)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except (msgspec.MsgspecError, UnicodeDecodeError) as error:
        raise UsageError(f"{path} is damaged: {error}") from None


def file_digest(path: Path) -> str:
    hasher = xxhash.xxh3_64()
    with path.open("rb") as file:
        while chunk := file.read(2**20):
            hasher.update(chunk)
    return hasher.hexdigest()


class JsonLines:
    """A JSON-lines file whose lines carry a rising version. A crash may leave its last line incomplete."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def append(self, line: object) -> None:
        """A full disk may take part of the line. That is removed, or it would spoil the next line too."""
        end = self._path.stat().st_size if self._path.exists() else 0
        try:
            with self._path.open("ab") as file:
                file.write(msgspec.json.encode(line) + b"\n")
        except OSError:
            with suppress(OSError):
                os.truncate(self._path, end)
            raise

    def rewind(self, version: int) -> int:
        """Drop the lines after `version`, and an incomplete last line. Returns the last version that is left."""
        if not self._path.exists():
            return 0
        last = end = 0
        with self._path.open("r+b") as file:
            for raw in file:
                found = _version(raw)
                if found is not None and found > version:
                    break
                if found is not None:
                    last, end = found, file.tell()
            file.truncate(end)
        return last

    def at(self, version: int) -> bytes | None:
        if not self._path.exists():
            return None
        with self._path.open("rb") as file:
            return next((raw for raw in file if _version(raw) == version), None)

    def tail(self) -> list[bytes]:
        """The whole lines near the file's end, oldest first. There is at least one, if the file has any."""
        size, length = self._path.stat().st_size if self._path.exists() else 0, _TAIL_BYTES
        while size:
            with self._path.open("rb") as file:
                file.seek(max(0, size - length))
                lines = [raw for raw in file if _version(raw) is not None]
            if lines or length >= size:
                return lines
            length *= 2
        return []


class _Line(Struct):
    version: int


def _version(raw: bytes) -> int | None:
    try:
        return msgspec.json.decode(raw, type=_Line).version if raw.endswith(b"\n") else None
    except (msgspec.MsgspecError, UnicodeDecodeError):
        return None
