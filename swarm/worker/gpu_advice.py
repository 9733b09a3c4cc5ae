"""What to tell a user whose GPU torch cannot use. Workers and `swarm doctor` give the same advice."""

import logging
import os
import shutil

import torch

log = logging.getLogger(__name__)

_OR_BY_HAND = "or install another build of torch, as https://pytorch.org/get-started says"


def why_unused() -> str | None:
    """None unless this machine has a GPU's driver, and torch finds no GPU."""
    if torch.cuda.is_available() or (vendor := _driver_vendor()) is None:
        return None
    is_nvidia = vendor == "NVIDIA"
    if not (torch.version.cuda if is_nvidia else torch.version.hip):
        build = "a CUDA" if torch.version.cuda else "a ROCm" if torch.version.hip else "a CPU"
        reason = f"torch is {build} build: install swarm again with uv's --torch-backend auto, {_OR_BY_HAND}"
    elif (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        reason = f"torch finds no GPU with CUDA_VISIBLE_DEVICES={visible!r}: unset it"
    elif is_nvidia:
        reason = f"torch finds no GPU: see whether nvidia-smi lists one, and a driver for CUDA {torch.version.cuda}"
    else:
        reason = "torch finds no GPU: see whether rocminfo lists one, and whether you are in the render group"
    return f"an {vendor} driver is here, but {reason}"


def warn_if_unused() -> None:
    """For a worker that is about to train on the CPU."""
    if advice := why_unused():
        log.warning("training on the CPU: %s", advice)


def why_failing(device: torch.device, error: Exception) -> str | None:
    """Advice for a CUDA device on which a first kernel has failed, if the cause is a known one."""
    if "no kernel image" not in str(error):
        return why_unused()
    is_old = torch.cuda.get_device_capability(device) < (7, 5)  # only CUDA 12.6's builds still have code for those
    return (
        f"this build of torch has no code for the {torch.cuda.get_device_name(device)}: "
        f"install swarm again with uv's --torch-backend {'cu126' if is_old else 'auto'}, {_OR_BY_HAND}"
    )


def _driver_vendor() -> str | None:
    if os.path.exists("/proc/driver/nvidia/version") or shutil.which("nvidia-smi"):
        return "NVIDIA"
    return "AMD" if os.path.exists("/dev/kfd") else None
