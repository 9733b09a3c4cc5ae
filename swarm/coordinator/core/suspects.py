"""Finding a faulty worker, by having two workers train on the same samples.

`Retries` tells a broken worker from bad samples. When a contribution is unusable or an outlier, another worker retries.

`Quarantine` finds a worker whose contributions are wrong at the ordinary size, as with wrong labels or a bad GPU.

    trusted      --its contributions keep being anomalous-->         quarantined
    quarantined  --it agrees in a check, or four are inconclusive--> trusted; the next suspicion takes twice as long
    quarantined  --it keeps failing, against two workers-->          flagged: still quarantined, and named in a warning
    flagged      --it stops failing-->                               trusted

A quarantined worker's contributions get no weight, and its samples go to the others. In a *check* it trains on a copy
of a trusted worker's lease. On the same samples, healthy workers agree far better than they otherwise do, whatever
their speed or age. So a cheap and sensitive test can pick the suspects, and a wrong pick costs a lease or two.

A healthy worker fails some checks by chance, and a faulty one nearly all, so failures are weighed against other checks.
If the loss itself is random, as in reinforcement learning, only losses are compared: one lucky rollout sets a worker's
update, and its optimizer's state, apart from the others' for many rounds.
"""

import logging
import math
from dataclasses import dataclass

from swarm.coordinator.core.ledger import LeaseRecord, Ledger, Positions
from swarm.coordinator.core.outliers import MAX_PEER_NORM, ContributionRecord, PeerComparison
from swarm.coordinator.core.roster import Roster, WorkerRecord
from swarm.coordinator.core.rules import EXTREME, OUTLIER, Rules
from swarm.coordinator.core.scheduler import LeaseScheduler

log = logging.getLogger(__name__)

MAX_FAILURES = 3  # of the same samples before the run ends, or of one worker in a row before it is removed
_ANOMALOUS_ROUNDS = 3  # a worker is first quarantined when these outnumber its normal rounds by so many
_MAX_DOUBLINGS = 4
_FAILED, _INCONCLUSIVE, _AGREED = 1, -2, -4  # what a check adds to the evidence against a worker
_EVIDENCE_TO_CLEAR, _EVIDENCE_TO_FLAG, _MAX_EVIDENCE = -8, 5, 10


@dataclass(eq=False)
class _Failure:
    positions: Positions  # those that no worker has done since
    worker: WorkerRecord
    attempt: int
    ratio: float | None  # to the usual size; None if the contribution was unusable


class Retries:
    def __init__(self) -> None:
        self._open: list[_Failure] = []

    def eligible(self, workers: list[WorkerRecord]) -> list[WorkerRecord]:
        """The workers with no open failure, or else all. While the former are stalled, the rest get one retry."""
        attempts = {each.worker: each.attempt for each in sorted(self._open, key=lambda failure: failure.attempt)}
        clear = [worker for worker in workers if worker not in attempts]
        if clear and all(worker.leases.is_stalled for worker in clear):
            return [worker for worker in workers if attempts.get(worker) == 1]
        return clear or workers

    def add(self, positions: Positions, worker: WorkerRecord, ratio: float | None = None) -> int:
        """Returns how many times some of these positions have failed."""
        attempt = 1 + max((failure.attempt for failure in self._open if failure.positions & positions), default=0)
        self._open.append(_Failure(positions, worker, attempt, ratio))
        return attempt

    def confirms(self, positions: Positions, worker: WorkerRecord) -> bool:
        """Whether an outlier at these positions repeats another worker's, or comes from the last attempt."""
        earlier = [failure for failure in self._open if failure.ratio is not None and failure.positions & positions]
        return any(failure.worker is not worker or failure.attempt > 1 for failure in earlier)

    def resolve(self, positions: Positions, worker: WorkerRecord, is_ordinary: bool) -> None:
        """`worker` has done these positions, which shows whether earlier failures there were their workers' fault."""
        for failure in [failure for failure in self._open if failure.positions & positions]:
            failure.positions -= positions
            if not is_ordinary:
                failure.ratio = OUTLIER  # the samples really are like that
            if not failure.positions:
                self._open.remove(failure)
                if failure.worker is not worker and (failure.ratio is None or failure.ratio > EXTREME):
                    failure.worker.trust.faults += 1


@dataclass(eq=False)
class _Check:
    original: LeaseRecord
    copy: LeaseRecord
    reference: ContributionRecord | None = None  # the trusted worker's
    answer: ContributionRecord | None = None  # the suspect's


