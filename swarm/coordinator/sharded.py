"""The coordinator's optimizer, sharded over ranks as in ZeRO-1. Each rank has part of the master weights and state.

Rank 0 is the coordinator as it always is: on the bus, in the run directory, with all master weights, the replica and
the round's sum. The other ranks only run its commands. For a step it sends each its part of the sum, and gets that
part of the master weights back. Checkpoints pass through rank 0 in small pieces, so no other rank needs its disk.
"""

import threading
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple, Self
from weakref import WeakSet

import msgspec
import torch
from msgspec import Struct, UnsetType
from torch import Tensor

from swarm.codec import OuterStep
from swarm.errors import SwarmError
from swarm.events import Summary
from swarm.optim.inner import Optimizer, OptimizerFactory, StepArgs
from swarm.optim.outer import TensorStep
from swarm.optim.placement import Placement, PlacementPiece, Shape
from swarm.optim.shards import OptimizerSpec, StateTree
from swarm.parallel.group import Group, RankCommands
from swarm.storage import tensors
from swarm.storage.checkpoints import Sharding, lazy_subset
from swarm.storage.tensors import CopyOnWriteTensors
from swarm.sync.serialize import name_of
from swarm.sync.weight_codec import decay_gap

_PING_S = 1.0


class OptimizerCapture(NamedTuple):
    """An optimizer's part of a checkpoint."""

    tree: dict[str, Any]  # what goes into the checkpoint's common state file
    sharding: Sharding | UnsetType
    shards: list[CopyOnWriteTensors]  # a file each
    holds: Collection[str]  # the master weights that are in the shards, and so not in the model's file


class _Contents(Struct, frozen=True):
    """A shard's state tree, and the dtype and shape of each tensor that the tree points to."""

    tree: dict[str, Any]
    forms: dict[str, tuple[str, Shape]]

    @classmethod
    def of(cls, tree: dict[str, Any], held: Mapping[str, Tensor]) -> "_Contents":
        return cls(tree, {path: (name_of(each.dtype), tuple(each.shape)) for path, each in held.items()})

    def empty(self, device: str) -> dict[str, Tensor]:
        forms = self.forms.items()
        return {path: torch.empty(shape, dtype=getattr(torch, dtype), device=device) for path, (dtype, shape) in forms}


class _Begin(Struct, tag=True):
    """Start with a new optimizer. Each rank's part of the master weights follows."""

    spec: OptimizerSpec
    pieces: tuple[PlacementPiece, ...]


class _Load(Struct, tag=True):
    """This rank's optimizer state follows."""

    rank: int
    contents: _Contents


class _Step(Struct, tag=True):
    """The parts of the sum follow, and each rank answers with its part of the master weights."""

    used: frozenset[str]
    args: StepArgs
    with_master: bool  # rank 0 has changed the master weights, so their parts come first
    unread: frozenset[int]  # the captures that a checkpoint still needs


class _Capture(Struct, tag=True):
    """Keep the shard as it is now for reading, and answer with its contents."""

    capture: int


class _Read(Struct, tag=True):
    rank: int
    capture: int
    path: str
    start: int
    stop: int


class _Ping(Struct, tag=True):
    pass


class _End(Struct, tag=True):
    summary: Summary | None


_Command = _Begin | _Load | _Step | _Capture | _Read | _Ping | _End


class OptimizerRanks(RankCommands[_Command]):
    """Rank 0's end of the commands. A thread pings the other ranks, so that a lost one is noticed even when idle."""

    def __init__(self, group: Group) -> None:
        super().__init__(group, _Command, advice="; start again to resume from what the run has saved")
        self.summary: Summary | None = None  # for the other ranks, at the end
        self._closed = threading.Event()
        self._pinger = threading.Thread(target=self._keep_pinging, name="swarm-ranks", daemon=True)

    def __enter__(self) -> Self:
        self._pinger.start()
        return self

    def __exit__(self, *error: object) -> None:
        """After a failure no command can be sent. The other ranks then end when the process group does."""
        self._closed.set()
        self._pinger.join()
        with suppress(SwarmError), self.running(_End(self.summary)):
            self.failure = SwarmError("the other ranks have left")

    def ping(self) -> None:
        """Raises unless every rank answers."""
        with self.running(_Ping()) as group:
            group.all_gather(0)

    def _keep_pinging(self) -> None:
        with suppress(SwarmError):  # it is in `failure`
            while not self._closed.wait(_PING_S):
                self.ping()


