"""`--dry-run`: estimate a run's memory, disk, traffic and time from one worker's first step on this machine."""

import dataclasses
import gc
import logging
import math
from typing import NamedTuple

import numpy as np
import psutil
import torch

from swarm import host
from swarm.bus.messages import OptimizerSettings
from swarm.codec import Codec, Layout
from swarm.config import Config, checkpoint_interval, codecs, explicit_settings, min_local_steps
from swarm.coordinator.modes import MODES
from swarm.monitor import formatting
from swarm.monitor.formatting import plural
from swarm.optim import soap
from swarm.optim.inner import LowMemoryOptimizer
from swarm.optim.whitening import derived_strength
from swarm.options import Count, Options, convert
from swarm.recipes.factory import build_job
from swarm.recipes.job import Job, check_lbfgs, check_round_memory, check_validation, log_warnings, optimizer_settings
from swarm.recipes.stored import parse_record
from swarm.recipes.task_recipe import InitialWeights, stored_weights
from swarm.recipes.text.models import hf
from swarm.recipes.text.recipe import TextJob
from swarm.storage import checkpoints
from swarm.storage.run_dir import RunDir
from swarm.sync import frozen
from swarm.sync.flat import CPU, FlatModel
from swarm.trainer import build, hardware, rehearsal
from swarm.trainer.local_steps import TRAINERS
from swarm.trainer.micro_batches import MicroBatchRunner
from swarm.worker.identity import describe_hardware
from swarm.worker.weights import SYNCS

log = logging.getLogger(__name__)

# In copies of the trained weights: on the coordinator (master weights, replica, the round's sum and recent commits), on
# a worker (weights, replica and gradient), and in a checkpoint. Each includes the optimizer's state and error feedback.
_COPIES = {"delta": (5, 5, 3), "gradient": (7, 4, 4)}
_MATRIX_STATE_COPIES = {"soap": 1.5, "muon": -0.5}  # beyond AdamW's, for a model that is too large to build here
_BACKWARD_FACTOR = 2  # backward's temporaries, over what forward saves
_REHEARSAL_COPIES = 6  # of the trained weights, at the peak of a dry run's step on the CPU
_GPU_REHEARSAL_COPIES = 2  # in host memory, beside a GPU
_ENCODED_VALUES = 2**20  # a larger model's encoded bytes are scaled up from this many values
_UNTIMED_ROUND_S = 10.0  # assumed for the journal's size where no step was timed; a large model's rounds take longer
_YEAR_S = 365.25 * 24 * 3600


class Estimate(NamedTuple):
    trained: int
    frozen: int
    samples: int
    steps: int
    epochs: float
    workers: int
    device: str
    micro_batch: int | None  # None, like the times, if the model is too large to take a step here
    coordinator_bytes: float
    worker_bytes: float
    disk_bytes: float
    token_bytes: int
    worker_cache_bytes: int
    join_bytes: int
    up_bytes: float  # of one worker in a round
    down_bytes: float
    round_s: float | None
    run_s: float | None
    link_bits_per_s: float | None
    overlaps: bool
    recommends_soap: bool

    def __str__(self) -> str:
        size = formatting.size
        passes = f"{self.epochs:.3g} {'pass' if f'{self.epochs:.3g}' == '1' else 'passes'}"
        activations = "not counting activations"
        if self.micro_batch:
            activations = f"with {plural(self.micro_batch, 'sample')} in a pass"
        disk = f"up to {size(self.disk_bytes)} for the run directory"
        if self.token_bytes:
            disk += f", {size(self.token_bytes)} of tokens in the cache"
        if self.worker_cache_bytes:
            disk += f", {size(self.worker_cache_bytes)} in each worker's cache"
        lines = {
            "parameters": f"{self.trained:,} trained" + (f", {self.frozen:,} frozen" if self.frozen else ""),
            "length": f"{plural(self.steps, 'step')}: {passes} over {plural(self.samples, 'sample')}",
            "coordinator memory": f"about {size(self.coordinator_bytes)}",
            "worker memory": f"about {size(self.worker_bytes)}, {activations}",
            "disk": disk,
            "a worker's first download": f"up to {size(self.join_bytes)}",
            "a worker's bytes a round": f"{size(self.up_bytes)} up, {size(self.down_bytes)} down",
        }
        lines |= self._timings()
        if self.recommends_soap:
            lines["recommended"] = "--optimizer soap, which pretrains to a lower loss in the same steps"
            if self.overlaps and derived_strength(self.workers):  # only delta mode overlaps
                lines["recommended"] += "; with a tuned --lr, also --outer-whitening auto"
        return "\n".join(f"{label:<28}{text}" for label, text in lines.items())

    def _timings(self) -> dict[str, str]:
        if self.round_s is None or self.run_s is None or self.link_bits_per_s is None:
            return {"time": "not measured: repeat the dry run on a machine that holds the model"}
        link = formatting.size(self.link_bits_per_s).replace("B", "bit/s")
        return {
            "time": f"{_duration(self.round_s)} a round and {_duration(self.run_s)} in all, "
            f"with {plural(self.workers, 'worker')} like this machine ({self.device})",
            "slowest link that keeps up": f"{link} for each worker, and {self.workers} times that for the coordinator"
            + ("" if self.overlaps else "; on it, an exchange doubles the time of a round"),
        }


