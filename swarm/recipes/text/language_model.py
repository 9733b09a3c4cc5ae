"""The built-in Task: predict the next token of a text, or of the assistant's turns in a conversation."""

import logging
import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from swarm.bus.messages import Payload
from swarm.errors import UsageError
from swarm.limits import MAX_PARAMETERS
from swarm.recipes.forward import evaluating, recomputed, seeded_module
from swarm.recipes.frozen_layers import Storage
from swarm.recipes.job import ModelSize
from swarm.recipes.text.data.samples import Conversations, TextSequences
from swarm.recipes.text.data.tokenizers import token_dtype
from swarm.recipes.text.models import hf
from swarm.recipes.text.models.gpt import GPT
from swarm.recipes.text.models.llama import Llama
from swarm.recipes.text.spec import TextSpec
from swarm.sync.flat import AdapterModel
from swarm.task import Dataset, Task

log = logging.getLogger(__name__)

_IGNORED = -100
_LARGEST_EXPONENT = 709  # whose exp() a float can hold


def text_task(spec: TextSpec, data: Dataset = (), validation: Dataset | None = None, source: str = "") -> Task:
    """A worker builds it without data, which come with each lease, and without the `source` of pretrained weights."""
    model: Callable[[], nn.Module]
    if spec.hf and spec.hf.adapters_only:
        model = partial(hf.without_base, spec.hf)
    elif spec.hf:
        model = partial(hf.pretrained, spec.hf, source) if source else partial(hf.blank, spec.hf)
    elif spec.llama:
        model = partial(Llama, spec.llama)
    else:
        model = partial(GPT, spec.vocabulary, spec.layers, spec.heads, spec.width, spec.context)
    return Task(model, data, TokenLoss(spec), validation, _pad if spec.conversations else None)


def on_meta_device(spec: TextSpec) -> nn.Module:
    """The model with tensors that have shapes and no memory."""
    if spec.hf:
        return hf.on_meta_device(spec.hf)
    with torch.device("meta"):
        return text_task(spec).model()


def with_base(spec: TextSpec, seed: int, paths: Sequence[Path], storage: Storage) -> AdapterModel:
    """The model of a run with --adapters-only, from the files of its base."""
    assert spec.external_base
    module = hf.load_base(seeded_module(text_task(spec), seed), paths, spec.external_base.name, storage)
    model = AdapterModel(module, storage.device)
    with evaluating(model):
        hf.check_is_causal(module, spec.external_base.name)
    return model


class PaddedConversations(NamedTuple):
    tokens: Tensor
    targets: int  # counted on the host, which would otherwise have to wait for a GPU to learn it


def _pad(samples: list[Tensor]) -> PaddedConversations:
    """At the end, where no earlier token of a causal model sees the padding."""
    tokens = pad_sequence(samples, batch_first=True, padding_value=~0)
    return PaddedConversations(tokens, int((tokens[:, 1:] >= 0).sum()))


def perplexity(loss: float | None) -> float | None:
    """None where a float cannot hold it, since JSON has no infinity."""
    return math.exp(loss) if loss is not None and loss < _LARGEST_EXPONENT else None


def unpack_samples(spec: TextSpec, payload: Payload) -> list[Tensor]:
    kind = Conversations if spec.conversations else TextSequences
    return kind.unpack(payload, token_dtype(spec.vocabulary), spec.context)


