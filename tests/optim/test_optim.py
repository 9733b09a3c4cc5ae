import numpy as np
import pytest
import torch

import swarm
from swarm.bus.messages import Contribution
from swarm.codec import Codec, CodecSpec
from swarm.coordinator import startup
from swarm.coordinator.core.events import CloseRound
from swarm.coordinator.core.ledger import Positions
from swarm.coordinator.recipe import Recipe
from swarm.optim import schedule
from swarm.optim.gradient import OffloadedVector, StepGradient
from swarm.optim.inner import InnerOptimizer
from swarm.optim.outer import NesterovMomentum, OuterOptimizer, derived_lr
from swarm.recipes.forward import seeded_model
from swarm.storage import tensors
from swarm.sync.flat import FlatWeights
from swarm.sync.merge import PseudoGradient
from tests import tasks
from tests.harness import metrics, new_state
from tests.reference import EXACT, final_weights

ALL = np.ones(4, dtype=bool)


def test_the_schedule_warms_up_and_then_follows_a_cosine_to_its_floor():
    settings = schedule.resolve(swarm.Config(lr=1.0, min_lr=0.2, warmup_steps=4), steps=14)
    factors = [schedule.factor(settings, step) for step in (0, 3, 4, 9, 14, 99)]
    assert factors == pytest.approx([0.25, 1, 1, 0.6, 0.2, 0.2])


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"schedule": "linear"}, [0.25, 1, 0.8, 0.4, 0.24, 0.2]),
        ({"schedule": "wsd"}, [0.25, 1, 1, 1, 0.36, 0.2]),
        ({"schedule": "wsd", "decay_steps": 10}, [0.25, 1, 1, 0.6, 0.28, 0.2]),
        ({"schedule": "wsd", "decay_steps": 24}, [0.25, 1, 0.8, 0.4, 0.24, 0.2]),  # it cannot start in the warm-up
        ({"schedule": "constant"}, [0.25, 1, 1, 1, 1, 1]),
    ],
)
def test_the_other_schedules(settings, expected):
    resolved = schedule.resolve(swarm.Config(lr=1.0, min_lr=0.2, warmup_steps=4, **settings), steps=24)
    assert [schedule.factor(resolved, step) for step in (0, 4, 9, 19, 23, 99)] == pytest.approx(expected)


def test_decay_steps_need_wsd_and_must_fit_in_the_run():
    with pytest.raises(swarm.UsageError, match="--decay-steps is for --schedule wsd, not cosine"):
        swarm.Config(decay_steps=5)
    with pytest.raises(swarm.UsageError, match="--decay-steps 11 is more than the run's 10 steps"):
        schedule.resolve(swarm.Config(schedule="wsd", decay_steps=11), steps=10)


def test_a_constant_run_that_is_extended_with_a_decay_ends_where_a_wsd_run_does(fleet, tmp_path):
    task, common = tasks.regression(), EXACT | {"warmup_steps": 2}
    fleet.train(task, 1, steps=8, schedule="constant", **common)
    for run_dir in (fleet.run_dir, tmp_path / "unbroken"):
        fleet.train(task, 1, run_dir=run_dir, steps=16, schedule="wsd", decay_steps=4, **common)
    assert [line["lr"] for line in metrics(fleet.run_dir)][-5:] == pytest.approx([0.01, 0.01, 0.00775, 0.0055, 0.00325])
    torch.testing.assert_close(final_weights(fleet.run_dir), final_weights(tmp_path / "unbroken"))


@pytest.mark.parametrize(("decay_steps", "warnings_given"), [(None, 1), (2, 0)])
def test_a_decay_that_should_have_begun_before_the_resume_is_pointed_out(fleet, caplog, decay_steps, warnings_given):
    fleet.train(tasks.regression(), 1, steps=40, schedule="constant")
    fleet.start(tasks.regression(), steps=42, schedule="wsd", decay_steps=decay_steps)
    assert caplog.text.count("give --decay-steps 2 to decay from here") == warnings_given


def test_the_first_beta_is_lower_in_delta_mode_unless_it_is_given():
    given = ({}, {"mode": "gradient"}, {"beta1": 0.95})
    assert [schedule.resolve(swarm.Config(**each), steps=10).beta1 for each in given] == [0.6, 0.9, 0.95]


