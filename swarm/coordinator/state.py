"""What the coordinator holds of a run, and the copies of it that checkpoints and joining workers get.

`startup.py` builds it, and from then on only `round.commit_round` changes it.
"""

from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import torch
from torch import Tensor

from swarm.bus.messages import Plan, Stamp
from swarm.codec import Codec
from swarm.codec.spec import Flags
from swarm.config import Config
from swarm.coordinator.core.ledger import Positions
from swarm.coordinator.modes import Mode
from swarm.coordinator.recipe import Recipe
from swarm.coordinator.traffic import Totals
from swarm.events import CommitEvent
from swarm.storage import tensors
from swarm.storage.checkpoints import CheckpointRecord, PendingCheckpoint
from swarm.storage.credits import Credits
from swarm.storage.run_dir import stored_settings
from swarm.storage.snapshot import Snapshot
from swarm.storage.tensors import CopyOnWriteTensors
from swarm.sync.flat import FlatWeights
from swarm.sync.merge import Merger
from swarm.sync.replica import Replica


@dataclass(kw_only=True)
class GlobalState:
    # Fixed for this start of the run.
    config: Config
    recipe: Recipe
    plan: Plan
    down_codec: Codec
    frozen_file_digest: str | None = None  # once the run directory has that file
    earlier_credits: Credits = field(default_factory=Credits)  # the workers' totals at the start

    # Changed by each commit.
    master: FlatWeights
    replica: Replica
    has_residual: Flags  # the tensors in which the master weights may differ from the replica
    mode: Mode  # with the optimizer's state
    merger: Merger  # with the sum of the round that is open
    committed: Positions
    stamp: Stamp
    progress: CommitEvent

    _readers: list[CopyOnWriteTensors] = field(default_factory=list)  # since the last commit, in the order of reading

    @property
    def step(self) -> int:
        return len(self.committed) // self.config.batch_size

    def snapshot(self, folder: Path) -> Snapshot:
        """The replica as it is now, unaffected by later commits."""
        snapshot = Snapshot(self.replica, folder)
        self._readers.append(snapshot.weights)
        return snapshot

    def final_snapshot(self, folder: Path) -> tuple[Stamp, Snapshot]:
        """The master weights in place of the replica, once the run is over."""
        final = Replica(self.master.weights, self.replica.buffers)
        return Stamp(self.stamp.version, final.digest()), Snapshot(final, folder)

    def capture(self, totals: Totals, credits: Credits | None = None, with_frozen: bool = False) -> PendingCheckpoint:
        """A checkpoint of this moment, which another thread may write while training goes on."""
        optimizer = self.mode.optimizer.capture()
        replica = self.master.views(torch.from_numpy(self.replica.values)) if self.stamp.version else None
        held: dict[str, Tensor] = {}
        record = CheckpointRecord(
            progress=msgspec.structs.replace(self.progress, step=self.step, **totals._asdict()),
            committed=self.committed.ranges,
            settings=stored_settings(self.config),
            manifest=self.plan.manifest,
            recipe=self.recipe.stored,
            data_digest=self.recipe.data_digest,
            data_marks=self.recipe.data_marks,
            loop=self.plan.loop,
            optimizer=self.mode.optimizer.kind,
            state=tensors.split_tree({"replica": replica, "rng": torch.get_rng_state()} | optimizer.tree, held),
            sharding=optimizer.sharding,
            frozen=None if with_frozen else self.frozen_file_digest,
            credits=credits or self.earlier_credits,
        )
        constants = {name: tensor.detach() for name, tensor in self.master.constants().items()}
        left_out = {*optimizer.holds, *(constants if record.frozen else ())}
        model = {name: tensor for name, tensor in (self.master.state() | constants).items() if name not in left_out}
        capture = PendingCheckpoint(
            record, CopyOnWriteTensors(model, constant=constants), CopyOnWriteTensors(held), optimizer.shards
        )
        self._readers += capture.sources
        return capture

    def detach_readers(self) -> None:
        """Before a commit: snapshots and checkpoints that are still being read get a copy of what they lack."""
        for reader in self._readers:
            reader.detach()
        self._readers.clear()
