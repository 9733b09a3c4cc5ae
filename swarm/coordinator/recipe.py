"""The interface through which the coordinator learns what is trained."""

import logging
import math
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from threading import Event
from typing import Any, NamedTuple

from swarm.bus.messages import LoopSpec, Manifest, OptimizerSettings, Ranges
from swarm.config import Config, codecs, min_local_steps
from swarm.coordinator.core.scheduler import MIN_ROUNDS
from swarm.errors import UsageError
from swarm.monitor.formatting import plural, shown
from swarm.optim.inner import OptimizerFactory
from swarm.options import flag
from swarm.storage.checkpoints import CheckpointRecord, RecipeCheck
from swarm.storage.files import StoredRecipe
from swarm.storage.run_dir import RunDir
from swarm.sync.flat import FlatWeights

log = logging.getLogger(__name__)


class Scores(NamedTuple):
    loss: float
    metrics: dict[str, float]

    @classmethod
    def from_sums(cls, loss: tuple[float, float], metrics: Mapping[str, tuple[float, float]]) -> "Scores | None":
        """Each is a sum and a count. None if nothing counted toward the loss."""
        means = {name: total / count for name, (total, count) in metrics.items() if count}
        return cls(loss[0] / loss[1], means) if loss[1] else None


class Validation(NamedTuple):
    model: FlatWeights  # the weights that `score` evaluates
    score: Callable[[Event], Scores | None]  # gives None if the event is set before it is done


class ValidationOnWorkers(NamedTuple):
    samples: int
    batch_size: int
    is_required: bool  # or else the coordinator is only slow, and does the last validation itself if no worker is left


class Recipe:
    """Initial weights and a learning rate schedule are all that a run needs. A subclass may add data and validation."""

    samples = 0  # in the dataset, which workers that read their own copy must have too
    make_optimizer: OptimizerFactory | None = None  # replaces the built-in optimizer in gradient mode
    matrices: Collection[str] = ()  # the hidden layers' weights, if the outer optimizer is to whiten them
    has_random_loss = False  # then healthy workers' updates differ widely even on the same samples
    needs_user_code = False  # workers must bring the user's code
    for_workers = b""  # sent to each worker as `Plan.recipe`
    loop: LoopSpec | None = None  # set if the workers train in their own loops
    validation_on_workers: ValidationOnWorkers | None = None  # known after `on_weights_loaded`
    base_bytes = 0  # of a base model that workers load themselves

    # Kept in checkpoints, for the recipe to read on a resume.
    stored: StoredRecipe = None
    data_digest: str | None = None
    data_marks: tuple[Any, ...] = ()

    def __init__(self, weights: FlatWeights, settings: OptimizerSettings) -> None:
        """The coordinator takes `weights` over as its master weights, and updates them in place."""
        self.weights, self.settings = weights, settings

    def lease_payload(self, positions: Ranges) -> bytes:
        """The samples at these positions, for workers that have no copy of the data."""
        return b""

    def validation(self, on_copy: bool) -> Validation | None:
        """Of the master weights themselves, or of a second set of weights that can be evaluated during training."""
        return None

    def validation_payload(self, start: int, stop: int) -> bytes:
        """What a worker needs to score these validation samples."""
        return b""

    def base_file(self, digest: str) -> Path | None:
        """The file of the base model that a worker asks for, if it is on this machine."""
        return None

    def perplexity(self, loss: float | None) -> float | None:
        return None

    def on_weights_loaded(self, run: RunDir, is_new: bool) -> None:
        """Before the first checkpoint. The recipe may write files of its own into the run directory."""

    def on_training_start(self) -> None:
        """Only if steps remain to be trained. The place for warnings about the settings."""

    def manifest(self) -> Manifest:
        return Manifest(self.weights.specs(), self.samples)

    def check_manifest(self, stored: Manifest) -> None:
        if difference := self.manifest().difference(stored):
            raise cannot_resume(difference)


class Resumed(NamedTuple):
    """The checkpoint that a run goes on from. The coordinator loads its weights once the recipe is open."""

    path: Path
    record: CheckpointRecord
    settings: dict[str, Any]  # of the previous start
    tokenizer: Path | None


class NoModelYetError(Exception):
    """From `RecipeSource.open`: the run is new, and its first worker will bring the model."""


class RecipeSource(NamedTuple):
    """What a coordinator is started with. The recipe is opened once it is known whether the run is new."""

    open: Callable[[Config, Resumed | None], Recipe]
    check: RecipeCheck | None = None  # a checkpoint that fails it counts as damaged, and an older one is used


def warn_if_short(config: Config, steps: int) -> None:
    local_steps = min_local_steps(config)
    rounds = math.ceil(steps / local_steps)
    if config.mode != "delta" or rounds >= MIN_ROUNDS or all(spec.exact for spec in codecs(config)):
        return
    if steps >= MIN_ROUNDS:
        way_out = f"Give --local-steps {steps // MIN_ROUNDS}"
    else:
        how = "" if config.own_loop else " (more --epochs or a smaller --batch-size)"
        way_out = f"Give --local-steps 1 and at least {MIN_ROUNDS} steps{how}"
    log.warning(
        "this run has only %s (%s with --local-steps %d). A round sends only a compressed part of what the workers "
        "learnt, so with fewer than %d rounds the model may miss much of it. %s",
        *(plural(rounds, "round"), plural(steps, "step"), local_steps, MIN_ROUNDS, way_out),
    )


def cannot_resume(reason: str) -> UsageError:
    return UsageError(
        f"cannot resume this run: {reason}. To start anew, use another --run-dir (--init-from keeps the weights)"
    )


def setting_changed(name: str, before: object, now: object) -> str:
    remark = ", and steps are counted anew, as if it had always been" * (name == "batch_size")
    return f"{flag(name)} was {shown(before)}; from here on it is {shown(now)}{remark}"
