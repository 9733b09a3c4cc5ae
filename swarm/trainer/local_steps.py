"""What a worker does with a lease: one class for each `--mode`. In a group, every rank has one of them."""

import gc
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from functools import partial
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from swarm.bus.messages import Lease, OptimizerSettings, Payload, Plan
from swarm.codec import CodecSpec
from swarm.errors import ModelChangedError
from swarm.optim.inner import InnerOptimizer, LowMemoryOptimizer
from swarm.recipes import frozen_layers
from swarm.recipes.fingerprint import TaskDescription, still_agrees
from swarm.recipes.optimizers import optimizer_factory, optimizer_field
from swarm.recipes.order import sample_indices
from swarm.recipes.text import language_model
from swarm.recipes.text.spec import TextSpec
from swarm.trainer import hardware, memory_options
from swarm.trainer.loader import SampleLoader
from swarm.trainer.memory_options import DeviceFullError, is_gpu_full
from swarm.trainer.micro_batches import MicroBatchRunner, RetryStepError
from swarm.trainer.model_watch import ModelWatch
from swarm.trainer.validation import Scorer
from swarm.worker.weights import LeaseSummary, LocalModel, Part

_LATE_WARMUP_STEPS = 20


class RedoLeaseError(Exception):
    """The GPU ran out of memory halfway through a step. Call `make_room_for_step`, and give the lease back."""


