"""Who gets which positions, and when they are taken back."""

import dataclasses
import itertools
import logging
import math
import statistics

from msgspec.structs import replace

from swarm.bus.messages import Lease, Void
from swarm.coordinator.core.ledger import Ledger, Loan
from swarm.coordinator.core.positions import Positions
from swarm.coordinator.core.roster import Member, Roster
from swarm.coordinator.core.rules import Rules
from swarm.coordinator.core.shares import Division, apportion, divide
from swarm.coordinator.core.signals import Action, Send
from swarm.coordinator.core.step_cost import StepCost
from swarm.coordinator.core.tempo import Tempo

log = logging.getLogger(__name__)

_OVERDUE_FACTOR = 3.0
_OVERDUE_SLACK_S = 1.0
_UNMEASURED_S = 3.0  # what a lease is expected to take before any has been timed, if another worker is idle
_WORKERS_AT_FULL_RATE = 4
_BUDGET_FACTOR = 2.0
_BUDGET_SLACK_S = 0.25
_NEWCOMER_SHARE = 0.25  # of a typical worker's, until it is measured
_UNKNOWN_COST = StepCost(per_step_s=0.0, per_sample_s=1.0)  # everybody's, until somebody is measured
_MAX_SHIFT = 0.5  # of a share
_BENEFIT_OF_DOUBT = 1.01  # for each round without a share, so that one bad measurement starves nobody


def is_stalled(member: Member) -> bool:
    return any(loan.state in ("lapsed", "void") for loan in member.loans)


def owed(member: Member) -> Loan | None:
    """The loan whose result is due next. None while the worker is waiting for the coordinator."""
    return member.loans[0] if member.loans and member.loans[0].state == "held" else None


