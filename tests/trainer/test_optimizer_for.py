"""`Task.optimizer_for`: optimizers that are made from the model's named parameters."""

import dataclasses
import json
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import SGD, AdamW

import swarm
from swarm.optim.shards import merge
from swarm.options import Options
from swarm.recipes import fingerprint
from swarm.recipes.forward import seeded_model
from swarm.storage import checkpoints
from swarm.sync.flat import CPU
from swarm.trainer.build import fit_options
from tests import tasks
from tests.coordinator.ranks import Ranks, commit, replay
from tests.harness import PATIENCE_S, metrics, new_state
from tests.reference import EXACT, final_weights
from tests.trainer import groups, named
from tests.trainer.test_plain_loop import dry_run, warnings  # noqa: F401

ALONE = {"up_codec": "none", "down_codec": "none", "outer_momentum": 0}  # delta mode is then the inner optimizer alone
STEADY = {"lr": named.PEAK, "min_lr": named.PEAK, "warmup_steps": 0}  # so that a run can be lengthened
MUON_ATOL = 1e-3  # it orthogonalizes in bf16, which magnifies a difference in the order of float sums


@pytest.mark.parametrize(("settings", "workers"), [(EXACT, 2), (ALONE, 1)], ids=["gradient", "delta"])
@pytest.mark.parametrize(("task", "atol"), [(named.grouped(), 1e-5), (named.muon(), MUON_ATOL)], ids=["named", "muon"])
def test_several_optimizers_on_tied_and_frozen_weights_equal_a_plain_loop(fleet, task, atol, settings, workers):
    fleet.train(task, workers, steps=12, warmup_steps=3, lr=named.PEAK, **settings)
    named.assert_equals_a_plain_loop(task, fleet.config, atol)


def test_every_optimizers_state_is_resumed_unless_a_parameter_has_moved_to_another(fleet, caplog):
    for steps in (5, 10):
        fleet.train(named.muon(), 1, steps=steps, **EXACT | STEADY)
    named.assert_equals_a_plain_loop(named.muon(), fleet.config, MUON_ATOL)
    assert "afresh" not in caplog.text
    moved = groups.stack(optimizer_for=partial(named.with_muon, for_muon=["embedding.weight"]))
    assert fleet.train(moved, 1, steps=12, **EXACT | STEADY).step == 12
    assert "embedding.weight had another optimizer before, so Muon starts afresh there" in caplog.text
    assert "rare.weight had another optimizer before, so AdamW starts afresh there" in caplog.text


def test_a_run_with_task_optimizer_goes_on_with_optimizer_for(fleet):
    fleet.train(groups.stack(optimizer=partial(AdamW, lr=named.PEAK)), 1, steps=4, **EXACT | STEADY)
    task = groups.stack(optimizer_for=lambda model: [AdamW(model.parameters(), lr=named.PEAK)])
    fleet.train(task, 1, steps=8, **EXACT | STEADY)
    named.assert_equals_a_plain_loop(task, fleet.config)


