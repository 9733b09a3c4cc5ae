"""SparseLoCo (Sarfi et al., 2025) in plain torch: local steps, then an all-gather of each tile's top-k in 2 bits.

Error feedback with a decay takes the place of DiLoCo's outer momentum. As published, training waits for the exchange.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, distributed

from benchmarks.peers import Peer

_TILE = 64


class Sparse(NamedTuple):
    local_steps: int
    kept: int = 128  # of each tile, which has up to 64 x 64 values
    outer_lr: float = 1.0
    error_decay: float = 0.95

    @property
    def period(self) -> int:
        return self.local_steps


def tiled(tensor: Tensor) -> Tensor:
    """A view as (tiles down, tiles across, height, width). A vector is one row."""
    matrix = torch.atleast_2d(tensor)
    height, width = (max(side for side in range(1, _TILE + 1) if size % side == 0) for size in matrix.shape)
    return matrix.unfold(0, height, height).unfold(1, width, width)


class TopK:
    """The codec of a vector that is `tiles` of `size` values. A message has a fixed length, as an all-gather needs.

    Indices are in Elias-Fano's code, which takes 7 bits each at a density of 1/32, where 6.4 is the least possible.
    """

    def __init__(self, tiles: int, size: int, kept: int) -> None:
        self._tiles, self._size, self._kept = tiles, size, min(kept, size)
        self._count = tiles * self._kept
        self._low_bits = int(math.log2(size / self._kept))
        self._high_bits = self._count + (tiles * size >> self._low_bits)

    def encode(self, values: Tensor) -> Tensor:
        within = values.view(self._tiles, -1).abs().topk(self._kept, sorted=False).indices.numpy()
        indices = (np.sort(within) + self._size * np.arange(self._tiles)[:, None]).ravel()
        chosen = values.numpy()[indices]
        magnitudes = np.abs(chosen)
        is_large = magnitudes > magnitudes.mean()
        levels = np.bincount(is_large, magnitudes, 2) / np.bincount(is_large, minlength=2).clip(min=1)
        high = np.zeros(self._high_bits, bool)
        high[(indices >> self._low_bits) + np.arange(self._count)] = True
        low = [(indices & 1 << bit) > 0 for bit in range(self._low_bits)]
        bits = np.packbits(np.concatenate([high, chosen < 0, is_large, *low]))
        return torch.from_numpy(np.concatenate([levels.astype(np.float32).view(np.uint8), bits]))

    def decode(self, message: Tensor) -> tuple[Tensor, Tensor]:
        """The indices and their values."""
        levels, bits = message.numpy()[:8].view(np.float32), np.unpackbits(message.numpy()[8:])
        is_negative, is_large, *low = bits[self._high_bits :][: (2 + self._low_bits) * self._count].reshape(
            -1, self._count
        )
        indices = np.flatnonzero(bits[: self._high_bits]) - np.arange(self._count) << self._low_bits
        for bit, plane in enumerate(low):
            indices |= plane.astype(np.int64) << bit
        return torch.from_numpy(indices), torch.from_numpy(np.where(is_negative, -levels[is_large], levels[is_large]))


class SparseLoCo:
    def __init__(self, parameters: list[Tensor], plan: Sparse) -> None:
        self._plan, self._local = plan, [tiled(each.detach()) for each in parameters]
        self._shared = [each.flatten().clone() for each in self._local]
        self._errors = [torch.zeros_like(each) for each in self._shared]
        self._codecs = [TopK(each.shape[:2].numel(), each.shape[2:].numel(), plan.kept) for each in self._local]

    def encode(self) -> Tensor:
        messages = []
        for local, shared, error, codec in zip(self._local, self._shared, self._errors, self._codecs, strict=True):
            error.mul_(self._plan.error_decay).sub_(shared).view(local.shape).add_(local)
            messages.append(codec.encode(error))
        self._lengths = [len(each) for each in messages]
        return torch.cat(messages)

    def apply(self, messages: list[Tensor], rank: int) -> None:
        """Takes the outer step with every rank's message, and starts the next round from its result."""
        by_tensor = zip(*(each.split(self._lengths) for each in messages), strict=True)
        tensors = zip(self._local, self._shared, self._errors, self._codecs, by_tensor, strict=True)
        for local, shared, error, codec, parts in tensors:
            sent = [codec.decode(part) for part in parts]
            error.index_add_(0, *sent[rank], alpha=-1)
            indices, values = (torch.cat(each) for each in zip(*sent, strict=True))
            senders = torch.bincount(indices)[
                indices
            ]  # the authors' code takes this mean; one over all ranks did worse
            shared.index_add_(0, indices, values / senders, alpha=self._plan.outer_lr)
            local.copy_(shared.view(local.shape))


def hook(peer: Peer, plan: Sparse) -> None:
    """Makes the peer's steps SparseLoCo's, in the default process group."""
    method, steps = SparseLoCo(list(peer.model.parameters()), plan), itertools.count(1)

    def exchange(*_: object) -> None:
        if next(steps) % plan.local_steps == 0:
            own = method.encode()
            messages = [torch.empty_like(own) for _ in range(distributed.get_world_size())]
            distributed.all_gather(messages, own)  # sends, with receives posted a round ahead, were no faster
            method.apply(messages, distributed.get_rank())

    peer.optimizers[-1].register_step_post_hook(exchange)
