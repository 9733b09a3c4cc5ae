"""Failures that swarm explains in one plain message. Any other exception is a bug, ours or the task's."""


class SwarmError(Exception):
    """The run or the request failed, and the message says why."""

    exit_status = 1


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


def listed(names: list[str]) -> str:
    """The first few names, for a message."""
    return ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)


def first_line(error: BaseException) -> str:
    """Of another library's error, for a message of ours."""
    first, *rest = (line.strip() for line in str(error).strip().split("\n"))
    return " ".join([first, *rest[:1]] if first.endswith(":") else [first]) or type(error).__name__
