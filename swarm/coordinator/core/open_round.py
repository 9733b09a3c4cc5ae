"""From contributions to a commit: which are accepted, with what weight, and when the round closes.

A contribution of ordinary size is merged as it arrives. An outlier waits until the round is due, and so do all
contributions of the first round, when there is no running median yet. Then a delta that is too large is clipped. A
gradient that is too large is recomputed by another worker, and accepted if that agrees, so gradient mode stays exact.
"""

import logging
import statistics

from swarm.bus.messages import Release, Verdict, Void
from swarm.coordinator.core.events import Action, CloseRound, ContributionArrived, Merge
from swarm.coordinator.core.ledger import LeaseRecord, Ledger
from swarm.coordinator.core.outliers import ContributionRecord, OutlierDetector, Work, direction_of
from swarm.coordinator.core.roster import Roster, WorkerRecord
from swarm.coordinator.core.rules import CLIP, EXTREME, MIN_TO_COMPARE, OUTLIER, Rules
from swarm.coordinator.core.scheduler import LeaseScheduler
from swarm.coordinator.core.sites import SiteComparison
from swarm.coordinator.core.suspects import MAX_FAILURES, Quarantine, Retries

log = logging.getLogger(__name__)

_GRACE = 0.75  # of a lease's training time. Workers hold a lease ahead, so waiting this long stalls none of them.
_MIN_GRACE_S = 0.05
_BUFFER_OUTLIER = 100.0  # times the running median
_MAX_BUFFER_STALENESS = 2  # rounds


