"""The commands that talk to a running coordinator: status, dashboard, pause, resume, save, stop and kick."""

import os
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import msgspec

from swarm.bus.control import OtherRunDirError, ask
from swarm.bus.keys import JOIN_VARIABLE, find_join_string
from swarm.bus.messages import OWNER, Request
from swarm.cli import signals
from swarm.errors import SwarmError, UsageError
from swarm.events import Status, Summary
from swarm.logs import logging_to
from swarm.monitor import directions, formatting
from swarm.storage.last_status import last_status
from swarm.storage.run_dir import RunDir

_STALE_CONTROL_FILE_S = 3.0  # how long a copied run's new coordinator may take to remove the original's control.txt
_RETRY_S = 0.1


class NotRunningError(SwarmError):
    pass


def status(run: str | None, as_json: bool) -> None:
    if not (run := run or os.environ.get(JOIN_VARIABLE)):
        raise UsageError(f"give a run directory or a join string, or set {JOIN_VARIABLE}")
    found = _status(run)
    print(msgspec.json.encode(found).decode() if as_json else formatting.status(found))


def dashboard(run: str, bind: str) -> None:
    from swarm.monitor.dashboard import Dashboard

    RunDir(run).record()  # raises if this is no run directory
    signals.interrupt()
    with logging_to("info"), closing(Dashboard(bind, RunDir(run))) as server, suppress(KeyboardInterrupt):
        server.start(lambda: _status(run))
        while True:
            time.sleep(3600)


def pause(run: str) -> None:
    print(f"paused at step {msgspec.json.decode(_ask(run, Request('pause')), type=Status).step}")


def resume(run: str) -> None:
    print(f"resumed at step {msgspec.json.decode(_ask(run, Request('resume')), type=Status).step}")


def save(run: str, to: str | None) -> None:
    print(f"saved {msgspec.json.decode(_ask(run, Request('save', to and os.path.abspath(to))), type=str)}")


def stop(run: str, keep_workers: bool = False) -> None:
    summary = msgspec.json.decode(_ask(run, Request("stop", keep_workers=keep_workers)), type=Summary)
    print(formatting.summary(summary))
    if keep_workers and summary.state == "stopped":
        print(formatting.WORKERS_KEPT)


def kick(run: str, name: str) -> None:
    after = msgspec.json.decode(_ask(run, Request("kick", name)), type=Status)
    print(f"kicked {name}")
    if (invitation := after.worker(name).invitation) != OWNER:
        revoking = directions.revoke(_directory(run) or "RUN", invitation)
        print(f"its key still works; to end that: {revoking}", file=sys.stderr)


def _status(run: str) -> Status:
    try:
        return msgspec.json.decode(_ask(run, Request("status")), type=Status)
    except NotRunningError:
        return last_status(RunDir(_directory(run) or run))


def _ask(run: str, request: Request) -> bytes:
    if directory := _directory(run):
        if directory != run and os.path.isfile(run):  # a read-only mount or a share may hide that the lock is held
            with suppress(OtherRunDirError):
                return _ask_by_join_string(run, msgspec.structs.replace(request, run_dir=RunDir(directory).ids()))
        return ask_coordinator_of(RunDir(directory), request)
    return _ask_by_join_string(run, request)


def _ask_by_join_string(run: str, request: Request) -> bytes:
    if (join := find_join_string(run, wait=lambda: False)) is None:
        raise UsageError(f"there is no run at {run}")
    return ask(join, request)


def _directory(run: str) -> str | None:
    """The run directory, if `run` names one or its control.txt. None for a join string or any other file."""
    if os.path.isdir(run):
        return run
    parent = RunDir(os.path.dirname(run))
    return str(parent.path) if Path(run) == parent.control_file and os.path.isfile(parent.record_file) else None


def ask_coordinator_of(run: RunDir, request: Request) -> bytes:
    """A copy has the original's keys and address, so the request names its directory, which the coordinator checks."""
    request = msgspec.structs.replace(request, run_dir=run.ids())
    deadline, hint = time.monotonic() + _STALE_CONTROL_FILE_S, ""
    # A coordinator that is still starting has the lock but no control.txt yet, so wait for the file.
    while run.is_running() and (join := find_join_string(run.control_file, wait=run.is_running)):
        try:
            return ask(join, request)
        except OtherRunDirError:
            if time.monotonic() > deadline:
                hint = f": its {run.control_file.name} leads to the coordinator of another directory with the same keys"
                break
            time.sleep(_RETRY_S)
    record = run.record()  # raises if this is no run directory at all
    if request.command == "resume" and not hint:
        hint = f": start one with {directions.resume(run.path, record, last_status(run)) or 'the script that made it'}"
    raise NotRunningError(f"no coordinator is running on {run.path}{hint}")
