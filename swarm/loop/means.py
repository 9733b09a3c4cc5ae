"""Means of the losses and metrics that a loop reports. A tensor is read only at the next exchange, since reading one
waits for its device."""

import math
import numbers

from torch import Tensor

from swarm.errors import UsageError

_MAX_UNREAD = 4096  # values; a loop that logs without stepping must not pile them up


class Mean:
    def __init__(self) -> None:
        self._unread: list[tuple[Tensor | float, int]] = []
        self._sum, self._weight = 0.0, 0

    def add(self, value: Tensor | float, weight: int = 1) -> None:
        self._unread.append((value, weight))
        if len(self._unread) >= _MAX_UNREAD:
            self._read()

    def take(self) -> tuple[float, int]:
        """The weighted sum and the sum of the weights, since the last call.

        Values that are not finite are left out: a loss scaler skips such a step, and training is none the worse.
        """
        self._read()
        totals, self._sum, self._weight = (self._sum, self._weight), 0.0, 0
        return totals

    def _read(self) -> None:
        for value, weight in self._unread:
            if math.isfinite(number := float(value)):
                self._sum += weight * number
                self._weight += weight
        self._unread.clear()


def as_number(what: str, value: object) -> Tensor | float:
    """A tensor is copied, since its owner may write to it again, as a CUDA graph or an accumulator does."""
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.detach().clone()
    if isinstance(value, numbers.Real):
        return float(value)
    got = (
        f"a tensor of shape {tuple(value.shape)}: take its mean" if isinstance(value, Tensor) else type(value).__name__
    )
    raise UsageError(f"{what} must be one number, not {got}")
