"""Reads a Hugging Face model's safetensors files one tensor at a time, under the names that the built model has.

The files' names are often others, and some tensors are fused or split as they are loaded. transformers has the rules
for each family, and they are applied here without loading the whole model. Weights that bitsandbytes quantized before
they were published are read as they are.
"""

from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch
from torch import Tensor

from swarm import packages
from swarm.errors import UsageError, first_line
from swarm.recipes.frozen_layers import has_transposed_weight
from swarm.recipes.packed import FourBit, Int8, PackedTensor, pack
from swarm.sync.flat import named_tensors

_FLOATS = ("F64", "F32", "BF16", "F16")


class Source(NamedTuple):
    """What one of the model's tensors is made from: one stored tensor, or several by a converter of transformers."""

    keys: list[tuple[str, str | None]]  # each with the converter's pattern that it matches
    converter: Any = None


class BaseWeights:
    def __init__(self, paths: Sequence[Path], module: Any, name: str) -> None:
        """This reads only the files' headers. `module` may have adapters. `name` is the model's, for messages."""
        self._name, self.path_of = name, _paths_by_key(paths, name)
        self.model = module.get_base_model() if hasattr(module, "peft_config") else module
        tensors = {key: tensor for key, tensor in named_tensors(module).items() if "lora_" not in key}
        # From the names that transformers gives, to those with peft's wrappers in them.
        self.names = {key.removeprefix("base_model.model.").replace(".base_layer", ""): key for key in tensors}
        self._built = {plain: tensors[key] for plain, key in self.names.items()}
        self._states: dict[str, list[str]] = {}  # the keys that bitsandbytes has saved beside each quantized weight
        for key in self.path_of:
            if (owner := key.partition(".weight.")[0] + ".weight") in self.path_of:
                self._states.setdefault(owner, []).append(key)
        self.sources = self._find_sources()
        if not any(source.converter for source in self.sources.values()):  # else only loading tells what they make
            self._check_complete(set(self.sources))

    def tensors(self, keep_quantized: bool) -> Iterator[tuple[str, Tensor | PackedTensor]]:
        """Each frozen tensor of the module, under one of its names. A tied one comes once.

        Quantized tensors are unpacked to be fused, as experts are. `keep_quantized` packs the result again.
        """
        first_names: dict[int, str] = {}
        for target, (keys, converter) in self.sources.items():
            is_repacked = keep_quantized and converter is not None and self.is_quantized(keys[0][0])
            for name, value in self.convert(target).items():
                if is_repacked:
                    is_nf4 = any(key.endswith("nf4") for key in self._states.get(keys[0][0], ()))
                    value = pack(_plain(value), "nf4" if is_nf4 else "int8")
                if (first := first_names.setdefault(id(self._built[name]), name)) == name:
                    yield self.names[name], value
                elif not _plain(value).equal(_plain(self.convert(first)[first])):
                    raise UsageError(
                        f"the config.json of {self._name} ties {name} to {first}, and its files have other values for "
                        "each: set tie_word_embeddings to false"
                    )
        self._check_complete(set(first_names.values()))

    def convert(self, target: str) -> dict[str, Tensor | PackedTensor]:
        """The model's tensors that come of one source."""
        keys, converter = self.sources[target]
        made: dict[str, Any] = {target: self.read(keys[0][0])} if converter is None else {}
        if converter is not None:
            converter = deepcopy(converter)
            for key, pattern in keys:
                converter.add_tensor(target, key, pattern, partial(self.read_plain, key))
            results = converter.convert(target, model=self.model, config=self.model.config).items()
            made = {name: each[0] if isinstance(each, list) else each for name, each in results if name in self._built}
        for name, value in made.items():
            wanted = self._built[name].shape
            if value.shape != wanted and not (isinstance(value, PackedTensor) and self.is_transposed(name)):
                raise UsageError(
                    f"{self._name} does not fit its config.json: {name} is {tuple(value.shape)}, not {tuple(wanted)}"
                )
        return made

    def read(self, key: str) -> Tensor | PackedTensor:
        tensor = self._read(key)
        if state := self._states.get(key):
            return FourBit.published(tensor, {name.removeprefix(f"{key}."): self._read(name) for name in state})
        if tensor.dtype == torch.int8 and (scales := f"{key.removesuffix('weight')}SCB") in self.path_of:
            return Int8(tensor, self._read(scales))
        return tensor

    def read_plain(self, key: str) -> Tensor:
        return _plain(self.read(key))

    def is_transposed(self, name: str) -> bool:
        """Whether the model's weight is the transpose of bitsandbytes', which always has a row for each output."""
        layer = self.model.get_submodule(name.rpartition(".")[0])
        return has_transposed_weight(getattr(layer, "base_layer", layer))

    def header(self, key: str) -> tuple[tuple[int, ...], bool]:
        """The stored shape, and whether the values are floats."""
        with safetensors.safe_open(self.path_of[key], "pt", backend="pread") as file:
            stored = file.get_slice(key)
            return tuple(stored.get_shape()), stored.get_dtype() in _FLOATS

    def is_quantized(self, key: str) -> bool:
        return key in self._states or (key.endswith("weight") and f"{key.removesuffix('weight')}SCB" in self.path_of)

    def row_blocks(self, tensor: Tensor, rows: int) -> Iterator[Tensor]:
        """Of one of the module's matrices, such as the output head. Nothing if it is not stored as it is."""
        source = next((each for name, each in self.sources.items() if self._built[name] is tensor), None)
        if source is None or source.converter or self.is_quantized(key := source.keys[0][0]):
            return
        for start in range(0, len(tensor), rows):  # mapped anew, since pages stay resident with their mapping
            with safetensors.safe_open(self.path_of[key], "pt") as file:
                yield file.get_slice(key)[start : min(len(tensor), start + rows)]

    def _read(self, key: str) -> Tensor:
        with safetensors.safe_open(self.path_of[key], "pt", backend="pread") as file:
            tensor: Tensor = file.get_tensor(key)
        return tensor

    def _find_sources(self) -> dict[str, Source]:
        """As in transformers, stored tensors that the model does not have are passed over."""
        loading = packages.require("transformers.core_model_loading", "a Hugging Face model")
        rules = packages.require("transformers.conversion_mapping", "").get_model_conversion_mapping(self.model)
        renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        sources: dict[str, Source] = {}
        states = {key for keys in self._states.values() for key in keys}
        for key in sorted(self.path_of.keys() - states, key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(
                key, renamings, converters, self.model.base_model_prefix, self._built
            )
            if name not in self._built and key in self._built:
                name, pattern = key, None
            if name in self._built:
                sources.setdefault(name, Source([], by_pattern.get(pattern))).keys.append((key, pattern))
        self.rules = [rule for rule in rules if rule.was_used()]
        return sources

    def _check_complete(self, names: set[str]) -> None:
        present = {id(self._built[name]) for name in names}
        if missing := sorted(name for name, tensor in self._built.items() if id(tensor) not in present):
            raise UsageError(
                f"{self._name} lacks {len(missing)} of a causal language model's tensors, such as {missing[0]}: "
                "name the whole model, with its output head"
            )


def _plain(value: Tensor | PackedTensor) -> Tensor:
    return value.unpack(torch.float32) if isinstance(value, PackedTensor) else value


def _paths_by_key(paths: Sequence[Path], name: str) -> Mapping[str, Path]:
    found: dict[str, Path] = {}
    for path in paths:
        try:
            with safetensors.safe_open(path, "pt", backend="pread") as file:
                keys = file.keys()
        except (OSError, safetensors.SafetensorError) as error:
            raise UsageError(f"{path} is not a whole safetensors file: {first_line(error)}") from None
        if twice := found.keys() & keys:
            raise UsageError(f"{name} has {min(twice)} in two of its files: save it again, into an empty folder")
        found |= dict.fromkeys(keys, path)
    return found
