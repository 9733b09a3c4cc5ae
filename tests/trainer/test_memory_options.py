"""The options in whole runs."""

import hashlib
import re
from collections import defaultdict

import pytest
import torch
from torch import nn

import swarm
from swarm.cli.parser import build_parser
from swarm.options import Options
from swarm.worker.weights import WeightSync
from tests import hf, reference, tasks
from tests.harness import FOREVER, PATIENCE_S, metrics, until
from tests.processes import TINY_GPT, flags
from tests.reference import EXACT, final_weights

LEAN = {"gradient_dtype": "bf16", "moment1_dtype": "bf16", "moment2_dtype": "bf16"}
OFFLOADED = {"offload": ["replica", "optimizer", "gradients", "residuals"]}
ALONE = {"up_codec": "none", "down_codec": "none", "outer_momentum": 0}  # then it does not matter when commits come
CHOICES = [
    {"precision": "fp32"},
    {"precision": "bf16", "recompute": "block", "head_chunks": 3} | LEAN,
    {"precision": "fp16", "recompute": ["qkv", "norm", "swiglu"], "attention_chunks": 2},
    {"precision": "auto"} | OFFLOADED,
]


@pytest.fixture
def made(monkeypatch):
    """The MicroBatchRunners of a run's workers."""
    runners, create = [], WeightSync.__init__

    def noting(weights, plan, trainer):
        create(weights, plan, trainer)
        runners.append(trainer.runner)

    monkeypatch.setattr(WeightSync, "__init__", noting)
    return runners


def run(fleet, where, choices, task=None, **settings):
    fleet.start(task, min_workers=len(choices), **settings)
    running = [fleet.add(task, f"w{number}", device=where, **options) for number, options in enumerate(choices)]
    summary = fleet.finish()
    for ended in running:
        ended.result(PATIENCE_S)
    return summary


@pytest.mark.parametrize("mode", ["delta", "gradient"])
def test_workers_with_different_options_train_one_run_and_keep_equal_replicas(fleet, where, monkeypatch, caplog, mode):
    replicas, apply = defaultdict(list), WeightSync.apply

    def noting(weights, commit, *rest):
        apply(weights, commit, *rest)
        replicas[commit.version].append((weights.local.runner.options, hashlib.sha256(weights.replica.values).digest()))

    def all_took_part():
        status = fleet.coordinator.status()
        held_by_all = [version for version, each in replicas.copy().items() if len(dict(each)) == len(CHOICES)]
        return status.step >= 40 and all(each.contributions for each in status.workers) and max([0, *held_by_all]) >= 5

    monkeypatch.setattr(WeightSync, "apply", noting)
    settings = TINY_GPT | {"model": "llama", "mode": mode, "batch_size": 32, "validation_fraction": 0}
    fleet.start(None, min_workers=len(CHOICES), steps=FOREVER, warmup_steps=4, **settings)
    running = [fleet.add(None, f"w{number}", device=where, **options) for number, options in enumerate(CHOICES)]
    until(all_took_part)
    assert fleet.coordinator.stop().loss < 0.85 * metrics(fleet.run_dir)[0]["loss"]
    for ended in running:
        ended.result(PATIENCE_S)
    assert all(len({digest for _, digest in each}) == 1 for each in replicas.values())
    assert "differs" not in caplog.text  # from the coordinator's
    assert "dropped a lease" not in caplog.text


@pytest.mark.parametrize("model", ["gpt", "llama", "lora"])
def test_a_worker_learns_the_same_whatever_it_chooses(fleet, where, tmp_path, model):
    """The first worker in bf16 downloads LoRA's frozen weights, and the second has them from the cache."""
    what = TINY_GPT | {"model": model, "lr": 3e-3}  # at a learning rate that overshoots, any rounding grows
    if model == "lora":
        what = {"model": hf.model(tmp_path / "base"), "lora_rank": 4, "context": 16}
    losses = []
    for number, options in enumerate([CHOICES[1], CHOICES[1] | OFFLOADED, CHOICES[2], CHOICES[0]]):
        run(fleet, where, [options], run_dir=tmp_path / str(number), steps=16, validation_fraction=0, **what | ALONE)
        losses.append([line["loss"] for line in metrics(tmp_path / str(number))])
    *lean, plain = losses
    assert plain[-1] < plain[0] - 0.02
    assert lean == [pytest.approx(plain, rel=0.01)] * 3


def plain_descent(loss_factor, **more):
    def loss(model, batch):
        return tasks.squared_error(model, batch) * loss_factor

    return tasks.regression(loss=loss, optimizer=lambda given: torch.optim.SGD(given, lr=0.1 / loss_factor), **more)


@pytest.mark.parametrize("mode", ["delta", "gradient"])
@pytest.mark.parametrize("loss_factor", [1e-7, 1e3])
def test_fp16_loses_no_step_to_gradients_that_are_too_small_or_too_large(
    fleet, where, made, tmp_path, mode, loss_factor
):
    settings, ends = ALONE | {"mode": mode, "steps": 12, "clip_norm": 0}, []
    for precision in ("fp32", "fp16"):
        options = {"precision": precision, "micro_batch": 5}
        run(fleet, where, [options], plain_descent(loss_factor), run_dir=tmp_path / precision, **settings)
        ends.append(final_weights(tmp_path / precision))
    start = reference.build(plain_descent(1), fleet.config).state_dict()
    for name, first in start.items():
        assert (ends[1][name] - ends[0][name]).norm() < 0.02 * (ends[0][name] - first).norm()
    precision = made[1].precision
    assert (precision.name, precision.loss_scale < 2**16) == ("fp16", loss_factor > 1)


