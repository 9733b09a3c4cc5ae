"""A LoRA adapter as peft or `swarm export` saves it, as the initial weights of a run."""

import logging
import math
import os
import re
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import torch
from msgspec import Meta, Struct

from swarm import packages
from swarm.config import absolute_name, hf_source
from swarm.errors import UsageError, first_few, first_line
from swarm.recipes.text import hub
from swarm.recipes.text.spec import Lora
from swarm.storage import tensors
from swarm.sync.flat import FlatModel

log = logging.getLogger(__name__)

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
_ON_THE_HUB = ["*.json", "*.jinja", "merges.txt", "tokenizer.model", WEIGHTS_FILE]  # with the tokenizer
_MATRIX = re.compile(r"base_model\.model\.(.+?)(\.base_layer)*\.lora_(embedding_)?A(\.weight)?")
# With any of these, the same tensors compute something else than plain LoRA does.
_VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "alora_invocation_tokens", "layer_replication"),
    *("arrow_config", "kasa_config", "monteclora_config", "modules_to_save", "trainable_token_indices"),
)
_KEEPS_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal")  # of `init_lora_weights`
_MERGE_IT = "merge it with peft's merge_and_unload(), and give the saved model as --model hf:DIR"


class Settings(Struct):
    """What swarm reads of adapter_config.json."""

    peft_type: str
    r: Annotated[int, Meta(ge=1)] = 8
    lora_alpha: Annotated[float, Meta(gt=0)] = 8
    use_rslora: bool | None = False
    base_model_name_or_path: str | None = None
    revision: str | None = None
    target_modules: list[str] | str | None = None
    target_parameters: list[str] | None = None
    rank_pattern: dict[str, Annotated[int, Meta(ge=1)]] | None = None
    alpha_pattern: dict[str, float] | None = None

    @classmethod
    def of_run(cls, lora: Lora, base: str | None) -> "Settings":
        return cls("LORA", lora.rank, lora.alpha, base_model_name_or_path=base)

    def scale(self, path: str) -> float:
        """What multiplies the product of the two matrices of the layer or parameter at `path`."""
        key = packages.require("peft.utils.other", "an adapter").get_pattern_key
        ranks, alphas = self.rank_pattern or {}, self.alpha_pattern or {}
        try:
            rank, alpha = ranks.get(key(ranks, path), self.r), alphas.get(key(alphas, path), self.lora_alpha)
        except re.error as error:
            raise UsageError(f"{CONFIG_FILE} has the pattern {error.pattern!r:.100}, which is no regex") from None
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


class Adapter(NamedTuple):
    source: str  # as the user named it
    folder: Path
    config: dict[str, Any]
    settings: Settings

    @property
    def alpha(self) -> float:
        return _plain_alpha(self.settings)

    @property
    def tokenizer(self) -> Path | None:
        return self.folder if (self.folder / "tokenizer_config.json").is_file() else None

    def lora(self) -> Lora:
        """As the built-in task's flags would give it. Raises UsageError if they cannot."""
        settings, config = self.settings, self.config
        unsupported = [name for name in _VARIANTS if config.get(name)]
        unsupported += ["bias"] * (config.get("bias") not in (None, "none"))
        if not settings.target_parameters:  # for a mixture's fused experts, peft fills these in by itself
            unsupported += [name for name in ("rank_pattern", "alpha_pattern") if config.get(name)]
        if unsupported:
            raise UsageError(
                f"{self.source} has {first_few(unsupported)}, and swarm trains only plain LoRA: {_MERGE_IT}"
            )
        if settings.target_parameters:
            return Lora(settings.r, self.alpha, _mixture_targets(settings))
        is_filtered = config.get("layers_to_transform") is not None or config.get("exclude_modules")
        is_filtered = is_filtered or config.get("ensure_weight_tying")  # peft takes the head off the list
        adapted = [match[1] for key in tensors.Reader(self.folder / WEIGHTS_FILE) if (match := _MATRIX.fullmatch(key))]
        if isinstance(settings.target_modules, list) and not is_filtered:  # peft allows targets that match nothing
            targets = [x for x in settings.target_modules if any(f".{path}".endswith(f".{x}") for path in adapted)]
            return Lora(settings.r, self.alpha, tuple(sorted(targets)))
        return Lora(settings.r, self.alpha, tuple(sorted(adapted)))


