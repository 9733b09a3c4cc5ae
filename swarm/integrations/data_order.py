"""Gives a worker its own order of data and its own dropout, in a loader that its trainer has already built.

The worker's seed is added to each seed that is there, and replaces none. So ranks that shared a seed, in order to split
one permutation, still share one, and ranks that had seeds of their own still do.
"""

import random
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from swarm.integrations.participation import Participation

_SEEDS = 2**31  # numpy takes no seed from 2**32 on, and samplers add the epoch to theirs
_SEED_NAMES = ("seed", "_seed", "initial_seed")
_INNER_NAMES = ("base_dataloader", "batch_sampler", "sampler", "_sampler", "dataset", "datasets")


def reseed_process(seed: int) -> None:
    """The global generators serve dropout, augmentation, and samplers that have no generator of their own."""
    torch.manual_seed((torch.initial_seed() + seed) % _SEEDS)
    random.seed(random.randrange(_SEEDS) + seed)
    np.random.seed((np.random.randint(_SEEDS - 1) + seed) % _SEEDS)


def reseed_loader(part: Participation, loader: object, seed: int) -> None:
    """Takes effect with the loader's next iterator. Warns if nothing in the loader is known to shuffle."""
    seen: set[int] = set()
    shuffles = [_reseed(part, each, seed, seen) for each in _parts_of(loader, set())]
    if not any(shuffles):
        part.warn_once(
            "order",
            "swarm found no shuffling to reseed in the training data, so workers with the same data may train on the "
            "same batches and gain nothing. Shuffle it, with a `seed` or `generator` attribute on the sampler or the "
            "iterable dataset. If each worker has data of its own, ignore this",
        )


def _parts_of(outer: Any, seen: set[int]) -> Iterator[Any]:
    """A loader, its samplers and its iterable datasets. A map-style dataset's seed has no part in the order."""
    if id(outer) in seen:
        return
    seen.add(id(outer))
    if not hasattr(type(outer), "__getitem__") or isinstance(outer, IterableDataset):
        yield outer
    for name, inner in getattr(outer, "__dict__", {}).items():
        if name in _INNER_NAMES and inner is not None:
            for each in inner if name == "datasets" and isinstance(inner, list | tuple) else [inner]:
                yield from _parts_of(each, seen)


def _reseed(part: Participation, owner: Any, seed: int, seen: set[int]) -> bool:
    """Returns whether the order now depends on the seed."""
    if "_ex_iterable" in (own := getattr(owner, "__dict__", {})):  # a datasets.IterableDataset
        _shift_epochs(part, owner, seed)
        return owner.num_shards > 1 or _has_generator(owner._ex_iterable)
    if type(owner).__name__ == "IterableDatasetShard" and not hasattr(owner.dataset, "set_epoch"):
        _shift_epochs(part, owner, seed)  # accelerate seeds the dataset's generator with the epoch
    is_random = "generator" in own and own["generator"] is None  # torch's samplers then use the global generator
    for name, value in list(own.items()):
        if name in _SEED_NAMES and type(value) is int:
            own[name], is_random = (value + seed) % _SEEDS, True
        elif isinstance(value, torch.Generator | random.Random | np.random.Generator | np.random.RandomState):
            is_random = True
            if id(value) not in seen:
                seen.add(id(value))
                _reseed_generator(value, seed)
    is_loader = "collate_fn" in own or "base_dataloader" in own  # whose own generator only seeds its processes
    return is_random and not is_loader and own.get("shuffle") is not False


def _reseed_generator(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed((generator.initial_seed() + seed) % _SEEDS)
    elif isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        bits.state = type(bits)(int(generator.integers(_SEEDS)) + seed).state
    else:
        generator.seed((int(generator.random() * _SEEDS) + seed) % _SEEDS)


def _shift_epochs(part: Participation, dataset: Any, seed: int) -> None:
    """A stream of the datasets library derives the order of its shards and its shuffle buffer's seed from the epoch."""
    part.replace(dataset, "set_epoch", partial(_set_epoch, dataset, seed))  # which a loader's process can unpickle
    dataset.set_epoch(getattr(dataset, "epoch", 0))


def _set_epoch(dataset: Any, seed: int, epoch: int) -> None:
    type(dataset).set_epoch(dataset, epoch + seed)


def _has_generator(stage: Any) -> bool:
    """Whether this stage of a stream, or one before it, is random."""
    earlier = [stage.ex_iterable] if hasattr(stage, "ex_iterable") else getattr(stage, "ex_iterables", [])
    return hasattr(stage, "generator") or any(map(_has_generator, earlier))
