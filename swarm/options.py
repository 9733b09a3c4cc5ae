"""The options that each worker chooses for itself. None changes what is learnt, beyond rounding weights and sums.

`option` and `convert` define and parse a setting, both here and in `swarm.config`.
"""

import dataclasses
import math
import os
import re
import reprlib
import typing
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from swarm.errors import UsageError, refuse_key
from swarm.limits import MAX_PROCESSES, MAX_THREADS

Count = Annotated[int, Meta(ge=1, le=2**50)]
StateDtype = Literal["fp32", "bf16"]
Quantize = Literal["none", "nf4", "int8"]

_BESIDE_AUTO = {"local_steps": "a whole number above 0", "outer_whitening": "a number from 0 to 1"}
_LONGEST_SHOWN = 200  # characters
_PARTS = {
    "recompute": ("swiglu", "norm", "ffn", "qkv", "attention", "block"),
    "offload": ("replica", "optimizer", "gradients", "residuals", "frozen"),
}


def option(default: Any, metavar: str, text: str, group: str | None = None) -> Any:
    """A field that is also a flag. `group` starts a new section of the help. `text` may end with a derived default."""
    return dataclasses.field(default=default, metadata={"group": group, "metavar": metavar, "help": text})


@dataclass(frozen=True, kw_only=True)
class Options:
    device: str | None = option(
        None, "NAME", "cpu, cuda, cuda:N or mps, or several with commas, for one rank each (the best one)", "hardware"
    )
    parallel: Literal["ddp", "fsdp"] = option("ddp", "", "with several ranks: replicate the model, or shard it")
    reduce: Literal["reduce-scatter", "all-to-all"] = option(
        "reduce-scatter", "", "with --parallel fsdp: the collective that sums the ranks' gradients"
    )
    threads: Count | None = option(None, "N", "CPU threads of a worker (its cores)")
    loader_workers: Annotated[int, Meta(ge=0)] = option(
        0, "N", "processes of each rank that prefetch a Task's samples, as DataLoader's num_workers"
    )
    micro_batch: Count | None = option(None, "N", "samples in one forward and backward pass (as many as fit)")
    precision: Literal["auto", "fp32", "tf32", "bf16", "fp16", "fp8"] = option(
        "auto", "", "the format of matrix products; on a CUDA GPU, auto is 16 bits, or tf32 for your own Task"
    )
    compile: bool = option(False, "", "run the model's blocks through torch.compile, with CUDA graphs")
    profile: bool = option(False, "", "report the time of each phase of a step")
    base: str | None = option(
        None, "DIR", "a folder that holds the base model of an --adapters-only run (the hub, or the coordinator)"
    )

    recompute: Sequence[str] = option(
        (), "PART", f"activation checkpointing of: {', '.join(_PARTS['recompute'])} (none)", "memory"
    )
    memory_fraction: Annotated[float, Meta(gt=0, le=1)] | None = option(
        None, "F", "the most of a GPU's memory that the worker takes (all that is free)"
    )
    quantize: Quantize = option(
        "none", "", "hold the frozen linear layers in 4 or 8 bits, through bitsandbytes; with LoRA, nf4 is QLoRA"
    )
    head_chunks: Count = option(1, "N", "compute the logits and their loss in this many chunks, one at a time")
    attention_chunks: Count = option(1, "N", "compute attention in this many chunks of queries, one at a time")
    gradient_dtype: StateDtype = option("fp32", "", "the dtype of the accumulated gradient")
    moment1_dtype: StateDtype = option("fp32", "", "the dtype of Adam's first moment")
    moment2_dtype: StateDtype = option("fp32", "", "the dtype of Adam's second moment")
    offload: Sequence[str] = option(
        (),
        "PART",
        "what to keep in host memory rather than on the GPU: optimizer; gradients; replica, a copy of the last round's "
        "weights; residuals, each block's input and the error-feedback buffer; frozen, the linear layers of a "
        "quantized or --adapters-only base (none)",
    )

    def __post_init__(self) -> None:
        if self.device is not None:  # it may be a torch.device, or several
            devices = self.device if isinstance(self.device, list | tuple) else [self.device]
            object.__setattr__(self, "device", ",".join(map(str, devices)))
        for name, kind in _TYPES.items():
            value = getattr(self, name)
            object.__setattr__(self, name, _parts(name, value) if name in _PARTS else convert(name, value, kind))
        check_at_most("threads", self.threads, MAX_THREADS, "leave it out to use the machine's cores")
        check_at_most("loader_workers", self.loader_workers, MAX_PROCESSES, "give about one for each spare core")
        if self.ranks > MAX_PROCESSES:
            raise UsageError(
                f"--device names {self.ranks:,} devices, and the limit is {MAX_PROCESSES:,}: name each GPU once"
            )

    @property
    def ranks(self) -> int:
        """How many ranks the worker has: one for each device."""
        return 1 + (self.device or "").count(",")

    def flags(self) -> list[str]:
        """The command line that gives these options."""
        given = {name: value for name, value in dataclasses.asdict(self).items() if value != getattr(Options, name)}
        return [
            flag(name) if value is True else f"{flag(name)}={','.join(value) if name in _PARTS else value}"
            for name, value in given.items()
        ]


