"""A worker of several ranks, with DDP or FSDP. Only rank 0 has a sync client, and it commands the others.

The client changes a whole model on rank 0, while each rank trains its own copy or shard of it. Weights move between the
two only when the other side needs them, which is at most twice a round in each direction.
"""

import dataclasses
import signal
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Literal, get_args

import torch
from msgspec import Struct
from torch import Tensor

from swarm.bus.messages import Lease, Payload, Plan, Scored, Validate
from swarm.errors import ModelChangedError, NonFiniteError, SwarmError, UsageError
from swarm.host import torchrun
from swarm.options import Options
from swarm.parallel import launch, states
from swarm.parallel.group import Group, RankCommands, backend_for, in_process_group, is_multi_rank, open_group
from swarm.sync.flat import CPU, FlatModel
from swarm.task import Task, load_task
from swarm.trainer import hardware, loader
from swarm.trainer.build import PlannedTask
from swarm.trainer.local_steps import LocalTrainer
from swarm.trainer.memory_options import explaining_a_full_gpu
from swarm.trainer.micro_batches import GroupMicroBatchRunner
from swarm.worker.weights import LeaseSummary, LocalModel, Part


class Build(Struct, tag=True):
    plan: Plan
    options: Options  # rank 0's, since many of them must be the same on every rank
    name: str


class Retune(Struct, tag=True):
    plan: Plan


class Advance(Struct, tag=True):
    lease: Lease
    payload: bytes  # only with the lease's first sample
    start: int
    stale: tuple[Part, ...]  # to be fetched from rank 0 first
    next_lease: Lease | None


class ScoreBatch(Struct, tag=True):
    request: Validate
    payload: bytes  # only with the request's first sample
    start: int
    stale: tuple[Part, ...]


class Do(Struct, tag=True):
    what: Literal["gather_weights", "finish_lease", "start_afresh", "stop"]


Command = Build | Retune | Advance | ScoreBatch | Do


class WorkerRanks(LocalModel):
    """Stands in for a LocalTrainer on rank 0: it sends each call to all ranks, and they run it together."""

    def __init__(
        self, planned: PlannedTask, device: torch.device, options: Options, name: str, commands: RankCommands[Command]
    ) -> None:
        with commands.running(Build(planned.plan, options, name)):
            self._rank, whole = _build_rank(planned, device, options, name, commands.group)
        super().__init__(whole, options.offload, options.quantize)
        self._commands, self.runner = commands, self._rank.trainer.runner
        self._stale: set[Part] = set(get_args(Part))  # on the ranks, whose seed may have given them other weights
        self._are_ahead = False  # whether the ranks have taken steps that the whole model lacks

    def train(self, lease: Lease, payload: Payload, start: int, next_lease: Lease | None = None) -> int:
        command = Advance(lease, b"" if start else bytes(payload), start, tuple(sorted(self._stale)), next_lease)
        self._stale, self._are_ahead = set(), self._rank.trainer.has_optimizer
        with self._commands.running(command):
            return self._rank.advance(command)

    def score(self, request: Validate, payload: Payload, start: int) -> tuple[int, Scored | None]:
        command = ScoreBatch(request, bytes(payload) * (start == request.start), start, tuple(sorted(self._stale)))
        self._stale = set()
        with self._commands.running(command):
            return self._rank.score(command)

    def finish_lease(self) -> LeaseSummary:
        with self._commands.running(Do("finish_lease")):
            summary = self._rank.finish_lease()
        if summary.gradient is None:  # then the weights are what is sent
            self._give_weights_to_client()
        return summary

    def start_afresh(self) -> None:
        with self._commands.running(Do("start_afresh")):
            self._rank.trainer.start_afresh()

    @contextmanager
    def applying_commit(self) -> Iterator[None]:
        with self.runner.profile.phase("commit"):
            self._give_weights_to_client()
            yield

    def note_replaced(self, part: Part) -> None:
        self._stale.add(part)
        self._are_ahead &= part != "weights"

    def suits(self, plan: Plan) -> bool:
        return self._rank.trainer.suits(plan)

    def retune(self, plan: Plan) -> None:
        with self._commands.running(Retune(plan)):
            self._rank.trainer.retune(plan)

    def micro_batch(self) -> int | None:
        return self.runner.micro_batch

    def _give_weights_to_client(self) -> None:
        if self._are_ahead:
            with self._commands.running(Do("gather_weights")):
                self._rank.gather_weights()
        self.note_replaced("weights")  # as the client is about to change them


def serve(
    task: Task | None, samples: loader.SampleLoader | None, device: torch.device, commands: RankCommands[Command]
) -> None:
    """The whole life of a rank other than 0."""
    rank: Rank | None = None
    while (command := commands.receive()) != Do("stop"):
        with suppress(NonFiniteError):  # rank 0 gets it too, and drops the lease
            match command:
                case Build(plan, options, name):
                    rank = None  # first, since two models may not fit in memory
                    options = dataclasses.replace(options, profile=False)
                    rank = _build_rank(PlannedTask(task, plan, samples), device, options, name, commands.group)[0]
                    states.seed_randomly()
                case Retune(plan) if rank:
                    rank.trainer.retune(plan)
                case Advance() if rank:
                    rank.advance(command)
                case ScoreBatch() if rank:
                    rank.score(command)
                case Do("start_afresh") if rank:
                    rank.trainer.start_afresh()
                case Do(what):
                    getattr(rank, what)()


