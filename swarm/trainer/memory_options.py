"""Applies the memory options to a model, and chooses the next one to turn on when a worker runs out of memory.

Only options that keep the results are turned on, so never those that store state in bf16.
"""

import dataclasses
import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from swarm import host
from swarm.errors import SwarmError
from swarm.options import Options
from swarm.recipes import frozen_layers
from swarm.recipes.text import language_model
from swarm.recipes.text.models.llama import Llama
from swarm.recipes.text.spec import TextSpec
from swarm.task import Task
from swarm.trainer import hardware

log = logging.getLogger(__name__)

# The cheapest in time comes first. "block" is a part of `--recompute`, and the rest, but for `--head-chunks`, of
# `--offload`.
SAVINGS = ("replica", "head_chunks", "block", "optimizer", "residuals", "gradients", "frozen")

_HEAD_CHUNKS = 8


class DeviceFullError(SwarmError):
    def __init__(self, device: torch.device, when: str) -> None:
        super().__init__(
            f"{device} runs out of memory {when}: the model or its samples are too large; close other programs that "
            "use it, or see the options under 'memory' in `swarm worker --help`"
        )


@contextmanager
def explaining_a_full_gpu(device: torch.device, when: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not is_gpu_full(error):
            raise
        raise DeviceFullError(device, when) from None


def is_gpu_full(error: BaseException) -> bool:
    """As opposed to the host. Libraries such as cuBLAS report it in their own words, and MPS as a RuntimeError."""
    is_of_gpu = any(name in str(error) for name in ("CUDA", "CUBLAS", "CUDNN", "HIP", "MPS"))
    return isinstance(error, torch.OutOfMemoryError) or (is_of_gpu and host.is_out_of_memory(error))


def apply(options: Options, task: Task, spec: TextSpec | None, module: nn.Module, device: torch.device) -> Task:
    """The options that the built-in models have themselves. Returns the Task, whose loss `--head-chunks` replaces."""
    if device.type == "cpu" and (options.recompute or options.head_chunks > 1 or options.attention_chunks > 1):
        hardware.return_freed_memory_to_os()
    if "frozen" in options.offload:
        frozen_layers.offload(module)
    if isinstance(module, Llama):
        module.set_memory_options(options.recompute, options.attention_chunks)
    if spec and options.head_chunks > 1:
        return dataclasses.replace(task, loss=language_model.TokenLoss(spec, options.head_chunks))
    return task


def with_next_saving(options: Options, usable: Collection[str], device: torch.device, when: str) -> Options:
    """The options with the cheapest usable saving that they lack, which is logged. Raises if there is none."""
    for saving in (each for each in SAVINGS if each in usable):
        if saving == "head_chunks":
            flags = f"--head-chunks {_HEAD_CHUNKS}"
            leaner = dataclasses.replace(options, head_chunks=max(_HEAD_CHUNKS, options.head_chunks))
        elif saving == "block":
            flags, leaner = "--recompute block", dataclasses.replace(options, recompute=("block",))
        else:
            flags, leaner = f"--offload {saving}", dataclasses.replace(options, offload=(*options.offload, saving))
        if leaner != options:
            log.warning("%s runs out of memory %s; going on with %s", device, when, flags)
            return leaner
    raise DeviceFullError(device, when)
