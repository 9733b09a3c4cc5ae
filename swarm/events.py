"""What a run reports: events for callbacks, its status, and its summary.

In a *round*, workers send their updates and the coordinator merges them. It ends with a *commit*, the merged update
that every worker applies, and `version` counts the commits. Traffic is counted from the workers' side: up is to the
coordinator. Users read these structs and run directories store them, so a new field needs a default.
"""

from typing import Any, Literal

from msgspec import Struct

from swarm.bus.messages import SHARED, Hardware

WorkerState = Literal["pending", "active", "paused", "dead"]
# Why a worker is dead. It is "done" if it stayed to the run's end, and "away" if it has not come back after a restart.
Departure = Literal["done", "left", "failed", "lost", "removed", "away"]
ValidatedWeights = Literal["master", "replica"]  # the coordinator validates the first, and workers the second
RunState = Literal["waiting", "running", "paused", "finished", "stopped", "failed"]


class _WithMetrics(Struct, frozen=True, kw_only=True):
    def __hash__(self) -> int:
        """Without the metrics, since a dict has no hash."""
        return hash(tuple(getattr(self, name) for name in self.__struct_fields__ if name != "metrics"))


class JoinEvent(Struct, frozen=True, kw_only=True):
    """A worker has downloaded the current weights and is ready to train."""

    name: str
    hardware: Hardware
    worker_count: int


class LeaveEvent(Struct, frozen=True, kw_only=True):
    """A worker has left, was kicked or was lost."""

    name: str
    reason: str
    worker_count: int
    departure: Departure = "left"


class CommitEvent(_WithMetrics, frozen=True, kw_only=True):
    """A round has ended. Also a line of metrics.jsonl. Samples, seconds and bytes are totals since the run began."""

    version: int
    step: int
    loss: float | None  # the round's training loss; None if no token or sample counted toward it
    lr: float
    worker_count: int
    contributors: int  # the workers whose updates were merged in this round
    samples: int
    seconds: float
    bytes_up: int
    bytes_down: int
    snapshot_bytes: int  # the part of those two that carried whole weights, as to a joining worker
    dense_bytes: int  # what fp32 gradients up and weights down, for every worker at every step, would have taken
    metrics: dict[str, float] = {}  # what workers passed to `JoinedRun.log` during the round, averaged
    idle_seconds: float = 0.0  # the part of `seconds` spent paused, or waiting for workers or their validation

    @property
    def bytes_saved_ratio(self) -> float:
        return _bytes_saved_ratio(self)


class CheckpointEvent(Struct, frozen=True, kw_only=True):
    """A checkpoint has been written."""

    path: str
    step: int
    version: int


class ValidationEvent(_WithMetrics, frozen=True, kw_only=True):
    """A validation has finished. Also a line of validation.jsonl."""

    version: int
    step: int
    seconds: float
    validation_loss: float
    validation_perplexity: float | None = None
    metrics: dict[str, float] = {}  # of `Task.metrics`
    weights: ValidatedWeights = "master"
    quantize: str | None = None  # the `--quantize` of the workers that scored it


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
    state: WorkerState  # pending until it has the current weights
    samples: int
    samples_per_s: float | None
    bytes_up: int
    bytes_down: int
    contributions: int  # its updates that were merged
    refused: int  # its updates that were not
    connected_s: float
    round_trip_s: float | None
    memory_bytes: int | None
    micro_batch: int | None
    hardware: Hardware
    exchange_s: float | None = None  # from sending an update to getting the commit, less the wait for other workers
    loss: float | None = None  # the training loss of its last update
    agreement: float | None = None  # the cosine of its updates with the other workers', as a moving average
    invitation: str = SHARED  # by whose key it came: a name of `swarm invite`, "join.txt", or "owner" for swarm train's
    departure: Departure | None = None  # only if it is dead
    recent_share: float | None = None  # its fraction of the samples of the last 20 rounds


class InvitationStatus(Struct, frozen=True, kw_only=True):
    name: str
    samples: int  # of all workers that have come by it
    revoked: bool


class Status(_WithMetrics, frozen=True, kw_only=True):
    """The run at one moment, as `Coordinator.status` and `swarm status --json` give it."""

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
    local_steps: int = 1  # the current length of a round
    validation_perplexity: float | None = None  # for the built-in text task
    seconds: float = 0.0
    remaining_s: float | None = None
    bytes_saved_ratio: float | None = None
    warnings: tuple[str, ...] = ()
    metrics: dict[str, float] = {}  # the newest value of each: of `Task.metrics`, or of `JoinedRun.log`
    invitations: tuple[InvitationStatus, ...] = ()
    failure: str | None = None  # why the run failed, or had to stop. A failed run without one was killed
    validation_step: int | None = None  # the step that `validation_loss` is of

    def worker(self, name: str) -> WorkerStatus:
        """Raises KeyError if no worker of that name is listed."""
        return {worker.name: worker for worker in self.workers}[name]


class Summary(_WithMetrics, frozen=True, kw_only=True):
    """The result of a run, also stored as summary.json. The traffic fields are as in `CommitEvent`."""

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
    metrics: dict[str, float] = {}  # as in `Status`, at the end
    validation_weights: ValidatedWeights | None = None  # these two are as `weights` and `quantize` of a ValidationEvent
    validation_quantize: str | None = None

    @property
    def bytes_saved_ratio(self) -> float:
        return _bytes_saved_ratio(self)


def before_any_commit(lr: float) -> CommitEvent:
    """The progress of a run that has not trained yet."""
    fields: dict[str, Any] = dict.fromkeys(CommitEvent.__struct_fields__, 0)
    fields |= {"loss": None, "lr": lr, "seconds": 0.0, "idle_seconds": 0.0, "metrics": {}}
    return CommitEvent(**fields)


def exchanged_bytes(run: CommitEvent | Summary) -> int:
    """In both directions, not counting snapshots."""
    return run.bytes_up + run.bytes_down - run.snapshot_bytes


def training_seconds(before: CommitEvent, after: CommitEvent) -> float:
    """The time between two commits, less that in which the run was idle."""
    return after.seconds - before.seconds - (after.idle_seconds - before.idle_seconds)


def _bytes_saved_ratio(run: CommitEvent | Summary) -> float:
    """How many times fewer bytes the run exchanged than dense fp32 training would have, not counting snapshots."""
    return run.dense_bytes / max(1, exchanged_bytes(run))
