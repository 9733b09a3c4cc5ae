"""How a contribution compares with the other workers': in its training loss, and in its direction.

Leases are random draws from the same data, so sound workers report the same loss but for sampling noise and the
progress of the run. Their updates agree a little, or late in a run not at all. An update that does harm is another
matter: the others spend their steps on undoing it, so its cosine with theirs is negative.

What is found here is only ground for a check. See `suspects.py`.
"""

import math
import statistics
from collections import deque
from dataclasses import dataclass

import numpy as np

from swarm.coordinator.core.ledger import Loan
from swarm.coordinator.core.roster import Member
from swarm.coordinator.core.signals import Sketch

JURY = 3  # workers that it takes to tell which one is wrong

_RECENT_ROUNDS = 2  # a worker's last contribution stands for it so long
_KEPT_LOSSES = 1024
_KEPT_CHANGES = 64
_LEAST_LOSS_GAP = 0.05  # of the loss: precision and batch size move it by less
_LEAST_COSINE_GAP = 0.03  # three times the error of a sketch
_SHOWN_SMOOTHING = 0.3


@dataclass(eq=False)
class Result:
    member: Member
    loan: Loan
    samples: int
    loss: float
    norm: float
    direction: Sketch | None  # of length 1
    agreement: float | None = None  # the cosine with the sum of the other workers' directions
    position: int = 0  # the run's committed samples when it was compared


def direction_of(sketch: Sketch | None) -> Sketch | None:
    if sketch is None or not 0 < (largest := float(np.abs(sketch).max())) < math.inf:
        return None
    scaled = sketch / np.float32(largest)  # or its squares might overflow
    return scaled / np.linalg.norm(scaled)


class _Noise:
    """The standard deviation of a figure, from how much it changes between a worker's contributions."""

    def __init__(self) -> None:
        self._changes: deque[float] = deque(maxlen=_KEPT_CHANGES)

    def note(self, change: float) -> None:
        self._changes.append(abs(change))

    def deviation(self) -> float:
        """The median difference of two normal draws is 0.95 deviations. Unlike a mean, one worker cannot move it."""
        return statistics.median(self._changes) if self._changes else math.inf


class Comparison:
    def __init__(self) -> None:
        self._latest: dict[Member, Result] = {}
        self._losses: deque[tuple[int, float]] = deque(maxlen=_KEPT_LOSSES)  # the workers' median, by run position
        self._loss_noise, self._agreement_noise = _Noise(), _Noise()
        self._round_samples = 0

    def add_round(self, results: list[Result], position: int, round_samples: int) -> list[str | None]:
        """For each result, how it stands apart from the rest, if it does. Sets the workers' loss and agreement."""
        self._round_samples, previous = round_samples, self._latest
        oldest = position - _RECENT_ROUNDS * round_samples
        recent = {member: each for member, each in previous.items() if each.position >= oldest and not member.set_aside}
        self._latest = recent | {result.member: result for result in results}
        self._measure_agreement(results)
        for result in results:
            result.position = position
            self._note(result, previous.get(result.member))
        if not results:
            return []
        peers = list(self._latest.values())
        loss = statistics.median(peer.loss for peer in peers)
        self._losses.append((position, loss))
        if len(peers) < JURY:
            return [None] * len(results)
        agreement = statistics.median([peer.agreement for peer in peers if peer.agreement is not None] or [0.0])
        samples = statistics.median(peer.samples for peer in peers)
        return [self._oddity(result, loss, agreement, samples) for result in results]

    def loss_tolerance(self, result: Result, usual: float, deviations: float) -> float:
        """A worker may be as far behind or ahead of the others as the run has come since its lease was made."""
        since, losses = result.loan.base - self._round_samples, []
        for position, loss in reversed(self._losses):
            losses.append(loss)
            if position <= since:
                break
        noise = self._loss_noise.deviation() / math.sqrt(result.samples)
        return max(losses, default=0) - min(losses, default=0) + max(deviations * noise, _LEAST_LOSS_GAP * abs(usual))

    def cosine_tolerance(self, deviations: float) -> float:
        return max(_LEAST_COSINE_GAP, deviations * self._agreement_noise.deviation())

    def _measure_agreement(self, results: list[Result]) -> None:
        directed = [(each.direction, each.samples) for each in self._latest.values() if each.direction is not None]
        total = sum(direction * np.float32(samples) for direction, samples in directed)
        for result in results:
            own = self._latest[result.member]
            if len(directed) > 1 and result.direction is not None and own.direction is not None:
                others = direction_of(total - own.direction * np.float32(own.samples))
                result.agreement = None if others is None else float(result.direction @ others)

    def _note(self, result: Result, previous: Result | None) -> None:
        show(result)
        if previous:
            self._loss_noise.note((result.loss - previous.loss) * math.sqrt(min(result.samples, previous.samples)))
            if result.agreement is not None and previous.agreement is not None:
                self._agreement_noise.note(result.agreement - previous.agreement)

    def _oddity(self, result: Result, loss: float, agreement: float, samples: float) -> str | None:
        if abs(result.loss - loss) > self.loss_tolerance(result, loss, deviations=2):
            return f"its loss is {result.loss:.3g} where the others' is {loss:.3g}"
        expected = min(agreement, agreement * result.samples / samples)  # fewer samples give a noisier direction
        if result.agreement is not None and result.agreement < expected - self.cosine_tolerance(deviations=2):
            return f"its agreement is {result.agreement:.2f} where the others' is {agreement:.2f}"
        return None


def show(result: Result) -> None:
    """The figures in a worker's status. One round's agreement is mostly noise, so that is a moving average."""
    member = result.member
    member.loss = result.loss
    if result.agreement is None or member.agreement is None:
        member.agreement = result.agreement
    else:
        member.agreement += _SHOWN_SMOOTHING * (result.agreement - member.agreement)
