"""How long a worker's step takes: a fixed time, plus a time for each sample.

A CPU's time is nearly all in the samples. A GPU that its batch does not fill takes the same time whatever the batch, so
its samples a second tell nothing about another share.

The split is learnt from leases of different batch sizes. Each candidate split has a moving average of its own for the
overall speed, and the one that has predicted the recent leases best is used. So a machine that slows down as a whole is
followed at once, and the split is remembered while the batch stays the same.
"""

import math
from typing import NamedTuple

_BREAK_EVENS = (0.0, *(2 ** (power / 2) for power in range(-4, 25)), 2.0**20)  # the candidates
# Until the batch has varied, all candidates are equally good, and the break-even is guessed to be this part of it.
# A slow worker's next batch is then smaller by enough to tell them apart.
_GUESS = 0.7
_SMOOTHING = 0.3
_VARIED = 1.25  # times another batch
_MEMORY = 0.95  # the part of a candidate's past errors that counts after one more lease
_LARGEST_ERROR = 2.0  # in the logarithm of the time, so that a lease with a freeze in it does not decide alone


class StepCost(NamedTuple):
    per_step_s: float
    per_sample_s: float

    @property
    def break_even(self) -> float:
        """The batch whose samples take as long as the fixed part. A smaller one saves little time."""
        return self.per_step_s / self.per_sample_s

    def seconds(self, samples: float, steps: float = 1) -> float:
        return min(steps, samples) * self.per_step_s + samples * self.per_sample_s


class StepCostEstimator:
    def __init__(self) -> None:
        self.cost: StepCost | None = None
        self.measurements = 0
        self.untested_batch: float | None = None  # the only size that it has been timed at, if that is so
        self._log_sample_s = [0.0] * len(_BREAK_EVENS)
        self._errors = [0.0] * len(_BREAK_EVENS)

    def observe(self, batch: float, seconds: float) -> None:
        """A step of `batch` samples took so long, on average over a lease."""
        for index, break_even in enumerate(_BREAK_EVENS):
            error = math.log(seconds / (break_even + batch)) - self._log_sample_s[index]
            if self.measurements < 2:  # the first lease is mostly warm-up, so the second replaces it
                self._log_sample_s[index] += error
            else:
                self._log_sample_s[index] += _SMOOTHING * error
                self._errors[index] = _MEMORY * self._errors[index] + round(min(abs(error), _LARGEST_ERROR) ** 2, 9)
        self.measurements += 1
        if self.measurements <= 2:
            self.untested_batch = batch
        elif self.untested_batch and not 1 / _VARIED < batch / self.untested_batch < _VARIED:
            self.untested_batch = None
        best = min(range(len(_BREAK_EVENS)), key=lambda i: (self._errors[i], abs(_BREAK_EVENS[i] - _GUESS * batch)))
        sample_s = math.exp(self._log_sample_s[best])
        self.cost = StepCost(_BREAK_EVENS[best] * sample_s, sample_s)

    def suppose_slower(self, factor: float) -> None:
        """Holds until the next measurement."""
        if self.cost:
            self.cost = StepCost(factor * self.cost.per_step_s, factor * self.cost.per_sample_s)
