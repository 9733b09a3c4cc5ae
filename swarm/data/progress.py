"""How far the reading of data has come: a bar on a terminal, and now and then a line anywhere else."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn

from swarm.data.opening import Advance

log = logging.getLogger(__name__)

_LINE_S = 10.0


@contextmanager
def reading(what: str, total_bytes: int) -> Iterator[Advance]:
    console = Console(stderr=True)
    live = console.is_interactive and log.isEnabledFor(logging.INFO)
    columns = TextColumn(what), BarColumn(bar_width=None), DownloadColumn(), TimeRemainingColumn()
    bar = Progress(*columns, console=console, transient=True)
    task, done, logged_at = bar.add_task("", total=total_bytes), 0, time.monotonic()

    def advance(count: int) -> None:
        nonlocal done, logged_at
        done += count
        if live:
            bar.update(task, completed=done)
        elif time.monotonic() - logged_at > _LINE_S:
            logged_at = time.monotonic()
            log.info("%s: %d%%", what, 100 * done // max(1, total_bytes))

    with bar if live else nullcontext():
        yield advance
