"""`--loader-workers`: a Task's samples, prefetched in other processes by torch's DataLoader.

The trainer says which indices it expects to need, and then asks for samples by index. A wrong expectation, as after a
voided lease, costs time but never changes a batch. The processes return samples and not batches, so a micro-batch may
shrink at any time, and even a lease of one micro-batch is spread over all of them.

A DataLoader is a pipeline of fixed depth: taking one result out asks its sampler for one more chunk of indices. Here
the sampler must never block or end, so it gives empty chunks while nothing more is expected. A thread takes
the results out, since that costs round trips to each process, and the device would be idle during them.
"""

import logging
import math
import multiprocessing
import os
import pickle  # only for its error: a dataset reaches our own child processes as multiprocessing sends it
import secrets
import signal
import socket
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from itertools import repeat
from multiprocessing.connection import wait
from multiprocessing.util import Finalize
from typing import Any

import torch
from torch.utils.data import DataLoader

from swarm.errors import SwarmError, UsageError, first_line
from swarm.parallel import states
from swarm.parallel.launch import terminal_signals_blocked
from swarm.task import Dataset, Task, load_task
from swarm.trainer.packed_samples import PackedSamples

log = logging.getLogger(__name__)

_PREFETCHED_PASSES = 2  # in the processes, beside the one that is ready
_EXIT_S = 0.5  # for a process that is in the middle of a chunk when the loader closes
_FAILED = object()  # in place of a sample that no loader process could deliver
_starting = threading.Lock()  # or two workers in one process could fork with each other's half-made pipes


@contextmanager
def started(task: Task | None, task_name: str | None, processes: int) -> Iterator["SampleLoader | None"]:
    """Call this before any sample is read, or forked processes would share a file that the dataset opens lazily."""
    if task is None or not processes:
        yield None
        return
    try:
        with closing(SampleLoader(task.data, task_name, processes)) as loader:
            loader.start()
            yield loader
    except RuntimeError as error:  # torch raises it from a SIGCHLD handler, and so at any place
        if not str(error).startswith("DataLoader worker"):
            raise
        raise SwarmError(
            f"a loader process has died: {first_line(error).rstrip('.')}. If memory ran out, give fewer "
            "--loader-workers. To see an error of the dataset in the worker itself, leave the option out"
        ) from None


class SampleLoader:
    """The expected samples are, in order, those in `_loaded`, in `_in_flight` and in `_unasked`."""

    def __init__(self, data: Dataset, task_name: str | None, processes: int) -> None:
        if multiprocessing.current_process().daemon:
            raise UsageError("a daemon process cannot start --loader-workers: start this one with daemon=False")
        self._data, self._processes, self._has_warned = data, processes, False
        self._thread = threading.Thread(target=self._keep_receiving, name="swarm-loader", daemon=True)
        self._changed = threading.Condition()  # guards the six below
        self._pass_size, self._is_closing = 1, False
        self._failure: BaseException | None = None
        self._loaded: deque[tuple[int, Any]] = deque()
        self._in_flight: deque[list[int]] = deque()  # a chunk that is no longer wanted is empty here
        self._unasked: deque[int] = deque()
        method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
        self._closed, self._close = multiprocessing.Pipe(duplex=False)
        reader = _ChunkReader(task_name if task_name and method != "fork" else data, method == "fork", self._closed)
        loader = DataLoader(
            reader,
            batch_size=None,
            sampler=self._chunks(),
            num_workers=processes,
            collate_fn=_unchanged,
            worker_init_fn=reader.set_up,
            multiprocessing_context=method,
            generator=torch.Generator().manual_seed(secrets.randbits(63)),  # for `get_worker_info().seed`
            prefetch_factor=_PREFETCHED_PASSES,
        )
        try:
            with _starting, terminal_signals_blocked():
                self._results: Iterator[PackedSamples | str] = iter(loader)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise UsageError(
                f"Task.data cannot be sent to a loader process ({error}): build it from top-level functions and "
                "classes, or give the Task's name, as in 'my_task.py:task'"
            ) from None
        # A worker on a daemon thread is never closed. Python would then send its processes SIGTERM, and wait for ever.
        self._end_processes = Finalize(None, self._close.send_bytes, (b"",), exitpriority=0)

    def start(self) -> None:
        """Waits for the processes, whose imports would otherwise count as the first lease's training time."""
        for _ in range(self._processes):
            self._receive()
        self._thread.start()

    def close(self) -> None:
        with self._changed:
            self._is_closing = True
            self._changed.notify_all()
        self._end_processes()
        if self._thread.is_alive():
            self._thread.join(2 * _EXIT_S)  # if its process hung, torch takes some seconds more to tell it
        self._results = iter(())  # a DataLoader's iterator joins its processes when it is dropped

    def expect(self, indices: list[int]) -> None:
        """These samples will be asked for next, in this order. What is under way is kept if they begin with it."""
        with self._changed:
            asked = [index for index, _ in self._loaded] + [index for chunk in self._in_flight for index in chunk]
            if indices[: len(asked)] != asked:
                asked, self._loaded, self._in_flight = [], deque(), deque([] for _ in self._in_flight)
            self._unasked = deque(indices[len(asked) :])
            self._changed.notify_all()

    def set_pass_size(self, samples: int) -> None:
        """Each pass is spread over all processes, and the samples of one pass are kept ready."""
        with self._changed:
            self._pass_size = samples or self._pass_size
            self._changed.notify_all()

    def load(self, index: int) -> Any:
        """If it is not the next one expected, or its process failed, it is read here, and raises what it raises."""
        with self._changed:
            self._changed.wait_for(lambda: self._loaded or self._failure or not self._awaits_samples())
            if self._failure:
                raise self._failure
            is_expected = self._loaded and self._loaded[0][0] == index
            sample = self._loaded.popleft()[1] if is_expected else _FAILED
            self._changed.notify_all()
        return self._data[index] if sample is _FAILED else sample

    def _awaits_samples(self) -> bool:
        return bool(self._unasked) or any(self._in_flight)

    def _chunks(self) -> Iterator[list[int]]:
        """The DataLoader's sampler."""
        while True:
            with self._changed:
                size = min(math.ceil(self._pass_size / self._processes), len(self._unasked))
                self._in_flight.append(chunk := [self._unasked.popleft() for _ in range(size)])
            yield chunk

    def _keep_receiving(self) -> None:
        try:
            while True:
                with self._changed:
                    while not (self._is_closing or (self._awaits_samples() and len(self._loaded) < self._pass_size)):
                        self._changed.wait()
                    if self._is_closing:
                        return
                self._receive()
        except BaseException as error:
            with self._changed:
                self._failure = error
                self._changed.notify_all()

    def _receive(self) -> None:
        result = next(self._results)
        samples = repeat(_FAILED) if isinstance(result, str) else result.unpack()
        with self._changed:
            chunk = self._in_flight.popleft()
            if chunk and isinstance(result, str):
                level, self._has_warned = logging.DEBUG if self._has_warned else logging.WARNING, True
                log.log(level, "a loader process failed, so the worker itself reads such samples: %s", result)
            self._loaded.extend(zip(chunk, samples, strict=False))
            self._changed.notify_all()


