"""A Task behaves as in a plain loop: its modes, its random draws, its optimizer and its validation."""

import dataclasses
import json
import random

import numpy as np
import peft
import pytest
import torch
import transformers
from torch import nn

import swarm
from swarm.cli.dry_run import estimate
from swarm.options import Options
from swarm.recipes import fingerprint
from swarm.recipes.forward import seeded_model
from swarm.recipes.training_mode import enter_training_mode, keep_eval_until_trained, report_training_mode
from tests import hf, reference, tasks
from tests.harness import metrics, warnings
from tests.reference import EXACT, final_weights


@pytest.fixture
def dry_run(monkeypatch, tmp_path):
    monkeypatch.setattr("swarm.trainer.rehearsal._TIMING_S", 1e-9)

    def run(task, **settings):
        monkeypatch.setattr(tasks, "rehearsed", task, raising=False)
        config = swarm.Config(task=task and "tests.tasks:rehearsed", run_dir=tmp_path / "dry", **settings)
        return estimate(config, 2, Options(device="cpu", threads=1))

    return run


def in_eval_mode(model):
    return {name for name, module in model.named_modules() if not module.training}


class Backbone(nn.Sequential):
    @classmethod
    def from_pretrained(cls):
        return cls(nn.Linear(tasks.WIDTH, tasks.WIDTH), nn.Dropout(0.1)).eval()


class Distilled(nn.Module):
    """`backbone` is in eval mode by accident, and the other three on purpose."""

    def __init__(self):
        super().__init__()
        self.backbone, self.teacher = Backbone.from_pretrained(), Backbone.from_pretrained()
        self.frozen = Backbone.from_pretrained().requires_grad_(False)
        self.norm, self.head = nn.BatchNorm1d(tasks.WIDTH).eval(), nn.Linear(tasks.WIDTH, 1)

    def forward(self, inputs):
        with torch.no_grad():
            taught = self.teacher(inputs)
        return self.head(self.norm(self.backbone(inputs) + self.frozen(inputs) + taught))


def noting_modes(model, seen, **more):
    def loss(model, batch):
        result = tasks.squared_error(model, batch)
        if torch.is_grad_enabled():
            seen.append(in_eval_mode(model))
        return result

    return tasks.regression(model, loss, **more)


@pytest.mark.parametrize("mode", ["delta", "gradient"])
def test_a_model_that_comes_in_eval_mode_trains_in_training_mode(fleet, dry_run, mode):
    seen = []
    task = noting_modes(lambda: tasks.mlp().eval(), seen)
    dry_run(task, mode=mode)
    rehearsed = len(seen)
    fleet.train(task, workers=1, mode=mode, steps=4)
    assert len(seen) > rehearsed > 0
    assert not any(seen)


def test_a_pretrained_backbone_trains_with_dropout_but_teachers_and_a_fixed_norm_do_not(fleet, caplog):
    seen = []
    fleet.train(noting_modes(Distilled, seen), workers=1, steps=4)
    fixed = {"norm", "teacher", "teacher.0", "teacher.1", "frozen", "frozen.0", "frozen.1"}
    assert seen and all(modes == fixed for modes in seen)
    assert final_weights(fleet.run_dir)["norm.num_batches_tracked"] == 0
    assert "workers put backbone, teacher in training mode" in caplog.text


def test_before_lease_keeps_a_backbone_in_eval_mode(fleet):
    seen = []
    fleet.train(noting_modes(Distilled, seen, before_lease=lambda model: model.backbone.eval()), workers=1, steps=4)
    assert seen and all("backbone.1" in modes and "head" not in modes for modes in seen)


def test_a_backbone_that_first_runs_without_gradients_still_gets_its_dropout():
    part, inputs = Backbone.from_pretrained().train(), torch.ones(1, tasks.WIDTH)
    keep_eval_until_trained(part)
    modes = []
    for with_gradients in (False, True, False):
        with torch.set_grad_enabled(with_gradients):
            part(inputs)
        modes.append(part[1].training)
    assert modes == [False, True, True]


def test_the_modes_of_models_from_transformers_and_peft(tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=9, **sizes)).save_pretrained(tmp_path)

    def loaded():
        return transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)

    lora = peft.LoraConfig(r=1, target_modules=["query"], lora_dropout=0.1)
    for model in (loaded(), nn.Sequential(loaded().bert, nn.Linear(8, 1)), peft.get_peft_model(loaded(), lora)):
        assert in_eval_mode(model)
        enter_training_mode(model)
        assert not in_eval_mode(model)
    chosen = loaded().train()
    chosen.bert.eval()
    assert not enter_training_mode(chosen)
    assert in_eval_mode(chosen) == {f"bert.{name}".rstrip(".") for name, _ in chosen.bert.named_modules()}


