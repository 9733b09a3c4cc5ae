"""`swarm invite` and `swarm revoke`. A run's keys are changed by whoever holds its lock: the coordinator, or these."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal

from swarm import packages
from swarm.bus.address import Address
from swarm.bus.keys import JoinString, find_join_string
from swarm.bus.messages import SHARED, Request
from swarm.cli.control import NotRunningError, ask_coordinator_of
from swarm.config import hf_source
from swarm.errors import UsageError
from swarm.monitor import directions
from swarm.monitor.timeline import Timeline
from swarm.storage.last_status import last_status
from swarm.storage.run_dir import Access, RunDir, RunRecord


def invite(run: str, name: str) -> None:
    """The message to send goes to standard output, and what is for the owner alone to standard error."""
    folder = _open(run)
    was_invited = (earlier := folder.access()) is not None and name in earlier.keys.invitations
    is_running = _change_keys(folder, "invite", name)
    join = _access(folder).keys.invitation(name, _public_address(folder))
    print("\n".join(_message(name, join, folder.record())))
    revoking = directions.revoke(folder.path, name)
    notes = [f"send that to {name} privately, since it holds a key; `{revoking}` ends it"]
    notes += [f"{name} was invited before, and this is the same key"] * was_invited
    notes += ["the run is not going, so workers can join once it has been started again"] * (not is_running)
    for note in (*notes, *_reach(join.address)):
        print(f"note: {note}", file=sys.stderr)


def revoke(run: str, name: str) -> None:
    folder = _open(run)
    name = SHARED if os.path.basename(name) == SHARED else name
    _change_keys(folder, "revoke", name)
    if name == SHARED:
        print(f"revoked the shared key; {folder.join_file} has a new one, and invitations are not affected")
    else:
        print(f"revoked the invitation of {name}")


def _open(run: str) -> RunDir:
    folder = RunDir(run)
    if not folder.path.exists():
        raise UsageError(f"there is no run at {run}: start it first, since a key belongs to a run and its address")
    return folder


def _change_keys(run: RunDir, command: Literal["invite", "revoke"], name: str) -> bool:
    """Returns whether the run is going."""
    with suppress(NotRunningError):
        ask_coordinator_of(run, Request(command, name))
        return True
    run.claim()
    try:
        before = _access(run)
        keys = before.keys.inviting(name) if command == "invite" else before.keys.revoking(name)
        has_address = command == "invite" or (name == SHARED and run.join_file.exists())
        run.write_access(Access(keys, before.port), _public_address(run) if has_address else None)
        if keys != before.keys:
            Timeline(run).note(command, last_status(run), name)
    finally:
        run.release()
    return False


def _access(run: RunDir) -> Access:
    if (access := run.access()) is None:
        raise UsageError(f"{run.path} has no keys yet: start the run, which makes them")
    return access


def _public_address(run: RunDir) -> Address:
    if (shared := find_join_string(run.join_file, wait=lambda: False)) is None:
        raise UsageError(f"{run.join_file}, which has the run's address, is missing: start the run, which writes it")
    return shared.address


def _message(name: str, join: JoinString, record: RunRecord) -> Iterator[str]:
    task, own_loop = directions.task_of(record), bool(record.settings.get("own_loop"))
    extra = ", with its hf extra" * bool(hf_source(record.settings.get("model", "")))
    yield f"{name}, you are invited to train a model with swarm. The key in these commands is yours alone."
    yield f"Install swarm {packages.version()}{extra}. Then check your machine and your link:"
    yield f"    swarm doctor {directions.for_any_shell(join.reveal())}"
    if own_loop:
        yield "Join from the training script, with this in place of its call of swarm.join:"
    else:
        yield "Join, " + "with your copy of the run's Task, " * bool(task) + "and leave with Ctrl-C whenever you like:"
    yield f"    {directions.join_elsewhere(join.reveal(), task, own_loop)}"


def _reach(address: Address) -> Iterator[str]:
    again = "and invite again, which gives the same key with the new address"
    if address.is_loopback:
        yield (
            f"{address.host} means this machine, so others need a tunnel. Without one, restart the run with "
            f"--open-port, or in one network with --bind 0.0.0.0:PORT, {again}"
        )
    elif address.is_private:
        yield (
            f"{address.host} can be reached only from your own network or VPN. For somebody outside it, restart "
            f"the run with --open-port, {again}"
        )
