"""Building the coordinator's state: for a new run, or from a checkpoint and the journal after it."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch

from swarm.bus.messages import Commit, Plan, Stamp
from swarm.codec import Codec
from swarm.config import FIXED_SETTINGS, LLAMA_ONLY, OPTIMIZER_SETTINGS, Config, codecs, hf_source
from swarm.coordinator.core.commit_log import CommitLog
from swarm.coordinator.core.ledger import Positions
from swarm.coordinator.modes import MODES, Mode
from swarm.coordinator.recipe import Recipe, RecipeSource, Resumed, cannot_resume, setting_changed
from swarm.coordinator.sharded import OptimizerRanks
from swarm.coordinator.state import GlobalState
from swarm.coordinator.traffic import Meter
from swarm.errors import SwarmError, UsageError
from swarm.events import before_any_commit
from swarm.optim import schedule
from swarm.optim.placement import Placement
from swarm.optim.shards import repartition
from swarm.options import flag
from swarm.storage import checkpoints, files, frozen, tensors
from swarm.storage.checkpoints import Checkpoint
from swarm.storage.files import JsonLines
from swarm.storage.journal import Journal
from swarm.storage.run_dir import RunDir, RunRecord, stored_settings
from swarm.sync import serialize
from swarm.sync.merge import Merger
from swarm.sync.replica import Replica

log = logging.getLogger(__name__)

# What a run had if it was stored before there were these settings.
_ONCE_UNSTORED = {name: getattr(Config, name) for name in ("schedule", "decay_steps", "outer_whitening", "validate_on")}


def start_or_resume(
    source: RecipeSource, config: Config, run: RunDir, journal: Journal, ranks: OptimizerRanks | None = None
) -> tuple[GlobalState, CommitLog, Path | None]:
    """The state, the latest commits for workers that reconnect, and the run's newest checkpoint."""
    path = checkpoints.newest_valid(run, source.check, set_aside=True)
    checkpoints.remove_temporaries(run)  # what a kill left half written may be what fills the disk
    for file in (run.final_model, run.frozen_file):
        files.temporary_path(file).unlink(missing_ok=True)
    if path and not checkpoints.version_of(path) and not any(journal.entries_after(0)):
        run.final_model.unlink(missing_ok=True)  # nothing was trained, so any setting may change
        checkpoints.prune(run, keep=0)
        path = None
    checkpoint = checkpoints.load(path) if path else None

    if checkpoint and path:
        resumed = Resumed(path, checkpoint.record, _previous_settings(run, checkpoint), run.tokenizer)
        changes = list(_changed_settings(_ONCE_UNSTORED | resumed.settings, config))
        state = _resume(source.open(config, resumed), config, checkpoint, ranks)
        for line in changes:
            log.warning("%s", line)
    elif run.final_model.exists():
        raise UsageError(f"{run.path} has a trained model but no checkpoint: use another --run-dir, with --init-from")
    elif config.resume_from:
        other = checkpoints.load(folder := Path(config.resume_from))
        resumed = Resumed(folder, other.record, _previous_settings(run, other), checkpoints.tokenizer_near(folder))
        state = _resume(source.open(config, resumed), config, other, ranks)
    else:
        state = new_state(source.open(config, None), config, ranks)
        log.info("a new run in %s", run.path)
    state.recipe.on_weights_loaded(run, is_new=checkpoint is None)
    state.frozen_file_digest = _store_frozen(state, run, checkpoint.record.frozen if checkpoint else None)

    commit_log = _replay(state, run, journal)
    state.earlier_credits = state.earlier_credits.with_departures(JsonLines(run.events_file).tail())
    if state.stamp.version:
        log.info("resuming at step %d of %d", state.step, state.plan.optimization.steps)
        _warn_of_a_missed_decay(state)
    if path is None and (state.mode.is_journalled or config.resume_from):  # the journal needs something to apply to
        path = run.checkpoints / f"step_{state.step}"
        try:
            checkpoints.save(state.capture(Meter(state.progress).totals()), path)
        except SwarmError as error:
            raise SwarmError(f"{error}; fix that and start again") from None
    files.write_json(run.record_file, _run_record(state))
    return state, commit_log, path