def test_a_frozen_norm_and_an_overridden_train_are_heeded_and_a_doubtful_part_is_named(caplog):
    class Guarded(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[0].eval()
            return self

    whole = nn.Sequential(nn.BatchNorm1d(2), nn.BatchNorm1d(2).requires_grad_(False)).eval()
    guarded, doubtful = Guarded(nn.Dropout(), nn.Linear(2, 2)), nn.Sequential(tasks.mlp().eval(), nn.Dropout())
    for model in (whole, guarded, doubtful):
        report_training_mode(model, enter_training_mode(model))
    assert [in_eval_mode(each) for each in (whole, guarded, doubtful)] == [{"1"}, {"0"}, {"0", "0.0", "0.1", "0.2"}]
    (warning,) = warnings(caplog)
    assert warning.startswith("0 will be trained in eval mode")


def test_lbfgs_warns_of_the_dropout_that_training_mode_switches_on(dry_run, caplog):
    task = tasks.regression(lambda: nn.Sequential(Backbone.from_pretrained(), nn.Linear(tasks.WIDTH, 1)).eval())
    dry_run(task, optimizer="lbfgs", mode="gradient", batch_size=512)
    assert warnings(caplog) == [
        "L-BFGS takes the noise of dropout for curvature, and may diverge: set the rate of 0.1 to 0"
    ]


def test_every_start_of_a_worker_draws_anew_even_if_the_task_seeds_and_copies_its_model(fleet):
    draws = []

    def model():
        tasks.seed_everything()
        return tasks.mlp()

    def loss(model, batch):
        if model.training:
            draws.extend([random.random(), np.random.rand(), torch.rand((), dtype=torch.float64).item()])
        return tasks.squared_error(model, batch)

    task = tasks.regression(model, loss, before_lease=lambda own: swarm.parallel.frozen_copy(model, own))
    for steps in (8, 16):
        fleet.train(task, workers=1, steps=steps)
    assert len(set(draws)) == len(draws) >= 3 * 16


def test_grpo_builds_its_copies_without_reseeding_the_worker():
    def policy():
        tasks.seed_everything()
        return tasks.Tagger()

    task, draws = swarm.grpo(policy, [[1, 2]], lambda *_: 0.0), []
    for seed in (1, 2):
        model = task.model()
        tasks.seed_everything(seed)
        task.before_lease(model)
        draws += [random.random(), np.random.rand(), torch.rand(()).item()]
    assert len(set(draws)) == 6


def with_sgd(rate=0.2, kept=slice(None)):
    return tasks.regression(optimizer=lambda parameters: torch.optim.SGD(parameters[kept], lr=rate))


def test_parameters_that_the_optimizer_omits_are_named(fleet, dry_run, caplog):
    fleet.start(with_sgd(kept=slice(1, 3)))
    dry_run(with_sgd(kept=slice(1, 3)))
    assert caplog.text.count("Task.optimizer leaves out 0.weight, 2.bias, which will not be trained") == 2


@pytest.mark.parametrize("mode", ["delta", "gradient"])
def test_the_lr_of_a_tasks_optimizer_falls_to_min_lr_and_is_the_one_reported(fleet, mode):
    rates = []

    def optimizer(parameters):
        made = torch.optim.SGD([{"params": parameters[:2], "lr": 0.02}, {"params": parameters[2:]}], lr=0.2)
        made.register_step_pre_hook(lambda *_: rates.append([group["lr"] for group in made.param_groups]))
        return made

    settings = {"steps": 8, "local_steps": 1, "warmup_steps": 0, "lr": None, "min_lr": 0.05}
    fleet.train(tasks.regression(optimizer=optimizer), workers=1, mode=mode, **settings)
    expected = [reference.rate(dataclasses.replace(fleet.config, lr=0.2), step) for step in range(8)]
    assert np.array(rates) == pytest.approx(np.outer(expected, [0.1, 1]))
    assert [line["lr"] for line in metrics(fleet.run_dir)] == pytest.approx(expected)
    assert fleet.coordinator.status().lr == pytest.approx(expected[-1])


def test_flags_that_do_not_apply_are_named_and_a_resume_claims_no_change(fleet, dry_run, caplog):
    fleet.train(with_sgd(), workers=1, steps=4)
    fleet.train(with_sgd(), workers=1, steps=8, lr=0.5, weight_decay=0.3, clip_norm=2)
    assert "ignoring --lr 0.5, --weight-decay 0.3: Task.optimizer has its own rate" in caplog.text
    assert [line.split()[0] for line in warnings(caplog) if "from here on" in line] == ["--steps", "--clip-norm"]
    dry_run(tasks.regression(), optimizer="sgd", beta1=0.5, beta2=0.9)
    assert "ignoring --beta2 0.9: --optimizer sgd has no such setting" in caplog.text


def test_min_lr_is_checked_against_the_lr_that_applies(fleet, dry_run, tmp_path):
    llama = {"model": "llama", "init_from": hf.llama(tmp_path / "base", "qwen3"), "context": 8}
    for task, settings, message in (
        (with_sgd(1e-4), {"min_lr": 5e-4}, "--min-lr 0.0005 is above 0.0001, the peak rate of Task.optimizer"),
        (tasks.regression(), {"min_lr": 1}, "--min-lr 1 is above --lr 0.001, this model's default"),
        (None, llama | {"min_lr": 1e-4}, "--min-lr 0.0001 is above --lr 5e-05, this model's default"),
    ):
        with pytest.raises(swarm.UsageError, match=message):
            fleet.start(task, lr=None, **settings)
        with pytest.raises(swarm.UsageError, match=message):
            dry_run(task, **settings)
    assert dry_run(with_sgd(), lr=1e-3, min_lr=0.1).steps == 1000


def test_a_run_that_was_saved_with_too_high_a_min_lr_resumes_on_its_schedule(fleet, caplog):
    task, settings = with_sgd(1e-3), {"workers": 1, "warmup_steps": 0, "lr": 1e-2} | EXACT
    fleet.train(task, steps=2, **settings)
    record = json.loads((fleet.run_dir / "run.json").read_text())
    record["settings"]["min_lr"] = 5e-3
    (fleet.run_dir / "run.json").write_text(json.dumps(record))
    fleet.train(task, steps=4, min_lr=5e-3, **settings)
    assert "so the rate falls to 0.0005" in caplog.text
    assert metrics(fleet.run_dir)[2]["lr"] == pytest.approx(7.5e-4)
    with pytest.raises(swarm.UsageError, match=r"--min-lr 0\.006 is above 0\.001"):
        fleet.train(task, steps=6, min_lr=6e-3, **settings)


def slope_by_autograd(model, batch):
    inputs = batch[0].clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
    return (slope - 1).square().mean()


def slope_by_transform(model, batch):
    return (torch.func.grad(lambda inputs: model(inputs).sum())(batch[0]) - 1).square().mean()


@pytest.mark.parametrize("loss", [slope_by_autograd, slope_by_transform])
def test_a_loss_that_needs_gradients_trains_validates_and_is_compared(fleet, caplog, loss):
    task, model = tasks.regression(loss=loss), tasks.mlp()
    summary = fleet.train(task, workers=1, steps=16, eval_every=4)
    model.load_state_dict(final_weights(fleet.run_dir))
    assert summary.validation_loss == pytest.approx(loss(model, task.validation[:]).item(), rel=1e-5)
    assert summary.validation_loss < metrics(fleet.run_dir)[0]["loss"]
    assert "validation failed" not in caplog.text
    assert fingerprint.fingerprint_task(task, seeded_model(task, 0)).loss is not None


@pytest.mark.parametrize("mode", ["delta", "gradient"])
def test_a_dry_run_takes_one_real_step(dry_run, mode):
    moved = []

    class Noting(torch.optim.SGD):
        def step(self):
            before = self.param_groups[0]["params"][0].clone()
            super().step()
            moved.append(not self.param_groups[0]["params"][0].equal(before))

    dry_run(tasks.regression(optimizer=lambda parameters: Noting(parameters, lr=0.1)), mode=mode)
    assert moved == [True]
    with pytest.raises(RuntimeError, match="does not support dense gradients"):
        dry_run(tasks.regression(optimizer=torch.optim.SparseAdam), mode=mode)
    with pytest.raises(swarm.SwarmError, match="not finite after one step"):
        dry_run(with_sgd(float("inf")), mode=mode)


@pytest.mark.parametrize(
    ("settings", "told"),
    [
        ({"steps": 6}, ("only 1 round (6 steps with --local-steps 10)", "Give --local-steps 1 and at least 20 steps")),
        ({"steps": 70}, ("only 7 rounds", "Give --local-steps 3")),
        ({"steps": 70, "local_steps": 3}, ()),
        ({"steps": 6, "mode": "gradient"}, ()),
        ({"steps": 6, "up_codec": "none", "down_codec": "none"}, ()),
    ],
)
def test_a_run_that_is_too_short_for_its_rounds_is_told_the_way_out(fleet, dry_run, caplog, settings, told):
    settings = {"local_steps": 10} | settings
    fleet.start(tasks.regression(), **settings)
    dry_run(tasks.regression(), **settings)
    assert len(warnings(caplog)) == 2 * bool(told)
    assert all(part in warning for part in told for warning in warnings(caplog))
