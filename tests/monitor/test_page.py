"""The dashboard in a real browser."""

import os
import re
import shutil
from contextlib import closing

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect, sync_playwright

from swarm.bus import messages as m
from swarm.events import before_any_commit
from swarm.monitor.dashboard import Dashboard
from swarm.storage.files import JsonLines
from swarm.storage.run_dir import RunDir
from tests import tasks
from tests.harness import FOREVER, PATIENCE_S, until
from tests.peers import RawPeer

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
QUIET = "--disable-gpu --disable-quic --no-first-run --disable-background-networking"
QUIET += " --disable-component-update --disable-sync"
NO_NAMES = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"


@pytest.fixture
def page():
    """A browser page that records its requests and its errors."""
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium")
    expect.set_options(timeout=1000 * PATIENCE_S)
    with sync_playwright() as playwright:
        is_root = hasattr(os, "geteuid") and os.geteuid() == 0  # Chromium has no sandbox for root
        browser = playwright.chromium.launch(
            executable_path=chromium, chromium_sandbox=not is_root, args=[*QUIET.split(), NO_NAMES]
        )
        made = browser.new_page(viewport={"width": 1280, "height": 900})
        made.set_default_timeout(1000 * PATIENCE_S)
        made.asked, made.faults = [], []
        made.on("request", lambda request: made.asked.append(request.url))
        made.on("pageerror", made.faults.append)
        made.on("console", lambda line: "Content Security Policy" in line.text and made.faults.append(line.text))
        yield made
        browser.close()


def address(process):
    process.says("the dashboard is at")
    return until(lambda: re.search(r"http://\S+/", process.output))[0]


def row(page, name):
    return page.locator("#workers tbody tr", has_text=name)


def test_a_run_in_which_a_worker_is_killed_live_and_afterwards(shell, page):
    task = "tests.tasks:regression"
    settings = {"steps": FOREVER, "warmup_steps": 5, "eval_every": 20, "checkpoint_every": 40, "local_steps": 2}
    coordinator = shell.coordinator(task=task, dashboard="127.0.0.1:0", **settings)
    workers = {name: shell.worker(name, 0.002, task=task) for name in ("stays", "goes")}
    page.goto(url := address(coordinator))
    expect(page.locator("#state")).to_have_text("running")
    for name in workers:
        expect(row(page, name).locator("[data-label=Share]")).not_to_have_text("0%")
    workers["goes"].kill()
    expect(row(page, "goes").locator("[data-label=State]")).to_have_text("dead")
    expect(row(page, "stays").locator("[data-label=State]")).to_have_text("active")
    for text in ("The run started", "stays joined", "goes left", "Checkpoint saved"):
        expect(page.locator("#events")).to_contain_text(text)
    expect(page.locator("#metrics")).to_contain_text(re.compile(r"Validation loss\d.*Time left\d.*Bytes\d"))
    expect(page.locator("#loss .u-legend")).to_contain_text(re.compile(r"training\d.*validation\d"))

    shell.swarm("stop", shell.run_dir).ends()
    coordinator.ends()
    expect(page.locator("#state")).to_have_text("unreachable")
    viewer = shell.swarm("dashboard", shell.run_dir, "--bind=127.0.0.1:0")
    page.goto(later := address(viewer))
    expect(page.locator("#state")).to_have_text("stopped")
    expect(page.locator("#events")).to_contain_text("goes left")
    assert page.evaluate("charts.traffic.data[0].at(-1)") == shell.status()["step"]
    page.set_viewport_size({"width": 360, "height": 740})
    page.wait_for_function("() => document.documentElement.scrollWidth <= innerWidth && charts.loss.width < 360")
    assert all(asked.startswith((url, later)) for asked in page.asked)
    assert page.faults == []
    viewer.terminate()
    viewer.ends()


def test_a_peers_markup_is_shown_as_text_and_its_idleness_is_shown(fleet, page):
    coordinator = fleet.start(task := tasks.regression(), steps=FOREVER, dashboard="127.0.0.1:0", heartbeat_timeout=999)
    with RawPeer(coordinator.join_string) as peer:
        hardware = m.Hardware(device=MARKUP, description=MARKUP, cores=1, threads=1, memory_bytes=1, simd=MARKUP)
        peer.send(m.Hello("guest", 1, hardware))
        fleet.add(task)
        page.goto(f"http://{coordinator._server.monitors.dashboard.address}/")
        expect(row(page, "guest").locator("[data-label=Device]")).to_have_text(MARKUP)
        expect(page.locator("#warnings")).to_contain_text("guest has contributed nothing")
    assert page.locator("img, b").count() == 0
    assert page.faults == []


def test_a_run_that_has_no_files_yet_and_then_metrics_but_no_loss(fleet, page, tmp_path):
    status, run = fleet.start(tasks.regression()).status(), RunDir(tmp_path / "empty")
    with closing(Dashboard("127.0.0.1:0", run)) as server:
        server.start(lambda: status)
        page.goto(f"http://{server.address}/")
        expect(page.locator("#state")).to_have_text("waiting")
        run.path.mkdir()
        logged = {MARKUP: 0.25, "__proto__": 1e-9, "loss": 3.0}
        for n in (1, 2):
            JsonLines(run.metrics_file).append(replace(before_any_commit(0.0), version=n, step=n, metrics=logged))
        status = replace(status, metrics=logged)
        expect(page.locator("#metrics")).to_contain_text(f"{MARKUP}0.25__proto__1e-9loss3")
        expect(page.locator(".metric h2")).to_have_text(list(logged))
        expect(page.locator(".metric .u-legend").first).to_contain_text("value0.25")
        expect(page.locator("#loss")).to_be_hidden()
    assert "Training loss" not in page.locator("#metrics").text_content()
    assert page.locator("img, b").count() == 0
    assert page.faults == []
