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
        return files.read_json(path / CHECKPOINT_RECORD, store.Record).progress.version
    except UsageError:
        return None
