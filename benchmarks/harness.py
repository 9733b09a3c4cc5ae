"""What the benchmarks share: a run with worker processes, and printing."""

import argparse
import json
import logging
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, Self

import torch
from rich.console import Console
from rich.table import Table

import swarm

Row = dict[str, object]
FOREVER = 10**9  # steps
_PATIENCE_S = 600.0

os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
# Forked from a process that has torch loaded, a new worker takes no cores from the others for its imports.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["swarm.trainer.worker", "torch._dynamo"])


def work(join: str, task: swarm.Task | None, options: dict[str, Any]) -> None:
    logging.disable(logging.WARNING)  # a worker that a benchmark cuts off would warn of it between the tables
    swarm.Worker(join, task, device="cpu", threads=1, **options).run()


def start(target: Callable[..., None], *arguments: object) -> BaseProcess:
    process = _processes.Process(target=target, args=arguments)
    process.start()
    return process


class Run:
    """A coordinator in this process, in a temporary directory."""

    def __init__(self, task: swarm.Task | None, **settings: Any) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self.path = Path(self._folder.name)
        self.coordinator = swarm.Coordinator(
            task, swarm.Config(run_dir=self._folder.name, log_level="error", **settings)
        )
        self.commits: list[swarm.CommitEvent] = []
        self.coordinator.on("commit", self.commits.append)
        self._started: list[BaseProcess] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        try:
            self.coordinator.stop()
        finally:
            for process in self._started:
                self.kill(process)
            self._folder.cleanup()

    def spawn(self, target: Callable[..., None], *arguments: object) -> BaseProcess:
        process = start(target, self.coordinator.join_string, *arguments)
        self._started = [*(each for each in self._started if each.is_alive()), process]
        return process

    def add(self, task: swarm.Task | None = None, **options: Any) -> BaseProcess:
        return self.spawn(work, task, options)

    def kill(self, process: BaseProcess) -> None:
        process.kill()
        process.join()

    def until(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + _PATIENCE_S
        while not condition():
            if time.monotonic() > deadline:
                raise TimeoutError(f"the benchmark is stuck: {self.coordinator.status()}")
            time.sleep(0.01)

    def rounds(self, count: int) -> list[swarm.CommitEvent]:
        """The latest commit, and the next `count` when they have come."""
        self.until(lambda: self.commits)
        first = len(self.commits) - 1
        self.until(lambda: len(self.commits) > first + count)
        return self.commits[first : first + count + 1]


def parser(description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    made.add_argument("--json", action="store_true")
    return made


def add_tuning(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rates", type=float, nargs="+", help="try these in place of each side's best")
    parser.add_argument("--set", type=_setting, nargs="+", default=[], metavar="NAME=VALUE", help="of swarm.Config")


def _setting(text: str) -> tuple[str, object]:
    name, _, value = text.partition("=")
    return name, getattr(swarm.Config(**{name: value}), name)


def report(rows: list[Row], as_json: bool) -> None:
    if as_json:
        print(json.dumps(rows))
        return
    for columns in dict.fromkeys(tuple(row) for row in rows):
        table = Table(*columns, box=None)
        for row in rows:
            if tuple(row) == columns:
                table.add_row(*map(str, row.values()))
        Console(width=160).print(table, end="\n\n")
