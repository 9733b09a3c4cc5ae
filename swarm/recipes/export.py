"""`swarm export`: a folder that appears whole or not at all, and a Task's model in it by its own `save_pretrained`."""

import dis
import inspect
import logging
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from types import CodeType
from typing import Any

import safetensors
import torch
from torch import nn

from swarm import packages
from swarm.errors import SwarmError, UsageError, first_few
from swarm.recipes.fingerprint import data_difference
from swarm.recipes.forward import seeded_model
from swarm.recipes.frozen_layers import output_head
from swarm.recipes.stored import parse_record
from swarm.recipes.text.hub import GENERATION_FILE
from swarm.recipes.text.models import hf
from swarm.storage import checkpoints, files
from swarm.storage.run_dir import CHECKPOINT_RECORD, RunDir
from swarm.storage.weights import weights_to_use
from swarm.sync import serialize
from swarm.sync.flat import FlatModel
from swarm.task import Task

log = logging.getLogger(__name__)

_SEARCH_DEPTH = 3  # from `Task.collate` to a function that it calls, and on to that function's tokenizer


def export_task(run: RunDir, task: Task, out: Path, merge: bool, step: int | None, dtype: str | None) -> str:
    """Returns what was written, in words."""
    weights, model = weights_to_use(run, step, parse_record), seeded_model(task, run.record().settings["seed"])
    module: Any = getattr(model.module, "_orig_mod", model.module)  # torch.compile's wrapper
    _require_save_pretrained(module, run)
    has_adapter, as_dtype = bool(getattr(module, "peft_config", None)), serialize.DTYPES[dtype] if dtype else None
    as_built = _untrained_digests(model) if has_adapter and not merge else {}
    model.load(weights.tensors, weights.source)
    del weights
    module.eval()
    _warn_if_other_data(run, task)
    for parameter in module.parameters():  # they are views of one vector, which some writers take for tied weights
        parameter.data = parameter.data.clone()
    if has_adapter and merge:
        _require_save_pretrained(module := _merged(module), run)
    elif has_adapter:
        _check_adapter_is_all(module, model, as_built)
    tokenizer = _tokenizer(task)
    with writing_folder(out) as folder:
        if has_adapter and not merge:
            cast(module, as_dtype, only_trained=True).save_pretrained(str(folder))
            (folder / "README.md").unlink(missing_ok=True)  # peft's model card, which is all blanks
        else:
            save_whole(cast(module, as_dtype), folder)
        if tokenizer is not None:
            tokenizer.save_pretrained(str(folder))
    written = "the adapter" if has_adapter and not merge else f"the {type(module).__name__}"
    return written + (", without a tokenizer," if tokenizer is None else f" and its {type(tokenizer).__name__}")


def _require_save_pretrained(module: Any, run: RunDir) -> None:
    if not callable(getattr(module, "save_pretrained", None)):
        best = f", and the best ones in {run.best_model}" if run.best_model.exists() else ""
        raise UsageError(
            f"`swarm export` needs a model with save_pretrained, and this Task's {type(module).__name__} has none. "
            f"Its load_state_dict takes the weights, which are in {run.final_model} once the run has stopped{best}"
        )


def _warn_if_other_data(run: RunDir, task: Task) -> None:
    """The folder's config comes from the Task as it is now, and may hold what the data decides, such as label names."""
    if (path := checkpoints.newest_valid(run, parse_record)) is None:
        return
    record = files.read_json(path / CHECKPOINT_RECORD, checkpoints.CheckpointRecord)
    _, marks = parse_record(record, path)
    if len(task.data) != record.manifest.samples or data_difference(task.data, marks):
        log.warning("the Task has other data than the run trained on: check the exported config, such as its labels")


def _merged(module: Any) -> Any:
    if not hasattr(module, "merge_and_unload"):
        raise UsageError("--merge needs an adapter that peft can merge, such as get_peft_model's LoRA: leave it out")
    has_head = output_head(module.get_base_model()) is not None
    return hf.merged(module) if has_head else module.merge_and_unload()


def _untrained_digests(model: FlatModel) -> dict[str, bytes]:
    return serialize.digests({name: each for name, each in model.state().items() if name not in model.trained})


