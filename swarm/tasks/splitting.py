"""A corpus as samples for training and for validation."""

import numpy as np

from swarm.bus.recipe import TextRecipe
from swarm.config import Config
from swarm.data.corpus import Conversations, Windows
from swarm.data.prepared import Corpus
from swarm.errors import UsageError

_VALIDATION_FRACTION = 0.1

# The coordinator validates on its CPU, so the larger the model, the less is held out.
_VALIDATION_TOKENS = (2**15, 1_000_000)

_VALIDATION_WORK = 5 * 10**12  # tokens times parameters

Samples = Windows | Conversations


def split(
    corpus: Corpus, held_out: Corpus | None, recipe: TextRecipe, config: Config
) -> tuple[Samples, Samples | None]:
    """Without `held_out`, validation takes the end of the corpus."""
    data, validation = _whole(corpus, held_out, recipe.context) if held_out else _cut(corpus, recipe, config)
    for part, samples in (("training", data), ("validation", validation)):
        if samples is not None and not len(samples):
            raise UsageError(_too_little(part, samples, recipe.context))
    return data, validation


def _whole(corpus: Corpus, held_out: Corpus, context: int) -> tuple[Samples, Samples]:
    if (corpus.ends is None) != (held_out.ends is None):
        raise UsageError("of --data and --validation-data, only one holds conversations: a run takes one kind")
    return _samples(corpus, context), _samples(held_out, context)


def _cut(corpus: Corpus, recipe: TextRecipe, config: Config) -> tuple[Samples, Samples | None]:
    count, fraction = len(corpus.tokens), config.validation_fraction
    cut = int((1 - (_VALIDATION_FRACTION if fraction is None else fraction)) * count)
    if fraction is None:
        cut = max(cut, count - _most_held_out(recipe))
    data, held_out = _samples(corpus, recipe.context, stop=cut), _samples(corpus, recipe.context, start=cut)
    if fraction == 0 or (fraction is None and not (len(data) and len(held_out))):  # nobody asked, and none is to spare
        return _samples(corpus, recipe.context), None
    return data, held_out


def _most_held_out(recipe: TextRecipe) -> int:
    least, most = _VALIDATION_TOKENS
    parameters = recipe.width * (12 * recipe.layers * recipe.width + recipe.vocabulary)
    return max(
        least, 2 * recipe.context, 0 if recipe.hf or recipe.origin else min(most, _VALIDATION_WORK // parameters)
    )


def _samples(corpus: Corpus, context: int, start: int = 0, stop: int | None = None) -> Samples:
    """Between two tokens. A conversation goes where its last token does."""
    if corpus.ends is None or corpus.learnt is None:
        return Windows(corpus.tokens[start:stop], context)
    bounds = np.array([start, len(corpus.tokens) if stop is None else stop], np.uint64)
    first, last = np.searchsorted(corpus.ends, bounds, "right")
    return Conversations(corpus.tokens, corpus.learnt, corpus.ends[first:last], int(first and corpus.ends[first - 1]))


def _too_little(part: str, samples: Samples, context: int) -> str:
    if isinstance(samples, Conversations):
        return f"no conversation is left for {part}: give more of them, or another --validation-fraction"
    return (
        f"the {part} text has {len(samples.tokens)} tokens and one sample takes {context + 1}: "
        "give more text or a smaller --context"
    )
