"""The kinds of model that a loop may bring, and those that are refused."""

import copy

import peft
import pytest
import torch
from torch import nn

import swarm
from tests.harness import FOREVER, PATIENCE_S, warnings
from tests.loop import loops
from tests.loop.loops import (
    CLASSES,
    FEATURES,
    assert_holds,
    final_weights,
    finish,
    in_thread,
    mlp,
    seeded,
    start,
    train,
)


class Assorted(nn.Module):
    """With tied weights, BatchNorm, a frozen layer, a kernel in channels_last and a buffer that is not saved."""

    def __init__(self):
        super().__init__()
        self.fixed = nn.Linear(FEATURES, FEATURES).requires_grad_(False)
        self.convolution = nn.Conv2d(4, 4, 3, padding=1).to(memory_format=torch.channels_last)
        self.norm = nn.BatchNorm1d(FEATURES)
        self.first, self.second = nn.Linear(FEATURES, FEATURES), nn.Linear(FEATURES, FEATURES)
        self.second.weight = self.first.weight
        self.head = nn.Linear(FEATURES, CLASSES)
        self.register_buffer("cache", torch.rand(3), persistent=False)

    def forward(self, inputs):
        hidden = self.norm(inputs + self.fixed(inputs) + self.convolution(inputs.view(-1, 4, 2, 2)).flatten(1))
        return self.head(hidden + self.second(self.first(hidden).relu()))


@pytest.mark.parametrize("dtypes", [("float32", "float32"), ("bfloat16", "bfloat16"), ("float32", "bfloat16")])
def test_tied_frozen_and_16_bit_weights_and_batch_norm(fleet, dtypes):
    join = start(fleet, min_workers=2)
    models = [seeded(Assorted, seed).to(getattr(torch, dtype)) for seed, dtype in enumerate(dtypes)]
    fixed, first = models[0].fixed.weight.clone(), in_thread(train, join, models[0])
    fleet.coordinator.wait_for_workers(1, timeout=PATIENCE_S)
    finish(fleet, first, in_thread(train, join, models[1]))
    final = final_weights(fleet.run_dir)
    (loaded := Assorted().to(fixed.dtype)).load_state_dict(final)
    assert loops.accuracy(loaded) > 0.95
    assert (
        loaded.fixed.weight.equal(fixed)
        and loaded.norm.running_var.min() > 1.2
        and loaded.norm.num_batches_tracked > 20
    )
    for model in models:
        assert_holds(model, final)
        assert model.second.weight is model.first.weight and not model.convolution.weight.is_contiguous()


def test_rounding_to_16_bits_is_not_sent_as_training(fleet):
    """An fp32 worker sets a weight that bf16 cannot hold, and a bf16 worker that trains nothing must leave it so."""
    exact = {"up_codec": "none", "down_codec": "none", "outer_lr": 1.0, "outer_momentum": 0.0}
    join, weight = start(fleet, **exact), 1 + 2**-10

    def build(value):
        model = nn.ParameterDict({"w": nn.Parameter(torch.tensor([value]))})
        for name in ("constant", "statistic"):
            model.register_buffer(name, torch.tensor([value]))
        return model

    with swarm.join(join, build(weight)):
        pass
    with swarm.join(join, model := build(0.0).bfloat16()) as run:
        while not run.finished:
            model.statistic.fill_(3)
            run.step(12)
    fleet.finish()
    final = {name: each.item() for name, each in final_weights(fleet.run_dir).items()}
    assert final == {"w": weight, "constant": weight, "statistic": 3}


def adapted(base_seed=0, seed=0, dtype=torch.float32):
    base = seeded(
        lambda: nn.Sequential(nn.Linear(FEATURES, 4096), nn.ReLU(), nn.Linear(4096, 64), nn.Linear(64, CLASSES)),
        base_seed,
    )
    return seeded(lambda: peft.get_peft_model(base.to(dtype), peft.LoraConfig(r=4, target_modules=["3"])), seed)


