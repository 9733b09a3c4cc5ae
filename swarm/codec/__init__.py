"""Compresses flat float32 buffers: block-wise top-k and quantisation, as in SparseLoCo. docs/codec.md has the format.

`Codec` encodes and decodes, and `accumulate`, `scale` and `outer_step` do the coordinator's in-place arithmetic. They
check their arguments, and then call the C in csrc/ (`native`) or, where that is not built, numpy (`reference`). Every
factor, product and sum is rounded to fp32, so the bits are the same on each back end and with any number of threads.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from swarm.codec import native, reference
from swarm.codec.native import NUMPY, NativeCodec, backend
from swarm.codec.reference import ReferenceCodec
from swarm.codec.spec import BLOCK, SKETCH, CodecSpec, Contents, Flags, Floats, Layout, OuterStep
from swarm.errors import CodecError

__all__ = ["Codec", "CodecSpec", "Contents", "Layout", "OuterStep", "accumulate", "backend", "outer_step", "scale"]

T = TypeVar("T")
Payload = bytes | bytearray | memoryview | NDArray[np.uint8]
Engine = NativeCodec | ReferenceCodec
_SKETCHED_FLOATS = 1024 * BLOCK  # a sketch of a larger layout samples evenly spaced blocks, about so many floats


class Codec:
    """The encoder and decoder for one spec and one layout.

    Several threads may decode at once, but only one may encode, since there is one output buffer. A call into C
    releases the GIL, and on a large layout uses up to `threads` threads, the caller's among them.
    """

    def __init__(self, spec: CodecSpec, layout: Layout, *, threads: int = 1) -> None:
        self.spec = spec
        self.layout = layout
        self._threads, self._engine = threads, _engine(spec, layout, threads)
        self._by_size: dict[int, Engine] = {}  # of a single tensor
        self.capacity: int = self._engine.capacity  # no valid payload has more bytes than this

    def encode(self, values: Floats, *, minus: Floats | None = None, used: Flags | None = None) -> memoryview:
        """Encodes `values - minus` for the used tensors. The result is valid until this codec encodes again."""
        minus = None if minus is None else self._floats("minus", minus)
        return memoryview(self._engine.encode(self._floats("values", values), minus=minus, used=self._flags(used)))

    def encode_with_error(
        self, gradient: Floats, error: Floats, decay: float, *, used: Flags | None = None
    ) -> memoryview:
        """Error feedback: encodes `decay * error + gradient` for the used tensors, and leaves the residual in `error`.

        After a NonFiniteError, all of `error` is zero.
        """
        inputs = self._floats("gradient", gradient), self._floats("error", error, writable=True), decay
        return memoryview(self._engine.encode_with_error(*inputs, used=self._flags(used)))

    def encode_delta(self, weights: Floats, replica: Floats, decay: float, *, used: Flags | None = None) -> memoryview:
        """Encodes the used tensors of `weights - replica`, and shrinks that gap by the fraction `decay`.

        After a NonFiniteError, the weights are partly changed.
        """
        inputs = self._floats("weights", weights, writable=True), self._floats("replica", replica), decay
        return memoryview(self._engine.encode_delta(*inputs, used=self._flags(used)))

    def commit(self, master: Floats, replica: Floats, used: Flags, steps: Iterable[OuterStep] = ()) -> bytes:
        """Takes the steps, encodes the used tensors of `master - replica`, and adds what was encoded to the replica.

        The codec `none` encodes the master weights instead, and assigns them. Steps must be of used tensors, in order,
        and each is asked for only when the one before is done. After a NonFiniteError, all buffers are partly changed.
        """
        self._floats("master", master, writable=True), self._floats("replica", replica, writable=True)
        flags, steps = self._flags(used), iter(steps)
        if (step := next(steps, None)) is None:
            return bytes(self._engine.commit(master, replica, None, used=flags))
        parts = [np.packbits(used, bitorder="little").tobytes()]
        for tensor in np.flatnonzero(used).tolist():
            size, span = self.layout.sizes[tensor], self.layout.span(tensor)
            if own := step if step and step.tensor == tensor else None:
                _check_floats("momentum", own.momentum, size, writable=True)
                _check_floats("merged", own.merged, size, writable=True)
            if size not in self._by_size:
                self._by_size[size] = _engine(self.spec, Layout([size]), self._threads)
            alone = self._by_size[size].commit(master[span], replica[span], own, used=None)
            parts.append(bytes(alone[1:]))  # without its own bitmap
            step = next(steps, None) if own else step
        if step:
            raise ValueError(f"the step of tensor {step.tensor} is out of order, or that tensor is not used")
        return b"".join(parts)

    def apply(
        self, commit: Payload, replica: Floats, weights: Floats, own: tuple["Codec", Payload, float] | None = None
    ) -> None:
        """Adds the commit to both vectors, and then `own`, a payload with its codec and weight, to the weights."""
        if own and own[0].layout != self.layout:
            raise ValueError("both codecs must have the same layout")
        buffers = self._floats("replica", replica, writable=True), self._floats("weights", weights, writable=True)
        self._decode(self._engine.apply, commit, *buffers, own and (own[0]._engine, _view(own[1]), own[2]))

    def merge(
        self, weighted: Sequence[tuple[Payload, float]], used: Flags, scratch: Floats
    ) -> Iterator[tuple[int, Floats]]:
        """Yields each used tensor's number and its weighted sum over checked payloads, which have no other tensors.

        The sum is added to the start of `scratch`, which so stays in the cache. Zero it before asking for the next.
        """
        if len(_check_floats("scratch", scratch, writable=True)) < max(self.layout.sizes, default=0):
            raise ValueError(f"scratch must have at least {max(self.layout.sizes)} elements, not {len(scratch)}")
        self._flags(used)
        views = [(_view(payload), weight) for payload, weight in weighted]
        for tensor in self._engine.merge(views, np.flatnonzero(used).tolist(), scratch):
            yield tensor, scratch[: self.layout.sizes[tensor]]

    def check(self, payload: Payload) -> Contents:
        """Validates a whole payload, or raises CodecError."""
        return self._decode(self._engine.check, payload)

    def add(self, payload: Payload, into: Floats, weight: float = 1.0) -> None:
        """`into += weight * decoded`. Unless `check` has passed, a CodecError may leave `into` partly changed."""
        self._decode(self._engine.add, payload, self._floats("into", into, writable=True), weight)

    def assign(self, payload: Payload, into: Floats) -> None:
        """Sets the used tensors of `into` to the decoded values. Fails as `add` does."""
        self._decode(self._engine.assign, payload, self._floats("into", into, writable=True))

    def sketch(self, payload: Payload) -> Floats:
        """A count sketch of a checked payload. Two sketches have the cosine of their payloads, within about 0.01."""
        sketch = np.zeros(SKETCH, np.float32)
        self._decode(self._engine.sketch, payload, max(1, self.layout.size // _SKETCHED_FLOATS), sketch)
        return sketch

    def _floats(self, name: str, array: Floats, *, writable: bool = False) -> Floats:
        return _check_floats(name, array, self.layout.size, writable=writable)

    def _flags(self, used: Flags | None) -> Flags | None:
        if used is None:
            return None
        if not isinstance(used, np.ndarray) or used.dtype != np.bool_ or used.shape != (len(self.layout.sizes),):
            raise ValueError(f"used must be a numpy array of {len(self.layout.sizes)} bools, not {used!r}")
        return used.copy()  # so that the bitmap and the blocks agree even if another thread sets a flag meanwhile

    def _decode(self, function: Callable[..., T], payload: Payload, *outputs: Any) -> T:
        data = _view(payload)
        try:
            return function(data, *outputs)
        except CodecError as error:
            raise CodecError(f"a payload of {len(data)} bytes is not valid {self.spec}: {error}") from None


def _engine(spec: CodecSpec, layout: Layout, threads: int) -> Engine:
    threads = native.useful_threads(threads, layout.size)
    return ReferenceCodec(spec, layout) if backend() == NUMPY else NativeCodec(spec, layout, threads)


def _view(payload: Payload) -> memoryview:
    return np.frombuffer(payload, np.uint8).data


def accumulate(into: Floats, values: Floats, weight: float, *, threads: int = 1) -> None:
    """`into += weight * values`"""
    buffers = _check_floats("into", into, writable=True), _check_floats("values", values, into.size)
    _apply("accumulate", buffers, threads, weight=weight)


def scale(values: Floats, factor: float, *, threads: int = 1) -> None:
    """`values *= factor`"""
    _apply("scale", [_check_floats("values", values, writable=True)], threads, factor=factor)


def outer_step(
    master: Floats,
    momentum: Floats,
    merged: Floats,
    *,
    keep: float,
    gain: float,
    direct: float,
    carried: float,
    threads: int = 1,
) -> None:
    """`momentum = keep * momentum + gain * merged; master += direct * merged + carried * momentum; merged = 0`"""
    buffers = (
        _check_floats("master", master, writable=True),
        _check_floats("momentum", momentum, master.size, writable=True),
        _check_floats("merged", merged, master.size, writable=True),
    )
    _apply("outer_step", buffers, threads, keep=keep, gain=gain, direct=direct, carried=carried)


def _apply(name: str, arrays: Sequence[Floats], threads: int, **factors: float) -> None:
    """The factors have the names of the numpy reference, and the order of the C."""
    threads = native.useful_threads(threads, len(arrays[0]))
    if backend() == NUMPY:
        getattr(reference, name)(*arrays, **factors)
    else:
        native.apply(name, arrays, factors.values(), threads)


def _check_floats(name: str, array: Floats, size: int | None = None, *, writable: bool = False) -> Floats:
    """Returns the array, once it has passed every check that the C relies on."""
    if not isinstance(array, np.ndarray):
        raise ValueError(f"{name} must be a numpy array, not {type(array).__name__}")
    if array.dtype != np.float32 or array.ndim != 1:
        raise ValueError(f"{name} must be 1-D float32, not {array.ndim}-D {array.dtype}")
    if size is not None and array.size != size:
        raise ValueError(f"{name} must have {size} elements, not {array.size}")
    if not (array.flags.c_contiguous and array.flags.aligned):
        raise ValueError(f"{name} must be contiguous and aligned")
    if writable and not array.flags.writeable:
        raise ValueError(f"{name} must be writable")
    return array
