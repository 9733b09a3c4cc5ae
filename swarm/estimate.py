"""What a run will need, from one worker's first step on this machine."""

import dataclasses
import gc
import logging
import math
import time
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import psutil
import torch

from swarm import memory
from swarm.bus.plan import Optimization
from swarm.checkpoint import shelf
from swarm.checkpoint.newest import Weights, read_weights
from swarm.checkpoint.run_dir import RunDir
from swarm.codec import Codec, Layout
from swarm.config import Config, checkpoint_interval, codecs, least_local_steps
from swarm.coordinator import lbfgs_needs, preflight
from swarm.coordinator.preflight import counted
from swarm.data.order import sample_indices
from swarm.errors import ModelChangedError, NonFiniteError
from swarm.fields import Count, convert
from swarm.models import hf
from swarm.monitor import words
from swarm.optim import inner
from swarm.optim.lbfgs import Lbfgs
from swarm.optim.turn import Taker, Turn
from swarm.options import Options
from swarm.task import Task
from swarm.tasks.job import Job
from swarm.weights import frozen
from swarm.weights.flat import CPU, FlatModel
from swarm.worker import fitting, hardware
from swarm.worker.backward import Backward, RepeatStepError
from swarm.worker.learners import local_optimizer
from swarm.worker.watch import ModelWatch

log = logging.getLogger(__name__)

# In copies of the trained weights. The coordinator has master, replica, the round's sum and recent commits; a worker
# has weights, replica and gradient. Adam's two moments or the outer momentum come on top, and so does error feedback.
_COPIES = {
    "delta": {"coordinator": 5, "worker": 5, "checkpoint": 3},
    "gradient": {"coordinator": 7, "worker": 4, "checkpoint": 4},
}
_BACKWARD_FACTOR = 2  # backward's temporaries, over what forward saves
_TIMING_S = 2.0
_REHEARSED_SAMPLES = 2  # enough for batch statistics
_REHEARSAL_COPIES = 6  # of the trained weights, at the peak of a dry run's step on the CPU
_GPU_REHEARSAL_COPIES = 2  # in host memory, beside a GPU
_ENCODED_VALUES = 2**20  # from whose bytes those of a larger model are scaled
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
    kept_bytes: int  # in a worker's cache
    join_bytes: int
    up_bytes: float  # of one worker in a round
    down_bytes: float
    round_s: float | None
    run_s: float | None
    link_bits_per_s: float | None
    overlaps: bool

    def __str__(self) -> str:
        size = words.size
        passes = f"{self.epochs:.3g} {'pass' if f'{self.epochs:.3g}' == '1' else 'passes'}"
        activations = "not counting activations"
        if self.micro_batch:
            activations = f"with {counted(self.micro_batch, 'sample')} in a pass"
        lines = {
            "parameters": f"{self.trained:,} trained" + f", {self.frozen:,} frozen" * bool(self.frozen),
            "length": f"{counted(self.steps, 'step')}: {passes} over {counted(self.samples, 'sample')}",
            "coordinator memory": f"about {size(self.coordinator_bytes)}",
            "worker memory": f"about {size(self.worker_bytes)}, {activations}",
            "disk": f"up to {size(self.disk_bytes)} for the run directory"
            + f", {size(self.token_bytes)} of tokens in the cache" * bool(self.token_bytes)
            + f", {size(self.kept_bytes)} in each worker's cache" * bool(self.kept_bytes),
            "a worker's first download": f"up to {size(self.join_bytes)}",
            "a worker's bytes a round": f"{size(self.up_bytes)} up, {size(self.down_bytes)} down",
        }
        return "\n".join(f"{label:<28}{text}" for label, text in (lines | self._timings()).items())

    def _timings(self) -> dict[str, str]:
        if self.round_s is None or self.run_s is None or self.link_bits_per_s is None:
            return {"time": "not measured: repeat the dry run on a machine that holds the model"}
        link = words.size(self.link_bits_per_s).replace("B", "bit/s")
        return {
            "time": f"{_duration(self.round_s)} a round and {_duration(self.run_s)} in all, "
            f"with {counted(self.workers, 'worker')} like this machine ({self.device})",
            "slowest link that keeps up": f"{link} for each worker, and {self.workers} times that for the coordinator"
            + "; on it, an exchange doubles the time of a round" * (not self.overlaps),
        }


