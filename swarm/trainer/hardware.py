"""What this machine has, and the settings that follow from it: devices and threads."""

import ctypes
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from swarm.errors import UsageError
from swarm.worker import gpu_advice
from swarm.worker.identity import usable_cores

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def pick_device(wanted: str | None) -> torch.device:
    if wanted in (None, "auto"):
        wanted = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    device = None
    try:
        device = torch.device(str(wanted))
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0].split(". ")[0]
        advice = gpu_advice.why_failing(device, error) if device and device.type == "cuda" else None
        problem = advice or f"{reason}; try cpu, cuda, cuda:N or mps"
        raise UsageError(f"cannot use --device {wanted}: {problem}") from None
    return device


def cuda_gpus() -> int:
    """How many torch can use. Asking takes none of their memory."""
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def pick_devices(wanted: str | None) -> list[torch.device]:
    """One device, or one for each rank if `wanted` is a comma-separated list."""
    if wanted is None or "," not in wanted:
        return [pick_device(wanted)]
    check_groups_work()
    devices = [rank_device(pick_device(name.strip())) for name in wanted.split(",")]
    if len({device.type for device in devices}) > 1:
        raise UsageError(f"--device {wanted} mixes kinds of device: start a worker for each kind")
    if devices[0].type == "cuda" and len(set(devices)) < len(devices):
        raise UsageError(f"--device {wanted} names a GPU twice: each rank needs its own, as in cuda:0,cuda:1")
    return devices


def check_groups_work() -> None:
    if sys.platform == "win32":
        raise UsageError(
            "a worker cannot have several ranks on Windows, where torch has no NCCL: start a worker for each GPU, "
            "as with --device cuda:0 and --device cuda:1, or run the group under WSL"
        )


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


def return_freed_memory_to_os() -> None:
    """glibc keeps freed blocks of up to 32 MB, and that fragmentation would cancel what other options save."""
    if platform.libc_ver()[0] == "glibc":
        for setting, size in ((_M_MMAP_THRESHOLD, 2**20), (_M_TRIM_THRESHOLD, 2**25)):
            ctypes.CDLL(None).mallopt(setting, size)


def trim_heap_before_logits(head: torch.nn.Module) -> None:
    """Unpacking weights leaves holes in glibc's heap, 0.2 GB at 1B parameters, and the logits come on top of them.

    A lower mmap threshold leaves none, but makes a step 60% slower.
    """

    def trim(layer: torch.nn.Module, inputs: object) -> None:
        if torch.is_grad_enabled():  # not for each generated token
            ctypes.CDLL(None).malloc_trim(0)

    if platform.libc_ver()[0] == "glibc":
        head.register_forward_pre_hook(trim)
