"""Finding the join string that a user means."""

import logging
import os
import re
import time
from collections.abc import Callable
from pathlib import Path

from swarm.bus.auth import Ticket
from swarm.errors import UsageError
from swarm.redaction import holds_key, redact

log = logging.getLogger(__name__)

VARIABLE = "SWARM_JOIN"
_POLL_S = 0.1
_MAX_FILE_BYTES = 2**16


def find_ticket(join: str | os.PathLike[str] | None, wait: Callable[[], bool]) -> Ticket | None:
    """From the string itself, a file, a run directory or the environment. Waits for a file while `wait()` holds."""
    text = os.fsdecode(join or os.environ.get(VARIABLE, "")).strip()
    if not text:
        raise UsageError(f"give the join string or the path of join.txt, or set {VARIABLE}")
    if not os.path.exists(text) and _is_join_string(text):
        return Ticket.parse(text)
    told = False
    while not (content := _read(path := Path(text, "join.txt") if os.path.isdir(text) else Path(text))):
        if not wait():
            return None
        if not told:
            log.warning("waiting for %s to appear", redact(str(path)))
            told = True
        time.sleep(_POLL_S)
    try:
        return Ticket.parse(content)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def _is_join_string(text: str) -> bool:
    """Also a damaged one, or a piece of one, which must not be waited for as if it named a file."""
    return holds_key(text) or bool(re.search(r"(?i:swarm)://|:\d+(/[\w-]{40,})?$", text))


def _read(path: Path) -> str:
    """A join string is ASCII, so dropping all else undoes any encoding and mark that an editor or shell gave it."""
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
    except FileNotFoundError:
        return ""
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > _MAX_FILE_BYTES:
        raise UsageError(f"{path} is over {_MAX_FILE_BYTES // 1024} KiB, too large for a join file: give join.txt")
    return bytes(byte for byte in content if 0 < byte < 128).decode().strip()
