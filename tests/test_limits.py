"""Limits in the Python API, the sizes that they rest on, and the large settings that must go on working."""

import functools
import math
import re
import typing

import pytest
import torch

import swarm
from swarm import host, limits
from swarm.cli import dry_run as command
from swarm.cli import weights
from swarm.options import Options
from swarm.recipes.factory import build_job
from swarm.recipes.forward import seeded_model
from swarm.recipes.job import check_memory
from swarm.recipes.order import sample_indices
from swarm.recipes.text.data.samples import TextSequences
from swarm.recipes.text.data.tokenizers import token_dtype
from swarm.recipes.text.models.gpt import GPT
from swarm.storage.run_dir import RunDir
from swarm.trainer import rehearsal
from tests import hf
from tests.processes import ROOT, TINY_GPT

GB = 10**9
HUGE = 10**5000  # which Python refuses to print
DEEP = functools.reduce(lambda inner, _: [inner], range(5000), [])
ON_THE_CPU = Options(device="cpu", threads=1)


@pytest.fixture
def machine(monkeypatch):
    """Sets the machine's memory. It has no GPU."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    return lambda size: monkeypatch.setattr(host, "total_memory", lambda: size)


@pytest.fixture
def dry_run(monkeypatch, tmp_path):
    monkeypatch.setattr(rehearsal, "_TIMING_S", 1e-9)
    return lambda **settings: command.estimate(swarm.Config(run_dir=tmp_path, **TINY_GPT | settings), 2, ON_THE_CPU)


@pytest.mark.parametrize("kind", [swarm.Config, Options])
def test_no_numeric_setting_takes_what_is_no_usable_number(kind):
    names = [
        name for name, hint in typing.get_type_hints(kind).items() if {int, float} & {hint, *typing.get_args(hint)}
    ]
    assert {"width", "epochs", "local_steps"} <= {*names} or {"threads", "micro_batch"} <= {*names}
    for name in names:
        for value in (math.inf, -math.inf, math.nan, "inf", "nan", 10**400, HUGE, -HUGE, "9" * 5000, DEEP):
            with pytest.raises(swarm.UsageError, match=f"^--{name.replace('_', '-')} cannot be .{{1,200}}$"):
                kind(**{name: value})


def test_a_group_has_a_limit_on_its_ranks():
    with pytest.raises(swarm.UsageError, match="--device names 5,000 devices, and the limit is 1,024"):
        Options(device=["cpu"] * 5000)


@pytest.mark.parametrize(
    ("workers", "message"),
    [
        (5000, "past the limit of 1,024 processes"),
        pytest.param(HUGE, "past the limit of 1,024 processes", id="huge"),
        (500, "--workers 500 needs at least 50.0 GB of memory, and this machine has 16.0 GB"),
        (math.nan, "a whole number"),
        (2.5, "a whole number"),
    ],
)
def test_too_many_local_workers_are_refused_before_anything_starts(machine, monkeypatch, tmp_path, workers, message):
    machine(16 * GB)
    monkeypatch.setattr("swarm.api.train.Server", lambda *_: pytest.fail("a coordinator was started"))
    with pytest.raises(swarm.UsageError, match=message):
        swarm.train(None, swarm.Config(run_dir=tmp_path), workers)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"model": "llama"},
        {"model": "llama", "kv_heads": 1, "head_size": 6, "ffn_width": 10, "qkv_bias": True, "qk_norm": True},
        {"model": "llama", "tie_embeddings": False},
    ],
)
def test_a_built_in_model_is_counted_exactly(settings):
    job = build_job(None, swarm.Config(**TINY_GPT | {"layers": 3} | settings))
    assert job.model_size == (seeded_model(job.task, 0).layout.size, 0)


@pytest.mark.parametrize("lora_rank", [None, 3])
def test_a_hugging_face_model_is_counted_exactly(tmp_path, lora_rank):
    (text := tmp_path / "a.txt").write_text("some words " * 200)
    job = build_job(None, swarm.Config(model=hf.model(tmp_path / "base"), lora_rank=lora_rank, data=text))
    model = seeded_model(job.task, 0)
    assert job.model_size == (model.layout.size, sum(each.numel() for each in model.frozen.values()))


@pytest.mark.parametrize(
    ("settings", "workers", "too_small", "enough"),
    [
        ({"layers": 32, "heads": 32, "width": 4096}, 0, 64 * GB, 128 * GB),
        ({"layers": 12, "heads": 12, "width": 768}, 16, 8 * GB, 32 * GB),
        ({"batch_size": 10**7, "mode": "gradient"}, 0, 2 * GB, 4 * GB),
        ({"batch_size": 10**7}, 2, 64 * GB, 256 * GB),
    ],
)
def test_what_one_machine_refuses_a_larger_one_takes(machine, settings, workers, too_small, enough):
    job = build_job(None, config := swarm.Config(**settings))
    machine(enough)
    check_memory(job, config, workers)
    machine(too_small)
    with pytest.raises(
        swarm.UsageError, match=f"needs at least .* GB of memory, and this machine has {too_small // GB}"
    ):
        check_memory(job, config, workers)


def test_a_container_has_only_its_share_of_the_machine(monkeypatch, tmp_path):
    monkeypatch.setattr(host, "_CONTAINER_LIMITS", [file := tmp_path / "memory.max"])
    file.write_text("max\n")
    whole = host.total_memory()
    file.write_text("1000\n")
    assert host.total_memory() == whole - host.psutil.virtual_memory().total + 1000


def test_a_worker_refuses_a_lease_that_its_own_machine_cannot_hold(machine):
    machine(GB // 10)
    with pytest.raises(swarm.UsageError, match=r"a lease of 2,000,000 samples needs .* smaller --batch-size"):
        sample_indices(((0, 2 * 10**6),), 100, seed=0)
    with pytest.raises(swarm.UsageError, match="a lease of 300,000 samples needs"):
        TextSequences.unpack(bytes(600_000), token_dtype(256), context=1)


def test_numbers_that_mean_no_limit_still_train_and_sample(fleet):
    endless = dict.fromkeys(("local_steps", "max_workers", "max_staleness", "keep_checkpoints", "eval_every"), 2**50)
    assert fleet.train(None, **TINY_GPT | endless, steps=3, clip_norm=1e308, heartbeat_timeout=1e9).step == 3
    sample = functools.partial(weights.sample, RunDir(fleet.run_dir), "the ", seed=0)
    assert sample(5, 1e-320) == sample(5, 0.0) and len(sample(5, math.inf)) == 9
    with pytest.raises(swarm.UsageError, match="--length cannot be 1000000000000: the limit is 100,000,000"):
        sample(10**12, 1.0)


def test_a_dry_run_words_the_shortest_and_the_longest_run(dry_run, tmp_path):
    (text := tmp_path / "a.txt").write_text("a" * 20)
    told = str(dry_run(data=text, epochs=1e-320, batch_size=1))
    assert "1 step: 1 pass over 1 sample\n" in told and "with 1 sample in a pass" in told
    assert re.search(r"a round and [\d,]+ years in all", str(dry_run(steps=2**50)))


def test_the_estimate_from_a_models_shape_matches_the_measured_one(dry_run, monkeypatch):
    def run_out(*_):
        torch.empty(2**60, dtype=torch.uint8)

    measured = dry_run(width=256, checkpoint_every=50)
    monkeypatch.setattr(rehearsal, "rehearse", run_out)
    counted = dry_run(width=256, checkpoint_every=50)
    assert measured.is_timed and not counted.is_timed
    for name in ("trained", "steps", "join_bytes", "up_bytes", "down_bytes", "disk_bytes"):
        assert getattr(counted, name) == pytest.approx(getattr(measured, name), rel=0.02), name


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"group_size": 10**9}, "group_size cannot be 1000000000: the limit is 1,000,000"),
        ({"max_new_tokens": HUGE}, "max_new_tokens cannot be .*: the limit is 100,000,000"),
        ({"temperature": 10**400}, "temperature cannot be"),
        ({"end_token": 2**63}, "end_token cannot be"),
        ({"prompts": [[HUGE]]}, "a token that does not fit in 64 bits"),
        ({"prompts": [DEEP]}, "a prompt must be token ids"),
        ({"prompts": [[1], "a" * 1001]}, r"prompts\[1\]: a prompt has 1,001 characters, and the limit is 1,000"),
        ({"reward": lambda prompt, completion: HUGE}, "must return a finite number"),
    ],
)
def test_grpo(monkeypatch, changes, message):
    class Letters:
        encode, decode = staticmethod(str.encode), staticmethod(lambda tokens, **_: "")

    monkeypatch.setattr("swarm.recipes.grpo.rollouts.MAX_CONVERSATION", 1000)
    given = {"prompts": [[1]], "reward": lambda prompt, completion: 0, "max_new_tokens": 1, "tokenizer": Letters}
    with pytest.raises(swarm.UsageError, match=message):
        task = swarm.grpo(functools.partial(GPT, 4, 1, 1, 4, 4), **given | changes)
        task.loss(task.model(), task.collate([task.data[0]]))


def test_the_guide_states_every_limit():
    table = (ROOT / "docs/settings.md").read_text(encoding="utf-8").partition("## Limits")[2]
    for name in (name for name in vars(limits) if name.startswith("MAX_")):
        value = getattr(limits, name)
        assert f"| {value:,}" in table or f"| {value:.2g}".replace("+", "") in table, name