class ShardedOptimizer:
    """On rank 0. Its own shard works on views of the master weights and the sum, where its parts are contiguous."""

    def __init__(
        self,
        ranks: OptimizerRanks,
        spec: OptimizerSpec,
        placement: Placement,
        master: dict[str, Tensor],
        custom: OptimizerFactory | None,
    ) -> None:
        self._ranks, self._placement, self._master = ranks, placement, master
        self._own_parts, *others = map(placement.parts, range(ranks.group.size))
        self._others = dict(enumerate(others, 1))
        self._capture_ids, self._captures = count(), WeakSet[_RemoteShard]()
        with ranks.running(_Begin(spec, placement.pieces)) as group:
            for rank in self._others:
                self._send(group, rank, master)
        self._own_master = {name: part.take(master[name]) for name, part in self._own_parts.items()}
        self._own = spec.build(self._own_parts, self._own_master, lambda: custom, group.all_gather)
        self.kind = self._own.kind

    def step(self, gradients: Mapping[str, Tensor], args: StepArgs, with_master: bool = False) -> None:
        """Every rank steps at the same time, and all master weights are up to date afterwards."""
        unread = frozenset(remote.capture for remote in self._captures if remote.is_needed)
        with self._ranks.running(_Step(frozenset(gradients), args, with_master, unread)) as group:
            for rank in self._others:
                if with_master:
                    self._send(group, rank, self._master)
                self._send(group, rank, gradients)
            self._step_own(gradients, args, with_master)
            for rank, parts in self._others.items():
                for name, part in parts.items():
                    part.put(self._master[name], group.receive(part.take(self._master[name]), rank))

    def outer_step(self, steps: Iterable[TensorStep], replica: Mapping[str, Tensor]) -> Iterable[OuterStep]:
        """All tensors in one exchange, after their residuals have decayed on rank 0. Nothing is left for the commit."""
        listed = list(steps)
        for step in listed:
            decay_gap(self._master[step.name].view(-1), replica[step.name].view(-1), step.decay)
        args = StepArgs(factors={step.name: step.rates for step in listed})
        self.step({step.name: step.merged for step in listed}, args, with_master=True)
        for step in listed:
            step.merged.zero_()
        return ()

    def capture(self) -> OptimizerCapture:
        """The shards stay on their ranks until they are read."""
        tree, held = _shard_state(self._own_master, self._own)
        trees, shards, capture = [tree], [CopyOnWriteTensors(held)], next(self._capture_ids)
        with self._ranks.running(_Capture(capture)) as group:
            for rank in self._others:
                size = int(group.receive(torch.tensor([0]), rank))
                contents = msgspec.msgpack.decode(_receive_bytes(group, rank, size), type=_Contents)
                trees.append(contents.tree)
                shards.append(remote := _RemoteShard(self._ranks, rank, capture, contents))
                self._captures.add(remote)
        return OptimizerCapture({}, Sharding(self._placement.pieces, tuple(trees)), shards, holds=self._master.keys())

    def load(self, shards: list[StateTree]) -> None:
        for rank in self._others:
            tree, held = shards[rank].tree["optimizer"], lazy_subset(shards[rank].tensors, "optimizer/")
            with self._ranks.running(_Load(rank, _Contents.of(tree, held.meta))) as group:
                for path in held:  # one tensor in memory at a time
                    group.send(held[path].contiguous(), rank)
        self._own.load(tensors.join_tree(shards[0].tree["optimizer"], shards[0].tensors, copy=True))

    def _step_own(self, gradients: Mapping[str, Tensor], args: StepArgs, with_master: bool) -> None:
        parts, own = self._own_parts, self._own_master
        for name, part in parts.items() if with_master else ():
            if (latest := part.take(self._master[name])).data_ptr() != own[name].data_ptr():
                own[name].copy_(latest)
        self._own.step({name: part.take(gradients[name]) for name, part in parts.items() if name in gradients}, args)
        for name, part in parts.items():
            part.put(self._master[name], own[name])

    def _send(self, group: Group, rank: int, whole: Mapping[str, Tensor]) -> None:
        for name, part in self._others[rank].items():
            if name in whole:
                group.send(part.take(whole[name]), rank)


