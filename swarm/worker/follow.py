"""`swarm.follow`: a read-only copy of a run's model."""

import os
from collections.abc import Iterator
from functools import partial

from torch import nn

from swarm.bus.address import Address
from swarm.bus.dealer import CONNECT_TIMEOUT_S, DialTimeouts
from swarm.bus.keys import find_join_string
from swarm.bus.messages import Plan
from swarm.errors import UsageError
from swarm.options import check_above_zero
from swarm.sync.base_digests import base_difference, base_digests
from swarm.sync.flat import named_tensors
from swarm.worker.client import SyncClient
from swarm.worker.weights import ReplicaSync

_WAKE_S = 0.5  # for Ctrl-C, on systems where it does not interrupt a wait


def follow(
    model: nn.Module,
    join: str | os.PathLike[str] | None = None,
    *,
    connect: str | None = None,
    connect_timeout: float = CONNECT_TIMEOUT_S,
    reconnect_timeout: float = 3600.0,
) -> Iterator[int]:
    """Load the run's weights into `model` and yield their version, again and again until the run ends.

    The model changes only while the loop asks for the next version. A slow loop skips versions, and never delays the
    run. The model needs the run's tensor names and shapes, on any device and in any dtype. The other arguments are as
    for `swarm.Worker`.
    """
    if not isinstance(model, nn.Module):
        raise UsageError(f"swarm.follow takes a torch.nn.Module first, not {type(model).__name__}")
    check_above_zero(connect_timeout=connect_timeout, reconnect_timeout=reconnect_timeout)
    address = None if connect is None else Address.parse(connect)

    def versions() -> Iterator[int]:  # a function of its own, so that the checks above do not wait for the first `next`
        join_string, timeouts = find_join_string(join, lambda: True), DialTimeouts(connect_timeout, reconnect_timeout)
        assert join_string is not None
        with SyncClient(join_string.via(address), timeouts, partial(_checked, model)) as client:
            loaded = None
            while not client.has_ended:
                client.receive(_WAKE_S)
                if (stamp := client.stamp) and stamp != loaded:
                    assert isinstance(client.sync, ReplicaSync)
                    client.sync.copy_to_module()
                    loaded = stamp
                    yield stamp.version

    return versions()


def _checked(model: nn.Module, plan: Plan) -> nn.Module:
    """The model must have the run's tensors in their shapes, and no others but tied ones and a base model's."""
    tensors = named_tensors(model)
    theirs = {spec.name: spec.shape for spec in plan.manifest.tensors if spec.role != "initial"}
    covered = {id(each) for name, each in tensors.items() if name in theirs or plan.adapters_only}
    covered |= {id(tensors[name]) for name in (plan.loop.base if plan.loop else ()) if name in tensors}
    ours = {name: tuple(each.shape) for name, each in tensors.items() if name in theirs or id(each) not in covered}
    for name in theirs | ours:
        if (here := ours.get(name, "absent")) != (there := theirs.get(name, "absent")):
            raise UsageError(f"this model is not the run's: {name} is {here} here and {there} in the run")
    if plan.loop and (difference := base_difference(base_digests(tensors, plan.loop.base), plan.loop.base)):
        raise UsageError(f"this model is not the run's: {difference}")
    return model
