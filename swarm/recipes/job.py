"""Resolves a Task and a Config into the run's length and optimizer settings, and checks them before a start.

A start, a dry run and `swarm eval` all begin with a `Job`. That class suits a user's Task, about which little is
known; `TextJob` overrides it for the built-in language model.
"""

import logging
import math
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch
from torch import nn
from torch.nn.modules.dropout import _DropoutNd

from swarm import host
from swarm.bus.messages import OptimizerSettings, Ranges
from swarm.config import OPTIMIZER_SETTINGS, Config, codecs, is_non_default, min_local_steps, peak_lr
from swarm.coordinator.early_stopping import check_settings, criterion
from swarm.coordinator.recipe import ValidationOnWorkers, warn_if_short
from swarm.errors import UsageError, first_few, first_line
from swarm.limits import MAX_RUN_SAMPLES
from swarm.monitor.formatting import plural
from swarm.optim import inner, matrices, schedule
from swarm.options import flag
from swarm.recipes.forward import metric_names, seeded_model, validation_seconds
from swarm.recipes.grpo.policies import is_policy
from swarm.recipes.optimizers import optimizer_factory, optimizer_field
from swarm.recipes.order import INDEX_BYTES
from swarm.recipes.text.spec import TextSpec
from swarm.recipes.training_mode import enter_training_mode, report_training_mode
from swarm.storage import checkpoints
from swarm.storage.run_dir import RunDir
from swarm.sync.flat import FlatModel
from swarm.task import Task

log = logging.getLogger(__name__)


_DEFAULT_STEPS = 1000
SLOW_VALIDATION_S = 300.0  # on the coordinator; a slower one goes to the workers
_SURELY_QUICK = 10**9  # parameters times validation samples, below which a validation is not even timed


class ModelSize(NamedTuple):
    """Numbers of parameters. Tied ones count once."""

    trained: int
    frozen: int = 0


class Job:
    spec: TextSpec | None = None

    def __init__(self, task: Task) -> None:
        self.task = task

    def steps(self, config: Config) -> int:
        """The length of the run."""
        flags, steps = self._requested_length(config)
        if steps > MAX_RUN_SAMPLES // config.batch_size:
            raise UsageError(
                f"{flags} makes a run of more than {MAX_RUN_SAMPLES:.2g} samples, which is the limit: "
                "give a shorter length; a finished run can be resumed with a longer one"
            )
        return max(1, math.ceil(steps))

    def _requested_length(self, config: Config) -> tuple[str, float]:
        """The flags that set the length, for a message, and the number of steps that they ask for."""
        if config.epochs is not None:
            return f"--epochs {config.epochs:g}", config.epochs * len(self.task.data) / config.batch_size
        steps = config.steps or _DEFAULT_STEPS
        return f"--steps {steps} with --batch-size {config.batch_size}", steps

    @property
    def model_size(self) -> ModelSize | None:
        """None if the model must be built to be counted."""
        return None

    def coordinator_model(self, seed: int) -> FlatModel:
        return seeded_model(self.task, seed)

    def is_pretraining(self, config: Config) -> bool:
        """Whether the run is known to train a language model from random weights."""
        return False

    def with_default_lr(self, config: Config) -> Config:
        return config

    def validation_batch_size(self, config: Config) -> int:
        return config.batch_size

    def validation_seconds(self, config: Config, model: FlatModel | None) -> float:
        """On the coordinator. Infinite if it cannot validate. Only a job that knows its size can do without `model`."""
        assert model
        if sum(each.numel() for each in model.state().values()) * len(self.task.validation or ()) < _SURELY_QUICK:
            return 0.0
        try:
            return validation_seconds(self.task, model, self.validation_batch_size(config), SLOW_VALIDATION_S)
        except Exception as error:  # it may need a GPU
            log.warning("the Task's validation fails on the coordinator, so workers will do it: %s", first_line(error))
            return math.inf

    def lease_payload(self, positions: Ranges, seed: int) -> bytes:
        """The samples that go out with a lease. There are none where workers have their own copy of the data."""
        return b""

    def sample_bytes(self) -> tuple[float, float]:
        """The memory that each sample of a lease takes on the coordinator and on a worker."""
        return 0, INDEX_BYTES

    def check_model_memory(self, local_workers: int) -> None:
        """Refuses a model that cannot fit on this machine, if its size is known."""

    def check_model(self, module: nn.Module) -> None:
        """Warns of what the model, with its initial weights, cannot learn from this data."""


