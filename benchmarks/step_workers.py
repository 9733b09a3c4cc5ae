"""Workers that make exchanges on command. Each exchange is reported as the spans of its phases."""

import multiprocessing
import threading
import time
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from multiprocessing.synchronize import Barrier
from queue import SimpleQueue
from typing import Any

import msgspec
import numpy as np

import swarm
from benchmarks import step_job as job
from benchmarks.harness import Run
from benchmarks.step_job import Span
from swarm.bus import messages as m
from swarm.bus.dealer import Arrived, Dealer, DealerEvent, DialTimeouts
from swarm.bus.keys import JoinString
from swarm.bus.messages import Plan
from swarm.codec import Codec, CodecSpec, Layout
from swarm.worker.client import SyncClient
from swarm.worker.state_machine import ApplyCommit, Encode, LoadSnapshot, Train

_PREPARED = 8


def _real_worker(join: str, size: str, barrier: Barrier, pipe: Connection) -> None:
    """A whole swarm.Worker, except that it stands still during an exchange, where it would train on."""
    spans: list[Span] = []
    do, update, next_work = swarm.Worker._do, SyncClient._update_replica, SyncClient.next_work

    def do_in_step(worker: swarm.Worker, work: Train | Encode, client: SyncClient) -> None:
        if isinstance(work, Train):
            return do(worker, work, client)
        barrier.wait(job.PATIENCE_S)
        job.timed(do, "worker encode", spans)(worker, work._replace(seconds=job.CLAIMED_S), client)

    def update_in_step(client: SyncClient, action: LoadSnapshot | ApplyCommit) -> None:
        if isinstance(action, LoadSnapshot):
            return update(client, action)
        job.timed(update, "worker apply and digest", spans)(client, action)
        assert client.stamp, "the replica has diverged"
        barrier.wait(job.PATIENCE_S)
        pipe.send(spans)
        spans.clear()
        if not pipe.recv():
            threading.Event().wait()

    swarm.Worker._do, SyncClient._update_replica = do_in_step, update_in_step
    SyncClient.next_work = lambda client: None if spans else next_work(client)
    swarm.Worker(join, job.task(size), device="cpu", threads=1, micro_batch=job.BATCH).run()


def real_exchanges(run: Run, size: str, rounds: int) -> list[list[Span]]:
    """Of two worker processes."""
    barrier = multiprocessing.get_context("forkserver").Barrier(2)
    pipes, processes, exchanges = [multiprocessing.Pipe() for _ in range(2)], [], []
    run.coordinator.pause()
    for _, far in pipes:
        processes.append(run.spawn(_real_worker, size, barrier, far))
        far.close()
    run.coordinator.wait_for_workers(2, timeout=job.PATIENCE_S)
    run.coordinator.resume()
    for left in reversed(range(rounds)):
        exchanges.append([span for pipe, _ in pipes for span in pipe.recv()])
        for pipe, _ in pipes:
            pipe.send(left)
    for process in processes:
        run.kill(process)
    return exchanges


@dataclass(eq=False)
class _Light:
    dealer: Dealer = field(init=False)
    leases: list[m.Lease] = field(default_factory=list)
    version: int = -1

    def send(self, message: m.Message, payload: m.Payload = b"") -> None:
        self.dealer.send(1, message, payload)


class _LightFleet:
    """Each has a real connection and follows the protocol, but replays prepared contributions and keeps no weights."""

    def __init__(self, join: str) -> None:
        self._join_string = JoinString.parse(join)
        self._inbox: SimpleQueue[tuple[_Light, DealerEvent, float]] = SimpleQueue()
        self._workers: list[_Light] = []
        self._prepared: list[bytes] = []
        self._arrivals: list[Span] = []

    def grow(self, count: int, replica: m.Stamp | None) -> None:
        """New workers claim to hold `replica`; without one they download a snapshot."""
        self._replica = replica
        for number in range(len(self._workers), count):
            worker, hello = (
                _Light(),
                m.Hello(
                    f"light-{number}",
                    number,
                    m.Hardware(device="cpu", description="light", cores=1, threads=1, memory_bytes=0, simd="none"),
                ),
            )
            worker.dealer = Dealer(
                self._join_string,
                hello,
                DialTimeouts(job.PATIENCE_S, 0),
                lambda event, worker=worker: self._inbox.put((worker, event, time.monotonic())),
            )
            self._workers.append(worker)
        self._await_leases()

    def exchange(self) -> list[Span]:
        self._await_leases()
        self._arrivals, started_at = [], time.monotonic()
        version = max(worker.version for worker in self._workers) + 1
        for number, worker in enumerate(self._workers):
            lease, payload = worker.leases.pop(0), self._prepared[(version + number) % _PREPARED]
            worker.send(
                m.Contribution(lease.id, lease.samples, lease.samples, 1.0, job.CLAIMED_S, len(payload)), payload
            )
        while len(self._arrivals) < len(self._workers):
            self._take()
        for worker in self._workers:
            worker.send(m.Applied(version))
        return [Span("worker encode", started_at, started_at), *self._arrivals]

    def _await_leases(self) -> None:
        while not all(worker.leases for worker in self._workers):
            self._take()

    def _take(self) -> None:
        worker, event, at = self._inbox.get(timeout=job.PATIENCE_S)
        match event:
            case Arrived(message=m.Welcome(version=version), payload=payload):
                plan, worker.version = msgspec.msgpack.decode(payload, type=Plan), version
                self._prepared = self._prepared or _prepare(plan)
                worker.send(m.Sync(plan.manifest.digest(), self._replica))
            case Arrived(message=m.Resume()):
                worker.send(m.Applied(worker.version))
            case Arrived(message=m.Lease() as lease):
                worker.leases.append(lease)
            case Arrived(message=m.Commit(version=version)):
                worker.version = version
                self._arrivals.append(Span("worker apply and digest", at, at))
            case Arrived(message=m.Snapshot() | m.Verdict(outcome="committed")):
                pass
            case _:
                raise AssertionError(f"a light worker got {event!r:.300}")


def _prepare(plan: Plan) -> list[bytes]:
    layout = Layout([int(np.prod(tensor.shape)) for tensor in plan.manifest.tensors if tensor.role == "trained"])
    codec = Codec(CodecSpec.parse(plan.up_codec), layout)
    values = np.resize(job.noise(1_000_003).numpy() * plan.optimization.lr, layout.size + job.SHIFTS)
    return [bytes(codec.encode(values[shift : shift + layout.size])) for shift in range(0, 16 * _PREPARED, 16)]


def _host(join: str, pipe: Connection) -> None:
    fleet = _LightFleet(join)
    while True:
        method, arguments = pipe.recv()
        pipe.send(getattr(fleet, method)(*arguments))


class LightWorkers:
    """A handle on light workers, which all live in one other process."""

    def __init__(self, run: Run) -> None:
        self._pipe, far = multiprocessing.Pipe()
        self.process = run.spawn(_host, far)
        far.close()

    def grow(self, count: int, replica: m.Stamp | None) -> None:
        self._ask("grow", count, replica)

    def exchange(self) -> list[Span]:
        return self._ask("exchange")

    def _ask(self, method: str, *arguments: object) -> Any:
        self._pipe.send((method, arguments))
        return self._pipe.recv()
