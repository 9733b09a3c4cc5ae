"""How a round's contributions move the master, in each mode, on one rank or on several."""

import logging
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch

from swarm import codec
from swarm.bus.plan import Optimization
from swarm.config import Config, codecs
from swarm.coordinator import placing
from swarm.coordinator.core.signals import CloseRound
from swarm.coordinator.ranks.crew import Crew
from swarm.coordinator.ranks.optimizer import ShardedOptimizer
from swarm.coordinator.ranks.orders import Begin
from swarm.errors import NonFiniteError
from swarm.optim.inner import InnerOptimizer, clipped
from swarm.optim.lbfgs import Lbfgs
from swarm.optim.outer import Movement, OuterMomentum, OuterRule, fade
from swarm.optim.parts import can_slice
from swarm.optim.turn import Stepper, Turn
from swarm.optim.update import Update
from swarm.sharding.placement import Placement
from swarm.task import Task
from swarm.weights.flat import FlatModel
from swarm.weights.gradient import norm_of
from swarm.weights.replica import Replica
from swarm.weights.stored import Stored

log = logging.getLogger(__name__)


class Mode(NamedTuple):
    optimizer: Stepper | ShardedOptimizer  # the one whose state the coordinator keeps
    move: Callable[[Movement, CloseRound, int], None]
    journalled: bool  # without the optimizer's state, gradient mode's commits would not resume exactly


def fades(config: Config) -> tuple[float, float]:
    """On the workers and on the coordinator. Only a derived outer rate makes up for what fades."""
    up, down = codecs(config)
    return (fade(up), fade(down)) if config.mode == "delta" and config.outer_lr is None else (0.0, 0.0)


class Modes:
    """Makes the run's Mode, with an optimizer that starts afresh from the master as it is then."""

    def __init__(
        self,
        task: Task,
        config: Config,
        settings: Optimization,
        model: FlatModel,
        replica: Replica,
        crew: Crew | None,
        earlier: Placement | None,
    ) -> None:
        self._task, self._config, self._settings = task, config, settings
        self._model, self._replica, self._crew = model, replica, crew
        is_own = task.optimizer is not None and config.mode == "gradient"
        self.placement = self._place(InnerOptimizer(task, model, settings).made_as if is_own else None, earlier)

    def make(self) -> Mode:
        return self._gradient() if self._config.mode == "gradient" else self._delta()

    def _delta(self) -> Mode:
        config, model, replica = self._config, self._model, self._replica
        rule = OuterRule(model, config.outer_lr, config.outer_momentum, codecs(config)[0].density)
        momentum = self._sharded("outer") if self._crew else OuterMomentum(model.views(model.weights))
        _, fading = fades(config)

        def move(movement: Movement, closing: CloseRound, step: int) -> None:
            rule.step(momentum, movement, closing.part, closing.effective_workers, replica.values, fading, closing.lag)

        return Mode(momentum, move, journalled=True)

    def _gradient(self) -> Mode:
        optimizer, model, clip_norm = self._gradient_optimizer(), self._model, self._settings.clip_norm
        moves_all = self._config.optimizer == "lbfgs"  # its history may move a tensor that this round did not use

        def move(movement: Movement, closing: CloseRound, step: int) -> None:
            codec.scale(movement.values, 1 / movement.weight)
            gradient = torch.from_numpy(movement.values)
            if not (norm := norm_of(gradient)).isfinite():
                raise NonFiniteError("the gradient is not finite")
            update = Update(Stored.of(gradient), 1.0, norm, movement.used)
            optimizer.take(clipped(update, model, clip_norm), Turn(step, closing.part, closing.loss))
            gradient.zero_()
            movement.used[:] |= moves_all

        return Mode(optimizer, move, journalled=False)

    def _gradient_optimizer(self) -> Stepper | ShardedOptimizer:
        is_lbfgs, model = self._config.optimizer == "lbfgs", self._model
        if self._crew:
            return self._sharded("lbfgs" if is_lbfgs else "task" if self._task.optimizer else "built-in")
        if is_lbfgs:
            return Lbfgs(model.views(model.weights), self._settings, self._config.lbfgs_history)
        return InnerOptimizer(self._task, model, self._settings)

    def _sharded(self, rule: Literal["outer", "built-in", "task", "lbfgs"]) -> ShardedOptimizer:
        assert self._crew
        begin = Begin(self.placement.shapes, self.placement.pieces, rule, self._settings, self._config.lbfgs_history)
        return ShardedOptimizer(self._crew, begin, self._model.views(self._model.weights), self._task.optimizer)

    def _place(self, made_as: type[torch.optim.Optimizer] | None, earlier: Placement | None) -> Placement:
        shapes = {name: tuple(parameter.shape) for name, parameter in self._model.trained.items()}
        ranks, why = self._crew.size if self._crew else 1, ""
        if ranks > 1 and made_as and not can_slice(made_as):
            why = f"{made_as.__name__} is not known to treat each element alone"
            log.warning("tensors are placed whole, since %s. If it sums over tensors, each rank sees only its own", why)
        return placing.choose(shapes, ranks, self._config.placement, shapes if why else (), why, earlier)
