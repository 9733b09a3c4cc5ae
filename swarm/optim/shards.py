"""Building, splitting and joining one rank's optimizer state, as in ZeRO-1 (Rajbhandari et al., 2020).

Each rank steps its own parts of the master weights. A state, full or a shard, is a tree of JSON values as a checkpoint
stores it, in which `{"$tensor": PATH}` points to a tensor:

    {"master": {NAME: ...}, "optimizer": {"tensors": {NAME: {...}}, ...}}

Under a NAME, a tensor of that parameter's shape is sliced with it. A plain value or a 0-dimensional tensor is a
counter, which every holder gets. Any other tensor ties the parameter to one rank. What the optimizer keeps beside
"tensors" goes to every shard. Repartitioning is lazy: a tensor is assembled when it is read, and is not kept.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from msgspec import Struct
from torch import Tensor, optim

from swarm.bus.messages import OptimizerSettings
from swarm.optim.inner import Optimizer, OptimizerFactory, TorchOptimizer, build_on_parts
from swarm.optim.lbfgs import Doubles, Lbfgs, single_rank
from swarm.optim.outer import NesterovMomentum
from swarm.optim.placement import Placement, PlacementError, Shape, TensorPart

_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.RMSprop, optim.Adagrad, optim.Adadelta, optim.Rprop, optim.ASGD),
)


class OptimizerSpec(Struct, frozen=True):
    """All that a rank needs to build its part of the coordinator's optimizer, except a custom optimizer's factory."""

    rule: Literal["outer", "built-in", "custom", "lbfgs"]
    settings: OptimizerSettings
    lbfgs_history: int
    shapes: dict[str, Shape]  # of all trained tensors

    def build(
        self,
        parts: Mapping[str, TensorPart],
        weights: Mapping[str, Tensor],
        custom: Callable[[], OptimizerFactory | None],
        all_gather: Callable[..., Doubles] = single_rank,
    ) -> Optimizer:
        """The optimizer of `weights`, which are these `parts` of the master. `custom` is called only for that rule."""
        if self.rule == "outer":
            return NesterovMomentum(weights)
        if self.rule == "lbfgs":
            return Lbfgs(weights, self.settings, self.lbfgs_history, all_gather)
        factory = custom() if self.rule == "custom" else None
        return TorchOptimizer(*build_on_parts(factory, self.shapes, parts, weights, self.settings), self.settings)


def is_elementwise(kind: type[optim.Optimizer]) -> bool:
    """Whether the optimizer is known to update each element independently of the others. A subclass may not."""
    return kind in _ELEMENTWISE


class StateTree(NamedTuple):
    tree: dict[str, Any]
    tensors: Mapping[str, Tensor]
    rank: int | None = None  # None unless it is a shard


class LazyTensors(Mapping[str, Tensor]):
    """Tensors that are made each time they are read. `meta` has their shapes and dtypes, on the meta device."""

    def __init__(self) -> None:
        self.meta: dict[str, Tensor] = {}
        self._factories: dict[str, Callable[[], Tensor]] = {}

    def add(self, path: str, shape: Sequence[int], dtype: torch.dtype, make: Callable[[], Tensor]) -> None:
        self.meta[path], self._factories[path] = torch.empty(tuple(shape), dtype=dtype, device="meta"), make

    def link(self, path: str, source: Mapping[str, Tensor], source_path: str) -> None:
        meta = _meta_of(source, source_path)
        self.add(path, meta.shape, meta.dtype, partial(source.__getitem__, source_path))

    def __getitem__(self, path: str) -> Tensor:
        return self._factories[path]()

    def __contains__(self, path: object) -> bool:
        return path in self._factories

    def __iter__(self) -> Iterator[str]:
        return iter(self._factories)

    def __len__(self) -> int:
        return len(self._factories)


def partition(state: StateTree, placement: Placement) -> list[StateTree]:
    if state.rank is not None:
        raise PlacementError(f"this state is already a shard, that of rank {state.rank}: merge the shards first")
    return repartition([state._replace(rank=0)], Placement.single(placement.shapes), placement)


def merge(shards: Sequence[StateTree], placement: Placement) -> StateTree:
    return repartition(shards, placement, Placement.single(placement.shapes))[0]._replace(rank=None)


def repartition(shards: Sequence[StateTree], old: Placement, new: Placement) -> list[StateTree]:
    """The same as `merge` and then `partition`, but without assembling full tensors in between."""
    if (found := [shard.rank for shard in shards]) != list(range(old.ranks)):
        raise PlacementError(f"the shards of ranks 0 to {old.ranks - 1} are needed, in order, and these are of {found}")
    for name, holders in old.holders.items():
        _check_shapes(name, [(shards[rank], part) for rank, part in holders.items()])
    if old != new:
        _check_alike("the optimizer's own state", shards, _global_state)
        reasons = unsliceable(shards, old)
        if names := [name for name in new.sliced() if name in reasons]:
            raise PlacementError(f"{names[0]} cannot be sliced, since {reasons[names[0]]}: place it whole")
    return [_new_shard(rank, shards, old, new, shards[rank if old == new else 0]) for rank in range(new.ranks)]


def unsliceable(shards: Sequence[StateTree], placement: Placement) -> dict[str, str]:
    """The parameters that must stay whole, each with the reason."""
    found = {}
    for name, holders in placement.holders.items():
        rank, part = next(iter(holders.items()))
        for path in _paths(_branches(shards[rank], name)):
            if (shape := tuple(_meta_of(shards[rank].tensors, path).shape)) not in ((), part.shape):
                found[name] = f"the optimizer's {path.rpartition('/')[2]} for it is {shape}, not {part.shape}"
    return found


def _new_shard(
    rank: int, shards: Sequence[StateTree], old: Placement, new: Placement, template: StateTree
) -> StateTree:
    """One new shard. The state that belongs to no parameter is taken from `template`."""
    tensors, master, by_name = LazyTensors(), {}, {}
    for path in _paths(_global_state(template)):
        tensors.link(path, template.tensors, path)
    for name, part in new.parts(rank).items():
        holders = [(shards[each], held) for each, held in old.holders[name].items()]
        branches = _branches(holders[0][0], name)
        master[name] = branches["master"]
        if "optimizer" in branches:
            by_name[name] = branches["optimizer"]
        same = next((shard for shard, held in holders if held == part), None)
        for path in _paths(branches):
            meta = _meta_of(holders[0][0].tensors, path)
            if same or not meta.dim():
                tensors.link(path, (same or holders[0][0]).tensors, path)
            else:
                tensors.add(path, part.shape, meta.dtype, partial(_assemble, path, part, meta.dtype, holders))
    return StateTree({"master": master, "optimizer": {"tensors": by_name} | _global_state(template)}, tensors, rank)


def _assemble(path: str, part: TensorPart, dtype: torch.dtype, holders: list[tuple[StateTree, TensorPart]]) -> Tensor:
    result = torch.empty(part.shape, dtype=dtype)
    for shard, held in holders:
        for ours, theirs in part.overlaps(held):
            result[ours] = shard.tensors[path][theirs]
    return result


def _check_shapes(name: str, holders: list[tuple[StateTree, TensorPart]]) -> None:
    for shard, part in holders:
        paths = list(_paths(shard.tree["master"].get(name)))
        found = tuple(_meta_of(shard.tensors, paths[0]).shape) if paths else "missing"
        if found != part.shape:
            raise PlacementError(f"wrong shape: {name} is {found} in the state, and {part.shape} in the placement")
    if len(holders) == 1:
        return
    _check_alike(f"the counters of {name}", [shard for shard, _ in holders], partial(_branches, name=name))
    for shard, part in holders:
        for path in _paths(_branches(shard, name)):
            if (shape := tuple(_meta_of(shard.tensors, path).shape)) not in ((), part.shape):
                raise PlacementError(f"wrong shape: {path} is {shape} in shard {shard.rank}, not {part.shape}")


def _check_alike(what: str, shards: Sequence[StateTree], branch: Callable[[StateTree], Any]) -> None:
    first, *others = shards
    for other in others:
        if branch(other) != branch(first) or not all(_agree(first, other, path) for path in _paths(branch(first))):
            raise PlacementError(f"shards {first.rank} and {other.rank} differ in {what}, so they cannot be merged")


def _agree(first: StateTree, second: StateTree, path: str) -> bool:
    """Whether the dtypes match, and also the values unless the tensor is sliced with its parameter."""
    ours, theirs = _meta_of(first.tensors, path), _meta_of(second.tensors, path)
    if (ours.dtype, ours.dim()) != (theirs.dtype, theirs.dim()):
        return False
    is_sliced = ours.dim() > 0 and path.startswith(("master/", "optimizer/tensors/"))
    return is_sliced or first.tensors[path].equal(second.tensors[path])


def _branches(shard: StateTree, name: str) -> dict[str, Any]:
    """One parameter's branches of the tree. If it has never been stepped, the optimizer may have none for it."""
    by_name = shard.tree["optimizer"]["tensors"]
    return {"master": shard.tree["master"][name]} | ({"optimizer": by_name[name]} if name in by_name else {})


def _global_state(shard: StateTree) -> dict[str, Any]:
    return {key: value for key, value in shard.tree["optimizer"].items() if key != "tensors"}


def _meta_of(tensors: Mapping[str, Tensor], path: str) -> Tensor:
    return tensors.meta[path] if isinstance(tensors, LazyTensors) else tensors[path]


def _paths(tree: Any) -> Iterator[str]:
    match tree:
        case {"$tensor": str(path)}:
            yield path
        case dict() | list():
            for branch in tree.values() if isinstance(tree, dict) else tree:
                yield from _paths(branch)
