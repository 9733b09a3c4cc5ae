"""A rank that exits right after a command, while gloo's threads run only when its core is idle."""

import gc
import os
from pathlib import Path

import torch

from swarm.parallel.group import RankCommands, open_group

with open_group(torch.device("cpu")) as group:
    cycle = [torch.distributed.group.WORLD]  # as FSDP's modules hold the process group
    cycle.append(cycle)
    gc.freeze()
    cores = sorted(os.sched_getaffinity(0))
    for thread in Path("/proc/self/task").iterdir():
        os.sched_setaffinity(int(thread.name), {cores[group.rank % len(cores)]})
        if "gloo_run" in (thread / "comm").read_text():
            os.sched_setscheduler(int(thread.name), os.SCHED_IDLE, os.sched_param(0))
    commands = RankCommands(group, int)
    if group.rank:
        commands.receive()
    else:
        with commands.running(1):
            pass
