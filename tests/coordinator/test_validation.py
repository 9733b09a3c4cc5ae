"""`Task.metrics`, `--keep-best` and `--patience`."""

import dataclasses
import errno
import json
import logging
import math
import os
import re
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch

import swarm
from swarm.cli import control, weights
from swarm.coordinator.early_stopping import EarlyStopping
from swarm.monitor import formatting
from swarm.recipes.forward import seeded_model, validation_scores
from swarm.recipes.inherit import inherit
from swarm.storage import best, files, tensors
from swarm.storage.last_status import last_status
from swarm.storage.run_dir import RunDir
from tests import harness, tasks
from tests.harness import FOREVER, until
from tests.processes import TINY_GPT
from tests.trainer.test_plain_loop import dry_run  # noqa: F401

NAME = "tests.coordinator.test_validation:TASK"


def errors(model, batch):
    """`closeness` grows as the model learns, so its first validation is its lowest."""
    inputs, targets = batch
    error = (model(inputs).flatten() - targets).abs()
    return {"mae": error.mean(), "closeness": (-error).exp().mean()}


TASK = tasks.regression(metrics=errors)


def lines(run_dir):
    return [json.loads(line) for line in RunDir(run_dir).validation_file.read_text().splitlines()]


def record(run_dir):
    return json.loads(RunDir(run_dir).best_record.read_text())


def scores_of(path, task=TASK):
    model = seeded_model(task, 0)
    model.module.load_state_dict(safetensors.torch.load_file(path))
    return validation_scores(task, model, 12)


def test_metrics_are_means_over_samples_or_over_their_own_counts():
    def metrics(model, batch):
        targets = batch.pop()
        high = targets[targets > 1.5]
        return {
            np.str_("all"): targets.mean().numpy(),
            "high": (high.mean(), len(high)),
            **({"last": True} if len(targets) < 10 else {}),
        }

    task = tasks.regression(loss=lambda model, batch: batch.pop().mean(), metrics=metrics)
    targets, scores = task.validation.tensors[1], validation_scores(task, seeded_model(task, 0), 10)
    expected = {"all": targets.mean().item(), "high": targets[targets > 1.5].mean().item(), "last": 1}
    assert scores.metrics == pytest.approx(expected, abs=1e-6)
    assert {type(name) for name in scores.metrics} == {str}


def test_metrics_reach_every_report_and_outlast_a_resume(fleet, capsys, caplog):
    caplog.set_level(logging.INFO)
    events = []
    fleet.start(NAME, steps=16, eval_every=8).on("validation", events.append)
    fleet.add(TASK)
    summary, run = fleet.finish(), str(fleet.run_dir)
    expected = scores_of(RunDir(run).final_model).metrics
    assert summary.metrics == events[-1].metrics == lines(run)[-1]["metrics"] == pytest.approx(expected)
    control.status(run, as_json=False)
    weights.evaluate(run, None, None, as_json=False)
    weights.evaluate(run, None, None, as_json=True)
    *printed, as_json = capsys.readouterr().out.splitlines()
    for text in (printed[1], printed[-1], formatting.summary(summary), caplog.text):
        assert f"mae {summary.metrics['mae']:.5g}" in text
    assert json.loads(as_json)["metrics"] == summary.metrics
    RunDir(run).status_file.unlink()  # as after a kill
    for status in (last_status(RunDir(run)), fleet.start(TASK, steps=32).status()):
        assert (status.validation_loss, status.metrics) == (summary.validation_loss, summary.metrics)


def test_values_that_json_lacks_are_left_out_and_are_never_the_best(fleet, caplog):
    def loss(model, batch):
        return tasks.squared_error(model, batch) * (math.nan if len(batch[0]) == 8 and not model.training else 1)

    task = tasks.regression(loss=loss, metrics=lambda *_: {"odd": math.inf, "even": 2})
    summary = fleet.train(task, 1, steps=FOREVER, eval_every=4, keep_best="odd:max", patience=2)
    assert (summary.state, summary.metrics, caplog.text.count("the metric odd is inf")) == ("finished", {"even": 2}, 1)
    assert math.isnan(summary.validation_loss) and not RunDir(fleet.run_dir).best_model.exists()
    run = RunDir(fleet.run_dir)
    assert run.last_validation(fleet.config.batch_size).metrics == last_status(run).metrics == {"even": 2}


def test_the_best_step_is_named_in_the_batch_size_that_the_run_has_now(fleet, caplog):
    task = tasks.regression(metrics=lambda model, batch: {"flat": 1.0})
    fleet.train(task, 1, steps=4, eval_every=4, keep_best="flat")
    fleet.train(task, 1, steps=12, eval_every=4, keep_best="flat", batch_size=6)
    assert re.findall(r"the best weights, with flat 1 at step (\d+)", caplog.text) == ["4", "8"]


