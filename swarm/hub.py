"""Loading from the Hugging Face hub, or from a folder in its place, and saying plainly why that failed."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from swarm import extras
from swarm.errors import UsageError, first_line

log = logging.getLogger(__name__)

GENERATION_FILE = "generation_config.json"
WEIGHTS_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


@contextmanager
def loading(source: str | Path, failure: str) -> Iterator[None]:
    """Turns any error of a loader into a UsageError. `failure` opens its message, as in "cannot load the model X"."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # the loaders raise nearly every kind
        raise UsageError(f"{failure}: {_reason(source, error)}") from None


def optional_file(source: str, name: str) -> Path | None:
    """None means that the model has no such file. A download that fails raises, so call this inside `loading`."""
    if os.path.isdir(source):
        return Path(source, name) if os.path.lexists(os.path.join(source, name)) else None
    client = _client()
    try:
        return Path(client.hf_hub_download(source, name))
    except client.errors.LocalEntryNotFoundError:  # the hub gave no answer, and the cache does not hold the file
        if client.try_to_load_from_cache(source, name) is not None:  # the cache remembers that there is no such file
            return None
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
    return extras.need("huggingface_hub", "a model on the hub")


def _reason(source: str | Path, error: BaseException) -> str:
    """transformers wraps the hub's errors in plain OSErrors, so this looks through the whole chain of causes."""
    if "trust_remote_code" in str(error):
        return "it needs code of its own, which swarm never runs"
    errors, causes = extras.need("huggingface_hub.errors", "a model on the hub"), [error]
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
