"""Finds out from a frozen output head whether LoRA can teach a model to end its replies."""

import itertools
import logging
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from swarm.recipes.text.data.tokenizers import HfTokenizer

log = logging.getLogger(__name__)

RowBlocks = Callable[[Tensor, int], Iterable[Tensor]]  # reads a matrix, so many rows at a time

_SAME_ROW = 0.1  # the distance between two rows of the head, over the median row's distance from the mean row
_ROWS_AT_ONCE = 4096


@torch.no_grad()
def warn_if_lora_cannot_learn_to_stop(module: Any, tokenizer: HfTokenizer, row_blocks: RowBlocks) -> None:
    """A base model's chat tokens were often never trained, so their rows in the output head are nearly equal.

    Adapters change only the hidden state, and no hidden state makes one of several equal rows likelier than the others.
    """
    head = module.get_output_embeddings()
    if head is None or any(parameter.requires_grad for parameter in head.parameters()):
        return
    rows, blocks = len(head.weight), partial(row_blocks, head.weight, _ROWS_AT_ONCE)
    if not (sums := [block.sum(0, dtype=torch.float32) for block in blocks()]):
        return
    mean = sum(sums) / rows
    median = torch.cat([(block - mean).norm(dim=1) for block in blocks()]).median()
    for token in (token for token in tokenizer.stop_tokens if token < rows):
        number, within = divmod(token, _ROWS_AT_ONCE)
        row = next(itertools.islice(blocks(), number, None))[within].float()
        distances = torch.cat([(block.float() - row).norm(dim=1) for block in blocks()])
        if alike := int((distances <= _SAME_ROW * median).sum()) - 1:
            names = (name for name, each in module.named_modules() if each is head or hasattr(each, "lora_A"))
            log.warning(
                "LoRA cannot teach this model to stop: its output head is frozen, and the row for %s, which ends a "
                "reply, is untrained and like %d others. Start from the chat model, or adapt the head too: "
                "--lora-targets %s",
                tokenizer.decode_with_special([token]),
                alike,
                " ".join(dict.fromkeys(name.rpartition(".")[2] for name in names)),
            )
