"""A loopback TCP relay that can be slow, distant or jittery, go silent or cut its connections."""

import contextlib
import random
import socket
import threading
import time
from queue import SimpleQueue

_SLICE_S = 0.002  # the stream crosses the bottleneck in slices that take about so long
_SLICE_BYTES = (1500, 256 * 1024)
_READ_AHEAD_S = 0.05  # the rest of the bottleneck's queue waits in the sockets, so a new rate applies to it


class Relay:
    """Each direction of each connection is a bottleneck with a queue, and then a delay that holds any number of bytes.

    bytes_per_s:    the rate down, from the coordinator to the worker. None is no limit.
    up_bytes_per_s: the rate up. None is the same as down.
    delay_s:        the delay of one direction, so a round trip takes twice as long.
    jitter_s:       each slice is delayed by up to so much more, drawn evenly, but never overtakes another.

    All four are attributes that may be changed while the relay runs. TCP's own handshake is not delayed.
    """

    def __init__(self, port, bytes_per_s=None, *, up_bytes_per_s=None, delay_s=0.0, jitter_s=0.0, seed=0):
        self.target, self.bytes_per_s, self.up_bytes_per_s = ("127.0.0.1", port), bytes_per_s, up_bytes_per_s
        self.delay_s, self.jitter_s, self._seed = delay_s, jitter_s, seed
        self.bytes_down = self.bytes_up = self.connections = 0
        self.cut_after_down = None  # cut once, when so many bytes have gone down
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._sockets, self._silenced, self._deaf = [], set(), set()
        self._closed = threading.Event()
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._closed.set()
        self._silenced.clear()
        self._shut(self._listener, *self._sockets)
        for each in (self._listener, *self._sockets):
            each.close()

    def cut(self):
        self._shut(*self._sockets)

    def go_silent(self):
        """The present connections stay open and carry nothing, not even a close. New ones work."""
        self._silenced.update(self._sockets)

    def stop_reading(self):
        """The present connections carry nothing more down, and the coordinator's buffers fill."""
        self._deaf.update(self._sockets)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                worker, _ = self._listener.accept()
                try:
                    coordinator = socket.create_connection(self.target)
                except OSError:
                    worker.close()
                    continue
                self.connections += 1
                self._sockets += [worker, coordinator]
                for source, sink, down in ((worker, coordinator, False), (coordinator, worker, True)):
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    in_transit, draws = SimpleQueue(), random.Random(f"{self._seed} {self.connections} {down}")
                    threading.Thread(target=self._take, args=(source, down, in_transit, draws), daemon=True).start()
                    threading.Thread(target=self._deliver, args=(source, sink, down, in_transit), daemon=True).start()

    def _rate(self, down):
        return self.bytes_per_s if down else self.up_bytes_per_s or self.bytes_per_s

    def _take(self, source, down, in_transit, draws):
        """Give each slice its time of arrival. The times are computed, so a late wake-up does not lower the rate."""
        free_at, (smallest, largest) = 0.0, _SLICE_BYTES
        with contextlib.suppress(OSError):
            while data := source.recv(min(largest, max(smallest, int((self._rate(down) or 1e12) * _SLICE_S)))):
                if down and source in self._deaf:
                    self._closed.wait()
                now, rate = time.monotonic(), self._rate(down)
                free_at = max(free_at, now) + (len(data) / rate if rate else 0.0)
                in_transit.put((free_at + self.delay_s + draws.uniform(0, self.jitter_s), data))
                if free_at - now > _READ_AHEAD_S:
                    self._closed.wait(free_at - now - _READ_AHEAD_S)
        in_transit.put((time.monotonic() + self.delay_s, b""))

    def _deliver(self, source, sink, down, in_transit):
        with contextlib.suppress(OSError):
            while True:
                arrives_at, data = in_transit.get()
                if (early_s := arrives_at - time.monotonic()) > 0:
                    self._closed.wait(early_s)
                if not data:
                    break
                if source in self._silenced:
                    continue
                if down:
                    self.bytes_down += len(data)
                else:
                    self.bytes_up += len(data)
                sink.sendall(data)
                if down and self.cut_after_down and self.bytes_down >= self.cut_after_down:
                    self.cut_after_down = None
                    break
        self._shut(source, sink)

    def _shut(self, *sockets):
        for each in set(sockets) - self._silenced:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