def test_a_status_names_the_step_of_its_validation_in_the_batch_size_that_the_run_has_now(fleet, tmp_path):
    assert fleet.start(TASK, steps=16).status().validation_step is None
    fleet.add(TASK)
    fleet.finish()
    assert last_status(RunDir(fleet.run_dir)).validation_step == 16
    coordinator = fleet.start(TASK, steps=FOREVER, batch_size=6)
    fleet.add(TASK)
    fleet.wait_for_step(40)
    coordinator.pause()
    killed = shutil.copytree(fleet.run_dir, tmp_path / "killed")
    for status in (coordinator.status(), last_status(RunDir(killed))):
        assert status.step >= 40 and status.validation_step == 32
        assert "\nat step 32: validation loss " in formatting.status(status)
    assert RunDir(killed).last_validation(batch_size=1000).step == 0


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (0.5, "must return a dict"),
        ({"a": "good"}, "one number for a.*'good'"),
        ({"a": None}, "one number for a"),
        ({"a": torch.ones(3)}, r"one number for a.*shape \(3,\)"),
        ({"a": (1.0, -1)}, "count"),
        ({3: 1.0}, "the name 3"),
        ({"a\x1b[2J": 1.0}, "printable"),
        ({"a" * 65: 1.0}, "1 to 64"),
        ({"validation_loss": 1.0}, "choose another"),
    ],
)
def test_a_wrong_result_of_the_metrics_is_refused_at_the_start(fleet, result, message):
    with pytest.raises(swarm.UsageError, match=message):
        fleet.start(tasks.regression(metrics=lambda *_: result))


def test_metrics_without_validation_data_get_a_warning(fleet, caplog):
    fleet.start(dataclasses.replace(TASK, validation=None))
    assert "ignoring Task.metrics" in caplog.text


def test_the_start_tries_one_batch_and_leaves_the_model_as_it_was(fleet):
    with pytest.raises(ZeroDivisionError):
        fleet.start(tasks.regression(metrics=lambda *_: 1 / 0))
    calls = []
    coordinator = fleet.start(tasks.regression(metrics=lambda model, _: calls.append(model) or {"a": model.training}))
    (model,) = calls
    assert coordinator.status().metrics == {}
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize(
    ("task", "settings", "message"),
    [
        (dataclasses.replace(tasks.regression(), validation=None), {"patience": 2}, "--patience needs validation data"),
        (dataclasses.replace(tasks.regression(), validation=[]), {"keep_best": "mae"}, "needs validation data"),
        (TASK, {"keep_best": "mae", "eval_every": None}, "give --eval-every"),
        (TASK, {"keep_best": "mse"}, "choose validation_loss or mae or closeness"),
        (TASK, {"keep_best": "mae:high"}, "write mae:max or mae:min, not :high"),
    ],
)
def test_settings_that_cannot_work_are_refused_at_the_start(fleet, dry_run, task, settings, message):  # noqa: F811
    for start in (dry_run, fleet.start):
        with pytest.raises(swarm.UsageError, match=message):
            start(task, **{"eval_every": 4} | settings)


def test_a_dry_run_counts_the_disk_for_the_best_weights(dry_run):  # noqa: F811
    plain, keeping = dry_run(TASK, mode="gradient"), dry_run(TASK, mode="gradient", eval_every=4, keep_best="mae")
    assert keeping.disk_bytes - plain.disk_bytes == 2 * 4 * plain.trained


def test_a_refused_setting_is_not_saved_for_the_next_start(fleet):
    given = {"run_dir": str(fleet.run_dir)}
    with pytest.raises(swarm.UsageError, match="give --eval-every"):
        fleet.start(TASK, patience=2)
    assert inherit(given).patience is None
    fleet.train(TASK, 1, steps=4, eval_every=4, keep_best="mae")
    with pytest.raises(swarm.UsageError, match="cannot be 'mea'"):
        fleet.start(TASK, steps=8, eval_every=4, keep_best="mea")
    assert (inherit(given).keep_best, inherit(given).steps) == ("mae", 4)


@pytest.mark.parametrize(
    ("keep_best", "is_doubtful"),
    [("top1_acc", True), ("macro/F1", True), ("mae:max", True), ("top1_acc:min", False), ("mae", False)],
)
def test_an_unusual_direction_gets_a_warning(fleet, caplog, keep_best, is_doubtful):
    """The names come with the last batch only."""
    names = dict.fromkeys(("top1_acc", "macro/F1", "mae"), 1)
    task = tasks.regression(metrics=lambda model, batch: names if len(batch[0]) < 12 else {})
    fleet.start(task, eval_every=4, keep_best=keep_best)
    assert (" is better, " in caplog.text) == is_doubtful


