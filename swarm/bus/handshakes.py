"""Bounding the handshakes that are under way at a ROUTER, since anybody who reaches the port can begin one.

libzmq reads a frame of up to the socket's limit before it knows the peer, so each handshake can hold half a MiB. It
ends a handshake that takes too long, but has no limit on their number and no call to close one connection. So each
connection is followed by its descriptor, from the monitor's ACCEPTED until its first message shows that it has a key.

Past the limit, the newest connection of the host with the most is shut down. One host thus cannot crowd out another.
A large fleet behind one address gets in by turns, because a newcomer never undoes a handshake that is further along.
"""

import contextlib
import ipaddress
import logging
import math
import socket
import time
from collections.abc import Callable, Iterator
from itertools import islice

import zmq

from swarm.bus.pump import HANDSHAKE_S, Socket, monitor_events

log = logging.getLogger(__name__)

MAX_HANDSHAKES = 256
_WARN_EVERY_S = 600.0
_MONITOR_EVENTS = 2048  # more than a monitor holds; reading on until it is empty might never end in a flood


class HandshakeLimit:
    """Make it before the socket binds. It reads the socket's monitor, and reports each closed descriptor."""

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
            # One that libzmq has left open past its time has a key, and is only silent.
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
        """libzmq may close a descriptor at any moment, and its number may then be anybody's.

        But it sends DISCONNECTED before it closes. So if that has not come after a duplicate was made, the duplicate
        is of the right connection.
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
    """One machine has a whole /64 of IPv6 addresses to choose from."""
    address = ipaddress.ip_address(peer.partition("%")[0])
    if isinstance(address, ipaddress.IPv4Address):
        return peer
    return str(address.ipv4_mapped or ipaddress.ip_network((address, 64), strict=False))
