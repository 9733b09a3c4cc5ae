"""Several corpora as one stream of samples, each with its share."""

import math
from collections.abc import Iterable, Sequence
from fractions import Fraction

from torch import Tensor

from swarm.data.corpus import Conversations, Windows
from swarm.data.order import sample_indices


class Mixture:
    """An index is a position in the run, of any epoch. Stored runs depend on this exact order.

    The corpora take turns, so every stretch of positions has their shares to within a sample or two. Each goes through
    its own shuffled epochs, so none repeats a sample before it has given them all. The length, which is what `--epochs`
    counts in, is that of all of them together.
    """

    def __init__(self, parts: Sequence[Windows | Conversations], weights: Sequence[Fraction], seed: int) -> None:
        self.parts, self._seed = parts, seed
        self.shares = [weight / sum(weights) for weight in weights]
        self._shares_of_rest = [weight / sum(weights[number:]) for number, weight in enumerate(weights)]

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def __getitem__(self, position: int) -> Tensor:
        if not 0 <= position < len(self):
            raise IndexError(position)
        part, index = self._locate(position)
        return part[index]

    @property
    def sample_tokens(self) -> float:
        return sum(float(share) * part.sample_tokens for part, share in zip(self.parts, self.shares, strict=True))

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def pack(self, positions: Iterable[int]) -> bytes:
        return self.parts[0].join([part.encoded(index) for part, index in map(self._locate, positions)])

    def _locate(self, position: int) -> tuple[Windows | Conversations, int]:
        """Each corpus takes its share of the positions that those before it have left."""
        for number, (part, share) in enumerate(zip(self.parts, self._shares_of_rest, strict=True)):
            drawn = math.ceil(position * share)
            if math.ceil((position + 1) * share) > drawn:
                return part, sample_indices(((drawn, drawn + 1),), len(part), self._seed + number)[0]
            position -= drawn
        raise AssertionError("the last corpus takes all that is left")
