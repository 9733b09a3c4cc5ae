"""Merges a start's settings: explicit ones override those stored with the run, checkpoint or initial weights."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct

from swarm.config import Config, absolute_name, hf_source, merge_settings
from swarm.errors import UsageError
from swarm.recipes.text.spec import parse_spec
from swarm.storage import files
from swarm.storage.run_dir import CHECKPOINT_RECORD, RunDir

# A new run on a checkpoint may be on another machine, or beside the run that saved it.
_NOT_FROM_A_CHECKPOINT = ("bind", "advertise", "open_port", "dashboard", "log_file", "init_from", "resume_from")


class _Settings(Struct):
    settings: dict[str, Any]


def inherit(*layers: Mapping[str, Any]) -> Config:
    """Later layers of settings override earlier ones, and all of them override what was saved."""
    layers = tuple(map(_with_adapter_as_initial_weights, layers))
    given = {name: value for layer in layers for name, value in layer.items()}
    saved, remark = _saved_settings(given)
    try:
        return merge_settings(saved, *layers)
    except UsageError as error:
        try:
            merge_settings(*layers)
        except UsageError as without_saved:
            if str(without_saved) == str(error):  # the saved settings are not to blame
                raise error from None
        raise UsageError(f"{error}. {remark}") from None


def _with_adapter_as_initial_weights(layer: Mapping[str, Any]) -> Mapping[str, Any]:
    """transformers loads an adapter's folder as a model, so `--model hf:ADAPTER_DIR` means --init-from."""
    folder = hf_source(model) if isinstance(model := layer.get("model"), str) else None
    has = [os.path.isfile(os.path.join(folder, name)) for name in ("adapter_config.json", "config.json") if folder]
    if has != [True, False] or layer.get("init_from"):
        return layer
    return {name: value for name, value in layer.items() if name != "model"} | {"init_from": folder}


def _saved_settings(given: Mapping[str, Any]) -> tuple[dict[str, Any], str]:
    """The saved settings, and a sentence for error messages that says where they come from."""
    remark = "That is with the saved settings of {}; for a new run give another --run-dir".format
    run = RunDir(str(given.get("run_dir") or Config.run_dir))
    if run.record_file.is_file():
        return run.record().settings, remark(run.path)
    if (checkpoint := given.get("resume_from")) and (file := Path(str(checkpoint), CHECKPOINT_RECORD)).is_file():
        settings = files.read_json(file, _Settings, versioned=True).settings
        kept = {name: value for name, value in settings.items() if name not in _NOT_FROM_A_CHECKPOINT}
        return kept, remark(file.parent)
    if (weights := given.get("init_from")) and "task" not in given:
        return _model_settings(str(weights), given), f"That is with the model that {weights} was trained with"
    return {}, ""


def _model_settings(weights: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that define the weights' model. One that contradicts them is refused when they are loaded."""
    # These import torch, which a mistyped flag need not wait for.
    from swarm.recipes import adapters
    from swarm.storage.weights import read_recipe

    if given.get("model") != "llama" and (adapter := adapters.find(weights)):
        base, own = adapter.settings.base_model_name_or_path, adapter.lora()
        if not (base or given.get("model")):
            raise UsageError(f"{weights} is an adapter that does not name its base model: give --model hf:NAME_OR_DIR")
        return {"model": f"hf:{base}", "lora_rank": own.rank, "lora_alpha": own.alpha, "lora_targets": own.targets}
    path = Path(hf_source(weights) or os.path.expanduser(weights))
    spec = parse_spec(read_recipe(path), path)
    if spec is None or absolute_name(str(given.get("model", spec.model))) != spec.model:
        return {}
    settings: dict[str, Any] = {"model": spec.model}
    if spec.hf and spec.tokenizer != spec.model:
        settings["tokenizer"] = spec.tokenizer
    if spec.hf and (lora := spec.hf.lora) and given.get("lora_rank", lora.rank):
        settings |= {"lora_rank": lora.rank, "lora_alpha": lora.alpha, "lora_targets": lora.targets}
        settings["adapters_only"] = spec.hf.adapters_only
    return settings
