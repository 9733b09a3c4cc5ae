"""How much of a GPU's memory a worker may take, and the micro-batch size that fills it.

The figures are the allocator's own, and the host knows them without waiting for the device.
"""

import math
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

_FILLED = 0.9  # of the usable memory. The rest is for fragmentation, and for passes that are longer than the measured
_GROWTH = 4  # from one measured pass to the next
_DRIVER_BYTES = 2**28  # for what is not allocated through torch, such as the kernels that it loads on first use


def cap_allocator(device: torch.device, fraction: float | None) -> None:
    """Make torch raise past `--memory-fraction`, and on Windows also where the GPU is full.

    Windows' driver, which WSL uses too, would spill into host memory instead, and run several times slower.
    """
    if device.type == "mps" and fraction:
        torch.mps.set_per_process_memory_fraction(fraction)
    elif device.type == "cuda":
        if _driver_spills():
            free, total = torch.cuda.mem_get_info(device)
            fraction = min(fraction or 1.0, max(1, free + torch.cuda.memory_reserved(device) - _DRIVER_BYTES) / total)
        if fraction:
            torch.cuda.set_per_process_memory_fraction(fraction, device.index)


def _driver_spills() -> bool:
    return sys.platform == "win32" or "microsoft" in platform.release().lower()


def release_cached(device: torch.device) -> None:
    if device.type in ("cuda", "mps"):
        getattr(torch, device.type).empty_cache()


class MicroBatchGrowth:
    """Measures the peak of each pass that is larger than any before, and so finds how many samples fit.

    Part of a peak does not grow with the samples, such as the gradient of the largest weight. Dividing all of it among
    them errs on the safe side, and by less with each larger pass.
    """

    def __init__(self, device: torch.device, fraction: float | None) -> None:
        self._device, self._fraction = device, fraction or 1.0
        self._samples = self._peak = 0  # of the largest pass so far
        self._limit, self._usable_at_limit = math.inf, 0.0

    def hold_at(self, samples: int) -> None:
        """After a pass has run out of memory. The limit lasts until there is clearly more, as when a game has ended."""
        self._limit, self._usable_at_limit = samples, self._usable()

    def is_largest(self, samples: int) -> bool:
        return samples > self._samples

    @contextmanager
    def measuring(self, samples: int) -> Iterator[None]:
        before = self._allocated()
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)
            yield
            peak = torch.cuda.max_memory_allocated(self._device)
        else:  # MPS counts no peak, but its cache keeps what a pass has needed
            torch.mps.empty_cache()
            yield
            peak = torch.mps.driver_allocated_memory()
        self._samples, self._peak = samples, max(1, peak - before)

    def fitting(self) -> int | None:
        """Between passes: how many samples the next may have. None until a pass has been measured."""
        if not self._samples:
            return None
        usable = _FILLED * self._usable()
        if usable > self._usable_at_limit:
            self._limit = math.inf
        fitting = (usable - self._allocated()) * self._samples / self._peak
        return max(1, int(min(_GROWTH * self._samples, self._limit, fitting)))

    def _allocated(self) -> int:
        is_cuda = self._device.type == "cuda"
        return int(torch.cuda.memory_allocated(self._device) if is_cuda else torch.mps.current_allocated_memory())

    def _usable(self) -> float:
        """What this process holds and what it could still get, up to its cap."""
        if self._device.type == "cuda":
            free, total = torch.cuda.mem_get_info(self._device)
            cap = total * torch.cuda.get_per_process_memory_fraction(self._device.index)
            return float(min(cap, free + torch.cuda.memory_reserved(self._device)))
        cap = self._fraction * torch.mps.recommended_max_memory()  # the memory is the host's, and others use it too
        return float(min(cap, psutil.virtual_memory().available + torch.mps.driver_allocated_memory()))
