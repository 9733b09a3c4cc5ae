"""Recognising a quantised model by its config.json."""

from typing import Any

from swarm.errors import UsageError

_KEYS = ("quantization_config", "compression_config")  # the second is compressed-tensors' older name for the first


def refuse_quantised(config: dict[str, Any], source: str) -> None:
    """A model with several parts has a config for each, such as `text_config`, and any of them may be quantised."""
    if any(config.get(key) for key in _KEYS):
        raise UsageError(f"{source} is quantised: name the model that it was made from")
    for part in config.values():
        if isinstance(part, dict):
            refuse_quantised(part, source)
