"""Delta mode's write-ahead log: every commit since the oldest checkpoint, synced to disk before workers get it.

`from_V.bin` holds the commits after version V. It opens with MAGIC and the format version; then each entry is two
lengths and a checksum, a MessagePack header, and the commit's payload.
"""

import logging
import os
import re
import struct
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import msgspec
import xxhash
from msgspec import Struct

from swarm.bus.messages import Payload, Ranges
from swarm.codec import Codec, CodecSpec, Layout
from swarm.errors import SwarmError
from swarm.events import CommitEvent
from swarm.storage import files
from swarm.storage.credits import Credits

if TYPE_CHECKING:  # it imports torch, which `swarm status` must not wait for
    from swarm.sync.replica import Replica

log = logging.getLogger(__name__)

MAGIC = b"SWRMJRNL"
_FILE_HEADER = struct.Struct("<8sI")
_FRAME = struct.Struct("<IQ8s")


class Entry(Struct, frozen=True):
    progress: CommitEvent
    positions: Ranges
    codec: str
    split: int  # where the encoded weights end in the payload, and the buffers begin
    parent: bytes  # the digest of the replica before the commit
    digest: bytes  # the digest after it
    credits: Credits = Credits()  # the new totals of the round's workers, and of their invitations


class Journal:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: BinaryIO | None = None

    def append(self, entry: Entry, payload: Payload) -> None:
        header = msgspec.msgpack.encode(entry)
        try:
            file = self._file = self._file or self._create(entry.progress.version - 1)
            file.writelines((_FRAME.pack(len(header), len(payload), _checksum(header, payload)), header, payload))
            file.flush()
            files.sync_descriptor(file.fileno())
        except OSError as error:
            raise SwarmError(
                f"cannot write the journal in {self._folder}: {error.strerror}; fix that and start again to resume"
            ) from None

    def close(self) -> None:
        """The next entry starts a new file."""
        file, self._file = self._file, None
        if file:
            try:
                file.close()
            except OSError:  # all that is lost is the rest of an entry whose `append` has failed already
                log.debug("dropped an unwritten journal entry")

    def replay(self, version: int, replica: "Replica", layout: Layout) -> Iterator[tuple[Entry, bytes]]:
        """Apply the entries after `version` to its replica, yielding each when it is applied."""
        digest = replica.digest()
        for entry, payload in self.entries_after(version):
            if entry.parent != digest:
                log.warning("the journal does not continue version %d", entry.progress.version - 1)
                return
            replica.apply(Codec(CodecSpec.parse(entry.codec), layout), payload, entry.split)
            if (digest := replica.digest()) != entry.digest:
                raise SwarmError(f"replaying the journal gave other weights at version {entry.progress.version}")
            yield entry, payload

    def entries_after(self, version: int, with_payloads: bool = True) -> Iterator[tuple[Entry, bytes]]:
        """The consecutive entries from `version + 1` on. Without their payloads it is quick, and checks nothing."""
        segments = self._segments()
        starts = list(segments)
        for start, next_start in zip(starts, [*starts[1:], None], strict=False):
            if next_start is not None and next_start <= version:
                continue
            for entry, payload in _read(segments[start], with_payloads):
                if next_start is not None and entry.progress.version > next_start:
                    break  # a restart went on from an earlier version, in the next file
                if entry.progress.version > version + 1:
                    return
                if entry.progress.version == version + 1:
                    version += 1
                    yield entry, payload

    def drop_after(self, version: int) -> None:
        """Remove files that a restart at `version` cannot reach, so that they never mix with its own."""
        for start, path in self._segments().items():
            if start > version:
                log.warning("removing %s: the commits before it are missing", path)
                path.unlink()

    def drop_before(self, version: int) -> None:
        for (_, path), (next_start, _) in pairwise(self._segments().items()):
            if next_start <= version:
                path.unlink()

    def _segments(self) -> dict[int, Path]:
        found = ((re.fullmatch(r"from_(\d+)\.bin", path.name), path) for path in self._folder.glob("from_*.bin"))
        return dict(sorted((int(match[1]), path) for match, path in found if match))

    def _create(self, version: int) -> BinaryIO:
        self._folder.mkdir(exist_ok=True)
        files.sync(self._folder.parent)
        path = self._folder / f"from_{version}.bin"
        files.write_bytes(path, _FILE_HEADER.pack(MAGIC, files.FORMAT_VERSION))
        return path.open("ab")


def _checksum(header: bytes, payload: Payload) -> bytes:
    hasher = xxhash.xxh3_64(header)
    hasher.update(payload)
    return hasher.digest()


def _read(path: Path, with_payloads: bool) -> Iterator[tuple[Entry, bytes]]:
    size = path.stat().st_size
    with path.open("rb") as file:
        magic, format_version = _FILE_HEADER.unpack(file.read(_FILE_HEADER.size).ljust(_FILE_HEADER.size))
        if magic != MAGIC:
            log.warning("%s is not a journal", path)
            return
        if format_version > files.FORMAT_VERSION:
            raise files.NewerFormatError(path, format_version)
        while len(frame := file.read(_FRAME.size)) == _FRAME.size:
            header_size, payload_size, checksum = _FRAME.unpack(frame)
            if file.tell() + header_size + payload_size > size:
                return  # cut short by a crash, so no worker has received it
            header, payload = file.read(header_size), file.read(payload_size * with_payloads)
            file.seek(payload_size - len(payload), os.SEEK_CUR)
            if with_payloads and _checksum(header, payload) != checksum:
                log.warning("%s is damaged before byte %d; the commits from there on are lost", path, file.tell())
                return
            yield msgspec.msgpack.decode(header, type=Entry), payload
