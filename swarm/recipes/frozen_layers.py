"""Puts frozen weights into a model one tensor at a time, packed, so that the model never exists in fp32.

A tensor's role decides how it is held:
- A *matrix* is a linear layer's weight, or a mixture's fused experts. It is quantized, or else kept in its file's
  dtype, and may be offloaded.
- A *table* is a language model's embedding or output head. It is kept in its file's dtype, which is usually 16 bits.
- Any *other*, such as a norm's weight or a buffer, is in the dtype that the model was built with.

A packed tensor is no longer a parameter, so it is not in the model's `state_dict`.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from swarm.recipes import packed
from swarm.recipes.forward import recomputed
from swarm.recipes.packed import PackedTensor
from swarm.sync.flat import CPU, plain_name

_LINEAR_IN_TRANSFORMERS = ("FalconLinear", "Conv1D")
_FEW_TOKENS = 256


class Storage(NamedTuple):
    device: torch.device = CPU
    quantize: str = "none"
    offload: bool = False
    plain: torch.dtype | None = None  # if set, nothing is packed, and the linear layers' weights are in this dtype


class FrozenTensor(NamedTuple):
    built: Tensor  # for its shape and dtype
    role: Literal["matrix", "table", "other"]
    places: list[tuple[str, nn.Module, str]]  # a layer's path, the layer and its attribute; several if it is tied


def frozen_tensors(module: nn.Module, is_language_model: bool) -> dict[str, FrozenTensor]:
    """By each of their names. A Task's own code may use any tensor directly, so only its linear layers are packed."""
    state = module.state_dict(keep_vars=True)
    in_head = _head_layers(module)
    names: dict[int, list[str]] = {}
    for name, tensor in state.items():
        if not tensor.requires_grad:
            names.setdefault(id(tensor), []).append(name)
    found: dict[str, FrozenTensor] = {}
    for tied in names.values():
        paths = (name.rpartition(".") for name in tied)
        places = [(path, module.get_submodule(path), attribute) for path, _, attribute in paths]
        tensor, layers = state[tied[0]], {layer for _, layer, _ in places}
        are_weights = tensor.is_floating_point() and all(attribute == "weight" for *_, attribute in places)
        role: Literal["matrix", "table", "other"] = "other"
        if are_weights and all(map(is_linear, layers)) and not layers & in_head:
            role = "matrix"
        elif is_language_model and are_weights and all(is_linear(x) or isinstance(x, nn.Embedding) for x in layers):
            role = "table"
        elif is_language_model and tensor.dim() == 3 and type(places[0][1]).__name__.endswith("Experts"):
            role = "matrix"
        found |= dict.fromkeys(map(plain_name, tied), FrozenTensor(tensor, role, places))
    return found


@torch.no_grad()
def load(
    module: nn.Module, tensors: Iterable[tuple[str, Tensor | PackedTensor]], storage: Storage, is_language_model: bool
) -> None:
    """The module takes the tensors over. A packed one is a linear layer's weight, with a row for each output."""
    frozen = frozen_tensors(module, is_language_model)
    for name, value in tensors:
        built, role, places = frozen[name]
        is_transposed = role != "other" and has_transposed_weight(places[0][1])
        if role == "other" or storage.plain:
            dtype = storage.plain if storage.plain and role == "matrix" and built.dim() == 2 else built.dtype
            if isinstance(value, PackedTensor):
                value = value.unpack(dtype).t() if is_transposed else value.unpack(dtype)
            _set(places, built, value.to(storage.device, dtype).contiguous())
            continue
        if isinstance(value, PackedTensor):
            value.move_to(storage.device)
        else:
            value = (value.t() if is_transposed else value).to(storage.device).contiguous()
            _set([place for place in places if isinstance(place[1], nn.Embedding)], built, value)
            value = packed.pack(value, storage.quantize if role == "matrix" else "none")
        if storage.offload and role == "matrix":
            value.offload()
        for path, layer, attribute in places:
            if isinstance(layer, nn.Embedding):
                layer.register_forward_hook(_in_fp32)
            elif is_linear(layer):
                PackedLinear.replace(layer, value)
            else:
                _pack_experts(module, path, attribute, value)
    for layer in module.modules():  # such as RoPE's frequencies, which are computed and not stored
        for name, buffer in layer.named_buffers(recurse=False):
            setattr(layer, name, buffer.to(storage.device))


def offload(module: nn.Module) -> None:
    for tensor in packed_matrices(module):
        tensor.offload()


def packed_matrices(module: nn.Module) -> Iterator[PackedTensor]:
    """Without the output head, which may share its values with the embedding."""
    in_head = _head_layers(module)
    for layer in module.modules():
        if isinstance(layer, PackedLinear) and layer not in in_head:
            yield layer.packed
        yield from vars(layer).get("packed_experts", {}).values()


def share(module: nn.Module, copy: nn.Module) -> None:
    """Gives a newly built copy of the module the same packed weights."""
    for name, layer in module.named_modules():
        if isinstance(layer, PackedLinear):
            PackedLinear.replace(copy.get_submodule(name), layer.packed)


