"""The dashboard in a real browser, on a desktop and on a phone at once. With SCREENSHOTS=DIR, each stage is saved."""

import os
import re
import shutil
import signal
from contextlib import closing
from pathlib import Path

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect, sync_playwright

import swarm
from swarm.bus import messages as m
from swarm.events import before_any_commit
from swarm.monitor import formatting
from swarm.monitor.dashboard import Dashboard
from swarm.storage.files import JsonLines
from swarm.storage.last_status import last_status
from swarm.storage.run_dir import RunDir
from tests import tasks
from tests.harness import FOREVER, PATIENCE_S, until
from tests.peers import RawPeer
from tests.processes import TINY_GPT

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
QUIET = "--disable-gpu --disable-quic --no-first-run --disable-background-networking"
QUIET += " --disable-component-update --disable-sync"
NO_NAMES = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
SCREENS = {
    "desktop": {"viewport": {"width": 1280, "height": 900}},
    "phone": {"viewport": {"width": 360, "height": 740}, "is_mobile": True, "has_touch": True, "color_scheme": "dark"},
}
RED = re.compile(r"\b(failed|fail|killed|crash|lost|stale|bad)\b")


class Screens:
    def __init__(self, browser):
        self.pages = {name: browser.new_page(**settings) for name, settings in SCREENS.items()}
        self.asked, self.faults, self.urls = [], [], ()
        for page in self:
            page.set_default_timeout(1000 * PATIENCE_S)
            page.on("request", lambda request: self.asked.append(request.url))
            page.on("pageerror", lambda error: self.faults.append(error))
            page.on("console", lambda line: "Content Security Policy" in line.text and self.faults.append(line.text))

    def __iter__(self):
        return iter(self.pages.values())

    def open(self, url):
        self.urls += (url,)
        for page in self:
            page.goto(url)

    def show(self, selector, *texts):
        for page in self:
            for text in texts:
                expect(page.locator(selector)).to_contain_text(text, use_inner_text=True)

    def cell(self, table, name, label, text):
        for page in self:
            row = page.locator(f"#{table} tbody tr", has=page.locator("td:first-child").get_by_text(name, exact=True))
            expect(cell := row.locator(f"[data-label='{label}']")).to_have_text(text)
            expect(cell).to_be_visible()

    def reach(self, state, stage=None):
        """The state must be on the first screen, and nothing may be wider than that."""
        for name, page in self.pages.items():
            expect(page.locator("#state")).to_have_text(state)
            width = SCREENS[name]["viewport"]["width"]
            page.wait_for_function("(width) => document.documentElement.scrollWidth <= width", arg=width)
            if folder := os.environ.get("SCREENSHOTS"):
                page.screenshot(path=Path(folder, f"{stage or state}-{name}.png"), full_page=True)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium")
    expect.set_options(timeout=1000 * PATIENCE_S)
    with sync_playwright() as playwright:
        is_root = hasattr(os, "geteuid") and os.geteuid() == 0  # Chromium has no sandbox for root
        arguments = [*QUIET.split(), NO_NAMES]
        with playwright.chromium.launch(executable_path=chromium, chromium_sandbox=not is_root, args=arguments) as made:
            yield made


@pytest.fixture
def screens(browser):
    yield (made := Screens(browser))
    for page in made:
        page.close()
    assert made.faults == [] and all(url.startswith(made.urls) for url in made.asked)


def address(process):
    process.says("the dashboard is at")
    return until(lambda: re.search(r"http://\S+/", process.output))[0]


def served(coordinator):
    return f"http://{coordinator._server.monitors.dashboard.address}/"


