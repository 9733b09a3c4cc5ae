"""Builds a Task's model and runs it forward: the loss, validation with its metrics, and activation checkpointing."""

import math
import numbers
import time
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import Context, ContextVar, copy_context
from copy import copy
from dataclasses import replace
from functools import partial
from threading import Event
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.data import default_collate

from swarm.coordinator.core.validation import add_sums
from swarm.coordinator.early_stopping import LOSS
from swarm.coordinator.recipe import Scores
from swarm.errors import UsageError
from swarm.options import short_repr
from swarm.recipes.stored import parse_record
from swarm.storage.run_dir import RunDir
from swarm.storage.weights import weights_to_use
from swarm.sync import serialize
from swarm.sync.flat import CPU, FlatModel
from swarm.task import Dataset, Task

T = TypeVar("T")
Observer = Callable[[], AbstractContextManager[object]]

_MAX_NAME = 64  # characters in a metric's name
_TIMED_S = 2.0  # a batch that takes this long tells enough

_observer: ContextVar[Observer | None] = ContextVar("observer", default=None)


def seeded_model(
    task: Task, seed: int, device: torch.device = CPU, frozen_matrices: torch.dtype | None = None
) -> FlatModel:
    """The Task's model with the initial weights that `seed` gives it."""
    return FlatModel(seeded_module(task, seed), device, frozen_matrices)


def seeded_module(task: Task, seed: int) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        module = task.model()
    if not isinstance(module, nn.Module):
        raise UsageError(f"Task.model returned {type(module).__name__}, not a torch.nn.Module")
    return module


def trained_model(task: Task, run: RunDir, step: int | None) -> FlatModel:
    """The Task's model with the weights of the run's checkpoint at `step`, else its best or its newest."""
    weights, model = weights_to_use(run, step, parse_record), seeded_model(task, run.record().settings["seed"])
    model.load(weights.tensors, weights.source)
    return model


def mean_loss(task: Task, model: FlatModel, samples: list[Any]) -> tuple[Tensor, int]:
    """The loss, and how many items it is the mean of."""
    result = task.loss(model.module, _batch(task, model, samples))
    loss, count = result if isinstance(result, tuple) and len(result) == 2 else (result, len(samples))
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        got = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise UsageError(f"Task.loss must return a mean loss as a tensor, or (mean loss, count); it returned {got}")
    number = float(count)  # once, since reading a tensor waits for its device
    if not (number >= 0 and number.is_integer()):
        raise UsageError(f"the count that Task.loss returns must be a whole number of items, not {number}")
    return loss, int(number)


def eval_loss(task: Task, model: FlatModel, samples: list[Any]) -> tuple[float, int]:
    loss, count = _without_gradients(model, partial(mean_loss, task, model, samples))
    return loss.item(), count


def validation_scores(task: Task, model: FlatModel, batch_size: int, cancel: Event | None = None) -> Scores | None:
    """Means over the validation set. None if there is no such set, nothing in it counts, or `cancel` is set."""
    data = task.validation if task.validation is not None else ()
    model.push()
    model.module.eval()
    sums: dict[str, tuple[float, float]] = {}
    for samples in _batches(data, batch_size):
        if cancel and cancel.is_set():
            return None
        add_sums(sums, batch_sums(task, model, samples))
    return Scores.from_sums(sums.pop(LOSS, (0.0, 0.0)), sums)


def batch_sums(task: Task, model: FlatModel, samples: list[Any]) -> dict[str, tuple[float, float]]:
    """The loss and each metric, as a sum and the number of items that it is over."""
    means = {LOSS: eval_loss(task, model, samples), **_batch_metrics(task, model, samples)}
    return {name: (mean * count, count) for name, (mean, count) in means.items() if count}


@contextmanager
def evaluating(model: FlatModel) -> Iterator[None]:
    """In eval mode. Afterwards the model has its modes and its buffers back."""
    modes, buffers = {each: each.training for each in model.module.modules()}, serialize.host_copy(model.buffers())
    model.module.eval()
    try:
        yield
    finally:
        model.module.train(modes[model.module])  # which a model may override, to undo what its eval mode did
        model.set_buffers(buffers)
        for module, was_training in modes.items():
            module.training = was_training


def validation_seconds(task: Task, model: FlatModel, batch_size: int, enough: float) -> float:
    """What a validation would take here, from ever larger batches until one shows that it is less than `enough`."""
    data, size = task.validation or (), 1
    with evaluating(model), torch.random.fork_rng(devices=[]):
        while True:
            began_at = time.perf_counter()
            batch_sums(task, model, [data[index] for index in range(size)])
            seconds = time.perf_counter() - began_at
            if seconds * len(data) / size < enough or seconds > _TIMED_S or size >= min(batch_size, len(data)):
                return seconds * len(data) / size
            size = min(4 * size, batch_size, len(data))


def validation_loss(task: Task, model: FlatModel, batch_size: int) -> float | None:
    scores = validation_scores(replace(task, metrics=None), model, batch_size)
    return scores.loss if scores else None