def _check_adapter_is_all(module: Any, model: FlatModel, as_built: dict[str, bytes]) -> None:
    """peft saves only what it knows of. A parameter that the Task has unfrozen by itself would be lost, and so would
    the statistics of a BatchNorm in the base, or a base that came with --init-from.
    """
    if any(config.is_prompt_learning for config in module.peft_config.values()):
        return  # peft saves the prompt that these parameters compute
    state_of = partial(packages.require("peft", "swarm export").get_peft_model_state_dict, module)
    saved = {tensor.data_ptr() for name in module.peft_config for tensor in state_of(adapter_name=name).values()}
    tensors = model.trained | model.frozen | model.buffers()
    changed = [name for name, digest in _untrained_digests(model).items() if digest != as_built[name]]
    for verb, names in (("trained", model.trained), ("changed", changed)):
        if lost := [name for name in names if tensors[name].data_ptr() not in saved]:
            raise UsageError(
                f"the run also {verb} {first_few(lost)}, which an adapter's folder would lack: "
                "give --merge to write the whole model, or train with those layers in peft's modules_to_save"
            )


def _tokenizer(task: Task) -> Any:
    """The tokenizer or processor that the Task's `collate` or data uses. None if there is none, or several."""
    level: list[Any] = [task.collate, task.data]
    for _ in range(_SEARCH_DEPTH):
        found = {id(each): each for each in level if _is_tokenizer(each)}
        if len(found) > 1:
            log.warning("the Task uses %d tokenizers or processors: save the right ones into the folder", len(found))
            return None
        if found:
            return next(iter(found.values()))
        level = [each for holder in level for each in _used_by(holder)]
    return None


def _is_tokenizer(value: object) -> bool:
    return hasattr(type(value), "save_pretrained") and callable(value) and not isinstance(value, nn.Module)


def _used_by(holder: Any) -> list[Any]:
    """A function's variables, or an object's attributes and the methods by which it gives samples or batches."""
    if isinstance(holder, partial):
        return [holder.func, *holder.args, *holder.keywords.values()]
    if inspect.ismethod(holder):
        return [holder.__self__, holder.__func__]
    if inspect.isfunction(holder):
        with suppress(ValueError):  # from a variable that was never assigned
            nonlocals = [cell.cell_contents for cell in holder.__closure__ or ()]
            return [*nonlocals, *map(holder.__globals__.get, _global_names(holder.__code__))]
    if inspect.ismodule(holder) or inspect.isclass(holder) or not hasattr(holder, "__dict__"):
        return []
    return [*vars(holder).values(), *(getattr(type(holder), name, None) for name in ("__call__", "__getitem__"))]


def _global_names(code: CodeType) -> Iterator[str]:
    """With those in its comprehensions and inner functions, which `inspect.getclosurevars` leaves out."""
    yield from (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _global_names(inner)


def cast(module: Any, dtype: torch.dtype | None, only_trained: bool = False) -> Any:
    for name, parameter in module.named_parameters():
        if dtype and parameter.is_floating_point() and (parameter.requires_grad or not only_trained):
            parameter.data = serialize.rounded(name, parameter.data, dtype)
    return module


def save_whole(module: Any, folder: Path) -> None:
    """transformers reads generation settings that it refuses to write, and published models have them."""
    generation: Any = getattr(module, "generation_config", None)
    if has_generation := hasattr(generation, "to_json_file"):
        module.generation_config = type(generation)()
    module.save_pretrained(str(folder))
    if has_generation:
        generation.to_json_file(folder / GENERATION_FILE)


def check_is_new(out: Path) -> None:
    out = Path(os.path.realpath(out))
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise UsageError(f"{out} exists and is not an empty folder: choose a new one")


@contextmanager
def writing_folder(out: Path) -> Iterator[Path]:
    """Gives a folder under another name, whose content becomes `out` if the block ends well."""
    check_is_new(out := Path(os.path.realpath(out)))
    draft = files.temporary_path(out)
    try:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        yield draft
        _apply_umask(draft)
        if out.exists():  # it may be a shell's working directory, so it is filled and not replaced
            for entry in list(draft.iterdir()):
                shutil.move(entry, out)
            files.sync_within(out)  # after the move, which is a copy if `out` is a mount point
        else:
            files.sync_within(draft)
            files.publish(draft, out)
    except (OSError, safetensors.SafetensorError) as error:
        raise SwarmError(f"cannot write {out}: {getattr(error, 'strerror', None) or error}") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _apply_umask(folder: Path) -> None:
    """safetensors makes files that only their owner can read. Each gets the mode that the umask gives a new file."""
    probe = folder / ".mode"  # asking for the umask would change it, for every thread
    probe.touch()
    mode = probe.stat().st_mode
    probe.unlink()
    for file in filter(Path.is_file, folder.rglob("*")):
        if file.stat().st_mode != mode:  # a file system without modes may refuse chmod
            file.chmod(stat.S_IMODE(mode))