def test_a_model_that_fp16_cannot_hold_goes_on_in_fp32(fleet, where, caplog):
    class Loud(nn.Sequential):
        def forward(self, inputs):
            return self[2](self[1](self[0](inputs * 1e6) / 1e6) - self[0](inputs * 1e6) / 1e7)

    task = tasks.regression(lambda: Loud(*tasks.mlp()))
    run(fleet, where, [{"precision": "fp16"}], task, steps=10, **EXACT)
    assert caplog.text.count("going on in fp32") == 1
    reference.assert_equals_one_process(task, fleet.config)


def test_one_kind_of_16_bits_does_not_mix_with_the_other(fleet):
    fleet.start(task := tasks.regression(lambda: tasks.mlp().bfloat16()))
    with pytest.raises(swarm.UsageError, match="--precision fp16 does not mix"):
        fleet.add(task, precision="fp16").result(PATIENCE_S)


def test_options_that_do_not_apply_are_named_and_the_rest_kept(fleet, made, caplog):
    options = {"recompute": ["ffn", "norm"], "head_chunks": 2, "attention_chunks": 2, "offload": "replica"} | LEAN
    options |= {"reduce": "all-to-all", "memory_fraction": 0.5}
    run(fleet, "cpu", [options], tasks.regression(), steps=4, mode="gradient")
    assert re.findall(r"ignoring (.*?):", caplog.text) == [
        "--recompute norm ffn",
        "--attention-chunks 2",
        "--reduce all-to-all",
        "--memory-fraction 0.5",
        "--head-chunks 2",
        "--offload replica",
        "--moment1-dtype bf16",
        "--moment2-dtype bf16",
    ]
    assert made[0].options == Options(device="cpu", threads=1, precision="fp32", gradient_dtype="bf16")


@pytest.mark.parametrize(
    ("task", "settings", "expected"), [(None, {}, "bf16"), (None, EXACT, "fp32"), ("own", {}, "fp32")]
)
def test_auto_precision_spares_exact_runs_and_the_users_own_code(fleet, made, monkeypatch, task, settings, expected):
    monkeypatch.setattr("swarm.trainer.precision.fast_precision", lambda device: "bf16")
    what = {} if task else TINY_GPT | {"validation_fraction": 0}
    run(fleet, "cpu", [{}], task and tasks.regression(), steps=1, **what | settings)
    assert made[0].options.precision == expected


def test_a_tasks_own_optimizer_takes_a_lean_gradient(fleet, where):
    task = tasks.regression(optimizer=lambda given: torch.optim.RMSprop(given, lr=3e-3))
    summary = run(fleet, where, [{"gradient_dtype": "bf16", "offload": "gradients"}], task)
    assert summary.validation_loss < 0.2 * reference.validation_loss(task, reference.build(task, fleet.config))


@pytest.mark.long
def test_swarm_train_hands_the_options_on_and_prints_the_profile(shell):
    options = ["--recompute", "swiglu", "qkv", "--head-chunks=2", "--precision=bf16", "--profile", "--offload=replica"]
    settings = flags(run_dir=shell.run_dir, steps=12, validation_fraction=0, workers=1, **TINY_GPT)
    output = shell.swarm("train", *options, *settings).ends()
    assert "ignoring --recompute swiglu qkv" in output
    total, phases = re.search(r"local-1 took ([\d.]+) ms a step over 12 steps: (.*)", output).groups()
    times = {name: float(time) for name, time in map(str.split, phases.split(", "))}
    assert times.keys() == {"data", "forward", "backward", "norm", "optimizer", "encode", "commit", "waiting"}
    assert sum(times.values()) == pytest.approx(float(total), abs=0.5)
    assert min(times["forward"], times["backward"]) > 0


def test_options_survive_the_command_line():
    options = Options(device="cpu", compile=True, micro_batch=3, **CHOICES[2] | OFFLOADED | LEAN)
    given = vars(build_parser().parse_args(["worker", "join.txt", *options.flags()]))
    assert Options(**{name: value for name, value in given.items() if hasattr(Options, name)}) == options
    assert Options(recompute=["none"]) == Options()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recompute": ["block", "all"]}, "--recompute cannot be 'all': choose among swiglu, norm, ffn"),
        ({"offload": "weights"}, "--offload cannot be 'weights': choose among replica, optimizer"),
        ({"precision": "fp4"}, "--precision cannot be 'fp4': choose auto or fp32 or tf32 or bf16 or fp16 or fp8"),
        ({"memory_fraction": 80}, "--memory-fraction cannot be 80: expected float <= 1"),
        ({"reduce": "ring"}, "--reduce cannot be 'ring': choose reduce-scatter or all-to-all"),
        ({"moment2_dtype": "fp16"}, "--moment2-dtype cannot be 'fp16': choose fp32 or bf16"),
        ({"head_chunks": 0}, "--head-chunks cannot be 0"),
    ],
)
def test_a_wrong_option_is_refused_before_anything_starts(tmp_path, options, message):
    with pytest.raises(swarm.UsageError, match=message):
        swarm.Worker("join.txt", **options)
    with pytest.raises(swarm.UsageError, match=message):
        swarm.train(None, swarm.Config(run_dir=tmp_path / "run"), **options)
    assert not (tmp_path / "run").exists()