class _ChunkReader(torch.utils.data.Dataset["PackedSamples | str"]):
    """The DataLoader's dataset, in a loader process. A process that was not forked may get only the Task's name."""

    def __init__(self, source: Dataset | str, is_forked: bool, closed: Any) -> None:
        self._source, self._is_forked, self._closed = source, is_forked, closed

    def set_up(self, _: int) -> None:
        # These may go to the whole process group, and a worker that is asked to stop first finishes its step.
        for name in ("SIGINT", "SIGTERM", "SIGHUP"):
            if hasattr(signal, name):
                signal.signal(getattr(signal, name), signal.SIG_IGN)
        threading.Thread(target=self._exit_with_worker, daemon=True).start()
        if self._is_forked:
            _drop_network_sockets()
        self._data = load_task(self._source).data if isinstance(self._source, str) else self._source
        states.seed_randomly()  # last, since importing the Task may seed every process alike

    def __getitem__(self, indices: list[int]) -> "PackedSamples | str":
        try:
            return PackedSamples.of([self._data[index] for index in indices])
        except Exception as error:
            return traceback.format_exception_only(error)[0].strip()

    def _exit_with_worker(self) -> None:
        """torch's own watchdog looks only between chunks, and every five seconds."""
        parent = multiprocessing.parent_process()
        assert parent
        if parent.sentinel not in wait([parent.sentinel, self._closed]):
            time.sleep(_EXIT_S)  # an idle process ends in order before that, and leaves no lock held
        os._exit(0)


def _drop_network_sockets() -> None:
    """A connection stays open, and a port taken, as long as any process has it: a forked one must keep none.

    The worker dials only later, but its process may also hold a process group, a coordinator or another worker.
    """
    if sys.platform == "win32":
        return
    nothing, timeout = os.open(os.devnull, os.O_RDWR), socket.getdefaulttimeout()
    socket.setdefaulttimeout(None)  # with one, looking at a socket would make it non-blocking, for the worker too
    for descriptor in (number for number in map(int, os.listdir("/dev/fd")) if number > 2):
        with suppress(OSError):  # it is no socket
            found = socket.socket(fileno=descriptor)
            family, _ = found.family, found.detach()
            if family in (socket.AF_INET, socket.AF_INET6):
                os.dup2(nothing, descriptor)  # not closed, since its owner may yet close that number
    socket.setdefaulttimeout(timeout)
    os.close(nothing)


def _unchanged(result: Any) -> Any:
    return result
