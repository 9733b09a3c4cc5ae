"""What a run reports: events for callbacks, its status, and its summary.

Users read them and run directories store them, so fields go by name alone, and a new one needs a default.
"""

from typing import Literal

from msgspec import Struct

from swarm.bus.messages import Hardware

WorkerState = Literal["pending", "active", "paused", "dead"]
RunState = Literal["waiting", "running", "paused", "finished", "stopped", "failed"]


class JoinEvent(Struct, frozen=True, kw_only=True):
    """A worker has caught up and can take work."""

    name: str
    hardware: Hardware
    worker_count: int


class LeaveEvent(Struct, frozen=True, kw_only=True):
    name: str
    reason: str
    worker_count: int


class CommitEvent(Struct, frozen=True, kw_only=True):
    """Also a line of metrics.jsonl. Samples, seconds and bytes are totals since the run began."""

    version: int
    step: int
    loss: float | None  # None if nothing in the round was counted
    lr: float
    worker_count: int
    contributors: int
    samples: int
    seconds: float
    bytes_up: int
    bytes_down: int
    snapshot_bytes: int
    dense_bytes: int  # what fp32 gradients up and weights down, for every worker at every step, would have taken

    @property
    def bytes_saved_ratio(self) -> float:
        return _times_fewer(self)


def before_any_commit(lr: float) -> CommitEvent:
    return CommitEvent(
        version=0,
        step=0,
        loss=None,
        lr=lr,
        worker_count=0,
        contributors=0,
        samples=0,
        seconds=0.0,
        bytes_up=0,
        bytes_down=0,
        snapshot_bytes=0,
        dense_bytes=0,
    )


class CheckpointEvent(Struct, frozen=True, kw_only=True):
    path: str
    step: int
    version: int


class ValidationEvent(Struct, frozen=True, kw_only=True):
    """Also a line of validation.jsonl."""

    version: int
    step: int
    seconds: float
    validation_loss: float
    validation_perplexity: float | None = None


Event = JoinEvent | LeaveEvent | CommitEvent | CheckpointEvent | ValidationEvent
EVENT_NAMES: dict[type[Event], str] = {
    JoinEvent: "join",
    LeaveEvent: "leave",
    CommitEvent: "commit",
    CheckpointEvent: "checkpoint",
    ValidationEvent: "validation",
}


class WorkerStatus(Struct, frozen=True, kw_only=True):
    name: str
    state: WorkerState
    samples: int
    samples_per_s: float | None
    bytes_up: int
    bytes_down: int
    contributions: int
    refused: int
    connected_s: float
    round_trip_s: float | None
    memory_bytes: int | None
    micro_batch: int | None
    hardware: Hardware
    exchange_s: float | None = None  # from a hand-in to its commit, less the wait for other workers
    loss: float | None = None  # the training loss of its last contribution
    agreement: float | None = None  # the cosine of its updates with the other workers', as a moving average


class Status(Struct, frozen=True, kw_only=True):
    state: RunState
    step: int
    steps: int
    version: int
    lr: float
    loss: float | None
    validation_loss: float | None
    samples: int
    samples_per_s: float
    waiting_for: str | None
    last_checkpoint: str | None
    workers: tuple[WorkerStatus, ...]
    local_steps: int = 1  # in the rounds that are being leased
    validation_perplexity: float | None = None  # for the built-in text task
    seconds: float = 0.0
    remaining_s: float | None = None
    bytes_saved_ratio: float | None = None
    warnings: tuple[str, ...] = ()

    def worker(self, name: str) -> WorkerStatus:
        """Raises KeyError if no worker of that name is listed."""
        return {worker.name: worker for worker in self.workers}[name]


class Summary(Struct, frozen=True, kw_only=True):
    state: Literal["finished", "stopped"]
    step: int
    version: int
    samples: int
    loss: float | None
    validation_loss: float | None
    seconds: float
    parameters: int
    bytes_up: int
    bytes_down: int
    snapshot_bytes: int
    dense_bytes: int
    validation_perplexity: float | None = None  # for the built-in text task

    @property
    def bytes_saved_ratio(self) -> float:
        return _times_fewer(self)


def _times_fewer(run: CommitEvent | Summary) -> float:
    """How many times fewer bytes than dense fp32 both ways, snapshots apart."""
    return run.dense_bytes / max(1, run.bytes_up + run.bytes_down - run.snapshot_bytes)
