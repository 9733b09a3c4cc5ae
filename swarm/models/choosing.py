"""The next token of a sample."""

import torch
from torch import Tensor


def choose(logits: Tensor, temperature: float) -> int:
    """At temperature 0, the likeliest. In fp64, so that a tiny temperature does not overflow."""
    return int(torch.multinomial((logits.double() / temperature).softmax(-1), 1) if temperature else logits.argmax())
