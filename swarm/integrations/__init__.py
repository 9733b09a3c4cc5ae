"""Callbacks that make another library's trainer a worker of a run. Each module loads its library on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from swarm.integrations import lightning as lightning
    from swarm.integrations import transformers as transformers


def __getattr__(name: str) -> Any:
    if name not in ("lightning", "transformers"):
        raise AttributeError(f"module 'swarm.integrations' has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")
