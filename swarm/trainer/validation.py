"""A worker's part in a validation: it scores the samples that the coordinator names, one batch for each call."""

import logging
from typing import Any

import msgspec

from swarm import host
from swarm.bus.messages import MAX_METRICS, Payload, Scored, Validate
from swarm.coordinator.core.validation import add_sums
from swarm.coordinator.early_stopping import LOSS
from swarm.errors import UsageError, first_line
from swarm.recipes import fingerprint
from swarm.recipes.forward import batch_sums, evaluating
from swarm.recipes.text import language_model
from swarm.recipes.text.spec import TextSpec
from swarm.task import Dataset
from swarm.trainer import gpu_memory
from swarm.trainer.memory_options import is_gpu_full
from swarm.trainer.micro_batches import MicroBatchRunner

log = logging.getLogger(__name__)


class Scorer:
    def __init__(self, runner: MicroBatchRunner, spec: TextSpec | None) -> None:
        """With a `spec`, the task is the built-in one, and each request brings its own tokens."""
        self._runner, self._spec = runner, spec
        self._data: Dataset = ()
        self._first = 0  # the index in `_data` of the request's first sample
        self._sums: dict[str, tuple[float, float]] = {}
        self._largest_batch: int | None = None  # once one has run out of memory

    def score(self, request: Validate, payload: Payload, start: int) -> tuple[int, Scored | None]:
        """Returns the sample to go on from, and after the last one the answer. A failure is such an answer."""
        is_sharded = self._runner.options.parallel == "fsdp"
        size = min(request.stop - start, request.batch_size, self._largest_batch or request.batch_size)
        if self._spec or is_sharded:  # a sum over tokens is the same in any batches, and FSDP cannot try a smaller one
            size = min(size, self._runner.micro_batch or (1 if self._spec else size))
        try:
            if start == request.start:
                self._begin(request, payload)
            first = self._first + start - request.start
            add_sums(self._sums, self._batch_sums([self._data[index] for index in range(first, first + size)]))
        except Exception as error:
            if is_sharded:  # the other ranks are in the middle of the pass
                raise
            if not (size > 1 and (is_gpu_full(error) or host.is_out_of_memory(error))):
                log.warning("cannot validate: %s", first_line(error), exc_info=not isinstance(error, UsageError))
                return start, Scored(request.id, fault=first_line(error))
        else:
            return start + size, self._answer(request) if start + size == request.stop else None
        gpu_memory.release_cached(self._runner.model.device)
        self._largest_batch = size // 2
        return start, None

    def _begin(self, request: Validate, payload: Payload) -> None:
        self._sums = {}
        if self._spec:
            self._data, self._first = language_model.unpack_samples(self._spec, payload), 0
            return
        self._data, self._first = self._runner.task.validation or (), request.start
        expected = msgspec.msgpack.decode(payload, type=fingerprint.ValidationMarks)
        if len(self._data) != expected.samples or fingerprint.data_difference(self._data, expected.marks):
            raise UsageError("its Task has other validation data than the run's: start it with the same --task")

    def _batch_sums(self, samples: list[Any]) -> dict[str, tuple[float, float]]:
        runner = self._runner
        with (
            runner.profile.phase("validation"),
            evaluating(runner.model),
            runner.blocks.around_pass(is_measured=True, is_probe=False),  # so that it is not compiled a second time
            runner.precision.around_pass(),
            runner.precision.autocast(),
        ):
            return batch_sums(runner.task, runner.model, samples)

    def _answer(self, request: Validate) -> Scored:
        loss_sum, count = self._sums.pop(LOSS, (0.0, 0.0))
        if len(self._sums) > MAX_METRICS:
            return Scored(request.id, fault=f"Task.metrics has more than {MAX_METRICS} names, which is the limit")
        return Scored(request.id, loss_sum, count, self._sums)
