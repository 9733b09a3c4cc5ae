"""The names of codecs: `none`, `topk:DENSITY:VALUE_BITS` and `dense:VALUE_BITS`."""

from dataclasses import dataclass
from typing import Literal, Self

from swarm.errors import UsageError

BLOCK = 4096
SHORT_BLOCK_KEEPS = 16  # values at the least, whatever the density
SKETCH = 32768  # floats
VALUE_BITS = (1, 2, 4, 8, 16, 32)


@dataclass(frozen=True)
class CodecSpec:
    """Which share of each block is sent, and with how many bits a value."""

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
