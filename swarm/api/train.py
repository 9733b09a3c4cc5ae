"""`swarm.train`: a coordinator together with worker processes on this machine."""

import dataclasses
import multiprocessing
import numbers
import os
import pickle  # only for its error: a Task reaches our own child processes as multiprocessing sends it
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.process import BaseProcess
from typing import Any, TypeAlias

import torch

from swarm import host
from swarm.api.coordinator import split_task
from swarm.config import Config
from swarm.coordinator.server import Server
from swarm.errors import SwarmError, UsageError
from swarm.events import Summary
from swarm.limits import MAX_PROCESSES
from swarm.options import Options, flag, short_repr
from swarm.parallel.group import Group
from swarm.recipes.factory import recipe_source
from swarm.task import Task
from swarm.trainer import hardware
from swarm.trainer.worker import Worker
from swarm.worker import gpu_advice

_Process: TypeAlias = "subprocess.Popen[bytes] | BaseProcess"

_CPU_WORKERS = 2
_SHARED_GPU = 0.9  # of its memory; the rest is for the workers' CUDA contexts and the desktop
_POLL_S = 0.2
_EXIT_S = 2.0
_CONNECT_TIMEOUT_S = 10.0  # the coordinator is listening already, so if it cannot be reached it has been killed
_ORPHAN_S = 1.0  # how long workers outlive a killed coordinator: briefly, since a restart reuses their names


def train(
    task: Task | str | None = None, config: Config | None = None, workers: int | None = None, **options: Any
) -> Summary:
    """Train to the end with `workers` processes on this machine; others may join too. `options` are as for Worker.

    By default there is one worker for each GPU, or two without any.
    `task` is a name as for `--task`, a Task that can be pickled, or None for what `config` describes.
    """
    if misplaced := options.keys() & {each.name for each in dataclasses.fields(Config)}:
        raise UsageError(f"{min(misplaced)} is a setting of the run: give it to swarm.Config")
    with LocalRun(*split_task(task, config), workers, Options(**options)) as run:
        return run.wait()


class LocalRun:
    def __init__(
        self, task: Task | None, config: Config, workers: int | None, options: Options, group: Group | None = None
    ) -> None:
        """With a `group`, the coordinator is its rank 0."""
        workers = default_workers(options, config) if workers is None else workers
        if config.own_loop and workers:
            raise UsageError("with --own-loop the workers are your scripts: start the run with swarm coordinator")
        _check_worker_count(workers, options.ranks, config.max_workers)
        each_workers = _worker_options(options, workers)
        self.server = Server(recipe_source(task, workers), config, workers, group)
        self._processes: dict[str, _Process] = {}
        try:
            if workers and options.device in (None, "auto") and uses_cpu(options):
                gpu_advice.warn_if_unused()
            for number, own in enumerate(each_workers if self.server.has_work else (), 1):
                self._processes[f"local-{number}"] = self._start(task, config, f"local-{number}", own)
        except BaseException:
            self.__exit__()
            raise

    def __enter__(self) -> "LocalRun":
        return self

    def __exit__(self, *error: object) -> None:
        try:
            self.server.ask_to_stop()
            with suppress(Exception):  # `wait` has reported it, or another error is on its way up
                self.server.wait()
            deadline = time.monotonic() + _EXIT_S
            for process in self._processes.values():
                _exit_code(process, wait_s=max(0.0, deadline - time.monotonic()))
        finally:
            self.kill_workers()

    def wait(self, watch: Callable[[], None] = lambda: None) -> Summary:
        while True:
            with suppress(TimeoutError):
                return self.server.wait(_POLL_S)
            watch()
            self._check_workers()

    def kill_workers(self) -> None:
        for process in self._processes.values():
            process.kill()
            _exit_code(process, wait_s=_EXIT_S)

    def _start(self, task: Task | None, config: Config, name: str, options: Options) -> _Process:
        # A path, since any user can read a command line. It holds the owner's key, which cannot be revoked.
        join = os.path.abspath(self.server.run.control_file)
        arguments = {"name": name, "connect": str(self.server.endpoint.local), "reconnect_timeout": _ORPHAN_S}
        arguments |= {"connect_timeout": _CONNECT_TIMEOUT_S}
        if task is None:
            arguments |= {"task": config.task, "log_level": "error" if config.log_level == "error" else "warning"}
            flags = [f"{flag(key)}={value}" for key, value in arguments.items() if value is not None]
            return _start_python("-m", "swarm.worker", join, *flags, *options.flags())
        keywords = arguments | dataclasses.asdict(options)
        process = multiprocessing.get_context("spawn").Process(target=_run_worker, args=(join, task, keywords))
        try:
            process.start()
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise UsageError(
                f"this Task cannot be sent to a worker process ({error}): "
                "build it from top-level functions, or give its name, as in 'my_task.py:task'"
            ) from None
        return process

    def _check_workers(self) -> None:
        """A run whose workers have left waits for new ones. Fail instead if the local workers are unable to run."""
        codes = {name: _exit_code(process) for name, process in self._processes.items()}
        ended = {name: code for name, code in codes.items() if code is not None}
        if not ended or (status := self.server.status()).state != "waiting":
            return
        alone = all(worker.state == "dead" for worker in status.workers)
        if not self.server.has_begun or (alone and all(code and code > 0 for code in codes.values())):
            name, code = next(iter(ended.items()))
            error = UsageError if code == UsageError.exit_status else SwarmError
            self.server.ask_to_stop(failure=(failure := f"worker {name} exited with status {code}"))
            raise error(f"{failure}; see above for why")