class PackedLinear(nn.Linear):
    """A layer is given this class, so it keeps its name, its hooks and the adapter around it."""

    packed: PackedTensor
    _is_transposed: bool

    @classmethod
    def replace(cls, layer: Any, weight: PackedTensor) -> None:
        layer._parameters.pop("weight", None)  # a layer that is used in two places comes twice
        layer._is_transposed = getattr(layer, "_is_transposed", has_transposed_weight(layer))
        layer.packed, (layer.out_features, layer.in_features), layer.__class__ = weight, weight.shape, cls

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """For a model that reads the weight itself, as Mamba does."""
        unpacked = self.packed.unpack(torch.float32)
        return unpacked.t() if self._is_transposed else unpacked

    def forward(self, input: Tensor) -> Tensor:
        if torch.is_autocast_enabled(input.device.type):
            input = input.to(torch.get_autocast_dtype(input.device.type))
        outputs: Tensor = _Product.apply(input, self.packed)  # type: ignore[no-untyped-call]
        return outputs if self.bias is None else outputs + self.bias.to(outputs.dtype)


class _Product(torch.autograd.Function):
    """`inputs @ weight.T`. Backward unpacks the weight again, where autograd would have kept it unpacked."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: PackedTensor) -> Tensor:
        ctx.weight, (rows, columns), done = weight, weight.shape, 0
        flat, outputs = inputs.reshape(-1, columns), inputs.new_empty(*inputs.shape[:-1], rows)
        for block in weight.row_blocks(inputs.dtype, _block_size(flat)):
            torch.mm(flat, block.t(), out=outputs.view(-1, rows)[:, done : done + len(block)])
            done += len(block)
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        (rows, columns), gradient = ctx.weight.shape, gradients[0]
        flat = gradient.reshape(-1, rows)
        blocks = ctx.weight.row_blocks(flat.dtype, _block_size(flat))
        done = len(block := next(blocks))
        total = flat[:, :done] @ block
        for block in blocks:  # summed in fp32
            part, done = flat[:, done : done + len(block)], done + len(block)
            total = total.float().add_(part @ block) if block.itemsize < 4 else total.addmm_(part, block)
        return total.view(*gradient.shape[:-1], columns), None


def _block_size(tokens: Tensor) -> int:
    """The values to unpack at a time. For few tokens, paging in a large block takes a CPU as long as the product."""
    return 2**26 if not tokens.is_cpu else 2**17 if len(tokens) <= _FEW_TOKENS else 2**22


def _pack_experts(module: nn.Module, path: str, attribute: str, value: PackedTensor) -> None:
    """Their forward indexes the parameters itself, and peft's adapters replace them, so they exist during each call."""
    experts = module.get_submodule(path)
    del experts._parameters[attribute]
    if "packed_experts" not in vars(experts):
        while path.endswith(".base_layer"):
            path = path.removesuffix(".base_layer")
        outermost = module.get_submodule(path)
        outermost.forward = partial(_with_unpacked_experts, experts, outermost.forward)
    vars(experts).setdefault("packed_experts", {})[attribute] = value


def _with_unpacked_experts(experts: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    tensors: dict[str, PackedTensor] = vars(experts)["packed_experts"]

    def run(*given: Any) -> Any:
        for attribute, tensor in tensors.items():
            experts.register_parameter(attribute, nn.Parameter(tensor.unpack(torch.float32), requires_grad=False))
        try:
            return forward(*given, **kwargs)
        finally:
            for attribute in tensors:
                delattr(experts, attribute)

    return recomputed(run, *args)


def _set(places: list[tuple[str, nn.Module, str]], built: Tensor, value: Tensor) -> None:
    tensor = nn.Parameter(value, requires_grad=False) if isinstance(built, nn.Parameter) else value
    for _, layer, attribute in places:
        setattr(layer, attribute, tensor)


def is_linear(layer: nn.Module) -> bool:
    """Not a subclass, whose forward may do anything."""
    kind = type(layer)
    is_of_transformers = kind.__module__.startswith("transformers.") and kind.__name__ in _LINEAR_IN_TRANSFORMERS
    return (kind is nn.Linear or is_of_transformers) and "forward" not in vars(layer)


def has_transposed_weight(layer: nn.Module) -> bool:
    """transformers' Conv1D has a column for each output, where nn.Linear has a row."""
    return type(layer).__name__ == "Conv1D"


def output_head(module: nn.Module) -> nn.Module | None:
    """Of a language model from transformers."""
    head = getattr(module, "get_output_embeddings", lambda: None)()
    return head if isinstance(head, nn.Module) else None


def _head_layers(module: nn.Module) -> set[nn.Module]:
    return set() if (head := output_head(module)) is None else set(head.modules())


def _in_fp32(layer: nn.Module, inputs: object, output: Tensor) -> Tensor:
    return output.float()
