"""`swarm.Coordinator`: the public handle on a coordinator's server, or on one of its other ranks."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

from swarm.config import Config, explicit_settings
from swarm.coordinator.server import Server
from swarm.coordinator.sharded import serve
from swarm.errors import SwarmError, UsageError, refuse_key
from swarm.events import Status, Summary
from swarm.optim.inner import OptimizerFactory
from swarm.parallel.group import Group, explaining_lost_ranks, is_multi_rank, open_group
from swarm.recipes.factory import recipe_source
from swarm.recipes.forward import seeded_model
from swarm.recipes.inherit import inherit
from swarm.recipes.optimizers import optimizer_factory
from swarm.sync.flat import CPU
from swarm.task import Task, load_task


class Coordinator:
    """Holds the model and merges the updates of workers. It runs in the background as soon as it is constructed.

    `task` is a Task, its name as for `--task`, or None for what `config` describes. Leaving a `with` block stops the
    run if it has not finished.

    With `sharded`, every rank of torchrun or of the process group constructs one, and the optimizer's state is sharded
    over them. Rank 0 serves the workers. On other ranks, `wait`, `stop` and leaving the block wait for the run's end.
    """

    def __init__(self, task: Task | str | None = None, config: Config | None = None, *, sharded: bool = False) -> None:
        task, config = split_task(task, config)
        self._failure_raised = False
        with ExitStack() as process_group:
            group = process_group.enter_context(open_group(CPU)) if sharded and is_multi_rank() else None
            self.rank = group.rank if group else 0
            if group and self.rank:
                self._backend: Server | _OtherRank = _OtherRank(group, task or config.task)
            else:
                self._backend = Server(recipe_source(task), config, group=group)
            self._process_group = process_group.pop_all()

    @property
    def _server(self) -> Server:
        if isinstance(self._backend, _OtherRank):
            raise UsageError(f"this is rank {self.rank}, which can only wait: the coordinator is on rank 0")
        return self._backend

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        reported = self._failure_raised or error is not None
        try:
            self.stop()
        except Exception:
            if not reported:
                raise

    @property
    def join_string(self) -> str:
        """The address and key with which a worker joins. Keep it secret."""
        return self._server.endpoint.join.reveal()

    def on(
        self, event: Literal["join", "leave", "commit", "checkpoint", "validation"], callback: Callable[[Any], object]
    ) -> None:
        """Call `callback` with each such event from now on: in order, on one thread, and without delaying training."""
        self._server.listeners.add(event, callback)

    def wait_for_workers(self, count: int | None = None, *, timeout: float | None = None) -> None:
        """Block until `count` workers (by default `min_workers`) are ready, or the run is over. Raises TimeoutError."""
        self._server.wait_for_workers(self._server.config.min_workers if count is None else count, timeout)

    def pause(self) -> None:
        """Stop updating the model until `resume`. Workers stay connected, and lose no work."""
        self._server.set_paused(True)

    def resume(self) -> None:
        self._server.set_paused(False)

    def save(self, path: str | os.PathLike[str] | None = None) -> Path:
        """Write a checkpoint, into the run directory or as the directory `path`, and return its path."""
        refuse_key(path and os.fspath(path), "the checkpoint's path")
        return self._server.save(path).result()

    def kick(self, name: str) -> None:
        """Disconnect the worker of this name."""
        self._server.kick(name)

    def invite(self, name: str) -> str:
        """A join string with a key of its own, for one person. The same name gets the same key until it is revoked."""
        return self._server.invite(name).reveal()

    def revoke(self, name: str) -> None:
        """Drop the workers of this invitation, and refuse its key for good. "join.txt" replaces the shared key."""
        self._server.revoke(name)

    def status(self) -> Status:
        return self._server.status()

    def wait(self, timeout: float | None = None) -> Summary:
        """Block until the run is over and every callback has returned. Raises the run's error, or TimeoutError."""
        try:
            summary = self._backend.wait(timeout)
        except TimeoutError:
            raise
        except Exception:
            self._failure_raised = True
            self._process_group.close()
            raise
        self._process_group.close()
        return summary

    def stop(self, *, keep_workers: bool = False) -> Summary:
        """End the run now, with a checkpoint from which it resumes. With `keep_workers`, they wait for that."""
        if not self.rank:
            self._server.ask_to_stop(keep_workers)
        return self.wait()


def split_task(task: Task | str | None, config: Config | None) -> tuple[Task | None, Config]:
    """Move a task that is given by name into the config, so that it is stored. A resume adds the saved settings."""
    if not isinstance(task, Task | str | None) or not isinstance(config, Config | None):
        raise UsageError("give a swarm.Task, its name or None first, and then a swarm.Config")
    given = explicit_settings(config or Config())
    if isinstance(task, Task):  # it replaces a task that the run has saved by name
        return task, inherit({"task": None} | given)
    return None, inherit(given if task is None else given | {"task": task})


def serve_rank(group: Group, find_task: Callable[[], Task | str | None]) -> Summary | None:
    """Run a sharded coordinator's rank other than 0. `find_task` is called only if the Task has an optimizer."""

    def task_optimizer() -> OptimizerFactory:
        task = load_task(found) if isinstance(found := find_task(), str) else found
        # Task.optimizer_for needs a model for its names and shapes, which no seed changes.
        if task is None or (factory := optimizer_factory(task, partial(seeded_model, task, seed=0))) is None:
            raise UsageError(f"rank {group.rank} needs the run's Task.optimizer: give the same --task on each node")
        return factory

    with explaining_lost_ranks():
        return serve(group, task_optimizer)


class _OtherRank:
    """`serve_rank` in the background, since constructing a Coordinator must return at once on every rank."""

    def __init__(self, group: Group, task: Task | str | None) -> None:
        self._outcome: Future[Summary | None] = Future()
        threading.Thread(target=self._run, args=(group, task), name="swarm-rank", daemon=True).start()

    def wait(self, timeout: float | None) -> Summary:
        if not wait([self._outcome], timeout).done:
            raise TimeoutError(f"the run is still going after {timeout:g} s")
        if (summary := self._outcome.result()) is None:
            raise SwarmError("the run failed; rank 0 has the reason")
        return summary

    def _run(self, group: Group, task: Task | str | None) -> None:
        try:
            self._outcome.set_result(serve_rank(group, lambda: task))
        except BaseException as error:
            self._outcome.set_exception(error)
