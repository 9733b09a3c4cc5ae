"""The files that a worker needs before it can join: the run's frozen weights, or the shards of its base model.

Each is known by a digest of its content, and is kept in the cache under that name. The worker asks the coordinator for
a file piece by piece, and appends the pieces to NAME.part. So a download takes little memory, and goes on where it was
cut, also in a new process. All of this comes before the worker's Sync, so no commits queue up for it meanwhile.
"""

import errno
import logging
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import BinaryIO

import filelock
import torch
from torch import Tensor

from swarm import cache, host
from swarm.bus import messages as m
from swarm.bus.channel import Delivery
from swarm.bus.dealer import Arrived, Dealer, DealerEvent, Disconnected
from swarm.errors import SwarmError
from swarm.monitor.formatting import size
from swarm.storage import files, frozen
from swarm.sync import serialize

log = logging.getLogger(__name__)

_PIECES_AHEAD = 4  # that are asked for before the first of them has arrived
_WAKE_S = 0.1
_LOG_EVERY_S = 30.0
_STUCK_S = 120.0


class JoinInterruptedError(Exception):
    """The run ended or changed, or the worker was stopped, before it had its files. `event` is still to be handled."""

    def __init__(self, event: DealerEvent | None) -> None:
        self.event = event


class Link:
    """The sync client's connection, from the Welcome until the model is built. It outlasts a reconnection."""

    def __init__(
        self, dealer: Dealer, inbox: SimpleQueue[DealerEvent], welcome: Arrived, keep_waiting: Callable[[], bool]
    ) -> None:
        self._dealer, self._inbox, self._keep_waiting = dealer, inbox, keep_waiting
        self.connection, self._plan = welcome.connection, bytes(welcome.payload)
        self.put_back: Delivery | None = None  # which the next `wait` returns

    def ask(self, fetch: m.Fetch) -> None:
        self._dealer.send(self.connection, fetch)

    def wait(self) -> Delivery | None:
        """For a moment, or until a FilePiece has arrived, in whole or in part. Raises JoinInterruptedError."""
        if delivery := self.put_back:
            self.put_back = None
            return delivery
        if not self._keep_waiting():
            raise JoinInterruptedError(None)
        with suppress(Empty):
            match event := self._inbox.get(timeout=_WAKE_S):
                case Arrived(message=m.FilePiece()):
                    return Delivery(event.message, event.payload)
                case Disconnected(unfinished):
                    return unfinished
                case Arrived(connection, m.Welcome(), plan) if bytes(plan) == self._plan:
                    self.connection = connection
                case _:
                    raise JoinInterruptedError(event)
        return None


class Downloads:
    """The files stay pinned in the cache until `close`. Without a `link`, only the cache is looked at."""

    def __init__(self, link: Link | None = None) -> None:
        self.link, self._held = link, ExitStack()
        self._has_frozen = False

    def close(self) -> None:
        self._held.close()

    def cached(self, digest: str, is_intact: Callable[[Path], bool]) -> Path | None:
        path = _cache_path(digest)
        with suppress(OSError):
            self._held.callback(cache.Pin(path).release)
        if not os.path.isfile(path):
            return None
        if is_intact(path):
            return path
        log.warning("%s is damaged; fetching it again", path)
        with suppress(OSError):
            path.unlink()
        return None

    def fetch(self, digest: str, is_intact: Callable[[Path], bool], what: str) -> Path | None:
        """From the coordinator, once `cached` has not found it. None if the coordinator does not have it either."""
        if self.link is None:
            return None
        path = _cache_path(digest)
        try:
            return _download(self.link, path, is_intact, what)
        except OSError as error:
            log.warning("cannot keep %s in %s (%s); a restart fetches it again", what, path.parent, error.strerror)
        try:
            folder = self._held.enter_context(tempfile.TemporaryDirectory(prefix="swarm-", ignore_cleanup_errors=True))
            return _download(self.link, Path(folder, path.name), is_intact, what)
        except OSError as error:
            raise SwarmError(
                f"cannot store {what}: {error.strerror}; free some space, "
                f"or set {host.CACHE_VARIABLE} to another folder"
            ) from None

    def frozen_tensors(self, plan: m.Plan, own: Mapping[str, Tensor] | None) -> Iterator[tuple[str, Tensor]]:
        """The run's frozen tensors, one at a time. They are the model's `own`, if its seed has given it the same."""
        self._has_frozen, names = True, [spec.name for spec in frozen.specs(plan.manifest)]
        if own is None or serialize.digest({name: own[name] for name in names}) != plan.frozen:
            digest, is_intact = plan.frozen.hex(), partial(frozen.holds, manifest=plan.manifest, digest=plan.frozen)
            path = self.cached(digest, is_intact) or self.fetch(digest, is_intact, "the file of frozen weights")
            if path is None:
                raise SwarmError("the coordinator cannot read the run's frozen.safetensors: see its log")
            own = frozen.read(path, plan.manifest)
        return ((name, own[name]) for name in names)

    @torch.no_grad()
    def load_frozen(self, plan: m.Plan, into: Mapping[str, Tensor]) -> None:
        """Unless whoever built the model has taken `frozen_tensors` already."""
        for name, tensor in () if self._has_frozen else self.frozen_tensors(plan, into):
            if tensor is not into[name]:
                into[name].copy_(tensor)


