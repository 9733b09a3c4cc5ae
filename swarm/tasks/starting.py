"""What a new run takes from --init-from: weights, and the description of the model that they belong to."""

import json
import os
from collections import Counter
from pathlib import Path

from msgspec.structs import replace

from swarm.bus.recipe import LlamaShape, Origin, TextRecipe
from swarm.checkpoint import casts, store
from swarm.checkpoint.newest import Weights, read_weights
from swarm.checkpoint.published import CONFIG_FILE, Published, Shards
from swarm.config import Config, absolute_name, hf_source, weights_name
from swarm.errors import UsageError
from swarm.limits import check_nesting
from swarm.models import llama_config
from swarm.tasks import shaping
from swarm.weights.dtypes import name_of
from swarm.weights.flat import FlatModel

PRETRAINED_CONTEXT = 512
_PLAIN_DTYPES = ("float64", "float32", "bfloat16", "float16")


def described(config: Config) -> tuple[TextRecipe | None, Path | None]:
    """The recipe and the tokenizer's copy that come with a built-in model's first weights, which are not downloaded."""
    if published := _published(config):
        return _recipe(published, config), None
    if not (name := config.init_from or config.resume_from):
        return None, None
    if hf_source(config.model):
        if config.init_from:
            _own_weights(name, config)  # so that a dry run refuses what the run would
        return None, None
    weights = _own_weights(name, config)
    return weights.recipe, store.tokenizer_near(weights.source)


def initial_weights(config: Config, is_text: bool) -> Weights:
    if is_text and (published := _published(config)):
        return _imported(published, _recipe(published, config))
    name = config.init_from or ""
    return _own_weights(name, config) if is_text else read_weights(Path(weights_name(name, config)))


def load(model: FlatModel, weights: Weights, allow_lossy_cast: bool) -> None:
    state = model.state()
    for name in () if allow_lossy_cast else (name for name in model.aliases if name in weights.tensors):
        tensor, dtype = weights.tensors[name], state[model.aliases[name]].dtype
        if not casts.is_exact(tensor, dtype):
            raise UsageError(
                f"{name} of {weights.source} has {name_of(tensor.dtype)} values that {name_of(dtype)} "
                "cannot hold: give --allow-lossy-cast to round them"
            )
    model.load(weights.tensors, weights.source)
    for name in (name for name in model.trained if allow_lossy_cast and not state[name].isfinite().all()):
        raise UsageError(f"{name} of {weights.source} has values that are too large for float32")


def _published(config: Config) -> Published | None:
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
    return Published(on_hub or name, bool(on_hub))


def _own_weights(name: str, config: Config) -> Weights:
    path = Path(weights_name(name, config))
    if not os.path.exists(path):
        raise UsageError(f"there are no weights at {path}: no such file or folder")
    weights = read_weights(path)
    if (recipe := weights.recipe) and recipe.model != absolute_name(config.model):
        way_out = ", or start from what `swarm export` makes of it" if recipe.hf else ""
        raise UsageError(f"{name} was trained with --model {recipe.model}: give that{way_out}")
    if recipe and recipe.hf:
        shaping.check_lora_agrees(config, recipe.hf.lora, name)
        if config.tokenizer is None and recipe.tokenizer != recipe.model:
            raise UsageError(f"{name} was trained with --tokenizer {recipe.tokenizer}: give that")
    return weights


def _recipe(published: Published, config: Config) -> TextRecipe:
    """As if a run had trained it, with its own tokenizer."""
    settings, generation = published.config(), published.generation()
    check_nesting(settings, f"the config.json of {published.source}")
    check_nesting(generation, f"the generation_config.json of {published.source}")
    shape = llama_config.shape_of(settings, published.source)
    shaping.check_agrees(config, shape)
    origin = Origin(json.dumps(settings), json.dumps(generation) if generation else None)
    context = min(PRETRAINED_CONTEXT, llama_config.positions(origin))
    tokenizer, sizes = absolute_name(f"hf:{published.source}"), (shape.layers, shape.heads, shape.width)
    return TextRecipe("llama", *sizes, context, tokenizer, "", shape.vocabulary, llama=shape, origin=origin)


def _imported(published: Published, recipe: TextRecipe) -> Weights:
    assert recipe.llama and recipe.origin
    tensors = published.tensors()
    tensors = tensors.without({name for name in tensors if name.endswith("rotary_emb.inv_freq")})  # of older releases
    dtypes = {name: name_of(tensor.dtype) for name, tensor in tensors.items()}
    for name in (name for name, dtype in dtypes.items() if dtype not in _PLAIN_DTYPES):
        raise UsageError(f"{published.source} is quantised ({name} is {dtypes[name]}): name the model it was made from")
    _check_size(tensors, recipe.llama, published.source)
    spare = llama_config.spare_biases(json.loads(recipe.origin.config), recipe.llama).keys() & dtypes
    if any(tensors[name].any() for name in spare):
        raise llama_config.unfit(published.source, "its attention's output projections have biases")
    ((usual, _),) = Counter(dtypes.values()).most_common(1)
    origin = replace(recipe.origin, dtype=usual, other_dtypes={n: each for n, each in dtypes.items() if each != usual})
    return Weights(tensors.without(spare), replace(recipe, origin=origin), Path(published.source))


def _check_size(tensors: Shards, shape: LlamaShape, source: str) -> None:
    """Before the model is built: a wrong config could ask for one that no memory holds."""
    last = f"model.layers.{shape.layers - 1}"
    for name, rows in (
        ("model.embed_tokens.weight", shape.vocabulary),
        (f"{last}.self_attn.q_proj.weight", shape.heads * shape.head_size),
        (f"{last}.mlp.up_proj.weight", shape.ffn_width),
    ):
        if (found := tuple(tensors[name].shape) if name in tensors else "missing") != (rows, shape.width):
            raise UsageError(f"{source} does not fit its config.json: {name} is {found}, not {(rows, shape.width)}")
