"""Carries out the core's actions on tensors, files and the bus."""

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
from swarm.checkpoint.journal import Journal
from swarm.checkpoint.lines import Lines
from swarm.checkpoint.run_dir import RunDir
from swarm.checkpoint.snapshot import Download, Snapshot
from swarm.config import least_local_steps
from swarm.coordinator.core import signals as s
from swarm.coordinator.core.history import History
from swarm.coordinator.core.machine import Core
from swarm.coordinator.core.rules import Rules
from swarm.coordinator.merging import Parcel
from swarm.coordinator.meter import Meter
from swarm.coordinator.state import GlobalState
from swarm.errors import CodecError
from swarm.events import Event, JoinEvent, LeaveEvent
from swarm.optim import schedule
from swarm.weights import frozen

log = logging.getLogger(__name__)


class Shell:
    def __init__(
        self,
        state: GlobalState,
        history: History,
        run: RunDir,
        journal: Journal,
        router: Router,
        emit: Callable[[Event], None],
        start_workers: int,
    ) -> None:
        self._state, self._journal, self._router, self._emit = state, journal, router, emit
        self._metrics, self._folder = Lines(run.metrics_file), run.path
        self._incarnation = secrets.randbits(31)
        self._plan = msgspec.msgpack.encode(state.plan)
        self._snapshot: tuple[m.Stamp, Snapshot] | None = None
        self._frozen: bytes | None = None
        self._arriving: Traffic | None = None
        self._dismissed: deque[int] = deque(maxlen=256)
        self.meter = Meter(state.progress)
        self.core = Core(_rules(state, start_workers), self._incarnation, state.committed, history)
        self.ending: s.EndRun | None = None

    def receive(self, item: Received | Lost) -> None:
        if isinstance(item, Lost):
            self.dispatch(s.PeerLost(item.peer, item.reason))
            self._close_tally(item.peer)
        elif item.peer in self._dismissed:
            pass  # sent before it knew
        elif isinstance(item.message, m.Contribution):
            self.dispatch(self._checked(item.peer, item.message, item.payload))
        else:
            self._arriving = item.traffic
            self.dispatch(s.MessageArrived(item.peer, item.message))

    def dispatch(self, event: s.Event) -> None:
        actions = deque(self.core.handle(event, time.monotonic()))
        while actions:
            if answer := self._act(actions.popleft()):
                actions.extend(self.core.handle(answer, time.monotonic()))
        if self.core.history.pinned is None:
            self._snapshot = self._frozen = None

    def _checked(self, peer: int, header: m.Contribution, payload: m.Payload) -> s.ContributionArrived:
        try:
            parcel = self._state.merger.check(header, payload)
        except CodecError as error:
            return s.ContributionArrived(peer, header, None, flaw=str(error))
        sketch = self._state.merger.sketch(parcel)
        return s.ContributionArrived(peer, header, parcel, parcel.contents.norm, parcel.buffer_norm, sketch=sketch)

    def _act(self, action: s.Action) -> s.Event | None:
        match action:
            case s.Send(peer, message, payload):
                self._router.send(peer, message, self._payload_of(message) or payload)
            case s.SendWelcome(peer, name):
                self._welcome(peer, name)
            case s.SendSnapshot(peer, stamp, offset):
                self._send_snapshot(peer, stamp, offset)
            case s.Dismiss(peer, message):
                self._router.dismiss(peer, message)
                self._dismissed.append(peer)
                self._close_tally(peer)
            case s.Merge(Parcel() as parcel, weight, scale, with_buffers):
                self._state.merger.add(parcel, weight, scale, with_buffers)
            case s.CloseRound():
                return self._commit(action)
            case s.EndRun():
                self.ending = action
            case JoinEvent(name=name, hardware=hardware):
                log.info("%s joined: %s, threads: %d", name, hardware.description, hardware.threads)
                self._emit(action)
            case LeaveEvent(name=name, reason=reason):
                log.info("%s left: %s", name, reason)
                self._emit(action)
                if self.core.short_of_workers:
                    log.warning("training waits for %s", self.core.waiting_for(time.monotonic()) or "workers")
        return None

    def _payload_of(self, message: m.Message) -> bytes | None:
        if isinstance(message, m.Lease):
            return self._state.job.lease_payload(message.positions, self._state.config.seed)
        if isinstance(message, m.Frozen):
            self._frozen = self._frozen or frozen.dump(self._state.master.frozen)
            return self._frozen
        return None

    def _welcome(self, peer: int, name: str | None) -> None:
        assert self._arriving is not None
        if name is not None:
            self.meter.open(peer, name, self._arriving)
            self._router.admit(peer, self._state.merger.max_payload)
        welcome = m.Welcome(self._incarnation, self._state.stamp.version, self._state.config.heartbeat_timeout)
        self._router.send(peer, welcome, self._plan)

    def _send_snapshot(self, peer: int, stamp: m.Stamp, offset: int) -> None:
        if self._snapshot is None or self._snapshot[0] != stamp:
            assert stamp == self._state.stamp
            self._snapshot = stamp, self._state.snapshot(self._folder)
        self._router.send(peer, m.Snapshot(stamp.version, stamp.digest, offset), Download(self._snapshot[1], offset))

    def _commit(self, closing: s.CloseRound) -> s.RoundCommitted:
        entry, payload = self._state.commit(closing, self.meter.totals())
        if self._state.mode.journalled:
            self._journal.append(entry, payload)
        self._metrics.append(entry.progress)
        self.meter.mark(entry.progress.samples)
        log.debug("committed %s", entry.progress)
        self._emit(entry.progress)
        return s.RoundCommitted(m.Commit(entry.progress.version, entry.digest, entry.split), payload)

    def _close_tally(self, peer: int) -> None:
        self.meter.close(peer, {member.name for member in self.core.roster})


def _rules(state: GlobalState, start_workers: int) -> Rules:
    config = state.config
    return Rules(
        mode=config.mode,
        total_samples=state.plan.optimization.steps * config.batch_size,
        batch_size=config.batch_size,
        local_steps=least_local_steps(config),
        auto_steps=config.local_steps == "auto",
        shares_rate=config.mode == "delta" and config.outer_lr is None,
        schedule=partial(schedule.factor, state.plan.optimization),
        random_loss=bool(state.plan.fingerprint and state.plan.fingerprint.has_random_loss),
        quorum=config.quorum,
        max_staleness=config.max_staleness,
        min_workers=config.min_workers,
        start_workers=start_workers,
        max_workers=config.max_workers,
        rejoin=config.rejoin,
        model_digest=state.plan.manifest.digest(),
        frozen_digest=state.plan.frozen,
    )
