"""The dialling end: a DEALER socket that is made anew for each connection, so no message outlives its connection."""

import logging
import random
import time
from collections.abc import Callable, Container
from typing import NamedTuple

import zmq

from swarm.bus.auth import Ticket, public_key
from swarm.bus.channel import Channel, ChannelBrokenError, Delivery
from swarm.bus.messages import Ended, Heartbeat, HeartbeatAck, Leave, Message, Payload, Refusal, Shutdown, Welcome
from swarm.bus.pump import LINGER_MS, Crashed, Pump, Socket, monitor_events, new_socket, send_frames, waiting
from swarm.errors import ProtocolError

log = logging.getLogger(__name__)

_DIAL_S = 5.0
_FIRST_TIMEOUT_S = 30.0  # until the Welcome gives the run's own
_BACKOFF_S = (0.05, 5.0)
_HEARTBEAT_S = 5.0
_MAX_PAYLOAD = 2**40
_CLOSED = "nothing listens there; is the coordinator running, and bound to an address that this machine reaches?"
_CLOSED_HERE = (
    "nothing listens there, and that is a loopback address, which means this machine; is the coordinator, or a tunnel "
    "to it, running here? If it is elsewhere, start it with --bind 0.0.0.0:PORT and copy join.txt again"
)
_SILENT = "no answer; a firewall may be dropping the connection, or a router not forwarding the port"
_STRANGER = (
    "the handshake failed; the join string may be of another run, the port another program's, "
    "or a tunnel's far end closed"
)
_CAUSES: dict[int, str] = {
    zmq.EVENT_CLOSED: _CLOSED,
    zmq.EVENT_CONNECT_RETRIED: _CLOSED,
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL: _STRANGER,
    zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL: _STRANGER,
    zmq.EVENT_DISCONNECTED: _STRANGER,
}


class Arrived(NamedTuple):
    connection: int
    message: Message
    payload: Payload


class Disconnected(NamedTuple):
    unfinished: Delivery | None


class GaveUp(NamedTuple):
    reason: str


class Patience(NamedTuple):
    first_s: float  # how long to try for the first connection
    again_s: float  # and after losing one


DealerEvent = Arrived | Disconnected | GaveUp | Crashed


