"""Hugging Face causal language models, whole or with LoRA (Hu et al. 2021). Only transformers' own code is run."""

import itertools
import json
import os
import re
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from swarm import packages
from swarm.errors import UsageError, first_line
from swarm.limits import MAX_LAYERS, check_file_size, check_nesting
from swarm.recipes import frozen_layers
from swarm.recipes.frozen_layers import Storage
from swarm.recipes.text import hub
from swarm.recipes.text.base_weights import BaseWeights
from swarm.recipes.text.spec import Base, HfModel, Lora

_QUANTIZATION_KEYS = ("quantization_config", "compression_config")  # the second is compressed-tensors' older name
_ALL_LINEAR = "all-linear"
_NO_CONVERSION = "DISABLE_SAFETENSORS_CONVERSION"
_USE_A_TASK = "to train it with a loss of your own, write a swarm.Task and give it with --task"
_SETTINGS_FILES = (hub.CONFIG_FILE, hub.GENERATION_FILE, hub.INDEX_FILE)
_LAYER_COUNT = re.compile(r"(n|num|decoder|encoder)_(\w+_)?(layers?|blocks)")
_building = threading.Lock()  # while it builds a model, transformers patches torch for every thread


def describe(source: str, lora: Lora | None, revision: str | None = None) -> HfModel:
    """Describes and checks a model from its config files, without fetching its weights."""
    transformers = _transformers()
    if lora:
        packages.require("peft", "--lora-rank")
    for name in _SETTINGS_FILES:
        check_file_size(Path(source, name))
    with hub.loading(source, f"cannot load the model {source}"):
        settings = transformers.PreTrainedConfig.get_config_dict(source, revision=revision)[0]
        if not settings and hub.optional_file(source, "adapter_config.json", revision):
            raise UsageError(f"{source} is an adapter: give --init-from hf:{source} in place of --model")
        _check_config(settings, source)
        revision = hub.commit_of(source, revision)
        config = transformers.AutoConfig.from_pretrained(source, revision=revision, trust_remote_code=False)
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    # Of an encoder-decoder such as Whisper, transformers would load the decoder alone.
    if is_encoder or config.is_encoder_decoder or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UsageError(
            f"{source} is a {config.model_type} model, which is not a causal language model: {_USE_A_TASK}"
        )
    spared: tuple[str, ...] = ()
    if quantized := _bitsandbytes_format(getattr(config, "quantization_config", None)):
        spared = tuple(map(str, config.quantization_config.get("llm_int8_skip_modules") or ()))
        if not lora:
            raise UsageError(f"{source} is quantised, so only adapters can be trained on it: give --lora-rank")
        del config.quantization_config
    refuse_quantized(config.to_dict(), source)
    with hub.loading(source, f"cannot load {hub.GENERATION_FILE} of {source}"):
        file = hub.optional_file(source, hub.GENERATION_FILE, revision)
        generation = transformers.GenerationConfig.from_pretrained(file.parent).to_json_string() if file else None
        check_nesting(json.loads(generation or "{}"), f"the {hub.GENERATION_FILE} of {source}")
    base = Base(source if revision else os.path.abspath(source), revision)
    return HfModel(
        config.to_json_string(use_diff=False), generation, lora, base, quantized=quantized, unquantized_layers=spared
    )


def _bitsandbytes_format(quantization: Any) -> Literal["nf4", "fp4", "int8"] | None:
    """Older configs do not name their method."""
    if not isinstance(quantization, dict) or quantization.get("quant_method", "bitsandbytes") != "bitsandbytes":
        return None
    if quantization.get("load_in_4bit"):
        return "nf4" if quantization.get("bnb_4bit_quant_type") == "nf4" else "fp4"
    return "int8" if quantization.get("load_in_8bit") else None


