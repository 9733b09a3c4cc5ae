"""Host memory for copies to and from a GPU. Such a copy is faster if the memory is pinned, and only then asynchronous.

torch rounds a pinned allocation up to a power of two, so 4.6 GiB would lock 8. Large vectors are therefore pinned in
pieces. A system pins only so much, Windows about half of its RAM, and the rest is then ordinary pageable memory.
"""

import logging
from bisect import bisect_right
from collections.abc import Iterator
from functools import cache
from itertools import accumulate

import torch
from torch import Tensor

log = logging.getLogger(__name__)

_LARGEST_PIECE, _SMALLEST_PIECE = 2**26, 2**20  # bytes


def host_empty(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A vector in one piece, for copies to and from `device`. It is pinned unless it is larger than a piece."""
    if device.type == "cuda" and size * dtype.itemsize <= _LARGEST_PIECE:
        try:
            return torch.empty(size, dtype=dtype, device="cpu", pin_memory=True)
        except RuntimeError:
            _warn_once()
    return torch.empty(size, dtype=dtype, device="cpu")


@cache
def _warn_once() -> None:
    log.warning("the system will pin no more memory, so some copies to and from the GPU will be slower")


class HostVector:
    """A vector in pieces whose sizes are powers of two. Copies to and from the device are only queued."""

    def __init__(self, size: int, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self._device = dtype, device
        self.pieces: list[Tensor] = []
        while size:
            whole = min(_LARGEST_PIECE // dtype.itemsize, 1 << size.bit_length() - 1)
            self.pieces.append(host_empty(whole if size * dtype.itemsize > _SMALLEST_PIECE else size, dtype, device))
            size -= len(self.pieces[-1])
        self._starts = [0, *accumulate(map(len, self.pieces))]

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, start: int, into: Tensor) -> Tensor:
        """Fills a vector on the device with the values from `start` on."""
        for own, theirs in self._overlaps(start, into):
            theirs.copy_(own, non_blocking=self._device.type == "cuda")
        return into

    def write(self, start: int, values: Tensor) -> None:
        for own, theirs in self._overlaps(start, values):
            own.copy_(theirs, non_blocking=self._device.type == "cuda")

    def joined(self, dtype: torch.dtype) -> Tensor:
        """A copy in one piece. This waits for the copies that are under way."""
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return self.read(0, torch.empty(len(self), dtype=dtype, device="cpu"))

    def _overlaps(self, start: int, other: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        index, done = bisect_right(self._starts, start) - 1, 0
        while done < len(other):
            own = self.pieces[index][start + done - self._starts[index] :][: len(other) - done]
            yield own, other[done : done + len(own)]
            index, done = index + 1, done + len(own)
