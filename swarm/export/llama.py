"""A Llama run's network as transformers' Llama, Qwen2 or Qwen3."""

import json
import logging
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from swarm.bus.recipe import Origin
from swarm.checkpoint import casts, tensors
from swarm.checkpoint.published import CONFIG_FILE, GENERATION_FILE, WEIGHTS_FILE
from swarm.data.hf_tokenizer import HfTokenizer
from swarm.models import hf, llama_config
from swarm.trained import TextModel
from swarm.weights.dtypes import name_of

log = logging.getLogger(__name__)

_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def save_llama(model: TextModel, folder: Path, dtype: torch.dtype | None) -> str:
    """Returns the name of the type that it is written as."""
    shape, origin = model.recipe.llama, model.recipe.origin
    assert shape is not None
    has_qwen_tokenizer = isinstance(model.tokenizer, HfTokenizer) and model.tokenizer.is_qwens
    if origin:
        config = hf.without_code(json.loads(origin.config))
    else:
        config = llama_config.config_of(shape, model.recipe.context, has_qwen_tokenizer)
    if config["model_type"] == "qwen2" and not has_qwen_tokenizer:
        log.warning("AutoTokenizer takes any tokenizer of a Qwen2 for Qwen's: load this with PreTrainedTokenizerFast")
    state = {name: parameter.detach() for name, parameter in model.module.named_parameters()}
    state |= {name: torch.zeros(size) for name, size in llama_config.spare_biases(config, shape).items()}
    usual, others = (dtype, {}) if dtype else _exact_dtypes(state, origin)
    tensors.write(folder / WEIGHTS_FILE, {n: casts.rounded(n, each, others.get(n, usual)) for n, each in state.items()})
    config |= dict.fromkeys(config.keys() & {"dtype"} | {"torch_dtype"}, name_of(usual))
    for file, settings in zip((CONFIG_FILE, GENERATION_FILE), _with_token_ids(config, model), strict=True):
        (folder / file).write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n")
    return str(config["model_type"]).capitalize()


def _exact_dtypes(state: dict[str, Tensor], origin: Origin | None) -> tuple[torch.dtype, dict[str, torch.dtype]]:
    """The usual one and the exceptions: as they were imported, unless training has left values that need more."""
    if origin:
        usual = getattr(torch, origin.dtype)
        others = {name: getattr(torch, dtype) for name, dtype in origin.other_dtypes.items()}
        if all(casts.is_exact(tensor, others.get(name, usual)) for name, tensor in state.items()):
            return usual, others
    return torch.float32, {}


def _with_token_ids(config: dict[str, Any], model: TextModel) -> tuple[dict[str, Any], dict[str, Any]]:
    """The config and the generation config. An imported model's ids say nothing about characters or bytes."""
    origin, tokenizer, ends = model.recipe.origin, model.tokenizer, model.end_tokens()
    is_hf = isinstance(tokenizer, HfTokenizer)
    if not (origin and is_hf):
        start = next(iter(tokenizer.start), None) if isinstance(tokenizer, HfTokenizer) else None
        config = config | {"bos_token_id": start, "eos_token_id": next(iter(ends), None), "pad_token_id": None}
    generation = {name: config[name] for name in _TOKEN_IDS if config.get(name) is not None}
    if origin and is_hf and origin.generation:
        generation = json.loads(origin.generation)
    if ends and ends != [generation.get("eos_token_id")]:
        generation["eos_token_id"] = ends
    generation.pop("_from_model_config", None)  # with it, transformers may prefer the config's ids
    return config, generation
