"""Tasks, states and placements for the tests of sharding."""

import dataclasses
from itertools import pairwise

import torch
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset, default_collate

import swarm
from swarm.optim import schedule
from swarm.optim.inner import StepArgs
from swarm.optim.lbfgs import Lbfgs
from swarm.optim.outer import NesterovMomentum
from swarm.optim.placement import Placement, PlacementPiece
from swarm.optim.shards import OptimizerSpec, StateTree
from swarm.storage import tensors
from tests import tasks

SAMPLES = 48
LBFGS = {"optimizer": "lbfgs", "mode": "gradient", "batch_size": SAMPLES, "lr": None, "lbfgs_history": 4}
# Of `Awkward`, for two ranks: columns, and rows that are not neighbours.
BY_HAND = """
pieces = [
    { tensor = "first.weight", rank = 0, axis = 1, stop = 5, shape = [7, 16] },
    { tensor = "first.weight", rank = 1, axis = 1, start = 5 },
    { tensor = "first.bias", rank = 0, axis = 0, stop = 2 },
    { tensor = "first.bias", rank = 1, axis = 0, start = 2, stop = 4 },
    { tensor = "first.bias", rank = 0, axis = 0, start = 4 },
    { tensor = "[egu]*", rank = 1 },
    { tensor = "last.*", rank = 0 },
]
"""


class Awkward(nn.Module):
    """A scalar, an empty tensor, one that is never used, a frozen one and a buffer."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(tasks.WIDTH, 7), nn.Linear(7, 1, bias=False)
        self.gain, self.empty = nn.Parameter(torch.tensor(1.5)), nn.Parameter(torch.zeros(0, 3))
        self.unused, self.frozen = nn.Parameter(torch.randn(4, 4)), nn.Parameter(torch.randn(7), requires_grad=False)
        self.register_buffer("offset", torch.randn(1))

    def forward(self, inputs):
        return self.gain * self.last((self.first(inputs) + self.frozen).tanh()) + self.offset


def awkward():
    return tasks.regression(Awkward)


def _grouped_by_position(parameters):
    groups = [{"params": parameters[:4], "lr": 0.1}, {"params": parameters[4:]}]
    return torch.optim.Adagrad(groups, lr=0.02, initial_accumulator_value=0.1)


def adagrad():
    return tasks.regression(Awkward, optimizer=_grouped_by_position)


def adafactor():
    return tasks.regression(optimizer=torch.optim.Adafactor)


def _softmax_loss(model, batch):
    logits = model(batch[0].to(model.weight.dtype)).float()
    return functional.cross_entropy(logits, batch[1]) + 0.01 * model.weight.float().square().sum()


def convex(dtype=torch.float32):
    random = torch.Generator().manual_seed(0)
    inputs = torch.randn(SAMPLES, 6, generator=random) * torch.linspace(0.3, 2, 6)
    data = TensorDataset(inputs, torch.randint(3, (SAMPLES,), generator=random))
    return swarm.Task(lambda: nn.Linear(6, 3).to(dtype), data, _softmax_loss, validation=data)


def torch_lbfgs(task, config):
    """The weights, and the loss before each step."""
    torch.manual_seed(config.seed)
    model, batch = task.model(), default_collate([task.data[index] for index in range(len(task.data))])
    optimizer = torch.optim.LBFGS(model.parameters(), config.lr or 1, max_iter=1, history_size=config.lbfgs_history)

    def closure():
        optimizer.zero_grad()
        loss = task.loss(model, batch) + (config.weight_decay or 0) / 2 * model.weight.square().sum()
        loss.backward()
        return loss.detach()

    losses = [float(optimizer.step(closure)) for _ in range(config.steps)]
    return dict(model.state_dict()), losses


def lengthened(config, steps):
    return dataclasses.replace(config, steps=steps)


def stepped(kind, shapes, steps=3):
    """An optimizer's real state after some steps on a quadratic."""
    random = torch.Generator().manual_seed(0)
    master = {name: torch.randn(shape, generator=random) for name, shape in shapes.items()}
    settings = schedule.resolve(swarm.Config(lr=0.1), steps=10)
    if kind == "lbfgs":
        optimizer = Lbfgs(master, settings, history_size=2)
    elif kind == "outer":
        optimizer = NesterovMomentum(master)
    else:
        spec = OptimizerSpec("built-in" if kind == "adamw" else "custom", settings, 0, shapes)
        optimizer = spec.build(Placement.single(shapes).parts(0), master, lambda: lambda parameters: [kind(parameters)])
    factors = {name: {"keep": 0.4, "gain": 1.0, "direct": 1.0, "carried": 0.4} for name in shapes}
    for step in range(steps):
        gradients = {name: each * torch.rand(each.shape, generator=random) for name, each in master.items()}
        optimizer.step(gradients, StepArgs(step, loss=1 / (step + 1), factors=factors))
    held = {}
    return StateTree(tensors.split_tree({"master": master, "optimizer": optimizer.state()}, held), held)


def models():
    shape = st.lists(st.integers(0, 6), max_size=3).map(tuple)
    return st.lists(shape, min_size=1, max_size=4).map(lambda found: {f"t{i}": each for i, each in enumerate(found)})


@st.composite
def placements(draw, shapes):
    ranks, pieces = draw(st.integers(1, 5)), []
    rank = st.integers(0, ranks - 1)
    for name, shape in shapes.items():
        axis = draw(st.sampled_from([*(axis for axis, length in enumerate(shape) if length), None]))
        if axis is None:
            pieces.append(PlacementPiece(name, draw(rank)))
            continue
        cuts = sorted({0, shape[axis], *draw(st.lists(st.integers(0, shape[axis]), min_size=2, max_size=4))})
        pieces += [PlacementPiece(name, draw(rank), axis, start, stop) for start, stop in pairwise(cuts)]
    return Placement(shapes, ranks, draw(st.permutations(pieces)))


def assert_same(ours, theirs):
    torch.testing.assert_close(dict(ours), dict(theirs), rtol=0, atol=0)
