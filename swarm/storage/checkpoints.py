"""Checkpoints: their format, writing and reading them, finding the newest, and retention.

A checkpoint is a directory. It is written under a temporary name, synced and renamed, so a crash never leaves half of
one. checkpoint.json holds a digest of every tensor file. In memory, the master weights and the optimizer's state are
always a list of shards; an unsharded checkpoint is read as a single shard.

A run's own checkpoints leave the frozen tensors to the run's one copy of them. One that is saved elsewhere is complete.
"""

import dataclasses
import logging
import os
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import replace
from torch import Tensor

from swarm.bus.messages import LoopSpec, Manifest, Ranges
from swarm.errors import SwarmError, UsageError
from swarm.events import CommitEvent
from swarm.optim.placement import Placement, PlacementError, PlacementPiece
from swarm.optim.shards import LazyTensors, StateTree, merge, repartition
from swarm.storage import files, frozen, tensors
from swarm.storage.credits import Credits
from swarm.storage.files import JsonLines, StoredRecipe
from swarm.storage.run_dir import CHECKPOINT_RECORD, FROZEN_FILE, RunDir
from swarm.storage.tensors import CopyOnWriteTensors, LazySource

log = logging.getLogger(__name__)

MODEL_FILE = "model.safetensors"
TOKENIZER = "tokenizer"
_UNTRAINED_FILE = "untrained.safetensors"  # replaces MODEL_FILE in a sharded checkpoint
_STATE_FILE = "state.safetensors"
_MASTER = "master/"


class Sharding(Struct, frozen=True):
    pieces: tuple[PlacementPiece, ...]
    trees: tuple[dict[str, Any], ...]  # by rank; each points into its shard's file


class CheckpointRecord(Struct, frozen=True, kw_only=True):
    """The content of checkpoint.json."""

    format_version: int = files.FORMAT_VERSION
    progress: CommitEvent
    committed: Ranges
    settings: dict[str, Any]
    manifest: Manifest
    recipe: StoredRecipe
    data_digest: str | None
    data_marks: tuple[Any, ...] = ()  # how the recipe recognises its data, if it has no digest
    loop: LoopSpec | None = None  # only in a run of the workers' own loops
    optimizer: str
    state: dict[str, Any]  # replica, optimizer and RNG: a tree that points into the state file
    sharding: Sharding | UnsetType = UNSET  # if set, the master weights and the optimizer are in the shards
    digests: dict[str, str] = {}
    frozen: str | None = None  # the digest of the run's file of frozen tensors, unless they are in the checkpoint
    credits: Credits = Credits()

    @property
    def file_names(self) -> list[str]:
        """The tensor files, in the order of writing. No round waits for frozen parameters, so their file is last."""
        if self.sharding is UNSET:
            return [_STATE_FILE, MODEL_FILE]
        return [_STATE_FILE, *_shard_files(len(self.sharding.trees)), _UNTRAINED_FILE]


def _shard_files(count: int) -> list[str]:
    return [f"shard_{rank}.safetensors" for rank in range(count)]


# Raises UsageError if the fields of a record that only its recipe can read are damaged. The path is for the message.
RecipeCheck = Callable[[CheckpointRecord, Path], object]


@dataclass(frozen=True)
class PendingCheckpoint:
    """A checkpoint that is still to be written. Its tensors are the live ones, copy-on-write."""

    record: CheckpointRecord
    model: CopyOnWriteTensors
    state: CopyOnWriteTensors
    shards: Sequence[CopyOnWriteTensors] = ()

    @property
    def sources(self) -> list[CopyOnWriteTensors]:
        """In the order of `record.file_names`."""
        return [self.state, *self.shards, self.model]

    def release(self) -> None:
        for each in self.sources:
            each.release()