def _duration(seconds: float) -> str:
    if seconds > 2 * _YEAR_S:
        return f"{seconds / _YEAR_S:,.0f} years"
    return f"{seconds:.2g} s" if seconds < 10 else words.duration(seconds)


class _Model(NamedTuple):
    """What the estimate needs to know of the model. Only `_measure` finds the figures that have defaults."""

    trained: int
    frozen: int
    frozen_bytes: int  # on the coordinator
    held_frozen_bytes: int  # on a worker
    sent_frozen_bytes: int
    up_bytes: float  # of a contribution
    commit_bytes: float
    buffer_bytes: int = 0
    hook_bytes: int = 0
    sample_s: float | None = None
    sample_bytes: float = 0.0
    per_pass: int | None = None


def estimate(config: Config, workers: int, options: Options) -> Estimate:
    """For so many workers, each like this machine. It writes nothing but the cache of tokens."""
    workers, place = max(workers, config.min_workers), hardware.pick_devices(options.device)[0]
    convert("workers", workers, Count)
    torch.set_num_threads(hardware.pick_threads(options.threads))
    run = RunDir(config.run_dir)
    stored = read_weights(run.path) if run.record_file.exists() and shelf.newest_whole(run) else None
    job = Job.build(None, config, stored.recipe, run.tokenizer, is_resume=True) if stored else Job.build(None, config)
    lbfgs_needs.check(config, job.task)
    preflight.check_round(job, config, workers, workers_here=1)
    program_bytes = psutil.Process().memory_info().rss
    is_exact = all(spec.exact for spec in codecs(config))
    if options.ranks > 1:
        log.warning("the figures are for a worker of one rank that holds the whole model")
    options = dataclasses.replace(options, parallel=Options.parallel)
    options = fitting.fit_options(options, job.task, job.recipe, config.mode, is_exact, place)
    model = _measure_or_count(job, config, options, place, stored, share=-(-config.batch_size // workers))

    size, steps, is_delta = 4 * model.trained, job.steps(config), config.mode == "delta"
    halved = [options.gradient_dtype, options.moment1_dtype, options.moment2_dtype].count("bf16")
    round_steps = min(steps, least_local_steps(config)) if is_delta else 1
    round_samples, rounds = round_steps * config.batch_size / workers, steps / round_steps
    round_s = None if model.sample_s is None else model.sample_s * round_samples
    probed = min(len(job.task.data), 256)
    down = model.commit_bytes + round_samples * len(job.lease_payload(((0, probed),), config.seed)) / probed

    copies, kept = _copies(config), config.keep_checkpoints + 1  # and the one being written
    every_steps, every_s = checkpoint_interval(config)
    between = every_steps / round_steps if every_steps else (every_s or 0) / (round_s or _UNTIMED_ROUND_S)
    journal = model.commit_bytes * min(rounds, kept * between) if is_delta else 0
    return Estimate(
        trained=model.trained,
        frozen=model.frozen,
        samples=len(job.task.data),
        steps=steps,
        epochs=steps * config.batch_size / len(job.task.data),
        workers=workers,
        device=hardware.describe(place, torch.get_num_threads()).description,
        micro_batch=model.per_pass,
        coordinator_bytes=program_bytes
        + (copies["coordinator"] + bool(config.eval_every)) * size
        + model.frozen_bytes
        + 2 * model.sent_frozen_bytes,
        worker_bytes=program_bytes
        + (copies["worker"] - halved / 2) * size
        + model.held_frozen_bytes
        + model.hook_bytes
        + max(2 * model.sent_frozen_bytes, _BACKWARD_FACTOR * (model.per_pass or 0) * model.sample_bytes),
        disk_bytes=kept * (copies["checkpoint"] * size + model.frozen_bytes) + 2 * size + model.frozen_bytes + journal,
        token_bytes=job.text.data.nbytes if job.text and config.data else 0,
        kept_bytes=model.sent_frozen_bytes,
        join_bytes=size + model.buffer_bytes + model.sent_frozen_bytes,
        up_bytes=model.up_bytes,
        down_bytes=down,
        round_s=round_s,
        run_s=None if round_s is None else rounds * round_s,
        link_bits_per_s=None if round_s is None else 8 * (model.up_bytes + down) / round_s,
        overlaps=is_delta,
    )


def _measure_or_count(
    job: Job, config: Config, options: Options, place: torch.device, stored: Weights | None, share: int
) -> _Model:
    """A model that is too large to take a step here is described from its shape, and is neither built nor fetched."""
    if (size := job.model_size) is None:
        return _measure(job, config, options, place, stored, share)
    copies = _GPU_REHEARSAL_COPIES if hardware.has_own_memory(place) else _REHEARSAL_COPIES
    room = min(memory.of_process() - psutil.Process().memory_info().rss, hardware.free_memory(CPU))
    if 4 * (copies * size.trained + size.frozen) < room:
        try:
            return _measure(job, config, options, place, stored, share)
        except (MemoryError, RuntimeError) as error:
            if not memory.has_run_out(error):
                raise
        gc.collect()  # the half-built model has reference cycles
    log.warning("this machine has too little free memory for a step of this model, so the figures come from its shape")
    _check_settings(job, config, None)
    assert job.recipe
    is_narrow = job.recipe.hf is not None and hf.is_saved_in_16_bits(job.recipe.hf)
    sampled = min(size.trained, _ENCODED_VALUES)
    up, commit = (each * size.trained / sampled for each in _encoded_bytes(config, Layout([sampled])))
    return _Model(
        trained=size.trained,
        frozen=size.frozen,
        frozen_bytes=4 * size.frozen,
        held_frozen_bytes=(2 if options.precision == "bf16" else 4) * size.frozen,
        sent_frozen_bytes=(2 if is_narrow else 4) * size.frozen,
        up_bytes=up,
        commit_bytes=commit,
    )


def _measure(
    job: Job, config: Config, options: Options, place: torch.device, stored: Weights | None, share: int
) -> _Model:
    task, model = fitting.build_model(job.task, job.recipe, config.seed, place, options)
    if stored and job.recipe and job.recipe.hf:  # which is built blank for a resume
        model.load(stored.tensors, stored.source)
    job.check_model(model.module)
    buffer_bytes = sum(each.nbytes for each in model.buffers().values())
    sent_frozen_bytes = frozen.wire_bytes(model.frozen)
    settings = _check_settings(job, config, model)

    log.info("taking one step and timing a few passes on %s", place)
    backward = Backward(task, model, dataclasses.replace(options, micro_batch=None, profile=False))
    hook_bytes = _rehearse(backward, config, settings, share)
    backward.micro_batch = options.micro_batch or backward.micro_batch
    sample_s, sample_bytes, per_pass = _time_passes(backward, share)
    up, commit = _encoded_bytes(config, model.layout)
    return _Model(
        trained=model.layout.size,
        frozen=sum(each.numel() for each in model.frozen.values()),
        frozen_bytes=sum(
            math.prod(s.shape) * getattr(torch, s.dtype).itemsize for s in model.specs() if s.role == "frozen"
        ),
        held_frozen_bytes=sum(each.nbytes for each in model.frozen.values()),
        sent_frozen_bytes=sent_frozen_bytes,
        up_bytes=up + buffer_bytes,
        commit_bytes=commit + buffer_bytes,
        buffer_bytes=buffer_bytes,
        hook_bytes=hook_bytes,
        sample_s=sample_s,
        sample_bytes=sample_bytes,
        per_pass=per_pass,
    )


def _check_settings(job: Job, config: Config, model: FlatModel | None) -> Optimization:
    """Gives the errors and warnings that a start would give."""
    is_resumed = RunDir(config.run_dir).record_file.exists() or bool(config.resume_from)
    settings = preflight.optimization(job, config, model, is_resumed)
    preflight.report(job, config, model, settings)
    return settings


def _encoded_bytes(config: Config, layout: Layout) -> list[int]:
    """Of noise, up and down."""
    noise = np.random.default_rng(0).standard_normal(layout.size, np.float32)
    return [len(Codec(spec, layout).encode(noise)) for spec in codecs(config)]


def _copies(config: Config) -> dict[str, int]:
    """L-BFGS has a direction and a gradient in place of Adam's moments, and two more for each step that it keeps."""
    history = 2 * config.lbfgs_history if config.optimizer == "lbfgs" else 0
    return {place: copies + history * (place != "worker") for place, copies in _COPIES[config.mode].items()}


def _rehearse(backward: Backward, config: Config, settings: Optimization, share: int) -> int:
    """One real step and the start of the next lease, so that what would fail in the run fails here.

    Returns the memory that `before_lease` keeps.
    """
    task, model = backward.task, backward.model
    watch = ModelWatch(model, sends_weights=config.mode == "delta")
    with watch.calling_task():
        hook_bytes = _run_hook(task, model)
        _first_gradient(backward, share)
    used = backward.gradient.used.copy()
    if used.any():
        _step(backward, config, settings)
    if not model.weights.sum().isfinite():
        raise NonFiniteError("the weights are not finite after one step: lower the learning rate")
    with watch.calling_task():  # a moving average stays where it is until the weights have moved
        _run_hook(task, model)
        _first_gradient(backward, share)
    if found := watch.objection(used | backward.gradient.used, is_thorough=True):
        raise ModelChangedError(found)
    return hook_bytes


def _first_gradient(backward: Backward, share: int) -> None:
    """Of one pass over the first samples."""
    data = backward.task.data
    while True:
        indices = sample_indices(((0, backward.next_size(min(share, _REHEARSED_SAMPLES))),), len(data), seed=0)
        backward.clear()
        with suppress(RepeatStepError):
            backward.run([data[index] for index in indices])
            backward.settle(backward.gradient.norm())
            return
        backward.tidy()


def _step(backward: Backward, config: Config, settings: Optimization) -> None:
    """With a worker's optimizer in delta mode, and with the coordinator's, in host memory, in gradient mode."""
    model = backward.model
    if config.mode == "delta":
        local_optimizer(backward, settings).step(backward.update(), 0)
        model.push()
        return
    gradients = {name: each.cpu() for name, each in inner.clipped(backward.update(), model, settings.clip_norm).items()}
    with model.editing() as values:
        weights = model.views(torch.from_numpy(values))
        optimizer: Taker
        if config.optimizer == "lbfgs":
            optimizer = Lbfgs(weights, settings, config.lbfgs_history)
        else:
            parameters = {name: torch.nn.Parameter(view) for name, view in weights.items()}
            made = inner.build(backward.task.optimizer, list(parameters.values()), settings)
            optimizer = inner.NamedOptimizer(made, parameters, settings)
        optimizer.take(gradients, Turn())


def _run_hook(task: Task, model: FlatModel) -> int:
    """Returns the memory that it keeps, such as GRPO's copies of the model."""

    def used() -> int:
        return (
            torch.cuda.memory_allocated(model.device) if model.weights.is_cuda else psutil.Process().memory_info().rss
        )

    if task.before_lease is None:
        return 0
    before = used()
    task.before_lease(model.module)
    return max(0, used() - before)


def _time_passes(backward: Backward, share: int) -> tuple[float, float, int]:
    """Seconds and bytes for a sample, and the samples in a pass."""
    data = backward.task.data
    warm_up = int(backward.options.compile)  # the first pass of the full size compiles
    done, seconds, timed, passes = 0, 0.0, 0, 0
    while seconds < _TIMING_S and passes < 100:
        size = backward.next_size(share)
        samples = [data[index] for index in sample_indices(((done, done + size),), len(data), seed=0)]
        started_at = time.perf_counter()
        try:
            backward.run(samples)
            backward.settle(None)
        except RepeatStepError:
            size = 0
        if not size:
            backward.tidy()
            continue
        if passes >= warm_up:
            seconds, timed = seconds + time.perf_counter() - started_at, timed + size
        done, passes = done + size, passes + 1
    return seconds / timed, backward.sample_bytes or 0.0, backward.next_size(share)