def _cache_path(digest: str) -> Path:
    return host.cache_folder("frozen") / f"{bytes.fromhex(digest).hex()}.safetensors"


def _download(link: Link, path: Path, is_intact: Callable[[Path], bool], what: str) -> Path | None:
    """Of the workers on one machine, one downloads a file and the others wait for it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    part = path.with_name(f"{path.name}.part")
    with ExitStack() as held:
        held.callback(_await_turn(link, part, what).release)
        if path.is_file() and is_intact(path):
            return path
        for _ in range(2):  # the part that an earlier process left may be damaged
            with part.open("ab") as file:
                was_begun, is_offered = file.tell() > 0, _append_the_rest(link, path.stem, file, what)
            if not is_offered:
                return None
            if is_intact(part):
                files.rename(part, path)
                return path
            part.unlink()
            if not was_begun:
                break
    raise SwarmError(f"the coordinator's copy of {what} has changed since the run began: restore it there")


def _await_turn(link: Link, part: Path, what: str) -> filelock.BaseFileLock:
    """Raises OSError if waiting is no use: the download is stuck, or the run has ended and sent the file unasked."""
    lock, had, grew_at = filelock.FileLock(part.with_name(f".{part.name}.lock")), None, time.monotonic()
    while link.put_back is None and time.monotonic() - grew_at < _STUCK_S:
        with suppress(filelock.Timeout):
            lock.acquire(blocking=False)
            return lock
        if had is None:
            log.info("waiting for another worker on this machine, which is downloading %s", what)
        has = 0
        with suppress(OSError):
            has = os.path.getsize(part)
        had, grew_at, link.put_back = has, grew_at if has == had else time.monotonic(), link.wait()
    raise OSError(errno.EBUSY, "another worker is writing it")


def _append_the_rest(link: Link, digest: str, file: BinaryIO, what: str) -> bool:
    """Returns False if the coordinator has no such file."""
    total, asked, connection, logged_at = None, 0, None, time.monotonic()
    while total is None or file.tell() < total:
        if connection != link.connection:  # what was asked for on an earlier one will not come
            connection, asked = link.connection, file.tell()
        limit = file.tell() + 1 if total is None else min(total, file.tell() + _PIECES_AHEAD * m.MAX_FETCH)
        while asked < limit:
            link.ask(m.Fetch(digest, asked, m.MAX_FETCH))
            asked += m.MAX_FETCH
        match link.wait():
            case Delivery(m.FilePiece(name, offset, announced), payload) if name == digest:
                if announced is None:
                    return False
                if total is None:
                    total = announced
                    log.info("downloading %s from the coordinator: %s", what, size(max(0, total - file.tell())))
                    cache.evict(incoming_bytes=total - file.tell())
                if offset <= file.tell():
                    file.write(payload[file.tell() - offset :])
                    file.flush()
        if total and time.monotonic() - logged_at > _LOG_EVERY_S:
            logged_at = time.monotonic()
            log.info("downloading %s: %d%%", what, 100 * file.tell() // total)
    return True
