"""The coordinator's end: one ROUTER socket, and a Channel for each connection.

`HandshakeLimit` bounds the connections that have not shown a key yet. Each of the others has limits on its payloads,
its rate of messages and its probes; docs/security.md lists them.
"""

import contextlib
import ipaddress
import logging
import math
import socket
import time
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import zmq

from swarm.bus import messages as m
from swarm.bus import wire
from swarm.bus.address import Address
from swarm.bus.channel import Channel, ChannelBrokenError, Source, Traffic
from swarm.bus.keys import Keys, ZapAuthenticator
from swarm.bus.messages import MAX_PROBE, MAX_PROBES, Message, Payload
from swarm.bus.read_ahead import ReadAhead, ReadThread
from swarm.bus.socket_thread import HANDSHAKE_S, Crashed, Socket, SocketThread, monitor_events, recv_all, send_frames
from swarm.bus.window import LAN_WINDOW, MAX_WINDOW, MIN_CHUNK
from swarm.errors import ProtocolError, UsageError

log = logging.getLogger(__name__)

# A peer may send MESSAGE_BURST small packets at once and MESSAGE_RATE a second, besides answers to what it is sent.
MESSAGE_RATE = 100
MESSAGE_BURST = 2000
_ANSWERS = 4  # how many packets a peer may send in answer to one Lease, Commit, Validate or FilePiece
_WINDOWS_BYTES = 8 * MAX_WINDOW  # shared by the transfers under way, though each may have LAN_WINDOW
_READ_BATCH = 256
_PINGS = 4
_FILLER = memoryview(bytes(MAX_PROBE))  # every Echo is a view of it
MAX_HANDSHAKES = 256
_WARN_EVERY_S = 600.0
_MONITOR_EVENTS = 2048  # more than a monitor holds; reading on until it is empty might never end in a flood


class Received(NamedTuple):
    peer: int
    invitation: str  # the name of the peer's key
    traffic: Traffic
    message: Message
    payload: Payload


class Lost(NamedTuple):
    peer: int
    reason: str


@dataclass(eq=False)
class _Connection:
    peer: int
    key: str  # the peer's public key
    route: bytes
    descriptor: int
    channel: Channel
    allowance: float = MESSAGE_BURST  # a token bucket of small packets
    pings: int = 0  # still to send, to find out whether it has closed
    probes: int = 0  # answered so far
    ticked_at: float = field(default_factory=time.monotonic)