def test_only_adapters_travel_and_the_base_is_compared(fleet):
    join, models = start(fleet, min_workers=2), [adapted(seed=1), adapted(seed=2, dtype=torch.bfloat16)]
    first = in_thread(train, join, models[0])
    fleet.coordinator.wait_for_workers(1, timeout=PATIENCE_S)
    with pytest.raises(swarm.UsageError, match=r"frozen base_model\.model\.0\.weight has other values"):
        swarm.join(join, adapted(base_seed=1))
    with pytest.raises(swarm.UsageError, match="has other values"):
        next(swarm.follow(adapted(base_seed=1), join))
    next(swarm.follow(followed := adapted(seed=3), join))
    assert followed.base_model.model[3].lora_A.default.weight.equal(models[0].base_model.model[3].lora_A.default.weight)

    summary = finish(fleet, first, in_thread(train, join, models[1]))
    final, base_bytes = final_weights(fleet.run_dir), 4 * 4096 * (FEATURES + 64)
    assert len(final) == 2 and all("lora_" in name for name in final)
    assert summary.bytes_up + summary.bytes_down < base_bytes / 10
    assert not (loaded := adapted(seed=4)).load_state_dict(final, strict=False).unexpected_keys
    assert loops.accuracy(loaded) > 0.9
    for model in models:
        assert_holds(model, final)


def test_many_frozen_parameters_are_a_base_too(fleet, monkeypatch):
    monkeypatch.setattr("swarm.loop.tensors._MAX_FROZEN_BYTES", 1000)
    model = seeded(Assorted)
    finish(fleet, in_thread(train, start(fleet, steps=8), model))
    assert model.load_state_dict(final_weights(fleet.run_dir), strict=False) == (["fixed.weight", "fixed.bias"], [])


def untied():
    model = Assorted()
    model.second.weight = nn.Parameter(model.first.weight.clone())
    return model


def with_layer(name, layer):
    setattr(model := Assorted(), name, layer)
    return model


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: with_layer("head", nn.Linear(FEATURES, 7)), r"head.weight is \(7, 16\) .* here and \(6, 16\)"),
        (lambda: with_layer("more", nn.Linear(1, 1)), "more.weight is .* here and absent in the run"),
        (lambda: with_layer("fixed", nn.Linear(FEATURES, FEATURES)), r"\(trained\) here and .* \(frozen\) in the run"),
        (untied, "second.weight is .* here and absent in the run"),
    ],
)
def test_another_model_is_refused_and_left_as_it_was(fleet, build, message):
    with swarm.join(join := start(fleet, steps=FOREVER), Assorted()):
        before = copy.deepcopy((other := build()).state_dict())
        with pytest.raises(swarm.UsageError, match=message):
            swarm.join(join, other)
    assert_holds(other, before)


def with_zero_3():
    (model := mlp())[0].weight.ds_id = 0
    return model


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: mlp().requires_grad_(False), "nothing to train"),
        (lambda: nn.LazyLinear(2), "is lazy"),
        (lambda: nn.Linear(2, 2, device="meta"), "meta device"),
        (lambda: nn.Linear(2, 2, dtype=torch.complex64), "real numbers"),
        (lambda: type("DeepSpeedEngine", (nn.Linear,), {"__module__": "deepspeed.runtime.engine"})(2, 2), "DeepSpeed"),
        (with_zero_3, "DeepSpeed"),
    ],
)
def test_a_model_that_cannot_work_is_refused_before_dialling(build, message):
    with pytest.raises(swarm.UsageError, match=message):
        swarm.join("no such file, which would be waited for", build())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.fixed.requires_grad_(True), "trains fixed.weight, fixed.bias, which swarm would not"),
        (lambda model: setattr(model, "head", nn.Linear(FEATURES, CLASSES)), "trains head.weight"),
        (lambda model: setattr(model.norm, "num_batches_tracked", torch.zeros(())), "num_batches_tracked changed"),
    ],
)
def test_a_change_that_would_not_be_synchronised_ends_the_loop_and_not_the_run(fleet, change, message):
    join, model = start(fleet, steps=FOREVER), Assorted()
    with pytest.raises(swarm.UsageError, match=message):
        train(join, model, each_step=lambda run, step: step == 20 and change(model) and False)
    assert fleet.coordinator.stop().state == "stopped"


def test_a_layer_may_be_frozen_for_a_while_and_a_frozen_one_that_changes_gets_a_warning(fleet, caplog):
    def each_step(run, step):
        model.head.requires_grad_(step > 30)
        model.fixed.bias.data += 0.01

    model = seeded(Assorted)
    finish(fleet, in_thread(train, start(fleet), model, each_step=each_step))
    (warning,) = warnings(caplog)
    assert warning.startswith("the frozen fixed.bias changed")
