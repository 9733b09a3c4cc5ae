"""Tensors outside the flat vector, such as buffers: as bytes, as a digest, and converted between dtypes."""

from collections.abc import Mapping

import safetensors.torch
import torch
import xxhash
from torch import Tensor

from swarm.bus.messages import Payload
from swarm.errors import CodecError, UsageError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}  # by their names in the flags
_PIECE = 2**20  # values that `is_exact` converts at a time


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def host_copy(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copies that are contiguous and share no memory, as safetensors requires."""
    return {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }


def dump(tensors: Mapping[str, Tensor]) -> bytes:
    return safetensors.torch.save(host_copy(tensors)) if tensors else b""


def parse(blob: Payload, like: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The reverse of `dump`. Each tensor must be one of `like`, with the same shape and dtype."""
    try:
        tensors = safetensors.torch.load(bytes(blob)) if len(blob) else {}
    except (safetensors.SafetensorError, KeyError, ValueError, RuntimeError) as error:
        raise CodecError(f"unreadable tensors: {error!r:.200}") from None
    for name, tensor in tensors.items():
        if name not in like or (tensor.shape, tensor.dtype) != (like[name].shape, like[name].dtype):
            raise CodecError(f"the model has no {name!r:.100} of {tuple(tensor.shape)} {tensor.dtype}")
    return tensors


def raw_bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data


def digest(tensors: Mapping[str, Tensor], first: memoryview | bytes = b"") -> bytes:
    hasher = xxhash.xxh3_64(first)
    for tensor in tensors.values():
        if tensor.numel():
            hasher.update(raw_bytes(tensor))
    return hasher.digest()


def digests(tensors: Mapping[str, Tensor]) -> dict[str, bytes]:
    """One for each tensor."""
    return {name: digest({name: tensor}) for name, tensor in tensors.items()}


def is_exact(tensor: Tensor, dtype: torch.dtype) -> bool:
    if tensor.dtype == dtype or (dtype == torch.float32 and tensor.dtype in DTYPES.values()):
        return True
    pieces = torch.split(tensor.flatten(), _PIECE)
    return all(((piece.to(dtype).to(piece.dtype) == piece) | piece.isnan()).all() for piece in pieces)


def rounded(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The tensor in `dtype`. Raises UsageError if a finite value overflows."""
    result = tensor.to(dtype)
    if result is not tensor and (overflows := result.isinf() & tensor.isfinite()).any():
        raise UsageError(
            f"{name} holds {float(tensor[overflows][0]):g}, which is too large for {name_of(dtype)}: "
            f"give --dtype {'bf16 or fp32' if dtype == torch.float16 else 'fp32'}"
        )
    return result
