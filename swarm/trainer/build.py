"""From a run's Plan to a worker's model: find the Task, fit the worker's options to the run, and build the model."""

import dataclasses
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from swarm import packages
from swarm.bus.messages import Manifest, Plan
from swarm.errors import UsageError
from swarm.optim import matrices
from swarm.options import Options, flag
from swarm.recipes import fingerprint, frozen_layers
from swarm.recipes.attention import repeat_grouped_heads_on_gpus
from swarm.recipes.forward import seeded_model
from swarm.recipes.frozen_layers import Storage
from swarm.recipes.grpo.policies import use_as_reference
from swarm.recipes.optimizers import optimizer_field
from swarm.recipes.text import base_files, language_model
from swarm.recipes.text.models import hf
from swarm.recipes.text.spec import TextSpec
from swarm.sync.flat import FlatModel, FlatWeights, named_tensors
from swarm.task import Task
from swarm.trainer import footprint, hardware, local_steps, memory_options, precision
from swarm.trainer.loader import SampleLoader
from swarm.trainer.local_steps import TRAINERS, LocalTrainer
from swarm.trainer.micro_batches import MicroBatchRunner
from swarm.worker.downloads import Downloads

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
        self._base_paths: list[Path] | None = None

    def fit(self, options: Options, device: torch.device, is_group: bool = False) -> Options:
        has_optimizer, is_exact = self.trainer_class.has_optimizer, local_steps.is_exact(self.plan)
        has_frozen = any(spec.role == "frozen" and len(spec.shape) == 2 for spec in self.plan.manifest.tensors)
        fitted = fit_options(options, self._task, self._spec, has_optimizer, is_exact, device, is_group, has_frozen)
        check_optimizer_options(fitted, self.plan.optimization.optimizer)
        return fitted

    def find_base(self, device: torch.device, options: Options, downloads: Downloads) -> None:
        """With --adapters-only. A base that cannot fit is refused before it is downloaded."""
        if self._spec and (base := self._spec.external_base) and self._base_paths is None:
            footprint.check_base_fits(self._spec, options, device)
            self._base_paths = base_files.find(base, options.base, downloads)

    def build(
        self, device: torch.device, options: Options, downloads: Downloads | None = None
    ) -> tuple[Task, FlatModel]:
        """Raises UsageError unless the model and the Task are the run's. Only rank 0 can use `downloads`."""
        spec, seed, downloads = self._spec, self.plan.seed, downloads or Downloads()
        self.find_base(device, options, downloads)
        if unpacks_on_cpu := device.type == "cpu" and (self._base_paths or options.quantize != "none"):
            hardware.return_freed_memory_to_os()
        if spec and self._base_paths:
            model: FlatModel = language_model.with_base(spec, seed, self._base_paths, _storage(device, options))
            self._check(model)
        elif options.quantize != "none":
            model = self._quantized(device, options, downloads)
        else:
            self._check(model := seeded_model(self._task, seed, device, _frozen_matrices(spec, options)))
        if unpacks_on_cpu and (head := frozen_layers.output_head(model.module)) is not None:
            hardware.trim_heap_before_logits(head)
        use_as_reference(model.module, model.initial)
        return _prepared(self._task, spec, model, device, options), model

    def _quantized(self, device: torch.device, options: Options, downloads: Downloads) -> FlatModel:
        """The device may have no room for the model unquantized. A Task's is built on the host, and ours nowhere."""
        is_built_in, seed = bool(self._spec), self.plan.seed
        if self._spec and self._spec.hf:
            built = FlatWeights(named_tensors(module := hf.without_base(self._spec.hf)))
        else:
            module = (built := seeded_model(self._task, seed)).module
        self._check(built)
        constants = built.constants()

        def frozen() -> Iterator[tuple[str, Tensor]]:
            for name, tensor in downloads.frozen_tensors(self.plan, None if is_built_in else constants):
                if name in built.frozen:
                    yield name, tensor.detach().clone()  # it may be mapped from the cache's file
                else:
                    constants[name].copy_(tensor)

        frozen_layers.load(module, frozen(), _storage(device, options), is_language_model=is_built_in)
        if not any(frozen_layers.packed_matrices(module)):
            log.warning("--quantize %s has no effect: this model has no frozen nn.Linear", options.quantize)
        model = FlatModel(module, device)
        model.initial = built.initial
        return model

    def _check(self, model: FlatWeights) -> None:
        """If the run has initial tensors, the model first gets room for them."""
        if any(each.role == "initial" for each in self.plan.manifest.tensors):
            model.keep_initial()
        task, theirs = self._task, self.plan.manifest
        difference = Manifest(model.specs(), theirs.samples if self._spec else len(task.data)).difference(theirs)
        if difference and self._spec:
            raise UsageError(f"this worker builds another model: {difference}; install the coordinator's versions")
        if not difference and self._fingerprint:
            assert isinstance(model, FlatModel)
            difference = fingerprint.task_difference(task, model, self._fingerprint, self.trainer_class.has_optimizer)
        if difference:
            raise UsageError(
                f"this worker's task is not the run's: {difference}; start it with the same --task, "
                "and seed any data that it draws or splits at random"
            )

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
    has_frozen: bool = True,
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
    has_base = bool(spec and spec.external_base)
    if not has_base:
        drop("base", "it is for a run with --adapters-only")
    if is_group and options.parallel == "fsdp":
        drop("quantize", "--parallel fsdp shards only plain tensors")
    elif has_base and spec and spec.hf and spec.hf.quantized:
        drop("quantize", f"the base model was published in {spec.hf.quantized}, and is used as it is")
    elif is_group and not has_base:
        drop("quantize", "a group of ranks can quantize only in a run with --adapters-only")
    elif not (has_base or (spec.hf and spec.hf.lora if spec else has_frozen)):
        drop("quantize", "it is for frozen weights, and this run trains them all")
    is_quantized = changes.get("quantize", options.quantize) != "none"
    is_packed = is_quantized or (has_base and not (is_group and options.parallel == "fsdp"))
    if is_quantized or (has_base and spec and spec.hf and spec.hf.quantized):
        packages.require("bitsandbytes", f"--quantize {options.quantize}" if is_quantized else "a quantized base model")
    if not is_packed:
        drop("offload", "it is for a base that is quantized or --adapters-only, and not sharded", "frozen")
    if options.precision == "fp8" and is_packed:
        drop("precision", "it is not for a base that is quantized or --adapters-only")
    elif options.precision == "fp8" and not precision.has_fp8(device):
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
    model = seeded_model(task, seed, device, _frozen_matrices(spec, options))
    return _prepared(task, spec, model, device, options), model


def _prepared(task: Task, spec: TextSpec | None, model: FlatModel, device: torch.device, options: Options) -> Task:
    dtype = precision.AUTOCAST_DTYPES.get(options.precision)
    other = {torch.bfloat16: torch.float16, torch.float16: torch.bfloat16}[dtype] if dtype else None
    if spec is None and any(parameter.dtype == other for parameter in model.module.parameters()):
        raise UsageError(f"--precision {options.precision} does not mix with this model's {other}: leave it out")
    repeat_grouped_heads_on_gpus()
    return memory_options.apply(options, task, spec, model.module, device)


def _frozen_matrices(spec: TextSpec | None, options: Options) -> torch.dtype | None:
    return _matrix_dtype(options) if spec else None


def _matrix_dtype(options: Options) -> torch.dtype | None:
    """What frozen matrices can be narrowed to. Not fp16, which may have to fall back to fp32."""
    return torch.bfloat16 if precision.AUTOCAST_DTYPES.get(options.precision) == torch.bfloat16 else None


def _storage(device: torch.device, options: Options) -> Storage:
    plain = (_matrix_dtype(options) or torch.float32) if options.parallel == "fsdp" else None
    return Storage(device, options.quantize, "frozen" in options.offload, plain)
