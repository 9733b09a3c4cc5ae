"""Writing so that a crash leaves either the old or the new, and reading with plain errors."""

import errno
import os
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec
import xxhash

from swarm.errors import UsageError

FORMAT_VERSION = 1
_RENAME_WAITS_S = (0.01, 0.05, 0.2, 0.5, 1.0, 2.0) if sys.platform == "win32" else ()

T = TypeVar("T")


class _Versioned(msgspec.Struct):
    format_version: int


class NewerFormatError(UsageError):
    def __init__(self, path: Path, found: int) -> None:
        super().__init__(f"{path} has format {found} and this swarm reads up to {FORMAT_VERSION}: upgrade swarm")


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


def rename(old: Path, new: Path) -> None:
    """Windows refuses while either is open, or a file in it is. A reader or a virus scanner soon lets go."""
    for wait_s in _RENAME_WAITS_S:
        with suppress(PermissionError):
            old.replace(new)
            return
        time.sleep(wait_s)
    old.replace(new)


def publish(draft: Path, path: Path) -> None:
    sync(draft)
    rename(draft, path)
    sync(path.parent)


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.draft")


def write_bytes(path: Path, content: bytes, private: bool = False) -> None:
    draft = draft_of(path)
    draft.unlink(missing_ok=True)
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600 if private else 0o666)) as file:
            file.write(content)
        publish(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, value: msgspec.Struct | Mapping[str, object], private: bool = False) -> None:
    write_bytes(path, msgspec.json.format(msgspec.json.encode(value)) + b"\n", private)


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
        while piece := file.read(2**20):
            hasher.update(piece)
    return hasher.hexdigest()
