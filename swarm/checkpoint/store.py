"""Checkpoints: each a directory that is written beside its place, synced, and renamed into it."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from msgspec import UNSET, Struct, UnsetType
from torch import Tensor

from swarm.bus.messages import Ranges
from swarm.bus.plan import Manifest, SampleMark
from swarm.bus.recipe import TextRecipe
from swarm.checkpoint import files, shards, tensors
from swarm.checkpoint.borrowed import Borrowed
from swarm.checkpoint.lines import Lines
from swarm.checkpoint.run_dir import CHECKPOINT_RECORD, RunDir
from swarm.checkpoint.shards import OneByOne, Sharding, selection
from swarm.errors import SwarmError, UsageError
from swarm.events import CommitEvent
from swarm.sharding.placement import Placement, PlacementError
from swarm.sharding.states import Lazy, State, recut

MODEL_FILE = "model.safetensors"
_UNTRAINED_FILE = "untrained.safetensors"  # in its place, beside shards
_STATE_FILE = "state.safetensors"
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
        if names and names - {TOKENIZER} not in (
            {_STATE_FILE, CHECKPOINT_RECORD, *own} for own in ({MODEL_FILE}, sharded)
        ):
            raise UsageError(f"{path} exists and is not a checkpoint alone: choose a new directory")


def check_same_run(path: Path, run: RunDir, manifest: Manifest) -> None:
    """A checkpoint at `path` must be from this run's past, which the loss of its last commit shows."""
    if not (path / CHECKPOINT_RECORD).exists():
        return
    found = files.read_json(path / CHECKPOINT_RECORD, Record, versioned=True)
    line = Lines(run.metrics_file).at(found.progress.version)
    loss = msgspec.json.decode(line, type=CommitEvent).loss if line else None
    if (found.manifest, found.progress.loss) != (manifest, loss):
        raise UsageError(f"{path} holds a checkpoint of another run: remove it, or choose a new directory")


def save(capture: Capture, path: Path, tokenizer: Path | None = None) -> None:
    """One that is saved away from its run takes a copy of the run's `tokenizer` along."""
    draft, replaced = files.draft_of(path), path.with_name(path.name + ".replaced")
    try:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        _write(capture, draft)
        if tokenizer and tokenizer.is_dir():
            files.sync_within(shutil.copytree(tokenizer, draft / TOKENIZER))
        if path.exists():  # A directory cannot be renamed over another. `shelf` finds this name too.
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
    files.write_json(folder / CHECKPOINT_RECORD, msgspec.structs.replace(capture.record, digests=digests))


def load(path: Path) -> Checkpoint:
    record = verified(path)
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
        raise UsageError(f"{path / CHECKPOINT_RECORD} is damaged: {error}") from None


def is_sharded(path: Path) -> bool:
    return (path / CHECKPOINT_RECORD).is_file() and not (path / MODEL_FILE).exists()


def tokenizer_near(weights: Path) -> Path | None:
    """The copy that a checkpoint or a file of weights has beside it, or in the run that it lies in."""
    for folder in (weights, *weights.absolute().parents[:3]):
        if (folder / TOKENIZER).is_dir() and (
            (folder / CHECKPOINT_RECORD).exists() or RunDir(folder).record_file.exists()
        ):
            return folder / TOKENIZER
    return None


def verified(path: Path) -> Record:
    record = files.read_json(path / CHECKPOINT_RECORD, Record, versioned=True)
    for name in record.file_names:
        try:
            is_whole = (path / name).is_file() and files.file_digest(path / name) == record.digests.get(name)
        except OSError as error:  # as from a bad sector
            raise UsageError(f"cannot read {path / name}: {error.strerror}") from None
        if not is_whole:
            raise UsageError(f"{path / name} is missing, cut short or altered")
    return record
