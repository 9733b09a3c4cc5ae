"""torchft's Streaming DiLoCo (Douillard et al., 2025): parts of the model are averaged in turn, during training."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional

from benchmarks.peers import TIMEOUT, Peer

os.environ.update(TORCHFT_USE_OTEL="false", RUST_LOG="error")

_LIGHTHOUSE_PORT = 7001
_SCALED_TOGETHER = 512  # values


class Streaming(NamedTuple):
    """One fragment and no overlap is plain DiLoCo."""

    local_steps: int
    fragments: int = 1
    overlap: int = 0  # steps that are trained while a fragment is under way
    mixing: float = 0.3  # how much of a worker's own weights is kept when the new ones arrive
    outer_lr: float = 1.0
    outer_momentum: float = 0.3

    @property
    def period(self) -> int:
        return self.local_steps // self.fragments


def lighthouse(ranks: int) -> object:
    """torchft's server, which every exchange asks for a quorum."""
    from torchft.coordination import LighthouseServer

    return LighthouseServer(f"[::]:{_LIGHTHOUSE_PORT}", ranks, quorum_tick_ms=10, heartbeat_timeout_ms=60_000)


def quantize(values: Tensor) -> Tensor:
    """Rows of int8, each followed by its fp32 scale."""
    rows = functional.pad(values, (0, -len(values) % _SCALED_TOGETHER)).view(-1, _SCALED_TOGETHER)
    scales = rows.abs().amax(1, keepdim=True).clamp_(min=1e-30) / 127
    return torch.cat([(rows / scales).round_().to(torch.int8), scales.view(torch.int8)], 1)


def dequantize(rows: Tensor, count: int) -> Tensor:
    return (rows[:, :-4] * rows[:, -4:].contiguous().view(torch.float32)).flatten()[:count]


class _QuantizedMean:
    """An all-reduce in 8 bits, as torchft's own is on a GPU. That one needs Triton."""

    def __init__(self, group: Any, values: Tensor) -> None:
        self._values, self._done, own = values, torch.futures.Future(), quantize(values)
        self._gathered = [torch.empty_like(own) for _ in range(group.size())]
        self._work = group.allgather([self._gathered], [own], distributed.distributed_c10d.AllgatherOptions())

    def get_future(self) -> torch.futures.Future:
        return self._done

    def wait(self) -> None:
        self._work.wait()
        self._values.copy_(sum(dequantize(each, len(self._values)) for each in self._gathered) / len(self._gathered))
        self._done.set_result([self._values])


def hook(peer: Peer, plan: Streaming, ranks: int, own: str, hub: str) -> Callable[[], dict[str, Tensor]]:
    """Makes the peer's steps DiLoCo's. Returns a function that gives the weights that all ranks share."""
    from torchft import Manager, ProcessGroupGloo
    from torchft.local_sgd import DiLoCo

    store, group = distributed.TCPStore(own, 0, is_master=True, wait_for_workers=False), ProcessGroupGloo(TIMEOUT)
    manager = Manager(
        group,
        peer.model.load_state_dict,
        peer.model.state_dict,
        min_replica_size=ranks,
        use_async_quorum=False,
        timeout=TIMEOUT,
        quorum_timeout=TIMEOUT,
        rank=0,
        world_size=1,
        store_addr=own,
        store_port=store.port,
        lighthouse_addr=f"http://{hub}:{_LIGHTHOUSE_PORT}",
        replica_id=own,
        hostname=own,
        init_sync=False,
    )
    manager.own_store = store  # it serves only while something refers to it
    manager.allreduce = lambda values, should_quantize: _QuantizedMean(group, values)
    manager.start_quorum()  # so that connecting the ranks is not on the clock
    parameters = peer.weights()
    names = [[name for name in parameters if _block(name) % plan.fragments == each] for each in range(plan.fragments)]
    fragments = [nn.ParameterList(parameters[name] for name in each) for each in names]
    diloco = DiLoCo(
        manager,
        fragments,
        peer.optimizers[-1],
        [torch.optim.SGD(each, plan.outer_lr, plan.outer_momentum, nesterov=True) for each in fragments],
        plan.local_steps,
        pin_memory=False,
        use_bucketization=True,
        bucket_cap_mb=100,
        fragment_sync_delay=plan.overlap,
        fragment_update_alpha=plan.mixing,
    ).__enter__()
    return lambda: {
        name: weights
        for each, fragment in zip(names, diloco._fragments, strict=True)
        for name, weights in zip(each, fragment.original_parameters.values(), strict=True)
    }


def _block(name: str) -> int:
    """The embeddings and the last norm go with the first block."""
    return int(name.split(".")[1]) if name.startswith("blocks.") else 0
