"""A run for the trainer under test, with plain loops as its other workers."""

import copy
import threading
from concurrent.futures import Future
from contextlib import ExitStack

import safetensors.torch
import torch

import swarm
from tests.harness import PATIENCE_S, metrics, until


class Runs(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self._count = folder, 0

    def start(self, steps, batch_size=4, **settings):
        """Returns the join string."""
        self._count += 1
        self.run_dir, self.left = self.folder / f"run-{self._count}", []
        settings = {"local_steps": 2, "steps": steps, "batch_size": batch_size} | settings
        self.coordinator = self.enter_context(
            swarm.Coordinator(None, swarm.Config(own_loop=True, run_dir=self.run_dir, **settings))
        )
        self.coordinator.on("leave", self.left.append)
        return self.coordinator.join_string

    def advance(self, model, samples):
        """Another worker trains on that many samples, and leaves."""
        before = self.coordinator.status().samples
        with swarm.join(self.coordinator.join_string, copy.deepcopy(model)) as run:
            for _ in range(samples):
                run.step(1)
        self.has_samples(before + samples)

    def add_twin(self, model, samples):
        """Another worker, which takes a step each time that the function that is returned is called."""
        model, turns, ended = copy.deepcopy(model), threading.Semaphore(0), Future()

        def loop():
            try:
                with swarm.join(self.coordinator.join_string, model) as run:
                    while not run.finished:
                        turns.acquire(timeout=0.2)  # the trainer may be waiting for this worker's share
                        run.step(samples)
            finally:
                ended.set_result(None)

        threading.Thread(target=loop, daemon=True).start()
        self.callback(lambda: (self.coordinator.stop(), ended.result(PATIENCE_S)))
        return turns.release

    def has_samples(self, count):
        until(lambda: self.coordinator.status().samples >= count, f"{count} samples")
        assert self.coordinator.status().samples == count

    def wait_until_deserted(self):
        """A failing worker's reason is not checked, since the coordinator may see its connection close first."""
        until(lambda: self.left and self.left[-1].worker_count == 0, "every worker to leave")

    def assert_workers_came_in_turn(self, count):
        """After the run's end. A worker that had stayed behind would have been there beside the last one."""
        assert len({event.name for event in self.left[: count - 1]}) == count - 1
        assert metrics(self.run_dir)[-1]["worker_count"] == 1

    def commits(self):
        self.coordinator.stop()
        return metrics(self.run_dir)

    def assert_final(self, weights):
        assert self.coordinator.wait(PATIENCE_S).state == "finished"
        assert_final(self.run_dir, weights)


def assert_final(run_dir, weights):
    final = safetensors.torch.load_file(run_dir / "final" / "model.safetensors")
    assert weights.keys() <= final.keys() and weights
    torch.testing.assert_close(dict(weights), {name: final[name] for name in weights}, rtol=0, atol=0)


def key_of(join_string):
    return join_string.rpartition("/")[2]
