"""The one source of truth: master, replica, optimizer, credited positions, version, step and last loss."""

import logging
from pathlib import Path

import msgspec
import numpy as np
import torch
from msgspec import UNSET, UnsetType
from torch import Tensor

from swarm.bus.messages import Stamp
from swarm.bus.plan import Manifest, Plan
from swarm.checkpoint import trees
from swarm.checkpoint.borrowed import Borrowed
from swarm.checkpoint.journal import Entry
from swarm.checkpoint.newest import Weights
from swarm.checkpoint.run_dir import stored_settings
from swarm.checkpoint.shards import Sharding
from swarm.checkpoint.snapshot import Snapshot
from swarm.checkpoint.store import Capture, Checkpoint, Record
from swarm.codec import Codec
from swarm.config import Config, codecs
from swarm.coordinator import lbfgs_needs, preflight
from swarm.coordinator.core.positions import Positions
from swarm.coordinator.core.signals import CloseRound
from swarm.coordinator.merging import Merger
from swarm.coordinator.meter import Totals
from swarm.coordinator.modes import Modes, fades
from swarm.coordinator.ranks.crew import Crew
from swarm.coordinator.ranks.optimizer import ShardedOptimizer
from swarm.errors import NonFiniteError, SwarmError
from swarm.events import CommitEvent, before_any_commit
from swarm.optim import schedule
from swarm.sharding.placement import Placement
from swarm.sharding.states import recut
from swarm.tasks import fingerprint, starting
from swarm.tasks.job import Job
from swarm.weights import blobs
from swarm.weights.flat import FlatModel
from swarm.weights.replica import Replica

log = logging.getLogger(__name__)