_TYPES = typing.get_type_hints(Options, include_extras=True)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def short_repr(value: object) -> str:
    """A repr that is short enough for a message, however long or deeply nested the value is."""
    try:
        return repr(value) if isinstance(value, str) and len(value) < _LONGEST_SHOWN else reprlib.repr(value)
    except ValueError:  # Python refuses to print such an integer
        return "a number of thousands of digits"


def convert(name: str, value: object, kind: Any) -> object:
    """Validate a value from Python, TOML or the command line, and convert it to the field's type."""
    if kind == Sequence[str]:
        paths = value if isinstance(value, list | tuple) else [value]
        return tuple(convert(name, path, str) for path in paths)
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    refuse_key(value, flag(name))
    if name in ("checkpoint_every", "local_steps") and isinstance(value, str) and value.isdecimal():
        with suppress(ValueError):  # thousands of digits, which are refused as text
            value = int(value)
    if name == "outer_whitening" and isinstance(value, str):
        with suppress(ValueError):
            value = float(value)
    try:
        converted = msgspec.convert(value, kind, strict=False)
    except (msgspec.ValidationError, OverflowError) as error:
        wanted = " or ".join(typing.get_args(kind)) if typing.get_origin(kind) is Literal else None
        wanted = f"{_BESIDE_AUTO[name]}, or auto" if name in _BESIDE_AUTO else wanted
        reason = f"choose {wanted}" if wanted else re.sub(r"`| \| null|, got .*", "", str(error)).lower()
        raise UsageError(f"{flag(name)} cannot be {short_repr(value)}: {reason}") from None
    if isinstance(converted, float) and not math.isfinite(converted):
        raise UsageError(f"{flag(name)} cannot be {value!r}: expected a finite number")
    return converted


def check_at_most(name: str, value: float | None, limit: float, way_out: str = "give a smaller value") -> None:
    if value is not None and value > limit:
        raise UsageError(f"{flag(name)} cannot be {short_repr(value)}: the limit is {limit:,}; {way_out}")


def check_above_zero(**numbers: float) -> None:
    for name, value in numbers.items():
        if not value > 0:
            raise UsageError(f"{flag(name)} cannot be {value}: it must be above 0")


def _parts(name: str, value: object) -> tuple[str, ...]:
    values = value if isinstance(value, list | tuple | set | frozenset) else [value or ""]
    given = {part.strip() for each in values for part in str(each).split(",")} - {"", "none"}
    if unknown := given.difference(_PARTS[name]):
        raise UsageError(f"{flag(name)} cannot be {min(unknown)!r}: choose among {', '.join(_PARTS[name])}")
    return tuple(part for part in _PARTS[name] if part in given)
