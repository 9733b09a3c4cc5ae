"""What both ends of a payload must agree on: the codec (`CodecSpec`), and where the tensors lie (`Layout`)."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from swarm.errors import UsageError

BLOCK = 4096  # top-k selects within blocks of so many values
SHORT_BLOCK_KEEPS = 16  # a tensor's last, shorter block keeps at least so many values, whatever the density
SKETCH = 32768  # floats in a count sketch
VALUE_BITS = (1, 2, 4, 8, 16, 32)
_ALIGNMENT = 64  # bytes

Floats = NDArray[np.float32]
Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class CodecSpec:
    """`none`, `topk:DENSITY:VALUE_BITS` or `dense:VALUE_BITS`. The density is the fraction of values kept."""

    kind: Literal["none", "topk", "dense"]
    density: float = 1.0
    value_bits: int = 32

    def __post_init__(self) -> None:
        if not 0 < self.density <= 1:
            raise UsageError(f"codec '{self}' has density {self.density}: use a share over 0 and up to 1, such as 0.03")
        if self.value_bits not in VALUE_BITS:
            raise UsageError(f"codec '{self}' has {self.value_bits} value bits: use 1, 2, 4, 8, 16 or 32")

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            match text.split(":"):
                case ["none"]:
                    return cls("none")
                case ["topk", density, bits]:
                    return cls("topk", float(density), int(bits))
                case ["dense", bits]:
                    return cls("dense", value_bits=int(bits))
        except UsageError:
            raise
        except ValueError:
            pass
        raise UsageError(
            f"{text!r} is not a codec: use none, topk:DENSITY:VALUE_BITS (such as topk:0.03:2) or dense:VALUE_BITS"
        )

    @property
    def exact(self) -> bool:
        """Whether every finite float arrives with the bits it had."""
        return self.kind == "none"

    @property
    def keep(self) -> int:
        """How many values a whole block keeps."""
        return max(1, round(self.density * BLOCK))

    def __str__(self) -> str:
        if self.kind == "topk":
            return f"topk:{self.density}:{self.value_bits}"
        return "none" if self.exact else f"dense:{self.value_bits}"


@dataclass(frozen=True, init=False)
class Layout:
    """Tensors back to back, without padding. A size may be 0."""

    sizes: tuple[int, ...]
    offsets: tuple[int, ...]
    size: int

    def __init__(self, sizes: Sequence[int]) -> None:
        counts = tuple(operator.index(size) for size in sizes)
        if min(counts, default=0) < 0:
            raise ValueError(f"a tensor cannot have {min(counts)} elements")
        *offsets, total = accumulate(counts, initial=0)
        object.__setattr__(self, "sizes", counts)
        object.__setattr__(self, "offsets", tuple(offsets))
        object.__setattr__(self, "size", total)

    def span(self, tensor: int) -> slice:
        return slice(self.offsets[tensor], self.offsets[tensor] + self.sizes[tensor])


def aligned_zeros(size: int) -> Floats:
    """Floats that start a cache line, on huge pages where there are any. They take no memory until they are written.

    numpy aligns to only 16 bytes, and torch asks for no huge pages. Either slows the passes of an exchange.
    """
    spare = np.zeros(size + _ALIGNMENT // 4, np.float32)
    return spare[-spare.ctypes.data % _ALIGNMENT // 4 :][:size]


class OuterStep(NamedTuple):
    """One tensor's outer step: `master -= decay * (master - replica)`, and then `codec.outer_step` with `rates`."""

    tensor: int
    merged: Floats
    decay: float
    rates: dict[str, float]
    momentum: Floats


@dataclass(frozen=True, eq=False)
class Contents:
    """What a valid payload holds."""

    squares: NDArray[np.float64]  # for each tensor, the sum of the squares of its decoded values
    used: Flags  # for each tensor, whether the payload covers it

    @property
    def norm(self) -> float:
        return float(np.sqrt(self.squares.sum()))
