"""The settings of a start: those that the run has saved, under those that are given now."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct

from swarm.checkpoint import files
from swarm.checkpoint.run_dir import CHECKPOINT_RECORD, RunDir
from swarm.config import Config, layered
from swarm.errors import UsageError

# A new run on a checkpoint may be on another machine, or beside the run that saved it.
_NOT_FROM_A_CHECKPOINT = ("bind", "advertise", "dashboard", "log_file", "init_from", "resume_from")


class _Settings(Struct):
    settings: dict[str, Any]


def inherit(*layers: Mapping[str, Any]) -> Config:
    """Later layers win."""
    given = {name: value for layer in layers for name, value in layer.items()}
    source, saved = _saved(given)
    try:
        return layered(saved, *layers)
    except UsageError as error:
        if str(error) == _objection(layers):
            raise
        raise UsageError(
            f"{error}. That is with the saved settings of {source}; for a new run give another --run-dir"
        ) from None


def _saved(given: Mapping[str, Any]) -> tuple[Path, dict[str, Any]]:
    run = RunDir(str(given.get("run_dir") or Config.run_dir))
    if run.record_file.is_file():
        return run.path, run.record().settings
    if (checkpoint := given.get("resume_from")) and (file := Path(str(checkpoint), CHECKPOINT_RECORD)).is_file():
        settings = files.read_json(file, _Settings, versioned=True).settings
        return file.parent, {name: value for name, value in settings.items() if name not in _NOT_FROM_A_CHECKPOINT}
    return run.path, {}


def _objection(layers: tuple[Mapping[str, Any], ...]) -> str | None:
    try:
        layered(*layers)
    except UsageError as error:
        return str(error)
    return None
