"""The number of samples in a batch. A sample is one item of the dataset, whatever shape the collator gives it."""

import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch.utils.data import BatchSampler

_COUNT_KEY = "swarm_samples"


class CountingCollator:
    """Puts the count into the batch, and so gets it through a loader's processes and accelerate's prefetching."""

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self._collate = collate

    def __call__(self, items: Any) -> Any:
        batch = self._collate(items)
        if isinstance(batch, MutableMapping) and isinstance(items, list):
            # The count is a length, so accelerate splits it between ranks, and reading it waits for no device.
            batch[_COUNT_KEY] = torch.zeros(len(items), dtype=torch.uint8)
        return batch


def pop_count(batch: MutableMapping[str, Any]) -> int | None:
    """Takes out what a CountingCollator has put in."""
    return len(batch.pop(_COUNT_KEY)) if _COUNT_KEY in batch else None


def count_from_sampler(loader: object, index: int) -> int | None:
    """The size of a loader's batch, if torch's own BatchSampler makes it."""
    batches = getattr(loader, "batch_sampler", None)
    if type(batches) is not BatchSampler or not hasattr(batches.sampler, "__len__"):
        return None
    items: int = len(batches.sampler)  # type: ignore[arg-type]
    return min(batches.batch_size, items - index % max(1, len(batches)) * batches.batch_size)


def first_dimension(batch: object) -> int | None:
    """The length of the first tensor, array or list of texts in a batch."""
    if shape := getattr(batch, "shape", None):
        return int(shape[0])
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    elif dataclasses.is_dataclass(batch):
        batch = [getattr(batch, field.name) for field in dataclasses.fields(batch)]
    elif isinstance(batch, list | tuple) and batch and all(isinstance(each, str) for each in batch):
        return len(batch)
    if isinstance(batch, list | tuple):
        return next((rows for each in batch if (rows := first_dimension(each)) is not None), None)
    return None
