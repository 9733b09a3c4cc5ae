"""The process group of one worker's or one coordinator's ranks. Only rank 0 is on the bus; it commands the others.

Commands and scalars go through gloo in host memory, so that no GPU waits for them. Nothing is sent as a pickle, which
rules out torch's object collectives.
"""

import re
import secrets
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Generic, TypeVar

import msgspec
import numpy as np
import torch
from torch import Tensor, distributed

from swarm.errors import SwarmError, first_line
from swarm.host import torchrun

Command = TypeVar("Command")

TIMEOUT = timedelta(minutes=30)  # for a rank that hangs
_KEEP_ALIVE_S, _POLL_S = 1.0, 0.05
_BACKEND_ERROR = re.compile(r"[/\\]gloo[/\\]|\bGloo\b|\bNCCL\b")
_SMALL_BYTES = 2**16

_last_collectives: deque[Any] = deque(maxlen=8)


class RankLostError(SwarmError):
    pass


class Group:
    """Collectives, which every rank must call from one thread and in the same order."""

    def __init__(self) -> None:
        self.rank, self.size = distributed.get_rank(), distributed.get_world_size()
        has_gloo = "cpu:gloo" in distributed.get_backend_config()
        self._gloo_group = None if has_gloo else distributed.new_group(backend="gloo", timeout=TIMEOUT)

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Broadcast a contiguous tensor from rank 0, in place."""
        if tensor.numel():  # as bytes, since gloo lacks some dtypes
            as_bytes = tensor.view(-1).view(torch.uint8)
            _wait_for(distributed.broadcast(as_bytes, 0, self._group_of(tensor), async_op=tensor.is_cpu), tensor)
        return tensor

    def sum(self, tensor: Tensor) -> Tensor:
        """All-reduce in place."""
        _wait_for(distributed.all_reduce(tensor, group=self._group_of(tensor), async_op=tensor.is_cpu), tensor)
        return tensor

    def all_gather(self, *values: float) -> np.ndarray[tuple[int, int], np.dtype[np.float64]]:
        """Return every rank's values, one row for each rank."""
        rows = torch.zeros(self.size, len(values), dtype=torch.float64)
        rows[self.rank] = torch.tensor(values, dtype=torch.float64)
        return self.sum(rows).numpy()

    def send(self, tensor: Tensor, rank: int) -> None:
        """Not a collective: only that rank takes part, with `receive`. The tensor must be contiguous."""
        if tensor.numel():
            distributed.send(tensor.view(-1).view(torch.uint8), rank, self._group_of(tensor))

    def receive(self, tensor: Tensor, rank: int) -> Tensor:
        if tensor.numel():
            distributed.recv(tensor.view(-1).view(torch.uint8), rank, self._group_of(tensor))
        return tensor

    def _group_of(self, tensor: Tensor) -> "distributed.ProcessGroup | None":
        return self._gloo_group if tensor.is_cpu else None


def _wait_for(work: Any, tensor: Tensor) -> None:
    """Keeps the last few small collectives on gloo, which a group ends with, so that gloo's thread does not free them.

    That thread needs the GIL to free a tensor, and if Python is exiting by then, the process aborts. It outlives
    `destroy_process_group` whenever something else holds the group, as FSDP does.
    """
    if work is not None:
        work.wait()
        if tensor.untyped_storage().nbytes() <= _SMALL_BYTES:
            _last_collectives.append(work)


