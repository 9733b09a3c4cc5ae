"""Where every sample position stands. The ledger is what credits each position exactly once.

Invariant: `committed`, `accepted`, `free` and the positions of the held leases never overlap, and cover the run.

    lease      becomes    when                                         its positions
    held       expired    it is overdue, or its worker disconnects     are free again
    expired    held       its worker is back before anyone took them   are taken from free
    held       accepted   its contribution comes                       the finished part is accepted, the rest free
    expired    accepted   its contribution comes, and is the first     likewise; rival leases become void
    any open   void       a rival's contribution came first            are free, except those that the rival finished
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, Self

from swarm.bus.messages import Lease, Ranges


@dataclass(frozen=True, slots=True)
class Positions:
    """A set of sample positions."""

    ranges: Ranges = ()  # half open, ascending, never empty and never touching

    @classmethod
    def of(cls, ranges: Iterable[tuple[int, int]]) -> Self:
        merged: list[tuple[int, int]] = []
        for start, stop in sorted(ranges):
            if merged and start <= merged[-1][1]:
                merged[-1] = (merged[-1][0], max(stop, merged[-1][1]))
            elif start < stop:
                merged.append((start, stop))
        return cls(tuple(merged))

    def __bool__(self) -> bool:
        return bool(self.ranges)

    def __len__(self) -> int:
        return sum(stop - start for start, stop in self.ranges)

    def __iter__(self) -> Iterator[int]:
        return (position for start, stop in self.ranges for position in range(start, stop))

    def __str__(self) -> str:
        return ", ".join(f"{start} to {stop - 1}" for start, stop in self.ranges)

    def __or__(self, other: "Positions") -> "Positions":
        return Positions.of(self.ranges + other.ranges)

    def __and__(self, other: "Positions") -> "Positions":
        return self - (self - other)

    def __sub__(self, other: "Positions") -> "Positions":
        kept, holes, index = [], other.ranges, 0
        for start, stop in self.ranges:
            while index < len(holes) and holes[index][0] < stop:
                hole_start, hole_stop = holes[index]
                if hole_start > start:
                    kept.append((start, hole_start))
                start = max(start, hole_stop)
                if hole_stop > stop:
                    break  # it may reach into the next range too
                index += 1
            if start < stop:
                kept.append((start, stop))
        return Positions(tuple(kept))

    def first(self, count: int) -> "Positions":
        kept = []
        for start, stop in self.ranges:
            if count <= 0:
                break
            kept.append((start, min(stop, start + count)))
            count -= stop - start
        return Positions(tuple(kept))


@dataclass(eq=False, slots=True)
class LeaseRecord:
    """The coordinator's record of a lease. It stays until the worker answers, so a stuck worker gets no more."""

    message: Lease
    owner: str
    positions: Positions  # once the lease is accepted, only the finished ones
    round_size: float  # the samples of the whole round that it is a share of
    base: int  # the run's committed samples when it was assigned
    lr: float  # the mean learning rate of its steps, as a fraction of the peak
    state: Literal["held", "expired", "void", "accepted"] = "held"

    @property
    def batch(self) -> float:
        return self.message.samples / self.message.optimizer_steps

    @property
    def id(self) -> int:
        return self.message.id

    @property
    def steps(self) -> float:
        return len(self.positions) / self.batch


class LeaseQueue(list[LeaseRecord]):
    """One worker's leases, oldest first."""

    assigned_at = 0.0  # when it got the newest
    busy_since = 0.0  # when it could begin on the lease that is due next
    training_since = 0.0  # earlier than that in delta mode, where it does not wait for the commit
    turnaround_s = 0.0  # a moving average of the time from `busy_since` to its answer

    @property
    def due(self) -> LeaseRecord | None:
        """The lease whose contribution is due next. None while the worker is waiting for the coordinator."""
        return self[0] if self and self[0].state == "held" else None

    @property
    def is_stalled(self) -> bool:
        return any(lease.state in ("expired", "void") for lease in self)

    def unanswered(self, lease_id: int) -> LeaseRecord | None:
        return next((lease for lease in self if lease.id == lease_id and lease.state != "accepted"), None)


class Ledger:
    def __init__(self, total: int, committed: Positions) -> None:
        self.total, self.committed, self.accepted = total, committed, Positions()
        self.free = self.remaining
        self._open: dict[LeaseRecord, None] = {}  # held or expired; a dict keeps the order the same on every replay
        self._expired: dict[LeaseRecord, None] = {}

    @property
    def remaining(self) -> Positions:
        return Positions.of([(0, self.total)]) - self.committed

    def assign(self, message: Lease, owner: str, round_size: float, lr: float) -> LeaseRecord:
        lease = LeaseRecord(message, owner, Positions(message.positions), round_size, len(self.committed), lr)
        self.free -= lease.positions
        self._open[lease] = None
        return lease

    def expire(self, lease: LeaseRecord) -> None:
        if lease.state == "held":
            lease.state = "expired"
            self.free |= lease.positions
            self._expired[lease] = None

    def renew(self, lease: LeaseRecord) -> bool:
        """Returns whether the lease is held now."""
        if lease.state == "expired" and not lease.positions - self.free:
            lease.state = "held"
            self.free -= lease.positions
            del self._expired[lease]
        return lease.state == "held"

    def void(self, lease: LeaseRecord) -> None:
        if lease in self._open:
            self.expire(lease)
            lease.state = "void"
            del self._open[lease], self._expired[lease]

    def accept(self, lease: LeaseRecord, samples: int) -> list[LeaseRecord]:
        """Credit the first `samples` of an open lease to the round. Returns the leases that this makes void."""
        finished = lease.positions.first(samples)
        candidates = self._expired if lease.state == "held" else self._open
        rivals = [other for other in candidates if other is not lease and other.positions & finished]
        for each in (lease, *rivals):
            self.void(each)
        lease.state, lease.positions = "accepted", finished
        self.free -= finished
        self.accepted |= finished
        return rivals

    def retract(self, lease: LeaseRecord) -> None:
        lease.state = "void"
        self.accepted -= lease.positions
        self.free |= lease.positions

    def commit(self) -> None:
        self.committed |= self.accepted
        self.accepted = Positions()


class QuotaLedger(Ledger):
    """For workers that bring their own data. A lease is then only a number of samples, and any positions serve for it.

    So no lease has a rival, and a contribution is credited in full, even where its last batch ran past the lease. The
    free positions are the last ones of the run, as many as are neither credited nor promised to a held lease.
    """

    def assign(self, message: Lease, owner: str, round_size: float, lr: float) -> LeaseRecord:
        lease = super().assign(message, owner, round_size, lr)
        self._count_free()
        return lease

    def expire(self, lease: LeaseRecord) -> None:
        super().expire(lease)
        self._count_free()

    def renew(self, lease: LeaseRecord) -> bool:
        if lease.state == "expired":
            lease.state = "held"
            del self._expired[lease]
            self._count_free()
        return lease.state == "held"

    def accept(self, lease: LeaseRecord, samples: int) -> list[LeaseRecord]:
        self.void(lease)
        lease.state, lease.positions = "accepted", (self.remaining - self.accepted).first(samples)
        self.accepted |= lease.positions
        self._count_free()
        return []

    def _count_free(self) -> None:
        promised = sum(len(lease.positions) for lease in self._open if lease.state == "held")
        self.free = Positions.of([(len(self.committed) + len(self.accepted) + promised, self.total)])
