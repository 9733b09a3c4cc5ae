"""Stand-ins for the two shells. A model is a bag of sample positions, so every promise can be checked on it.

Training on a position adds it to the bag. A contribution is what the worker's bag has beyond the replica's, and a
commit is the sum of a round's. If anything is credited twice, subtracted twice or left in by mistake, a bag shows it.
An own loop trains on samples of its own instead of its leases' positions, and each of those has a number of its own.
"""

import zlib
from collections import Counter
from dataclasses import dataclass, field

import msgspec

from swarm.bus import messages as m
from swarm.coordinator.core import events as e
from swarm.coordinator.core.commit_log import CommitLog
from swarm.coordinator.core.ledger import Positions
from swarm.coordinator.core.state_machine import CoordinatorStateMachine
from swarm.worker import state_machine as w
from tests.simulation import learning

SNAPSHOT_BYTES = 100_000  # several chunks, so that downloads can be cut
VALIDATION_SAMPLES = 40
MODEL = b"model"


def encode(positions, version=0, metrics=(), size=0):
    packed = msgspec.msgpack.encode((sorted(positions), version, metrics, None))  # it never ends as padding does
    return packed.ljust(size, b"\xff")


def decode(payload, fields=2):
    return msgspec.msgpack.decode(bytes(payload).rstrip(b"\xff"))[:fields]


def digest(bag):
    return zlib.crc32(encode(bag)).to_bytes(4, "little")


@dataclass
class Disk:
    """What survives the coordinator: every commit in delta mode, and the last checkpoint's in gradient mode."""

    commits: list = field(default_factory=list)
    checkpoint: int = 0
    commit_bytes: int = 0  # the size that they are padded to


class CoordinatorNode:
    def __init__(self, rules, disk, incarnation, send, dismiss):
        self.rules, self.disk, self.send, self.dismiss = rules, disk, send, dismiss
        if not rules.policy.overlaps:
            del disk.commits[disk.checkpoint :]
        self.model = [p for _, payload in disk.commits[: disk.checkpoint] for p in decode(payload)[0]]
        commit_log = CommitLog(m.Stamp(disk.checkpoint, digest(self.model)), SNAPSHOT_BYTES)
        for commit, payload in disk.commits[disk.checkpoint :]:
            self.model += decode(payload)[0]
            commit_log.append(commit, payload, 0.0)
        committed = Positions.of((p, p + 1) for p in self.model)
        if rules.own_loop:
            committed = Positions.of([(0, min(len(self.model), rules.total_samples))])
        self.core = CoordinatorStateMachine(rules, incarnation, committed, commit_log)
        self.merged, self.snapshot, self.ended = [], None, None
        self.scales = []  # of every contribution that was merged
        self.crash_at_commit = False

    def receive(self, peer, message, payload, now):
        if isinstance(message, m.Contribution) and bytes(payload) == b"garbage":
            self.dispatch(e.ContributionArrived(peer, message, payload, flaw="garbage"), now)
        elif isinstance(message, m.Contribution):
            positions, _, (norm, progress, wrong) = decode(payload, 3)
            sketch = learning.sketch(positions, progress, wrong)
            self.dispatch(e.ContributionArrived(peer, message, payload, norm, sketch=sketch), now)
        else:
            self.dispatch(e.MessageArrived(peer, message), now)

    def dispatch(self, event, now):
        for action in self.core.handle(event, now):
            match action:
                case e.Send(peer, message, payload):
                    self.send(peer, message, payload)
                case e.SendWelcome(peer):
                    self.send(peer, m.Welcome(len(self.disk.commits), 0.0), b"")
                case e.SendSnapshot(peer, stamp, offset):
                    if self.snapshot is None or self.snapshot[0] != stamp:
                        assert stamp.version == len(self.disk.commits), "a snapshot of a version that is gone"
                        self.snapshot = stamp, encode(self.model, size=SNAPSHOT_BYTES)
                    self.send(peer, m.Snapshot(stamp.version, stamp.digest, offset), self.snapshot[1][offset:])
                case e.Dismiss(peer, message):
                    self.dismiss(peer, message)
                case e.Merge(update, _, scale):
                    self.scales.append(scale)
                    self.merged.append(decode(update))
                case e.CloseRound():
                    self.commit(action, now)
                case e.ValidationDone():
                    self.check_validation(action)
                case e.EndRun():
                    self.ended = action

    def commit(self, closing, now):
        version = len(self.disk.commits)
        positions = sorted(p for some, _ in self.merged for p in some)
        if self.rules.own_loop:  # only the last round may run past the end
            is_credited = len(closing.positions) == min(len(positions), self.rules.total_samples - len(self.model))
        else:
            is_credited = positions == list(closing.positions)
        assert is_credited, "the round holds other work than it is credited with"
        assert not set(positions) & set(self.model), "a position is credited twice"
        assert not (self.core.paused or self.core.validation.is_open), "a commit during a pause or a validation"
        assert 0 < closing.round_fraction <= 1
        if self.rules.policy.lockstep:
            size = self.rules.batch_size
            assert positions == list(range(version * size, (version + 1) * size)), "not one process's batch"
            assert {at for _, at in self.merged} == {version}, "a gradient of another version"
        self.model += positions
        self.merged = []
        payload = encode(positions, size=self.disk.commit_bytes)
        commit = m.Commit(version + 1, digest(self.model), len(payload))
        self.disk.commits.append((commit, payload))
        if self.crash_at_commit:
            raise Crash
        self.dispatch(e.RoundCommitted(commit, payload), now)

    def check_validation(self, result):
        """A sample's loss is a bit of its own, and the metrics tell on which weights it was scored."""
        assert result.loss_sum == 2**VALIDATION_SAMPLES - 1, "a validation sample is lost, or counted twice"
        assert result.metrics.keys() == {f"{len(self.disk.commits)} {result.quantize}"}, "other weights were scored"

    def check(self):
        ledger = self.core.ledger
        held = [lease.positions for worker in self.core.roster for lease in worker.leases if lease.state == "held"]
        parts = [ledger.committed, ledger.accepted, ledger.free, *held]
        assert len(ledger.committed) == min(len(self.model), ledger.total)
        if self.rules.own_loop:  # batches that ran past their leases may have taken what other leases were for
            count = sum(map(len, parts))
            assert count == ledger.total or (count > ledger.total and not ledger.free), "samples are lost or made up"
            return
        assert sum(map(len, parts)) == ledger.total, "positions are lost, or in two places"
        assert Positions.of(r for part in parts for r in part.ranges).ranges == ((0, ledger.total),)


