"""A model's shape and adapters from a run's settings, and whether those settings agree with given weights."""

from typing import Any

from msgspec.structs import astuple

from swarm.bus.recipe import LlamaShape, Lora, RopeScaling, TextRecipe
from swarm.config import LLAMA_ONLY, SIZES, Config, head_sizes, rope_numbers, sizes
from swarm.errors import UsageError
from swarm.fields import flag

_FFN_STEP = 64


def new_shape(config: Config, vocabulary: int) -> LlamaShape:
    (layers, heads, width), (kv_heads, head_size) = sizes(config), head_sizes(config)
    return LlamaShape(
        vocabulary=vocabulary,
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        width=width,
        head_size=head_size,
        ffn_width=config.ffn_width or -(-8 * width // (3 * _FFN_STEP)) * _FFN_STEP,  # as many weights as the GPT's
        tied=config.tie_embeddings is not False,
        qkv_bias=bool(config.qkv_bias),
        qk_norm=bool(config.qk_norm),
        rope_theta=config.rope_theta or 10_000.0,
        rope_scaling=RopeScaling(*rope_numbers(config.rope_scaling)) if config.rope_scaling else None,
        zero_init=bool(config.zero_init),
    )


def gpt_sizes(config: Config, parent: TextRecipe | None) -> tuple[int, int, int]:
    if parent is None:
        head_sizes(config)
        return sizes(config)
    check_agrees(config, parent)
    return parent.layers, parent.heads, parent.width


def contradiction(config: Config, shape: LlamaShape | TextRecipe) -> tuple[str, str, str] | None:
    """The first flag that is given and does not describe this Llama or GPT, the model's value, and its own."""
    for name in (*SIZES, *(LLAMA_ONLY if isinstance(shape, LlamaShape) else ["context"])):
        given, actual = getattr(config, name), getattr(shape, "tied" if name == "tie_embeddings" else name)
        if name == "rope_scaling":
            given, actual = given and rope_numbers(given), actual and astuple(actual)
        if given is not None and given != actual:
            return flag(name), _shown(actual), _shown(given)
    return None


def check_agrees(config: Config, shape: LlamaShape | TextRecipe) -> None:
    if found := contradiction(config, shape):
        name, actual, given = found
        raise UsageError(
            f"{name} is {given} here and {actual} for {config.init_from or config.resume_from}, "
            "which brings its own shape: leave it out"
        )


def lora_of(config: Config) -> Lora | None:
    if config.lora_rank is None:
        return None
    targets = {name for names in config.lora_targets for name in names.split(",")} - {"", "all-linear"}
    return Lora(config.lora_rank, config.lora_alpha or 2.0 * config.lora_rank, tuple(sorted(targets)))


def check_lora_agrees(config: Config, trained: Lora | None, source: str) -> None:
    """Adapters would load with another alpha, and the model would then compute something else."""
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