def check_memory(job: Job, config: Config, local_workers: int) -> None:
    """Refuses, before the model is built, a run that cannot fit here with `local_workers` beside the coordinator."""
    check_round_memory(job, config, local_workers, workers_here=local_workers)
    job.check_model_memory(local_workers)


def check_round_memory(job: Job, config: Config, workers: int, workers_here: int) -> None:
    """Refuses a round whose samples cannot fit. The first round is shared among the workers that the run waits for."""
    round_steps = min(job.steps(config), min_local_steps(config))
    samples = round_steps * config.batch_size
    lease = samples / max(workers, config.min_workers)
    on_coordinator, on_worker = (lease * each for each in job.sample_bytes())
    host.require_memory(
        f"a round of {samples:,} samples (--batch-size {config.batch_size} times {plural(round_steps, 'step')})",
        "give a smaller --batch-size or fewer --local-steps" if round_steps > 1 else "give a smaller --batch-size",
        max(on_coordinator, on_worker if workers_here else 0),
        on_worker * workers_here,
    )


def optimizer_settings(job: Job, config: Config, model: FlatModel | None, is_resumed: bool) -> OptimizerSettings:
    """The optimizer's settings, with the peak learning rate that applies. Without a `model` it has no matrices."""
    steps, min_lr = job.steps(config), config.min_lr
    if field := optimizer_field(job.task):
        assert model
        factory = optimizer_factory(job.task, lambda: model)
        parameters = dict(zip(model.trained, model.parameters, strict=True))
        optimizers = inner.build(factory, parameters, schedule.resolve(config, steps))
        peak, source = _peak_lr(optimizers, model, field), f"the peak rate of {field}"
    else:
        peak = peak_lr(config if config.optimizer == "lbfgs" else job.with_default_lr(replace(config, min_lr=None)))
        source = "this model's default"
    if min_lr is not None and min_lr > peak:
        if not field:
            raise UsageError(f"--min-lr {min_lr:g} is above --lr {peak:g}, {source}: lower it, or give a higher --lr")
        if not is_resumed or min_lr != _saved_settings(config).get("min_lr"):
            raise UsageError(f"--min-lr {min_lr:g} is above {peak:g}, {source}: lower it, or raise the optimizer's lr")
        floor = peak * min(1.0, min_lr / peak_lr(config))  # the schedule that the run has had so far
        log.warning(
            "the run's --min-lr %g is above %g, %s, so the rate falls to %g; give a lower --min-lr to choose",
            *(min_lr, peak, source, floor),
        )
        config = replace(config, min_lr=floor)
    settings = schedule.resolve(config, steps, peak)
    if model and config.optimizer in matrices.OPTIMIZERS and not field:
        return msgspec.structs.replace(settings, matrices=matrices.hidden_matrices(model.module))
    return settings


def log_warnings(job: Job, config: Config, model: FlatModel | None, settings: OptimizerSettings) -> None:
    """Logs where the run will not do what its settings or its Task seem to say."""
    names, reason = unused_settings(config, job.task)
    if given := [f"{flag(name)} {getattr(config, name)}" for name in names if is_non_default(config, name)]:
        log.warning("ignoring %s: %s", ", ".join(given), reason)
    if field := optimizer_field(job.task):
        falls = f" and falls to {settings.min_lr:g}" * (config.schedule != "constant")
        log.info("%s's highest learning rate peaks at %g%s", field, settings.lr, falls)
    elif settings.matrices:
        log.info("--optimizer %s trains %s, and AdamW the rest", config.optimizer, first_few(list(settings.matrices)))
    elif model and config.optimizer in matrices.OPTIMIZERS:
        log.warning("--optimizer %s found no hidden nn.Linear to train, so AdamW trains all", config.optimizer)
    if config.schedule == "constant" and config.min_lr is not None:
        log.warning("ignoring --min-lr %g: --schedule constant has no decay", config.min_lr)
    if config.outer_whitening and config.mode != "delta":
        log.warning("ignoring --outer-whitening %s: gradient mode has no outer optimizer", config.outer_whitening)
    elif config.outer_whitening and model and not matrices.hidden_matrices(model.module):
        log.warning("ignoring --outer-whitening %s: the model trains no hidden nn.Linear", config.outer_whitening)
    if job.task.metrics and job.task.validation is None:
        log.warning("ignoring Task.metrics: they are taken over Task.validation, and the Task has none")
    # The built-in models always come in training mode, and GRPO switches dropout off by itself.
    if model and job.spec is None and not is_policy(model.module):
        report_training_mode(model.module, enter_training_mode(model.module))
        modules = model.module.named_modules()
        dropouts = [name for name, each in modules if isinstance(each, _DropoutNd) and each.training and each.p]
        if config.optimizer == "lbfgs" and dropouts:
            message = "L-BFGS takes the noise of dropout for curvature, and may diverge: set the rate of %s to 0"
            log.warning(message, first_few(dropouts))
    warn_if_short(config, settings.steps)


