"""What the Welcome tells a worker: the model's tensors, and how to train them."""

from typing import Literal

import msgspec
import xxhash
from msgspec import Struct

from swarm.bus.messages import Payload
from swarm.bus.recipe import TextRecipe
from swarm.errors import ProtocolError


class TensorSpec(Struct, frozen=True, array_like=True):
    name: str
    role: Literal["trained", "frozen", "buffer"]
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
        """How this one differs from the run's, in words."""
        ours, theirs = ({tensor.name: tensor for tensor in each.tensors} for each in (self, run))
        for name in ours | theirs:
            if ours.get(name) != theirs.get(name):
                return f"{name} is {ours.get(name, 'absent')} here and {theirs.get(name, 'absent')} in the run"
        if self.samples != run.samples:
            return f"the data has {self.samples} samples here and {run.samples} in the run"
        return None if self == run else "the tensors are in another order here than in the run"


class SampleMark(Struct, frozen=True, array_like=True):
    """A part is None if it is random."""

    index: int
    exact: int | None  # a digest of the sample's shapes, integers and text
    floats: tuple[float, float] | None  # a weighted sum of its floats, and their norm


class Fingerprint(Struct, frozen=True):
    """Of a user's Task, beyond its tensors."""

    samples: tuple[SampleMark, ...]
    layers: dict[str, int]  # how many of each kind
    optimizer: str
    weights: bytes  # a digest of the seeded model, ...
    loss: float | None  # ... and its loss on the first of those samples

    @property
    def has_random_loss(self) -> bool:
        """Whether the loss draws random numbers even in evaluation mode, as rollouts and diffusion do."""
        return self.loss is None and all(mark.exact is not None and mark.floats is not None for mark in self.samples)


class Optimization(Struct, frozen=True):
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


class Plan(Struct, frozen=True):
    manifest: Manifest
    recipe: TextRecipe | None  # None when the run trains a task of its user's
    seed: int
    mode: Literal["delta", "gradient"]
    up_codec: str
    down_codec: str
    optimization: Optimization
    fade: float = 0.0  # in delta mode: the part of its unsent movement that a worker drops with each contribution
    frozen: bytes = b""  # the digest of the frozen parameters
    fingerprint: Fingerprint | None = None


def read_plan(payload: Payload) -> Plan:
    try:
        return msgspec.msgpack.decode(payload, type=Plan)
    except msgspec.MsgspecError as error:
        raise ProtocolError(f"cannot read the run's plan ({error}): install the coordinator's version") from None
