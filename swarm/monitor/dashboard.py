"""A run's read-only web page, and /metrics for Prometheus.

The server has its own threads, and asks the run only for its status. The charts come from the run's JSON-lines files,
downsampled to a few hundred points. Each line is read once, however long the run is.
"""

import errno
import logging
import socket
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from importlib import resources
from pathlib import Path
from socketserver import ThreadingTCPServer
from typing import Any, Generic, TypeVar, get_args
from urllib.parse import urlsplit

import msgspec
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from swarm.bus.address import Address
from swarm.config import DASHBOARD
from swarm.errors import SwarmError, UsageError
from swarm.events import CommitEvent, RunState, Status, WorkerState
from swarm.monitor.records import TimelineEntry
from swarm.storage.run_dir import RunDir, ValidationLine

T = TypeVar("T")
Line = TypeVar("Line", CommitEvent, ValidationLine)
log = logging.getLogger(__name__)

_METRICS_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

# The metric's name, the status's field, and the help. A name that ends in _total is a counter.
_RUN_METRICS = (
    ("step", "step", "The step that the run has reached"),
    ("planned_steps", "steps", "The step at which the run ends"),
    ("rounds_total", "version", "Committed rounds"),
    ("samples_total", "samples", "Committed samples"),
    ("samples_per_second", "samples_per_s", "Throughput over the last ten seconds"),
    ("loss", "loss", "The training loss of the last round"),
    ("validation_loss", "validation_loss", "The last validation loss"),
    ("learning_rate", "lr", "The learning rate of the last round"),
    ("remaining_seconds", "remaining_s", "The time left at the current throughput"),
    ("bytes_saved_ratio", "bytes_saved_ratio", "How many times fewer bytes than dense fp32"),
)
_WORKER_METRICS = (
    ("samples_total", "samples", "The worker's committed samples"),
    ("samples_per_second", "samples_per_s", "The worker's throughput"),
    ("contributions_total", "contributions", "The worker's updates that were merged"),
    ("refused_total", "refused", "The worker's updates that were refused"),
    ("loss", "loss", "The training loss of the worker's last update"),
    ("agreement", "agreement", "The cosine of the worker's updates with the others', as a moving average"),
    ("sent_bytes_total", "bytes_up", "Bytes sent to the coordinator"),
    ("received_bytes_total", "bytes_down", "Bytes received from the coordinator"),
    ("round_trip_seconds", "round_trip_s", "The round trip of the worker's last heartbeat"),
    ("exchange_seconds", "exchange_s", "From sending an update to getting the commit, less the wait for others"),
    ("memory_bytes", "memory_bytes", "The resident memory of the worker's process"),
)

_POINTS = 400  # a long run's charts have between this many and twice as many
_METRIC_POINTS = 100  # the same for the chart of a metric, of which there may be many
_METRIC_CHARTS = 64
_SPEED_POINTS = 5  # throughput is averaged over these, since single rounds differ too much in length
_TIMELINE_ENTRIES = 200

