"""The commands that ask a running coordinator."""

import os
import time
from contextlib import closing, suppress

import msgspec

from swarm.bus.control import ask
from swarm.bus.join import VARIABLE, find_ticket
from swarm.bus.messages import Request
from swarm.checkpoint.run_dir import RunDir
from swarm.cli import signals
from swarm.errors import SwarmError, UsageError
from swarm.events import Status, Summary
from swarm.logs import logging_to
from swarm.monitor import words

_WAKE_S = 3600.0


def status(run: str | None, as_json: bool) -> None:
    if not (run := run or os.environ.get(VARIABLE)):
        raise UsageError(f"give a run directory or a join string, or set {VARIABLE}")
    found = _status(run)
    print(msgspec.json.encode(found).decode() if as_json else words.status(found))


def dashboard(run: str, bind: str) -> None:
    from swarm.monitor.dashboard import Dashboard

    RunDir(run).record()
    signals.interrupt()
    with logging_to("info"), closing(Dashboard(bind, RunDir(run))) as server, suppress(KeyboardInterrupt):
        server.start(lambda: _status(run))
        while True:
            time.sleep(_WAKE_S)


def pause(run: str) -> None:
    print(f"paused at step {msgspec.json.decode(_ask(run, Request('pause')), type=Status).step}")


def resume(run: str) -> None:
    print(f"resumed at step {msgspec.json.decode(_ask(run, Request('resume')), type=Status).step}")


def save(run: str, to: str | None) -> None:
    print(f"saved {msgspec.json.decode(_ask(run, Request('save', to and os.path.abspath(to))), type=str)}")


def stop(run: str) -> None:
    print(words.summary(msgspec.json.decode(_ask(run, Request("stop")), type=Summary)))


def kick(run: str, name: str) -> None:
    _ask(run, Request("kick", name))
    print(f"kicked {name}")


def _status(run: str) -> Status:
    if os.path.isdir(run) and not RunDir(run).is_running():
        return RunDir(run).last_status()
    return msgspec.json.decode(_ask(run, Request("status")), type=Status)


def _ask(run: str, request: Request) -> bytes:
    source = run
    if os.path.isdir(run):
        directory = RunDir(run)
        if not directory.is_running():
            directory.record()
            hint = f": start one with swarm train --run-dir {run}" * (request.command == "resume")
            raise SwarmError(f"no coordinator is running on {run}{hint}")
        source = str(directory.control_file)
        ticket = find_ticket(source, wait=directory.is_running)  # it may be starting
    else:
        ticket = find_ticket(source, wait=lambda: False)
    if ticket is None:
        raise UsageError(f"there is no run at {run}")
    return ask(ticket, request)
