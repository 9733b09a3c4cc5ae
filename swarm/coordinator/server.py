"""A run's life on the coordinator: start, the serving thread, commands, and the end.

Threads: the router's owns the socket and keeps peers alive whatever else is slow. The server's feeds the core. Others
write checkpoints, validate and run callbacks. Only the server's thread touches core and state: any other posts a
command to its inbox and waits on a future. So a Ctrl-C in a caller interrupts the wait, and never a commit.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, TypeVar

from swarm.bus.messages import Outline, Request
from swarm.bus.pump import Crashed
from swarm.bus.router import Lost, Received
from swarm.checkpoint import files
from swarm.checkpoint.journal import Journal
from swarm.checkpoint.run_dir import RunDir
from swarm.codec import backend
from swarm.config import Config
from swarm.coordinator import preflight, reports
from swarm.coordinator.core import signals as s
from swarm.coordinator.desk import Desk
from swarm.coordinator.endpoint import Endpoint
from swarm.coordinator.listeners import Listeners
from swarm.coordinator.ranks.crew import Crew
from swarm.coordinator.recovery import recover
from swarm.coordinator.saving import Saver
from swarm.coordinator.shell import Shell
from swarm.coordinator.validating import Validator
from swarm.coordinator.watchers import Watchers
from swarm.errors import SwarmError, UsageError, explaining_a_full_disk
from swarm.events import Event, RunState, Status, Summary
from swarm.logs import logging_to
from swarm.monitor import words
from swarm.parallel.group import Group
from swarm.task import Task

log = logging.getLogger(__name__)

_TICK_S = 0.02
_FAREWELL_S = 3.0  # how long workers get to acknowledge the end
_LAST_DOWNLOAD_S = 60.0  # and followers to receive the last version
_MAKE_ROOM = "what it has stored is whole: free some space, or move it to another disk, and start again to resume"

T = TypeVar("T")


class _Command(NamedTuple):
    act: Callable[[], Any]
    done: Future[Any]

    def run(self) -> None:
        try:
            self.done.set_result(self.act())
        except BaseException as error:
            self.done.set_exception(error)


class Server:
    def __init__(self, task: Task | None, config: Config, start_workers: int = 0, group: Group | None = None) -> None:
        """With a `group`, this is its rank 0, and the others are in `ranks.serving.serve`."""
        self._inbox: SimpleQueue[Received | Lost | Crashed | _Command] = SimpleQueue()
        self._thread = threading.Thread(target=self._live, name="swarm-server", daemon=True)
        self._inbox_closed = False
        self._stop_asked = False
        self._outcome: RunState | None = None
        self._error: BaseException | None = None
        self._summary: Summary | None = None
        self.run = RunDir(config.run_dir)
        with explaining_a_full_disk(f"cannot start the run in {self.run.path}", _MAKE_ROOM), ExitStack() as resources:
            self._crew = resources.enter_context(Crew(group)) if group else None
            self._open(task, config, start_workers, resources)
            self._resources = resources.pop_all()
        self._over = threading.Event()
        self._thread.start()

    @property
    def has_work(self) -> bool:
        return bool(self._shell.core.ledger.remaining)

    @property
    def has_begun(self) -> bool:
        return self._shell.core.has_begun

    def status(self) -> Status:
        return self._call(
            lambda: reports.status(self.state, self._shell, self._outcome, self._validator.loss, self._saver.newest)
        )

    def outline(self) -> Outline:
        return self._call(lambda: reports.outline(self.state, self.status()))

    def set_paused(self, paused: bool) -> None:
        if self._call(lambda: self._steer(s.PauseSet(paused))):
            log.info("paused" if paused else "resumed")

    def kick(self, name: str) -> None:
        def kick() -> None:
            present = [member.name for member in self._shell.core.roster.connected()]
            if name not in present:
                raise UsageError(f"no worker called {name!r} is in the run; it has {', '.join(present) or 'none'}")
            self._steer(s.KickAsked(name))

        self._call(kick)

    def save(self, path: str | os.PathLike[str] | None = None) -> Future[Path]:
        """Returns once the state is captured. The future is done when the checkpoint is written."""
        elsewhere = None if path is None else Path(os.path.abspath(path))

        def save() -> Future[Path]:
            if self._outcome:
                raise SwarmError(f"the run is over; its last checkpoint is {self._saver.newest}")
            return self._saver.save(elsewhere)

        return self._call(save)

    def ask_to_stop(self) -> None:
        """Waits for nothing, so a signal handler may call it."""
        self._stop_asked = True

    def wait_for_workers(self, count: int, timeout: float | None) -> None:
        roster, began_at = self._shell.core.roster, time.monotonic()
        while (ready := self._call(lambda: len(roster.caught_up()))) < count and not self._outcome:
            if timeout is not None and time.monotonic() - began_at >= timeout:
                raise TimeoutError(f"{ready} of {count} workers joined in {timeout:g} s")
            self._over.wait(_TICK_S)
        if self._error:
            raise self._error

    def wait(self, timeout: float | None = None) -> Summary:
        if not self._over.wait(timeout):
            raise TimeoutError(f"the run is still going after {timeout:g} s")
        self.listeners.wait()
        if self._error:
            raise self._error
        assert self._summary is not None
        return self._summary

    def _open(self, task: Task | None, config: Config, start_workers: int, resources: ExitStack) -> None:
        resources.enter_context(logging_to(config.log_level, config.log_file))
        self.run.claim()
        resources.callback(self.run.release)
        # Bound before the slow part, so that workers who are already dialling find somebody there.
        self.endpoint = Endpoint(config, self.run, self._inbox.put)
        resources.callback(self.endpoint.router.close)
        self.endpoint.withdraw_outdated()
        self.watchers = Watchers(config, self.run, resources)
        journal = Journal(self.run.journal)
        resources.callback(journal.close)
        self.state, history, newest = recover(task, config, self.run, journal, self._crew, start_workers)
        self.listeners = Listeners()
        resources.callback(self.listeners.close)
        emit = self._emit
        self._shell = Shell(self.state, history, self.run, journal, self.endpoint.router, emit, start_workers)
        self._saver = Saver(self.state, self.run, journal, self._shell.meter, emit)
        self._saver.newest = newest
        resources.callback(self._saver.close)
        self._validator = Validator(self.state, self.run, emit)
        resources.callback(self._validator.close)
        self._desk = Desk(self, self.endpoint.router, self.run)
        resources.callback(self._close_inbox)  # before anything waits for a thread that may be waiting for a command
        plan = self.state.plan
        log.info(
            "training %s parameters for %d steps in %s mode: %s up, %s down, %s codec",
            *(f"{self.state.master.layout.size:,}", plan.optimization.steps, plan.mode),
            *(plan.up_codec, plan.down_codec, backend()),
        )
        if self._crew:
            loads = self.state.placement.loads()
            log.info("the optimizer is on %d ranks, with %s parameters each", len(loads), words.spread(loads))
        self.watchers.start(self.state.progress, self.status)
        if self.has_work:
            preflight.report(self.state.job, config, self.state.master, plan.optimization)
            self.endpoint.publish()
        else:
            log.warning("this run is already at step %d; give more --steps, or another --run-dir", self.state.step)
        for outdated in (self.run.summary_file, self.run.status_file):  # last, so that a start that fails keeps them
            outdated.unlink(missing_ok=True)

    def _emit(self, event: Event) -> None:
        self.watchers.emit(event)
        self.listeners.emit(event)

    def _call(self, act: Callable[[], T]) -> T:
        """Have the server's thread do this between two messages, and wait for the result."""
        if threading.current_thread() is self._thread:  # the desk, which would wait for itself
            return act()
        done: Future[T] = Future()
        self._inbox.put(_Command(act, done))
        if self._inbox_closed:  # looked at after the put, so that either this thread or the server's finds the command
            self._close_inbox()
        return done.result()

    def _close_inbox(self) -> None:
        """The run has its outcome, after which no command changes anything. So any thread may answer them."""
        self._inbox_closed = True
        with suppress(Empty):
            while True:
                if isinstance(item := self._inbox.get_nowait(), _Command):
                    item.run()

    def _steer(self, event: s.Event) -> bool:
        """Returns False, and does nothing, if the run is over."""
        if self._outcome:
            return False
        with self._changing():
            self._shell.dispatch(event)
        return True

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """A failure may leave a round half committed, so the run ends before any command can build on that state."""
        try:
            yield
        except BaseException as error:
            self._fail(error)
            self._shell.dispatch(s.RunEnded(f"the run failed: {self._error}", failed=True))
            raise

    def _fail(self, error: BaseException) -> None:
        if isinstance(error, OSError):
            error = SwarmError(f"the run in {self.run.path} failed: {error}; mend that and start again to resume")
        self._error, self._outcome = self._error or error, "failed"

    def _live(self) -> None:
        try:
            with self._resources:
                self._attempt(self._train)
                self._attempt(self._end)
                self._attempt(lambda: files.write_json(self.run.status_file, self.status()))
                self._desk.announce_end(self._summary, self._error)
                if self._crew and not self._error:
                    self._crew.summary = self._summary
        finally:
            self._over.set()

    def _attempt(self, phase: Callable[[], None]) -> None:
        try:
            phase()
        except BaseException as error:
            self._fail(error)

    def _train(self) -> None:
        crew = self._crew
        self._serve(lambda: bool(self._shell.ending or self._stop_asked or self._error or (crew and crew.failure)))
        if crew:  # torchrun asks the other ranks to stop when one has died, and that is no orderly stop
            crew.call_roll()
        if (ending := self._shell.ending) and ending.failure:
            raise (UsageError if ending.blames_task else SwarmError)(ending.failure)

    def _end(self) -> None:
        self._outcome = "failed" if self._error else "finished" if self._shell.ending else "stopped"
        reason = f"the run {self._outcome}" + (f": {self._error}" if self._error else "")
        self._shell.dispatch(s.RunEnded(reason, failed=bool(self._error)))
        self.state.merger.close()
        saving = None if self._error else self._saver.save()  # after a failure, the last good one stays the newest
        ended_at = time.monotonic()
        with ThreadPoolExecutor(1, "swarm-ending") as helper:
            results = helper.submit(self._write_results, saving)
            self._serve(lambda: results.done() and not self._lingers(time.monotonic() - ended_at))
        validation_loss = results.result()
        if self._outcome != "failed":
            self._summary = reports.summary(self.state, self._shell, self._outcome, validation_loss)
            files.write_json(self.run.summary_file, self._summary)

    def _lingers(self, since_end_s: float) -> bool:
        core = self._shell.core
        if core.followers and not self._stop_asked and since_end_s < _LAST_DOWNLOAD_S:
            return True
        return bool(core.roster.connected() or core.followers) and since_end_s < _FAREWELL_S

    def _write_results(self, saving: Future[Path] | None) -> float | None:
        if saving is None:
            return None
        try:
            saving.result()
            self._saver.write_final_model()
        except SwarmError as error:
            raise SwarmError(f"{error}; mend that and start again to resume") from None
        return self._validator.validate_last()

    def _serve(self, done: Callable[[], bool]) -> None:
        ticked_at = 0.0
        while True:
            if self._stop_asked or self._error:
                self._validator.cancel.set()
            if done():
                return
            item = None
            with suppress(Empty):
                item = self._inbox.get(timeout=_TICK_S)
            with self._changing():
                self._take(item)
                # Messages that are waiting come first, so that nobody is overdue for the coordinator's own slowness.
                if time.monotonic() - ticked_at >= _TICK_S and self._inbox.empty():
                    ticked_at = time.monotonic()
                    self._shell.dispatch(s.TimePassed())
                if not (self._outcome or self._shell.ending):
                    self._saver.save_if_due()
                    self._validator.validate_if_due()

    def _take(self, item: Received | Lost | Crashed | _Command | None) -> None:
        match item:
            case _Command():
                item.run()
            case Crashed(error):
                raise error
            case Received(peer=peer, may_control=may_control, message=Request() as request):
                self._desk.answer(peer, may_control, request)
            case Received() | Lost():
                self._shell.receive(item)
