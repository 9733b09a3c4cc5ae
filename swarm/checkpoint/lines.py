"""JSON-lines files that a crash may tear and a resume may cut back."""

from pathlib import Path

import msgspec
from msgspec import Struct


class _Line(Struct):
    version: int


class Lines:
    """A JSON-lines file whose lines carry a rising version."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def append(self, line: object) -> None:
        with self._path.open("ab") as file:
            file.write(msgspec.json.encode(line) + b"\n")

    def rewind(self, version: int) -> int:
        """Drop what a crash undid or tore. Returns the last version that is left."""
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

    def last(self) -> bytes | None:
        if not self._path.exists():
            return None
        with self._path.open("rb") as file:
            file.seek(max(0, self._path.stat().st_size - 4096))
            return next((raw for raw in reversed(file.readlines()) if _version(raw) is not None), None)


def _version(raw: bytes) -> int | None:
    try:
        return msgspec.json.decode(raw, type=_Line).version if raw.endswith(b"\n") else None
    except (msgspec.MsgspecError, UnicodeDecodeError):
        return None
