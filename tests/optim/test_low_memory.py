"""Gradients and moments in bf16 or in host memory."""

import contextlib
import math
import sys

import numpy as np
import pytest
import torch

import swarm
from swarm.optim import schedule
from swarm.optim.gradient import FlatGradient, OffloadedVector, StepGradient, StochasticRounder, l2_norm
from swarm.optim.inner import InnerOptimizer, LowMemoryOptimizer
from swarm.options import Options
from swarm.recipes.forward import seeded_model
from swarm.storage import tensors
from swarm.sync.flat import FlatModel
from tests import tasks
from tests.trainer.passes import assert_near

TASK = tasks.regression()
BF16 = {"moment1_dtype": "bf16", "moment2_dtype": "bf16"}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    for name in ("_CPU_CHUNK", "_DEVICE_CHUNK"):
        monkeypatch.setattr(f"swarm.optim.gradient.{name}", 200)
    monkeypatch.setattr("swarm.sync.pinned._LARGEST_PIECE", 512)  # so that a chunk crosses from one piece to the next
    monkeypatch.setattr("swarm.sync.pinned._SMALLEST_PIECE", 16)


@pytest.mark.parametrize("value", [1.0001, -1.002, 1.00390625, 1.0077, 3e-30, -65432.1, 1.99999])
def test_rounding_is_unbiased_and_picks_a_neighbour(where, value):
    count, exact = 400_001, torch.tensor(value).item()
    rounded = StochasticRounder(where, 1).to_bf16(torch.full((count,), value, device=where)).double()
    gap = 2.0 ** (math.floor(math.log2(abs(exact))) - 7)
    below = math.floor(exact / gap) * gap
    probability = (exact - below) / gap
    assert rounded.unique().tolist() == [below, below + gap]
    assert abs(rounded.mean().item() - exact) < 4 * gap * math.sqrt(probability * (1 - probability) / count)


def test_rounding_keeps_every_bf16_value_and_hides_no_nan(where):
    every = torch.arange(-(2**15), 2**15, device=where).to(torch.int16).view(torch.bfloat16)
    rounded, finite = StochasticRounder(where, 1).to_bf16(every.float()), every.isfinite()
    assert rounded[finite].view(torch.int16).equal(every[finite].view(torch.int16))
    assert not rounded[~finite].isfinite().any()
    all_bits_set = torch.tensor([2**31 - 1, -1] * 50, dtype=torch.int32, device=where).view(torch.float32)
    assert not StochasticRounder(where, 1).to_bf16(all_bits_set).isfinite().any()


def test_small_updates_add_up_where_rounding_to_nearest_loses_them(where):
    rounder, (ours, nearest) = StochasticRounder(where, 1), torch.ones(2, 2000, dtype=torch.bfloat16, device=where)
    for _ in range(1000):
        ours, nearest = rounder.to_bf16(ours.float() + 1e-3), (nearest.float() + 1e-3).bfloat16()
    assert nearest.unique().tolist() == [1]
    assert ours.float().mean().item() == pytest.approx(2, abs=0.01)


def test_rounding_depends_only_on_its_seed_and_its_saved_state(where):
    values = torch.linspace(1, 2, 999, device=where)
    first, same, other = StochasticRounder(where, 1), StochasticRounder(where, 1), StochasticRounder(where, 2)
    before = torch.get_rng_state()
    assert (rounded := first.to_bf16(values)).equal(same.to_bf16(values))
    assert not rounded.equal(other.to_bf16(values))
    other.generator.set_state(first.generator.get_state())
    assert first.to_bf16(values).equal(other.to_bf16(values))
    assert before.equal(torch.get_rng_state())


@pytest.mark.parametrize(
    ("dtype", "on_host", "error"), [("fp32", True, 1e-5), ("bf16", False, 0.04), ("bf16", True, 0.04)]
)
def test_a_sum_of_many_passes_keeps_the_late_ones(where, dtype, on_host, error):
    """Rounded to nearest, a bf16 sum would stop growing after 256 equal passes."""
    model = seeded_model(TASK, 0, where)
    gradient = FlatGradient(
        model, OffloadedVector.zeros(model.layout.size, where, dtype, StochasticRounder(where, 0), on_host)
    )
    gradient.add(sum(each.sum() for each in model.trained.values()) * math.nan, 1)
    gradient.clear()
    for _ in range(600):
        gradient.add(model.trained["0.weight"].sum(), 3)
    assert gradient.used.tolist() == [True, False, False, False]
    assert gradient.norm().item() == pytest.approx(math.sqrt(512), rel=error / 4)
    assert_near(gradient.take_mean()[:512].cpu(), torch.ones(512), 2 * error)


