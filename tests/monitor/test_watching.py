"""The terminal, the page's data, /metrics and TensorBoard."""

import contextlib
import http.client
import json
import re
import socket
import sys
import threading

import msgspec
import pytest
from prometheus_client.parser import text_string_to_metric_families
from rich.console import Console
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import swarm
from swarm.cli.parser import build_parser
from swarm.config import DASHBOARD
from swarm.events import before_any_commit
from swarm.monitor import dashboard, formatting, progress, prometheus, series, tensorboard
from swarm.storage.files import JsonLines
from swarm.storage.last_status import last_status
from swarm.storage.run_dir import RunDir
from tests import tasks
from tests.coordinator.core.test_scheduler import DELTA, GRADIENT, start
from tests.harness import FOREVER, PATIENCE_S, metrics, until

TASK = tasks.regression()
ODD = '[red]a\\"b}'


def served(fleet, **settings):
    return fleet.start(TASK, dashboard="127.0.0.1:0", **settings)._server.monitors.dashboard.address


def get(address, path, method="GET", **headers):
    with contextlib.closing(http.client.HTTPConnection(*address, timeout=PATIENCE_S)) as connection:
        connection.request(method, path, headers=headers)
        answer = connection.getresponse()
        return answer.status, answer.read().decode()


def samples(text):
    families = text_string_to_metric_families(text)
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


def paused_after_some_rounds(fleet):
    fleet.add(TASK, "one")
    fleet.wait_for_step(20)
    fleet.coordinator.pause()
    return fleet.coordinator.status()


def test_metrics_and_the_pages_data_are_the_runs(fleet):
    address = served(fleet, steps=FOREVER)
    assert ("swarm_loss",) not in samples(get(address, "/metrics")[1])
    status = paused_after_some_rounds(fleet)
    found = samples(get(address, "/metrics")[1])
    assert (found["swarm_step",], found["swarm_loss",]) == (status.step, status.loss)
    assert (found["swarm_state", "paused"], found["swarm_state", "running"], found["swarm_workers", "paused"]) == (
        1,
        0,
        1,
    )
    assert found["swarm_worker_samples_total", "one"] == status.samples
    assert found["swarm_worker_loss", "one"] == status.worker("one").loss > 0
    text = get(address, "/_run.json")[1]
    charts, last = json.loads(text)["charts"], metrics(fleet.run_dir)[-1]
    assert (charts["loss"]["steps"][-1], charts["dense_bytes"]["values"][-1]) == (status.step, last["dense_bytes"])
    assert status.bytes_saved_ratio == pytest.approx(last["dense_bytes"] / charts["bytes"]["values"][-1])
    assert fleet.coordinator.join_string[-20:] not in text


def test_the_page_gives_the_way_round_a_router_for_a_worker_on_this_machine(fleet):
    commands = json.loads(get(served(fleet, advertise="home.example:7000"), "/_run.json")[1])["commands"]
    assert f"join.txt --connect 127.0.0.1:{RunDir(fleet.run_dir).access().port} " in commands["join"]


def test_the_page_gives_nothing_but_its_own_files_to_its_own_name(fleet):
    address = served(fleet)
    paths = ("/", "/_page.js?x=1", "/join.txt", "/../keys.json", "/page/index.html")
    assert [get(address, path)[0] for path in paths] == [200, 200, 404, 404, 404]
    assert get(address, "/_run.json", "POST")[0] == 501
    names = ("localhost:9", "[::1]", "elsewhere.example:8600", "127.0.0.1.example")
    assert [get(address, "/_run.json", Host=name)[0] for name in names] == [200, 200, 403, 403]


def test_idle_connections_and_stuck_or_failing_listeners_hold_up_no_round(fleet):
    address, released = served(fleet, steps=FOREVER), threading.Event()
    fleet.coordinator.on("join", lambda event: 1 / 0)
    fleet.coordinator.on("commit", lambda event: released.wait(PATIENCE_S))
    with contextlib.ExitStack() as connections:
        connections.callback(released.set)
        for _ in range(40):
            connections.enter_context(socket.create_connection(address))
        paused_after_some_rounds(fleet)
        fleet.coordinator.save()
        until(lambda: "checkpoint" in RunDir(fleet.run_dir).events_file.read_text(), "the timeline")

    def answers():
        with contextlib.suppress(OSError):
            return get(address, "/metrics")[0] == 200

    until(answers)


