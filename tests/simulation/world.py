"""A simulated clock, network and machines, with the faults that they can have."""

import heapq
import itertools
import math
import random
from collections import Counter, deque

from swarm.bus import messages as m
from swarm.bus.channel import Channel, ChannelBrokenError, Delivery
from swarm.coordinator.core import events as e
from swarm.coordinator.core.rules import Rules
from swarm.worker import state_machine as w
from tests.simulation.nodes import MODEL, CoordinatorNode, Crash, Disk, WorkerNode

TIMEOUT_S = 4.0
TICK_S = 0.25
STEP_COSTS = [(0.02, 0), (0.05, 0), (0.05, 0.02), (0.1, 0), (0.5, 0), (0, 0.1), (0.001, 0.3)]  # a sample's, a step's
HARDWARE = m.Hardware(device="cpu", description="simulated", cores=1, threads=1, memory_bytes=0, simd="none")


class Connection:
    """Each direction keeps its order, as TCP does; the faults may still drop, repeat or hold up packets."""

    def __init__(self, peer, machine, now):
        self.peer, self.machine = peer, machine
        self.ends = {side: Channel(now, TIMEOUT_S, 2**30) for side in ("coordinator", "worker")}
        self.arrives_at = dict.fromkeys(self.ends, now)
        self.busy_until = dict.fromkeys(self.ends, now)  # the bottleneck on the way to each side


class Machine:
    """A step takes `step_s`, and `sample_s` for each sample. `latency_s` is one way."""

    def __init__(self, name, instance, sample_s, step_s, latency_s):
        self.name, self.instance, self.sample_s, self.step_s = name, instance, sample_s, step_s
        self.latency_s, self.jitter_s = latency_s, 0.0
        self.up_bytes_per_s = self.down_bytes_per_s = math.inf
        self.node = self.connection = None
        self.inbox = deque()
        self.frozen_until = self.cut_off_until = 0.0
        self.alive = True