class RankCommands(Generic[Command]):
    """The channel on which rank 0 tells the other ranks what to do next. Workers and coordinators both use it.

    A command is a msgspec struct, broadcast to every rank, and all ranks then run the collectives that go with it. If
    one of them fails on the way, the ranks are out of step for good, and every later command raises `failure`.
    """

    def __init__(
        self, group: Group, kind: Any, shared_errors: tuple[type[Exception], ...] = (), advice: str = ""
    ) -> None:
        """`kind` is the union of the commands' types. `shared_errors` are raised on every rank at once, and so break
        nothing. `advice` is added to the message about a lost rank."""
        self.group, self._shared_errors, self._advice = group, shared_errors, advice
        self._decode = msgspec.msgpack.Decoder(kind).decode
        self.failure: SwarmError | None = None
        self._lock = threading.Lock()  # rank 0's threads take turns
        self._sent_at = time.monotonic()

    @contextmanager
    def running(self, command: Command | None) -> Iterator[Group]:
        """On rank 0: send the command, and run its collectives inside the block. The others skip over a None."""
        with self._lock:
            if self.failure:
                raise self.failure
            self._sent_at, content = time.monotonic(), b"" if command is None else msgspec.msgpack.encode(command)
            try:
                with explaining_lost_ranks():
                    self.group.broadcast(torch.tensor([len(content)]))
                    if content:
                        self.group.broadcast(torch.frombuffer(bytearray(content), dtype=torch.uint8))
                    yield self.group
            except self._shared_errors:
                raise
            except RankLostError as error:
                self.failure = RankLostError(f"{error}{self._advice}")
                raise self.failure from None
            except BaseException as error:
                self.failure = SwarmError(f"an exchange with the other ranks was broken off by {error!r}")
                raise

    def keep_alive(self) -> None:
        """On rank 0 while it has no commands, so that the others' wait never times out and a lost rank is noticed."""
        if time.monotonic() - self._sent_at > _KEEP_ALIVE_S:
            with self.running(None):
                pass

    def receive(self) -> Command:
        """On the other ranks: wait for the next command."""
        while not (size := int(self.group.broadcast(torch.tensor([0])))):
            pass
        command: Command = self._decode(self.group.broadcast(torch.empty(size, dtype=torch.uint8)).numpy().tobytes())
        return command


@contextmanager
def open_group(device: torch.device) -> Iterator[Group]:
    """Use the existing process group, or else join torchrun's. A collective that fails raises RankLostError."""
    is_ours = not in_process_group()
    try:
        with explaining_lost_ranks():
            if device.type == "cuda":
                torch.cuda.set_device(device)
            if is_ours:
                store, rank, size = next(distributed.rendezvous("env://", timeout=TIMEOUT))  # type: ignore[attr-defined]
                store = distributed.PrefixStore(_fresh_prefix(store, rank, size), store)  # type: ignore[attr-defined]
                distributed.init_process_group(backend_for(device), None, TIMEOUT, size, rank, store)
            yield Group()
    except BaseException:
        _last_collectives.clear()  # they keep the connections open, and the other ranks must notice that this one left
        raise
    finally:
        if is_ours and in_process_group():
            distributed.destroy_process_group()


def is_multi_rank() -> bool:
    """Whether this process is one of several ranks: under torchrun, or in a process group that the user made."""
    if in_process_group():
        return distributed.get_world_size() > 1
    return torchrun().has_peers


def in_process_group() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def backend_for(device: torch.device) -> str:
    return "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"


@contextmanager
def explaining_lost_ranks() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not is_rank_lost_error(error):
            raise
        reason = re.sub(r"^\[.*?\] ", "", first_line(error)).split(". ")[0]
        raise RankLostError(f"another rank of this group is gone or cannot be reached ({reason})") from None


def is_rank_lost_error(error: BaseException) -> bool:
    if isinstance(error, RankLostError | distributed.DistError):
        return True
    return type(error) is RuntimeError and bool(_BACKEND_ERROR.search(str(error)))


def _fresh_prefix(store: Any, rank: int, size: int) -> str:
    """Agree on a new key prefix, since torchrun's store keeps the addresses of dead ranks over a restart.

    Its restart count may differ between nodes. So each rank posts a random nonce, and rank 0 answers with its own.
    """
    nonce, deadline = secrets.token_hex(8), time.monotonic() + TIMEOUT.total_seconds()
    if rank:
        store.set(f"swarm/asks/{rank}", nonce)
        prefix: str = store.get(f"swarm/answers/{nonce}").decode()
        store.add(f"swarm/heard/{prefix}", 1)
        return prefix
    while store.add(f"swarm/heard/{nonce}", 0) < size - 1:
        if time.monotonic() > deadline:
            raise RankLostError("not every rank of this group has started")
        for other in range(1, size):
            store.set(f"swarm/answers/{store.get(f'swarm/asks/{other}').decode()}", nonce)
        time.sleep(_POLL_S)
    return nonce
