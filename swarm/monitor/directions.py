"""What to type to join a run, resume it or change its keys, for the log, for invitations and for the dashboard."""

import os
import re
import shlex
import sys
from pathlib import Path

from swarm.bus.messages import OWNER
from swarm.events import Status
from swarm.storage.run_dir import RunRecord


def quoted(word: str) -> str:
    """For this system's shell. Windows' cmd knows only double quotes, which no path there can hold."""
    if sys.platform == "win32":
        return word if re.fullmatch(r"[\w.:/\\-]+", word) else f'"{word}"'
    return shlex.quote(word)


def task_of(record: RunRecord) -> str | None:
    """What workers must give as --task. A Task that was passed as an object has no stored name."""
    if record.recipe or record.settings.get("own_loop"):
        return None
    return record.settings.get("task") or "FILE.py:NAME"


def join_here(join_file: Path, task: str | None, own_loop: bool, connect: str | None = None) -> str:
    if own_loop:
        return f"swarm.join({str(join_file)!r}, model{f', connect={connect!r}' if connect else ''})"
    flags = {"--connect": connect, "--task": task}
    given = (f"{flag} {quoted(value)}" for flag, value in flags.items() if value)
    return " ".join(["swarm worker", quoted(str(join_file)), *given])


def join_elsewhere(join: str, task: str | None, own_loop: bool) -> str:
    """On another machine the task's file lies in another folder, so only its name is given."""
    if own_loop:
        return f"swarm.join({join!r}, model)"
    return f"swarm worker {for_any_shell(join)}" + (f" --task {quoted(os.path.basename(task))}" if task else "")


def for_any_shell(join: str) -> str:
    """Only an IPv6 address has characters that a shell would read."""
    return f'"{join}"' if "[" in join else join


def invite(run_dir: Path) -> str:
    return f"swarm invite {quoted(str(run_dir))} NAME"


def revoke(run_dir: Path | str, invitation: str) -> str:
    return f"swarm revoke {quoted(str(run_dir))} {quoted(invitation)}"


def resume(run_dir: Path, record: RunRecord, status: Status) -> str | None:
    """None for a run that a script started with a Task object, which only that script can resume."""
    if task_of(record) and not record.settings.get("task"):
        return None
    # The first release stored no invitations, so there only the name tells.
    had_local_workers = any(each.invitation == OWNER or each.name == "local-1" for each in status.workers)
    return f"swarm {'train' if had_local_workers else 'coordinator'} --run-dir {quoted(str(run_dir))}"
