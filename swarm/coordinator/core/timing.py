"""Estimates of how long a worker's steps and exchanges take.

A step costs a fixed time, plus a time for each sample. A CPU's time is nearly all in the samples. A GPU that its batch
does not fill takes the same time for any batch, so its throughput says nothing about a share of another size.

The split between the two costs is learned from leases of different batch sizes. Each candidate split keeps its own
moving average of the overall speed, and the candidate that has predicted recent leases best is used. So the estimate
follows a machine that slows down as a whole at once, and remembers the split while the batch size stays the same.
"""

import math
import statistics
from collections import deque
from typing import NamedTuple

_BREAK_EVENS = (0.0, *(2 ** (power / 2) for power in range(-4, 25)), 2.0**20)  # the candidate splits
# Until the batch size has varied, all candidates fit equally well, and the break-even is guessed to be this fraction of
# the batch. A slow worker's next batch is then smaller by enough to tell the candidates apart.
_GUESS = 0.7
_SMOOTHING = 0.3
_VARIED = 1.25  # the ratio at which two batch sizes count as different
_ERROR_DECAY = 0.95  # of a candidate's past errors, with each lease
_MAX_ERROR = 2.0  # in the logarithm of the time, so that one lease with a freeze in it does not decide
_KEPT_EXCHANGES = 5


class StepCost(NamedTuple):
    per_step_s: float
    per_sample_s: float

    @property
    def break_even(self) -> float:
        """The batch size whose samples take as long as the fixed part. A smaller batch saves little time."""
        return self.per_step_s / self.per_sample_s

    def seconds(self, samples: float, steps: float = 1) -> float:
        return min(steps, samples) * self.per_step_s + samples * self.per_sample_s


class SpeedEstimator:
    def __init__(self) -> None:
        self.cost: StepCost | None = None
        self.samples_per_s: float | None = None  # at the shares that the worker has had
        self.measurements = 0
        self.only_batch: float | None = None  # set while the worker has been timed at just one batch size
        self._log_sample_s = [0.0] * len(_BREAK_EVENS)
        self._errors = [0.0] * len(_BREAK_EVENS)

    def observe(self, samples: int, batch: float | None, seconds: float) -> None:
        """A lease of `samples`, in steps of `batch`, took `seconds`. The second lease replaces the first (warm-up).

        Without a `batch` the worker chooses its own, so its time is simply in proportion to its samples.
        """
        speed = samples / max(seconds, 1e-4)
        if self.samples_per_s is None or self.measurements < 2:
            self.samples_per_s = speed
        else:
            self.samples_per_s += _SMOOTHING * (speed - self.samples_per_s)
        if batch is None:
            self.measurements, self.cost = self.measurements + 1, StepCost(0.0, 1 / self.samples_per_s)
            return
        for index, break_even in enumerate(_BREAK_EVENS):
            error = math.log(batch / speed / (break_even + batch)) - self._log_sample_s[index]
            if self.measurements < 2:
                self._log_sample_s[index] += error
            else:
                self._log_sample_s[index] += _SMOOTHING * error
                self._errors[index] = _ERROR_DECAY * self._errors[index] + round(min(abs(error), _MAX_ERROR) ** 2, 9)
        self.measurements += 1
        if self.measurements <= 2:
            self.only_batch = batch
        elif self.only_batch and not 1 / _VARIED < batch / self.only_batch < _VARIED:
            self.only_batch = None
        best = min(range(len(_BREAK_EVENS)), key=lambda i: (self._errors[i], abs(_BREAK_EVENS[i] - _GUESS * batch)))
        sample_s = math.exp(self._log_sample_s[best])
        self.cost = StepCost(_BREAK_EVENS[best] * sample_s, sample_s)

    def scale_cost(self, factor: float) -> None:
        """The change lasts until the next measurement."""
        if self.cost:
            self.cost = StepCost(factor * self.cost.per_step_s, factor * self.cost.per_sample_s)


class ExchangeTimes:
    """An exchange lasts from when a worker encodes a contribution until it has applied the commit."""

    def __init__(self) -> None:
        self.last_s = 0.0
        self.waited_s = 0.0  # the part of the last exchange that was spent waiting for the round to close
        self.queued_s = 0.0  # what queued commits have taken to download since the last exchange
        self.has_been_late = False  # so late that a contribution was refused
        self.reset()

    def reset(self) -> None:
        """A new connection may run over another link."""
        self.recent_s: deque[float] = deque(maxlen=_KEPT_EXCHANGES)
        self._downloads_s: deque[float] = deque(maxlen=_KEPT_EXCHANGES)
        self.behind_at: tuple[int, float] | None = None  # the version last reported, and when, while commits queue up

    @property
    def median_s(self) -> float:
        return statistics.median_low(self.recent_s) if self.recent_s else 0.0

    @property
    def median_download_s(self) -> float:
        return statistics.median_low(self._downloads_s) if len(self._downloads_s) > 1 else 0.0

    def observe(self, seconds: float) -> None:
        """Waiting for other workers or for earlier commits is left out: it does not tell how long a round should be."""
        own_s = max(0.0, seconds - self.waited_s)
        self.recent_s.append(max(own_s - self.queued_s, min(own_s, self.median_download_s)))
        self.last_s, self.queued_s = seconds, 0.0

    def observe_behind(self, version: int, now: float) -> None:
        """While commits queue up for a worker, it applies them at the pace of its download."""
        if self.behind_at and version > self.behind_at[0]:
            self._downloads_s.append((now - self.behind_at[1]) / (version - self.behind_at[0]))
            self.queued_s += self.median_download_s * (version - self.behind_at[0])
        self.behind_at = version, now