class _RemoteShard(CopyOnWriteTensors):
    """Another rank's captured shard. That rank copies what is still unread when the next step comes."""

    def __init__(self, ranks: OptimizerRanks, rank: int, capture: int, contents: _Contents) -> None:
        super().__init__(contents.empty("meta"))
        self._ranks, self._rank, self.capture = ranks, rank, capture

    @property
    def is_needed(self) -> bool:
        return bool(self._tensors)

    def read(self, name: str, start: int, stop: int) -> bytes:
        stop = min(stop, self.infos[name].nbytes)
        with self._ranks.running(_Read(self._rank, self.capture, name, start, stop)) as group:
            return _receive_bytes(group, self._rank, stop - start)

    def copy_unread(self) -> None:
        with self._changed:
            self._shared.clear()


def serve(group: Group, custom: Callable[[], OptimizerFactory]) -> Summary | None:
    """All that the other ranks do, until the run is over. There is no summary if it failed; rank 0 then tells why.

    `custom` is called only if the run has a user's optimizer. It is this rank's own: no code or name is sent to it.
    """
    commands, shard = RankCommands[_Command](group, _Command), _Shard(group, custom)
    while not isinstance(command := commands.receive(), _End):
        shard.run(command)
    return command.summary


class _Shard:
    _optimizer: Optimizer

    def __init__(self, group: Group, custom: Callable[[], OptimizerFactory]) -> None:
        self._group, self._custom = group, custom
        self._master: dict[str, Tensor] = {}
        self._sum: dict[str, Tensor] = {}
        self._captures: dict[int, CopyOnWriteTensors] = {}

    def run(self, command: _Command) -> None:
        match command:
            case _Begin():
                self._begin(command)
            case _Load(rank, contents) if rank == self._group.rank:
                self._optimizer.load(tensors.join_tree(contents.tree, self._receive(contents.empty("cpu")), copy=False))
            case _Step():
                self._step(command)
            case _Capture(capture):
                tree, held = _shard_state(self._master, self._optimizer)
                self._captures[capture] = CopyOnWriteTensors(held)
                contents_bytes = msgspec.msgpack.encode(_Contents.of(tree, held))
                self._group.send(torch.tensor([len(contents_bytes)]), 0)
                self._send_bytes(contents_bytes)
            case _Read(rank, capture, path, start, stop) if rank == self._group.rank:
                captured = self._captures[capture]
                self._send_bytes(captured.read(path, start, stop))
                if stop == captured.infos[path].nbytes:
                    captured.release(path)
            case _Ping():
                self._group.all_gather(0)

    def _begin(self, begin: _Begin) -> None:
        vars(self).pop("_optimizer", None)  # before the next one takes its memory
        self._master, self._sum = {}, {}
        parts = Placement(begin.spec.shapes, self._group.size, begin.pieces).parts(self._group.rank)
        self._master, self._sum = (
            {name: torch.empty(part.shape, dtype=torch.float32) for name, part in parts.items()} for _ in range(2)
        )
        self._optimizer = begin.spec.build(parts, self._receive(self._master), self._custom, self._group.all_gather)

    def _step(self, step: _Step) -> None:
        self._captures = {number: each for number, each in self._captures.items() if number in step.unread}
        for captured in self._captures.values():  # rank 0 has waited for their reader as long as it will
            captured.copy_unread()
        if step.with_master:
            self._receive(self._master)
        gradients = self._receive({name: each for name, each in self._sum.items() if name in step.used})
        self._optimizer.step(gradients, step.args)
        for each in self._master.values():
            self._group.send(each, 0)

    def _send_bytes(self, content: bytes) -> None:
        self._group.send(torch.frombuffer(bytearray(content), dtype=torch.uint8), 0)

    def _receive(self, into: dict[str, Tensor]) -> dict[str, Tensor]:
        for each in into.values():
            self._group.receive(each, 0)
        return into


def _shard_state(master: dict[str, Tensor], optimizer: Optimizer) -> tuple[dict[str, Any], dict[str, Tensor]]:
    held: dict[str, Tensor] = {}
    return tensors.split_tree({"master": master, "optimizer": optimizer.state()}, held), held


def _receive_bytes(group: Group, rank: int, size: int) -> bytes:
    return group.receive(torch.empty(size, dtype=torch.uint8), rank).numpy().tobytes()
