"""`swarm.join` for `transformers.Trainer`, and so for TRL's trainers.

Trainer shows its callbacks neither the batch nor the loss, and does not tell them of an exception. So the callback
finds the trainer that is calling it, and wraps a few of that object's methods for as long as it is in the run.
"""

import inspect
import logging
import os
from collections.abc import Callable, MutableMapping
from typing import Any

from torch import Tensor

from swarm import packages
from swarm.bus.dealer import CONNECT_TIMEOUT_S
from swarm.errors import UsageError
from swarm.integrations.batches import CountingCollator, first_dimension, pop_count
from swarm.integrations.data_order import reseed_loader, reseed_process
from swarm.integrations.participation import Participation, refuse_sharding
from swarm.integrations.schedules import RunSchedule

__all__ = ["SwarmCallback"]

log = logging.getLogger(__name__)

_transformers = packages.load("transformers", __name__)
packages.load("accelerate", "transformers.Trainer")


class SwarmCallback(_transformers.TrainerCallback):  # type: ignore[misc, name-defined]
    """Makes a Trainer a worker of a run that was started with `swarm coordinator --own-loop`.

        Trainer(model, args, train_dataset=data, callbacks=[SwarmCallback("join.txt")]).train()

    `train` starts from the run's weights, and returns with the final ones when the run ends. The arguments are those of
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
        self._schedule: RunSchedule | None = None
        self._samples = 0  # these two are sums over the micro-batches of the step under way
        self._loss: Tensor | float = 0.0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_schedule": None, "_loss": 0.0}

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        _check_supported(_calling_trainer())

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        part, trainer, loader = self._part, _calling_trainer(), kwargs["train_dataloader"]
        part.leave(RuntimeError("its trainer started again"))  # if the last training failed where no wrapper saw it
        _check_supported(trainer)
        run = part.join(kwargs["model"])
        with part.leaving_on_error():
            self._samples, self._loss = 0, 0.0
            self._schedule = RunSchedule(part, kwargs["lr_scheduler"], state.max_steps)
            reseed_process(run.seed)
            reseed_loader(part, loader, run.seed)
            plain_loader = getattr(loader, "base_dataloader", loader)
            if getattr(plain_loader, "batch_sampler", None) is not None:
                part.replace(plain_loader, "collate_fn", CountingCollator(plain_loader.collate_fn))
            self._wrap_methods(trainer, run.seed)

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._part.log({"learning_rate": kwargs["optimizer"].param_groups[0].get("lr")})

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """A trainer that joins a run that has ended cannot be kept from taking one step. `run.step` undoes it."""
        if not (run := self._part.run) or not self._schedule:
            return
        run.step(self._samples, self._loss)
        self._samples, self._loss = 0, 0.0
        self._schedule.follow(run.progress)
        if run.finished:  # as at the trainer's own last step; evaluation and saving by epoch follow by themselves
            control.should_training_stop = True
            control.should_evaluate |= args.eval_strategy == "steps"
            control.should_save |= args.save_strategy == "steps"
        if control.should_training_stop:
            self._part.leave()  # before the last checkpoint, since these steps may be the ones that finish the run

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **kwargs: Any) -> None:
        if "train_runtime" in logs:
            # The summary is the last event before load_best_model_at_end, whose weights must not be sent as training.
            self._part.leave()
        self._part.log({name: value for name, value in logs.items() if name not in ("loss", "learning_rate")})

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._part.leave()
        if args.load_best_model_at_end and state.best_model_checkpoint and state.best_global_step != state.global_step:
            log.warning(
                "load_best_model_at_end has loaded this worker's %s, so the model does not have the run's final "
                "weights. Those are in final/model.safetensors of the run directory",
                state.best_model_checkpoint,
            )

    def _wrap_methods(self, trainer: Any, seed: int) -> None:
        part, training_step = self._part, trainer.training_step

        def counted_step(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
            # TRL's online trainers get a list of prompts for several steps, and train on a batch of completions.
            count = (pop_count(inputs) or first_dimension(inputs)) if isinstance(inputs, MutableMapping) else None
            loss: Tensor = training_step(model, inputs, *args, **kwargs)
            self._samples += count or trainer.state.train_batch_size
            self._loss = self._loss + loss.detach()  # which is already scaled for gradient accumulation
            return loss

        def then_reseed(load: Callable[..., None]) -> Callable[..., None]:
            def load_and_reseed(*args: Any, **kwargs: Any) -> None:
                load(*args, **kwargs)
                reseed_process(seed)  # or workers that resume from one checkpoint would share their dropout

            return load_and_reseed

        part.replace(trainer, "training_step", part.leaving_on_error()(counted_step))
        # These are private to Trainer, and training works without them.
        for name in ("_run_epoch", "_evaluate"):
            if method := getattr(trainer, name, None):
                part.replace(trainer, name, part.leaving_on_error()(method))
        if method := getattr(trainer, "_load_rng_state", None):
            part.replace(trainer, "_load_rng_state", then_reseed(method))


def _calling_trainer() -> Any:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if isinstance(caller := frame.f_locals.get("self"), _transformers.Trainer):
            return caller
    raise UsageError("this SwarmCallback works only in a transformers.Trainer: in a loop of your own, use swarm.join")


def _check_supported(trainer: Any) -> None:
    if trainer.is_deepspeed_enabled:
        refuse_sharding("DeepSpeed")
    if trainer.is_fsdp_enabled or trainer.is_fsdp_xla_enabled:
        refuse_sharding("FSDP")
    if "schedule_free" in trainer.args.optim:
        raise UsageError(
            "SwarmCallback does not work with a schedule-free optimizer, whose own copy of the weights would undo the "
            "other workers' updates: choose another `optim`"
        )
