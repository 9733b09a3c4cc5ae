"""Elapsed time, bytes on the wire and samples a second, for the run and for each worker."""

import time
from collections import Counter, deque
from typing import NamedTuple

from swarm.bus.channel import Traffic
from swarm.coordinator.core.roster import WorkerTotals
from swarm.events import CommitEvent

_SPEED_WINDOW_S = 10.0


class Totals(NamedTuple):
    seconds: float
    idle_seconds: float
    bytes_up: int
    bytes_down: int
    snapshot_bytes: int


class Meter:
    """Speed is timed by a clock that runs only during training, so that a pause leaves no trace in it."""

    def __init__(self, earlier: CommitEvent) -> None:
        self._started_at = time.monotonic() - earlier.seconds
        self._closed = Counter(up=earlier.bytes_up, down=earlier.bytes_down, snapshots=earlier.snapshot_bytes)
        self._open: dict[int, tuple[WorkerTotals, Traffic]] = {}
        self._trained_s = earlier.seconds - earlier.idle_seconds  # before the present stretch of training
        self._training_since: float | None = None
        self._first_mark = self._trained_s, earlier.samples
        self._marks: deque[tuple[float, int]] = deque()

    def open(self, peer: int, worker: WorkerTotals, traffic: Traffic) -> None:
        self._open[peer] = worker, traffic

    def close(self, peer: int) -> None:
        if peer in self._open:
            worker, traffic = self._open.pop(peer)
            self._closed.update(up=traffic.received, down=traffic.sent, snapshots=traffic.snapshots)
            worker.bytes_up += traffic.received
            worker.bytes_down += traffic.sent

    def totals(self) -> Totals:
        live, now = [traffic for _, traffic in self._open.values()], time.monotonic()
        return Totals(
            seconds=round(now - self._started_at, 3),
            idle_seconds=max(0.0, round(now - self._started_at - self._training_s(now), 3)),
            bytes_up=self._closed["up"] + sum(traffic.received for traffic in live),
            bytes_down=self._closed["down"] + sum(traffic.sent for traffic in live),
            snapshot_bytes=self._closed["snapshots"] + sum(traffic.snapshots for traffic in live),
        )

    def up_and_down(self, peer: int | None) -> tuple[int, int]:
        """The bytes of a connection that is still open."""
        if peer not in self._open:
            return 0, 0
        _, traffic = self._open[peer]
        return traffic.received, traffic.sent

    def set_training(self, is_training: bool) -> None:
        if is_training != (self._training_since is not None):
            now = time.monotonic()
            self._trained_s, self._training_since = self._training_s(now), now if is_training else None

    def count_as_idle(self, seconds: float) -> None:
        """Take the seconds that have just passed off the training clock."""
        if self._training_since is not None:
            self._training_since += seconds

    def mark(self, samples: int) -> None:
        now = self._training_s(time.monotonic())
        self._marks.append((now, samples))
        while len(self._marks) > 2 and self._marks[1][0] < now - _SPEED_WINDOW_S:
            self._marks.popleft()

    def samples_per_s(self) -> float:
        """While the run trains. The first round, in which workers warm up, counts only until there is a second."""
        if not self._marks:
            return 0.0
        marks = self._marks if len(self._marks) > 1 else (self._first_mark, self._marks[0])
        (first_at, first), (last_at, last) = marks[0], marks[-1]
        round_s, now = (last_at - first_at) / (len(marks) - 1), self._training_s(time.monotonic())
        return (last - first) / max(1e-9, max(last_at, now - round_s) - first_at)  # falls in a stall

    def _training_s(self, now: float) -> float:
        return self._trained_s + (0.0 if self._training_since is None else now - self._training_since)