def after_a_round(deltas, weights, part=1.0, **settings):
    """How far the master moves. It starts from zero, and each delta is one worker's."""
    state = new_state(tasks.regression(), **{"up_codec": "none", "outer_momentum": 0} | settings)
    state.master.weights.zero_()
    state.replica.values[:] = 0
    for delta, weight in zip(deltas, weights, strict=True):
        payload = bytes(state.merger._up.encode(delta))
        state.merger.add(state.merger.check(Contribution(1, 1, 1, 0, 0, len(payload)), payload), weight, 1.0, False)
    effective_workers = sum(weights) ** 2 / sum(weight**2 for weight in weights)
    return stepped(state, state.merger.finish()[0], CloseRound(Positions(), part, effective_workers, None, 0, 0))


def stepped(state, merged, closing, step=0):
    master = state.master.weights.numpy()
    state.down_codec.commit(master, state.replica.values, merged.used, state.mode.step(merged, closing, step))
    return master


def test_aligned_deltas_are_averaged_and_orthogonal_ones_are_summed_tensor_by_tensor():
    deltas = np.zeros((4, 577), np.float32)
    deltas[:, :512] = 1  # the first tensor: all alike
    deltas[range(4), range(512, 516)] = 1  # the second: each its own
    deltas[:, 544] = 1  # the third: half of each is shared, ...
    deltas[range(4), range(545, 549)] = 1
    expected = deltas.any(0).astype(np.float32)
    expected[512:544] /= 1 + 3 * 0.03
    expected[544:] = deltas.mean(0)[544:] * 4 / (1 + 3 * 0.53)  # ... so their mean cosine is a half
    assert after_a_round(deltas, [30] * 4) == pytest.approx(expected)
    assert after_a_round(deltas, [30] * 4, outer_lr=0.5) == pytest.approx(deltas.mean(0) / 2)


def test_no_round_moves_the_master_further_than_the_sum_of_its_contributions():
    opposed = np.outer([1, -0.999], np.ones(577)).astype(np.float32)
    assert after_a_round(opposed, [5, 5]) == pytest.approx(opposed.sum(0) / 1.03, rel=1e-3)
    assert not after_a_round(np.outer([1, -1], np.ones(577)).astype(np.float32), [5, 5]).any()


def test_one_noisy_worker_does_not_lengthen_the_others_step():
    random = np.random.default_rng(0)
    shared, deltas = random.standard_normal(577, np.float32), random.standard_normal((16, 577), np.float32)
    deltas[1:] += shared
    calm = after_a_round(deltas, [5] * 16) @ shared
    deltas[0] *= 12  # 8.5 times the others' norm, so it is not clipped
    assert after_a_round(deltas, [5] * 16) @ shared < 1.05 * calm


@pytest.mark.parametrize("lag", [0, 0.5, 1])
def test_more_momentum_does_not_change_how_far_a_derived_lr_goes_in_the_long_run(lag):
    speeds = []
    for momentum in (0.4, 0.9):
        model = seeded_model(tasks.regression(), seed=0)
        outer = outer_step(model, None, momentum)
        for _ in range(80):
            model.weights.zero_()
            outer(pseudo_gradient(np.ones(model.layout.size, np.float32)), 1, 1, lag=lag)
        speeds.append(model.weights[0].item())
    assert speeds[1] == pytest.approx(speeds[0], rel=0.01)


def test_a_partial_round_gets_the_lr_of_a_full_one():
    for mean_cosine in (0, 0.05, 0.5, 1):
        spreads = {workers: workers / (1 + (workers - 1) * mean_cosine) for workers in (2, 8)}
        assert derived_lr(spreads[2], 2, round_fraction=0.25, density=0.03) == pytest.approx(
            derived_lr(spreads[8], 8, 1, 0.03)
        )
    assert 30 < derived_lr(1000, 1000, round_fraction=1, density=0.03) < 34
    assert derived_lr(1, 1, round_fraction=1, density=0.03) == 1
    assert (
        1 < derived_lr(1, 1, round_fraction=0.25, density=1) < derived_lr(1, 1, round_fraction=0.25, density=0.03) < 3
    )


def test_the_coordinators_residual_decays_in_proportion_to_the_part_of_a_round():
    model = seeded_model(tasks.regression(), seed=0)
    start, nothing = model.weights.clone(), np.zeros(model.layout.size, np.float32)
    outer_step(model, None, 0.4, replica=nothing, residual_decay=0.2)(pseudo_gradient(nothing), 0.5, 1)
    torch.testing.assert_close(model.weights, 0.9 * start)


