"""Dividing a round's samples so that unequal workers finish together.

The fastest worker takes every step of a round, and so sets its duration. A slower worker takes smaller batches, as long
as that saves it time. Below its break-even batch size it does not, and the worker takes fewer steps instead.
"""

import heapq
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from swarm.coordinator.core.roster import WorkerRecord
from swarm.coordinator.core.rules import Rules
from swarm.coordinator.core.timing import StepCost

_JOINER_SHARE = 0.25  # of a typical worker's share, until the joiner has been timed
_UNKNOWN_COST = StepCost(per_step_s=0.0, per_sample_s=1.0)  # every worker's, until one has been timed
_WORKERS_AT_FULL_LR = 4
_MAX_SHIFT = 0.5  # of a share
_REFINEMENTS = 6
_OVERRUN = 0.5  # in lockstep a worker may be late by this much of its fixed time, so that near-equal ones all take part
_MIN_SAMPLES = 1e-6  # keeps every weight above zero


class Division(NamedTuple):
    """How one step's batch is divided among the workers."""

    samples: list[float]  # by worker; one that takes fewer steps counts with its average
    largest_batch: float  # the fastest worker's
    step_s: float


class RoundPlan(NamedTuple):
    shares: dict[WorkerRecord, int]
    largest_batch: float
    seconds: float | None  # None until a worker has been timed
    lr_scale: float  # multiplies the schedule's learning rate

    def fewer_steps(self, worker: WorkerRecord, samples: int, steps: int) -> int | None:
        """A joiner is timed at the full batch size. At a small one, a GPU would look like a slow CPU."""
        min_batch = min(self.largest_batch, worker.speed.cost.break_even if worker.speed.cost else math.inf)
        worthwhile = max(1, round(samples / max(1.0, min_batch)))
        return worthwhile if worthwhile < steps else None


def plan_round(rules: Rules, workers: list[WorkerRecord], steps: int, now: float) -> RoundPlan:
    policy, typical, round_s = rules.policy, typical_cost(workers, rules.batch_size), None
    costs = [worker.speed.cost or typical or _UNKNOWN_COST for worker in workers]
    # The samples that each worker can take in the time of one step.
    per_step, largest_batch, step_s = divide(rules.batch_size, costs, policy.lockstep)
    if typical:
        for index, speed in enumerate(worker.speed for worker in workers):
            if speed.cost is None:
                per_step[index] *= _JOINER_SHARE
            elif speed.only_batch is not None:  # it is not known yet how much of its time is fixed
                per_step[index] = policy.trial_share(
                    per_step[index], speed.cost, speed.only_batch, step_s, largest_batch
                )
        round_s = steps * step_s * rules.batch_size / sum(per_step)  # the others make up for the joiners
    effective_workers = min(rules.batch_size, sum(per_step) ** 2 / sum(share**2 for share in per_step))
    lr_scale = fleet_lr_scale(effective_workers) if rules.scales_worker_lr else 1.0
    if round_s and policy.overlaps and rules.quorum is None:
        per_step = _in_phase(workers, per_step, round_s, now)
    at_least_one = [policy.overlaps or worker.speed.measurements < 2 for worker in workers]
    shares = apportion(steps * rules.batch_size, per_step, at_least_one)
    return RoundPlan(dict(zip(workers, shares, strict=True)), largest_batch, round_s, lr_scale)


def typical_cost(workers: list[WorkerRecord], batch_size: int) -> StepCost | None:
    costs = [worker.speed.cost for worker in workers if worker.speed.cost]
    costs.sort(key=lambda cost: cost.seconds(batch_size / len(workers)))
    return costs[len(costs) // 2] if costs else None


def divide(batch_size: int, costs: Sequence[StepCost], lockstep: bool) -> Division:
    """In `lockstep` a round is a single step, so no worker can take fewer."""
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
    return max(_MIN_SAMPLES, min(fitting, _capacity(cost, step_s, largest)))


def fleet_lr_scale(effective_workers: float) -> float:
    """Adam's learning rate goes with the root of its batch size. A few workers keep it whole: too low costs more."""
    return math.sqrt(_WORKERS_AT_FULL_LR / max(effective_workers, _WORKERS_AT_FULL_LR))


def _in_phase(workers: list[WorkerRecord], weights: list[float], round_s: float, now: float) -> list[float]:
    """Shares by speed alone would keep a straggler behind for good, and every commit would wait for it."""
    backlogs = {}
    for worker in workers:
        if cost := worker.speed.cost:
            held = [lease for lease in worker.leases if lease.state == "held"]
            held_s = sum(cost.seconds(len(lease.positions), lease.steps) for lease in held)
            backlogs[worker] = max(0.0, held_s - now + worker.leases.training_since)
    usual = statistics.median(backlogs.values())
    shifted = []
    for worker, weight in zip(workers, weights, strict=True):
        lead = min(_MAX_SHIFT, max(-_MAX_SHIFT, (usual - backlogs.get(worker, usual)) / round_s))
        if lead > 0 and (cost := worker.speed.cost):  # more samples hold a worker back only by the time that they take
            lead *= weight / (weight + cost.break_even)
        shifted.append(weight * (1 + lead))
    return shifted


def apportion(total: int, speeds: Sequence[float], at_least_one: Sequence[bool]) -> list[int]:
    """Whole shares that sum to `total`. Those marked `at_least_one` get one first, in order, while there are enough."""
    floors, spare = [], total
    for has_claim in at_least_one:
        floors.append(int(has_claim and spare > 0))
        spare -= floors[-1]
    fleet_speed = sum(speeds)
    shares = [max(floor, int(spare * speed / fleet_speed)) for floor, speed in zip(floors, speeds, strict=True)]
    # Each sample that is left goes to the worker that would finish it first.
    finishes = [((share + 1) / speed, index) for index, (share, speed) in enumerate(zip(shares, speeds, strict=True))]
    heapq.heapify(finishes)
    for _ in range(total - sum(shares)):
        index = finishes[0][1]
        shares[index] += 1
        heapq.heapreplace(finishes, ((shares[index] + 1) / speeds[index], index))
    return shares
