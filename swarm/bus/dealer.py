"""The client's end: a DEALER socket that is made anew for each connection, so no message outlives its connection.

An attempt to connect resolves the name, and then tries each of its addresses: first TCP, then the handshake. Each stage
has its own time limit. `DialTimeouts` only decide whether another attempt follows, so they never cut a slow one short.
"""

import logging
import math
import random
import threading
import time
from collections.abc import Callable, Container
from enum import IntEnum
from typing import NamedTuple

import zmq

from swarm.bus.address import Address
from swarm.bus.channel import Channel, ChannelBrokenError, Delivery
from swarm.bus.keys import JoinString, public_key
from swarm.bus.messages import Ended, Heartbeat, HeartbeatAck, Leave, Message, Payload, Refusal, Shutdown, Welcome
from swarm.bus.socket_thread import HANDSHAKE_S, Crashed, Socket, SocketThread, monitor_events, recv_all, send_frames
from swarm.errors import ProtocolError

log = logging.getLogger(__name__)

CONNECT_TIMEOUT_S = 600.0  # a worker's and a follower's default: at boot, the coordinator may be minutes behind
_FIRST_WARNING_S, _WARN_EVERY_S = 2.0, 60.0
_QUIET_S = 5.0  # with less time than this left, no warning is logged, since the error comes soon enough
_FIRST_TIMEOUT_S = 30.0  # the heartbeat timeout, until the Welcome gives the run's own
_MIN_BACKOFF_S, _MAX_BACKOFF_S = 0.05, 5.0
_HEARTBEAT_S = 5.0
_MAX_PAYLOAD = 2**40
_PORT_CLOSED = "nothing listens there; is the coordinator running, and bound to an address that this machine reaches?"
_LOOPBACK_PORT_CLOSED = (
    "nothing listens there, and that is a loopback address, which means this machine; is the coordinator, or a tunnel "
    "to it, running here? If it is elsewhere, start it with --bind 0.0.0.0:PORT and copy join.txt again"
)
_chance = random.Random()  # not the module's own, which belongs to the user's code
_KEY_REFUSED = "the run's owner has revoked it, or the join string was not copied exactly"
_NO_ROUTE = "this machine has no route there; is its network up?"
_HANDSHAKE_FAILED = (
    "the handshake failed; the join string may be of another run, the port another program's, "
    "a tunnel's far end closed, or the coordinator busy with too many other handshakes"
)
_EVENTS = (
    zmq.EVENT_CONNECTED
    | zmq.EVENT_CLOSED
    | zmq.EVENT_CONNECT_RETRIED
    | zmq.EVENT_HANDSHAKE_SUCCEEDED
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_DISCONNECTED
)


class _Stage(IntEnum):
    PAUSING = 0
    RESOLVING = 1
    CONNECTING = 2
    HANDSHAKING = 3


class _Limit(NamedTuple):
    seconds: float
    waiting: str  # the message while the stage lasts
    expired: str  # the message when it has lasted too long


_LIMITS = {
    # A resolver gives each dead name server 5 s, and asks up to three of them twice.
    _Stage.RESOLVING: _Limit(
        40.0, "the name is still being resolved", "the name does not resolve (no name server answered in {:g} s)"
    ),
    # TCP repeats a lost SYN after 1 s and after 3 s.
    _Stage.CONNECTING: _Limit(
        6.0,
        "no answer so far",
        "no answer; a firewall may be dropping the connection, or a router not forwarding the port",
    ),
    _Stage.HANDSHAKING: _Limit(
        HANDSHAKE_S,
        "the port is open, and the handshake is under way",
        "the port is open, but the handshake did not finish in {:g} s; the link may be too slow or losing packets, "
        "the coordinator frozen, or the port another program's",
    ),
}


class Arrived(NamedTuple):
    connection: int
    message: Message
    payload: Payload


class Disconnected(NamedTuple):
    unfinished: Delivery | None


class GaveUp(NamedTuple):
    reason: str


class DialTimeouts(NamedTuple):
    first_s: float  # how long to try for the first connection
    again_s: float  # how long to try again after losing one


DealerEvent = Arrived | Disconnected | GaveUp | Crashed


