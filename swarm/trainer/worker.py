"""`swarm.Worker`: swarm's own training loop, on the sync client. `_train` and `_do` are the worker's round."""

import os
import secrets
import time
from contextlib import nullcontext
from typing import Any

from swarm.bus import messages as m
from swarm.bus.address import Address
from swarm.bus.dealer import CONNECT_TIMEOUT_S, DialTimeouts
from swarm.bus.keys import JoinString, find_join_string
from swarm.bus.messages import Plan
from swarm.errors import NonFiniteError
from swarm.options import Options, check_above_zero
from swarm.parallel import states
from swarm.parallel.group import RankCommands, explaining_lost_ranks
from swarm.task import Task, load_task
from swarm.trainer import hardware, loader, ranks
from swarm.trainer.build import PlannedTask
from swarm.trainer.local_steps import LocalTrainer, RedoLeaseError
from swarm.trainer.memory_options import explaining_a_full_gpu
from swarm.trainer.micro_batches import MicroBatchRunner
from swarm.trainer.ranks import WorkerRanks
from swarm.worker import gpu_advice
from swarm.worker.client import SyncClient
from swarm.worker.identity import describe_hardware, worker_name
from swarm.worker.state_machine import Encode, Score, Train

_LEAVE_S = 20.0  # to send the last contribution; spot machines give 30 s of notice or more
_WAKE_S = 0.1


class Worker:
    """Trains for a coordinator.

    join:            the join string, or a file that holds it (waited for); by default $SWARM_JOIN.
    task:            the run's Task or its name. Built-in tasks need none.
    name:            by default the host's, with a random suffix.
    connect:         HOST:PORT to dial in place of the join string's, for tunnels.
    connect_timeout, reconnect_timeout: seconds to keep dialling at first, and after losing the coordinator.
    options:         as the flags of `swarm worker`: device, threads, loader_workers, micro_batch and so on.

    Under torchrun, or in any other process group, every rank makes one and runs it, and together they are one worker.
    """

    def __init__(
        self,
        join: str | os.PathLike[str] | None = None,
        task: Task | str | None = None,
        *,
        name: str | None = None,
        connect: str | None = None,
        connect_timeout: float = CONNECT_TIMEOUT_S,
        reconnect_timeout: float = 3600.0,
        **options: Any,
    ) -> None:
        self._options = Options(**options)
        check_above_zero(connect_timeout=connect_timeout, reconnect_timeout=reconnect_timeout)
        self.name = worker_name(name)
        self._join = join
        self._connect = None if connect is None else Address.parse(connect)
        self._timeouts = DialTimeouts(connect_timeout, reconnect_timeout)
        self._task = load_task(task) if isinstance(task, str) else task
        self._task_name = task if isinstance(task, str) else None
        self._devices = ranks.own_devices(self._options.device)
        self._device, self._threads = self._devices[0], hardware.pick_threads(self._options.threads, len(self._devices))
        self._commands: RankCommands[ranks.Command] | None = None  # if this worker has several ranks
        self._loader: loader.SampleLoader | None = None
        self._leave_by: float | None = None

    def run(self) -> None:
        """Train until the run is over or `stop` is called. Raises SwarmError if it is refused or the run fails."""
        task, loader_workers = self._task_name or self._task, self._options.loader_workers
        with (
            loader.started(self._task, self._task_name, loader_workers) as self._loader,
            ranks.started(task, self._devices, self._threads, loader_workers) as self._commands,
            hardware.compute_threads(self._threads),
            explaining_a_full_gpu(self._device, "in a group of ranks"),  # rank 0 explains it sooner, to the coordinator
        ):
            if self._commands and self._commands.group.rank:
                ranks.serve(self._task, self._loader, self._device, self._commands)
            elif join_string := find_join_string(self._join, wait=self._keep_waiting):
                self._join_and_train(join_string.via(self._connect))

    def stop(self) -> None:
        """Send the work that is finished, and leave. Safe from any thread, and from a signal handler."""
        self._leave_by = self._leave_by or time.monotonic() + _LEAVE_S

    def _join_and_train(self, join_string: JoinString) -> None:
        if self._options.device in (None, "auto") and self._device.type == "cpu":
            gpu_advice.warn_if_unused()
        size = self._commands.group.size if self._commands else 1
        hello = m.Hello(self.name, secrets.randbits(63), describe_hardware(self._device, self._threads, size))
        self._client = SyncClient(join_string, self._timeouts, self._build, hello, keep_waiting=self._keep_waiting)
        with self._client as client, explaining_lost_ranks() if self._commands else nullcontext():
            try:
                with explaining_a_full_gpu(self._device, "for the model and its state"):
                    self._train(client)
            finally:
                if client.local:
                    client.local.runner.profile.report()

    def _train(self, client: SyncClient[LocalTrainer | WorkerRanks]) -> None:
        """Commits are applied between steps, so in delta mode training goes on while a contribution is under way."""
        is_busy = False
        while not client.has_ended:
            if self._commands:
                self._commands.keep_alive()
            if self._leave_by is not None:
                client.leave()
                if client.has_ended or time.monotonic() > self._leave_by:
                    return
            # First whatever has arrived: commits, leases, verdicts, a snapshot. Work starts only when nothing waits.
            is_busy = client.receive(wait_s=0 if is_busy else _WAKE_S)
            if not is_busy and (work := client.next_work()):
                self._do(work, client)
                is_busy = True

    def _do(self, work: Train | Encode | Score, client: SyncClient[LocalTrainer | WorkerRanks]) -> None:
        trainer = client.local
        assert trainer is not None
        if isinstance(work, Score):  # one batch of a validation, for which the client has put the replica in the model
            client.batch_scored(*trainer.score(*work))
            return
        try:
            if isinstance(work, Train):  # the lease's next local step, or in gradient mode its next micro-batch
                next_lease = next(iter(client.leases[1:]), None)
                client.step_done(work, trainer.train(work.lease, work.payload, work.start, next_lease))
            else:  # the lease is finished, or its time is up
                with trainer.runner.profile.phase("encode"):
                    client.contribute(work, trainer.finish_lease())
        except NonFiniteError as error:
            trainer.start_afresh()
            client.drop_lease(str(error))
            return
        except RedoLeaseError:
            pass
        else:
            return
        # Only out here is the failed step's memory free, since the exception held its tensors.
        assert isinstance(trainer, LocalTrainer)
        trainer.make_room_for_step()
        client.drop_lease(None)

    def _build(self, plan: Plan) -> LocalTrainer | WorkerRanks:
        planned = PlannedTask(self._task, plan, self._loader)
        options = planned.fit(self._options, self._device, is_group=self._commands is not None)
        planned.find_base(self._device, options, self._client.downloads)
        trainer: LocalTrainer | WorkerRanks
        if self._commands:
            trainer = WorkerRanks(planned, self._device, options, self.name, self._commands)
        else:
            task, model = planned.build(self._device, options, self._client.downloads)
            trainer = planned.trainer(MicroBatchRunner(task, model, options, self.name, plan.seed))
        states.seed_randomly()
        return trainer

    def _keep_waiting(self) -> bool:
        """Whether to go on waiting for the file that holds the join string, or for a download."""
        if self._commands:
            self._commands.keep_alive()
        return self._leave_by is None
