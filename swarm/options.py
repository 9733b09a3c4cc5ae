"""What each worker chooses for itself. None of it changes what is learnt, beyond rounding."""

import dataclasses
import typing
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from swarm.errors import UsageError
from swarm.fields import Count, check_at_most, convert, flag, option
from swarm.limits import MAX_PROCESSES, MAX_THREADS

_PARTS = {
    "recompute": ("swiglu", "norm", "ffn", "qkv", "attention", "block"),
    "offload": ("replica", "optimizer", "gradients", "residuals"),
}

StateDtype = Literal["fp32", "bf16"]


@dataclass(frozen=True, kw_only=True)
class Options:
    device: str | None = option(
        None, "hardware", "NAME", "cpu, cuda, cuda:N or mps, or a list for a group (the best one)"
    )
    parallel: Literal["ddp", "fsdp"] = option(
        "ddp", "hardware", "NAME", "whether each rank of a group holds the whole model or a shard"
    )
    threads: Count | None = option(None, "hardware", "N", "CPU threads of a worker (its cores)")
    micro_batch: Count | None = option(None, "hardware", "N", "samples in one pass (what fits)")
    precision: Literal["auto", "fp32", "bf16", "fp16"] = option(
        "auto", "hardware", "NAME", "of matrix products; auto is 16 bits for the built-in task on a CUDA GPU"
    )
    compile: bool = option(False, "hardware", "", "run the model's blocks through torch.compile, with CUDA graphs")
    profile: bool = option(False, "hardware", "", "report the time of each phase of a step")

    recompute: Sequence[str] = option(
        (), "memory", "PART", f"activations to make again for backward: {', '.join(_PARTS['recompute'])} (none)"
    )
    head_chunks: Count = option(1, "memory", "N", "make the logits in this many parts, one at a time")
    attention_chunks: Count = option(1, "memory", "N", "attend in this many parts, one at a time")
    gradient_dtype: StateDtype = option("fp32", "memory", "NAME", "of the summed gradient")
    moment1_dtype: StateDtype = option("fp32", "memory", "NAME", "of Adam's mean of the gradient")
    moment2_dtype: StateDtype = option("fp32", "memory", "NAME", "of Adam's mean of its square")
    offload: Sequence[str] = option(
        (), "memory", "PART", f"to keep in host memory beside a GPU: {', '.join(_PARTS['offload'])} (none)"
    )

    def __post_init__(self) -> None:
        if self.device is not None:  # it may be a torch.device, or several
            devices = self.device if isinstance(self.device, list | tuple) else [self.device]
            object.__setattr__(self, "device", ",".join(map(str, devices)))
        for name, kind in _TYPES.items():
            value = getattr(self, name)
            object.__setattr__(self, name, _parts(name, value) if name in _PARTS else convert(name, value, kind))
        check_at_most("threads", self.threads, MAX_THREADS, "leave it out to use the machine's cores")
        if self.ranks > MAX_PROCESSES:
            raise UsageError(
                f"--device names {self.ranks:,} devices, and the limit is {MAX_PROCESSES:,}: name each GPU once"
            )

    @property
    def ranks(self) -> int:
        """How many `device` asks for."""
        return 1 + (self.device or "").count(",")

    def flags(self) -> list[str]:
        """The command line that gives these options."""
        given = {name: value for name, value in dataclasses.asdict(self).items() if value != getattr(Options, name)}
        return [
            flag(name) if value is True else f"{flag(name)}={','.join(value) if name in _PARTS else value}"
            for name, value in given.items()
        ]


_TYPES = typing.get_type_hints(Options, include_extras=True)


def check_above_zero(**numbers: float) -> None:
    for name, value in numbers.items():
        if not value > 0:
            raise UsageError(f"{flag(name)} cannot be {value}: it must be above 0")


def _parts(name: str, value: object) -> tuple[str, ...]:
    listed = value if isinstance(value, list | tuple | set | frozenset) else [value or ""]
    given = {part.strip() for each in listed for part in str(each).split(",")} - {"", "none"}
    for part in sorted(given.difference(_PARTS[name])):
        raise UsageError(f"{flag(name)} cannot be {part!r}: choose among {', '.join(_PARTS[name])}")
    return tuple(part for part in _PARTS[name] if part in given)