class Rank:
    """One rank's part in each command. As it stands this is DDP, where rank 0's copy is the client's whole model."""

    def __init__(self, trainer: LocalTrainer, group: Group) -> None:
        self.trainer, self._group = trainer, group

    def advance(self, command: Advance) -> int:
        self._refresh(command.stale)
        return self.trainer.train(command.lease, command.payload, command.start, command.next_lease)

    def score(self, command: ScoreBatch) -> tuple[int, Scored | None]:
        """Rank 0's result counts. Only under FSDP must the other ranks run the batch too."""
        self._refresh(command.stale)
        if self._group.rank and self.trainer.runner.options.parallel != "fsdp":
            return command.start, None
        return self.trainer.score(command.request, command.payload, command.start)

    def _refresh(self, stale: tuple[Part, ...]) -> None:
        model = self.trainer.model
        with self.trainer.runner.profile.phase("group"), torch.no_grad():
            for part in stale:
                if part == "weights":
                    self._distribute_weights()
                    model.push()
                elif part == "frozen":
                    self._distribute_frozen()
                    self._broadcast(model.initial)
                else:
                    self._broadcast(model.buffers())
                self.trainer.note_replaced(part)

    def finish_lease(self) -> LeaseSummary:
        """If any rank's model was changed, all ranks fail with the message of the first such rank."""
        summary = self.trainer.summary()
        if summary.gradient is not None:
            self._group.all_gather(float(summary.gradient[:1].sum()))  # fails if a dead rank cut the reduction short
            summary = summary._replace(gradient=self._whole_gradient(summary.gradient))
        found = (self.trainer.find_unsynced_change() or "").encode()
        sizes = self._group.all_gather(len(found))[:, 0]
        if sizes.any():
            first = int(sizes.nonzero()[0][0])
            own = list(found) if first == self._group.rank else [0] * int(sizes[first])
            raise ModelChangedError(bytes(self._group.sum(torch.tensor(own)).tolist()).decode())
        return summary

    def gather_weights(self) -> None:
        """Bring the whole model up to date with the ranks' steps."""

    def _whole_gradient(self, own: Tensor) -> Tensor:
        return own

    def _distribute_weights(self) -> None:
        self._group.broadcast(self.trainer.model.weights)

    def _distribute_frozen(self) -> None:
        self._broadcast(self.trainer.model.frozen)

    def _broadcast(self, tensors: Mapping[str, Tensor]) -> None:
        for tensor in tensors.values():
            tensor.copy_(self._group.broadcast(tensor.detach().contiguous()))


def _build_rank(
    planned: PlannedTask, device: torch.device, options: Options, name: str, group: Group
) -> tuple[Rank, FlatModel]:
    """This process's rank, and the whole model."""
    task, whole = planned.build(CPU if options.parallel == "fsdp" else device, options)
    seed = planned.plan.seed
    if options.parallel == "ddp":
        return Rank(planned.trainer(GroupMicroBatchRunner(task, whole, options, name, seed, group)), group), whole
    from swarm.trainer import fsdp  # FSDP takes a second to import

    if planned.trainer_class.has_optimizer:
        fsdp.check_optimizer(task, whole, planned.plan.optimization)
    model = fsdp.ShardedModel(whole, group, device, options.reduce)
    trainer = planned.trainer(fsdp.FsdpMicroBatchRunner(task, model, options, name, seed, group))
    trainer.watch.watch_fsdp_units(model.root, group.rank)
    return fsdp.FsdpRank(trainer, group, None if group.rank else whole), whole


def own_devices(wanted: str | None) -> list[torch.device]:
    """This process's device first, and then those of the ranks that it is to start."""
    if not is_multi_rank():
        return hardware.pick_devices(wanted)
    if not in_process_group():
        hardware.check_groups_work()
    index = int(torchrun().local_rank or (torch.distributed.get_rank() if in_process_group() else 0))
    if wanted == "cuda" or (wanted in (None, "auto") and torch.cuda.is_available()):
        return [hardware.pick_device(f"cuda:{index}")]
    names = ["cpu"] if wanted in (None, "auto") else str(wanted).split(",")
    if 1 < len(names) <= index:
        raise UsageError(f"--device {wanted} names no device for rank {index} of this machine")
    return [hardware.rank_device(hardware.pick_device(names[index if len(names) > 1 else 0].strip()))]


@contextmanager
def started(
    task: Task | str | None, devices: list[torch.device], threads: int, loader_workers: int
) -> Iterator[RankCommands[Command] | None]:
    """Join torchrun's ranks, or start one for each further device. Yields None for a worker of one process."""
    if len(devices) == 1 and not is_multi_rank():
        yield None
        return
    others = partial(_run_rank, task, devices, threads, loader_workers)
    starting = launch.as_rank_zero(others, len(devices), backend_for(devices[0])) if devices[1:] else nullcontext()
    with starting, open_group(devices[0]) as group:
        commands: RankCommands[Command] = RankCommands(group, Command, shared_errors=(NonFiniteError,))
        try:
            yield commands
        finally:
            if group.rank == 0:
                with suppress(SwarmError), commands.running(Do("stop")):  # if a rank is gone, the others will notice
                    pass


def _run_rank(
    task: Task | str | None, devices: list[torch.device], threads: int, loader_workers: int, rank: int
) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # rank 0 needs this rank for its last contribution, and then stops it
    own = load_task(task) if isinstance(task, str) else task
    with (
        loader.started(own, task if isinstance(task, str) else None, loader_workers) as samples,
        open_group(devices[rank]) as group,
        hardware.compute_threads(threads),
        explaining_a_full_gpu(devices[rank], "in a group of ranks"),
    ):
        serve(own, samples, devices[rank], RankCommands(group, Command, shared_errors=(NonFiniteError,)))