class LocalTrainer(LocalModel, ABC):
    has_optimizer: ClassVar[bool]  # if not, only commits move its weights

    def __init__(
        self, plan: Plan, spec: TextSpec | None, runner: MicroBatchRunner, loader: SampleLoader | None
    ) -> None:
        """With a `spec`, the task is the built-in one, and each lease brings its own tokens."""
        super().__init__(runner.model, runner.options.offload, runner.options.quantize)
        self._plan, self._spec, self.runner = plan, spec, runner
        self._task, self._profile = runner.task, runner.profile
        self.watch = ModelWatch(self.model, sends_weights=self.has_optimizer)
        self.score = Scorer(runner, spec).score
        self._loader = loader
        self._loader_expects: tuple[Lease, int, Lease | None] | None = None  # as `train`'s lease, start and next_lease
        # Of the lease under way:
        self._sources: list[Any] = []  # its samples, or their indices in the Task's data
        self._loss_sum, self._count = 0.0, 0
        self._used = np.zeros_like(runner.gradient.used)  # the tensors that its steps have moved
        self._has_last_step = False  # of the whole run
        self.start_afresh()

    def train(self, lease: Lease, payload: Payload, start: int, next_lease: Lease | None = None) -> int:
        """Advance from sample `start` of the lease, and return the sample to go on from. Raises NonFiniteError."""
        if start == 0 and not self._fits(partial(self._begin_lease, lease, payload)):
            self._save_memory(self._state_savings(), "in Task.before_lease")
            return 0
        if self._loader and self._loader_expects != (lease, start, next_lease):
            with self._profile.phase("data"):
                upcoming = self._own_indices(next_lease, 0) if next_lease else []
                self._loader.expect(self._own_indices(lease, start) + upcoming)
        self._loader_expects = None  # after a failure, the step's samples are needed again
        try:
            stop = self._advance(lease, start)
            self._loader_expects = lease, stop, next_lease
            return stop
        except (RetryStepError, DeviceFullError) as error:
            is_full = isinstance(error, DeviceFullError)
        self.runner.release_failed_pass()  # only now, since the exception held the failed pass's tensors
        if is_full:
            self._save_memory(memory_options.SAVINGS, "on one sample")
        return start if self.has_optimizer else 0  # without steps, the lost gradient was of the whole lease

    def make_room_for_step(self) -> None:
        """After the `except` block of a RedoLeaseError."""
        vars(self).pop("_optimizer", None)  # its state is half stepped, and not worth moving
        self._save_memory(self._state_savings(), "in the optimizer's step")
        self.start_afresh()

    def finish_lease(self) -> LeaseSummary:
        summary = self.summary()
        if found := self.find_unsynced_change():
            raise ModelChangedError(found)
        return summary

    def find_unsynced_change(self) -> str | None:
        """Why the contribution must not be sent: the Task has changed something that it would not carry."""
        return self.watch.find_unsynced_change(self._used | self.runner.gradient.used, self._has_last_step)

    def applying_commit(self) -> AbstractContextManager[None]:
        return self._profile.phase("commit")

    def note_replaced(self, part: Part) -> None:
        if part == "frozen":
            self.watch.reset_frozen_baseline()

    def suits(self, plan: Plan) -> bool:
        """It must have the same Task and kind of optimizer, and be as exact, which decides the precision."""
        both = self._plan, plan
        before, now = ((each.optimization.optimizer, each.optimization.matrices, is_exact(each)) for each in both)
        return before == now and still_agrees(self._task, *(TaskDescription.decode(each.recipe) for each in both))

    def retune(self, plan: Plan) -> None:
        self._plan, self._loader_expects = plan, None

    def micro_batch(self) -> int | None:
        return self.runner.micro_batch

    @abstractmethod
    def start_afresh(self) -> None:
        """At the start, and after a non-finite value, which may have reached the optimizer's state."""

    @abstractmethod
    def summary(self) -> LeaseSummary: ...

    @abstractmethod
    def _advance(self, lease: Lease, start: int) -> int: ...

    @staticmethod
    def _fits(allocate: Callable[[], None]) -> bool:
        """If it runs out of the GPU's memory, what it had allocated is freed."""
        try:
            allocate()
            return True
        except RuntimeError as error:
            if not is_gpu_full(error):
                raise
        gc.collect()
        return False

    def _can_offload_optimizer(self) -> bool:
        return self.has_optimizer and not (optimizer_field(self._task) or self._plan.optimization.matrices)

    def _state_savings(self) -> list[str]:
        """Those that help while no activations are held. Other optimizers need the whole gradient on the device."""
        return ["replica", "optimizer", *["gradients"] * (self._can_offload_optimizer() or not self.has_optimizer)]

    def _save_memory(self, helpful: Collection[str], when: str) -> None:
        """Turn on one more of these memory options, or raise DeviceFullError. The weights stay as they are."""
        runner, device = self.runner, self.model.device
        offloads, has_blocks = hardware.has_own_memory(device), bool(runner.blocks.blocks)
        applies = {
            "replica": self.has_mirror,
            "head_chunks": self._spec is not None,
            "block": has_blocks,
            "optimizer": offloads and self._can_offload_optimizer(),
            "residuals": offloads and has_blocks,
            "gradients": offloads,
            "frozen": offloads and any(frozen_layers.packed_matrices(self.model.module)),
        }
        usable = [each for each in helpful if applies[each] and runner.may_change_options]
        options = memory_options.with_next_saving(runner.options, usable, device, when)
        runner.use(memory_options.apply(options, runner.task, self._spec, self.model.module, device), options)
        self.offload = options.offload

    def _own_indices(self, lease: Lease, start: int) -> list[int]:
        """The indices in the Task's data that this rank will load for the lease from sample `start` on, in order."""
        indices = sample_indices(lease.positions, len(self._task.data), self._plan.seed)
        steps = lease.optimizer_steps if self.has_optimizer else 1
        bounds = (max(start, step * lease.samples // steps) for step in range(steps + 1))
        return [index for first, stop in pairwise(bounds) for index in self.runner.share_of(indices[first:stop])]

    def _begin_lease(self, lease: Lease, payload: Payload) -> None:
        if self._spec:
            self._sources = language_model.unpack_samples(self._spec, payload)
        else:
            self._sources = sample_indices(lease.positions, len(self._task.data), self._plan.seed)
        self._loss_sum, self._count = 0.0, 0
        self._used[:] = False
        self._has_last_step = lease.step + lease.steps >= self._plan.optimization.steps
        if self._task.before_lease:
            with self._profile.phase("before_lease"), self.watch.calling_task():
                self._task.before_lease(self.model.module)
        self.runner.refit_micro_batch()

    def _run_micro_batch(self, start: int, limit: int) -> int:
        stop = start + self.runner.next_size(limit - start)
        sources = self._sources[start:stop]
        load = None if self._spec else self._loader.load if self._loader else self._task.data.__getitem__
        if self._loader:
            self._loader.set_pass_size(len(self.runner.share_of(sources)))
        with self.watch.calling_task():
            self.runner.run(sources, load)
        return stop

    def _add_losses(self, norm: Tensor | None) -> None:
        """Waits for the device, and raises if the losses or the gradient's norm are not finite."""
        loss_sum, count = self.runner.wait_for_loss(norm)
        self._loss_sum += loss_sum
        self._count += count


class DeltaTrainer(LocalTrainer):
    """Advances by one local step of the inner optimizer, as in DiLoCo."""

    has_optimizer = True

    def start_afresh(self) -> None:
        self._steps_taken, self._joined_late = 0, False
        vars(self).pop("_optimizer", None)  # first, since two optimizers may not fit in memory
        if self.model.device.type != "cpu":
            gc.collect()
        while not self._fits(self._make_optimizer):
            self._save_memory(["optimizer"], "for the optimizer's state")

    def summary(self) -> LeaseSummary:
        return LeaseSummary(self._count, self._loss_sum, self._used)

    def retune(self, plan: Plan) -> None:
        super().retune(plan)
        self._optimizer.retune(plan.optimization)

    def _make_optimizer(self) -> None:
        self._optimizer = inner_optimizer(self.runner, self._plan.optimization)

    def _save_memory(self, helpful: Collection[str], when: str) -> None:
        was_offloaded = "optimizer" in self.offload
        super()._save_memory(helpful, when)
        if "optimizer" in self.offload and not was_offloaded and "_optimizer" in vars(self):
            offloaded = LowMemoryOptimizer(
                self.model, self._plan.optimization, self.runner.options, self.runner.rounder
            )
            offloaded.take_over(self._optimizer)
            self._optimizer = offloaded
            gc.collect()  # a torch optimizer has reference cycles

    def _advance(self, lease: Lease, start: int) -> int:
        steps = lease.optimizer_steps
        index = -(-start * steps // lease.samples)  # of this step within the lease, by ceiling division
        stop = (index + 1) * lease.samples // steps
        self.runner.clear()
        while start < stop:
            start = self._run_micro_batch(start, stop)
        self.runner.reduce_gradient()
        if self.runner.gradient.used.any():
            self._step(lease.step + index * lease.steps // steps, lease.lr_scale)
        else:
            self._add_losses(None)
        self._profile.count_step()
        return stop

    def _step(self, step: int, lr_scale: float) -> None:
        """The step is queued on the device before the gradient is known to be finite.

        If it is not, either the optimizer skips the step, which is then repeated, or the whole lease is dropped.
        """
        if not self._steps_taken:
            self._joined_late = step > 0
        if self._joined_late:  # a new Adam's first steps are large and blind, and this one missed the run's warm-up
            lr_scale *= min(1.0, (self._steps_taken + 1) / _LATE_WARMUP_STEPS)
        with self._profile.phase("norm"):
            grad = self.runner.step_gradient()
        with self._profile.phase("optimizer"):
            try:
                self._optimizer.local_step(grad, step, lr_scale)
            except RuntimeError as error:
                if self.runner.may_change_options and is_gpu_full(error):
                    raise RedoLeaseError from None
                raise
            self.model.push()
        self._add_losses(grad.norm)
        if not self._steps_taken:  # a Task's own optimizer has allocated its state only now
            self.runner.refit_micro_batch()
        self._steps_taken += 1
        self._used |= grad.used


class GradientTrainer(LocalTrainer):
    """Advances by one micro-batch. The whole lease adds up to one gradient, which the coordinator steps with."""

    has_optimizer = False

    def start_afresh(self) -> None:
        self.runner.clear()

    def summary(self) -> LeaseSummary:
        self._profile.count_step()
        self.runner.reduce_gradient()
        return LeaseSummary(self._count, self._loss_sum, self.runner.gradient.used, self.runner.gradient.take_mean())

    def _advance(self, lease: Lease, start: int) -> int:
        if start == 0:
            self.runner.clear()
        stop = self._run_micro_batch(start, lease.samples)
        self._add_losses(self.runner.gradient.norm() if self.runner.precision.may_overflow else None)
        return stop


TRAINERS: dict[str, type[LocalTrainer]] = {"delta": DeltaTrainer, "gradient": GradientTrainer}


def is_exact(plan: Plan) -> bool:
    return all(CodecSpec.parse(spec).exact for spec in (plan.up_codec, plan.down_codec))


def inner_optimizer(runner: MicroBatchRunner, settings: OptimizerSettings) -> InnerOptimizer | LowMemoryOptimizer:
    custom = optimizer_factory(runner.task, lambda: runner.model)
    if LowMemoryOptimizer.is_needed(runner.options) and custom is None and not settings.matrices:
        return LowMemoryOptimizer(runner.model, settings, runner.options, runner.rounder)
    return InnerOptimizer(custom, runner.model, settings)
