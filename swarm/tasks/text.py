"""The built-in task: predict the next token of a text, or of the assistant's turns in a conversation."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from swarm.bus.messages import Payload
from swarm.bus.recipe import TextRecipe
from swarm.data.corpus import Conversations, Windows
from swarm.data.tokenizers import token_dtype
from swarm.models import hf
from swarm.models.gpt import GPT
from swarm.models.llama import Llama
from swarm.task import Dataset, Task
from swarm.tasks.token_loss import TokenLoss


def text_task(recipe: TextRecipe, data: Dataset = (), validation: Dataset | None = None, source: str = "") -> Task:
    """A worker builds it without data, which come with each lease, and without the `source` of pretrained weights."""
    model: Callable[[], nn.Module]
    if recipe.hf:
        model = partial(hf.pretrained, recipe.hf, source) if source else partial(hf.blank, recipe.hf)
    elif recipe.llama:
        model = partial(Llama, recipe.llama)
    else:
        model = partial(GPT, recipe.vocabulary, recipe.layers, recipe.heads, recipe.width, recipe.context)
    return Task(model, data, TokenLoss(recipe), validation, _padded if recipe.conversations else None)


def unpack_samples(recipe: TextRecipe, payload: Payload) -> list[Tensor]:
    kind = Conversations if recipe.conversations else Windows
    return kind.unpack(payload, token_dtype(recipe.vocabulary), recipe.context)


def _padded(samples: list[Tensor]) -> Tensor:
    """At the end, where no earlier token of a causal model sees it."""
    return pad_sequence(samples, batch_first=True, padding_value=~0)
