"""The inner optimizer's defaults and its learning rate schedule: a linear warm-up, then a decay to a floor."""

import math

from swarm.bus.messages import OptimizerSettings
from swarm.config import Config, peak_lr
from swarm.errors import UsageError

# In delta mode the outer momentum and error feedback also carry past gradients, and with beta1 = 0.9 they overshoot.
_BETA1 = {"delta": 0.6, "gradient": 0.9}


def resolve(config: Config, steps: int, peak: float | None = None) -> OptimizerSettings:
    """The optimizer's settings for a run of this length, with every default filled in. `peak` replaces --lr."""
    peak = peak_lr(config) if peak is None else peak
    is_lbfgs = config.optimizer == "lbfgs"  # it finds its own step size, and needs the gradient unclipped
    floor, warmup = (peak, 0) if is_lbfgs else (peak / 10, min(100, steps // 10))
    decay, clip_norm = (0.0, 0.0) if is_lbfgs else (0.1, 1.0)
    if config.decay_steps is not None and config.decay_steps > steps:
        raise UsageError(f"--decay-steps {config.decay_steps} is more than the run's {steps} steps: give fewer")
    floor = floor if config.min_lr is None else config.min_lr
    return OptimizerSettings(
        optimizer=config.optimizer,
        lr=peak,
        min_lr=peak if config.schedule == "constant" else floor,
        warmup_steps=warmup if config.warmup_steps is None else config.warmup_steps,
        steps=steps,
        beta1=_BETA1[config.mode] if config.beta1 is None else config.beta1,
        beta2=config.beta2,
        eps=config.eps,
        weight_decay=decay if config.weight_decay is None else config.weight_decay,
        clip_norm=clip_norm if config.clip_norm is None else config.clip_norm,
        schedule=config.schedule,
        decay_steps=config.decay_steps or math.ceil(steps / 5),
    )


def factor(settings: OptimizerSettings, step: int) -> float:
    """The fraction of the peak learning rate that applies to `step`, counted from 0."""
    if step < settings.warmup_steps:
        return (step + 1) / settings.warmup_steps
    start = settings.warmup_steps
    if settings.schedule == "wsd":
        start = max(start, settings.steps - settings.decay_steps)
    progress = min(1.0, max(0, step - start) / max(1, settings.steps - start))
    floor = settings.min_lr / settings.lr if settings.lr else 0.0
    remaining = (1 + math.cos(math.pi * progress)) / 2 if settings.schedule == "cosine" else 1 - progress
    return floor + (1 - floor) * remaining


def lr_at(settings: OptimizerSettings, step: int) -> float:
    return settings.lr * factor(settings, step)