@dataclass(frozen=True)
class Checkpoint:
    record: CheckpointRecord
    model: Mapping[str, Tensor]  # complete, even if the checkpoint is sharded
    state: Mapping[str, Tensor]
    placement: Placement
    shards: list[StateTree]

    def resharded(self, placement: Placement) -> PendingCheckpoint:
        shards = repartition(self.shards, self.placement, placement)
        tree = {key: value for key, value in self.record.state.items() if key != "optimizer"}
        model, state = LazyTensors(), lazy_subset(self.state, *tree)
        elsewhere = {spec.name for spec in frozen.specs(self.record.manifest) if self.record.frozen}
        for name in self.model:
            if name not in placement.shapes and name not in elsewhere:
                model.link(name, self.model, name)
        if placement.ranks > 1:
            sharding = Sharding(placement.pieces, tuple(shard.tree for shard in shards))
            record = replace(self.record, state=tree, sharding=sharding)
            return PendingCheckpoint(
                record, LazySource(model), LazySource(state), [LazySource(lazy_subset(s.tensors)) for s in shards]
            )
        record = replace(self.record, state=tree | {"optimizer": shards[0].tree["optimizer"]}, sharding=UNSET)
        state = lazy_subset(shards[0].tensors, "optimizer/", into=state)
        return PendingCheckpoint(record, LazySource(_merged_model(shards, placement, model)), LazySource(state))


def save(capture: PendingCheckpoint, path: Path, tokenizer: Path | None = None) -> None:
    """Write a checkpoint atomically. One that is saved outside its run gets a copy of the run's `tokenizer`."""
    temporary, replaced = files.temporary_path(path), path.with_name(path.name + ".replaced")
    try:
        shutil.rmtree(temporary, ignore_errors=True)
        temporary.mkdir(parents=True)
        _write(capture, temporary)
        if tokenizer and tokenizer.is_dir():
            files.sync_within(shutil.copytree(tokenizer, temporary / TOKENIZER))
        if path.exists():  # A directory cannot be renamed over another. `_newest_first` finds this name too.
            shutil.rmtree(replaced, ignore_errors=True)
            files.rename(path, replaced)
        files.publish(temporary, path)
    except OSError as error:
        raise SwarmError(f"cannot write the checkpoint {path}: {error.strerror or error}") from None
    finally:
        shutil.rmtree(temporary, ignore_errors=True)
    if replaced.exists():
        shutil.rmtree(replaced, ignore_errors=True)


def _write(capture: PendingCheckpoint, folder: Path) -> None:
    names = capture.record.file_names
    for name, source in zip(names, capture.sources, strict=True):
        tensors.write(folder / name, source, capture.record.recipe if name == MODEL_FILE else None)
    for name in names:
        files.sync(folder / name)
    digests = {name: files.file_digest(folder / name) for name in sorted(names)}
    files.write_json(folder / CHECKPOINT_RECORD, replace(capture.record, digests=digests))


def check_replaceable(path: Path) -> None:
    """Saving replaces a whole directory, so it must hold nothing of the user's."""
    if path.exists():
        names = {path.name} if path.is_file() else {entry.name for entry in path.iterdir()}
        sharded = {_UNTRAINED_FILE, *_shard_files(len(names - {TOKENIZER}) - 3)}
        layouts = [{_STATE_FILE, CHECKPOINT_RECORD, *model_files} for model_files in ({MODEL_FILE}, sharded)]
        if names and names - {TOKENIZER} not in layouts:
            raise UsageError(f"{path} exists and is not a checkpoint alone: choose a new directory")


def check_same_run(path: Path, run: RunDir, manifest: Manifest) -> None:
    """A checkpoint at `path` may be replaced only if it is this run's: its last loss must be in the run's metrics."""
    if not (path / CHECKPOINT_RECORD).exists():
        return
    found = files.read_json(path / CHECKPOINT_RECORD, CheckpointRecord, versioned=True)
    line = JsonLines(run.metrics_file).at(found.progress.version)
    loss = msgspec.json.decode(line, type=CommitEvent).loss if line else None
    if (found.manifest, found.progress.loss) != (manifest, loss):
        raise UsageError(f"{path} holds a checkpoint of another run: remove it, or choose a new directory")


