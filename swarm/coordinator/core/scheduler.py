"""Which worker gets which positions, when they are taken back, and how many steps a round has.

In delta mode, a worker trains on its next lease while its contribution goes up and the commit comes down. It never
waits if that exchange is shorter than a lease, so `--local-steps auto` makes rounds long enough to hide it. The time
that a contribution waits for the others is not counted: it grows with the round, and would lengthen rounds without end.

A few small workers may be left to wait for their links. But rounds are never so short that their work is too stale to
be used, or that commits come faster than they can download them.
"""

import dataclasses
import itertools
import logging
import math
import statistics
from collections import deque
from collections.abc import Iterator

from msgspec.structs import replace

from swarm.bus.messages import Lease, Void
from swarm.coordinator.core.events import Action
from swarm.coordinator.core.ledger import LeaseRecord, Ledger, Positions
from swarm.coordinator.core.roster import Roster, WorkerRecord
from swarm.coordinator.core.rules import Rules
from swarm.coordinator.core.shares import apportion, plan_round, typical_cost

log = logging.getLogger(__name__)

_OVERDUE_FACTOR, _OVERDUE_SLACK_S = 3.0, 1.0
_BUDGET_FACTOR, _BUDGET_SLACK_S = 2.0, 0.25
_UNMEASURED_S = 3.0  # what a lease is expected to take before any has been timed, if another worker is idle
_LR_SAMPLES = 32  # the steps of a long lease that its mean learning rate is taken over
_IDLE_SPEEDUP = 1.01  # assumed for each round without a share, so that one bad measurement starves no worker

MIN_ROUNDS = 20  # a run needs this many for its codecs to send what the workers have learned
_MAX_STEPS = 500
_HEADROOM = 1.5  # for jitter, the leases' own bytes, and workers that are out of phase
_MAY_WAIT = 0.1  # workers with this fraction of the throughput may wait for their links rather than lengthen rounds
_LEASE_EXCHANGES = 2.5  # a lease waits out the previous lease's exchange and then its own, plus a quarter for jitter
_SHRINK = 0.8  # rounds shorten by at most this factor each, but grow at once
_IN_FLIGHT = 4  # rounds whose leases may still be out
_LOGGED_CHANGE = 1.5
_NOTICEABLE_S = 0.5


