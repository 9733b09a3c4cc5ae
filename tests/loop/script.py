"""A user's script, for tests of real processes: `python -m tests.loop.script NAME [ddp|fsdp|apart|early]`."""

import json
import os
import sys
import time
from pathlib import Path

import safetensors.torch
import torch
from torch import distributed, nn

import swarm
from tests.loop import loops


def build():
    fixed = nn.Linear(loops.FEATURES, loops.FEATURES).requires_grad_(False)
    return nn.Sequential(fixed, nn.BatchNorm1d(loops.FEATURES), loops.mlp())


def main(name, kind=""):
    rank = int(os.environ.get("RANK", 0))
    trained = model = build()
    if kind not in ("", "early"):
        distributed.init_process_group("gloo")
    if kind == "ddp":
        trained = nn.parallel.DistributedDataParallel(model)
    if kind == "fsdp":
        from torch.distributed.fsdp import fully_shard

        fully_shard(model)
    optimizer, samples, size = torch.optim.AdamW(model.parameters(), lr=1e-2), 0, 4 + rank
    with swarm.join("run", trained, name=name) as run:
        for batch in loops.batches(run.seed + rank, size):
            loops.train_step(trained, optimizer, batch)
            run.step(samples=size, loss=float(rank))
            samples += size
            if run.finished:
                break
            if Path("slow").exists():  # as a larger model would be, so that the test can act in mid-run
                time.sleep(0.02)
    safetensors.torch.save_file(model.state_dict(), f"{name}-{rank}.safetensors")
    Path(f"{name}-{rank}.json").write_text(json.dumps({"seed": run.seed, "samples": samples}))
    if distributed.is_initialized():
        distributed.destroy_process_group()


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except swarm.SwarmError as error:
        print(f"rank {os.environ.get('RANK')}: {error}", flush=True)
