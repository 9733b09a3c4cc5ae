"""Tasks for workers of several ranks, and two ranks that serve one run after another."""

import dataclasses
import functools
import math
import multiprocessing
import os
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import nn

import swarm
from swarm.parallel.all_to_all import AllToAllReduce
from swarm.trainer import hardware
from tests import tasks
from tests.harness import PATIENCE_S


class Stack(nn.Module):
    """Tied weights, rows that do not divide, a frozen block, a part that few samples use and one that none does."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(20, 7), nn.Linear(7, 20, bias=False)
        self.head.weight = self.embedding.weight
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(7, 1), nn.Tanh(), nn.Linear(1, 7)) for _ in range(3))
        self.blocks[1].requires_grad_(False)
        self.rare, self.idle = nn.Linear(7, 7), nn.Linear(7, 7)

    def forward(self, tokens):
        stream = self.embedding(tokens)
        for block in self.blocks:
            stream = block(stream).add_(stream)  # in place, on a view
        if (is_rare := tokens[:, :1, None] < 10).any():
            stream = stream + is_rare * self.rare(stream)
        return self.head(stream.tanh())


def stack(model=Stack, loss=tasks.counted_loss, **more):
    """A third of the samples count for nothing."""
    task = tasks.tagging([5, 0, 12] * 15, loss, **more)
    task.data.tensors[0][1::3, 0] = 19  # or the rare part could get a zero gradient from a batch, and none here
    return dataclasses.replace(task, model=model)


def unseeded():
    def model():
        made = Stack()
        tasks.unseeded(made.blocks[1])
        return tasks.unseeded(made)

    return stack(model)


def troubled(fault):
    """Rank 1 meets the fault in its third pass."""
    calls = iter(range(10**9))

    def loss(model, batch):
        result, count = tasks.counted_loss(model, batch)
        if model.training and torch.distributed.is_initialized() and torch.distributed.get_rank() == 1 and count:
            if (call := next(calls)) == 2 and fault == "nan":
                result = result * math.nan
            if call >= 2 and fault == "memory" and len(batch[0]) > 2:
                raise torch.OutOfMemoryError("out of memory")
            if call == 2 and fault == "bug":
                raise ZeroDivisionError("a bug in the loss")
        return result, count

    return stack(loss=loss)


def reaching_in():
    return stack(loss=lambda model, batch: model.blocks[0][0](model.embedding(batch[0])).mean())


def without_reduce_scatter():
    """It fails unless FSDP has been given the all-to-all reduction."""

    def loss(model, batch):
        if torch.distributed.is_initialized():
            assert type(model.blocks[0]._get_fsdp_state()._fsdp_param_group._reduce_scatter_comm) is AllToAllReduce
        return tasks.counted_loss(model, batch)

    return stack(loss=loss)


def buggy():
    return troubled("bug")


def with_batch_norm():
    return tasks.regression(lambda: nn.Sequential(nn.Linear(tasks.WIDTH, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)))


def with_adafactor():
    return stack(optimizer=torch.optim.Adafactor)


def checking_copies():
    """Before each lease, every rank gets a whole copy of the model, with which it then compares the model."""
    copies = []

    def loss(model, batch):
        if copies:
            copy, model_logits = copies.pop(), model(batch[0])
            torch.testing.assert_close(model_logits, copy(batch[0]))
            return nn.functional.cross_entropy(model_logits.flatten(0, 1), batch[1].flatten()), (batch[1] >= 0).sum()
        return tasks.counted_loss(model, batch)

    return stack(loss=loss, before_lease=lambda model: copies.append(swarm.parallel.frozen_copy(Stack, model)))


def drawing(folder):
    """The model comes in eval mode, and seeds every generator. Each rank notes its mode and its draws."""

    def model():
        tasks.seed_everything()
        return Stack().eval()

    def loss(model, batch):
        if torch.is_grad_enabled():
            with open(folder / f"draws-{torch.distributed.get_rank()}.txt", "a") as file:
                print(model.training, random.random(), np.random.rand(), torch.rand(1).double().item(), file=file)
        return tasks.counted_loss(model, batch)

    return stack(model, loss)


def changing(kind):
    """Changes the frozen block from the second call on: in its own forward on rank 1 only, or before a lease."""
    calls = iter(range(10**9))

    def scale(layer, arguments):
        if layer.training and next(calls) and torch.distributed.get_rank() == 1:
            layer.weight.data.mul_(0.9)

    def model():
        made = Stack()
        if kind == "in forward":
            made.blocks[1][2].register_forward_pre_hook(scale)
        return made

    def before_lease(model):
        if kind == "before a lease" and next(calls):
            with torch.no_grad():
                model.blocks[1][2].weight.mul_(0.9)
        if kind == "unfrozen" and next(calls):
            model.blocks[1][2].weight.requires_grad_()

    return stack(model, before_lease=before_lease)


def freezing(trainable_leases):
    leases = iter(range(10**9))
    return stack(before_lease=lambda model: model.blocks[0].requires_grad_(next(leases) in trainable_leases))


def _serve(jobs, answers, rank):
    hardware.has_own_memory = lambda device: True
    while job := jobs[rank].get():
        join, make_task, environment, options = job
        os.environ.update(environment)
        try:
            answers[rank].put(swarm.Worker(join, make_task and make_task(), name="group", threads=1, **options).run())
        except swarm.UsageError as error:
            answers[rank].put(error)


class Pair:
    """Starting processes takes longer than the runs, so tests share them."""

    def __init__(self, backend):
        context = multiprocessing.get_context("spawn")
        self._jobs, self._answers = ([context.Queue() for _ in range(2)] for _ in range(2))
        serve = functools.partial(_serve, self._jobs, self._answers)
        self._thread = ThreadPoolExecutor(1)
        self._ended = self._thread.submit(swarm.parallel.spawn, serve, 2, backend)
        self.is_busy = False

    def join(self, coordinator, make_task, **options):
        self.is_busy = True
        for queue in self._jobs:
            queue.put((coordinator.join_string, make_task, {"SWARM_CACHE": os.environ["SWARM_CACHE"]}, options))

    def answers(self):
        found = [queue.get(timeout=PATIENCE_S) for queue in self._answers]
        self.is_busy = False
        return found

    def close(self):
        for queue in self._jobs:
            queue.put(None)
        self._ended.result(PATIENCE_S)
        self._thread.shutdown()
