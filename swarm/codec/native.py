"""The codec's calls into C, on arguments that `Codec` has checked."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from swarm.codec.binding import backend_pointer, ffi, float_pointer, lib
from swarm.codec.layout import Contents, Flags, Floats, Layout
from swarm.codec.spec import BLOCK, CodecSpec
from swarm.codec.team import Team
from swarm.errors import CodecError, NonFiniteError


class Native:
    def __init__(self, spec: CodecSpec, layout: Layout, threads: int) -> None:
        self.spec = spec
        self.layout = layout
        self._backend = backend_pointer()
        self._sizes = ffi.new("uint64_t[]", layout.sizes)  # the format points here, but does not keep it alive
        value_bits = 0 if spec.exact else spec.value_bits
        self._format = ffi.new("swarm_format *", (self._sizes, len(layout.sizes), spec.keep, value_bits))
        self._lib = lib if threads == 1 else Team(self._format, threads)
        self.capacity: int = lib.swarm_capacity(self._format)

    def encode(self, values: Floats, *, minus: Floats | None, used: Flags | None) -> memoryview:
        return self._encode(self._lib.swarm_encode, used, float_pointer(values), float_pointer(minus))

    def encode_with_error(self, gradient: Floats, error: Floats, decay: float, *, used: Flags | None) -> memoryview:
        inputs = float_pointer(gradient), float_pointer(error), decay
        try:
            return self._encode(self._lib.swarm_encode_with_error, used, *inputs)
        except NonFiniteError:
            error.fill(0)
            raise

    def check(self, payload: memoryview) -> Contents:
        by_block = np.zeros(len(self._owners))
        self._decode(self._lib.swarm_check, payload, ffi.from_buffer("double[]", by_block))
        used = np.unpackbits(np.frombuffer(payload, np.uint8), count=len(self.layout.sizes), bitorder="little")
        return Contents(np.bincount(self._owners, by_block, len(used)).astype(np.float64), used.view(np.bool_))

    def add(self, payload: memoryview, into: Floats, weight: float) -> None:
        self._decode(self._lib.swarm_add, payload, float_pointer(into), weight)

    def assign(self, payload: memoryview, into: Floats) -> None:
        self._decode(self._lib.swarm_assign, payload, float_pointer(into))

    def sketch(self, payload: memoryview, stride: int, into: Floats) -> None:
        self._decode(lib.swarm_sketch, payload, stride, float_pointer(into))

    @cached_property
    def _output(self) -> memoryview:
        return np.empty(self.capacity, np.uint8).data

    @cached_property
    def _owners(self) -> NDArray[np.intp]:
        """The tensor of each block."""
        return np.repeat(np.arange(len(self.layout.sizes)), [-(-size // BLOCK) for size in self.layout.sizes])

    def _encode(self, function: Any, used: Flags | None, *inputs: Any) -> memoryview:
        out, length = ffi.from_buffer("uint8_t[]", self._output), ffi.new("size_t *")
        flags = ffi.NULL if used is None else ffi.from_buffer("uint8_t[]", used)
        status = function(self._backend, self._format, flags, *inputs, out, self.capacity, length)
        if status == lib.SWARM_NON_FINITE:
            raise NonFiniteError("the values to encode hold a NaN or an infinity")
        if status != lib.SWARM_OK:
            raise RuntimeError(f"codec {self.spec} failed: {_explain(status)}")
        return self._output[: length[0]]

    def _decode(self, function: Any, payload: memoryview, *outputs: Any) -> None:
        with ffi.from_buffer("uint8_t[]", payload) as data:
            status = function(self._backend, self._format, data, len(data), *outputs)
        if status != lib.SWARM_OK:
            raise CodecError(_explain(status))


def _explain(status: int) -> str:
    return str(ffi.string(lib.swarm_status_text(status)), "ascii")
