"""The data of the charts and the timeline, and the speed in them."""

import json
import random
import shutil
import time
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

import swarm
from swarm.bus.socket_thread import Crashed
from swarm.coordinator import server, traffic
from swarm.events import before_any_commit
from swarm.monitor import formatting, series
from swarm.monitor.overview import Overview
from swarm.monitor.series import Series, Window
from swarm.storage.files import JsonLines
from swarm.storage.last_status import last_status
from swarm.storage.run_dir import RunDir
from tests import tasks
from tests.harness import FOREVER, PATIENCE_S, metrics, until

TASK = tasks.regression()


def write(run, versions, loss=float):
    """A round is one step of 6 samples, and half a second of training. Round 2000 also has an hour's pause."""
    for n in versions:
        idle = 3600 * (n >= 2000)
        progress = {"version": n, "step": n, "samples": 6 * n, "seconds": n / 2 + idle, "idle_seconds": idle}
        JsonLines(run.metrics_file).append(replace(before_any_commit(0.1), loss=loss(n), bytes_up=10 * n, **progress))


def entries(run):
    page = Overview(run).read(lambda: last_status(run), Window())
    return [(each.kind, each.name or each.text, *filter(None, [each.departure])) for each in page.charts.events]


def test_a_long_run_is_downsampled_to_means_that_name_their_steps_and_a_rewound_one_is_read_again(tmp_path):
    followed = Series(run := RunDir(tmp_path), 6)
    assert followed.read().loss.steps == followed.read().samples_per_s.values == followed.read().bytes.values == []
    for begin in range(1, 3001, 500):
        write(run, range(begin, begin + 500))
        found = followed.read()
    assert found == Series(run, 6).read()
    assert (found.loss.first_steps, found.loss.steps) == (list(range(1, 3001, 8)), list(range(8, 3001, 8)))
    assert found.loss.values == [step - 3.5 for step in found.loss.steps] and set(found.loss.counts) == {8}
    assert found.bytes.values == [10 * step for step in found.bytes.steps]
    assert set(found.samples_per_s.values) == {12}
    zoomed = followed.read(Window(100, 110)).loss
    assert zoomed.first_steps == zoomed.steps == zoomed.values == list(range(99, 112))
    assert followed.read(Window(100, 110)).bytes.values == list(range(990, 1120, 10))
    JsonLines(run.metrics_file).rewind(2990)
    write(run, range(2991, 3101), lambda n: None)
    with run.metrics_file.open("ab") as file:
        file.write(b'not a line\n{"version": 31')
    assert followed.read() == Series(run, 6).read()
    assert (followed.read().bytes.steps[-1], followed.read().loss.steps[-1]) == (3100, 2990)


def test_past_its_memory_a_curve_keeps_every_value_in_some_mean(tmp_path, monkeypatch):
    monkeypatch.setattr(series, "_KEPT_POINTS", 16)
    write(run := RunDir(tmp_path), range(1, 202))
    loss = Series(run, 6).read().loss
    assert 8 <= len(loss.steps) <= 16 and sum(loss.counts) == 201
    assert loss.values == [(first + last) / 2 for first, last in zip(loss.first_steps, loss.steps, strict=True)]


def test_after_a_change_of_batch_size_all_steps_are_of_the_new_one(tmp_path):
    write(run := RunDir(tmp_path), range(1, 9))
    JsonLines(run.validation_file).append({"version": 6, "step": 6, "validation_loss": 0.5})
    JsonLines(run.events_file).append({"version": 8, "step": 8, "time": 0, "kind": "stop"})
    charts = Series(run, 12).read()
    assert charts.events[0].step == 4
    assert (charts.loss.steps, charts.loss.counts) == ([0, 1, 2, 3, 4], [1, 2, 2, 2, 1])
    assert (charts.validation.steps, charts.last_validations) == ([3], [(3, 0.5)])


