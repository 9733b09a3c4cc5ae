"""Starting ranks on this machine, without torchrun.

`torch.multiprocessing` starts the processes, but waiting for them is done here, on a pipe for each rank. Its
`ProcessContext.join` returns no results, gives an exception only as text in a pickle file, and blames the first rank
to exit, which may only have lost a peer. It also stops the others with SIGTERM, which a worker's ranks ignore.
"""

import multiprocessing
import os
import pickle  # only between this process and its own children, as multiprocessing itself does
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple, TypeVar

import psutil
import torch
from torch import distributed
from torch.multiprocessing.spawn import start_processes

from swarm.errors import SwarmError, UsageError
from swarm.logs import drop_unwritable_output
from swarm.parallel.group import TIMEOUT, in_process_group, is_rank_lost_error

T = TypeVar("T")

_ABORT_AFTER_S = 30.0  # how long rank 0 may go on after another rank has ended
_FIND_CAUSE_S = 2.0  # how long to look for the rank that made another one's collective fail


class _Child(NamedTuple):
    rank: int
    process: BaseProcess
    pipe: Any  # a Connection, whose class differs on Windows; it carries (result, exception) pairs


def spawn(fn: Callable[[int], T], world_size: int, backend: str = "gloo") -> list[T]:
    """Call `fn(rank)` in `world_size` new processes that form a process group, and return what each returned.

    If a rank raises or dies, the others are ended, and its exception is raised here. With "nccl", rank N has GPU N.
    `fn` is sent to the processes, so it must be a top-level function or a partial of one.
    """
    if not isinstance(world_size, int) or world_size < 1:
        raise UsageError(f"world_size cannot be {world_size!r}: it must be a whole number above 0")
    if not all(distributed.is_backend_available(each.rpartition(":")[2]) for each in backend.split(",")):
        raise UsageError(f"this torch has no {backend!r} backend: try 'gloo'")
    with _start(fn, range(world_size), world_size, backend) as (_, children):
        return _collect(children)


@contextmanager
def as_rank_zero(fn: Callable[[int], object], world_size: int, backend: str) -> Iterator[None]:
    """Run the block as rank 0, and `fn(rank)` in new processes. If one fails, its error replaces rank 0's."""
    if in_process_group():
        raise UsageError("this process is in a process group already, so it cannot start another")
    with _start(fn, range(1, world_size), world_size, backend) as (store, children):
        _init_group(store, 0, world_size, backend)
        try:
            with _nccl_watchdog(children) if "nccl" in backend else nullcontext():
                yield
        except Exception as error:
            if is_rank_lost_error(error):
                _collect(children, _FIND_CAUSE_S)
            raise
        else:
            _collect(children, _FIND_CAUSE_S)
        finally:
            distributed.destroy_process_group()


@contextmanager
def _start(fn: Callable[[int], object], ranks: range, size: int, backend: str) -> Iterator[tuple[str, list[_Child]]]:
    """Yield the path of the group's FileStore, and the running ranks. They are killed at the end."""
    children: list[_Child] = []
    with tempfile.TemporaryDirectory(prefix="swarm-ranks-", ignore_cleanup_errors=True) as folder:
        store = os.path.join(folder, "store")
        try:
            for rank in ranks:  # one call each, or a start that fails would leave the earlier processes out of reach
                ours, theirs = multiprocessing.Pipe(duplex=False)
                try:
                    with terminal_signals_blocked():
                        started = start_processes(_rank_main, (fn, theirs, store, rank, size, backend), join=False)  # type: ignore[no-untyped-call]
                except (pickle.PicklingError, AttributeError, TypeError) as error:
                    message = f"cannot send the work to a new process ({error}): use top-level functions"
                    raise UsageError(message) from None
                theirs.close()
                children.append(_Child(rank, started.processes[0], ours))
            _collect(children)  # each reports its start, or the group would wait long for one that died in its imports
            yield store, children
        finally:
            for child in children:
                child.process.kill()
                child.process.join()
                child.pipe.close()