class Dealer(Pump):
    """Dials until it is through, opens each connection with `greeting`, and dials again when one is lost.

    It also beats and acknowledges the end by itself, so that neither waits for a long training step.
    """

    def __init__(
        self,
        ticket: Ticket,
        greeting: Message,
        patience: Patience,
        emit: Callable[[DealerEvent], None],
        telemetry: Callable[[float, float | None], Heartbeat] | None = None,
    ) -> None:
        super().__init__(emit)
        self._ticket, self._greeting, self._patience = ticket, greeting, patience
        self._emit, self._telemetry = emit, telemetry
        self._sockets: tuple[Socket, Socket] | None = None  # the DEALER and its monitor
        self._channel: Channel | None = None
        self._connection = self._failures = 0
        self._timeout_s = _FIRST_TIMEOUT_S
        self._round_trip_s: float | None = None
        self._beat_at: float | None = None
        self._dial_at = self._down_since = time.monotonic()
        self._explained = False
        self._thread.start()

    def send(self, connection: int, message: Message, payload: Payload = b"") -> None:
        """Does nothing if that connection is gone."""
        self._post(
            lambda: self._channel.put(message, payload) if self._channel and connection == self._connection else None
        )

    def _serve(self, readable: Container[object], now: float) -> None:
        if self._sockets is None:
            return
        sock, monitor = self._sockets
        try:
            if monitor in readable:
                self._watch(sock, monitor, now)
            if sock in readable:
                self._read(sock, now)
            self._flush(sock, now)
        except ChannelBrokenError as error:
            self._hang_up(str(error), now)
        except ProtocolError as error:
            self._give_up(str(error))

    def _tick(self, now: float, stalled_s: float) -> None:
        if not self._running:
            return
        self._down_since += stalled_s
        if self._sockets is None:
            if now >= self._dial_at:
                self._dial(now)
        elif self._channel is None:
            if now > self._dial_at + _DIAL_S:
                self._hang_up(_SILENT, now)
        else:
            try:
                self._channel.excuse(stalled_s)
                self._channel.tick(now)
                self._beat(self._channel, now)
                self._flush(self._sockets[0], now)
            except ChannelBrokenError as error:
                self._hang_up(str(error), now)

    def _dial(self, now: float) -> None:
        self._dial_at = now
        try:
            addresses = self._ticket.address.resolve()
        except OSError as error:
            self._hang_up(f"the name does not resolve ({error.strerror or error})", now)
            return
        address = addresses[self._failures % len(addresses)]
        sock = new_socket(self._context, zmq.DEALER, address.is_ipv6)
        sock.linger = LINGER_MS
        sock.reconnect_ivl = 2**30  # never; with -1, libzmq would also discard what has come but is unread
        self._secure(sock)
        events = sum(_CAUSES) | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_HANDSHAKE_FAILED_AUTH
        self._sockets = sock, sock.get_monitor_socket(events, f"inproc://monitor-{random.getrandbits(64)}")
        for each in self._sockets:
            self._poller.register(each, zmq.POLLIN)
        sock.connect(f"tcp://{address}")

    def _secure(self, sock: Socket) -> None:
        sock.curve_serverkey = self._ticket.server_key
        sock.curve_secretkey = self._ticket.secret
        sock.curve_publickey = public_key(self._ticket.secret)

    def _watch(self, sock: Socket, monitor: Socket, now: float) -> None:
        for event, _ in monitor_events(monitor):
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._connection += 1
                self._channel = Channel(now, self._timeout_s, _MAX_PAYLOAD)
                self._channel.put(self._greeting)
            elif event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
                raise ProtocolError(f"{self._ticket.address} refused the key: copy the join string again")
            else:
                self._read(sock, now)  # the coordinator's last words come just before its end
                if self._running:
                    raise ChannelBrokenError("the connection closed" if self._channel else self._cause(event))
                return

    def _cause(self, event: int) -> str:
        return _CLOSED_HERE if _CAUSES[event] == _CLOSED and self._ticket.address.is_loopback else _CAUSES[event]

    def _read(self, sock: Socket, now: float) -> None:
        packets = waiting(sock)
        while self._running and self._channel and (frames := next(packets, None)):
            if delivery := self._channel.receive([frame.buffer for frame in frames], now):
                self._deliver(self._channel, delivery, now)

    def _deliver(self, channel: Channel, delivery: Delivery, now: float) -> None:
        match delivery.message:
            case HeartbeatAck(sent_at=sent_at):
                self._round_trip_s = max(0.0, now - sent_at)
                return
            case Refusal(code="dropped", reason=reason):
                raise ChannelBrokenError(f"the coordinator dropped this connection: {reason}")
            case Welcome(heartbeat_timeout_s=timeout_s):
                channel.timeout_s = self._timeout_s = timeout_s
                self._failures, self._beat_at = 0, now
            case Shutdown() | Ended() | Refusal():
                channel.put_last(Leave("the run is over"))
                self._halt()
        self._emit(Arrived(self._connection, *delivery))

    def _beat(self, channel: Channel, now: float) -> None:
        if self._telemetry and self._beat_at is not None and now >= self._beat_at:
            self._beat_at = now + min(_HEARTBEAT_S, self._timeout_s / 3)
            channel.put(self._telemetry(now, self._round_trip_s))

    def _flush(self, sock: Socket, now: float) -> None:
        if self._channel is None:
            return
        try:
            for frames in self._channel.drain(now):
                send_frames(sock, frames)
        except zmq.Again:
            if self._running:
                raise ChannelBrokenError("the coordinator stopped reading") from None

    def _hang_up(self, cause: str, now: float) -> None:
        if self._sockets:
            self._sockets[0].disable_monitor()
            for each in self._sockets:
                self._poller.unregister(each)
                each.close(0)
        if self._channel:
            if self._patience.again_s:
                log.warning("lost the coordinator at %s: %s; dialling again", self._ticket.address, cause)
            self._emit(Disconnected(self._channel.unfinished()))
            self._down_since, self._explained = now, True
        self._sockets = self._channel = self._beat_at = None
        self._failures += 1
        patience_s = self._patience.again_s if self._connection else self._patience.first_s
        if now - self._down_since >= patience_s:
            self._give_up(f"cannot reach the coordinator at {self._ticket.address}: {cause}")
        elif not self._explained and self._failures > 3:
            log.warning("cannot reach %s yet: %s", self._ticket.address, cause)
            self._explained = True
        pause_s = min(_BACKOFF_S[1], _BACKOFF_S[0] * 1.5 ** min(self._failures, 20)) * random.uniform(0.5, 1)
        self._dial_at = min(now + pause_s, self._down_since + patience_s)

    def _give_up(self, reason: str) -> None:
        self._halt()
        self._emit(GaveUp(reason))
