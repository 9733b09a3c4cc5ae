"""Checks that two processes have the same Task, though each loads its code and data from its own disk.

The coordinator takes a fingerprint of some samples, the layers, the optimizer and one loss, and each worker compares
its own Task with that. Floats may differ a little between machines, so they are compared within a tolerance. Whatever
comes out differently twice on the coordinator, such as an augmented image, is not compared.
"""

import math
import random
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import zip_longest
from typing import Any

import msgspec
import numpy as np
import torch
import xxhash
from msgspec import Struct
from torch import nn

from swarm.errors import ProtocolError, first_few
from swarm.recipes.forward import eval_loss, evaluating
from swarm.recipes.optimizers import optimizer_factory
from swarm.recipes.order import sample_indices
from swarm.recipes.stored import SampleMark
from swarm.recipes.text.spec import TextSpec
from swarm.sync import serialize
from swarm.sync.flat import FlatModel
from swarm.task import Dataset, Task

_MIN_SAMPLES, _MAX_SAMPLES = 16, 128  # between them, as many as can be read in _READING_S
_READING_S = 1.0
_REREADS = 3
_FLOAT_TOLERANCE = 1e-3
_LOSS_TOLERANCE = 0.02  # a GPU may compute in tf32
_LOSS_SAMPLES = 2
_HYPERPARAMETERS = ("lr", "momentum", "betas", "weight_decay")


class Fingerprint(Struct, frozen=True):
    """What identifies a user's Task beyond the names and shapes of its tensors."""

    samples: tuple[SampleMark, ...]
    layers: dict[str, int]  # how many of each kind
    optimizer: str  # of Task.optimizer_for, a line for each parameter group
    weights: bytes  # a digest of the seeded model
    loss: float | None  # that model's loss on the first samples; None if it is random or fails

    @property
    def has_random_loss(self) -> bool:
        """Whether the loss draws random numbers even in evaluation mode, as rollouts and diffusion do."""
        return self.loss is None and _is_deterministic(self.samples)


class ValidationMarks(Struct, frozen=True):
    """Goes with each request to validate, since a worker reads the samples from its own copy."""

    samples: int
    marks: tuple[SampleMark, ...]


class TaskDescription(Struct, frozen=True):
    """`Plan.recipe` for swarm's own trainer: how to build the built-in model, or how to recognize a user's Task."""

    spec: TextSpec | None
    fingerprint: Fingerprint | None = None

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @classmethod
    def decode(cls, recipe: bytes) -> "TaskDescription":
        try:
            return msgspec.msgpack.decode(recipe, type=cls)
        except msgspec.MsgspecError as error:
            raise ProtocolError(f"cannot read the run's recipe ({error}): install the coordinator's version") from None


def fingerprint_task(task: Task, model: FlatModel) -> Fingerprint:
    """`model` must have the weights that the seed gave it."""
    marks = _marks(task.data)
    random_state = _random_state()
    loss = _probe_loss(task, model, marks) if _is_deterministic(marks) else None
    if loss is not None and (_random_state() != random_state or loss != _probe_loss(task, model, marks)):
        loss = None
    optimizer = _optimizer_summary(task, model)
    return Fingerprint(marks, _layer_counts(model), optimizer, serialize.digest(model.state()), loss)


def mark_validation(data: Dataset) -> ValidationMarks:
    return ValidationMarks(len(data), _marks(data)[:_MIN_SAMPLES])


def task_difference(task: Task, model: FlatModel, run: Fingerprint, with_optimizer: bool) -> str | None:
    """The first way in which this Task differs from the run's, in words."""
    if found := data_difference(task.data, run.samples):
        return found
    ours, theirs = _layer_counts(model), run.layers
    for kind in ours | theirs:
        if ours.get(kind) != theirs.get(kind):
            return f"the model has {ours.get(kind, 0)} {kind} here and {theirs.get(kind, 0)} in the run"
    if with_optimizer:
        groups = _optimizer_summary(task, model).splitlines()
        for here, there in zip_longest(groups, run.optimizer.splitlines(), fillvalue="without a further group"):
            if here != there:
                return f"the optimizer is {here} here and {there} in the run"
    if run.loss is None or serialize.digest(model.state()) != run.weights:
        return None
    loss = _probe_loss(task, model, run.samples)
    if loss is None or _is_close(loss, run.loss):
        return None
    return f"on the same weights and samples, the loss is {loss:.4g} here and {run.loss:.4g} in the run"


def still_agrees(task: Task, before: TaskDescription, now: TaskDescription) -> bool:
    """Whether a Task that was the run's is so after a restart. Its model has trained, so the loss cannot be probed."""
    if (old := before.fingerprint) is None or (new := now.fingerprint) is None:
        return before == now
    if new.loss is not None and new.weights == old.weights and (old.loss is None or not _is_close(old.loss, new.loss)):
        return False
    return (old.layers, old.optimizer) == (new.layers, new.optimizer) and not data_difference(task.data, new.samples)


def data_difference(data: Dataset, marks: tuple[SampleMark, ...]) -> str | None:
    for mark in marks:
        if not any(_agree(_mark(data, mark.index), mark) for _ in range(_REREADS)):
            return f"sample {mark.index} of the data differs from the run's"
    return None


