"""How many parameters a model has, found without the memory that building it would take."""

from typing import NamedTuple

from swarm.bus.recipe import LlamaShape, TextRecipe
from swarm.errors import UsageError
from swarm.limits import MAX_PARAMETERS
from swarm.models import hf


class ModelSize(NamedTuple):
    """In parameters. Tied ones count once."""

    trained: int
    frozen: int = 0


def model_size(recipe: TextRecipe) -> ModelSize:
    """Refuses a model that is past the limit."""
    if recipe.hf:
        size = ModelSize(*hf.count_parameters(recipe.hf))
    else:
        size = ModelSize(_llama_parameters(recipe.llama) if recipe.llama else _gpt_parameters(recipe))
    if sum(size) > MAX_PARAMETERS:
        raise UsageError(
            f"the model ({shape_in_flags(recipe)}) would have {sum(size):,} parameters, "
            f"and the limit is {MAX_PARAMETERS:,}: choose a smaller one"
        )
    return size


def shape_in_flags(recipe: TextRecipe) -> str:
    """What decides the model's size, for a message."""
    if recipe.hf:
        return f"--model {recipe.model}" + (f" --lora-rank {recipe.hf.lora.rank}" if recipe.hf.lora else "")
    if shape := recipe.llama:
        own = f"--heads {shape.heads} --head-size {shape.head_size} --ffn-width {shape.ffn_width}"
    else:
        own = f"--context {recipe.context}"
    vocabulary = (recipe.llama or recipe).vocabulary
    return f"--layers {recipe.layers} --width {recipe.width} {own}, with a vocabulary of {vocabulary:,}"


def _gpt_parameters(recipe: TextRecipe) -> int:
    block = 12 * recipe.width**2 + 2 * recipe.width
    return recipe.layers * block + (recipe.vocabulary + recipe.context + 1) * recipe.width


def _llama_parameters(shape: LlamaShape) -> int:
    queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    attention = 2 * shape.width * (queries + keys) + shape.qkv_bias * (queries + 2 * keys)
    norms = 2 * shape.width + shape.qk_norm * 2 * shape.head_size
    block = attention + 3 * shape.width * shape.ffn_width + norms
    return shape.layers * block + (1 if shape.tied else 2) * shape.vocabulary * shape.width + shape.width
