"""Every run that a release has stored still resumes. The keys in these runs were made for them, and guard nothing."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

import swarm
from swarm.bus.keys import JoinString
from swarm.cli import weights
from swarm.cli.run import load_config
from swarm.monitor.overview import Overview
from swarm.monitor.series import Window
from swarm.recipes.text.trained import BaseOptions
from swarm.storage import files
from swarm.storage.last_status import last_status
from swarm.storage.run_dir import RunDir
from tests.compatibility.task import grpo, model, task
from tests.harness import PATIENCE_S, metrics

HERE = Path(__file__).parent
DATA = {"gpt": "text.txt", "llama": "chats.jsonl", "lora": "chats.jsonl"}
KILLED, STOPPED = list(DATA), ["adamw", "lbfgs"]


class StoredRun:
    def __init__(self, folder, name, run_dir):
        self.run_dir = shutil.copytree(folder / name, run_dir)
        self.expected = json.loads((folder / "expected.json").read_text())[name]
        self.moved = {"data": [str(folder / DATA[name])]} if name in DATA else {}

    def resume(self, fleet, **flags):
        """Resume from the saved settings, as a command does."""
        config = load_config(None, {"run_dir": str(self.run_dir), **self.moved, **flags})
        fleet.coordinator = swarm.Coordinator(None, config)
        return fleet.coordinator


@pytest.fixture(params=range(1, files.FORMAT_VERSION + 1), ids="format_{}".format)
def stored(request, name, fleet):
    return StoredRun(HERE / f"format_{request.param}", name, fleet.run_dir)


@pytest.mark.parametrize("name", KILLED + STOPPED)
def test_it_comes_back_with_every_round_and_the_same_weights(stored, fleet):
    summary = stored.resume(fleet, steps=stored.expected["step"]).wait(PATIENCE_S)
    for key in ("step", "version", "samples", "validation_loss"):
        assert getattr(summary, key) == pytest.approx(stored.expected[key], rel=1e-5)


@pytest.mark.parametrize("name", KILLED[:1])
def test_a_setting_that_a_run_did_not_store_is_reported_when_it_changes(stored, fleet, caplog):
    stored.resume(fleet, steps=40, outer_whitening="auto")
    assert "--outer-whitening" in caplog.text


@pytest.mark.parametrize("name", KILLED)
def test_a_killed_run_trains_on_from_its_journal_with_its_keys(stored, fleet, caplog):
    before = JoinString.parse((stored.run_dir / "join.txt").read_text())
    now = JoinString.parse(stored.resume(fleet, steps=40).join_string)
    assert (now.server_key, now.secret) == (before.server_key, before.secret)
    assert "rounds from the journal" in caplog.text
    assert RunDir(stored.run_dir).record().settings["outer_whitening"] == 0 and "whitening" not in caplog.text
    fleet.add(None)
    summary = fleet.finish()
    assert summary.step == 40 and summary.validation_loss < stored.expected["validation_loss"] - 0.1
    assert [line["version"] for line in metrics(stored.run_dir)] == list(range(1, summary.version + 1))


@pytest.mark.parametrize("name", STOPPED)
def test_a_stopped_run_ends_where_the_uninterrupted_one_did(stored, fleet):
    """That needs the optimizer's state, the schedule and the order of samples to be restored."""
    model().load_state_dict(safetensors.torch.load_file(stored.run_dir / "final/model.safetensors"))
    stored.resume(fleet)
    fleet.add(task, micro_batch=24)
    assert fleet.finish().validation_loss == pytest.approx(stored.expected["unbroken_loss"], rel=2e-3)


@pytest.mark.parametrize("name", KILLED + STOPPED)
def test_its_status_its_page_and_its_samples(stored, name):
    run = RunDir(stored.run_dir)
    charts = Overview(run).read(lambda: last_status(run), Window()).charts
    assert last_status(run).step == charts.bytes.steps[-1] == stored.expected["step"]
    assert [entry.kind for entry in charts.events[:2]] == ["start", "join"]
    assert (charts.events[-1].kind == "crash") == (name in KILLED)
    if name in DATA:
        assert charts.validation.steps and weights.sample(run, "the", 8, temperature=1.0, seed=0)


def test_a_run_of_format_1_gets_one_file_of_frozen_weights_and_keeps_its_old_checkpoints(fleet):
    stored = StoredRun(HERE / "format_1", "lora", fleet.run_dir)
    (old,), run = list((stored.run_dir / "checkpoints").iterdir()), RunDir(stored.run_dir)
    loss_then = weights.score_run(run, None, int(old.name.removeprefix("step_")), **stored.moved).loss
    stored.resume(fleet, steps=40, keep_checkpoints=2)
    fleet.add(None)
    summary = fleet.finish()
    assert all("lora_" in name for name in safetensors.torch.load_file(run.checkpoints / "step_40/model.safetensors"))
    assert weights.evaluate_run(run, None) == pytest.approx(summary.validation_loss)
    assert weights.evaluate_run(run, None, int(old.name.removeprefix("step_"))) == pytest.approx(loss_then)


def test_a_run_of_adapters_alone_finds_its_base_and_trains_on(fleet):
    stored, base = StoredRun(folder := HERE / "format_2", "adapters", fleet.run_dir), str(folder / "base")
    data = {"data": [str(folder / "chats.jsonl")]}
    scores = weights.score_run(RunDir(stored.run_dir), None, None, BaseOptions(base), **data)
    assert scores.loss == pytest.approx(stored.expected["validation_loss"], rel=1e-5)
    assert stored.resume(fleet, steps=40, model=f"hf:{base}", **data).status().version == stored.expected["version"]
    fleet.add(None)
    assert fleet.finish().validation_loss < scores.loss - 0.1


def test_a_grpo_run_has_its_reference(fleet):
    shutil.copytree(HERE / "format_2" / "grpo", fleet.run_dir)
    initial = fleet.start(grpo, steps=8, batch_size=2)._server.state.master.initial
    torch.testing.assert_close(initial, safetensors.torch.load_file(HERE / "format_2" / "reference.safetensors"))
