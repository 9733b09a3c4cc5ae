"""The two ends of a connection, made of swarm's Router and Dealer or of bare pyzmq, behind one interface."""

from queue import SimpleQueue
from typing import Any, Protocol

import numpy as np
import zmq

from swarm.bus import messages as m
from swarm.bus import router, wire
from swarm.bus.address import Address
from swarm.bus.dealer import Dealer, DialTimeouts
from swarm.bus.keys import JoinString, Keys, ZapAuthenticator, public_key
from swarm.bus.router import Router
from swarm.bus.socket_thread import Socket

LOOPBACK = Address("127.0.0.1", 0)
PATIENCE_S = 60


class End(Protocol):
    def send(self, payload: m.Payload) -> None: ...
    def receive(self, size: int) -> m.Payload: ...
    def close(self) -> None: ...


class _AdmitAll(ZapAuthenticator):
    def answer(self, request: list[bytes]) -> list[bytes]:
        return [*request[:2], b"200", b"OK", f"{next(iter(self.invitations))}:1".encode(), b""]


class _ClearRouter(Router):
    def _secure(self, sock: Socket, keys: Keys) -> ZapAuthenticator:
        sock.zap_domain = b"swarm"  # so that the connection still gets its user id
        return _AdmitAll(keys)


class _ClearDealer(Dealer):
    def _secure(self, sock: Socket) -> None:
        pass


class _SwarmEnd:
    """Messages pass between the caller's thread and the socket's, as they do in the coordinator and in a worker."""

    def __init__(self) -> None:
        self._inbox: SimpleQueue[Any] = SimpleQueue()

    def receive(self, size: int) -> m.Payload:
        item = self._inbox.get(timeout=PATIENCE_S)
        if not hasattr(item, "payload"):
            raise ConnectionError(item)
        return item.payload


class SwarmListener(_SwarmEnd):
    def __init__(self, curve: bool) -> None:
        super().__init__()
        # A stream of small messages is what the rate limit is there to refuse. Its bookkeeping still runs.
        router.MESSAGE_RATE = router.MESSAGE_BURST = 10**9
        keys = Keys()
        self._router = (Router if curve else _ClearRouter)(LOOPBACK, keys, PATIENCE_S, self._inbox.put)
        self.join_string, self.close = keys.join_string("worker", self._router.address), self._router.close
        self._header = m.Commit(1, bytes(8), 0)

    def accept(self) -> None:
        self._peer = self._inbox.get(timeout=PATIENCE_S).peer
        self._router.admit(self._peer, 2**40)
        self.send(b"")

    def send(self, payload: m.Payload) -> None:
        self._router.send(self._peer, self._header, payload)


class SwarmDialler(_SwarmEnd):
    def __init__(self, curve: bool, join: JoinString) -> None:
        super().__init__()
        self._dealer = (Dealer if curve else _ClearDealer)(join, m.Applied(0), DialTimeouts(10, 0), self._inbox.put)
        self._connection, self.close = self._inbox.get(timeout=PATIENCE_S).connection, self._dealer.close
        self._header = m.Contribution(1, 1, 1, 0.0, 0.0, 0)

    def send(self, payload: m.Payload) -> None:
        self._dealer.send(self._connection, self._header, payload)


class _BareEnd:
    """Blocking calls on the caller's thread, with no header, order, credit or liveness, and no copy that can be spared.

    A payload is one frame, or with `in_pieces` messages of swarm's piece size that the receiver puts together.
    """

    def __init__(self, kind: int, in_pieces: bool) -> None:
        self._context = zmq.Context()
        self._socket = self._context.socket(kind)
        self._socket.linger, self._socket.tcp_keepalive = 1000, 1
        self._socket.rcvtimeo = self._socket.sndtimeo = PATIENCE_S * 1000
        self._piece = wire.MAX_CHUNK if in_pieces else 2**40
        self._route: bytes | None = None
        self.close = self._context.destroy

    def send(self, payload: m.Payload) -> None:
        for start in range(0, len(payload), self._piece):
            if self._route:
                self._socket.send(self._route, zmq.SNDMORE)
            self._socket.send(payload[start : start + self._piece], copy=False)

    def receive(self, size: int) -> m.Payload:
        if size <= self._piece:
            return self._frame(copy=size < zmq.COPY_THRESHOLD)
        whole = np.empty(size, np.uint8).data
        for start in range(0, size, self._piece):
            whole[start : start + self._piece] = self._frame(copy=False)
        return whole

    def _frame(self, copy: bool) -> m.Payload:
        if self._route:
            self._socket.recv()
        return self._socket.recv() if copy else self._socket.recv(copy=False).buffer


class BareListener(_BareEnd):
    def __init__(self, curve: bool, in_pieces: bool) -> None:
        super().__init__(zmq.ROUTER, in_pieces)
        keys = Keys()
        self._socket.router_mandatory = True
        if curve:
            self._socket.curve_server, self._socket.curve_secretkey = True, keys.server
        port = self._socket.bind_to_random_port(f"tcp://{LOOPBACK.host}")
        self.join_string = keys.join_string("worker", LOOPBACK._replace(port=port))

    def accept(self) -> None:
        self._route, _ = self._socket.recv_multipart()


class BareDialler(_BareEnd):
    def __init__(self, curve: bool, join_string: JoinString, in_pieces: bool) -> None:
        super().__init__(zmq.DEALER, in_pieces)
        if curve:
            self._socket.curve_serverkey, self._socket.curve_secretkey = join_string.server_key, join_string.secret
            self._socket.curve_publickey = public_key(join_string.secret)
        self._socket.connect(f"tcp://{join_string.address}")
        self._socket.send(b"")
