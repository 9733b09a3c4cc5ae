"""Whitening in the outer optimizer, and the runs that get it."""

import functools
import json

import numpy as np
import pytest
import torch

import swarm
from swarm.bus.messages import Contribution
from swarm.cli.run import load_config
from swarm.coordinator import startup
from swarm.coordinator.core.events import CloseRound
from swarm.coordinator.core.ledger import Positions
from swarm.coordinator.round import commit_round
from swarm.coordinator.traffic import Meter
from swarm.optim.whitening import derived_strength, whiten
from swarm.recipes.factory import recipe_source
from swarm.storage import checkpoints
from swarm.storage.run_dir import RunDir
from tests import tasks
from tests.harness import new_state
from tests.processes import TINY_GPT


def with_spectrum(rows, columns, values):
    random = torch.Generator().manual_seed(0)
    left, right = (torch.linalg.qr(torch.randn(n, len(values), generator=random))[0] for n in (rows, columns))
    return left * values @ right.T, left @ right.T


def cosine(a, b):
    return float(torch.cosine_similarity(a.flatten(), b.flatten(), 0))


@pytest.mark.parametrize("shape", [(40, 100), (100, 40), (40, 40)])
@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
def test_singular_values_become_about_equal_in_the_same_directions_and_at_the_same_norm(shape, scale):
    matrix, orthogonal = with_spectrum(*shape, scale * torch.logspace(0, -1.5, 40))
    half, norm, before = matrix.clone(), float(matrix.norm()), cosine(matrix / scale, orthogonal)
    whiten(matrix, 1.0)
    whiten(half, 0.5)
    values = torch.linalg.svdvals(matrix)
    assert values.max() < 1.8 * values.min() and cosine(matrix / scale, orthogonal) > 0.98
    assert before + 0.1 < cosine(half / scale, orthogonal) < 0.96
    assert [float(matrix.norm()), float(half.norm())] == pytest.approx([norm, norm], rel=1e-4)


def test_bands_still_shrink_a_dominant_direction_and_leave_zeros_alone():
    matrix, _ = with_spectrum(400, 600, torch.tensor([40.0] + [1.0] * 399))
    matrix[:100] = 0
    whiten(matrix, 1.0)
    assert torch.linalg.svdvals(matrix)[0] ** 2 < 0.02 * matrix.square().sum()  # from four fifths
    assert not matrix[:100].any()
    whiten(nothing := torch.zeros(3, 4), 1.0)
    assert not nothing.any()


def test_the_strength_grows_with_the_fleet():
    assert [derived_strength(n) for n in (1, 4, 6, 8, 100)] == [0, 0, 0.5, 1, 1]


def after_a_round(state, workers):
    """All workers send the same delta."""
    delta = np.random.default_rng(0).standard_normal(state.master.layout.size, np.float32) / 100
    payload = bytes(state.merger._up.encode(delta))
    for _ in range(workers):
        state.merger.add(state.merger.check(Contribution(1, 1, 1, 0, 0, len(payload)), payload), 1.0, 1.0, False)
    closing = CloseRound(Positions.of(((0, 8),)), 1.0, workers, None, workers, workers)
    commit_round(state, closing, Meter(state.progress).totals(), journal=None)
    return state.master.state()


def whitened_tensors(make_state, workers, **settings):
    plain, ours = (after_a_round(make_state(**settings | more), workers) for more in ({"outer_whitening": 0}, {}))
    return [name for name in plain if not ours[name].equal(plain[name])]


def text_state(**settings):
    config = swarm.Config(**TINY_GPT | {"optimizer": "soap"} | settings)
    return startup.new_state(recipe_source(None).open(config, None), config)


def test_only_hidden_matrices_are_whitened_and_with_auto_only_in_a_large_fleet():
    matrices = [f"blocks.0.{name}.weight" for name in ("qkv", "attention_out", "mlp_in", "mlp_out")]
    assert whitened_tensors(text_state, 8) == whitened_tensors(text_state, 4, outer_whitening="auto") == []
    assert whitened_tensors(text_state, 8, outer_whitening="auto") == matrices
    assert whitened_tensors(text_state, 2, outer_whitening=0.5, optimizer="adamw") == matrices
    task_state = functools.partial(new_state, tasks.regression())
    assert whitened_tensors(task_state, 8, outer_whitening="auto") == ["0.weight"]


def test_a_run_keeps_its_rule_through_a_resume(fleet, tmp_path):
    def resumed(run_dir, **flags):
        return load_config(None, {"run_dir": str(run_dir), **flags}).outer_whitening

    fleet.train(None, 1, **TINY_GPT | {"steps": 4, "outer_whitening": "auto"})
    branched = resumed(tmp_path / "branch", resume_from=str(checkpoints.newest_valid(RunDir(fleet.run_dir))))
    assert resumed(fleet.run_dir) == branched == "auto"

    record = json.loads((file := RunDir(fleet.run_dir).record_file).read_text())
    del record["settings"]["outer_whitening"]  # as the first release stored it
    file.write_text(json.dumps(record))
    assert (resumed(fleet.run_dir), resumed(fleet.run_dir, outer_whitening="0.5")) == (0, 0.5)


@pytest.mark.parametrize("given", ["1.5", "-1", "nan", "on", True])
def test_another_strength_is_refused(given):
    with pytest.raises(swarm.UsageError, match="choose a number from 0 to 1, or auto"):
        swarm.Config(outer_whitening=given)


@pytest.mark.parametrize("workers", [1, 8, 9])
def test_contributions_that_are_held_give_the_bits_of_those_that_are_summed_as_they_come(workers):
    held, summed = text_state(width=64), text_state(width=64)
    assert held.merger._most_held == 8
    summed.merger._most_held = 0
    for _ in range(2):
        torch.testing.assert_close(after_a_round(held, workers), after_a_round(summed, workers), rtol=0, atol=0)
    assert held.stamp == summed.stamp
