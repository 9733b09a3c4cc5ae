"""Clipping deltas that are too large, and quarantining workers that are wrong at the ordinary size, in simulation."""

import math
import random
import re

import pytest

from tests.simulation import learning
from tests.simulation.world import World

DELTA = {"mode": "delta", "batch_size": 24, "local_steps": 10, "total_samples": 240 * 60}
GRADIENT = {"mode": "gradient", "batch_size": 96, "local_steps": 1, "total_samples": 96 * 100}
both_modes = pytest.mark.parametrize("rules", [DELTA, GRADIENT], ids=["delta", "gradient"])


def start(rules, workers, seed=0, **more):
    world = World(seed, start_workers=workers, **rules | more)
    for _ in range(workers):
        world.start_worker(sample_s=0.005).latency_s = 0.002
    return world


def rounds(world, count):
    version = len(world.disk.commits) + count
    while len(world.disk.commits) < version and not world.ended:
        world.run(0.01)


def record(world, index):
    return world.coordinator.core.roster.named(world.machines[index].name)


def warm_up_and_decay(step):
    return (step + 1) / 100 if step < 100 else (1 + math.cos(math.pi * min(1, step / 6000))) / 2


@pytest.mark.parametrize("workers", [1, 4])
def test_no_healthy_delta_is_clipped_when_rounds_or_learning_rates_change(workers):
    rules = {"batch_size": 4, "total_samples": 4 * 6000, "auto_steps": True, "schedule": warm_up_and_decay}
    world, lengths = start(DELTA | rules, workers), []
    for latency_s in (0.002, 1.9, 0.002):
        for machine in world.machines:
            machine.latency_s = latency_s
        rounds(world, 25 if latency_s < 1 else 8)
        lengths.append(world.coordinator.core.round_steps)
    rounds(world, 10**4)
    assert lengths[1] > 20 * max(lengths[0], lengths[2])
    assert set(world.coordinator.scales) == {1}


def test_a_delta_of_ten_times_the_median_is_clipped_to_twice():
    world = start(DELTA, 4)
    rounds(world, 5)
    world.make_wrong(world.machines[0], "size")
    rounds(world, 3)
    clipped = [scale for scale in world.coordinator.scales if scale != 1]
    assert clipped and [9.9 * scale for scale in clipped] == pytest.approx([2] * len(clipped), rel=0.15)


