"""How many steps a round has: the number that was asked for, or as many as it takes to hide the exchange.

A worker trains on its next lease while its contribution goes up and the commit comes down, so it never waits if that
takes less than a lease. The time that a contribution spends waiting for the others is no part of it: that grows with
the round, and would lengthen rounds without end.

A few small workers may be left to wait for their links, but rounds are never so short that their work comes too late to
be used, or that commits come faster than they can download them.
"""

import logging
import math
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from swarm.coordinator.core.roster import Member
from swarm.coordinator.core.rules import Rules

log = logging.getLogger(__name__)

MIN_ROUNDS = 20  # that a run needs for its codecs to send what the workers learnt

_HEADROOM = 1.5  # for jitter, the leases' own bytes, and workers that are out of phase
_UNHIDDEN = 0.1  # of the swarm's speed may wait for its links, so that one small worker does not set everybody's loss
_LEASE_EXCHANGES = 2.5  # a lease waits out the previous one's exchange and then its own; and a quarter for jitter
_MAX_STEPS = 500
_SHRINK = 0.8  # a round; growth is at once
_IN_FLIGHT = 4  # rounds whose leases may still be out
_WORTH_SAYING = 1.5
_NOTICEABLE_S = 0.5


class _Need(NamedTuple):
    round_s: float  # the shortest round that suits a worker
    exchange_s: float
    name: str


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
        """`members` are those who train, and those who are catching up."""
        self._committed += samples
        if not self._rules.overlaps or not (needs := list(self._needs(members))):
            return
        round_s, exchange_s, name = max(needs)
        steps_per_s = sum(each.speed or 0.0 for each in members if each.state != "pending") / self._rules.batch_size
        needed = max(self._rules.local_steps, math.ceil(round_s * steps_per_s))
        if self._rules.auto_steps:
            self._move_toward(min(needed, self._most))
            if not 1 / _WORTH_SAYING < self.steps / self._said < _WORTH_SAYING:
                self._said = self.steps
                log.info("rounds have %d steps now; an exchange with %s takes %.2f s", self.steps, name, exchange_s)
        if needed > 2 * self.steps and exchange_s > _NOTICEABLE_S and not self._has_advised:
            self._has_advised = True
            log.warning(
                "workers wait for the network: an exchange with %s takes %.1f s, and %d steps %.1f s; %s",
                *(name, exchange_s, self.steps, self.steps / steps_per_s),
                "--local-steps auto would lengthen the rounds"
                if self._most > self.steps
                else "longer rounds would cost this run too much loss, but sparser codecs would shorten the exchange",
            )

    def _needs(self, members: list[Member]) -> Iterator[_Need]:
        spare = _UNHIDDEN * sum(member.speed or 0.0 for member in members if member.exchanges_s)
        never_stale = min(_HEADROOM, _LEASE_EXCHANGES / max(1, self._rules.max_staleness))
        for member in sorted(members, key=lambda each: each.usual_exchange_s, reverse=True):
            exchange_s = member.usual_exchange_s
            spare -= member.speed or 0.0
            if exchange_s and (spare < 0 or member.has_been_late):
                yield _Need((_HEADROOM if spare < 0 else never_stale) * exchange_s, exchange_s, member.name)
            if download_s := member.usual_download_s:
                if exchange_s and not member.behind_at:  # which is newer, and includes a download
                    download_s = min(download_s, exchange_s)
                yield _Need(_HEADROOM * download_s, download_s, member.name)

    def _move_toward(self, wanted: int) -> None:
        if self._committed >= self.samples:
            self._committed, self.steps = 0, int(_SHRINK * self.steps)
            self._recent.append(self.steps)
        self.steps = self._recent[-1] = max(wanted, self.steps)
