"""Examining the way to a coordinator, and what it means for its run."""

import ipaddress
from contextlib import closing

from swarm.address import Address
from swarm.bus.auth import Ticket
from swarm.bus.messages import Outline
from swarm.bus.probe import Prober, Speed
from swarm.doctor.findings import Coordinator, Notes
from swarm.errors import SwarmError
from swarm.version import version

_PRIVATE = "is a private address, which only its own network reaches: from outside, the coordinator needs --advertise"
_RANGES = {
    "10.0.0.0/8": _PRIVATE,
    "172.16.0.0/12": _PRIVATE,
    "192.168.0.0/16": _PRIVATE,
    "100.64.0.0/10": "is Tailscale's or inside a provider's network: see whether `tailscale status` lists it",
}


def examine(ticket: Ticket, notes: Notes) -> Coordinator:
    found = Coordinator(str(ticket.address))
    try:
        with closing(Prober(ticket)) as prober:
            found.reached = True
            speed = prober.speed()
            found.round_trip_s, found.down_bytes_per_s, found.up_bytes_per_s = speed
            outline = prober.outline()
    except SwarmError as error:
        notes.problems.append(str(error))
        notes.hints += [] if found.reached else _about(ticket.address)
        return found
    if outline is None:
        notes.hints.append("the coordinator is starting or busy, and has not described its run: ask again later")
    else:
        _weigh(outline, speed, found, notes)
    return found


def _weigh(run: Outline, speed: Speed, found: Coordinator, notes: Notes) -> None:
    trip_s, down, up = speed
    found.swarm, found.state, found.round_s = run.swarm, run.state, run.round_s
    found.download_s = trip_s + run.download_bytes / down
    found.exchange_s = trip_s + run.up_bytes / up + run.down_bytes / down
    if run.state in ("finished", "stopped", "failed"):
        notes.problems.append(f"the run has {run.state}, and takes no workers: start the coordinator again")
    if run.swarm != version():
        notes.hints.append(f"the coordinator has swarm {run.swarm} and this machine {version()}: install the same one")
    if run.needs_task:
        notes.hints.append("this run has its own task: a worker needs the same file and data, and --task FILE.py:NAME")
    if run.round_s and found.exchange_s > run.round_s:
        notes.hints.append(
            "an exchange takes longer than a round: with --local-steps auto in delta mode, the default, the rounds "
            "will grow when a worker joins from here, and otherwise that worker will wait for its link"
        )


def _about(address: Address) -> list[str]:
    try:
        host = ipaddress.ip_address(address.host)
    except ValueError:  # a name
        return []
    return [f"{host} {text}" for network, text in _RANGES.items() if host in ipaddress.ip_network(network)]
