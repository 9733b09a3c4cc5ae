"""`swarm.join` for Lightning's Trainer, whether it comes from `lightning` or from `pytorch_lightning`.

The callback joins in `on_train_start`. By then a checkpoint has been restored, and the sanity check and the tuner,
which runs without the user's callbacks, are over.
"""

import logging
import math
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader

from swarm import packages
from swarm.bus.dealer import CONNECT_TIMEOUT_S
from swarm.integrations.batches import count_from_sampler, first_dimension
from swarm.integrations.data_order import reseed_loader, reseed_process
from swarm.integrations.participation import Participation, refuse_sharding
from swarm.integrations.schedules import RunSchedule

__all__ = ["SwarmCallback"]

log = logging.getLogger(__name__)

_SHARDING = {
    "DeepSpeedStrategy": "DeepSpeed",
    "FSDPStrategy": "FSDP",
    "ModelParallelStrategy": "FSDP or tensor parallelism",
    "XLAFSDPStrategy": "FSDP",
}


def _load_lightning() -> Any:
    """The package that the script has imported. Either package's Trainer also accepts the other's callbacks."""
    uses_old_name = "pytorch_lightning" in sys.modules and "lightning" not in sys.modules
    has_only_old_name = packages.installed("pytorch-lightning") and not packages.installed("lightning")
    return packages.load("pytorch_lightning" if uses_old_name or has_only_old_name else "lightning.pytorch", __name__)


_lightning = _load_lightning()


class SwarmCallback(_lightning.Callback):  # type: ignore[misc, name-defined]
    """Makes a Lightning Trainer a worker of a run that was started with `swarm coordinator --own-loop`.

        lightning.Trainer(max_epochs=10, callbacks=[SwarmCallback("join.txt")]).fit(model, loader)

    `fit` starts from the run's weights, and returns with the final ones when the run ends. The arguments are those of
    `swarm.join`; without `join`, it reads SWARM_JOIN.
    """

    def __init__(
        self,
        join: str | os.PathLike[str] | None = None,
        *,
        name: str | None = None,
        connect: str | None = None,
        connect_timeout: float = CONNECT_TIMEOUT_S,
        reconnect_timeout: float = 3600.0,
    ) -> None:
        timeouts = {"connect_timeout": connect_timeout, "reconnect_timeout": reconnect_timeout}
        self._part = Participation(join, {"name": name, "connect": connect, **timeouts})
        self._fit: _JoinedFit | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_fit": None}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        for kind in type(trainer.strategy).__mro__:
            if stage == "fit" and kind.__name__ in _SHARDING:
                refuse_sharding(_SHARDING[kind.__name__])

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.fast_dev_run:
            log.warning("fast_dev_run is on, so this trainer does not join the run")
            return
        with _unfrozen_for_fine_tuning(trainer):
            run = self._part.join(pl_module)
        self._fit, end_fit = _JoinedFit(self._part, trainer), trainer.fit_loop.on_run_end

        def leave_and_end_fit() -> None:
            self._leave()  # before any `on_train_end`, which may load averaged weights that must not count as training
            end_fit()

        self._part.replace(trainer.fit_loop, "on_run_end", leave_and_end_fit)
        if run.finished:
            self._stop(trainer)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self._fit.reseed_new_loaders()

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._fit:
            self._fit.before_batch()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if not self._fit:
            return
        self._fit.after_batch(outputs, batch, batch_idx)
        is_last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
        ends_epoch = trainer.is_last_batch or batch_idx + 1 == trainer.num_training_batches
        if self._fit.run.finished:
            self._stop(trainer)
        elif 0 <= trainer.max_steps <= trainer.global_step or (is_last_epoch and ends_epoch):
            self._leave()  # before the last checkpoint, since these steps may be the ones that finish the run

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self._fit.send_metrics()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._leave(exception)

    def _stop(self, trainer: Any) -> None:
        trainer.should_stop = True
        trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None  # or it would train on
        self._leave()

    def _leave(self, error: BaseException | None = None) -> None:
        self._fit = None
        self._part.leave(error)


@contextmanager
def _unfrozen_for_fine_tuning(trainer: Any) -> Iterator[None]:
    """A BaseFinetuning callback unfreezes layers later on, and the run trains only what is unfrozen on joining."""
    unfreezes = any(kind.__name__ == "BaseFinetuning" for each in trainer.callbacks for kind in type(each).__mro__)
    with ExitStack() as refreezing:
        for parameter in trainer.lightning_module.parameters() if unfreezes else ():
            if parameter.is_floating_point():
                refreezing.callback(parameter.requires_grad_, parameter.requires_grad)
                parameter.requires_grad_()
        yield


