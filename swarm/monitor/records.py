"""Listeners that write a run's events to files: the timeline in events.jsonl, and TensorBoard's event files."""

import time
from collections.abc import Callable
from importlib import import_module
from typing import Literal

from msgspec import Struct

from swarm import packages
from swarm.events import CheckpointEvent, CommitEvent, Event, JoinEvent, LeaveEvent, ValidationEvent
from swarm.storage.files import JsonLines
from swarm.storage.run_dir import RunDir

_Kind = Literal["start", "join", "leave", "checkpoint"]
_FLUSH_S = 10


class TimelineEntry(Struct, frozen=True):
    version: int
    step: int
    time: float  # Unix time
    kind: _Kind
    name: str = ""  # of the worker
    text: str = ""


def timeline(run: RunDir, progress: CommitEvent) -> Callable[[Event], None]:
    """A listener that appends starts, joins, leaves and checkpoints. `progress` is where the run starts or resumes."""
    lines = JsonLines(run.events_file)
    lines.rewind(2**63)  # drops only a last line that a crash left incomplete

    def note(kind: _Kind, at: CommitEvent | CheckpointEvent, *name_and_text: str) -> None:
        lines.append(TimelineEntry(at.version, at.step, round(time.time(), 3), kind, *name_and_text))

    def listen(event: Event) -> None:
        nonlocal progress
        match event:
            case CommitEvent():
                progress = event
            case JoinEvent(name=name, hardware=hardware):
                note("join", progress, name, hardware.description)
            case LeaveEvent(name=name, reason=reason):
                note("leave", progress, name, reason)
            case CheckpointEvent():
                note("checkpoint", event)

    note("start", progress)
    return listen


def require_tensorboard() -> None:
    packages.require("tensorboard", "--tensorboard")


class TensorBoardWriter:
    """A listener that writes TensorBoard scalars. It purges those after `progress`, which a crash has undone."""

    def __init__(self, run: RunDir, progress: CommitEvent) -> None:
        writer = import_module("torch.utils.tensorboard").SummaryWriter
        self._writer = writer(str(run.tensorboard), purge_step=progress.step + 1, flush_secs=_FLUSH_S)
        self._last = progress

    def __call__(self, event: Event) -> None:
        scalars: dict[str, float | None]
        if isinstance(event, CommitEvent):
            last, self._last = self._last, event
            seconds = event.seconds - last.seconds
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
