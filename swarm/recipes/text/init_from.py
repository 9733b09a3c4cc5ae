"""What a language model takes from --init-from, and the shape that its flags give it otherwise.

Initial weights are swarm's own, a LoRA adapter, or a Hugging Face Llama or Qwen that is imported as `--model llama`.
They bring their shape, and a flag that contradicts it is refused.
"""

import json
import os
from collections import Counter
from pathlib import Path
from typing import Any

from msgspec.structs import astuple, replace

from swarm.config import (
    LLAMA_ONLY,
    SIZES,
    Config,
    absolute_name,
    head_sizes,
    hf_source,
    model_sizes,
    parse_rope_scaling,
    weights_name,
)
from swarm.errors import UsageError
from swarm.limits import check_nesting
from swarm.options import flag
from swarm.recipes import adapters
from swarm.recipes.task_recipe import InitialWeights, stored_weights
from swarm.recipes.text.hub import CONFIG_FILE, ModelFolder
from swarm.recipes.text.models import llama_config
from swarm.recipes.text.spec import LlamaShape, Lora, Origin, RopeScaling, TextSpec
from swarm.storage import checkpoints
from swarm.sync.serialize import name_of

PRETRAINED_CONTEXT = 512
_FFN_MULTIPLE = 64
_PLAIN_DTYPES = ("float64", "float32", "bfloat16", "float16")


def initial_weights(config: Config) -> InitialWeights:
    if adapter := initial_adapter(config):
        return InitialWeights({}, None, adapter.folder, adapter)
    if folder := _pretrained_folder(config):
        return _import_llama(folder, _imported_spec(folder, config))
    return _own_weights(config.init_from or "", config)


def initial_spec(config: Config) -> tuple[TextSpec | None, Path | None]:
    """The spec and the saved tokenizer that come with the initial weights. This downloads no weights."""
    if folder := _pretrained_folder(config):
        return _imported_spec(folder, config), None
    if not (name := config.init_from or config.resume_from):
        return None, None
    weights = _own_weights(name, config)
    return weights.spec, checkpoints.tokenizer_near(weights.source)


def initial_adapter(config: Config) -> adapters.Adapter | None:
    """What --init-from names, if that is an adapter as peft saves it."""
    if config.init_from is None or (config.model == "llama" and not os.path.exists(config.init_from)):
        return None
    if (adapter := adapters.find(weights_name(config.init_from, config))) is None:
        return None
    if not hf_source(config.model):
        base = adapter.settings.base_model_name_or_path or "NAME_OR_DIR"
        raise UsageError(f"{adapter.source} is an adapter, and needs its base model: give --model hf:{base}")
    trained, given = adapter.lora(), lora_of(config)
    # Several lists of targets can mean the same layers, so those are compared when the tensors are loaded.
    _check_lora(config, replace(trained, targets=given.targets) if given else trained, adapter.source)
    return adapter


def base_revision(adapter: adapters.Adapter, config: Config) -> str | None:
    """The one that the adapter names, unless --model is another than its base, which may only have moved."""
    is_other = adapters.warn_if_other_base(adapter.settings, hf_source(config.model), adapter.source)
    return None if is_other else adapter.settings.revision


