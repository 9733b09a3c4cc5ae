"""Tokens as samples, and samples as the bytes of a lease."""

from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from swarm.bus.messages import Payload
from swarm.data.order import check_lease_fits
from swarm.data.tokenizers import Tokens

TENSOR_BYTES = 400  # the least that a tensor takes beside its values


def built_in_text() -> str:
    """Python's help topics: half a million characters that every installation has."""
    from pydoc_data.topics import topics

    return "\n".join(text for _, text in sorted(topics.items()))


class Windows:
    """Samples of `context + 1` tokens, each starting on the last token of the one before."""

    def __init__(self, tokens: Tokens, context: int) -> None:
        self.tokens, self._context = tokens, context

    def __len__(self) -> int:
        return max(0, len(self.tokens) - 1) // self._context

    def __getitem__(self, index: int) -> Tensor:
        return torch.from_numpy(np.array(self._raw(index), np.int64))

    @property
    def sample_tokens(self) -> float:
        return self._context

    @property
    def nbytes(self) -> int:
        return self.tokens.nbytes

    def pack(self, indices: Iterable[int]) -> bytes:
        return self.join([self.encoded(index) for index in indices])

    def encoded(self, index: int) -> bytes:
        return self._raw(index).tobytes()

    @staticmethod
    def join(encoded: list[Any]) -> bytes:
        return b"".join(encoded)

    @staticmethod
    def unpack(payload: Payload, dtype: np.dtype[Any], context: int) -> list[Tensor]:
        check_lease_fits(len(payload) // (dtype.itemsize * (context + 1)), TENSOR_BYTES + 8 * (context + 1))
        return list(torch.from_numpy(np.frombuffer(payload, dtype).astype(np.int64)).view(-1, context + 1))

    def _raw(self, index: int) -> Tokens:
        if not 0 <= index < len(self):
            raise IndexError(index)
        return self.tokens[index * self._context : (index + 1) * self._context + 1]


class Conversations:
    """Samples of any length. A token that is read but not learnt is given as its complement, `~token`."""

    def __init__(self, tokens: Tokens, learnt: NDArray[np.bool_], ends: NDArray[np.uint64], start: int = 0) -> None:
        self._tokens, self._learnt, self._ends, self._start = tokens, learnt, ends, start

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, index: int) -> Tensor:
        span = self._span(index)
        return _marked(self._tokens[span], self._learnt[span])

    @property
    def sample_tokens(self) -> float:
        return (int(self._ends[-1]) - self._start) / len(self)

    @property
    def nbytes(self) -> int:
        return self._tokens.nbytes + self._learnt.nbytes + self._ends.nbytes

    def pack(self, indices: Iterable[int]) -> bytes:
        return self.join([self.encoded(index) for index in indices])

    def encoded(self, index: int) -> tuple[bytes, bytes]:
        span = self._span(index)
        return self._tokens[span].tobytes(), np.packbits(self._learnt[span]).tobytes()

    @staticmethod
    def join(encoded: list[Any]) -> bytes:
        return msgspec.msgpack.encode(encoded)

    @staticmethod
    def unpack(payload: Payload, dtype: np.dtype[Any], context: int) -> list[Tensor]:
        samples, packed = [], msgspec.msgpack.decode(payload, type=list[tuple[bytes, bytes]])
        check_lease_fits(len(packed), TENSOR_BYTES)
        for raw, bits in packed:
            tokens = np.frombuffer(raw, dtype)
            samples.append(_marked(tokens, np.unpackbits(np.frombuffer(bits, np.uint8), count=len(tokens)) > 0))
        return samples

    def _span(self, index: int) -> slice:
        if not 0 <= index < len(self):
            raise IndexError(index)
        return slice(int(self._ends[index - 1]) if index else self._start, int(self._ends[index]))


def _marked(tokens: Tokens, learnt: NDArray[np.bool_]) -> Tensor:
    wide = np.array(tokens, np.int64)
    return torch.from_numpy(np.where(learnt, wide, ~wide))
