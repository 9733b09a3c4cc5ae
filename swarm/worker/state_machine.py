"""The worker's decisions, with no socket, clock or tensor: `WorkerStateMachine.handle(event) -> actions`.

Invariants:
- Leases are worked on in order, and each is answered once: by a Contribution or a Release.
- A worker that `overlaps` trains on while its contribution is under way, but at most one is unanswered. The weights
  hold that one, on top of the replica, until the commit that its verdict names takes it out again.
- The weights hold no work that will not be credited: a refusal, or losing a lease that was begun, resets them. After
  a refusal, or a verdict that says to start over, the lease under way starts again from its first sample.
- Validation samples come before any other work, and are scored only on the version that they name.

The coordinator answers a Sync with whatever the worker lacks, and then with a Pause or a Resume. Until then the worker
sends nothing else. A follower runs this machine too, and never gets a lease.
"""

from dataclasses import dataclass
from typing import NamedTuple

from swarm.bus import messages as m
from swarm.bus.channel import Delivery
from swarm.errors import ProtocolError


class Welcomed(NamedTuple):
    pass


class ConnectionLost(NamedTuple):
    unfinished: Delivery | None = None


class Trained(NamedTuple):
    """Answers Train: the lease's first `done` samples are now trained."""

    done: int
    seconds: float


class Encoded(NamedTuple):
    """Answers Encode."""

    header: m.Contribution
    payload: m.Payload


class Validated(NamedTuple):
    """Answers Score: the samples before `done` are scored. `answer` comes with the last of them, or with a fault."""

    done: int
    answer: m.Scored | None


class TrainingFailed(NamedTuple):
    """Answers Train or Encode. Without a reason, neither the samples nor the worker are to blame."""

    reason: str | None


class Diverged(NamedTuple):
    """Answers LoadSnapshot or ApplyCommit, if the replica then has another digest than it should."""


class LeaveAsked(NamedTuple):
    message: m.Leave = m.Leave("it was asked to stop")


class Idle(NamedTuple):
    """No message is waiting. Work is only started now, so that commits are applied between steps."""

    now: float


Event = (
    Delivery | Welcomed | ConnectionLost | Trained | Encoded | Validated | TrainingFailed | Diverged | LeaveAsked | Idle
)


class Send(NamedTuple):
    message: m.Message
    payload: m.Payload = b""


class LoadSnapshot(NamedTuple):
    digest: bytes
    payload: m.Payload


class ApplyCommit(NamedTuple):
    commit: m.Commit
    payload: m.Payload
    own_contribution: Encoded | None  # this worker's contribution to it


class Reset(NamedTuple):
    """Set the weights back to the replica, plus a contribution that is still unanswered."""

    keeps: Encoded | None


class Train(NamedTuple):
    lease: m.Lease
    payload: m.Payload
    start: int


class Encode(NamedTuple):
    lease: int
    samples: int
    seconds: float


class Score(NamedTuple):
    """One batch of the validation samples, from `start` on, with the replica in place of the worker's own weights."""

    request: m.Validate
    payload: m.Payload
    start: int


class Exit(NamedTuple):
    pass


Action = Send | LoadSnapshot | ApplyCommit | Reset | Train | Encode | Score | Exit


@dataclass
class _Work:
    lease: m.Lease
    payload: m.Payload
    done: int = 0
    seconds: float = 0.0


