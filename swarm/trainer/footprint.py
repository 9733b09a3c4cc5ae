"""The memory that a worker takes for a language model, worked out from the model's shapes and the worker's options.

The model is built on the meta device, so nothing is allocated. Weights and the optimizer's state are counted exactly.
Activations are counted as a Llama's blocks have them, which most current models' resemble.
"""

import math
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import nn

from swarm import host
from swarm.errors import UsageError
from swarm.monitor.formatting import size
from swarm.options import Options
from swarm.recipes import frozen_layers, packed
from swarm.recipes.text import language_model
from swarm.recipes.text.models import hf
from swarm.recipes.text.spec import TextSpec
from swarm.trainer import hardware, precision
from swarm.trainer.blocks import blocks_of

_LOGIT_BYTES = 12  # in the backward pass: the log-probabilities, their gradient and that of the logits, all in fp32
_BLOCK_BACKWARD = 0.5  # the temporaries of a block's backward pass, over what its forward pass saves


class Shapes(NamedTuple):
    """Numbers of values."""

    trained: int
    trained_matrices: int
    largest_trained: int
    frozen: dict[str, int]  # by the roles of `frozen_layers`
    largest_frozen_matrix: int
    layers: int
    width: int
    vocabulary: int
    # For one token in one block:
    outputs: int  # of the linear layers, but for the two that are added to the residual stream
    trained_inputs: int  # of the linear layers that are trained or adapted
    ffn_width: int
    grouped: int  # what the keys and values lack of the queries' width
    has_trained_norms: bool


class Footprint(NamedTuple):
    """In bytes. On a CPU, the worker takes the sum of the two kinds."""

    device: float  # without activations
    host: float
    device_per_token: float
    host_per_token: float

    def on_device(self, tokens: float) -> float:
        return self.device + tokens * self.device_per_token

    def on_host(self, tokens: float) -> float:
        return self.host + tokens * self.host_per_token