class Crash(Exception):
    """The coordinator dies between writing a commit and sending it."""


class WorkerNode:
    def __init__(self, rules, seeded, own_batches=None, quantize="none"):
        """A `seeded` worker has built the run's first weights for itself; another has built other ones."""
        self.own_batches, self.batch = own_batches, None  # an own loop's, and the one under way
        self.rules, self.overlaps, self.send = rules, rules.policy.overlaps, lambda *sent: None
        self.quantize, first = quantize, m.Stamp(0, digest([] if seeded else [-1]))
        self.core = w.WorkerStateMachine(rules.policy.overlaps, MODEL, first, quantize)
        self.replica = [] if seeded else [-1]
        self.ahead = Counter()  # the weights minus the replica
        self.sent = Counter()
        self.version = self.began_at = 0
        self.training = None
        self.lrs = []  # the learning rates of the steps of the lease under way
        self.contribution_bytes = 0  # the size that they are padded to
        self.next_fault = None
        self.wrong = None  # one of learning.WRONG_KINDS, for as long as it lasts
        self.corrupted = self.exited = False

    def dispatch(self, event):
        actions = self.core.handle(event)
        for action in actions:
            if (answer := self.act(action)) is not None:
                self.dispatch(answer)
        return bool(actions)

    def act(self, action):
        match action:
            case w.Send(message, payload):
                self.send(message, payload)
            case w.LoadSnapshot(expected, payload):
                self.replica, self.corrupted = decode(payload)[0], False
                self.ahead, self.sent = Counter(), Counter()
                assert digest(self.replica) == expected, "a snapshot was put together wrongly"
            case w.ApplyCommit(commit, payload, own_contribution):
                return self.apply(commit, decode(payload)[0], own_contribution)
            case w.Reset(keeps):
                self.ahead = Counter()
                self.sent = Counter(decode(keeps.payload)[0]) if keeps and keeps.payload != b"garbage" else Counter()
            case w.Train():
                self.training, self.batch = action, self.own_batches and next(self.own_batches)
            case w.Score():
                self.training = action
            case w.Encode(lease, samples, seconds):
                positions, progress = list(self.ahead.elements()), len(self.replica) / self.rules.total_samples
                norm = learning.norm(self.lrs if self.overlaps else [1], self.wrong)
                if self.next_fault == "huge":
                    norm, self.next_fault = 1e9, None
                payload = encode(positions, self.began_at, (norm, progress, self.wrong), self.contribution_bytes)
                assert not (self.overlaps and self.sent), "two contributions are unanswered"
                self.sent, self.ahead = self.ahead, Counter()
                if self.next_fault == "garbage":
                    payload, self.next_fault = b"garbage", None
                loss = learning.loss(positions, progress, self.wrong) + 0.3 * (self.quantize == "nf4")
                report = m.LoopReport(len(self.lrs), True, None) if self.own_batches else None
                return w.Encoded(m.Contribution(lease, samples, samples, loss, seconds, len(payload), report), payload)
            case w.Exit():
                self.exited = True

    def apply(self, commit, positions, own_contribution):
        self.replica += positions
        if digest(self.replica) != commit.digest:
            assert self.corrupted, "replicas differ for no reason"
            return w.Diverged()
        if own_contribution:
            assert set(decode(own_contribution.payload)[0]) <= set(positions), "subtracted with a commit that lacks it"
            self.sent = Counter()

    def step_size(self):
        lease, _, start = self.training
        if isinstance(self.training, w.Score):
            return min(lease.stop - start, lease.batch_size)
        if self.batch:
            return len(self.batch)
        if self.overlaps:
            steps = lease.optimizer_steps
            return (-(-start * steps // lease.samples) + 1) * lease.samples // steps - start
        return min(lease.samples - start, max(1, lease.samples // 2))

    def finish_step(self, seconds):
        size, (lease, _, start) = self.step_size(), self.training
        self.training = None
        if isinstance(lease, m.Validate):
            count, weights = lease.stop - lease.start, f"{self.core.stamp.version} {self.quantize}"
            scored = m.Scored(lease.id, 2.0**lease.stop - 2.0**lease.start, count, {weights: (1.0, 1.0)})
            self.dispatch(w.Validated(start + size, scored if start + size == lease.stop else None))
            return
        if self.next_fault == "nan":
            self.next_fault = None
            self.dispatch(w.TrainingFailed("the loss is nan"))
            return
        if start == 0:
            self.began_at, self.lrs = self.core.stamp.version, []
        self.lrs.append(lease.lr_scale * self.rules.schedule(lease.step + start * lease.steps // lease.samples))
        self.ahead.update(self.batch or list(Positions(lease.positions))[start : start + size])
        self.dispatch(w.Trained(start + size, seconds))
