"""The typed header of every message, and the Plan that a Welcome carries. docs/protocol.md tells their order.

Headers travel as MessagePack arrays, so the order of fields is part of the protocol: add fields at the end, with a
default. Everything that a worker sends has bounds, because the coordinator trusts none of it.
"""

import re
from typing import Annotated, Literal

import msgspec
import xxhash
from msgspec import Meta, Struct
from msgspec.structs import force_setattr

from swarm.errors import ProtocolError

MAX_NAME = 64
MAX_TEXT = 1000
MAX_PROBE = 256 * 1024  # bytes, in a Probe and in its Echo
MAX_PROBES = 512  # on one connection
MAX_METRICS = 128  # names, of up to MAX_NAME characters each
MAX_FETCH = 4 * 2**20  # bytes
# Every key has the name of an invitation. These two exist from the start: the key in join.txt, and the control key.
SHARED, OWNER = "join.txt", "owner"

Payload = bytes | memoryview
Natural = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Seconds = Annotated[float, Meta(ge=0, le=1e9)]
Digest = Annotated[bytes, Meta(max_length=16)]
Ranges = tuple[tuple[int, int], ...]
MetricName = Annotated[str, Meta(max_length=MAX_NAME)]
Quantize = Literal["none", "nf4", "int8"]
Weight = Annotated[float, Meta(ge=0, le=1e18)]

RefusalCode = Literal[
    "name_taken",
    "bad_name",
    "run_full",
    "other_protocol",
    "other_model",
    "bad_message",
    "replaced",
    "kicked",
    "revoked",
    "broken",
    "too_slow",
    "dropped",  # only after this one and the next does a worker connect again
    "restarting",
]


def why_invalid_name(name: str, what: str = "a worker") -> str | None:
    if len(name) <= MAX_NAME and re.fullmatch(r"\w[\w.@:+-]*( [\w.@:+-]+)*", name):
        return None
    return f"{name[:MAX_NAME]!r} cannot name {what}: use up to {MAX_NAME} letters, digits, spaces and . _ - + : @"


class Message(Struct, frozen=True, array_like=True):
    pass


def _sanitize(struct: Struct) -> None:
    """A peer's text ends up in logs and terminals, so it is cut short and cleared of control characters."""
    for name in struct.__struct_fields__:
        if isinstance(text := getattr(struct, name), str):
            force_setattr(struct, name, "".join(c if c.isprintable() else " " for c in text[:MAX_TEXT]))


class _WithText(Message, frozen=True):
    def __post_init__(self) -> None:
        _sanitize(self)


class Hardware(Struct, frozen=True, kw_only=True):
    device: str
    description: str
    cores: Natural
    threads: Natural
    memory_bytes: Natural
    simd: str

    def __post_init__(self) -> None:
        _sanitize(self)


# Between the two ends of a channel; never seen above it.


class Chunk(Message, frozen=True):
    """The next piece of the payload under way."""


class Credit(Message, frozen=True):
    """Every envelope acknowledges packets. A Credit also says when, which gives the sender a one-way delay."""

    clock_s: Seconds  # since the Credit's sender opened the channel


class Ping(Message, frozen=True):
    """Asks a silent peer for a Credit."""


# From a worker.


class Hello(Message, frozen=True):
    name: str
    instance: Natural  # random for each start of the worker: tells a reconnect from another worker of the same name
    hardware: Hardware
    loop_parameters: Natural | None = None  # only from a user's own loop: how many values its model trains


class Follow(Message, frozen=True):
    """In place of a Hello, from a follower, which gets commits and does not train."""


class Stamp(Struct, frozen=True, array_like=True):
    """Identifies a replica: its version, and the digest of its bits."""

    version: Natural
    digest: Digest


class Fetch(Message, frozen=True):
    """Before the Sync: asks for a piece of the frozen weights' file, or of a file of the base model."""

    file: Annotated[str, Meta(max_length=64)]  # the digest of its content, in hexadecimal
    offset: Natural
    size: Annotated[int, Meta(ge=1, le=MAX_FETCH)]


class Sync(Message, frozen=True):
    """What the worker has. The coordinator sends whatever is missing."""

    model: Digest  # of the manifest
    replica: Stamp | None = None
    download: Stamp | None = None  # a snapshot that was cut off, ...
    downloaded: Natural = 0  # ... and how many of its bytes arrived
    leases: Annotated[tuple[Natural, ...], Meta(max_length=8)] = ()
    unanswered: Natural | None = None  # the lease whose contribution still waits for its Verdict
    quantize: Quantize = "none"  # what the worker has done to its frozen weights


class Applied(Message, frozen=True):
    version: Natural
    exchange_s: Seconds | None = None  # from encoding a contribution until it was applied as a commit, or refused


class Heartbeat(Message, frozen=True):
    sent_at: float
    round_trip_s: Seconds | None = None
    memory_bytes: Natural = 0
    micro_batch: Natural | None = None


