"""Validation beside the rounds, on a copy of the master weights."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from torch import Tensor

from swarm.coordinator.recipe import Validation
from swarm.coordinator.state import GlobalState
from swarm.events import CommitEvent, Event, ValidationEvent
from swarm.monitor import formatting
from swarm.storage.files import JsonLines
from swarm.storage.run_dir import RunDir
from swarm.sync import serialize

log = logging.getLogger(__name__)


class Validator:
    """Evaluates the master weights every `--eval-every` steps, and at the end."""

    def __init__(self, state: GlobalState, run: RunDir, emit: Callable[[Event], None]) -> None:
        self._state, self._lines, self._emit = state, JsonLines(run.validation_file), emit
        self.loss: float | None = None
        self.metrics: dict[str, float] = {}
        self.is_out_of_patience = False  # then the run finishes early
        self.cancel = threading.Event()
        self._thread = ThreadPoolExecutor(1, "swarm-validation")
        self._periodic: Future[None] | None = None
        # Built now, while no round's sum or commits take memory: building takes twice the model for a moment.
        self._copy = state.recipe.validation(on_copy=True) if state.config.eval_every else None
        self._step = state.step

    def validate_if_due(self) -> None:
        """One that falls due while another runs starts after it, on the weights of that time."""
        state, every = self._state, self._state.config.eval_every
        if not every or self._copy is None or state.step // every == self._step // every:
            return
        if state.step < state.plan.optimization.steps and (self._periodic is None or self._periodic.done()):
            self._step = state.step
            self._copy.model.weights.copy_(state.master.weights)
            buffers = serialize.host_copy(state.replica.buffers)
            self._periodic = self._thread.submit(self._validate_copy, self._copy, buffers, state.progress)

    def validate_last(self) -> float | None:
        """On the master weights themselves, since no commit follows."""
        self.close()
        validation = self._state.recipe.validation(on_copy=False)
        return self._validate(validation, self._state.progress) if validation else None

    def close(self) -> None:
        self._thread.shutdown()

    def _validate_copy(self, copy: Validation, buffers: dict[str, Tensor], progress: CommitEvent) -> None:
        try:
            copy.model.set_buffers(buffers)
            self._validate(copy, progress)
        except Exception:
            log.exception("validation failed at step %d; training goes on", progress.step)

    def _validate(self, validation: Validation, progress: CommitEvent) -> float | None:
        loss = None
        if (scores := validation.score(self.cancel)) is not None:
            loss, self.metrics = scores
            self.loss, perplexity = loss, self._state.recipe.perplexity(loss)
            log.info("step %d: %s", progress.step, formatting.validation(loss, perplexity))
            event = ValidationEvent(
                version=progress.version,
                step=progress.step,
                seconds=progress.seconds,
                validation_loss=loss,
                validation_perplexity=perplexity,
            )
            self._lines.append(event)
            self._emit(event)
        return loss
