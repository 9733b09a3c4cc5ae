"""In a run of own loops a large frozen *base* never travels. Each worker brings it, and only digests are compared."""

from collections.abc import Iterable, Mapping

from torch import Tensor

from swarm.sync import serialize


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
