"""Telling a broken worker from a bad sample."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from swarm.coordinator.core.lending import is_stalled
from swarm.coordinator.core.positions import Positions
from swarm.coordinator.core.roster import Member

CLIP = 2.0  # times the recent median for like work: a delta is scaled down to this
OUTSIZED = 10.0
GROSS = 1000.0
MAX_STRIKES = 3
_REMEMBERED = 32
_LEAST_RATE = 1e-3  # of the peak; a schedule may end at 0


class Work(NamedTuple):
    """What went into a contribution."""

    samples: int
    steps: float = 1.0
    rate: float = 1.0

    def times(self, other: "Work") -> float:
        """The most by which a sound worker's norm for this work exceeds its norm for the `other`.

        Steps add up like a random walk at the least, and in a straight line at the most. A smaller batch has more noise
        in its gradient, which Adam does not pass on, and a larger one makes Adam's steps more alike.
        """
        steps = self.steps / other.steps
        batch = self.samples / other.samples / steps
        rate = max(self.rate, _LEAST_RATE) / max(other.rate, _LEAST_RATE)
        return float(rate * max(steps, steps**0.5) * max(batch**0.25, batch**-0.5))


class Yardstick:
    """The recent median of something that contributions claim, weighted by their samples."""

    def __init__(self, grows_with_work: bool = False) -> None:
        self._recent: deque[tuple[float, Work]] = deque(maxlen=_REMEMBERED)
        self._grows_with_work = grows_with_work

    def __bool__(self) -> bool:
        return bool(self._recent)

    def usual(self, work: Work, peers: Iterable[tuple[float, Work]]) -> float:
        """For work like this. Until something has been noted, the `peers` in the round stand in for history."""
        known = sorted(
            (value * (work.times(other) if self._grows_with_work else 1), other.samples)
            for value, other in self._recent or peers
            if value > 0
        )
        half = sum(samples for _, samples in known) / 2
        for median, samples in known:
            half -= samples
            if half <= 0:
                return median
        return 0.0

    def note(self, value: float, work: Work, excess: float) -> None:
        """An outsized value moves the median only gradually, and a gross one not at all."""
        if value > 0 and excess <= GROSS:
            self._recent.append((value if excess <= OUTSIZED else 2 * value / excess, work))

    def clear(self) -> None:
        self._recent.clear()


@dataclass(eq=False)
class _Strike:
    positions: Positions  # those not yet done by anybody
    worker: Member
    number: int
    excess: float | None  # None if the result was not just large but unusable


class Strikes:
    """Positions whose result was refused. Another worker tries them, which shows whose fault it was."""

    def __init__(self) -> None:
        self._open: list[_Strike] = []

    def trusted(self, members: list[Member]) -> list[Member]:
        """Those without an open strike, or else everybody. While the former are stuck, the rest get one retry."""
        numbers = {strike.worker: strike.number for strike in sorted(self._open, key=lambda strike: strike.number)}
        clear = [member for member in members if member not in numbers]
        if clear and all(map(is_stalled, clear)):
            return [member for member in members if numbers.get(member) == 1]
        return clear or members

    def add(self, positions: Positions, worker: Member, excess: float | None = None) -> int:
        """Returns how many times some of these positions have been refused."""
        number = 1 + max((strike.number for strike in self._open if strike.positions & positions), default=0)
        self._open.append(_Strike(positions, worker, number, excess))
        return number

    def confirms(self, positions: Positions, worker: Member) -> bool:
        """Whether an outsized result here is a second opinion, or the last one to be had."""
        earlier = [strike for strike in self._open if strike.excess is not None and strike.positions & positions]
        return any(strike.worker is not worker or strike.number > 1 for strike in earlier)

    def settle(self, positions: Positions, worker: Member, ordinary: bool) -> list[Member]:
        """`worker` has done these positions. Returns the workers whose strikes prove to be their own fault."""
        guilty = []
        for strike in [strike for strike in self._open if strike.positions & positions]:
            strike.positions -= positions
            if not ordinary:
                strike.excess = OUTSIZED  # the samples really are like that
            if not strike.positions:
                self._open.remove(strike)
                if strike.worker is not worker and (strike.excess is None or strike.excess > GROSS):
                    guilty.append(strike.worker)
        return guilty
