"""The commands that work on a run's stored weights: `swarm eval`, `sample`, `export` and `reshard`."""

import logging
from pathlib import Path
from typing import Any

import msgspec
import torch

from swarm.config import Config, merge_settings
from swarm.coordinator.recipe import Scores
from swarm.errors import UsageError
from swarm.limits import MAX_FACTOR
from swarm.logs import logging_to
from swarm.monitor import formatting
from swarm.optim.placement import Placement, choose_placement
from swarm.optim.shards import unsliceable
from swarm.options import Options, flag
from swarm.recipes.export import check_is_new, export_task
from swarm.recipes.factory import build_job
from swarm.recipes.forward import trained_model, validation_scores
from swarm.recipes.job import Job
from swarm.recipes.stored import parse_record
from swarm.recipes.text.data.tokenizers import END, HfTokenizer, Piece
from swarm.recipes.text.export import export_run
from swarm.recipes.text.language_model import perplexity
from swarm.recipes.text.spec import parse_spec
from swarm.recipes.text.trained import BaseOptions, load_text_model, load_weights, text_spec
from swarm.storage import checkpoints
from swarm.storage.run_dir import RunDir, RunRecord
from swarm.trainer.footprint import check_base_fits
from swarm.trainer.hardware import pick_device, return_freed_memory_to_os

log = logging.getLogger(__name__)

_MAX_SHARDS = 4096


def evaluate(run: str, task: str | None, step: int | None, as_json: bool, **flags: Any) -> None:
    with logging_to("warning"):
        options = _base_options(RunDir(run), **{name: flags.pop(name, None) for name in BaseOptions._fields})
        loss, metrics = score_run(RunDir(run), task, step, options, **flags)
    per_token = perplexity(loss) if RunDir(run).record().recipe else None
    result = {"validation_loss": loss, "validation_perplexity": per_token} | ({"metrics": metrics} if metrics else {})
    text = msgspec.json.format(msgspec.json.encode(result), indent=0).decode()  # with null for NaN and infinity
    print(text if as_json else formatting.validation(loss, per_token, metrics))


def sample_command(
    run: str, prompt: str, length: int, temperature: float, seed: int | None, step: int | None, **flags: str | None
) -> None:
    with logging_to("warning"):
        text = sample(RunDir(run), prompt, length, temperature, seed, step, _base_options(RunDir(run), **flags))
    print("".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text))  # no terminal escapes


def export(
    run: str,
    out: str,
    merge: bool,
    dtype: str | None,
    step: int | None,
    task: str | None = None,
    base: str | None = None,
) -> None:
    record = _record_with_code(folder := RunDir(run), "export")
    _check_lacks_base(folder, {"base": base})
    if record.recipe and task:
        raise UsageError(f"{run} trained a built-in language model, not a Task: leave --task out")
    check_is_new(Path(out))
    with logging_to("warning"):
        if record.recipe:
            written = export_run(folder, Path(out), merge, step, dtype, base)
        else:
            job, _ = _stored_job(folder, record, task, {})
            written = export_task(folder, job.task, Path(out), merge, step, dtype)
    print(f"wrote {written} to {out}")


def sample(
    run: RunDir,
    prompt: str,
    length: int,
    temperature: float,
    seed: int | None,
    step: int | None = None,
    options: BaseOptions | None = None,
) -> str:
    """The prompt with its continuation or, after training on conversations, the reply to it."""
    if length < 0 or not temperature >= 0:
        raise UsageError("--length and --temperature cannot be negative")
    # Beyond these bounds the choice is greedy or uniform anyway, and the division of the logits would overflow.
    temperature = 0.0 if temperature < 1 / MAX_FACTOR else min(temperature, MAX_FACTOR)
    _record_with_code(run, "sample")
    model = load_text_model(run, step, options)
    spec, tokenizer = model.spec, model.tokenizer
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(torch.seed() if seed is None else seed % 2**63)
        if not isinstance(tokenizer, HfTokenizer):
            start = prompt or ("\n" if "\n" in spec.alphabet or not spec.alphabet else spec.alphabet[0])
            ends = model.end_tokens() if spec.conversations else []
            tokens = model.generate(tokenizer.encode(start).tolist(), length, temperature, ends)
            return prompt + tokenizer.decode(tokens).replace(END, "\n")
        prompt = prompt.encode(errors="surrogateescape").decode(errors="replace")  # the C locale leaves bytes
        ends = model.end_tokens()
        if spec.conversations and tokenizer.template:
            return tokenizer.decode(model.generate(tokenizer.encode_prompt(prompt), length, temperature, ends))
        tokens = tokenizer.encode_pieces([Piece("", prompt)])[0].tolist() or [tokenizer.eos_id or 0]
        return tokenizer.decode(tokens + model.generate(tokens, length, temperature, ends))


