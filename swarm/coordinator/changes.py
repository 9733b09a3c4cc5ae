"""What a resume may change, and what it may not."""

import logging
import os
from collections.abc import Iterator
from typing import Any

from swarm.bus.recipe import TextRecipe
from swarm.checkpoint.run_dir import RunDir, stored_settings
from swarm.checkpoint.store import Record
from swarm.config import LLAMA_ONLY, SIZES, Config, hf_source, tokenizer_name
from swarm.coordinator.preflight import OPTIMIZER_SETTINGS, unused_settings
from swarm.coordinator.state import GlobalState
from swarm.errors import UsageError
from swarm.fields import flag
from swarm.tasks import fingerprint, shaping
from swarm.tasks.preparing import default_context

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
    if has_task != (record.recipe is None):
        raise _cannot_resume(
            f"it trains --model {record.recipe.model}, not a Task"
            if record.recipe
            else "it trains a Task of its own, so give --task"
        )
    before, now = (_fixed(each, record.recipe) for each in (record.settings, stored_settings(config)))
    for name in (name for name in before if before[name] != now[name]):
        raise _cannot_resume(f"{flag(name)} was {_shown(before[name])} and is {_shown(now[name])} now")
    recipe = record.recipe
    if recipe and not recipe.hf and (found := shaping.contradiction(config, recipe.llama or recipe)):
        raise _cannot_resume("{} was {} and is {} now".format(*found))


def check_job(state: GlobalState, record: Record) -> None:
    """It also logs the changes to the optimizer's settings, since only the Task tells which of them apply."""
    if difference := state.plan.manifest.difference(record.manifest):
        raise _cannot_resume(difference)
    if state.job.data_digest != record.data_digest:
        raise _cannot_resume("the training text is not the one that it was started on")
    if difference := fingerprint.data_difference(state.job.task.data, record.data_marks):
        raise _cannot_resume(difference)
    run, (unused, _) = RunDir(state.config.run_dir), unused_settings(state.config, state.job.task)
    before = run.record().settings if run.record_file.exists() else record.settings
    for name, value in stored_settings(state.config).items():
        if name in OPTIMIZER_SETTINGS and name not in unused and before.get(name, value) != value:
            log.warning("%s", _change(name, before[name], value))


def describe(before: dict[str, Any], config: Config) -> Iterator[str]:
    """A line for each setting that changes, but for the optimizer's."""
    for name, value in stored_settings(config).items():
        if name not in before or before[name] == value:
            continue
        if name == "init_from" and before[name] == os.path.abspath(hf_source(value or "") or os.sep):
            continue  # a folder that is gone looks like a name on the hub
        if name in ("init_from", "resume_from") and value is not None:
            raise _cannot_resume(f"{flag(name)} is for a new run, and this one has weights of its own")
        if name not in (*_FIXED, *LLAMA_ONLY, *OPTIMIZER_SETTINGS):
            yield _change(name, before[name], value)


def _change(name: str, before: object, now: object) -> str:
    remark = ", and steps are counted anew, as if it had always been" * (name == "batch_size")
    return f"{flag(name)} was {_shown(before)}; from here on it is {_shown(now)}{remark}"


def _fixed(settings: dict[str, Any], recipe: TextRecipe | None) -> dict[str, Any]:
    """The settings that a run cannot change. Naming a default is no change."""
    if recipe is None:
        return {"seed": settings["seed"]}
    if not recipe.hf:  # what is not given is as it was
        inherited = {name: settings[name] or getattr(recipe, name) for name in ("context", "tokenizer")}
        return {"seed": settings["seed"], "model": settings["model"]} | inherited
    if settings["model"] != recipe.model:
        return {"seed": settings["seed"], "model": settings["model"]}
    config = Config(**{name: settings[name] for name in _FIXED})
    derived: dict[str, Any] = {
        "context": config.context or default_context(recipe.hf),
        "tokenizer": tokenizer_name(config),
    }
    if lora := shaping.lora_of(config):
        derived |= {"lora_alpha": lora.alpha, "lora_targets": list(lora.targets)}
    return {name: settings[name] for name in _FIXED} | derived


def _cannot_resume(reason: str) -> UsageError:
    return UsageError(
        f"cannot resume this run: {reason}. To start anew, use another --run-dir (--init-from keeps the weights)"
    )


def _shown(value: object) -> str:
    return "unset" if value in (None, []) else " ".join(value) if isinstance(value, list) else str(value)