@pytest.mark.parametrize(("own_loop", "step", "kept", "lr"), [(0, 0, 0.8, 1), (1, 0, 0.6, 0.5), (1, 50, 0.9, 0.5)])
def test_own_loops_get_a_decay_by_progress_and_the_fleets_factor_on_the_outer_lr(own_loop, step, kept, lr):
    """Sixteen workers agree fully on a delta of 1, and the master weights are 10 ahead of the replica."""
    config = swarm.Config(own_loop=bool(own_loop), steps=100, outer_momentum=0)
    recipe = Recipe(FlatWeights({"w": torch.nn.Parameter(torch.zeros(4))}), schedule.resolve(config, 100))
    state = startup.new_state(recipe, config)
    state.master.weights.fill_(10)
    merged = PseudoGradient(np.ones(4, np.float32), np.array([4.0]), 1.0, np.ones(1, bool))
    assert stepped(state, merged, CloseRound(Positions(), 1.0, 16.0, None, 16, 16), step) == pytest.approx(
        10 * kept + lr
    )


@pytest.mark.parametrize(("lr", "lag", "moved"), [(None, 0, 1.4), (None, 0.5, 1.2), (None, 1, 1), (1, 1, 1.4)])
def test_lag_lowers_the_momentum_unless_the_lr_is_fixed(lr, lag, moved):
    model = seeded_model(tasks.regression(), seed=0)
    model.weights.zero_()
    outer_step(model, lr, 0.4)(pseudo_gradient(np.ones(model.layout.size, np.float32)), 1, 1, lag=lag)
    assert model.weights.numpy() == pytest.approx(moved)


def outer_step(model, lr, momentum, replica=None, residual_decay=0.0):
    outer, state = OuterOptimizer(model, lr, momentum, 1.0, residual_decay), NesterovMomentum(model.trained)
    codec, replica = Codec(CodecSpec.parse("none"), model.layout), model.weights.numpy() if replica is None else replica

    def step(*given, **named):
        codec.commit(model.weights.numpy(), replica.copy(), ALL, map(state.for_commit, outer.steps(*given, **named)))

    return step


def pseudo_gradient(values):
    return PseudoGradient(values, np.zeros(4), 1.0, ALL)


def test_a_full_outer_step_is_torchs_nesterov():
    model = seeded_model(tasks.regression(), seed=0)
    outer, reference = outer_step(model, lr=0.7, momentum=0.9), model.weights.clone().requires_grad_()
    sgd = torch.optim.SGD([reference], lr=0.7, momentum=0.9, nesterov=True)
    for merged in torch.randn(5, len(reference), generator=torch.Generator().manual_seed(0)):
        reference.grad = -merged
        sgd.step()
        outer(pseudo_gradient(merged.numpy()), round_fraction=1, effective_workers=4)
    torch.testing.assert_close(model.weights, reference.detach())


def test_partial_rounds_add_up_to_full_ones_momentum_included():
    moved = []
    for parts in (1, 8):
        model = seeded_model(tasks.regression(), seed=0)
        outer, start = outer_step(model, lr=1, momentum=0.6), model.weights[0].item()
        for _ in range(30 * parts):
            outer(
                pseudo_gradient(np.ones(model.layout.size, np.float32)), round_fraction=1 / parts, effective_workers=1
            )
        moved.append(model.weights[0].item() - start)
    assert moved[1] == pytest.approx(moved[0], rel=0.03)


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.NAdam, torch.optim.Adafactor, torch.optim.ASGD])
def test_any_optimizers_state_survives_a_checkpoint(kind):
    task, settings = tasks.regression(optimizer=kind), schedule.resolve(swarm.Config(), steps=10)
    first, second = seeded_model(task, seed=0), seeded_model(task, seed=0)
    ours, theirs = (InnerOptimizer(lambda parameters: [kind(parameters)], each, settings) for each in (first, second))
    gradients, held = torch.randn(2, first.layout.size), {}
    ours.local_step(StepGradient(OffloadedVector.of(gradients[0]), 1.0, torch.tensor(1.0), ALL), step=0)
    theirs.load(tensors.join_tree(tensors.split_tree(ours.state(), held), held))
    second.weights.copy_(first.weights)
    for optimizer in (ours, theirs):
        optimizer.local_step(
            StepGradient(OffloadedVector.of(gradients[1].clone()), 1.0, torch.tensor(1.0), ALL), step=1
        )
    assert first.weights.equal(second.weights)
