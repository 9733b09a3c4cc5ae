"""Checks each contribution as it arrives, and sums a round's contributions into its pseudo-gradient."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from swarm.bus.messages import Contribution, Payload
from swarm.codec import Codec, Contents, Layout
from swarm.codec.spec import Flags, Floats, aligned_zeros
from swarm.errors import CodecError
from swarm.sync import serialize
from swarm.sync.replica import Replica

_MOST_HELD = 8  # contributions. More would delay the commit by longer than a pass over the whole sum does


class CheckedUpdate(NamedTuple):
    """A contribution's payload that has passed every check."""

    encoded: Payload
    contents: Contents
    buffers: dict[str, Tensor]
    buffer_norm: float


class PseudoGradient(NamedTuple):
    """The weighted sum of a round's contributions. In gradient mode it is a true gradient."""

    values: Floats  # flat; all zeros if the contributions are `held`
    squares: NDArray[np.float64]  # for each tensor, the weighted sum of the contributions' squared norms
    weight: float  # the sum of the weights
    used: Flags  # the tensors that any contribution had
    held: Iterator[tuple[int, Floats]] | None = None  # sums the contributions, a tensor at a time

    def tensors(self, layout: Layout) -> Iterator[tuple[int, Floats]]:
        """The number and the sum of each used tensor. Zero each sum before asking for the next."""
        return self.held or ((index, self.values[layout.span(index)]) for index in np.flatnonzero(self.used).tolist())


class Merger:
    def __init__(self, up: Codec, replica: Replica, may_hold: bool = False) -> None:
        """If it `may_hold` a few contributions as they came, their sum is made in the cache and never stored whole."""
        self._up, self._replica = up, replica
        self._most_held = min(_MOST_HELD, replica.values.nbytes // (2 * up.capacity)) if may_hold else 0
        self._held: list[tuple[Payload, float]] = []
        self._sum = aligned_zeros(replica.values.size)
        self._used = np.zeros(len(up.layout.sizes), dtype=bool)
        self._squares: list[tuple[NDArray[np.float64], float]] = []  # of each contribution, with its weight
        self._weight = 0.0
        self._buffers: dict[str, tuple[Tensor, float]] = {}  # each merged buffer, and the sum of its weights
        self.max_payload = up.capacity + len(serialize.dump(replica.buffers))

    def check(self, header: Contribution, payload: Payload) -> CheckedUpdate:
        payload = memoryview(payload)
        if header.split > len(payload) or not math.isfinite(header.loss):
            raise CodecError(f"its loss is {header.loss}, and it has {len(payload)} bytes of {header.split}")
        contents = self._up.check(payload[: header.split])
        buffers = serialize.parse(payload[header.split :], self._replica.buffers)
        buffer_norm = math.hypot(*(_distance(buffer, self._replica.buffers[name]) for name, buffer in buffers.items()))
        if not math.isfinite(buffer_norm):
            raise CodecError("its buffers are not finite")
        return CheckedUpdate(payload[: header.split], contents, buffers, buffer_norm)

    def sketch(self, update: CheckedUpdate) -> NDArray[np.float32]:
        return self._up.sketch(update.encoded)

    def add(self, update: CheckedUpdate, weight: float, scale: float, with_buffers: bool) -> None:
        if not weight or not self._sum.size:
            return
        self._held.append((update.encoded, weight * scale))
        self._squares.append((scale**2 * update.contents.squares, weight))
        while self._held and len(self._squares) > self._most_held:
            encoded, factor = self._held.pop(0)
            self._up.add(encoded, self._sum, factor)
        self._used |= update.contents.used
        self._weight += weight
        if not with_buffers:
            return
        for name, buffer in update.buffers.items():
            value = buffer.double() * weight if buffer.is_floating_point() else buffer
            earlier, earlier_weight = self._buffers.get(name, (None, 0.0))
            if earlier is not None:
                value = earlier + value if buffer.is_floating_point() else torch.maximum(earlier, value)
            self._buffers[name] = value, earlier_weight + weight

    def finish(self) -> tuple[PseudoGradient, dict[str, Tensor]]:
        """The round's sum and its buffers. The sum is not a copy, and the caller must zero it for the next round.

        A float buffer is averaged over the workers that changed it. Of an integer buffer, the largest value is taken.
        """
        buffers = {
            name: (value / weight).to(self._replica.buffers[name].dtype) if value.is_floating_point() else value
            for name, (value, weight) in self._buffers.items()
        }
        held = self._up.merge(self._held, self._used, self._sum) if self._held else None
        merged = PseudoGradient(self._sum, self._total_squares(), self._weight, self._used, held)
        self._held, self._squares, self._used = [], [], np.zeros_like(self._used)
        self._weight, self._buffers = 0.0, {}
        return merged, buffers

    def _total_squares(self) -> NDArray[np.float64]:
        """Each norm is capped at twice the median. An outlier would look like disagreement, and raise the outer lr."""
        total, weight_so_far, cap = np.zeros(len(self._used)), 0.0, math.inf
        for squares, weight in sorted(self._squares, key=lambda each: each[0].sum()):
            size, weight_so_far = squares.sum(), weight_so_far + weight
            if cap == math.inf and weight_so_far >= self._weight / 2:
                cap = 2**2 * size
            total += weight * squares * (cap / size if size > cap else 1.0)
        return total

    def close(self) -> None:
        """No round will close any more, so the sum's memory is free for writing the results."""
        self._sum, self._held = np.zeros(0, np.float32), []


def _distance(new: Tensor, old: Tensor) -> float:
    """A buffer may hold infinities from the start, as masks and running extremes do, but must not gain any."""
    new, old = new.double(), old.double()
    gaps = torch.where(old.isfinite(), new - old, new * 0)
    return float(gaps[(new != old) & ~(new.isnan() & old.isnan())].norm())
