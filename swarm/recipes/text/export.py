"""`swarm export`: writes a run's language model and tokenizer as a folder that `from_pretrained` loads.

The built-in GPT becomes GPT-2, which is the same network with biases, and a Llama becomes transformers' Llama, Qwen2 or
Qwen3.
"""

import json
import logging
import os
from contextlib import closing
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from swarm import packages
from swarm.config import hf_source
from swarm.recipes import adapters
from swarm.recipes.export import cast, check_is_new, save_whole, writing_folder
from swarm.recipes.text import base_files
from swarm.recipes.text.data.tokenizers import END, HfTokenizer
from swarm.recipes.text.hub import CONFIG_FILE, GENERATION_FILE, WEIGHTS_FILE
from swarm.recipes.text.merge import write_merged
from swarm.recipes.text.models import hf, llama_config
from swarm.recipes.text.models.gpt import GPT
from swarm.recipes.text.spec import Origin, TextSpec
from swarm.recipes.text.trained import TextModel, load_without_base
from swarm.storage import tensors
from swarm.storage.run_dir import RunDir
from swarm.sync import serialize
from swarm.sync.serialize import DTYPES, name_of
from swarm.worker.downloads import Downloads

log = logging.getLogger(__name__)

_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_GPT2_NAMES = {
    "attention_norm": "ln_1",
    "qkv": "attn.c_attn",
    "attention_out": "attn.c_proj",
    "mlp_norm": "ln_2",
    "mlp_in": "mlp.c_fc",
    "mlp_out": "mlp.c_proj",
}


def export_run(
    run: RunDir,
    out: Path,
    merge: bool = False,
    step: int | None = None,
    dtype: str | None = None,
    base_folder: str | None = None,
) -> str:
    """Returns what was written, in words."""
    packages.require("transformers", "swarm export")
    check_is_new(out)
    model = load_without_base(run, step)
    with writing_folder(out) as folder:
        written = _save_model(model, folder, merge, DTYPES[dtype] if dtype else None, base_folder)
        _save_tokenizer(model, folder)
    return written


def _save_model(model: TextModel, folder: Path, merge: bool, dtype: torch.dtype | None, base_folder: str | None) -> str:
    module: Any = model.module
    if model.spec.llama:
        return f"the model, as {_save_llama(model, folder, dtype)}"
    if isinstance(module, GPT):
        module = _as_gpt2(module, next(iter(model.end_tokens()), None))
    generation, is_hf = module.generation_config, isinstance(model.tokenizer, HfTokenizer)
    own = hf.end_tokens(generation)
    if added := [token for token in model.end_tokens() if is_hf and token not in own]:
        generation.eos_token_id = own + added
        generation._from_model_config = False  # or transformers may prefer the config's ids
    lora = model.spec.hf and model.spec.hf.lora
    if lora and not merge:
        base = _save_adapter(module, model.spec, folder, dtype, base_folder)
        if added and model.spec.conversations:
            generation.to_json_file(folder / GENERATION_FILE)
            log.warning(
                "transformers takes an adapter's stop tokens from its base, which lacks %s: export with --merge, or "
                "give generate() the generation_config=GenerationConfig.from_pretrained(...) of this folder",
                model.tokenizer.decode_with_special(added),
            )
        return f"the adapter for {base}"
    if external := model.spec.external_base:
        with closing(Downloads()) as downloads:
            paths = base_files.find(external, base_folder, downloads)
            write_merged(module, paths, external.name, folder, dtype or torch.float32)
        return "the whole model"
    save_whole(cast(hf.merged(module) if lora else module, dtype), folder)
    return "the whole model" if model.spec.hf else "the model, as GPT-2"


def _save_adapter(module: Any, spec: TextSpec, folder: Path, dtype: torch.dtype | None, base_folder: str | None) -> str:
    """Returns the base that the adapter names: the run's, or `base_folder` if the run's was a folder too."""
    assert spec.hf
    base, revision = hf_source(spec.model) or "", spec.hf.base and spec.hf.base.revision
    if base_folder and spec.external_base and not revision:
        with closing(Downloads()) as downloads:
            base = os.path.abspath(base_files.find(spec.external_base, base_folder, downloads)[0].parent)
    module.peft_config["default"].base_model_name_or_path = module.config.name_or_path = base
    module.peft_config["default"].revision = revision
    cast(module, dtype, only_trained=True).save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # peft's model card, which is all blanks
    if spec.hf.replaced_tensors:
        file, state = folder / adapters.WEIGHTS_FILE, module.state_dict()
        matrices = safetensors.torch.load(file.read_bytes())  # not mapped, since the file is written again
        tensors.write(file, matrices | {name: state[name] for name in spec.hf.replaced_tensors})
    return base