class WorkerStateMachine:
    def __init__(
        self, overlaps: bool, model_digest: bytes, stamp: m.Stamp | None = None, quantize: m.Quantize = "none"
    ) -> None:
        """`stamp` names the weights that the worker built for itself. If they are the run's, it needs no snapshot."""
        self._overlaps, self._model_digest, self._quantize = overlaps, model_digest, quantize
        self.stamp = stamp
        self._download: tuple[m.Stamp, bytearray] | None = None
        self._work: list[_Work] = []
        self._scoring: list[Score] = []
        self._unanswered: Encoded | None = None
        self._committed_at: int | None = None
        self._sent_at: float | None = None  # of the last contribution, unless its exchange says nothing of the link
        self._reported: m.Stamp | None = None
        self._leaving: m.Leave | None = None
        self._connected = self._synced = self._paused = self._left = False

    def handle(self, event: Event) -> list[Action]:
        match event:
            case Delivery(message, payload):
                return self._on_message(message, payload)
            case Idle(now):
                return self._report(now) + self._next(now)
            case Trained(done, seconds):
                self._work[0].done = done
                self._work[0].seconds += seconds
            case Encoded(header, payload):
                del self._work[0]
                self._unanswered, self._committed_at = event, None
                return [Send(header, payload)]
            case Validated(done, None):
                self._scoring[0] = self._scoring[0]._replace(start=done)
            case Validated(_, m.Scored() as answer):
                del self._scoring[0]
                return [Send(answer)]
            case TrainingFailed(reason):
                self._sent_at = None
                release = m.Release(self._work.pop(0).lease.id, fault=reason)
                return [Reset(self._unanswered), Send(release)]
            case Welcomed():
                self._connected = True
                return self._sync()
            case Diverged():
                self.forget(None)
                return self._sync()
            case ConnectionLost(unfinished):
                self._connected = self._synced = False
                if unfinished and isinstance(unfinished.message, m.Snapshot):
                    self._download = self._downloaded(unfinished.message, unfinished.payload)
            case LeaveAsked(message):
                self._leaving = message
        return []

    @property
    def leases(self) -> list[m.Lease]:
        return [work.lease for work in self._work]

    def holds(self, version: int) -> bool:
        return self.stamp is not None and self.stamp.version == version

    def _on_message(self, message: m.Message, payload: m.Payload) -> list[Action]:
        match message:
            case m.FilePiece():
                return []  # the worker had the file, or got it sooner
            case m.Validate(version=version, start=start):
                self._scoring += [Score(message, payload, start)] * self.holds(version)
                return []
            case m.Snapshot():
                whole = memoryview(self._downloaded(message, payload)[1]) if message.offset else payload
                self.forget(m.Stamp(message.version, message.digest))
                return [LoadSnapshot(message.digest, whole)]
            case m.Pause() | m.Resume() | m.Commit() | m.Lease() | m.Void() | m.Verdict() if self.stamp is None:
                return []  # sent before the coordinator knew that a snapshot is needed
            case m.Pause() | m.Resume():
                self._synced, self._paused = True, isinstance(message, m.Pause)
                return []
            case m.Commit():
                return self._on_commit(message, payload)
            case m.Lease():
                self._work.append(_Work(message, payload))
                return []
            case m.Void(lease=lease):
                return self._on_void(lease)
            case m.Verdict():
                return self._on_verdict(message)
        raise ProtocolError(f"the coordinator sent a {type(message).__name__}, which no worker takes")

    def _on_commit(self, commit: m.Commit, payload: m.Payload) -> list[Action]:
        assert self.stamp is not None
        if commit.version != self.stamp.version + 1:
            raise ProtocolError(f"the coordinator sent version {commit.version} after {self.stamp.version}")
        self.stamp, own_contribution = m.Stamp(commit.version, commit.digest), None
        if commit.version == self._committed_at:
            own_contribution, self._unanswered, self._committed_at = self._unanswered, None, None
        return [ApplyCommit(commit, payload, own_contribution)]

    def _on_void(self, lease: int) -> list[Action]:
        self._scoring = [each for each in self._scoring if each.request.id != lease]
        work = next((work for work in self._work if work.lease.id == lease), None)
        if work is None:
            return []  # the lease's contribution is on the way, and will be refused
        self._work.remove(work)
        release = Send(m.Release(lease, work.done, work.seconds))
        return [Reset(self._unanswered), release] if work.done else [release]

    def _on_verdict(self, verdict: m.Verdict) -> list[Action]:
        if self._unanswered is None or verdict.lease != self._unanswered.header.lease:
            return []
        if verdict.outcome == "missing":
            return [Send(*self._unanswered)]
        self._committed_at = verdict.version
        if verdict.outcome != "refused" and not verdict.start_over:
            return []
        self._unanswered = None
        for work in self._work:
            work.done, work.seconds = 0, 0.0
        return [Reset(None)]

    def _sync(self) -> list[Action]:
        self._synced, self._reported, self._sent_at, self._scoring = False, None, None, []
        stamp, received = self._download or (None, b"")
        leases = tuple(work.lease.id for work in self._work)
        unanswered = self._unanswered.header.lease if self._unanswered else None
        sync = m.Sync(self._model_digest, self.stamp, stamp, len(received), leases, unanswered, self._quantize)
        return [Send(sync)]

    def forget(self, stamp: m.Stamp | None) -> None:
        """Drop all leases, the unanswered contribution and any partial download. The replica is now at `stamp`."""
        self.stamp = stamp
        self._download = self._unanswered = self._committed_at = None
        self._work.clear()

    def _downloaded(self, snapshot: m.Snapshot, payload: m.Payload) -> tuple[m.Stamp, bytearray]:
        received = self._download[1] if self._download and snapshot.offset else bytearray()
        received += payload
        return m.Stamp(snapshot.version, snapshot.digest), received

    def _report(self, now: float) -> list[Action]:
        """Report each new version, and how long an exchange took. A refused one counts too: it may lengthen rounds."""
        if not self._synced or self.stamp is None:
            return []
        exchange_s = None
        if self._sent_at is not None and self._unanswered is None:
            exchange_s, self._sent_at = now - self._sent_at, None
        elif self.stamp == self._reported:
            return []
        self._reported = self.stamp
        return [Send(m.Applied(self.stamp.version, exchange_s))]

    def _next(self, now: float) -> list[Action]:
        if self._left or (self._leaving and not self._connected):
            return [] if self._connected else [Exit()]
        if self._scoring and self._synced and not self._leaving:
            assert self.holds(self._scoring[0].request.version), "the coordinator voids them before it commits"
            return [self._scoring[0]]
        work = self._work[0] if self._work else None
        may_send = self._synced and not (self._overlaps and self._unanswered)
        if work and work.done and may_send and (self._leaving or _is_finished(work)):
            self._sent_at = now
            return [Encode(work.lease.id, work.done, work.seconds)]
        if self._leaving:
            if work and work.done and not self._paused:
                return []  # wait for the verdict, after which this work can be sent
            self._left = True
            return [Send(self._leaving)]
        if work and work.done < work.lease.samples and not self._paused:
            return [Train(work.lease, work.payload, work.done)]
        return []


def _is_finished(work: _Work) -> bool:
    return work.done >= work.lease.samples or (work.lease.budget_s is not None and work.seconds > work.lease.budget_s)
