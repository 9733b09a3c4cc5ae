"""How a round's contributions update the master weights: one class for each `--mode`."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import ClassVar, Literal, Protocol

import torch
from msgspec import UNSET
from torch import Tensor

from swarm import codec
from swarm.codec import CodecSpec, OuterStep
from swarm.config import Config, codecs
from swarm.coordinator.core.events import CloseRound
from swarm.coordinator.core.shares import fleet_lr_scale
from swarm.coordinator.recipe import Recipe
from swarm.coordinator.sharded import OptimizerCapture, OptimizerRanks, ShardedOptimizer
from swarm.errors import NonFiniteError
from swarm.optim import inner
from swarm.optim.gradient import OffloadedVector, StepGradient, l2_norm
from swarm.optim.inner import OptimizerFactory, StepArgs
from swarm.optim.outer import NesterovMomentum, OuterOptimizer, TensorStep, own_loop_decay_factor, residual_decay
from swarm.optim.placement import Placement, choose_placement
from swarm.optim.shards import OptimizerSpec, StateTree, is_elementwise
from swarm.storage import tensors
from swarm.sync.merge import PseudoGradient
from swarm.sync.replica import Replica

log = logging.getLogger(__name__)


class MasterOptimizer(Protocol):
    """The optimizer of the master weights. Nothing outside it knows whether its state is sharded."""

    @property
    def kind(self) -> str: ...

    def step(self, gradients: Mapping[str, Tensor], args: StepArgs) -> None: ...

    def outer_step(self, steps: Iterable[TensorStep], replica: Mapping[str, Tensor]) -> Iterable[OuterStep]:
        """Takes the steps, or returns them for the commit to take."""

    def capture(self) -> OptimizerCapture:
        """Its state as it is now, for a checkpoint that another thread writes."""

    def load(self, shards: list[StateTree]) -> None:
        """One shard for each of its ranks."""


class UnshardedOptimizer:
    """All state is in this process."""

    def __init__(self, spec: OptimizerSpec, master: dict[str, Tensor], custom: OptimizerFactory | None) -> None:
        self._optimizer = spec.build(Placement.single(spec.shapes).parts(0), master, lambda: custom)
        self.kind, self.step = self._optimizer.kind, self._optimizer.step

    def outer_step(self, steps: Iterable[TensorStep], replica: Mapping[str, Tensor]) -> Iterable[OuterStep]:
        assert isinstance(self._optimizer, NesterovMomentum)
        return map(self._optimizer.for_commit, steps)

    def capture(self) -> OptimizerCapture:
        return OptimizerCapture({"optimizer": self._optimizer.state()}, UNSET, [], holds=())

    def load(self, shards: list[StateTree]) -> None:
        self._optimizer.load(tensors.join_tree(shards[0].tree["optimizer"], shards[0].tensors))


class Mode(ABC):
    is_journalled: ClassVar[bool]
    optimizer: MasterOptimizer

    def __init__(
        self, recipe: Recipe, config: Config, replica: Replica, ranks: OptimizerRanks | None, earlier: Placement | None
    ) -> None:
        """With `ranks` the optimizer is sharded: by the `earlier` placement, if that still suits."""
        self._recipe, self._config, self._replica, self._ranks = recipe, config, replica, ranks
        self._master = recipe.weights
        shapes = {name: tuple(parameter.shape) for name, parameter in self._master.trained.items()}
        count = ranks.group.size if ranks else 1
        whole, why = self._tensors_that_stay_whole() if count > 1 else ([], "")
        self.placement = choose_placement(shapes, count, config.placement, whole, why, earlier)
        self.reset_optimizer()

    @property
    def derives_outer_lr(self) -> bool:
        """If so, the workers' learning rate also falls with their number."""
        return False

    @property
    def steps_by_tensor(self) -> bool:
        """If so, it never needs more of the pseudo-gradient at once than one tensor."""
        return False

    def residual_decay(self, spec: CodecSpec) -> float:
        """For a side that sends with this codec. Only a derived outer learning rate makes up for what decays."""
        return residual_decay(spec) if self.derives_outer_lr else 0.0

    @abstractmethod
    def step(self, merged: PseudoGradient, closing: CloseRound, step: int) -> Iterable[OuterStep]:
        """Update the master weights, or return the steps by which `Codec.commit` will. Either leaves `merged` zero.

        `step` is the run's, at the start of the round.
        """

    @abstractmethod
    def reset_optimizer(self) -> None:
        """A new optimizer without state, on the master weights as they are now."""

    def _new_optimizer(self, rule: Literal["outer", "built-in", "custom", "lbfgs"]) -> MasterOptimizer:
        spec = OptimizerSpec(rule, self._recipe.settings, self._config.lbfgs_history, self.placement.shapes)
        master, custom = self._master.views(self._master.weights), self._recipe.make_optimizer
        if self._ranks:
            return ShardedOptimizer(self._ranks, spec, self.placement, master, custom)
        return UnshardedOptimizer(spec, master, custom)

    def _tensors_that_stay_whole(self) -> tuple[list[str], str]:
        """Those that a sharded optimizer must not slice, and why."""
        return [], ""


