"""The binding to the C in csrc/: loading it, choosing its back end, and calling it on one thread or several.

The C releases the GIL, so Python's threads are enough. csrc/team.h explains how threads share one payload.
"""

import logging
import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache, cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from swarm.codec.spec import BLOCK, CodecSpec, Contents, Flags, Floats, Layout, OuterStep
from swarm.errors import CodecError, NonFiniteError, UsageError

log = logging.getLogger(__name__)

NUMPY = "numpy"
FASTEST_FIRST = ("avx512", "avx2", "neon", "scalar", NUMPY)
MIN_FLOATS_PER_THREAD = 2**19  # fewer are not worth waking a thread for
PIECE = 2**17  # how many floats a thread takes at a time
_MAX_POOL_THREADS = 256  # they start on demand

LIBRARY = Path(__file__).with_name("libswarm" + {"win32": ".dll", "darwin": ".dylib"}.get(sys.platform, ".so"))

ffi: Any = None
lib: Any = None
_why_missing = ""
try:  # setup.py makes both files
    import swarm.codec._declarations as _declarations

    ffi, lib = _declarations.ffi, _declarations.ffi.dlopen(str(LIBRARY))
except (ImportError, OSError) as error:
    _why_missing = str(error)


def available_backends() -> list[str]:
    """The back ends that this build and this processor can run, fastest first."""
    return [name for name in FASTEST_FIRST if name == NUMPY or (lib and _table_of(name))]


@cache
def _table_of(name: str) -> Any:
    """NULL if this processor cannot run the back end. Asking it takes microseconds in a virtual machine."""
    return lib.swarm_backend_named(name.encode())


@cache
def backend() -> str:
    """The back end in use: the fastest, unless SWARM_SIMD named another when this was first called."""
    available, wish = available_backends(), os.environ.get("SWARM_SIMD")
    if wish and wish not in available:
        problem = "which this machine cannot run" if wish in FASTEST_FIRST else "which is not a back end"
        raise UsageError(f"SWARM_SIMD is {wish!r}, {problem}: unset it, or use one of {', '.join(available)}")
    if not wish and not lib:
        log.warning(
            "the C codec is missing (%s), so swarm uses numpy, which sends the same bytes but is much slower: "
            "reinstall swarm with SWARM_NATIVE=require, which shows why it does not build",
            _why_missing,
        )
    return wish or available[0]


