"""Failures that swarm explains in one plain message. Any other exception is a bug, ours or the task's."""

import errno
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from swarm.redaction import holds_key, redact

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class SwarmError(Exception):
    """The run or the request failed, and the message says why."""

    exit_status = 1

    def __init__(self, *args: object) -> None:
        """Messages quote what the user gave, which may be a join string in the wrong place."""
        super().__init__(*(redact(each) if isinstance(each, str) else each for each in args))


class UsageError(SwarmError, ValueError):
    """A setting, file or task cannot be used as given."""

    exit_status = 2


class ModelChangedError(UsageError):
    """A Task changed its model during training in a way that swarm cannot carry."""


class ProtocolError(SwarmError):
    """A peer sent bytes that break the protocol. It costs that peer its connection or its contribution."""


class CodecError(ProtocolError):
    """A payload is not a whole, valid encoding."""


class NonFiniteError(SwarmError):
    """A loss, gradient or weight is NaN or infinite."""


def refuse_key(value: object, place: str) -> None:
    """A join string that became a path or a setting would be stored and shown with it."""
    if isinstance(value, str) and holds_key(value):
        raise UsageError(
            f"{place} cannot be a join string (it is not shown, since it holds a key): "
            "a join string is the first argument of swarm worker, swarm doctor and swarm status"
        )


@contextmanager
def explaining_a_full_disk(failure: str, way_out: str) -> Iterator[None]:
    """Any write may be the one that finds the disk full, among them those of libraries while they are imported."""
    try:
        yield
    except SwarmError:
        raise
    except Exception as error:
        if cause := _lack_of_room(error):
            raise SwarmError(f"{failure}: {cause}; {way_out}") from None
        raise


def _lack_of_room(error: Exception) -> str | None:
    for number in _NO_ROOM:  # tokenizers and safetensors give no errno, only its text
        if getattr(error, "errno", None) == number or os.strerror(number) in str(error):
            file = getattr(error, "filename", None)
            return os.strerror(number) + (f" ({file})" if file else "")
    if isinstance(error, FileNotFoundError):
        try:
            tempfile.gettempdir()
        except FileNotFoundError:
            return "no temporary folder can be written, so the disk is probably full (TMPDIR can name another)"
    return None


def listed(names: list[str]) -> str:
    """The first few names, for a message."""
    return ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)


def first_line(error: BaseException) -> str:
    """Of another library's error, for a message of ours."""
    first, *rest = (line.strip() for line in str(error).strip().split("\n"))
    return " ".join([first, *rest[:1]] if first.endswith(":") else [first]) or type(error).__name__
