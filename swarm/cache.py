"""The cache of tokens and frozen weights: its size limit, and eviction of the entries that were used longest ago.

A process pins each entry that it uses, by holding the lock of a file in `pins/`. The system releases that lock when the
process ends, however it ends, so a pin never outlives its run.
"""

import logging
import os
import re
import secrets
import shutil
import weakref
from contextlib import suppress
from pathlib import Path

import filelock

from swarm import host
from swarm.errors import UsageError

log = logging.getLogger(__name__)

LIMIT_VARIABLE = "SWARM_CACHE_LIMIT"
_DEFAULT_LIMIT = "50GB"
_UNITS = {"m": 10**6, "g": 10**9, "t": 10**12, "mi": 2**20, "gi": 2**30, "ti": 2**40}
# The cache may have been pointed at a folder with the user's own files in it, so only these names are ever evicted.
_ENTRIES = {"data": r"[0-9a-f]{16}-[0-9a-f]{16}", "frozen": r"([0-9a-f]{16}|[0-9a-f]{64})\.safetensors(\.part)?"}


class Pin:
    """Keeps an entry, which need not exist yet, from eviction until `release`, or until nothing refers to the pin."""

    def __init__(self, entry: Path) -> None:
        """Raises OSError if the cache cannot be written."""
        with _eviction_lock():
            lock = filelock.FileLock(_pins() / f"{_key(entry)}.{secrets.token_hex(8)}", thread_local=False)
            lock.acquire()
        _mark_as_used(entry)
        self._release = weakref.finalize(self, _release, lock, entry)

    def release(self) -> None:
        self._release()


def limit() -> float:
    """In bytes."""
    given = os.environ.get(LIMIT_VARIABLE, "").strip() or _DEFAULT_LIMIT
    if given == "0":
        return 0
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([mgt]i?)b?", given.lower())):
        raise UsageError(f"{LIMIT_VARIABLE} cannot be {given!r:.100}: give a size with its unit, such as 20GB or 500MB")
    return float(match[1]) * _UNITS[match[2]]


def evict(incoming_bytes: int = 0) -> None:
    """Brings the cache within its limit, with room for so many more bytes, as far as its pinned entries allow."""
    room = limit() - incoming_bytes
    with suppress(OSError), _eviction_lock():
        entries = sorted(_entries())
        total, pinned = sum(size for _, size, _ in entries), _pinned_keys()
        for _, size, entry in entries:
            if total > room and _key(entry) not in pinned:
                with suppress(OSError):  # on Windows, while another program has it open
                    shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
                    total -= size
                    log.info("removed %s from the cache, which is past its limit (%s)", entry, LIMIT_VARIABLE)


def _entries() -> list[tuple[int, int, Path]]:
    """The time of each entry's last use, its bytes and its path."""
    found = []
    for kind, pattern in _ENTRIES.items():
        for entry in (each for each in host.cache_folder(kind).glob("*") if re.fullmatch(pattern, each.name)):
            with suppress(OSError):  # its owner has just renamed or replaced it
                size = sum(file.stat().st_size for file in (entry.iterdir() if entry.is_dir() else [entry]))
                found.append((entry.stat().st_mtime_ns, size, entry))
    return found


def _pinned_keys() -> set[str]:
    """This also removes the pins that killed processes have left."""
    keys = set()
    for pin in (each for each in _pins().iterdir() if re.fullmatch(r"[0-9a-f-]+\.[0-9a-f]{16}", each.name)):
        try:
            with filelock.FileLock(pin, blocking=False):
                pass
            pin.unlink(missing_ok=True)
        except OSError:  # which filelock's Timeout is
            keys.add(_key(pin))
    return keys


def _release(lock: filelock.BaseFileLock, entry: Path) -> None:
    _mark_as_used(entry)
    with suppress(OSError):
        lock.release()
        os.unlink(lock.lock_file)


def _mark_as_used(entry: Path) -> None:
    with suppress(OSError):
        os.utime(entry)


def _key(entry: Path) -> str:
    """A finished download and its unfinished part have the same key."""
    return entry.name.partition(".")[0]


def _pins() -> Path:
    return host.cache_folder("pins")


def _eviction_lock() -> filelock.BaseFileLock:
    _pins().mkdir(parents=True, exist_ok=True)
    return filelock.FileLock(_pins() / "eviction.lock")