class NativeCodec:
    """Has the methods of `Codec`, whose checks on arguments it relies on."""

    def __init__(self, spec: CodecSpec, layout: Layout, threads: int) -> None:
        self.spec, self.layout, self._threads = spec, layout, threads
        self._backend = _table_of(backend())
        self._sizes = ffi.new("uint64_t[]", layout.sizes)  # the format points here, but does not keep it alive
        value_bits = 0 if spec.exact else spec.value_bits
        self._format = ffi.new("swarm_format *", (self._sizes, len(layout.sizes), spec.keep, value_bits))
        self.capacity: int = lib.swarm_capacity(self._format)
        self._piece = PIECE if threads > 1 else 2**64 - 1  # a single thread takes a payload as one piece

    def encode(self, values: Floats, *, minus: Floats | None, used: Flags | None) -> memoryview:
        return self._encode(lib.swarm_team_encode, used, _pointer(values), _pointer(minus), ffi.NULL, 0.0)

    def encode_with_error(self, gradient: Floats, error: Floats, decay: float, *, used: Flags | None) -> memoryview:
        try:
            return self._encode(lib.swarm_team_encode, used, _pointer(gradient), ffi.NULL, _pointer(error), decay)
        except NonFiniteError:
            error.fill(0)
            raise

    def encode_delta(self, weights: Floats, replica: Floats, decay: float, *, used: Flags | None) -> memoryview:
        return self._encode(lib.swarm_team_encode_delta, used, _pointer(weights), _pointer(replica), decay)

    def commit(self, master: Floats, replica: Floats, step: OuterStep | None, *, used: Flags | None) -> memoryview:
        taken = ffi.NULL
        if step:
            buffers = {"momentum": _pointer(step.momentum), "merged": _pointer(step.merged)}
            taken = ffi.new("swarm_step *", buffers | step.rates | {"decay": step.decay})
        return self._encode(lib.swarm_team_commit, used, _pointer(master), _pointer(replica), taken)

    def apply(
        self, commit: memoryview, replica: Floats, weights: Floats, own: tuple[Self, memoryview, float] | None
    ) -> None:
        team = ffi.new("swarm_team *", {"piece": self._piece})
        fields = [self._addend(commit, 1.0), *([own[0]._addend(*own[1:])] if own else [])]
        addends = ffi.new("swarm_addend[]", fields)
        arguments = addends, addends + 1 if own else ffi.NULL, _pointer(replica), _pointer(weights)
        run_in_parallel([partial(lib.swarm_team_apply, team, self._backend, *arguments)] * self._threads)
        _require_valid(lib.swarm_team_decoded(team))

    def merge(
        self, weighted: Sequence[tuple[memoryview, float]], tensors: Iterable[int], scratch: Floats
    ) -> Iterator[int]:
        fields = [self._addend(*each) for each in weighted]
        addends, into = ffi.new("swarm_addend[]", fields), _pointer(scratch)
        for tensor in tensors:
            _require_valid(lib.swarm_merge(self._backend, addends, len(fields), tensor, into))
            yield tensor

    def check(self, payload: memoryview) -> Contents:
        by_block = np.zeros(len(self._tensor_of_block))
        self._decode(payload, lib.SWARM_CHECK, None, 0.0, squares=ffi.from_buffer("double[]", by_block))
        used = np.unpackbits(np.frombuffer(payload, np.uint8), count=len(self.layout.sizes), bitorder="little")
        return Contents(np.bincount(self._tensor_of_block, by_block, len(used)).astype(np.float64), used.view(np.bool_))

    def add(self, payload: memoryview, into: Floats, weight: float) -> None:
        self._decode(payload, lib.SWARM_ADD, into, weight)

    def assign(self, payload: memoryview, into: Floats) -> None:
        self._decode(payload, lib.SWARM_ASSIGN, into, 0.0)

    def sketch(self, payload: memoryview, stride: int, into: Floats) -> None:
        with ffi.from_buffer("uint8_t[]", payload) as data:
            status = lib.swarm_sketch(self._backend, self._format, data, len(data), stride, _pointer(into))
        _require_valid(status)

    def _addend(self, payload: memoryview, weight: float) -> tuple[Any, ...]:
        """The fields of a swarm_addend. The struct does not keep the payload's pointer alive, but this tuple does."""
        return self._format, ffi.from_buffer("uint8_t[]", payload), len(payload), 0, weight

    def _encode(self, encoder: Callable[..., None], used: Flags | None, *inputs: Any) -> memoryview:
        out, length = ffi.from_buffer("uint8_t[]", self._output), ffi.new("size_t *")
        flags = ffi.NULL if used is None else ffi.from_buffer("uint8_t[]", used)
        lengths = ffi.new("uint64_t[]", len(self._piece_starts) - 1)
        team = ffi.new("swarm_team *", (self._piece, self._piece_starts, lengths))
        run_in_parallel([partial(encoder, team, self._backend, self._format, flags, *inputs, out)] * self._threads)
        status = lib.swarm_team_encoded(team, self._format, flags, out, length)
        if status == lib.SWARM_NON_FINITE:
            raise NonFiniteError("the values to encode hold a NaN or an infinity")
        if status != lib.SWARM_OK:
            raise RuntimeError(f"codec {self.spec} failed: {_status_text(status)}")
        return self._output[: length[0]]

    def _decode(
        self, payload: memoryview, action: int, into: Floats | None, weight: float, squares: Any = None
    ) -> None:
        team = ffi.new("swarm_team *", {"piece": self._piece, "squares": ffi.NULL if squares is None else squares})
        with ffi.from_buffer("uint8_t[]", payload) as data:
            arguments = team, self._backend, self._format, data, len(data), action, _pointer(into), weight
            run_in_parallel([partial(lib.swarm_team_decode, *arguments)] * self._threads)
        _require_valid(lib.swarm_team_decoded(team))

    @cached_property
    def _output(self) -> memoryview:
        return np.empty(self.capacity, np.uint8).data

    @cached_property
    def _tensor_of_block(self) -> NDArray[np.intp]:
        return np.repeat(np.arange(len(self.layout.sizes)), [-(-size // BLOCK) for size in self.layout.sizes])

    @cached_property
    def _piece_starts(self) -> Any:
        """Where each piece's room in the output starts, and then the capacity."""
        starts = ffi.new("uint64_t[]", lib.swarm_piece_starts(self._format, self._piece, ffi.NULL) + 1)
        lib.swarm_piece_starts(self._format, self._piece, starts)
        return starts


def apply(name: str, arrays: Sequence[Floats], factors: Collection[float], threads: int) -> None:
    """Calls the element-wise function `swarm_NAME`, with the arrays cut between blocks into a part for each thread."""
    call = partial(getattr(lib, f"swarm_{name}"), _table_of(backend()))
    buffers, size = list(map(_pointer, arrays)), len(arrays[0])
    cuts = [*(size * part // threads // BLOCK * BLOCK for part in range(threads)), size]
    run_in_parallel([partial(call, *(each + a for each in buffers), b - a, *factors) for a, b in pairwise(cuts)])


def _pointer(checked: Floats | None) -> Any:
    """The pointer keeps the array alive."""
    return ffi.NULL if checked is None else ffi.from_buffer("float[]", checked)


def _require_valid(status: int) -> None:
    if status != lib.SWARM_OK:
        raise CodecError(_status_text(status))


def _status_text(status: int) -> str:
    return str(ffi.string(lib.swarm_status_text(status)), "ascii")


def useful_threads(threads: int, size: int) -> int:
    """How many of `threads` to use on `size` floats."""
    if threads < 1:
        raise ValueError(f"threads must be at least 1, not {threads}")
    return max(1, min(threads, size // MIN_FLOATS_PER_THREAD))


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, since a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(_MAX_POOL_THREADS, "swarm-codec")


def run_in_parallel(calls: Sequence[Callable[[], object]]) -> None:
    """Makes each call once. This thread makes the first, and then those that the pool has not begun."""
    first, *others = calls
    jobs: list[tuple[Future[None], Callable[[], object]]] = [(Future(), call) for call in others]
    try:
        with suppress(RuntimeError):  # no thread can start, or the interpreter is shutting down
            for job in jobs:
                _pool(os.getpid()).submit(_run_unless_cancelled, *job)
        first()
        for future, call in jobs:
            if future.cancel():
                call()
            else:
                future.result()
    finally:
        # Even after Ctrl-C, no pool thread may still use the buffers when this returns.
        for future, _ in jobs:
            if not future.cancel():
                future.exception()


def _run_unless_cancelled(future: Future[None], call: Callable[[], object]) -> None:
    if not future.set_running_or_notify_cancel():
        return
    try:
        call()
    except BaseException as error:
        future.set_exception(error)
    else:
        future.set_result(None)