def _duration(seconds: float) -> str:
    if seconds > 2 * _YEAR_S:
        return f"{seconds / _YEAR_S:,.0f} years"
    return f"{seconds:.2g} s" if seconds < 10 else formatting.duration(seconds)


class _Model(NamedTuple):
    """What the estimate needs to know of the model. Only `_measure` finds the fields that have defaults."""

    trained: int
    frozen: int
    frozen_bytes: int  # on the coordinator
    held_frozen_bytes: int  # on a worker
    sent_frozen_bytes: int
    up_bytes: float  # of a contribution
    commit_bytes: float
    matrix_state_bytes: float  # what SOAP keeps beyond AdamW's state; negative for Muon, which keeps less
    buffer_bytes: int = 0
    hook_bytes: int = 0
    sample_s: float | None = None
    matrix_step_s: float = 0.0
    sample_bytes: float = 0.0
    micro_batch: int | None = None


def estimate(config: Config, workers: int, options: Options) -> Estimate:
    """For this many workers, each like this machine. It writes nothing but the cache of tokens."""
    workers, device = max(workers, config.min_workers), hardware.pick_devices(options.device)[0]
    convert("workers", workers, Count)
    torch.set_num_threads(hardware.pick_threads(options.threads))
    run = RunDir(config.run_dir)
    stored = (
        stored_weights(run.path) if run.record_file.exists() and checkpoints.newest_valid(run, parse_record) else None
    )
    job = build_job(None, config, stored.spec, run.tokenizer, is_resume=True) if stored else build_job(None, config)
    check_lbfgs(config, job.task)
    check_round_memory(job, config, workers, workers_here=1)
    program_bytes = psutil.Process().memory_info().rss
    is_exact = all(spec.exact for spec in codecs(config))
    if options.ranks > 1:
        log.warning("the figures are for a worker of one rank that holds the whole model")
    options = dataclasses.replace(options, parallel=Options.parallel)
    options = build.fit_options(options, job.task, job.spec, TRAINERS[config.mode].has_optimizer, is_exact, device)
    build.check_optimizer_options(options, config.optimizer)
    model = _measure_or_count(job, config, options, device, stored, share=-(-config.batch_size // workers))

    size, steps = 4 * model.trained, job.steps(config)
    coordinator_copies, worker_copies, checkpoint_copies = _COPIES[config.mode]
    halved = [options.gradient_dtype, options.moment1_dtype, options.moment2_dtype].count("bf16")
    round_steps = min(steps, min_local_steps(config))
    round_samples, rounds = round_steps * config.batch_size / workers, steps / round_steps
    round_s = None if model.sample_s is None else model.sample_s * round_samples + model.matrix_step_s * round_steps
    on_worker = model.matrix_state_bytes if TRAINERS[config.mode].has_optimizer else 0
    on_coordinator = model.matrix_state_bytes - on_worker
    probed = min(len(job.task.data), 256)
    down = model.commit_bytes + round_samples * len(job.lease_payload(((0, probed),), config.seed)) / probed

    # L-BFGS has a direction and a gradient in place of Adam's moments, and two more copies for each step that it keeps.
    history = 2 * config.lbfgs_history if config.optimizer == "lbfgs" else 0
    kept = config.keep_checkpoints + 1  # and the one being written
    checkpoint = (checkpoint_copies + history) * size + on_coordinator + model.frozen_bytes
    best = 2 * (size + model.frozen_bytes) if config.keep_best else 0  # the old weights stay until the new are written
    every_steps, every_s = checkpoint_interval(config)
    rounds_between = every_steps / round_steps if every_steps else (every_s or 0) / (round_s or _UNTIMED_ROUND_S)
    journal = model.commit_bytes * min(rounds, kept * rounds_between) if MODES[config.mode].is_journalled else 0
    return Estimate(
        trained=model.trained,
        frozen=model.frozen,
        samples=len(job.task.data),
        steps=steps,
        epochs=steps * config.batch_size / len(job.task.data),
        workers=workers,
        device=describe_hardware(device, torch.get_num_threads()).description,
        micro_batch=model.micro_batch,
        coordinator_bytes=program_bytes
        + (coordinator_copies + history + bool(config.eval_every)) * size
        + on_coordinator
        + model.frozen_bytes
        + 2 * model.sent_frozen_bytes,
        worker_bytes=program_bytes
        + (worker_copies - halved / 2) * size
        + on_worker
        + model.held_frozen_bytes
        + model.hook_bytes
        + max(2 * model.sent_frozen_bytes, _BACKWARD_FACTOR * (model.micro_batch or 0) * model.sample_bytes),
        disk_bytes=kept * checkpoint + 2 * size + model.frozen_bytes + journal + best,
        token_bytes=job.data.nbytes if isinstance(job, TextJob) and config.data else 0,
        worker_cache_bytes=model.sent_frozen_bytes,
        join_bytes=size + model.buffer_bytes + model.sent_frozen_bytes,
        up_bytes=model.up_bytes,
        down_bytes=down,
        round_s=round_s,
        run_s=None if round_s is None else rounds * round_s,
        link_bits_per_s=None if round_s is None else 8 * (model.up_bytes + down) / round_s,
        overlaps=SYNCS[config.mode].overlaps,
        recommends_soap=job.is_pretraining(config)
        and "optimizer" not in explicit_settings(config)
        and not LowMemoryOptimizer.is_needed(options),
    )


def _measure_or_count(
    job: Job, config: Config, options: Options, device: torch.device, stored: InitialWeights | None, share: int
) -> _Model:
    """A model that is too large to take a step here is described from its shape, and is neither built nor fetched."""
    if (size := job.model_size) is None:
        return _measure(job, config, options, device, stored, share)
    copies = _GPU_REHEARSAL_COPIES if hardware.has_own_memory(device) else _REHEARSAL_COPIES
    room = min(host.memory_limit() - psutil.Process().memory_info().rss, hardware.free_memory(CPU))
    if 4 * (copies * size.trained + size.frozen) < room:
        try:
            return _measure(job, config, options, device, stored, share)
        except (MemoryError, RuntimeError) as error:
            if not host.is_out_of_memory(error):
                raise
        gc.collect()  # the half-built model has reference cycles
    log.warning("this machine has too little free memory for a step of this model, so the figures come from its shape")
    _check_settings(job, config, None)
    assert job.spec
    is_narrow = job.spec.hf is not None and hf.is_saved_in_16_bits(job.spec.hf)
    sampled = min(size.trained, _ENCODED_VALUES)
    up, commit = (each * size.trained / sampled for each in _encoded_bytes(config, Layout([sampled])))
    return _Model(
        trained=size.trained,
        frozen=size.frozen,
        frozen_bytes=4 * size.frozen,
        held_frozen_bytes=(2 if options.precision in ("bf16", "fp8") else 4) * size.frozen,
        sent_frozen_bytes=(2 if is_narrow else 4) * size.frozen,
        up_bytes=up,
        commit_bytes=commit,
        matrix_state_bytes=4 * size.trained * _MATRIX_STATE_COPIES.get(config.optimizer, 0),
    )


def _measure(
    job: Job, config: Config, options: Options, device: torch.device, stored: InitialWeights | None, share: int
) -> _Model:
    task, model = build.build_model(job.task, job.spec, config.seed, device, options)
    if stored and job.spec and job.spec.hf:  # for a resume, such a model is built without its pretrained weights
        model.load(stored.tensors, stored.source)
    job.check_model(model.module)
    buffer_bytes = sum(each.nbytes for each in model.buffers().values())
    sent_frozen_bytes = frozen.wire_bytes(model.frozen)
    frozen_specs = [spec for spec in model.specs() if spec.role == "frozen"]
    settings = _check_settings(job, config, model)

    log.info("taking one step and timing a few passes on %s", device)
    runner = MicroBatchRunner(task, model, dataclasses.replace(options, micro_batch=None, profile=False))
    hook_bytes = rehearsal.rehearse(runner, config, settings, share)
    if options.micro_batch:
        runner.fix_micro_batch(options.micro_batch)
    sample_s, sample_bytes, micro_batch = rehearsal.time_passes(runner, share)
    up, commit = _encoded_bytes(config, model.layout)
    return _Model(
        trained=model.layout.size,
        frozen=sum(each.numel() for each in model.frozen.values()),
        frozen_bytes=sum(math.prod(spec.shape) * getattr(torch, spec.dtype).itemsize for spec in frozen_specs),
        held_frozen_bytes=sum(each.nbytes for each in model.frozen.values()),
        sent_frozen_bytes=sent_frozen_bytes,
        up_bytes=up + buffer_bytes,
        commit_bytes=commit + buffer_bytes,
        matrix_state_bytes=4 * _matrix_state_floats(model, settings),
        buffer_bytes=buffer_bytes,
        hook_bytes=hook_bytes,
        sample_s=sample_s,
        matrix_step_s=rehearsal.time_matrix_steps(model, settings, device if config.mode == "delta" else CPU),
        sample_bytes=sample_bytes,
        micro_batch=micro_batch,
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
    if model:
        check_validation(job, config, model)
    return settings


def _encoded_bytes(config: Config, layout: Layout) -> list[int]:
    """The bytes of a contribution and of a commit, found by encoding noise."""
    noise = np.random.default_rng(0).standard_normal(layout.size, np.float32)
    return [len(Codec(spec, layout).encode(noise)) for spec in codecs(config)]
