"""The command that checks this machine, and its link to a coordinator."""

import dataclasses
import os
import sys

import msgspec

from swarm.address import Address
from swarm.bus.auth import Ticket
from swarm.bus.join import VARIABLE, find_ticket
from swarm.doctor import link, machine, text
from swarm.doctor.findings import Notes, Report
from swarm.errors import UsageError
from swarm.logs import logging_to


def doctor(join: str | None, connect: str | None, as_json: bool) -> None:
    def show(lines: str) -> None:
        if not as_json:
            print(lines, flush=True)

    ticket, notes, there = _ticket(join, connect), Notes(), None
    with logging_to("error"):  # the report says what the bus would warn of
        here = machine.examine(notes)
        show(text.machine(here))
        if ticket and here.curve:
            there = link.examine(ticket, notes)
            show(text.coordinator(there))
    report = Report(here, there, notes.problems, notes.hints)
    print(msgspec.json.encode(report).decode() if as_json else text.verdict(notes))
    if notes.problems:
        sys.exit(1)


def _ticket(join: str | None, connect: str | None) -> Ticket | None:
    if join is None and connect is None and not os.environ.get(VARIABLE):
        return None
    ticket = find_ticket(join, wait=lambda: False)
    if ticket is None:
        named = join or os.environ[VARIABLE]
        raise UsageError(f"there is no join string in {named}: copy join.txt from the coordinator's run directory")
    return dataclasses.replace(ticket, address=Address.parse(connect)) if connect is not None else ticket
