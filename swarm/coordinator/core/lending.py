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
from swarm.coordinator.core.shares import apportion, plan_round, typical_cost
from swarm.coordinator.core.signals import Action, Send
from swarm.coordinator.core.tempo import Tempo

log = logging.getLogger(__name__)

_OVERDUE_FACTOR = 3.0
_OVERDUE_SLACK_S = 1.0
_UNMEASURED_S = 3.0  # what a lease is expected to take before any has been timed, if another worker is idle
_BUDGET_FACTOR = 2.0
_BUDGET_SLACK_S = 0.25
_SAMPLED_RATES = 32  # steps of a long lease, for its mean learning rate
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
            due_by = now - _OVERDUE_SLACK_S
            working = [each for each in trusted if not is_stalled(each) or each.busy_since + each.turnaround_s > due_by]
            working.sort(key=lambda member: member.lent_at)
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
        typical = typical_cost(members, self._rules.batch_size)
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
        rules, plan = self._rules, plan_round(self._rules, working, self.tempo.steps, now)
        takers = [member for member in working if plan.shares[member] and self._has_room(member)]
        wanted = [plan.shares[member] for member in takers]
        if not takers:
            return False
        fraction = min(1.0, available / sum(wanted))  # below 1 at the end of the run, and for leftovers
        if fraction < 1:
            wanted = apportion(available, wanted, [False] * len(wanted))
        budget_s = _BUDGET_FACTOR * plan.seconds + _BUDGET_SLACK_S if plan.seconds and len(working) > 1 else None
        step = (self._ledger.total - len(self._ledger.free)) // rules.batch_size
        steps = math.ceil(self.tempo.steps * fraction)
        scheduled = statistics.fmean(map(rules.schedule, range(step, step + steps, 1 + steps // _SAMPLED_RATES)))
        for member, samples in zip(takers, wanted, strict=True):
            if samples:
                positions, fewer_steps = self._ledger.free.first(samples), plan.fewer_steps(member, samples, steps)
                lease = Lease(next(self._ids), positions.ranges, step, steps, budget_s, plan.rate, fewer_steps)
                loan = self._ledger.lend(lease, member.name, steps * rules.batch_size, plan.rate * scheduled)
                self._issue(member, loan, now)
        return True

    def _issue(self, member: Member, loan: Loan, now: float) -> None:
        assert member.peer is not None
        if not member.loans:
            member.busy_since = member.training_since = now
        member.loans.append(loan)
        member.lent_at = now
        self._out.append(Send(member.peer, loan.lease))

    def _has_room(self, member: Member) -> bool:
        return len(member.loans) < self._rules.leases_per_worker and not is_stalled(member)
