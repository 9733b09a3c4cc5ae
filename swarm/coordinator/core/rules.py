"""The settings that the core goes by, and what each mode makes of rounds."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Rules:
    mode: Literal["delta", "gradient"]
    total_samples: int
    batch_size: int
    local_steps: int
    auto_steps: bool = False  # then `local_steps` is the least
    shares_rate: bool = False  # whether the workers' learning rate falls with their number
    schedule: Callable[[int], float] = lambda step: 1.0  # the part of the peak learning rate that applies to a step
    random_loss: bool = False  # then sound workers' updates differ widely even on the same samples
    quorum: int | None = None
    max_staleness: int = 8
    min_workers: int = 1
    start_workers: int = 0  # wait for so many before the first lease only
    max_workers: int | None = None
    rejoin: bool = True
    model_digest: bytes = b""
    frozen_digest: bytes = b""

    @property
    def overlaps(self) -> bool:
        """Workers train on during an exchange. So they hold a lease ahead, and a slow one holds nobody up."""
        return self.mode == "delta"

    @property
    def lockstep(self) -> bool:
        """Each round is exactly one batch, computed at the newest version."""
        return self.mode == "gradient" and self.quorum is None

    @property
    def leases_per_worker(self) -> int:
        return 2 if self.overlaps else 1
