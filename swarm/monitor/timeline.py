"""A run's timeline in events.jsonl: its starts and ends, its workers' comings and goings, and its owner's commands."""

import logging
import threading
import time
from contextlib import suppress
from typing import Any, Literal

import msgspec
from msgspec import Struct

from swarm.events import CheckpointEvent, CommitEvent, Departure, Event, JoinEvent, LeaveEvent, Status
from swarm.monitor.formatting import shown
from swarm.options import flag
from swarm.storage.files import JsonLines
from swarm.storage.run_dir import RunDir

log = logging.getLogger(__name__)

Kind = Literal[
    "start", "stop", "finish", "fail", "crash", "pause", "resume", "join", "leave", "invite", "revoke", "checkpoint"
]
_ENDS = ("stop", "finish", "fail", "crash")


class TimelineEntry(Struct, frozen=True):
    version: int
    step: int
    time: float  # Unix time
    kind: Kind
    name: str = ""  # of the worker, or the invitation
    text: str = ""
    departure: Departure | None = None


class _Progress(Struct):
    version: int
    step: int


class Timeline:
    """For the holder of the run's lock. Make it before a resume changes any file, so that it can date a crash."""

    def __init__(self, run: RunDir) -> None:
        self._path, self._lines, self._lock = run.events_file, JsonLines(run.events_file), threading.Lock()
        self._lines.rewind(2**63)  # drops only a last line that a crash left incomplete
        self._progress: CommitEvent | None = None
        if crash := unrecorded_crash(run):
            self._append(crash)

    def start(self, progress: CommitEvent, settings_before: dict[str, Any], settings: dict[str, Any]) -> None:
        self._progress, before = progress, settings | settings_before
        changed = [name for name, value in settings.items() if value != before[name] and progress.version]
        self.note("start", progress, text=", ".join(_setting(name, settings[name]) for name in changed))

    def note(
        self,
        kind: Kind,
        at: Status | CommitEvent | CheckpointEvent,
        name: str = "",
        text: str = "",
        departure: Departure | None = None,
    ) -> None:
        self._append(TimelineEntry(at.version, at.step, round(time.time(), 3), kind, name, text, departure))

    def listen(self, event: Event) -> None:
        assert self._progress is not None
        match event:
            case CommitEvent():
                self._progress = event
            case JoinEvent(name=name, hardware=hardware):
                self.note("join", self._progress, name, hardware.description)
            case LeaveEvent(name=name, reason=reason, departure=departure):
                self.note("leave", self._progress, name, reason, departure)
            case CheckpointEvent():
                self.note("checkpoint", event)

    def _append(self, entry: TimelineEntry) -> None:
        try:
            with self._lock:
                self._lines.append(entry)
        except OSError as error:  # a full disk is no bug, and this file is no reason to end a run
            log.warning("cannot add a line to %s: %s", self._path, error.strerror)


def unrecorded_crash(run: RunDir) -> TimelineEntry | None:
    """Of a run that is not going, if its last coordinator was killed. The time is that of its last sign of life."""
    entries = []
    for line in JsonLines(run.events_file).tail():
        with suppress(msgspec.ValidationError):
            entries.append(msgspec.json.decode(line, type=TimelineEntry))
    last_turn = next((each.kind for each in reversed(entries) if each.kind in ("start", *_ENDS)), "start")
    if not entries or last_turn in _ENDS or run.status_file.exists():
        return None
    last, seen_at = _Progress(entries[-1].version, entries[-1].step), entries[-1].time
    with suppress(IndexError, msgspec.ValidationError):
        last = msgspec.json.decode(JsonLines(run.metrics_file).tail()[-1], type=_Progress)
        seen_at = max(seen_at, round(run.metrics_file.stat().st_mtime, 3))
    return TimelineEntry(last.version, last.step, seen_at, "crash")


def _setting(name: str, value: object) -> str:
    if isinstance(value, bool):
        return flag(name if value else f"no_{name}")
    return f"{flag(name)} {shown(value)}"
