"""The coordinator's optimizer in delta mode: DiLoCo's outer step, Nesterov momentum on the workers' mean delta.

DiLoCo tunes the outer learning rate by hand. Here it is derived for each tensor and round. The mean delta is the right
step where workers moved the same way, and too short where each learnt something else: then their sum is right. So the
learning rate goes from 1 toward the number of workers as the deltas' mean cosine goes from 1 to 0. That also damps
oscillation, because after an overshoot all workers pull back the same way.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from swarm import codec
from swarm.codec import CodecSpec, OuterStep
from swarm.codec.spec import SHORT_BLOCK_KEEPS, aligned_zeros
from swarm.config import DEFAULT_OUTER_MOMENTUM
from swarm.optim.inner import StepArgs
from swarm.optim.whitening import derived_strength, whiten
from swarm.sync.flat import FlatWeights
from swarm.sync.merge import PseudoGradient

_MAX_DECAY = 0.2
_DECAY_PER_DENSITY = 7.0
_COSINE_MARGIN = 0.03  # added to the mean cosine, so that no number of workers gives a learning rate above 33


class TensorStep(NamedTuple):
    """One tensor's outer step, which also zeroes `merged`."""

    tensor: int
    name: str
    merged: Tensor  # its part of the pseudo-gradient
    decay: float  # the fraction of master - replica that is dropped first
    rates: dict[str, float]  # as `codec.outer_step` takes them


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


class OuterOptimizer:
    """Decides each tensor's step. `NesterovMomentum` has the state that the step changes."""

    def __init__(
        self,
        master: FlatWeights,
        lr: float | None,
        momentum: float,
        density: float = 1.0,
        residual_decay: float = 0.0,
        matrices: Collection[str] = (),
        whitening: float | Literal["auto"] = 0.0,
    ) -> None:
        """`lr` is derived unless given. Only `matrices` get `whitening`. `density` is the workers' codec's."""
        self._master, self._matrices, self._whitening = master, matrices, whitening
        self._lr, self._momentum, self._density, self._residual_decay = lr, momentum, density, residual_decay

    def steps(
        self,
        merged: PseudoGradient,
        round_fraction: float,
        effective_workers: float,
        lag: float = 0.0,
        lr_factor: float = 1.0,
        decay_factor: float = 1.0,
    ) -> Iterator[TensorStep]:
        """`round_fraction` of a full round's step. It is lazy, so that all passes over a tensor find it in the cache.

        `lag` is the fraction of their lease that the workers trained before the previous commit reached them. That
        delay acts as momentum does, so with a derived learning rate the momentum is lowered by it.
        The two factors multiply a derived learning rate and the residual decay.
        """
        momentum = self._momentum if self._lr else self._momentum * (1 - lag)
        # More momentum than the default lengthens the step by itself, so a derived learning rate is lowered to match.
        damping = lr_factor * min(1.0, (1 - momentum) / (1 - DEFAULT_OUTER_MOMENTUM * (1 - lag)))
        strength = derived_strength(effective_workers) if self._whitening == "auto" else self._whitening
        decay = round_fraction * decay_factor * self._residual_decay
        names = list(self._master.trained)
        for index, flat in merged.tensors(self._master.layout):
            name, values, squares = names[index], torch.from_numpy(flat), merged.squares[index] * merged.weight
            lr = self._lr or damping * self._derived_lr(values, squares, round_fraction, effective_workers)
            values = values.view(self._master.trained[name].shape)
            if strength and name in self._matrices:
                whiten(values, strength)
            # For a full round: momentum = mu * momentum + lr * g; master += lr * g + mu * momentum
            gain = round_fraction * lr / merged.weight
            keep, carried = 1 - round_fraction * (1 - momentum), round_fraction * momentum
            yield TensorStep(
                index, name, values, decay, {"keep": keep, "gain": gain, "direct": gain, "carried": carried}
            )

    def _derived_lr(self, values: Tensor, squares: float, round_fraction: float, effective_workers: float) -> float:
        squared_norm_of_sum = float(values @ values)
        spread = max(1.0, squares / squared_norm_of_sum) if squared_norm_of_sum else effective_workers
        density = min(1.0, max(self._density, SHORT_BLOCK_KEEPS / max(1, len(values))))
        return derived_lr(spread, effective_workers, round_fraction, density)


class NesterovMomentum:
    """The outer optimizer's state and its arithmetic, for all master weights or for one rank's parts of them."""

    kind = "outer Nesterov"

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._weights = weights
        sizes = [each.numel() for each in weights.values()]
        parts = torch.from_numpy(aligned_zeros(sum(sizes))).split_with_sizes(sizes)  # untouched if `load` replaces it
        self._momentum = {
            name: part.view(each.shape) for (name, each), part in zip(weights.items(), parts, strict=True)
        }

    def step(self, gradients: Mapping[str, Tensor], args: StepArgs) -> None:
        for name, merged in gradients.items():
            master, momentum = (each[name].view(-1).numpy() for each in (self._weights, self._momentum))
            codec.outer_step(
                master, momentum, merged.view(-1).numpy(), **args.factors[name], threads=torch.get_num_threads()
            )

    def for_commit(self, step: TensorStep) -> OuterStep:
        """Adds the momentum to a step, so that the codec can take it in its pass over the master weights."""
        merged, momentum = (each.view(-1).numpy() for each in (step.merged, self._momentum[step.name]))
        return OuterStep(step.tensor, merged, step.decay, step.rates, momentum)

    def state(self) -> dict[str, Any]:
        return {"tensors": {name: {"momentum": each} for name, each in self._momentum.items()}}

    def load(self, state: dict[str, Any]) -> None:
        self._momentum = {name: state["tensors"][name]["momentum"] for name in self._weights}
