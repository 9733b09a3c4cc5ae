"""Runs inside the test's process."""

import dataclasses
import json
import logging
import threading
import time
from concurrent.futures import Future
from pathlib import Path

import torch

import swarm
from swarm.bus.keys import JoinString
from swarm.coordinator import startup
from swarm.recipes.job import Job
from swarm.recipes.task_recipe import TaskRecipe
from swarm.recipes.text.spec import parse_spec
from swarm.storage.run_dir import RunDir

PATIENCE_S = 120
FOREVER = 10**7  # steps
# For tests of bytes per round. A run's end drops the commits that are still queued, and those must be a small part.
MANY_ROUNDS = 30


def until(condition, what="the condition"):
    """For states that no event announces. Returns the condition's value."""
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.02)
    return value


def warnings(caplog, logger=""):
    """Those of loggers whose names start with `logger`. Threads log in any order, so ask for one thread's."""
    records = (record for record in caplog.records if record.name.startswith(logger))
    return [record.message for record in records if record.levelno >= logging.WARNING]


def metrics(run_dir):
    path = Path(run_dir, "metrics.jsonl")
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


class Gate:
    """Wraps a loss so that it stops, at a chosen call, until the test lets it go on."""

    def __init__(self, loss, at_call=0):
        self._loss, self._calls_left = loss, at_call
        self.reached, self.opened = threading.Event(), threading.Event()

    def __call__(self, model, batch):
        if torch.is_grad_enabled():
            self._calls_left -= 1
            if self._calls_left < 0:
                self.reached.set()
                assert self.opened.wait(PATIENCE_S)
        return self._loss(model, batch)

    def wait(self):
        assert self.reached.wait(PATIENCE_S)


class Fleet:
    def __init__(self, run_dir):
        self.run_dir = run_dir
        self.coordinator = None
        self._workers, self._gates = [], []

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for gate in self._gates:
            gate.opened.set()
        if self.coordinator:
            self.coordinator.__exit__(None, AssertionError(), None)
        for worker, ended in self._workers:
            worker.stop()
            ended.exception(PATIENCE_S)

    def start(self, task, **settings):
        defaults = {"run_dir": self.run_dir, "steps": 60, "batch_size": 12, "lr": 1e-2, "local_steps": 4}
        self.config = dataclasses.replace(swarm.Config(**defaults | settings))  # all named: a resume inherits none
        self.coordinator = swarm.Coordinator(task, self.config)
        self.events = {name: [] for name in ("join", "leave", "commit", "checkpoint")}
        for name, events in self.events.items():
            self.coordinator.on(name, events.append)
        return self.coordinator

    @property
    def port(self):
        return JoinString.parse(self.coordinator.join_string).address.port

    def add(self, task, name=None, join=None, **options):
        """Returns a Future for the worker's end, with the worker as its `worker`."""
        options = {"device": "cpu", "threads": 1} | options
        worker = swarm.Worker(join or self.coordinator.join_string, task, name=name, **options)
        ended = Future()
        ended.worker = worker

        def run():
            try:
                ended.set_result(worker.run())
            except BaseException as error:
                ended.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        self._workers.append((worker, ended))
        return ended

    def gate(self, loss, at_call=0):
        self._gates.append(Gate(loss, at_call))
        return self._gates[-1]

    def train(self, task, workers=2, **settings):
        """`workers` is a number, or a list of their tasks."""
        tasks = [task] * workers if isinstance(workers, int) else workers
        self.start(task, **{"min_workers": len(tasks)} | settings)
        running = [self.add(each, f"w{number}") for number, each in enumerate(tasks)]
        summary = self.finish()
        for ended in running:
            ended.result(PATIENCE_S)
        return summary

    def finish(self):
        return self.coordinator.wait(PATIENCE_S)

    def state_of(self, name):
        return next((worker.state for worker in self.coordinator.status().workers if worker.name == name), None)

    def wait_for_step(self, step):
        until(lambda: self.coordinator.status().step >= step, f"step {step}")


def stored_spec(run_dir):
    return parse_spec(RunDir(run_dir).record().recipe, run_dir)


def new_state(task, **settings):
    """A coordinator's state without its socket or its files."""
    config = swarm.Config(**settings)
    return startup.new_state(TaskRecipe(Job(task), config), config)
