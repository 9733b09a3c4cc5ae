"""Tensors on their way to and from safetensors files.

A checkpoint or a snapshot is written on another thread, straight from the live tensors (`CopyOnWriteTensors`). An
optimizer's state is stored as tensors, plus a tree of JSON values that points to them (`split_tree`, `join_tree`).
"""

import functools
import threading
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from swarm.errors import SwarmError, UsageError
from swarm.optim.shards import LazyTensors
from swarm.storage.files import StoredRecipe
from swarm.sync import serialize

CHUNK_BYTES = 2**20
# The owner waits this long for a reader, plus the unread bytes at this rate. Then it copies them instead.
_PATIENCE_S = 0.25
_SLOWEST_BYTES_PER_S = 200e6
_RECIPE_KEY = "swarm.recipe"
_MAPPINGS = 16  # a `Reader` maps its file anew this many times


class TensorInfo(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    nbytes: int
    constant: bool


class CopyOnWriteTensors:
    """Lets another thread read tensors as they were at one moment, normally without a copy of them.

    The owner calls `detach` before it changes them. By then the reader is usually done, since writing to the page
    cache takes far less time than a round. Otherwise the owner waits a little, and copies what is still unread.
    """

    def __init__(self, tensors: Mapping[str, Tensor], constant: Collection[str] = ()) -> None:
        """The `constant` ones never change, so they are neither waited for nor copied."""
        self.infos = {
            name: TensorInfo(t.dtype, tuple(t.shape), t.nbytes, name in constant) for name, t in tensors.items()
        }
        self._tensors = dict(tensors)
        self._shared = {name for name, info in self.infos.items() if info.nbytes and not info.constant}
        self._changed = threading.Condition()

    def read(self, name: str, start: int, stop: int) -> bytes:
        """A copy of these bytes, so that a reader that is stuck on a disk or a socket does not block the owner."""
        with self._changed:
            tensor = self._tensors[name] = self._tensors[name].contiguous()
            return bytes(serialize.raw_bytes(tensor)[start:stop])

    def release(self, name: str | None = None) -> None:
        """The reader has no more use for this tensor, or for any of them if no name is given."""
        with self._changed:
            for each in list(self._tensors) if name is None else [name]:
                del self._tensors[each]
                self._shared.discard(each)
            if not self._shared:
                self._changed.notify_all()

    def detach(self) -> None:
        """Wait for the reader, or copy what it has not read. Afterwards the owner may change its tensors."""
        with self._changed:
            unread = sum(self.infos[name].nbytes for name in self._shared)
            self._changed.wait_for(lambda: not self._shared, _PATIENCE_S + unread / _SLOWEST_BYTES_PER_S)
            self.copy_unread()

    def copy_unread(self) -> None:
        with self._changed:
            self._tensors |= serialize.host_copy({name: self._tensors[name] for name in self._shared})
            self._shared.clear()
            self._changed.notify_all()


class LazySource(CopyOnWriteTensors):
    """Lazy tensors as a source for `write`. Only the one that is being written is in memory."""

    def __init__(self, tensors: LazyTensors) -> None:
        super().__init__(tensors.meta)
        self._lazy = tensors
        self._current: dict[str, Tensor] = {}

    def read(self, name: str, start: int, stop: int) -> bytes:
        if name not in self._current:
            self._current.clear()
            self._current[name] = self._lazy[name].contiguous()
        return bytes(serialize.raw_bytes(self._current[name])[start:stop])

    def release(self, name: str | None = None) -> None:
        self._current.clear()


def write(
    path: Path,
    tensors: Mapping[str, Tensor] | CopyOnWriteTensors,
    recipe: StoredRecipe = None,
    metadata: dict[str, str] | None = None,
) -> None:
    """Write in chunks, releasing each tensor once it is written. safetensors' writer would hold all until the end."""
    source = tensors if isinstance(tensors, CopyOnWriteTensors) else CopyOnWriteTensors(tensors)
    # Widest first, which keeps every tensor aligned. Within a width, those that their owner may be waiting for.
    infos = sorted(source.infos.items(), key=lambda item: (-item[1].dtype.itemsize, item[1].constant, item[0]))
    metadata = {"format": "pt"} | (metadata or {})
    metadata |= {_RECIPE_KEY: msgspec.json.encode(recipe).decode()} if recipe else {}
    with path.open("wb") as file:
        file.write(_header(infos, metadata))
        for name, info in infos:
            for start in range(0, info.nbytes, CHUNK_BYTES):
                file.write(source.read(name, start, start + CHUNK_BYTES))
            source.release(name)


def _header(infos: list[tuple[str, TensorInfo]], metadata: dict[str, str]) -> bytes:
    entries: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for name, info in infos:
        start, end = end, end + info.nbytes
        dtype, packed = _safetensors_dtype(info.dtype)
        shape = (*info.shape[:-1], info.shape[-1] * packed) if info.shape else ()
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": (start, end)}
    text = msgspec.json.encode(entries)
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


@functools.cache
def _safetensors_dtype(dtype: torch.dtype) -> tuple[str, int]:
    """The library's name for a dtype, and how many values it counts in one element: two, for a packed one."""
    blob = safetensors.torch.save({"one": torch.empty(1, dtype=dtype)})
    entry = msgspec.json.decode(blob[8 : -dtype.itemsize])["one"]
    return entry["dtype"], entry["shape"][0]


def read(path: Path) -> dict[str, Tensor]:
    with _open(path) as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118  (not a dict)


def read_metadata(path: Path) -> dict[str, str]:
    with _open(path) as file:
        return file.metadata() or {}


def read_recipe(path: Path) -> StoredRecipe:
    """The built-in model's shape and tokenizer, which travel with its weights."""
    text = read_metadata(path).get(_RECIPE_KEY)
    try:
        return None if text is None else msgspec.json.decode(text, type=dict[str, Any])
    except msgspec.MsgspecError as error:
        raise UsageError(f"{path} has a damaged description of its model: {error}") from None


class Reader(Mapping[str, Tensor]):
    """A file's tensors, for reading each once without keeping them all in memory."""

    def __init__(self, path: Path) -> None:
        self._path, self._file = path, _open(path)
        self._names = dict.fromkeys(self._file.keys())
        self._bytes_per_mapping = path.stat().st_size // _MAPPINGS
        self._bytes_read = 0

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._names:
            raise KeyError(name)
        if self._bytes_read > self._bytes_per_mapping:  # pages stay resident for as long as their mapping lives
            self._file, self._bytes_read = _open(self._path), 0
        tensor: Tensor = self._file.get_tensor(name)
        self._bytes_read += tensor.nbytes
        return tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _open(path: Path) -> Any:
    if not path.is_file():
        raise UsageError(f"there are no weights at {path}")
    try:
        return safetensors.safe_open(path, framework="pt")
    except (OSError, safetensors.SafetensorError) as error:
        raise UsageError(f"{path} is not a whole safetensors file: {error}") from None


def split_tree(tree: Any, tensors: dict[str, Tensor], path: str = "") -> Any:
    """`tree` as JSON values. Its tensors are put in `tensors`, not copied, and named by their paths."""
    if isinstance(tree, Tensor):
        tensors[path] = tree.detach()
        return {"$tensor": path}
    if isinstance(tree, dict) and all(isinstance(key, str) for key in tree):
        return {key: split_tree(value, tensors, f"{path}/{key}".lstrip("/")) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return [split_tree(value, tensors, f"{path}/{index}") for index, value in enumerate(tree)]
    if isinstance(tree, float) and tree - tree != 0:  # JSON has no infinity
        return {"$float": repr(tree)}
    if tree is None or isinstance(tree, str | int | float):
        return tree
    raise SwarmError(f"the optimizer's {path} is a {type(tree).__name__}, which a checkpoint cannot hold")


def join_tree(tree: Any, tensors: Mapping[str, Tensor], copy: bool = True) -> Any:
    """The inverse of `split_tree`."""
    match tree:
        case {"$tensor": str(path)}:
            return tensors[path].clone() if copy else tensors[path]
        case {"$float": str(text)}:
            return float(text)
        case dict():
            return {key: join_tree(value, tensors, copy) for key, value in tree.items()}
        case list():
            return [join_tree(value, tensors, copy) for value in tree]
    return tree