class LoopReport(Struct, frozen=True, array_like=True):
    """What only a user's own loop knows about its contribution."""

    steps: Annotated[int, Meta(ge=1, le=2**63 - 1)]  # of its optimizer
    has_loss: bool
    torch_seed: Digest | None  # a digest of it, unless the loop has asked for a seed of its own


class Contribution(Message, frozen=True):
    """A worker's delta or gradient for a lease. Payload: `split` bytes for the codec, then the changed buffers."""

    lease: Natural
    samples: Natural  # how many of the lease's samples were trained on, from its start
    count: Natural  # what the loss is a mean over, such as tokens; the contribution's weight
    loss: float
    seconds: Seconds
    split: Natural
    loop: LoopReport | None = None


class Model(Message, frozen=True):
    """Answers ModelWanted. Payload: `split` bytes of a ModelOffer, then its tensors as safetensors."""

    split: Natural


class Metrics(Message, frozen=True):
    """What a user's own loop has logged since its last such message."""

    means: Annotated[dict[MetricName, float], Meta(max_length=MAX_METRICS)]


class Scored(_WithText, frozen=True):
    """Answers a Validate, with sums over its samples."""

    id: Natural
    loss_sum: float = 0.0
    count: Weight = 0.0  # what the loss is summed over, such as tokens
    metrics: Annotated[dict[MetricName, tuple[float, Weight]], Meta(max_length=MAX_METRICS)] = {}  # sums and counts
    fault: str | None = None


class Release(_WithText, frozen=True):
    """Gives a lease back without a contribution."""

    lease: Natural
    samples: Natural = 0
    seconds: Seconds = 0.0
    fault: str | None = None


class Leave(_WithText, frozen=True):
    reason: str
    blames_user_code: bool = False  # it did something unsupported, and would do so on any worker
    wants_final_weights: bool = False  # if its last contribution has finished the run, the worker stays for them
    failed: bool = False


# From the coordinator.


class Welcome(Message, frozen=True):
    """Payload: the Plan."""

    version: int
    heartbeat_timeout_s: float


class ModelWanted(Message, frozen=True):
    """Before the Welcome, to the first worker of a run that has no model yet."""


class Refusal(_WithText, frozen=True):
    code: RefusalCode
    reason: str


REVOKED = Refusal("revoked", "the run's owner has revoked its invitation")
RESTARTING = Refusal("restarting", "the run's owner has stopped it for a restart")


class HeartbeatAck(Message, frozen=True):
    sent_at: float  # the Heartbeat's, from which the worker gets the round trip


class FilePiece(Message, frozen=True):
    """Answers a Fetch. Payload: bytes of the file, from `offset` on."""

    file: str
    offset: int
    total: int | None  # the file's size; None if the coordinator does not have it


class Snapshot(Message, frozen=True):
    """Payload: from byte `offset` on, the replica in fp32 and then the buffers."""

    version: int
    digest: bytes
    offset: int = 0


class Commit(Message, frozen=True):
    """Payload: as in a Contribution. `digest` is of the replica at `version`."""

    version: int
    digest: bytes
    split: int
    step: Natural = 0  # the run's, after this commit


class Lease(Message, frozen=True):
    """Samples for a worker to train on. Payload: whatever the recipe sends with them, such as their data."""

    id: int
    positions: Ranges
    step: int  # its place in the learning rate schedule
    steps: int
    budget_s: float | None = None  # after this much training, send what is finished
    lr_scale: float = 1.0  # multiplies the schedule's learning rate
    fewer_steps: int | None = None  # a slow worker takes only so many, spread over the same `steps` of the schedule

    @property
    def samples(self) -> int:
        return sum(stop - start for start, stop in self.positions)

    @property
    def optimizer_steps(self) -> int:
        return min(self.fewer_steps or self.steps, self.samples)


class Validate(Message, frozen=True):
    """Validation samples to score on the replica, between a Pause and a Resume. Payload: whatever the recipe sends."""

    id: int
    version: int
    start: int
    stop: int
    batch_size: int  # at most


class Void(Message, frozen=True):
    """Cancels a lease, or a Validate."""

    lease: int


class Verdict(_WithText, frozen=True):
    """What became of a contribution."""

    lease: int
    outcome: Literal["pending", "committed", "refused", "missing"]
    version: int | None = None
    reason: str = ""
    start_over: bool = False  # reset to the replica as after a refusal, although the contribution was committed


class Pause(Message, frozen=True):
    pass


class Resume(Message, frozen=True):
    pass


class Shutdown(_WithText, frozen=True):
    reason: str
    failed: bool = False


class Ended(_WithText, frozen=True):
    """The Shutdown of a follower or of a user's own loop. It does not overtake the last weights."""

    reason: str
    failed: bool
    version: int
    is_complete: bool = False  # the run has trained all of its steps


# Between the command line and the coordinator.


class Request(Message, frozen=True):
    command: Literal["status", "outline", "pause", "resume", "save", "stop", "kick", "invite", "revoke"]
    argument: Annotated[str, Meta(max_length=4096)] | None = None
    run_dir: tuple[bytes, ...] = ()  # identifies the directory that the command names, since a copy has the same keys
    keep_workers: bool = False  # with stop


