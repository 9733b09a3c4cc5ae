"""The sync client: the one place that dials the coordinator, follows its commits and sends contributions.

`WorkerStateMachine` decides what to do. The client feeds it what arrives, and carries out its actions on the connection
and on the weights. Running the model is all that it leaves to its caller, who owns the loop:

    receive()      applies what has arrived. The model changes only inside the client's calls, so never during a step.
    next_work()    asks for a step (`Train`), which the caller answers with `step_done`,
                   or for the lease's contribution (`Encode`), which the caller answers with `contribute`,
                   or for a batch of validation (`Score`), which the caller answers with `batch_scored`.

A follower is the same client with nothing to send. It only calls `receive`.
"""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Generic, Self, TypeVar

import psutil
import torch
from msgspec.structs import replace
from torch import nn

from swarm.bus import messages as m
from swarm.bus.channel import Delivery
from swarm.bus.dealer import Arrived, Dealer, DealerEvent, DialTimeouts, Disconnected, GaveUp
from swarm.bus.keys import JoinString
from swarm.bus.messages import Plan, read_plan
from swarm.bus.socket_thread import Crashed
from swarm.errors import CodecError, ModelChangedError, SwarmError, UsageError
from swarm.sync.flat import named_tensors
from swarm.worker import state_machine as sm
from swarm.worker.downloads import Downloads, JoinInterruptedError, Link
from swarm.worker.weights import SYNCS, LeaseSummary, LocalModel, ReplicaSync, WeightSync

log = logging.getLogger(__name__)

Local = TypeVar("Local", bound=LocalModel | nn.Module)

_USAGE_CODES = ("bad_name", "name_taken", "other_model")
_LOG_EVERY_S = 30.0
_GOODBYE_S = 2.0
_KEPT_UNANSWERED = 64  # a verdict is lost with its connection if the worker then needs a snapshot