class Dealer(SocketThread):
    """Connects, opens each connection with `greeting`, and reconnects when one is lost. Events go to `emit`.

    Its own thread sends the heartbeats and answers a Shutdown, so that neither waits for a long training step.
    """

    def __init__(
        self,
        join_string: JoinString,
        greeting: Message,
        timeouts: DialTimeouts,
        emit: Callable[[DealerEvent], None],
        telemetry: Callable[[float, float | None], Heartbeat] | None = None,
    ) -> None:
        super().__init__(emit)
        self._join_string, self._greeting, self._timeouts = join_string, greeting, timeouts
        self._address, self._emit, self._telemetry = join_string.address, emit, telemetry
        self._sockets: tuple[Socket, Socket] | None = None  # the DEALER and its monitor
        self._channel: Channel | None = None
        self._connection = self._failures = 0
        self._timeout_s = _FIRST_TIMEOUT_S
        self._round_trip_s: float | None = None
        self._heartbeat_at: float | None = None
        self._stage = _Stage.PAUSING
        self._stage_ends_at = self._down_since = time.monotonic()
        self._warn_at = self._down_since + _FIRST_WARNING_S
        self._lookup: threading.Thread | None = None
        self._addresses: list[Address] = []  # those left in this attempt; the first is being tried
        self._failure: tuple[_Stage, str] | None = None  # of the address that got furthest in this attempt
        self._last_cause: str | None = None  # why the last attempt failed
        self._thread.start()

    def send(self, connection: int, message: Message, payload: Payload = b"") -> None:
        """Does nothing if that connection is gone."""

        def put() -> None:
            if self._channel and connection == self._connection:
                self._channel.put(message, payload)

        self._post(put)

    def wait_for_last_message(self, timeout_s: float) -> None:
        """Until the coordinator has ended the connection. Closing it first could discard what was just sent."""
        if self._channel:
            self._thread.join(timeout_s)

    def _serve(self, readable: Container[object], now: float) -> None:
        if self._sockets is None:
            return
        sock, monitor = self._sockets
        try:
            if monitor in readable:
                self._read_monitor(sock, monitor, now)
            if sock in readable:
                self._read(sock, now)
            self._flush(sock, now)
        except ChannelBrokenError as error:
            self._disconnect(str(error), now)
        except ProtocolError as error:
            self._give_up(str(error))

    def _tick(self, now: float, stalled_s: float) -> None:
        if not self._running:
            return
        self._down_since += stalled_s
        if self._channel and self._sockets:
            try:
                self._channel.excuse(stalled_s)
                self._channel.tick(now)
                self._queue_heartbeat(self._channel, now)
                self._flush(self._sockets[0], now)
            except ChannelBrokenError as error:
                self._disconnect(str(error), now)
        elif self._stage is _Stage.PAUSING:
            if now >= self._stage_ends_at:
                self._enter(_Stage.RESOLVING, now)
                self._lookup = threading.Thread(target=self._look_up, name="swarm-resolver", daemon=True)
                self._lookup.start()
        else:
            self._stage_ends_at += stalled_s
            limit = _LIMITS[self._stage]
            if now > self._stage_ends_at:
                self._disconnect(limit.expired.format(limit.seconds), now)
            elif now >= self._warn_at:
                self._warn_still_trying(self._last_cause or limit.waiting, now)

    def _enter(self, stage: _Stage, now: float) -> None:
        self._stage, self._stage_ends_at = stage, now + _LIMITS[stage].seconds

    def _look_up(self) -> None:
        """Runs on a thread that is never joined, since getaddrinfo cannot be interrupted."""
        lookup = threading.current_thread()
        try:
            found: list[Address] | OSError = self._address.resolve()
        except OSError as error:
            found = error
        self._post(lambda: self._resolved(lookup, found))

    def _resolved(self, lookup: threading.Thread, found: list[Address] | OSError) -> None:
        if lookup is not self._lookup or not self._running:  # the lookup has timed out, or the dealer is closed
            return
        if isinstance(found, OSError):
            self._disconnect(f"the name does not resolve ({found.strerror or found})", time.monotonic())
        else:
            self._addresses = found
            self._dial(time.monotonic())

    def _dial(self, now: float) -> None:
        self._enter(_Stage.CONNECTING, now)
        address = self._addresses[0]
        sock = self._new_socket(zmq.DEALER, address.is_ipv6)
        sock.reconnect_ivl = 2**30  # never; with -1, libzmq would also discard what has come but is unread
        self._secure(sock)
        self._sockets = sock, sock.get_monitor_socket(_EVENTS, f"inproc://monitor-{_chance.getrandbits(64)}")
        for each in self._sockets:
            self._poller.register(each, zmq.POLLIN)
        sock.connect(f"tcp://{address}")

    def _secure(self, sock: Socket) -> None:
        sock.curve_serverkey = self._join_string.server_key
        sock.curve_secretkey = self._join_string.secret
        sock.curve_publickey = public_key(self._join_string.secret)

    def _read_monitor(self, sock: Socket, monitor: Socket, now: float) -> None:
        for event, _ in monitor_events(monitor):
            if event == zmq.EVENT_CONNECTED:
                self._enter(_Stage.HANDSHAKING, now)
            elif event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._connection += 1
                self._channel = Channel(now, self._timeout_s, _MAX_PAYLOAD)
                self._channel.put(self._greeting)
            elif event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
                raise ProtocolError(f"{self._address} refused the key: {_KEY_REFUSED}")
            else:
                self._read(sock, now)  # the coordinator's last message arrives just before the disconnect
                if self._running:
                    raise ChannelBrokenError("the connection closed" if self._channel else self._why_closed(now))
                return

    def _why_closed(self, now: float) -> str:
        """Infers why an attempt failed, since libzmq's events do not say."""
        if self._stage is _Stage.HANDSHAKING:
            limit = _LIMITS[self._stage]
            ran_out = self._stage_ends_at - now < limit.seconds / 10  # the coordinator has the same limit
            return limit.expired.format(limit.seconds) if ran_out else _HANDSHAKE_FAILED
        if not self._addresses[0].has_route():
            return _NO_ROUTE
        return _LOOPBACK_PORT_CLOSED if self._address.is_loopback else _PORT_CLOSED

    def _read(self, sock: Socket, now: float) -> None:
        packets = recv_all(sock)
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
            case Refusal(code="restarting", reason=reason):
                raise ChannelBrokenError(reason)
            case Welcome(heartbeat_timeout_s=timeout_s):
                channel.timeout_s = self._timeout_s = timeout_s
                self._failures, self._heartbeat_at = 0, now
            case Shutdown() | Ended() | Refusal():
                channel.put_last(Leave("the run is over"))
                self._halt()
        self._emit(Arrived(self._connection, *delivery))

    def _queue_heartbeat(self, channel: Channel, now: float) -> None:
        if self._telemetry and self._heartbeat_at is not None and now >= self._heartbeat_at:
            self._heartbeat_at = now + min(_HEARTBEAT_S, self._timeout_s / 3)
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

    def _disconnect(self, cause: str, now: float) -> None:
        if self._sockets:
            self._sockets[0].disable_monitor()
            for each in self._sockets:
                self._poller.unregister(each)
                each.close(0)
        lost, self._sockets, self._channel, self._heartbeat_at, self._lookup = self._channel, None, None, None, None
        if lost:
            if self._timeouts.again_s:
                span = _duration_text(self._timeouts.again_s)
                log.warning("lost the coordinator at %s: %s; dialling again for %s", self._address, cause, span)
            self._emit(Disconnected(lost.unfinished()))
            self._down_since, self._warn_at = now, now + _WARN_EVERY_S
            self._pause(cause, now)
            return
        if self._failure is None or self._stage > self._failure[0]:
            self._failure = self._stage, cause
        self._addresses = self._addresses[1:]
        if self._addresses:
            self._dial(now)
            return
        if self._last_cause is None:  # the very first attempt, whose failure is logged at once
            self._warn_at = now
        self._pause(self._failure[1], now)

    def _pause(self, cause: str, now: float) -> None:
        """An attempt has failed: back off before the next one, or give up."""
        self._stage, self._addresses, self._failure, self._last_cause = _Stage.PAUSING, [], None, cause
        self._failures += 1
        pause_s = min(_MAX_BACKOFF_S, _MIN_BACKOFF_S * 1.5 ** min(self._failures, 20)) * _chance.uniform(0.5, 1)
        self._stage_ends_at = now + min(pause_s, self._time_left_s(now))
        if self._time_left_s(now) <= 0:
            self._give_up(f"cannot reach the coordinator at {self._address}: {cause}")
        elif now >= self._warn_at:
            self._warn_still_trying(cause, now)

    def _time_left_s(self, now: float) -> float:
        return (self._timeouts.again_s if self._connection else self._timeouts.first_s) - (now - self._down_since)

    def _warn_still_trying(self, cause: str, now: float) -> None:
        self._warn_at = now + _WARN_EVERY_S
        if (left_s := self._time_left_s(now)) > _QUIET_S:
            log.warning(
                "cannot reach %s yet, and will keep dialling for %s: %s", self._address, _duration_text(left_s), cause
            )

    def _give_up(self, reason: str) -> None:
        self._halt()
        self._emit(GaveUp(reason))


def _duration_text(seconds: float) -> str:
    if seconds == math.inf:
        return "ever"
    return f"{seconds:.0f} s" if seconds < 100 else f"{seconds / 60:.0f} minutes"
