"""Whether LoRA can teach a model to end its turn.

A base model's chat tokens were often never trained, so their rows in the output head are all alike. Adapters change the
hidden state, and no hidden state makes one of several equal rows likelier than the others.
"""

import logging
from typing import Any

import torch

from swarm.data.hf_tokenizer import HfTokenizer

log = logging.getLogger(__name__)

_ALIKE = 0.1  # the distance between two rows, over the median row's distance from the mean row
_ROWS_AT_ONCE = 4096


@torch.no_grad()
def warn_of_unlearnable_end(module: Any, tokenizer: HfTokenizer) -> None:
    """`module` is a model with adapters."""
    head = module.get_output_embeddings()
    if head is None or any(parameter.requires_grad for parameter in head.parameters()):
        return
    rows = head.weight
    blocks = rows.split(_ROWS_AT_ONCE)
    mean = sum(block.sum(0, dtype=torch.float32) for block in blocks) / len(rows)
    usual = torch.cat([(block - mean).norm(dim=1) for block in blocks]).median()
    for token in (token for token in tokenizer.stop_tokens if token < len(rows)):
        distances = torch.cat([(block.float() - rows[token]).norm(dim=1) for block in blocks])
        if alike := int((distances <= _ALIKE * usual).sum()) - 1:
            layers = {
                name.rpartition(".")[2]: None
                for name, each in module.named_modules()
                if each is head or hasattr(each, "lora_A")
            }
            log.warning(
                "LoRA cannot teach this model to stop: its output head is frozen, and the row for %s, which ends a "
                "reply, is untrained and like %d others. Start from the chat model, or adapt the head too: "
                "--lora-targets %s",
                *(tokenizer.spell([token]), alike, " ".join(layers)),
            )