def _check_worker_count(workers: int, ranks: int, max_workers: int | None) -> None:
    if not isinstance(workers, numbers.Integral):
        raise UsageError(f"--workers cannot be {short_repr(workers)}: it must be a whole number")
    count = int(workers)
    if count < 0 or count > (max_workers or count):
        raise UsageError(f"--workers cannot be {short_repr(count)}: it must be from 0 to --max-workers")
    asked = f"--workers {short_repr(count)}" + (f" with {ranks} ranks each" if ranks > 1 else "")
    way_out = "give about one worker for each GPU or each few cores, and run `swarm worker` on other machines"
    if count * ranks > MAX_PROCESSES:
        raise UsageError(f"{asked} is past the limit of {MAX_PROCESSES:,} processes on one machine: {way_out}")
    host.require_memory(asked, way_out, host.PROCESS_BYTES, count * ranks * host.PROCESS_BYTES)


def _start_python(*arguments: str) -> subprocess.Popen[bytes]:
    """Start it in its own process group, so that Ctrl-C reaches only the coordinator, which then ends the run."""
    # It imports from the working directory only if this Python does. Inside a clone, workers would otherwise run the
    # clone's source, which has no C codec, instead of the installed swarm.
    safe_path = [] if os.path.abspath(sys.path[0]) == os.getcwd() else ["-P"]
    command = [sys.executable, *safe_path, *arguments]
    if sys.platform == "win32":
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, creationflags=subprocess.CREATE_NEW_PROCESS_GROUP)
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)


def default_workers(options: Options, config: Config) -> int:
    """One for each GPU, since two on the same one only take turns. Two on a CPU, or if the run waits for that many."""
    if not (gpus := len(_gpus(options.device))):
        return _CPU_WORKERS
    return max(min(gpus, config.max_workers or gpus), min(_CPU_WORKERS, config.min_workers))


def uses_cpu(options: Options) -> bool:
    return not _gpus(options.device)


def _gpus(wanted: str | None) -> list[str]:
    """The values of `--device` that workers take turns to get, or none if they train on the CPU."""
    if wanted in (None, "auto", "cuda") and (count := hardware.cuda_gpus()):
        return [f"cuda:{number}" for number in range(1 if wanted == "cuda" else count)]
    if wanted in (None, "auto"):
        return ["mps"] if torch.backends.mps.is_available() else []
    return [] if str(wanted).strip().startswith("cpu") else [str(wanted)]


def _worker_options(options: Options, workers: int) -> list[Options]:
    """Workers that share a GPU get equal parts of its memory, or the first would fill it."""
    names = _gpus(options.device)
    # A GPU that is known to be there is not tried, since that would take some hundred MB of its memory for good.
    if not names or not {*names} <= {*_gpus(None)}:
        names = [",".join(map(str, hardware.pick_devices(options.device)))]
    devices = [names[number % len(names)] for number in range(workers)]
    threads = hardware.pick_threads(options.threads, workers * options.ranks)
    made = [dataclasses.replace(options, device=device, threads=threads) for device in devices]
    return [
        dataclasses.replace(own, memory_fraction=_SHARED_GPU / sharing)
        if (sharing := devices.count(device)) > 1 and _gpus(device) and not options.memory_fraction
        else own
        for device, own in zip(devices, made, strict=True)
    ]


def _exit_code(process: _Process, wait_s: float = 0.0) -> int | None:
    if isinstance(process, BaseProcess):
        process.join(wait_s)
        return process.exitcode
    with suppress(subprocess.TimeoutExpired):
        return process.wait(wait_s)
    return None


def _run_worker(join: str, task: Task, options: dict[str, Any]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    worker = Worker(join, task, **options)
    signal.signal(signal.SIGTERM, lambda *_: worker.stop())
    try:
        worker.run()
    except SwarmError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
