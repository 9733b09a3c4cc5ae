"""Real training beside a wrong worker, and on a link that is slower than the rounds."""

import functools
import re
import tempfile
import time

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import swarm
from benchmarks.jobs import FAULTS, classification
from swarm.bus.messages import Contribution, Release, Verdict
from swarm.monitor import formatting, prometheus
from swarm.storage.run_dir import RunDir
from swarm.sync.merge import Merger
from swarm.task import load_task
from swarm.worker.client import SampleTally
from tests import tasks
from tests.harness import FOREVER, PATIENCE_S, Fleet, new_state, until
from tests.reference import EXACT, assert_equals_one_process
from tests.relay import Relay

JOB = {"steps": 400, "batch_size": 64, "lr": 3e-3, "local_steps": 10}
NAMED = "is far from the other workers"


@functools.cache
def sound_loss(mode):
    with tempfile.TemporaryDirectory() as folder, Fleet(folder) as fleet:
        return fleet.train(classification(), 4, mode=mode, **JOB).validation_loss


@pytest.mark.long
@pytest.mark.parametrize("mode", ["delta", "gradient"])
@pytest.mark.parametrize("fault", FAULTS)
def test_one_wrong_worker_in_four_is_named_and_does_no_harm(fleet, caplog, fault, mode):
    expected = sound_loss(mode)
    assert NAMED not in caplog.text
    summary = fleet.train(classification(), [classification(fault), *[classification()] * 3], mode=mode, **JOB)
    assert summary.validation_loss < expected + 0.03  # unchecked, it is 0.1 to 0.3 more
    assert summary.samples == JOB["steps"] * JOB["batch_size"]
    assert set(re.findall(rf"(\w+) {NAMED}", caplog.text)) == {"w0"}
    assert "did not use this worker's last result: this worker is far from the others" in caplog.text
    assert fleet.coordinator.status().worker("w0").samples < summary.samples / 8


def test_the_status_shows_who_is_wrong(fleet):
    fleet.start(classification(), **JOB | {"steps": FOREVER, "warmup_steps": 0, "min_workers": 3})
    for name, fault in [("wrong", "flipped sign"), ("good", None), ("sound", None)]:
        fleet.add(classification(fault), name)
    status = until(lambda: NAMED in "".join((seen := fleet.coordinator.status()).warnings) and seen)
    wrong = status.worker("wrong")
    assert wrong.agreement < min(-0.03, status.worker("good").agreement, status.worker("sound").agreement)
    text = formatting.status(status)
    assert f"warning: wrong {NAMED}" in text
    assert re.search(rf"\nwrong .* {wrong.loss:.4f} +{wrong.agreement:.2f} ", text)
    metrics = prometheus.exposition(status).decode()
    assert f'swarm_worker_agreement{{worker="wrong"}} {wrong.agreement}' in metrics
    assert f'swarm_worker_loss{{worker="wrong"}} {wrong.loss}' in metrics


def test_gradient_mode_stays_exact_even_if_sound_workers_are_checked(fleet, monkeypatch, caplog):
    monkeypatch.setattr("swarm.coordinator.core.outliers.PeerComparison._anomaly", lambda *given: "it is its turn")
    fleet.train(tasks.regression(), 4, steps=80, batch_size=48, **EXACT)
    assert sum(worker.refused for worker in fleet.coordinator.status().workers) > 0
    assert NAMED not in caplog.text
    assert_equals_one_process(tasks.regression(), fleet.config)


def test_sound_workers_pass_their_checks_in_delta_mode(fleet, monkeypatch, caplog):
    monkeypatch.setattr("swarm.coordinator.core.outliers.PeerComparison._anomaly", lambda *given: "it is its turn")
    fleet.train(classification(), [classification(step_s=each) for each in (0.002, 0.002, 0.004, 0.01)], **JOB)
    assert "this worker is being checked against the others" in caplog.text
    assert NAMED not in caplog.text


def test_only_a_loss_that_draws_random_numbers_in_evaluation_mode_counts_as_random():
    def dropout():
        return nn.Sequential(nn.Dropout(0.5), tasks.mlp())

    class Augmented(TensorDataset):
        def __getitem__(self, index):
            inputs, target = super().__getitem__(index)
            return inputs + torch.randn_like(inputs), target

    plain = tasks.regression()
    augmented = swarm.Task(model=tasks.mlp, data=Augmented(*plain.data.tensors), loss=tasks.squared_error)
    candidates = [plain, tasks.regression(dropout), augmented, load_task("examples/grpo.py:task")]
    found = [new_state(task).recipe.has_random_loss for task in candidates]
    assert found == [False, False, False, True]


