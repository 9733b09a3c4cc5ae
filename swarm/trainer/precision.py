"""`--precision`: which format a GPU computes fastest, autocast, and loss scaling for fp16."""

import logging
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Literal

import torch

log = logging.getLogger(__name__)

AUTOCAST_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.bfloat16}

_INITIAL_LOSS_SCALE, _MAX_LOSS_SCALE = 2.0**16, 2.0**24
_GROWTH_INTERVAL = 2000  # steps without an overflow, after which the loss scale doubles
# These have the compute capability of an RTX 20xx, but no tensor cores.
_PLAIN_TURING = re.compile(r"\b(GTX 16\d\d|MX[45]50|T(400|500|550|600|1000|1200|2000))\b")
# AMD's architectures. Radeon VII and RX 6000 have dot products of fp16, but no bf16. RX 5000 and Vega have neither.
_AMD_BF16, _AMD_FP16 = re.compile(r"gfx(908|90a|9[45]\d|1[1-9]\d\d)\b"), re.compile(r"gfx(906|103\d)\b")
_AMD_FP8 = re.compile(r"gfx(942|950|12\d\d)\b")


def fast_precision(device: torch.device) -> Literal["fp32", "bf16", "fp16"]:
    """The 16-bit format that the GPU multiplies in hardware, if it has one."""
    if device.type != "cuda":
        return "fp32"
    if amd := _amd_architecture(device):
        return "bf16" if _AMD_BF16.match(amd) else "fp16" if _AMD_FP16.match(amd) else "fp32"
    major = torch.cuda.get_device_capability(device)[0]
    if major == 7 and not _PLAIN_TURING.search(torch.cuda.get_device_name(device)):
        return "fp16"
    return "bf16" if major >= 8 else "fp32"


def has_tf32(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 0)


def has_fp8(device: torch.device) -> bool:
    """A CPU emulates it."""
    if device.type != "cuda":
        return device.type == "cpu"
    amd = _amd_architecture(device)
    return bool(_AMD_FP8.match(amd)) if amd else torch.cuda.get_device_capability(device) >= (8, 9)


def _amd_architecture(device: torch.device) -> str | None:
    """Under ROCm, the compute capability is AMD's own number, and says nothing of NVIDIA's features."""
    return str(torch.cuda.get_device_properties(device).gcnArchName) if torch.version.hip else None


class Precision:
    """Autocast, and dynamic loss scaling for fp16. A step that overflows is repeated, so no sample is skipped."""

    def __init__(self, name: str, device: torch.device) -> None:
        self.name, self._device = name, device
        self.loss_scale = _INITIAL_LOSS_SCALE if name == "fp16" else 1.0
        self._good_steps = 0

    @property
    def may_overflow(self) -> bool:
        return self.name == "fp16"

    def around_pass(self) -> AbstractContextManager[object]:
        """For forward and backward."""
        return _tf32_products() if self.name == "tf32" else nullcontext()

    def autocast(self) -> AbstractContextManager[object]:
        if self.name not in AUTOCAST_DTYPES:
            return nullcontext()
        # The cache would hold a 16-bit copy of every weight until forward ends, even those of recomputed blocks.
        return torch.autocast(self._device.type, AUTOCAST_DTYPES[self.name], cache_enabled=False)

    def record_good_step(self) -> None:
        self._good_steps += 1
        if self.may_overflow and self._good_steps % _GROWTH_INTERVAL == 0:
            self.loss_scale = min(_MAX_LOSS_SCALE, 2 * self.loss_scale)

    def record_overflow(self, in_forward: bool) -> None:
        self._good_steps = 0
        if in_forward or self.loss_scale == 1:
            log.warning("values are out of fp16's range; going on in fp32 (--precision bf16 has fp32's range)")
            self.name, self.loss_scale = "fp32", 1.0
        else:
            self.loss_scale /= 2
            log.debug("the gradient overflowed; the loss scale is now %g", self.loss_scale)


@contextmanager
def _tf32_products() -> Iterator[None]:
    """torch has an old and a new setting, and raises on reading the old if they differ. Writing the old sets both."""
    matmul = torch.backends.cuda.matmul
    if (before := matmul.fp32_precision) == "tf32":
        yield
        return
    matmul.allow_tf32 = True
    try:
        yield
    finally:
        matmul.allow_tf32 = False
        matmul.fp32_precision = before
