"""Checkpoints: each a directory that is written beside its place, synced, and renamed into it."""

import logging
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from msgspec import UNSET, Struct, UnsetType
from torch import Tensor

from swarm.bus.messages import Ranges
from swarm.bus.plan import Manifest, SampleMark, TextRecipe
from swarm.checkpoint import files, shards, tensors
from swarm.checkpoint.borrowed import Borrowed
from swarm.checkpoint.run_dir import RunDir
from swarm.checkpoint.shards import OneByOne, Sharding, selection
from swarm.errors import SwarmError, UsageError
from swarm.events import CommitEvent
from swarm.sharding.placement import Placement, PlacementError
from swarm.sharding.states import Lazy, State, recut

log = logging.getLogger(__name__)

MODEL_FILE = "model.safetensors"
_UNTRAINED_FILE = "untrained.safetensors"  # in its place, beside shards
_STATE_FILE = "state.safetensors"
_RECORD_FILE = "checkpoint.json"
TOKENIZER = "tokenizer"


class Record(Struct, frozen=True, kw_only=True):
    format_version: int = files.FORMAT_VERSION
    progress: CommitEvent
    committed: Ranges
    settings: dict[str, Any]
    manifest: Manifest
    recipe: TextRecipe | None
    data_digest: str | None
    data_marks: tuple[SampleMark, ...] = ()  # of a user's Task
    optimizer: str
    state: dict[str, Any]  # replica, optimizer and RNG: a tree that points into the state file
    sharding: Sharding | UnsetType = UNSET  # then the master and the optimizer are in the shards
    digests: dict[str, str] = {}

    @property
    def file_names(self) -> list[str]:
        """The state's, the shards' and the model's. No round waits for the model's frozen part, so that is last."""
        if self.sharding is UNSET:
            return [_STATE_FILE, MODEL_FILE]
        return [_STATE_FILE, *map(shards.file_name, range(len(self.sharding.trees))), _UNTRAINED_FILE]


@dataclass(frozen=True)
class Capture:
    """A checkpoint that is still to be written."""

    record: Record
    model: Borrowed
    state: Borrowed
    shards: Sequence[Borrowed] = ()

    @property
    def lent(self) -> list[Borrowed]:
        """In the order of their files."""
        return [self.state, *self.shards, self.model]

    def give_back(self) -> None:
        for each in self.lent:
            each.give_back()


@dataclass(frozen=True)
class Checkpoint:
    record: Record
    model: Mapping[str, Tensor]  # whole, however it is stored
    state: Mapping[str, Tensor]
    placement: Placement
    shards: list[State]

    def resharded(self, placement: Placement) -> Capture:
        cut = recut(self.shards, self.placement, placement)
        tree = {key: value for key, value in self.record.state.items() if key != "optimizer"}
        model, state = Lazy(), selection(self.state, *tree)
        for name in (name for name in self.model if name not in placement.shapes):
            model.link(name, self.model, name)
        if placement.ranks > 1:
            sharding = Sharding(placement.pieces, tuple(shard.tree for shard in cut))
            record = msgspec.structs.replace(self.record, state=tree, sharding=sharding)
            return Capture(record, OneByOne(model), OneByOne(state), [OneByOne(selection(s.tensors)) for s in cut])
        record = msgspec.structs.replace(
            self.record, state=tree | {"optimizer": cut[0].tree["optimizer"]}, sharding=UNSET
        )
        state = selection(cut[0].tensors, "optimizer/", into=state)
        return Capture(record, OneByOne(shards.whole_model(cut, placement, model)), OneByOne(state))


def check_replaceable(path: Path) -> None:
    """Saving replaces a whole directory, so it must hold nothing of the user's."""
    if path.exists():
        names = {path.name} if path.is_file() else {entry.name for entry in path.iterdir()}
        sharded = {_UNTRAINED_FILE, *map(shards.file_name, range(len(names - {TOKENIZER}) - 3))}
        if names and names - {TOKENIZER} not in ({_STATE_FILE, _RECORD_FILE, *own} for own in ({MODEL_FILE}, sharded)):
            raise UsageError(f"{path} exists and is not a checkpoint alone: choose a new directory")


def save(capture: Capture, path: Path, tokenizer: Path | None = None) -> None:
    """One that is saved away from its run takes a copy of the run's `tokenizer` along."""
    draft, replaced = files.draft_of(path), path.with_name(path.name + ".replaced")
    try:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        _write(capture, draft)
        if tokenizer and tokenizer.is_dir():
            for file in filter(Path.is_file, shutil.copytree(tokenizer, draft / TOKENIZER).rglob("*")):
                files.sync(file)
        if path.exists():  # A directory cannot be renamed over another. `_listed` finds this name too.
            shutil.rmtree(replaced, ignore_errors=True)
            files.rename(path, replaced)
        files.publish(draft, path)
    except OSError as error:
        raise SwarmError(f"cannot write the checkpoint {path}: {error.strerror or error}") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    if replaced.exists():
        shutil.rmtree(replaced, ignore_errors=True)


