"""Keeps Hugging Face models with grouped heads on a fused attention kernel.

transformers passes grouped keys and values to torch as they are. On a GPU only the flash kernel takes those, and it is
missing before Ampere, in fp32, and from torch's builds for Windows. torch then keeps every attention score.
The memory-efficient kernel is everywhere, and needs the keys and values repeated, as transformers does given a mask.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor


def repeat_grouped_heads_on_gpus() -> None:
    """Call this once the model is built. It holds for every model of transformers in this process."""
    module: Any = sys.modules.get("transformers.integrations.sdpa_attention")
    passes_groups = getattr(module, "use_gqa_in_sdpa", None)
    if passes_groups and getattr(passes_groups, "func", None) is not _except_on_cuda:
        module.use_gqa_in_sdpa = partial(_except_on_cuda, passes_groups)


def _except_on_cuda(passes_groups: Callable[..., bool], mask: Tensor | None, key: Tensor, *more: Any) -> bool:
    return not key.is_cuda and passes_groups(mask, key, *more)
