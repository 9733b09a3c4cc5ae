"""When to validate and where, and recording the result.

The coordinator validates a copy of the master weights, beside the rounds. Where it cannot, or would be slow, the
workers validate the replica, and the rounds wait for that (`core/validation.py`).
"""

import logging
import math
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import torch
from msgspec.structs import asdict, replace
from torch import Tensor

from swarm.coordinator.core.events import ValidationAsked, ValidationDone
from swarm.coordinator.early_stopping import LOSS, EarlyStopping, StateDict, criterion, unknown_metric
from swarm.coordinator.recipe import Scores, Validation
from swarm.coordinator.state import GlobalState
from swarm.errors import SwarmError, UsageError
from swarm.events import CommitEvent, Event, ValidatedWeights, ValidationEvent
from swarm.monitor import formatting
from swarm.storage.files import JsonLines
from swarm.storage.run_dir import RunDir, ValidationLine
from swarm.sync import serialize

log = logging.getLogger(__name__)


class Validator:
    """Validates every `--eval-every` steps, and at the end."""

    def __init__(self, state: GlobalState, run: RunDir, emit: Callable[[Event], None]) -> None:
        self._state, self._run, self._emit = state, run, emit
        self.last = last = run.last_validation(state.config.batch_size)  # replaced whole, since other threads read it
        self._not_finite: set[str] = set()  # the metrics that have had their warning
        self.cancel = threading.Event()
        self._thread = ThreadPoolExecutor(1, "swarm-validation")
        self._periodic: Future[None] | None = None
        self._on_workers = state.recipe.validation_on_workers
        self._answered_version = last.version  # the newest that needs no further validation by workers
        self._inherited_version = last.version
        self._fault = ""
        self.unknown_metric: UsageError | None = None  # --keep-best's, which only the workers' first answer can show
        self._has_seen_metric = criterion(state.config)[0] in (LOSS, *last.metrics)
        # Built now, while no round's sum or commits take memory: building takes twice the model for a moment.
        self._copy = state.recipe.validation(on_copy=True) if state.config.eval_every and not self._on_workers else None
        self._step = state.step
        self._early_stopping = EarlyStopping(state, run) if state.config.keep_best or state.config.patience else None

    @property
    def is_out_of_patience(self) -> bool:
        """Then the run finishes early."""
        return self._early_stopping is not None and self._early_stopping.is_out_of_patience

    def request_for_workers(self) -> ValidationAsked | None:
        """For the current version, unless the coordinator validates, or they have answered for it."""
        if self._on_workers is None or self._answered_version == self._state.stamp.version:
            return None
        return ValidationAsked(self._on_workers.samples, self._on_workers.batch_size)

    def validate_if_due(self) -> ValidationAsked | None:
        """Returns what the workers are to do, if anything. One that falls due while another runs starts after it."""
        state, every = self._state, self._state.config.eval_every
        if not every or state.step // every == self._step // every or state.step >= state.plan.optimization.steps:
            return None
        if self._periodic and not self._periodic.done():
            return None
        self._step = state.step
        if not (self._copy or self._on_workers):  # the workers were to validate, and could not
            self._copy = state.recipe.validation(on_copy=True)
        if self._copy:
            self._copy.model.weights.copy_(state.master.weights)
            buffers = serialize.host_copy(state.replica.buffers)
            self._submit(partial(self._validate_copy, self._copy, buffers, state.progress))
        return self.request_for_workers()

    def take_from_workers(self, result: ValidationDone) -> None:
        """Before the replica changes again, since `--keep-best` may have to keep it."""
        state, self._fault = self._state, result.fault or ""
        self._answered_version = state.stamp.version
        metrics = {name: sums for name, sums in result.metrics.items() if name.isprintable() and name != LOSS}
        if result.fault:
            log.error("validation failed at step %d, on every worker: %s", state.step, result.fault)
            if self._on_workers and not self._on_workers.is_required:
                log.warning("the coordinator validates from here on, which is slow")
                self._on_workers = None
        elif scores := Scores.from_sums((result.loss_sum, result.loss_count), metrics):
            if not self._has_seen_metric and (error := unknown_metric(state.config, scores.metrics)):
                self.unknown_metric = error
                return
            self._has_seen_metric = True
            replica = state.master.views(torch.from_numpy(state.replica.values)) | state.replica.buffers
            scored = partial(state.master.state_dict, serialize.host_copy(replica) if state.config.keep_best else None)
            quantize = None if result.quantize == "none" else result.quantize
            self._submit(partial(self._record, scores, state.progress, scored, "replica", quantize))

    def validate_last(self) -> float | None:
        """On the master weights themselves, since no commit follows, unless the workers have validated."""
        self.close()
        state = self._state
        if self._on_workers and not self.request_for_workers():
            if self._fault:
                raise SwarmError(f"the last validation failed: {self._fault}. The model is in {self._run.final_model}")
            is_validated = self.last.version == state.stamp.version
            if is_validated and self.last.version == self._inherited_version:
                log.info("the validation loss is that of an earlier start; `swarm eval` computes it anew")
        elif self._on_workers and self._on_workers.is_required:
            is_validated = False
        else:
            validation = state.recipe.validation(on_copy=False)
            is_validated = validation is not None and self._validate(validation, state.progress)
        if self._early_stopping:
            self._early_stopping.report()
        return self.last.validation_loss if is_validated else None

    def close(self) -> None:
        self._thread.shutdown()

    def _submit(self, validate: Callable[[], object]) -> None:
        def run(step: int) -> None:
            try:
                validate()
            except Exception:
                log.exception("validation failed at step %d; training goes on", step)

        self._periodic = self._thread.submit(run, self._state.step)

    def _validate_copy(self, copy: Validation, buffers: dict[str, Tensor], progress: CommitEvent) -> None:
        copy.model.set_buffers(buffers)
        self._validate(copy, progress)

    def _validate(self, validation: Validation, progress: CommitEvent) -> bool:
        if scores := validation.score(self.cancel):
            self._record(scores, progress, validation.model.state_dict, "master", None)
        return scores is not None

    def _record(
        self, scores: Scores, progress: CommitEvent, scored: StateDict, weights: ValidatedWeights, quantize: str | None
    ) -> None:
        loss, perplexity = scores.loss, self._state.recipe.perplexity(scores.loss)
        if self.last.validation_loss is not None and quantize != self.last.quantize:
            message = "this validation has --quantize %s and the last had %s, which alone changes the loss"
            log.warning(message, quantize or "off", self.last.quantize or "off")
        metrics = self._finite(scores.metrics, progress.step)
        self.last = ValidationLine(
            version=progress.version,
            step=progress.step,
            validation_loss=loss,
            validation_perplexity=perplexity,
            metrics=metrics,
            weights=weights,
            quantize=quantize,
        )
        remark = formatting.validated_by_workers(progress.version, quantize) * (weights == "replica")
        log.info("step %d: %s%s", progress.step, formatting.validation(loss, perplexity, metrics), remark)
        own_copy = replace(self.last, metrics=dict(metrics))  # since a callback may change them
        event = ValidationEvent(seconds=progress.seconds, **asdict(own_copy))
        if self._early_stopping:  # first, so that a callback finds this validation's weights in best/
            values = metrics | ({LOSS: loss} if math.isfinite(loss) else {})
            if (wanted := criterion(self._state.config)[0]) not in (LOSS, *scores.metrics):
                log.warning(
                    "--keep-best: this validation has no %s, only %s", wanted, ", ".join([LOSS, *scores.metrics])
                )
            is_last = progress.step >= self._state.plan.optimization.steps
            self._early_stopping.judge(event, values, scored, is_last)
        try:
            JsonLines(self._run.validation_file).append(event)
        except OSError as error:
            log.warning("cannot add a line to %s: %s", self._run.validation_file, error.strerror)
        self._emit(event)

    def _finite(self, metrics: dict[str, float], step: int) -> dict[str, float]:
        """JSON has no NaN or infinity, so such a value is left out."""
        for name, value in metrics.items():
            if not math.isfinite(value) and name not in self._not_finite:
                self._not_finite.add(name)
                log.warning(
                    "the metric %s is %s at step %d; it is left out whenever it is not finite", name, value, step
                )
        return {name: value for name, value in metrics.items() if math.isfinite(value)}