def _is_close(loss: float, other: float) -> bool:
    return math.isclose(loss, other, rel_tol=_LOSS_TOLERANCE, abs_tol=1e-6)


def _is_deterministic(marks: tuple[SampleMark, ...]) -> bool:
    return all(mark.exact is not None and mark.floats is not None for mark in marks)


def _marks(data: Dataset) -> tuple[SampleMark, ...]:
    spread = sample_indices(((0, min(len(data), _MAX_SAMPLES)),), len(data), seed=0)
    pairs, deadline = [], time.monotonic() + _READING_S
    for index in dict.fromkeys([0, len(data) - 1, *spread]):
        pairs.append((_mark(data, index), _mark(data, index)))
        if len(pairs) >= _MIN_SAMPLES and time.monotonic() > deadline:
            break
    exact, floats = (all(getattr(a, part) == getattr(b, part) for a, b in pairs) for part in ("exact", "floats"))
    return tuple(SampleMark(a.index, a.exact if exact else None, a.floats if floats else None) for a, _ in pairs)


def _mark(data: Dataset, index: int) -> SampleMark:
    hasher, total, squares = xxhash.xxh32(), 0.0, 0.0
    for leaf in _leaves(data[index]):
        hasher.update(str(leaf.shape).encode())
        if leaf.dtype.kind == "f":
            values = np.nan_to_num(leaf.astype(np.float64).ravel(), posinf=0.0, neginf=0.0).clip(-1e100, 1e100)
            total += float((values * np.cos(np.arange(len(values)))).sum())  # so that their order matters
            squares += float(np.square(values).sum())
        else:
            hasher.update((leaf.astype(np.int64) if leaf.dtype.kind in "iub" else leaf).tobytes())
    return SampleMark(index, hasher.intdigest(), (total, math.sqrt(squares)))


def _leaves(value: Any) -> Iterator[np.ndarray[Any, Any]]:
    """A sample's numbers and arrays. Strings are left out if they may be paths, which differ between machines."""
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value, key=str)]
    if isinstance(value, list | tuple):
        for each in value:
            yield from _leaves(each)
    elif isinstance(value, torch.Tensor):
        if value.layout == torch.strided and not value.is_complex():
            yield (value.double() if value.is_floating_point() else value).detach().cpu().numpy()
    elif isinstance(value, str):
        if not {"/", "\\"} & {*value}:
            yield np.frombuffer(value.encode(errors="surrogatepass"), np.uint8)
    elif isinstance(value, bytes):
        yield np.frombuffer(value, np.uint8)
    elif hasattr(value, "getpixel"):  # an image, which another machine may decode a little differently
        yield np.asarray(value, np.float32)
    elif isinstance(value, int | float | np.generic | np.ndarray) and np.asarray(value).dtype.kind in "iubf":
        yield np.asarray(value)


def _agree(ours: SampleMark, run: SampleMark) -> bool:
    if run.exact is not None and ours.exact != run.exact:
        return False
    if run.floats is None or ours.floats is None:
        return True
    return all(abs(a - b) <= _FLOAT_TOLERANCE * run.floats[1] for a, b in zip(ours.floats, run.floats, strict=True))


def _layer_counts(model: FlatModel) -> dict[str, int]:
    """Counts torch's layers without parameters, such as activations, which the tensors would not reveal."""
    kinds = (type(each) for each in model.module.modules() if not [*each.children(), *each.parameters()])
    return dict(Counter(kind.__name__ for kind in kinds if kind.__module__.startswith("torch.nn.modules.")))


def _random_state() -> object:
    return random.getstate(), repr(np.random.get_state()[1:3]), torch.get_rng_state().tolist()  # type: ignore[index]


def _optimizer_summary(task: Task, model: FlatModel) -> str:
    if (factory := optimizer_factory(task, lambda: model)) is None:
        return "the built-in one"
    if task.optimizer_for is not None:
        names = {id(parameter): name for name, parameter in zip(model.trained, model.parameters, strict=True)}
        return "\n".join(
            f"{_group_summary(optimizer, group)} for {_names_summary([names[id(each)] for each in group['params']])}"
            for optimizer in factory(list(model.parameters))
            for group in optimizer.param_groups
        )
    try:
        (optimizer,) = factory([nn.Parameter(torch.zeros(2, 2)), nn.Parameter(torch.zeros(2))])
        return _group_summary(optimizer, optimizer.param_groups[0])
    except Exception:  # it needs the real parameters
        return "the Task's own"


def _group_summary(optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> str:
    values = ", ".join(f"{name}={group[name]}" for name in _HYPERPARAMETERS if name in group)
    return f"{type(optimizer).__name__}({values})"


def _names_summary(names: list[str]) -> str:
    """They are sorted, since a group that was made from a set has another order in each process."""
    digest = xxhash.xxh32_hexdigest(" ".join(names := sorted(names)).encode())
    return f"{first_few(names)} (checksum {digest})" if names else "no parameter"


def _probe_loss(task: Task, model: FlatModel, marks: tuple[SampleMark, ...]) -> float | None:
    with evaluating(model):
        try:
            loss, count = eval_loss(task, model, [task.data[mark.index] for mark in marks[:_LOSS_SAMPLES]])
        except Exception:  # it may need a GPU; if it is broken, training will tell
            return None
    return loss if count and math.isfinite(loss) else None