def _check_config(settings: dict[str, Any], source: str) -> None:
    """Runs before transformers reads the config, since some configs make a list with an entry for each layer."""
    check_nesting(settings, f"the config.json of {source}")
    for key, value in settings.items():
        if isinstance(value, dict):
            _check_config(value, source)
        elif isinstance(value, int) and value > MAX_LAYERS and _LAYER_COUNT.fullmatch(key):
            raise UsageError(
                f"the config.json of {source} has {key} {value}, and the limit is {MAX_LAYERS:,}: correct the file"
            )


def refuse_quantized(config: dict[str, Any], source: str) -> None:
    """A model with several parts has a config for each, such as `text_config`, and any of them may be quantized."""
    if any(config.get(key) for key in _QUANTIZATION_KEYS):
        raise UsageError(f"{source} is quantised: name the model that it was made from")
    for part in config.values():
        if isinstance(part, dict):
            refuse_quantized(part, source)


def count_parameters(model: HfModel) -> tuple[int, int]:
    """The trained and the frozen ones."""
    parameters = list(on_meta_device(model).parameters())
    trained = sum(each.numel() for each in parameters if each.requires_grad)
    return trained, sum(each.numel() for each in parameters) - trained


def on_meta_device(model: HfModel) -> nn.Module:
    """The model with tensors that have shapes and no memory."""
    try:
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):  # the real model gives the warnings
            return blank(model)
    except UsageError:
        raise
    except Exception as error:  # a model's constructor raises what it likes for sizes that make no sense
        raise UsageError(f"cannot build the model that its config.json describes: {first_line(error)}") from None


def is_saved_in_16_bits(model: HfModel) -> bool:
    return json.loads(model.config).get("dtype") in ("bfloat16", "float16")


def vocabulary(model: HfModel) -> int:
    return int(_config(model).get_text_config().vocab_size)


def positions(model: HfModel) -> int | None:
    limit = getattr(_config(model).get_text_config(), "max_position_embeddings", None)
    return limit if isinstance(limit, int) and limit > 0 else None


def pretrained(model: HfModel, source: str) -> nn.Module:
    """All in fp32."""
    revision = model.base.revision if model.base else None
    if model.quantized:
        with hub.loading(source, f"cannot load the model {source}"):
            names = hub.weight_files(source, revision)
        folder = hub.snapshot(source, names, revision) if revision else Path(source)
        whole = load_base(without_base(model), [folder / name for name in names], source, Storage(plain=torch.float32))
        for matrix in (each for each in whole.parameters() if each.dim() > 1 and not each.requires_grad):
            if is_saved_in_16_bits(model):  # as bitsandbytes unpacks it, which halves what is stored and sent
                matrix.copy_(matrix.to(getattr(torch, json.loads(model.config)["dtype"])))
        return whole
    with _building, hub.loading(source, f"cannot load the model {source}"), _without_conversion(source):
        module, report = _transformers().AutoModelForCausalLM.from_pretrained(
            source,
            revision=revision,
            config=_config(model),
            dtype=torch.float32,
            use_safetensors=True,
            use_kernels=False,
            trust_remote_code=False,
            output_loading_info=True,
        )
    if missing := sorted(report["missing_keys"]):
        raise UsageError(
            f"{source} lacks {len(missing)} of a causal language model's tensors, such as {missing[0]}: {_USE_A_TASK}"
        )
    check_is_causal(module, source)
    return _finish(module, model)


def without_base(model: HfModel) -> nn.Module:
    """Newly initialized adapters, around a base model whose parameters are on the meta device."""
    module: Any = on_meta_device(model)
    _compute_buffers(module.get_base_model())
    for layer in module.modules():
        for name, parameter in layer.named_parameters(recurse=False):
            if parameter.requires_grad:
                layer.register_parameter(name, nn.Parameter(torch.empty(parameter.shape)))
    for each in module.modules():
        if hasattr(each, "reset_lora_parameters"):
            each.reset_lora_parameters("default", True)
    ready: nn.Module = module
    return ready


