"""Forward and backward passes, in micro-batches that fit the device and accumulate into one flat gradient.

Passes are only queued on the device, and the host waits for them once a step, when it reads the loss. Running out of
memory, a compiler error and an fp16 overflow all remove their cause and raise RetryStepError, so no sample is lost.
"""

import gc
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import xxhash
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.checkpoint import CheckpointError

from swarm import host
from swarm.errors import NonFiniteError, UsageError
from swarm.optim.gradient import FlatGradient, OffloadedVector, StepGradient, StochasticRounder
from swarm.options import Options
from swarm.parallel.group import Group
from swarm.recipes.forward import mean_loss, observe_recomputation
from swarm.recipes.training_mode import enter_training_mode, keep_eval_until_trained
from swarm.sync.flat import FlatModel
from swarm.task import Task
from swarm.trainer import gpu_memory, hardware, memory_options
from swarm.trainer.blocks import BlockWrapper
from swarm.trainer.hardware import free_memory
from swarm.trainer.precision import Precision
from swarm.trainer.profile import Profile

log = logging.getLogger(__name__)

_PROBE_SAMPLES = 2
_MEMORY_SHARE = 0.2  # of free memory, for activations where they do not grow; backward and others need room too
_MAX_MICRO_BATCH = 4096


class RetryStepError(Exception):
    """Call `release_failed_pass` after the `except` block, whose traceback holds tensors, and redo the gradient."""