class Reply(_WithText, frozen=True):
    """Payload: the result as JSON."""

    error: str | None = None
    usage: bool = False  # the error is the caller's mistake
    other_run_dir: bool = False  # the request was for another directory, and nothing was done


class RunOutline(Struct, frozen=True):
    """The result of the request `outline`: what a machine may want to know before it joins."""

    swarm: str  # the coordinator's version
    state: str
    needs_user_code: bool
    download_bytes: Natural  # at most, for a new worker
    up_bytes: Natural  # an estimate for that worker in one round, as is the next
    down_bytes: Natural
    round_s: Seconds | None  # None unless the run is training
    own_loop: bool = False

    def __post_init__(self) -> None:
        _sanitize(self)


class Probe(Message, frozen=True):
    """Times the link. Payload: filler, which is dropped."""

    echo_bytes: Annotated[int, Meta(ge=0, le=MAX_PROBE)]


class Echo(Message, frozen=True):
    """Payload: as much filler as the Probe asked for."""


TYPES: dict[int, type[Message]] = {
    1: Chunk,
    2: Credit,
    3: Ping,
    10: Hello,
    11: Sync,
    12: Applied,
    13: Heartbeat,
    14: Contribution,
    15: Release,
    16: Leave,
    17: Follow,
    18: Model,
    19: Metrics,
    20: Fetch,
    21: Scored,
    30: Welcome,
    31: Refusal,
    32: HeartbeatAck,
    33: FilePiece,
    34: Snapshot,
    35: Commit,
    36: Lease,
    37: Void,
    38: Verdict,
    39: Pause,
    40: Resume,
    41: Shutdown,
    42: Ended,
    43: ModelWanted,
    44: Validate,
    50: Request,
    51: Reply,
    52: Probe,
    53: Echo,
}
WITH_PAYLOAD = (Chunk, Contribution, Model, Welcome, FilePiece, Snapshot, Commit, Lease, Validate, Reply, Probe, Echo)
# These overtake queued messages and need no credit.
URGENT = (Credit, Ping, Heartbeat, HeartbeatAck, Refusal, Shutdown)


class TensorSpec(Struct, frozen=True, array_like=True):
    name: str
    role: Literal["trained", "frozen", "buffer", "initial"]  # the last is a copy of another tensor as it was at step 0
    shape: tuple[int, ...]
    dtype: str

    def __str__(self) -> str:
        return f"{self.shape} {self.dtype} ({self.role})"


class Manifest(Struct, frozen=True):
    """What two processes must agree on to train together. Tied tensors are listed once, under their first name."""

    tensors: tuple[TensorSpec, ...]
    samples: int

    def digest(self) -> bytes:
        return xxhash.xxh3_64_digest(msgspec.msgpack.encode(self))

    def difference(self, run: "Manifest") -> str | None:
        """The first difference from the run's manifest, as text for an error, or None if they are equal."""
        ours, theirs = ({tensor.name: tensor for tensor in each.tensors} for each in (self, run))
        for name in ours | theirs:
            if ours.get(name) != theirs.get(name):
                return f"{name} is {ours.get(name, 'absent')} here and {theirs.get(name, 'absent')} in the run"
        if self.samples != run.samples:
            return f"the data has {self.samples} samples here and {run.samples} in the run"
        return None if self == run else "the tensors are in another order here than in the run"


class LoopSpec(Struct, frozen=True):
    """What a run of users' own loops knows of its model, besides the manifest."""

    tied: dict[str, str]  # each further name of a tied tensor, and its first one
    base: dict[str, str]  # a digest of each frozen parameter that stays on the workers, and is not in the manifest


class ModelOffer(Struct, frozen=True):
    """The model that the first worker brings to such a run."""

    manifest: Manifest
    spec: LoopSpec


class OptimizerSettings(Struct, frozen=True):
    optimizer: str
    lr: float
    min_lr: float
    warmup_steps: int
    steps: int
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    clip_norm: float
    schedule: Literal["cosine", "linear", "wsd", "constant"] = "cosine"
    decay_steps: int = 0  # of wsd
    matrices: dict[str, int] = {}  # the tensors that SOAP or Muon steps, each with the axis of its inputs


class Plan(Struct, frozen=True):
    manifest: Manifest
    recipe: bytes  # what the coordinator's recipe tells a worker's trainer; opaque to everything between them
    seed: int
    mode: Literal["delta", "gradient"]
    up_codec: str
    down_codec: str
    optimization: OptimizerSettings
    residual_decay: float  # in delta mode: the fraction of its residual that a worker drops each round
    frozen: bytes = b""  # the digest of the frozen and the initial tensors
    loop: LoopSpec | None = None  # set if the workers train in their own loops
    adapters_only: bool = False  # the manifest has only what is trained, and each worker loads the base model itself


def read_plan(payload: Payload) -> Plan:
    try:
        return msgspec.msgpack.decode(payload, type=Plan)
    except msgspec.MsgspecError as error:
        raise ProtocolError(f"cannot read the run's plan ({error}): install the coordinator's version") from None