def load_base(module: nn.Module, paths: Sequence[Path], source: str, storage: Storage) -> nn.Module:
    """Fills in what `without_base` has left out."""
    weights = BaseWeights(paths, module, source)
    frozen_layers.load(module, weights.tensors(keep_quantized=not storage.plain), storage, is_language_model=True)
    return module


def _compute_buffers(model: Any) -> None:
    """Such as RoPE's frequencies, which no file holds. transformers computes them as it initializes the weights."""
    for layer in model.modules():
        vars(layer).pop("_is_hf_initialized", None)
        for name, buffer in list(layer.named_buffers(recurse=False)):
            setattr(layer, name, torch.zeros_like(buffer, device="cpu") if buffer.is_meta else buffer)
    with _building, torch.random.fork_rng(devices=[]):
        model.initialize_weights()


def blank(model: HfModel) -> nn.Module:
    """The model with uninitialized weights, which the caller must load."""
    transformers = _transformers()
    with _building, packages.require("transformers.initialization", "").no_init_weights():
        module = transformers.AutoModelForCausalLM.from_config(
            _config(model), dtype=torch.float32, trust_remote_code=False
        )
    module.tie_weights()
    return _finish(module, model)


def forward(module: Any, tokens: torch.Tensor, mask: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The logits, and the weighted load-balancing loss that transformers adds for a mixture of experts, if it does.

    `mask` is false at the padding that ends a row. Causal attention is right and faster without it, so the model
    gets it only to keep padding out of the routers' statistics.
    """
    config = module.config.get_text_config()
    is_routed = any(getattr(each, "output_router_logits", False) for each in (module.config, config))
    masking = {"attention_mask": mask.long()} if is_routed and mask is not None else {}
    output = module(input_ids=tokens, use_cache=False, **masking)
    if not isinstance(balancing := getattr(output, "aux_loss", None), torch.Tensor):
        return output.logits, None
    # Most families copy the coefficient to the model, whatever their config calls it. JetMoE has the second name.
    for owner, name in itertools.product((module, config), ("router_aux_loss_coef", "aux_loss_coef")):
        if (coefficient := getattr(owner, name, None)) is not None:
            return output.logits, coefficient * balancing.float()
    raise UsageError(
        f"swarm cannot find the coefficient of a {config.model_type} model's load-balancing loss: "
        "to train without that loss, set output_router_logits to false in its config.json"
    )


def z_loss(module: Any) -> float:
    """The weight that a model's own config gives to the z-loss, as Bamba's does."""
    return float(getattr(module.config, "z_loss_coefficient", None) or 0.0)


def merged(module: Any) -> Any:
    """Merges the adapters into the base model. A tied head and embedding are untied first if either has an adapter."""
    base = module.get_base_model()
    embedding, head = base.get_input_embeddings(), base.get_output_embeddings()
    plain = [getattr(layer, "base_layer", layer) for layer in (embedding, head)]
    if plain != [embedding, head] and plain[0].weight is plain[1].weight:
        plain[1].weight = nn.Parameter(plain[1].weight.detach().clone())
        base.config.tie_word_embeddings = base.config.get_text_config().tie_word_embeddings = False
    with warnings.catch_warnings(action="ignore"):  # about that tie
        return module.merge_and_unload()


def end_tokens(generation: Any) -> list[int]:
    own = generation.eos_token_id
    return list(own) if isinstance(own, list) else [] if own is None else [own]


def generate(module: Any, prompt: list[int], count: int, temperature: float, ends: list[int], known: int) -> list[int]:
    """Stops at one of `ends` or the model's own end tokens. Samples among the first `known` ids only."""
    ends = [*end_tokens(module.generation_config), *ends]
    sampling = {"do_sample": True, "temperature": temperature, "top_k": 0, "top_p": 1.0} if temperature else {}
    unknown = list(range(known, module.config.get_text_config().vocab_size)) or None
    config = _transformers().GenerationConfig(
        eos_token_id=ends or None, pad_token_id=0, suppress_tokens=unknown, **sampling
    )
    getattr(module, "get_base_model", lambda: module)().generation_config = config
    tokens = torch.tensor([prompt], device=module.device)
    made = module.generate(input_ids=tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=count)
    return [token for token in made[0, len(prompt) :].tolist() if token not in ends]


def _transformers() -> Any:
    return packages.require("transformers", "a Hugging Face model")


def _config(model: HfModel) -> Any:
    def with_infinity(entry: dict[str, Any]) -> Any:  # which transformers writes as {"__float__": "Infinity"}
        return float(entry["__float__"]) if entry.keys() == {"__float__"} else entry

    settings = without_code(json.loads(model.config, object_hook=with_infinity))
    mapping = _transformers().CONFIG_MAPPING
    if settings["model_type"] not in mapping:
        raise UsageError(f"this transformers does not know {settings['model_type']!r} models: upgrade it")
    return mapping[settings["model_type"]].from_dict(settings)


def without_code(settings: Any) -> Any:
    """Drops the settings that name classes or kernels to download, since a worker's config comes over the network."""
    if not isinstance(settings, dict):
        return settings
    return {
        key: without_code(value)
        for key, value in settings.items()
        if key != "auto_map" and "_implementation" not in key
    }


def _finish(module: Any, model: HfModel) -> nn.Module:
    if model.generation:
        module.generation_config = _transformers().GenerationConfig.from_dict(json.loads(model.generation))
    ready: nn.Module = _with_lora(module, model.lora) if model.lora else module
    return ready.train()


def _with_lora(module: Any, lora: Lora) -> Any:
    peft, conv = packages.require("peft", "a run with LoRA"), packages.require("transformers.pytorch_utils", "").Conv1D
    layers = dict(module.named_modules())
    for target in lora.targets:  # peft itself is content if any one of them matches
        if not any(f".{name}".endswith(f".{target}") for name in layers):
            linear = {name.rpartition(".")[2] for name, each in layers.items() if isinstance(each, (nn.Linear, conv))}
            raise UsageError(
                f"--lora-targets {target} is not in this model, whose linear layers are {', '.join(sorted(linear))}"
            )
    config = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,
        target_modules=list(lora.targets) or _ALL_LINEAR,
        fan_in_fan_out=any(isinstance(each, conv) for each in module.modules()),
        task_type="CAUSAL_LM",
    )
    try:
        return peft.get_peft_model(module, config)
    except ValueError as error:
        raise UsageError(f"cannot put LoRA on this model: {first_line(error)}") from None


