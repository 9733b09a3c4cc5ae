"""The command line, as people use it."""

import json
import math
import os
import pty
import re
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from swarm.bus.keys import JoinString
from swarm.storage import checkpoints
from swarm.storage.run_dir import RunDir
from tests import tasks
from tests.harness import FOREVER, metrics, until
from tests.processes import ROOT, TINY_GPT, flags
from tests.relay import Relay

# Windows has none of these. Libraries that know the platform have made their choices before they are taken away.
WITHOUT_UNIX = """
import os, sys, filelock, psutil, subprocess, torch, torch._dynamo
sys.modules["fcntl"] = sys.modules["resource"] = None
del os.fork
"""


def test_the_quick_start_in_a_path_with_spaces_under_the_c_locale_without_fork_fcntl_or_resource(shell):
    (shell.folder / "sitecustomize.py").write_text(WITHOUT_UNIX)
    line = "le café 猫 🙂, the quick brown fox\n"  # 33 characters, so that samples of 16 start at every one of them
    (shell.folder / "my text.txt").write_text(line * 400, encoding="utf-8")
    plain = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    options = flags(run_dir="my runs/a", data="my text.txt", steps=400, **TINY_GPT)
    output = shell.swarm("train", *options, PYTHONPATH=str(shell.folder), **plain).ends()
    assert re.search(r"exchanged .* where dense fp32 takes .*: \d+x fewer bytes", output)
    run = shell.folder / "my runs/a"
    losses = [line["loss"] for line in metrics(run)]
    assert losses[-1] < losses[0] / 3
    expected = json.loads((run / "summary.json").read_text())["validation_loss"]
    assert shell.json("eval", run) == pytest.approx(
        {"validation_loss": expected, "validation_perplexity": math.exp(expected)}
    )
    (shell.folder / "my text.txt").unlink()  # the tokenizer is saved with the run
    sampled = shell.swarm("sample", run, "--prompt", "the qu", "--temperature", 0, "--length", 23, **plain).ends()
    assert sampled.startswith("the quick brown fox\nle caf?")
    assert "'Z' is not among the model's" in shell.swarm("sample", run, "--prompt", "Z").ends(2)