def _write(capture: Capture, folder: Path) -> None:
    names = capture.record.file_names
    for name, lent in zip(names, capture.lent, strict=True):
        tensors.write(folder / name, lent, capture.record.recipe if name == MODEL_FILE else None)
    for name in names:
        files.sync(folder / name)
    digests = {name: files.file_digest(folder / name) for name in sorted(names)}
    files.write_json(folder / _RECORD_FILE, msgspec.structs.replace(capture.record, digests=digests))


def load(path: Path) -> Checkpoint:
    record = _verified(path)
    state, *shard_files, model = (tensors.Reader(path / name) for name in record.file_names)
    shapes = shards.trained_shapes(record.manifest)
    if record.sharding is UNSET:
        only = shards.only_shard(shapes, model, record.state["optimizer"], state)
        return Checkpoint(record, model, state, Placement.single(shapes), [only])
    held = [State(*each, rank) for rank, each in enumerate(zip(record.sharding.trees, shard_files, strict=True))]
    try:
        placement = Placement(shapes, len(held), record.sharding.pieces)
        return Checkpoint(record, shards.whole_model(held, placement, model), state, placement, held)
    except PlacementError as error:
        raise UsageError(f"{path / _RECORD_FILE} is damaged: {error}") from None


def is_sharded(path: Path) -> bool:
    return (path / _RECORD_FILE).is_file() and not (path / MODEL_FILE).exists()


def tokenizer_near(weights: Path) -> Path | None:
    """The copy that a checkpoint or a file of weights has beside it, or in the run that it lies in."""
    for folder in (weights, *weights.absolute().parents[:3]):
        if (folder / TOKENIZER).is_dir() and ((folder / _RECORD_FILE).exists() or RunDir(folder).record_file.exists()):
            return folder / TOKENIZER
    return None


def newest_whole(run: RunDir, set_aside: bool = False) -> Path | None:
    """Damaged ones are passed over, and with `set_aside` renamed, so that they neither count nor get overwritten."""
    damaged: list[Path] = []
    for path in _listed(run):
        try:
            _verified(path)
        except files.NewerFormatError:
            raise
        except UsageError as error:
            log.warning("passing over a damaged checkpoint: %s", error)
            damaged.append(path)
            continue
        for each in damaged if set_aside else ():
            aside = each.with_name(each.name + ".damaged")
            shutil.rmtree(aside, ignore_errors=True)
            files.rename(each, aside)
        return path
    if damaged:
        raise UsageError(f"every checkpoint in {run.checkpoints} is damaged: restore one, or use another --run-dir")
    return None


def at_step(run: RunDir, step: int) -> Path:
    kept = {int(re.findall(r"\d+", path.name)[0]): path for path in reversed(list(_listed(run)))}
    if step not in kept:
        steps = ", ".join(map(str, sorted(kept))) or "none"
        raise UsageError(f"{run.path} has no checkpoint of step {step}; it has {steps}")
    return kept[step]


def prune(run: RunDir, keep: int) -> int:
    """Remove all but the newest. Returns the version of the oldest that is left."""
    listed = list(_listed(run))
    for path in listed[keep:]:
        doomed = files.draft_of(path)  # a crash must not leave half of it under its name
        shutil.rmtree(doomed, ignore_errors=True)
        try:
            path.rename(doomed)
        except PermissionError as error:  # on Windows, while anybody reads it
            log.warning("cannot remove %s before the next checkpoint: %s", path, error.strerror)
    for draft in run.checkpoints.glob(".*.draft"):
        shutil.rmtree(draft, ignore_errors=True)
    return min((_version(path) or 0 for path in listed[:keep]), default=0)


def _listed(run: RunDir) -> Iterator[Path]:
    """Newest first. By version, since a change of batch size renumbers the steps; unreadable ones lead."""
    paths = [path for path in run.checkpoints.glob("step_*") if re.fullmatch(r"step_\d+(\.replaced)?", path.name)]
    versions = {path: _version(path) for path in paths}
    return iter(sorted(paths, key=lambda p: (versions[p] is None, versions[p] or 0, not p.suffix), reverse=True))


def _version(path: Path) -> int | None:
    try:
        return files.read_json(path / _RECORD_FILE, Record).progress.version
    except UsageError:
        return None


def _verified(path: Path) -> Record:
    record = files.read_json(path / _RECORD_FILE, Record, versioned=True)
    for name in record.file_names:
        if not (path / name).is_file() or files.file_digest(path / name) != record.digests.get(name):
            raise UsageError(f"{path / name} is missing, cut short or altered")
    return record
