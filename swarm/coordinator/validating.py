"""Validation of the master, beside training and at its end."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from torch import Tensor

from swarm.checkpoint.lines import Lines
from swarm.checkpoint.run_dir import RunDir
from swarm.coordinator.state import GlobalState
from swarm.events import CommitEvent, Event, ValidationEvent
from swarm.monitor import words
from swarm.tasks.running import validation_loss
from swarm.weights import blobs
from swarm.weights.flat import FlatModel

log = logging.getLogger(__name__)


class Validator:
    def __init__(self, state: GlobalState, run: RunDir, emit: Callable[[Event], None]) -> None:
        self._state, self._lines, self._emit = state, Lines(run.validation_file), emit
        self.loss: float | None = None
        self.cancel = threading.Event()
        self._thread = ThreadPoolExecutor(1, "swarm-validation")
        self._periodic: Future[None] | None = None
        # Built now, while no round's sum or commits take memory: building takes twice the model for a moment.
        self._copy = _twin(state) if state.config.eval_every and state.job.task.validation is not None else None
        self._step = state.step

    def validate_if_due(self) -> None:
        """One that falls due while another runs starts after it, on the weights of that time."""
        state, every = self._state, self._state.config.eval_every
        if not every or self._copy is None or state.step // every == self._step // every:
            return
        if state.step < state.plan.optimization.steps and (self._periodic is None or self._periodic.done()):
            self._step = state.step
            self._copy.weights.copy_(state.master.weights)
            buffers = blobs.host_copy(state.replica.buffers)
            self._periodic = self._thread.submit(self._validate_copy, self._copy, buffers, state.progress)

    def validate_last(self) -> float | None:
        """On the master itself, which moves no more."""
        self.close()
        return self._validate(self._state.master, self._state.progress)

    def close(self) -> None:
        self._thread.shutdown()

    def _validate_copy(self, copy: FlatModel, buffers: dict[str, Tensor], progress: CommitEvent) -> None:
        try:
            copy.set_buffers(buffers)
            self._validate(copy, progress)
        except Exception:
            log.exception("validation failed at step %d; training goes on", progress.step)

    def _validate(self, model: FlatModel, progress: CommitEvent) -> float | None:
        job = self._state.job
        loss = validation_loss(job.task, model, job.validation_batch(self._state.config), self.cancel)
        if loss is not None:
            self.loss, perplexity = loss, job.perplexity(loss)
            log.info("step %d: %s", progress.step, words.validation(loss, perplexity))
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


def _twin(state: GlobalState) -> FlatModel:
    """A second model that shares the master's frozen parameters."""
    twin = FlatModel(state.job.task, state.config.seed)
    for name, parameter in twin.frozen.items():
        parameter.data = state.master.frozen[name].data
    return twin
