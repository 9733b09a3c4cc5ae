"""What L-BFGS needs of a run. It reads curvature from the difference of two gradients, and takes any noise for it."""

import logging

from torch import nn
from torch.nn.modules.dropout import _DropoutNd

from swarm.config import Config, codecs
from swarm.errors import UsageError, listed
from swarm.task import Task

log = logging.getLogger(__name__)


def check(config: Config, task: Task) -> None:
    if config.optimizer != "lbfgs":
        return
    if task.optimizer is not None:
        raise UsageError("--optimizer lbfgs and Task.optimizer exclude each other: give one")
    if config.batch_size % len(task.data):
        log.warning(
            "L-BFGS needs the same samples at every step, and may diverge on batches of %d: give --batch-size %d",
            *(config.batch_size, len(task.data)),
        )
    for name, spec in zip(("up", "down"), codecs(config), strict=True):
        if not spec.exact:
            log.warning("L-BFGS takes the error of %s for curvature, and may diverge: give --%s-codec none", spec, name)
    if config.clip_norm:
        log.warning("L-BFGS reads the wrong curvature from clipped gradients, and may diverge: give --clip-norm 0")


def check_dropout(config: Config, model: nn.Module) -> None:
    """The model is in the modes in which it will train."""
    names = [name for name, each in model.named_modules() if isinstance(each, _DropoutNd) and each.training and each.p]
    if config.optimizer == "lbfgs" and names:
        log.warning(
            "L-BFGS takes the noise of dropout for curvature, and may diverge: set the rate of %s to 0", listed(names)
        )
