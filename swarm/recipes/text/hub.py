"""Reads a model as transformers saves it, from a folder or the Hugging Face hub, and explains why that failed."""

import json
import logging
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from swarm import packages
from swarm.errors import UsageError, first_line
from swarm.limits import check_file_size
from swarm.storage.tensors import Reader

log = logging.getLogger(__name__)

CONFIG_FILE, GENERATION_FILE = "config.json", "generation_config.json"
WEIGHTS_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


class ModelFolder:
    def __init__(self, source: str, on_hub: bool) -> None:
        """For a model on the hub, this fetches only the small files. `tensors` fetches the weights."""
        self.source, self._on_hub = source, on_hub
        self._folder = snapshot(source, [CONFIG_FILE, GENERATION_FILE, INDEX_FILE]) if on_hub else Path(source)

    def config(self) -> dict[str, Any]:
        if not (self._folder / CONFIG_FILE).exists():
            raise UsageError(f"{self.source} has no {CONFIG_FILE}: name a whole model; an adapter must be merged first")
        return read_object(self._folder / CONFIG_FILE)

    def generation(self) -> dict[str, Any] | None:
        """When the hub does not answer, a snapshot is whatever the cache holds, so this asks for a missing file."""
        if (file := self._folder / GENERATION_FILE).exists():
            return read_object(file)
        with loading(self.source, f"cannot load {GENERATION_FILE} of {self.source}"):
            found = optional_file(self.source, GENERATION_FILE)
        return read_object(found) if found else None

    def tensors(self) -> "LazyTensors":
        """The index only says which files to open. The caller checks that they hold the right tensors."""
        is_sharded = (self._folder / INDEX_FILE).exists() and not (self._folder / WEIGHTS_FILE).exists()
        weight_map = _read_index(self._folder / INDEX_FILE) if is_sharded else {}
        names = sorted(set(weight_map.values())) or [WEIGHTS_FILE]
        folder = snapshot(self.source, names, self._folder.name) if self._on_hub else self._folder
        if not is_sharded and not (folder / WEIGHTS_FILE).exists():
            raise no_safetensors(self.source)
        readers: dict[str, Reader] = {}
        for file in names:
            reader = Reader(folder / file)
            readers |= {name: reader for name in reader if name not in readers or weight_map.get(name) == file}
        return LazyTensors(readers)


class LazyTensors(Mapping[str, Tensor]):
    """The tensors of several safetensors files. Each is memory-mapped only when it is asked for."""

    def __init__(self, readers: dict[str, Reader]) -> None:
        self._readers = readers

    def __getitem__(self, name: str) -> Tensor:
        return self._readers[name][name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)

    def without(self, names: set[str]) -> "LazyTensors":
        return LazyTensors({name: reader for name, reader in self._readers.items() if name not in names})


@contextmanager
def loading(source: str | Path, failure: str) -> Iterator[None]:
    """Turns any error of a loader into a UsageError. `failure` opens its message, as in "cannot load the model X"."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # the loaders raise nearly every kind
        raise UsageError(f"{failure}: {_reason(source, error)}") from None


def snapshot(source: str, names: list[str], revision: str | None = None) -> Path:
    """The folder in the hub's cache that has those of these files, or patterns, that exist."""
    client = packages.require("huggingface_hub", f"{source} is no folder here, and fetching it from the hub")
    with loading(source, f"{source} is no folder here, and it cannot be fetched from the hub"):
        return Path(client.snapshot_download(source, revision=revision, allow_patterns=names))


def is_model_name(source: str) -> bool:
    return bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source))


def commit_of(source: str, revision: str | None) -> str | None:
    """The commit that a model's branch or tag is at now. None for a folder. Call this inside `loading`."""
    return (
        None
        if os.path.isdir(source) or not (file := optional_file(source, CONFIG_FILE, revision))
        else file.parent.name
    )