class DeltaMode(Mode):
    """Workers take local steps and send their change in weights. The outer optimizer steps along the mean."""

    is_journalled = True

    @property
    def derives_outer_lr(self) -> bool:
        return self._config.outer_lr is None

    @property
    def steps_by_tensor(self) -> bool:
        return self._ranks is None

    def step(self, merged: PseudoGradient, closing: CloseRound, step: int) -> Iterable[OuterStep]:
        lr_factor = decay_factor = 1.0
        if self._config.own_loop:  # swarm cannot lower their learning rate as their number grows, so it lowers its own
            lr_factor = fleet_lr_scale(min(closing.effective_workers / closing.round_fraction, closing.worker_count))
            decay_factor = own_loop_decay_factor(step / self._recipe.settings.steps)
        fraction, workers = closing.round_fraction, closing.effective_workers
        steps = self._outer.steps(merged, fraction, workers, closing.lag, lr_factor, decay_factor)
        return self.optimizer.outer_step(steps, self._master.views(torch.from_numpy(self._replica.values)))

    def reset_optimizer(self) -> None:
        config, (up, down) = self._config, codecs(self._config)
        self.optimizer = self._new_optimizer("outer")
        self._outer = OuterOptimizer(
            self._master,
            lr=config.outer_lr,
            momentum=config.outer_momentum,
            density=up.density,
            residual_decay=self.residual_decay(down),
            matrices=self._recipe.matrices,
            whitening=config.outer_whitening,
        )


class GradientMode(Mode):
    """A parameter server: workers send gradients, and the coordinator clips their mean and steps the optimizer."""

    is_journalled = False  # the journal has no optimizer state, so replaying it would not resume exactly

    def step(self, merged: PseudoGradient, closing: CloseRound, step: int) -> Iterable[OuterStep]:
        codec.scale(merged.values, 1 / merged.weight)
        gradient = torch.from_numpy(merged.values)
        if not (norm := l2_norm(gradient)).isfinite():
            raise NonFiniteError("the gradient is not finite")
        grad = StepGradient(OffloadedVector.of(gradient), 1.0, norm, merged.used)
        clipped = inner.clipped_gradients(grad, self._master, self._recipe.settings.clip_norm)
        self.optimizer.step(clipped, StepArgs(step, closing.round_fraction, closing.loss))
        gradient.zero_()
        merged.used[:] |= self._config.optimizer == "lbfgs"  # its history may move a tensor that had no gradient
        return ()

    def reset_optimizer(self) -> None:
        is_lbfgs, is_custom = self._config.optimizer == "lbfgs", self._recipe.make_optimizer is not None
        self.optimizer = self._new_optimizer("lbfgs" if is_lbfgs else "custom" if is_custom else "built-in")

    def _tensors_that_stay_whole(self) -> tuple[list[str], str]:
        if (custom := self._recipe.make_optimizer) is None:
            return list(self._recipe.settings.matrices), f"--optimizer {self._config.optimizer} needs whole matrices"
        parameters = dict(zip(self._master.trained, self._master.parameters, strict=True))
        built = inner.build(custom, parameters, self._recipe.settings)
        if not (optimizers := [each for each in built if not is_elementwise(type(each))]):
            return [], ""
        kinds = " or ".join(sorted({type(each).__name__ for each in optimizers}))
        why = f"{kinds} is not known to treat each element alone"
        log.warning("tensors are placed whole, since %s. If it sums over tensors, each rank sees only its own", why)
        return [name for each in optimizers for name in inner.parameter_names(each, parameters)], why


MODES: dict[str, type[Mode]] = {"delta": DeltaMode, "gradient": GradientMode}
