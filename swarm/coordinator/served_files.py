"""Answers a worker's Fetch from a file on disk, of which only the pieces under way are ever in memory."""

import logging
from dataclasses import dataclass
from pathlib import Path

from swarm.bus.channel import Source
from swarm.bus.messages import FilePiece
from swarm.coordinator.core.events import SendFile

log = logging.getLogger(__name__)


def file_piece(path: Path | None, asked: SendFile) -> tuple[FilePiece, Source]:
    if path is not None:
        try:
            with path.open("rb") as file:
                total = file.seek(0, 2)
            stop = total if asked.size is None else min(total, asked.offset + asked.size)
            return FilePiece(asked.file, asked.offset, total), _Span(path, asked.offset, max(0, stop - asked.offset))
        except OSError as error:
            log.warning("a worker needs %s, which cannot be read: %s", path, error.strerror)
    return FilePiece(asked.file, asked.offset, None), b""


@dataclass(frozen=True)
class _Span:
    """It is read, not memory-mapped: a mapped file that is cut short, or whose disk is unplugged, kills the process."""

    path: Path
    offset: int
    size: int

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, span: slice) -> bytes:
        """What has become unreadable is sent as zeros. The worker finds that by the digest, and the run goes on."""
        start, stop, _ = span.indices(self.size)
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset + start)
                return file.read(stop - start).ljust(stop - start, b"\0")
        except OSError:
            return bytes(stop - start)
