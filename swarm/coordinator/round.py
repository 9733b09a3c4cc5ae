"""The coordinator's round. The state machine decides, and this module carries its actions out.

Leases go out, each contribution is checked and merged as it arrives (`RoundRunner`), and when the state machine closes
the round, `commit_round` turns the sum into the commit that goes to every worker.
"""

import logging
import secrets
import time
from collections import deque
from collections.abc import Callable
from functools import partial

import msgspec

from swarm.bus import messages as m
from swarm.bus.channel import Traffic
from swarm.bus.router import Lost, Received, Router
from swarm.config import min_local_steps
from swarm.coordinator.core import events as e
from swarm.coordinator.core.commit_log import CommitLog
from swarm.coordinator.core.roster import WorkerRecord
from swarm.coordinator.core.rules import Rules
from swarm.coordinator.core.state_machine import CoordinatorStateMachine
from swarm.coordinator.own_loop import LoggedMetrics
from swarm.coordinator.served_files import file_piece
from swarm.coordinator.state import GlobalState
from swarm.coordinator.traffic import Meter, Totals
from swarm.errors import CodecError, NonFiniteError, SwarmError
from swarm.events import CommitEvent, Event, JoinEvent, LeaveEvent
from swarm.optim import schedule
from swarm.storage.credits import Credits, WorkerCredit
from swarm.storage.files import JsonLines
from swarm.storage.journal import Entry, Journal
from swarm.storage.run_dir import RunDir
from swarm.storage.snapshot import Download, Snapshot
from swarm.sync import serialize
from swarm.sync.merge import CheckedUpdate

log = logging.getLogger(__name__)


def commit_round(
    state: GlobalState,
    closing: e.CloseRound,
    totals: Totals,
    journal: Journal | None,
    metrics: dict[str, float] | None = None,
    credits: Credits | None = None,
) -> e.RoundCommitted:
    merged, buffers = state.merger.finish()
    first_step, parent, codec = state.step, state.stamp, state.down_codec
    state.detach_readers()

    try:
        # The optimizer moves the master weights. Outer steps are left for the codec to take, in the same pass.
        steps = state.mode.step(merged, closing, first_step) if merged.used.any() else ()
        state.has_residual |= merged.used
        # The commit is the compressed gap from the replica to them. What the codec drops stays in that gap, for later
        # commits to send: error feedback without a buffer. With the codec `none` it is the master weights themselves.
        # The replica moves by what the commit decodes to, as every worker's will, so all hold the same bits.
        encoded = codec.commit(state.master.weights.numpy(), state.replica.values, state.has_residual, steps)
    except NonFiniteError:
        raise SwarmError(f"the weights overflowed at step {first_step}: lower --lr or --outer-lr") from None
    state.has_residual &= not codec.spec.exact

    payload = b"".join((encoded, serialize.dump(buffers)))
    state.replica.apply_buffers(payload, len(encoded))
    state.master.set_buffers(state.replica.buffers)
    state.stamp = m.Stamp(parent.version + 1, state.replica.digest())
    state.committed |= closing.positions
    state.progress = _progress(state, closing, first_step, totals, metrics or {})

    # The commit is on disk before any worker hears of it.
    if journal:
        positions, spec, digests = closing.positions.ranges, state.plan.down_codec, (parent.digest, state.stamp.digest)
        journal.append(Entry(state.progress, positions, spec, len(encoded), *digests, credits or Credits()), payload)
    return e.RoundCommitted(m.Commit(state.stamp.version, state.stamp.digest, len(encoded), state.step), payload)