def test_a_taken_port_is_an_error_unless_it_was_not_asked_for(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        wanted = f"127.0.0.1:{taken.getsockname()[1]}"
        with pytest.raises(swarm.UsageError, match=f"cannot serve the dashboard on {wanted}"):
            swarm.Coordinator(TASK, swarm.Config(run_dir=tmp_path, dashboard=wanted))
        monkeypatch.setattr(dashboard, "DASHBOARD", wanted)
        with contextlib.closing(dashboard.Dashboard(wanted, RunDir(tmp_path))) as moved:
            assert str(moved.address) != wanted
    assert build_parser().parse_args(["train", "--dashboard", "--steps=3"]).dashboard == DASHBOARD
    assert swarm.Config(dashboard=True).dashboard == DASHBOARD


def test_tensorboard_reads_every_round_of_a_resumed_run(fleet):
    validations = []
    for steps in (8, 16):
        fleet.start(TASK, steps=steps, tensorboard=True).on("validation", validations.append)
        fleet.add(TASK)
        summary = fleet.finish()
    read = EventAccumulator(str(fleet.run_dir / "tensorboard")).Reload()
    expected = [(line["step"], pytest.approx(line["loss"])) for line in metrics(fleet.run_dir)]
    assert [(each.step, each.value) for each in read.Scalars("loss/training")] == expected
    assert [each.step for each in read.Scalars("loss/validation")] == [each.step for each in validations] == [8, 16]
    assert read.Scalars("loss/validation")[-1].value == pytest.approx(summary.validation_loss)


def test_a_tasks_metrics_are_in_the_pages_data_prometheus_and_tensorboard(fleet):
    task = tasks.regression(metrics=lambda model, batch: {ODD: 0.5, "loss": 7})
    coordinator = fleet.start(task, steps=FOREVER, eval_every=4, dashboard="127.0.0.1:0", tensorboard=True)
    address, validated = coordinator._server.monitors.dashboard.address, threading.Event()
    coordinator.on("validation", lambda event: validated.set())
    fleet.add(task)
    assert validated.wait(PATIENCE_S)
    found = samples(get(address, "/metrics")[1])
    assert (found["swarm_metric", ODD], found["swarm_metric", "loss"]) == (0.5, 7)
    name, source, points = json.loads(get(address, "/_run.json")[1])["charts"]["metrics"][0]
    assert (name, source, points["values"][0]) == (ODD, "validation", 0.5)
    coordinator.stop()
    read = EventAccumulator(str(fleet.run_dir / "tensorboard")).Reload()
    assert {each.value for each in read.Scalars(f"validation/{ODD}")} == {0.5}


def test_logged_metrics_come_in_some_rounds_and_an_unknown_rate_or_loss_is_left_out(fleet):
    fleet.start(TASK).stop()
    run, first = RunDir(fleet.run_dir), before_any_commit(0.0)
    run.status_file.unlink()  # as after a kill
    long_names = {f"{number:02}" + "\N{HONEYBEE}" * 62: 1.0 for number in range(31)}
    writer = tensorboard.TensorBoardWriter(run, first)
    for n in range(1, 1001):
        logged = {"often": n} | ({ODD: -n} if n % 333 == 0 else long_names if n == 1000 else {})
        event = msgspec.structs.replace(first, version=n, step=n, samples=12 * n, metrics=logged)
        JsonLines(run.metrics_file).append(event)
        if n > 995:
            writer(event)
    writer.close()
    charts = series.Series(run, batch_size=12).read()
    curves = {name: list(zip(points.steps, points.values, strict=True)) for name, _, points in charts.metrics}
    assert curves[ODD] == [(333, -333), (666, -666), (999, -999)]
    assert curves["often"] == [(step, step - 3.5) for step in range(8, 1001, 8)]
    status = last_status(run)
    assert status.metrics == {"often": 1000, ODD: -999} | long_names
    state, results, *_ = formatting.status(status).splitlines()
    assert state == "failed: step 1000 of 60, version 1000, 0 samples/s" and f"often 1000, {ODD} -999" in results
    found = samples(prometheus.exposition(status).decode())
    assert found["swarm_metric", ODD] == -999 and not {("swarm_loss",), ("swarm_learning_rate",)} & found.keys()
    read = EventAccumulator(str(run.tensorboard)).Reload()
    assert [(each.step, each.value) for each in read.Scalars(f"training/{ODD}")] == [(999, -999)]
    assert not {"learning_rate", "loss/training"} & {*read.Tags()["scalars"]}


def test_without_tensorboard_the_run_does_not_start(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(swarm.UsageError, match="pip install tensorboard"):
        swarm.Coordinator(TASK, swarm.Config(run_dir=tmp_path, tensorboard=True))


def test_the_terminal_has_a_row_for_each_worker_and_takes_no_markup(fleet, capsys):
    fleet.start(TASK, steps=FOREVER)
    status, replace = paused_after_some_rounds(fleet), msgspec.structs.replace
    one = replace(status.workers[0], state="active", samples=30)
    workers = (replace(one, name="gone", state="dead", samples=60), one, replace(one, name=ODD))
    changes = {
        "remaining_s": 4000,
        "bytes_saved_ratio": 512.2,
        "waiting_for": f"{ODD} (overdue, 9 s)",
        "warnings": (ODD,),
    }
    status = replace(status, state="running", workers=workers, samples=120, **changes)
    console = Console(width=100, record=True)
    console.print(progress.render(status, max_workers=2))
    lines = console.export_text().splitlines()
    assert lines[1].endswith("2 workers  1:06:40 left  512x fewer bytes than dense fp32")
    assert [line.split()[:5:4] for line in lines[3:5]] == [["one", "25%"], [ODD, "25%"]]
    assert lines[5:] == ["and 1 more", f"waiting for {ODD} (overdue, 9 s)", f"warning: {ODD}"]
    assert samples(prometheus.exposition(status).decode())["swarm_worker_samples_total", ODD] == 30

    capsys.readouterr()
    with progress.ProgressView() as view:
        view.show(status)
        view._printed_at -= 31
        view.show(status)
    first, warning, stuck, _ = capsys.readouterr().out.splitlines()
    assert (warning, stuck) == (f"warning: {ODD}", f"{first}  waiting for {ODD} (overdue, 9 s)")
    assert "\x1b" not in first


def test_the_time_left_follows_from_the_speed(fleet):
    fleet.start(TASK, steps=FOREVER)
    assert fleet.coordinator.status().remaining_s is None
    fleet.add(TASK)
    fleet.wait_for_step(20)
    status = until(lambda: (status := fleet.coordinator.status()).remaining_s and status)
    assert status.remaining_s == pytest.approx((FOREVER * 12 - status.samples) / status.samples_per_s)


def test_refusals_are_reported_with_their_reason(fleet):
    def loss(model, batch):
        return tasks.squared_error(model, batch) * (float("nan") if model.training else 1.0)

    fleet.start(TASK, steps=FOREVER)
    fleet.add(TASK, "healthy")
    fleet.wait_for_step(8)
    seen, core = [], fleet.coordinator._server.runner.machine
    handle = core.handle
    core.handle = lambda *event: (handle(*event), seen.extend(core.warnings()))[0]
    fleet.add(tasks.regression(loss=loss), "broken")
    until(lambda: "the last 2 contributions of broken were refused: the loss is nan" in seen)


@pytest.mark.parametrize("rules", [DELTA, GRADIENT, DELTA | {"quorum": 1}], ids=["delta", "gradient", "quorum"])
def test_a_healthy_fleet_gets_no_warning(rules):
    world = start(rules, *[0.02, 0.03] * 6, start_workers=12)
    while not world.ended:
        world.run(0.05)
        assert world.coordinator.core.warnings() == ()


def test_a_worker_that_is_too_slow_for_a_share_is_named():
    world = start(GRADIENT, 0.01, 0.01, 0.01, 1.0, start_workers=4)
    seen = set()
    while not world.ended:
        world.run(0.05)
        seen.update(text.partition("rounds: ")[2] for text in world.coordinator.core.warnings())
    assert "it is too slow to get a share" in seen


@pytest.mark.parametrize("rules", [DELTA, GRADIENT], ids=["delta", "gradient"])
def test_a_round_waits_for_nobody_until_somebody_is_overdue(rules):
    world, rounds = start(rules, 0.02, 0.03, start_workers=2), set()
    while not world.ended:
        world.run(0.05)
        if (core := world.coordinator.core).has_begun:
            rounds.add(core.commit_log.version)
            assert core.waiting_for(world.now) is None
    assert len(rounds) > 5
    world = start(rules, 0.002)
    world.run(1)
    world.freeze(world.machines[0], 1000)
    seen = set()
    for _ in range(100):
        world.run(0.1)
        seen.add(re.sub(r"\d+", "N", world.coordinator.core.waiting_for(world.now) or ""))
    assert "wN (overdue, N s)" in seen