def test_a_run_finishes_early_with_its_best_weights_and_stays_finished(fleet, caplog, tmp_path):
    settings = {"steps": FOREVER, "warmup_steps": 0, "eval_every": 4, "keep_best": "closeness", "patience": 2}
    summary, run = fleet.train(TASK, 1, **settings), RunDir(fleet.run_dir)
    lowest = min(lines(run.path), key=lambda line: line["metrics"]["closeness"])
    assert summary.state == "finished" and lowest["step"] < summary.step
    assert (record(run.path)["step"], record(run.path)["value"]) == (lowest["step"], lowest["metrics"]["closeness"])
    assert scores_of(run.best_model).metrics == pytest.approx(lowest["metrics"], rel=1e-6)
    assert weights.evaluate_run(run, NAME) == pytest.approx(lowest["validation_loss"])
    assert "using the best weights, with closeness" in caplog.text
    assert weights.evaluate_run(run, NAME, summary.step) == pytest.approx(summary.validation_loss)
    with pytest.raises(swarm.UsageError, match="name the run itself"):
        weights.evaluate_run(RunDir(run.best_model.parent), NAME)

    assert fleet.start(TASK, **settings).wait().step == summary.step
    assert "this run has finished early" in caplog.text
    assert fleet.train(TASK, 1, **settings | {"patience": len(lines(run.path)) + 2}).step > summary.step
    fleet.start(TASK, run_dir=tmp_path / "next", init_from=run.best_model.parent).stop()
    assert scores_of(tmp_path / "next/final/model.safetensors") == scores_of(run.best_model)


def test_a_language_models_best_weights_are_sampled_and_started_from(fleet, tmp_path):
    fleet.train(None, 1, steps=12, eval_every=4, keep_best="validation_loss:max", **TINY_GPT)
    run, kept = RunDir(fleet.run_dir), record(fleet.run_dir)
    assert kept["step"] < 12 and weights.evaluate_run(run, None) == pytest.approx(kept["value"])
    with swarm.Coordinator(None, swarm.Config(run_dir=tmp_path / "next", init_from=run.best_model.parent)):
        pass
    texts = [weights.sample(each, "the", 40, 1.0, seed=0) for each in (run, RunDir(tmp_path / "next"))]
    assert texts[0] == texts[1] != weights.sample(run, "the", 40, 1.0, seed=0, step=12)


class Starts:
    """Starts of one run, with validations of chosen values. A weight of the model tells which one it belongs to."""

    def __init__(self, folder):
        self.run = RunDir(folder)

    def start(self, version, **settings):
        self.state = harness.new_state(TASK, **settings)
        self.state.stamp = type(self.state.stamp)(version, b"")
        self.stopping = EarlyStopping(self.state, self.run)
        return self.stopping.is_out_of_patience

    def validate(self, version, value):
        self.state.master.weights.fill_(version)
        event = swarm.ValidationEvent(version=version, step=version, seconds=0, validation_loss=value)
        self.stopping.judge(
            event, {"validation_loss": value, "mae": value}, self.state.master.state_dict, is_last=False
        )
        return self.stopping.is_out_of_patience

    @property
    def kept(self):
        step = tensors.read(self.run.best_model)["2.bias"].item()
        assert step == record(self.run.path)["step"] == best.read_record(self.run).step
        return step


@pytest.fixture
def starts(tmp_path):
    return Starts(tmp_path)


@pytest.mark.parametrize("keep_best", [None, "mae"])
def test_patience_counts_on_over_resumes_and_each_version_once(starts, keep_best):
    settings = {"keep_best": keep_best, "patience": 3}
    starts.start(0, **settings)
    assert not any(starts.validate(*each) for each in [(1, 5), (2, 6), (3, 4), (4, 4 - 1e-7), (5, 7)])
    assert not starts.start(4, **settings)  # a crash has undone version 5
    assert [starts.validate(version, 4.5) for version in (4, 5, 6)] == [False, False, True]
    assert starts.kept == 3 if keep_best else not starts.run.best_model.exists()
    assert starts.start(6, **settings) and not starts.start(6, **settings | {"patience": 4})
    assert starts.validate(7, 9) and starts.validate(8, 1)  # the last validation, after patience has run out
    assert starts.start(8, **settings) and not starts.start(8, keep_best="mae")


