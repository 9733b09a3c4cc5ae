"""The coordinator's state machine. It handles joining and leaving itself, and passes the rest to its parts.

`LeaseScheduler` assigns samples, `OpenRound` takes contributions and closes rounds, `CommitLog` brings workers up to
date, and `WorkerValidation` has them score validation samples. The parts append their actions to one list, which
`handle` returns. After every event, `_advance` asks whether the round can close and whether anything can be assigned,
so no other path has to remember to ask.
"""

import logging

from msgspec.structs import replace

from swarm.bus import messages as m
from swarm.coordinator.core import events as e
from swarm.coordinator.core.commit_log import CommitLog, Followers
from swarm.coordinator.core.ledger import Ledger, Positions, QuotaLedger
from swarm.coordinator.core.open_round import OpenRound
from swarm.coordinator.core.roster import Roster, WorkerRecord
from swarm.coordinator.core.rules import Rules
from swarm.coordinator.core.scheduler import LeaseScheduler
from swarm.coordinator.core.suspects import MAX_FAILURES
from swarm.coordinator.core.validation import WorkerValidation
from swarm.events import Departure, JoinEvent, LeaveEvent

log = logging.getLogger(__name__)

_MAX_RESYNCS = 3
_MAX_LISTED = 3  # late workers, or warnings, in the status
_IDLE_ROUNDS = 10  # without a contribution, before a warning
_IDLE_ROUNDS_PER_WORKER = 4  # under a quorum, where a worker has a part in only some rounds
_TOO_SLOW = (
    "this worker cannot download commits as fast as the run makes them: give it a faster link, "
    "or start the run with more --local-steps or a sparser --down-codec"
)