class Router(SocketThread):
    """Binds at once. Reports to `emit` from its own thread; its methods may be called from any other."""

    def __init__(
        self, bind: Address, keys: Keys, timeout_s: float, emit: Callable[[Received | Lost | Crashed], None]
    ) -> None:
        super().__init__(emit)
        self._timeout_s = timeout_s
        self._emit = emit
        self._connections: dict[int, _Connection] = {}
        self._unflushed: set[_Connection] = set()
        self._reader = ReadThread()
        try:
            self.address = self._listen(bind, keys)
        except (OSError, zmq.ZMQError) as error:
            self.close()
            reason = zmq.strerror(error.errno or 0) if isinstance(error, zmq.ZMQError) else error.strerror or error
            raise UsageError(f"cannot listen on {bind}: {reason}; choose another --bind") from None
        self._reader.start()
        self._thread.start()

    def close(self) -> None:
        super().close()
        self._reader.close()

    def send(self, peer: int, message: Message, payload: Source = b"") -> None:
        """A payload that is not a buffer may block when it is sliced, so it is read ahead on another thread."""
        if not isinstance(payload, (bytes, bytearray, memoryview)):
            payload = ReadAhead(payload, self._reader, on_ready=lambda: self._post_for(peer, self._unflushed.add))
        self._post_for(peer, lambda connection: self._put(connection, message, payload))

    def dismiss(self, peer: int, message: Message) -> None:
        """Send a last message, and ignore the peer from then on."""
        self._post_for(peer, lambda connection: self._forget(connection, message))

    def admit(self, peer: int, max_payload: int) -> None:
        """Let this peer send payloads. Until then it may send only headers and Probes."""
        self._post_for(peer, lambda connection: setattr(connection.channel, "max_payload", max_payload))

    def set_keys(self, keys: Keys) -> None:
        """Admit only these from now on, and end the connections of all others."""

        def apply() -> None:
            self._authenticator.set_keys(keys)
            for connection in list(self._connections.values()):
                if connection.key not in self._authenticator.invitations:
                    self._drop(connection, m.REVOKED.code, m.REVOKED.reason)

        self._post(apply)

    def _post_for(self, peer: int, act: Callable[[_Connection], None]) -> None:
        self._post(lambda: act(self._connections[peer]) if peer in self._connections else None)

    def _listen(self, bind: Address, keys: Keys) -> Address:
        numeric = bind.resolve()[0]
        self._zap = self._context.socket(zmq.REP)
        self._zap.linger = 0
        self._zap.bind("inproc://zeromq.zap.01")
        self._socket = sock = self._new_socket(zmq.ROUTER, numeric.is_ipv6)
        sock.router_mandatory = True
        sock.backlog = 2048
        self._authenticator = self._secure(sock, keys)
        self._handshakes = HandshakeLimit(sock, self._on_descriptor_closed)
        sock.bind(f"tcp://{numeric}")
        for each in (sock, self._zap, self._handshakes.monitor):
            self._poller.register(each, zmq.POLLIN)
        return numeric._replace(port=int(sock.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2]))

    def _secure(self, sock: Socket, keys: Keys) -> ZapAuthenticator:
        """Without all four of these options and a ZAP handler, libzmq admits unknown keys."""
        sock.curve_server = True
        sock.curve_secretkey = keys.server
        sock.zap_domain = b"swarm"
        sock.setsockopt(zmq.ZAP_ENFORCE_DOMAIN, 1)
        return ZapAuthenticator(keys)

    def _serve(self, readable: Container[object], now: float) -> None:
        if self._zap in readable:
            for request in recv_all(self._zap):
                self._zap.send_multipart(self._authenticator.answer([frame.bytes for frame in request]))
        if self._socket in readable:
            for frames in islice(recv_all(self._socket), _READ_BATCH):
                self._read(frames, now)
        self._handshakes.enforce(self._handshakes.monitor in readable)
        while self._unflushed:
            self._flush(self._unflushed.pop(), now)

    def _tick(self, now: float, stalled_s: float) -> None:
        transfers = sum(connection.channel.is_sending for connection in self._connections.values())
        window_limit = min(MAX_WINDOW, max(LAN_WINDOW, _WINDOWS_BYTES // max(1, transfers)))
        for connection in list(self._connections.values()):
            connection.channel.window.limit = window_limit
            earned = (now - connection.ticked_at) * MESSAGE_RATE
            connection.allowance, connection.ticked_at = min(MESSAGE_BURST, connection.allowance + earned), now
            if connection.pings:
                connection.pings -= 1
                connection.channel.put(m.Ping())
            try:
                connection.channel.excuse(stalled_s)
                connection.channel.tick(now)
            except ChannelBrokenError as error:
                self._drop(connection, "dropped", str(error))
            else:
                self._flush(connection, now)

    def _on_descriptor_closed(self, descriptor: int) -> None:
        """The number may be in use again already, so ping: only a failed send proves that a connection is gone."""
        for connection in self._connections.values():
            if connection.descriptor == descriptor:
                connection.pings = _PINGS
                self._put(connection, m.Ping())

    def _read(self, frames: list[zmq.Frame], now: float) -> None:
        key, _, number = str(frames[1].get("User-Id")).partition(":")
        parts = [frame.buffer for frame in frames[1:]]
        connection = self._connections.get(int(number))
        if connection is None:
            with contextlib.suppress(ProtocolError):  # a malformed packet opens one, to be refused with its reason
                if wire.unpack(parts).sequence != 1:
                    return  # a late packet of a connection that was dropped
            descriptor = int(frames[1].get(zmq.SRCFD))
            self._handshakes.authenticated(descriptor)
            channel = Channel(now, self._timeout_s, max_payload=0)
            connection = _Connection(int(number), key, frames[0].bytes, descriptor, channel)
            self._connections[connection.peer] = connection
        if (invitation := self._authenticator.invitations.get(key)) is None:  # it was revoked after the handshake
            self._forget(connection, m.REVOKED)
            return
        try:
            if not wire.is_chunk(parts) or len(parts[2]) < MIN_CHUNK:
                connection.allowance -= 1
            if connection.allowance < 0:
                raise ProtocolError(f"too many messages; the limit is {MESSAGE_RATE} a second, {MESSAGE_BURST} at once")
            delivery = connection.channel.receive(parts, now)
            if delivery and isinstance(delivery.message, m.Probe):
                self._echo(connection, delivery.message)
                return
        except ChannelBrokenError as error:
            self._drop(connection, "dropped", str(error))
        except ProtocolError as error:
            log.warning("refused connection %d: %s", connection.peer, error)
            code: m.RefusalCode = "other_protocol" if isinstance(error, wire.OtherProtocolError) else "bad_message"
            self._drop(connection, code, str(error))
        else:
            self._unflushed.add(connection)
            if delivery:
                self._emit(Received(connection.peer, invitation, connection.channel.traffic, *delivery))

    def _echo(self, connection: _Connection, probe: m.Probe) -> None:
        """Answered here, so that a probe neither waits for a round's arithmetic nor delays it."""
        connection.probes += 1
        if connection.probes > MAX_PROBES:
            raise ProtocolError(f"too many probes; the limit is {MAX_PROBES} on a connection")
        self._put(connection, m.Echo(), _FILLER[: probe.echo_bytes])

    def _put(self, connection: _Connection, message: Message, payload: Source = b"") -> None:
        if isinstance(message, (m.Lease, m.Commit, m.Validate, m.FilePiece)):
            connection.allowance += _ANSWERS
        if isinstance(message, m.Shutdown):  # it overtakes the queue, and the peer reads nothing after it
            connection.channel.put_last(message)
        else:
            connection.channel.put(message, payload)
        self._unflushed.add(connection)

    def _flush(self, connection: _Connection, now: float) -> None:
        try:
            for frames in connection.channel.drain(now):
                send_frames(self._socket, [connection.route, *frames])
                connection.allowance += wire.is_chunk(frames)  # for the Credit that answers it
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EHOSTUNREACH, zmq.EAGAIN):
                raise
            if self._connections.pop(connection.peer, None):
                self._emit(Lost(connection.peer, "stopped reading" if error.errno == zmq.EAGAIN else "disconnected"))

    def _drop(self, connection: _Connection, code: m.RefusalCode, reason: str) -> None:
        self._forget(connection, m.Refusal(code, reason))
        self._emit(Lost(connection.peer, reason))

    def _forget(self, connection: _Connection, last: Message) -> None:
        """libzmq cannot close one connection, so the peer is told, and what it still sends is dropped."""
        del self._connections[connection.peer]
        self._unflushed.discard(connection)
        connection.channel.put_last(last)
        self._flush(connection, time.monotonic())


class HandshakeLimit:
    """Bounds the number of handshakes under way, since anybody who reaches the port can begin one.

    libzmq reads a frame of up to the socket's limit before it knows the peer, so each handshake can hold half a MiB.
    It ends a handshake that takes too long, but has no limit on their number and no call to close one connection. So
    each connection is tracked by its descriptor, from the monitor's ACCEPTED until its first message proves its key.

    Past the limit, the newest connection of the host with the most is shut down, so one host cannot crowd out another.
    A large fleet behind one address gets in by turns, because a newcomer never displaces an older handshake.

    Make this before the socket binds. It reads the socket's monitor, and reports each closed descriptor.
    """

    def __init__(self, sock: Socket, on_closed: Callable[[int], None]) -> None:
        sock.handshake_ivl = int(HANDSHAKE_S * 1000)
        self.monitor = sock.get_monitor_socket(zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED)
        self._on_closed = on_closed
        self._pending: dict[int, tuple[str, float]] = {}  # by descriptor, oldest first: the host, and since when
        self._by_host: dict[str, list[int]] = {}  # the same descriptors
        self._authenticated: list[int] = []
        self._warned_at = -math.inf

    def authenticated(self, descriptor: int) -> None:
        self._authenticated.append(descriptor)  # its ACCEPTED may still be waiting in the monitor

    def enforce(self, monitor_is_readable: bool) -> None:
        if monitor_is_readable or self._authenticated:
            self._read_monitor()
        while self._authenticated:
            self._forget(self._authenticated.pop())
        excess = []
        while len(self._pending) > MAX_HANDSHAKES:
            descriptor, (_, since) = next(iter(self._pending.items()))
            # A connection that libzmq has left open past the time limit has a key, and is merely silent.
            if time.monotonic() - since <= HANDSHAKE_S + 1:
                host = max(reversed(self._by_host), key=lambda each: len(self._by_host[each]))
                excess.append(descriptor := self._by_host[host][-1])
                self._warn(host)
            self._forget(descriptor)
        if excess:
            self._shut_down(excess)

    def _read_monitor(self) -> set[int]:
        """Returns the descriptors that were closed."""
        closed = set()
        for event, descriptor in islice(monitor_events(self.monitor), _MONITOR_EVENTS):
            self._forget(descriptor)
            if event == zmq.EVENT_DISCONNECTED:
                closed.add(descriptor)
                self._on_closed(descriptor)
                continue
            with contextlib.suppress(OSError), _duplicate(descriptor) as connection:
                if connection.family in (socket.AF_INET, socket.AF_INET6):  # else the number is in other use by now
                    host = _host(connection.getpeername()[0])
                    self._pending[descriptor] = host, time.monotonic()
                    self._by_host.setdefault(host, []).append(descriptor)
        return closed

    def _forget(self, descriptor: int) -> None:
        if entry := self._pending.pop(descriptor, None):
            host, _ = entry
            self._by_host[host].remove(descriptor)
            if not self._by_host[host]:
                del self._by_host[host]

    def _shut_down(self, descriptors: list[int]) -> None:
        """libzmq may close a descriptor at any moment, and its number may then be reused. But it sends DISCONNECTED
        first. So if that event has not come after a duplicate was made, the duplicate is of the right connection.
        """
        with contextlib.ExitStack() as duplicates:
            connections = {}
            for descriptor in descriptors:
                with contextlib.suppress(OSError):
                    connections[descriptor] = duplicates.enter_context(_duplicate(descriptor))
            for descriptor in connections.keys() - self._read_monitor():
                with contextlib.suppress(OSError):
                    connections[descriptor].shutdown(socket.SHUT_RDWR)

    def _warn(self, host: str) -> None:
        if time.monotonic() - self._warned_at > _WARN_EVERY_S:
            self._warned_at = time.monotonic()
            log.warning(
                "more than %d connections are in their handshake, so the newest from %s are closed; workers dial again",
                MAX_HANDSHAKES,
                host,
            )


@contextlib.contextmanager
def _duplicate(descriptor: int) -> Iterator[socket.socket]:
    """As `socket.fromfd`, which would leak the duplicate if the number were a file's by now."""
    copy = socket.dup(descriptor)
    try:
        connection = socket.socket(fileno=copy)
    except OSError:
        socket.close(copy)
        raise
    with connection:
        yield connection


def _host(peer: str) -> str:
    """An IPv6 /64 counts as one host, since a single machine can choose any address in it."""
    address = ipaddress.ip_address(peer.partition("%")[0])
    if isinstance(address, ipaddress.IPv4Address):
        return peer
    return str(address.ipv4_mapped or ipaddress.ip_network((address, 64), strict=False))
