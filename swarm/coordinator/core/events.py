"""What the state machine is told (events, in the past tense) and what it asks for (actions, in the imperative)."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from swarm.bus.messages import SHARED, Commit, Contribution, Message, Payload, Stamp
from swarm.coordinator.core.ledger import Positions
from swarm.events import Departure, JoinEvent, LeaveEvent

Sketch = NDArray[np.float32]  # a short vector with the direction of a contribution


class MessageArrived(NamedTuple):
    peer: int
    message: Message
    invitation: str = SHARED  # the name of the peer's key


class ContributionArrived(NamedTuple):
    """`RoundRunner` has checked the whole payload. A valid one has a `norm`, and an unusable one a `flaw`."""

    peer: int
    header: Contribution
    update: object  # the checked payload, which Merge passes back to `RoundRunner`
    norm: float = 0.0
    buffer_norm: float = 0.0  # of the change to the buffers
    flaw: str | None = None
    sketch: Sketch | None = None


class PeerLost(NamedTuple):
    peer: int
    reason: str


class RoundCommitted(NamedTuple):
    """The answer to CloseRound, which comes before any other event. The commit is on disk by now."""

    commit: Commit
    payload: Payload


class PauseSet(NamedTuple):
    paused: bool


class KickAsked(NamedTuple):
    name: str


class InvitationsSet(NamedTuple):
    invited: frozenset[str]  # the people who have a key of their own
    shared_serial: int  # as in `Keys`
    revoked: str | None = None  # the invitation whose workers are to go


class ValidationAsked(NamedTuple):
    """The workers are to validate the current version."""

    samples: int
    batch_size: int
    is_last: bool = False  # then no round follows, even if samples remain


class RunEnded(NamedTuple):
    reason: str
    failed: bool = False
    keep_workers: bool = False  # they are paused, and at SocketClosing told to dial again


class SocketClosing(NamedTuple):
    """The last event, some time after RunEnded."""


class TimePassed(NamedTuple):
    pass


Event = (
    MessageArrived
    | ContributionArrived
    | PeerLost
    | RoundCommitted
    | PauseSet
    | KickAsked
    | InvitationsSet
    | ValidationAsked
    | RunEnded
    | SocketClosing
    | TimePassed
)


class Send(NamedTuple):
    """`RoundRunner` adds the payload of a Lease or a Validate."""

    peer: int
    message: Message
    payload: Payload = b""


class SendWelcome(NamedTuple):
    peer: int
    name: str | None  # a follower has none


class SendFile(NamedTuple):
    peer: int
    file: str
    offset: int
    size: int | None = None  # by default all the rest


class SendSnapshot(NamedTuple):
    """`replica` is the one whose snapshot is pinned, or else the current one, which is then pinned in its place."""

    peer: int
    replica: Stamp
    offset: int


class SendFinalWeights(NamedTuple):
    """A Snapshot of the master weights, at the end of a run of own loops."""

    peer: int


class Dismiss(NamedTuple):
    peer: int
    message: Message


class Merge(NamedTuple):
    update: object
    weight: float
    scale: float  # below 1 for a contribution that is clipped
    with_buffers: bool


class CloseRound(NamedTuple):
    positions: Positions
    round_fraction: float  # the fraction of a full round that these positions are
    effective_workers: float  # how many equal workers would give a mean with this much noise
    loss: float | None
    contributors: int
    worker_count: int
    lag: float = 0.0  # the fraction of the round's training that was done before its workers had the previous commit
    worker_steps: int | None = None  # with own loops: their optimizer steps, summed
    names: tuple[str, ...] = ()  # of the contributors, whose totals include this round already
    invitations: tuple[str, ...] = ()  # by which they came. A name may have passed to another invitation since


class ValidationDone(NamedTuple):
    """It comes before any further CloseRound, so the replica is still the one that was scored."""

    loss_sum: float
    loss_count: float
    metrics: dict[str, tuple[float, float]]  # sums and counts
    quantize: str
    fault: str | None = None  # if no worker could score some of the samples


class JoinFailed(NamedTuple):
    """For the timeline. Callbacks get no LeaveEvent, since they have had no JoinEvent."""

    name: str
    reason: str
    departure: Departure


class EndRun(NamedTuple):
    failure: str | None = None
    blames_user_code: bool = False


Action = (
    Send
    | SendWelcome
    | SendFile
    | SendSnapshot
    | SendFinalWeights
    | Dismiss
    | Merge
    | CloseRound
    | ValidationDone
    | EndRun
    | JoinEvent
    | JoinFailed
    | LeaveEvent
)