@pytest.mark.long
def test_waiting_running_a_pause_a_restart_and_the_finish(fleet, screens):
    task = tasks.regression(metrics=lambda model, batch: {"error": tasks.squared_error(model, batch).sqrt()})
    settings = {"eval_every": 40, "checkpoint_every": 20, "warmup_steps": 5}
    coordinator = fleet.start(task, steps=FOREVER, dashboard="127.0.0.1:0", **settings)
    joins = {name: coordinator.invite(name) for name in ("friend1", "friend2", "friend3")}
    screens.open(url := served(coordinator))
    screens.show("#notices", "Waiting for workers: 0 of 1 here", f"swarm worker {fleet.run_dir}/join.txt --task")
    screens.show("#headline", "Model: a Task, 577 trained parameters")
    screens.show("#about", "10,000,000 steps of 12 samples, adamw, learning rate 0.01 (cosine)", "delta mode")
    screens.cell("invitations", "friend3", "State", "unused")
    screens.reach("waiting")
    for page in screens:
        assert not any(join[-40:] in page.content() for join in (*joins.values(), coordinator.join_string))

    fleet.add(task, "stays", joins["friend1"])
    leaves = fleet.add(task, "leaves", joins["friend2"])
    until(lambda: sum(each.samples > 600 for each in coordinator.status().workers) == 2)
    screens.show("#metrics", re.compile(r"Training loss\s+\d.*Validation loss\s+\d.*Time left\s+\d.*error\s+\d", re.S))
    screens.show(".metric", re.compile(r"error\s+validation [\d.]+ (at|mean)"))
    screens.cell("workers", "stays", "Invitation", "friend1")
    screens.cell("workers", "stays", "Agreement", re.compile(r"\d"))
    screens.reach("running")
    assert [page.locator("#notices li", has_text="of 2 in").count() for page in screens] == [0, 0]

    leaves.worker.stop()
    screens.cell("workers", "leaves", "State", "left")
    screens.cell("workers", "leaves", "Recent share", "0%")
    coordinator.pause()
    screens.show("#metrics", re.compile(r"Time left\s+\W\s+0 samples a second"))
    screens.reach("paused")
    stopped = coordinator.stop(keep_workers=True)
    screens.show("#notices", f"Stopped at step {stopped.step:,}. Workers that were kept will find a restart")
    screens.reach("stopped")

    before, steps = coordinator.status(), stopped.step + 40
    again = {"steps": steps, "lr": 0.005, "dashboard": url.split("/")[2], **settings}
    coordinator = fleet.start(task, min_workers=2, **again)
    screens.show("#events", "Paused", "The run was stopped", f"The run resumed, with --steps {steps}, --lr 0.005")
    screens.cell("workers", "stays", "State", "active")
    for table, name in (("workers", "leaves"), ("invitations", "friend2")):
        screens.cell(table, name, "Samples", f"{before.worker('leaves').samples:,}")
    screens.reach("waiting", "restarted")

    fleet.add(task, "new", joins["friend3"])
    summary = fleet.finish()  # and with it the server is gone
    screens.show("#notices", "Finished after", f"{fleet.run_dir}/final/model.safetensors")
    screens.show("#metrics", re.compile(rf"Validation loss\s+\S+\s+at step {steps:,}"))
    for page in screens:
        shown = page.locator("#metrics div", has_text="Validation loss").locator("dd").first.text_content()
        assert float(shown) == float(formatting.loss(summary.validation_loss))
    screens.show("#metrics", formatting.saving(summary.bytes_saved_ratio))
    screens.show("#events", "leaves left", "The run finished")
    screens.cell("workers", "stays", "State", "done")
    screens.cell("invitations", "friend2", "State", "left")
    screens.cell("workers", "leaves", "Share", f"{before.worker('leaves').samples / summary.samples:.0%}")
    for page in screens:
        assert page.locator("#events li", has_text="checkpoint").count() == 1
        page.evaluate("answeredAt -= 3600e3; showState()")
        assert not any(map(RED.search, page.locator("[class]").evaluate_all("all => all.map(each => each.className)")))
    screens.reach("finished")


