"""A frozen tensor in fewer bits than fp32: as its file has it, in 4 bits (QLoRA, Dettmers et al. 2023), or in int8.

bitsandbytes quantizes. Only the weights are quantized: they are unpacked for each product, which is then computed in
the worker's own precision.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from swarm import packages
from swarm.sync.pinned import HostVector

# For each value. In 4 bits, 64 values share an 8-bit scale, and 256 of those scales share one in fp32.
BYTES = {"nf4": 0.5 + (1 + 4 / 256) / 64, "fp4": 0.5 + (1 + 4 / 256) / 64, "int8": 1.0}

_BLOCK, _SCALES_BLOCK = 64, 256
_CPU_PIECE = 2**20  # values that a CPU quantizes at a time, which is twice as fast as a whole matrix


class PackedTensor(ABC):
    def __init__(self, values: Tensor, shape: torch.Size) -> None:
        self._values: Tensor | HostVector = values.reshape(-1)
        self.shape, self.device = shape, values.device

    @abstractmethod
    def unpack(self, dtype: torch.dtype) -> Tensor: ...

    @abstractmethod
    def row_blocks(self, dtype: torch.dtype, size: int) -> Iterator[Tensor]:
        """The unpacked matrix, in blocks of rows with about `size` values each."""

    def move_to(self, device: torch.device) -> None:
        self._values, self.device = self._on_device().to(device), device

    def offload(self) -> None:
        """Keeps the values in host memory, and copies them to the device for each use. Their scales stay there."""
        if isinstance(values := self._values, Tensor):
            self._values = HostVector(len(values), values.dtype, values.device)
            self._values.write(0, values)

    def _on_device(self) -> Tensor:
        if isinstance(self._values, Tensor):
            return self._values
        return self._values.read(0, torch.empty(len(self._values), dtype=self._values.dtype, device=self.device))


class Unquantized(PackedTensor):
    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor.detach(), tensor.shape)

    def unpack(self, dtype: torch.dtype) -> Tensor:
        return self._on_device().view(self.shape).to(dtype)

    def row_blocks(self, dtype: torch.dtype, size: int) -> Iterator[Tensor]:
        matrix = self._on_device().view(self.shape)
        rows = len(matrix) if matrix.dtype == dtype else max(1, size // self.shape[1])
        return (block.to(dtype) for block in torch.split(matrix, rows))


class FourBit(PackedTensor):
    """`state` is bitsandbytes' QuantState, for NF4 or FP4."""

    def __init__(self, values: Tensor, state: Any) -> None:
        super().__init__(values.view(torch.uint8), torch.Size(state.shape))
        self._state, self._library = state, _bitsandbytes()

    @classmethod
    def nf4(cls, tensor: Tensor) -> "FourBit":
        """With double quantization, as QLoRA has it: the blocks' scales are quantized too."""
        library, flat = _bitsandbytes(), tensor.reshape(-1)
        pieces = torch.split(flat, _CPU_PIECE) if flat.is_cpu else [flat]
        made = [library.quantize_4bit(piece, blocksize=_BLOCK, quant_type="nf4") for piece in pieces]
        scales, state = torch.cat([each.absmax for _, each in made]), made[0][1]
        offset = scales.mean()
        scales, inner = library.quantize_blockwise(scales - offset, blocksize=_SCALES_BLOCK)
        state = library.QuantState(scales, tensor.shape, state.code, _BLOCK, "nf4", state.dtype, offset, inner)
        return cls(torch.cat([values for values, _ in made]), state)

    @classmethod
    def published(cls, values: Tensor, state: dict[str, Tensor]) -> "FourBit":
        """From the tensors that bitsandbytes saves beside a weight."""
        return cls(values, _bitsandbytes().QuantState.from_dict(state, device=values.device))

    def unpack(self, dtype: torch.dtype) -> Tensor:
        self._state.dtype = dtype if dtype in (torch.bfloat16, torch.float16) else torch.float32
        unpacked: Tensor = self._library.dequantize_4bit(self._on_device().view(-1, 1), self._state)
        return unpacked.to(dtype)

    def row_blocks(self, dtype: torch.dtype, size: int) -> Iterator[Tensor]:
        library, state, width = self._library, self._state, self.shape[1]
        fewest = state.blocksize // math.gcd(state.blocksize, width)  # rows that hold whole blocks of one scale
        rows = max(1, size // width // fewest) * fewest
        if rows >= self.shape[0] or width % 2 or dtype == torch.float64:
            yield self.unpack(dtype)
            return
        scales = (
            library.dequantize_blockwise(state.absmax, state.state2) + state.offset if state.nested else state.absmax
        )
        blocks = torch.split(self._on_device(), rows * width // 2), torch.split(scales, rows * width // state.blocksize)
        for values, own_scales in zip(*blocks, strict=True):
            shape = (2 * len(values) // width, width)
            own = library.QuantState(own_scales, shape, state.code, state.blocksize, state.quant_type, dtype)
            yield library.dequantize_4bit(values.view(-1, 1), own)

    def move_to(self, device: torch.device) -> None:
        super().move_to(device)
        self._state.to(device)


class Int8(PackedTensor):
    """Each row is scaled by its largest magnitude, as in LLM.int8() (Dettmers et al. 2022)."""

    def __init__(self, values: Tensor, largest: Tensor) -> None:
        super().__init__(values, values.shape)
        self._scales = (largest.float() / 127).view(*values.shape[:-1], 1)

    @classmethod
    def of(cls, tensor: Tensor) -> "Int8":
        rows = tensor.reshape(-1, tensor.shape[-1])
        values, largest, _ = _bitsandbytes().int8_vectorwise_quant(rows.half() if rows.is_cuda else rows.float())
        return cls(values.view(tensor.shape), largest)

    def unpack(self, dtype: torch.dtype) -> Tensor:
        return self._scaled(self._on_device().view(self.shape), self._scales, dtype)

    def row_blocks(self, dtype: torch.dtype, size: int) -> Iterator[Tensor]:
        rows = max(1, size // self.shape[1])
        blocks = zip(
            torch.split(self._on_device().view(self.shape), rows), torch.split(self._scales, rows), strict=True
        )
        return (self._scaled(values, scales, dtype) for values, scales in blocks)

    @staticmethod
    def _scaled(values: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        return values.to(dtype).mul_(scales)  # the product is in fp32, in which no scale is denormal

    def move_to(self, device: torch.device) -> None:
        super().move_to(device)
        self._scales = self._scales.to(device)


def pack(tensor: Tensor, quantize: str) -> PackedTensor:
    """`quantize` is as the flag has it. A tensor whose rows do not fill whole bytes stays as it is."""
    if quantize == "int8":
        return Int8.of(tensor)
    if quantize == "nf4" and tensor.shape[-1] % 2 == 0 and tensor.numel() >= _BLOCK:
        return FourBit.nf4(tensor.float() if tensor.dtype == torch.float64 else tensor)
    return Unquantized(tensor)


def _bitsandbytes() -> Any:
    return packages.require("bitsandbytes.functional", "a quantized model")
