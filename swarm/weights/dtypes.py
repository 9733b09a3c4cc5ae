"""The names of dtypes: ours, as in the flags, and torch's, as in files and messages."""

import torch

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
