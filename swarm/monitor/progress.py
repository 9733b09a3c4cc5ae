"""A run's progress: on a terminal, a live bar with a row for each worker; anywhere else, plain lines."""

import contextlib
import math
import time
from typing import Self

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from swarm.events import Status
from swarm.monitor import formatting

_LINES = 10  # a plain line is printed at each tenth of the run
_LINE_S = 30.0  # and, without the live bar, at least this often
_SPARE_ROWS = 9  # rows of the terminal that are kept for everything but the workers


class ProgressView:
    def __init__(self) -> None:
        self._console = Console()
        redirect = Console(stderr=True).is_terminal
        self._live = Live(console=self._console, auto_refresh=False, transient=True, redirect_stderr=redirect)
        self._printed: Status | None = None
        self._printed_at = -math.inf

    def __enter__(self) -> Self:
        if self._console.is_interactive:
            self._live.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._live.stop()

    def show(self, status: Status) -> None:
        with contextlib.suppress(OSError):  # a closed terminal or pipe must not end a run
            if self._live.is_started:
                self._live.update(render(status, self._console.height - _SPARE_ROWS), refresh=True)
            if status.state in ("waiting", "running", "paused") and self._is_due(status):
                self._print(status)

    def _is_due(self, status: Status) -> bool:
        if self._printed is None or _stage(status) != _stage(self._printed):
            return True
        return not self._live.is_started and time.monotonic() - self._printed_at > _LINE_S

    def _print(self, status: Status) -> None:
        is_stuck = self._printed and (self._printed.state, self._printed.version) == ("running", status.version)
        self._printed, self._printed_at = status, time.monotonic()
        waiting = f"  waiting for {status.waiting_for}" if is_stuck and status.state == "running" else ""
        lines = [f"step {status.step}/{status.steps}  {_describe(status)}" + (waiting if status.waiting_for else "")]
        lines += [] if self._live.is_started else [f"warning: {text}" for text in status.warnings]
        print("\n".join(lines), flush=True)


def render(status: Status, max_workers: int) -> RenderableType:
    """The live display. All of it is `Text`, so that a worker's name or message is never parsed as markup."""
    top = Table.grid(padding=(0, 2), expand=True)
    for ratio in (None, 1):
        top.add_column(ratio=ratio)
    top.add_row(Text(f"step {status.step}/{status.steps}"), ProgressBar(status.steps, status.step))
    lines = [Text(line) for line in (_describe(status), *formatting.latest_results(status))]
    if status.workers:
        heading, *rows = formatting.worker_table(status, max(1, max_workers))
        lines += [Text(heading, "dim"), *map(Text, rows)]
    if status.state == "running":
        lines.append(Text(f"waiting for {status.waiting_for}" if status.waiting_for else "", "dim"))
    for line in lines:
        line.no_wrap, line.overflow = True, "ellipsis"
    return Group(top, *lines, *(Text(f"warning: {text}", "yellow") for text in status.warnings))


def _stage(status: Status) -> tuple[int, str]:
    return status.step * _LINES // status.steps, status.state


def _describe(status: Status) -> str:
    if status.state != "running":
        return f"waiting for {status.waiting_for}" if status.waiting_for else status.state
    workers = sum(worker.state == "active" for worker in status.workers)
    parts = [] if status.loss is None else [f"loss {formatting.loss(status.loss)}"]
    parts += [*formatting.speed(status), formatting.plural(workers, "worker")]
    return "  ".join(parts + formatting.outlook(status))