def test_a_finished_run_names_the_patience_that_makes_it_train_on(starts, caplog):
    starts.start(0, patience=2)
    assert [starts.validate(*each) for each in [(1, 5), (2, 6), (3, 6), (4, 1)]] == [False, False, True, True]
    assert starts.start(4, patience=1) and "give a --patience above 2," in caplog.text
    assert starts.start(4, patience=2) and not starts.start(4, patience=3)


def test_best_weights_outlast_the_steps_that_a_crash_undoes(starts):
    starts.start(0, keep_best="mae", patience=1)
    starts.validate(9, 1)
    starts.run.best_record.unlink()  # as a kill just after the weights' rename leaves it
    starts.run.patience_file.write_text("{")
    files.temporary_path(starts.run.best_model).write_text("half")
    starts.start(2, keep_best="mae", patience=1)
    assert [starts.validate(version, 2) for version in (5, 9, 10)] == [False, False, True]
    assert starts.kept == 9 and sorted(os.listdir(starts.run.best_model.parent)) == ["best.json", "model.safetensors"]


def test_weights_that_cannot_be_compared_are_set_aside_and_patience_starts_afresh(starts):
    starts.start(0, keep_best="mae", patience=1)
    assert [starts.validate(1, 1), starts.validate(2, 2)] == [False, True]
    assert not starts.start(2, keep_best="mae:max", patience=1)
    assert not starts.validate(3, 0) and starts.kept == 3
    assert json.loads((starts.run.path / "best.1/best.json").read_text())["step"] == 1
    starts.run.best_model.write_text("damaged")
    starts.start(3, keep_best="mae:max", patience=1)
    assert not starts.validate(4, -1) and starts.kept == 4
    shutil.rmtree(starts.run.best_model.parent)
    starts.start(4, keep_best="mae:max", patience=1)
    assert not starts.validate(5, -2) and starts.kept == 5
    starts.start(0, keep_best="mae:max")  # with no checkpoint, the model may be another
    assert sorted(path.name for path in starts.run.path.glob("best*")) == ["best.1", "best.2", "best.3"]


def test_a_full_disk_keeps_the_earlier_best_until_there_is_room(starts, monkeypatch, caplog):
    def full(path):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    starts.start(0, keep_best="mae", patience=2)
    starts.validate(1, 5)
    with monkeypatch.context() as patch:
        patch.setattr(files, "sync", full)
        starts.validate(2, 1)
    assert starts.kept == 1 and len(os.listdir(starts.run.best_model.parent)) == 2
    assert "cannot keep the weights of step 2" in caplog.text and "Traceback" not in caplog.text
    assert not starts.validate(3, 2) and starts.kept == 3
    assert starts.validate(4, 3)


def test_a_validation_that_cannot_be_stored_is_a_warning(fleet, monkeypatch, caplog):
    append = files.JsonLines.append

    def full(lines, line):
        if isinstance(line, swarm.ValidationEvent):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        append(lines, line)

    monkeypatch.setattr(files.JsonLines, "append", full)
    assert fleet.train(TASK, 1, steps=12, eval_every=4).metrics["mae"] > 0
    assert "validation.jsonl: No space left" in caplog.text and "Traceback" not in caplog.text


def test_a_line_that_only_partly_fits_is_taken_back(shell, tmp_path):
    pytest.importorskip("resource")
    script = """
import contextlib, pathlib, resource
from swarm.storage.files import JsonLines
lines = JsonLines(pathlib.Path("lines"))
resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
for version, length in enumerate((1, 3000, 1)):
    with contextlib.suppress(OSError):
        lines.append({"version": version, "text": "a" * length})
"""
    shell.python("-c", script).ends()
    assert [json.loads(line)["version"] for line in (tmp_path / "lines").read_text().splitlines()] == [0, 2]


@pytest.mark.long
def test_the_best_weights_outlast_a_killed_coordinator(shell):
    settings = {"steps": FOREVER, "warmup_steps": 0, "eval_every": 4, "local_steps": 4, "keep_best": "closeness"}
    coordinator, run = shell.coordinator(task=NAME, **settings), RunDir(shell.run_dir)
    worker = shell.worker("one", 0.001, task=NAME)
    until(lambda: run.validation_file.exists() and run.validation_file.read_text().count("\n") > 3)
    coordinator.kill()
    coordinator.wait()
    kept, patience = record(run.path), len(lines(run.path)) + 2
    assert "finishing early" in shell.coordinator(patience=patience).ends()
    worker.ends()
    assert record(run.path) == kept and scores_of(run.best_model).metrics["closeness"] == pytest.approx(kept["value"])
    again = shell.swarm("train", f"--run-dir={run.path}").ends()
    assert "this run has finished early" in again and "error:" not in again
