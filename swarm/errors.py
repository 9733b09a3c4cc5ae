"""The failures that swarm explains in one plain message. Any other exception is a bug, in swarm or in the task.

No message or log line may repeat a run's key, even a damaged one, so `redact` finds keys in text. Whatever follows the
address of a join string is a key. Without the address, a key is known only by how it looks: base64 mixes capitals,
small letters and digits at random, whereas the names of files and models are made of words.
"""

import errno
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

# Taken for a path, a join string loses one slash of the scheme, and on Windows the others become backslashes.
_AFTER_ADDRESS = re.compile(r"(swarm:[/\\]+[^/\\\s]+:\d+[/\\]+)\S*[^\s'\":;,.]", re.IGNORECASE)
_BASE64 = re.compile(r"[A-Za-z0-9_-]{24,}")
_WORD_OR_NUMBER = re.compile(r"[A-Z]?[a-z]{3,}|[0-9]{3,}")
_MOST_OF_A_KEY = 65  # of its 86 characters; the random names that services give to folders are shorter
_FULL_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class SwarmError(Exception):
    """The run or the request failed, and the message says why. It is the base of all of swarm's errors."""

    exit_status = 1

    def __init__(self, *args: object) -> None:
        """Messages quote what the user gave, which may be a misplaced join string, so keys are redacted."""
        super().__init__(*(redact(each) if isinstance(each, str) else each for each in args))


class UsageError(SwarmError, ValueError):
    """A setting, file or task cannot be used as given."""

    exit_status = 2


class ModelChangedError(UsageError):
    """A Task changed its model during training in a way that swarm cannot synchronise."""


class ProtocolError(SwarmError):
    """A peer sent bytes that break the protocol. Its connection is closed, or its contribution refused."""


class CodecError(ProtocolError):
    """A payload is not a whole, valid encoding."""


class NonFiniteError(SwarmError):
    """A loss, gradient or weight is NaN or infinite."""


def first_few(names: Sequence[str]) -> str:
    """The first few names, for a message."""
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def first_line(error: BaseException) -> str:
    """The start of another library's error message, for quoting in one of ours."""
    first, *rest = (line.strip() for line in str(error).strip().split("\n"))
    return " ".join([first, *rest[:1]] if first.endswith(":") else [first]) or type(error).__name__


@contextmanager
def explaining_a_full_disk(failure: str, way_out: str) -> Iterator[None]:
    """Turn a full disk into a SwarmError. Any write may be the one that fails, even a library's during its import."""
    try:
        yield
    except SwarmError:
        raise
    except Exception as error:
        if cause := _full_disk_cause(error):
            raise SwarmError(f"{failure}: {cause}; {way_out}") from None
        raise


def _full_disk_cause(error: Exception) -> str | None:
    for number in _FULL_DISK:  # tokenizers and safetensors give no errno, only its text
        if getattr(error, "errno", None) == number or os.strerror(number) in str(error):
            file = getattr(error, "filename", None)
            return os.strerror(number) + (f" ({file})" if file else "")
    if isinstance(error, FileNotFoundError):
        try:
            tempfile.gettempdir()
        except FileNotFoundError:
            return "no temporary folder can be written, so the disk is probably full (TMPDIR can name another)"
    return None


def redact(text: str) -> str:
    """The text with `<key>` in place of anything that may be a key, or a large piece of one."""
    text = _AFTER_ADDRESS.sub(r"\1<key>", text)
    return _BASE64.sub(lambda match: "<key>" if _looks_random(match[0]) and not _is_path(match) else match[0], text)


def holds_key(text: str) -> bool:
    """Whether the text is so surely a join string, or most of one, that it cannot be meant as a path or a name."""
    if _AFTER_ADDRESS.search(text):
        return True
    return any(len(piece) >= _MOST_OF_A_KEY and _looks_random(piece) for piece in _BASE64.findall(text))


def refuse_key(value: object, place: str) -> None:
    """Refuse a join string that was given as a path or a setting, where its key would be stored and shown."""
    if isinstance(value, str) and holds_key(value):
        raise UsageError(
            f"{place} cannot be a join string (it is not shown, since it holds a key): "
            "a join string is the first argument of swarm worker, swarm doctor and swarm status"
        )


def _is_path(match: re.Match[str]) -> bool:
    """A compact run name, such as d512L8H8_lr3e4Bs64Wd01, looks random too, but exists as a file or folder."""
    return os.path.exists(re.split(r"[\s'\"=]", match.string[: match.end()])[-1])


def _looks_random(piece: str) -> bool:
    """Short parts, as in lr3e-4_bs32, and parts in one case, as in a hex digest, do not count."""
    parts = [part for part in re.findall(r"[A-Za-z0-9]{8,}", piece) if part not in (part.lower(), part.upper())]
    outside_words = sum(len(_WORD_OR_NUMBER.sub("", part)) for part in parts)
    return outside_words >= min(len(piece) / 2, 18)  # in a key it is three quarters, in a long class name a third
