"""A run's life on the coordinator: its start, the server's thread, commands, and its end.

Only the server's thread changes the run's state. It takes messages from the socket's thread and commands from any other
thread off one queue; a caller waits on a future, so its Ctrl-C interrupts the wait and never a commit. The thread
publishes a status after each change, and `status()` returns that copy without waiting for anything.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from queue import Empty
from typing import TypeVar

from msgspec.structs import replace

from swarm.bus.keys import JoinString, Keys
from swarm.bus.messages import Request
from swarm.bus.router import Lost, Received
from swarm.bus.socket_thread import Crashed
from swarm.codec import backend
from swarm.config import Config
from swarm.coordinator.background import CheckpointWriter, Listeners, Monitors
from swarm.coordinator.control import ControlHandler
from swarm.coordinator.core import events as e
from swarm.coordinator.endpoint import Endpoint
from swarm.coordinator.inbox import Command, Inbox, Item
from swarm.coordinator.lobby import Lobby
from swarm.coordinator.recipe import NoModelYetError, RecipeSource
from swarm.coordinator.round import RoundRunner
from swarm.coordinator.sharded import OptimizerRanks
from swarm.coordinator.startup import start_or_resume
from swarm.coordinator.status import current_status, summary_of
from swarm.coordinator.validation import Validator
from swarm.errors import SwarmError, UsageError, explaining_a_full_disk, redact
from swarm.events import Event, RunState, Status, Summary, before_any_commit
from swarm.logs import logging_to
from swarm.monitor import formatting
from swarm.parallel.group import Group
from swarm.storage import files
from swarm.storage.credits import invitation_statuses
from swarm.storage.journal import Journal
from swarm.storage.last_status import unstored_steps
from swarm.storage.run_dir import RunDir

log = logging.getLogger(__name__)

_TICK_S = 0.02
_PUBLISH_S_PER_WORKER = 0.001  # a status costs more with more workers, so between events it is built less often
_SUSPENDED_S = 3.0  # if a wait of one tick takes this long, the process was frozen or its machine asleep
_GOODBYE_S = 3.0  # how long workers get to acknowledge the end of the run
_LAST_DOWNLOAD_S = 60.0  # and followers to receive the last version
_REDIAL_S = 10.0  # and own loops that missed the end to dial again, which they do at least every 5 s
_CATCH_UP_S = 10.0  # and workers that are kept to apply the last commit
_FULL_DISK_ADVICE = (
    "what it has stored is whole: free some space, or move it to another disk, and start again to resume"
)

T = TypeVar("T")


class Server:
    def __init__(
        self, source: RecipeSource, config: Config, start_workers: int = 0, group: Group | None = None
    ) -> None:
        """The first lease waits for `start_workers`. With a `group`, this is rank 0; the rest run `sharded.serve`."""
        self._inbox = Inbox()
        self._thread = threading.Thread(target=self._run, name="swarm-server", daemon=True)
        self._is_open = self._stop_asked = self._keep_workers = self._is_for_latecomers = False
        self._outcome: RunState | None = None
        self._error: BaseException | None = None
        self._stop_cause: str | None = None
        self._summary: Summary | None = None
        self._last_save: Future[Path] | None = None
        self.config, self.run, self._start_workers = config, RunDir(config.run_dir), start_workers
        self.lobby: Lobby | None = None  # while the run waits for a model, it has no state, runner or checkpoints
        with (
            explaining_a_full_disk(f"cannot start the run in {self.run.path}", _FULL_DISK_ADVICE),
            ExitStack() as resources,
        ):
            self._ranks = resources.enter_context(OptimizerRanks(group)) if group else None
            self._open(source, resources)
            self._resources = resources.pop_all()
        self._over = threading.Event()
        self._thread.start()

    @property
    def has_work(self) -> bool:
        """For workers: training, or the last validation of a run that was stopped before it."""
        if self.lobby or self._validator.request_for_workers():
            return True
        return bool(self.runner.machine.ledger.remaining) and not self._validator.is_out_of_patience

    @property
    def has_begun(self) -> bool:
        return not self.lobby and self.runner.machine.has_begun

    def status(self) -> Status:
        """The published one, with the newest results of the checkpoint's and the validation's threads."""
        if self.lobby:
            return self._status
        last, checkpoint = self._validator.last, self._checkpoints.newest
        return replace(
            self._status,
            validation_loss=last.validation_loss,
            validation_perplexity=self.state.recipe.perplexity(last.validation_loss),
            validation_step=None if last.validation_loss is None else last.step,
            metrics=self._status.metrics | last.metrics,
            last_checkpoint=None if checkpoint is None else str(checkpoint),
        )

    def set_paused(self, paused: bool) -> None:
        def set_paused() -> None:
            was_paused = self._status.state == "paused"
            if self._dispatch_command(e.PauseSet(paused)):
                log.info("paused" if paused else "resumed")
                if paused != was_paused:
                    self.monitors.timeline.note("pause" if paused else "resume", self._status)

        self._post(set_paused)

    def invite(self, name: str) -> JoinString:
        def invite() -> JoinString:
            is_new = name not in self.endpoint.keys.invitations
            self._set_keys(self.endpoint.keys.inviting(name))
            if is_new:
                log.info("invited %s", name)
                self.monitors.timeline.note("invite", self._status, name)
            return self.endpoint.invitation(name)

        return self._post(invite)

    def revoke(self, name: str) -> None:
        def revoke() -> None:
            self._set_keys(self.endpoint.keys.revoking(name), revoked=name)
            log.info("revoked the key of %s", name)

        self._post(revoke)

    def kick(self, name: str) -> None:
        def kick() -> None:
            present = [] if self.lobby else [worker.name for worker in self.runner.machine.roster.connected()]
            if name not in present:
                raise UsageError(f"no worker called {name!r} is in the run; it has {', '.join(present) or 'none'}")
            self._dispatch_command(e.KickAsked(name))

        self._post(kick)

    def save(self, path: str | os.PathLike[str] | None = None) -> Future[Path]:
        """Returns once the state is captured. The future is done when the checkpoint is written."""
        target = None if path is None else Path(os.path.abspath(path))

        def save() -> Future[Path]:
            if self.lobby:
                raise SwarmError("there is nothing to save: no worker has brought a model yet")
            if self._outcome:
                raise SwarmError(f"the run is over; its last checkpoint is {self._checkpoints.newest}")
            return self._checkpoints.save(target)

        return self._post(save)

    @property
    def has_kept_workers(self) -> bool:
        """A restart with too few steps, or too small a batch, is likely a slip, which must not send everybody home."""
        is_past_its_end = not self.lobby and self.state.step > self.state.plan.optimization.steps
        return (self._keep_workers and self._outcome == "stopped") or (is_past_its_end and self._outcome == "finished")

    def ask_to_stop(self, keep_workers: bool = False, failure: str | None = None) -> None:
        """Waits for nothing, so a signal handler may call it. A `failure` that forces the stop goes in the status."""
        self._stop_cause = self._stop_cause or failure
        self._keep_workers |= keep_workers and not self._outcome
        self._stop_asked = True

    def wait_for_workers(self, count: int, timeout: float | None) -> None:
        began_at = time.monotonic()
        while not self._outcome:
            if (ready := sum(worker.state in ("active", "paused") for worker in self._status.workers)) >= count:
                break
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

    def _open(self, source: RecipeSource, resources: ExitStack) -> None:
        config = self.config
        resources.enter_context(logging_to(config.log_level, config.log_file))
        self.run.claim()
        resources.callback(self.run.release)
        # Bound before the slow part, so that workers who are already dialling find somebody there.
        self.endpoint = Endpoint(config, self.run, self._on_socket_event)
        resources.callback(self.endpoint.router.close)
        self.endpoint.withdraw_outdated()
        if config.open_port:
            self.endpoint.open_port()
            resources.callback(self.endpoint.close_port)
        self.monitors = Monitors(config, self.run, resources)
        self._journal = Journal(self.run.journal)
        resources.callback(self._journal.close)
        self.listeners = Listeners()
        resources.callback(self.listeners.close)
        self._control = ControlHandler(self)
        try:
            self._load(source, resources)
        except NoModelYetError:
            self.lobby = Lobby(config, self.run, self.endpoint.router)
            resources.callback(self._inbox.close)
            self._publish()

        progress = before_any_commit(lr=0.0) if self.lobby else self.state.progress
        self.monitors.start(replace(progress, step=self._status.step), self.status)  # a new batch size renumbers it
        if self.has_work:
            if not self.lobby:
                self.state.recipe.on_training_start()
            self.endpoint.publish()
        elif not self._validator.is_out_of_patience:  # which has a message of its own
            log.warning("this run is already at step %d; give more --steps, or another --run-dir", self.state.step)
            if config.own_loop:
                self._is_for_latecomers = True
                log.info("for %.0f s, loops that missed the run's end can fetch its final weights", _REDIAL_S)
        for outdated in (self.run.summary_file, self.run.status_file):  # last, so that a start that fails keeps them
            outdated.unlink(missing_ok=True)
        self._is_open = True

    def _load(self, source: RecipeSource, resources: ExitStack) -> None:
        """Build the run's state, and everything that works on it."""
        run, journal = self.run, self._journal
        self.state, commit_log, newest = start_or_resume(source, self.config, run, journal, self._ranks)
        self.runner = RoundRunner(self.state, commit_log, run, journal, self.endpoint.router, self._start_workers)
        self.runner.dispatch(self._invitations())
        self._checkpoints = CheckpointWriter(self.state, run, journal, self.runner, self._emit, source.check)
        self._checkpoints.newest = newest
        resources.callback(self._checkpoints.close)
        self._validator = Validator(self.state, run, self._emit)
        self.runner.on_validated = self._validator.take_from_workers
        resources.callback(self._validator.close)
        resources.callback(self._inbox.close)  # before anything waits for a thread that may be waiting for a command
        self.lobby = None
        self._publish()

        plan = self.state.plan
        log.info(
            "training %s parameters for %d steps in %s mode: %s up, %s down, %s codec",
            *(f"{self.state.master.layout.size:,}", plan.optimization.steps, plan.mode),
            *(plan.up_codec, plan.down_codec, backend()),
        )
        if len(loads := self.state.mode.placement.loads()) > 1:
            log.info("the optimizer is on %d ranks, with %s parameters each", len(loads), formatting.min_to_max(loads))

    def _on_socket_event(self, item: Received | Lost | Crashed) -> None:
        """On the socket's thread, so that `swarm status` does not queue behind a round either."""
        match item:
            case Received(message=Request(command="status") as request) if self._is_open:
                self._control.answer(item.peer, item.invitation, request)
            case _:
                self._inbox.put(item)

    def _publish(self) -> None:
        """The status goes first, so that a callback that asks for it sees its own event in it."""
        if self.lobby:
            invitations = invitation_statuses({}, self.endpoint.keys.invitations)
            status = replace(self.lobby.status(self._outcome), invitations=invitations)
        else:
            status = current_status(self.state, self.runner, self._outcome)
        if self._summary and self._summary.dense_bytes:  # the end has added some bytes, and both must give one figure
            status = replace(status, seconds=self._summary.seconds, bytes_saved_ratio=self._summary.bytes_saved_ratio)
        failure = redact(str(self._error) or type(self._error).__name__) if self._error else self._stop_cause
        warnings = status.warnings if self._outcome else (*self.endpoint.warnings, *status.warnings)
        self._status = replace(status, warnings=warnings, failure=failure)
        self._publish_at = time.monotonic() + max(_TICK_S, _PUBLISH_S_PER_WORKER * len(status.workers))
        while not self.lobby and self.runner.events:
            self._emit(self.runner.events.popleft())
        while not self.lobby and self.runner.failed_joins:
            self.monitors.timeline.note("leave", self._status, *self.runner.failed_joins.popleft())

    def _emit(self, event: Event) -> None:
        self.monitors.emit(event)
        self.listeners.emit(event)

    def _post(self, action: Callable[[], T]) -> T:
        """The control handler is on the server's thread already, and would wait for itself."""
        return action() if threading.current_thread() is self._thread else self._inbox.call(action)

    def _set_keys(self, keys: Keys, revoked: str | None = None) -> None:
        if self._inbox.is_closed:
            raise SwarmError(f"the run is over: use swarm {'revoke' if revoked else 'invite'} on {self.run.path}")
        self.endpoint.set_keys(keys)
        if revoked:
            self.monitors.timeline.note("revoke", self._status, revoked)
        if not self.lobby:
            with self._failing_the_run():
                self.runner.dispatch(self._invitations(revoked))
        self._publish()

    def _invitations(self, revoked: str | None = None) -> e.InvitationsSet:
        keys = self.endpoint.keys
        return e.InvitationsSet(frozenset(keys.invitations), keys.shared_serial, revoked)

    def _dispatch_command(self, event: e.Event) -> bool:
        """Returns False, and does nothing, if the run is over."""
        if self._outcome:
            return False
        if self.lobby:
            self.lobby.commands.append(event)
        else:
            with self._failing_the_run():
                self.runner.dispatch(event)
        self._publish()
        return True

    @contextmanager
    def _failing_the_run(self) -> Iterator[None]:
        """A failure may leave a round half committed, so the run ends before any command can build on that state."""
        try:
            yield
        except BaseException as error:
            self._fail(error)
            self.runner.dispatch(e.RunEnded(f"the run failed: {self._error}", failed=True))
            self._publish()
            raise

    def _fail(self, error: BaseException) -> None:
        if isinstance(error, OSError):
            error = SwarmError(f"the run in {self.run.path} failed: {error}; fix that and start again to resume")
        self._error, self._outcome = self._error or error, "failed"

    def _run(self) -> None:
        try:
            with self._resources:
                self._catching_failure(self._await_model)
                if not self.lobby:
                    self._catching_failure(self._train)
                self._catching_failure(self._end)
                self._catching_failure(self._write_last_status)
                self._catching_failure(lambda: self.monitors.end(self.status(), self.has_kept_workers))
                self._catching_failure(self.endpoint.close_port)
                self._control.announce_end(self._summary, self._error)
                if self._ranks and not self._error:
                    self._ranks.summary = self._summary
        finally:
            self._over.set()

    def _write_last_status(self) -> None:
        if not self.lobby:
            self.runner.dispatch(e.SocketClosing())
        self._publish()
        if self._error and not self.lobby:
            self._checkpoints.close()  # one may still be under way
            warnings = unstored_steps(self.run, self._status.samples, self.config.batch_size)
            self._status = replace(self._status, warnings=warnings)
        files.write_json(self.run.status_file, self.status())

    def _catching_failure(self, phase: Callable[[], None]) -> None:
        try:
            phase()
        except BaseException as error:
            self._fail(error)

    @property
    def _is_finished(self) -> bool:
        return bool(self.runner.ending) or self._validator.is_out_of_patience

    def _await_model(self) -> None:
        """In a new run of own loops. Those who have waited meanwhile then join as usual."""
        if not (lobby := self.lobby):
            return
        while (recipe := lobby.recipe) is None:
            if self._stop_asked:
                return
            with suppress(Empty):
                self._handle(self._inbox.get(timeout=_TICK_S))
                self._publish()
        self._load(RecipeSource(lambda config, resumed: recipe), self._resources)
        for command in lobby.commands:
            self.runner.dispatch(command)
        for greeting in lobby.greetings.values():
            self.runner.receive(greeting)

    def _train(self) -> None:
        ranks, validator = self._ranks, self._validator

        def is_cut_short() -> bool:
            return bool(self._stop_asked or self._error or validator.unknown_metric or (ranks and ranks.failure))

        self._serve(lambda: self._is_finished or is_cut_short())
        if ranks:  # torchrun signals the other ranks when one has died, which must not pass for a requested stop
            ranks.ping()
        if (ending := self.runner.ending) and ending.failure:
            raise (UsageError if ending.blames_user_code else SwarmError)(ending.failure)
        if self._is_finished and not is_cut_short():
            self._validate_last_on_workers()
        if validator.unknown_metric and not self._error:  # nothing is wrong with the weights, so they are saved
            (self._last_save or self._checkpoints.save()).result()
            raise UsageError(f"{validator.unknown_metric}, and start again to resume")

    def _validate_last_on_workers(self) -> None:
        """The weights are saved first, since the wait for a worker may be long."""
        machine, on_workers = self.runner.machine, self.state.recipe.validation_on_workers
        if on_workers is None or (request := self._validator.request_for_workers()) is None:
            return
        self._last_save, attended_at = self._checkpoints.save(), time.monotonic()
        self.runner.dispatch(request._replace(is_last=True))

        def is_over() -> bool:
            nonlocal attended_at
            if on_workers.is_required or any(not worker.trust.flagged for worker in machine.roster.connected()):
                attended_at = time.monotonic()
            is_deserted = time.monotonic() - attended_at > self.config.heartbeat_timeout
            return bool(not machine.validation.is_open or is_deserted or self._stop_asked or self._error)

        log.info("training is done; the workers validate now, and `swarm stop` skips that")
        self._serve(is_over)
        if machine.validation.is_open and not (self._stop_asked or self._error):
            log.warning("no worker is left for the last validation, so the coordinator does it, which is slow")

    def _end(self) -> None:
        if self.lobby:
            self._outcome = self._outcome or "stopped"
            self._summary = self.lobby.close(self._error, self.has_kept_workers)
            return
        self._outcome = "failed" if self._error else "finished" if self._is_finished else "stopped"
        reason = f"the run {self._outcome}" + (f": {self._error}" if self._error else "")
        self.state.merger.close()
        self.runner.dispatch(e.RunEnded(reason, bool(self._error), self.has_kept_workers))
        self._publish()
        if self.runner.machine.sends_final_weights and (count := len(self.runner.machine.roster.connected())):
            log.info("sending the final weights to %s", formatting.plural(count, "worker"))
        # A failed run keeps its last good checkpoint.
        saving = None if self._error else self._last_save or self._checkpoints.save()
        ended_at = time.monotonic()
        with ThreadPoolExecutor(1, "swarm-ending") as helper:
            results = helper.submit(self._write_results, saving)
            self._serve(lambda: results.done() and not self._awaits_peers(time.monotonic() - ended_at))
        validation_loss = results.result()
        if self._outcome != "failed":
            self._summary = summary_of(self._outcome, self.state, self.runner, self._validator, validation_loss)
            files.write_json(self.run.summary_file, self._summary)

    def _awaits_peers(self, since_end_s: float) -> bool:
        machine = self.runner.machine
        if machine.keeps_workers:
            return machine.kept_workers_lag and since_end_s < _CATCH_UP_S
        if machine.sends_final_weights and machine.roster.connected():  # however slow the link; a dead one times out
            return True
        if self._is_for_latecomers and not self._stop_asked and since_end_s < _REDIAL_S:
            return True
        if machine.followers and not self._stop_asked and since_end_s < _LAST_DOWNLOAD_S:
            return True
        return bool(machine.roster.connected() or machine.followers) and since_end_s < _GOODBYE_S

    def _write_results(self, saving: Future[Path] | None) -> float | None:
        if saving is None:
            return None
        try:
            saving.result()
            self._checkpoints.write_final_model()
        except SwarmError as error:
            raise SwarmError(f"{error}; fix that and start again to resume") from None
        return self._validator.validate_last()

    def _serve(self, done: Callable[[], bool]) -> None:
        ticked_at = 0.0
        while True:
            if self._stop_asked or self._error:
                self._validator.cancel.set()
            if done():
                return
            item, asked_at = None, time.monotonic()
            with suppress(Empty):
                item = self._inbox.get(timeout=_TICK_S)
            if (waited_s := time.monotonic() - asked_at) > _SUSPENDED_S:
                self.runner.meter.count_as_idle(waited_s)
            with self._failing_the_run():
                self._handle(item)
                # Messages that are waiting come first, so that nobody is overdue for the coordinator's own slowness.
                if time.monotonic() - ticked_at >= _TICK_S and self._inbox.empty():
                    ticked_at = time.monotonic()
                    self.runner.dispatch(e.TimePassed())
                if self.runner.events or time.monotonic() >= self._publish_at:
                    self._publish()
                if not (self._outcome or self._is_finished):
                    self._checkpoints.save_if_due()
                    if request := self._validator.validate_if_due():
                        self.runner.dispatch(request)

    def _handle(self, item: Item | None) -> None:
        match item:
            case Command():
                item.run()
            case Crashed(error):
                raise error
            case Received(peer=peer, invitation=invitation, message=Request() as request):
                self._control.answer(peer, invitation, request)
            case Received() | Lost():
                (self.lobby or self.runner).receive(item)
