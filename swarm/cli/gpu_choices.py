"""The dry run's table: a GPU worker's memory under each choice of options, and the cards that it then fits."""

import dataclasses
from typing import NamedTuple

from swarm.config import Config
from swarm.monitor.formatting import size
from swarm.optim import matrices
from swarm.options import Options, Quantize
from swarm.recipes.text.spec import TextSpec
from swarm.trainer.footprint import Shapes, footprint

CARDS = (12, 24)  # in GiB, as cards are sold
_UNUSABLE_BYTES = 10**9  # assumed for CUDA's context and a desktop
_FRAGMENTATION = 1.1  # likewise assumed
_LEAN = Options(recompute=("block",), head_chunks=8)


class Choice(NamedTuple):
    options: Options
    gpu_bytes: float  # of tensors
    host_bytes: float

    @property
    def cards(self) -> list[int]:
        return [card for card in CARDS if _FRAGMENTATION * self.gpu_bytes + _UNUSABLE_BYTES <= card * 2**30]


def choices(spec: TextSpec, shape: Shapes, config: Config, extra_bytes: float, program_bytes: float) -> list[Choice]:
    """In bf16, with one sample of the full context in a pass. `extra_bytes` are on the GPU, such as SOAP's state."""
    made = []
    for options in _candidates(spec, config):
        needs = footprint(spec, shape, dataclasses.replace(options, precision="bf16"), config.mode, is_gpu=True)
        gpu_bytes, host_bytes = needs.on_device(spec.context), needs.on_host(spec.context)
        made.append(Choice(options, gpu_bytes + extra_bytes, host_bytes + program_bytes))
    return made


def table(rows: list[Choice], context: int) -> list[str]:
    cells = [("GPU", "host", "fits a card of", "worker options")]
    for row in rows:
        given = sorted(row.options.flags(), key=lambda each: not each.startswith("--quantize"))
        flags = " ".join(given).replace("=", " ") or "none"
        cards = " or ".join(map(str, row.cards)) + " GB" if row.cards else "neither"
        cells.append((size(row.gpu_bytes), size(row.host_bytes), cards, flags))
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    heading = f"a worker on a GPU of {' or '.join(map(str, CARDS))} GB, in bf16, with {context:,} tokens in a pass:"
    return [heading, *("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)]


def _candidates(spec: TextSpec, config: Config) -> list[Options]:
    if spec.hf and spec.hf.lora:
        is_published = spec.hf.quantized and spec.external_base
        kinds: list[Quantize] = ["none"] if is_published else ["none", "int8", "nf4"]
        found = [dataclasses.replace(each, quantize=kind) for kind in kinds for each in (Options(), _LEAN)]
        return [*found, dataclasses.replace(found[-1], offload=("frozen",))]
    halved, parts = dataclasses.replace(_LEAN, gradient_dtype="bf16"), ["replica", "gradients", "residuals"]
    if config.mode == "delta" and config.optimizer not in matrices.OPTIMIZERS:
        halved, parts = dataclasses.replace(halved, moment1_dtype="bf16", moment2_dtype="bf16"), [*parts, "optimizer"]
    return [Options(), _LEAN, halved, dataclasses.replace(_LEAN, offload=parts)]
