"""The dry run of a pretrained model, which has only its config to go by."""

import json
import re

import pytest
import torch

import swarm
from benchmarks.adapters import LLAMA, LLAMA_8B
from swarm.cli.dry_run import estimate
from swarm.options import Options
from tests import hf
from tests.recipes.text.test_hub import NAME, hub  # noqa: F401
from tests.recipes.text.test_pretrained import SHORT, chats  # noqa: F401

ON_THE_CPU = Options(device="cpu", threads=1)


@pytest.fixture
def eight_b(tmp_path):
    (tmp_path / "8b").mkdir()
    (tmp_path / "8b" / "config.json").write_text(json.dumps(LLAMA | LLAMA_8B))
    return {"model": f"hf:{tmp_path / '8b'}", "run_dir": tmp_path / "run", "context": 2048}


def test_an_8b_model_is_told_which_options_fit_which_card(eight_b):
    told = estimate(swarm.Config(**eight_b, lora_rank=16, adapters_only=True), 2, ON_THE_CPU)
    assert (told.trained, told.frozen) == (41_943_040, 8_030_261_248)
    assert told.coordinator_bytes < 3e9 and told.disk_bytes < 3e9 and not told.is_timed
    cards = {" ".join(row.options.flags()): row.cards for row in told.gpu_choices}
    assert cards[""] == cards["--quantize=nf4"] == []
    assert cards["--recompute=block --head-chunks=8"] == [24]
    assert cards["--recompute=block --quantize=nf4 --head-chunks=8"] == [12, 24]
    assert re.search(r"\n  8\.\d+ GB +[\d.]+ [MG]B +12 or 24 GB +--quantize nf4 --recompute block", str(told))


def test_a_run_that_would_hold_the_base_is_told_what_adapters_only_saves(eight_b):
    whole, lean = (
        estimate(swarm.Config(**eight_b, lora_rank=16, adapters_only=x), 2, ON_THE_CPU) for x in (False, True)
    )
    assert whole.coordinator_bytes > 32e9 and "\nwith --adapters-only " in str(whole)
    assert whole.adapters_only == pytest.approx((lean.coordinator_bytes, lean.final_disk_bytes), rel=0.05)
    assert not any(row.cards for row in estimate(swarm.Config(**eight_b), 2, ON_THE_CPU).gpu_choices)


@pytest.mark.parametrize("settings", [{"model": f"hf:{NAME}"}, {"model": "llama", "init_from": f"hf:{NAME}"}])
def test_no_weights_are_fetched_or_built(tmp_path, hub, monkeypatch, settings):  # noqa: F811
    monkeypatch.setattr("swarm.sync.flat.FlatWeights.__init__", None)
    assert estimate(swarm.Config(run_dir=tmp_path / "run", tokenizer="byte", **settings), 2, ON_THE_CPU).gpu_choices
    assert "config.json" in hub.downloads and "model.safetensors" not in hub.downloads


@pytest.mark.parametrize("adapters_only", [False, True])
def test_the_size_of_the_run_directory(fleet, tmp_path, chats, adapters_only):  # noqa: F811
    base = hf.llama(tmp_path / "base", dtype=torch.bfloat16, hidden_size=256, intermediate_size=512)
    settings = SHORT | {"model": f"hf:{base}", "data": chats, "lora_rank": 32, "adapters_only": adapters_only}
    told = estimate(swarm.Config(run_dir=fleet.run_dir, local_steps=4, **settings), 1, ON_THE_CPU)
    fleet.train(None, workers=1, **settings)
    assert sum(file.stat().st_size for file in fleet.run_dir.rglob("*")) == pytest.approx(
        told.final_disk_bytes, rel=0.1
    )
