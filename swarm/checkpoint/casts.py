"""What a change of dtype costs."""

import torch
from torch import Tensor

from swarm.errors import UsageError
from swarm.weights.dtypes import DTYPES, name_of

_PIECE = 2**20  # values at a time


def is_exact(tensor: Tensor, dtype: torch.dtype) -> bool:
    if tensor.dtype == dtype or (dtype == torch.float32 and tensor.dtype in DTYPES.values()):
        return True
    pieces = torch.split(tensor.flatten(), _PIECE)
    return all(((piece.to(dtype).to(piece.dtype) == piece) | piece.isnan()).all() for piece in pieces)


def rounded(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """To the nearest value, which must be finite if this one is."""
    result = tensor.to(dtype)
    if result is not tensor and (overflows := result.isinf() & tensor.isfinite()).any():
        raise UsageError(
            f"{name} holds {float(tensor[overflows][0]):g}, which is too large for {name_of(dtype)}: "
            f"give --dtype {'bf16 or ' * (dtype == torch.float16)}fp32"
        )
    return result