class World:
    def __init__(self, seed, **rules):
        self.random = random.Random(seed)
        self.rules = Rules(model_digest=MODEL, **rules)
        self.now, self._scheduled, self._numbers = 0.0, [], itertools.count(1)
        self.loss = self.duplication = self.jitter_s = 0.0
        self.disk, self.machines, self.connections = Disk(), [], {}
        self.coordinator, self.mixes_quantizations = None, False
        self.seen = Counter()  # message kinds and faults, so that tests can tell what the histories reach
        self.wrong_instances = set()  # the instances that were ever made wrong
        self.start_coordinator()
        self.later(TICK_S, self._tick)

    # Time.

    def later(self, delay_s, action, *arguments):
        heapq.heappush(self._scheduled, (self.now + delay_s, next(self._numbers), action, arguments))

    def run(self, seconds):
        end = self.now + seconds
        while self._scheduled[0][0] <= end and not self.ended:
            self.now, _, action, arguments = heapq.heappop(self._scheduled)
            action(*arguments)
        self.now = end

    @property
    def ended(self):
        return self.coordinator and self.coordinator.ended

    # Faults.

    def start_worker(self, name=None, sample_s=None, step_s=0.0, quantize=None):
        number = next(self._numbers)
        if sample_s is None:
            sample_s, step_s = self.random.choice(STEP_COSTS)
        machine = Machine(name or f"w{number}", number, sample_s, step_s, self.random.choice([0.001, 0.01, 0.1]))
        own_batches = None
        if self.rules.own_loop:
            size = self.random.choice([1, 2, 3, 16])
            own_batches = (range(first, first + size) for first in itertools.count(number * 10**6, size))
        quantize = quantize or ("nf4" if self.mixes_quantizations and number % 3 == 0 else "none")
        machine.node = WorkerNode(self.rules, self.random.random() < 0.3, own_batches, quantize)
        self.machines.append(machine)
        self._dial(machine)
        return machine

    def kill(self, machine, noticed=True):
        machine.alive = False
        self.machines.remove(machine)
        self._hang_up(machine, noticed)

    def cut(self, machine, noticed=True):
        self._hang_up(machine, noticed)

    def freeze(self, machine, seconds):
        machine.frozen_until = self.now + seconds
        self.later(seconds, self._work, machine)

    def partition(self, machine, seconds):
        machine.cut_off_until = self.now + seconds

    def make_wrong(self, machine, wrong):
        machine.node.wrong = wrong
        self.wrong_instances.add(machine.instance)

    def ask_to_leave(self, machine):
        machine.inbox.append(w.LeaveAsked())
        self._work(machine)

    def checkpoint(self):
        self.disk.checkpoint = len(self.disk.commits)

    def kill_coordinator(self, noticed=True):
        self.coordinator = None
        for connection in list(self.connections.values()):
            del self.connections[connection.peer]
            if noticed and connection.machine.connection is connection:
                self._hang_up(connection.machine, noticed=False)

    def start_coordinator(self):
        if self.coordinator is None:
            send = lambda peer, *sent: self._send(self.connections.get(peer), "coordinator", *sent)  # noqa: E731
            self.coordinator = CoordinatorNode(self.rules, self.disk, next(self._numbers), send, self._dismiss)

    def tell(self, event):
        self._on_coordinator(lambda: self.coordinator.dispatch(event, self.now))

    def heal(self):
        self.loss = self.duplication = self.jitter_s = 0.0
        self.start_coordinator()
        self.coordinator.crash_at_commit = False
        self.tell(e.PauseSet(False))
        for machine in self.machines:
            machine.frozen_until = machine.cut_off_until = 0.0
            machine.node.next_fault = machine.node.wrong = None
            machine.up_bytes_per_s = machine.down_bytes_per_s = math.inf
            self.later(0, self._work, machine)

    # The network.

    def _dial(self, machine):
        if not machine.alive or machine.connection:
            return
        if self.coordinator is None or self.now < max(machine.cut_off_until, machine.frozen_until):
            self.later(0.5, self._dial, machine)
            return
        connection = machine.connection = Connection(next(self._numbers), machine, self.now)
        self.connections[connection.peer] = connection
        hello = m.Hello(machine.name, machine.instance, HARDWARE, 1 if self.rules.own_loop else None)
        self._send(connection, "worker", hello, b"")

    def _hang_up(self, machine, noticed):
        connection, machine.connection = machine.connection, None
        if connection is None:
            return
        if noticed:
            self.later(machine.latency_s, self._lose, connection)
        if machine.alive:
            machine.inbox.append(w.ConnectionLost(connection.ends["worker"].unfinished()))
            self.later(0, self._work, machine)
            self.later(self.random.uniform(0, 0.5), self._dial, machine)

    def _lose(self, connection):
        if self.connections.pop(connection.peer, None):
            self.tell(e.PeerLost(connection.peer, "lost"))

    def _dismiss(self, peer, message):
        if connection := self.connections.pop(peer, None):
            self.seen[getattr(message, "code", "Shutdown")] += 1
            connection.ends["coordinator"].put_last(message)
            self._flush(connection, "coordinator")

    def _send(self, connection, side, message, payload):
        if connection:
            kind = getattr(message, "outcome", type(message).__name__)
            self.seen["resumed download" if getattr(message, "offset", 0) else kind] += 1
            connection.ends[side].put(message, payload)
            self._flush(connection, side)

    def _flush(self, connection, side):
        other, machine = "worker" if side == "coordinator" else "coordinator", connection.machine
        for frames in connection.ends[side].drain(self.now):
            if self.loss and self.random.random() < self.loss:
                continue
            bytes_per_s = machine.up_bytes_per_s if side == "worker" else machine.down_bytes_per_s
            sent_at = max(self.now, connection.busy_until[other]) + sum(map(len, frames)) / bytes_per_s
            connection.busy_until[other] = sent_at
            delay_s = machine.latency_s + machine.jitter_s * self.random.random()
            delay_s += self.jitter_s * self.random.random() ** 4
            at = connection.arrives_at[other] = max(connection.arrives_at[other] + 1e-6, sent_at + delay_s)
            self.later(at - self.now, self._arrive, connection, other, frames)
            if self.duplication and self.random.random() < self.duplication:
                self.later(at - self.now + self.random.random(), self._arrive, connection, other, frames)

    def _arrive(self, connection, side, frames):
        machine = connection.machine
        is_open = machine.connection is connection if side == "worker" else connection.peer in self.connections
        if not is_open or self.now < machine.cut_off_until:
            return
        if side == "worker" and self.now < machine.frozen_until:
            self.later(machine.frozen_until - self.now, self._arrive, connection, side, frames)
            return
        try:
            delivery = connection.ends[side].receive(frames, self.now)
        except ChannelBrokenError:
            self._break(connection, side)
            return
        self._flush(connection, side)
        if delivery and side == "worker":
            self._deliver(machine, delivery)
        elif delivery:
            self._on_coordinator(lambda: self.coordinator.receive(connection.peer, *delivery, self.now))

    def _break(self, connection, side):
        if side == "worker":
            self._hang_up(connection.machine, noticed=self.now >= connection.machine.cut_off_until)
        else:
            self._dismiss(connection.peer, m.Refusal("dropped", "broken"))
            self.tell(e.PeerLost(connection.peer, "broken"))

    def _tick(self):
        self.later(TICK_S, self._tick)
        awake = [each.connection for each in self.machines if each.connection and self.now >= each.frozen_until]
        for side, connections in (("coordinator", list(self.connections.values())), ("worker", awake)):
            for connection in connections:
                try:
                    connection.ends[side].tick(self.now)
                    self._flush(connection, side)
                except ChannelBrokenError:
                    self._break(connection, side)
        self.tell(e.TimePassed())

    # The two kinds of process.

    def _on_coordinator(self, act):
        if self.coordinator is None:
            return
        try:
            act()
        except Crash:
            self.seen["crash at commit"] += 1
            self.kill_coordinator()
        else:
            self.coordinator.check()
            for worker in self.coordinator.core.roster:
                self.seen["quarantined"] += worker.trust.quarantined
                self.seen["flagged"] += worker.trust.flagged
                assert worker.instance in self.wrong_instances or not worker.trust.flagged, worker.flagged_warning()

    def _deliver(self, machine, delivery):
        match delivery.message:
            case m.Refusal(code="dropped"):
                self._hang_up(machine, noticed=True)
            case m.Refusal(code=code):
                assert code not in ("bad_message", "other_model"), delivery.message
                self.kill(machine)
            case m.Shutdown():
                self.kill(machine)
            case m.Welcome():
                machine.inbox.append((machine.connection, w.Welcomed()))
                self._send(machine.connection, "worker", m.Heartbeat(self.now, 2 * machine.latency_s), b"")
            case m.HeartbeatAck():
                pass
            case _:
                machine.inbox.append(delivery)
        self._work(machine)

    def _work(self, machine):
        """As the real loop does: all waiting messages, then one step."""
        node = machine.node
        while machine.alive and node.training is None and self.now >= machine.frozen_until:
            if node.exited:
                self.kill(machine)
            elif machine.inbox:
                self._feed(machine, machine.inbox.popleft())
            elif not node.dispatch(w.Idle(self.now)):
                return
            elif node.training:
                begins_step = self.rules.policy.overlaps or node.training.start == 0
                seconds = machine.step_s * begins_step + node.step_size() * machine.sample_s
                seconds *= self.random.uniform(0.8, 1.2)
                self.later(seconds, self._finish_step, machine, seconds)

    def _feed(self, machine, event):
        if type(event) is tuple:  # What the worker says from now on goes to this connection, or nowhere.
            connection, event = event
            machine.node.send = lambda *sent: self._send(
                connection if machine.connection is connection else None, "worker", *sent
            )
        assert isinstance(event, Delivery | w.Welcomed | w.ConnectionLost | w.LeaveAsked)
        machine.node.dispatch(event)

    def _finish_step(self, machine, seconds):
        if self.now < machine.frozen_until:
            pause_s = machine.frozen_until - self.now
            self.later(pause_s, self._finish_step, machine, seconds + pause_s)
        elif machine.alive:
            machine.node.finish_step(seconds)
            self._work(machine)