def _run_record(state: GlobalState) -> RunRecord:
    settings, is_own_loop = state.plan.optimization, state.config.own_loop
    return RunRecord(
        settings=stored_settings(state.config),
        steps=settings.steps,
        recipe=state.recipe.stored,
        parameters=state.master.layout.size,
        optimizer=None if is_own_loop or state.recipe.make_optimizer else settings.optimizer,
        peak_lr=None if is_own_loop else settings.lr,
    )


def new_state(
    recipe: Recipe, config: Config, ranks: OptimizerRanks | None = None, placement: Placement | None = None
) -> GlobalState:
    """At version 0, with the recipe's weights."""
    master, (up, down), threads = recipe.weights, codecs(config), torch.get_num_threads()
    replica = Replica(master.weights, master.buffers())
    mode = MODES[config.mode](recipe, config, replica, ranks, placement)
    plan = Plan(
        manifest=recipe.manifest(),
        recipe=recipe.for_workers,
        seed=config.seed,
        mode=config.mode,
        up_codec=str(up),
        down_codec=str(down),
        optimization=recipe.settings,
        residual_decay=mode.residual_decay(up),
        frozen=serialize.digest(master.constants()),
        loop=recipe.loop,
        adapters_only=config.adapters_only,
    )
    return GlobalState(
        config=config,
        recipe=recipe,
        plan=plan,
        down_codec=Codec(down, master.layout, threads=threads),
        master=master,
        replica=replica,
        has_residual=np.zeros(len(master.trained), dtype=bool),
        mode=mode,
        merger=Merger(Codec(up, master.layout, threads=threads), replica, may_hold=mode.steps_by_tensor),
        committed=Positions(),
        stamp=Stamp(0, replica.digest()),
        progress=before_any_commit(schedule.lr_at(recipe.settings, 0)),
    )


def _resume(recipe: Recipe, config: Config, checkpoint: Checkpoint, ranks: OptimizerRanks | None) -> GlobalState:
    """One part at a time, so that no more than one of them is in memory twice."""
    record, tree = checkpoint.record, checkpoint.record.state
    recipe.check_manifest(record.manifest)
    state = new_state(recipe, config, ranks, checkpoint.placement)
    state.master.load(checkpoint.model, "the checkpoint")
    state.plan = msgspec.structs.replace(state.plan, frozen=serialize.digest(state.master.constants()))
    master = state.master.views(state.master.weights)
    for index, (name, view) in enumerate(state.master.views(torch.from_numpy(state.replica.values)).items()):
        view.copy_(tensors.join_tree(tree["replica"][name], checkpoint.state))
        state.has_residual[index] = not view.equal(master[name])
    state.replica.buffers = serialize.host_copy(state.master.buffers())
    _restore_optimizer(state.mode, checkpoint)
    torch.set_rng_state(tensors.join_tree(tree["rng"], checkpoint.state))
    state.committed, state.progress = Positions.of(record.committed), record.progress
    state.stamp, state.earlier_credits = Stamp(record.progress.version, state.replica.digest()), record.credits
    return state


def _store_frozen(state: GlobalState, run: RunDir, known_digest: str | None) -> str | None:
    """Returns the digest of the run's file of frozen tensors. A run of format 1 gets that file when it is resumed."""
    if not (constants := state.master.constants()):
        run.frozen_file.unlink(missing_ok=True)  # of an earlier start that trained nothing
        return None
    if known_digest and run.frozen_file.exists() and files.file_digest(run.frozen_file) == known_digest:
        return known_digest
    try:
        return frozen.write(run.frozen_file, constants)
    except OSError as error:
        raise SwarmError(f"cannot write {run.frozen_file}: {error.strerror}; fix that and start again") from None