class LeaseScheduler:
    def __init__(self, rules: Rules, ledger: Ledger, roster: Roster, incarnation: int, out: list[Action]) -> None:
        self._rules, self._ledger, self._roster, self._out = rules, ledger, roster, out
        self.round_length = RoundLength(rules)
        self.ids = itertools.count((incarnation << 32) + 1)

    def assign(self, workers: list[WorkerRecord], now: float) -> None:
        """Give a lease to each of these workers that has room for one."""
        while (free := self._assignable()) and any(map(self._has_room, workers)):
            # A worker that has only just lost a lease to a rival will be back at once, so its share is kept for it.
            working = [
                worker
                for worker in sorted(workers, key=lambda worker: worker.leases.assigned_at)
                if not worker.leases.is_stalled
                or worker.leases.busy_since + worker.leases.turnaround_s > now - _OVERDUE_SLACK_S
            ]
            if not working or not self._assign_round(working, len(free), now):
                return

    def assign_copy(self, worker: WorkerRecord, original: LeaseRecord, now: float) -> LeaseRecord:
        """A lease of the same samples and steps, for a check. It is void from the start, so no round waits for it."""
        message = replace(original.message, id=next(self.ids), budget_s=None)
        copy = dataclasses.replace(original, message=message, owner=worker.name, state="void")
        self._issue(worker, copy, now)
        return copy

    def revoke(self, worker: WorkerRecord) -> None:
        """Take back the leases that a worker has not answered yet."""
        for lease in worker.leases:
            if lease.state in ("held", "expired"):
                self._ledger.void(lease)
                self._out += worker.send(Void(lease.id))

    def expire_overdue(self, now: float) -> None:
        workers = self._roster.caught_up()
        typical = typical_cost(workers, self._rules.batch_size)
        for worker in workers:
            lease, cost = worker.leases.due, worker.speed.cost or typical
            if lease is None or (cost is None and all(other.leases for other in workers)):
                continue
            expected_s = cost.seconds(len(lease.positions), lease.steps) if cost else _UNMEASURED_S
            usual_s = max(expected_s + worker.round_trip_s, worker.leases.turnaround_s, worker.exchanges.median_s)
            allowed_s = _OVERDUE_FACTOR * usual_s + _OVERDUE_SLACK_S
            if now - worker.leases.busy_since > allowed_s:
                log.debug("%s is overdue after %.1f s; its samples go to others", worker.name, allowed_s)
                worker.speed.scale_cost(2)
                self.expire(worker)

    def expire(self, worker: WorkerRecord) -> None:
        for lease in worker.leases:
            self._ledger.expire(lease)

    def close_all(self, worker: WorkerRecord, keep: tuple[int, ...] = ()) -> None:
        """End the worker's unanswered leases, except those in `keep` whose positions no other worker has taken."""
        for lease in list(worker.leases):
            if lease.state != "accepted" and not (lease.id in keep and self._ledger.renew(lease)):
                self.close(worker, lease)

    def close(self, worker: WorkerRecord, lease: LeaseRecord) -> None:
        self._ledger.void(lease)
        worker.leases.remove(lease)

    def after_commit(self, contributors: set[WorkerRecord], samples: int) -> None:
        for worker in self._roster.caught_up():
            if worker not in contributors and not worker.leases:
                worker.speed.scale_cost(1 / _IDLE_SPEEDUP)
        if self._rules.policy.overlaps:
            self.round_length.adapt([each for each in self._roster.connected() if not each.trust.quarantined], samples)

    def _assignable(self) -> Positions:
        if self._rules.policy.lockstep:
            return self._ledger.free & self._ledger.remaining.first(self._rules.batch_size)
        return self._ledger.free

    def _assign_round(self, working: list[WorkerRecord], available: int, now: float) -> bool:
        """Cut one round into shares, and assign those whose worker has room. Returns whether any worker had."""
        rules, plan = self._rules, plan_round(self._rules, working, self.round_length.steps, now)
        takers = [worker for worker in working if plan.shares[worker] and self._has_room(worker)]
        if not takers:
            return False
        wanted = [plan.shares[worker] for worker in takers]
        fraction = min(1.0, available / sum(wanted))  # below 1 at the end of the run, and for leftovers
        if fraction < 1:
            wanted = apportion(available, wanted, [False] * len(wanted))
        budget_s = _BUDGET_FACTOR * plan.seconds + _BUDGET_SLACK_S if plan.seconds and len(working) > 1 else None
        step = (self._ledger.total - len(self._ledger.free)) // rules.batch_size
        steps = math.ceil(self.round_length.steps * fraction)
        scheduled = statistics.fmean(map(rules.schedule, range(step, step + steps, 1 + steps // _LR_SAMPLES)))
        for worker, samples in zip(takers, wanted, strict=True):
            if samples:
                positions, fewer_steps = self._ledger.free.first(samples), plan.fewer_steps(worker, samples, steps)
                message = Lease(next(self.ids), positions.ranges, step, steps, budget_s, plan.lr_scale, fewer_steps)
                lease = self._ledger.assign(message, worker.name, steps * rules.batch_size, plan.lr_scale * scheduled)
                self._issue(worker, lease, now)
        return True

    def _issue(self, worker: WorkerRecord, lease: LeaseRecord, now: float) -> None:
        if not worker.leases:
            worker.leases.busy_since = worker.leases.training_since = now
        worker.leases.append(lease)
        worker.leases.assigned_at = now
        self._out += worker.send(lease.message)

    def _has_room(self, worker: WorkerRecord) -> bool:
        return len(worker.leases) < self._rules.policy.leases_per_worker and not worker.leases.is_stalled


class RoundLength:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self.steps = self._logged_steps = rules.policy.min_steps
        self._max_steps = max(self.steps, min(_MAX_STEPS, rules.total_samples // rules.batch_size // MIN_ROUNDS))
        self._recent = deque([self.steps], maxlen=_IN_FLIGHT)
        self._committed = 0  # samples of the current round; under a quorum, a commit is only a part of a round
        self._own_batch = 0.0  # the sum of the own loops' batch sizes, below which no round of theirs can be
        self._has_warned = False

    @property
    def longest_samples(self) -> int:
        """The longest recent round. Staleness is measured in these, so that shortening rounds makes nothing stale."""
        return max(max(self._recent) * self._rules.batch_size, round(self._own_batch))

    def adapt(self, workers: list[WorkerRecord], samples: int) -> None:
        """`samples` have been committed. `workers` are those who train, and those who are catching up."""
        self._committed += samples
        # Own loops choose their batch sizes, which may add up to more than the run's. They still take their steps.
        self._own_batch = sum(worker.own_batch for worker in workers)
        shortest = round(self._rules.local_steps * max(1.0, self._own_batch / self._rules.batch_size))
        if self._rules.auto_steps:
            self.steps = self._recent[-1] = max(self.steps, min(shortest, self._max_steps))
        if not (needs := list(self._needs(workers))):
            return
        round_s, exchange_s, name = max(needs)
        samples_per_s = sum(worker.speed.samples_per_s or 0.0 for worker in workers if worker.state != "pending")
        steps_per_s = samples_per_s / self._rules.batch_size
        needed = max(self._rules.local_steps, math.ceil(round_s * steps_per_s))
        if self._rules.auto_steps:
            if self._committed >= self.steps * self._rules.batch_size:
                self._committed, self.steps = 0, int(_SHRINK * self.steps)
                self._recent.append(self.steps)
            self.steps = self._recent[-1] = max(min(max(needed, shortest), self._max_steps), self.steps)
            if not 1 / _LOGGED_CHANGE < self.steps / self._logged_steps < _LOGGED_CHANGE:
                self._logged_steps = self.steps
                log.info("rounds have %d steps now; an exchange with %s takes %.2f s", self.steps, name, exchange_s)
        if needed > 2 * self.steps and exchange_s > _NOTICEABLE_S and not self._has_warned:
            self._has_warned = True
            log.warning(
                "workers wait for the network: an exchange with %s takes %.1f s, and %d steps %.1f s; %s",
                *(name, exchange_s, self.steps, self.steps / steps_per_s),
                "--local-steps auto would lengthen the rounds"
                if self._max_steps > self.steps
                else "longer rounds would cost this run too much loss, but sparser codecs would shorten the exchange",
            )

    def _needs(self, workers: list[WorkerRecord]) -> Iterator[tuple[float, float, str]]:
        """Yields the shortest round that suits a worker, the exchange or download that demands it, and the name."""
        spare = _MAY_WAIT * sum(worker.speed.samples_per_s or 0.0 for worker in workers if worker.exchanges.recent_s)
        never_stale = min(_HEADROOM, _LEASE_EXCHANGES / max(1, self._rules.max_staleness))
        for worker in sorted(workers, key=lambda each: each.exchanges.median_s, reverse=True):
            exchange_s = worker.exchanges.median_s
            spare -= worker.speed.samples_per_s or 0.0
            if exchange_s and (spare < 0 or worker.exchanges.has_been_late):
                yield (_HEADROOM if spare < 0 else never_stale) * exchange_s, exchange_s, worker.name
            if download_s := worker.exchanges.median_download_s:
                if exchange_s and not worker.exchanges.behind_at:  # the exchange is newer, and includes a download
                    download_s = min(download_s, exchange_s)
                yield _HEADROOM * download_s, download_s, worker.name