class CoordinatorStateMachine:
    def __init__(self, rules: Rules, incarnation: int, committed: Positions, commit_log: CommitLog) -> None:
        self._rules, self.commit_log = rules, commit_log
        self._out: list[e.Action] = []
        self.roster = Roster(rules)
        self.ledger = (QuotaLedger if rules.own_loop else Ledger)(rules.total_samples, committed)
        self.followers = Followers(commit_log, self._out)
        self._scheduler = LeaseScheduler(rules, self.ledger, self.roster, incarnation, self._out)
        self._round = OpenRound(rules, self.ledger, self.roster, self._scheduler, self._out)
        self.validation = WorkerValidation(self.roster, self._scheduler.ids, self._out)
        self.paused = self.has_begun = self.keeps_workers = False
        self._over = False  # nothing more is assigned or committed
        self._shutdown: m.Shutdown | None = None

    def handle(self, event: e.Event, now: float) -> list[e.Action]:
        match event:
            case e.MessageArrived(peer, message) | e.ContributionArrived(peer, message) if peer in self.followers:
                self.followers.on_message(peer, message, now)
            case e.ContributionArrived(peer) if (worker := self.roster.at(peer)) and worker.connection.synced:
                self._round.on_contribution(worker, event, now)
                if self._rules.own_loop:  # if this worker is alone, no commit would come to remove it
                    self._remove_if_broken(worker, now)
            case e.MessageArrived(peer, m.Hello() as hello, invitation) if not self.roster.at(peer):
                self._on_hello(peer, hello, invitation, now)
            case e.MessageArrived(peer, message) | e.ContributionArrived(peer, message):
                self._on_message(peer, message, now)
            case e.PeerLost(peer, reason):
                self.followers.forget(peer)
                if worker := self.roster.at(peer):
                    self._on_disconnect(worker, "lost", reason, now)
            case e.RoundCommitted(commit, payload):
                self._on_commit(commit, payload, now)
            case e.PauseSet(paused) if paused != self.paused:
                self._set_paused(paused, now)
            case e.KickAsked(name) if (worker := self.roster.named(name)) and worker.peer is not None:
                self._remove(worker, m.Refusal("kicked", "the run's owner removed this worker"), now)
            case e.InvitationsSet(invited, shared_serial, revoked):
                self.roster.set_keys(invited, shared_serial)
                for worker in self.roster.connected():
                    if worker.invitation == revoked:
                        self._remove(worker, m.REVOKED, now)
            case e.ValidationAsked(is_last=is_last) if not self._shutdown:
                self._over |= is_last
                if not self.validation.is_open:
                    self.validation.open(event, self.commit_log.version)
                    self._announce_pause(now)
            case e.RunEnded(reason, failed, keep_workers):
                self.validation.close()
                self._over, self._shutdown, self.keeps_workers = True, m.Shutdown(reason, failed), keep_workers
                for worker in self.roster.connected():
                    self._send_end(worker)
                if not keep_workers:
                    self.followers.on_end(reason, failed, now)
            case e.SocketClosing():
                self._on_closing(now)
            case e.TimePassed():
                self.commit_log.expire_pin(any(each.state == "pending" for each in self.roster.connected()), now)
                if not self._is_held:
                    self._scheduler.expire_overdue(now)
        self._advance(now)
        actions = self._out.copy()
        self._out.clear()
        return actions

    def _advance(self, now: float) -> None:
        if self.validation.is_open and not self.paused and (result := self.validation.advance(now)):
            self.validation.close()
            self._out.append(result)
            self._announce_pause(now)
        if self._over:
            return
        if self._round.failure or not self.ledger.remaining:
            self._over = True
            self._out.append(e.EndRun(self._round.failure))
        elif not self._is_held and not self._round.close_if_due(now) and not self.short_of_workers:
            self.has_begun = True
            self._round.quarantine.start_checks(now)
            self._scheduler.assign(self._round.retries.eligible(self.roster.trusted()), now)

    @property
    def _is_held(self) -> bool:
        """Workers stop training for a validation as they do for a pause, and the version stays as it is."""
        return self.paused or self.validation.is_open

    @property
    def is_training(self) -> bool:
        return not (self._over or self._is_held or self.short_of_workers)

    @property
    def is_stalled(self) -> bool:
        """Every worker that trains is overdue."""
        return all(worker.leases.is_stalled for worker in self.roster.trusted())

    @property
    def sends_final_weights(self) -> bool:
        """Own loops end with the run's final weights, since their scripts go on to evaluate or save the model."""
        has_ended_well = self._shutdown is not None and not self._shutdown.failed
        return self._rules.own_loop and has_ended_well and not self.keeps_workers

    @property
    def kept_workers_lag(self) -> bool:
        """Whether any of them lacks the last commit, for want of which it would need a snapshot after the restart."""
        return any(worker.connection.applied < self.commit_log.version for worker in self.roster.caught_up())

    @property
    def round_steps(self) -> int:
        return self._scheduler.round_length.steps

    @property
    def short_of_workers(self) -> bool:
        return len(self.roster.caught_up()) < self._workers_needed

    @property
    def _workers_needed(self) -> int:
        return max(self._rules.min_workers, 0 if self.has_begun else self._rules.start_workers)

    def waiting_for(self, now: float) -> str | None:
        """What holds the run up, for the status. Nothing does in a round whose workers are on time."""
        if self.validation.is_open and not self.paused:
            return self.validation.progress()
        if self._over or self.paused:
            return None
        if self.short_of_workers:
            present = len(self.roster.caught_up())
            joining = len(self.roster.connected()) - present
            return f"workers: {present} of {self._workers_needed} here" + (f", {joining} joining" if joining else "")
        if not (trusted := self.roster.trusted()):
            return "a worker that is not quarantined"
        awaited = self._round.awaited() or [worker for worker in trusted if worker.leases.is_stalled]
        late = sorted((each for each in awaited if each.leases.is_stalled), key=lambda each: each.leases.busy_since)
        names = [f"{each.name} (overdue, {now - each.leases.busy_since:.0f} s)" for each in late]
        return ", ".join(_shortened(names, "{} more")) or None

    def warnings(self) -> tuple[str, ...]:
        workers = [] if self._over else sorted(self.roster.connected(), key=lambda worker: not worker.trust.flagged)
        patience = max(_IDLE_ROUNDS, 0 if self._rules.quorum is None else _IDLE_ROUNDS_PER_WORKER * len(workers))
        texts = [worker.warning(self.roster.rounds - worker.connection.last_round, patience) for worker in workers]
        return tuple(_shortened([text for text in texts if text], "and {} more"))

    def _on_message(self, peer: int, message: m.Message, now: float) -> None:
        worker = self.roster.at(peer)
        match message:
            case m.Follow() if worker is None and self._shutdown:
                self._out.append(e.Dismiss(peer, m.RESTARTING if self.keeps_workers else self._shutdown))
            case m.Follow() if worker is None:
                self.followers.admit(peer)
            case m.Fetch(file, offset, size) if worker:
                self._out.append(e.SendFile(peer, file, offset, size))
            case m.Sync() if worker:
                self._on_sync(peer, worker, message, now)
            case m.Heartbeat(sent_at=sent_at) if worker:
                worker.heartbeat = message
                self._out.append(e.Send(peer, m.HeartbeatAck(sent_at)))
            case m.Applied() if worker and worker.connection.synced:
                self._on_applied(worker, message, now)
            case m.Release() if worker and worker.connection.synced:
                self._round.on_release(worker, message, now)
            case m.Scored() if worker and worker.connection.synced:
                self.validation.on_scored(worker, message)
            case m.Leave(wants_final_weights=True) if worker and self._over and self._rules.own_loop:
                pass  # it leaves again when they have arrived
            case m.Leave():
                self._out.append(e.Dismiss(peer, m.Shutdown("goodbye")))
                if worker:
                    self._on_leave(worker, message, now)
            case _:
                refusal = m.Refusal("bad_message", f"{type(message).__name__} is out of turn")
                if worker:
                    self._remove(worker, refusal, now)
                else:
                    log.info("refused connection %d: %s", peer, refusal.reason)
                    self._out.append(e.Dismiss(peer, refusal))

    def _on_hello(self, peer: int, hello: m.Hello, invitation: str, now: float) -> None:
        if self._is_kept(invitation):
            self._out.append(e.Dismiss(peer, m.RESTARTING))
            return
        ended = None if self.sends_final_weights else self._shutdown
        if refusal := ended or self.roster.refusal_for(hello, invitation):
            log.info("refused %r: %s", hello.name[: m.MAX_NAME], refusal.reason)
            self._out.append(e.Dismiss(peer, refusal))
            return
        known = self.roster.named(hello.name)
        if known and known.peer is not None:
            if known.instance == hello.instance:  # its old connection is half open
                self._drop(known, "it connected again", now)
            else:
                self._remove(known, m.Refusal("replaced", f"another worker took over the name {hello.name}"), now)
        self.roster.connect(peer, hello, invitation, now)
        self._out.append(e.SendWelcome(peer, hello.name))
        if self._shutdown:
            self._send_end(self.roster.by_peer[peer])

    def _is_kept(self, invitation: str) -> bool:
        """The owner's workers are those of `swarm train`, which end with it."""
        return self.keeps_workers and invitation != m.OWNER

    def _send_end(self, worker: WorkerRecord) -> None:
        assert self._shutdown and worker.peer is not None
        if self._is_kept(worker.invitation):
            self._out += worker.send(m.Pause())
            return
        if not self.sends_final_weights:
            self._out.append(e.Send(worker.peer, self._shutdown))
            return
        if self._rules.frozen_file and not worker.connection.synced:  # it may lack them, and cannot ask after the end
            self._out.append(e.SendFile(worker.peer, self._rules.frozen_file, 0))
        ended = m.Ended(self._shutdown.reason, False, self.commit_log.version, not self.ledger.remaining)
        self._out += [e.SendFinalWeights(worker.peer), e.Send(worker.peer, ended)]

    def _on_closing(self, now: float) -> None:
        if self.keeps_workers:
            self.followers.dismiss_all(m.RESTARTING)
        for peer, worker in list(self.roster.by_peer.items()):
            is_kept = self._is_kept(worker.invitation)
            self._out.append(e.Dismiss(peer, m.RESTARTING if is_kept else self._shutdown or m.Shutdown("goodbye")))
            self._on_disconnect(worker, "away" if is_kept else "left", "the run is over", now)

    def _on_sync(self, peer: int, worker: WorkerRecord, sync: m.Sync, now: float) -> None:
        if sync.model != self._rules.model_digest:
            self._remove(worker, m.Refusal("other_model", "this worker's task is not the run's"), now)
            return
        if worker.connection.synced:
            worker.connection.resyncs += 1
            if worker.connection.resyncs >= _MAX_RESYNCS:
                self._remove(worker, m.Refusal("broken", "this worker's replica keeps differing from the run's"), now)
                return
            log.warning("the replica of %s differs from the run's; sending a snapshot", worker.name)
        worker.connection.synced, worker.leases.busy_since, worker.quantize = True, now, sync.quantize
        self.validation.forget(worker)
        is_idle = not sync.leases and sync.unanswered is None
        if is_idle and sync.replica and not self.commit_log.is_worth_replaying(sync.replica):
            sync = replace(sync, replica=None)
        if self.commit_log.leads_on_from(sync.replica):
            self._resume_work(peer, worker, sync)
        else:
            self._scheduler.close_all(worker)
        self._out += self.commit_log.catch_up(peer, worker.name, sync, now)
        self._out.append(e.Send(peer, m.Pause() if self._is_held or self.keeps_workers else m.Resume()))

    def _resume_work(self, peer: int, worker: WorkerRecord, sync: m.Sync) -> None:
        self._scheduler.close_all(worker, sync.leases if sync.unanswered is None else (sync.unanswered, *sync.leases))
        kept = {lease.id for lease in worker.leases}
        self._out += [e.Send(peer, m.Void(lease_id)) for lease_id in sync.leases if lease_id not in kept]
        if sync.unanswered is not None:  # the verdict goes ahead of the commits, since it may name one of them
            self._out.append(e.Send(peer, self._round.verdict(worker, sync.unanswered)))

    def _on_applied(self, worker: WorkerRecord, applied: m.Applied, now: float) -> None:
        worker.connection.applied = applied.version
        if applied.exchange_s is not None:
            worker.exchanges.observe(applied.exchange_s)
        if not self.commit_log.is_caught_up(applied.version, now, worker.round_trip_s):
            worker.exchanges.observe_behind(applied.version, now)
            return
        worker.connection.behind_bytes, worker.exchanges.behind_at = 0, None
        self.commit_log.downloaders.discard(worker.name)
        if self._rules.own_loop:  # a loop that has paused to evaluate is not stale once it has applied the commits
            for lease in worker.leases:
                lease.base = len(self.ledger.committed)
        if worker.state == "pending":
            worker.state, worker.exchanges.queued_s = "paused" if self.paused else "active", 0.0
            count = len(self.roster.caught_up())
            self._out.append(JoinEvent(name=worker.name, hardware=worker.hardware, worker_count=count))

    def _on_leave(self, worker: WorkerRecord, leave: m.Leave, now: float) -> None:
        had_joined = worker.state != "pending"
        self._scheduler.close_all(worker)
        self._on_disconnect(worker, "failed" if leave.failed else "left", leave.reason, now)
        if self._over and not self.validation.is_open:
            return
        if not had_joined:
            log.warning("%s did not join: %s", worker.name, leave.reason)
        elif leave.blames_user_code and self.roster.connected():
            # One worker cannot end a run that others are in. If the user's code is at fault, they will soon leave too.
            log.warning("%s cannot train this Task: %s", worker.name, leave.reason)
        elif leave.blames_user_code and self.ledger.remaining:
            self._over = True
            self._out.append(e.EndRun(f"{worker.name} cannot train this Task: {leave.reason}", blames_user_code=True))

    def _on_commit(self, commit: m.Commit, payload: m.Payload, now: float) -> None:
        self.commit_log.append(commit, payload, now)
        self._round.on_commit(commit.version, now)
        self.followers.on_commit(commit, payload)
        for worker in self.roster.connected():
            if self._remove_if_broken(worker, now):
                continue
            if worker.connection.behind_bytes > self.commit_log.backlog_limit:
                if worker.state == "pending":
                    self._remove(worker, m.Refusal("too_slow", _TOO_SLOW), now)
                else:  # It may only be frozen or in a long pass. When it is back, a snapshot is cheaper.
                    self._drop(worker, "it has fallen too far behind", now)
            elif worker.connection.synced:
                worker.connection.behind_bytes += len(payload)
                self._out += worker.send(commit, payload)

    def _remove_if_broken(self, worker: WorkerRecord, now: float) -> bool:
        if is_broken := worker.trust.faults >= MAX_FAILURES:
            reason = f"this worker's contributions were wrong {worker.trust.faults} times in a row"
            suspects = "learning rate and data" if self._rules.own_loop else "hardware and task"
            self._remove(worker, m.Refusal("broken", f"{reason}: check its {suspects}"), now)
        return is_broken

    def _set_paused(self, paused: bool, now: float) -> None:
        self.paused = paused
        for worker in self.roster.connected():
            if worker.state != "pending":
                worker.state = "paused" if paused else "active"
        self._announce_pause(now)

    def _announce_pause(self, now: float) -> None:
        """Or its end. Leases are timed afresh from then."""
        for worker in self.roster.connected():
            worker.leases.busy_since = now
            self._out += worker.send(m.Pause() if self._is_held else m.Resume())

    def _drop(self, worker: WorkerRecord, reason: str, now: float) -> None:
        """Close a worker's connection. It may reconnect, and go on with its leases."""
        assert worker.peer is not None
        self._out.append(e.Dismiss(worker.peer, m.Refusal("dropped", reason)))
        self._on_disconnect(worker, "lost", reason, now)

    def _remove(self, worker: WorkerRecord, refusal: m.Refusal, now: float) -> None:
        """Remove a worker's process from the run for good."""
        assert worker.peer is not None
        log.warning("removed %s: %s", worker.name, refusal.reason)
        self._out.append(e.Dismiss(worker.peer, refusal))
        self.roster.ban(worker, refusal)
        self._scheduler.close_all(worker)
        self._on_disconnect(worker, "removed", refusal.reason, now)

    def _on_disconnect(self, worker: WorkerRecord, departure: Departure, reason: str, now: float) -> None:
        had_joined, is_over = worker.state != "pending", self._over and not self.validation.is_open
        if is_over and departure in ("left", "lost") and not self._is_kept(worker.invitation):
            departure = "left" if self._shutdown and self._shutdown.failed else "done"
        self._scheduler.expire(worker)
        self.validation.forget(worker)
        self.roster.disconnect(worker, departure, now)
        if is_over:  # the last status lists every worker that was there at the end
            return
        if forgotten := self.roster.forget_one():
            self._scheduler.close_all(forgotten)
        if had_joined:
            count = len(self.roster.caught_up())
            self._out.append(LeaveEvent(name=worker.name, reason=reason, worker_count=count, departure=departure))
        else:
            self._out.append(e.JoinFailed(worker.name, reason, departure))


def _shortened(items: list[str], rest: str) -> list[str]:
    return items if len(items) <= _MAX_LISTED else [*items[:_MAX_LISTED], rest.format(len(items) - _MAX_LISTED)]