@pytest.mark.long
def test_a_lone_workers_deltas_are_not_clipped_when_its_rounds_grow(fleet, monkeypatch):
    scales, add = [], Merger.add
    monkeypatch.setattr(Merger, "add", lambda *given: (scales.append(given[3]), add(*given)))
    monkeypatch.setattr("swarm.coordinator.core.open_round.OUTLIER", 2.0)  # as strict as if it had company
    coordinator = fleet.start(classification(), **JOB | {"steps": FOREVER, "local_steps": "auto", "warmup_steps": 100})
    with Relay(fleet.port) as relay:
        fleet.add(classification(step_s=0), connect=relay.address)
        until(lambda: len(scales) > 12)
        before, relay.delay_s = coordinator.status().local_steps, 0.4
        until(lambda: coordinator.status().local_steps >= min(500, 10 * before), "longer rounds")
        count = len(scales)
        until(lambda: len(scales) > count + 3)
        coordinator.stop()
    assert set(scales) == {1}


@pytest.mark.long
@pytest.mark.parametrize("local_steps", ["auto", 10])
def test_a_worker_behind_a_slow_upload_is_credited_or_else_told_why_not(fleet, caplog, local_steps):
    def task():  # a contribution of 70 kB, and rounds of about 0.1 s
        return tasks.regression(lambda: tasks.mlp(hidden=1000), sleeping_error)

    def sleeping_error(model, batch):
        time.sleep(0.01)
        return tasks.squared_error(model, batch)

    coordinator = fleet.start(task(), steps=FOREVER, lr=1e-4, local_steps=local_steps, up_codec="none")
    for name in ("near", "close"):
        fleet.add(task(), name)
    fleet.wait_for_step(50)
    with Relay(fleet.port, 1e7, up_bytes_per_s=40_000, delay_s=0.15) as relay:
        ended = fleet.add(task(), "far", connect=relay.address)
        coordinator.wait_for_workers(3, timeout=PATIENCE_S)
        if local_steps == "auto":
            until(lambda: coordinator.status().worker("far").contributions >= 3, "its credit")
            assert coordinator.status().local_steps > 50
        else:
            until(lambda: "its exchanges take" in "".join(coordinator.status().warnings), "the warning")
            assert "--local-steps auto would lengthen the rounds" in caplog.text
        coordinator.pause()
        far = until(
            lambda: (seen := coordinator.status().worker("far")).samples == ended.worker._client.tally.credited and seen
        )
        coordinator.stop()
        ended.result(PATIENCE_S)
    assert far.exchange_s > 1.5
    assert "the coordinator did not use this worker's last result" in caplog.text
    assert re.search(rf"far is done: the run stopped; {far.samples} samples credited and \d+ discarded", caplog.text)


def test_a_worker_counts_each_verdict_once_and_only_committed_ones_as_credit(caplog):
    tally = SampleTally(now=0)
    for lease in range(3):
        tally.on_sent(Contribution(lease, 135, 135, 1.0, 0.25, 0), now=1)
    for lease, outcome in [(0, "pending"), (0, "committed"), (0, "committed"), (1, "refused"), (2, "missing")]:
        tally.on_verdict(Verdict(lease, outcome, reason="it is late"), now=2)
    tally.on_sent(Release(3, samples=5), now=3)
    assert str(tally) == "135 samples credited and 140 discarded"
    assert caplog.text.count("did not use this worker's last result: it is late") == 1


def test_new_runs_have_automatic_local_steps_and_a_resumed_run_keeps_its_own(tmp_path):
    for folder, given, expected in [("new", {}, "auto"), ("old", {"local_steps": 10}, 10)]:
        for settings in (given, {}):
            config = swarm.Config(run_dir=tmp_path / folder, **settings)
            with swarm.Coordinator(tasks.regression(), config) as coordinator:
                assert RunDir(config.run_dir).record().settings["local_steps"] == expected
                assert coordinator.status().local_steps == 10
