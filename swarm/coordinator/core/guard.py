"""Telling a broken worker from a bad sample."""

from dataclasses import dataclass

from swarm.coordinator.core.lending import is_stalled
from swarm.coordinator.core.outliers import GROSS, OUTSIZED
from swarm.coordinator.core.positions import Positions
from swarm.coordinator.core.roster import Member

MAX_STRIKES = 3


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
