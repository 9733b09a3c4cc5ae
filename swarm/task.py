"""`swarm.Task`, a user's model, data and loss, and how `--task` imports one."""

import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, Protocol

from swarm.errors import UsageError

if TYPE_CHECKING:
    import torch


class Dataset(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


@dataclass(frozen=True)
class Task:
    """A model, its data and its loss.

    model:      () -> nn.Module; called after torch has been seeded.
    data:       a map-style dataset.
    loss:       (model, batch) -> mean loss, or (mean loss, how many items it is the mean of).
    validation: a map-style dataset.
    collate:    list of samples -> batch, as in DataLoader.
    optimizer:  (parameters) -> torch.optim.Optimizer; its learning rates are the peak; warm-up and decay scale them.
    before_lease: (model) -> None; a worker calls it, on each of its ranks, before it starts on a lease: the samples
                that the coordinator has assigned to it for its next local steps.
    metrics:    (model, batch) -> {name: mean, or (mean, count)}; swarm averages them over the validation data.
    optimizer_for: (model) -> an optimizer or a list of them, made from `model.named_parameters()`, in place of
                `optimizer`. It gets a copy of the model whose trained parameters are swarm's fp32 weights.
    """

    model: "Callable[[], torch.nn.Module]"
    data: Dataset
    loss: "Callable[[Any, Any], torch.Tensor | tuple[torch.Tensor, int | torch.Tensor]]"
    validation: Dataset | None = None
    collate: Callable[[list[Any]], Any] | None = None
    optimizer: "Callable[[list[torch.nn.Parameter]], torch.optim.Optimizer] | None" = None
    before_lease: Callable[[Any], object] | None = None
    metrics: "Callable[[Any, Any], Mapping[str, Any]] | None" = None
    optimizer_for: "Callable[[Any], torch.optim.Optimizer | Sequence[torch.optim.Optimizer]] | None" = None

    def __post_init__(self) -> None:
        if not callable(self.model) or (hasattr(self.model, "state_dict") and not isinstance(self.model, type)):
            raise UsageError("Task.model must be a function that builds the model, such as `lambda: MyModel()`")
        if not callable(self.loss):
            raise UsageError("Task.loss must be a function of (model, batch)")
        if self.optimizer is not None and self.optimizer_for is not None:
            raise UsageError("Task.optimizer and Task.optimizer_for exclude each other: give one")
        for name, argument in (("optimizer", "parameters"), ("optimizer_for", "model")):
            if (given := getattr(self, name)) is not None and not callable(given):
                raise UsageError(f"Task.{name} must be a function of the {argument}, not {type(given).__name__}")
        for name, data in (("data", self.data), ("validation", self.validation)):
            if (name == "data" or data is not None) and not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
                raise UsageError(f"Task.{name} must have a length and take an index; {type(data).__name__} does not")


def load_task(spec: str) -> Task:
    """Import `FILE.py:NAME` or `MODULE:NAME`, where NAME is a Task or a function that returns one."""
    source, _, name = spec.rpartition(":")
    if not name.isidentifier() or not (source.endswith(".py") or all(map(str.isidentifier, source.split(".")))):
        raise UsageError(f"--task {spec!r} should be FILE.py:NAME or MODULE:NAME")
    module = _import_file(Path(source)) if source.endswith(".py") else _import_module(source)
    if not hasattr(module, name):
        raise UsageError(f"{source} has nothing called {name!r}")
    found = getattr(module, name)
    if inspect.isfunction(found):
        try:
            inspect.signature(found).bind()
        except TypeError:
            raise UsageError(
                f"{spec} needs arguments: name a Task, or a function without any that returns one"
            ) from None
    task = found() if callable(found) else found
    if not isinstance(task, Task):
        raise UsageError(f"{spec} gives {type(task).__name__}, not a swarm.Task")
    return task


def _import_file(path: Path) -> ModuleType:
    path = path.resolve()
    name = "_swarm_task_" + path.stem  # a task file called random.py must not replace the real module
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise UsageError(f"the task file {path} does not exist")
    _make_importable(str(path.parent))
    _make_importable(os.getcwd())
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _import_module(name: str) -> ModuleType:
    _make_importable(os.getcwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name is None or not f"{name}.".startswith(f"{error.name}."):
            raise
        raise UsageError(f"there is no module {name!r} to take the task from") from None


def _make_importable(folder: str) -> None:
    if folder not in sys.path:
        sys.path.append(folder)