def load(path: Path) -> Checkpoint:
    record = verify(path)
    checkpoint = _read(path, record)
    if record.state["replica"] is not None:
        return checkpoint
    state, names = lazy_subset(checkpoint.state), checkpoint.placement.shapes  # at version 0 it is the master weights
    for name in names:
        state.link(f"replica/{name}", checkpoint.model, name)
    tree = record.state | {"replica": {name: {"$tensor": f"replica/{name}"} for name in names}}
    return dataclasses.replace(checkpoint, record=replace(record, state=tree), state=state)


def _read(path: Path, record: CheckpointRecord) -> Checkpoint:
    model: Mapping[str, Tensor]
    state, *shard_files, model = (tensors.Reader(path / name) for name in record.file_names)
    if record.frozen:
        model = lazy_subset(model, into=frozen.read(_frozen_file(path, record.frozen), record.manifest))
    shapes = {spec.name: spec.shape for spec in record.manifest.tensors if spec.role == "trained"}
    if record.sharding is UNSET:
        shard = lazy_subset(state, "optimizer/")
        for name in shapes:
            shard.link(_MASTER + name, model, name)
        tree = {
            "master": {name: {"$tensor": _MASTER + name} for name in shapes},
            "optimizer": record.state["optimizer"],
        }
        return Checkpoint(record, model, state, Placement.single(shapes), [StateTree(tree, shard, 0)])
    shards = [StateTree(*each, rank) for rank, each in enumerate(zip(record.sharding.trees, shard_files, strict=True))]
    try:
        placement = Placement(shapes, len(shards), record.sharding.pieces)
        return Checkpoint(record, _merged_model(shards, placement, model), state, placement, shards)
    except PlacementError as error:
        raise UsageError(f"{path / CHECKPOINT_RECORD} is damaged: {error}") from None


def _frozen_file(checkpoint: Path, digest: str) -> Path:
    """A fault in it is not the checkpoint's, so `verify` does not look at it."""
    # The checkpoint or its folder may be a link, so the run is looked for both ways.
    runs = [Path(find(checkpoint)).parent.parent for find in (os.path.abspath, os.path.realpath)]
    for path in (folder / FROZEN_FILE for folder in dict.fromkeys([checkpoint, *runs])):
        with suppress(OSError):
            if files.file_digest(path) == digest:
                return path
    if (run := next((RunDir(each) for each in runs if RunDir(each).record_file.exists()), None)) is None:
        raise UsageError(
            f"{checkpoint} was taken out of its run, which holds its frozen weights: copy the run's {FROZEN_FILE} "
            "into it. `swarm save --to` writes a checkpoint that is complete"
        )
    raise UsageError(
        f"{run.frozen_file} is missing, cut short or altered: restore it. Any run that started from the same weights "
        "has the same file, and so has a worker that downloaded it, in its cache"
    )


def verify(path: Path, check: RecipeCheck | None = None) -> CheckpointRecord:
    """Check the digest of every file, and return the checkpoint's record."""
    record = files.read_json(path / CHECKPOINT_RECORD, CheckpointRecord, versioned=True)
    if check:
        check(record, path / CHECKPOINT_RECORD)
    for name in record.file_names:
        try:
            is_intact = (path / name).is_file() and files.file_digest(path / name) == record.digests.get(name)
        except OSError as error:  # as from a bad sector
            raise UsageError(f"cannot read {path / name}: {error.strerror}") from None
        if not is_intact:
            raise UsageError(f"{path / name} is missing, cut short or altered")
    return record


def tokenizer_near(weights: Path) -> Path | None:
    """The tokenizer that is stored with these weights: in their checkpoint, or in the run that contains them."""
    for folder in (weights, *weights.absolute().parents[:3]):
        records = (folder / CHECKPOINT_RECORD, RunDir(folder).record_file)
        if (folder / TOKENIZER).is_dir() and any(record.exists() for record in records):
            return folder / TOKENIZER
    return None


def newest_valid(run: RunDir, check: RecipeCheck | None = None, set_aside: bool = False) -> Path | None:
    """Skips damaged checkpoints. `set_aside` renames them, so that they are neither counted nor overwritten."""
    damaged: list[Path] = []
    for path in _newest_first(run):
        try:
            verify(path, check)
        except files.NewerFormatError:
            raise
        except UsageError as error:
            log.warning("skipping a damaged checkpoint: %s", error)
            damaged.append(path)
            continue
        for each in damaged if set_aside else ():
            _set_aside(each)
        return path
    if damaged:
        raise UsageError(f"every checkpoint in {run.checkpoints} is damaged: restore one, or use another --run-dir")
    return None


