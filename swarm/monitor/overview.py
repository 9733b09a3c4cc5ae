"""What the dashboard's page is told of a run. It holds no key."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from swarm.config import Config, bind_address, codecs, hf_source, merge_settings
from swarm.errors import UsageError, first_few
from swarm.events import Status
from swarm.monitor import directions, formatting
from swarm.monitor.series import Charts, Series, Window
from swarm.monitor.timeline import unrecorded_crash
from swarm.storage.run_dir import RunDir, RunRecord


class Page(Struct, frozen=True, kw_only=True):
    name: str
    time: float  # Unix time on this machine, whose clock the timeline has
    status: Status
    is_final: bool  # the run is over, and has validated and written its model
    saving: str | None  # in the terminal's words
    about: dict[str, str]
    commands: dict[str, str]  # to "join", "invite" and "resume", and for a "dashboard"
    models: dict[str, str]  # the "final" and the "best" weights, of a run that is over
    early_end: str | None  # why a run has finished before its last step
    charts: Charts


class Overview:
    """Not thread-safe."""

    def __init__(self, run: RunDir) -> None:
        self._run, self._path = run, run.path.absolute()
        self._series: Series | None = None

    def read(self, get_status: Callable[[], Status], window: Window, has_ended: bool = False) -> Page:
        run = self._run
        has_ended = has_ended or run.status_file.exists()  # asked first, so that the status is at least as new
        status, record = get_status(), run.record()
        config = merge_settings(record.settings)
        if self._series is None or self._series.batch_size != config.batch_size:
            self._series = Series(run, config.batch_size)
        charts = self._series.read(window)
        is_killed = status.state == "failed" and status.failure is None
        if is_killed and (crash := unrecorded_crash(run)):
            charts = replace(charts, events=[*charts.events, crash])
        is_final = is_killed or (has_ended and status.state in ("finished", "stopped", "failed"))
        return Page(
            name=self._path.name,
            time=time.time(),
            status=status,
            is_final=is_final,
            saving=formatting.saving(status.bytes_saved_ratio) if status.bytes_saved_ratio else None,
            about=_about(record, config, status),
            commands=_commands(self._path, record, config, status),
            models=_models(RunDir(self._path)) if is_final and status.state != "failed" else {},
            early_end=_early_end(config) if status.state == "finished" and status.step < status.steps else None,
            charts=charts,
        )


def _about(record: RunRecord, config: Config, status: Status) -> dict[str, str]:
    training = [f"{record.steps:,} steps of {config.batch_size:,} samples"]
    training += [record.optimizer] if record.optimizer else []
    if lr := record.peak_lr or config.lr:
        training.append(f"learning rate {lr:g} ({config.schedule})")
    up, down = codecs(config)
    rounds = formatting.plural(status.local_steps, "step") + " a round"
    return {
        "Model": ", ".join(_model(record, config)),
        "Data": _data(record, config),
        "Training": ", ".join(training),
        "Exchange": f"{config.mode} mode, {rounds}, {up} up, {down} down",
    }


def _model(record: RunRecord, config: Config) -> list[str]:
    size = [f"{record.parameters:,} trained parameters"] if record.parameters else []
    if config.own_loop:
        return ["that of the workers' own scripts", *size]
    if not (spec := record.recipe):
        return [os.path.basename(config.task) if config.task else "a Task", *size]
    if source := hf_source(config.model):
        parts = [os.path.basename(source) if os.path.isabs(source) else source]
        parts += [f"LoRA of rank {config.lora_rank}"] if config.lora_rank else []
    else:
        parts = [config.model, formatting.plural(spec["layers"], "layer"), f"width {spec['width']}"]
    return [*parts, f"context {spec['context']}", *size]


def _data(record: RunRecord, config: Config) -> str:
    if config.own_loop:
        return "each worker's own"
    if not record.recipe:
        return "the Task's"
    return first_few([os.path.basename(path) for path in config.data]) or "Python's help topics"


def _commands(path: Path, record: RunRecord, config: Config, status: Status) -> dict[str, str]:
    run, resume, shortcut = RunDir(path), directions.resume(path, record, status), None
    with suppress(UsageError):  # only the run's owner can read the port
        if (config.advertise or config.open_port) and (access := run.access()):
            shortcut = str(bind_address(config).from_here._replace(port=access.port))
    return {
        "join": directions.join_here(run.join_file, directions.task_of(record), config.own_loop, shortcut),
        "invite": directions.invite(path),
        "dashboard": f"swarm dashboard {directions.quoted(str(path))}",
        **({"resume": resume} if resume else {}),
    }


def _early_end(config: Config) -> str:
    validations = formatting.plural(config.patience or 0, "validation")
    return f"It ended early, after {validations} in a row without a new best (--patience)."


def _models(run: RunDir) -> dict[str, str]:
    return {kind: str(file) for kind, file in (("final", run.final_model), ("best", run.best_model)) if file.exists()}