def weight_files(source: str, revision: str | None) -> list[str]:
    """Their names, which this tells without fetching them. Call it inside `loading`."""
    if revision:  # transformers prefers the single file to an index
        is_single = bool(cached_file(source, WEIGHTS_FILE, revision) or listed_file(source, WEIGHTS_FILE, revision))
    else:
        is_single = Path(source, WEIGHTS_FILE).exists()
    index = None if is_single else optional_file(source, INDEX_FILE, revision)
    return sorted(set(_read_index(index).values())) if index else [WEIGHTS_FILE]


def listed_file(source: str, name: str, revision: str) -> tuple[int, str] | None:
    """A file's size and its hash, as the hub lists them. None if the hub does not say."""
    client = _client()
    with suppress(Exception):  # the caller then asks for the file itself, which explains what is wrong
        listed = client.get_hf_file_metadata(client.hf_hub_url(source, name, revision=revision))
        return int(listed.size), str(listed.etag)
    return None


def cached_file(source: str, name: str, revision: str) -> Path | None:
    found = _client().try_to_load_from_cache(source, name, revision=revision)
    return Path(found) if isinstance(found, str) else None


def download(source: str, name: str, revision: str, is_damaged: bool) -> Path:
    """Into the hub's cache, which other programs share. `is_damaged` replaces the copy that is there."""
    with loading(source, f"cannot download {name} of {source}"):
        return Path(_client().hf_hub_download(source, name, revision=revision, force_download=is_damaged))


def optional_file(source: str, name: str, revision: str | None = None) -> Path | None:
    """None means that the model has no such file. A download that fails raises, so call this inside `loading`."""
    if os.path.isdir(source):
        return Path(source, name) if os.path.lexists(os.path.join(source, name)) else None
    client = _client()
    try:
        return Path(client.hf_hub_download(source, name, revision=revision))
    except client.errors.LocalEntryNotFoundError:  # the hub gave no answer, and the cache does not hold the file
        if client.try_to_load_from_cache(source, name, revision=revision) is not None:
            return None  # the cache remembers that there is no such file
        if not client.is_offline_mode():
            raise
        log.warning("HF_HUB_OFFLINE is set and the cache has no %s for %s: assuming that it has none", name, source)
        return None
    except client.errors.EntryNotFoundError:
        return None


def no_safetensors(source: str) -> UsageError:
    return UsageError(
        f"{source} has neither {WEIGHTS_FILE} nor {INDEX_FILE}, and swarm reads no pickles such as "
        "pytorch_model.bin: load it with transformers, and write it again with save_pretrained"
    )


def _client() -> Any:
    return packages.require("huggingface_hub", "a model on the hub")


def _reason(source: str | Path, error: BaseException) -> str:
    """transformers wraps the hub's errors in plain OSErrors, so this looks through the whole chain of causes."""
    if "trust_remote_code" in str(error):
        return "it needs code of its own, which swarm never runs"
    errors, causes = packages.require("huggingface_hub.errors", "a model on the hub"), [error]
    while (cause := causes[-1].__cause__) and cause not in causes:
        causes.append(cause)
    for cause in causes:
        if isinstance(cause, errors.GatedRepoError):
            return f"it is gated. Ask for access on the hub's page for {source}, then {_LOG_IN}"
        if isinstance(cause, errors.RepositoryNotFoundError):
            return f"neither this machine nor the hub has it. Check the name; if the model is private, {_LOG_IN}"
        if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code in (401, 403):
            return f"the hub denies access. With a token that may read it, {_LOG_IN}"
    if any(isinstance(cause, errors.LocalEntryNotFoundError) for cause in causes):
        if _client().is_offline_mode():
            return "the cache does not hold it, and HF_HUB_OFFLINE is set. Check the name, or unset that variable"
        return f"the download failed ({first_line(causes[-1])}). Check the connection and try again"
    return first_line(error)


def read_object(path: Path) -> dict[str, Any]:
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
    weight_map = read_object(path).get("weight_map")
    if not (isinstance(weight_map, dict) and weight_map):
        raise UsageError(f"{path} has no weight_map that gives the file of each tensor")
    for file in weight_map.values():
        if not (isinstance(file, str) and file.endswith(".safetensors")) or set(file) & set("/\\:*?[\0"):
            raise UsageError(f"{path} lists {file!r}, which is not the name of a safetensors file beside it")
    return weight_map
