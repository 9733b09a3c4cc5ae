"""A Task's own optimizers, from `Task.optimizer` or `Task.optimizer_for`, built on swarm's fp32 parameters.

An optimizer never steps the module's own tensors, which may be in bf16, in channels_last or sharded. It steps fp32
views of the flat weights. So `optimizer_for` gets a shallow copy of the module in which those views are the parameters.
Whatever the optimizer keeps of that copy, in its state or in a hook, then refers to the tensors that it steps.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn
from torch.optim import LBFGS, Optimizer

from swarm.errors import UsageError, first_few
from swarm.optim.inner import OptimizerFactory, drop_parameters, parameters_of
from swarm.sync.flat import FlatModel, named_tensors
from swarm.task import Task


def optimizer_field(task: Task) -> str | None:
    """The field that gives the Task's optimizer, for messages. None if the run uses a built-in one."""
    if task.optimizer_for is not None:
        return "Task.optimizer_for"
    return None if task.optimizer is None else "Task.optimizer"


def optimizer_factory(task: Task, model: Callable[[], FlatModel]) -> OptimizerFactory | None:
    """`model` is called only for `optimizer_for`, so a coordinator's other ranks build no model otherwise."""
    if task.optimizer_for is not None:
        return partial(_from_model, task.optimizer_for, model())
    return None if task.optimizer is None else partial(_from_parameters, task.optimizer)


def _from_parameters(make: Callable[[list[nn.Parameter]], object], parameters: list[nn.Parameter]) -> list[Optimizer]:
    if not isinstance(made := make(list(parameters)), Optimizer):
        hint = "; Task.optimizer_for may return several" * isinstance(made, list | tuple)
        raise UsageError(f"Task.optimizer returned {type(made).__name__}, not a torch.optim.Optimizer{hint}")
    _refuse_lbfgs(made, "Task.optimizer")
    if {*map(id, parameters_of(made))} - {*map(id, parameters)}:
        raise UsageError("Task.optimizer must optimize the parameters that it is given")
    return [made]


def _from_model(make: Callable[[Any], object], model: FlatModel, parameters: list[nn.Parameter]) -> list[Optimizer]:
    """`parameters` stand for the model's trained ones, in the same order and shapes."""
    if [each.shape for each in parameters] != [each.shape for each in model.trained.values()]:
        raise UsageError("Task.model builds another model here than the run's: give the same --task on each node")
    by_name = dict(zip(model.trained, parameters, strict=True))
    for name, each in by_name.items():  # a model may mark its parameters, as Mamba does with `_no_weight_decay`
        vars(each).update(vars(model.trained[name]))
    own = {model.aliases.get(name): tensor for name, tensor in named_tensors(model.module).items()}
    optimizers = _as_list(make(_copy_with(model.module, {id(own[name]): each for name, each in by_name.items()})))
    names = {id(each): name for name, each in by_name.items()}
    for optimizer in optimizers:
        _refuse_lbfgs(optimizer, "Task.optimizer_for")
        drop_parameters(optimizer, {id(own[name]) for name in model.frozen})  # as in `AdamW(model.parameters())`
        if foreign := [each for each in parameters_of(optimizer) if id(each) not in names]:
            raise UsageError(
                f"Task.optimizer_for gave {type(optimizer).__name__} a tensor of shape {tuple(foreign[0].shape)} that "
                "is not a parameter of the model that it was called with: use that model's named_parameters()"
            )
    uses = Counter(names[id(each)] for optimizer in optimizers for each in parameters_of(optimizer))
    if repeated := [name for name, count in uses.items() if count > 1]:
        raise UsageError(
            f"Task.optimizer_for would step {first_few(repeated)} more than once: give each parameter to one "
            "optimizer, once. The whole model's named_parameters() lists tied weights once"
        )
    return optimizers


def _as_list(made: object) -> list[Optimizer]:
    listed: list[Any] = list(made) if isinstance(made, list | tuple) else [made]
    if listed and all(isinstance(each, Optimizer) for each in listed):
        return listed
    got = type(made).__name__
    if isinstance(made, list | tuple):
        got = f"a {got} of {first_few([type(each).__name__ for each in listed])}" if listed else f"an empty {got}"
    raise UsageError(
        f"Task.optimizer_for returned {got}: return a torch.optim.Optimizer or a list of them, and no scheduler, "
        "since swarm schedules the learning rate"
    )


def _refuse_lbfgs(optimizer: Optimizer, field: str) -> None:
    if isinstance(optimizer, LBFGS):
        raise UsageError(f"torch's LBFGS needs a closure: leave {field} out, and give --optimizer lbfgs")


def _copy_with(value: Any, replaced: dict[int, Any]) -> Any:
    """Copies modules and plain containers, with the objects in `replaced` (by id) swapped in. The rest is shared.

    `copy.deepcopy` would copy a frozen base and whatever else the model holds, and fails on some, such as FSDP's state.
    """
    if id(value) in replaced:
        return replaced[id(value)]
    if isinstance(value, nn.Module):
        module = replaced[id(value)] = object.__new__(type(value))
        vars(module).update(_copy_with(vars(value), replaced), _buffers=value._buffers)  # a buffer may be replaced
        return module
    if type(value) in (dict, OrderedDict):
        mapping = replaced[id(value)] = type(value)()
        mapping.update({key: _copy_with(each, replaced) for key, each in value.items()})
        return mapping
    if type(value) in (list, tuple):
        return type(value)(_copy_with(each, replaced) for each in value)
    return value