def at_step(run: RunDir, step: int) -> Path:
    kept = {int(re.findall(r"\d+", path.name)[0]): path for path in reversed(_newest_first(run))}
    if step not in kept:
        steps = ", ".join(map(str, sorted(kept))) or "none"
        raise UsageError(f"{run.path} has no checkpoint of step {step}; it has {steps}")
    return kept[step]


def _newest_first(run: RunDir) -> list[Path]:
    """Sorted by version, since a change of batch size renumbers the steps. Unreadable ones come first."""
    paths = [path for path in run.checkpoints.glob("step_*") if re.fullmatch(r"step_\d+(\.replaced)?", path.name)]
    versions = {path: version_of(path) for path in paths}
    return sorted(paths, key=lambda p: (versions[p] is None, versions[p] or 0, not p.suffix), reverse=True)


def version_of(path: Path) -> int | None:
    try:
        return files.read_json(path / CHECKPOINT_RECORD, CheckpointRecord).progress.version
    except UsageError:
        return None


def prune(run: RunDir, keep: int, written: Path | None = None, check: RecipeCheck | None = None) -> int:
    """Remove all but the newest `keep` intact checkpoints. Returns the version of the oldest that is left.

    `written` has just been saved, so it is the newest and is intact. Any other is verified before it counts, since a
    damaged one must not push a good one out.
    """
    kept = [written] if written else []
    older = [path for path in _newest_first(run) if path != written]
    has_too_many = len(kept) + len(older) > keep
    for path in older:
        try:
            if len(kept) >= keep:
                trash = files.temporary_path(path)  # a crash must not leave half of it under its name
                shutil.rmtree(trash, ignore_errors=True)
                path.rename(trash)
            elif not has_too_many or _is_usable(path, written, check):
                kept.append(path)
        except PermissionError as error:  # on Windows, while anybody reads it
            log.warning("cannot remove %s before the next checkpoint: %s", path, error.strerror)
    remove_temporaries(run)
    return min((version_of(path) or 0 for path in kept), default=0)


def remove_temporaries(run: RunDir) -> None:
    for temporary in run.checkpoints.glob(".*.draft"):
        shutil.rmtree(temporary, ignore_errors=True)


def _is_usable(path: Path, newest: Path | None, check: RecipeCheck | None) -> bool:
    """Whether a resume could use this checkpoint. If it is damaged, it is set aside."""
    try:
        version = verify(path, check).progress.version
        if newest and version > (version_of(newest) or 0):
            raise UsageError(f"{path / CHECKPOINT_RECORD} has version {version}, which the run has not reached")
    except files.NewerFormatError:
        return False
    except UsageError as error:
        log.warning("setting a damaged checkpoint aside: %s", error)
        _set_aside(path)
        return False
    return True


def _set_aside(path: Path) -> None:
    aside = path.with_name(path.name + ".damaged")
    shutil.rmtree(aside, ignore_errors=True)
    files.rename(path, aside)


def lazy_subset(tensors: Mapping[str, Tensor], *prefixes: str, into: LazyTensors | None = None) -> LazyTensors:
    """A lazy view of the tensors whose names start with one of `prefixes`, or of all if none is given."""
    chosen = LazyTensors() if into is None else into
    for path in tensors:
        if path.startswith(prefixes or ""):
            chosen.link(path, tensors, path)
    return chosen


def _merged_model(shards: list[StateTree], placement: Placement, untrained: Mapping[str, Tensor]) -> LazyTensors:
    """The shards' master weights and the `untrained` tensors. It ignores the optimizer's state, whatever that is."""
    masters = [shard._replace(tree=shard.tree | {"optimizer": {"tensors": {}}}) for shard in shards]
    model, merged = lazy_subset(untrained), merge(masters, placement).tensors
    for name in placement.shapes:
        model.link(name, merged, _MASTER + name)
    return model
