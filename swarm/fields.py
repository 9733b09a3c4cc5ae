"""Settings as dataclass fields, each of which gives a Python argument, a flag and its help."""

import dataclasses
import math
import os
import re
import reprlib
import typing
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from swarm.errors import UsageError, refuse_key

Count = Annotated[int, Meta(ge=1, le=2**50)]
Natural = Annotated[int, Meta(ge=0, le=2**50)]
Positive = Annotated[float, Meta(gt=0)]
NonNegative = Annotated[float, Meta(ge=0)]
Fraction = Annotated[float, Meta(ge=0, lt=1)]

_LONGEST_SHOWN = 200  # characters


def option(default: Any, group: str, metavar: str, text: str) -> Any:
    return dataclasses.field(default=default, metadata={"group": group, "metavar": metavar, "help": text})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def shown(value: object) -> str:
    """For a message, however long or deeply nested the value is."""
    try:
        return repr(value) if isinstance(value, str) and len(value) < _LONGEST_SHOWN else reprlib.repr(value)
    except ValueError:  # Python refuses to print such an integer
        return "a number of thousands of digits"


def check_at_most(name: str, value: float | None, limit: float, way_out: str = "give a smaller value") -> None:
    if value is not None and value > limit:
        raise UsageError(f"{flag(name)} cannot be {shown(value)}: the limit is {limit:,}; {way_out}")


def convert(name: str, value: object, kind: Any) -> object:
    """The value as a field of this type holds it, from Python, TOML or the text of a flag."""
    if kind == Sequence[str]:
        paths = value if isinstance(value, list | tuple) else [value]
        return tuple(convert(name, path, str) for path in paths)
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    refuse_key(value, flag(name))
    if name in ("checkpoint_every", "local_steps") and isinstance(value, str) and value.isdecimal():
        with suppress(ValueError):  # thousands of digits, which are refused as text
            value = int(value)
    try:
        converted = msgspec.convert(value, kind, strict=False)
    except (msgspec.ValidationError, OverflowError) as error:
        wanted = " or ".join(typing.get_args(kind)) if typing.get_origin(kind) is Literal else None
        wanted = "a whole number above 0, or auto" if name == "local_steps" else wanted
        reason = f"choose {wanted}" if wanted else re.sub(r"`| \| null|, got .*", "", str(error)).lower()
        raise UsageError(f"{flag(name)} cannot be {shown(value)}: {reason}") from None
    if isinstance(converted, float) and not math.isfinite(converted):
        raise UsageError(f"{flag(name)} cannot be {value!r}: expected a finite number")
    return converted