def _collect(children: list[_Child], timeout: float | None = None) -> list[Any]:
    """Return the next result of each rank that has one in time, or raise the error that caused the others."""
    results: dict[int, Any] = {}
    consequence: BaseException | None = None
    deadline = timeout and time.monotonic() + timeout
    while waiting := [child for child in children if child.rank not in results]:
        # The sentinel too, since on Windows a process that dies as it starts leaves its pipe open.
        handles = {handle: child for child in waiting for handle in (child.pipe, child.process.sentinel)}
        if not (ready := wait(list(handles), deadline and max(0.0, deadline - time.monotonic()))):
            break
        child = handles[ready[0]]
        results[child.rank], error = _receive(child)
        if error and not is_rank_lost_error(error):
            raise error
        if error and not consequence:
            consequence, deadline = error, time.monotonic() + _FIND_CAUSE_S
    if consequence:
        raise consequence
    return [results[rank] for rank in sorted(results)]


def _receive(child: _Child) -> Any:
    with suppress(EOFError, OSError):
        if child.pipe.poll():
            return pickle.loads(child.pipe.recv_bytes())
    child.process.join(_FIND_CAUSE_S)
    return None, SwarmError(f"rank {child.rank} ended with status {child.process.exitcode}")


@contextmanager
def _nccl_watchdog(children: list[_Child]) -> Iterator[None]:
    """NCCL may wait for ever for a rank that is gone. Once it is aborted, the next collective on gloo fails."""
    (finished, finish), world = multiprocessing.Pipe(duplex=False), distributed.group.WORLD

    def watch() -> None:
        wait([finished, *(child.pipe for child in children)])
        if world and not finished.poll(_ABORT_AFTER_S):
            world.abort()  # FSDP's mesh uses the default group too

    watcher = threading.Thread(target=watch, daemon=True)
    with finished, finish:
        watcher.start()
        try:
            yield
        finally:
            finish.send_bytes(b"")
            watcher.join()


@contextmanager
def terminal_signals_blocked() -> Iterator[None]:
    """A child inherits the mask, so no Ctrl-C or hangup ends it during its imports. Here they are only delayed."""
    if sys.platform == "win32":
        yield
        return
    resource_tracker.ensure_running()  # otherwise the first child's start would run it, and that unblocks SIGINT
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGHUP])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _rank_main(_: int, *arguments: Any) -> None:
    try:
        _run_rank(*arguments)
    except Exception:  # torch would pickle it to a temporary file
        sys.exit(traceback.format_exc())


def _run_rank(fn: Callable[[int], object], pipe: Connection, store: str, rank: int, size: int, backend: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the caller to act on
    if sys.platform != "win32":
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # and so is a terminal that closes
    drop_unwritable_output()
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    pipe.send_bytes(pickle.dumps((None, None)))
    try:
        if backend == "nccl":
            torch.cuda.set_device(rank)
        _init_group(store, rank, size, backend)
        outcome = pickle.dumps((fn(rank), None))  # by value: `pipe.send` would share tensors with a process that ends
    except BaseException as error:
        try:
            copy = pickle.loads(pickle.dumps(error))
        except Exception:
            copy = SwarmError(f"{type(error).__name__}: {error}")
        copy.add_note(f"raised on rank {rank}:\n{''.join(traceback.format_exception(error))}")
        outcome = pickle.dumps((None, copy))
    with suppress(OSError):
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        pipe.send_bytes(outcome)
    if in_process_group():
        distributed.destroy_process_group()


def _exit_with_parent() -> None:
    """torch's own way works only on Linux, and sends SIGINT, which a rank ignores."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _init_group(store: str, rank: int, size: int, backend: str) -> None:
    """Join on the loopback interface. By default gloo listens on the host's address, where anybody could reach it."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == "127.0.0.1" for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", name)
    shared = distributed.FileStore(store, size)  # type: ignore[attr-defined]
    distributed.init_process_group(backend, store=shared, rank=rank, world_size=size, timeout=TIMEOUT)