def shapes(spec: TextSpec, module: nn.Module) -> Shapes:
    """`module` comes from `language_model.on_meta_device`."""
    trained = [each for each in module.parameters() if each.requires_grad]
    tensors = {id(each.built): each for each in frozen_layers.frozen_tensors(module, is_language_model=True).values()}
    frozen = {
        role: [t.built.numel() for t in tensors.values() if t.role == role] for role in ("matrix", "table", "other")
    }
    if spec.hf and spec.hf.quantized:  # the layers that its publisher spared stay in 16 bits, as tables do
        spared = [each.built.numel() for each in tensors.values() if _is_among(each, spec.hf.unquantized_layers)]
        frozen["table"] += spared
        frozen["matrix"] = list((Counter(frozen["matrix"]) - Counter(spared)).elements())
    embeddings = (each.weight.shape for each in module.modules() if isinstance(each, nn.Embedding))
    (vocabulary, width), blocks = next(embeddings), list(blocks_of(module)) or [module]
    layers = _linear_layers(blocks[-1])
    config: Any = module.config.get_text_config() if spec.hf else None  # type: ignore[operator, union-attr]
    heads = getattr(config, "num_attention_heads", spec.heads)
    kv_heads = getattr(config, "num_key_value_heads", None) or (spec.llama.kv_heads if spec.llama else heads)
    experts = [each for each in tensors.values() if each.role == "matrix" and each.built.dim() == 3]
    expert_width = min(min(each.built.shape[1:]) for each in experts) if experts else 0
    routed = expert_width * (getattr(config, "num_experts_per_tok", None) or 2)
    return Shapes(
        trained=sum(each.numel() for each in trained),
        trained_matrices=sum(each.numel() for each in trained if each.dim() > 1),
        largest_trained=max(each.numel() for each in trained),
        frozen={role: sum(sizes) for role, sizes in frozen.items()},
        largest_frozen_matrix=max(frozen["matrix"], default=0),
        layers=len(blocks),
        width=width,
        vocabulary=vocabulary,
        outputs=max(0, sum(outputs for _, outputs, _ in layers) - 2 * width) + 2 * routed,
        trained_inputs=sum(inputs for inputs, _, is_trained in layers if is_trained),
        ffn_width=routed or max((inputs for inputs, _, _ in layers), default=width),
        grouped=2 * (width - width * kv_heads // heads),
        has_trained_norms=any(each.dim() == 1 for each in trained),
    )


def footprint(spec: TextSpec, shape: Shapes, options: Options, mode: str, is_gpu: bool) -> Footprint:
    """`options` have their precision resolved."""
    value = 2 if options.precision in precision.AUTOCAST_DTYPES else 4  # the bytes of an activation
    matrices, others = frozen_bytes(spec, shape, options)
    moments = sum(2 if dtype == "bf16" else 4 for dtype in (options.moment1_dtype, options.moment2_dtype))
    parts = {  # by their names in --offload
        "gradients": shape.trained * (2 if options.gradient_dtype == "bf16" else 4),
        "optimizer" if mode == "delta" else "residuals": shape.trained * (moments if mode == "delta" else 4),
        "frozen": matrices,
    }
    on_host = 4 * shape.trained + sum(count for name, count in parts.items() if name in options.offload)
    on_device = 4 * shape.trained + others + sum(count for name, count in parts.items() if name not in options.offload)
    on_device += 4 * shape.trained * (is_gpu and "replica" not in options.offload) + 4 * shape.largest_trained

    recomputes = "block" in options.recompute or "residuals" in options.offload
    is_packed = spec.external_base or options.quantize != "none"
    cast: float = shape.trained_matrices + shape.frozen["matrix"] * (options.precision == "fp16" and not is_packed)
    cast = cast / shape.layers + shape.vocabulary * shape.width * shape.has_trained_norms if recomputes else cast
    on_device += 2 * cast * (value == 2) + value * shape.largest_frozen_matrix * bool(is_packed)

    norms = 2 * 4 * shape.width * (1 + shape.has_trained_norms)
    # In fp32, the layers that read one tensor share it. Under autocast, each saves its own 16-bit copy.
    inputs = shape.trained_inputs if value == 2 else min(shape.trained_inputs, 2 * shape.width + shape.ffn_width)
    block = norms + value * (shape.outputs + shape.grouped * is_gpu + shape.width + shape.ffn_width + inputs)
    head, stream = _LOGIT_BYTES * shape.vocabulary / options.head_chunks, 4 * shape.width * shape.layers
    if not recomputes:
        return Footprint(on_device, on_host, shape.layers * block + max(head, _BLOCK_BACKWARD * block), 0)
    peak = max(head, (1 + _BLOCK_BACKWARD) * block)
    if "residuals" in options.offload:
        return Footprint(on_device, on_host, peak, stream)
    return Footprint(on_device, on_host, peak + stream, 0)


def frozen_bytes(spec: TextSpec, shape: Shapes, options: Options) -> tuple[float, float]:
    """Of the matrices, which can be quantized and offloaded, and of the other frozen tensors."""
    stored = 2 if spec.hf and hf.is_saved_in_16_bits(spec.hf) else 4
    published = spec.hf.quantized if spec.hf and spec.external_base else None
    if quantize := published or (options.quantize != "none" and options.quantize):
        matrix, table = packed.BYTES[quantize], stored
    elif spec.external_base:
        matrix = table = stored
    else:
        matrix, table = 2 if options.precision in ("bf16", "fp8") else 4, 4
    return matrix * shape.frozen["matrix"], table * shape.frozen["table"] + 4 * shape.frozen["other"]


def check_base_fits(
    spec: TextSpec, options: Options, device: torch.device, other_way: str = "--offload frozen"
) -> None:
    """By its weights alone, so that nothing is refused that would have run. `other_way` spares a GPU."""
    matrices, others = frozen_bytes(spec, shapes(spec, language_model.on_meta_device(spec)), options)
    can_shrink = options.quantize != "nf4" and options.parallel != "fsdp" and not (spec.hf and spec.hf.quantized)
    is_on_gpu, is_offloaded = (
        hardware.has_own_memory(device) and options.parallel != "fsdp",
        "frozen" in options.offload,
    )
    on_host = matrices * is_offloaded if is_on_gpu else matrices + others
    host.require_memory("the base model", "give --quantize nf4" if can_shrink else "use a larger machine", on_host)
    free = hardware.free_memory(device) + torch.cuda.memory_reserved(device) if is_on_gpu else math.inf
    if (needed := matrices + others - on_host) > free:
        ways_out = " or ".join(["--quantize nf4"] * can_shrink + [other_way] * (not is_offloaded)) or "it a larger GPU"
        raise UsageError(f"the base model takes {size(needed)}, and {device} has {size(free)} free: give {ways_out}")


def _is_among(tensor: frozen_layers.FrozenTensor, layers: tuple[str, ...]) -> bool:
    return tensor.role == "matrix" and any(f".{name}." in f".{tensor.places[0][0]}." for name in layers)


def _linear_layers(block: nn.Module) -> list[tuple[int, int, bool]]:
    """Each one's inputs and outputs, and whether it is trained or adapted."""
    found = []
    for name, layer in block.named_modules():
        if frozen_layers.is_linear(layer) and "lora_" not in name:
            weight = layer.get_parameter("weight")
            outputs, inputs = weight.shape[::-1] if frozen_layers.has_transposed_weight(layer) else weight.shape
            found.append((inputs, outputs, weight.requires_grad or name.endswith("base_layer")))
    return found
