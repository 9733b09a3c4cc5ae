"""The file of the tensors that never change. A run stores it once, and its workers download it into their caches.

Its tensors are named by their order in the manifest, since the same base weights have other names under another
adapter. Each is in 16 bits if that loses nothing, as with most pretrained weights.
"""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
import xxhash
from torch import Tensor

from swarm.bus.messages import Manifest, TensorSpec
from swarm.errors import UsageError
from swarm.optim.shards import LazyTensors
from swarm.storage import files, tensors
from swarm.sync import serialize

_PIECE = 2**20  # values that are converted at a time


def specs(manifest: Manifest) -> list[TensorSpec]:
    return [spec for spec in manifest.tensors if spec.role in ("frozen", "initial")]


def write(path: Path, constants: Mapping[str, Tensor]) -> str:
    """Returns the digest of the file. Raises OSError, and then leaves an earlier file as it was."""
    narrowed, draft = LazyTensors(), files.temporary_path(path)
    for index, tensor in enumerate(constants.values()):
        dtype = _narrowest_dtype(tensor)
        narrowed.add(str(index), tensor.shape, dtype, partial(tensor.detach().to, "cpu", dtype))
    try:
        tensors.write(draft, tensors.LazySource(narrowed))
        digest = files.file_digest(draft)
        files.publish(draft, path)
    finally:
        with suppress(OSError):  # half of a model would keep the disk full
            draft.unlink()
    return digest


def read(path: Path, manifest: Manifest) -> LazyTensors:
    """By their names in the model, and in the dtypes that they are stored in."""
    reader, named = tensors.Reader(path), LazyTensors()
    for index, spec in enumerate(specs(manifest)):
        stored = reader[str(index)]
        named.add(spec.name, spec.shape, stored.dtype, partial(_reshaped, reader, str(index), spec.shape))
    return named


def holds(path: Path, manifest: Manifest, digest: bytes) -> bool:
    """Whether the file's tensors, in the run's dtypes, have this `serialize.digest`."""
    hasher = xxhash.xxh3_64()
    try:
        stored = read(path, manifest)
        for spec in specs(manifest):
            for piece in torch.split(stored[spec.name].reshape(-1), _PIECE):
                hasher.update(serialize.raw_bytes(piece.to(getattr(torch, spec.dtype))) if len(piece) else b"")
    except (UsageError, KeyError, RuntimeError):
        return False
    return hasher.digest() == digest


def stored_bytes(constants: Mapping[str, Tensor]) -> int:
    return sum(tensor.numel() * _narrowest_dtype(tensor).itemsize for tensor in constants.values())


def _reshaped(reader: tensors.Reader, name: str, shape: tuple[int, ...]) -> Tensor:
    return reader[name].view(shape)


def _narrowest_dtype(tensor: Tensor) -> torch.dtype:
    """Bits are compared, since the digest is of bits."""
    pieces = torch.split(tensor.detach().reshape(-1), _PIECE) if tensor.dtype == torch.float32 else ()
    for dtype in (torch.bfloat16, torch.float16) if pieces else ():
        if all(piece.to(dtype).float().view(torch.int32).equal(piece.view(torch.int32)) for piece in pieces):
            return dtype
    return tensor.dtype
