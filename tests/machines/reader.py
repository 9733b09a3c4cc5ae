"""Somebody who types the guide's commands, one section at a time, and looks at what they do."""

import json
import re
import shutil
import time

from tests.machines.guide import ROOT
from tests.machines.machine import PATIENCE_S

# The doctor's figure over the shaped rate. Load only lowers it; headers and encryption take about a twentieth.
_BAND = (0.25, 1.25)
_MBIT = {"": 1e-6, "k": 1e-3, "M": 1, "G": 1e3}


class Reader:
    def __init__(self, guide, network):
        self._guide, self._machines = guide, network.machines
        self._title, self._run, self._coordinator = None, None, None

    def turn_to(self, title):
        self._title = title
        print(title, flush=True)

    def types(self, start):
        return self.repeats(self._guide.take(self._title, start))

    def repeats(self, command):
        print(f"    {command.machine}$ {command.text}", flush=True)
        process = self._machines[command.machine].start(command.text)
        process.command = command
        return process

    def starts_coordinator(self, reached_at):
        home = self._machines["coordinator"].home
        shutil.copy(ROOT / "docs/architecture.md", home / "my.txt")
        self._coordinator = process = self.types("swarm coordinator")
        self._run = home / re.search(r"--run-dir (\S+)", process.text)[1]
        process.says(", with a copy of join.txt: ")
        assert re.search(rf"on a machine that reaches {reached_at}, with a copy", process.output), process.output
        return process

    def copies_join_file(self, *names):
        for name in names:
            shutil.copy(self._run / "join.txt", self._machines[name].home)

    def is_told(self, where):
        """The command that the coordinator gives for `here`, or for a machine with `a copy`."""
        return re.search(rf"{where}.*: (swarm worker .*)", self._coordinator.output)[1]

    def asks_doctor(self, link, key=None):
        output = self.types("swarm doctor").ends()
        assert (key or (self._run / "join.txt").read_text().strip())[-40:] not in output, "the doctor printed the key"
        print("".join(f"        {line}\n" for line in output.splitlines()[-5:-2]), end="")
        for direction, shaped in zip(("down", "up"), link, strict=True):
            number, prefix = re.search(rf"([\d.]+) (\w?)bit/s {direction}", output).groups()
            measured = float(number) * _MBIT[prefix]
            print(f"        {direction}: shaped to {shaped:g} Mbit/s, measured {measured:g}", flush=True)
            assert _BAND[0] <= measured / shaped <= _BAND[1], f"{measured} Mbit/s {direction} on a link of {shaped}"

    def starts_worker(self, as_told=True):
        worker = self.types("swarm worker")
        assert not as_told or worker.text == self.is_told("a copy"), "the coordinator tells another command"
        return self.sees_samples_from(worker)

    def sees_samples_from(self, worker):
        """Waits until the coordinator's status credits the worker with more samples than it has now."""
        worker.says(" joined after round ")
        name = re.search(r"(\S+) joined after round ", worker.output)[1]
        before, deadline = self._samples(name), time.monotonic() + PATIENCE_S
        while True:
            self._sees_a_commit(worker)  # which is far cheaper to watch for than the status
            if self._samples(name) > before:
                break
            assert time.monotonic() < deadline, f"{name} contributes nothing"
        print(f"        {name} has contributed samples", flush=True)
        worker.name = name
        return worker

    def is_refused(self, machine, text, *messages):
        """Runs a command that must fail with these messages, each of which the guide's table must list."""
        output = self._machines[machine].start(text).ends(1)
        for message in messages:
            assert message in output and message in self._guide.messages(), f"{text!r} should say {message!r}"
        print(f"        {machine}$ {text}: {', '.join(messages)}", flush=True)

    def status(self):
        return json.loads(self._machines["coordinator"].do(f"swarm status {self._run} --json"))

    def _sees_a_commit(self, worker):
        def size():
            return sum(path.stat().st_size for path in self._run.glob("metrics.jsonl"))

        before = size()
        worker.reaches(lambda: size() > before, "a commit")

    def _samples(self, name):
        return sum(worker["samples"] for worker in self.status()["workers"] if worker["name"] == name)