class RoundRunner:
    def __init__(
        self,
        state: GlobalState,
        commit_log: CommitLog,
        run: RunDir,
        journal: Journal,
        router: Router,
        start_workers: int,
    ) -> None:
        self._state, self._router, self._folder = state, router, run.path
        self._journal, self._metrics = journal if state.mode.is_journalled else None, JsonLines(run.metrics_file)
        self._plan = msgspec.msgpack.encode(state.plan)
        self._snapshot: tuple[m.Stamp, Snapshot] | None = None
        self._frozen_file = run.frozen_file
        self._final: tuple[m.Stamp, Snapshot] | None = None
        self.logged = LoggedMetrics(state.progress.metrics)
        self._sender_traffic: Traffic | None = None  # of the connection whose message is being handled
        self._dismissed: deque[int] = deque(maxlen=256)
        self.meter = Meter(state.progress)
        incarnation = secrets.randbits(31)  # keeps this start's lease ids apart from those before a restart
        self.machine = CoordinatorStateMachine(_rules(state, start_workers), incarnation, state.committed, commit_log)
        self.machine.roster.restore(state.earlier_credits, "away" if self.machine.ledger.remaining else "done")
        self.events: deque[Event] = deque()  # for listeners; the server passes them on once its status shows them
        self.failed_joins: deque[e.JoinFailed] = deque()  # the same, for the timeline alone
        self.ending: e.EndRun | None = None
        self.on_validated: Callable[[e.ValidationDone], None] = lambda result: None

    def receive(self, item: Received | Lost) -> None:
        if isinstance(item, Lost):
            self.dispatch(e.PeerLost(item.peer, item.reason))
            self.meter.close(item.peer)
        elif item.peer in self._dismissed:
            pass  # it was sent before the peer knew
        elif isinstance(item.message, m.Contribution):
            self.dispatch(self._checked(item.peer, item.message, item.payload))
        elif isinstance(item.message, m.Metrics) and self._state.plan.loop and self.machine.roster.at(item.peer):
            self.logged.add(item.message)
        else:
            self._sender_traffic = item.traffic
            self.dispatch(e.MessageArrived(item.peer, item.message, item.invitation))

    def dispatch(self, event: e.Event) -> None:
        actions = deque(self.machine.handle(event, time.monotonic()))
        while actions:
            match actions.popleft():
                case e.Send(peer, m.Lease() as lease):
                    self._router.send(peer, lease, self._state.recipe.lease_payload(lease.positions))
                case e.Send(peer, m.Validate(start=start, stop=stop) as request):
                    self._router.send(peer, request, self._state.recipe.validation_payload(start, stop))
                case e.ValidationDone() as result:
                    self.on_validated(result)
                case e.Merge(CheckedUpdate() as update, weight, scale, with_buffers):
                    self._state.merger.add(update, weight, scale, with_buffers)
                case e.CloseRound() as closing:
                    totals, metrics, credits = self.meter.totals(), self.logged.take_round(), self._credits_of(closing)
                    committed = commit_round(self._state, closing, totals, self._journal, metrics, credits)
                    self._record(self._state.progress)
                    actions += self.machine.handle(committed, time.monotonic())  # the commit's Sends, and new leases
                case e.EndRun() as ending:
                    self.ending = ending
                case other:
                    self._act_on_peer(other)
        if self.machine.commit_log.pinned is None:
            self._snapshot = None
        self.meter.set_training(self.machine.is_training)

    def credit(self, worker: WorkerRecord) -> WorkerCredit:
        return worker.credit(time.monotonic(), *self.meter.up_and_down(worker.peer))

    def credits(self) -> Credits:
        roster = self.machine.roster
        return Credits(tuple(map(self.credit, roster.dead() + roster.connected())), dict(roster.samples_by_invitation))

    def _credits_of(self, closing: e.CloseRound) -> Credits:
        """Only what this round changes, so that a journal entry does not grow with the run's history."""
        roster = self.machine.roster
        workers = tuple(self.credit(worker) for name in closing.names if (worker := roster.named(name)))
        return Credits(workers, {each: roster.samples_by_invitation[each] for each in closing.invitations})

    def _checked(self, peer: int, header: m.Contribution, payload: m.Payload) -> e.ContributionArrived:
        try:
            update = self._state.merger.check(header, payload)
        except CodecError as error:
            return e.ContributionArrived(peer, header, None, flaw=str(error))
        sketch = self._state.merger.sketch(update)
        return e.ContributionArrived(peer, header, update, update.contents.norm, update.buffer_norm, sketch=sketch)

    def _record(self, progress: CommitEvent) -> None:
        self._metrics.append(progress)
        self.meter.mark(progress.samples)
        log.debug("committed %s", progress)
        self.events.append(progress)

    def _act_on_peer(self, action: e.Action) -> None:
        match action:
            case e.SendFile(peer, digest):
                is_frozen = digest == self._state.plan.frozen.hex()
                path = self._frozen_file if is_frozen else self._state.recipe.base_file(digest)
                self._router.send(peer, *file_piece(path, action))
            case e.Send(peer, message, payload):
                self._router.send(peer, message, payload)
            case e.SendWelcome(peer, name):
                self._welcome(peer, name)
            case e.SendSnapshot(peer, stamp, offset):
                self._send_snapshot(peer, stamp, offset)
            case e.SendFinalWeights(peer):
                stamp, snapshot = self._final = self._final or self._state.final_snapshot(self._folder)
                self._router.send(peer, m.Snapshot(stamp.version, stamp.digest), Download(snapshot, 0))
            case e.Dismiss(peer, message):
                self._router.dismiss(peer, message)
                self._dismissed.append(peer)
                self.meter.close(peer)
            case JoinEvent(name=name, hardware=hardware):
                log.info("%s joined: %s, threads: %d", name, hardware.description, hardware.threads)
                self.events.append(action)
            case e.JoinFailed():
                self.failed_joins.append(action)
            case LeaveEvent(name=name, reason=reason):
                log.info("%s left: %s", name, reason)
                self.events.append(action)
                if self.machine.short_of_workers:
                    log.warning("training waits for %s", self.machine.waiting_for(time.monotonic()) or "workers")

    def _welcome(self, peer: int, name: str | None) -> None:
        assert self._sender_traffic is not None
        if name is not None:
            self.meter.open(peer, self.machine.roster.by_peer[peer].totals, self._sender_traffic)
            self._router.admit(peer, self._state.merger.max_payload)
        self._router.send(peer, m.Welcome(self._state.stamp.version, self._state.config.heartbeat_timeout), self._plan)

    def _send_snapshot(self, peer: int, stamp: m.Stamp, offset: int) -> None:
        if self._snapshot is None or self._snapshot[0] != stamp:
            assert stamp == self._state.stamp
            self._snapshot = stamp, self._state.snapshot(self._folder)
        self._router.send(peer, m.Snapshot(stamp.version, stamp.digest, offset), Download(self._snapshot[1], offset))


