"""What rank 0 tells the others. Every rank gets every order; tensors follow to or from single ranks."""

from collections.abc import Mapping
from typing import Any, Literal

import msgspec
import torch
from msgspec import Struct
from torch import Tensor

from swarm.bus.plan import Optimization
from swarm.events import Summary
from swarm.optim.turn import Turn
from swarm.sharding.part import Shape
from swarm.sharding.placement import Piece
from swarm.weights.dtypes import name_of


class Contents(Struct, frozen=True):
    """Of a shard: its tree, and the dtype and shape of each tensor that the tree points to."""

    tree: dict[str, Any]
    forms: dict[str, tuple[str, Shape]]

    @classmethod
    def of(cls, tree: dict[str, Any], tensors: Mapping[str, Tensor]) -> "Contents":
        return cls(tree, {path: (name_of(each.dtype), tuple(each.shape)) for path, each in tensors.items()})

    def blanks(self) -> dict[str, Tensor]:
        forms = self.forms.items()
        return {path: torch.empty(shape, dtype=getattr(torch, dtype), device="meta") for path, (dtype, shape) in forms}


class _Order(Struct, frozen=True, tag=True):
    pass


class Begin(_Order, frozen=True):
    """Start with a new optimizer. Each rank's part of the master follows."""

    shapes: dict[str, Shape]
    pieces: tuple[Piece, ...]
    rule: Literal["outer", "built-in", "task", "lbfgs"]
    settings: Optimization
    lbfgs_history: int


class Load(_Order, frozen=True):
    """This rank's optimizer state follows."""

    rank: int
    contents: Contents


class Step(_Order, frozen=True):
    """The parts of the sum follow, and each rank answers with its part of the master."""

    used: frozenset[str]
    turn: Turn
    with_master: bool  # rank 0 has changed it, so its parts come first
    unread: frozenset[int]  # the loans that a checkpoint still needs


class Lend(_Order, frozen=True):
    """Keep the shard as it is now for reading, and answer with its Contents."""

    loan: int


class Read(_Order, frozen=True):
    rank: int
    loan: int
    path: str
    start: int
    stop: int


class Roll(_Order, frozen=True):
    """Shows that all are there."""


class End(_Order, frozen=True):
    summary: Summary | None


Order = Begin | Load | Step | Lend | Read | Roll | End

encode = msgspec.msgpack.encode
decode = msgspec.msgpack.Decoder(Order).decode
