"""What a resume may change, and what it may not."""

import logging
import os
from typing import Any

from swarm.bus.recipe import TextRecipe
from swarm.checkpoint.run_dir import stored_settings
from swarm.checkpoint.store import Record
from swarm.config import LLAMA_ONLY, SIZES, Config, hf_source, sizes, tokenizer_name
from swarm.coordinator.state import GlobalState
from swarm.errors import UsageError
from swarm.fields import flag
from swarm.tasks import fingerprint, shaping
from swarm.tasks.preparing import default_context, lora_of

log = logging.getLogger(__name__)

_FIXED = (
    "seed",
    "model",
    *SIZES,
    "context",
    "tokenizer",
    "lora_rank",
    "lora_alpha",
    "lora_targets",
)


def check_settings(record: Record, config: Config, has_task: bool) -> None:
    before, now = (_fixed(each, record.recipe) for each in (record.settings, stored_settings(config)))
    for name in (name for name in before if before[name] != now[name]):
        raise _cannot_resume(f"{flag(name)} was {_shown(before[name])} and is {_shown(now[name])} now")
    if record.recipe and record.recipe.llama and (found := shaping.contradiction(config, record.recipe.llama)):
        raise _cannot_resume("{} was {} and is {} now".format(*found))
    if record.recipe is None and not has_task:
        raise _cannot_resume("it trains a Task of its own, so give --task")


def check_job(state: GlobalState, record: Record) -> None:
    if difference := state.plan.manifest.difference(record.manifest):
        raise _cannot_resume(difference)
    if state.job.data_digest != record.data_digest:
        raise _cannot_resume("the training text is not the one that it was started on")
    if difference := fingerprint.data_difference(state.job.task.data, record.data_marks):
        raise _cannot_resume(difference)


def report(before: dict[str, Any], config: Config) -> None:
    for name, value in stored_settings(config).items():
        if name not in before or before[name] == value:
            continue
        if name == "init_from" and before[name] == os.path.abspath(hf_source(value or "") or os.sep):
            continue  # a folder that is gone looks like a name on the hub
        if name in ("init_from", "resume_from") and value is not None:
            raise _cannot_resume(f"{flag(name)} is for a new run, and this one has weights of its own")
        if name not in (*_FIXED, *LLAMA_ONLY):
            log.warning("%s was %s; from here on it is %s", flag(name), _shown(before[name]), _shown(value))


def _fixed(settings: dict[str, Any], recipe: TextRecipe | None) -> dict[str, Any]:
    """The settings that a run cannot change. Naming a default is no change."""
    if recipe is None:
        return {"seed": settings["seed"]}
    if recipe.llama:  # what is not given is as it was
        inherited = {name: settings[name] or getattr(recipe, name) for name in ("context", "tokenizer")}
        return {"seed": settings["seed"], "model": settings["model"]} | inherited
    if settings["model"] != recipe.model:
        return {"seed": settings["seed"], "model": settings["model"]}
    config = Config(**{name: settings[name] for name in _FIXED})
    derived: dict[str, Any] = {
        **dict(zip(SIZES, sizes(config), strict=True)),
        "context": config.context or default_context(recipe.hf),
        "tokenizer": tokenizer_name(config),
    }
    if lora := lora_of(config):
        derived |= {"lora_alpha": lora.alpha, "lora_targets": list(lora.targets)}
    return {name: settings[name] for name in _FIXED} | derived


def _cannot_resume(reason: str) -> UsageError:
    return UsageError(
        f"cannot resume this run: {reason}. To start anew, use another --run-dir (--init-from keeps the weights)"
    )


def _shown(value: object) -> str:
    return "unset" if value in (None, []) else " ".join(value) if isinstance(value, list) else str(value)
