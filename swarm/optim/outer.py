"""The coordinator's optimizer in delta mode: Nesterov momentum on the workers' mean movement.

The mean is right where workers made the same move, and too short where each found something else: then the sum is
right. So the rate of a tensor is the mean square of its contributions over the square of their mean, which goes from 1
toward the number of workers. It also steadies the run, because after an overshoot all workers pull back the same way.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from swarm import codec
from swarm.codec import CodecSpec
from swarm.codec.layout import Flags, Floats
from swarm.codec.spec import SHORT_BLOCK_KEEPS
from swarm.config import DEFAULT_OUTER_MOMENTUM
from swarm.optim.turn import Taker, Turn
from swarm.weights.flat import FlatModel

_MOST_FADE = 0.2
_FADE_BY_DENSITY = 7.0
_CAUTION = 0.03  # added to the likeness, so that no number of workers gives a rate above 33


class Movement(NamedTuple):
    """The contributions of a round, each with a weight."""

    values: Floats  # their weighted sum
    squares: NDArray[np.float64]  # for each tensor, the weighted sum of their sums of squares
    weight: float
    used: Flags


def fade(spec: CodecSpec) -> float:
    """The part of what a codec has left unsent that is dropped each round.

    Sent late, it would push the model the way that it should have gone several rounds ago. A sparser codec takes longer
    to get round to a value, so it drops less.
    """
    return 0.0 if spec.exact else min(_MOST_FADE, _FADE_BY_DENSITY * spec.density)


def derived_rate(spread: float, present: float, part: float, density: float) -> float:
    """`spread` is the mean square over the square of the mean, among `present` workers who made `part` of a round.

    Their likeness, a mean cosine, gives the spread that a whole round would have had. One worker alone shows none, so
    it is then guessed from the density, on the high side: such a contribution is a late one too.
    """
    likeness = 0.1 + 0.5 * density**0.5
    if present > 1:
        measured = min(1.0, max(0.0, (present / spread - 1) / (present - 1)))
        likeness += min(1.0, present - 1) * (measured - likeness)
    workers = present / part
    return max(1.0, float(workers / (1 + (workers - 1) * (likeness + _CAUTION))))


class OuterRule:
    """All of the step that needs no state."""

    def __init__(self, model: FlatModel, rate: float | None, momentum: float, density: float = 1.0) -> None:
        self._model, self._rate, self._momentum, self._density = model, rate, momentum, density

    def step(
        self,
        momentum: Taker,
        movement: Movement,
        part: float,
        present: float,
        replica: Floats,
        fading: float = 0.0,
        lag: float = 0.0,
    ) -> None:
        """Leaves the used tensors of the movement zero."""
        names, merged = list(self._model.trained), self._model.views(torch.from_numpy(movement.values))
        steps = ((names[index], each) for index, each in self._prepare(movement, part, present, replica, fading, lag))
        if isinstance(momentum, OuterMomentum):  # a tensor at a time, so that its later passes find it in the cache
            for name, each in steps:
                momentum.take({name: merged[name]}, Turn(factors={name: each}))
        else:  # in one exchange with the other ranks
            factors = dict(steps)
            momentum.take({name: merged[name] for name in factors}, Turn(factors=factors))
            movement.values.fill(0)

    def _prepare(
        self, movement: Movement, part: float, present: float, replica: Floats, fading: float, lag: float
    ) -> Iterator[tuple[int, dict[str, float]]]:
        """For each used tensor, the factors of `part` of a full round's step, in the momentum too.

        First the master falls back toward the replica by `fading`. Workers that `lag` answer a commit only in the
        round after, which acts as momentum does, so beside a derived rate there is that much less of it.
        """
        momentum = self._momentum if self._rate else self._momentum * (1 - lag)
        # More momentum than the default lengthens the step by itself, so a derived rate gives way.
        damping = min(1.0, (1 - momentum) / (1 - DEFAULT_OUTER_MOMENTUM * (1 - lag)))
        for index in map(int, np.flatnonzero(movement.used)):
            span = self._model.layout.span(index)
            rate = part * (self._rate or damping * self._derived(movement, index, part, present)) / movement.weight
            if fading:
                self._model.weights[span].lerp_(torch.from_numpy(replica[span]), part * fading)
            yield index, {"keep": 1 - part * (1 - momentum), "gain": rate, "direct": rate, "carried": part * momentum}

    def _derived(self, movement: Movement, index: int, part: float, present: float) -> float:
        values = torch.from_numpy(movement.values[self._model.layout.span(index)])
        apart, together = movement.squares[index] * movement.weight, float(values @ values)
        spread = max(1.0, apart / together) if together else present
        density = min(1.0, max(self._density, SHORT_BLOCK_KEEPS / max(1, len(values))))
        return derived_rate(spread, present, part, density)


class OuterMomentum:
    """The part of an outer step that has state. Of the whole master, or of one rank's parts."""

    kind = "outer Nesterov"

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._weights = weights
        # numpy's zeros take no memory until they are written, so none if `load` replaces them.
        self._momentum = {name: torch.from_numpy(np.zeros(each.shape, np.float32)) for name, each in weights.items()}

    def take(self, gradients: Mapping[str, Tensor], turn: Turn) -> None:
        for name, merged in gradients.items():
            master, momentum = (each[name].view(-1).numpy() for each in (self._weights, self._momentum))
            codec.outer_step(
                master, momentum, merged.view(-1).numpy(), **turn.factors[name], threads=torch.get_num_threads()
            )

    def state(self) -> dict[str, Any]:
        return {"tensors": {name: {"momentum": each} for name, each in self._momentum.items()}}

    def load(self, state: dict[str, Any]) -> None:
        self._momentum = {name: state["tensors"][name]["momentum"] for name in self._weights}
