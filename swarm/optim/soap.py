"""One-sided SOAP (Vyas et al., 2024): AdamW in the eigenbasis of the gradient's covariance on a matrix's input side.

Unlike Muon's, its step is nearly linear in the gradient, so the mean of many workers' steps still averages their noise.
The inputs of a wide matrix are cut into blocks, each with its own basis, which bounds the memory and the time.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

REFRESH_EVERY = 40  # steps between two eigendecompositions of a block
_MAX_BLOCK, _MIN_BLOCK = 1024, 32
_COVARIANCE_EVERY = 4
# A new optimizer knows nothing of the covariance, so at first it updates that in every step, and the bases more often.
_EARLY_STEPS, _EARLY_REFRESH_EVERY, _FIRST_REFRESH = 24, 10, 4


def block_sizes(shape: Sequence[int], input_axis: int) -> list[int]:
    """At most twice the number of outputs, so that a thin matrix, such as LoRA's, has no state far beyond its size."""
    inputs, outputs = shape[input_axis], shape[1 - input_axis]
    count = math.ceil(inputs / min(_MAX_BLOCK, max(_MIN_BLOCK, 2 * outputs)))
    return [(inputs + index) // count for index in range(count)]


def preconditioner_floats(shape: Sequence[int], input_axis: int) -> int:
    """What SOAP keeps of a matrix beyond AdamW's two moments: each block's covariance and basis."""
    return sum(2 * size**2 for size in block_sizes(shape, input_axis))


class Soap(torch.optim.Optimizer):
    """Each group has an `input_axis`: 1 for nn.Linear's weights, and 0 for transposed ones."""

    def __init__(
        self, groups: Iterable[dict[str, Any]], lr: float, betas: tuple[float, float], eps: float, weight_decay: float
    ) -> None:
        super().__init__(groups, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})
        # Blocks are numbered over all matrices, and take turns to refresh, so that no step has to do them all.
        self._first_block: dict[Tensor, int] = {}
        blocks = 0
        for group in self.param_groups:
            for matrix in group["params"]:
                self._first_block[matrix] = blocks
                blocks += len(block_sizes(matrix.shape, group["input_axis"]))

    def allocate_state(self) -> None:
        """For all matrices, ahead of their first step."""
        for group in self.param_groups:
            for matrix in (each for each in group["params"] if each.numel()):
                self._state_of(matrix, group["input_axis"])

    def _state_of(self, matrix: Tensor, axis: int) -> dict[str, Any]:
        state: dict[str, Any] = self.state[matrix]
        if not state:
            blocks = matrix.detach().movedim(axis, 1).split_with_sizes(block_sizes(matrix.shape, axis), 1)
            state.update(step=0, blocks=[_new_block(each) for each in blocks])
        return state

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for matrix in group["params"]:
                if matrix.grad is not None and matrix.numel():  # under FSDP, a rank may have no rows
                    self._step_matrix(matrix, matrix.grad, group)

    def _step_matrix(self, matrix: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        axis, lr, (beta1, beta2) = group["input_axis"], group["lr"], group["betas"]
        sizes, state = block_sizes(matrix.shape, axis), self._state_of(matrix, axis)
        weights, gradient = (each.movedim(axis, 1).split_with_sizes(sizes, 1) for each in (matrix, gradient))  # type: ignore[assignment]
        step = state["step"] = state["step"] + 1
        is_early = step <= _EARLY_STEPS
        refresh_every = _EARLY_REFRESH_EVERY if is_early else REFRESH_EVERY
        covariance_every = 1 if is_early else _COVARIANCE_EVERY
        second_correction = math.sqrt(1 - beta2**step)
        step_size = lr * second_correction / (1 - beta1**step)

        for index, (block, own_weights, grad) in enumerate(zip(state["blocks"], weights, gradient, strict=True)):
            turn = step + self._first_block[matrix] + index
            if turn % covariance_every == 0:
                kept = beta2**covariance_every
                block["covariance"].addmm_(grad.T, grad, beta=kept, alpha=1 - kept)
            if turn % refresh_every == 0 and step >= _FIRST_REFRESH:
                refresh_basis(block)
            rotated = grad @ block["basis"]
            block["exp_avg"].lerp_(rotated, 1 - beta1)
            block["exp_avg_sq"].mul_(beta2).addcmul_(rotated, rotated, value=1 - beta2)
            denominator = torch.sqrt(block["exp_avg_sq"], out=rotated).add_(group["eps"] * second_correction)
            direction = torch.div(block["exp_avg"], denominator, out=denominator)
            own_weights.addmm_(direction, block["basis"].T, beta=1 - lr * group["weight_decay"], alpha=-step_size)


def _new_block(weights: Tensor) -> dict[str, Tensor]:
    """With the identity as its basis, a block takes AdamW's steps. Both moments are kept in the basis."""
    inputs = weights.shape[1]
    return {
        "exp_avg": weights.new_zeros(weights.shape),
        "exp_avg_sq": weights.new_zeros(weights.shape),
        "covariance": weights.new_zeros(inputs, inputs),
        "basis": torch.eye(inputs, dtype=weights.dtype, device=weights.device),
    }


def refresh_basis(block: dict[str, Tensor]) -> None:
    """Take the covariance's eigenvectors as the basis, and carry both moments over to it."""
    covariance = block["covariance"]
    scaled = covariance / covariance.diagonal().max().clamp(min=torch.finfo(covariance.dtype).tiny)
    scaled.diagonal().add_(1e-6)  # LAPACK may not converge on a matrix that is mostly zeros
    try:
        basis = torch.linalg.eigh(scaled.cpu() if scaled.is_mps else scaled).eigenvectors  # MPS has no eigh
    except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
        return  # any orthonormal basis is sound. After a non-finite gradient, the trainer drops the whole lease
    basis = basis.to(covariance.device).contiguous()
    change = block["basis"].T @ basis
    block.update(basis=basis, exp_avg=block["exp_avg"] @ change, exp_avg_sq=block["exp_avg_sq"] @ change.square())
