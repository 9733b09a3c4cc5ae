"""When checkpoints are taken, and writing them off the rounds' path."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from swarm.checkpoint import files, shelf, store, tensors
from swarm.checkpoint.journal import Journal
from swarm.checkpoint.run_dir import RunDir
from swarm.checkpoint.store import Capture
from swarm.config import checkpoint_interval
from swarm.coordinator.meter import Meter
from swarm.coordinator.state import GlobalState
from swarm.errors import SwarmError
from swarm.events import CheckpointEvent, Event

log = logging.getLogger(__name__)


class Saver:
    def __init__(
        self, state: GlobalState, run: RunDir, journal: Journal, meter: Meter, emit: Callable[[Event], None]
    ) -> None:
        self._state, self._run, self._journal, self._meter, self._emit = state, run, journal, meter, emit
        self.newest: Path | None = None
        self._writer = ThreadPoolExecutor(1, "swarm-checkpoint")
        self._periodic: Future[Path] | None = None
        self._every_steps, self._every_s = checkpoint_interval(state.config)
        self._mark()

    def save_if_due(self) -> None:
        if self._state.stamp.version == self._version or (self._periodic and not self._periodic.done()):
            return
        by_steps = self._every_steps and self._state.step // self._every_steps > self._step // self._every_steps
        if by_steps or (self._every_s and time.monotonic() - self._saved_at >= self._every_s):
            self._periodic = self.save()
            self._periodic.add_done_callback(_log_failure)

    def save(self, path: Path | None = None) -> Future[Path]:
        """Writes the state as it is now, in the background: to `path`, or among the run's checkpoints."""
        capture = self._state.capture(self._meter.totals())
        if path is None:
            self._journal.close()
            self._mark()
        saving = self._writer.submit(self._write, capture, path)
        saving.add_done_callback(lambda _: capture.give_back())  # what a failure left unwritten
        return saving

    def write_final_model(self) -> None:
        path = self._run.final_model
        try:
            path.parent.mkdir(exist_ok=True)
            tensors.write(files.draft_of(path), self._state.master.state_dict(), self._state.job.recipe)
            files.publish(files.draft_of(path), path)
        except OSError as error:
            with suppress(OSError):  # half of a model would keep the disk full
                files.draft_of(path).unlink()
            raise SwarmError(f"cannot write {path}: {error.strerror or error}") from None

    def close(self) -> None:
        self._writer.shutdown()

    def _mark(self) -> None:
        self._version, self._step, self._saved_at = self._state.stamp.version, self._state.step, time.monotonic()

    def _write(self, capture: Capture, elsewhere: Path | None) -> Path:
        progress = capture.record.progress
        path = elsewhere or self._run.checkpoints / f"step_{progress.step}"
        if elsewhere:
            store.check_replaceable(elsewhere)
            store.check_same_run(elsewhere, self._run, capture.record.manifest)
        store.save(capture, path, self._run.tokenizer if elsewhere else None)
        if elsewhere is None:
            self.newest = path
            self._journal.drop_before(shelf.prune(self._run, self._state.config.keep_checkpoints, path))
        log.info("saved %s", path)
        self._emit(CheckpointEvent(path=str(path), step=progress.step, version=progress.version))
        return path


def _log_failure(saving: Future[Path]) -> None:
    if error := saving.exception():
        log.error("%s; the older checkpoints are whole, and training goes on", error)