class Lending:
    def __init__(self, rules: Rules, ledger: Ledger, roster: Roster, incarnation: int, out: list[Action]) -> None:
        self._rules, self._ledger, self._roster, self._out = rules, ledger, roster, out
        self.tempo = Tempo(rules)
        self._ids = itertools.count((incarnation << 32) + 1)

    def lendable(self) -> Positions:
        if self._rules.lockstep:
            return self._ledger.free & self._ledger.remaining.first(self._rules.batch_size)
        return self._ledger.free

    def lend(self, trusted: list[Member], now: float) -> None:
        """Give a lease to each worker that has room for one."""
        while free := self.lendable():
            if not any(map(self._has_room, trusted)):
                return
            # One that has only just lost a lease to a rival will be back at once, so its share is kept for it.
            counted = (
                m for m in trusted if not is_stalled(m) or now - m.busy_since < m.turnaround_s + _OVERDUE_SLACK_S
            )
            working = sorted(counted, key=lambda member: member.lent_at)
            if not working or not self._lend_round(working, len(free), now):
                return

    def lend_copy(self, member: Member, original: Loan, now: float) -> Loan:
        """A lease of the same samples and steps, for a check. It is void from the start, so no round waits for it."""
        lease = replace(original.lease, id=next(self._ids), budget_s=None)
        copy = dataclasses.replace(original, lease=lease, owner=member.name, state="void")
        self._issue(member, copy, now)
        return copy

    def recall(self, member: Member) -> None:
        """Take back the leases that a worker has not answered yet."""
        unanswered = [loan for loan in member.loans if loan.state in ("held", "lapsed")]
        for loan in unanswered:
            self._ledger.void(loan)
        self.tell_losers(unanswered)

    def reclaim_overdue(self, now: float) -> None:
        members = self._roster.caught_up()
        typical = self._typical_cost(members)
        for member in members:
            loan, cost = owed(member), member.timing.cost or typical
            if loan is None or (cost is None and all(other.loans for other in members)):
                continue
            expected_s = cost.seconds(len(loan.positions), loan.steps) if cost else _UNMEASURED_S
            usual_s = max(expected_s + member.round_trip_s, member.turnaround_s, member.usual_exchange_s)
            allowed_s = _OVERDUE_FACTOR * usual_s + _OVERDUE_SLACK_S
            if now - member.busy_since > allowed_s:
                log.debug("%s is overdue after %.1f s; its samples go to others", member.name, allowed_s)
                member.timing.suppose_slower(2)
                self.lapse(member)

    def lapse(self, member: Member) -> None:
        for loan in member.loans:
            self._ledger.lapse(loan)

    def keep_only(self, member: Member, ids: tuple[int, ...]) -> None:
        """End the member's open loans, but for those that it names and nobody else has taken."""
        for loan in list(member.loans):
            if loan.state != "accepted" and not (loan.id in ids and self._ledger.renew(loan)):
                self.close(member, loan)

    def close(self, member: Member, loan: Loan) -> None:
        self._ledger.void(loan)
        member.loans.remove(loan)

    def tell_losers(self, loans: list[Loan]) -> None:
        for loan in loans:
            member = self._roster.named(loan.owner)
            if member and member.peer is not None and member.synced:
                self._out.append(Send(member.peer, Void(loan.id)))

    def doubt_idleness(self, contributors: list[Member]) -> None:
        for member in set(self._roster.caught_up()).difference(contributors):
            if not member.loans:
                member.timing.suppose_slower(1 / _BENEFIT_OF_DOUBT)

    def _lend_round(self, working: list[Member], available: int, now: float) -> bool:
        """Cut one round into shares, and lend those whose worker has room. Returns whether any had."""
        rules, typical = self._rules, self._typical_cost(working)
        costs = [member.timing.cost or typical or _UNKNOWN_COST for member in working]
        division = divide(rules.batch_size, costs, rules.lockstep)
        weights = division.samples
        if typical:
            pairs = zip(working, weights, strict=True)
            weights = [self._while_measuring(member, samples, division) for member, samples in pairs]
        stretch = rules.batch_size / sum(weights)  # the others make up for the newcomers' small shares
        round_s = self.tempo.steps * division.step_s * stretch
        rate = _shared_rate(weights, rules.batch_size) if rules.shares_rate else 1.0
        if rules.overlaps and rules.quorum is None and typical:
            weights = _in_phase(working, weights, round_s, now)
        shares = apportion(self.tempo.samples, weights, [rules.overlaps or m.timing.measurements < 2 for m in working])
        takers = [i for i, member in enumerate(working) if shares[i] and self._has_room(member)]
        wanted = [shares[i] for i in takers]
        if not takers:
            return False
        fraction = min(1.0, available / sum(wanted))  # below 1 at the end of the run, and for leftovers
        if fraction < 1:
            wanted = apportion(available, wanted, [False] * len(wanted))
        budget_s = _BUDGET_FACTOR * round_s + _BUDGET_SLACK_S if typical and len(working) > 1 else None
        step, steps = self._next_step(), math.ceil(self.tempo.steps * fraction)
        mean_rate = rate * statistics.fmean(map(rules.schedule, range(step, step + steps)))
        for member, samples in zip((working[i] for i in takers), wanted, strict=True):
            if samples:
                # A newcomer is timed at the full batch. At a small one, a GPU would look like a slow CPU.
                least_batch = min(
                    division.largest_batch, member.timing.cost.break_even if member.timing.cost else math.inf
                )
                its_steps = max(1, round(samples / max(1.0, least_batch)))
                positions, fewer_steps = (
                    self._ledger.free.first(samples).ranges,
                    its_steps if its_steps < steps else None,
                )
                lease = Lease(next(self._ids), positions, step, steps, budget_s, rate, fewer_steps)
                loan = self._ledger.lend(lease, member.name, steps * rules.batch_size)
                loan.rate = mean_rate
                self._issue(member, loan, now)
        return True

    def _while_measuring(self, member: Member, samples: float, division: Division) -> float:
        """A worker's samples in a step, changed while it is not known what part of its time is fixed."""
        cost, timed_at = member.timing.cost, member.timing.untested_batch
        if cost is None:
            return samples * _NEWCOMER_SHARE
        if timed_at and self._rules.overlaps and samples < cost.break_even:  # no more steps than fit if all of it is
            return min(samples, cost.break_even * division.step_s / cost.seconds(timed_at))
        if timed_at and not self._rules.overlaps and 2 * timed_at <= division.largest_batch:
            kept_pace = cost.seconds(timed_at) <= _BUDGET_FACTOR * division.step_s
            return max(samples, 2 * timed_at + 0.5) if kept_pace else samples  # only a larger share can show it
        return samples

    def _issue(self, member: Member, loan: Loan, now: float) -> None:
        assert member.peer is not None
        if not member.loans:
            member.busy_since = member.training_since = now
        member.loans.append(loan)
        member.lent_at = now
        self._out.append(Send(member.peer, loan.lease))

    def _has_room(self, member: Member) -> bool:
        return len(member.loans) < self._rules.leases_per_worker and not is_stalled(member)

    def _next_step(self) -> int:
        return (self._ledger.total - len(self._ledger.free)) // self._rules.batch_size

    def _typical_cost(self, members: list[Member]) -> StepCost | None:
        costs = [member.timing.cost for member in members if member.timing.cost]
        costs.sort(key=lambda cost: cost.seconds(self._rules.batch_size / len(members)))
        return costs[len(costs) // 2] if costs else None


def _shared_rate(speeds: list[float], batch_size: int) -> float:
    """Adam's rate goes with the root of its batch, but a few workers keep it whole: too low costs the most."""
    workers = sum(speeds) ** 2 / sum(speed**2 for speed in speeds)
    return min(1.0, math.sqrt(_WORKERS_AT_FULL_RATE / min(workers, batch_size)))


def _in_phase(members: list[Member], weights: list[float], round_s: float, now: float) -> list[float]:
    """Shares by speed alone would keep a worker that has fallen behind there for good, with every commit waiting."""
    backlogs = {}
    for member in members:
        if cost := member.timing.cost:
            held_s = sum(cost.seconds(len(loan.positions), loan.steps) for loan in member.loans if loan.state == "held")
            backlogs[member] = max(0.0, held_s - now + member.training_since)
    usual = statistics.median(backlogs.values())
    shifted = []
    for member, weight in zip(members, weights, strict=True):
        lead = min(_MAX_SHIFT, max(-_MAX_SHIFT, (usual - backlogs.get(member, usual)) / round_s))
        if lead > 0 and (cost := member.timing.cost):  # more samples hold a worker back only by the time that they take
            lead *= weight / (weight + cost.break_even)
        shifted.append(weight * (1 + lead))
    return shifted
