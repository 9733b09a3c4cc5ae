"""The statistics that tell an unusual contribution. `open_round.py` and `suspects.py` decide what to do about one.

`OutlierDetector` compares a contribution's norm and count with their running medians, scaled to its amount of work.

`PeerComparison` compares its loss and direction with the other workers'. Leases are random draws from the same data, so
healthy workers report the same loss, apart from sampling noise and the run's progress. Their updates agree a little, or
late in a run not at all. The cosine of a harmful update with theirs is negative, since they spend steps on undoing it.
"""

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from swarm.bus.messages import Contribution
from swarm.coordinator.core.events import Sketch
from swarm.coordinator.core.ledger import LeaseRecord
from swarm.coordinator.core.roster import WorkerRecord
from swarm.coordinator.core.rules import EXTREME, MIN_TO_COMPARE, OUTLIER

MAX_PEER_NORM = 3.0  # times the other workers' norm for the same work

_MEDIAN_WINDOW = 32
_MIN_LR = 1e-3  # of the peak, since a schedule may end at 0
_RECENT_ROUNDS = 2  # for how long a worker's last contribution represents it
_KEPT_LOSSES = 1024
_MIN_CHANGES, _KEPT_CHANGES = 3, 64  # for an estimate of the noise
_SAMPLED_PEERS = 8
_MIN_LOSS_GAP = 0.05  # as a fraction of the loss, which precision and batch size move by less
_MIN_COSINE_GAP = 0.03  # three times the error of a sketch


class Work(NamedTuple):
    """What went into a contribution."""

    samples: int
    steps: float
    lr: float

    def norm_factor(self, other: "Work") -> float:
        """The largest factor by which a healthy worker's norm for this work exceeds its norm for the `other`.

        Steps add up like a random walk at the least, and in a straight line at the most. A smaller batch has more noise
        in its gradient, which Adam does not pass on, and a larger one makes Adam's steps more alike.
        """
        steps = self.steps / other.steps
        batch = self.samples / other.samples / steps
        lr = max(self.lr, _MIN_LR) / max(other.lr, _MIN_LR)
        return float(lr * max(steps, steps**0.5) * max(batch**0.25, batch**-0.5))


@dataclass(eq=False)
class ContributionRecord:
    worker: WorkerRecord
    lease: LeaseRecord
    header: Contribution
    work: Work
    norm: float
    buffer_norm: float
    direction: Sketch | None  # of length 1
    arrived_at: float
    # Set by OpenRound.
    invitation: str = ""  # of its worker, when it was accepted
    update: object = None  # the payload, from when it is accepted until it is merged
    lag: float = 0.0
    weight: float | None = None  # once it is merged
    is_extreme: bool = False  # then so is its worker's residual, which would spoil the next contributions
    # Set by OutlierDetector.
    expected_norm: float = 0.0
    norm_ratio: float = 1.0
    count_ratio: float = 1.0
    # Set by PeerComparison.
    agreement: float | None = None  # the cosine with the sum of the other workers' directions
    position: int = 0  # the run's committed samples when it was compared

    @property
    def loss(self) -> float | None:
        """An own loop need not report one."""
        return None if self.header.loop and not self.header.loop.has_loss else self.header.loss

    @property
    def count_per_sample(self) -> float:
        return self.header.count / self.work.samples

    @property
    def ratio(self) -> float:
        return max(self.norm_ratio, self.count_ratio)

    def describe_size(self) -> str:
        return f"its {'norm' if self.norm_ratio >= self.count_ratio else 'count'} is {self.ratio:.3g} times the usual"


