"""The threads that work beside the rounds and never hold one up: checkpoints, callbacks and monitors.

The server's thread gives each of them a capture, a copy or an event, so none reads state that a commit may be changing.
"""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from swarm.config import Config, checkpoint_interval
from swarm.coordinator.round import RoundRunner
from swarm.coordinator.state import GlobalState
from swarm.errors import SwarmError, UsageError
from swarm.events import EVENT_NAMES, CheckpointEvent, CommitEvent, Event, Status
from swarm.monitor.dashboard import Dashboard
from swarm.monitor.tensorboard import TensorBoardWriter, require_tensorboard
from swarm.monitor.timeline import Kind, Timeline
from swarm.storage import checkpoints, files, tensors
from swarm.storage.checkpoints import PendingCheckpoint
from swarm.storage.journal import Journal
from swarm.storage.run_dir import RunDir, stored_settings

log = logging.getLogger(__name__)


class CheckpointWriter:
    def __init__(
        self,
        state: GlobalState,
        run: RunDir,
        journal: Journal,
        runner: RoundRunner,
        emit: Callable[[Event], None],
        check: checkpoints.RecipeCheck | None,
    ) -> None:
        self._check = check
        self._state, self._run, self._journal, self._runner, self._emit = state, run, journal, runner, emit
        self.newest: Path | None = None
        self._writer = ThreadPoolExecutor(1, "swarm-checkpoint")
        self._periodic: Future[Path] | None = None
        self._every_steps, self._every_s = checkpoint_interval(state.config)
        self._restart_interval()

    def save_if_due(self) -> None:
        if self._state.stamp.version == self._version or (self._periodic and not self._periodic.done()):
            return
        by_steps = self._every_steps and self._state.step // self._every_steps > self._step // self._every_steps
        if by_steps or (self._every_s and time.monotonic() - self._saved_at >= self._every_s):
            self._periodic = self.save()
            self._periodic.add_done_callback(_log_failure)

    def save(self, path: Path | None = None) -> Future[Path]:
        """Writes the state as it is now, in the background: to `path`, or among the run's checkpoints."""
        capture = self._state.capture(self._runner.meter.totals(), self._runner.credits(), with_frozen=path is not None)
        if path is None:
            self._journal.close()
            self._restart_interval()
        saving = self._writer.submit(self._write, capture, path)
        saving.add_done_callback(lambda _: capture.release())  # what a failure left unwritten
        return saving

    def write_final_model(self) -> None:
        path = self._run.final_model
        try:
            path.parent.mkdir(exist_ok=True)
            tensors.write(files.temporary_path(path), self._state.master.state_dict(), self._state.recipe.stored)
            files.publish(files.temporary_path(path), path)
        except OSError as error:
            with suppress(OSError):  # half of a model would keep the disk full
                files.temporary_path(path).unlink()
            raise SwarmError(f"cannot write {path}: {error.strerror or error}") from None

    def close(self) -> None:
        self._writer.shutdown()

    def _restart_interval(self) -> None:
        self._version, self._step, self._saved_at = self._state.stamp.version, self._state.step, time.monotonic()

    def _write(self, capture: PendingCheckpoint, target: Path | None) -> Path:
        progress = capture.record.progress
        path = target or self._run.checkpoints / f"step_{progress.step}"
        if target:
            checkpoints.check_replaceable(target)
            checkpoints.check_same_run(target, self._run, capture.record.manifest)
        checkpoints.save(capture, path, self._run.tokenizer if target else None)
        if target is None:
            self.newest = path
            oldest = checkpoints.prune(self._run, self._state.config.keep_checkpoints, path, self._check)
            self._journal.drop_before(oldest)
        log.info("saved %s", path)
        self._emit(CheckpointEvent(path=str(path), step=progress.step, version=progress.version))
        return path


def _log_failure(saving: Future[Path]) -> None:
    if error := saving.exception():
        log.error("%s; the older checkpoints are whole, and training goes on", error)


class Listeners:
    """Callbacks, run in order on a thread of their own."""

    def __init__(self) -> None:
        self._callbacks: dict[str, list[Callable[[Any], object]]] = {name: [] for name in EVENT_NAMES.values()}
        self._events: SimpleQueue[Event | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="swarm-listeners", daemon=True)
        self._thread.start()

    def add(self, name: str, callback: Callable[[Any], object]) -> None:
        if name not in self._callbacks:
            raise UsageError(f"there is no event {name!r}: choose from {', '.join(self._callbacks)}")
        self._callbacks[name].append(callback)

    def add_for_all(self, callback: Callable[[Event], object]) -> None:
        for name in self._callbacks:
            self.add(name, callback)

    def emit(self, event: Event) -> None:
        self._events.put(event)

    def close(self) -> None:
        self._events.put(None)

    def wait(self) -> None:
        """Until the last callback after `close` has returned, unless this is one of them."""
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        while (event := self._events.get()) is not None:
            name = EVENT_NAMES[type(event)]
            for callback in list(self._callbacks[name]):
                try:
                    callback(event)
                except Exception:
                    log.exception("a %s callback failed", name)


class Monitors:
    """The timeline, TensorBoard and the dashboard, on a thread apart from the user's callbacks, which may be slow.

    They are made before the slow part of a start, so that a taken port or a missing package is reported at once.
    """

    def __init__(self, config: Config, run: RunDir, resources: ExitStack) -> None:
        self._config, self._run = config, run
        if config.tensorboard:
            require_tensorboard()
        self.dashboard = Dashboard(config.dashboard, run) if config.dashboard else None
        self._open = resources.enter_context(ExitStack())
        if self.dashboard:
            self._open.callback(self.dashboard.close)
        self._listeners = Listeners()
        resources.callback(self._listeners.wait)
        resources.callback(self._listeners.close)
        self.timeline = Timeline(run)
        self._settings_before = run.record().settings if run.record_file.exists() else {}

    def start(self, progress: CommitEvent, status: Callable[[], Status]) -> None:
        self.timeline.start(progress, self._settings_before, stored_settings(self._config))
        self._listeners.add_for_all(self.timeline.listen)
        if self._config.tensorboard:
            self._listeners.add_for_all(writer := TensorBoardWriter(self._run, progress))
            self._open.callback(writer.close)
        if self.dashboard:
            self.dashboard.start(status)

    def emit(self, event: Event) -> None:
        self._listeners.emit(event)

    def end(self, last: Status, has_kept_workers: bool) -> None:
        """After the last event. Pages that are open get the last status."""
        self._listeners.close()
        self._listeners.wait()
        kind: Kind = "fail" if last.failure else "finish" if last.state == "finished" else "stop"
        remark = last.failure or "--keep-workers" * has_kept_workers
        self.timeline.note(kind, last, text=remark)
        if self.dashboard:
            self.dashboard.announce_end()