def find(name: str) -> Adapter | None:
    """`name` is a path, or `hf:NAME` on the hub. None if it is something else than an adapter."""
    source = hf_source(name) or os.path.expanduser(name)
    if hf_source(name) and not os.path.exists(source):
        with hub.loading(source, f"{source} is no folder here, and it cannot be fetched from the hub"):
            is_adapter = hub.is_model_name(source) and hub.optional_file(source, CONFIG_FILE) is not None
        folder = hub.snapshot(source, _ON_THE_HUB) if is_adapter else None
    else:
        folder = Path(source).parent if Path(source).name in (CONFIG_FILE, WEIGHTS_FILE) else Path(source)
    if folder is None or not os.path.isfile(folder / CONFIG_FILE):
        return None
    config = hub.read_object(folder / CONFIG_FILE)
    try:
        settings = msgspec.convert(config, Settings)
    except msgspec.ValidationError as error:
        raise UsageError(f"{folder / CONFIG_FILE} is not the config of a peft adapter: {error}") from None
    if settings.peft_type != "LORA":
        raise UsageError(f"{source} is an adapter of the kind {settings.peft_type!r:.40}, and --init-from takes LoRA")
    if config.get("init_lora_weights") not in _KEEPS_THE_BASE:
        raise UsageError(
            f"{source} was initialized by {config['init_lora_weights']!r:.40}, which changes the base model too: "
            "save it with peft's path_initial_model_for_weight_conversion, which makes it a plain LoRA adapter"
        )
    if not (folder / WEIGHTS_FILE).is_file():
        raise UsageError(
            f"{source} has no {WEIGHTS_FILE}, and swarm reads no pickles such as adapter_model.bin: load it with peft, "
            "and write it again with save_pretrained"
        )
    return Adapter(source, folder, config, settings)


def lora_layers(model: Any) -> dict[str, tuple[Any, str]]:
    """Each LoRA layer and the attribute that it adapts, by that tensor's name without peft's `base_layer`."""
    lora_layer, found = packages.require("peft.tuners.lora", "an adapter").LoraLayer, {}
    for path, layer in model.named_modules():
        if isinstance(layer, lora_layer) and "default" in layer.scaling:
            attribute = getattr(layer, "parameter_name", "weight")
            found[f"{path.replace('.base_layer', '')}.{attribute}"] = layer, attribute
    return found


def check_scale(module: Any, settings: Settings, source: object) -> None:
    """The model has adapters of its own, into which those of another scale would load without complaint."""
    module = getattr(module, "_orig_mod", module)
    if not (own := getattr(module, "peft_config", {}).get("default")) or not hasattr(own, "lora_alpha"):
        raise UsageError(f"{source} is a LoRA adapter, and this Task's model has none: build it with get_peft_model")
    alpha, own_alpha = _plain_alpha(settings), _plain_alpha(own)
    if own.r != settings.r or not math.isclose(own_alpha, alpha):
        raise UsageError(
            f"{source} has rank {settings.r} and alpha {alpha:g}, and this Task's adapters have {own.r} and "
            f"{own_alpha:g}: give its LoraConfig the same"
        )
    for name, (layer, _) in lora_layers(module).items():
        path = name.removeprefix("base_model.model.")  # as peft matches its patterns: a parameter's, or else a layer's
        path = path if hasattr(layer, "parameter_name") else path.removesuffix(".weight")
        if not math.isclose(own_scale := layer.scaling["default"], scale := settings.scale(path)):
            raise UsageError(
                f"{source} scales the adapter of {path} by {scale:.3g}, and this model by {own_scale:.3g}: "
                f"train it as a Task with the same LoraConfig, or {_MERGE_IT}"
            )