@pytest.mark.parametrize(("slope", "is_clear"), [(-0.01, True), (0.01, True), (0, False)])
def test_the_trend_tells_a_change_from_noise(tmp_path, slope, is_clear):
    noise = random.Random(0)
    write(run := RunDir(tmp_path), range(1, 401), lambda n: 5 + slope * n + noise.gauss(0, 0.2))
    trend = Series(run, 6).read().trend
    assert (trend.steps, trend.is_clear, trend.change) == (80, is_clear, pytest.approx(80 * slope, abs=0.1))


def test_a_pause_leaves_no_trace_in_the_speed(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(traffic, "time", clock)
    meter, samples = traffic.Meter(before_any_commit(0.1)), 0
    for pause_s in (30, 400, 0.5):
        clock.now += pause_s
        meter.set_training(True)
        for _ in range(3):
            clock.now, samples = clock.now + 2, samples + 100
            meter.mark(samples)
            assert meter.samples_per_s() == 50
        meter.set_training(False)
    assert meter.totals()[:2] == (448.5, 430.5)


def test_a_run_that_does_not_train_has_no_speed_and_its_time_counts_as_idle(fleet):
    coordinator = fleet.start(TASK, steps=FOREVER)
    worker = fleet.add(TASK)
    fleet.wait_for_step(20)
    coordinator.pause()
    paused = coordinator.status()
    until(lambda: coordinator.status().seconds > paused.seconds + 0.3)
    coordinator.resume()
    fleet.wait_for_step(paused.step + 8)
    before, after = metrics(fleet.run_dir)[paused.version - 1 : paused.version + 1]
    assert after["idle_seconds"] - before["idle_seconds"] >= 0.29
    until(lambda: coordinator.status().samples_per_s > 0)
    worker.worker.stop()
    waiting = until(lambda: (status := coordinator.status()).state == "waiting" and status)
    assert [(each.samples_per_s, each.remaining_s) for each in (paused, waiting)] == [(0, None)] * 2


def test_a_run_whose_workers_are_all_overdue_has_no_speed(fleet):
    coordinator, gate = fleet.start(TASK, steps=FOREVER), fleet.gate(tasks.squared_error, at_call=40)
    fleet.add(tasks.regression(loss=gate), "stuck")
    gate.wait()
    status = until(lambda: "overdue" in ((status := coordinator.status()).waiting_for or "") and status)
    assert (status.samples_per_s, status.remaining_s, status.worker("stuck").samples_per_s) == (0, None, 0)
    assert status.state == "running" and formatting.speed(status) == ["0 samples/s"]
    gate.opened.set()
    until(lambda: (status := coordinator.status()).remaining_s and status.worker("stuck").samples_per_s)


def test_the_time_for_which_the_coordinator_was_suspended_counts_as_idle(fleet, monkeypatch):
    def sleeping_through_it(timeout):
        monkeypatch.undo()
        clock.ahead_s = 3600
        return inbox.get(timeout=timeout)

    clock = SimpleNamespace(ahead_s=0, monotonic=lambda: time.monotonic() + clock.ahead_s)
    with pytest.MonkeyPatch.context() as patch:
        for module in (server, traffic):
            patch.setattr(module, "time", clock)
        inbox = fleet.start(TASK, steps=FOREVER)._server._inbox
        fleet.add(TASK)
        fleet.wait_for_step(8)
        monkeypatch.setattr(inbox, "get", sleeping_through_it)
        last = until(lambda: (last := metrics(fleet.run_dir)[-1])["seconds"] > 3600 and last)
        fleet.coordinator.stop()
    assert last["idle_seconds"] >= 3600


def test_a_worker_that_could_not_join_is_in_the_timeline_with_its_reason_but_gives_no_callback(fleet):
    fleet.start(TASK)
    error = fleet.add(None, "forgetful").exception(PATIENCE_S)
    until(lambda: fleet.state_of("forgetful") == "dead")
    fleet.coordinator.stop()
    run = RunDir(fleet.run_dir)
    (leave,) = (each for each in Series(run, 12).read().events if each.kind == "leave")
    assert (leave.name, leave.departure) == ("forgetful", "failed") and "--task" in leave.text
    assert str(error) in leave.text and not fleet.events["leave"]


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_run_without_a_journal_that_is_killed_or_fails_says_how_far_a_resume_goes_back(fleet, tmp_path, is_saved):
    coordinator, stored = fleet.start(TASK, steps=FOREVER, mode="gradient"), 0
    fleet.add(TASK)
    fleet.wait_for_step(4)
    if is_saved:
        stored = int(coordinator.save().name.removeprefix("step_"))
    fleet.wait_for_step(stored + 4)
    coordinator.pause()
    killed = RunDir(shutil.copytree(fleet.run_dir, tmp_path / "killed"))
    coordinator._server._on_socket_event(Crashed(swarm.SwarmError("the socket broke")))
    with pytest.raises(swarm.SwarmError, match="the socket broke"):
        fleet.finish()
    for status in (last_status(killed), coordinator.status(), last_status(RunDir(fleet.run_dir))):
        assert status.step > stored and f"warning: a resume goes back to step {stored}," in formatting.status(status)
    assert fleet.start(TASK, steps=FOREVER, mode="gradient").status().step == stored


def test_the_timeline_has_every_turn_of_a_run_and_only_its_last_checkpoint(fleet, tmp_path):
    coordinator, run = fleet.start(TASK, steps=FOREVER, checkpoint_every=4), RunDir(fleet.run_dir)
    leaves = fleet.add(TASK, "leaves")
    until(lambda: len(fleet.events["checkpoint"]) >= 3)
    leaves.worker.stop()
    until(lambda: '"leave"' in run.events_file.read_text())
    for command in (coordinator.pause, coordinator.pause, coordinator.resume, coordinator.save):
        command()
    killed = RunDir(shutil.copytree(run.path, tmp_path / "killed"))
    step = coordinator.stop().step
    turns = [("start", ""), ("join", "leaves"), ("leave", "leaves", "left"), ("pause", ""), ("resume", "")]
    assert entries(run) == [*turns, ("checkpoint", ""), ("stop", "")]

    with run.events_file.open("ab") as file:
        file.write(b'{"version": 2, "st')
    fleet.train(TASK, 1, steps=step + 4, lr=0.02, checkpoint_every=4)
    changes = f"--steps {step + 4}, --lr 0.02"
    assert entries(run)[5:] == [("stop", ""), ("start", changes), ("join", "w0"), ("checkpoint", ""), ("finish", "")]

    assert entries(killed)[-1] == ("crash", "") and last_status(killed).warnings == ()
    for _ in range(2):
        fleet.start(TASK, steps=FOREVER, checkpoint_every=4, run_dir=killed.path).stop()
    assert [kind for kind, *_ in entries(killed)[5:]] == ["crash", "start", "stop", "start", "checkpoint", "stop"]


def test_a_start_with_another_batch_size_is_noted_at_its_new_step(fleet):
    fleet.train(TASK, 1, steps=8)
    fleet.start(TASK, steps=40, batch_size=6).stop()
    lines = map(json.loads, RunDir(fleet.run_dir).events_file.read_text().splitlines())
    assert [each["step"] for each in lines if each["kind"] == "start"] == [0, 16]


def test_a_failed_run_keeps_its_reason_and_a_failed_worker_is_told_from_one_that_left(fleet):
    fleet.start(TASK)
    crashes = tasks.regression(
        loss=lambda model, batch: tasks.squared_error(model, batch) if not model.training else 1 / 0
    )
    assert isinstance(fleet.add(crashes, "crashes").exception(PATIENCE_S), ZeroDivisionError)
    fleet.add(tasks.regression(loss=lambda model, batch: tasks.squared_error(model, batch) / (1 - model.training)))
    with pytest.raises(swarm.SwarmError) as failure:
        fleet.finish()
    run = RunDir(fleet.run_dir)
    assert (last_status(run).failure, last_status(run).worker("crashes").departure) == (str(failure.value), "failed")
    assert ("leave", "crashes", "failed") in entries(run) and entries(run)[-1] == ("fail", str(failure.value))
    stored = json.loads(run.status_file.read_text())
    del stored["failure"]  # as the first release wrote it
    run.status_file.write_text(json.dumps(stored))
    assert last_status(run).failure == "the reason is in the coordinator's log"
