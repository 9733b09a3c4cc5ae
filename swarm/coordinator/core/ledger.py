"""Where every sample position stands. This is what credits each position once.

Invariant: `committed`, `accepted`, `free` and the positions of the held loans never overlap, and cover the run.

    loan       becomes    when                                         its positions
    held       lapsed     it is overdue, or its worker disconnects     are free again
    lapsed     held       its worker is back before anyone took them   are taken from free
    held       accepted   its contribution comes                       the finished part is accepted, the rest free
    lapsed     accepted   its contribution comes, and is the first     likewise; rival loans become void
    any open   void       another result for one of them came first    the others are free
"""

from dataclasses import dataclass
from typing import Literal

from swarm.bus.messages import Lease
from swarm.coordinator.core.positions import Positions


@dataclass(eq=False, slots=True)
class Loan:
    """The coordinator's record of a lease. It stays until the worker answers, so a stuck worker gets no more."""

    lease: Lease
    owner: str
    positions: Positions  # once it is accepted, the finished ones
    round_size: float  # the samples of the whole round that it is a share of
    base: int  # committed samples when it was lent
    rate: float  # the mean learning rate of its steps, as a part of the peak
    state: Literal["held", "lapsed", "void", "accepted"] = "held"

    @property
    def batch(self) -> float:
        return self.lease.samples / self.lease.optimizer_steps

    @property
    def id(self) -> int:
        return self.lease.id

    @property
    def steps(self) -> float:
        return len(self.positions) / self.batch


class Ledger:
    def __init__(self, total: int, committed: Positions) -> None:
        self.total = total
        self.committed = committed
        self.accepted = Positions()
        self.free = self.remaining
        self._open: dict[Loan, None] = {}  # held or lapsed; a dict keeps the order the same on every replay
        self._lapsed: dict[Loan, None] = {}

    @property
    def remaining(self) -> Positions:
        return Positions.of([(0, self.total)]) - self.committed

    def lend(self, lease: Lease, owner: str, round_size: float, rate: float) -> Loan:
        loan = Loan(lease, owner, Positions(lease.positions), round_size, len(self.committed), rate)
        self.free -= loan.positions
        self._open[loan] = None
        return loan

    def lapse(self, loan: Loan) -> None:
        if loan.state == "held":
            loan.state = "lapsed"
            self.free |= loan.positions
            self._lapsed[loan] = None

    def renew(self, loan: Loan) -> bool:
        """Whether the loan is held now."""
        if loan.state == "lapsed" and not loan.positions - self.free:
            loan.state = "held"
            self.free -= loan.positions
            del self._lapsed[loan]
        return loan.state == "held"

    def void(self, loan: Loan) -> None:
        if loan in self._open:
            self.lapse(loan)
            loan.state = "void"
            del self._open[loan], self._lapsed[loan]

    def accept(self, loan: Loan, samples: int) -> list[Loan]:
        """Credit the first `samples` of an open loan to the round. Returns the loans that this makes void."""
        finished = loan.positions.first(samples)
        candidates = self._lapsed if loan.state == "held" else self._open
        rivals = [other for other in candidates if other is not loan and other.positions & finished]
        for each in (loan, *rivals):
            self.void(each)
        loan.state, loan.positions = "accepted", finished
        self.free -= finished
        self.accepted |= finished
        return rivals

    def retract(self, loan: Loan) -> None:
        loan.state = "void"
        self.accepted -= loan.positions
        self.free |= loan.positions

    def commit(self) -> None:
        self.committed |= self.accepted
        self.accepted = Positions()
