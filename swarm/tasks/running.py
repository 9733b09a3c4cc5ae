"""Running a task's loss on samples."""

from collections.abc import Mapping, MutableMapping
from copy import copy
from threading import Event
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

from swarm.errors import UsageError
from swarm.task import Task
from swarm.weights.flat import FlatModel


def mean_loss(task: Task, model: FlatModel, samples: list[Any]) -> tuple[Tensor, int]:
    """The loss, and how many items it is the mean of."""
    batch = (task.collate or default_collate)(samples)
    result = task.loss(model.module, batch if model.device.type == "cpu" else moved(batch, model.device))
    loss, count = result if isinstance(result, tuple) and len(result) == 2 else (result, len(samples))
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        got = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise UsageError(f"Task.loss must return a mean loss as a tensor, or (mean loss, count); it returned {got}")
    if not (float(count) >= 0 and float(count).is_integer()):
        raise UsageError(f"the count that Task.loss returns must be a whole number of items, not {float(count)}")
    return loss, int(count)


def moved(batch: Any, device: torch.device) -> Any:
    if isinstance(batch, Tensor):
        return batch.to(device, non_blocking=device.type == "cuda")
    if hasattr(batch, "to"):
        return batch.to(device)
    if isinstance(batch, Mapping):
        result = copy(batch) if isinstance(batch, MutableMapping) else {}
        result.update({key: moved(value, device) for key, value in batch.items()})
        return result
    if isinstance(batch, list | tuple):
        items = [moved(item, device) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    return batch


def evaluated_loss(task: Task, model: FlatModel, samples: list[Any]) -> tuple[float, int]:
    """Without gradients, unless the loss fails for lack of them, as one does that differentiates by its input."""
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
    """Over the whole validation set; None if there is none, nothing in it is counted, or it is cancelled."""
    data = task.validation if task.validation is not None else ()
    model.push()
    model.module.eval()
    total, counted = 0.0, 0
    for start in range(0, len(data), batch_size):
        if cancel and cancel.is_set():
            return None
        loss, count = evaluated_loss(task, model, [data[i] for i in range(start, min(start + batch_size, len(data)))])
        if count:
            total, counted = total + loss * count, counted + count
    return total / counted if counted else None
