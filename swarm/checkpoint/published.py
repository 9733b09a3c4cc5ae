"""A model as transformers saves it: a folder with config.json and safetensors, here or on the hub."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from swarm import extras, hub
from swarm.checkpoint.tensors import Reader
from swarm.errors import UsageError
from swarm.limits import check_file_size

CONFIG_FILE, GENERATION_FILE, WEIGHTS_FILE = "config.json", hub.GENERATION_FILE, hub.WEIGHTS_FILE


class Shards(Mapping[str, Tensor]):
    """The tensors of several files, each mapped only when it is asked for."""

    def __init__(self, homes: dict[str, Reader]) -> None:
        self._homes = homes

    def __getitem__(self, name: str) -> Tensor:
        return self._homes[name][name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._homes)

    def __len__(self) -> int:
        return len(self._homes)

    def without(self, names: set[str]) -> "Shards":
        return Shards({name: home for name, home in self._homes.items() if name not in names})


class Published:
    def __init__(self, source: str, on_hub: bool) -> None:
        """Of a model on the hub, this fetches only the small files."""
        self.source, self._on_hub = source, on_hub
        self._folder = self._download([CONFIG_FILE, GENERATION_FILE, hub.INDEX_FILE]) if on_hub else Path(source)

    def config(self) -> dict[str, Any]:
        if not (self._folder / CONFIG_FILE).exists():
            raise UsageError(f"{self.source} has no {CONFIG_FILE}: name a whole model; an adapter must be merged first")
        return _read_object(self._folder / CONFIG_FILE)

    def generation(self) -> dict[str, Any] | None:
        """When the hub does not answer, a snapshot is whatever the cache holds, so this asks for a missing file."""
        if (file := self._folder / GENERATION_FILE).exists():
            return _read_object(file)
        with hub.loading(self.source, f"cannot load {GENERATION_FILE} of {self.source}"):
            found = hub.optional_file(self.source, GENERATION_FILE)
        return _read_object(found) if found else None

    def tensors(self) -> Shards:
        """The index says which files to open. What they hold is for the model to judge."""
        is_sharded = (self._folder / hub.INDEX_FILE).exists() and not (self._folder / WEIGHTS_FILE).exists()
        listed = _read_index(self._folder / hub.INDEX_FILE) if is_sharded else {}
        names = sorted(set(listed.values())) or [WEIGHTS_FILE]
        folder = self._download(names, self._folder.name) if self._on_hub else self._folder
        if not is_sharded and not (folder / WEIGHTS_FILE).exists():
            raise hub.no_safetensors(self.source)
        homes: dict[str, Reader] = {}
        for file in names:
            reader = Reader(folder / file)
            homes |= {name: reader for name in reader if name not in homes or listed.get(name) == file}
        return Shards(homes)

    def _download(self, names: list[str], revision: str | None = None) -> Path:
        client = extras.need("huggingface_hub", f"{self.source} is no folder here, and fetching it from the hub")
        with hub.loading(self.source, f"{self.source} is no folder here, and it cannot be fetched from the hub"):
            return Path(client.snapshot_download(self.source, revision=revision, allow_patterns=names))


def _read_object(path: Path) -> dict[str, Any]:
    check_file_size(path)
    try:
        found = json.loads(path.read_bytes())
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(found, dict):
        raise UsageError(f"{path} is not a JSON object")
    return found


def _read_index(path: Path) -> dict[str, str]:
    listed = _read_object(path).get("weight_map")
    if not (isinstance(listed, dict) and listed):
        raise UsageError(f"{path} has no weight_map that gives the file of each tensor")
    for file in listed.values():
        if not (isinstance(file, str) and file.endswith(".safetensors")) or set(file) & set("/\\:*?[\0"):
            raise UsageError(f"{path} lists {file!r}, which is not the name of a safetensors file beside it")
    return listed