class GlobalState:
    def __init__(
        self,
        job: Job,
        config: Config,
        initial: Weights | None = None,
        crew: Crew | None = None,
        earlier: Placement | None = None,
    ) -> None:
        """With a `crew` the optimizer is sharded: as it was `earlier`, if that suits."""
        self.job, self.config = job, config
        lbfgs_needs.check(config, job.task)
        self.master = FlatModel(job.task, config.seed)
        seeded = None if job.recipe else fingerprint.take(job.task, self.master)
        if initial:
            starting.load(self.master, initial, config.allow_lossy_cast)
        self.replica = Replica(self.master.weights, self.master.buffers())
        up, down = codecs(config)
        self.plan = Plan(
            manifest=Manifest(self.master.specs(), len(job.task.data)),
            recipe=job.recipe,
            seed=config.seed,
            mode=config.mode,
            up_codec=str(up),
            down_codec=str(down),
            optimization=preflight.optimization(job, config, self.master, is_resumed=earlier is not None),
            fade=fades(config)[0],
            frozen=blobs.digest(self.master.frozen),
            fingerprint=seeded,
        )
        self._modes = Modes(job.task, config, self.plan.optimization, self.master, self.replica, crew, earlier)
        self.mode = self._modes.make()
        self.merger = Merger(Codec(up, self.master.layout, threads=torch.get_num_threads()), self.replica)
        self._down = Codec(down, self.master.layout, threads=torch.get_num_threads())
        self._ahead = np.zeros(len(self.master.trained), dtype=bool)  # where master and replica may differ
        self._lent: list[Borrowed] = []  # since the last commit, in the order of their reading
        self.committed = Positions()
        self.progress = before_any_commit(self._rate(0))
        self.stamp = Stamp(0, self.replica.digest())

    @property
    def step(self) -> int:
        return len(self.committed) // self.config.batch_size

    @property
    def placement(self) -> Placement:
        return self._modes.placement

    def commit(self, closing: CloseRound, totals: Totals) -> tuple[Entry, bytes]:
        """Move the master by what has been merged, and the replica after it."""
        (movement, buffers), first_step = self.merger.take(), self.step
        for borrowed in self._lent:
            borrowed.reclaim()
        self._lent.clear()
        try:
            if movement.used.any():
                self.mode.move(movement, closing, first_step)
            self._ahead |= movement.used
            minus = None if self._down.spec.exact else self.replica.values
            encoded = self._down.encode(self.master.weights.numpy(), minus=minus, used=self._ahead)
        except NonFiniteError:
            raise SwarmError(f"the weights overflowed at step {first_step}: lower --lr or --outer-lr") from None
        if self._down.spec.exact:
            self._ahead[:] = False
        payload = b"".join((encoded, blobs.dump(buffers)))
        self.replica.apply(self._down, payload, len(encoded))
        self.master.set_buffers(self.replica.buffers)
        self.committed |= closing.positions
        parent, self.stamp = self.stamp, Stamp(self.stamp.version + 1, self.replica.digest())
        self.progress = self._progress_after(closing, first_step, totals)
        spec = self.plan.down_codec
        return Entry(
            self.progress, closing.positions.ranges, spec, len(encoded), parent.digest, self.stamp.digest
        ), payload

    def credit(self, entry: Entry) -> None:
        """The journal has applied this commit to the replica."""
        self.committed |= Positions.of(entry.positions)
        self.progress, self.stamp = entry.progress, Stamp(entry.progress.version, entry.digest)

    def restart_from_replica(self) -> None:
        """After the journal: the part of the master that was not sent is gone, and the momentum with it."""
        self.master.weights.copy_(torch.from_numpy(self.replica.values))
        self.master.set_buffers(self.replica.buffers)
        self.mode = self._modes.make()

    def snapshot(self, folder: Path) -> Snapshot:
        """The replica as it is now, which stays so through later commits."""
        snapshot = Snapshot(self.replica, folder)
        self._lent.append(snapshot.borrowed)
        return snapshot

    def capture(self, totals: Totals) -> Capture:
        """Everything as it is now, which another thread may write out while training goes on."""
        held: dict[str, Tensor] = {}
        tree: dict[str, object] = {
            "replica": self.master.views(torch.from_numpy(self.replica.values)),
            "rng": torch.get_rng_state(),
        }
        model, optimizer = self.master.state(), self.mode.optimizer
        sharding: Sharding | UnsetType
        if isinstance(optimizer, ShardedOptimizer):
            sharding, shards = optimizer.lend()
            model = {name: tensor for name, tensor in model.items() if name not in self.master.trained}
        else:
            sharding, shards, tree["optimizer"] = UNSET, [], optimizer.state()
        record = Record(
            progress=msgspec.structs.replace(self.progress, step=self.step, **totals._asdict()),
            committed=self.committed.ranges,
            settings=stored_settings(self.config),
            manifest=self.plan.manifest,
            recipe=self.job.recipe,
            data_digest=self.job.data_digest,
            data_marks=self.plan.fingerprint.samples if self.plan.fingerprint else (),
            optimizer=optimizer.kind,
            state=trees.split_tree(tree, held),
            sharding=sharding,
        )
        capture = Capture(record, Borrowed(model, constant=self.master.frozen), Borrowed(held), shards)
        self._lent += capture.lent
        return capture

    def restore(self, checkpoint: Checkpoint) -> None:
        """One part at a time, so that no more than one of them is in memory twice."""
        record, tree = checkpoint.record, checkpoint.record.state
        self.master.load(checkpoint.model, "the checkpoint")
        self.plan = msgspec.structs.replace(self.plan, frozen=blobs.digest(self.master.frozen))
        master = self.master.views(self.master.weights)
        for index, (name, view) in enumerate(self.master.views(torch.from_numpy(self.replica.values)).items()):
            view.copy_(trees.join_tree(tree["replica"][name], checkpoint.state))
            self._ahead[index] = not view.equal(master[name])
        self.replica.buffers = blobs.host_copy(self.master.buffers())
        self._restore_optimizer(checkpoint)
        torch.set_rng_state(trees.join_tree(tree["rng"], checkpoint.state))
        self.committed, self.progress = Positions.of(record.committed), record.progress
        self.stamp = Stamp(record.progress.version, self.replica.digest())

    def _restore_optimizer(self, checkpoint: Checkpoint) -> None:
        """From any number of shards."""
        self.mode = self._modes.make()  # so that other ranks get the restored master
        optimizer, before, now = self.mode.optimizer, checkpoint.placement, self.placement
        if checkpoint.record.optimizer != optimizer.kind:
            log.warning(
                "the optimizer was %s and is %s now, so it starts afresh", checkpoint.record.optimizer, optimizer.kind
            )
            return
        if before.ranks != now.ranks:
            log.info("shards: the checkpoint has %d, and from here on there are %d", before.ranks, now.ranks)
        shards = recut(checkpoint.shards, before, now)
        if isinstance(optimizer, ShardedOptimizer):
            optimizer.load(shards)
        else:
            optimizer.load(trees.join_tree(shards[0].tree["optimizer"], shards[0].tensors))

    def _rate(self, step: int) -> float:
        return self.plan.optimization.lr * schedule.factor(self.plan.optimization, step)

    def _progress_after(self, closing: CloseRound, first_step: int, totals: Totals) -> CommitEvent:
        steps = len(closing.positions) / self.config.batch_size
        dense_bytes = 2 * self.replica.values.nbytes * steps * max(closing.worker_count, closing.contributors)
        return CommitEvent(
            version=self.stamp.version,
            step=self.step,
            loss=closing.loss,
            lr=self._rate(max(first_step, self.step - 1)),
            worker_count=closing.worker_count,
            contributors=closing.contributors,
            samples=len(self.committed),
            dense_bytes=self.progress.dense_bytes + round(dense_bytes),
            **totals._asdict(),
        )
