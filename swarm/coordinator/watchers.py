"""Attaching the timeline, TensorBoard and the dashboard to a run."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from swarm.checkpoint.run_dir import RunDir
from swarm.config import Config
from swarm.coordinator.listeners import Listeners
from swarm.events import CommitEvent, Event, Status
from swarm.monitor import board
from swarm.monitor.dashboard import Dashboard
from swarm.monitor.timeline import timeline

log = logging.getLogger(__name__)


class Watchers:
    """Made before the slow part of a start, so that a taken port or a missing package is reported at once.

    They have a thread apart from the user's callbacks, which may be slow.
    """

    def __init__(self, config: Config, run: RunDir, resources: ExitStack) -> None:
        self._config, self._run = config, run
        if config.tensorboard:
            board.check_installed()
        self.dashboard = Dashboard(config.dashboard, run) if config.dashboard else None
        self._open = resources.enter_context(ExitStack())
        if self.dashboard:
            self._open.callback(self.dashboard.close)
        self._listeners = Listeners()
        resources.callback(self._listeners.wait)
        resources.callback(self._listeners.close)

    def start(self, progress: CommitEvent, status: Callable[[], Status]) -> None:
        self._listeners.add_for_all(_despite_the_disk(timeline(self._run, progress), self._run.events_file))
        if self._config.tensorboard:
            self._listeners.add_for_all(writer := board.Board(self._run, progress))
            self._open.callback(writer.close)
        if self.dashboard:
            self.dashboard.start(status)

    def emit(self, event: Event) -> None:
        self._listeners.emit(event)


def _despite_the_disk(write: Callable[[Event], None], path: Path) -> Callable[[Event], None]:
    """A full disk is no bug, so it gets a warning where another failure of a listener gets a traceback."""

    def listen(event: Event) -> None:
        try:
            write(event)
        except OSError as error:
            log.warning("cannot add a line to %s: %s", path, error.strerror)

    return listen
