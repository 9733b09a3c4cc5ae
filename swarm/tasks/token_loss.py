"""The cross-entropy of the next token, over the whole logits or a chunk of them at a time."""

import logging
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from swarm.bus.recipe import TextRecipe
from swarm.models import hf
from swarm.models.recomputing import recomputed

log = logging.getLogger(__name__)

_IGNORED = -100


class TokenLoss:
    """In a conversation, a token that is not to be learnt is stored as its complement, which is negative."""

    def __init__(self, recipe: TextRecipe, chunks: int = 1) -> None:
        self._recipe, self._chunks = recipe, chunks

    def __call__(self, model: nn.Module, batch: Tensor) -> tuple[Tensor, int | Tensor]:
        tokens, targets = batch[:, :-1], batch[:, 1:].flatten()
        count: int | Tensor = len(targets)
        if self._recipe.conversations:
            tokens, count = torch.where(tokens < 0, ~tokens, tokens), (targets >= 0).sum()
            targets = targets.masked_fill(targets < 0, _IGNORED)
        if self._chunks > 1 and (total := self._by_chunks(model, tokens, targets)) is not None:
            return total / count, count
        return self._total(self._logits(model, tokens).flatten(0, 1), targets) / count, count

    def _logits(self, model: nn.Module, tokens: Tensor) -> Tensor:
        logits: Tensor = hf.logits(model, tokens) if self._recipe.hf else model(tokens)
        return logits

    def _total(self, logits: Tensor, targets: Tensor) -> Tensor:
        logits = logits.float()
        total = functional.cross_entropy(logits, targets, ignore_index=_IGNORED, reduction="sum")
        if not (self._recipe.z_loss and logits.requires_grad):
            return total
        penalty = self._recipe.z_loss * (logits.logsumexp(-1).square() * (targets != _IGNORED)).sum()
        return total + (penalty - penalty.detach())  # in the gradient alone, so that losses stay comparable

    def _by_chunks(self, model: Any, tokens: Tensor, targets: Tensor) -> Tensor | None:
        """Runs the model with all but one position taken from its head, and then the head on the chunks."""
        head = model.get_output_embeddings() if self._recipe.hf else model.lm_head if self._recipe.llama else model.head
        given: list[Tensor] = []
        made: list[Tensor] = []

        def shorten(module: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
            given.append(arguments[0])
            return arguments[0][:1, :1].detach()

        with head.register_forward_pre_hook(shorten), head.register_forward_hook(lambda *call: made.append(call[-1])):
            logits = self._logits(model, tokens)
        if len(made) != 1 or logits is not made[0]:
            log.warning("ignoring --head-chunks: this model changes its logits after its head")
            self._chunks = 1
            return None
        pieces = zip(given[0].flatten(0, 1).chunk(self._chunks), targets.chunk(self._chunks), strict=True)
        totals = [recomputed(lambda stream, wanted: self._total(head(stream), wanted), *piece) for piece in pieces]
        return torch.stack(totals).sum()
