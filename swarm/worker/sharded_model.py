"""A model under FSDP2, seen as a flat vector of this rank's rows of each trained tensor."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves, tree_map_only

from swarm.errors import UsageError
from swarm.parallel.group import Group
from swarm.weights.flat import FlatModel, named_tensors
from swarm.worker.blocks import blocks_of


class _Root(nn.Module):
    """The whole loss is its forward, so the loss may use the model's parts in any way."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, loss: Callable[[], Any]) -> Any:
        return loss()


class ShardedModel(FlatModel):
    """Takes the module of `whole`, which keeps the full tensors for as long as somebody holds it."""

    def __init__(self, whole: FlatModel, group: Group, device: torch.device) -> None:
        self.module, self.device, self.aliases = whole.module, device, whole.aliases
        self._buffer_names = list(whole.buffers())
        self.touched = np.zeros(len(whole.trained), dtype=bool)  # by a gradient of this rank's own
        self.is_muted = False  # then this rank's gradients are zero, even if its loss is NaN
        _check_shardable(whole)
        _renew_parameters(self.module)
        self.root = _Root(self.module)
        self._shard(_own_blocks(self.module), whole, group)
        tensors = named_tensors(self.module)
        self.trained, self.frozen = ({name: tensors[name] for name in each} for each in (whole.trained, whole.frozen))
        self._lay_out([local(each).shape for each in self.trained.values()])

    @torch.no_grad()
    def push(self) -> None:
        for own, view in zip(self.trained.values(), self.parameters, strict=True):
            local(own).copy_(view)

    def _shard(self, blocks: list[nn.Module], whole: FlatModel, group: Group) -> None:
        numbers = {name: index for index, name in enumerate(whole.trained)}
        indices = {id(each): numbers[name] for name, each in named_tensors(self.module).items() if name in numbers}
        places = {
            (owner, name): indices[id(parameter)]
            for owner in self.module.modules()
            for name, parameter in owner.named_parameters(recurse=False)
            if id(parameter) in indices
        }
        mesh = init_device_mesh(self.device.type, (group.size,))
        for unit in (*blocks, self.root):
            members = set(unit.modules())
            own = {place: places.pop(place) for place in list(places) if place[0] in members}
            unit.register_forward_hook(_without_views)  # first, so that it runs before FSDP's
            fully_shard(unit, mesh=mesh)
            gathered: list[nn.Parameter] = []
            unit.register_forward_pre_hook(partial(self._watch, own, gathered))
            # Ranks may use different parameters, as in a mixture of experts, yet all must reduce the same gradients.
            if setter := getattr(unit, "set_reduce_scatter_unused_params", None):
                setter(True, recurse=False)
            else:  # torch 2.10 has no such setting
                unit.register_forward_hook(partial(_zero_gradients_before_backward, gathered))

    def _watch(self, places: dict[tuple[nn.Module, str], int], gathered: list[nn.Parameter], *call: object) -> None:
        """The gathered parameters exist from a unit's first forward on. One that the Task has frozen for now waits."""
        for owner, name in list(places):
            if (parameter := owner.get_parameter(name)).requires_grad:
                gathered.append(parameter)
                parameter.register_hook(partial(self._note, places.pop((owner, name))))  # type: ignore[no-untyped-call]

    def _note(self, index: int, gradient: Tensor) -> Tensor:
        self.touched[index] |= not self.is_muted
        return torch.zeros_like(gradient) if self.is_muted else gradient.to_dense()


def local(tensor: Tensor) -> Tensor:
    assert isinstance(tensor, DTensor)
    return tensor.to_local().detach()


def rows(tensor: Tensor, rank: int, size: int) -> Tensor:
    """Those of a whole tensor that FSDP gives to a rank."""
    each = -(-len(tensor) // size)
    return tensor.detach()[rank * each : (rank + 1) * each]


def _without_views(unit: nn.Module, arguments: object, result: Any) -> Any:
    """A view loses FSDP's hook for backward if it is changed in place."""
    return tree_map_only(Tensor, lambda each: each.clone() if each._is_view() else each, result)


def _zero_gradients_before_backward(
    parameters: list[nn.Parameter], unit: nn.Module, arguments: object, result: Any
) -> None:
    """FSDP reduces only the parameters that have a gradient. Zeros made any earlier would be held for every block."""

    def fill(gradient: Tensor) -> None:
        for parameter in (each for each in parameters if each.grad is None):
            parameter.grad = torch.zeros_like(parameter)

    for tensor in (each for each in tree_leaves(result) if isinstance(each, Tensor) and each.requires_grad):
        tensor.register_hook(fill)  # type: ignore[no-untyped-call]


def _check_shardable(whole: FlatModel) -> None:
    for name in (name for name, each in (whole.trained | whole.frozen).items() if not each.dim()):
        raise UsageError(f"FSDP cannot shard {name}, which has no dimensions: give it one, or use --parallel ddp")
    if len(dtypes := {str(each.dtype) for each in whole.trained.values()}) > 1:
        raise UsageError(
            f"FSDP trains one dtype, and this model has {' and '.join(sorted(dtypes))}: use --parallel ddp"
        )


def _renew_parameters(module: nn.Module) -> None:
    """On the same memory. FSDP moves those that it is given to the device."""
    renewed = {old: nn.Parameter(old.detach().contiguous(), old.requires_grad) for old in module.parameters()}
    for owner in module.modules():
        for name, old in list(owner.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(owner, name, renewed[old])


def _own_blocks(module: nn.Module) -> list[nn.Module]:
    """Those that share no parameter with anything outside them."""

    def uses(part: nn.Module) -> Counter[int]:
        return Counter(id(each) for _, each in part.named_parameters(remove_duplicate=False))

    everywhere = uses(module)
    return [block for block in blocks_of(module) if all(everywhere[key] == n for key, n in uses(block).items())]
