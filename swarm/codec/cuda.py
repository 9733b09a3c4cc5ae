"""Launches the kernels of csrc/topk.cu on device addresses. `swarm.sync.gpu_codec` wraps this for tensors.

Nothing here allocates or waits. The kernels handle the blocks of a payload, and its bitmap is left to the caller.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from swarm.codec.cuda_driver import CudaError, Module
from swarm.codec.spec import BLOCK, CodecSpec, Flags, Layout

PTX = Path(__file__).with_name("topk.ptx")  # setup.py makes it

Blocks = NDArray[np.int64]  # a `Block` of format.cuh in each row: its first float, number of floats and first byte

# As in csrc/cuda/.
_THREADS = 256
_SHORT_BLOCK_KEEPS = 16
_HEADER_BYTES, _COUNT_BYTES, _HAS_COUNT = 2, 2, 0x8000


class Table(NamedTuple):
    """Blocks in device memory."""

    address: int
    rows: int


class Inputs(NamedTuple):
    """`values`, or `values - minus`, or `decay * error + values`, which leaves in `error` what was not sent."""

    values: int
    minus: int  # 0 for none, and likewise `error`
    error: int
    decay: float


def list_blocks(layout: Layout, used: Flags) -> Blocks:
    """The blocks of the used tensors. `place_slots` or `find_blocks` fills in where their bytes start."""
    sizes, offsets = np.array(layout.sizes, np.int64)[used], np.array(layout.offsets, np.int64)[used]
    counts = -(-sizes // BLOCK)
    within = BLOCK * (np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts))
    lengths = np.minimum(np.repeat(sizes, counts) - within, BLOCK)
    return np.stack([np.repeat(offsets, counts) + within, lengths, np.zeros_like(within)], axis=1)


def place_slots(spec: CodecSpec, blocks: Blocks) -> int:
    """Gives each block a slot that any encoding of it fits, and returns the bytes of all slots."""
    sizes = _slot_bytes(spec, blocks[:, 1])
    blocks[:, 2] = sizes.cumsum() - sizes
    return int(sizes.sum())


def find_blocks(spec: CodecSpec, blocks: Blocks, checked: memoryview) -> None:
    """Finds each block in the bytes that follow the bitmap of a valid payload."""
    if spec.exact:
        place_slots(spec, blocks)
        return
    starts, offset = [], 0
    for _ in range(len(blocks)):
        starts.append(offset)
        offset += _HEADER_BYTES + (checked[offset] | checked[offset + 1] << 8) % _HAS_COUNT
    blocks[:, 2] = starts


def _slot_bytes(spec: CodecSpec, lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """`slot_words` of format.cuh, which gives the reasons. The slots of the codec `none` are its payload."""
    if spec.exact:
        return 4 * lengths
    share = -(-spec.keep * lengths // BLOCK)
    kept = np.where(lengths == BLOCK, share, np.maximum(share, np.minimum(lengths, _SHORT_BLOCK_KEEPS)))
    scales = 16 if spec.value_bits == 1 else 32 if spec.value_bits <= 8 else 0
    bits = 8 * (_HEADER_BYTES + _COUNT_BYTES) + scales + kept * spec.value_bits + np.minimum(15 * kept, 2 * lengths)
    sizes: NDArray[np.int64] = 4 * -(-bits // 32)
    return sizes


class Kernels:
    """The kernels on one GPU. Each method queues its work on `stream`, which is a CUstream."""

    def __init__(self, ordinal: int) -> None:
        if not PTX.exists():
            raise CudaError(f"{PTX.name} is missing: reinstall swarm with SWARM_CUDA=require, which shows why")
        self._module = Module(PTX.read_bytes(), ordinal)

    def encode(
        self, stream: int, spec: CodecSpec, table: Table, inputs: Inputs, slots: int, offsets: int, out: int
    ) -> None:
        """Of the `table.rows + 2` int64 `offsets`, the last but one becomes the length of `out`, and the last nonzero
        if a value was not finite, which spoils `error`. The codec `none` needs no `slots`."""
        blocks, count, given = *table, inputs._replace(decay=float(inputs.decay))
        if spec.exact:
            self._launch("encode_exact", count, stream, blocks, *given, out, offsets)
        else:
            # A short block may keep more than a whole one. With the static part this stays within any GPU's 48 KB.
            shared = int(_slot_bytes(spec, np.array([BLOCK - 1, BLOCK])).max())
            arguments = blocks, spec.keep, spec.value_bits, *given, slots, offsets
            self._launch("encode", count, stream, *arguments, shared_bytes=shared)
        self._launch("sum_lengths", 1, stream, offsets, count)
        if not spec.exact:
            self._launch("join", count, stream, blocks, slots, offsets, out)

    def decode(self, stream: int, spec: CodecSpec, table: Table, words: int, into: int, weight: float | None) -> None:
        """Adds `weight` times the decoded values, or assigns them if it is None. The kernels trust the payload."""
        target = into, 0.0 if weight is None else float(weight), int(weight is None)
        if spec.exact:
            self._launch("decode_exact", table.rows, stream, table.address, words, *target)
        else:
            self._launch("decode", table.rows, stream, table.address, spec.keep, spec.value_bits, words, *target)

    def accumulate(self, stream: int, into: int, values: int, size: int, weight: float) -> None:
        """`into += weight * values`"""
        self._launch("accumulate", -(-size // BLOCK), stream, into, values, size, float(weight))

    def _launch(self, name: str, blocks: int, stream: int, *parameters: int | float, shared_bytes: int = 0) -> None:
        self._module.launch(f"swarm_{name}", blocks, _THREADS, shared_bytes, stream, *parameters)