class TokenLoss:
    """Next-token cross-entropy, over all logits at once or over one of several `chunks` of positions at a time.

    In a conversation, a token that is masked from the loss is stored as its bitwise complement, which is negative.
    The z-loss and a mixture of experts' load-balancing loss are in the gradient alone. The value is always the plain
    cross-entropy, so that losses stay comparable and give a true perplexity.
    """

    def __init__(self, spec: TextSpec, chunks: int = 1) -> None:
        self._spec, self._chunks = spec, chunks

    def __call__(self, model: nn.Module, batch: Tensor | PaddedConversations) -> tuple[Tensor, int]:
        rows, count = (batch, batch[:, 1:].numel()) if isinstance(batch, Tensor) else batch
        tokens, targets, mask = rows[:, :-1], rows[:, 1:], None
        if self._spec.conversations:
            is_target = targets >= 0
            tokens = torch.where(tokens < 0, ~tokens, tokens)
            targets = targets.masked_fill(~is_target, _IGNORED)
            mask = is_target.flip(1).cumsum(1).flip(1) > 0  # a sample ends on a target; the rest is padding
        targets = targets.flatten()
        if self._chunks > 1 and (chunked := self._by_chunks(model, tokens, mask, targets)):
            total, balancing = chunked
        else:
            logits, balancing = self._forward(model, tokens, mask)
            total = self._summed_loss(model, logits.flatten(0, 1), targets)
        loss = total / count
        return loss if balancing is None else loss + (balancing - balancing.detach()), count

    def _forward(self, model: nn.Module, tokens: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        return hf.forward(model, tokens, mask) if self._spec.hf else (model(tokens), None)

    def _summed_loss(self, model: nn.Module, logits: Tensor, targets: Tensor) -> Tensor:
        logits = logits.float()
        total = functional.cross_entropy(logits, targets, ignore_index=_IGNORED, reduction="sum")
        z_loss = self._spec.z_loss or (hf.z_loss(model) if self._spec.hf else 0.0)
        if not (z_loss and logits.requires_grad):
            return total
        penalty = z_loss * (logits.logsumexp(-1).square() * (targets != _IGNORED)).sum()
        return total + (penalty - penalty.detach())

    def _by_chunks(
        self, model: Any, tokens: Tensor, mask: Tensor | None, targets: Tensor
    ) -> tuple[Tensor, Tensor | None] | None:
        """Runs the model while a hook gives its head only one position, and then runs the head on each chunk."""
        head = model.get_output_embeddings() if self._spec.hf else model.lm_head if self._spec.llama else model.head
        hidden: list[Tensor] = []
        made: list[Tensor] = []

        def shorten(module: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
            hidden.append(arguments[0])
            return arguments[0][:1, :1].detach()

        with head.register_forward_pre_hook(shorten), head.register_forward_hook(lambda *call: made.append(call[-1])):
            logits, balancing = self._forward(model, tokens, mask)
        if len(made) != 1 or logits is not made[0]:
            log.warning("ignoring --head-chunks: this model changes its logits after its head")
            self._chunks = 1
            return None
        pieces = zip(hidden[0].flatten(0, 1).chunk(self._chunks), targets.chunk(self._chunks), strict=True)
        totals = [recomputed(lambda x, y: self._summed_loss(model, head(x), y), *piece) for piece in pieces]
        return torch.stack(totals).sum(), balancing


def model_size(spec: TextSpec) -> ModelSize:
    """Counts the parameters without allocating them, and refuses a model that is past the limit."""
    if spec.hf:
        size = ModelSize(*hf.count_parameters(spec.hf))
    elif shape := spec.llama:
        queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        attention = 2 * shape.width * (queries + keys) + shape.qkv_bias * (queries + 2 * keys)
        norms = 2 * shape.width + shape.qk_norm * 2 * shape.head_size
        block = attention + 3 * shape.width * shape.ffn_width + norms
        size = ModelSize(shape.layers * block + (1 if shape.tied else 2) * shape.vocabulary * shape.width + shape.width)
    else:
        block = 12 * spec.width**2 + 2 * spec.width
        size = ModelSize(spec.layers * block + (spec.vocabulary + spec.context + 1) * spec.width)
    if sum(size) > MAX_PARAMETERS:
        raise UsageError(
            f"the model ({shape_in_flags(spec)}) would have {sum(size):,} parameters, "
            f"and the limit is {MAX_PARAMETERS:,}: choose a smaller one"
        )
    return size


def shape_in_flags(spec: TextSpec) -> str:
    """The flags that decide the model's size, for a message."""
    if spec.hf:
        return f"--model {spec.model}" + (f" --lora-rank {spec.hf.lora.rank}" if spec.hf.lora else "")
    if shape := spec.llama:
        own = f"--heads {shape.heads} --head-size {shape.head_size} --ffn-width {shape.ffn_width}"
    else:
        own = f"--context {spec.context}"
    vocabulary = (spec.llama or spec).vocabulary
    return f"--layers {spec.layers} --width {spec.width} {own}, with a vocabulary of {vocabulary:,}"
