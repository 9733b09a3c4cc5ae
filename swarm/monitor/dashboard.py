"""The server of a run's read-only page and of /metrics. It has its own threads, and asks the run only for its status.

A page's request for data is held for a second, and it then sends the next at once. So even a tab in the background,
whose timers the browser slows down, is listening when the run ends, and gets the final figures.
"""

import errno
import logging
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from importlib import resources
from socketserver import ThreadingTCPServer
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import msgspec

from swarm.bus.address import Address
from swarm.config import DASHBOARD
from swarm.errors import SwarmError, UsageError
from swarm.events import Status
from swarm.monitor import prometheus
from swarm.monitor.overview import Overview
from swarm.monitor.series import Window
from swarm.storage.run_dir import RunDir

log = logging.getLogger(__name__)

_FILES = {  # routes that begin with an underscore are the page's own, and may change
    "/": ("index.html", "text/html"),
    "/_page.js": ("page.js", "text/javascript"),
    "/_charts.js": ("charts.js", "text/javascript"),
    "/_format.js": ("format.js", "text/javascript"),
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
_HOLD_S = 1.0
_MAX_HELD = 16  # further pages are answered at once, so that connections stay free
_FAREWELL_S = 1.5  # how long the end of a run waits for open pages


class Dashboard(ThreadingTCPServer):
    """It binds when constructed, so that a port in use is reported early, and answers once `start` is called."""

    daemon_threads, block_on_close = True, False
    allow_reuse_address = sys.platform != "win32"  # there it would share a port that is in use
    request_queue_size = _MAX_CONNECTIONS

    def __init__(self, wanted: str, run: RunDir) -> None:
        self._overview, self._reading = Overview(run), threading.Lock()
        self._ended, self._held = threading.Event(), threading.BoundedSemaphore(_MAX_HELD)
        self._pages: dict[str, float] = {}  # those that lack the final figures, and when each last asked
        self._pages_changed = threading.Condition()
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

    def announce_end(self) -> None:
        """The status is final. Returns once the open pages have it, or after a moment."""
        self._ended.set()
        with self._pages_changed:
            self._forget_closed_pages()
            self._pages_changed.wait_for(lambda: not self._pages, _FAREWELL_S)

    def close(self) -> None:
        if self._status:
            self.shutdown()
        self.server_close()

    def content(self, path: str, query: dict[str, str]) -> tuple[bytes, str] | None:
        assert self._status is not None
        if path == "/metrics":
            return prometheus.exposition(self._status()), prometheus.CONTENT_TYPE
        if path == "/_run.json":
            window = Window(**{name: float(query[name]) for name in Window._fields if name in query})
            if "hold" in query and self._held.acquire(blocking=False):
                self._ended.wait(_HOLD_S)
                self._held.release()
            with self._reading:
                found = self._overview.read(self._status, window, has_ended=self._ended.is_set())
            return msgspec.json.encode(found), "application/json"
        if path in _FILES:
            name, kind = _FILES[path]
            return resources.files(__package__).joinpath(f"page/{name}").read_bytes(), f"{kind}; charset=utf-8"
        return None

    @contextmanager
    def serving(self, page: str | None) -> Iterator[None]:
        """Keeps track of the open pages, each of which has a random name."""
        had_ended = self._ended.is_set()
        with self._pages_changed:
            self._forget_closed_pages()
            if page and len(self._pages) < _MAX_CONNECTIONS:
                self._pages[page] = time.monotonic()
        yield
        if page and had_ended:
            with self._pages_changed:
                self._pages.pop(page, None)
                self._pages_changed.notify()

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

    def _forget_closed_pages(self) -> None:
        self._pages = {page: at for page, at in self._pages.items() if time.monotonic() - at < 3 * _HOLD_S}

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
            url = urlsplit(self.path)
            query = dict(parse_qsl(url.query))
            with self.server.serving(query.get("page")):
                if found := self.server.content(url.path, query):
                    return self._answer(HTTPStatus.OK, *found)
        except (SwarmError, OSError, ValueError) as error:
            return self._answer(HTTPStatus.SERVICE_UNAVAILABLE, f"{error}\n".encode(errors="replace"))
        return self._answer(HTTPStatus.NOT_FOUND, b"no such page\n")

    def log_message(self, format: str, *arguments: Any) -> None:
        """Requests are untrusted text, and stay out of the run's log."""

    def _answer(self, status: HTTPStatus, body: bytes, kind: str = "text/plain; charset=utf-8") -> None:
        self.send_response(status)
        for name, value in (_HEADERS | {"Content-Type": kind, "Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)
