"""Who has done how much of a run. Checkpoints hold all totals, and each journal entry those that its round changed.

So the totals come back with exactly the rounds that a resume recovers.
"""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from swarm.bus.messages import OWNER, SHARED, Hardware
from swarm.events import Departure, InvitationStatus, WorkerState, WorkerStatus

KEPT_DEAD = 64  # workers. An invitation's total also counts those that are no longer listed


class WorkerCredit(Struct, frozen=True, kw_only=True):
    """What the coordinator remembers of a worker over a restart."""

    name: str
    invitation: str
    hardware: Hardware
    samples: int
    contributions: int
    refused: int
    bytes_up: int
    bytes_down: int
    connected_s: float
    departure: Departure | None  # None while it is connected
    shared_serial: int = 0  # of join.txt's key when it last connected

    def status(self, state: WorkerState = "dead", **measured: Any) -> WorkerStatus:
        kept = {name: value for name, value in asdict(self).items() if name != "shared_serial"}
        unknown: dict[str, Any] = dict.fromkeys(("samples_per_s", "round_trip_s", "memory_bytes", "micro_batch"))
        return WorkerStatus(state=state, **kept, **unknown | measured)


class _TimelineLine(Struct):
    kind: str
    name: str = ""
    departure: Departure | None = None


class Credits(Struct, frozen=True):
    workers: tuple[WorkerCredit, ...] = ()  # the dead ones in the order of their leaving
    invitations: dict[str, int] = {}  # samples

    def updated(self, newer: "Credits") -> "Credits":
        workers = {each.name: each for each in (*self.workers, *newer.workers)}
        return Credits(tuple(workers.values()), self.invitations | newer.invitations)

    def with_departures(self, timeline: Iterable[bytes]) -> "Credits":
        """A worker that went after its last round is stored as connected, but the timeline's lines tell better."""
        latest: dict[str, Departure | None] = {}
        for line in timeline:
            with suppress(msgspec.ValidationError):
                if (entry := msgspec.json.decode(line, type=_TimelineLine)).kind in ("join", "leave"):
                    latest[entry.name] = entry.departure
        workers = (replace(each, departure=each.departure or latest.get(each.name)) for each in self.workers)
        return Credits(tuple(workers), self.invitations)

    def listed(self, departure: Departure) -> list[WorkerCredit]:
        """The workers once their coordinator is gone. Those that were connected get this `departure`."""
        dead = [each for each in self.workers if each.departure]
        return dead[-KEPT_DEAD:] + [replace(each, departure=departure) for each in self.workers if not each.departure]


def invitation_statuses(samples: Mapping[str, int], invited: Collection[str]) -> tuple[InvitationStatus, ...]:
    """Of everybody who is invited, and of every key that a worker has come by."""
    valid = {*invited, SHARED, OWNER}
    names = sorted({*invited, *samples})
    return tuple(InvitationStatus(name=name, samples=samples.get(name, 0), revoked=name not in valid) for name in names)