class Stepper:
    def __init__(self, where, options=None, **settings):
        self.model = seeded_model(TASK, 0, where)
        settings = schedule.resolve(swarm.Config(lr=0.01, clip_norm=20, **settings), steps=100)
        if options is None:
            self.optimizer = InnerOptimizer(TASK.optimizer, self.model, settings)
        else:
            self.optimizer = LowMemoryOptimizer(self.model, settings, Options(**options), StochasticRounder(where, 0))
        self.start = self.model.weights.clone()

    def run(self, steps, may_overflow=False, scale=1.0):
        """Some gradients are clipped, and some leave a tensor out. Returns how far the weights have moved."""
        for step in steps:
            values = torch.randn(len(self.start), generator=torch.Generator().manual_seed(step)) + 0.5
            values = (values * scale * (1 + step % 2)).to(self.model.device)
            used = np.array([True, step % 3 > 0, True, True])
            self.optimizer.local_step(
                StepGradient(OffloadedVector.of(values), 0.5, l2_norm(values) / 2, used, may_overflow), step, 0.9
            )
        return (self.model.weights - self.start).cpu()


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
@pytest.mark.parametrize(
    ("options", "error"),
    [({"offload": "optimizer"}, 1e-5), ({"moment1_dtype": "bf16"}, 0.005), (BF16 | {"offload": "optimizer"}, 0.01)],
)
def test_low_memory_steps_match_torchs(where, optimizer, options, error):
    expected = Stepper(where, optimizer=optimizer).run(range(50))
    assert_near(Stepper(where, options, optimizer=optimizer).run(range(50)), expected, error)


def test_each_moment_has_its_own_dtype_and_place(where):
    moments = Stepper(where, {"moment2_dtype": "bf16"}).optimizer.state()["moments"]
    assert [(each.dtype, each.device.type) for each in moments] == [
        (torch.float32, where.type),
        (torch.bfloat16, where.type),
    ]
    for moment in Stepper(where, {"offload": "optimizer"}).optimizer._moments:
        assert all(piece.is_cpu and (where.type == "cpu" or piece.is_pinned()) for piece in moment.values.pieces)


def test_steps_after_loading_a_state_are_bit_identical(where, tmp_path):
    first, second, held = Stepper(where, BF16), Stepper(where, BF16), {}
    first.run(range(5))
    tree = tensors.split_tree(first.optimizer.state(), held)
    tensors.write(tmp_path / "state", held)
    second.optimizer.load(tensors.join_tree(tree, tensors.read(tmp_path / "state")))
    second.model.weights.copy_(first.model.weights)
    assert first.run(range(5, 10)).equal(second.run(range(5, 10)))


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
@pytest.mark.parametrize("options", [None, {"offload": "optimizer"}])
def test_a_step_that_overflowed_leaves_no_trace(where, optimizer, options):
    clean, overflowed = (Stepper(where, options, optimizer=optimizer) for _ in range(2))
    for step in range(4):
        overflowed.run([step], may_overflow=True, scale=math.inf)
        assert overflowed.run([step], may_overflow=True).equal(clean.run([step]))


@contextlib.contextmanager
def without_waiting(where):
    """A meta tensor has no value, so any attempt to read one raises."""
    if where.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if where.type == "cuda":
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("may_overflow", [False, True])
@pytest.mark.parametrize("is_low_memory", [False, True])
def test_the_norm_the_clipping_and_the_step_never_wait_for_the_device(where, monkeypatch, may_overflow, is_low_memory):
    rounder = StochasticRounder(where, 0)
    if where.type == "cpu":
        where = torch.device("meta")
        monkeypatch.setattr(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", lambda *given: None)
    model, settings = FlatModel(tasks.mlp().to(where), where), schedule.resolve(swarm.Config(), steps=10)
    if is_low_memory:
        gradient = FlatGradient(
            model, OffloadedVector.zeros(model.layout.size, where, "bf16", rounder, where.type == "cuda")
        )
        optimizer = LowMemoryOptimizer(model, settings, Options(**BF16), rounder)
    else:
        gradient, optimizer = FlatGradient(model), InnerOptimizer(TASK.optimizer, model, settings)
    with without_waiting(where):
        gradient.add(model.module(torch.ones(2, tasks.WIDTH, device=where)).sum(), 2, loss_scale=8)
        optimizer.local_step(
            grad := StepGradient(gradient.sum, gradient.mean_scale, gradient.norm(), gradient.used, may_overflow), 0
        )
        with pytest.raises(RuntimeError):
            grad.norm.item()
