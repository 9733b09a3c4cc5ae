"""A validation that workers carry out: which of them scores which samples, and when it is complete.

While one is open, no round closes. So every worker that has caught up holds the replica of the same version, also one
that joins halfway, and nobody has to keep a copy of older weights.

Invariants:
- Each sample is free, or in one piece that is out, or counted. It is counted once.
- A piece that loses its last worker is free again. Once nothing is free, idle workers get copies of the pieces that
  are out, and the first answer counts. So a slow or frozen worker holds nothing up, and no timeout is needed.
- All counted samples were scored by workers with the same `--quantize`, so the result is that of one model. If no such
  worker is left, or none answers for minutes, the validation starts again with others.
- Pieces are whole batches, so a metric that depends on the batch comes out as it would on the coordinator.
"""

import logging
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from swarm.bus.messages import Scored, Validate, Void
from swarm.coordinator.core.events import Action, ValidationAsked, ValidationDone
from swarm.coordinator.core.ledger import Positions
from swarm.coordinator.core.roster import Roster, WorkerRecord

log = logging.getLogger(__name__)

_PIECE_S = 5.0  # of training. A forward pass alone takes a third of that, which is what a death can waste.
_PIECES_PER_WORKER = 2  # so that it need not wait for its link between them
_COPY_AFTER_S = 2.0
_STUCK_S = 300.0
_LOSS = ""  # its key among the sums, which no metric can have
_SWITCH_FACTOR = 4  # workers with another --quantize than last time must be so much faster to take over


@dataclass(eq=False)
class _Piece:
    message: Validate
    workers: set[WorkerRecord]
    made_at: float
    assigned_at: float  # last


