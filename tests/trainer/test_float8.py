"""`--precision fp8`, which a CPU emulates."""

import copy
import sys

import pytest
import torch
from torch import nn

import swarm
from swarm.trainer import float8
from tests import tasks
from tests.harness import PATIENCE_S, metrics, warnings
from tests.processes import TINY_GPT
from tests.trainer.passes import RECIPES, Passes, assert_near, llama
from tests.trainer.test_compile import use_backend


@pytest.fixture
def quantised(monkeypatch):
    """The role of each tensor that is quantised."""
    roles, real = [], float8._quantise
    monkeypatch.setattr(float8, "_quantise", lambda *given: roles.append(given[1].name) or real(*given))
    return roles


def test_a_layer_gives_the_results_of_torchaos_own():
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    found = []
    for is_ours in (True, False):
        torch.manual_seed(0)
        model, inputs = nn.Sequential(nn.Linear(32, 48)), torch.randn(3, 5, 32).bfloat16().requires_grad_()
        if is_ours:
            (layers := float8.Float8Layers(model, torch.device("cpu"), keeps_weights=True)).quantise_weights()
            with layers.around_pass(), torch.autocast("cpu"):
                outputs = model(inputs)
        else:
            outputs = convert_to_float8_training(model, config=Float8LinearConfig(emulate=True))(inputs)
        outputs.float().square().sum().backward()
        found.append([outputs, inputs.grad, *(each.grad for each in model.parameters())])
    torch.testing.assert_close(*found, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["llama", "qwen", "gpt", "hf-lora"])
def test_the_gradient_is_near_fp32s_however_memory_is_saved(name, quantised, caplog):
    (_, expected), (_, found) = (Passes(RECIPES[name], precision=each).gradient() for each in ("fp32", "fp8"))
    assert_near(found, expected, 0.4)
    assert set(quantised) == {"INPUT", "WEIGHT", "GRAD_OUTPUT"}
    lean = {"offload": "gradients", "recompute": "block", "micro_batch": None}
    assert_near(Passes(RECIPES[name], precision="fp8", **lean).gradient()[1], found, 1e-3)
    assert [each for each in warnings(caplog, "swarm") if "--offload" not in each] == []


def test_a_weight_is_quantised_once_a_step(quantised):
    passes, layers = Passes(RECIPES["llama"], precision="fp8", recompute="block"), 3 * 5  # but keys' and values'
    for step in (1, 2):
        passes.backward.clear()
        for sample in passes.samples:
            passes.backward.run([sample])
        assert quantised.count("WEIGHT") == step * layers
    assert quantised.count("GRAD_OUTPUT") == 2 * layers * len(passes.samples)


def test_the_next_step_has_the_new_weights():
    passes, fresh = (Passes(RECIPES["gpt"], precision="fp8") for _ in range(2))
    passes.gradient()
    for each in (passes, fresh):
        each.model.weights.mul_(0.7)
    assert passes.gradient()[1].equal(fresh.gradient()[1])


def test_outside_a_pass_and_in_a_copy_a_layer_is_plain_and_uses_its_own_weights():
    model, inputs = nn.Sequential(nn.Linear(32, 32)), torch.randn(4, 32)
    (layers := float8.Float8Layers(model, torch.device("cpu"), keeps_weights=True)).quantise_weights()
    with layers.around_pass(), torch.autocast("cpu"):
        (teacher := copy.deepcopy(model))[0].weight.data.mul_(-5)
        assert teacher(inputs).equal(nn.functional.linear(inputs, *teacher.parameters()))
    model[0].weight.data.mul_(3)
    assert model(inputs).equal(nn.functional.linear(inputs, *model.parameters()))


def test_the_quantised_weights_do_not_count_as_activations():
    found = {}
    for precision in ("bf16", "fp8"):
        (
            passes := Passes(llama(width=512, head_size=128, ffn_width=512), precision=precision, micro_batch=None)
        ).gradient()
        found[precision] = passes.backward.sample_bytes
    assert found["fp8"] < 1.1 * found["bf16"]


@pytest.mark.long
def test_it_compiles_into_one_graph(monkeypatch, caplog):
    from torch._dynamo.testing import CompileCounterWithBackend

    use_backend(monkeypatch, counter := CompileCounterWithBackend("aot_eager"))
    try:
        compiled, plain = (
            Passes(RECIPES["gpt"], precision="fp8", compile=each).gradient()[1] for each in (True, False)
        )
    finally:
        torch.compiler.reset()
    assert_near(compiled, plain, 0.05)
    assert counter.frame_count == 1 and "cannot compile" not in caplog.text


@pytest.mark.long
def test_it_learns_as_fp32_does(fleet, tmp_path):
    repeatable = {"up_codec": "none", "down_codec": "none", "outer_momentum": 0, "validation_fraction": 0}
    repeatable |= {"outer_lr": 1, "lr": 3e-3}  # at a learning rate that overshoots, any rounding grows
    for precision in ("fp32", "fp8"):
        fleet.start(None, run_dir=tmp_path / precision, model="llama", steps=100, **TINY_GPT | repeatable)
        fleet.add(None, precision=precision).result(PATIENCE_S)
        fleet.finish()
    expected, found = ([line["loss"] for line in metrics(tmp_path / each)] for each in ("fp32", "fp8"))
    assert found[-1] < found[0] - 1
    assert sum(found[-5:]) == pytest.approx(sum(expected[-5:]), rel=0.02) and found != expected


def test_a_model_without_a_suitable_layer_trains_in_bf16_with_a_warning(fleet, caplog):
    fleet.start(task := tasks.regression(lambda: tasks.mlp(30)), steps=4)
    fleet.add(task, precision="fp8").result(PATIENCE_S)
    assert "computing in bf16: fp8 needs nn.Linear layers whose sizes are multiples of 16" in caplog.text


def test_without_torchao_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchao", None)
    with pytest.raises(swarm.UsageError, match=r"--precision fp8 needs torchao: .* `pip install '\.\[fp8\]'`"):
        Passes(RECIPES["gpt"], precision="fp8")
