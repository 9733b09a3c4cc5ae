"""Gradient accumulation into one flat vector, which may be stored in bf16 or in host memory to save GPU memory.

Arithmetic is always in fp32 on the device, one chunk at a time. A chunk may hold many small tensors, so that a GPU gets
few launches. bf16 has 8 significant bits, so rounding the result to nearest would lose every addend below a 512th of
the value, however often it came. Stochastic rounding (Gupta et al., 2015) rounds up with a probability equal to the
fraction that would be lost, and so keeps such addends on average.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from swarm import codec
from swarm.codec.spec import Flags, Layout
from swarm.sync.flat import FlatModel
from swarm.sync.pinned import HostVector
from swarm.sync.serialize import DTYPES

_CPU_CHUNK, _DEVICE_CHUNK = 2**17, 2**24  # floats: a CPU wants them in its cache, and a GPU wants few launches
_NORM_ROW = 2**16


class FlatGradient:
    """The weighted sum of several backward passes' gradients. A tensor that got none is neither sent nor stepped."""

    def __init__(self, model: FlatModel, storage: "OffloadedVector | None" = None) -> None:
        self.used = np.zeros(len(model.trained), dtype=bool)
        self._model = model
        self._norms: dict[int, Tensor] = {}  # by part, so that an offloaded sum need not be read again for its norm
        self._waiting: dict[int, Tensor] = {}  # by tensor: gradients that are held until they fill a chunk
        self._waiting_size = 0
        self._weight = self._total_weight = 0.0
        self.store_in(storage or OffloadedVector.of(torch.zeros_like(model.weights)))
        for index, parameter in enumerate(model.trained.values()):
            parameter.register_post_accumulate_grad_hook(partial(self._accumulate, index))  # type: ignore[no-untyped-call]

    @property
    def mean_scale(self) -> float:
        """The factor that turns the sum into the weighted mean."""
        return 1 / self._total_weight if self._total_weight else 1.0

    def store_in(self, storage: "OffloadedVector") -> None:
        """Call `clear` before the next pass."""
        self.sum = storage
        self._views = list(self._model.views(storage.read(slice(None))).values()) if storage.is_device_fp32 else []

    def clear(self) -> None:
        if self.sum.is_device_fp32:  # otherwise each tensor's first gradient overwrites what it held
            self.sum.read(slice(None)).zero_()
        self._norms.clear()
        self._waiting, self._waiting_size = {}, 0
        self.used[:] = False
        self._total_weight = 0.0

    def add(self, loss: Tensor, weight: float, loss_scale: float = 1.0) -> None:
        self._weight = weight / loss_scale
        self._total_weight += weight
        if loss.requires_grad:
            (loss if loss_scale == 1 else loss.float() * loss_scale).backward()  # type: ignore[no-untyped-call]
        self._add_waiting()

    def all_reduce(self, sum_over_ranks: Callable[[Tensor], Tensor]) -> None:
        """Add the other ranks' gradients to this one. `sum_over_ranks` works in place."""
        used_here = self.used.copy()
        counts = torch.tensor([*used_here.tolist(), self._total_weight], dtype=torch.float64)
        *users, self._total_weight = sum_over_ranks(counts).tolist()
        self.used[:] = np.array(users) > 0
        if self.sum.is_device_fp32:
            sum_over_ranks(self.sum.read(slice(None)))
            return
        for chunk in chunks(self._model.layout, np.flatnonzero(self.used).tolist(), self._model.device):
            values = self.sum.read(chunk.span)
            for (index, _), part in zip(chunk.parts, chunk.split(values), strict=True):
                if not used_here[index]:
                    part.zero_()
            self._store(chunk, sum_over_ranks(values))

    def norm(self) -> Tensor:
        """The norm of the mean, which stays on the device."""
        if self.sum.is_device_fp32:
            return l2_norm(self.sum.read(slice(None))) * self.mean_scale
        return l2_norm(torch.stack([*self._norms.values(), self._model.weights.new_zeros(())])) * self.mean_scale

    def take_mean(self) -> Tensor:
        """The mean in fp32, on the device that stores the sum. This may overwrite the sum."""
        return self.sum.whole(torch.float32).div_(self._total_weight or 1.0)

    def _accumulate(self, index: int, parameter: Tensor) -> None:
        """Runs as soon as each gradient is ready, so that the model never holds a second copy of them all."""
        grad, parameter.grad = parameter.grad, None
        if grad is None or not self._weight:
            return
        if hasattr(grad, "to_local"):  # under FSDP, this rank has only some rows
            grad = grad.to_local()
        if not self.sum.is_device_fp32:
            if index in self._waiting or self._waiting_size + grad.numel() > _chunk_size(grad.device):
                self._add_waiting()
            self._waiting[index] = grad.to_dense().reshape(-1)
            self._waiting_size += grad.numel()
            if self._waiting_size > _chunk_size(grad.device):
                self._add_waiting()
            return
        if grad.is_cpu and grad.dtype == torch.float32 and not grad.is_sparse and grad.is_contiguous():
            codec.accumulate(self._views[index].numpy().reshape(-1), grad.numpy().reshape(-1), self._weight)
        else:
            self._views[index].add_(grad.float(), alpha=self._weight)
        self.used[index] = True

    def _add_waiting(self) -> None:
        """Backward goes through the model from its end, so the tensors that wait mostly lie side by side."""
        waiting, layout, self._waiting, self._waiting_size = self._waiting, self._model.layout, {}, 0
        for has_sum in (True, False):
            indices = sorted(index for index in waiting if self.used[index] == has_sum)
            for chunk in chunks(layout, indices, self._model.device):
                parts = [waiting[index][within] for index, within in chunk.parts]
                new = (torch.cat(parts) if parts[1:] else parts[0]).float()
                total = self.sum.read(chunk.span).add_(new, alpha=self._weight) if has_sum else new * self._weight
                self._store(chunk, total)
        self.used[list(waiting)] = True

    def _store(self, chunk: "Chunk", values: Tensor) -> None:
        for (index, within), norm in zip(chunk.parts, torch._foreach_norm(chunk.split(values)), strict=True):
            self._norms[self._model.layout.offsets[index] + within.start] = norm
        self.sum.write(chunk.span, values)