def metric_names(task: Task, model: FlatModel, batch_size: int, wanted: str) -> list[str] | None:
    """Runs the metrics on one batch, or on as many as it takes for `wanted` to appear. None without validation data.

    The model's modes and buffers, and torch's generator, stay as they are.
    """
    if task.validation is None or not len(task.validation):
        return None
    if task.metrics is None:
        return []
    names: dict[str, object] = {}
    with evaluating(model), torch.random.fork_rng(devices=[]):
        for samples in _batches(task.validation, batch_size):
            names |= _batch_metrics(task, model, samples)
            if wanted in (LOSS, *names):
                break
    return list(names)


def _batch_metrics(task: Task, model: FlatModel, samples: list[Any]) -> dict[str, tuple[float, float]]:
    """Each metric's mean, and how many items it is the mean of. The batch is collated anew: the loss may change it."""
    if (metrics := task.metrics) is None:
        return {}
    if not callable(metrics):
        raise UsageError(f"Task.metrics must be a function of (model, batch), not {type(metrics).__name__}")
    result = _without_gradients(model, lambda: metrics(model.module, _batch(task, model, samples)))
    if not isinstance(result, Mapping):
        raise UsageError(f"Task.metrics must return a dict of names and means; it returned {type(result).__name__}")
    found = {}
    for name, value in result.items():
        if not (isinstance(name, str) and name.isprintable() and name.strip() and len(name) <= _MAX_NAME):
            raise UsageError(
                f"Task.metrics returned the name {short_repr(name)}: use 1 to {_MAX_NAME} printable characters"
            )
        if name == LOSS:
            raise UsageError(f"Task.metrics returned {LOSS}, which is the name of Task.loss's mean: choose another")
        pair = value if isinstance(value, tuple) and len(value) == 2 else (value, len(samples))
        mean, count = (_number(name, each) for each in pair)
        if not 0 <= count < math.inf:
            raise UsageError(f"the count that Task.metrics returns for {name} must be a number of items, not {count}")
        found[str.__str__(name)] = mean, count  # a plain str, since JSON takes no subclass such as numpy's
    return found


def _number(name: str, value: Any) -> float:
    is_array = isinstance(value, Tensor | np.ndarray | np.generic)
    if isinstance(number := value.item() if is_array and math.prod(value.shape) == 1 else value, numbers.Real):
        return float(number)
    got = f"{value.dtype} of shape {tuple(value.shape)}" if is_array else short_repr(value)
    raise UsageError(f"Task.metrics must return one number for {name}, its mean over the batch; it returned {got}")


def _without_gradients(model: FlatModel, function: Callable[[], T]) -> T:
    """Unless the function needs them, as a loss does that differentiates with respect to its input."""
    try:
        with torch.no_grad():
            return function()
    except RuntimeError as error:
        if "grad" not in str(error):
            raise
    try:
        with torch.enable_grad():
            return function()
    finally:
        model.module.zero_grad()  # the function may have called backward


def _batches(data: Dataset, size: int) -> Iterator[list[Any]]:
    for start in range(0, len(data), size):
        yield [data[index] for index in range(start, min(start + size, len(data)))]


def _batch(task: Task, model: FlatModel, samples: list[Any]) -> Any:
    batch = (task.collate or default_collate)(samples)
    return batch if model.device.type == "cpu" else _to_device(batch, model.device)


def recomputed(function: Callable[..., T], *arguments: Any, keeping: list[Any] | None = None) -> T:
    """Activation checkpointing: only the arguments, and the results of the operators in `keeping`, are saved.

    Backward runs the function again only up to the last tensor that it needs, so a final matmul is not repeated.
    """
    if not torch.is_grad_enabled():
        return function(*arguments)
    if not torch.compiler.is_compiling() and (observer := _observer.get()):
        with observer():
            side_call(function, *arguments)
    options: dict[str, Any] = {"context_fn": partial(create_selective_checkpoint_contexts, keeping)} if keeping else {}
    with nullcontext() if torch.compiler.is_compiling() else observe_recomputation(None):
        result: T = checkpoint(function, *arguments, use_reentrant=False, **options)
    return result


def side_call(function: Callable[..., object], /, *arguments: Any, **keywords: Any) -> None:
    """Calls the function once more, outside the forward pass proper, to measure it.

    transformers collects the routers' logits in a context variable. It is hidden from this call, or they would count
    twice in a mixture of experts' load-balancing loss.
    """
    context = Context()
    for variable, value in copy_context().items():
        if variable.name != "output_collector":
            context.run(variable.set, value)
    context.run(function, *arguments, **keywords)


@contextmanager
def observe_recomputation(observer: Observer | None) -> Iterator[None]:
    """Within it, each `recomputed` function first runs under `observer`, which so sees what backward will allocate."""
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


def _to_device(batch: Any, device: torch.device) -> Any:
    if isinstance(batch, Tensor):
        return batch.to(device, non_blocking=device.type == "cuda")
    if hasattr(batch, "to"):
        return batch.to(device)
    if isinstance(batch, Mapping):
        result = copy(batch) if isinstance(batch, MutableMapping) else {}
        result.update({key: _to_device(value, device) for key, value in batch.items()})
        return result
    if isinstance(batch, list | tuple):
        items = [_to_device(item, device) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    return batch
