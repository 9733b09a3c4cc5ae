"""The state that a start begins with: new, from given weights, or resumed from checkpoint and journal."""

import logging
import shutil
from pathlib import Path

from swarm.bus.messages import Commit
from swarm.checkpoint import files, shelf, store
from swarm.checkpoint.journal import Journal
from swarm.checkpoint.lines import Lines
from swarm.checkpoint.run_dir import RunDir, RunRecord, stored_settings
from swarm.checkpoint.store import Checkpoint
from swarm.config import Config
from swarm.coordinator import changes, preflight
from swarm.coordinator.core.history import History
from swarm.coordinator.meter import Meter
from swarm.coordinator.ranks.crew import Crew
from swarm.coordinator.state import GlobalState
from swarm.data.hf_tokenizer import HfTokenizer
from swarm.errors import SwarmError, UsageError
from swarm.task import Task
from swarm.tasks import starting
from swarm.tasks.job import Job

log = logging.getLogger(__name__)


def recover(
    task: Task | None, config: Config, run: RunDir, journal: Journal, crew: Crew | None = None, local_workers: int = 0
) -> tuple[GlobalState, History, Path | None]:
    """The state, the latest commits for workers that return, and the checkpoint that is the run's newest."""
    path = shelf.newest_whole(run, set_aside=True)
    shelf.remove_drafts(run)  # what a kill left half written may be what fills the disk
    files.draft_of(run.final_model).unlink(missing_ok=True)
    checkpoint = store.load(path) if path else None
    if checkpoint and not checkpoint.record.progress.version and not any(journal.entries_after(0)):
        run.final_model.unlink(missing_ok=True)  # nothing was trained, so anything may change
        shelf.prune(run, keep=0)
        checkpoint = path = None
    if checkpoint:
        before = run.record().settings if run.record_file.exists() else checkpoint.record.settings
        changed = list(changes.describe(before, config))
        state = _resume(task, config, checkpoint, run.tokenizer, crew, local_workers)
        for line in changed:
            log.warning("%s", line)
    elif run.final_model.exists():
        raise UsageError(f"{run.path} has a trained model but no checkpoint: use another --run-dir, with --init-from")
    elif config.resume_from:
        elsewhere = Path(config.resume_from)
        state = _resume(task, config, store.load(elsewhere), store.tokenizer_near(elsewhere), crew, local_workers)
    else:
        state = _begin(task, config, crew, local_workers)
        without_data = state.job.text is not None and not config.data
        log.info("a new run in %s%s", run.path, "; with no --data, it learns Python's help topics" * without_data)
    state.job.check_model(state.master.module)
    if checkpoint is None or not run.tokenizer.exists():
        _keep_tokenizer(state.job, run)
    history = _replay(state, run, journal)
    if state.stamp.version:
        log.info("resuming at step %d of %d", state.step, state.plan.optimization.steps)
    if path is None and (state.mode.journalled or config.resume_from):  # the journal needs something to apply to
        path = run.checkpoints / f"step_{state.step}"
        try:
            store.save(state.capture(Meter(state.progress).totals()), path)
        except SwarmError as error:
            raise SwarmError(f"{error}; mend that and start again") from None
    record = RunRecord(settings=stored_settings(config), steps=state.plan.optimization.steps, recipe=state.job.recipe)
    files.write_json(run.record_file, record)
    return state, history, path


def _begin(task: Task | None, config: Config, crew: Crew | None, local_workers: int) -> GlobalState:
    if config.init_from is None:
        job, initial = Job.build(task, config), None
    else:
        initial = starting.initial_weights(config, is_text=task is None and config.task is None)
        job = Job.build(task, config, initial.recipe, store.tokenizer_near(initial.source))
    preflight.check_memory(job, config, local_workers)
    return GlobalState(job, config, initial, crew)


def _keep_tokenizer(job: Job, run: RunDir) -> None:
    draft = files.draft_of(run.tokenizer)
    for outdated in (draft, run.tokenizer):
        shutil.rmtree(outdated, ignore_errors=True)
    if job.text and isinstance(job.text.tokenizer, HfTokenizer):
        job.text.tokenizer.save(draft)
        files.sync_within(draft)
        files.publish(draft, run.tokenizer)


def _resume(
    task: Task | None,
    config: Config,
    checkpoint: Checkpoint,
    tokenizer: Path | None,
    crew: Crew | None,
    local_workers: int,
) -> GlobalState:
    record = checkpoint.record
    changes.check_settings(record, config, has_task=task is not None or config.task is not None)
    job = Job.build(task, config, record.recipe, tokenizer, is_resume=True)
    preflight.check_memory(job, config, local_workers)
    state = GlobalState(job, config, None, crew, checkpoint.placement)
    changes.check_job(state, record)
    state.restore(checkpoint)
    return state


def _history(state: GlobalState) -> History:
    frozen_bytes = sum(parameter.nbytes for parameter in state.master.frozen.values())
    return History(state.stamp, state.replica.values.nbytes, frozen_bytes)


def _replay(state: GlobalState, run: RunDir, journal: Journal) -> History:
    start, metrics = state.stamp, Lines(run.metrics_file)
    history = _history(state)
    written = metrics.rewind(2**63)
    for entry, payload in journal.replay(start.version, state.replica, state.master.layout):
        state.credit(entry)
        commit = Commit(entry.progress.version, entry.digest, entry.split)
        if entry.codec == state.plan.down_codec:
            history.append(commit, payload, now=0.0)
        else:  # workers would decode it with the wrong codec
            history = _history(state)
        if commit.version > written:
            metrics.append(entry.progress)
    if state.stamp != start:
        log.info("recovered %d rounds from the journal", state.stamp.version - start.version)
        state.restart_from_replica()
    journal.drop_after(state.stamp.version)
    for lines in (metrics, Lines(run.validation_file)):
        lines.rewind(state.stamp.version)
    return history
