"""Train one PyTorch model on whatever machines you have, over whatever network joins them.

These are the public names; every submodule but `integrations` and `parallel` is private. They load on first use, so
`import swarm` does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from swarm import integrations
    from swarm.api.coordinator import Coordinator
    from swarm.api.train import train
    from swarm.bus.messages import Hardware
    from swarm.config import Config
    from swarm.errors import SwarmError, UsageError
    from swarm.events import (
        CheckpointEvent,
        CommitEvent,
        InvitationStatus,
        JoinEvent,
        LeaveEvent,
        Status,
        Summary,
        ValidationEvent,
        WorkerStatus,
    )
    from swarm.loop.joined import JoinedRun, join
    from swarm.recipes.grpo import grpo
    from swarm.task import Task
    from swarm.trainer.worker import Worker
    from swarm.worker.follow import follow

__all__ = [
    "CheckpointEvent",
    "CommitEvent",
    "Config",
    "Coordinator",
    "Hardware",
    "InvitationStatus",
    "JoinEvent",
    "JoinedRun",
    "LeaveEvent",
    "Status",
    "Summary",
    "SwarmError",
    "Task",
    "UsageError",
    "ValidationEvent",
    "Worker",
    "WorkerStatus",
    "follow",
    "grpo",
    "integrations",
    "join",
    "parallel",
    "train",
]

_HOMES = {
    "Config": "config",
    "Coordinator": "api.coordinator",
    "Hardware": "bus.messages",
    "JoinedRun": "loop.joined",
    "SwarmError": "errors",
    "Task": "task",
    "UsageError": "errors",
    "Worker": "trainer.worker",
    "follow": "worker.follow",
    "grpo": "recipes.grpo",
    "join": "loop.joined",
    "train": "api.train",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("swarm.packages").version()
    if name in ("integrations", "parallel"):
        return import_module(f"swarm.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'swarm' has no attribute {name!r}")
    return getattr(import_module(f"swarm.{_HOMES.get(name, 'events')}"), name)


def __dir__() -> list[str]:
    return __all__