class MicroBatchRunner:
    """If the options give no micro-batch size, the first pass is a small one that measures a sample's activations.

    On a GPU the size then grows until the memory is nearly full. A CPU is no faster for that, and would swap.
    """

    may_change_options = True

    def __init__(self, task: Task, model: FlatModel, options: Options, name: str = "", seed: int = 0) -> None:
        self.task, self.model, self.options = task, model, options
        for part in enter_training_mode(model.module):
            if part is not model.module:
                keep_eval_until_trained(part)
        self.profile = Profile(name, model.device, options.profile)
        self.rounder = StochasticRounder(model.device, xxhash.xxh3_64_intdigest(name.encode(), seed))
        self.sample_bytes: float | None = None  # of activations, if they were measured
        self.precision = Precision(options.precision, model.device)
        gpu_memory.cap_allocator(model.device, options.memory_fraction)
        self.gradient = FlatGradient(model, self._first_gradient_storage())
        self.blocks = BlockWrapper(model.module, options, model.device)
        self._float8 = None
        if options.precision == "fp8":
            from swarm.trainer.float8 import Float8Layers  # torchao is an extra

            self._float8 = Float8Layers(model.module, model.device, keeps_weights=options.parallel != "fsdp")
        self.micro_batch, self._growth = options.micro_batch, self._new_growth()
        self._batch_norms = [module for module in model.module.modules() if isinstance(module, _BatchNorm)]
        self._pending_losses: list[tuple[Tensor, int]] = []  # the mean loss and the count of each pass
        self._was_out_of_memory = False

    def use(self, task: Task, options: Options) -> None:
        """Go on with more memory options, and find the micro-batch size anew. The gradient so far is lost."""
        moves_gradient = "gradients" in options.offload and "gradients" not in self.options.offload
        self.task, self.options = task, options
        self.blocks.use(options)
        if moves_gradient:
            self.gradient.store_in(self._gradient_storage())
        if growth := self._new_growth():
            self.micro_batch, self._growth = 1, growth

    def fix_micro_batch(self, size: int) -> None:
        self.micro_batch, self._growth = size, None

    def refit_micro_batch(self) -> None:
        """Call this between passes if the free memory may have changed, as when another program has taken some."""
        self._refit()

    def next_size(self, remaining: int) -> int:
        """The size of the next pass. Passes are nearly equal, so that the last one is not tiny."""
        if self.micro_batch is None:
            return remaining if remaining < 2 * _PROBE_SAMPLES else _PROBE_SAMPLES
        return math.ceil(remaining / math.ceil(remaining / self.micro_batch))

    def share_of(self, sources: list[Any]) -> list[Any]:
        """This rank's part of a pass, or of all the passes of a step. One process has all of it."""
        return sources

    def clear(self) -> None:
        self.gradient.clear()
        self._pending_losses.clear()
        if self._float8:
            self._float8.note_new_weights()

    def run(self, sources: list[Any], load: Callable[[Any], Any] | None = None) -> None:
        """Add one pass to the gradient. The sources are samples, unless `load` is given to turn them into samples."""
        with self.profile.phase("data"):
            samples = [load(each) for each in sources] if load else sources
        try:
            self._run(samples)
        except (MemoryError, RuntimeError) as error:
            self._recover(error, len(samples))
            raise RetryStepError from None

    def reduce_gradient(self) -> None:
        """Call this after a gradient's last pass. One process has nothing to reduce."""

    def step_gradient(self) -> StepGradient:
        gradient = self.gradient
        return StepGradient(
            gradient.sum, gradient.mean_scale, gradient.norm(), gradient.used, self.precision.may_overflow
        )

    def wait_for_loss(self, norm: Tensor | None) -> tuple[float, int]:
        """Return the loss sum and the count of the passes since the last call. Raises if it or `norm` is not finite."""
        loss_sum, count, norm_value = self._fetch_scalars(norm)
        if not (math.isfinite(loss_sum) and math.isfinite(norm_value)):
            in_forward = not math.isfinite(loss_sum)
            if not self.precision.may_overflow:
                raise NonFiniteError(f"the loss is {loss_sum}" if in_forward else "the gradient is not finite")
            self.precision.record_overflow(in_forward)
            raise RetryStepError
        self.precision.record_good_step()
        return loss_sum, int(count)

    def release_failed_pass(self) -> None:
        self.model.module.zero_grad()
        if self._was_out_of_memory:
            self._was_out_of_memory = False
            gc.collect()
            gpu_memory.release_cached(self.model.device)

    def _refit(self) -> None:
        if self._growth and (fitting := self._growth.fitting()):
            self.micro_batch = min(_MAX_MICRO_BATCH, fitting)

    def _new_growth(self) -> gpu_memory.MicroBatchGrowth | None:
        """Not under FSDP, which cannot repeat a pass that has run out of memory."""
        options, device = self.options, self.model.device
        grows = device.type in ("cuda", "mps") and options.micro_batch is None and options.parallel != "fsdp"
        return gpu_memory.MicroBatchGrowth(device, options.memory_fraction) if grows else None

    def _gradient_storage(self) -> OffloadedVector:
        model, on_host = self.model, "gradients" in self.options.offload
        return OffloadedVector.zeros(
            model.layout.size, model.device, self.options.gradient_dtype, self.rounder, on_host
        )

    def _first_gradient_storage(self) -> OffloadedVector:
        try:
            return self._gradient_storage()
        except torch.OutOfMemoryError:
            usable = ["gradients"] if self.may_change_options and hardware.has_own_memory(self.model.device) else []
        self.options = memory_options.with_next_saving(self.options, usable, self.model.device, "for the gradient")
        return self._gradient_storage()

    def _fetch_scalars(self, norm: Tensor | None) -> tuple[float, float, float]:
        passes, self._pending_losses = self._pending_losses, []
        scalars = [self.model.weights.new_zeros(()) if norm is None else norm, *(loss for loss, _ in passes)]
        norm_value, *losses = torch.stack(scalars).tolist()
        counts = [count for _, count in passes]
        return sum(loss * count for loss, count in zip(losses, counts, strict=True)), sum(counts), norm_value

    @staticmethod
    def _is_out_of_memory(error: Exception) -> bool:
        return isinstance(error, torch.OutOfMemoryError) or host.is_out_of_memory(error)

    def _recover(self, error: Exception, size: int) -> None:
        """Remove the cause of a failed pass of `size` samples, or raise."""
        if self._is_out_of_memory(error):
            self._was_out_of_memory = True
            if size == 1:
                raise memory_options.DeviceFullError(self.model.device, "on one sample") from None
            self.micro_batch = size // 2
            if self._growth:
                self._growth.hold_at(self.micro_batch)
            log.warning("out of memory with %d samples in a pass; going on with %d", size, self.micro_batch)
        elif self.blocks.is_compile_error(error):
            self.blocks.disable_compile(error)
        elif isinstance(error, CheckpointError):
            raise UsageError(
                "--recompute does not work with this Task, since a block computes something else when it runs again, "
                "as under a hook that is removed before backward: leave it out, and save memory in another way"
            ) from None
        elif self.micro_batch is None and "saved tensor hooks" in str(error):
            self.micro_batch = _PROBE_SAMPLES if self._growth else _MAX_MICRO_BATCH  # torch.func forbids the probe
        else:
            raise error

    def _run(self, samples: list[Any]) -> None:
        is_probe = self.micro_batch is None
        growth = self._growth if self._growth and self._growth.is_largest(len(samples)) else None
        if self.options.compile and not (growth or is_probe):
            self._growth = None  # CUDA graphs keep their memory, which a pass that is measured could not use
        if self._float8:
            self._float8.quantise_weights()
        with (
            growth.measuring(len(samples)) if growth else nullcontext(),
            self.blocks.around_pass(is_probe or growth is not None, is_probe),
            self.precision.around_pass(),
            self._float8.around_pass() if self._float8 else nullcontext(),
        ):
            with (
                self.profile.phase("forward"),
                self._probing(len(samples)) if is_probe else nullcontext(),
                self._batch_norm_fallback(len(samples)),
                self.precision.autocast(),
            ):
                loss, count = mean_loss(self.task, self.model, samples)
            with self.profile.phase("backward"):
                self._add(loss, count)
        if growth:
            self._refit()

    def _add(self, loss: Tensor, count: int) -> None:
        if count:
            self.gradient.add(loss, count, self.precision.loss_scale)
        self._record_loss(loss, count)

    def _record_loss(self, loss: Tensor, count: int) -> None:
        if count:
            self._pending_losses.append((loss.detach().reshape(()).to(self.model.weights), count))

    @contextmanager
    def _batch_norm_fallback(self, samples: int) -> Iterator[None]:
        """A single sample has no batch statistics, so BatchNorm uses its running statistics for it."""
        switched = [module for module in self._batch_norms if module.training] if samples == 1 else []
        for module in switched:
            module.training = False
        try:
            yield
        finally:
            for module in switched:
                module.training = True

    @contextmanager
    def _probing(self, samples: int) -> Iterator[None]:
        """Choose the micro-batch size from the bytes that this forward pass saves for backward."""
        weight_shapes = {tuple(sorted(parameter.shape)) for parameter in self.model.module.parameters()}
        totals: list[int] = []  # one for each recomputed function, and last the pass's own
        counting = partial(_counting_activations, weight_shapes, totals)
        with counting(), observe_recomputation(counting):
            yield
        peak = totals[-1] + max(totals[:-1], default=0)  # backward recomputes one function at a time
        self.sample_bytes = max(1, peak) / samples
        self.micro_batch = fitting_micro_batch(free_memory(self.model.device), self.sample_bytes)


