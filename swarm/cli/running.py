"""The commands that last: train, coordinator and worker."""

import dataclasses
import os
import sys
from typing import TYPE_CHECKING, Any

from swarm.checkpoint.run_dir import RunDir
from swarm.cli import signals
from swarm.cli.settings import gather
from swarm.config import Config
from swarm.errors import UsageError
from swarm.importing import load_torch
from swarm.logs import logging_to
from swarm.monitor import words
from swarm.options import Options
from swarm.terminal import drop_unwritable_output

if TYPE_CHECKING:
    from swarm.local import LocalRun
    from swarm.parallel.group import Group


def train(workers: int, config: str | None, dry_run: bool = False, **flags: Any) -> None:
    signals.stop_with(lambda: sys.exit(0))  # nothing to save yet
    options = Options(**{each.name: flags.pop(each.name) for each in dataclasses.fields(Options) if each.name in flags})
    settings = gather(config, flags)
    load_torch()
    if dry_run:
        _estimate(settings, workers, options)
        return
    drop_unwritable_output()
    import torch

    from swarm.local import LocalRun
    from swarm.worker.hardware import pick_threads

    if _is_launched():
        raise UsageError(
            "swarm train starts its own processes: run it without torchrun, "
            "or give torchrun -m swarm.coordinator or -m swarm.worker"
        )
    options = dataclasses.replace(options, threads=pick_threads(options.threads, workers * options.ranks))
    if workers:
        torch.set_num_threads(1)  # the cores are the workers'
    _attend(LocalRun(None, settings, workers, options))


def coordinate(config: str | None, dry_run: bool = False, **flags: Any) -> None:
    signals.stop_with(lambda: sys.exit(0))
    load_torch()
    if dry_run:
        if os.environ.get("RANK", "0") == "0" or not _is_launched():
            _estimate(gather(config, flags), 0, Options())
        return
    if not _is_launched():
        train(0, config, device="cpu", **flags)
        return
    from swarm.coordinator.ranks.serving import serve
    from swarm.parallel.group import joined
    from swarm.weights.flat import CPU

    drop_unwritable_output()
    with joined(CPU) as group:
        if group.rank:
            signals.ignore()  # torchrun signals every rank, and rank 0 needs them for its checkpoint
            serve(group, lambda: gather(config, flags).task)
        else:
            _lead(group, config, flags)


def work(log_level: str, log_file: str | None, **options: Any) -> None:
    signals.stop_with(lambda: sys.exit(0))
    drop_unwritable_output()
    load_torch()
    from swarm.worker.api import Worker

    with logging_to(log_level, log_file):
        worker = Worker(**options)
        signals.stop_with(worker.stop)
        worker.run()


def _estimate(settings: Config, workers: int, options: Options) -> None:
    from swarm.estimate import estimate

    if RunDir(settings.run_dir).record_file.exists():
        print(f"with the saved settings of {settings.run_dir}, as for a resume; for a new run give --run-dir")
    with logging_to(settings.log_level):
        print(estimate(settings, workers, options))


def _lead(group: "Group", config: str | None, flags: dict[str, Any]) -> None:
    from swarm.coordinator.ranks.crew import Crew
    from swarm.local import LocalRun

    try:
        settings = gather(config, flags)
    except UsageError:
        with Crew(group):  # whose end lets the others go without a word
            raise
    _attend(LocalRun(None, settings, 0, Options(device="cpu"), group))


def _attend(run: "LocalRun") -> None:
    from swarm.monitor.progress import ProgressView

    with run:
        signals.stop_with(run.server.ask_to_stop, run.kill_workers)
        with ProgressView() as view:
            summary = run.wait(lambda: view.show(run.server.status()))
    print(words.summary(summary))
    print(f"the model is in {run.server.run.final_model}")


def _is_launched() -> bool:
    from swarm.parallel.group import is_launched

    return is_launched()
