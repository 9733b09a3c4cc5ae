"""`--precision fp8`: the linear layers of a model's blocks multiply in 8 bits, through torchao's float8 tensors.

This is torchao's tensorwise recipe: each operand is scaled by its largest magnitude, and is e4m3, or e5m2 if it is a
gradient. torchao's own layer would quantise its weight twice in every pass, and compute a gradient for a frozen one.
Here a weight is quantised once a step, and backward keeps the 8-bit input. Tensors keep their names.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchao.float8 import Float8LinearConfig, Float8TrainingTensor, GemmInputRole, LinearMMConfig, ScaledMMConfig
from torchao.float8.float8_scaling_utils import hp_tensor_to_float8_dynamic

from swarm.trainer.blocks import blocks_of

log = logging.getLogger(__name__)

_MULTIPLE = 16  # that a GPU's kernels need of both sides of a weight
_CASTS = Float8LinearConfig()  # for its dtypes, which differ on some of AMD's GPUs
_DTYPES = {
    GemmInputRole.INPUT: _CASTS.cast_config_input.target_dtype,
    GemmInputRole.WEIGHT: _CASTS.cast_config_weight.target_dtype,
    GemmInputRole.GRAD_OUTPUT: _CASTS.cast_config_grad_output.target_dtype,
}


class _Quantised(NamedTuple):
    """Plain tensors, since hooks on saved tensors, such as those that measure memory, cannot read torchao's."""

    values: Tensor
    scale: Tensor


class Float8Layers:
    """Under FSDP a rank must not hold every weight, so `keeps_weights` is false, and each pass quantises them anew."""

    def __init__(self, module: nn.Module, device: torch.device, keeps_weights: bool) -> None:
        product = partial(ScaledMMConfig, emulate=device.type == "cpu", pad_inner_dim=True)  # for any number of tokens
        self._shared = _Shared(LinearMMConfig(product(use_fast_accum=True), product(), product()))
        self._layers = _suitable_layers(module)
        self._keeps_weights, self._is_stale = keeps_weights, True
        for layer in self._layers:
            layer.__class__, vars(layer)["float8"] = _Float8Linear, self._shared
        if not self._layers:
            log.warning("computing in bf16: fp8 needs nn.Linear layers whose sizes are multiples of %d", _MULTIPLE)

    def note_new_weights(self) -> None:
        self._is_stale = True

    @torch.no_grad()
    def quantise_weights(self) -> None:
        """If they are new. In place, since a CUDA graph reads them at their first address."""
        for layer in self._layers if self._keeps_weights and self._is_stale else ():
            fresh = _quantise(layer.weight, GemmInputRole.WEIGHT, self._shared.config)
            for kept, new in zip(vars(layer).setdefault("float8_weight", fresh), fresh, strict=True):
                kept.copy_(new)
        self._is_stale = False

    @contextmanager
    def around_pass(self) -> Iterator[None]:
        """Outside a pass, the quantised weights may be out of date, and the layers are plain ones."""
        self._shared.is_in_pass = True
        try:
            yield
        finally:
            self._shared.is_in_pass = False


@dataclass
class _Shared:
    config: Any
    is_in_pass: bool = False

    def __deepcopy__(self, memo: object) -> "_Shared":
        """Nobody quantises the weights of a copy of the model, such as a teacher, so it is never in a pass."""
        return _Shared(self.config)


class _Float8Linear(nn.Linear):
    """A layer is given this class. With a `forward` of its own in each layer, every block would be compiled again."""

    float8: _Shared
    float8_weight: _Quantised | None = None

    def forward(self, input: Tensor) -> Tensor:
        # A model may turn autocast off where it needs fp32. An expert that got no token has no largest magnitude.
        if not (self.float8.is_in_pass and torch.is_autocast_enabled(input.device.type) and input.numel()):
            return super().forward(input)
        config, rows = self.float8.config, input.to(torch.bfloat16).reshape(-1, self.in_features)
        weight = self.float8_weight or _quantise(self.weight.detach(), GemmInputRole.WEIGHT, config)
        outputs: Tensor = _Product.apply(rows, self.weight, *weight, config)  # type: ignore[no-untyped-call]
        outputs = outputs.view(*input.shape[:-1], self.out_features)
        return outputs if self.bias is None else outputs + self.bias.to(outputs.dtype)


class _Product(torch.autograd.Function):
    """`inputs @ weight.T`, of which `values` and `scale` are the quantised weight."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, values: Tensor, scale: Tensor, config: Any) -> Tensor:
        quantised, ctx.config = _quantise(inputs, GemmInputRole.INPUT, config), config
        ctx.save_for_backward(values, scale, *(quantised if ctx.needs_input_grad[1] else ()))
        return _wrap(quantised, GemmInputRole.INPUT, config).mm(
            _wrap((values, scale), GemmInputRole.WEIGHT, config).t()
        )

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        saved, config, role = ctx.saved_tensors, ctx.config, GemmInputRole.GRAD_OUTPUT
        gradient = _wrap(_quantise(gradients[0].contiguous(), role, config), role, config)
        of_inputs = gradient.mm(_wrap(saved[:2], GemmInputRole.WEIGHT, config)) if ctx.needs_input_grad[0] else None
        of_weight = gradient.t().mm(_wrap(saved[2:], GemmInputRole.INPUT, config)) if ctx.needs_input_grad[1] else None
        return of_inputs, of_weight, None, None, None


def _quantise(tensor: Tensor, role: Any, config: Any) -> _Quantised:
    made = hp_tensor_to_float8_dynamic(tensor, _DTYPES[role], config, gemm_input_role=role)
    return _Quantised(made._data, made._scale)


def _wrap(quantised: tuple[Tensor, ...], role: Any, config: Any) -> Tensor:
    """A tensor whose matrix products are in fp8, with results in bf16."""
    wrapped: Tensor = Float8TrainingTensor(*quantised, torch.bfloat16, config, role)
    return wrapped


def _suitable_layers(module: nn.Module) -> list[nn.Linear]:
    """The head is not in a block, and is the most sensitive layer. LoRA's matrices are too thin to gain anything."""
    named = (each for block in list(blocks_of(module)) or [module] for each in block.named_modules())
    found = [layer for name, layer in named if type(layer) is nn.Linear and "lora_" not in name]
    return [
        layer
        for layer in dict.fromkeys(found)
        if isinstance(layer.weight, nn.Parameter) and not any(size % _MULTIPLE for size in layer.weight.shape)
    ]
