"""A data file's bytes, decompressed if it is gzip or zstd."""

import gzip
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import BufferedReader, RawIOBase
from pathlib import Path
from typing import Any

from swarm import extras
from swarm.data.sources import kind_of
from swarm.errors import UsageError

Advance = Callable[[int], object]

# Parallel zstd begins with a frame that holds no data.
_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b\x08)|(?P<zstd>\(\xb5/\xfd|[P-_]\*M\x18)"
    rb"|(?P<xz>\xfd7zXZ)|(?P<bzip2>BZh\d1AY&SY)|(?P<zip>PK\x03\x04)"
)
_MAGIC_BYTES = 10
_BUFFER = 2**16


class _Counted(RawIOBase):
    def __init__(self, file: Any, advance: Advance) -> None:
        self._file, self._advance = file, advance

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count: int = self._file.readinto(buffer)
        self._advance(count)
        return count


def is_compressed(path: Path) -> bool:
    with _reading(path), path.open("rb") as file:
        return _compression(path, file.read(_MAGIC_BYTES)) is not None


def _compression(path: Path, start: bytes) -> str | None:
    """By content, since browsers unpack files without renaming them. Token ids may look like any format, though."""
    found = _MAGIC.match(start)
    if not found or path.suffix.lower() == ".bin":
        return None
    return found.lastgroup if kind_of(path) != "tokens" or found.lastgroup in ("gzip", "zstd") else None


@contextmanager
def opened(path: Path, advance: Advance = lambda count: None) -> Iterator["BufferedReader[Any]"]:
    """`advance` hears of every byte that is read from the disk."""
    with _reading(path), path.open("rb", buffering=0) as raw:
        file = BufferedReader(_Counted(raw, advance), _BUFFER)
        match _compression(path, file.peek(_MAGIC_BYTES)):
            case None:
                yield file
                return
            case "gzip":
                stream = gzip.GzipFile(fileobj=file)
            case "zstd":
                stream = extras.need("pyarrow", f"reading {path}").CompressedInputStream(file, "zstd")
            case other:
                raise UsageError(f"{path} is packed with {other}, and only gzip and zstd are read: unpack it first")
        with stream:
            yield BufferedReader(_Counted(stream, lambda count: None), _BUFFER)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error) as error:
        if cause := getattr(error, "strerror", None):  # the system's errors have one, and the decompressors' do not
            raise UsageError(f"cannot read {path}: {cause}") from None
        raise UsageError(f"{path} is cut short or damaged: {error}") from None
