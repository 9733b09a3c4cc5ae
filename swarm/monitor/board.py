"""`--tensorboard`: a run's figures as event files."""

from importlib import import_module

from swarm import extras
from swarm.checkpoint.run_dir import RunDir
from swarm.events import CommitEvent, Event, ValidationEvent

_FLUSH_S = 10


def check_installed() -> None:
    extras.need("tensorboard", "--tensorboard")


class Board:
    """A listener for every kind of event. It hides what an earlier start wrote past `progress`, which a crash undid."""

    def __init__(self, run: RunDir, progress: CommitEvent) -> None:
        writer = import_module("torch.utils.tensorboard").SummaryWriter
        self._writer = writer(str(run.tensorboard), purge_step=progress.step + 1, flush_secs=_FLUSH_S)
        self._last = progress

    def __call__(self, event: Event) -> None:
        figures: dict[str, float | None]
        if isinstance(event, CommitEvent):
            last, self._last = self._last, event
            seconds = event.seconds - last.seconds
            figures = {
                "loss/training": event.loss,
                "learning_rate": event.lr,
                "workers": event.worker_count,
                "samples_per_s": (event.samples - last.samples) / seconds if seconds > 0 else None,
                "bytes_saved_ratio": event.bytes_saved_ratio,
            }
        elif isinstance(event, ValidationEvent):
            figures = {"loss/validation": event.validation_loss, "perplexity": event.validation_perplexity}
        else:
            return
        for tag, value in figures.items():
            if value is not None:
                self._writer.add_scalar(tag, value, event.step)

    def close(self) -> None:
        self._writer.close()
