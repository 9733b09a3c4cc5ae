"""What a run leaves in a folder so that its steps and seconds to a validation loss can be found afterwards.

That is a JSON line for each exchange, and the weights every so many steps. Validation is thus on nobody's clock.
"""

import bisect
import functools
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch

import swarm
from swarm.recipes.factory import build_job
from swarm.recipes.forward import seeded_model, validation_loss

SAVE_EVERY = 20  # steps


class Point(NamedTuple):
    step: int
    seconds: float  # since all workers were ready
    loss: float  # on the training data


class Trace:
    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        self.folder, self._file, self._settings = folder, folder / "trace.jsonl", settings

    def append(self, point: Point) -> None:
        with self._file.open("a") as file:
            file.write(json.dumps(point) + "\n")

    def points(self) -> list[Point]:
        lines = self._file.read_text().split("\n")[:-1] if self._file.exists() else []
        return [Point(*json.loads(line)) for line in lines]

    def weights(self, step: int) -> Path:
        return self.folder / f"checkpoints/step_{step}/model.safetensors"

    def seconds_at(self, step: float) -> float:
        steps, seconds, _ = zip(*self.points(), strict=True)
        return float(np.interp(step, steps, seconds))

    def steps_to(self, target: float) -> float | None:
        """Bisects the saved weights for the crossing, and interpolates between the two around it."""
        task = build_job(None, swarm.Config(**self._settings)).task
        model = seeded_model(task, seed=0)

        @functools.cache
        def loss_at(step: int) -> float:
            model.load(safetensors.torch.load_file(self.weights(step)), "a checkpoint")
            return validation_loss(task, model, 16) or float("nan")

        saved = sorted({point.step for point in self.points() if self.weights(point.step).exists()})
        index = bisect.bisect(saved, False, lo=len(saved) * 2 // 3, key=lambda step: loss_at(step) <= target)
        while 0 < index < len(saved) and loss_at(saved[index - 1]) <= target:  # before the last third after all
            index -= 1
        if not 0 < index < len(saved):
            return None
        before, after = saved[index - 1 : index + 1]
        return float(np.interp(target, [loss_at(after), loss_at(before)], [after, before]))