class OutlierDetector:
    """In each method, `peers` are the round's contributions, including the one in question."""

    def __init__(self, from_peak: bool = False) -> None:
        """With `from_peak` a norm is compared with the highest that the median has been. That is for own loops, whose
        deltas rightly grow again when a schedule restarts, or when a site with new data joins a converged run."""
        self._from_peak = from_peak
        self._buffer_norms = _RunningMedian(grows_with_work=True)
        self.reset()

    @property
    def has_history(self) -> bool:
        return bool(self._norms.recent)

    def reset(self) -> None:
        self._norms, self._counts = _RunningMedian(grows_with_work=True), _RunningMedian(grows_with_work=False)
        self._peak: tuple[float, Work] | None = None

    def measure(self, record: ContributionRecord, peers: Sequence[ContributionRecord], residual_norm: float) -> None:
        """`residual_norm` may be left from the worker's earlier deltas, however little work this one holds."""
        usual_norm = self._norms.median(record.work, ((p.norm, p.work) for p in peers))
        record.expected_norm = max(residual_norm, usual_norm, self._peak_norm(record.work))
        usual_count = self._counts.median(record.work, ((p.count_per_sample, p.work) for p in peers))
        record.norm_ratio = _ratio(record.norm, record.expected_norm)
        record.count_ratio = _ratio(record.count_per_sample, usual_count)

    def observe(self, record: ContributionRecord) -> None:
        self._norms.add(record.norm, record.work, record.norm_ratio)
        self._counts.add(record.count_per_sample, record.work, record.count_ratio)
        if self._from_peak and (median := self._norms.median(record.work, ())) > self._peak_norm(record.work):
            self._peak = median, record.work

    def _peak_norm(self, work: Work) -> float:
        return self._peak[0] * work.norm_factor(self._peak[1]) if self._peak else 0.0

    def observe_buffers(self, record: ContributionRecord, peers: Sequence[ContributionRecord]) -> float:
        """Returns how many times as far as usual the buffers moved, which does not depend on the learning rate."""
        work = record.work._replace(lr=1.0)
        usual = self._buffer_norms.median(work, ((p.buffer_norm, p.work._replace(lr=1.0)) for p in peers))
        ratio = _ratio(record.buffer_norm, usual)
        self._buffer_norms.add(record.buffer_norm / max(1.0, ratio / 2), work, 1.0)
        return ratio


class PeerComparison:
    def __init__(self, by_loss_only: bool) -> None:
        self.by_loss_only = by_loss_only
        self._latest: dict[WorkerRecord, ContributionRecord] = {}
        self._losses: deque[tuple[int, float]] = deque(maxlen=_KEPT_LOSSES)  # the workers' median, by run position
        # How much a figure changes between two contributions of one worker, which tells its noise.
        self._loss_changes: deque[float] = deque(maxlen=_KEPT_CHANGES)
        self._agreement_changes: deque[float] = deque(maxlen=_KEPT_CHANGES)
        self._round_samples = 0
        self._sum: NDArray[np.float64] | None = None  # of the latest directions; each worker counts the same

    def add_round(self, records: list[ContributionRecord], position: int, round_samples: int) -> list[str | None]:
        """Returns how each contribution differs from the rest, if it does. Sets the workers' loss and agreement."""
        self._round_samples, previous = round_samples, self._latest
        oldest = position - _RECENT_ROUNDS * round_samples
        recent = [each for each in previous.values() if each.position >= oldest and not each.worker.trust.quarantined]
        self._latest = {record.worker: record for record in (*recent, *records)}
        self._update_sum(previous)
        self._measure_agreement(records)
        for record in records:
            record.position = position
            record.worker.trust.observe(record.header.loss, record.agreement)
            if last := previous.get(record.worker):
                self._observe_change(record, last)
        if not records:
            return []
        peers = list(self._latest.values())
        self._losses.append((position, statistics.median(peer.header.loss for peer in peers)))
        if len(peers) < MIN_TO_COMPARE:
            return [None] * len(records)
        agreement = statistics.median([peer.agreement for peer in peers if peer.agreement is not None] or [0.0])
        samples = statistics.median(peer.work.samples for peer in peers)
        losses = defaultdict(list)  # quantizing changes a healthy worker's loss, so only like is compared with like
        for peer in peers:
            losses[peer.worker.quantize].append(peer.header.loss)
        usual = {kind: statistics.median(each) for kind, each in losses.items() if len(each) >= MIN_TO_COMPARE}
        return [self._anomaly(record, usual.get(record.worker.quantize), agreement, samples) for record in records]

    def loss_tolerance(self, record: ContributionRecord, usual: float, deviations: float) -> float:
        """A worker's loss may differ from the others' by as much as the run's has moved since its lease was made."""
        since, losses = record.lease.base - self._round_samples, []
        for position, loss in reversed(self._losses):
            losses.append(loss)
            if position <= since:
                break
        noise = _deviation(self._loss_changes) / math.sqrt(record.work.samples)
        return max(losses, default=0) - min(losses, default=0) + max(deviations * noise, _MIN_LOSS_GAP * abs(usual))

    def cosine_tolerance(self, deviations: float) -> float:
        return max(_MIN_COSINE_GAP, deviations * _deviation(self._agreement_changes))

    def cosine_on_other_samples(self, record: ContributionRecord) -> float:
        """The median cosine between this contribution and the other workers' latest."""
        peers = [each.direction for worker, each in self._latest.items() if worker is not record.worker]
        directions = [each for each in peers[:_SAMPLED_PEERS] if each is not None]
        if record.direction is None or not directions:
            return 0.0
        return statistics.median_low(float(record.direction @ each) for each in directions)

    def _update_sum(self, previous: dict[WorkerRecord, ContributionRecord]) -> None:
        """Under a quorum a round changes few of many directions, so the sum is updated rather than recomputed."""
        for sign, these, others in ((-1, previous, self._latest), (1, self._latest, previous)):
            for worker, record in these.items():
                if others.get(worker) is not record and record.direction is not None:
                    if self._sum is None:
                        self._sum = np.zeros(len(record.direction))
                    self._sum += sign * record.direction

    def _measure_agreement(self, records: list[ContributionRecord]) -> None:
        if self._sum is None or sum(each.direction is not None for each in self._latest.values()) < 2:
            return
        total = self._sum.astype(np.float32)
        for record in records:
            own = self._latest[record.worker].direction
            if record.direction is not None and own is not None and (others := direction_of(total - own)) is not None:
                record.agreement = float(record.direction @ others)

    def _observe_change(self, record: ContributionRecord, last: ContributionRecord) -> None:
        """A change of exactly 0 is left out: a sparse reward leaves most losses at 0, whatever the others' size."""
        if change := (record.header.loss - last.header.loss) * math.sqrt(min(record.work.samples, last.work.samples)):
            self._loss_changes.append(abs(change))
        if record.agreement is not None and last.agreement is not None and record.agreement != last.agreement:
            self._agreement_changes.append(abs(record.agreement - last.agreement))

    def _anomaly(self, record: ContributionRecord, loss: float | None, agreement: float, samples: float) -> str | None:
        if loss is not None and abs(record.header.loss - loss) > self.loss_tolerance(record, loss, deviations=2):
            return f"its loss is {record.header.loss:.3g} where the others' is {loss:.3g}"
        if self.by_loss_only:
            return None
        # Fewer samples give a noisier direction, and a joiner lacks the residual that the others have in common.
        expected = min(agreement, agreement * min(1.0, record.work.samples / samples) / 2)
        if record.agreement is not None and record.agreement < expected - self.cosine_tolerance(deviations=2):
            return f"its agreement is {record.agreement:.2f} where the others' is {agreement:.2f}"
        if record.work.samples > 2 * samples:  # it may hold most samples, and so set the median that clipping goes by
            usual = statistics.median(peer.norm * record.work.norm_factor(peer.work) for peer in self._latest.values())
            if record.norm > MAX_PEER_NORM * usual > 0:
                return f"its norm is {record.norm / usual:.3g} times the others'"
        return None


