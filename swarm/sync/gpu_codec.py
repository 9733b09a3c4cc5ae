"""The codec for tensors on a GPU. Only encoded payloads and the table of their blocks are copied to or from the GPU.

`Device` launches the kernels on torch's current stream, and `DeviceCodec` is `Codec` on top of it. Before a worker
trusts them with its weights, `probe` compares them with the host's codec on a small vector.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from swarm import codec
from swarm.codec import Codec, CodecSpec, Layout, Payload
from swarm.codec.cuda import Inputs, Kernels, Table, find_blocks, list_blocks, place_slots
from swarm.codec.cuda_driver import CudaError
from swarm.codec.spec import BLOCK, Flags, Floats
from swarm.errors import NonFiniteError
from swarm.sync.pinned import host_empty

_PROBE_LAYOUT = Layout([5, 100, 6 * BLOCK, 0, 1234])
_PROBE_USED = np.array([True, False, True, True, True])
_FACTOR = 0.9  # not a power of two, so that a fused multiply-add shows


class Device:
    """A GPU as the codec uses it. `stream` needs a real one, so the CPU tests replace it."""

    def __init__(self, where: torch.device, kernels: Kernels) -> None:
        self.where, self.kernels = where, kernels

    def stream(self) -> int:
        return int(torch.cuda.current_stream(self.where).cuda_stream)

    def host_bytes(self, count: int) -> Tensor:
        return host_empty(count, torch.uint8, self.where)

    def empty(self, count: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(count, dtype=dtype, device=self.where)

    def upload(self, source: Tensor, into: Tensor | None = None) -> Tensor:
        """Returns when `source` may be written again."""
        return source.to(self.where, copy=True) if into is None else into.copy_(source)

    def download(self, source: Tensor, into: Tensor | None = None) -> Tensor:
        """Waits for the kernels that were launched before it."""
        return source.to("cpu", copy=True) if into is None else into.copy_(source)

    def accumulate(self, into: Tensor, values: Tensor, weight: float) -> None:
        """`into += weight * values`, rounded as on the host."""
        size = into.numel()
        addresses = self.address("into", into, size), self.address("values", values, size)
        self.kernels.accumulate(self.stream(), *addresses, size, weight)

    def address(self, name: str, tensor: Tensor, size: int) -> int:
        """Of a vector of floats, once it has passed every check that the kernels rely on."""
        if (tensor.device, tensor.dtype, tensor.shape) != (self.where, torch.float32, (size,)):
            given = f"{tuple(tensor.shape)} {tensor.dtype} on {tensor.device}"
            raise ValueError(f"{name} must be ({size},) torch.float32 on {self.where}, not {given}")
        if not tensor.is_contiguous():
            raise ValueError(f"{name} must be contiguous")
        return tensor.data_ptr()


def open_device(where: torch.device) -> Device | None:
    """None unless it is NVIDIA's: torch calls AMD's GPUs cuda too. Raises CudaError if the kernels do not load."""
    if where.type != "cuda" or torch.version.hip:
        return None
    where = torch.empty(0, device=where).device  # with its index, as tensors report it
    return Device(where, _kernels_on(where.index))


_kernels_on = cache(Kernels)


class Uploaded(NamedTuple):
    """A valid payload on the device, for the codec that uploaded it."""

    codec: "DeviceCodec"
    blocks: Tensor
    words: Tensor


class DeviceCodec:
    """Gives the same bytes and floats as `host`. Only one thread may use it at a time."""

    def __init__(self, host: Codec, device: Device) -> None:
        self.host, self.device = host, device
        self._tensors = len(host.layout.sizes)
        self._bitmap_bytes = -(-self._tensors // 8)
        self._staging = device.host_bytes(host.capacity + 3)  # with room to end on a whole word
        self._slots: tuple[bytes, Tensor, int] | None = None  # cached: the last bitmap, its blocks, and their bytes

    def encode(self, values: Tensor, *, minus: Tensor | None = None, used: Flags | None = None) -> memoryview:
        """Encodes `values - minus` for the used tensors. The result is valid until this codec encodes or uploads."""
        subtrahend = 0 if minus is None else self._address("minus", minus)
        return self._encode(used, Inputs(self._address("values", values), subtrahend, 0, 0.0))

    def encode_with_error(
        self, gradient: Tensor, error: Tensor, decay: float, *, used: Flags | None = None
    ) -> memoryview:
        """As `Codec.encode_with_error`: after a NonFiniteError, all of `error` is zero."""
        inputs = Inputs(self._address("gradient", gradient), 0, self._address("error", error), decay)
        try:
            return self._encode(used, inputs)
        except NonFiniteError:
            error.zero_()
            raise

    def upload(self, payload: Payload) -> Uploaded:
        """Raises CodecError unless the payload is valid. The kernels trust it, so what is checked is a private copy."""
        given, start = np.frombuffer(payload, np.uint8), self._bitmap_bytes
        # A payload that is too long for the staging buffer is invalid. It is copied only for the check to say why.
        copy = self._staging.numpy()[: len(given)] if len(given) <= self.host.capacity else given.copy()
        copy[:] = given
        blocks = list_blocks(self.host.layout, self.host.check(copy).used)
        find_blocks(self.host.spec, blocks, copy[start:].data)
        words = self._staging[start : start + -(-(len(copy) - start) // 4) * 4]
        return Uploaded(self, self.device.upload(torch.from_numpy(blocks)), self.device.upload(words))

    def add(self, payload: Uploaded, into: Tensor, weight: float = 1.0) -> None:
        """`into += weight * decoded`"""
        self._decode(payload, into, weight)

    def assign(self, payload: Uploaded, into: Tensor) -> None:
        """Sets the used tensors of `into` to the decoded values."""
        self._decode(payload, into, None)

    def _address(self, name: str, tensor: Tensor) -> int:
        return self.device.address(name, tensor, self.host.layout.size)

    def _place_slots(self, used: Flags | None) -> tuple[bytes, Tensor, int]:
        if used is None:
            used = np.ones(self._tensors, np.bool_)
        if not isinstance(used, np.ndarray) or used.dtype != np.bool_ or used.shape != (self._tensors,):
            raise ValueError(f"used must be a numpy array of {self._tensors} bools, not {used!r}")
        used = used.copy()
        bitmap = np.packbits(used, bitorder="little").tobytes()
        if self._slots is None or self._slots[0] != bitmap:
            blocks = list_blocks(self.host.layout, used)
            room = place_slots(self.host.spec, blocks)
            self._slots = bitmap, self.device.upload(torch.from_numpy(blocks)), room
        return self._slots

    def _encode(self, used: Flags | None, inputs: Inputs) -> memoryview:
        device, (bitmap, blocks, room) = self.device, self._place_slots(used)
        slots = device.empty(0 if self.host.spec.exact else room, torch.uint8)
        offsets, out = device.empty(len(blocks) + 2, torch.int64), device.empty(room, torch.uint8)
        outputs = slots.data_ptr(), offsets.data_ptr(), out.data_ptr()
        device.kernels.encode(device.stream(), self.host.spec, _table(blocks), inputs, *outputs)
        length, non_finite = device.download(offsets[-2:]).tolist()
        if non_finite:
            raise NonFiniteError("the values to encode hold a NaN or an infinity")
        payload = self._staging[: len(bitmap) + length]
        device.download(out[:length], payload[len(bitmap) :])
        view = payload.numpy().data
        view[: len(bitmap)] = bitmap
        return view

    def _decode(self, payload: Uploaded, into: Tensor, weight: float | None) -> None:
        if payload.codec is not self:
            raise ValueError("the payload was uploaded by another codec")
        table, words, target = _table(payload.blocks), payload.words.data_ptr(), self._address("into", into)
        self.device.kernels.decode(self.device.stream(), self.host.spec, table, words, target, weight)


def _table(blocks: Tensor) -> Table:
    return Table(blocks.data_ptr(), len(blocks))


def probe(device: Device, spec: CodecSpec) -> None:
    """Raises CudaError unless every operation gives the host's bits."""
    host = Codec(spec, _PROBE_LAYOUT)
    ours, values, other = DeviceCodec(host, device), _probe_vector(1), _probe_vector(2)
    our_values, our_other = device.upload(torch.from_numpy(values)), device.upload(torch.from_numpy(other))

    def compare(operation: str, actual: memoryview | Tensor, expected: bytes | memoryview | Floats) -> None:
        found = device.download(actual).numpy().data if isinstance(actual, Tensor) else actual
        if bytes(found) != bytes(memoryview(expected)):  # type: ignore[arg-type]
            raise CudaError(f"its {operation} differs from the host's under {spec}")

    payload = bytes(host.encode(values, used=_PROBE_USED))
    compare("encoding", ours.encode(our_values, used=_PROBE_USED), payload)
    compare("encoding of a difference", ours.encode(our_values, minus=our_other), host.encode(values, minus=other))
    with_error = ours.encode_with_error(our_values, our_other, _FACTOR)
    compare("encoding with error feedback", with_error, host.encode_with_error(values, other, _FACTOR))
    compare("error feedback", our_other, other)

    uploaded = ours.upload(payload)
    ours.add(uploaded, our_other, -_FACTOR)
    host.add(payload, other, -_FACTOR)
    compare("addition", our_other, other)
    device.accumulate(our_other, our_values, _FACTOR)
    codec.accumulate(other, values, _FACTOR)
    compare("accumulation", our_other, other)
    ours.assign(uploaded, our_other)
    host.assign(payload, other)
    compare("assignment", our_other, other)


def _probe_vector(seed: int) -> Floats:
    """Gaussian, with blocks of ties, of few values, of none, around the denormals, and of most exponents."""
    rng = np.random.default_rng(seed)
    values = rng.standard_normal(_PROBE_LAYOUT.size, dtype=np.float32)
    ties, few, none, tiny, wide, _ = values[_PROBE_LAYOUT.span(2)].reshape(-1, BLOCK)
    ties[:] = (2 * ties).round()
    few[rng.random(BLOCK) > 0.002] = 0
    none[:] = 0
    for block, limit in ((tiny, 0x0100_0000), (wide, 0x7D00_0000)):  # as bits, since this thread may flush denormals
        bits = block.view(np.uint32)
        bits[:] = bits & 0x8000_0000 | rng.integers(0, limit, BLOCK, dtype=np.uint32)
    return values