class _JoinedFit:
    """One call of `fit`, for as long as it is in the run."""

    def __init__(self, part: Participation, trainer: Any) -> None:
        assert part.run is not None
        self._part, self._trainer, self.run = part, trainer, part.run
        self._is_manual = not trainer.lightning_module.automatic_optimization
        self._samples = self._loss_samples = self._batches = 0  # the last is since joining, the others since a step
        self._loss_sum: Tensor | float = 0.0
        self._first_step = self._last_step = trainer.global_step
        self._has_stepped = False
        for optimizer in trainer.optimizers:  # global_step misses those that a module steps past Lightning's wrapper
            part.until_leaving.callback(optimizer.register_step_post_hook(self._note_step).remove)
        self._sent: dict[str, object] = dict(trainer.logged_metrics)
        configs = trainer.lr_scheduler_configs
        self._schedules = [RunSchedule(part, each.scheduler, self._length_of(each)) for each in configs]
        self._measured_at = [0] * len(configs)  # each schedule's number of calls
        self._fetcher: Any = None
        self._fetched_before = 0
        reseed_process(self.run.seed)
        self.reseed_new_loaders()

    def reseed_new_loaders(self) -> None:
        """Lightning may ask for new loaders at each epoch. It starts iterating over them before it calls any hook."""
        fetcher = self._trainer.fit_loop._data_fetcher
        if fetcher is self._fetcher:
            return
        self._fetcher, self._loaders = fetcher, fetcher.combined_loader.flattened
        for loader in self._loaders:
            reseed_loader(self._part, loader, self.run.seed)
        if any(isinstance(loader, DataLoader) for loader in self._loaders):
            fetcher.teardown()
            iter(fetcher)

    def before_batch(self) -> None:
        self._fetched_before = self._fetcher.fetched
        self._follow_schedules()

    def after_batch(self, outputs: object, batch: object, index: int) -> None:
        batches = max(1, self._fetcher.fetched - self._fetched_before)  # a step with `dataloader_iter` fetches its own
        trainer, count = self._trainer, sum(self._count(batch, index - back) for back in range(batches))
        self._batches += batches
        self._samples += count
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, Tensor) and loss.numel() == 1:
            divided_by = 1 if self._is_manual else trainer.accumulate_grad_batches
            self._loss_sum = self._loss_sum + loss.detach().float() * (count * divided_by)
            self._loss_samples += count
        if not self._has_stepped and trainer.global_step == self._last_step:
            return
        self._has_stepped, self._last_step = False, trainer.global_step
        if trainer.optimizers and "lr" not in self._sent:
            self._part.log({"lr": trainer.optimizers[0].param_groups[0].get("lr")})
        self.send_metrics()
        self.run.step(self._samples, self._loss_sum / self._loss_samples if self._loss_samples else None)
        self._samples, self._loss_samples, self._loss_sum = 0, 0, 0.0
        self._follow_schedules()

    def send_metrics(self) -> None:
        """Lightning keeps the last value of every name, so only those that it has replaced are new."""
        logged = dict(self._trainer.logged_metrics)
        self._part.log({name: value for name, value in logged.items() if value is not self._sent.get(name)})
        self._sent = logged

    def _follow_schedules(self) -> None:
        in_use = [config.scheduler for config in self._trainer.lr_scheduler_configs]  # SWA swaps them for its own
        for index, schedule in enumerate(self._schedules):
            if self._is_manual and schedule.calls > self._measured_at[index] and (done := self._own_progress()):
                # The module steps its schedulers when it likes, so their lengths follow from how often it has done so.
                schedule.length, self._measured_at[index] = round(schedule.calls / done), schedule.calls
            if schedule.scheduler in in_use:
                schedule.follow(self.run.progress)

    def _note_step(self, *arguments: object) -> None:
        self._has_stepped = True

    def _count(self, batch: object, index: int) -> int:
        if (count := count_from_sampler(self._loaders[0], index) or first_dimension(batch)) is not None:
            return count
        assumed: int = getattr(self._loaders[0], "batch_size", None) or 1
        self._part.warn_once("count", f"swarm finds no tensor in a batch, so it counts each as {assumed} samples")
        return assumed

    def _length_of(self, config: Any) -> float:
        """How often Lightning would step this scheduler if it ran alone. Negative or infinite if that is unknown."""
        trainer = self._trainer
        length: float = trainer.estimated_stepping_batches
        if config.interval == "epoch":
            if trainer.num_training_batches < math.inf:
                length /= math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
            elif trainer.max_epochs > 0 or not self._is_manual:
                length = trainer.max_epochs
            else:
                length = min(1, length)  # until the module has shown how often it steps the scheduler
        elif config.frequency > 1:  # it counts batches, and only those that end a step
            length *= math.gcd(config.frequency, trainer.accumulate_grad_batches)
        return length / int(config.frequency)

    def _own_progress(self) -> float:
        """The part of the trainer's own length that it has trained since it joined."""
        trainer = self._trainer
        by_steps: float = (trainer.global_step - self._first_step) / trainer.max_steps  # negative if there is no limit
        by_epochs: float = self._batches / (trainer.max_epochs * trainer.num_training_batches)
        return max(0.0, by_steps, by_epochs)
