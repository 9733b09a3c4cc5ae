"""Corpora as samples for training and for validation."""

import logging
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from torch.utils.data import ConcatDataset

from swarm.bus.recipe import TextRecipe
from swarm.config import Config
from swarm.data.corpus import Conversations, Windows
from swarm.data.mixture import Mixture
from swarm.data.prepared import Corpus
from swarm.errors import UsageError
from swarm.task import Dataset

log = logging.getLogger(__name__)

_VALIDATION_FRACTION = 0.1

# The coordinator validates on its CPU, so the larger the model, the less is held out.
_VALIDATION_TOKENS = (2**15, 1_000_000)

_VALIDATION_WORK = 5 * 10**12  # tokens times parameters

Samples = Windows | Conversations


class WeightedCorpus(NamedTuple):
    name: str  # empty unless it is one of a mixture
    share: Fraction
    corpus: Corpus


def split(
    corpora: list[WeightedCorpus], held_out: Corpus | None, recipe: TextRecipe, config: Config
) -> tuple[Samples | Mixture, Dataset | None]:
    """Without `held_out`, validation takes the end of each corpus."""
    if held_out and (corpora[0].corpus.ends is None) != (held_out.ends is None):
        raise UsageError("of --data and --validation-data, only one holds conversations: a run takes one kind")
    training: list[Samples] = []
    validation = [_checked(_samples(held_out, recipe.context), "validation", "", recipe.context)] if held_out else []
    for name, share, corpus in corpora:
        if (corpus.ends is None) != (corpora[0].corpus.ends is None):
            raise UsageError(f"of {corpora[0].name} and {name}, only one holds conversations: a run takes one kind")
        data, tail = (_samples(corpus, recipe.context), None) if held_out else _cut(corpus, share, recipe, config)
        training.append(_checked(data, "training", name, recipe.context))
        if tail is not None:
            validation.append(_checked(tail, "validation", name, recipe.context))
        elif name and not held_out and config.validation_fraction != 0:
            log.warning("%s is too small to hold any of it out, so the validation loss says nothing of it", name)
    data_set = Mixture(training, [each.share for each in corpora], config.seed) if len(corpora) > 1 else training[0]
    return data_set, ConcatDataset(validation) if len(validation) > 1 else next(iter(validation), None)  # type: ignore[arg-type]


def _cut(corpus: Corpus, share: Fraction, recipe: TextRecipe, config: Config) -> tuple[Samples, Samples | None]:
    count, fraction = len(corpus.tokens), config.validation_fraction
    cut = int((1 - (_VALIDATION_FRACTION if fraction is None else fraction)) * count)
    if fraction is None:
        cut = max(cut, count - max(2 * recipe.context, int(share * _most_held_out(recipe))))
    data, held_out = _samples(corpus, recipe.context, stop=cut), _samples(corpus, recipe.context, start=cut)
    if fraction == 0 or (fraction is None and not (len(data) and len(held_out))):  # nobody asked, and none is to spare
        return _samples(corpus, recipe.context), None
    return data, held_out


def _most_held_out(recipe: TextRecipe) -> int:
    least, most = _VALIDATION_TOKENS
    parameters = recipe.width * (12 * recipe.layers * recipe.width + recipe.vocabulary)
    return max(least, 0 if recipe.hf or recipe.origin else min(most, _VALIDATION_WORK // parameters))


def _samples(corpus: Corpus, context: int, start: int = 0, stop: int | None = None) -> Samples:
    """Between two tokens. A conversation goes where its last token does."""
    if corpus.ends is None or corpus.learnt is None:
        return Windows(corpus.tokens[start:stop], context)
    bounds = np.array([start, len(corpus.tokens) if stop is None else stop], np.uint64)
    first, last = np.searchsorted(corpus.ends, bounds, "right")
    return Conversations(corpus.tokens, corpus.learnt, corpus.ends[first:last], int(first and corpus.ends[first - 1]))


def _checked(samples: Samples, use: str, name: str, context: int) -> Samples:
    if len(samples):
        return samples
    source = f" of {name}" * bool(name)
    if isinstance(samples, Conversations):
        raise UsageError(
            f"no conversation{source} is left for {use}: give more of them, or another --validation-fraction"
        )
    raise UsageError(
        f"the {use} text{source} has {len(samples.tokens)} tokens and one sample takes {context + 1}: "
        "give more text or a smaller --context"
    )
