"""An optimizer of named tensors, which may be one rank's parts of the model's."""

from collections.abc import Mapping
from typing import Any, Protocol

from msgspec import Struct
from torch import Tensor


class Turn(Struct, frozen=True):
    """What a step needs beside tensors. It is the same on every rank."""

    step: int = 0
    damping: float = 1.0
    loss: float | None = None
    factors: dict[str, dict[str, float]] = {}  # of an outer step, by tensor


class Taker(Protocol):
    def take(self, gradients: Mapping[str, Tensor], turn: Turn) -> None:
        """`gradients` has the tensors that were used, and may be overwritten."""


class Stepper(Taker, Protocol):
    @property
    def kind(self) -> str: ...

    def state(self) -> dict[str, Any]: ...

    def load(self, state: dict[str, Any]) -> None:
        """It may keep the tensors."""