_FILES = {  # routes that begin with an underscore are the page's own, and may change
    "/": ("index.html", "text/html"),
    "/_page.js": ("page.js", "text/javascript"),
    "/_page.css": ("page.css", "text/css"),
    "/_uplot.js": ("uplot/uPlot.iife.min.js", "text/javascript"),
    "/_uplot.css": ("uplot/uPlot.min.css", "text/css"),
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_MAX_CONNECTIONS = 32
_REQUEST_TIMEOUT_S = 10.0
_POLL_S = 0.1


class Dashboard(ThreadingTCPServer):
    """It binds when constructed, so that a port in use is reported early, and answers once `start` is called."""

    daemon_threads, block_on_close = True, False
    allow_reuse_address = sys.platform != "win32"  # there it would share a port that is in use
    request_queue_size = _MAX_CONNECTIONS

    def __init__(self, wanted: str, run: RunDir) -> None:
        self._run, self._series, self._reading = run, Series(run), threading.Lock()
        self._connections = threading.BoundedSemaphore(_MAX_CONNECTIONS)
        self._status: Callable[[], Status] | None = None
        address = Address.parse(wanted)
        self.address_family = socket.AF_INET6 if address.is_ipv6 else socket.AF_INET
        try:
            self._bind(address, may_move=wanted == DASHBOARD)
        except OSError as error:
            raise UsageError(f"cannot serve the dashboard on {address}: {error.strerror or error}") from None
        self.address = address._replace(port=self.server_address[1])

    def start(self, status: Callable[[], Status]) -> None:
        self._status = status
        threading.Thread(target=self.serve_forever, args=(_POLL_S,), name="swarm-dashboard", daemon=True).start()
        shown = self.address._replace(host="localhost") if self.address.is_wildcard else self.address
        log.info("the dashboard is at http://%s/", shown)
        if not self.address.is_loopback:
            log.warning("the dashboard has no password: whoever reaches %s can read it", self.address)

    def close(self) -> None:
        if self._status:
            self.shutdown()
        self.server_close()

    def content(self, path: str) -> tuple[bytes, str] | None:
        assert self._status is not None
        if path == "/metrics":
            return exposition(self._status()), _METRICS_CONTENT_TYPE
        if path == "/_run.json":
            with self._reading:
                series = self._series.read()
            found = {"name": self._run.path.absolute().name, "status": self._status(), **series}
            return msgspec.json.encode(found), "application/json"
        if path in _FILES:
            name, kind = _FILES[path]
            return resources.files(__package__).joinpath(f"page/{name}").read_bytes(), f"{kind}; charset=utf-8"
        return None

    def is_allowed_host(self, host: str) -> bool:
        """Against DNS rebinding: a site could point its name at 127.0.0.1, and read this page through a browser."""
        name = host.rpartition(":")[0] if host.rpartition(":")[2].isdecimal() else host
        return not self.address.is_loopback or name.lower() in ("localhost", "127.0.0.1", "[::1]", self.address.host)

    def verify_request(self, request: Any, client: Any) -> bool:
        """Limit the connections, so that browsers cannot use up the file descriptors that workers need."""
        return self._connections.acquire(blocking=False)

    def finish_request(self, request: Any, client: Any) -> None:
        try:
            _Handler(request, client, self)
        except OSError as error:
            log.debug("the dashboard lost a visitor: %s", error)
        finally:
            self._connections.release()

    def _bind(self, address: Address, may_move: bool) -> None:
        try:
            super().__init__(address, _Handler)
        except OSError as error:
            if not (may_move and error.errno == errno.EADDRINUSE):
                raise
            super().__init__(address._replace(port=0), _Handler)


class _Handler(BaseHTTPRequestHandler):
    server: Dashboard
    timeout = _REQUEST_TIMEOUT_S

    def do_GET(self) -> None:
        if not self.server.is_allowed_host(self.headers.get("Host", "")):
            return self._answer(HTTPStatus.FORBIDDEN, b"open this page as localhost\n")
        try:
            found = self.server.content(urlsplit(self.path).path)
        except (SwarmError, OSError, ValueError) as error:
            return self._answer(HTTPStatus.SERVICE_UNAVAILABLE, f"{error}\n".encode(errors="replace"))
        return self._answer(HTTPStatus.OK, *found) if found else self._answer(HTTPStatus.NOT_FOUND, b"no such page\n")

    def log_message(self, format: str, *arguments: Any) -> None:
        """Requests are untrusted text, and stay out of the run's log."""

    def _answer(self, status: HTTPStatus, body: bytes, kind: str = "text/plain; charset=utf-8") -> None:
        self.send_response(status)
        for name, value in (_HEADERS | {"Content-Type": kind, "Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


def exposition(status: Status) -> bytes:
    """The status in Prometheus's text format."""
    return generate_latest(_Collector(status))


@dataclass
class _Collector(Collector):
    status: Status

    def collect(self) -> Iterator[Metric]:
        run = self.status
        for name, field, text in _RUN_METRICS:
            is_unknown = field == "lr" and not run.lr  # workers with loops of their own may not report one
            yield _family(name, text, None, {"": None if is_unknown else getattr(run, field)})
        yield _family("metric", "The newest value of each of the Task's or the workers' metrics", "name", run.metrics)
        yield _family("warnings", "The number of warnings in the status", None, {"": len(run.warnings)})
        yield _family("state", "1 for the run's state", "state", {s: s == run.state for s in get_args(RunState)})
        counts = {each: sum(worker.state == each for worker in run.workers) for each in get_args(WorkerState)}
        yield _family("workers", "The number of workers in each state", "state", counts)
        for name, field, text in _WORKER_METRICS:
            yield _family(f"worker_{name}", text, "worker", {each.name: getattr(each, field) for each in run.workers})


def _family(name: str, text: str, label: str | None, values: Mapping[str, float | None]) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"swarm_{name}", text, labels=[label] if label else [])
    for key, value in values.items():
        if value is not None:
            family.add_metric([key] if label else [], value)
    return family


class Series:
    """The data of the page's charts and timeline. Not thread-safe."""

    def __init__(self, run: RunDir) -> None:
        self._commits = _Curves(run.metrics_file, CommitEvent, lambda line: line.loss)
        self._validations = _Curves(run.validation_file, ValidationLine, lambda line: line.validation_loss)
        self._timeline: deque[TimelineEntry] = deque(maxlen=_TIMELINE_ENTRIES)
        self._events = _Tail(run.events_file, TimelineEntry, self._timeline.clear)

    def read(self) -> dict[str, Any]:
        (commits, logged), (validations, validated) = self._commits.read(), self._validations.read()
        lines = [line for line, _ in commits]
        self._timeline.extend(self._events.new_lines())
        return {
            "steps": [line.step for line in lines],
            "loss": [loss for _, loss in commits],
            "samples_per_s": [_throughput(lines[max(0, n - _SPEED_POINTS)], line) for n, line in enumerate(lines)],
            "bytes": [line.bytes_up + line.bytes_down - line.snapshot_bytes for line in lines],
            "dense_bytes": [line.dense_bytes for line in lines],
            "validation": [(line.step, loss) for line, loss in validations],
            "metrics": list((logged | validated).items()),
            "events": list(self._timeline),
        }


def _throughput(before: CommitEvent, after: CommitEvent) -> float | None:
    seconds = after.seconds - before.seconds
    return (after.samples - before.samples) / seconds if seconds > 0 else None


class _Downsampled(Generic[T]):
    """Values in buckets of equal size. Each bucket gives the place of its last value, and the mean of all."""

    def __init__(self, points: int) -> None:
        self._buckets: list[tuple[T, float, int]] = []  # the last place, and the sum and count of the values
        self._points, self._added, self._bucket_size = points, 0, 1

    def points(self) -> list[tuple[T, float | None]]:
        return [(place, total / count if count else None) for place, total, count in self._buckets]

    def add(self, place: T, value: float | None) -> None:
        if self._added == 2 * self._points * self._bucket_size:
            pairs = zip(self._buckets[::2], self._buckets[1::2], strict=True)
            self._buckets = [(b[0], a[1] + b[1], a[2] + b[2]) for a, b in pairs]
            self._bucket_size *= 2
        total, count = self._buckets.pop()[1:] if self._added % self._bucket_size else (0.0, 0)
        self._buckets.append((place, total + (value or 0.0), count + (value is not None)))
        self._added += 1


class _Curves(Generic[Line]):
    """A file's loss and its metrics. Each metric is downsampled by itself, since it may be in only a few lines."""

    def __init__(self, path: Path, kind: type[Line], loss: Callable[[Line], float | None]) -> None:
        self._tail: _Tail[Line] = _Tail(path, kind, self._reset)
        self._loss_of: Callable[[Line], float | None] = loss
        self._reset()

    def read(self) -> tuple[list[tuple[Line, float | None]], dict[str, list[tuple[int, float | None]]]]:
        """The loss by line, and each metric by step."""
        for line in self._tail.new_lines():
            self._loss.add(line, self._loss_of(line))
            for name, value in line.metrics.items():
                if name not in self._metrics and len(self._metrics) < _METRIC_CHARTS:
                    self._metrics[name] = _Downsampled(_METRIC_POINTS)
                if name in self._metrics:
                    self._metrics[name].add(line.step, value)
        return self._loss.points(), {name: curve.points() for name, curve in self._metrics.items()}

    def _reset(self) -> None:
        self._loss: _Downsampled[Line] = _Downsampled(_POINTS)
        self._metrics: dict[str, _Downsampled[int]] = {}


class _Tail(Generic[T]):
    """Reads the new lines of a JSON-lines file. If a resume has cut the file back, it calls `reset` and starts over."""

    def __init__(self, path: Path, kind: type[T], reset: Callable[[], None]) -> None:
        self._path, self._decoder, self._reset = path, msgspec.json.Decoder(kind), reset
        self._end, self._last = 0, b""

    def new_lines(self) -> Iterator[T]:
        if not self._path.exists():
            return
        with self._path.open("rb") as file:
            file.seek(self._end - len(self._last))
            if file.read(len(self._last)) != self._last:
                self._end, self._last = file.seek(0), b""
                self._reset()
            while (raw := file.readline()).endswith(b"\n"):
                self._end, self._last = self._end + len(raw), raw
                with suppress(msgspec.MsgspecError, UnicodeDecodeError):
                    yield self._decoder.decode(raw)
