"""events.jsonl: who came and went, and what was saved."""

import time
from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from swarm.checkpoint.lines import Lines
from swarm.checkpoint.run_dir import RunDir
from swarm.events import CheckpointEvent, CommitEvent, Event, JoinEvent, LeaveEvent


class Moment(Struct, frozen=True):
    version: int
    step: int
    time: float  # since the epoch
    kind: Literal["start", "join", "leave", "checkpoint"]
    name: str = ""  # of the worker
    text: str = ""


def timeline(run: RunDir, progress: CommitEvent) -> Callable[[Event], None]:
    """A listener for every kind of event. `progress` is where this start begins."""
    lines = Lines(run.events_file)
    lines.rewind(2**63)  # a crash may have torn the last one

    def note(
        kind: Literal["start", "join", "leave", "checkpoint"], at: CommitEvent | CheckpointEvent, *words: str
    ) -> None:
        lines.append(Moment(at.version, at.step, round(time.time(), 3), kind, *words))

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