class Narrow(nn.Module):
    """Neither layer's parameters are views of the flat weights."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 3, 2).to(memory_format=torch.channels_last)
        self.head = nn.Linear(3, 1).bfloat16()
        self.in_order = [self.conv, self.head]

    def forward(self, inputs):
        return self.head(self.conv(inputs.view(-1, 4, 2, 2)).flatten(1).bfloat16())

    def optimizer(self):
        made = torch.optim.Adagrad([{"params": layer.parameters()} for layer in self.in_order], lr=0.1)
        made.register_step_post_hook(lambda *_: self.head.weight.data.clamp_(-0.125, 0.125))
        return made


@pytest.mark.parametrize("settings", [EXACT, ALONE], ids=["gradient", "delta"])
def test_the_optimizer_and_its_hooks_have_the_fp32_weights_of_bf16_and_channels_last_layers(fleet, tmp_path, settings):
    def by_position(parameters):
        made = torch.optim.Adagrad(parameters, lr=0.1)
        made.register_step_post_hook(lambda *_: parameters[2].data.clamp_(-0.125, 0.125))
        return made

    for folder, field in (("named", {"optimizer_for": Narrow.optimizer}), ("listed", {"optimizer": by_position})):
        fleet.train(tasks.regression(Narrow, **field), 1, steps=8, run_dir=tmp_path / folder, **settings)
    ours = final_weights(tmp_path / "named")
    torch.testing.assert_close(ours, final_weights(tmp_path / "listed"))
    assert ours["head.weight"].abs().max() == 0.125


def test_the_highest_rate_is_the_runs_and_what_is_left_out_or_ignored_is_named(fleet, dry_run, caplog):  # noqa: F811
    task = tasks.regression(optimizer_for=lambda model: [SGD([model[0].bias], 0.1), SGD(model[2].parameters(), 0.3)])
    fleet.train(task, 1, steps=2, local_steps=1, warmup_steps=0, lr=0.5)
    assert metrics(fleet.run_dir)[0]["lr"] == pytest.approx(0.3)
    assert "ignoring --lr 0.5: Task.optimizer_for has its own rate" in caplog.text
    for mode in ("delta", "gradient"):
        dry_run(task, mode=mode)
        with pytest.raises(swarm.SwarmError, match="not finite after one step"):
            dry_run(tasks.regression(optimizer_for=lambda model: SGD(model.parameters(), float("inf"))), mode=mode)
    assert caplog.text.count("Task.optimizer_for leaves out 0.weight, which will not be trained") == 3
    assert fit_options(Options(moment1_dtype="bf16"), task, None, True, False, CPU).moment1_dtype == "fp32"
    with pytest.raises(swarm.UsageError, match=r"--optimizer lbfgs and Task\.optimizer_for exclude each other"):
        new_state(task, optimizer="lbfgs", mode="gradient")


def with_scheduler(model):
    return (made := SGD(model.parameters())), torch.optim.lr_scheduler.StepLR(made, 1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda model: None, "returned NoneType: return a torch.optim.Optimizer or a list"),
        (lambda model: [], "returned an empty list"),
        (with_scheduler, "returned a tuple of SGD, StepLR: .* no scheduler"),
        (lambda model: [SGD(model.parameters()), AdamW([model.rare.bias])], "would step rare.bias more than once"),
        (lambda model: [SGD([model.head.weight]), SGD([model.embedding.weight])], "step embedding.weight more than"),
        (lambda model: SGD([nn.Parameter(torch.ones(3))]), r"gave SGD a tensor of shape \(3,\) that is not a param"),
        (lambda model: SGD(groups.Stack().parameters()), "not a parameter of the model that it was called with"),
        (lambda model: torch.optim.LBFGS(model.parameters()), "leave Task.optimizer_for out"),
    ],
)
def test_a_wrong_result_is_refused_at_the_start(make, message):
    with pytest.raises(swarm.UsageError, match=message):
        new_state(groups.stack(optimizer_for=make))


def test_wrong_fields_are_refused():
    with pytest.raises(swarm.UsageError, match=r"Task\.optimizer and Task\.optimizer_for exclude each other"):
        groups.stack(optimizer=SGD, optimizer_for=named.by_name)
    with pytest.raises(swarm.UsageError, match="optimizer_for must be a function of the model, not SGD"):
        groups.stack(optimizer_for=SGD(tasks.mlp().parameters()))
    with pytest.raises(swarm.UsageError, match=r"returned list, .* Task\.optimizer_for may return several"):
        new_state(groups.stack(optimizer=lambda parameters: [SGD(parameters)]))


def test_a_worker_whose_groups_differ_is_refused(fleet):
    def with_second(rate=0.2, layers=(2,)):
        rest = lambda model: [{"params": model[layer].parameters()} for layer in layers]  # noqa: E731
        return tasks.regression(optimizer_for=lambda model: [AdamW([model[0].bias]), SGD(rest(model), rate)])

    def difference(task):
        return fingerprint.task_difference(task, seeded_model(task, 0), run, with_optimizer=True)

    run = fingerprint.fingerprint_task(with_second(), seeded_model(with_second(), 0))
    assert difference(with_second()) is None
    assert "the optimizer is the built-in one here and AdamW" in difference(tasks.regression())
    fewer = tasks.regression(optimizer_for=lambda model: AdamW([model[0].bias]))
    assert "without a further group here and SGD" in difference(fewer)
    other = tasks.regression(optimizer_for=lambda model: AdamW([model[0].weight]))
    assert "for 0.weight" in difference(other)
    fleet.start(with_second())
    with pytest.raises(swarm.UsageError, match=r"SGD\(lr=0.4, .* for 2.bias, 2.weight .* here and SGD\(lr=0.2"):
        fleet.add(with_second(0.4)).result(PATIENCE_S)


def slicing(*sliced):
    """A placement that gives rank 1 all but the first two rows of these tensors, and rank 0 the rest."""
    pieces = [{"tensor": name, "rank": 0} for name in seeded_model(groups.stack(), 0).trained if name not in sliced]
    for name in sliced:
        pieces += [
            {"tensor": name, "rank": 0, "axis": 0, "stop": 2},
            {"tensor": name, "rank": 1, "axis": 0, "start": 2},
        ]
    return json.dumps({"pieces": pieces})


@pytest.mark.long
def test_a_sharded_coordinator_slices_all_but_muons_matrices_and_has_the_same_state(tmp_path):
    ranks, file = Ranks(tmp_path, 2), tmp_path / "placement.json"
    file.write_text(slicing("embedding.weight", "blocks.0.2.weight"))
    try:
        for task in ("grouped", "muon"):
            config = swarm.Config(run_dir=tmp_path / task, task=f"tests.trainer.named:{task}", **EXACT | STEADY)
            unbroken = checkpoints.load(commit(dataclasses.replace(config, run_dir=tmp_path / f"{task}-alone"), 9))
            commit(config, 3)
            for placement in (None, file):
                sharded = checkpoints.load(ranks.run(2, replay, dataclasses.replace(config, placement=placement), 3)[0])
            ours, theirs = merge(sharded.shards, sharded.placement), unbroken.shards[0]
            torch.testing.assert_close(dict(ours.tensors), dict(theirs.tensors), rtol=1e-6, atol=1e-6)
            assert sharded.placement.sliced() == ["embedding.weight", "blocks.0.2.weight"]
        file.write_text(slicing("rare.weight"))
        with pytest.raises(swarm.UsageError, match=r"rare\.weight cannot be sliced, since Muon"):
            ranks.run(2, replay, dataclasses.replace(config, placement=file), 1)
    finally:
        ranks.close()
