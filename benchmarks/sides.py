"""One side of a race to a validation loss: its processes on a star of hosts, run until they have got far enough."""

import logging
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
from torch import distributed

import swarm
from benchmarks import diloco, harness, links, reference, sparseloco
from benchmarks.links import Host, Link
from benchmarks.peers import Peer
from benchmarks.trace import SAVE_EVERY, Point, Trace

_STORE_PORT = 7000
_MARGINS = (0.09, 0.25)  # a run ends when its training loss is this far under the target; the second is for a retry
_SMOOTHED_STEPS = 50
_LIMIT_S = 1800.0


class Side(NamedTuple):
    method: str | diloco.Streaming | sparseloco.Sparse  # swarm, ddp, powersgd, or the settings of one of those two
    settings: dict[str, Any]  # of a Config
    workers: int = 2
    step_s: float = 0.0  # swarm's workers sleep until a step has taken so long


class Finish(NamedTuple):
    steps: float
    seconds: float
    is_projected: bool = False


def to_target(side: Side, link: Link | None, target: float) -> Finish | None:
    for margin in _MARGINS:

        def enough(points: list[Point], goal: float = target - margin) -> bool:
            return statistics.mean(each.loss for each in points if each.step > points[-1].step - _SMOOTHED_STEPS) < goal

        with traced(side, link, enough) as trace:
            if steps := trace.steps_to(target):
                return Finish(steps, trace.seconds_at(steps))
            if trace.points()[-1].step >= side.settings["steps"]:
                break
    return None


@contextmanager
def traced(side: Side, link: Link | None, enough: Callable[[list[Point]], bool]) -> Iterator[Trace]:
    """Runs the side until its points are `enough` or it has ended, and then yields its trace."""
    with tempfile.TemporaryDirectory() as folder:
        trace, deadline = Trace(Path(folder), side.settings), time.monotonic() + _LIMIT_S
        with links.star(side.workers, link) as hosts, ExitStack() as undo:
            processes = [harness.start(_play, side, hosts, index, trace) for index in range(len(hosts))]
            for process in processes:
                undo.callback(process.join)
                undo.callback(process.kill)
            while not ((points := trace.points()) and (enough(points) or points[-1].step >= side.settings["steps"])):
                if any(process.exitcode for process in processes) or time.monotonic() > deadline:
                    raise RuntimeError(f"a process of {side.method} has failed or is stuck")
                time.sleep(0.5)
        yield trace


def _play(side: Side, hosts: list[Host], index: int, trace: Trace) -> None:
    hosts[index].enter()
    logging.disable(logging.WARNING)
    if side.method == "swarm" and index:
        reference.paced_worker(str(trace.folder / "join.txt"), side.step_s)
    elif side.method == "swarm":
        _coordinate(side, hosts[0], trace)
    elif index:
        _train(side, hosts, index - 1, trace)
    else:  # a baseline's hub only lets the ranks find each other
        _lighthouse = isinstance(side.method, diloco.Streaming) and diloco.lighthouse(side.workers)
        _store = distributed.TCPStore(hosts[0].address, _STORE_PORT, is_master=True, wait_for_workers=False)
        threading.Event().wait(_LIMIT_S)


def _coordinate(side: Side, host: Host, trace: Trace) -> None:
    keeping = {"checkpoint_every": SAVE_EVERY, "keep_checkpoints": 1000}
    config = swarm.Config(run_dir=trace.folder, bind=f"{host.address}:0", **keeping, **side.settings)
    with swarm.Coordinator(None, config) as coordinator:
        coordinator.pause()
        coordinator.wait_for_workers(side.workers, timeout=120)
        started_at = time.monotonic()
        coordinator.on("commit", lambda done: trace.append(Point(done.step, time.monotonic() - started_at, done.loss)))
        coordinator.resume()
        coordinator.wait()


def _train(side: Side, hosts: list[Host], rank: int, trace: Trace) -> None:
    peer, store = Peer(side.settings, rank, side.workers), distributed.TCPStore(hosts[0].address, _STORE_PORT)
    shared_weights = peer.weights
    if isinstance(side.method, diloco.Streaming):
        shared_weights = diloco.hook(peer, side.method, side.workers, hosts[1 + rank].address, hosts[0].address)
    elif isinstance(side.method, sparseloco.Sparse):
        peer.use_gloo(store)
        sparseloco.hook(peer, side.method)
    else:
        peer.use_ddp(store, powersgd=side.method == "powersgd")
    period = getattr(side.method, "period", 1)
    store.set(f"ready {rank}", "")
    store.wait([f"ready {each}" for each in range(side.workers)])
    started_at, losses = time.monotonic(), []
    for step, loss in enumerate(peer.steps(), 1):
        losses.append(loss)
        if rank == 0 and (step % period == 0 or step == side.settings["steps"]):
            if step % period == 0 and step % SAVE_EVERY < period:
                trace.weights(step).parent.mkdir(parents=True)
                safetensors.torch.save_file(shared_weights(), trace.weights(step))
            trace.append(Point(step, time.monotonic() - started_at, statistics.mean(losses[-period:])))
