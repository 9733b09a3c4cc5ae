"""Builds a Task's model and runs it forward: the loss, validation, and activation checkpointing."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import Context, ContextVar, copy_context
from copy import copy
from functools import partial
from threading import Event
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.data import default_collate

from swarm.coordinator.recipe import Scores
from swarm.errors import UsageError
from swarm.recipes.stored import parse_record
from swarm.storage.run_dir import RunDir
from swarm.storage.weights import read_weights
from swarm.sync.flat import CPU, FlatModel
from swarm.task import Task

T = TypeVar("T")
Observer = Callable[[], AbstractContextManager[object]]

_observer: ContextVar[Observer | None] = ContextVar("observer", default=None)


def seeded_model(
    task: Task, seed: int, device: torch.device = CPU, frozen_matrices: torch.dtype | None = None
) -> FlatModel:
    """The Task's model with the initial weights that `seed` gives it."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        module = task.model()
    if not isinstance(module, nn.Module):
        raise UsageError(f"Task.model returned {type(module).__name__}, not a torch.nn.Module")
    return FlatModel(module, device, frozen_matrices)


def trained_model(task: Task, run: RunDir, step: int | None) -> FlatModel:
    """The Task's model with the run's newest weights, or those of its checkpoint at `step`."""
    weights, model = read_weights(run.path, step, parse_record), seeded_model(task, run.record().settings["seed"])
    model.load(weights.tensors, weights.source)
    return model


def mean_loss(task: Task, model: FlatModel, samples: list[Any]) -> tuple[Tensor, int]:
    """The loss, and how many items it is the mean of."""
    batch = (task.collate or default_collate)(samples)
    result = task.loss(model.module, batch if model.device.type == "cpu" else _to_device(batch, model.device))
    loss, count = result if isinstance(result, tuple) and len(result) == 2 else (result, len(samples))
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        got = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise UsageError(f"Task.loss must return a mean loss as a tensor, or (mean loss, count); it returned {got}")
    if not (float(count) >= 0 and float(count).is_integer()):
        raise UsageError(f"the count that Task.loss returns must be a whole number of items, not {float(count)}")
    return loss, int(count)


def eval_loss(task: Task, model: FlatModel, samples: list[Any]) -> tuple[float, int]:
    """Runs without gradients, unless the loss needs them, as one does that differentiates with respect to its input."""
    try:
        with torch.no_grad():
            loss, count = mean_loss(task, model, samples)
        return loss.item(), count
    except RuntimeError as error:
        if "grad" not in str(error):
            raise
    try:
        with torch.enable_grad():
            loss, count = mean_loss(task, model, samples)
        return loss.item(), count
    finally:
        model.module.zero_grad()  # the loss may have called backward


def validation_loss(task: Task, model: FlatModel, batch_size: int, cancel: Event | None = None) -> float | None:
    """The mean over the validation set. None if there is no such set, nothing in it counts, or `cancel` is set."""
    data = task.validation if task.validation is not None else ()
    model.push()
    model.module.eval()
    total, counted = 0.0, 0
    for start in range(0, len(data), batch_size):
        if cancel and cancel.is_set():
            return None
        loss, count = eval_loss(task, model, [data[i] for i in range(start, min(start + batch_size, len(data)))])
        if count:
            total, counted = total + loss * count, counted + count
    return total / counted if counted else None


def validation_scores(task: Task, model: FlatModel, batch_size: int, cancel: Event | None = None) -> Scores | None:
    loss = validation_loss(task, model, batch_size, cancel)
    return None if loss is None else Scores(loss, {})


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
