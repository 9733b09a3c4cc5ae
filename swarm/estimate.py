"""What a run will need, from one worker's first step on this machine."""

import dataclasses
import logging
import math
import time
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import psutil
import torch

from swarm.bus.plan import Optimization
from swarm.checkpoint import shelf
from swarm.checkpoint.newest import read_weights
from swarm.checkpoint.run_dir import RunDir
from swarm.codec import Codec
from swarm.config import Config, checkpoint_interval, codecs, least_local_steps
from swarm.coordinator import lbfgs_needs, preflight
from swarm.data.order import sample_indices
from swarm.errors import ModelChangedError, NonFiniteError
from swarm.monitor import words
from swarm.optim import inner
from swarm.optim.lbfgs import Lbfgs
from swarm.optim.turn import Taker, Turn
from swarm.options import Options
from swarm.task import Task
from swarm.tasks.job import Job
from swarm.weights import frozen
from swarm.weights.flat import FlatModel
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
    disk_bytes: float
    token_bytes: int
    kept_bytes: int  # in a worker's cache
    join_bytes: int
    up_bytes: float  # of one worker in a round
    down_bytes: float
    round_s: float
    run_s: float
    link_bits_per_s: float
    overlaps: bool

    def __str__(self) -> str:
        size, link = words.size, words.size(self.link_bits_per_s).replace("B", "bit/s")
        round_time = f"{self.round_s:.2g} s" if self.round_s < 10 else words.duration(self.round_s)
        lines = {
            "parameters": f"{self.trained:,} trained" + f", {self.frozen:,} frozen" * bool(self.frozen),
            "length": f"{self.steps:,} steps: {self.epochs:.3g} passes over {self.samples:,} samples",
            "coordinator memory": f"about {size(self.coordinator_bytes)}",
            "worker memory": f"about {size(self.worker_bytes)}, with {self.micro_batch} samples in a pass",
            "disk": f"up to {size(self.disk_bytes)} for the run directory"
            + f", {size(self.token_bytes)} of tokens in the cache" * bool(self.token_bytes)
            + f", {size(self.kept_bytes)} in each worker's cache" * bool(self.kept_bytes),
            "a worker's first download": f"up to {size(self.join_bytes)}",
            "a worker's bytes a round": f"{size(self.up_bytes)} up, {size(self.down_bytes)} down",
            "time": f"{round_time} a round and {words.duration(self.run_s)} in all, "
            f"with {self.workers} worker{'s' * (self.workers != 1)} like this machine ({self.device})",
            "slowest link that keeps up": f"{link} for each worker, and {self.workers} times that for the coordinator"
            + "; on it, an exchange doubles the time of a round" * (not self.overlaps),
        }
        return "\n".join(f"{label:<28}{text}" for label, text in lines.items())


def estimate(config: Config, workers: int, options: Options) -> Estimate:
    """For so many workers, each like this machine. It writes nothing but the cache of tokens."""
    workers, place = max(workers, config.min_workers), hardware.pick_devices(options.device)[0]
    torch.set_num_threads(hardware.pick_threads(options.threads))
    run = RunDir(config.run_dir)
    stored = read_weights(run.path) if run.record_file.exists() and shelf.newest_whole(run) else None
    job = Job.build(None, config, stored.recipe, run.tokenizer, is_resume=True) if stored else Job.build(None, config)
    lbfgs_needs.check(config, job.task)
    program_bytes = psutil.Process().memory_info().rss
    is_exact = all(spec.exact for spec in codecs(config))
    if options.ranks > 1:
        log.warning("the figures are for a worker of one rank that holds the whole model")
    options = dataclasses.replace(options, parallel=Options.parallel)
    options = fitting.fit_options(options, job.task, job.recipe, config.mode, is_exact, place)
    task, model = fitting.build_model(job.task, job.recipe, config.seed, place, options)
    if stored and job.recipe and job.recipe.hf:  # which is built blank for a resume
        model.load(stored.tensors, stored.source)
    job.check_model(model.module)
    size, held_frozen = model.weights.nbytes, sum(each.nbytes for each in model.frozen.values())
    frozen_bytes = sum(
        math.prod(s.shape) * getattr(torch, s.dtype).itemsize for s in model.specs() if s.role == "frozen"
    )
    halved = [options.gradient_dtype, options.moment1_dtype, options.moment2_dtype].count("bf16")
    buffer_bytes = sum(each.nbytes for each in model.buffers().values())
    frozen_wire = frozen.wire_bytes(model.frozen)
    share = max(1, -(-config.batch_size // workers))
    settings = preflight.optimization(
        job, config, model, is_resumed=run.record_file.exists() or bool(config.resume_from)
    )
    preflight.report(job, config, model, settings)
    steps, is_delta = settings.steps, config.mode == "delta"

    log.info("taking one step and timing a few passes on %s", place)
    backward = Backward(task, model, dataclasses.replace(options, micro_batch=None, profile=False))
    hook_bytes = _rehearse(backward, config, settings, share)
    backward.micro_batch = options.micro_batch or backward.micro_batch
    sample_s, sample_bytes, per_pass = _time_passes(backward, share)

    local_steps = least_local_steps(config)
    round_steps = min(steps, local_steps) if is_delta else 1
    round_samples = round_steps * config.batch_size / workers
    round_s, rounds = sample_s * round_samples, steps / round_steps
    noise = np.random.default_rng(0).standard_normal(model.layout.size, np.float32)
    up, commit = (len(Codec(spec, model.layout).encode(noise)) + buffer_bytes for spec in codecs(config))
    probed = min(len(job.task.data), 256)
    down = commit + round_samples * len(job.lease_payload(((0, probed),), config.seed)) / probed

    copies, kept = _copies(config), config.keep_checkpoints + 1  # and the one being written
    every_steps, every_s = checkpoint_interval(config)
    between = every_steps / round_steps if every_steps else (every_s or 0) / round_s
    journal = commit * min(rounds, kept * between) if is_delta else 0
    return Estimate(
        trained=model.layout.size,
        frozen=sum(each.numel() for each in model.frozen.values()),
        samples=len(job.task.data),
        steps=steps,
        epochs=steps * config.batch_size / len(job.task.data),
        workers=workers,
        device=hardware.describe(place, torch.get_num_threads()).description,
        micro_batch=per_pass,
        coordinator_bytes=program_bytes
        + (copies["coordinator"] + bool(config.eval_every)) * size
        + frozen_bytes
        + 2 * frozen_wire,
        worker_bytes=program_bytes
        + (copies["worker"] - halved / 2) * size
        + held_frozen
        + hook_bytes
        + max(2 * frozen_wire, _BACKWARD_FACTOR * per_pass * sample_bytes),
        disk_bytes=kept * (copies["checkpoint"] * size + frozen_bytes) + 2 * size + frozen_bytes + journal,
        token_bytes=job.text.data.nbytes if job.text and config.data else 0,
        kept_bytes=frozen_wire,
        join_bytes=size + buffer_bytes + frozen_wire,
        up_bytes=up,
        down_bytes=down,
        round_s=round_s,
        run_s=rounds * round_s,
        link_bits_per_s=8 * (up + down) / round_s,
        overlaps=is_delta,
    )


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
