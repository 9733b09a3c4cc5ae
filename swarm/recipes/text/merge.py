"""`swarm export --merge` of a run that has only adapters: writes a file for each of the base's, a tensor at a time."""

import json
from collections.abc import Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from swarm import packages
from swarm.optim.shards import LazyTensors
from swarm.recipes.adapters import lora_layers
from swarm.recipes.packed import PackedTensor
from swarm.recipes.text.base_weights import BaseWeights
from swarm.recipes.text.hub import CONFIG_FILE, GENERATION_FILE, INDEX_FILE, WEIGHTS_FILE
from swarm.storage import tensors
from swarm.sync import serialize

_KEPT_SOURCES = 4  # the keys of a layer's fused tensors alternate in a file


def write_merged(module: Any, paths: Sequence[Path], name: str, folder: Path, dtype: torch.dtype) -> None:
    """`module` has the adapters, and its base on the meta device. The tensors keep the names of the base's files."""
    weights = BaseWeights(paths, module, name)
    model, merger = weights.model, _Merger(weights)
    shards: dict[Path, LazyTensors] = {path: LazyTensors() for path in paths}
    for key, (target, stored_key) in merger.outputs.items():
        shape, is_float = weights.header(stored_key)
        if weights.is_quantized(stored_key):
            shape, is_float = tuple(weights.read(stored_key).shape), True
            shape = shape[::-1] if weights.is_transposed(target) else shape
        as_dtype = dtype if is_float else weights.read_plain(stored_key).dtype
        shards[weights.path_of[stored_key]].add(key, shape, as_dtype, partial(merger.rounded, key, as_dtype))
    written = [shard for shard in shards.values() if shard]
    count, weight_map = len(written), dict[str, str]()
    for number, shard in enumerate(written, 1):
        file = f"model-{number:05d}-of-{count:05d}.safetensors" if count > 1 else WEIGHTS_FILE
        tensors.write(folder / file, tensors.LazySource(shard))
        weight_map |= dict.fromkeys(shard, file)
    if count > 1:
        total = sum(meta.nbytes for shard in written for meta in shard.meta.values())
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / INDEX_FILE).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
    model.config.dtype, model.config.architectures = dtype, [type(model).__name__]
    model.config.to_json_file(folder / CONFIG_FILE)
    model.generation_config.to_json_file(folder / GENERATION_FILE)


class _Merger:
    def __init__(self, weights: BaseWeights) -> None:
        self._weights, self._adapters = weights, lora_layers(weights.model)
        self._merged = lru_cache(_KEPT_SOURCES)(self._merge)
        # For each key to be written: the model's tensor that it is part of, and the key that it is read from.
        self.outputs = {key: (target, key) for target, source in weights.sources.items() for key, _ in source.keys}
        self._untie()
        weights.model._weight_conversions = weights.rules  # which is where transformers looks to reverse them

    def rounded(self, key: str, dtype: torch.dtype) -> Tensor:
        target, stored_key = self.outputs[key]
        if self._weights.sources.get(target, (None, None))[1] is not None:
            return serialize.rounded(key, self._merged(target)[key], dtype)
        return serialize.rounded(key, self._with_adapters(target, self._weights.read(stored_key)), dtype)

    def _merge(self, target: str) -> dict[str, Tensor]:
        """Tensors that transformers fuses or splits are merged in that form, and then turned back."""
        made = {name: self._with_adapters(name, value) for name, value in self._weights.convert(target).items()}
        revert = packages.require("transformers.core_model_loading", "swarm export").revert_weight_conversion
        stored, keys = revert(self._weights.model, made), [key for key, _ in self._weights.sources[target].keys]
        # A file may have been saved without the model's prefix.
        return {key: next(each for name, each in stored.items() if f".{name}".endswith(f".{key}")) for key in keys}

    @torch.no_grad()
    def _with_adapters(self, name: str, value: Tensor | PackedTensor) -> Tensor:
        if isinstance(value, PackedTensor):
            value = (
                value.unpack(torch.float32).t() if self._weights.is_transposed(name) else value.unpack(torch.float32)
            )
        if name not in self._adapters:
            return value
        adapter, attribute = self._adapters[name]
        layer = adapter.get_base_layer()
        built, merged = getattr(layer, attribute), nn.Parameter(value.float(), requires_grad=False)
        setattr(layer, attribute, merged)  # peft computes the change on the device of the weight
        merged.add_(adapter.get_delta_weight("default"))
        setattr(layer, attribute, built)
        return merged.detach()

    def _untie(self) -> None:
        """An adapter on a tied head or embedding changes that one alone, so both are written."""
        model = self._weights.model
        paths = {layer: path for path, layer in model.named_modules()}
        layers = model.get_input_embeddings(), model.get_output_embeddings()
        names = [f"{paths[layer]}.weight" for layer in layers if layer is not None]
        if len(names) == 2 and layers[0].weight is layers[1].weight and self._adapters.keys() & names:
            stored_key = next(key for target, key in self.outputs.values() if target in names)
            self.outputs |= {name: (name, stored_key) for name in names if name not in self._weights.sources}
            model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