class SyncClient(Generic[Local]):
    """A context manager, for one thread. It dials at once, and again whenever the connection is lost.

    `build` is called when the run's Plan arrives, since the model's shape may be in it. A worker gives its `hello` and
    builds a LocalModel. A follower gives none, and returns its plain module. A user's own loop also gives `offer`,
    which is called if the run has no model yet. `build` may use `downloads`, which last while `keep_waiting` says so.
    """

    plan: Plan | None = None  # these three are None until the coordinator has answered
    local: Local | None = None
    sync: WeightSync | ReplicaSync | None = None

    def __init__(
        self,
        join: JoinString,
        timeouts: DialTimeouts,
        build: Callable[[Plan], Local],
        hello: m.Hello | None = None,
        offer: Callable[[], tuple[m.Model, bytes]] | None = None,
        keep_waiting: Callable[[], bool] = lambda: True,
    ) -> None:
        self._build, self._hello, self._offer, self._keep_waiting = build, hello, offer, keep_waiting
        self.downloads = Downloads()
        self.ending: m.Shutdown | m.Ended | None = None  # the coordinator's last message
        self._machine = sm.WorkerStateMachine(False, b"")  # idle, until the Plan brings the real one
        self.tally = SampleTally(time.monotonic())
        self.has_ended = self._has_caught_up = False
        self._leaving: sm.LeaveAsked | None = None
        self.step = 0  # the run's, at the newest commit that has arrived
        self._connection, self._step_started_at = 0, 0.0
        self._inbox: SimpleQueue[DealerEvent] = SimpleQueue()
        self._dealer = Dealer(join, hello or m.Follow(), timeouts, self._inbox.put, self._heartbeat if hello else None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """A worker that fails or is interrupted tells the coordinator why."""
        try:
            if self._hello and error:
                self._dealer.send(self._connection, _leave_after(error))
                self._dealer.wait_for_last_message(_GOODBYE_S)
        finally:
            self._dealer.close()
            self.downloads.close()
        self.local = self.sync = None
        self._machine.forget(self._machine.stamp)  # an unanswered contribution may be as large as the model

    @property
    def stamp(self) -> m.Stamp | None:
        """The replica's version and digest, from the first time that it has caught up with the run."""
        return self._machine.stamp if self._has_caught_up else None

    @property
    def leases(self) -> list[m.Lease]:
        """The lease under way, and the one after it if that has arrived. A caller may load their samples ahead."""
        return self._machine.leases

    def receive(self, wait_s: float = 0.0) -> bool:
        """Apply what has arrived, and return whether anything had. Raises SwarmError if refused or if the run fails."""
        try:
            first = self._inbox.get(timeout=wait_s)
        except Empty:
            return False
        later = self._inbox.qsize()  # and no more, or a slow follower might never get back to its own loop
        self._on_event(first)
        with suppress(Empty):  # a download takes events off the queue too
            for _ in range(later):
                self._on_event(self._inbox.get_nowait())
        return True

    def next_work(self) -> sm.Train | sm.Encode | sm.Score | None:
        """None if the worker has to wait: for a lease, for a verdict, or because the run is paused."""
        work = self._dispatch(sm.Idle(time.monotonic()))
        if isinstance(work, sm.Train):
            self._step_started_at = time.monotonic()
            self._weight_sync().before_step()
        return work

    def step_done(self, work: sm.Train, done: int) -> None:
        """The lease's first `done` samples are now trained. No progress means that the step is to be repeated."""
        self._weight_sync().buffers_need_reload = done <= work.start  # an overflow may have reached them
        self._dispatch(sm.Trained(done, time.monotonic() - self._step_started_at))

    def contribute(self, work: sm.Encode, summary: LeaseSummary) -> None:
        """Encode what the lease has taught, and send it. Raises NonFiniteError, which calls for `drop_lease`."""
        self._dispatch(sm.Encoded(*self._weight_sync().encode(work, summary)))

    def batch_scored(self, done: int, answer: m.Scored | None) -> None:
        self._dispatch(sm.Validated(done, answer))

    def drop_lease(self, fault: str | None) -> None:
        """In place of `step_done` or `contribute`: give the lease back, and undo its steps."""
        if fault:
            log.warning("dropped a lease: %s", fault)
        self._dispatch(sm.TrainingFailed(fault))

    def send_metrics(self, means: dict[str, float]) -> None:
        self._dealer.send(self._connection, m.Metrics(means))

    def leave(self, message: m.Leave | None = None) -> None:
        """From now on `next_work` asks only for the finished work's contribution. Then `has_ended` turns true."""
        self.has_ended |= self.plan is None
        self._leaving = sm.LeaveAsked(message) if message else sm.LeaveAsked()
        self._dispatch(self._leaving)

    def _on_event(self, event: DealerEvent) -> None:
        match event:
            case Crashed(error):
                raise error
            case GaveUp(reason) | Arrived(message=m.Shutdown(reason, failed=True) | m.Ended(reason, failed=True)):
                raise SwarmError(reason)
            case Arrived(message=m.Shutdown() | m.Ended() as end):
                self._on_end(end)
            case Arrived(message=m.Refusal(code, reason)):
                if self._hello is None:
                    raise SwarmError(reason)
                kind = UsageError if code in _USAGE_CODES else SwarmError
                raise kind(f"the coordinator refused {self._hello.name} ({code}): {reason}")
            case Arrived(connection, m.ModelWanted()) if self._offer:
                self._dealer.send(connection, *self._offer())
            case Arrived(connection, m.Welcome(version)):
                self._connection, unhandled = connection, None
                try:
                    self._on_welcome(event, version)
                except JoinInterruptedError as interruption:
                    unhandled = interruption.event
                if unhandled:  # only out here is the half-built model free, since the exception held it
                    self._on_event(unhandled)
            case Arrived(_, message, payload) if self.plan:
                self._has_caught_up |= isinstance(message, m.Resume)
                if isinstance(message, m.Verdict):
                    self.tally.on_verdict(message, time.monotonic())
                elif isinstance(message, m.Commit):
                    self.step = message.step
                self._dispatch(Delivery(message, payload))
                if self._hello is None:  # a follower is always idle, and so reports each version at once
                    self._dispatch(sm.Idle(time.monotonic()))
            case Disconnected(unfinished):
                self._dispatch(sm.ConnectionLost(unfinished))

    def _on_welcome(self, welcome: Arrived, version: int) -> None:
        """Everything is kept over a reconnect. If the settings have changed, the model is kept if it can be."""
        if (plan := read_plan(welcome.payload)) != self.plan:
            local, stamp, had_plan = self._retuned(plan), self._machine.stamp, self.plan is not None
            self.plan = self.local = self.sync = None  # first, since two models may not fit in memory
            self._machine = sm.WorkerStateMachine(False, b"")
            if had_plan:
                outcome = "builds its model again" if local is None else "keeps its model and its optimizer's state"
                log.info("the run has other settings now; this worker %s", outcome)
            if local is None:
                local = self._build_with_frozen(plan, Link(self._dealer, self._inbox, welcome, self._keep_waiting))
            sync = SYNCS[plan.mode](plan, local) if isinstance(local, LocalModel) else ReplicaSync(plan, local)
            if not (stamp and sync.first_stamp and stamp.digest == sync.first_stamp.digest):
                stamp = sync.first_stamp
            quantize = local.quantize if isinstance(local, LocalModel) else "none"
            self._machine = sm.WorkerStateMachine(sync.overlaps, plan.manifest.digest(), stamp, quantize)
            self.plan, self.local, self.sync = plan, local, sync
            self._has_caught_up, self.step = False, 0
            if self._leaving:
                self._dispatch(self._leaving)
        self._dispatch(sm.Welcomed())
        if self._hello:
            name, own = self._hello.name, self._hello.hardware
            log.info("%s joined after round %d, on %s, threads: %d", name, version, own.device, own.threads)

    def _retuned(self, plan: Plan) -> Local | None:
        """The model with the replica's weights, if it suits the new plan too."""
        if not (self.plan and isinstance(self.local, LocalModel) and isinstance(self.sync, WeightSync)):
            return None
        tunable = ("recipe", "optimization", "up_codec", "down_codec", "residual_decay")
        if replace(plan, **{name: getattr(self.plan, name) for name in tunable}) != self.plan:
            return None
        if not self.local.suits(plan):
            return None
        self.local.retune(plan)
        self.sync.put_own_weights_back()
        self.sync.reset(None)
        self.sync.before_step()
        return self.local

    def _build_with_frozen(self, plan: Plan, link: Link) -> Local:
        self.downloads.close()
        self.downloads = Downloads(link)
        try:
            local = self._build(plan)
            if isinstance(local, LocalModel):
                self.downloads.load_frozen(plan, local.model.constants())
                local.note_replaced("frozen")
            else:  # a follower has no use for the initial tensors
                initial = (spec for spec in plan.manifest.tensors if spec.role == "initial")
                unused = {spec.name: torch.empty(spec.shape) for spec in initial}
                self.downloads.load_frozen(plan, named_tensors(local) | unused)
        finally:
            self._connection = link.connection
        return local

    def _on_end(self, end: m.Shutdown | m.Ended) -> None:
        if self._hello:
            log.info("%s is done: %s%s", self._hello.name, end.reason, f"; {self.tally}" if self.plan else "")
        elif not (isinstance(end, m.Ended) and self.plan and self._machine.holds(end.version)):
            raise SwarmError(f"{end.reason} before this follower had caught up: load its final weights")
        self.ending, self.has_ended, self._has_caught_up = end, True, True

    def _dispatch(self, event: sm.Event) -> sm.Train | sm.Encode | sm.Score | None:
        """Carry out the state machine's actions. If the last one is for the caller, it is returned."""
        for action in self._machine.handle(event):
            if isinstance(self.sync, WeightSync) and not isinstance(action, sm.Send | sm.Score):
                self.sync.put_own_weights_back()
            match action:
                case sm.Send(message, payload):
                    self.tally.on_sent(message, time.monotonic())
                    self._dealer.send(self._connection, message, payload)
                case sm.LoadSnapshot() | sm.ApplyCommit():
                    self._update_replica(action)
                case sm.Reset(keeps):
                    self._weight_sync().reset(_codec_part(keeps))
                case sm.Exit():
                    self.has_ended = True
                case sm.Score():
                    self._weight_sync().put_replica_in_model()
                    return action
                case sm.Train() | sm.Encode():
                    return action
        return None

    def _update_replica(self, action: sm.LoadSnapshot | sm.ApplyCommit) -> None:
        """If the digest is then not the run's, a worker fetches a snapshot. A follower may ask only once, and fails."""
        sync, stamp = self.sync, self._machine.stamp
        assert sync and stamp
        try:
            if isinstance(action, sm.LoadSnapshot):
                sync.load_snapshot(action.payload)
            else:
                sync.apply(action.commit, memoryview(action.payload), _codec_part(action.own_contribution))
            if sync.replica.digest() == stamp.digest:
                return
        except CodecError as error:
            if self._hello is None:
                raise
            log.warning("%s", error)
        if self._hello is None:
            raise SwarmError(f"this copy of version {stamp.version} differs from the run's: check the machine's memory")
        log.warning("this worker's replica differs from the run's; fetching a snapshot")
        self._dispatch(sm.Diverged())

    def _weight_sync(self) -> WeightSync:
        assert isinstance(self.sync, WeightSync), "only a worker that has joined trains"
        return self.sync

    def _heartbeat(self, now: float, round_trip_s: float | None) -> m.Heartbeat:
        """Runs on the socket's thread."""
        micro_batch = local.micro_batch() if isinstance(local := self.local, LocalModel) else None
        return m.Heartbeat(now, round_trip_s, psutil.Process().memory_info().rss, micro_batch)


def _leave_after(error: BaseException) -> m.Leave:
    if not isinstance(error, Exception):  # as on Ctrl-C in a user's loop
        return m.Leave("it was interrupted")
    is_blamed = isinstance(error, ModelChangedError)
    return m.Leave(str(error) if is_blamed else f"it failed: {error}", is_blamed, failed=True)


def _codec_part(contribution: sm.Encoded | None) -> m.Payload | None:
    return None if contribution is None else memoryview(contribution.payload)[: contribution.header.split]


class SampleTally:
    """What became of a worker's samples, for its log. Only the coordinator's verdict makes them credited."""

    def __init__(self, now: float) -> None:
        self.credited = self.discarded = 0
        self._unanswered: dict[int, m.Contribution] = {}
        self._logged_at = self._warned_at = now
        self._warned_of: set[str] = set()  # the causes that were logged since `_warned_at`

    def __str__(self) -> str:
        return f"{self.credited} samples credited" + (f" and {self.discarded} discarded" if self.discarded else "")

    def on_sent(self, message: m.Message, now: float) -> None:
        if isinstance(message, m.Contribution):
            self._unanswered[message.lease] = message
            if len(self._unanswered) > _KEPT_UNANSWERED:
                del self._unanswered[next(iter(self._unanswered))]
        elif isinstance(message, m.Release) and message.samples:
            self._discard(message.samples, "its lease was taken back", now, logging.INFO)

    def on_verdict(self, verdict: m.Verdict, now: float) -> None:
        """A verdict may be repeated after a reconnection, and counts once."""
        if verdict.outcome in ("pending", "missing") or not (sent := self._unanswered.pop(verdict.lease, None)):
            return
        if verdict.outcome == "refused":
            self._discard(sent.samples, verdict.reason, now)
            return
        self.credited += sent.samples
        if now - self._logged_at >= _LOG_EVERY_S:
            self._logged_at = now
            log.info("%s so far%s", self, "" if sent.loop and not sent.loop.has_loss else f"; loss {sent.loss:.4f}")

    def _discard(self, samples: int, reason: str, now: float, level: int = logging.WARNING) -> None:
        self.discarded += samples
        if now - self._warned_at >= _LOG_EVERY_S:
            self._warned_at, self._warned_of = now, set()
        if (cause := reason.partition(":")[0]) not in self._warned_of:  # the numbers after a colon differ each time
            self._warned_of.add(cause)
            log.log(level, "the coordinator did not use this worker's last result: %s (%s so far)", reason, self)
