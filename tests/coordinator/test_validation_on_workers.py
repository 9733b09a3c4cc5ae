"""Workers validate the replica where the coordinator cannot, or would be slow."""

import dataclasses
import json
import math
import os
import threading

import pytest
import torch
from torch import nn

import swarm
from swarm.recipes import job as jobs
from swarm.recipes.factory import build_job
from swarm.storage.run_dir import RunDir
from tests import hf, tasks
from tests.coordinator.test_validation import TASK, errors, lines, record, scores_of
from tests.harness import FOREVER, PATIENCE_S, metrics, until
from tests.processes import TINY_GPT

ON_WORKERS = {"validate_on": "workers"}
EXACT = ON_WORKERS | {"down_codec": "none"}  # the replica is then the master weights


def validating(act, task=TASK):
    """A Task that calls `act` with each batch of a validation."""

    def loss(model, batch):
        if not torch.is_grad_enabled() and threading.current_thread().name != "MainThread" and len(batch[0]) != 2:
            act(batch)
        return task.loss(model, batch)

    return dataclasses.replace(task, loss=loss)


class Stall:
    """Holds a worker in its second batch of a validation."""

    def __init__(self):
        self.batches, self.reached, self.opened = 0, threading.Event(), threading.Event()

    def __call__(self, batch):
        self.batches += 1
        if self.batches == 2:
            self.reached.set()
            self.opened.wait(PATIENCE_S)


@pytest.fixture
def stall():
    yield (made := Stall())
    made.opened.set()


@pytest.mark.parametrize("mode", ["delta", "gradient"])
def test_the_figures_are_those_of_the_version_that_they_name(fleet, caplog, mode):
    summary = fleet.train(TASK, 3, mode=mode, eval_every=20, keep_best="closeness", **ON_WORKERS)
    first, *_, last = found = lines(fleet.run_dir)
    assert {(line["weights"], line["quantize"]) for line in found} == {("replica", None)}
    assert (record(fleet.run_dir)["version"], last["version"]) == (first["version"], summary.version)
    kept = scores_of(RunDir(fleet.run_dir).best_model)
    assert (first["validation_loss"], first["metrics"]) == (pytest.approx(kept.loss), pytest.approx(kept.metrics))
    assert summary.validation_loss == last["validation_loss"] < first["validation_loss"]
    assert f"(on workers, of the replica at version {summary.version})" in caplog.text


def test_validating_changes_nothing_that_a_worker_learns(fleet, tmp_path):
    def model():
        return nn.Sequential(nn.Linear(tasks.WIDTH, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))

    repeatable = {"up_codec": "dense:32", "outer_momentum": 0, "outer_lr": 1, "steps": 40} | EXACT
    for name, every in (("never", None), ("often", 4)):
        fleet.start(tasks.regression(model), run_dir=tmp_path / name, eval_every=every, **repeatable)
        fleet.add(tasks.regression(model), micro_batch=12)
        fleet.finish()
    never, often = ([line["loss"] for line in metrics(tmp_path / name)] for name in ("never", "often"))
    assert len(lines(tmp_path / "often")) > 3 and often == pytest.approx(never, rel=1e-3)


def test_the_batches_are_the_coordinators_also_on_a_worker_that_has_not_trained(fleet):
    task = tasks.regression(metrics=lambda model, batch: {"largest": batch[1].max()})
    fleet.train(task, 1, down_codec="none", validate_on="coordinator", eval_every=100)
    RunDir(fleet.run_dir).validation_file.unlink()
    found = fleet.train(task, 1, **EXACT)
    assert found.metrics == pytest.approx(scores_of(RunDir(fleet.run_dir).final_model, task).metrics)


def test_a_model_that_overrides_train_is_told_when_training_goes_on(fleet):
    class Merging(nn.Linear):
        is_merged = False

        def train(self, mode=True):
            self.is_merged = not mode
            return super().train(mode)

    def loss(model, batch):
        assert model.is_merged != torch.is_grad_enabled()
        return tasks.squared_error(model, batch)

    assert (
        fleet.train(tasks.regression(lambda: Merging(tasks.WIDTH, 1), loss), 1, eval_every=8, **ON_WORKERS).step == 60
    )