def _as_gpt2(model: GPT, end: int | None) -> Any:
    transformers = packages.require("transformers", "swarm export")
    vocabulary, width = model.token_embedding.weight.shape
    config = transformers.GPT2Config(
        vocab_size=vocabulary,
        n_positions=model.context,
        n_embd=width,
        n_layer=len(model.blocks),
        n_head=model.blocks[0].heads,
        activation_function="gelu",
        **dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0),
        **dict.fromkeys(("bos_token_id", "eos_token_id"), end),
    )
    state: dict[str, Tensor] = {
        "wte.weight": model.token_embedding.weight,
        "wpe.weight": model.position_embedding.weight,
    }
    layers = {"ln_f": model.final_norm.weight} | {
        f"h.{index}.{theirs}": block.get_parameter(f"{ours}.weight")
        for index, block in enumerate(model.blocks)
        for ours, theirs in _GPT2_NAMES.items()
    }
    for name, weight in layers.items():  # GPT-2 keeps its matrices transposed
        state |= {f"{name}.weight": weight.t(), f"{name}.bias": torch.zeros(len(weight))}
    converted = transformers.GPT2LMHeadModel(config)
    converted.transformer.load_state_dict(state)
    return converted.eval()


def _save_llama(model: TextModel, folder: Path, dtype: torch.dtype | None) -> str:
    """Returns the name of the architecture that it is written as."""
    shape, origin = model.spec.llama, model.spec.origin
    assert shape is not None
    has_qwen_tokenizer = isinstance(model.tokenizer, HfTokenizer) and model.tokenizer.is_qwen2
    if origin:
        config = hf.without_code(json.loads(origin.config))
    else:
        config = llama_config.config_of(shape, model.spec.context, has_qwen_tokenizer)
    if config["model_type"] == "qwen2" and not has_qwen_tokenizer:
        log.warning("AutoTokenizer takes any tokenizer of a Qwen2 for Qwen's: load this with PreTrainedTokenizerFast")
    state = {name: parameter.detach() for name, parameter in model.module.named_parameters()}
    state |= {name: torch.zeros(size) for name, size in llama_config.zero_biases(config, shape).items()}
    usual, others = (dtype, {}) if dtype else _exact_dtypes(state, origin)
    tensors.write(
        folder / WEIGHTS_FILE, {n: serialize.rounded(n, each, others.get(n, usual)) for n, each in state.items()}
    )
    config |= dict.fromkeys(config.keys() & {"dtype"} | {"torch_dtype"}, name_of(usual))
    for file, settings in zip((CONFIG_FILE, GENERATION_FILE), _with_token_ids(config, model), strict=True):
        (folder / file).write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n")
    return str(config["model_type"]).capitalize()


def _exact_dtypes(state: dict[str, Tensor], origin: Origin | None) -> tuple[torch.dtype, dict[str, torch.dtype]]:
    """The main dtype and its exceptions: those of the import, unless training has left values that need fp32."""
    if origin:
        usual = getattr(torch, origin.dtype)
        others = {name: getattr(torch, dtype) for name, dtype in origin.other_dtypes.items()}
        if all(serialize.is_exact(tensor, others.get(name, usual)) for name, tensor in state.items()):
            return usual, others
    return torch.float32, {}


def _with_token_ids(config: dict[str, Any], model: TextModel) -> tuple[dict[str, Any], dict[str, Any]]:
    """The config and the generation config. An imported model's ids say nothing about characters or bytes."""
    origin, tokenizer, ends = model.spec.origin, model.tokenizer, model.end_tokens()
    is_hf = isinstance(tokenizer, HfTokenizer)
    if not (origin and is_hf):
        start = next(iter(tokenizer.bos_ids), None) if isinstance(tokenizer, HfTokenizer) else None
        config = config | {"bos_token_id": start, "eos_token_id": next(iter(ends), None), "pad_token_id": None}
    generation = {name: config[name] for name in _TOKEN_IDS if config.get(name) is not None}
    if origin and is_hf and origin.generation:
        generation = json.loads(origin.generation)
    if ends and ends != [generation.get("eos_token_id")]:
        generation["eos_token_id"] = ends
    generation.pop("_from_model_config", None)  # with it, transformers may prefer the config's ids
    return config, generation


def _save_tokenizer(model: TextModel, folder: Path) -> None:
    if isinstance(model.tokenizer, HfTokenizer):
        model.tokenizer.save(folder)
        return
    transformers, tokenizers = (packages.require(name, "swarm export") for name in ("transformers", "tokenizers"))
    # Byte-level tokenizers write a visible byte as itself, and the others, in order, from U+0100 on.
    hidden = [byte for byte in range(256) if not chr(byte).isprintable() or chr(byte) == " "]
    symbols = model.spec.alphabet or [chr(256 + hidden.index(byte) if byte in hidden else byte) for byte in range(256)]
    plain = tokenizers.Tokenizer(tokenizers.models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    plain.decoder = tokenizers.decoders.Fuse() if model.spec.alphabet else tokenizers.decoders.ByteLevel()
    if not model.spec.alphabet:
        plain.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=plain,
        eos_token=END if END in model.spec.alphabet else None,
        model_max_length=model.spec.context,
        clean_up_tokenization_spaces=False,
    ).save_pretrained(folder)