class OpenRound:
    def __init__(
        self, rules: Rules, ledger: Ledger, roster: Roster, scheduler: LeaseScheduler, out: list[Action]
    ) -> None:
        self._rules, self._ledger, self._roster, self._scheduler, self._out = rules, ledger, roster, scheduler, out
        self._policy, self._outliers = rules.policy, OutlierDetector(from_peak=rules.own_loop)
        self.retries, self.quarantine = Retries(), Quarantine(rules, ledger, roster, scheduler)
        self._review = SiteComparison(roster).review if rules.own_loop else self.quarantine.review
        self.accepted: list[ContributionRecord] = []  # in the open round
        self.failure: str | None = None
        self._close_at: float | None = None

    def awaited(self) -> list[WorkerRecord]:
        return [worker for worker in self._roster.caught_up() if worker.leases.due]

    def on_contribution(self, worker: WorkerRecord, event: ContributionArrived, now: float) -> None:
        header, flaw = event.header, event.flaw
        if (lease := worker.leases.unanswered(header.lease)) is None:
            self._send_refusal(worker, header.lease, "no such lease is open")
            return
        if not header.samples or (header.samples > len(lease.positions) and not self._rules.own_loop):
            flaw = f"it claims {header.samples} samples of a lease of {len(lease.positions)}"
        elif header.loop and self._rules.own_loop:
            worker.own_batch = header.samples / header.loop.steps
        self._record_time(worker, lease, 0 if flaw else header.samples, header.seconds, now)
        work = Work(header.samples, *self._policy.steps_and_lr(lease, header))
        direction = direction_of(event.sketch)
        record = ContributionRecord(worker, lease, header, work, event.norm, event.buffer_norm, direction, now)
        if flaw:
            self._on_unusable(worker, lease, flaw)
        elif worker.trust.quarantined:
            state = "is far from the others" if worker.trust.flagged else "is being checked against the others"
            self._refuse(worker, lease, f"this worker {state}: {worker.trust.suspicion}")
            worker.trust.faults = 0
            if header.count:
                self.quarantine.on_contribution(record)
        elif lease.state == "void":
            worker.exchanges.has_been_late = True
            self._refuse(worker, lease, "another worker's contribution for the same samples came first")
        elif self._staleness(lease) > self._rules.max_staleness:
            worker.exchanges.has_been_late = True
            self._refuse(worker, lease, f"it is more than {self._rules.max_staleness} rounds late (--max-staleness)")
        else:
            record.update, record.lag = event.update, min(1.0, worker.exchanges.last_s / max(header.seconds, 1e-4))
            worker.exchanges.last_s = 0.0
            self._accept(record)

    def on_release(self, worker: WorkerRecord, release: Release, now: float) -> None:
        if lease := worker.leases.unanswered(release.lease):
            self._record_time(worker, lease, min(release.samples, len(lease.positions)), release.seconds, now)
            if release.fault is None:
                self._scheduler.close(worker, lease)
            else:
                self._on_unusable(worker, lease, release.fault)

    def verdict(self, worker: WorkerRecord, lease_id: int) -> Verdict:
        """What became of a contribution, for a worker that reconnects without having heard."""
        if worker.verdict and worker.verdict.lease == lease_id:
            return worker.verdict
        if any(record.lease.id == lease_id for record in self.accepted):
            return Verdict(lease_id, "pending")
        if worker.leases.unanswered(lease_id):
            return Verdict(lease_id, "missing")
        return Verdict(lease_id, "refused", reason="its lease has expired")

    def close_if_due(self, now: float) -> bool:
        if not self.accepted or not self._is_due(now):
            return False
        waiting = [record for record in self.accepted if record.weight is None]
        if len(waiting) == len(self.accepted) and len({record.worker for record in waiting}) > 1:
            self._outliers.reset()  # every contribution is an outlier, so their size is the new baseline
        for record in waiting:
            self._measure(record)
        for record in waiting:
            self._merge_or_retry(record)
        if not self.accepted or self.failure or not self._is_due(now):
            return False
        for record in self.accepted:
            record.worker.exchanges.waited_s = now - record.arrived_at
        self._roster.credit_round((each.worker.name, each.invitation, each.work.samples) for each in self.accepted)
        self._out.append(self._summary())
        return True

    def on_commit(self, version: int, now: float) -> None:
        self._review(self.accepted)
        self._scheduler.after_commit({record.worker for record in self.accepted}, len(self._ledger.accepted))
        self._ledger.commit()
        self._roster.rounds += 1
        for record in self.accepted:
            worker = self._roster.named(record.worker.name) or record.worker  # it may have been forgotten, and be back
            worker.connection.last_round, worker.connection.refused_in_a_row = self._roster.rounds, 0
            worker.verdict = Verdict(record.lease.id, "committed", version, start_over=record.is_extreme)
            if record.lease in worker.leases:
                worker.leases.remove(record.lease)
                worker.leases.busy_since = now
            self._out += worker.send(worker.verdict)
        self.accepted, self._close_at = [], None

    def _is_due(self, now: float) -> bool:
        if self._policy.lockstep:
            return not self._ledger.remaining.first(self._rules.batch_size) - self._ledger.accepted
        if not (awaited := self.awaited()):
            return True
        if not self._outliers.has_history and len(self.accepted) < MIN_TO_COMPARE:  # to outvote a broken worker
            return False
        if self._rules.quorum is not None:
            return len(self.accepted) >= self._rules.quorum
        # Stragglers get a grace period once half the samples are in, or most of the workers. Workers are counted too,
        # since one slow worker may hold a whole round from the time when it was alone.
        owed_samples = sum(len(worker.leases[0].positions) for worker in awaited)
        if self._close_at is None and (len(self._ledger.accepted) >= owed_samples or len(self.accepted) > len(awaited)):
            training_s = statistics.median_low(record.header.seconds for record in self.accepted)
            self._close_at = now + max(_MIN_GRACE_S, _GRACE * training_s)
        return self._close_at is not None and now >= self._close_at

    def _summary(self) -> CloseRound:
        weights = [record.weight or 0.0 for record in self.accepted]
        total = sum(weights)
        round_fraction = min(1.0, sum(map(self._fraction_of_round, self.accepted)))
        losses = [(record.loss, record.weight) for record in self.accepted if record.weight and record.loss is not None]
        steps = sum(record.header.loop.steps for record in self.accepted if record.header.loop)
        return CloseRound(
            positions=self._ledger.accepted,
            round_fraction=1.0 if self._policy.lockstep else round_fraction,
            effective_workers=total**2 / sum(weight**2 for weight in weights) if total else 1.0,
            loss=sum(weight * loss for loss, weight in losses) / sum(w for _, w in losses) if losses else None,
            contributors=len({record.worker for record in self.accepted}),
            worker_count=len(self._roster.caught_up()),
            lag=statistics.fmean([record.lag for record in self.accepted], weights) if total else 0.0,
            worker_steps=steps if self._rules.own_loop else None,
            names=tuple(dict.fromkeys(record.worker.name for record in self.accepted)),
            invitations=tuple(dict.fromkeys(record.invitation for record in self.accepted)),
        )

    def _fraction_of_round(self, record: ContributionRecord) -> float:
        """An own loop that ends in mid-lease counts with its whole share, since nobody will repeat its samples."""
        at_least = record.lease.message.samples if self._rules.own_loop else 0
        return max(record.work.samples, at_least) / record.lease.round_size

    def _record_time(self, worker: WorkerRecord, lease: LeaseRecord, samples: int, seconds: float, now: float) -> None:
        turnaround_s = now - worker.leases.busy_since
        worker.leases.turnaround_s += (turnaround_s - worker.leases.turnaround_s) / 2
        worker.leases.busy_since = worker.leases.training_since = now
        if samples:
            worker.speed.observe(samples, *self._policy.timing(samples, lease.batch, seconds, turnaround_s))

    def _staleness(self, lease: LeaseRecord) -> float:
        rounds = (len(self._ledger.committed) - lease.base) / self._scheduler.round_length.longest_samples
        return rounds - (self._policy.leases_per_worker - 1)

    def _accept(self, record: ContributionRecord) -> None:
        for rival in self._ledger.accept(record.lease, record.work.samples):
            if owner := self._roster.named(rival.owner):
                self._out += owner.send(Void(rival.id))
        if not self._policy.overlaps:  # a delta's lease stays in the queue until its commit
            record.worker.leases.remove(record.lease)
        for later in record.worker.leases:  # the worker was only late, so its expired leases hold again
            self._ledger.renew(later)
        record.invitation = record.worker.invitation
        self.accepted.append(record)
        if self._outliers.has_history:
            self._measure(record)
            if self._is_ordinary(record):
                self._merge(record)

    def _measure(self, record: ContributionRecord) -> None:
        self._outliers.measure(record, self.accepted, self._policy.norm_carryover * record.worker.expected_norm)

    def _norm_limit(self) -> float:
        return self._policy.norm_limit(len(self._roster.trusted()))

    def _is_ordinary(self, record: ContributionRecord) -> bool:
        return record.ratio <= CLIP or (record.norm_ratio <= self._norm_limit() and record.count_ratio <= OUTLIER)

    def _merge_or_retry(self, record: ContributionRecord) -> None:
        worker, lease = record.worker, record.lease
        if self._is_ordinary(record):
            self._merge(record)
        elif self._policy.clips_outliers:
            level = logging.WARNING if record.ratio > 2 * CLIP else logging.DEBUG
            log.log(level, "clipped a delta from %s: %s", worker.name, record.describe_size())
            record.is_extreme = record.ratio > EXTREME
            worker.trust.faults += record.is_extreme
            self._merge(record, clip=True)
        elif self.retries.confirms(lease.positions, worker) or self._roster.trusted() == [worker]:
            self._merge(record)
        else:
            level = logging.WARNING if record.ratio > EXTREME else logging.DEBUG
            log.log(level, "repeating the samples of %s on another worker: %s", worker.name, record.describe_size())
            self.accepted.remove(record)
            self._ledger.retract(lease)
            self.retries.add(lease.positions, worker, record.ratio)
            self._send_refusal(worker, lease.id, record.describe_size())

    def _merge(self, record: ContributionRecord, clip: bool = False) -> None:
        self._outliers.observe(record)
        record.worker.expected_norm = record.expected_norm
        if is_ordinary := record.ratio <= max(OUTLIER, self._norm_limit()):
            record.worker.trust.faults = 0
        self.retries.resolve(record.lease.positions, record.worker, is_ordinary)
        record.weight = record.header.count / (record.count_ratio if clip and record.count_ratio > OUTLIER else 1)
        scale = 1.0
        if clip and record.norm_ratio > self._norm_limit():
            scale = (1 if record.norm_ratio > OUTLIER else CLIP) / record.norm_ratio
        is_fresh = not clip and self._staleness(record.lease) <= _MAX_BUFFER_STALENESS
        self._out.append(Merge(record.update, record.weight, scale, is_fresh and self._has_usual_buffers(record)))
        record.update = None

    def _has_usual_buffers(self, record: ContributionRecord) -> bool:
        """Adam gives deltas of the usual size even on wildly scaled inputs, but running statistics reveal those."""
        ratio = self._outliers.observe_buffers(record, self.accepted)
        if ratio > _BUFFER_OUTLIER:
            log.warning("ignored the buffers of %s: they moved %.3g times as far as usual", record.worker.name, ratio)
        return ratio <= _BUFFER_OUTLIER

    def _on_unusable(self, worker: WorkerRecord, lease: LeaseRecord, reason: str) -> None:
        log.warning("dropped the work of %s: %s", worker.name, reason)
        # No retry is needed to place the fault if another worker has the same samples, or if no other worker has them.
        if worker.trust.quarantined or self._rules.own_loop:
            worker.trust.faults += 1
        if (
            lease.state != "void"
            and not self._rules.own_loop
            and self.retries.add(lease.positions, worker) >= MAX_FAILURES
        ):
            failed = f"sample positions {lease.positions} failed {MAX_FAILURES} times"
            self.failure = f"{failed}, last on {worker.name}: {reason}"
        self._refuse(worker, lease, reason)

    def _refuse(self, worker: WorkerRecord, lease: LeaseRecord, reason: str) -> None:
        self._scheduler.close(worker, lease)
        self._send_refusal(worker, lease.id, reason)

    def _send_refusal(self, worker: WorkerRecord, lease_id: int, reason: str) -> None:
        log.debug("refused lease %d of %s: %s", lease_id, worker.name, reason)
        worker.totals.refused += 1
        worker.exchanges.waited_s = 0.0
        if not worker.trust.quarantined:
            worker.connection.refused_in_a_row += 1
            worker.connection.last_refusal = reason
        self._out += worker.send(Verdict(lease_id, "refused", reason=reason))
