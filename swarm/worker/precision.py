"""The dtype of matrix products, and the loss scale that fp16 needs."""

import logging
from contextlib import AbstractContextManager, nullcontext

import torch

from swarm.weights.dtypes import DTYPES

log = logging.getLogger(__name__)

_FIRST_SCALE, _LARGEST_SCALE = 2.0**16, 2.0**24
_GROWTH_STEPS = 2000


class Precision:
    """A step that overflows is repeated, not skipped, so that its samples are learnt as on any other worker."""

    def __init__(self, name: str, device: torch.device) -> None:
        self.name, self._device = name, device
        self.loss_scale = _FIRST_SCALE if name == "fp16" else 1.0
        self._calm_steps = 0

    @property
    def may_overflow(self) -> bool:
        return self.name == "fp16"

    def autocast(self) -> AbstractContextManager[object]:
        if self.name == "fp32":
            return nullcontext()
        # The cache would hold a cast of every weight to the end of forward, recomputed blocks' too.
        return torch.autocast(self._device.type, DTYPES[self.name], cache_enabled=False)

    def note_success(self) -> None:
        self._calm_steps += 1
        if self.may_overflow and self._calm_steps % _GROWTH_STEPS == 0:
            self.loss_scale = min(_LARGEST_SCALE, 2 * self.loss_scale)

    def note_overflow(self, in_forward: bool) -> None:
        self._calm_steps = 0
        if in_forward or self.loss_scale == 1:
            log.warning("values are out of fp16's range; going on in fp32 (--precision bf16 has fp32's range)")
            self.name, self.loss_scale = "fp32", 1.0
        else:
            self.loss_scale /= 2
            log.debug("the gradient overflowed; the loss scale is now %g", self.loss_scale)