@pytest.mark.long
@pytest.mark.skipif(not hasattr(signal, "SIGSTOP"), reason="needs SIGSTOP")
def test_a_lost_worker_and_a_coordinator_that_freezes_and_is_killed(shell, screens):
    (shell.folder / "notes.txt").write_text("a swarm of bees and a hive of honey. " * 400)
    coordinator = shell.coordinator(data="notes.txt", steps=FOREVER, dashboard="127.0.0.1:0", **TINY_GPT)
    worker = shell.worker("goes")
    screens.open(address(coordinator))
    screens.show("#headline", "Model: gpt, 1 layer, width 32, context 16, ", "Data: notes.txt")
    screens.cell("workers", "goes", "Share", "100%")
    coordinator.send_signal(signal.SIGSTOP)
    screens.show("#notices", re.compile(r"Last contact: \w+ \d+, \d\d:\d\d:\d\d, \d+ s ago"))
    screens.reach("no contact", "frozen")
    for page in screens:
        expect(page.locator("main")).to_have_css("opacity", "0.5")
    coordinator.send_signal(signal.SIGCONT)
    screens.reach("running", "thawed")
    worker.kill()
    screens.cell("workers", "goes", "State", "lost")
    screens.show("#notices", "goes was lost")
    screens.reach("waiting", "lost")

    coordinator.kill()
    coordinator.wait()
    viewer = shell.swarm("dashboard", shell.run_dir, "--bind=127.0.0.1:0")
    screens.open(address(viewer))
    screens.show("#notices", "The run can resume", f"swarm coordinator --run-dir {shell.run_dir}")
    screens.show("#events", "goes was lost", "The coordinator was killed")
    screens.cell("workers", "goes", "State", "lost")
    screens.cell("workers", "goes", "Samples", f"{last_status(RunDir(shell.run_dir)).samples:,}")
    screens.reach("killed")
    viewer.terminate()
    viewer.ends()


def test_an_open_page_is_told_why_the_run_failed(fleet, screens):
    screens.open(served(fleet.start(tasks.regression(), dashboard="127.0.0.1:0")))
    screens.reach("waiting", "before the failure")
    screens.show("#notices", f"forgetful failed: {fleet.add(None, 'forgetful').exception(PATIENCE_S)}")
    fleet.add(tasks.regression(loss=lambda model, batch: tasks.squared_error(model, batch) / (1 - model.training)), "w")
    with pytest.raises(swarm.SwarmError) as failure:
        fleet.finish()
    screens.show("#notices", f"The run failed: {failure.value}")
    screens.show("#events", "The run failed")
    screens.cell("workers", "w", "State", "left")
    screens.reach("failed")


@pytest.mark.long
def test_a_run_that_ends_early_says_why_and_where_its_best_weights_are(fleet, screens):
    task = tasks.regression(metrics=lambda model, batch: {"flat": 1.0})
    screens.open(
        served(fleet.start(task, steps=FOREVER, eval_every=4, keep_best="flat", patience=2, dashboard="127.0.0.1:0"))
    )
    screens.reach("waiting", "before the early end")
    fleet.add(task)
    fleet.finish()
    screens.show("#notices", "It ended early, after 2 validations in a row", f"{fleet.run_dir}/best/model.safetensors")


@pytest.mark.long
def test_a_coordinator_whose_status_stands_still_looks_stale_although_it_answers(fleet, screens):
    coordinator = fleet.start(tasks.regression())
    status = replace(coordinator.status(), seconds=12.0)
    with closing(Dashboard("127.0.0.1:0", RunDir(fleet.run_dir))) as server:
        server.start(lambda: status)
        screens.open(f"http://{server.address}/")
        screens.reach("waiting", "before standing still")
        for page in screens:
            page.evaluate("advancedAt -= STUCK_MS")
        screens.reach("no contact", "standing still")


