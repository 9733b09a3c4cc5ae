"""Tensors in safetensors files."""

import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from swarm.bus.recipe import TextRecipe
from swarm.checkpoint.borrowed import PIECE, Borrowed, Form
from swarm.errors import UsageError

_RECIPE_KEY = "swarm.recipe"
_MAPPINGS = 16


def write(path: Path, tensors: Mapping[str, Tensor] | Borrowed, recipe: TextRecipe | None = None) -> None:
    """Piece by piece, giving each tensor back when it is written. The library's writer wants them all until its end."""
    source = tensors if isinstance(tensors, Borrowed) else Borrowed(tensors)
    # Widest first, which keeps every tensor aligned. Then those that their owner may be waiting for.
    forms = sorted(source.forms.items(), key=lambda item: (-item[1].dtype.itemsize, item[1].constant, item[0]))
    metadata = {"format": "pt"} | ({_RECIPE_KEY: msgspec.json.encode(recipe).decode()} if recipe else {})
    with path.open("wb") as file:
        file.write(_header(forms, metadata))
        for name, form in forms:
            for start in range(0, form.nbytes, PIECE):
                file.write(source.read(name, start, start + PIECE))
            source.give_back(name)


def _header(forms: list[tuple[str, Form]], metadata: dict[str, str]) -> bytes:
    entries: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for name, form in forms:
        start, end = end, end + form.nbytes
        entries[name] = _description(form.dtype, form.shape) | {"data_offsets": (start, end)}
    text = msgspec.json.encode(entries)
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


@functools.cache
def _sample(dtype: torch.dtype) -> tuple[str, int]:
    """The library's name for a dtype, and how many values it counts in one element: two, for a packed one."""
    blob = safetensors.torch.save({"one": torch.empty(1, dtype=dtype)})
    entry = msgspec.json.decode(blob[8 : -dtype.itemsize])["one"]
    return entry["dtype"], entry["shape"][0]


def _description(dtype: torch.dtype, shape: tuple[int, ...]) -> dict[str, object]:
    name, packed = _sample(dtype)
    return {"dtype": name, "shape": (*shape[:-1], shape[-1] * packed) if shape else ()}


class Reader(Mapping[str, Tensor]):
    """A file's tensors, for going through them once without holding them all."""

    def __init__(self, path: Path) -> None:
        self._path, self._file = path, _open(path)
        self._names = dict.fromkeys(self._file.keys())
        self._stride = path.stat().st_size // _MAPPINGS
        self._taken = 0

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._names:
            raise KeyError(name)
        if self._taken > self._stride:  # what was read stays resident for as long as its mapping of the file lives
            self._file, self._taken = _open(self._path), 0
        tensor: Tensor = self._file.get_tensor(name)
        self._taken += tensor.nbytes
        return tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def read(path: Path) -> dict[str, Tensor]:
    with _open(path) as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118  (not a dict)


def read_recipe(path: Path) -> TextRecipe | None:
    """The built-in model's shape and tokenizer, which travel with its weights."""
    with _open(path) as file:
        text = (file.metadata() or {}).get(_RECIPE_KEY)
    try:
        return None if text is None else msgspec.json.decode(text, type=TextRecipe)
    except msgspec.MsgspecError as error:
        raise UsageError(f"{path} has a damaged description of its model: {error}") from None


def _open(path: Path) -> Any:
    if not path.is_file():
        raise UsageError(f"there are no weights at {path}")
    try:
        return safetensors.safe_open(path, framework="pt")
    except (OSError, safetensors.SafetensorError) as error:
        raise UsageError(f"{path} is not a whole safetensors file: {error}") from None