def llama_shape(config: Config, parent: TextSpec | None, vocabulary: int) -> LlamaShape | None:
    """The shape of the `parent` weights, or else that of the flags. None for another model than a Llama."""
    if parent and parent.llama:
        _check_shape(config, parent.llama)
        return parent.llama
    if config.model != "llama":
        return None
    (layers, heads, width), (kv_heads, head_size) = model_sizes(config), head_sizes(config)
    return LlamaShape(
        vocabulary=vocabulary,
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        width=width,
        head_size=head_size,
        ffn_width=config.ffn_width or -(-8 * width // (3 * _FFN_MULTIPLE)) * _FFN_MULTIPLE,  # as large as the GPT's
        tied=config.tie_embeddings is not False,
        qkv_bias=bool(config.qkv_bias),
        qk_norm=bool(config.qk_norm),
        rope_theta=config.rope_theta or 10_000.0,
        rope_scaling=RopeScaling(*parse_rope_scaling(config.rope_scaling)) if config.rope_scaling else None,
        zero_init=bool(config.zero_init),
    )


def gpt_sizes(config: Config, parent: TextSpec | None) -> tuple[int, int, int]:
    if parent is None:
        head_sizes(config)  # which refuses heads that do not divide the width
        return model_sizes(config)
    _check_shape(config, parent)
    return parent.layers, parent.heads, parent.width


def contradicting_flag(config: Config, shape: LlamaShape | TextSpec) -> tuple[str, str, str] | None:
    """The first given flag that does not describe this Llama or GPT, with the model's value and the given one."""
    for name in (*SIZES, *(LLAMA_ONLY if isinstance(shape, LlamaShape) else ["context"])):
        given, actual = getattr(config, name), getattr(shape, "tied" if name == "tie_embeddings" else name)
        if name == "rope_scaling":
            given, actual = given and parse_rope_scaling(given), actual and astuple(actual)
        if given is not None and given != actual:
            return flag(name), _shown(actual), _shown(given)
    return None


def lora_of(config: Config) -> Lora | None:
    if config.lora_rank is None:
        return None
    targets = {name for names in config.lora_targets for name in names.split(",")} - {"", "all-linear"}
    return Lora(config.lora_rank, config.lora_alpha or 2.0 * config.lora_rank, tuple(sorted(targets)))


def _pretrained_folder(config: Config) -> ModelFolder | None:
    if config.init_from is None or hf_source(config.model):
        return None
    name = weights_name(config.init_from, config)
    on_hub = hf_source(name)
    if not (on_hub or os.path.exists(os.path.join(name, CONFIG_FILE))):
        return None
    if config.model != "llama":
        raise UsageError(
            f"{on_hub or name} is a Hugging Face model: add --model llama if it is a Llama or a Qwen, "
            f"or give --model hf:{on_hub or name} in place of --init-from"
        )
    return ModelFolder(on_hub or name, bool(on_hub))


def _own_weights(name: str, config: Config) -> InitialWeights:
    path = Path(weights_name(name, config))
    if not os.path.exists(path):
        raise UsageError(f"there are no weights at {path}: no such file or folder")
    weights = stored_weights(path)
    if (spec := weights.spec) and spec.model != absolute_name(config.model):
        way_out = ", or start from what `swarm export` makes of it" if spec.hf else ""
        raise UsageError(f"{name} was trained with --model {spec.model}: give that{way_out}")
    if spec and spec.hf:
        _check_lora(config, spec.hf.lora, name)
        if config.tokenizer is None and spec.tokenizer != spec.model:
            raise UsageError(f"{name} was trained with --tokenizer {spec.tokenizer}: give that")
    return weights


def _imported_spec(folder: ModelFolder, config: Config) -> TextSpec:
    """The spec of a Hugging Face model, as if a run had trained it with the model's own tokenizer."""
    settings, generation = folder.config(), folder.generation()
    check_nesting(settings, f"the config.json of {folder.source}")
    check_nesting(generation, f"the generation_config.json of {folder.source}")
    shape = llama_config.shape_of(settings, folder.source)
    _check_shape(config, shape)
    origin = Origin(json.dumps(settings), json.dumps(generation) if generation else None)
    context = min(PRETRAINED_CONTEXT, llama_config.positions(origin))
    tokenizer, sizes = absolute_name(f"hf:{folder.source}"), (shape.layers, shape.heads, shape.width)
    return TextSpec("llama", *sizes, context, tokenizer, "", shape.vocabulary, llama=shape, origin=origin)


def _import_llama(folder: ModelFolder, spec: TextSpec) -> InitialWeights:
    assert spec.llama and spec.origin
    tensors = folder.tensors()
    tensors = tensors.without({name for name in tensors if name.endswith("rotary_emb.inv_freq")})  # of older releases
    dtypes = {name: name_of(tensor.dtype) for name, tensor in tensors.items()}
    for name, dtype in dtypes.items():
        if dtype not in _PLAIN_DTYPES:
            raise UsageError(f"{folder.source} is quantised ({name} is {dtype}): name the model it was made from")
    # Some sizes are checked before the model is built, because a wrong config could ask for more than memory holds.
    shape, last = spec.llama, f"model.layers.{spec.llama.layers - 1}"
    for name, size in (
        ("model.embed_tokens.weight", (shape.vocabulary, shape.width)),
        (f"{last}.self_attn.q_proj.weight", (shape.heads * shape.head_size, shape.width)),
        (f"{last}.mlp.up_proj.weight", (shape.ffn_width, shape.width)),
    ):
        if (found := tuple(tensors[name].shape) if name in tensors else "missing") != size:
            raise UsageError(f"{folder.source} does not fit its config.json: {name} is {found}, not {size}")
    zeros = llama_config.zero_biases(json.loads(spec.origin.config), spec.llama).keys() & dtypes
    if any(tensors[name].any() for name in zeros):
        raise llama_config.unsupported(folder.source, "its attention's output projections have biases")
    ((usual, _),) = Counter(dtypes.values()).most_common(1)
    origin = replace(spec.origin, dtype=usual, other_dtypes={n: each for n, each in dtypes.items() if each != usual})
    return InitialWeights(tensors.without(zeros), replace(spec, origin=origin), Path(folder.source))


def _check_shape(config: Config, shape: LlamaShape | TextSpec) -> None:
    if found := contradicting_flag(config, shape):
        name, actual, given = found
        raise UsageError(
            f"{name} is {given} here and {actual} for {config.init_from or config.resume_from}, "
            "which brings its own shape: leave it out"
        )


def _check_lora(config: Config, trained: Lora | None, source: str) -> None:
    """Adapters would load without complaint under another alpha, but the model would compute something else."""
    given = lora_of(config)
    if given and trained:
        for name in ("rank", "alpha", "targets"):
            here, there = (getattr(lora, name) for lora in (given, trained))
            if here != there:
                here, there = (" ".join(x or ["all-linear"]) if name == "targets" else _shown(x) for x in (here, there))
                raise UsageError(f"--lora-{name} is {here} here and {there} for {source}: give that, or leave it out")
    elif trained:
        raise UsageError(
            f"{source} was trained with --lora-rank {trained.rank}: give that. "
            "To train all weights, run `swarm export --merge` on its run, and give the folder as --model hf:DIR"
        )
    elif given:
        raise UsageError(
            f"{source} was trained without LoRA: leave --lora-rank out. "
            "To add adapters, run `swarm export` on its run, and give the folder as --model hf:DIR"
        )


def _shown(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return "on" if value else "off"
    return ":".join(map(_shown, value)) if isinstance(value, tuple) else str(value).removesuffix(".0")
