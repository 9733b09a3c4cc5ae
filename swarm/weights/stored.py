"""A flat vector that is computed with in fp32 on the device, but may be kept in bf16, or in host memory."""

from collections.abc import Iterator

import torch
from torch import Tensor

from swarm.weights.dtypes import DTYPES
from swarm.weights.rounding import Rounder

# Floats at a time. A CPU wants them in its cache, and a GPU wants few launches.
_CPU_PIECE, _DEVICE_PIECE = 2**17, 2**24


class Stored:
    """Copies to and from the host are queued behind the device's other work, and the host waits for none of them."""

    def __init__(self, values: Tensor, device: torch.device, rounder: Rounder | None, is_apart: bool) -> None:
        self.values, self._device, self._rounder, self._is_apart = values, device, rounder, is_apart
        self.is_plain = values.dtype == torch.float32 and not is_apart

    @classmethod
    def of(cls, values: Tensor) -> "Stored":
        return cls(values, values.device, None, is_apart=False)

    @classmethod
    def zeros(cls, size: int, device: torch.device, dtype: str, rounder: Rounder, on_host: bool) -> "Stored":
        pinned = on_host and device.type == "cuda"
        values = torch.zeros(size, dtype=DTYPES[dtype], device="cpu" if on_host else device, pin_memory=pinned)
        return cls(values, device, rounder, on_host)

    def read(self, span: slice) -> Tensor:
        """In fp32 on the device. Only if the vector is plain is it a view."""
        return self.values[span].to(self._device, non_blocking=True, copy=self._is_apart).float()

    def write(self, span: slice, values: Tensor) -> None:
        if self._rounder and self.values.dtype == torch.bfloat16:
            values = self._rounder.to_bf16(values)
        if not self.is_plain or values.data_ptr() != self.values[span].data_ptr():
            self.values[span].copy_(values, non_blocking=True)

    def whole(self) -> Tensor:
        """In fp32 where it is kept, once the copies that are under way have arrived."""
        if self._is_apart and self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return self.values.float()


def pieces(span: slice, device: torch.device) -> Iterator[slice]:
    size = _CPU_PIECE if device.type == "cpu" else _DEVICE_PIECE
    return (slice(start, min(start + size, span.stop)) for start in range(span.start, span.stop, size))
