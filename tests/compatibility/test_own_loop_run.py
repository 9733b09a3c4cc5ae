"""A killed run of own loops, as the first release with them stored it, still resumes and knows its base model.

`python -m tests.compatibility.test_own_loop_run NEW_FOLDER` wrote it. Its keys guard nothing.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import swarm
from swarm.cli import control
from tests.harness import FOREVER, Fleet, metrics, until
from tests.loop.loops import assert_holds, final_weights

STORED = Path(__file__).with_name("own_loop_1")


def model(base=0.25):
    """With a frozen base, tied weights and buffers. The stored run remembers its tensors, so it never changes."""
    made = nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 4))
    made[0].weight, made[3].weight = nn.Parameter(base * torch.eye(4), requires_grad=False), made[2].weight
    made.peft_config = {}
    return made


def train(join, trained, steps):
    optimizer = torch.optim.AdamW(trained.parameters(), lr=0.01)
    with swarm.join(join, trained, name="site") as run:
        for _ in range(steps):
            optimizer.zero_grad()
            (loss := trained(torch.randn(4, 4)).square().mean()).backward()
            optimizer.step()
            run.log(lr=0.01)
            run.step(4, loss)
    return run


def test_it_resumes_from_its_journal_and_trains_on(fleet):
    shutil.copytree(STORED / "run", fleet.run_dir)
    fleet.coordinator = swarm.Coordinator(None, swarm.Config(run_dir=fleet.run_dir, steps=12))
    join, status = fleet.coordinator.join_string, fleet.coordinator.status()
    assert (status.step, status.version, status.metrics) == (8, 4, {"lr": 0.01})
    with pytest.raises(swarm.UsageError, match=r"the frozen 0\.weight has other values"):
        swarm.join(join, model(base=0.5))
    with swarm.join(join, trained := model()):
        assert_holds(trained, safetensors.torch.load_file(STORED / "replica.safetensors"))
    assert train(join, trained, steps=4).finished
    assert fleet.finish().version == len(metrics(fleet.run_dir)) == 6
    assert model().load_state_dict(final_weights(fleet.run_dir), strict=False) == (["0.weight"], [])


def test_resume_names_the_command_that_starts_it_again(fleet):
    shutil.copytree(STORED / "run", fleet.run_dir)
    with pytest.raises(swarm.SwarmError, match="start one with swarm coordinator --run-dir"):
        control.resume(str(fleet.run_dir))


def store(folder):
    with tempfile.TemporaryDirectory() as live, Fleet(Path(live)) as fleet:
        coordinator = fleet.start(None, own_loop=True, lr=None, steps=FOREVER, batch_size=4, local_steps=2)
        train(coordinator.join_string, model(), steps=8)
        until(lambda: coordinator.status().step == 8)
        next(swarm.follow(replica := model(), coordinator.join_string))
        shutil.copytree(live, folder / "run", ignore=shutil.ignore_patterns(".*"))
        safetensors.torch.save_model(replica, folder / "replica.safetensors")


if __name__ == "__main__":
    store(Path(sys.argv[1]))