def test_a_worker_that_is_stuck_holds_nothing_up(fleet, stall):
    fleet.start(TASK, **EXACT)
    fleet.add(validating(stall), "stuck", micro_batch=12)
    assert stall.reached.wait(PATIENCE_S)
    until(lambda: "the validation of version" in (fleet.coordinator.status().waiting_for or ""))
    fleet.add(TASK, "late")
    assert fleet.finish().validation_loss == pytest.approx(scores_of(RunDir(fleet.run_dir).final_model).loss)
    stall.opened.set()


def dying():
    """Its worker is killed in the third batch of a validation."""
    batches = iter(range(10**9))

    def metrics(model, batch):
        if next(batches) == 2:
            os._exit(9)
        return errors(model, batch)

    return tasks.regression(metrics=metrics)


@pytest.mark.parametrize("eval_every", [20, None])
@pytest.mark.long
def test_it_outlives_the_death_of_its_only_worker(shell, fleet, eval_every):
    fleet.start(TASK, eval_every=eval_every, keep_best=eval_every and "closeness", **EXACT)
    shell.worker("dies", task=f"{__name__}:dying", micro_batch=4).ends(9)
    until(lambda: "needs a worker" in (fleet.coordinator.status().waiting_for or ""))
    version = fleet.coordinator.status().version
    fleet.add(TASK, "new")
    fleet.finish()
    first, run = lines(fleet.run_dir)[0], RunDir(fleet.run_dir)
    expected = scores_of(run.best_model if eval_every else run.final_model)
    assert (first["version"], first["validation_loss"]) == (version, pytest.approx(expected.loss))


def test_a_stop_skips_the_last_one_and_the_next_start_makes_up_for_it(fleet, stall):
    coordinator = fleet.start(TASK, **EXACT)
    fleet.add(validating(stall), micro_batch=12)
    assert stall.reached.wait(PATIENCE_S)
    stopped = coordinator.stop()
    stall.opened.set()
    assert (stopped.state, stopped.validation_loss) == ("finished", None)
    expected = scores_of(RunDir(fleet.run_dir).final_model).loss
    assert fleet.train(TASK, 1, **EXACT).validation_loss == pytest.approx(expected)
    assert fleet.start(TASK, **EXACT).wait(PATIENCE_S).validation_loss == pytest.approx(expected)  # with no worker


def test_patience_ends_the_run(fleet):
    summary = fleet.train(TASK, steps=FOREVER, eval_every=8, keep_best="closeness", patience=2, **ON_WORKERS)
    assert summary.state == "finished" and lines(fleet.run_dir)[-1]["version"] == summary.version


@pytest.mark.parametrize(("eval_every", "steps"), [(8, FOREVER), (100, 60)])
def test_a_metric_that_the_workers_do_not_give_fails_the_run_and_loses_no_step(fleet, eval_every, steps):
    settings = ON_WORKERS | {"mode": "gradient", "eval_every": eval_every, "patience": 2}  # this mode has no journal
    fleet.start(TASK, steps=steps, keep_best="close", **settings)
    fleet.add(TASK)
    with pytest.raises(swarm.UsageError, match="--keep-best cannot be 'close': choose validation_loss or "):
        fleet.coordinator.wait(PATIENCE_S)
    reached = fleet.coordinator.status().step
    assert fleet.start(TASK, keep_best="closeness", **settings).status().step == reached >= min(eval_every, steps)
    fleet.add(TASK)
    assert fleet.coordinator.wait(PATIENCE_S).state == "finished" and RunDir(fleet.run_dir).best_model.exists()


def fail(batch):
    raise RuntimeError("no such label")


