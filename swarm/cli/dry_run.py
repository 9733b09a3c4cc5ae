"""`--dry-run`: estimates a run's memory, disk, traffic and time.

A pretrained or large language model is described from its config, and is neither built nor fetched. A Task has no
config, so it takes a real step on this machine, and so does a small built-in model, which gives a truer time.
"""

import dataclasses
import gc
import logging
import math
import os
from typing import NamedTuple

import numpy as np
import psutil
import torch

from swarm import host
from swarm.bus.messages import OptimizerSettings
from swarm.cli import gpu_choices
from swarm.codec import Codec, Layout
from swarm.config import Config, checkpoint_interval, codecs, explicit_settings, hf_source, min_local_steps
from swarm.coordinator.modes import MODES
from swarm.monitor import formatting
from swarm.monitor.formatting import plural
from swarm.optim import soap
from swarm.optim.inner import LowMemoryOptimizer
from swarm.optim.whitening import derived_strength
from swarm.options import Count, Options, convert
from swarm.recipes.factory import build_job
from swarm.recipes.job import (
    Job,
    ModelSize,
    check_lbfgs,
    check_round_memory,
    log_warnings,
    optimizer_settings,
    plan_validation,
)
from swarm.recipes.stored import parse_record
from swarm.recipes.text import language_model
from swarm.recipes.text.hub import CONFIG_FILE
from swarm.recipes.text.models import hf
from swarm.recipes.text.recipe import TextJob
from swarm.recipes.text.spec import TextSpec, parse_spec
from swarm.storage import checkpoints, frozen
from swarm.storage.run_dir import RunDir
from swarm.storage.weights import read_recipe
from swarm.sync.flat import CPU, FlatModel
from swarm.trainer import build, footprint, hardware, rehearsal
from swarm.trainer.local_steps import TRAINERS
from swarm.trainer.micro_batches import MicroBatchRunner, fitting_micro_batch
from swarm.worker.identity import describe_hardware
from swarm.worker.weights import SYNCS

log = logging.getLogger(__name__)

# In copies of the trained weights: on the coordinator (master weights, replica, the round's sum and recent commits), on
# a worker (weights, replica and gradient), and in a checkpoint. Each includes the optimizer's state and error feedback.
_COPIES = {"delta": (5, 5, 3), "gradient": (7, 4, 4)}
_MATRIX_STATE_COPIES = {"soap": 1.5, "muon": -0.5}  # beyond AdamW's, for a model that is too large to build here
_BACKWARD_FACTOR = 2  # backward's temporaries, over what forward saves
_LARGEST_REHEARSED = 2 * 10**8  # parameters of a built-in model
_REHEARSAL_COPIES = 6  # of the trained weights, at the peak of a dry run's step on the CPU
_GPU_REHEARSAL_COPIES = 2  # in host memory, beside a GPU
_ENCODED_VALUES = 2**20  # a larger model's encoded bytes are scaled up from this many values
_YEAR_S = 365.25 * 24 * 3600


class Estimate(NamedTuple):
    trained: int
    frozen: int
    samples: int
    steps: int
    epochs: float
    workers: int
    device: str
    micro_batch: int
    coordinator_bytes: float
    worker_bytes: float
    disk_bytes: float  # at most
    final_disk_bytes: float
    token_bytes: int
    worker_cache_bytes: int
    join_bytes: int
    up_bytes: float  # of one worker in a round
    down_bytes: float
    round_s: float
    run_s: float
    link_bits_per_s: float
    is_timed: bool  # or else the times are lower bounds, from the speed of one matrix product
    overlaps: bool
    recommends_soap: bool
    adapters_only: tuple[float, float] | None  # the coordinator's memory and the disk, if the run could have that flag
    gpu_choices: list[gpu_choices.Choice]
    context: int

    def __str__(self) -> str:
        size = formatting.size
        passes = f"{self.epochs:.3g} {'pass' if f'{self.epochs:.3g}' == '1' else 'passes'}"
        disk = (
            f"about {size(self.final_disk_bytes)} for the run directory at the end, and up to {size(self.disk_bytes)}"
        )
        if self.token_bytes:
            disk += f"; {size(self.token_bytes)} of tokens in the cache"
        if self.worker_cache_bytes:
            disk += f"; {size(self.worker_cache_bytes)} in each worker's cache"
        lines = {
            "parameters": f"{self.trained:,} trained" + (f", {self.frozen:,} frozen" if self.frozen else ""),
            "length": f"{plural(self.steps, 'step')}: {passes} over {plural(self.samples, 'sample')}",
            "coordinator memory": f"about {size(self.coordinator_bytes)}",
            "worker memory": f"about {size(self.worker_bytes)}, with {plural(self.micro_batch, 'sample')} in a pass",
            "disk": disk,
            "a worker's first download": f"up to {size(self.join_bytes)}",
            "a worker's bytes a round": f"{size(self.up_bytes)} up, {size(self.down_bytes)} down",
        }
        lines |= self._timings()
        if self.recommends_soap:
            lines["recommended"] = "--optimizer soap, which pretrains to a lower loss in the same steps"
            if self.overlaps and derived_strength(self.workers):  # only delta mode overlaps
                lines["recommended"] += "; with a tuned --lr, also --outer-whitening auto"
        if self.adapters_only:
            memory, disk = map(size, self.adapters_only)
            lines["with --adapters-only"] = f"about {memory} for the coordinator, and {disk} for the run directory"
        table = ["", *gpu_choices.table(self.gpu_choices, self.context)] if self.gpu_choices else []
        return "\n".join([*(f"{label:<28}{text}" for label, text in lines.items()), *table])

    def _timings(self) -> dict[str, str]:
        at_least, at_most = ("", "") if self.is_timed else ("not measured; at least ", "at most ")
        link = formatting.size(self.link_bits_per_s).replace("B", "bit/s")
        return {
            "time": f"{at_least}{_duration(self.round_s)} a round and {_duration(self.run_s)} in all, "
            f"with {plural(self.workers, 'worker')} like this machine ({self.device})",
            "slowest link that keeps up": f"{at_most}{link} for each worker, "
            f"and {self.workers} times that for the coordinator"
            + ("" if self.overlaps else "; on it, an exchange doubles the time of a round"),
        }


