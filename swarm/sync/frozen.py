"""Frozen parameters on the wire, and in a worker's cache under the digest of their content.

They are keyed by their index in the manifest, since the same base weights have other names under another adapter.
In a run of own loops a large frozen *base* never travels. Each worker brings it, and only digests are compared.
"""

import logging
import os
import secrets
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import safetensors.torch
import torch
import xxhash
from torch import Tensor

from swarm import host
from swarm.bus.messages import Payload, Plan, TensorSpec
from swarm.errors import CodecError
from swarm.sync import serialize

log = logging.getLogger(__name__)

_UNUSABLE = (OSError, safetensors.SafetensorError, KeyError, ValueError, RuntimeError)


def dump(tensors: Mapping[str, Tensor]) -> bytes:
    """Each tensor is sent in 16 bits if that loses nothing, as with most pretrained weights."""
    return safetensors.torch.save({str(index): _narrowest(tensor) for index, tensor in enumerate(tensors.values())})


def wire_bytes(tensors: Mapping[str, Tensor]) -> int:
    return sum(_narrowest(tensor).nbytes for tensor in tensors.values())


def receive(payload: Payload, plan: Plan, into: Mapping[str, Tensor]) -> None:
    """Fill `into` from a payload. That goes through the cache's file if it can, which takes less memory."""
    if _write_cache(payload, _path(plan)) and _fill_from_cache(plan, into):
        return
    with suppress(*_UNUSABLE):
        if _fill(safetensors.torch.load(bytes(payload)).__getitem__, plan, into):
            return
    raise CodecError("the frozen weights that the coordinator sent are not those of its plan")


def recall(plan: Plan, into: Mapping[str, Tensor]) -> bytes:
    """Fill `into` from the cache, unless it holds the run's weights. Returns their digest, or b"" if it lacks them."""
    if serialize.digest({spec.name: into[spec.name] for spec in _specs(plan)}) == plan.frozen:
        return plan.frozen
    if os.path.exists(_path(plan)):
        if _fill_from_cache(plan, into):
            return plan.frozen
        log.warning("%s is damaged; fetching the frozen weights again", _path(plan))
    return b""


def base_digests(tensors: Mapping[str, Tensor], names: Iterable[str]) -> dict[str, str]:
    """Floats are rounded to bf16 first, so that one worker may load a base in fp32 and another in bf16."""
    present = ((name, tensors[name].data) for name in names if name in tensors)
    return {
        name: serialize.digest({name: each.bfloat16() if each.is_floating_point() else each}).hex()
        for name, each in present
    }


def base_difference(ours: Mapping[str, str], run: Mapping[str, str]) -> str | None:
    """The first difference between two results of `base_digests`, as text for an error."""
    for name in (*ours, *run):
        if name not in ours or name not in run:
            where = "here, but not in the run" if name in ours else "in the run, but not here"
            return f"{name} is part of the frozen base {where}"
        if ours[name] != run[name]:
            return (
                f"the frozen {name} has other values than the run's. A base model does not travel, so every worker "
                "must load the same one, with the same quantization; fp32 and bf16 may be mixed, but fp16 may not"
            )
    return None


def _fill_from_cache(plan: Plan, into: Mapping[str, Tensor]) -> bool:
    with suppress(*_UNUSABLE), safetensors.safe_open(_path(plan), framework="pt") as file:
        return _fill(file.get_tensor, plan, into)
    return False


@torch.no_grad()
def _fill(read: Callable[[str], Tensor], plan: Plan, into: Mapping[str, Tensor]) -> bool:
    """Returns whether the tensors had the plan's digest. That is taken in the run's dtypes, not in a follower's."""
    hasher = xxhash.xxh3_64()
    for index, spec in enumerate(_specs(plan)):
        tensor = read(str(index)).to(getattr(torch, spec.dtype)).view(spec.shape)
        into[spec.name].copy_(tensor)
        hasher.update(serialize.raw_bytes(tensor) if tensor.numel() else b"")
    return hasher.digest() == plan.frozen


def _specs(plan: Plan) -> list[TensorSpec]:
    return [spec for spec in plan.manifest.tensors if spec.role == "frozen"]


def _narrowest(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().cpu().contiguous()
    for dtype in (torch.bfloat16, torch.float16) if tensor.dtype == torch.float32 else ():
        if (narrow := tensor.to(dtype)).float().view(torch.int32).equal(tensor.view(torch.int32)):
            return narrow
    return tensor.clone()


def _path(plan: Plan) -> Path:
    return host.cache_folder("frozen") / f"{plan.frozen.hex()}.safetensors"


def _write_cache(payload: Payload, path: Path) -> bool:
    draft = path.with_suffix(f".{secrets.token_hex(4)}.draft")  # other workers here may be writing it too
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(payload)
        draft.replace(path)
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        if os.path.isfile(path):  # Windows does not replace the copy that another worker is reading
            return True
        log.warning(
            "cannot keep the frozen weights in %s (%s); a restart fetches them again", path.parent, error.strerror
        )
        return False
    return True
