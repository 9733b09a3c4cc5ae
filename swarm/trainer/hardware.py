"""What this machine has, and the settings that follow from it: devices, threads and mixed precision."""

import ctypes
import logging
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Literal

import psutil
import torch

from swarm.errors import UsageError
from swarm.sync.serialize import DTYPES
from swarm.worker.identity import usable_cores

log = logging.getLogger(__name__)

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
_INITIAL_LOSS_SCALE, _MAX_LOSS_SCALE = 2.0**16, 2.0**24
_GROWTH_INTERVAL = 2000  # steps without an overflow, after which the loss scale doubles


def pick_device(wanted: str | None) -> torch.device:
    if wanted in (None, "auto"):
        wanted = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        device = torch.device(str(wanted))
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0].split(". ")[0]
        raise UsageError(f"cannot use --device {wanted}: {reason}; try cpu, cuda, cuda:N or mps") from None
    return device


def pick_devices(wanted: str | None) -> list[torch.device]:
    """One device, or one for each rank if `wanted` is a comma-separated list."""
    if wanted is None or "," not in wanted:
        return [pick_device(wanted)]
    devices = [rank_device(pick_device(name.strip())) for name in wanted.split(",")]
    if len({device.type for device in devices}) > 1:
        raise UsageError(f"--device {wanted} mixes kinds of device: start a worker for each kind")
    if devices[0].type == "cuda" and len(set(devices)) < len(devices):
        raise UsageError(f"--device {wanted} names a GPU twice: each rank needs its own, as in cuda:0,cuda:1")
    return devices


def rank_device(device: torch.device) -> torch.device:
    if device.type not in ("cpu", "cuda"):
        raise UsageError(f"a group's ranks run on cpu or cuda, not on {device}")
    return torch.empty(0, device=device).device  # "cuda" becomes "cuda:N"


@contextmanager
def compute_threads(threads: int) -> Iterator[None]:
    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)  # in this thread only; attention makes many denormals, and CPUs are slow on them
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


def pick_threads(wanted: int | None, workers: int = 1) -> int:
    cores = min(usable_cores(), torch.get_num_threads())  # the latter respects OMP_NUM_THREADS
    return max(1, cores // max(1, workers)) if wanted is None else wanted


def free_memory(device: torch.device) -> int:
    return int(torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available)


def has_own_memory(device: torch.device) -> bool:
    return device.type == "cuda"


def fast_precision(device: torch.device) -> Literal["fp32", "bf16", "fp16"]:
    """The precision of the GPU's tensor cores: fp16 from compute capability 7, and bf16 from 8."""
    major = torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0
    return "bf16" if major >= 8 else "fp16" if major == 7 else "fp32"


def return_freed_memory_to_os() -> None:
    """glibc keeps freed blocks of up to 32 MB, and that fragmentation would cancel what recomputation saves."""
    if platform.libc_ver()[0] == "glibc":
        for setting, size in ((_M_MMAP_THRESHOLD, 2**20), (_M_TRIM_THRESHOLD, 2**25)):
            ctypes.CDLL(None).mallopt(setting, size)


class Precision:
    """Autocast, and dynamic loss scaling for fp16. A step that overflows is repeated, so no sample is skipped."""

    def __init__(self, name: str, device: torch.device) -> None:
        self.name, self._device = name, device
        self.loss_scale = _INITIAL_LOSS_SCALE if name == "fp16" else 1.0
        self._good_steps = 0

    @property
    def may_overflow(self) -> bool:
        return self.name == "fp16"

    def autocast(self) -> AbstractContextManager[object]:
        if self.name == "fp32":
            return nullcontext()
        # The cache would hold a 16-bit copy of every weight until forward ends, even those of recomputed blocks.
        return torch.autocast(self._device.type, DTYPES[self.name], cache_enabled=False)

    def record_good_step(self) -> None:
        self._good_steps += 1
        if self.may_overflow and self._good_steps % _GROWTH_INTERVAL == 0:
            self.loss_scale = min(_MAX_LOSS_SCALE, 2 * self.loss_scale)

    def record_overflow(self, in_forward: bool) -> None:
        self._good_steps = 0
        if in_forward or self.loss_scale == 1:
            log.warning("values are out of fp16's range; going on in fp32 (--precision bf16 has fp32's range)")
            self.name, self.loss_scale = "fp32", 1.0
        else:
            self.loss_scale /= 2
            log.debug("the gradient overflowed; the loss scale is now %g", self.loss_scale)
