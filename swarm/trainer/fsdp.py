"""`--parallel fsdp`: each rank trains its own rows of every tensor, under torch's FSDP2.

To the optimizer, a rank's rows are one flat vector like any model's. Rank 0 also keeps the whole model in host memory
for the sync client, and the rows travel to and from it.
"""

import dataclasses
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves, tree_map_only

from swarm.bus.messages import OptimizerSettings, Scored
from swarm.errors import SwarmError, UsageError, first_line
from swarm.optim.gradient import StepGradient
from swarm.optim.shards import is_elementwise
from swarm.options import Options
from swarm.parallel.all_to_all import AllToAllReduce
from swarm.parallel.group import Group
from swarm.recipes.optimizers import optimizer_factory
from swarm.sync.flat import FlatModel, named_tensors
from swarm.task import Task
from swarm.trainer.blocks import blocks_of
from swarm.trainer.local_steps import LocalTrainer
from swarm.trainer.micro_batches import GroupMicroBatchRunner, MicroBatchRunner
from swarm.trainer.ranks import Rank, ScoreBatch


class FsdpRank(Rank):
    def __init__(self, trainer: LocalTrainer, group: Group, whole: FlatModel | None) -> None:
        super().__init__(trainer, group)
        self._whole = whole  # only on rank 0

    def score(self, command: ScoreBatch) -> tuple[int, Scored | None]:
        """Without a backward pass the root keeps its gathered parameters, which would not follow the next weights."""
        result, model = super().score(command), self.trainer.model
        assert isinstance(model, ShardedModel)
        for unit in (each for each in model.root.modules() if isinstance(each, FSDPModule)):
            unit.reshard()
        return result

    def gather_weights(self) -> None:
        self._gather(self.trainer.model.weights, self._whole.parameters if self._whole else [])

    def _whole_gradient(self, own: Tensor) -> Tensor:
        whole = torch.empty_like(self._whole.weights) if self._whole else own
        self._gather(own, list(self._whole.views(whole).values()) if self._whole else [])
        return whole

    def _distribute_weights(self) -> None:
        self._scatter(self.trainer.model.weights, self._whole.parameters if self._whole else [])

    def _distribute_frozen(self) -> None:
        for name, parameter in self.trainer.model.frozen.items():
            self._scatter(_local(parameter), [self._whole.frozen[name]] if self._whole else [])

    def _scatter(self, own: Tensor, tensors: Sequence[Tensor]) -> None:
        """Fill `own` with this rank's rows of rank 0's `tensors`, back to back. `_gather` is the reverse."""
        if self._group.rank:
            own.copy_(self._group.receive(torch.empty_like(own, device="cpu"), 0))
            return
        for rank in reversed(range(self._group.size)):
            packed = torch.cat([_rows(each, rank, self._group.size).reshape(-1) for each in tensors])
            if rank:
                self._group.send(packed, rank)
            else:
                own.copy_(packed.view(own.shape))

    def _gather(self, own: Tensor, tensors: Sequence[Tensor]) -> None:
        if self._group.rank:
            self._group.send(own.cpu(), 0)
            return
        for rank in range(self._group.size):
            parts = [_rows(each, rank, self._group.size) for each in tensors]
            sizes = [each.numel() for each in parts]
            packed = self._group.receive(torch.empty(sum(sizes)), rank) if rank else own.cpu()
            for part, values in zip(parts, packed.split_with_sizes(sizes), strict=True):
                part.copy_(values.view(part.shape))


class _Root(nn.Module):
    """FSDP's outermost unit. Its forward is the Task's whole loss, which may so use the model's parts in any way."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, loss: Callable[[], Any]) -> Any:
        return loss()


class ShardedModel(FlatModel):
    """This rank's rows. It shards the module of `whole`, whose full tensors last as long as `whole` itself does."""

    def __init__(self, whole: FlatModel, group: Group, device: torch.device, reduce: str = Options.reduce) -> None:
        self.module, self.device, self.aliases = whole.module, device, whole.aliases
        self._buffer_names, self.initial = list(whole.buffers()), whole.initial
        self.touched = np.zeros(len(whole.trained), dtype=bool)  # the tensors that this rank's samples gave a gradient
        self.is_muted = False  # then this rank's gradients are zero, even if its loss is NaN
        _check_shardable(whole)
        _renew_parameters(self.module)
        self.root = _Root(self.module)
        self._shard(_own_blocks(self.module), whole, group, reduce)
        tensors = named_tensors(self.module)
        self.trained, self.frozen = ({name: tensors[name] for name in each} for each in (whole.trained, whole.frozen))
        for name, each in self.trained.items():  # the model's own marks, for Task.optimizer_for
            vars(each).update(vars(whole.trained[name]))
        self._lay_out([_local(each).shape for each in self.trained.values()])

    @torch.no_grad()
    def push(self) -> None:
        for own, view in zip(self.trained.values(), self.parameters, strict=True):
            _local(own).copy_(view)

    def _shard(self, blocks: list[nn.Module], whole: FlatModel, group: Group, reduce: str) -> None:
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
            owners = set(unit.modules())
            own = {place: places.pop(place) for place in list(places) if place[0] in owners}
            unit.register_forward_hook(_without_views)  # first, so that it runs before FSDP's
            sharded: Any = fully_shard(unit, mesh=mesh)
            if reduce == "all-to-all":
                sharded.set_custom_reduce_scatter(AllToAllReduce())
            gathered: list[nn.Parameter] = []
            unit.register_forward_pre_hook(partial(self._hook_gathered, own, gathered))
            # Ranks may use different parameters, as in a mixture of experts, yet all must reduce the same gradients.
            if setter := getattr(unit, "set_reduce_scatter_unused_params", None):
                setter(True, recurse=False)
            else:  # torch 2.10 has no such setting
                unit.register_forward_hook(partial(_zero_gradients_before_backward, gathered))

    def _hook_gathered(self, places: dict[tuple[nn.Module, str], int], gathered: list[nn.Parameter], *_: Any) -> None:
        """Gathered parameters exist from a unit's first forward on. One that is frozen for now is hooked later."""
        for owner, name in list(places):
            if (parameter := owner.get_parameter(name)).requires_grad:
                gathered.append(parameter)
                parameter.register_hook(partial(self._on_gradient, places.pop((owner, name))))  # type: ignore[no-untyped-call]

    def _on_gradient(self, index: int, gradient: Tensor) -> Tensor:
        self.touched[index] |= not self.is_muted
        return torch.zeros_like(gradient) if self.is_muted else gradient.to_dense()


