"""The settings that the state machine goes by, and a policy for each mode, which holds what differs between them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from swarm.bus.messages import Contribution
from swarm.coordinator.core.ledger import LeaseRecord
from swarm.coordinator.core.timing import StepCost

# Limits on a contribution's norm or count, as multiples of the running median.
CLIP = 2.0  # a larger delta is scaled down to this
OUTLIER = 10.0
EXTREME = 1000.0

MIN_TO_COMPARE = 3  # it takes this many workers to tell which one is wrong


@dataclass(frozen=True, kw_only=True)
class Rules:
    mode: Literal["delta", "gradient"]
    total_samples: int
    batch_size: int
    local_steps: int
    own_loop: bool = False  # workers bring their own data and optimizer, and a lease is only a number of samples
    auto_steps: bool = False  # then `local_steps` is the minimum
    scales_worker_lr: bool = False  # whether the workers' learning rate falls with their number
    schedule: Callable[[int], float] = lambda step: 1.0  # a step's learning rate, as a fraction of the peak
    random_loss: bool = False  # then healthy workers' updates differ widely, even on the same samples
    quorum: int | None = None
    max_staleness: int = 8
    min_workers: int = 1
    start_workers: int = 0  # only the first lease waits for this many workers
    max_workers: int | None = None
    rejoin: bool = True
    model_digest: bytes = b""
    frozen_file: str = ""  # the digest that names it, if there are frozen weights

    @cached_property
    def policy(self) -> "DeltaPolicy | GradientPolicy":
        if self.own_loop:
            return OwnLoopPolicy(self)
        return DeltaPolicy(self) if self.mode == "delta" else GradientPolicy(self)


class DeltaPolicy:
    """Workers keep training during an exchange. Each holds one lease ahead, and a straggler holds nobody up."""

    overlaps = True
    clips_outliers = True
    leases_per_worker = 2
    norm_carryover = 0.9  # this much of a delta's norm may return in the worker's next one, through error feedback

    def __init__(self, rules: Rules) -> None:
        self.lockstep, self.min_steps = False, rules.local_steps
        # With a random loss, a rare reward rightly gives a large delta.
        self._norm_limit = OUTLIER if rules.random_loss else CLIP
        self.suspicious_norm = math.inf if rules.random_loss else CLIP  # repeatedly larger ones lead to quarantine

    def norm_limit(self, workers: int) -> float:
        """A larger contribution is not merged as it is. A lone worker can only be compared with its own past."""
        return self._norm_limit if workers > 1 else OUTLIER

    def steps_and_lr(self, lease: LeaseRecord, header: Contribution) -> tuple[float, float]:
        """The steps and the learning rate that a contribution's norm is expected to grow with."""
        return header.samples / lease.batch, lease.lr

    def timing(self, samples: int, batch: float, training_s: float, turnaround_s: float) -> tuple[float | None, float]:
        """The batch size and the seconds that the worker's speed is estimated from."""
        return batch, training_s

    def trial_share(self, share: float, cost: StepCost, timed_batch: float, step_s: float, max_batch: float) -> float:
        """A worker that was timed at one batch size gets only the steps that fit even if all of its time is fixed."""
        return min(share, cost.break_even * step_s / cost.seconds(timed_batch)) if share < cost.break_even else share


class OwnLoopPolicy(DeltaPolicy):
    """Each worker has its own data, batch size, optimizer and schedule, so healthy deltas differ widely in size."""

    def norm_limit(self, workers: int) -> float:
        return OUTLIER if workers >= MIN_TO_COMPARE else EXTREME

    def steps_and_lr(self, lease: LeaseRecord, header: Contribution) -> tuple[float, float]:
        return header.loop.steps if header.loop else 1, 1.0

    def timing(self, samples: int, batch: float, training_s: float, turnaround_s: float) -> tuple[float | None, float]:
        return None, training_s  # a share does not change the worker's batch size


class GradientPolicy:
    """A round is one step, and workers wait for its commit."""

    overlaps = False
    clips_outliers = False  # another worker recomputes them, so that the mode stays exact
    leases_per_worker = 1
    norm_carryover = 0.0

    def __init__(self, rules: Rules) -> None:
        # In lockstep, each round is exactly one batch, computed at the newest version.
        self.lockstep, self.min_steps = rules.quorum is None, 1
        self.suspicious_norm = math.inf if rules.random_loss else 3.0

    def norm_limit(self, workers: int) -> float:
        return OUTLIER

    def steps_and_lr(self, lease: LeaseRecord, header: Contribution) -> tuple[float, float]:
        return 1.0, 1.0  # a gradient's norm depends on neither

    def timing(self, samples: int, batch: float, training_s: float, turnaround_s: float) -> tuple[float, float]:
        return samples, turnaround_s  # the round waits for the worker's link too, so that counts against its speed

    def trial_share(self, share: float, cost: StepCost, timed_batch: float, step_s: float, max_batch: float) -> float:
        """A worker that kept pace at its one batch size gets twice as much, since only a larger share can show more."""
        has_kept_pace = 2 * timed_batch <= max_batch and cost.seconds(timed_batch) <= 2 * step_s
        return max(share, 2 * timed_batch + 0.5) if has_kept_pace else share
