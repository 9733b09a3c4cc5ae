"""Small tasks. Worker processes load them with `--task tests.tasks:NAME`."""

import os
import random
import secrets
import time

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import swarm

WIDTH = 16


def seed_everything(seed=0):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def regression_data(count, seed):
    inputs = torch.randn(count, WIDTH, generator=torch.Generator().manual_seed(seed))
    truth = torch.randn(WIDTH, generator=torch.Generator().manual_seed(0)) / 4
    return torch.utils.data.TensorDataset(inputs, inputs @ truth)


def mlp(hidden=32):
    return nn.Sequential(nn.Linear(WIDTH, hidden), nn.Tanh(), nn.Linear(hidden, 1))


def squared_error(model, batch):
    inputs, targets = batch
    time.sleep(float(os.environ.get("SAMPLE_SECONDS", 0)) * len(inputs))  # stands for a slower machine
    return functional.mse_loss(model(inputs).float().flatten(), targets)


def regression(model=mlp, loss=squared_error, **more):
    return swarm.Task(model=model, data=regression_data(512, 1), loss=loss, validation=regression_data(128, 2), **more)


def wider():
    return regression(lambda: mlp(hidden=48))


def unseeded(model):
    """One weight differs in every process, so that a worker must download the run's."""
    next(model.parameters()).data.view(-1)[0] = secrets.SystemRandom().random()
    return model


def large():
    """20 MB of weights."""
    return regression(lambda: unseeded(mlp(hidden=280_000)))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.mix, self.head = nn.Embedding(20, 8), nn.Linear(8, 8), nn.Linear(8, 20, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.mix(self.embedding(tokens)).tanh())


def counted_loss(model, batch):
    tokens, targets = batch
    time.sleep(float(os.environ.get("SAMPLE_SECONDS", 0)) * len(tokens))
    return functional.cross_entropy(model(tokens).flatten(0, 1), targets.flatten()), (targets >= 0).sum()


def tagging(counts=None, loss=counted_loss, **more):
    """Tied weights, and samples that count for different numbers of tokens, down to none."""
    chance = torch.Generator().manual_seed(3)
    counts = torch.randint(0, 13, (50,), generator=chance) if counts is None else torch.tensor(counts)
    tokens = torch.randint(20, (len(counts), int(counts.max())), generator=chance)
    targets = ((tokens * 7 + 1) % 20).masked_fill(torch.arange(tokens.shape[1]) >= counts[:, None], -100)
    data = torch.utils.data.TensorDataset(tokens, targets)
    return swarm.Task(model=Tagger, data=data, loss=loss, validation=data, **more)


def always_nan():
    return regression(loss=lambda model, batch: squared_error(model, batch) * float("nan"))


def nan_from_step_five():
    calls = iter(range(10**9))
    return regression(loss=lambda *given: squared_error(*given) * (1.0 if next(calls) < 5 else float("nan")))


def announcing():
    passes = iter(range(1, 10**9))

    def loss(model, batch):
        if model.training:
            print("pass", next(passes), flush=True)
        return squared_error(model, batch)

    return regression(loss=loss)
