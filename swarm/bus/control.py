"""One request to a running coordinator, and its answer."""

from queue import SimpleQueue

from swarm.address import Address
from swarm.bus.auth import Ticket
from swarm.bus.dealer import Arrived, Dealer, DealerEvent, GaveUp, Patience
from swarm.bus.messages import Message, Refusal, Reply, Request
from swarm.bus.pump import Crashed
from swarm.errors import SwarmError, UsageError

PATIENCE = Patience(first_s=3.0, again_s=0.0)  # a request is never repeated


class OtherRunDirError(SwarmError):
    """The coordinator that answered has the same keys, but runs on another directory than the request names."""


def ask(ticket: Ticket, request: Request) -> bytes:
    """The answer as JSON. Waits as long as the coordinator shows signs of life."""
    events: SimpleQueue[DealerEvent] = SimpleQueue()
    dealer = Dealer(ticket, request, PATIENCE, events.put)
    try:
        return bytes(answer_in(events.get(), Reply, ticket.address).payload)
    finally:
        dealer.close()


def answer_in(event: DealerEvent, kind: type[Message], address: Address) -> Arrived:
    """The event, if it brings an answer of this kind. Anything else is raised as the failure that it means."""
    match event:
        case Arrived(message=Reply(error=str(error), other_run_dir=True)):
            raise OtherRunDirError(error)
        case Arrived(message=Reply(error=str(error), usage=usage)):
            raise (UsageError if usage else SwarmError)(error)
        case Arrived(message=message) if isinstance(message, kind):
            return event
        case Arrived(message=Refusal(reason=reason)) | GaveUp(reason=reason):
            raise SwarmError(reason)
        case Crashed(error=crash):
            raise crash
        case _:
            raise SwarmError(f"the coordinator at {address} went away before it answered")
