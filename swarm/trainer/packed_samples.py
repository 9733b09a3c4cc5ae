"""How a loader process hands samples to its worker: with all their tensors and arrays in one block of memory.

Left to itself, torch would share each tensor's whole storage, at the cost of a file descriptor and a round trip each.
"""

import math
import pickle  # only between a worker and its own children, as multiprocessing itself does
from contextlib import suppress
from io import BytesIO
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

_SHARED_BYTES = 2**16  # a smaller block goes through the pipe, which needs no round trip
_ALIGNMENT = 64  # bytes


class PackedSamples(NamedTuple):
    pickled: bytes
    spans: list[tuple[int, int]]  # the start and the length of each array
    block: Tensor | bytearray

    @classmethod
    def of(cls, samples: list[Any]) -> "PackedSamples":
        buffers: list[pickle.PickleBuffer] = []
        _SamplePickler(stream := BytesIO(), protocol=5, buffer_callback=buffers.append).dump(samples)
        arrays = [each.raw() for each in buffers]
        *starts, size = accumulate((math.ceil(len(each) / _ALIGNMENT) * _ALIGNMENT for each in arrays), initial=0)
        block = bytearray(size)
        for start, array in zip(starts, arrays, strict=True):
            block[start : start + len(array)] = array
        packed = cls(stream.getvalue(), list(zip(starts, map(len, arrays), strict=True)), block)
        if size >= _SHARED_BYTES:
            with suppress(RuntimeError):  # /dev/shm is full, as it soon is in a container; the pipe is only slower
                return packed._replace(block=torch.frombuffer(block, dtype=torch.uint8).share_memory_())  # type: ignore[no-untyped-call]
        return packed

    def unpack(self) -> list[Any]:
        block = self.block.numpy().data if isinstance(self.block, Tensor) else memoryview(self.block)
        samples: list[Any] = pickle.loads(self.pickled, buffers=[block[at : at + size] for at, size in self.spans])
        return samples


class _SamplePickler(pickle.Pickler):
    """Pickles a plain tensor as an array of its own values, which protocol 5 keeps out of the stream."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not Tensor or value.layout != torch.strided or not value.is_cpu:
            return NotImplemented
        if value.requires_grad or value.is_quantized or value.is_nested:
            return NotImplemented
        if not value.numel():
            return _empty_tensor, (value.dtype, tuple(value.shape))
        values = value.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
        return _tensor_from, (values.numpy(), value.dtype, tuple(value.shape))


def _tensor_from(values: np.ndarray[Any, Any], dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return torch.from_numpy(values).view(dtype).view(shape)


def _empty_tensor(dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return torch.empty(shape, dtype=dtype)