def _progress(
    state: GlobalState, closing: e.CloseRound, first_step: int, totals: Totals, metrics: dict[str, float]
) -> CommitEvent:
    steps = len(closing.positions) / state.config.batch_size
    worker_steps = closing.worker_steps or steps * max(closing.worker_count, closing.contributors)
    # What dense data parallelism would have sent: a gradient up and the weights down, for each worker and step.
    dense_bytes = 2 * state.replica.values.nbytes * worker_steps
    lr = schedule.lr_at(state.plan.optimization, max(first_step, state.step - 1))
    return CommitEvent(
        version=state.stamp.version,
        step=state.step,
        loss=closing.loss,
        lr=metrics.get("lr", metrics.get("learning_rate", state.progress.lr)) if state.plan.loop else lr,
        worker_count=closing.worker_count,
        contributors=closing.contributors,
        samples=len(state.committed),
        dense_bytes=state.progress.dense_bytes + round(dense_bytes),
        metrics=metrics,
        **totals._asdict(),
    )


def _rules(state: GlobalState, start_workers: int) -> Rules:
    config = state.config
    return Rules(
        mode=config.mode,
        total_samples=state.plan.optimization.steps * config.batch_size,
        batch_size=config.batch_size,
        local_steps=min_local_steps(config),
        own_loop=config.own_loop,
        auto_steps=config.local_steps == "auto",
        scales_worker_lr=state.mode.derives_outer_lr and not config.own_loop,
        schedule=partial(schedule.factor, state.plan.optimization),
        random_loss=state.recipe.has_random_loss,
        quorum=config.quorum,
        max_staleness=config.max_staleness,
        min_workers=config.min_workers,
        start_workers=start_workers,
        max_workers=config.max_workers,
        rejoin=config.rejoin,
        model_digest=state.plan.manifest.digest(),
        frozen_file=state.plan.frozen.hex() if state.master.constants() else "",
    )
