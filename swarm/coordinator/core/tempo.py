"""How many steps a round has: the number that was asked for, or as many as it takes to hide the exchange.

A worker trains on its next lease while its contribution goes up and the commit comes down, so it never waits if that
takes less than a lease. The time that a contribution spends waiting for the others is no part of it: that grows with
the round, and would lengthen rounds without end.
"""

import logging
import math
import statistics
from collections import deque

from swarm.coordinator.core.roster import Member
from swarm.coordinator.core.rules import Rules

log = logging.getLogger(__name__)

MIN_ROUNDS = 20  # that a run needs for its codecs to send what the workers learnt

_HEADROOM = 1.5  # for jitter, the leases' own bytes, and workers that are out of phase
_UNHIDDEN = 0.1  # of the swarm's speed may wait for its links, so that one small worker does not set everybody's loss
_MAX_STEPS = 500
_SHRINK = 0.8  # a round; growth is at once
_IN_FLIGHT = 4  # rounds whose leases may still be out
_WORTH_SAYING = 1.5
_NOTICEABLE_S = 0.5


class Tempo:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self.steps = self._said = rules.local_steps if rules.overlaps else 1
        self._most = max(self.steps, min(_MAX_STEPS, rules.total_samples // rules.batch_size // MIN_ROUNDS))
        self._recent = deque([self.steps], maxlen=_IN_FLIGHT)
        self._committed = 0  # samples of the current round; under a quorum, a commit is only a part of one
        self._has_advised = False

    @property
    def samples(self) -> int:
        return self.steps * self._rules.batch_size

    @property
    def longest_samples(self) -> int:
        """Of the recent rounds. Lateness is measured in these, so that shorter rounds make nobody late."""
        return max(self._recent) * self._rules.batch_size

    def after_commit(self, members: list[Member], samples: int) -> None:
        self._committed += samples
        timed = [(statistics.median_low(m.exchanges_s), m.speed, m.name) for m in members if m.exchanges_s and m.speed]
        if not timed or not self._rules.overlaps:
            return
        steps_per_s = sum(member.speed or 0.0 for member in members) / self._rules.batch_size
        exchange_s, name = _slowest_that_counts(timed)
        wanted = min(self._most, max(self._rules.local_steps, math.ceil(_HEADROOM * exchange_s * steps_per_s)))
        if self._rules.auto_steps:
            self._move_toward(wanted)
            if not 1 / _WORTH_SAYING < self.steps / self._said < _WORTH_SAYING:
                self._said = self.steps
                log.info("rounds have %d steps now; an exchange with %s takes %.2f s", self.steps, name, exchange_s)
        elif wanted > 2 * self.steps and exchange_s > _NOTICEABLE_S and not self._has_advised:
            self._has_advised = True
            log.warning(
                "workers wait for the network: an exchange with %s takes %.1f s, and %d steps %.1f s; "
                "--local-steps auto would hide it",
                *(name, exchange_s, self.steps, self.steps / steps_per_s),
            )

    def _move_toward(self, wanted: int) -> None:
        if self._committed >= self.samples:
            self._committed, self.steps = 0, int(_SHRINK * self.steps)
            self._recent.append(self.steps)
        self.steps = self._recent[-1] = max(wanted, self.steps)


def _slowest_that_counts(timed: list[tuple[float, float, str]]) -> tuple[float, str]:
    slowest_first = sorted(timed, reverse=True)
    spare = _UNHIDDEN * sum(speed for _, speed, _ in timed)
    while slowest_first[0][1] <= spare:
        spare -= slowest_first.pop(0)[1]
    exchange_s, _, name = slowest_first[0]
    return exchange_s, name
