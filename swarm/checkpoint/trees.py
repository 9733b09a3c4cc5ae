"""An optimizer's state as JSON values that point to tensors."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from swarm.errors import SwarmError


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