@pytest.mark.long
def test_charts_zoom_and_their_legends_name_the_steps_of_each_value(fleet, screens):
    status, run = replace(fleet.start(tasks.regression()).status(), step=2000, steps=2000), RunDir(fleet.run_dir)
    for n in range(1, 2001):
        commit = replace(before_any_commit(0.1), version=n, step=n, samples=12 * n, seconds=n, loss=n / 1000)
        JsonLines(run.metrics_file).append(commit)
    JsonLines(run.validation_file).append({"version": 505, "step": 505, "validation_loss": 0.25})
    with closing(Dashboard("127.0.0.1:0", run)) as server:
        server.start(lambda: replace(status, seconds=fleet.coordinator.status().seconds))
        screens.open(f"http://{server.address}/")
        screens.show("#loss .legend", "training 1.9985 mean of 4 rounds in steps 1,997\N{EN DASH}2,000")
        desktop, phone = screens
        for page in screens:
            page.locator("#loss .u-over").scroll_into_view_if_needed()

        def at(page, step):
            box = page.locator("#loss .u-over").bounding_box()
            return {"x": box["x"] + box["width"] * step / 2000, "y": box["y"] + 50}

        desktop.mouse.move(**at(desktop, 14.5))
        expect(desktop.locator("#loss .legend")).to_have_text(
            re.compile(r"training 0.0145 mean of 4 rounds in steps 13.16validation 0.2500 at step 505")
        )
        desktop.mouse.move(**at(desktop, 400))
        desktop.mouse.down()
        desktop.mouse.move(**at(desktop, 600))
        desktop.mouse.up()
        finger = phone.context.new_cdp_session(phone)
        for kind, steps in (("touchStart", [400]), ("touchMove", [500]), ("touchMove", [600]), ("touchEnd", [])):
            finger.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [at(phone, each) for each in steps]})
        screens.show("#window", re.compile(r"Steps (39|40)\d.(59|60)\d"))
        screens.show("#loss .legend", re.compile(r"training 0\.(\d{3})0 at step \1"))
        screens.reach("waiting", "zoomed")
        for page in screens:
            page.get_by_text("All steps").click()
            page.get_by_text("Zoom in").click()
        screens.show("#window", "Steps 1,000\N{EN DASH}2,000")
        screens.show("#loss .legend", "mean of 2 rounds")


def test_a_peers_markup_is_shown_as_text_and_its_idleness_is_shown(fleet, screens):
    coordinator = fleet.start(task := tasks.regression(), steps=FOREVER, dashboard="127.0.0.1:0", heartbeat_timeout=999)
    with RawPeer(coordinator.join_string) as peer:
        hardware = m.Hardware(device=MARKUP, description=MARKUP, cores=1, threads=1, memory_bytes=1, simd=MARKUP)
        peer.send(m.Hello("guest", 1, hardware))
        fleet.add(task)
        screens.open(served(coordinator))
        screens.cell("workers", "guest", "Device", MARKUP)
        screens.show("#notices", "guest has contributed nothing")
    assert [page.locator("img, b").count() for page in screens] == [0, 0]


def test_a_run_of_own_loops_has_their_metrics_and_may_have_no_loss(fleet, screens):
    fleet.coordinator = swarm.Coordinator(None, swarm.Config(run_dir=fleet.run_dir, own_loop=True, steps=10))
    status, run = fleet.coordinator.status(), RunDir(fleet.run_dir)
    with closing(Dashboard("127.0.0.1:0", run)) as server:
        server.start(lambda: status)
        screens.open(f"http://{server.address}/")
        screens.show("#notices", "the first worker, which brings the model", f"swarm.join('{run.join_file}', model)")
        logged = {MARKUP: 0.25, "__proto__": 1e-9, "loss": 3.0}
        for n in (1, 2):
            commit = replace(before_any_commit(0.0), version=n, step=n, samples=32 * n, metrics=logged)
            JsonLines(run.metrics_file).append(commit)
        status = replace(status, step=2, metrics=logged)
        screens.show("#metrics", f"{MARKUP} 0.25", "__proto__ 1e-9", "loss 3")
        for page in screens:
            expect(page.locator(".metric h2")).to_have_text(list(logged))
            expect(page.locator(".metric .legend").first).to_have_text("training 0.25 at step 2")
            expect(page.locator("#loss")).to_be_hidden()
            assert "Training loss" not in page.locator("#metrics").text_content()
            assert page.locator("img, b").count() == 0
        screens.reach("waiting", "own loops")