def plan_validation(job: Job, config: Config, model: FlatModel | None) -> ValidationOnWorkers | None:
    """None if the coordinator validates. A fault in the metrics, --keep-best or --patience shows here, at the start."""
    task, batch_size, wanted = job.task, job.validation_batch_size(config), criterion(config)[0]
    samples, seconds = len(task.validation) if task.validation is not None else 0, 0.0
    if samples and config.validate_on != "coordinator":
        seconds = math.inf if config.validate_on == "workers" else job.validation_seconds(config, model)
    if config.keep_best or config.patience or task.metrics:
        names = None if not samples else [wanted] * bool(task.metrics)  # only a worker can tell whether it is there
        if samples and model and seconds < math.inf:
            names = metric_names(task, model, batch_size, wanted)
        if config.keep_best or config.patience:
            check_settings(config, names)
    if seconds <= SLOW_VALIDATION_S:
        return None
    if seconds < math.inf:
        log.info("workers will validate, since that would take about %.0f minutes here (--validate-on)", seconds / 60)
    return ValidationOnWorkers(samples, batch_size, is_required=seconds == math.inf)


def check_lbfgs(config: Config, task: Task) -> None:
    """L-BFGS estimates curvature from the difference of two gradients, so it mistakes any noise for curvature."""
    if config.optimizer != "lbfgs":
        return
    if field := optimizer_field(task):
        raise UsageError(f"--optimizer lbfgs and {field} exclude each other: give one")
    if config.batch_size % len(task.data):
        log.warning(
            "L-BFGS needs the same samples at every step, and may diverge on batches of %d: give --batch-size %d",
            *(config.batch_size, len(task.data)),
        )
    for name, spec in zip(("up", "down"), codecs(config), strict=True):
        if not spec.exact:
            log.warning("L-BFGS takes the error of %s for curvature, and may diverge: give --%s-codec none", spec, name)
    if config.clip_norm:
        log.warning("L-BFGS reads the wrong curvature from clipped gradients, and may diverge: give --clip-norm 0")


def unused_settings(config: Config, task: Task) -> tuple[tuple[str, ...], str]:
    """The optimizer's settings that have no effect on this run, and why."""
    if field := optimizer_field(task):
        return OPTIMIZER_SETTINGS, f"{field} has its own rate and settings, which you can change only there"
    unused = {"sgd": ("beta2", "eps"), "lbfgs": ("beta1", "beta2", "eps")}.get(config.optimizer, ())
    return unused, f"--optimizer {config.optimizer} has no such setting"


def _saved_settings(config: Config) -> dict[str, Any]:
    """The settings of the run's previous start, or of the checkpoint that it starts from."""
    run = RunDir(config.run_dir)
    if run.record_file.exists():
        return run.record().settings
    return checkpoints.verify(Path(config.resume_from)).settings if config.resume_from else {}


def _peak_lr(optimizers: list[torch.optim.Optimizer], model: FlatModel, field: str) -> float:
    """The highest learning rate among a Task's parameter groups. Warns of parameters that are in no group."""
    parameters = dict(zip(model.trained, model.parameters, strict=True))
    held = {name for each in optimizers for name in inner.parameter_names(each, parameters)}
    if omitted := [name for name in model.trained if name not in held]:
        log.warning(
            "%s leaves out %s, which will not be trained. Give it to the optimizer, "
            "or freeze it in Task.model with requires_grad_(False)",
            *(field, first_few(omitted)),
        )
    groups = [group for each in optimizers for group in each.param_groups]
    return max((float(group["lr"]) for group in groups if group["params"]), default=0.0)
