"""Comparing the workers of a run of own loops, where each is a *site* with its own data and optimizer.

Sites rightly differ in their losses and directions, and none can repeat another's samples, so no site is quarantined.
The fault to look for is the opposite one: copies of one script, with one seed, that train on the same batches.
"""

import logging
import math

import numpy as np

from swarm.coordinator.core.outliers import ContributionRecord, direction_of
from swarm.coordinator.core.roster import Roster, WorkerRecord

log = logging.getLogger(__name__)

_SAME_COSINE = 0.99
_SAME_LOSS = 1e-3  # relative. On an easy problem different batches also give one direction, but not one loss.


class SiteComparison:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._seeds: dict[WorkerRecord, bytes | None] = {}
        self._has_noted_seed = False

    def review(self, merged: list[ContributionRecord]) -> None:
        """Takes a closing round. Sets each worker's loss and agreement, and warns of copies."""
        directed = [(record, record.direction) for record in merged if record.direction is not None]
        if len(directed) > 1:
            directions = np.stack([direction for _, direction in directed])
            total, cosines = directions.sum(0), directions @ directions.T
            for record, direction in directed:
                if (others := direction_of(total - direction)) is not None:
                    record.agreement = float(direction @ others)
            for later, earlier in np.argwhere(np.tril(cosines > _SAME_COSINE, -1)):
                self._warn_if_copy(directed[later][0], directed[earlier][0])
        for record in merged:
            record.worker.trust.observe(record.loss, record.agreement)
            self._seeds[record.worker] = record.header.loop.torch_seed if record.header.loop else None
        present = {worker.name: worker for worker in self._roster.connected()}
        for worker in present.values():
            if worker.trust.copy_of not in present:
                worker.trust.copy_of = None
        self._seeds = {worker: seed for worker, seed in self._seeds.items() if worker.name in present}
        self._note_equal_seeds()

    def _warn_if_copy(self, record: ContributionRecord, other: ContributionRecord) -> None:
        worker, is_warned = (
            record.worker,
            record.worker.trust.copy_of or other.worker.trust.copy_of == record.worker.name,
        )
        if worker is other.worker or is_warned:
            return
        if record.loss is None or other.loss is None or math.isclose(record.loss, other.loss, rel_tol=_SAME_LOSS):
            worker.trust.copy_of, self._has_noted_seed = other.worker.name, True
            log.warning("%s", worker.copy_warning())

    def _note_equal_seeds(self) -> None:
        """Copies that started at different times send different contributions, and only their seed gives them away."""
        first_with: dict[bytes, WorkerRecord] = {}
        for worker, seed in self._seeds.items():
            if seed and not self._has_noted_seed and (first := first_with.setdefault(seed, worker)) is not worker:
                self._has_noted_seed = True
                log.info(
                    "%s and %s have given torch the same seed. If they also have the same data, they train on the "
                    "same batches: shuffle it with `run.seed`",
                    *(first.name, worker.name),
                )
