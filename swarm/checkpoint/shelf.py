"""The checkpoints of a run: finding one, and removing the old."""

import logging
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from swarm.checkpoint import files, store
from swarm.checkpoint.run_dir import CHECKPOINT_RECORD, RunDir
from swarm.errors import UsageError

log = logging.getLogger(__name__)


def newest_whole(run: RunDir, set_aside: bool = False) -> Path | None:
    """Damaged ones are passed over, and with `set_aside` renamed, so that they neither count nor get overwritten."""
    damaged: list[Path] = []
    for path in _listed(run):
        try:
            store.verified(path)
        except files.NewerFormatError:
            raise
        except UsageError as error:
            log.warning("passing over a damaged checkpoint: %s", error)
            damaged.append(path)
            continue
        for each in damaged if set_aside else ():
            _set_aside(each)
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


def prune(run: RunDir, keep: int, written: Path | None = None) -> int:
    """Remove all but the newest `keep` whole checkpoints. Returns the version of the oldest that is left.

    `written` has just been saved, so it is the newest and is whole. Any other is read back before it counts, since a
    damaged one must not push a sound one out.
    """
    kept = [written] if written else []
    older = [path for path in _listed(run) if path != written]
    is_crowded = len(kept) + len(older) > keep
    for path in older:
        try:
            if len(kept) >= keep:
                doomed = files.draft_of(path)  # a crash must not leave half of it under its name
                shutil.rmtree(doomed, ignore_errors=True)
                path.rename(doomed)
            elif not is_crowded or _counts(path, written):
                kept.append(path)
        except PermissionError as error:  # on Windows, while anybody reads it
            log.warning("cannot remove %s before the next checkpoint: %s", path, error.strerror)
    remove_drafts(run)
    return min((_version(path) or 0 for path in kept), default=0)


def remove_drafts(run: RunDir) -> None:
    for draft in run.checkpoints.glob(".*.draft"):
        shutil.rmtree(draft, ignore_errors=True)


def _counts(path: Path, newest: Path | None) -> bool:
    """Whether a resume could use it. A damaged one is set aside."""
    try:
        version = store.verified(path).progress.version
        if newest and version > (_version(newest) or 0):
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


def _listed(run: RunDir) -> Iterator[Path]:
    """Newest first. By version, since a change of batch size renumbers the steps; unreadable ones lead."""
    paths = [path for path in run.checkpoints.glob("step_*") if re.fullmatch(r"step_\d+(\.replaced)?", path.name)]
    versions = {path: _version(path) for path in paths}
    return iter(sorted(paths, key=lambda p: (versions[p] is None, versions[p] or 0, not p.suffix), reverse=True))


def _version(path: Path) -> int | None:
    try:
        return files.read_json(path / CHECKPOINT_RECORD, store.Record).progress.version
    except UsageError:
        return None
