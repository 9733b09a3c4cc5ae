"""The long-running commands: train, coordinator and worker."""

import dataclasses
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from swarm.cli import signals
from swarm.config import Config
from swarm.errors import UsageError
from swarm.host import torchrun
from swarm.limits import check_nesting, parse_toml, too_deep
from swarm.logs import drop_unwritable_output, logging_to
from swarm.monitor import directions, formatting
from swarm.options import Options
from swarm.packages import load_torch
from swarm.recipes.inherit import inherit
from swarm.storage.run_dir import RunDir
from swarm.user_files import read_text

if TYPE_CHECKING:
    from swarm.api.train import LocalRun


def train(workers: int | None, config: str | None, dry_run: bool = False, **flags: Any) -> None:
    signals.stop_with(lambda: sys.exit(0))  # nothing to save yet
    options = Options(**{each.name: flags.pop(each.name) for each in dataclasses.fields(Options) if each.name in flags})
    settings = load_config(config, flags)
    load_torch()
    import torch

    from swarm.api.train import LocalRun, default_workers, uses_cpu
    from swarm.trainer.hardware import pick_threads

    workers = default_workers(options, settings) if workers is None else workers
    if dry_run:
        _dry_run(settings, workers, options)
        return
    drop_unwritable_output()
    if torchrun().has_peers:
        raise UsageError(
            "swarm train starts its own processes: run it without torchrun, "
            "or give torchrun -m swarm.coordinator or -m swarm.worker"
        )
    options = dataclasses.replace(options, threads=pick_threads(options.threads, workers * options.ranks))
    if workers and uses_cpu(options):
        torch.set_num_threads(1)  # leave the cores to the workers
    _run_to_the_end(LocalRun(None, settings, workers, options))


def coordinate(config: str | None, dry_run: bool = False, **flags: Any) -> None:
    signals.stop_with(lambda: sys.exit(0))
    load_torch()
    if dry_run:
        if torchrun().is_rank_0:
            _dry_run(load_config(config, flags), 0, Options())
        return
    if not torchrun().has_peers:
        train(0, config, device="cpu", **flags)
        return
    from swarm.api.coordinator import serve_rank
    from swarm.api.train import LocalRun
    from swarm.coordinator.sharded import OptimizerRanks
    from swarm.parallel.group import open_group
    from swarm.sync.flat import CPU

    drop_unwritable_output()
    with open_group(CPU) as group:
        if group.rank:
            signals.ignore()  # torchrun signals every rank, and rank 0 needs them for its checkpoint
            serve_rank(group, lambda: load_config(config, flags).task)
        else:
            try:
                settings = load_config(config, flags)
            except UsageError:
                with OptimizerRanks(group):  # leaving this block tells the other ranks to exit quietly
                    raise
            _run_to_the_end(LocalRun(None, settings, 0, Options(device="cpu"), group))


def work(log_level: str, log_file: str | None, **options: Any) -> None:
    signals.stop_with(lambda: sys.exit(0))
    drop_unwritable_output()
    load_torch()
    from swarm.trainer.worker import Worker

    with logging_to(log_level, log_file):
        worker = Worker(**options)
        signals.stop_with(worker.stop)
        worker.run()


def load_config(config_file: str | None, flags: dict[str, Any]) -> Config:
    """A command's Config: the run's saved settings, overridden by the TOML file's, overridden by the flags."""
    return inherit(_read_toml(Path(config_file)) if config_file else {}, flags)


def _read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        table = parse_toml(text)
    except RecursionError:
        raise too_deep(str(path)) from None
    except ValueError as error:  # the parser's own error, or Python's for an integer of thousands of digits
        raise UsageError(f"{path} is not valid TOML: {error}") from None
    check_nesting(table, str(path))
    settings = {key.replace("-", "_"): value for key, value in table.items()}
    if len(settings) < len(table):
        raise UsageError(f"{path} gives a setting twice, with - and with _")
    return settings


def _dry_run(settings: Config, workers: int, options: Options) -> None:
    from swarm.cli.dry_run import estimate

    if settings.own_loop:
        raise UsageError("--dry-run has nothing to measure with --own-loop, where the first worker brings the model")
    if RunDir(settings.run_dir).record_file.exists():
        print(f"with the saved settings of {settings.run_dir}, as for a resume; for a new run give --run-dir")
    with logging_to(settings.log_level):
        print(estimate(settings, workers, options))


def _run_to_the_end(run: "LocalRun") -> None:
    from swarm.monitor.progress import ProgressView

    with run:
        signals.stop_with(run.server.ask_to_stop, run.kill_workers)
        with ProgressView() as view:
            summary = run.wait(lambda: view.show(run.server.status()))
    print(formatting.summary(summary))
    if summary.parameters:  # a run of own loops may stop before it has a model
        print(f"the model is in {run.server.run.final_model}")
    if summary.state == "stopped":
        folder, place = run.server.run, directions.quoted(str(run.server.run.path))
        if command := directions.resume(folder.path, folder.record(), run.server.status()):
            print(f"to resume: {command}")
        hint = f"next time, `swarm stop {place} --keep-workers` leaves those who have joined waiting for a restart"
        print(formatting.WORKERS_KEPT if run.server.has_kept_workers else hint)