class StepGradient(NamedTuple):
    """The gradient of one inner optimizer step. Its norm stays on the device, so the host need not wait for it."""

    sum: "OffloadedVector"
    mean_scale: float
    norm: Tensor  # of the mean
    used: Flags
    may_overflow: bool = False  # in fp16, where a step with a non-finite gradient must change nothing

    def scale(self, clip_norm: float) -> Tensor:
        """The factor that turns the sum into the clipped mean."""
        if not clip_norm:
            return torch.full_like(self.norm, self.mean_scale)
        return torch.where(self.norm > clip_norm, clip_norm / (self.norm + 1e-6), 1.0) * self.mean_scale

    def found_inf(self) -> Tensor | None:
        """GradScaler's flag, which makes torch's fused optimizers skip the step on the device."""
        return (~self.norm.isfinite()).float() if self.may_overflow and self.norm.device.type != "mps" else None

    def must_skip(self, is_fused: bool) -> bool:
        """Whether the host must skip the step. It waits for a GPU only in fp16, and only if `found_inf` is no use."""
        if is_fused and self.found_inf() is not None:
            return False
        return (self.may_overflow or self.norm.is_cpu) and not self.norm.isfinite()


class StochasticRounder:
    def __init__(self, device: torch.device, seed: int) -> None:
        self.generator = torch.Generator(device).manual_seed(seed)

    def to_bf16(self, values: Tensor) -> Tensor:
        """Round fp32 values. Those that bf16 holds exactly are unchanged, and non-finite ones become infinite."""
        # A GPU's NaN has all bits set, and adding the noise would carry it over into a zero.
        bits = values.nan_to_num(torch.inf, torch.inf, -torch.inf).view(torch.int32)
        draws = torch.empty(-(-bits.numel() // 4), dtype=torch.int64, device=values.device)
        noise = draws.random_(-(2**63), None, generator=self.generator).view(torch.int16)[: bits.numel()]
        bits.add_(noise.view(bits.shape)).add_(2**15).bitwise_right_shift_(16)
        return bits.to(torch.int16).view(torch.bfloat16)


class OffloadedVector:
    """A flat vector that is read and written in fp32 on the device. Copies to and from host memory are only queued."""

    def __init__(self, values: Tensor | HostVector, device: torch.device, rounder: StochasticRounder | None) -> None:
        self.values, self._device, self._rounder = values, device, rounder
        self.is_device_fp32 = values.dtype == torch.float32 and isinstance(values, Tensor)

    @classmethod
    def of(cls, values: Tensor) -> Self:
        return cls(values, values.device, None)

    @classmethod
    def zeros(cls, size: int, device: torch.device, dtype: str, rounder: StochasticRounder, on_host: bool) -> Self:
        if not on_host:
            return cls(torch.zeros(size, dtype=DTYPES[dtype], device=device), device, rounder)
        values = HostVector(size, DTYPES[dtype], device)
        for piece in values.pieces:
            piece.zero_()
        return cls(values, device, rounder)

    def read(self, span: slice) -> Tensor:
        """A view if `is_device_fp32`, and otherwise a copy."""
        if isinstance(self.values, Tensor):
            return self.values[span].float()
        start, stop, _ = span.indices(len(self.values))
        return self.values.read(start, torch.empty(stop - start, dtype=self.values.dtype, device=self._device)).float()

    def write(self, span: slice, values: Tensor) -> None:
        if self._rounder and self.values.dtype == torch.bfloat16:
            values = self._rounder.to_bf16(values)
        if isinstance(self.values, HostVector):
            self.values.write(span.start or 0, values)
        elif not self.is_device_fp32 or values.data_ptr() != self.values[span].data_ptr():
            self.values[span].copy_(values)

    def whole(self, dtype: torch.dtype) -> Tensor:
        """All values, on the device that stores them. This waits for the copies that are under way."""
        return self.values.to(dtype) if isinstance(self.values, Tensor) else self.values.joined(dtype)


class Chunk(NamedTuple):
    """A stretch of the flat vector, and the tensors that it is made of: each one's index, and its part in here."""

    span: slice
    parts: list[tuple[int, slice]]

    def split(self, values: Tensor) -> list[Tensor]:
        return list(values.split_with_sizes([within.stop - within.start for _, within in self.parts]))


def chunks(layout: Layout, tensors: Iterable[int], device: torch.device) -> Iterator[Chunk]:
    """Covers the tensors, which must be in order. A large one is always cut at the same places."""
    limit, start, stop = _chunk_size(device), 0, 0
    parts: list[tuple[int, slice]] = []
    for index in tensors:
        for first in range(0, layout.sizes[index], limit):
            size, at = min(limit, layout.sizes[index] - first), layout.offsets[index] + first
            if parts and (at != stop or at + size - start > limit):
                yield Chunk(slice(start, stop), parts)
                parts = []
            start, stop = start if parts else at, at + size
            parts.append((index, slice(first, first + size)))
    if parts:
        yield Chunk(slice(start, stop), parts)


def _chunk_size(device: torch.device) -> int:
    return _CPU_CHUNK if device.type == "cpu" else _DEVICE_CHUNK


def l2_norm(values: Tensor) -> Tensor:
    # Row by row, since one long fp32 sum of squares loses digits, and would make clipping depend on the thread count.
    end = len(values) // _NORM_ROW * _NORM_ROW
    rows = values[:end].view(-1, _NORM_ROW), values[None, end:]
    norm: Tensor = torch.linalg.vector_norm(torch.cat([torch.linalg.vector_norm(each, dim=1) for each in rows]))
    return norm
