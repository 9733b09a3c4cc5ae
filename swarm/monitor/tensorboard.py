"""A listener that writes a run's events to TensorBoard's event files."""

from importlib import import_module

from swarm import packages
from swarm.events import CommitEvent, Event, ValidationEvent, training_seconds
from swarm.storage.run_dir import RunDir

_FLUSH_S = 10


def require_tensorboard() -> None:
    packages.require("tensorboard", "--tensorboard")


class TensorBoardWriter:
    """It purges the scalars after `progress`, which a crash has undone."""

    def __init__(self, run: RunDir, progress: CommitEvent) -> None:
        writer = import_module("torch.utils.tensorboard").SummaryWriter
        self._writer = writer(str(run.tensorboard), purge_step=progress.step + 1, flush_secs=_FLUSH_S)
        self._last = progress

    def __call__(self, event: Event) -> None:
        scalars: dict[str, float | None]
        if isinstance(event, CommitEvent):
            last, self._last = self._last, event
            seconds = training_seconds(last, event)
            scalars = {
                "loss/training": event.loss,
                "learning_rate": event.lr or None,  # workers with loops of their own may not report one
                "workers": event.worker_count,
                "samples_per_s": (event.samples - last.samples) / seconds if seconds > 0 else None,
                "bytes_saved_ratio": event.bytes_saved_ratio,
            }
            scalars |= {f"training/{name}": value for name, value in event.metrics.items()}
        elif isinstance(event, ValidationEvent):
            scalars = {"loss/validation": event.validation_loss, "perplexity": event.validation_perplexity}
            scalars |= {f"validation/{name}": value for name, value in event.metrics.items()}
        else:
            return
        for tag, value in scalars.items():
            if value is not None:
                self._writer.add_scalar(tag, value, event.step)

    def close(self) -> None:
        self._writer.close()
