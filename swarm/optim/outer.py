"""The coordinator's optimizer in delta mode: DiLoCo's outer step, Nesterov momentum on the workers' mean delta.

DiLoCo tunes the outer learning rate by hand. Here it is derived for each tensor and round. The mean delta is the right
step where workers moved the same way, and too short where each learnt something else: then their sum is right. So the
learning rate goes from 1 toward the number of workers as the deltas' mean cosine goes from 1 to 0. That also damps
oscillation, because after an overshoot all workers pull back the same way.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from swarm import codec
from swarm.codec import CodecSpec
from swarm.codec.spec import SHORT_BLOCK_KEEPS, Floats
from swarm.config import DEFAULT_OUTER_MOMENTUM
from swarm.optim.inner import StepArgs
from swarm.sync.flat import FlatWeights
from swarm.sync.merge import PseudoGradient

_MAX_DECAY = 0.2
_DECAY_PER_DENSITY = 7.0
_COSINE_MARGIN = 0.03  # added to the mean cosine, so that no number of workers gives a learning rate above 33

# A tensor's name, its part of the pseudo-gradient, and the factors that `codec.outer_step` takes.
TensorStep = tuple[str, Tensor, dict[str, float]]


def residual_decay(spec: CodecSpec) -> float:
    """The fraction of the error-feedback residual that is dropped each round.

    An old residual points the way that the model should have gone several rounds ago. A sparser codec takes more rounds
    to send a value, so its residual decays more slowly.
    """
    return 0.0 if spec.exact else min(_MAX_DECAY, _DECAY_PER_DENSITY * spec.density)


def own_loop_decay_factor(progress: float) -> float:
    """Multiplies the residual decay in a run of own loops: 2 at the start, and 0.5 from a third of the run on.

    swarm's trainer lowers Adam's beta1 to 0.6, but users' optimizers have a momentum of 0.9. With error feedback on
    top, old gradients then overshoot early in a run, while the loss changes fast. Later a residual stays true for long,
    and keeping more of it makes up for the smaller outer learning rate that such smooth deltas get.
    """
    return 2 - 1.5 * min(1.0, 3 * progress)


def derived_lr(spread: float, effective_workers: float, round_fraction: float, density: float) -> float:
    """The outer learning rate of one tensor, for workers who together trained `round_fraction` of a round.

    `spread` is the deltas' mean squared norm over the squared norm of their mean, from which their mean cosine follows.
    A single delta has no cosine, so it is guessed from the codec's density, on the high side: it is a stale one too.
    """
    mean_cosine = 0.1 + 0.5 * density**0.5
    if effective_workers > 1:
        measured = min(1.0, max(0.0, (effective_workers / spread - 1) / (effective_workers - 1)))
        mean_cosine += min(1.0, effective_workers - 1) * (measured - mean_cosine)
    workers = effective_workers / round_fraction
    return max(1.0, float(workers / (1 + (workers - 1) * (mean_cosine + _COSINE_MARGIN))))


class Momentum(Protocol):
    """Where the outer momentum is kept: in this process, or sharded over ranks."""

    def outer_step(self, steps: Iterable[TensorStep]) -> None:
        """Update the momentum and the master weights, and zero the pseudo-gradient of these tensors."""


class OuterOptimizer:
    def __init__(
        self,
        master: FlatWeights,
        replica: Floats,
        state: Momentum,
        lr: float | None,
        momentum: float,
        density: float = 1.0,
        residual_decay: float = 0.0,
    ) -> None:
        """Without `lr`, it is derived. `density` is the workers' codec's; `residual_decay` is for master - replica."""
        self._master, self._replica, self._state = master, replica, state
        self._lr, self._momentum, self._density, self._residual_decay = lr, momentum, density, residual_decay

    def step(
        self,
        merged: PseudoGradient,
        round_fraction: float,
        effective_workers: float,
        lag: float = 0.0,
        lr_factor: float = 1.0,
        decay_factor: float = 1.0,
    ) -> None:
        """Move the master weights by `round_fraction` of a full round's step, and leave `merged` zero.

        `lag` is the fraction of their lease that the workers trained before the previous commit reached them. That
        delay acts as momentum does, so with a derived learning rate the momentum is lowered by it.
        The two factors multiply a derived learning rate and the residual decay.
        """
        momentum = self._momentum if self._lr else self._momentum * (1 - lag)
        # More momentum than the default lengthens the step by itself, so a derived learning rate is lowered to match.
        damping = lr_factor * min(1.0, (1 - momentum) / (1 - DEFAULT_OUTER_MOMENTUM * (1 - lag)))
        names, layout = list(self._master.trained), self._master.layout
        views = self._master.views(torch.from_numpy(merged.values))

        def steps() -> Iterator[TensorStep]:  # lazily, so that all passes over a tensor find it in the cache
            for index in map(int, np.flatnonzero(merged.used)):
                name, span = names[index], layout.span(index)
                lr = self._lr or damping * self._derived_lr(merged, index, round_fraction, effective_workers)
                if self._residual_decay:
                    replica = torch.from_numpy(self._replica[span])
                    self._master.weights[span].lerp_(replica, round_fraction * decay_factor * self._residual_decay)
                # For a full round: momentum = mu * momentum + lr * g; master += lr * g + mu * momentum
                gain = round_fraction * lr / merged.weight
                keep, carried = 1 - round_fraction * (1 - momentum), round_fraction * momentum
                yield name, views[name], {"keep": keep, "gain": gain, "direct": gain, "carried": carried}

        self._state.outer_step(steps())

    def _derived_lr(self, merged: PseudoGradient, index: int, round_fraction: float, effective_workers: float) -> float:
        values = torch.from_numpy(merged.values[self._master.layout.span(index)])
        weighted_squares, squared_norm_of_sum = merged.squares[index] * merged.weight, float(values @ values)
        spread = max(1.0, weighted_squares / squared_norm_of_sum) if squared_norm_of_sum else effective_workers
        density = min(1.0, max(self._density, SHORT_BLOCK_KEEPS / max(1, len(values))))
        return derived_lr(spread, effective_workers, round_fraction, density)


class NesterovMomentum:
    """The outer optimizer's state and its arithmetic, for all master weights or for one rank's parts of them."""

    kind = "outer Nesterov"

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._weights = weights
        # numpy's zeros take no memory until they are written, so none if `load` replaces them.
        self._momentum = {name: torch.from_numpy(np.zeros(each.shape, np.float32)) for name, each in weights.items()}

    def step(self, gradients: Mapping[str, Tensor], args: StepArgs) -> None:
        for name, merged in gradients.items():
            master, momentum = (each[name].view(-1).numpy() for each in (self._weights, self._momentum))
            codec.outer_step(
                master, momentum, merged.view(-1).numpy(), **args.factors[name], threads=torch.get_num_threads()
            )

    def state(self) -> dict[str, Any]:
        return {"tensors": {name: {"momentum": each} for name, each in self._momentum.items()}}

    def load(self, state: dict[str, Any]) -> None:
        self._momentum = {name: state["tensors"][name]["momentum"] for name in self._weights}
