"""The status of a run that no coordinator is serving. If it was killed and left none, it is rebuilt from the files."""

from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from swarm.config import merge_settings, min_local_steps
from swarm.errors import UsageError
from swarm.events import CommitEvent, Status, before_any_commit
from swarm.storage import files
from swarm.storage.credits import Credits, invitation_statuses
from swarm.storage.files import JsonLines
from swarm.storage.journal import Journal
from swarm.storage.run_dir import CHECKPOINT_RECORD, RunDir, RunRecord


class _Stored(Struct):
    """Of a checkpoint's record, or of that and the journal after it."""

    progress: CommitEvent
    credits: Credits = Credits()


def last_status(run: RunDir) -> Status:
    record = run.record()
    if run.status_file.exists():
        status = files.read_json(run.status_file, Status)
        if status.state == "failed" and status.failure is None:  # the first release did not store it
            status = replace(status, failure="the reason is in the coordinator's log")
    else:
        status = _of_a_killed_run(run, record)
    with suppress(UsageError):  # only the run's owner can read the keys
        if access := run.access():  # people may have been invited or revoked since
            used = {worker.invitation for worker in status.workers}
            samples = {each.name: each.samples for each in status.invitations if each.samples or each.name in used}
            invitations = invitation_statuses(samples, access.keys.invitations)
            revoked = {each.name for each in invitations if each.revoked}
            workers = tuple(
                replace(each, departure="removed") if each.departure == "away" and each.invitation in revoked else each
                for each in status.workers
            )
            status = replace(status, invitations=invitations, workers=workers)
    return status


def unstored_steps(run: RunDir, samples: int, batch_size: int) -> tuple[str, ...]:
    """A warning if a resume would not find all these samples, as in gradient mode, which has no journal."""
    return _going_back(_stored(run, _newest_checkpoint(run)), samples, batch_size)


def _of_a_killed_run(run: RunDir, record: RunRecord) -> Status:
    commits = [msgspec.json.decode(line, type=CommitEvent) for line in JsonLines(run.metrics_file).tail()]
    last, config = commits[-1] if commits else before_any_commit(lr=0.0), merge_settings(record.settings)
    validation = run.last_validation(config.batch_size)
    stored = _stored(run, newest := _newest_checkpoint(run))
    credits = (stored.credits if stored else Credits()).with_departures(JsonLines(run.events_file).tail())
    going_back = _going_back(stored, last.samples, config.batch_size)
    return Status(
        state="failed",
        step=last.samples // config.batch_size,
        steps=record.steps,
        version=last.version,
        lr=last.lr,
        loss=last.loss,
        validation_loss=validation.validation_loss,
        validation_perplexity=validation.validation_perplexity,
        validation_step=None if validation.validation_loss is None else validation.step,
        metrics={name: value for each in commits for name, value in each.metrics.items()} | validation.metrics,
        samples=last.samples,
        samples_per_s=0.0,
        waiting_for=None,
        last_checkpoint=None if newest is None else str(newest),
        workers=tuple(each.status() for each in credits.listed("away")),
        local_steps=min_local_steps(config),
        seconds=last.seconds,
        bytes_saved_ratio=last.bytes_saved_ratio or None,
        invitations=invitation_statuses(credits.invitations, invited=credits.invitations),
        warnings=tuple(f"{text}; the totals of workers and invitations are as of then" for text in going_back),
    )


def _newest_checkpoint(run: RunDir) -> Path | None:
    saved = [path for path in run.checkpoints.glob("step_*") if not path.suffix]
    return max(saved, key=lambda path: path.stat().st_mtime, default=None)


def _stored(run: RunDir, checkpoint: Path | None) -> _Stored | None:
    """As far as it can be read, and None if not at all. It is the resume that deals with a damaged file."""
    if checkpoint is None:
        return _Stored(before_any_commit(lr=0.0))
    stored = None
    with suppress(UsageError, OSError, msgspec.MsgspecError, UnicodeDecodeError):
        stored = files.read_json(checkpoint / CHECKPOINT_RECORD, _Stored)
        for entry, _ in Journal(run.journal).entries_after(stored.progress.version, with_payloads=False):
            stored = _Stored(entry.progress, stored.credits.updated(entry.credits))
    return stored


def _going_back(stored: _Stored | None, samples: int, batch_size: int) -> tuple[str, ...]:
    if stored is None or stored.progress.samples >= samples:
        return ()
    return (f"a resume goes back to step {stored.progress.samples // batch_size}, since no later one is stored",)
