"""How a worker introduces itself to the coordinator: its name and its hardware."""

import os
import platform
import re
import secrets
import socket

import psutil
import torch

from swarm.bus.messages import Hardware, why_invalid_name
from swarm.codec import backend
from swarm.errors import UsageError


def worker_name(given: str | None) -> str:
    if given is None:
        host = re.sub(r"[^\w-]", "", socket.gethostname().partition(".")[0]).lstrip("-")[:40]
        return f"{host or 'worker'}-{secrets.token_hex(4)}"  # long, since a worker of the same name would take over
    if objection := why_invalid_name(given):
        raise UsageError(objection)
    return given


def usable_cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(allowed, psutil.cpu_count(logical=False) or allowed))


def describe_hardware(device: torch.device, threads: int, ranks: int = 1) -> Hardware:
    if device.type == "cuda":
        description, memory = torch.cuda.get_device_name(device), torch.cuda.mem_get_info(device)[1]
    else:
        description, memory = f"{platform.machine()} {device.type.upper()}", psutil.virtual_memory().total
    return Hardware(
        device=str(device),
        description=f"{ranks} ranks on {description}" if ranks > 1 else description,
        cores=usable_cores(),
        threads=threads,
        memory_bytes=memory,
        simd=backend(),
    )