class GroupMicroBatchRunner(MicroBatchRunner):
    """Data parallelism: every rank is given the same samples and runs its share, and one all-reduce ends the step.

    The ranks first agree on whatever decides their next move, such as the micro-batch size or a non-finite loss.
    """

    may_change_options = False  # the ranks' collectives depend on them

    def __init__(self, task: Task, model: FlatModel, options: Options, name: str, seed: int, group: Group) -> None:
        super().__init__(task, model, options, name, seed)
        self._group = group

    def next_size(self, remaining: int) -> int:
        return min(remaining, self._group.size * super().next_size(math.ceil(remaining / self._group.size)))

    def share_of(self, sources: list[Any]) -> list[Any]:
        """Rank 0 always gets samples, since its buffers are the ones that the group sends.

        Only a step's last pass may be no multiple of the ranks, so a rank's samples do not depend on the passes' sizes.
        """
        return sources[self._group.rank :: self._group.size]

    def run(self, sources: list[Any], load: Callable[[Any], Any] | None = None) -> None:
        has_failed = False
        try:
            self._run_share(sources, load)
        except RetryStepError:
            has_failed = True
        with self.profile.phase("group"):
            micro_batches, failures = self._group.all_gather(self.micro_batch or math.inf, has_failed).T
        self.micro_batch = int(least) if (least := micro_batches.min()) < math.inf else None
        if failures.any():
            raise RetryStepError

    def refit_micro_batch(self) -> None:
        """The size changes only in a pass, after which the ranks agree on it."""

    def reduce_gradient(self) -> None:
        with self.profile.phase("group"):
            self.gradient.all_reduce(self._group.sum)

    def _run_share(self, sources: list[Any], load: Callable[[Any], Any] | None) -> None:
        if share := self.share_of(sources):
            super().run(share, load)

    def _fetch_scalars(self, norm: Tensor | None) -> tuple[float, float, float]:
        return tuple(self._group.sum(torch.tensor(super()._fetch_scalars(norm), dtype=torch.float64)).tolist())


def fitting_micro_batch(free_bytes: float, sample_bytes: float) -> int:
    return max(1, min(_MAX_MICRO_BATCH, int(_MEMORY_SHARE * free_bytes / sample_bytes)))


@contextmanager
def _counting_activations(weight_shapes: set[tuple[int, ...]], totals: list[int]) -> Iterator[None]:
    """Append the bytes saved for backward. Weights, their views and their copies in fewer bits are not counted."""
    saved: dict[int, int] = {}

    def pack(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided:
            is_cast = tensor.element_size() <= 2 and tuple(sorted(tensor.shape)) in weight_shapes
            if not (is_cast or isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)):
                saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        yield
    totals.append(sum(saved.values()))
