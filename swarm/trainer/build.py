"""From a run's Plan to a worker's model: find the Task, fit the worker's options to the run, and build the model."""

import dataclasses
import logging
from typing import Any

import torch

from swarm import packages
from swarm.bus.messages import Manifest, Plan
from swarm.codec import CodecSpec
from swarm.errors import UsageError
from swarm.optim import matrices
from swarm.options import Options, flag
from swarm.recipes import fingerprint
from swarm.recipes.attention import repeat_grouped_heads_on_gpus
from swarm.recipes.forward import seeded_model
from swarm.recipes.optimizers import optimizer_field
from swarm.recipes.text import language_model
from swarm.recipes.text.spec import TextSpec
from swarm.sync.flat import FlatModel
from swarm.task import Task
from swarm.trainer import hardware, memory_options, precision
from swarm.trainer.loader import SampleLoader
from swarm.trainer.local_steps import TRAINERS, LocalTrainer
from swarm.trainer.micro_batches import MicroBatchRunner

log = logging.getLogger(__name__)


class PlannedTask:
    """What a run's Plan asks this worker to train: the built-in task that it describes, or the worker's own Task."""

    def __init__(self, given: Task | None, plan: Plan, loader: SampleLoader | None = None) -> None:
        description = fingerprint.TaskDescription.decode(plan.recipe)
        self.plan, self._spec, self._fingerprint = plan, description.spec, description.fingerprint
        self.trainer_class = TRAINERS[plan.mode]
        if given and self._spec:
            raise UsageError("this run trains the built-in task: start the worker without --task")
        if (task := language_model.text_task(self._spec) if self._spec else given) is None:
            raise UsageError("this run trains a Task of its own: start the worker with the coordinator's --task")
        self._task, self._loader = task, loader

    def fit(self, options: Options, device: torch.device, is_group: bool = False) -> Options:
        is_exact = all(CodecSpec.parse(spec).exact for spec in (self.plan.up_codec, self.plan.down_codec))
        has_optimizer = self.trainer_class.has_optimizer
        fitted = fit_options(options, self._task, self._spec, has_optimizer, is_exact, device, is_group)
        check_optimizer_options(fitted, self.plan.optimization.optimizer)
        return fitted

    def build(self, device: torch.device, options: Options) -> tuple[Task, FlatModel]:
        """As `build_model`, and raises UsageError unless the model and the Task are the run's."""
        task, model = build_model(self._task, self._spec, self.plan.seed, device, options)
        theirs = self.plan.manifest
        difference = Manifest(model.specs(), theirs.samples if self._spec else len(task.data)).difference(theirs)
        if difference and self._spec:
            raise UsageError(f"this worker builds another model: {difference}; install the coordinator's versions")
        if not difference and self._fingerprint:
            difference = fingerprint.task_difference(task, model, self._fingerprint, self.trainer_class.has_optimizer)
        if difference:
            raise UsageError(
                f"this worker's task is not the run's: {difference}; start it with the same --task, "
                "and seed any data that it draws or splits at random"
            )
        return task, model

    def trainer(self, runner: MicroBatchRunner) -> LocalTrainer:
        return self.trainer_class(self.plan, self._spec, runner, self._loader)


def fit_options(
    options: Options,
    task: Task,
    spec: TextSpec | None,
    has_optimizer: bool,
    is_exact: bool,
    device: torch.device,
    is_group: bool = False,
) -> Options:
    """Resolve `auto`, and drop with a warning what does not apply, so that one command line serves any run."""
    changes: dict[str, Any] = {}

    def drop(name: str, reason: str, *parts: str) -> None:
        value, default = changes.get(name, getattr(options, name)), getattr(Options, name)
        changes[name] = tuple(each for each in value if each not in parts) if parts else default
        if changes[name] != value:
            shown = " ".join(each for each in value if each not in changes[name]) if default == () else value
            log.warning("ignoring %s %s: %s", flag(name), shown, reason)

    if not (spec and spec.llama):
        drop("recompute", "only --model llama has that; try block", "swiglu", "norm", "ffn", "qkv", "attention")
        drop("attention_chunks", "only --model llama has them")
    if not is_group:
        drop("parallel", "it needs several ranks, from torchrun or as in --device cuda:0,cuda:1")
    if not is_group or options.parallel != "fsdp":
        drop("reduce", "it is for a group of ranks with --parallel fsdp")
    if device.type == "cpu":
        drop("memory_fraction", "it is for a GPU")
    if options.precision == "fp8" and not precision.has_fp8(device):
        drop("precision", "this GPU has no fp8, which came with the RTX 40xx")
    elif options.precision == "fp8":
        packages.require("torchao.float8", "--precision fp8")
        drop("recompute", "its fused product would not be in fp8", "norm")
    if spec is None:
        drop("head_chunks", "a Task computes its own loss")
    else:
        drop("loader_workers", "the built-in task gets its tokens from the coordinator, and has nothing to load")
    if not hardware.has_own_memory(device):
        drop("offload", f"{device} works in host memory already")
    if optimizer_field(task) or not has_optimizer:
        reason = "the Task has its own optimizer" if has_optimizer else "in gradient mode a worker has no optimizer"
        drop("moment1_dtype", reason)
        drop("moment2_dtype", reason)
        drop("offload", reason, "optimizer")
    fitted = dataclasses.replace(options, **changes)
    if "block" in fitted.recompute or "residuals" in fitted.offload:
        fitted = dataclasses.replace(fitted, recompute=("block",))
    if fitted.precision != "auto":
        return fitted
    if spec and not is_exact:
        return dataclasses.replace(fitted, precision=precision.fast_precision(device))
    # A Task's code may not work under autocast, but TF32 changes no dtype. An exact run asks for fp32.
    return dataclasses.replace(fitted, precision="tf32" if precision.has_tf32(device) and not is_exact else "fp32")


def check_optimizer_options(fitted: Options, optimizer: str) -> None:
    """These are refused, not dropped, since a worker that was given them may have no room for the state in fp32."""
    given = [f"{flag(name)} bf16" for name in ("moment1_dtype", "moment2_dtype") if getattr(fitted, name) == "bf16"]
    given += ["--offload optimizer"] * ("optimizer" in fitted.offload)
    if optimizer in matrices.OPTIMIZERS and given:
        raise UsageError(
            f"this run's --optimizer {optimizer} keeps its state in fp32 on the device: "
            f"leave out {' and '.join(given)}, or train with --optimizer adamw"
        )


def build_model(
    task: Task, spec: TextSpec | None, seed: int, device: torch.device, options: Options
) -> tuple[Task, FlatModel]:
    """The Task, whose loss `--head-chunks` may replace, and its seeded model. `options` come from `fit_options`."""
    dtype = precision.AUTOCAST_DTYPES.get(options.precision)
    narrow = spec is not None and dtype == torch.bfloat16  # not for fp16, which may have to fall back to fp32
    model = seeded_model(task, seed, device, frozen_matrices=torch.bfloat16 if narrow else None)
    other = {torch.bfloat16: torch.float16, torch.float16: torch.bfloat16}[dtype] if dtype else None
    if any(parameter.dtype == other for parameter in model.module.parameters()):
        raise UsageError(f"--precision {options.precision} does not mix with this model's {other}: leave it out")
    repeat_grouped_heads_on_gpus()
    return memory_options.apply(options, task, spec, model.module, device), model
