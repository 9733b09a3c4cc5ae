"""What the two callbacks share, in the cases that need no trainer."""

import random
import sys

import datasets
import numpy as np
import pytest
import torch
from torch.utils import data

import swarm
from swarm.integrations.data_order import reseed_loader, reseed_process
from swarm.integrations.participation import Participation
from swarm.integrations.schedules import RunSchedule


class Shuffled(data.IterableDataset):
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __iter__(self):
        items = list(range(32))
        (random.Random(self.seed) if hasattr(self, "seed") else self.rng).shuffle(items)
        return iter(items)


def stream(shards):
    return datasets.Dataset.from_dict({"x": range(32)}).to_iterable_dataset(shards)


def order(make_loader, seed):
    torch.manual_seed(0)
    loader = make_loader()
    reseed_process(seed)
    reseed_loader(Participation(None, {}), loader, seed)
    return str(list(loader))


@pytest.mark.parametrize(
    "make_loader",
    [
        lambda: data.DataLoader(Shuffled(seed=0)),
        lambda: data.DataLoader(Shuffled(rng=random.Random(0))),
        lambda: data.DataLoader(Shuffled(rng=np.random.default_rng(0))),
        lambda: data.DataLoader(Shuffled(rng=np.random.RandomState(0))),
        lambda: data.DataLoader(data.ChainDataset([Shuffled(seed=0)])),
        lambda: data.DataLoader(stream(shards=16)),
        lambda: data.DataLoader(range(32), sampler=data.WeightedRandomSampler([1] * 32, 32)),
        lambda: data.DataLoader(range(32), batch_sampler=data.BatchSampler(data.RandomSampler(range(32)), 4, False)),
    ],
)
def test_the_order_depends_on_the_workers_seed_and_on_nothing_else(make_loader, caplog):
    assert order(make_loader, seed=1) == order(make_loader, seed=1) != order(make_loader, seed=2)
    assert not caplog.text


@pytest.mark.parametrize(
    "make_loader",
    [
        lambda: data.DataLoader(range(32), generator=torch.Generator()),
        lambda: data.DataLoader(range(32), sampler=data.DistributedSampler(range(32), 1, 0, shuffle=False)),
        lambda: data.DataLoader(stream(shards=1)),
        lambda: [1, 2, 3],
    ],
)
def test_an_order_that_no_seed_changes_gets_a_warning(make_loader, caplog):
    assert order(make_loader, seed=1) == order(make_loader, seed=2)
    assert "no shuffling" in caplog.text


def test_ranks_with_seeds_of_their_own_keep_them_apart():
    def of_rank(rank):
        return lambda: data.DataLoader(range(32), shuffle=True, generator=torch.Generator().manual_seed(rank))

    assert order(of_rank(0), seed=5) != order(of_rank(1), seed=5)


def test_the_seed_of_a_map_style_dataset_is_left_alone():
    (dataset := data.TensorDataset(torch.arange(4))).seed = 3
    order(lambda: data.DataLoader(dataset, shuffle=True), seed=1)
    assert dataset.seed == 3


def test_a_scheduler_that_is_given_its_position_is_left_to_the_script(runs, caplog):
    model, part = torch.nn.Linear(1, 1), Participation(runs.start(steps=10), {})
    (optimizer := torch.optim.SGD(model.parameters(), 0.1)).step()
    scheduler = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 2)
    part.join(model)
    schedule = RunSchedule(part, scheduler, length=10)
    scheduler.step(1.0)
    schedule.follow(0.6)
    part.leave()
    assert scheduler.get_last_lr() == pytest.approx([0.05]) and "passes its own position" in caplog.text


@pytest.mark.parametrize(
    ("module", "missing", "extra"),
    [
        ("transformers", "transformers", "hf"),
        ("transformers", "accelerate", "hf"),
        ("lightning", "lightning", "lightning"),
    ],
)
def test_a_missing_package_gives_the_command_that_installs_it(monkeypatch, module, missing, extra):
    monkeypatch.delitem(sys.modules, f"swarm.integrations.{module}", raising=False)
    monkeypatch.delitem(vars(swarm.integrations), module, raising=False)
    monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(swarm.UsageError, match=rf"needs {missing}: run `pip install .*'\.\[{extra}\]'`"):
        getattr(swarm.integrations, module)


def test_naming_the_integrations_imports_no_library(shell):
    code = "import swarm, sys; swarm.integrations; print({'torch', 'transformers', 'lightning'} & {*sys.modules})"
    assert shell.python("-c", code).ends() == "set()\n"