@both_modes
@pytest.mark.parametrize("wrong", ["labels", "sign", "size"])
@pytest.mark.parametrize("workers", [3, 4, 8])
def test_a_wrong_worker_is_flagged_gets_no_weight_and_is_cleared_once_it_is_fixed(rules, wrong, workers, caplog):
    world = start(rules, workers, batch_size=rules["batch_size"] * workers // 4, total_samples=10**6)
    core, name = world.coordinator.core, world.machines[0].name
    rounds(world, 5)
    world.make_wrong(world.machines[0], wrong)
    rounds(world, 14)
    assert [text.split()[0] for text in core.warnings()] == [name]
    assert f"{name} is far from the other workers" in caplog.text
    credited = record(world, 0).totals.samples
    rounds(world, 10)
    assert record(world, 0).totals.samples == credited
    assert core.ledger.remaining.ranges[0][0] > len(core.ledger.committed) - 2 * world.rules.batch_size * 10, (
        "none left behind"
    )

    world.machines[0].node.wrong = None
    rounds(world, 14)
    assert core.warnings() == ()
    assert record(world, 0).totals.samples > credited


@both_modes
def test_a_run_with_a_wrong_worker_finishes_as_soon_as_one_without_it(rules):
    beside, without = start(rules, 4), start(rules, 3)
    beside.make_wrong(beside.machines[0], "sign")
    for world in (beside, without):
        rounds(world, 10**4)
        assert sorted(world.coordinator.model) == list(range(rules["total_samples"]))
    assert beside.now < 1.05 * without.now


@pytest.mark.parametrize("more", [DELTA, DELTA | {"quorum": 1}, GRADIENT], ids=["delta", "quorum", "gradient"])
@pytest.mark.parametrize("seed", range(2))
def test_slow_far_and_new_workers_lose_next_to_no_work(more, seed):
    """The world itself fails a history in which a healthy worker is flagged."""
    world = start(more, 2, seed, total_samples=3 * more["total_samples"], auto_steps=True)
    for sample_s, step_s, latency_s in [(0.05, 0, 0.002), (0, 0.1, 0.3), (0.002, 0, 0.002), (0.02, 0, 0.5)]:
        rounds(world, 10)
        world.start_worker(sample_s=sample_s, step_s=step_s).latency_s = latency_s
    rounds(world, 10**4)
    assert world.seen["refused"] < 0.02 * world.seen["committed"]


@both_modes
def test_a_quantized_workers_higher_loss_is_no_fault_but_its_wrong_labels_are(rules):
    world = start(rules, 3)
    world.start_worker(sample_s=0.005, quantize="nf4").latency_s = 0.002
    rounds(world, 40)
    assert not world.seen["quarantined"] and record(world, 3).totals.contributions > 30
    world = start(rules, 3, total_samples=10**6)
    world.make_wrong(world.start_worker(sample_s=0.005, quantize="nf4"), "labels")
    rounds(world, 30)
    assert record(world, 3).trust.flagged


def test_of_two_workers_neither_is_quarantined():
    world = start(DELTA, 2)
    world.make_wrong(world.machines[0], "sign")
    rounds(world, 10)
    assert record(world, 0).trust.agreement < -0.1  # early on, while healthy workers would agree most
    rounds(world, 10)
    assert not world.seen["quarantined"]


def test_a_run_waits_rather_than_train_on_a_flagged_worker_alone_until_that_is_restarted():
    world = start(DELTA, 3)
    wrong = world.machines[0]
    world.make_wrong(wrong, "labels")
    rounds(world, 12)
    for machine in world.machines[1:]:
        world.kill(machine)
    world.run(5)
    version = len(world.disk.commits)
    world.cut(wrong)
    world.run(30)
    assert len(world.disk.commits) == version
    assert world.coordinator.core.waiting_for(world.now) == "a worker that is not quarantined"
    world.kill(wrong)
    world.start_worker(wrong.name, sample_s=0.005)
    world.run(30)
    assert len(world.disk.commits) > version


@both_modes
def test_noise_of_the_usual_size_and_loss_is_flagged_while_healthy_workers_clearly_agree(rules):
    world = start(rules, 4, total_samples=10**6)
    world.make_wrong(world.machines[0], "noise")
    rounds(world, 25)
    (warning,) = world.coordinator.core.warnings()
    assert warning.startswith(world.machines[0].name) and "its update is unrelated to" in warning


@both_modes
@pytest.mark.parametrize("wrong", ["sign", "size"])
def test_a_wrong_worker_that_came_first_and_holds_most_samples_is_outvoted(rules, wrong):
    world = start(rules, 1, total_samples=10**6)
    world.make_wrong(world.machines[0], wrong)
    rounds(world, 10)
    for _ in range(3):
        world.start_worker(sample_s=0.03).latency_s = 0.002
    rounds(world, 30)
    assert [text.split()[0] for text in world.coordinator.core.warnings()] == [world.machines[0].name]


@both_modes
def test_nobody_is_flagged_for_a_lucky_reward(rules, monkeypatch):
    """In reinforcement learning with an exact-match reward, a loss is 0 or random, and says nothing about samples."""
    rng, sketch = random.Random(0), learning.sketch
    monkeypatch.setattr(learning, "loss", lambda *given: rng.choice([0, 0, 0, 0, rng.gauss(0, 0.01)]))
    monkeypatch.setattr(learning, "sketch", lambda *given: sketch([rng.randrange(10**6)], 0, "noise"))
    world = start(rules, 4, total_samples=10**6, random_loss=True)
    rounds(world, 200)
    assert not world.seen["flagged"]
    assert world.seen["refused"] < 0.05 * world.seen["committed"]


def test_a_flagged_worker_whose_contributions_become_unusable_is_removed():
    world = start(DELTA, 4)
    wrong = world.machines[0]
    world.make_wrong(wrong, "labels")
    rounds(world, 10)
    while wrong.alive and not world.ended:
        wrong.node.next_fault = "nan"
        world.run(0.01)
    assert world.seen["broken"] == 1 and not world.ended


def test_a_quarantined_worker_whose_checks_never_conclude_is_reported():
    world = start(DELTA, 4, total_samples=10**6)
    core, suspect = world.coordinator.core, world.machines[0]
    rounds(world, 5)
    world.make_wrong(suspect, "sign")
    while not record(world, 0).trust.quarantined:
        world.run(0.01)
    suspect.sample_s = 1e6  # it stays connected, and never finishes a check
    rounds(world, 5)
    assert core.warnings() == ()
    rounds(world, 10)
    assert record(world, 0).trust.quarantined and not record(world, 0).trust.flagged
    (warning,) = core.warnings()
    assert re.match(rf"{suspect.name} has contributed nothing for 1\d rounds: it is quarantined until", warning)