def _duration(seconds: float) -> str:
    if seconds > 2 * _YEAR_S:
        return f"{seconds / _YEAR_S:,.0f} years"
    return f"{seconds:.2g} s" if seconds < 10 else formatting.duration(seconds)


class _Model(NamedTuple):
    """What the estimate needs to know of the model, from `_measure` or from `_count`."""

    trained: int
    frozen: int
    frozen_bytes: float  # as the model is built
    stored_frozen_bytes: float
    up_bytes: float  # of a contribution
    commit_bytes: float
    matrix_state_bytes: float  # what SOAP keeps beyond AdamW's state; negative for Muon, which keeps less
    worker_bytes: float  # of tensors, without that
    micro_batch: int
    sample_s: float
    matrix_step_s: float = 0.0
    buffer_bytes: int = 0
    shapes: footprint.Shapes | None = None  # only from `_count`


class _Disk(NamedTuple):
    """The run directory's bytes."""

    trained: float  # at the end
    base: float  # at the end, of frozen weights
    being_written: float  # on top of those, at the most


def estimate(config: Config, workers: int, options: Options) -> Estimate:
    """For this many workers, each like this machine. It writes nothing but the cache of tokens."""
    workers, device = max(workers, config.min_workers), hardware.pick_devices(options.device)[0]
    convert("workers", workers, Count)
    torch.set_num_threads(hardware.pick_threads(options.threads))
    job = _job(config)
    check_lbfgs(config, job.task)
    check_round_memory(job, config, workers, workers_here=1)
    is_exact = all(spec.exact for spec in codecs(config))
    if options.ranks > 1:
        log.warning("the figures are for a worker of one rank that holds the whole model")
    options = dataclasses.replace(options, parallel=Options.parallel)
    counted = job.model_size  # first, since that imports the model's code, as every process of the run will
    program_bytes = psutil.Process().memory_info().rss
    options = build.fit_options(options, job.task, job.spec, TRAINERS[config.mode].has_optimizer, is_exact, device)
    build.check_optimizer_options(options, config.optimizer)
    model = _measure_or_count(job, counted, config, options, device, share=-(-config.batch_size // workers))

    size, steps = 4 * model.trained, job.steps(config)
    coordinator_copies, _, checkpoint_copies = _COPIES[config.mode]
    round_steps = min(steps, min_local_steps(config))
    round_samples, rounds = round_steps * config.batch_size / workers, steps / round_steps
    round_s = model.sample_s * round_samples + model.matrix_step_s * round_steps
    on_worker = model.matrix_state_bytes if TRAINERS[config.mode].has_optimizer else 0
    on_coordinator = model.matrix_state_bytes - on_worker
    probed = min(len(job.task.data), 256)
    down = model.commit_bytes + round_samples * len(job.lease_payload(((0, probed),), config.seed)) / probed

    # L-BFGS has a direction and a gradient in place of Adam's moments, and two more copies for each step that it keeps.
    history = 2 * config.lbfgs_history if config.optimizer == "lbfgs" else 0
    checkpoint = (checkpoint_copies + history) * size + on_coordinator
    disk = _disk(config, model, checkpoint, rounds, round_steps, round_s)
    validation_copy = bool(config.keep_best if config.adapters_only else config.eval_every)
    memory = program_bytes + (coordinator_copies + history + validation_copy) * size + on_coordinator
    holds_base, spec = not config.adapters_only, job.spec
    beside_the_model = on_worker + model.up_bytes + model.commit_bytes  # on a GPU, which holds the codec's buffers too
    return Estimate(
        trained=model.trained,
        frozen=model.frozen,
        samples=len(job.task.data),
        steps=steps,
        epochs=steps * config.batch_size / len(job.task.data),
        workers=workers,
        device=describe_hardware(device, torch.get_num_threads()).description,
        micro_batch=model.micro_batch,
        coordinator_bytes=memory + holds_base * (model.frozen_bytes + model.stored_frozen_bytes),
        worker_bytes=program_bytes + model.worker_bytes + on_worker,
        disk_bytes=disk.trained + disk.base + disk.being_written,
        final_disk_bytes=disk.trained + disk.base,
        token_bytes=job.data.nbytes if isinstance(job, TextJob) and config.data else 0,
        worker_cache_bytes=round(model.stored_frozen_bytes),
        join_bytes=round(size + model.buffer_bytes + model.stored_frozen_bytes),
        up_bytes=model.up_bytes,
        down_bytes=down,
        round_s=round_s,
        run_s=rounds * round_s,
        link_bits_per_s=8 * (model.up_bytes + down) / round_s,
        is_timed=model.shapes is None,
        overlaps=SYNCS[config.mode].overlaps,
        recommends_soap=job.is_pretraining(config)
        and "optimizer" not in explicit_settings(config)
        and not LowMemoryOptimizer.is_needed(options),
        adapters_only=(memory, disk.trained) if config.lora_rank and holds_base else None,
        gpu_choices=gpu_choices.choices(spec, model.shapes, config, beside_the_model, program_bytes)
        if spec and model.shapes
        else [],
        context=spec.context if spec else 0,
    )


def _disk(config: Config, model: _Model, checkpoint: float, rounds: float, round_steps: int, round_s: float) -> _Disk:
    """`checkpoint` is the bytes of one."""
    size, holds_base = 4 * model.trained, not config.adapters_only
    every_steps, every_s = checkpoint_interval(config)
    rounds_between = every_steps / round_steps if every_steps else (every_s or 0) / round_s
    kept = config.keep_checkpoints + 1  # and the one being written
    is_journalled = MODES[config.mode].is_journalled
    journal = model.commit_bytes * min(rounds, kept * rounds_between) * is_journalled
    saved: float = min(config.keep_checkpoints, math.ceil(rounds / max(1, rounds_between)))
    if is_journalled and saved < config.keep_checkpoints:  # then that of step 0 is left, which has no replica
        saved += 1 - size / checkpoint
    finals = 1 + bool(config.keep_best)  # final/ and best/, whose old weights stay until the new are written
    return _Disk(
        trained=saved * checkpoint + finals * size + journal,
        base=holds_base * (model.stored_frozen_bytes + finals * model.frozen_bytes),
        being_written=(kept - saved) * checkpoint + finals * size + holds_base * (finals - 1) * model.frozen_bytes,
    )


def _job(config: Config) -> Job:
    run = RunDir(config.run_dir)
    if run.record_file.exists() and (newest := checkpoints.newest_valid(run, parse_record)):
        return build_job(None, config, parse_spec(read_recipe(newest), newest), run.tokenizer, is_resume=True)
    folder = hf_source(config.model)
    if folder and os.path.isdir(folder) and os.listdir(folder) == [CONFIG_FILE] and config.tokenizer is None:
        log.warning("%s has only a config, so the data is counted with --tokenizer byte", folder)
        config = dataclasses.replace(config, tokenizer="byte")
    return build_job(None, config)


def _measure_or_count(
    job: Job, size: ModelSize | None, config: Config, options: Options, device: torch.device, share: int
) -> _Model:
    if size is None:
        return _measure(job, config, options, device, share)
    assert job.spec
    copies = _GPU_REHEARSAL_COPIES if hardware.has_own_memory(device) else _REHEARSAL_COPIES
    room = min(host.memory_limit() - psutil.Process().memory_info().rss, hardware.free_memory(CPU))
    if not (job.spec.hf or job.spec.origin) and size.trained <= min(_LARGEST_REHEARSED, room / (4 * copies)):
        try:
            return _measure(job, config, options, device, share)
        except (MemoryError, RuntimeError) as error:
            if not host.is_out_of_memory(error):
                raise
        gc.collect()  # the half-built model has reference cycles
    log.info("the model is not built, so the figures come from its shape")
    return _count(job, job.spec, config, options, device, share)


def _count(job: Job, spec: TextSpec, config: Config, options: Options, device: torch.device, share: int) -> _Model:
    module = language_model.on_meta_device(spec)
    job.check_model(module)
    _check_settings(job, config, None)
    shapes, tokens = footprint.shapes(spec, module), spec.context
    needs = footprint.footprint(spec, shapes, options, config.mode, is_gpu=hardware.has_own_memory(device))
    room = max(0, hardware.free_memory(device) - needs.device)
    micro_batch = min(share, options.micro_batch or fitting_micro_batch(room, tokens * needs.device_per_token))
    frozen_values, sampled = sum(shapes.frozen.values()), min(shapes.trained, _ENCODED_VALUES)
    up, commit = (each * shapes.trained / sampled for each in _encoded_bytes(config, Layout([sampled])))
    stored = (2 if spec.hf and hf.is_saved_in_16_bits(spec.hf) else 4) * frozen_values
    # A trained weight takes three products for each token, and a frozen one two, since it needs no gradient.
    products = 3 * shapes.trained + 2 * (shapes.frozen["matrix"] + spec.vocabulary * shapes.width * bool(frozen_values))
    assert isinstance(job, TextJob)
    return _Model(
        trained=shapes.trained,
        frozen=frozen_values,
        frozen_bytes=4 * frozen_values,
        stored_frozen_bytes=sum(footprint.frozen_bytes(spec, shapes, Options())) if spec.external_base else stored,
        up_bytes=up,
        commit_bytes=commit,
        matrix_state_bytes=4 * shapes.trained * _MATRIX_STATE_COPIES.get(config.optimizer, 0),
        worker_bytes=needs.on_device(micro_batch * tokens) + needs.on_host(micro_batch * tokens),
        micro_batch=micro_batch,
        sample_s=2 * products * job.data.sample_tokens / rehearsal.flops_per_s(options.precision, device),
        shapes=shapes,
    )


def _measure(job: Job, config: Config, options: Options, device: torch.device, share: int) -> _Model:
    if options.quantize != "none":
        log.warning("the figures are without --quantize %s", options.quantize)
    task, model = build.build_model(job.task, job.spec, config.seed, device, options)
    buffer_bytes = sum(each.nbytes for each in model.buffers().values())
    settings = _check_settings(job, config, model)

    log.info("taking one step and timing a few passes on %s", device)
    runner = MicroBatchRunner(task, model, dataclasses.replace(options, micro_batch=None, profile=False))
    hook_bytes = rehearsal.rehearse(runner, config, settings, share)
    if options.micro_batch:
        runner.fix_micro_batch(options.micro_batch)
    sample_s, sample_bytes, micro_batch = rehearsal.time_passes(runner, share)
    up, commit = _encoded_bytes(config, model.layout)
    frozen_bytes = sum(each.nbytes for each in model.frozen.values())
    halved = [options.gradient_dtype, options.moment1_dtype, options.moment2_dtype].count("bf16")
    state_bytes = (_COPIES[config.mode][1] - halved / 2) * 4 * model.layout.size
    return _Model(
        trained=model.layout.size,
        frozen=sum(each.numel() for each in model.frozen.values()),
        frozen_bytes=frozen_bytes,
        stored_frozen_bytes=frozen.stored_bytes(model.frozen),
        up_bytes=up + buffer_bytes,
        commit_bytes=commit + buffer_bytes,
        matrix_state_bytes=4 * _matrix_state_floats(model, settings),
        worker_bytes=state_bytes + frozen_bytes + hook_bytes + _BACKWARD_FACTOR * micro_batch * sample_bytes,
        micro_batch=micro_batch,
        sample_s=sample_s,
        matrix_step_s=rehearsal.time_matrix_steps(model, settings, device if config.mode == "delta" else CPU),
        buffer_bytes=buffer_bytes,
    )


def _matrix_state_floats(model: FlatModel, settings: OptimizerSettings) -> int:
    if settings.optimizer == "muon":
        return -sum(model.trained[name].numel() for name in settings.matrices)
    return sum(soap.preconditioner_floats(model.trained[name].shape, axis) for name, axis in settings.matrices.items())


def _check_settings(job: Job, config: Config, model: FlatModel | None) -> OptimizerSettings:
    """Gives the errors and warnings that a start would give."""
    is_resumed = RunDir(config.run_dir).record_file.exists() or bool(config.resume_from)
    settings = optimizer_settings(job, config, model, is_resumed)
    log_warnings(job, config, model, settings)
    plan_validation(job, config, model)
    return settings


def _encoded_bytes(config: Config, layout: Layout) -> list[int]:
    """The bytes of a contribution and of a commit, found by encoding noise."""
    noise = np.random.default_rng(0).standard_normal(layout.size, np.float32)
    return [len(Codec(spec, layout).encode(noise)) for spec in codecs(config)]
