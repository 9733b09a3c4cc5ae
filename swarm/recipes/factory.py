"""Chooses a user's Task, the built-in language model or own loops, and checks that a resumed run has the same one."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

from swarm.config import OPTIMIZER_SETTINGS, TEXT_ONLY, Config, is_non_default, weights_name
from swarm.coordinator.own_loop import LoopRecipe
from swarm.coordinator.recipe import (
    NoModelYetError,
    Recipe,
    RecipeSource,
    Resumed,
    cannot_resume,
    setting_changed,
)
from swarm.errors import UsageError
from swarm.monitor.formatting import shown
from swarm.options import flag
from swarm.recipes.fingerprint import data_difference
from swarm.recipes.job import Job, check_memory, unused_settings
from swarm.recipes.stored import SampleMark, parse_record
from swarm.recipes.task_recipe import TaskRecipe, adapter_weights, stored_weights
from swarm.recipes.text import init_from
from swarm.recipes.text.recipe import TextJob, TextRecipe, fixed_settings, with_moved_base
from swarm.recipes.text.spec import TextSpec
from swarm.storage import checkpoints
from swarm.storage.run_dir import stored_settings
from swarm.task import Task, load_task

log = logging.getLogger(__name__)


def recipe_source(task: Task | None, local_workers: int = 0) -> RecipeSource:
    """Without a `task`, the one that the settings name or describe. `local_workers` need memory on this machine too."""
    return RecipeSource(partial(_open_recipe, task, local_workers), parse_record)


def _open_recipe(task: Task | None, local_workers: int, config: Config, resumed: Resumed | None) -> Recipe:
    has_task = task is not None or config.task is not None
    if resumed and config.own_loop != (resumed.record.loop is not None):
        raise cannot_resume(f"it was started {'without' if config.own_loop else 'with'} --own-loop")
    if config.own_loop:
        if has_task:
            raise UsageError("--own-loop takes no Task: the workers' scripts have the model and the data")
        if not resumed:
            raise NoModelYetError
        return LoopRecipe.resumed(config, resumed.record)
    initial, spec, tokenizer = None, None, None
    if resumed:
        spec, marks = parse_record(resumed.record, resumed.path)
        tokenizer = resumed.tokenizer
        before = resumed.record.settings
        if spec and (moved := with_moved_base(spec, config)):
            spec, before = moved, before | {"model": moved.model}
        _check_same_model(before, spec, config, has_task)
    elif config.init_from is not None and has_task:
        name = weights_name(config.init_from, config)
        initial = adapter_weights(name) or stored_weights(Path(name))
    elif config.init_from is not None:
        initial = init_from.initial_weights(config)
        spec, tokenizer = initial.spec, checkpoints.tokenizer_near(initial.source)
    job = build_job(task, config, spec, tokenizer, is_resume=resumed is not None)
    check_memory(job, config, local_workers)
    recipe = (TaskRecipe if has_task else TextRecipe)(job, config, initial, resumed)
    if resumed:
        _check_same_data(recipe, resumed, marks)
        _log_optimizer_changes(resumed.settings, config, job.task)
    return recipe


def build_job(
    task: Task | None,
    config: Config,
    inherited: TextSpec | None = None,
    tokenizer: Path | None = None,
    is_resume: bool = False,
) -> Job:
    """Without a `task`, the one that `config` names or describes. The other arguments are for a `TextJob`."""
    if task is None and config.task is None:
        return TextJob(config, inherited, tokenizer, is_resume)
    if given := [flag(name) for name in (*TEXT_ONLY, "validation_fraction") if is_non_default(config, name)]:
        raise UsageError(f"{', '.join(given)}: only for the built-in text task; a Task brings its own model and data")
    task = task or load_task(config.task or "")
    if not len(task.data):
        raise UsageError("Task.data is empty")
    return Job(task)


def _check_same_model(before: dict[str, Any], spec: TextSpec | None, config: Config, has_task: bool) -> None:
    """Compares the settings alone, so that a mistake is found before any data is read."""
    if has_task != (spec is None):
        raise cannot_resume(
            f"it trains --model {spec.model}, not a Task" if spec else "it trains a Task of its own, so give --task"
        )
    now = stored_settings(config)
    if spec:
        before, now = fixed_settings(before, spec), fixed_settings(now, spec)
    for name in before if spec else ["seed"]:
        if before[name] != now[name]:
            raise cannot_resume(f"{flag(name)} was {shown(before[name])} and is {shown(now[name])} now")
    if spec and not spec.hf and (found := init_from.contradicting_flag(config, spec.llama or spec)):
        raise cannot_resume("{} was {} and is {} now".format(*found))


def _check_same_data(recipe: TaskRecipe, resumed: Resumed, marks: tuple[SampleMark, ...]) -> None:
    recipe.check_manifest(resumed.record.manifest)  # first, so that the marks' indices are within the data
    if recipe.data_digest != resumed.record.data_digest:
        raise cannot_resume("the training text is not the one that it was started on")
    if difference := data_difference(recipe.job.task.data, marks):
        raise cannot_resume(difference)


def _log_optimizer_changes(before: dict[str, Any], config: Config, task: Task) -> None:
    """The coordinator logs other changes, but only the Task tells which of the optimizer's settings apply."""
    unused, _ = unused_settings(config, task)
    for name, value in stored_settings(config).items():
        if name in OPTIMIZER_SETTINGS and name not in unused and before.get(name, value) != value:
            log.warning("%s", setting_changed(name, before[name], value))