class FsdpMicroBatchRunner(GroupMicroBatchRunner):
    """FSDP reduces every pass's gradient, so every rank runs every pass, if need be on a sample that does not count."""

    model: ShardedModel

    def __init__(self, task: Task, model: ShardedModel, options: Options, name: str, seed: int, group: Group) -> None:
        def in_root(function: Callable[[nn.Module, Any], Any]) -> Callable[[nn.Module, Any], Any]:
            return lambda module, batch: model.root(partial(function, module, batch))

        inside = dataclasses.replace(task, loss=in_root(task.loss), metrics=task.metrics and in_root(task.metrics))
        super().__init__(inside, model, options, name, seed, group)
        self._has_samples = False

    def clear(self) -> None:
        super().clear()
        self.model.touched[:] = False

    def reduce_gradient(self) -> None:
        self.gradient.used &= self._group.sum(torch.from_numpy(self.model.touched).long()).numpy() > 0

    def step_gradient(self) -> StepGradient:
        own = super().step_gradient()
        return own._replace(norm=self._group.sum(own.norm.square()).sqrt())

    def _run_share(self, sources: list[Any], load: Callable[[Any], Any] | None) -> None:
        self._has_samples = bool(own := self.share_of(sources))
        MicroBatchRunner.run(self, own or sources[:1], load)

    def _add(self, loss: Tensor, count: int) -> None:
        count *= self._has_samples
        counts, can_backward = self._group.all_gather(count, loss.requires_grad).T
        if not can_backward.all():
            raise UsageError("with --parallel fsdp, the loss must depend on the model even where it counts nothing")
        self.model.is_muted, total = not count, counts.sum()
        share = count * self._group.size / max(1, total)  # FSDP takes the mean over the ranks
        self.gradient.add(loss * share, float(total), self.precision.loss_scale)
        self._record_loss(loss, count)

    def _recover(self, error: Exception, size: int) -> None:
        """The other ranks are in the middle of the pass, so it cannot be repeated."""
        if self._is_out_of_memory(error):
            raise SwarmError(
                f"{self.model.device} runs out of memory with {size} samples in a pass: "
                "give a smaller --micro-batch, --recompute block, or more ranks"
            ) from None
        if self.blocks.is_compile_error(error):
            raise UsageError(f"cannot compile ({first_line(error)}): leave --compile out") from None
        if "mixed torch.Tensor and DTensor" in str(error):
            raise UsageError(
                "with --parallel fsdp, a block's parameters exist only while the block itself is called: use ddp"
            ) from None
        raise error


def _local(tensor: Tensor) -> Tensor:
    assert isinstance(tensor, DTensor)
    return tensor.to_local().detach()


def _rows(tensor: Tensor, rank: int, size: int) -> Tensor:
    """The rows of a whole tensor that FSDP gives to a rank."""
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
    if scalars := [name for name, each in (whole.trained | whole.frozen).items() if not each.dim()]:
        raise UsageError(f"FSDP cannot shard {scalars[0]}, which has no dimensions: give it one, or use --parallel ddp")
    if len(dtypes := {str(each.dtype) for each in whole.trained.values()}) > 1:
        raise UsageError(
            f"FSDP trains one dtype, and this model has {' and '.join(sorted(dtypes))}: use --parallel ddp"
        )


def _renew_parameters(module: nn.Module) -> None:
    """New parameters on the same memory, since FSDP moves those that it is given, and the whole model must stay."""
    renewed = {old: nn.Parameter(old.detach().contiguous(), old.requires_grad) for old in module.parameters()}
    for owner in module.modules():
        for name, old in list(owner.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(owner, name, renewed[old])


def _own_blocks(module: nn.Module) -> list[nn.Module]:
    """The blocks that share no parameter with anything outside them."""

    def uses(part: nn.Module) -> Counter[int]:
        return Counter(id(each) for _, each in part.named_parameters(remove_duplicate=False))

    everywhere = uses(module)
    return [block for block in blocks_of(module) if all(everywhere[key] == n for key, n in uses(block).items())]


def check_optimizer(task: Task, whole: FlatModel, settings: OptimizerSettings) -> None:
    """A rank steps only its own rows. That suits an elementwise optimizer, and SOAP, which finds a basis for them."""
    if settings.matrices and settings.optimizer == "muon":
        raise UsageError("--optimizer muon needs whole matrices, and --parallel fsdp gives it rows: use ddp, or soap")
    factory = optimizer_factory(task, lambda: whole)
    for kind in map(type, factory(list(whole.parameters)) if factory else ()):
        if not is_elementwise(kind):
            raise UsageError(
                f"{kind.__name__} may need whole tensors, and --parallel fsdp gives it rows: "
                "use ddp, or --mode gradient"
            )