class WorkerValidation:
    def __init__(self, roster: Roster, ids: Iterator[int], out: list[Action]) -> None:
        self._roster, self._ids, self._out = roster, ids, out
        self._asked: ValidationAsked | None = None
        self._version = 0
        self._quantize: str | None = None  # of the workers that score, or that did so last time
        self._pieces: dict[int, _Piece] = {}
        self._free, self._counted = Positions(), 0
        self._sums: dict[str, tuple[float, float]] = {}
        self._faults: dict[WorkerRecord, Scored] = {}
        self._stuck: set[WorkerRecord] = set()

    @property
    def is_open(self) -> bool:
        return self._asked is not None

    def open(self, asked: ValidationAsked, version: int) -> None:
        self._asked, self._version, self._faults, self._stuck = asked, version, {}, set()
        self._start_over()

    def close(self) -> None:
        self._start_over()
        self._asked = None

    def progress(self) -> str:
        """For the status."""
        assert self._asked
        lack = "" if self._candidates() else ", which needs a worker"
        return f"the validation of version {self._version}{lack}: {self._counted} of {self._asked.samples} samples"

    def forget(self, worker: WorkerRecord) -> None:
        """Its connection is lost, or it has sent a Sync. Either way it has dropped its pieces."""
        self._faults.pop(worker, None)
        self._stuck.discard(worker)
        for piece in list(self._pieces.values()):
            self._take_back(piece, worker)

    def on_scored(self, worker: WorkerRecord, scored: Scored) -> None:
        if (piece := self._pieces.get(scored.id)) is None or worker not in piece.workers:
            return
        if scored.fault is not None or not math.isfinite(scored.loss_sum):  # perhaps only in this worker's precision
            log.warning("%s cannot validate: %s", worker.name, scored.fault or f"its loss is {scored.loss_sum}")
            self._take_back(piece, worker)
            self._faults[worker] = scored
            return
        piece.workers.remove(worker)
        self._void(piece)
        self._counted += piece.message.stop - piece.message.start
        add_sums(self._sums, scored.metrics | {_LOSS: (scored.loss_sum, scored.count)})

    def advance(self, now: float) -> ValidationDone | None:
        """Hands out what can be. Returns the result if there is one, and the caller then closes the validation."""
        assert self._asked
        if self._counted == self._asked.samples:
            loss_sum, count = self._sums.pop(_LOSS)
            return ValidationDone(loss_sum, count, self._sums, self._quantize or "none")
        trusted = self._candidates()
        if not (able := [worker for worker in trusted if worker not in self._faults]):
            if not trusted:
                return None
            failed = self._faults[trusted[0]]
            return ValidationDone(failed.loss_sum, 1, {}, trusted[0].quantize, failed.fault)
        if self._pieces and now - max(piece.made_at for piece in self._pieces.values()) > _STUCK_S:
            holders = {worker for piece in self._pieces.values() for worker in piece.workers}
            self._stuck |= holders if any(each not in holders | self._stuck for each in able) else set()
        workers = self._with_one_quantization([worker for worker in able if worker not in self._stuck] or able)
        speed = sum(map(_speed, workers))
        for held in range(_PIECES_PER_WORKER):
            for worker in sorted(workers, key=_speed, reverse=True):
                if sum(worker in piece.workers for piece in self._pieces.values()) <= held:
                    self._assign(worker, _speed(worker) / speed, may_copy=not held, now=now)
        return None

    def _candidates(self) -> list[WorkerRecord]:
        """A suspect that is left alone counts as trusted, as it does for training."""
        return self._roster.trusted() or [worker for worker in self._roster.caught_up() if not worker.trust.flagged]

    def _with_one_quantization(self, workers: list[WorkerRecord]) -> list[WorkerRecord]:
        speeds: Counter[str | None] = Counter()
        for worker in workers:
            speeds[worker.quantize] += _speed(worker)  # type: ignore[assignment]
        (fastest, most), has_begun = speeds.most_common(1)[0], bool(self._counted or self._pieces)
        if self._quantize not in speeds or (not has_begun and most > _SWITCH_FACTOR * speeds[self._quantize]):
            self._quantize = fastest
            self._start_over()
        return [worker for worker in workers if worker.quantize == self._quantize]

    def _assign(self, worker: WorkerRecord, share: float, may_copy: bool, now: float) -> None:
        """Pieces shrink toward the end, so that the workers finish together."""
        assert self._asked
        if self._free:
            samples, size = min(_PIECE_S * _speed(worker), share * len(self._free) / 2), self._asked.batch_size
            start, stop = self._free.first(math.ceil(samples / size) * size).ranges[0]
            self._free -= Positions.of([(start, stop)])
            message = Validate(next(self._ids), self._version, start, stop, size)
            piece = self._pieces[message.id] = _Piece(message, set(), now, now)
        else:
            piece = min(self._pieces.values(), key=lambda each: each.assigned_at)
            if not may_copy or now - piece.assigned_at < _COPY_AFTER_S:
                return
        piece.workers.add(worker)
        piece.assigned_at = now
        self._out += worker.send(piece.message)

    def _take_back(self, piece: _Piece, worker: WorkerRecord) -> None:
        piece.workers.discard(worker)
        if not piece.workers:
            del self._pieces[piece.message.id]
            self._free |= Positions.of([(piece.message.start, piece.message.stop)])

    def _void(self, piece: _Piece) -> None:
        del self._pieces[piece.message.id]
        for worker in sorted(piece.workers, key=lambda each: each.name):
            self._out += worker.send(Void(piece.message.id))

    def _start_over(self) -> None:
        for piece in list(self._pieces.values()):
            self._void(piece)
        self._free = Positions.of([(0, self._asked.samples)]) if self._asked else Positions()
        self._counted, self._sums = 0, {}


def add_sums(sums: dict[str, tuple[float, float]], more: Mapping[str, tuple[float, float]]) -> None:
    """Each is a sum, and the number of items that it is over."""
    for name, (total, count) in more.items():
        before = sums.get(name, (0.0, 0.0))
        sums[name] = before[0] + total, before[1] + count


def _speed(worker: WorkerRecord) -> float:
    """A worker that has not been timed counts for little beside one that has, and for as much as its like."""
    return worker.speed.samples_per_s or 1e-3
