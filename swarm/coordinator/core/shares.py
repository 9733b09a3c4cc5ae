"""Sharing samples so that unequal workers finish together.

The fastest worker takes every step of a round, and so sets its time. A slower one takes smaller batches, as long as
that saves it time. Below its break-even batch it does not, and the worker takes fewer steps instead.
"""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

from swarm.coordinator.core.step_cost import StepCost

_REFINEMENTS = 6
_OVERRUN = 0.5  # of a worker's fixed time, by which it may be late in lockstep, so that near-equal ones all have a part
_NEXT_TO_NOTHING = 1e-6  # samples


class Division(NamedTuple):
    """Of one step's batch among the workers."""

    samples: list[float]  # for each; those who take fewer steps count with their average
    largest_batch: float  # the fastest worker's
    step_s: float


def divide(batch_size: int, costs: Sequence[StepCost], lockstep: bool) -> Division:
    """In `lockstep` a round is a single step, so nobody can take fewer."""
    capacity, largest = _lockstep_capacity if lockstep else _capacity, batch_size / len(costs)
    for _ in range(_REFINEMENTS):
        step_s = min(cost.seconds(largest) for cost in costs)
        samples = [capacity(cost, step_s, largest) for cost in costs]
        shortfall = batch_size / sum(samples)
        if abs(shortfall - 1) < 0.01:
            break
        largest *= shortfall
    return Division(samples, max(samples), step_s)


def _capacity(cost: StepCost, step_s: float, largest: float) -> float:
    fitting = (step_s - cost.per_step_s) / cost.per_sample_s
    batch = max(1.0, fitting, min(cost.break_even, largest))
    return batch * step_s / cost.seconds(batch)


def _lockstep_capacity(cost: StepCost, step_s: float, largest: float) -> float:
    allowed_s = step_s + _OVERRUN * min(cost.per_step_s, step_s)
    fitting = (allowed_s - cost.per_step_s) / cost.per_sample_s
    return max(_NEXT_TO_NOTHING, min(fitting, _capacity(cost, step_s, largest)))


def apportion(total: int, speeds: Sequence[float], entitled: Sequence[bool]) -> list[int]:
    """Whole shares that sum to `total`. The entitled get at least one, in order, while there are enough."""
    floors, spare = [], total
    for has_claim in entitled:
        floors.append(int(has_claim and spare > 0))
        spare -= floors[-1]
    fleet_speed = sum(speeds)
    shares = [max(floor, int(spare * speed / fleet_speed)) for floor, speed in zip(floors, speeds, strict=True)]
    # Each sample that is left goes to whoever would finish it first.
    finishes = [((share + 1) / speed, index) for index, (share, speed) in enumerate(zip(shares, speeds, strict=True))]
    heapq.heapify(finishes)
    for _ in range(total - sum(shares)):
        index = finishes[0][1]
        shares[index] += 1
        heapq.heapreplace(finishes, ((shares[index] + 1) / speeds[index], index))
    return shares
