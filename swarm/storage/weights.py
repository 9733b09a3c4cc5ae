"""Reading the weights that a path stands for: a safetensors file, a checkpoint or a run directory."""

import logging
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from msgspec import Struct
from torch import Tensor

from swarm.codec import Layout
from swarm.errors import UsageError
from swarm.storage import best, checkpoints, files, tensors
from swarm.storage.files import StoredRecipe
from swarm.storage.journal import Journal
from swarm.storage.last_status import last_status
from swarm.storage.run_dir import CHECKPOINT_RECORD, RunDir
from swarm.sync.replica import Replica

log = logging.getLogger(__name__)
choice_log = log.getChild("choice")  # which weights a command uses, which it says even where it shows only warnings
choice_log.setLevel(logging.INFO)


class Weights(NamedTuple):
    tensors: Mapping[str, Tensor]
    recipe: StoredRecipe
    source: Path


def read_weights(path: Path, step: int | None = None, check: checkpoints.RecipeCheck | None = None) -> Weights:
    """`step` picks one of a run's checkpoints."""
    run = RunDir(path)
    if path.name == checkpoints.MODEL_FILE and _is_in_several_files(path.parent):
        path = path.parent
    if step is not None or _is_in_several_files(path):
        checkpoint = checkpoints.load(found := path if step is None else checkpoints.at_step(run, step))
        return Weights(dict(checkpoint.model), checkpoint.record.recipe, found)
    if not run.record_file.is_file():
        file = path / checkpoints.MODEL_FILE if path.is_dir() else path
    elif newest := checkpoints.newest_valid(run, check):
        return _with_journal(run, newest)
    elif not (file := run.final_model).exists():
        raise UsageError(f"{path} has no checkpoint yet; `swarm save` makes one while it runs")
    return Weights(tensors.read(file), tensors.read_recipe(file), file)


def _is_in_several_files(path: Path) -> bool:
    """Whether this is a checkpoint whose model is sharded, or lacks the frozen tensors."""
    if not (record := path / CHECKPOINT_RECORD).is_file():
        return False
    is_sharded = not (path / checkpoints.MODEL_FILE).exists()
    return is_sharded or files.read_json(record, checkpoints.CheckpointRecord, versioned=True).frozen is not None


def weights_to_use(run: RunDir, step: int | None, check: checkpoints.RecipeCheck) -> Weights:
    """For `swarm eval`, `sample` and `export`: the checkpoint of `step`, else the best weights, else the newest."""
    settings = run.record().settings
    while step is None and settings.get("keep_best") and (kept := best.read_record(run)):
        weights = read_weights(run.best_model)
        if kept == best.read_record(run):  # else a run in progress has just found better ones
            choice_log.info("using the best weights, with %s; --step N takes a checkpoint instead", kept)
            return weights
    weights = read_weights(run.path, step, check)
    if step is None and (settings.get("keep_best") or settings.get("patience")):
        why = "it has kept no best ones yet" if settings.get("keep_best") else "only --keep-best keeps the best ones"
        choice_log.info("using the run's newest weights, since %s", why)
    return weights


def _with_journal(run: RunDir, path: Path) -> Weights:
    """A run that is in progress or was killed is ahead of its newest checkpoint, so replay the journal on top."""
    checkpoint = checkpoints.load(path)
    record, weights, progress = checkpoint.record, dict(checkpoint.model), checkpoint.record.progress
    trained = [spec for spec in record.manifest.tensors if spec.role == "trained"]
    layout = Layout([math.prod(spec.shape) for spec in trained])
    values = torch.cat([checkpoint.state[f"replica/{spec.name}"].flatten() for spec in trained])
    buffers = {spec.name: weights[spec.name] for spec in record.manifest.tensors if spec.role == "buffer"}
    replica = Replica(values, buffers)
    for entry, _ in Journal(run.journal).replay(progress.version, replica, layout):
        progress = entry.progress
    if progress is not record.progress:
        views = torch.from_numpy(replica.values).split(layout.sizes)  # type: ignore[no-untyped-call]
        weights |= {spec.name: view.view(spec.shape) for spec, view in zip(trained, views, strict=True)}
        weights |= replica.buffers
    if (step := last_status(run).step) > progress.step:
        log.warning("using the weights of step %d; the run has reached %d since", progress.step, step)
    return Weights(weights, record.recipe, path)


class _HasRecipe(Struct):
    recipe: StoredRecipe


def read_recipe(path: Path) -> StoredRecipe:
    """The description of the model that these weights belong to, without reading them."""
    for record in (RunDir(path).record_file, path / CHECKPOINT_RECORD):
        if os.path.isfile(record):
            return files.read_json(record, _HasRecipe, versioned=True).recipe
    file = path / checkpoints.MODEL_FILE if os.path.isdir(path) else path
    return tensors.read_recipe(file) if os.path.isfile(file) else None
