"""Writes small runs as this version stores them: `python -m tests.compatibility.store NEW_FOLDER`.

A release with a new format adds such a folder beside the others. Those that are there are never written again.
"""

import dataclasses
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import safetensors.torch

from swarm.cli import weights
from swarm.storage.run_dir import RunDir
from tests import hf
from tests.compatibility.task import grpo, policy, task
from tests.harness import Fleet, until

TASK = "tests.compatibility.task:task"
STEPS = 24
TEXT = {"data": ["text.txt"], "context": 8, "batch_size": 4, "local_steps": 2, "steps": STEPS}
EXACT = {"mode": "gradient", "up_codec": "none", "down_codec": "none", "steps": STEPS}
SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "intermediate_size": 8, "head_dim": 4}


def killed(name, **settings):
    """A copy of a live run, whose journal is ahead of its checkpoint, as a kill would leave it."""
    with Fleet(Path(f"live/{name}")) as fleet:
        coordinator = fleet.start(None, **settings | {"steps": 10**6, "warmup_steps": 0, "eval_every": 4})
        worker = fleet.add(None, "w")
        fleet.wait_for_step(4)
        coordinator.pause()
        coordinator.save()
        saved = coordinator.status().version
        coordinator.resume()
        until(lambda: coordinator.status().version > saved + 1)
        coordinator.pause()
        worker.worker.stop()
        worker.result()
        shutil.copytree(fleet.run_dir, name, ignore=shutil.ignore_patterns(".*"))
        return coordinator.status()


def stopped(name, **settings):
    """Half way. Returns also the loss at which an unbroken run ends."""
    with Fleet(Path(f"live/{name}")) as fleet:
        fleet.start(TASK, **settings)
        fleet.add(task, "w", micro_batch=24)
        unbroken = fleet.finish().validation_loss
    with Fleet(Path(name)) as fleet:
        gate = fleet.gate(task.loss, at_call=STEPS // 2)
        coordinator = fleet.start(TASK, **settings)
        fleet.add(dataclasses.replace(task, loss=gate), "w", micro_batch=24)
        gate.wait()
        coordinator.stop()
    return coordinator.status(), unbroken


def main(folder):
    folder.mkdir()
    os.chdir(folder)
    os.environ["SWARM_CACHE"] = tempfile.mkdtemp()
    Path("text.txt").write_text("the quick brown fox jumps over the lazy dog\n" * 20)
    hf.write_rows(Path("chats.jsonl"), [hf.chat(f"{n}?", "the object") for n in range(20)])
    base = hf.llama(Path("live/base").absolute(), **SMALL)
    chats = TEXT | {"data": ["chats.jsonl"], "context": 32, "keep_checkpoints": 1}
    found = {
        "gpt": (killed("gpt", layers=1, heads=2, width=8, **TEXT), None),
        "llama": (killed("llama", model="llama", init_from=base, **chats), None),
        "lora": (killed("lora", model=f"hf:{base}", lora_rank=2, **chats), None),
        "adamw": stopped("adamw", batch_size=8, **EXACT),
        "lbfgs": stopped("lbfgs", batch_size=24, optimizer="lbfgs", lr=0.1, lbfgs_history=3, **EXACT),
    }
    shutil.copytree(base, "base")  # which a run of adapters alone needs
    found["adapters"] = killed("adapters", model=f"hf:{base}", lora_rank=2, adapters_only=True, **chats), None
    with Fleet(Path("grpo")) as fleet:
        safetensors.torch.save_model(policy(), "reference.safetensors")
        fleet.train(grpo, 1, init_from="reference.safetensors", steps=4, batch_size=2, keep_checkpoints=1)
    weights.reshard(RunDir("lbfgs"), 2)
    expected = {
        name: {key: getattr(status, key) for key in ("step", "version", "samples")}
        | {"validation_loss": weights.evaluate_run(RunDir(name), None), "unbroken_loss": unbroken}
        for name, (status, unbroken) in found.items()
    }
    Path("expected.json").write_text(json.dumps(expected, indent=2) + "\n")
    shutil.rmtree("live")
    for lock in Path().glob("*/.lock"):
        lock.unlink()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