class _RunningMedian:
    """The median of a figure over recent contributions, weighted by their samples."""

    def __init__(self, grows_with_work: bool) -> None:
        self.recent: deque[tuple[float, Work]] = deque(maxlen=_MEDIAN_WINDOW)
        self._grows_with_work = grows_with_work

    def median(self, work: Work, peers: Iterable[tuple[float, Work]]) -> float:
        """Scaled to this `work`. Until a value has been added, the round's `peers` stand in for the history."""
        known = sorted(
            (value * (work.norm_factor(other) if self._grows_with_work else 1), other.samples)
            for value, other in self.recent or peers
            if value > 0
        )
        half = sum(samples for _, samples in known) / 2
        for median, samples in known:
            half -= samples
            if half <= 0:
                return median
        return 0.0

    def add(self, value: float, work: Work, ratio: float) -> None:
        """An outlier moves the median only gradually, and an extreme one not at all."""
        if value > 0 and ratio <= EXTREME:
            self.recent.append((value if ratio <= OUTLIER else 2 * value / ratio, work))


def direction_of(sketch: Sketch | None) -> Sketch | None:
    if sketch is None or not 0 < (largest := float(np.abs(sketch).max())) < math.inf:
        return None
    scaled = sketch / np.float32(largest)  # or its squares might overflow
    return scaled / np.linalg.norm(scaled)


def _deviation(changes: Sequence[float]) -> float:
    """The median difference of two normal draws is 0.95 standard deviations. One worker cannot move a median."""
    return statistics.median(changes) if len(changes) >= _MIN_CHANGES else math.inf


def _ratio(value: float, usual: float) -> float:
    return value / usual if usual else 1.0
