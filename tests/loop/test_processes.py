"""Own loops in real processes: killed, and under torchrun."""

import json
import re

import pytest
import safetensors.torch

from tests.harness import FOREVER, PATIENCE_S, metrics, until
from tests.loop import loops, script
from tests.loop.loops import assert_holds, final_weights, in_thread, start, train

SCRIPT = "tests.loop.script"


def assert_saved_the_final_weights(shell, *names):
    for name in names:
        (model := script.build()).load_state_dict(safetensors.torch.load_file(shell.folder / f"{name}.safetensors"))
        assert_holds(model, final_weights(shell.run_dir))
    assert loops.accuracy(model) > 0.95


@pytest.mark.long
def test_a_loop_goes_on_through_a_killed_worker_and_a_killed_coordinator(shell):
    (slow := shell.folder / "slow").touch()
    coordinator = shell.swarm("coordinator", "--own-loop", "--steps=3000", "--batch-size=8", "--run-dir=run")
    survivor, killed = (shell.python("-m", SCRIPT, name) for name in ("survivor", "killed"))
    coordinator.says("add a worker here with: swarm.join('run/join.txt', model)")
    until(lambda: any(line["contributors"] == 2 for line in metrics(shell.run_dir)))
    killed.kill()
    step = shell.wait_for_step(metrics(shell.run_dir)[-1]["step"] + 20)
    coordinator.kill()
    coordinator.wait()
    coordinator = shell.swarm("coordinator", "--run-dir=run")
    shell.wait_for_step(step + 30)
    slow.unlink()
    assert int(re.search(r"resuming at step (\d+)", coordinator.ends())[1]) >= step
    survivor.ends()
    lines = metrics(shell.run_dir)
    assert [line["version"] for line in lines] == [*range(1, len(lines) + 1)] and lines[-1]["samples"] == 24_000
    assert_saved_the_final_weights(shell, "survivor-0")


@pytest.mark.long
def test_the_ranks_of_ddp_are_one_worker(shell, fleet):
    join = start(fleet, steps=200, min_workers=2)
    other = in_thread(train, join, script.build(), "other")
    fleet.coordinator.wait_for_workers(1, timeout=PATIENCE_S)  # so the ranks have to adopt its weights
    shell.torchrun(2, SCRIPT, "group", "ddp").ends()
    loops.finish(fleet, other)
    assert_saved_the_final_weights(shell, "group-0", "group-1")
    first, second = (json.loads((shell.folder / f"group-{rank}.json").read_text()) for rank in (0, 1))
    group = fleet.coordinator.status().worker("group")
    assert first["seed"] == second["seed"] and group.hardware.description.startswith("2 ranks")
    assert group.samples % (4 + 5) == 0 and 0 < group.samples <= first["samples"] + second["samples"]
    assert group.loss == pytest.approx(5 / 9)  # each rank reports its number as the loss


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("fsdp", "swarm.join does not work with a model that FSDP"),
        ("apart", "the ranks of this process group hold different weights"),
        ("early", "this process is one of several ranks: call swarm.join after init_process_group"),
    ],
)
def test_ranks_that_are_not_ddp_are_refused_on_every_rank(shell, fleet, kind, message):
    start(fleet, steps=FOREVER)
    told = shell.torchrun(2, SCRIPT, "group", kind).ends()
    assert f"rank 0: {message}" in told and f"rank 1: {message}" in told
    assert fleet.coordinator.stop().samples == 0
