"""A worker's options, fitted to the run that it has joined. One command line should serve any run."""

import dataclasses
import logging
from typing import Any

import torch

from swarm.bus.recipe import TextRecipe
from swarm.errors import UsageError
from swarm.fields import flag
from swarm.models.llama import Llama
from swarm.options import Options
from swarm.task import Task
from swarm.tasks.token_loss import TokenLoss
from swarm.weights.flat import FlatModel
from swarm.worker import hardware

log = logging.getLogger(__name__)


def fit_options(
    options: Options,
    task: Task,
    recipe: TextRecipe | None,
    mode: str,
    is_exact: bool,
    device: torch.device,
    is_group: bool = False,
) -> Options:
    """With nothing left to derive, and without those that do not apply, which it warns of."""
    changes: dict[str, Any] = {}

    def drop(name: str, reason: str, *parts: str) -> None:
        value, default = changes.get(name, getattr(options, name)), getattr(Options, name)
        changes[name] = tuple(each for each in value if each not in parts) if parts else default
        if changes[name] != value:
            shown = " ".join(each for each in value if each not in changes[name]) if default == () else value
            log.warning("ignoring %s %s: %s", flag(name), shown, reason)

    if not (recipe and recipe.llama):
        drop("recompute", "only --model llama has that; try block", "swiglu", "norm", "ffn", "qkv", "attention")
        drop("attention_chunks", "only --model llama has them")
    if not is_group:
        drop("parallel", "it needs several ranks, from torchrun or as in --device cuda:0,cuda:1")
    if recipe is None:
        drop("head_chunks", "a Task computes its own loss")
    if not hardware.has_own_memory(device):
        drop("offload", f"{device} works in host memory already")
    if mode == "gradient" or task.optimizer:
        reason = (
            "in gradient mode a worker has no optimizer" if mode == "gradient" else "the Task has its own optimizer"
        )
        drop("moment1_dtype", reason)
        drop("moment2_dtype", reason)
        drop("offload", reason, "optimizer")
    fitted = dataclasses.replace(options, **changes)
    if "block" in fitted.recompute or "residuals" in fitted.offload:
        fitted = dataclasses.replace(fitted, recompute=("block",))
    if fitted.precision == "auto":  # a Task's code may not bear autocast, and an exact run asks for fp32
        is_free = recipe is not None and not is_exact
        fitted = dataclasses.replace(fitted, precision=hardware.fast_precision(device) if is_free else "fp32")
    return fitted


def build_model(
    task: Task, recipe: TextRecipe | None, seed: int, device: torch.device, options: Options
) -> tuple[Task, FlatModel]:
    """The model, and the task with the loss to run it by. The options have been fitted."""
    if device.type == "cpu" and (options.recompute or options.head_chunks > 1 or options.attention_chunks > 1):
        hardware.release_freed_tensors()
    narrow = recipe is not None and options.precision == "bf16"  # not for fp16, which may have to give way to fp32
    model = FlatModel(task, seed, device, frozen_matrices=torch.bfloat16 if narrow else None)
    other = {"bf16": torch.float16, "fp16": torch.bfloat16}.get(options.precision)
    if any(parameter.dtype == other for parameter in model.module.parameters()):
        raise UsageError(f"--precision {options.precision} does not mix with this model's {other}: leave it out")
    if isinstance(model.module, Llama):
        model.module.economise(options.recompute, options.attention_chunks)
    if recipe and options.head_chunks > 1:
        task = dataclasses.replace(task, loss=TokenLoss(recipe, options.head_chunks))
    return task, model