@pytest.mark.long
def test_a_terminal_gets_a_live_bar(shell):
    reader, terminal = pty.openpty()
    command = [sys.executable, "-m", "swarm", "train", *flags(run_dir=shell.run_dir, workers=1, steps=200, **TINY_GPT)]
    environment = {"TERM": "xterm", "COLUMNS": "120", "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, stdin=terminal, stdout=terminal, stderr=terminal, env=environment) as process:
        os.close(terminal)
        shown = b""
        with pytest.raises(OSError):  # how a terminal's other end tells that it has closed
            while piece := os.read(reader, 4096):
                shown += piece
    os.close(reader)
    assert process.returncode == 0
    assert shown.count(b"\x1b[2K") > 3 and b"/200" in shown and b"finished at step 200" in shown


@pytest.mark.long
def test_a_worker_needs_only_the_join_string_and_the_run_obeys_the_control_commands(shell):
    (shell.folder / "run.toml").write_text('steps = 5\ntokenizer = "byte"\ncheckpoint-every = "1h"\n')
    coordinator = shell.coordinator(config="run.toml", steps=FOREVER, **TINY_GPT)
    coordinator.says("only this machine can reach it")
    join = (shell.run_dir / "join.txt").read_text().strip()
    status = shell.json("status", join)
    assert (status["state"], status["loss"], status["steps"], status["workers"]) == ("waiting", None, FOREVER, [])
    assert status.keys() >= {"step", "version", "lr", "samples", "samples_per_s", "waiting_for", "last_checkpoint"}
    kicked = shell.swarm("worker", join, "--name", "a")
    staying = shell.python("-m", "swarm.worker", "--name", "b", SWARM_JOIN=join)
    until(lambda: [line for line in metrics(shell.run_dir) if line["contributors"] == 2])
    step = int(shell.swarm("pause", shell.run_dir).ends().split()[-1])
    assert re.search(r"^a +paused +cpu +\d+", shell.swarm("status", shell.run_dir).ends(), re.MULTILINE)
    assert f"step_{step}" in shell.swarm("save", shell.run_dir).ends()
    shell.swarm("save", shell.run_dir, "--to", "copy").ends()
    assert checkpoints.load(shell.folder / "copy").record.progress.step == step == shell.status()["step"]
    shell.swarm("kick", shell.run_dir, "a").ends()
    assert "kicked" in kicked.ends(1)
    shell.swarm("resume", shell.run_dir).ends()
    shell.wait_for_step(step + 1)
    assert "stopped at step" in shell.swarm("stop", shell.run_dir).ends()
    coordinator.ends()
    staying.ends()
    assert shell.status()["state"] == "stopped"
    assert "no coordinator is running" in shell.swarm("pause", shell.run_dir).ends(1)


@pytest.mark.long
def test_the_run_ends_with_one_worker_frozen_and_one_downloading(shell):
    task = "tests.tasks:large"
    coordinator = shell.coordinator(task=task, steps=FOREVER, batch_size=2, local_steps=100, lr=1e-6)
    frozen = shell.worker("frozen", task=task)
    coordinator.says("listening on")
    port = JoinString.parse((shell.run_dir / "join.txt").read_text()).address.port
    with Relay(port, bytes_per_s=2e5) as relay:
        downloading = shell.worker("downloading", task=task, connect=relay.address)
        coordinator.says("frozen joined")
        frozen.send_signal(signal.SIGSTOP)
        until(lambda: relay.bytes_down > 100_000)
        shell.swarm("stop", shell.run_dir).ends()
        coordinator.ends()
        downloading.ends()
    frozen.send_signal(signal.SIGCONT)
    frozen.ends()
    socket.create_server(("127.0.0.1", port)).close()


def orphans(children):
    return [child for child in children if child.is_running() and child.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.parametrize(("number", "moment"), [(signal.SIGINT, "training"), (signal.SIGTERM, "waiting")])
def test_a_signal_stops_the_run_with_a_checkpoint_and_no_orphans(shell, number, moment):
    settings = {"workers": 1, "min_workers": 2 if moment == "waiting" else 1, "steps": FOREVER}
    run = shell.swarm("train", *flags(run_dir=shell.run_dir, **settings, **TINY_GPT))
    run.says("local-1 joined") if moment == "waiting" else shell.wait_for_step(8)
    children = psutil.Process(run.pid).children()
    run.send_signal(number)
    assert "stopped at step" in run.ends()
    assert checkpoints.load(checkpoints.newest_valid(RunDir(shell.run_dir))).record.progress.version == len(
        metrics(shell.run_dir)
    )
    assert children and not orphans(children)


STUCK_SAVE = """
import threading
from swarm.storage import tensors
from swarm.cli import main

def write(path, *rest, real=tensors.write):
    real(path, *rest)
    if "step_0" not in str(path):
        print("saving", flush=True)
        threading.Event().wait()

tensors.write = write
main("train")
"""


def test_a_second_signal_exits_at_once_in_the_middle_of_a_save_and_nothing_is_lost(shell, fleet):
    settings = {"task": "tests.tasks:regression", "workers": 1, "steps": FOREVER, "batch_size": 12}
    run = shell.python("-c", STUCK_SAVE, *flags(run_dir=shell.run_dir, checkpoint_every=20, **settings))
    run.says("saving")
    children = psutil.Process(run.pid).children()
    run.terminate()
    run.says("a second signal exits at once")
    run.send_signal(signal.SIGINT)
    run.ends(1)
    assert children and not orphans(children)
    committed = len(metrics(shell.run_dir))
    assert fleet.start(tasks.regression(), steps=FOREVER).status().version >= committed >= 2


@pytest.mark.long
def test_workers_that_cannot_run_end_the_command_instead_of_leaving_it_waiting(shell):
    (shell.folder / "mine.py").write_text(
        "from tests.tasks import *\ntask = regression(loss=lambda model, batch: 1.0)\n"
    )
    output = shell.swarm("train", "--task", "mine.py:task", "--workers", 1).ends(2)
    assert "it returned float" in output and "worker local-1 exited with status 2" in output
    assert shell.json("status", "runs/default")["failure"] == "worker local-1 exited with status 2"


@pytest.mark.long
def test_workers_run_the_installed_swarm_even_inside_a_clone_and_tasks_still_import_from_there(shell):
    files = {
        "swarm/__init__.py": "raise ImportError('this is the clone')",
        "helper.py": "from tests.tasks import regression",
        "jobs/mine.py": "from helper import regression\ntask = regression()",
    }
    for name, text in files.items():
        (shell.folder / name).parent.mkdir(exist_ok=True)
        (shell.folder / name).write_text(text)
    as_installed = ["-P", "-m", "swarm"]  # The `swarm` command does not import from the working directory either.
    for number, task in enumerate(["tests.tasks:regression", "jobs/mine.py:task"]):
        options = flags(task=task, run_dir=f"run-{number}", workers=1, steps=10)
        assert "finished at step 10" in shell.python(*as_installed, "train", *options).ends()


def test_help_and_status_do_not_import_torch(shell, fleet):
    fleet.start(tasks.regression())
    for arguments in (["train", "--help"], ["status", shell.run_dir]):
        output = shell.python("-X", "importtime", "-m", "swarm", *arguments).ends()
        assert "swarm.cli.parser" in output and "| torch" not in re.sub(" +", " ", output)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --steps many", "--steps cannot be 'many'"),
        ("train --step 5", "unrecognized arguments: --step"),
        ("train --up-codec topk:3:2", "has density 3"),
        ("train --config absent.toml", "cannot read absent.toml"),
        ("train --data absent.txt", "cannot read absent.txt"),
        ("worker swarm://127.0.0.1:1/short", "not a whole join string"),
        ("status nowhere", "there is no run at nowhere"),
        ("stop .", "not a run directory"),
        ("train --batch_size 4", "did you mean --batch-size? (see swarm train --help)"),
        ("status", "or set SWARM_JOIN"),
    ],
)
def test_a_mistake_gets_one_plain_line(shell, arguments, message):
    (line,) = shell.swarm(*arguments.split()).ends(2).splitlines()
    assert line.startswith("error: ") and message in line
