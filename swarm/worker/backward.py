"""Forward and backward passes in micro-batches that fit the device."""

import gc
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import xxhash
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from swarm import memory
from swarm.errors import NonFiniteError, SwarmError
from swarm.optim.update import Update
from swarm.options import Options
from swarm.task import Task
from swarm.tasks import training_mode
from swarm.tasks.running import mean_loss
from swarm.weights.flat import FlatModel
from swarm.weights.gradient import FlatGradient
from swarm.weights.rounding import Rounder
from swarm.weights.stored import Stored
from swarm.worker.blocks import Blocks
from swarm.worker.gauge import Gauge
from swarm.worker.hardware import free_memory
from swarm.worker.precision import Precision
from swarm.worker.profile import Profile

log = logging.getLogger(__name__)

_PROBE_SAMPLES = 2
_MEMORY_SHARE = 0.2  # for what forward saves; backward and the optimizer need room too, and so may other workers
_MAX_MICRO_BATCH = 4096


class RepeatStepError(Exception):
    """The gradient is spoilt, and its cause removed. Call `tidy` once this is gone: it holds the pass's tensors."""


class Backward:
    """Passes are only queued on the device. `settle` is the one place where the host waits for them.

    Without a given `micro_batch`, the first pass is a small one that measures the memory of a sample.
    """

    def __init__(self, task: Task, model: FlatModel, options: Options, name: str = "", seed: int = 0) -> None:
        self.task, self.model, self.options = task, model, options
        for part in training_mode.enter(model.module):
            if part is not model.module:
                training_mode.spare_teacher(part)
        self.profile = Profile(name, model.device, options.profile)
        self.rounder = Rounder(model.device, xxhash.xxh3_64_intdigest(name.encode(), seed))
        self.micro_batch = options.micro_batch
        self.sample_bytes: float | None = None  # what forward saves, if it was measured
        self.precision = Precision(options.precision, model.device)
        on_host = "gradients" in options.offload
        stored = Stored.zeros(model.layout.size, model.device, options.gradient_dtype, self.rounder, on_host)
        self.gradient = FlatGradient(model, stored)
        self._blocks = Blocks(model.module, options, model.device)
        self._batch_norms = [module for module in model.module.modules() if isinstance(module, _BatchNorm)]
        self._unsettled: list[tuple[Tensor, int]] = []  # the mean loss and the count of each pass
        self._ran_out = False

    def next_size(self, remaining: int) -> int:
        """Passes of nearly equal size, so that the last is not a scrap."""
        if self.micro_batch is None:
            return remaining if remaining < 2 * _PROBE_SAMPLES else _PROBE_SAMPLES
        return math.ceil(remaining / math.ceil(remaining / self.micro_batch))

    def clear(self) -> None:
        self.gradient.clear()
        self._unsettled.clear()

    def run(self, sources: list[Any], load: Callable[[Any], Any] | None = None) -> None:
        """Add one pass to the gradient. `load` turns a source into its sample, if it is not that already."""
        with self.profile.phase("data"):
            samples = [load(each) for each in sources] if load else sources
        try:
            self._run(samples)
        except (MemoryError, RuntimeError) as error:
            self._mend(error, len(samples))
            raise RepeatStepError from None

    def finish(self) -> None:
        """After the last pass of a gradient."""

    def update(self) -> Update:
        own = self.gradient
        return Update(own.sum, own.to_mean, own.norm(), own.used, self.precision.may_overflow)

    def settle(self, norm: Tensor | None) -> tuple[float, int]:
        """The summed loss and the count of the passes since the last call. It checks them, and the norm."""
        loss_sum, count, size = self._read(norm)
        if not (math.isfinite(loss_sum) and math.isfinite(size)):
            in_forward = not math.isfinite(loss_sum)
            if not self.precision.may_overflow:
                raise NonFiniteError(f"the loss is {loss_sum}" if in_forward else "the gradient is not finite")
            self.precision.note_overflow(in_forward)
            raise RepeatStepError
        self.precision.note_success()
        return loss_sum, int(count)

    def tidy(self) -> None:
        self.model.module.zero_grad()
        if self._ran_out:
            self._ran_out = False
            gc.collect()
            if self.model.device.type == "cuda":
                torch.cuda.empty_cache()

    def _read(self, norm: Tensor | None) -> tuple[float, float, float]:
        passes, self._unsettled = self._unsettled, []
        figures = [self.model.weights.new_zeros(()) if norm is None else norm, *(loss for loss, _ in passes)]
        size, *losses = torch.stack(figures).tolist()
        counts = [count for _, count in passes]
        return sum(loss * count for loss, count in zip(losses, counts, strict=True)), sum(counts), size

    @staticmethod
    def _is_lack_of_memory(error: Exception) -> bool:
        return isinstance(error, torch.OutOfMemoryError) or memory.has_run_out(error)

    def _mend(self, error: Exception, size: int) -> None:
        """Remove the cause of a pass's failure, or raise."""
        if self._is_lack_of_memory(error):
            self._shrink(size)
        elif self._blocks.is_compilers(error):
            self._blocks.give_up_compiling(error)
        elif self.micro_batch is None and "saved tensor hooks" in str(error):  # torch.func does not bear the gauge
            self.micro_batch = _MAX_MICRO_BATCH
        else:
            raise error

    def _shrink(self, size: int) -> None:
        if size == 1:
            raise SwarmError(
                f"{self.model.device} runs out of memory on one sample: the model or its samples are too large; "
                "see the options under 'memory' in `swarm worker --help`"
            ) from None
        self.micro_batch, self._ran_out = size // 2, True
        log.warning("out of memory with %d samples in a pass; going on with %d", size, self.micro_batch)

    def _run(self, samples: list[Any]) -> None:
        is_measuring = self.micro_batch is None
        with self._blocks.passing(is_measuring):
            with (
                self.profile.phase("forward"),
                self._measuring(len(samples)) if is_measuring else nullcontext(),
                self._lone(len(samples)),
                self.precision.autocast(),
            ):
                loss, count = mean_loss(self.task, self.model, samples)
            with self.profile.phase("backward"):
                self._add(loss, count)

    def _add(self, loss: Tensor, count: int) -> None:
        if count:
            self.gradient.add(loss, count, self.precision.loss_scale)
        self._note_loss(loss, count)

    def _note_loss(self, loss: Tensor, count: int) -> None:
        if count:
            self._unsettled.append((loss.detach().reshape(()).to(self.model.weights), count))

    @contextmanager
    def _lone(self, samples: int) -> Iterator[None]:
        """One sample has no batch statistics, so it is normalised by the running ones."""
        lone = [module for module in self._batch_norms if module.training] if samples == 1 else []
        for module in lone:
            module.training = False
        try:
            yield
        finally:
            for module in lone:
                module.training = True

    @contextmanager
    def _measuring(self, samples: int) -> Iterator[None]:
        gauge = Gauge(self.model.module)
        with gauge.measuring():
            yield
        self.sample_bytes = max(1, gauge.nbytes) / samples
        fitting = _MEMORY_SHARE * free_memory(self.model.device) / self.sample_bytes
        self.micro_batch = max(1, min(_MAX_MICRO_BATCH, int(fitting)))