@torch.no_grad()
def check_is_causal(module: Any, source: str) -> None:
    """The last token must not change earlier logits. Each family configures that in its own way, so this tries it."""
    rows = torch.tensor([[5, 6, 7, 8], [5, 6, 7, 9]], device=module.device) % module.config.get_text_config().vocab_size
    try:
        one, other = (module(input_ids=row[None], use_cache=False).logits[0, :-1] for row in rows)
    except (RuntimeError, ValueError):  # its kernels need a GPU, which only the workers use
        return
    if (one - other).abs().max() > 1e-3 * one.abs().max():
        raise UsageError(f"{source} attends to later tokens, so it is not a causal language model: {_USE_A_TASK}")


@contextmanager
def _without_conversion(source: str) -> Iterator[None]:
    """For a hub model without safetensors, transformers would send its name and the user's token to a converter."""
    before = os.environ.get(_NO_CONVERSION)
    os.environ[_NO_CONVERSION] = "1"
    try:
        yield
    except OSError as error:
        # transformers also reports gated weights as missing. Asking for them again raises the hub's own error.
        names = (hub.WEIGHTS_FILE, hub.INDEX_FILE)
        if hub.WEIGHTS_FILE in str(error) and not any(hub.optional_file(source, name) for name in names):
            raise hub.no_safetensors(source) from None
        raise
    finally:
        if before is None:
            del os.environ[_NO_CONVERSION]
        else:
            os.environ[_NO_CONVERSION] = before
