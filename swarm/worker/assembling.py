"""From a run's plan to a worker's team: the task is checked, the model built, and each rank given its part."""

import dataclasses
from contextlib import suppress

import torch

from swarm.bus.plan import Manifest, Plan
from swarm.codec import CodecSpec
from swarm.errors import NonFiniteError, UsageError
from swarm.options import Options
from swarm.parallel import generators
from swarm.parallel.group import Group
from swarm.task import Task
from swarm.tasks import fingerprint, text
from swarm.weights.flat import CPU, FlatModel
from swarm.worker import fitting
from swarm.worker.backward import Backward
from swarm.worker.group_backward import GroupBackward
from swarm.worker.learners import LEARNERS
from swarm.worker.orders import Build, Do, Orders, Train
from swarm.worker.teams import CopyRank, GroupTeam, Rank, Team


def lead(
    given: Task | None, plan: Plan, device: torch.device, options: Options, name: str, orders: Orders | None
) -> tuple[Team, FlatModel]:
    """The team, and the whole model for its trainer. Without `orders`, this process is all of the team."""
    task = _task_for(given, plan)
    is_exact = all(CodecSpec.parse(spec).exact for spec in (plan.up_codec, plan.down_codec))
    options = fitting.fit_options(options, task, plan.recipe, plan.mode, is_exact, device, is_group=orders is not None)
    if orders is None:
        task, model = _build(task, plan, device, options)
        return Team(LEARNERS[plan.mode](plan, Backward(task, model, options, name, plan.seed))), model
    with orders.giving(order := Build(plan, options, name)):
        rank, model = _rank(task, order, device, orders.group)
    return GroupTeam(rank, orders, has_steps=plan.mode == "delta"), model


def follow(given: Task | None, device: torch.device, orders: Orders) -> None:
    """All that another rank than 0 does. It goes by rank 0's options, since many must be the same on every rank."""
    rank: Rank | None = None
    for order in orders:
        with suppress(NonFiniteError):  # rank 0 has it too, and deals with it
            match order:
                case Build():
                    rank = None
                    order.options = dataclasses.replace(order.options, profile=False)
                    rank = _rank(_task_for(given, order.plan), order, device, orders.group)[0]
                    generators.seed_apart()
                case Train() if rank:
                    rank.train(order)
                case Do(what):
                    getattr(rank, what)()


def _rank(task: Task, order: Build, device: torch.device, group: Group) -> tuple[Rank, FlatModel]:
    plan, options, learner = order.plan, order.options, LEARNERS[order.plan.mode]
    task, whole = _build(task, plan, CPU if options.parallel == "fsdp" else device, options)
    if options.parallel == "ddp":
        backward = GroupBackward(task, whole, options, order.name, plan.seed, group)
        return CopyRank(learner(plan, backward), group, whole), whole
    from swarm.worker import sharded_model, sharded_rank  # FSDP takes a second to import

    if plan.mode == "delta":
        sharded_rank.check_optimizer(task, whole.parameters)
    model = sharded_model.ShardedModel(whole, group, device)
    backward = sharded_rank.ShardedBackward(task, model, options, order.name, plan.seed, group)
    rank = sharded_rank.ShardedRank(learner(plan, backward), group, None if group.rank else whole)
    rank.learner.watch.follow_gathered(model.root, group.rank)
    return rank, whole


def _task_for(given: Task | None, plan: Plan) -> Task:
    if given and plan.recipe:
        raise UsageError("this run trains the built-in task: start the worker without --task")
    if plan.recipe:
        return text.text_task(plan.recipe)
    if given is None:
        raise UsageError("this run trains a Task of its own: start the worker with the coordinator's --task")
    return given


def _build(task: Task, plan: Plan, device: torch.device, options: Options) -> tuple[Task, FlatModel]:
    task, model = fitting.build_model(task, plan.recipe, plan.seed, device, options)
    manifest = Manifest(model.specs(), plan.manifest.samples if plan.recipe else len(task.data))
    difference = manifest.difference(plan.manifest)
    if difference and plan.recipe:
        raise UsageError(f"this worker builds another model: {difference}; install the coordinator's versions")
    if not difference and plan.fingerprint:
        difference = fingerprint.difference(task, model, plan.fingerprint, with_optimizer=plan.mode == "delta")
    if difference:
        raise UsageError(
            f"this worker's task is not the run's: {difference}; start it with the same --task, "
            "and seed any data that it draws or splits at random"
        )
    return task, model