def score_run(
    run: RunDir, task: str | None, step: int | None = None, options: BaseOptions | None = None, **paths: Any
) -> Scores:
    """The validation loss and metrics of a run's weights."""
    job, config = _stored_job(run, _record_with_code(run, "eval"), task, paths)
    model = (
        load_weights(run, job.spec, step, options or BaseOptions()) if job.spec else trained_model(job.task, run, step)
    )
    scores = validation_scores(job.task, model, job.validation_batch_size(config))
    if scores is None:
        raise UsageError(f"{run.path} has no validation data")
    return scores


def evaluate_run(run: RunDir, task: str | None, step: int | None = None, **paths: list[str] | None) -> float:
    return score_run(run, task, step, None, **paths).loss


def _base_options(run: RunDir, **flags: str | None) -> BaseOptions:
    """A base that the run does not hold may be large, so it goes on the best device unless another is named."""
    if not _check_lacks_base(run, flags):
        return BaseOptions()
    options = BaseOptions(flags.get("base"), flags.get("quantize"), pick_device(flags.get("device")))
    spec = text_spec(run)
    if options.quantize and spec.hf and spec.hf.quantized:
        message = "ignoring --quantize %s: the base model was published in %s, and is used as it is"
        log.warning(message, options.quantize, spec.hf.quantized)
    as_worker: dict[str, Any] = {"quantize": options.quantize or "none"}
    check_base_fits(spec, Options(**as_worker), options.device, other_way="--device cpu")
    return_freed_memory_to_os()
    return options


def _check_lacks_base(run: RunDir, flags: dict[str, str | None]) -> bool:
    lacks_base = bool(run.record().settings.get("adapters_only"))
    if not lacks_base and (given := [flag(name) for name, value in flags.items() if value]):
        raise UsageError(f"{given[0]} is for a run with --adapters-only, and {run.path} holds its whole model")
    return lacks_base


def _record_with_code(run: RunDir, command: str) -> RunRecord:
    """The run's record, unless only its workers know the model."""
    record = run.record()
    if record.settings.get("own_loop"):
        raise UsageError(
            f"`swarm {command}` needs the model's code, which the coordinator of a run with --own-loop never has. Your "
            f"model's load_state_dict takes the weights, which are in {run.final_model} once the run has stopped"
        )
    return record


def _stored_job(
    run: RunDir, record: RunRecord, task: str | None, paths: dict[str, list[str] | None]
) -> tuple[Job, Config]:
    """What the run trained. The task and the data's paths, where given, replace the run's own."""
    config = merge_settings(record.settings, {name: value for name, value in {"task": task, **paths}.items() if value})
    if record.recipe is None and config.task is None:
        raise UsageError(
            f"{run.path} trained a Task that was given in Python: name it with --task FILE.py:NAME. "
            f"Its weights are in {run.final_model} once it has stopped"
        )
    spec = parse_spec(record.recipe, run.record_file)
    return build_job(None, config, spec, run.tokenizer, is_resume=not any(paths.values())), config


def reshard_command(run: str, shards: int, placement: str | None) -> None:
    with logging_to("warning"):
        path, placed = reshard(RunDir(run), shards, placement)
    print(f"{path} has {formatting.plural(shards, 'shard')} of {formatting.min_to_max(placed.loads())} parameters")


def reshard(run: RunDir, shards: int, placement_file: str | None = None) -> tuple[Path, Placement]:
    """The checkpoint keeps its version, so the journal still applies to it."""
    if not 1 <= shards <= _MAX_SHARDS:
        raise UsageError(f"--shards cannot be {shards}: give the number of ranks, from 1 to {_MAX_SHARDS}")
    if run.is_running():
        raise UsageError(f"a coordinator is running on {run.path}: end it first, with `swarm stop`")
    run.record()
    run.claim()
    try:
        if (found := checkpoints.newest_valid(run, parse_record)) is None:
            raise UsageError(f"{run.path} has no checkpoint yet, and starts on any number of ranks")
        path = found.with_suffix("")  # a crash during a save may have left it as step_N.replaced
        for each in (found, path):
            checkpoints.check_replaceable(each)
        checkpoint = checkpoints.load(found)
        whole = unsliceable(checkpoint.shards, checkpoint.placement)
        why = f"{checkpoint.record.optimizer} keeps state for it in other shapes than its own"
        placement = choose_placement(checkpoint.placement.shapes, shards, placement_file, whole, why)
        if placement != checkpoint.placement or path != found:
            checkpoints.save(checkpoint.resharded(placement), path, found / checkpoints.TOKENIZER)
        return path, placement
    finally:
        run.release()
