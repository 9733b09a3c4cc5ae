"""Settings as dataclass fields, each of which gives a Python argument, a flag and its help."""

import dataclasses
import math
import os
import re
import typing
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from swarm.errors import UsageError, refuse_key

Count = Annotated[int, Meta(ge=1, le=2**50)]
Natural = Annotated[int, Meta(ge=0, le=2**50)]
Positive = Annotated[float, Meta(gt=0)]
NonNegative = Annotated[float, Meta(ge=0)]
Fraction = Annotated[float, Meta(ge=0, lt=1)]


def option(default: Any, group: str, metavar: str, text: str) -> Any:
    return dataclasses.field(default=default, metadata={"group": group, "metavar": metavar, "help": text})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def convert(name: str, value: object, kind: Any) -> object:
    """The value as a field of this type holds it, from Python, TOML or the text of a flag."""
    if kind == Sequence[str]:
        paths = value if isinstance(value, list | tuple) else [value]
        return tuple(convert(name, path, str) for path in paths)
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    refuse_key(value, flag(name))
    if name in ("checkpoint_every", "local_steps") and isinstance(value, str) and value.isdecimal():
        value = int(value)
    try:
        converted = msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        wanted = " or ".join(typing.get_args(kind)) if typing.get_origin(kind) is Literal else None
        wanted = "a whole number above 0, or auto" if name == "local_steps" else wanted
        reason = f"choose {wanted}" if wanted else re.sub(r"`| \| null|, got .*", "", str(error)).lower()
        raise UsageError(f"{flag(name)} cannot be {value!r}: {reason}") from None
    if isinstance(converted, float) and not math.isfinite(converted):
        raise UsageError(f"{flag(name)} cannot be {value!r}: expected a finite number")
    return converted