def _restore_optimizer(mode: Mode, checkpoint: Checkpoint) -> None:
    """From any number of shards."""
    mode.reset_optimizer()  # so that the other ranks get the restored master weights
    stored_kind, before, now = checkpoint.record.optimizer, checkpoint.placement, mode.placement
    if stored_kind != mode.optimizer.kind:
        log.warning("the optimizer was %s and is %s now, so it starts afresh", stored_kind, mode.optimizer.kind)
        return
    if before.ranks != now.ranks:
        log.info("shards: the checkpoint has %d, and from here on there are %d", before.ranks, now.ranks)
    mode.optimizer.load(repartition(checkpoint.shards, before, now))


def _replay(state: GlobalState, run: RunDir, journal: Journal) -> CommitLog:
    """Apply the commits since the checkpoint, and cut the run's logs back to the last of them."""
    start, metrics = state.stamp, JsonLines(run.metrics_file)
    commit_log = _empty_commit_log(state)
    written = metrics.rewind(2**63)
    for entry, payload in journal.replay(start.version, state.replica, state.master.layout):
        state.committed |= Positions.of(entry.positions)
        state.progress, state.stamp = entry.progress, Stamp(entry.progress.version, entry.digest)
        state.earlier_credits = state.earlier_credits.updated(entry.credits)
        if entry.codec == state.plan.down_codec:
            commit_log.append(Commit(entry.progress.version, entry.digest, entry.split, state.step), payload, now=0.0)
        else:  # workers would decode it with the wrong codec
            commit_log = _empty_commit_log(state)
        if entry.progress.version > written:
            metrics.append(entry.progress)
    if state.stamp != start:
        log.info("recovered %d rounds from the journal", state.stamp.version - start.version)
        # The journal has only the replica, so the master weights' residual and the outer momentum are lost.
        state.master.weights.copy_(torch.from_numpy(state.replica.values))
        state.master.set_buffers(state.replica.buffers)
        state.mode.reset_optimizer()
    journal.drop_after(state.stamp.version)
    for lines in (metrics, JsonLines(run.validation_file)):
        lines.rewind(state.stamp.version)
    return commit_log


def _warn_of_a_missed_decay(state: GlobalState) -> None:
    """A run that has trained at its peak rate so far may be given a decay that should have begun already."""
    settings, step = state.plan.optimization, state.step
    lr, was_at_peak = schedule.lr_at(settings, step - 1), state.progress.lr == settings.lr
    if (
        settings.schedule == "wsd"
        and was_at_peak
        and lr < settings.lr
        and settings.warmup_steps < step < settings.steps
    ):
        log.warning(
            "the decay would have begun before step %d, so the learning rate drops from %g to %g at once; "
            "give --decay-steps %d to decay from here",
            *(step, settings.lr, lr, settings.steps - step),
        )


def _empty_commit_log(state: GlobalState) -> CommitLog:
    return CommitLog(state.stamp, state.replica.values.nbytes)


def _previous_settings(run: RunDir, checkpoint: Checkpoint) -> dict[str, Any]:
    return run.record().settings if run.record_file.exists() else checkpoint.record.settings


def _changed_settings(before: dict[str, Any], config: Config) -> Iterator[str]:
    """A line for each setting that this start changes. The recipe sees to those of the model and the optimizer."""
    for name, value in stored_settings(config).items():
        if name not in before or before[name] == value:
            continue
        if name == "init_from" and before[name] == os.path.abspath(hf_source(value or "") or os.sep):
            continue  # a folder that is gone looks like a name on the hub
        if name in ("init_from", "resume_from") and value is not None:
            raise cannot_resume(f"{flag(name)} is for a new run, and this one has weights of its own")
        if name not in (*FIXED_SETTINGS, *LLAMA_ONLY, *OPTIMIZER_SETTINGS):
            yield setting_changed(name, before[name], value)
