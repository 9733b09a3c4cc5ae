"""One real training step and a few timed passes without a coordinator, for `--dry-run`."""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import msgspec
import psutil
import torch

from swarm.bus.messages import OptimizerSettings
from swarm.config import Config
from swarm.errors import ModelChangedError, NonFiniteError
from swarm.optim import inner
from swarm.optim.inner import Optimizer, StepArgs
from swarm.optim.lbfgs import Lbfgs
from swarm.optim.soap import REFRESH_EVERY, refresh_basis
from swarm.recipes.optimizers import optimizer_factory
from swarm.recipes.order import sample_indices
from swarm.sync.flat import FlatModel
from swarm.task import Task
from swarm.trainer.local_steps import TRAINERS, inner_optimizer
from swarm.trainer.micro_batches import MicroBatchRunner, RetryStepError
from swarm.trainer.model_watch import ModelWatch
from swarm.trainer.precision import AUTOCAST_DTYPES, Precision

_TIMING_S = 2.0
_REHEARSED_SAMPLES = 2  # enough for batch statistics


def rehearse(runner: MicroBatchRunner, config: Config, settings: OptimizerSettings, share: int) -> int:
    """Take one real step and start the next lease, so that what would fail in the run fails here.

    `share` is one worker's samples in a step. Returns the bytes of memory that `before_lease` keeps.
    """
    task, model, has_optimizer = runner.task, runner.model, TRAINERS[config.mode].has_optimizer
    watch = ModelWatch(model, sends_weights=has_optimizer)
    with watch.calling_task():
        hook_bytes = _run_before_lease(task, model)
        _first_gradient(runner, share)
    used = runner.gradient.used.copy()
    if used.any() and has_optimizer:
        inner_optimizer(runner, settings).local_step(runner.step_gradient(), 0)
        model.push()
    elif used.any():
        _step_as_coordinator(runner, config, settings)
    if not model.weights.sum().isfinite():
        raise NonFiniteError("the weights are not finite after one step: lower the learning rate")
    with watch.calling_task():  # again, since a moving average of the weights changes only once they have moved
        _run_before_lease(task, model)
        _first_gradient(runner, share)
    if found := watch.find_unsynced_change(used | runner.gradient.used, check_all=True):
        raise ModelChangedError(found)
    return hook_bytes


def time_passes(runner: MicroBatchRunner, share: int) -> tuple[float, float, int]:
    """Returns the seconds and the bytes of activations that a sample takes, and the size of a micro-batch."""
    data = runner.task.data
    warm_up = int(runner.options.compile)  # the first pass of the full size compiles
    done, seconds, timed, passes = 0, 0.0, 0, 0
    while seconds < _TIMING_S and passes < 100:
        size = runner.next_size(share)
        samples = [data[index] for index in sample_indices(((done, done + size),), len(data), seed=0)]
        started_at = time.perf_counter()
        try:
            runner.run(samples)
            runner.wait_for_loss(None)
        except RetryStepError:
            size = 0
        if not size:
            runner.release_failed_pass()
            continue
        if passes >= warm_up:
            seconds, timed = seconds + time.perf_counter() - started_at, timed + size
        done, passes = done + size, passes + 1
    return seconds / timed, runner.sample_bytes or 0.0, runner.next_size(share)


def time_matrix_steps(model: FlatModel, settings: OptimizerSettings, device: torch.device) -> float:
    """The seconds that SOAP or Muon adds to a step, from one matrix of each shape."""
    forms = Counter((model.trained[name].shape, axis) for name, axis in settings.matrices.items())
    total = 0.0
    for (shape, axis), count in forms.items():
        matrix = torch.nn.Parameter(torch.zeros(shape, device=device))
        matrix.grad = torch.randn_like(matrix)
        optimizer = inner.build(None, {"": matrix}, msgspec.structs.replace(settings, matrices={"": axis}))[0]
        seconds = _time_second_call(optimizer.step, device)
        if blocks := optimizer.state[matrix].get("blocks"):
            seconds += len(blocks) * _time_second_call(partial(refresh_basis, blocks[0]), device) / REFRESH_EVERY
        total += count * seconds
    return total


def flops_per_s(precision: str, device: torch.device) -> float:
    """Of one large matrix product, which no whole model outruns."""
    side = 1024 if device.type == "cpu" else 4096
    matrix, computing = torch.ones(side, side, device=device), Precision(precision, device)
    matrix = matrix.to(AUTOCAST_DTYPES.get(precision, torch.float32))
    with computing.around_pass():
        return 2 * side**3 / min(_time_second_call(lambda: matrix @ matrix, device) for _ in range(3))


def _time_second_call(call: Callable[[], object], device: torch.device) -> float:
    for _ in range(2):
        started_at = time.perf_counter()
        call()
        torch.zeros((), device=device).item()  # waits for the device
    return time.perf_counter() - started_at


def _first_gradient(runner: MicroBatchRunner, share: int) -> None:
    """Leave the gradient of the first few samples in the runner."""
    data = runner.task.data
    while True:
        indices = sample_indices(((0, runner.next_size(min(share, _REHEARSED_SAMPLES))),), len(data), seed=0)
        runner.clear()
        with suppress(RetryStepError):
            runner.run([data[index] for index in indices])
            runner.wait_for_loss(runner.gradient.norm())
            return
        runner.release_failed_pass()


def _step_as_coordinator(runner: MicroBatchRunner, config: Config, settings: OptimizerSettings) -> None:
    """The step of gradient mode, in host memory."""
    model = runner.model
    gradients = {
        name: each.cpu()
        for name, each in inner.clipped_gradients(runner.step_gradient(), model, settings.clip_norm).items()
    }
    with model.editing() as values:
        weights = model.views(torch.from_numpy(values))
        optimizer: Optimizer
        if config.optimizer == "lbfgs":
            optimizer = Lbfgs(weights, settings, config.lbfgs_history)
        else:
            parameters = {name: torch.nn.Parameter(view) for name, view in weights.items()}
            made = inner.build(optimizer_factory(runner.task, lambda: model), parameters, settings)
            optimizer = inner.TorchOptimizer(made, parameters, settings)
        optimizer.step(gradients, StepArgs())


def _run_before_lease(task: Task, model: FlatModel) -> int:
    """Returns the bytes of memory that the hook keeps, such as GRPO's copies of the model."""
    if task.before_lease is None:
        return 0
    before = _memory_in_use(model.device)
    task.before_lease(model.module)
    return max(0, _memory_in_use(model.device) - before)


def _memory_in_use(device: torch.device) -> int:
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else psutil.Process().memory_info().rss