def warn_if_other_base(settings: Settings, base: str | None, source: object) -> bool:
    """Only a warning, since the adapter's base may have moved. Returns whether `base` has another name."""
    trained_on = settings.base_model_name_or_path
    if not (trained_on and base) or absolute_name(f"hf:{trained_on}") == absolute_name(f"hf:{base}"):
        return False
    log.warning("%s was trained on %s, and this run puts it on %s", source, trained_on, base)
    return True


def base_of(module: Any) -> str | None:
    """The name that a peft model's base was loaded by."""
    name: str | None = module.peft_config["default"].base_model_name_or_path
    return name


@torch.no_grad()
def load(adapter: Adapter, model: FlatModel) -> None:
    """Every LoRA matrix of the model must be in the file, and every tensor of the file in the model."""
    module: Any = getattr(model.module, "_orig_mod", model.module)
    check_scale(module, adapter.settings, adapter.source)
    own = module.peft_config["default"]
    for name in _VARIANTS:
        if bool(getattr(own, name, None)) != bool(adapter.config.get(name)):
            raise UsageError(f"{adapter.source} and this model's LoraConfig differ in {name}: give it the same")
    stored = tensors.read(adapter.folder / WEIGHTS_FILE)
    if any(each.is_meta for each in module.parameters()) and (whole := [key for key in stored if "lora_" not in key]):
        raise UsageError(
            f"{adapter.source} also holds {first_few(whole)}, which --adapters-only would not keep: leave that option "
            "out, or if they are the base model's own, save the adapter with save_embedding_layers=False"
        )
    matrices = {name: each for name, each in model.trained.items() if "lora_" in name}
    for matrix in matrices.values():
        matrix.fill_(math.nan)  # which shows what the file lacks
    try:
        extra = packages.require("peft", "an adapter").set_peft_model_state_dict(module, stored).unexpected_keys
    except (RuntimeError, KeyError) as error:
        raise _misfit(adapter, first_line(error)) from None
    unusable = [name for name, matrix in matrices.items() if not matrix.isfinite().all()]
    if extra or unusable:
        problem = f"the model has no {first_few(extra)}" if extra else f"it has no finite {first_few(unusable)}"
        raise _misfit(adapter, problem)
    for tensor, view in zip(model.trained.values(), model.parameters, strict=True):
        view.copy_(tensor)


def _misfit(adapter: Adapter, problem: str) -> UsageError:
    way_out = "Both need the same base and LoRA targets"
    if adapter.settings.target_parameters:
        way_out += ", and only a Task with the same LoraConfig can adapt some of a mixture's fused experts and not all"
    return UsageError(f"{adapter.source} does not fit the model: {problem.rstrip('.')}. {way_out}")


def _mixture_targets(settings: Settings) -> tuple[str, ...]:
    """peft turns the targets that name a router or the experts into `target_parameters`, and this turns them back.

    Experts that no linear layer shares a name with can only have come from all-linear. Loading shows if they did not.
    """
    parameters = set(settings.target_parameters or ())
    layers = set(settings.target_modules) if isinstance(settings.target_modules, list) else set()
    routers = {name for name in parameters if name.endswith(".weight")}
    if any(name.replace("gate_up_proj", "up_proj") not in layers for name in parameters - routers):
        return ()
    return tuple(sorted(layers | {name.removesuffix(".weight") for name in routers}))


def _plain_alpha(config: Any) -> float:
    """The alpha with which plain LoRA has this config's scale. rsLoRA divides by the root of the rank."""
    return float(config.lora_alpha) * (math.sqrt(config.r) if config.use_rslora else 1)
