"""One end of one connection, without the socket: ordering, chunking, flow control and liveness.

What a user of a Channel may rely on:
- Messages arrive whole, once and in order, or the channel breaks. Packets are numbered: a repeat is dropped and a
  gap breaks the channel. Nothing is sent twice here; recovery is the protocol's job, on a new connection.
- Only a window of bytes is unacknowledged at any time, so memory is bounded and URGENT messages, which skip the
  queue, wait behind a fraction of a second of data. window.py decides its size.
- Any packet is a sign of life. A silent peer is pinged, and breaks the channel after `timeout_s`.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from swarm.bus import wire
from swarm.bus.messages import (
    MAX_PROBE,
    URGENT,
    Chunk,
    Credit,
    FilePiece,
    Message,
    Model,
    Payload,
    Ping,
    Probe,
    Snapshot,
)
from swarm.bus.window import MAX_IN_FLIGHT, MIN_CHUNK, SendWindow
from swarm.bus.wire import Packet
from swarm.errors import ProtocolError

# Packets this close together are a fast stream. A Credit held back for longer would look like queueing delay.
_FAST_STREAM_GAP_S = 0.005
_WRAP = 2**32  # of sequence numbers
_Data = TypeVar("_Data", bound="Source")


class ChannelBrokenError(Exception):
    """The connection timed out or lost packets. Unlike after a ProtocolError, connecting again may help."""


class Source(Protocol):
    """A payload to send, which is sliced piece by piece as the window has room.

    A slice may be shorter than was asked for. An empty one means "not ready yet", and the next `drain` asks again.
    """

    def __len__(self) -> int: ...
    def __getitem__(self, span: slice, /) -> Payload: ...


class Delivery(NamedTuple):
    message: Message
    payload: Payload = b""


@dataclass
class Traffic:
    sent: int = 0
    received: int = 0
    snapshots: int = 0  # the bytes that were whole weights: snapshots, frozen parameters and a first worker's model


@dataclass
class _Stream(Generic[_Data]):
    message: Message
    data: _Data
    done: int = 0


class Channel:
    def __init__(self, now: float, timeout_s: float, max_payload: int) -> None:
        self.timeout_s = timeout_s
        self.max_payload = max_payload
        self.traffic = Traffic()
        self.window = SendWindow()
        self._urgent: deque[Message] = deque()
        self._queue: deque[_Stream[Source]] = deque()
        self._unacknowledged: deque[int] = deque()  # sequence numbers
        self._incoming: _Stream[memoryview] | None = None
        self._sent = self._received = 0
        self._owed_bytes = self._owed_packets = 0
        self._is_fast_stream = self._was_pinged = False
        self._opened_at = self._heard_at = self._pinged_at = now

    @property
    def is_sending(self) -> bool:
        return bool(self._queue)

    def put(self, message: Message, payload: Source = b"") -> None:
        """Queue a message. The payload is not copied, and must not change afterwards."""
        if isinstance(message, URGENT):
            self._urgent.append(message)
        else:
            self._queue.append(_Stream(message, memoryview(payload) if isinstance(payload, bytes) else payload))

    def put_last(self, message: Message) -> None:
        """Send this in place of everything that is queued."""
        self._queue.clear()
        self._urgent.append(message)

    def drain(self, now: float) -> list[list[Payload]]:
        """The packets that may go out now."""
        packets = []
        if self._owes_credit():  # first, since any other packet would acknowledge without giving our clock
            self._was_pinged = False
            packets.append(self._pack(Credit(max(0.0, now - self._opened_at))))
        while self._urgent:
            packets.append(self._pack(self._urgent.popleft()))
        while self._queue and (size := self.window.room(now)):
            stream = self._queue[0]
            piece = stream.data[stream.done : stream.done + size]
            if len(stream.data) and not len(piece):  # not ready yet; the messages behind it wait, to keep the order
                break
            packets.append(self._pack_piece(stream, piece, now))
        return packets

    def receive(self, frames: Sequence[Payload], now: float) -> Delivery | None:
        """Handle one packet. Returns a message if this packet completes one."""
        self.traffic.received += wire.wire_size(frames)
        packet = wire.unpack(frames)
        ahead = (packet.sequence - self._received) % _WRAP
        if ahead == 0 or ahead > _WRAP // 2:
            return None
        if ahead > 1:
            raise ChannelBrokenError("messages were lost on the way")
        self._is_fast_stream = now - self._heard_at < _FAST_STREAM_GAP_S
        self._received, self._heard_at = packet.sequence, now
        self._take_acknowledgement(packet, now)
        if isinstance(packet.message, Ping):
            self._was_pinged = True
        if isinstance(packet.message, URGENT):
            return None if isinstance(packet.message, (Ping, Credit)) else Delivery(packet.message)
        self._owed_bytes += len(packet.piece)
        self._owed_packets += 1
        if (delivery := self._assemble(packet)) and isinstance(delivery.message, Model):
            self.traffic.snapshots += len(delivery.payload)
        return delivery

    def tick(self, now: float) -> None:
        if now - self._heard_at > self.timeout_s:
            raise ChannelBrokenError(f"silent for {self.timeout_s:g} s")
        if now - max(self._heard_at, self._pinged_at) >= self.timeout_s / 4:
            self._pinged_at = now
            self._urgent.append(Ping())

    def excuse(self, seconds: float) -> None:
        """This process was itself suspended for so long, which must not count as the peer's silence."""
        self._heard_at += seconds

    def unfinished(self) -> Delivery | None:
        """The message being received, with as much of its payload as has come."""
        stream = self._incoming
        return Delivery(stream.message, stream.data[: stream.done]) if stream else None

    def _owes_credit(self) -> bool:
        """In a fast stream, pieces of the largest size are acknowledged in pairs. The window always allows a pair."""
        if self._was_pinged:
            return True
        if self._is_fast_stream and self._incoming and (self._owed_packets, self._owed_bytes) == (1, wire.MAX_CHUNK):
            return False
        return self._owed_bytes >= MIN_CHUNK or self._owed_packets >= MAX_IN_FLIGHT // 4

    def _pack(self, message: Message, total: int = 0, piece: Payload = b"") -> list[Payload]:
        self._sent = (self._sent + 1) % _WRAP
        self._owed_bytes = self._owed_packets = 0
        frames = wire.pack(Packet(message, self._sent, self._received, total, piece))
        self.traffic.sent += wire.wire_size(frames)
        return frames

    def _pack_piece(self, stream: _Stream[Source], piece: Payload, now: float) -> list[Payload]:
        frames = self._pack(Chunk(), 0, piece) if stream.done else self._pack(stream.message, len(stream.data), piece)
        if isinstance(stream.message, (Snapshot, FilePiece)):
            self.traffic.snapshots += wire.wire_size(frames)
        stream.done += len(piece)
        if stream.done == len(stream.data):
            self._queue.popleft()
        self._unacknowledged.append(self._sent)
        self.window.sent(len(piece), now)
        return frames

    def _take_acknowledgement(self, packet: Packet, now: float) -> None:
        arrived = 0
        while self._unacknowledged and (packet.acknowledged - self._unacknowledged[0]) % _WRAP < _WRAP // 2:
            self._unacknowledged.popleft()
            arrived += 1
        if arrived:
            peer_clock_s = packet.message.clock_s if isinstance(packet.message, Credit) else None
            self.window.acknowledged(arrived, now, peer_clock_s)

    def _assemble(self, packet: Packet) -> Delivery | None:
        if isinstance(packet.message, Chunk) != (self._incoming is not None):
            raise ProtocolError(f"{type(packet.message).__name__} does not fit the transfer under way")
        if self._incoming is None:
            limit = MAX_PROBE if isinstance(packet.message, Probe) else self.max_payload
            if packet.total > limit:
                raise ProtocolError(f"a payload of {packet.total} bytes; the limit is {limit}")
            if packet.total == len(packet.piece):
                return Delivery(packet.message, packet.piece)
            # Not zeroed, so an announced size takes no memory until its bytes come.
            self._incoming = _Stream(packet.message, np.empty(packet.total, np.uint8).data)
        stream = self._incoming
        stop = stream.done + len(packet.piece)
        if stop > len(stream.data):
            raise ProtocolError(f"a payload runs past its announced {len(stream.data)} bytes")
        stream.data[stream.done : stop] = packet.piece
        stream.done = stop
        if stop < len(stream.data):
            return None
        self._incoming = None
        return Delivery(stream.message, stream.data)
