"""The description of a built-in language model. Plans carry it and checkpoints store it, so its fields are fixed."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from swarm.errors import UsageError


class Lora(Struct, frozen=True):
    rank: int
    alpha: float
    targets: tuple[str, ...]  # empty means every linear layer but the head


class BaseFile(Struct, frozen=True):
    name: Annotated[str, Meta(pattern=r"^[^/\\:\x00]+\.safetensors$")]
    size: int
    sha256: Annotated[str, Meta(pattern="^[0-9a-f]{64}$")]


class Base(Struct, frozen=True):
    """Where a model's pretrained weights are, and with --adapters-only which bytes they must be."""

    name: str  # on the hub, or a folder of the coordinator's
    revision: Annotated[str, Meta(pattern="^[0-9a-f]{40}$")] | None  # the hub's commit; None for a folder
    files: tuple[BaseFile, ...] = ()


class HfModel(Struct, frozen=True):
    config: str  # as in config.json
    generation: str | None  # as in generation_config.json
    lora: Lora | None
    base: Base | None = None  # a run of format 1 has none
    adapters_only: bool = False
    quantized: Literal["nf4", "fp4", "int8"] | None = None  # as bitsandbytes had it when the model was published
    unquantized_layers: tuple[str, ...] = ()  # of such a model
    replaced_tensors: tuple[str, ...] = ()  # frozen ones to which --init-from gave other values than the base has


class RopeScaling(Struct, frozen=True):
    """Llama 3's: frequencies under `low` cycles in `context` are divided by `factor`; those over `high` are kept."""

    factor: float
    low: float
    high: float
    context: int


class LlamaShape(Struct, frozen=True, kw_only=True):
    vocabulary: int  # rows of the embedding, which may be more than the tokenizer has tokens
    layers: int
    heads: int
    kv_heads: int
    width: int
    head_size: int
    ffn_width: int
    tied: bool = True
    qkv_bias: bool = False
    qk_norm: bool = False
    rope_theta: float = 10_000.0
    rope_scaling: RopeScaling | None = None
    norm_eps: float = 1e-5
    zero_init: bool = False


class Origin(Struct, frozen=True):
    """What an export needs of the Hugging Face model that a Llama was imported from."""

    config: str  # as in config.json
    generation: str | None  # as in generation_config.json
    dtype: str = "float32"  # of most of its tensors
    other_dtypes: dict[str, str] = {}


class TextSpec(Struct, frozen=True):
    """All that it takes to build the model and to tokenize its text."""

    model: str
    layers: int
    heads: int
    width: int
    context: int
    tokenizer: str
    alphabet: str  # for the char tokenizer: token i is alphabet[i]
    vocabulary: int  # the tokenizer's
    conversations: bool = False
    hf: HfModel | None = None
    llama: LlamaShape | None = None
    z_loss: float = 0.0
    origin: Origin | None = None
    data_version: int = 1  # the version of the rules by which the data files became tokens

    @property
    def external_base(self) -> Base | None:
        """The base model of a run that holds only the adapters."""
        return self.hf.base if self.hf and self.hf.adapters_only else None


def parse_spec(stored: dict[str, Any] | None, source: object) -> TextSpec | None:
    """Parses the recipe stored with a run or a weights file. None if a user's Task was trained."""
    try:
        return None if stored is None else msgspec.convert(stored, TextSpec)
    except msgspec.ValidationError as error:
        raise UsageError(f"{source} has a damaged description of its model: {error}") from None