@pytest.mark.parametrize(
    ("task", "reason"),
    [
        (validating(fail), "no such label"),
        (dataclasses.replace(TASK, validation=tasks.regression_data(128, 3)), "other validation data than the run's"),
        (dataclasses.replace(TASK, validation=None), "other validation data than the run's"),
    ],
)
def test_a_worker_that_cannot_validate_leaves_it_to_another_and_else_it_fails(fleet, caplog, task, reason):
    summary = fleet.train(TASK, [task, TASK], **EXACT)
    assert summary.validation_loss == pytest.approx(scores_of(RunDir(fleet.run_dir).final_model).loss)
    fleet.start(TASK, steps=100, eval_every=20, **EXACT)
    fleet.add(task, micro_batch=12)
    with pytest.raises(swarm.SwarmError, match=f"the last validation failed: .*{reason}.*The model is in"):
        fleet.finish()
    assert "validation failed at step 80, on every worker" in caplog.text and metrics(fleet.run_dir)[-1]["step"] == 100


def test_a_loss_that_is_not_finite_on_any_worker_is_reported_as_such(fleet):
    data = tasks.regression_data(128, 2)
    data.tensors[1][100] = math.nan
    assert math.isnan(fleet.train(dataclasses.replace(TASK, validation=data), **ON_WORKERS).validation_loss)


@pytest.mark.parametrize("kind", ["text", "chats"])
def test_the_built_in_task_sends_the_tokens_of_every_corpus(fleet, tmp_path, kind):
    for number in range(2):
        rows = [hf.chat(f"{n}?", "yes " * (1 + (n + number) % 3)) for n in range(50)]
        texts = [{"text": json.dumps(row)} for row in rows]
        hf.write_rows(tmp_path / f"{number}.jsonl", rows if kind == "chats" else texts)
    hf.tokenizer(tmp_path / "tokenizer")
    settings = TINY_GPT | {"data": [f"{tmp_path}/0.jsonl:1", f"{tmp_path}/1.jsonl:2"], "steps": 8, "context": 32}
    settings |= {"tokenizer": f"hf:{tmp_path / 'tokenizer'}"}
    on_workers = fleet.train(None, **settings, **EXACT).validation_loss
    assert fleet.start(None, **settings, down_codec="none").wait(PATIENCE_S).validation_loss == pytest.approx(
        on_workers
    )
    assert [line["weights"] for line in lines(fleet.run_dir)] == ["replica", "master"]


def test_a_language_model_goes_to_the_workers_by_its_size(tmp_path):
    def on_workers(**settings):
        config = swarm.Config(model="llama", tokenizer="byte", heads=16, **settings)
        return jobs.plan_validation(build_job(None, config), config, None)

    assert on_workers(layers=12, width=768) is None
    assert not on_workers(layers=20, width=2048).is_required
    assert on_workers(layers=20, width=2048, validate_on="coordinator") is None


def test_a_slow_task_goes_to_the_workers_and_comes_back_if_they_are_gone(fleet, monkeypatch, stall, caplog):
    monkeypatch.setattr(jobs, "_SURELY_QUICK", 0)
    assert fleet.train(TASK, steps=4).validation_weights == "master"
    monkeypatch.setattr(jobs, "SLOW_VALIDATION_S", 0.0)
    assert fleet.train(TASK, steps=8).validation_weights == "replica"
    without_the_data = fleet.train(TASK, [dataclasses.replace(TASK, validation=None)], steps=40, eval_every=8)
    assert without_the_data.validation_weights == "master" and "the coordinator validates from here on" in caplog.text
    fleet.start(TASK, steps=44, heartbeat_timeout=1)
    fleet.add(validating(stall), "w", micro_batch=12)
    assert stall.reached.wait(PATIENCE_S)
    fleet.coordinator.kick("w")
    assert fleet.finish().validation_weights == "master" and "no worker is left" in caplog.text
    stall.opened.set()


def test_a_task_that_cannot_run_on_the_coordinator_goes_to_the_workers(fleet, monkeypatch, caplog):
    monkeypatch.setattr(jobs, "_SURELY_QUICK", 0)
    needs_a_gpu = dataclasses.replace(TASK, metrics=lambda model, batch: fail(batch))
    assert fleet.train(needs_a_gpu, [TASK], eval_every=20, keep_best="mae").metrics.keys() == {"mae", "closeness"}
    assert "fails on the coordinator, so workers will do it: no such label" in caplog.text