class Quarantine:
    def __init__(self, rules: Rules, ledger: Ledger, roster: Roster, scheduler: LeaseScheduler) -> None:
        self._policy, self._ledger, self._roster, self._scheduler = rules.policy, ledger, roster, scheduler
        self._comparison = PeerComparison(by_loss_only=rules.random_loss)
        self._checks: dict[WorkerRecord, _Check] = {}

    def review(self, merged: list[ContributionRecord]) -> None:
        """Takes a closing round. Extreme contributions are left out, since they already count as faults."""
        records = [r for r in merged if r.header.count and not r.is_extreme and r.worker.peer is not None]
        too_large = {r.worker: r for r in records if r.norm_ratio > self._policy.suspicious_norm}
        position, round_samples = len(self._ledger.committed), self._scheduler.round_length.longest_samples
        for record, anomaly in zip(records, self._comparison.add_round(records, position, round_samples), strict=True):
            worker, trust = record.worker, record.worker.trust
            if not anomaly and worker in too_large:
                anomaly = too_large[worker].describe_size()
            trust.anomalous_rounds = max(0, trust.anomalous_rounds + (1 if anomaly else -1))
            enough = _ANOMALOUS_ROUNDS * 2 ** min(trust.times_cleared, _MAX_DOUBLINGS)
            if anomaly and trust.anomalous_rounds >= enough and self._leaves_a_majority(worker):
                log.debug("quarantined %s: %s", worker.name, anomaly)
                trust.suspicion, trust.anomalous_rounds = anomaly, 0
                self._scheduler.revoke(worker)
        for check in list(self._checks.values()):
            check.reference = next((each for each in records if each.lease is check.original), check.reference)
            if check.answer and check.reference:
                self._conclude(check.answer, check.reference)

    def start_checks(self, now: float) -> None:
        suspects = [worker for worker in self._roster.caught_up() if worker.trust.quarantined]
        self._checks = {worker: check for worker, check in self._checks.items() if worker in suspects}
        trusted = self._roster.trusted() if suspects else []
        for worker in suspects:
            # Either of two workers that disagree may be the faulty one, so flagging takes a second reference worker.
            trust = worker.trust
            references = [other for other in trusted if trust.flagged or trust.contradicted_by != {other.name}]
            if not references and not trust.flagged:
                trust.end_quarantine()
            elif not worker.leases and not self._awaits_reference(worker):
                # Copy the lease of the worker that is nearest in speed, so that both finish together.
                speed = worker.speed.samples_per_s or 1.0
                references.sort(key=lambda other: abs(math.log((other.speed.samples_per_s or 1.0) / speed)))
                if original := next((other.leases.due for other in references if other.leases.due), None):
                    self._checks[worker] = _Check(original, self._scheduler.assign_copy(worker, original, now))

    def on_contribution(self, record: ContributionRecord) -> None:
        check = self._checks.get(record.worker)
        if check and check.copy is record.lease:
            check.answer = record
            if check.reference:
                self._conclude(record, check.reference)

    def _leaves_a_majority(self, worker: WorkerRecord) -> bool:
        trusted = self._roster.trusted()
        return worker in trusted and 2 * (len(trusted) - 1) > len(self._roster.caught_up())

    def _awaits_reference(self, worker: WorkerRecord) -> bool:
        check = self._checks.get(worker)
        if check is None or check.answer is None:
            return False
        state, positions = check.original.state, check.original.positions
        return state == "held" or (state == "accepted" and bool(positions & self._ledger.accepted))

    def _conclude(self, answer: ContributionRecord, reference: ContributionRecord) -> None:
        worker, trust = answer.worker, answer.worker.trust
        del self._checks[worker]
        if answer.direction is not None and reference.direction is not None:
            answer.agreement = float(answer.direction @ reference.direction)
        trust.observe(answer.header.loss, answer.agreement)
        agrees = (answer.agreement or 0.0) > self._comparison.cosine_tolerance(deviations=1)
        if fault := self._fault(answer, reference):
            trust.suspicion = fault
            trust.contradicted_by.add(reference.worker.name)
        outcome = _FAILED if fault else _AGREED if agrees else _INCONCLUSIVE
        trust.evidence = min(_MAX_EVIDENCE, trust.evidence + outcome)
        if trust.flagged:
            if trust.evidence <= 0:
                log.warning("%s is no longer far from the other workers, and its work counts again", worker.name)
                trust.end_quarantine()
        elif trust.evidence >= _EVIDENCE_TO_FLAG and len(trust.contradicted_by) > 1:
            trust.flagged, trust.evidence = True, _MAX_EVIDENCE
            log.warning("%s", worker.flagged_warning())
        elif outcome == _AGREED or trust.evidence <= _EVIDENCE_TO_CLEAR:
            trust.end_quarantine()
            trust.times_cleared += 1

    def _fault(self, answer: ContributionRecord, reference: ContributionRecord) -> str | None:
        other = f"that of {reference.worker.name} on the same samples"
        loss, their_loss, cosine = answer.header.loss, reference.header.loss, answer.agreement or 0.0
        is_alike = answer.worker.quantize == reference.worker.quantize
        if is_alike and abs(loss - their_loss) > self._comparison.loss_tolerance(reference, their_loss, deviations=3):
            return f"its loss is {loss:.3g}, and {other} is {their_loss:.3g}"
        if self._comparison.by_loss_only:
            return None
        noise = self._comparison.cosine_tolerance(deviations=2)
        if cosine < -noise:
            return f"its update opposes {other} (cosine {cosine:.2f})"
        usual = self._comparison.cosine_on_other_samples(reference)
        if cosine < noise < usual / 2 and MAX_PEER_NORM * answer.norm > reference.norm:
            return f"its update is unrelated to {other} (cosine {cosine:.2f})"
        if answer.norm > MAX_PEER_NORM * reference.norm > 0:
            return f"its update is {answer.norm / reference.norm:.3g} times as large as {other}"
        return None
