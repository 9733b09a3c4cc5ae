"""Validation beside the rounds, on a copy of the master weights."""

import logging
import math
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from torch import Tensor

from swarm.coordinator.early_stopping import LOSS, EarlyStopping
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
        self._state, self._run, self._emit = state, run, emit
        last = run.last_validation()
        self.loss, self.metrics = last.validation_loss, last.metrics
        self._not_finite: set[str] = set()  # the metrics that have had their warning
        self.cancel = threading.Event()
        self._thread = ThreadPoolExecutor(1, "swarm-validation")
        self._periodic: Future[None] | None = None
        # Built now, while no round's sum or commits take memory: building takes twice the model for a moment.
        self._copy = state.recipe.validation(on_copy=True) if state.config.eval_every else None
        self._step = state.step
        self._early_stopping = EarlyStopping(state, run) if state.config.keep_best or state.config.patience else None

    @property
    def is_out_of_patience(self) -> bool:
        """Then the run finishes early."""
        return self._early_stopping is not None and self._early_stopping.is_out_of_patience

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
        loss = self._validate(validation, self._state.progress, is_last=True) if validation else None
        if self._early_stopping:
            self._early_stopping.report()
        return loss

    def close(self) -> None:
        self._thread.shutdown()

    def _validate_copy(self, copy: Validation, buffers: dict[str, Tensor], progress: CommitEvent) -> None:
        try:
            copy.model.set_buffers(buffers)
            self._validate(copy, progress)
        except Exception:
            log.exception("validation failed at step %d; training goes on", progress.step)

    def _validate(self, validation: Validation, progress: CommitEvent, is_last: bool = False) -> float | None:
        if (scores := validation.score(self.cancel)) is None:
            return None
        loss, perplexity = scores.loss, self._state.recipe.perplexity(scores.loss)
        self.loss, self.metrics = loss, self._finite(scores.metrics, progress.step)
        log.info("step %d: %s", progress.step, formatting.validation(loss, perplexity, self.metrics))
        event = ValidationEvent(
            version=progress.version,
            step=progress.step,
            seconds=progress.seconds,
            validation_loss=loss,
            validation_perplexity=perplexity,
            metrics=dict(self.metrics),  # a callback may change its own
        )
        if self._early_stopping:  # first, so that a callback finds this validation's weights in best/
            values = self.metrics | ({LOSS: loss} if math.isfinite(loss) else {})
            self._early_stopping.judge(event, values, validation.model, is_last)
        try:
            JsonLines(self._run.validation_file).append(event)
        except OSError as error:
            log.warning("cannot add a line to %s: %s", self._run.validation_file, error.strerror)
        self._emit(event)
        return loss

    def _finite(self, metrics: dict[str, float], step: int) -> dict[str, float]:
        """JSON has no NaN or infinity, so such a value is left out."""
        for name, value in metrics.items():
            if not math.isfinite(value) and name not in self._not_finite:
                self._not_finite.add(name)
                log.warning(
                    "the metric %s is %s at step %d; it is left out whenever it is not finite", name, value, step
                )
        return {name: value for name, value in metrics.items() if math.isfinite(value)}
