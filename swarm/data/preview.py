"""One sample as text, with its learnt part marked, so that a wrong column or template shows before training."""

import itertools

from torch import Tensor

from swarm.data.tokenizers import Tokenizer

OPEN, CLOSE = "[[", "]]"
_KEPT_CHARACTERS = 150  # at each end of a long stretch
_KEPT_STRETCHES = 4  # at each end of a long conversation


def preview(sample: Tensor, tokenizer: Tokenizer) -> str:
    """On one line, with control characters escaped. Nothing predicts a sample's first token, so it is never learnt."""
    marked: list[int] = sample.tolist()
    tokens = [token if token >= 0 else ~token for token in marked]
    stretches, count, before = [], 0, ""
    for is_learnt, run in itertools.groupby([False, *(token >= 0 for token in marked[1:])]):
        count += len(list(run))
        text = tokenizer.spell(tokens[:count])  # from the start, since a decoder may drop a leading space
        shown, before = _escaped(_shortened(text[len(before) :])), text
        stretches.append(f"{OPEN}{shown}{CLOSE}" if is_learnt else shown)
    if len(stretches) > 2 * _KEPT_STRETCHES:
        stretches[_KEPT_STRETCHES:-_KEPT_STRETCHES] = [" ... "]
    return "".join(stretches)


def _shortened(text: str) -> str:
    return text if len(text) <= 2 * _KEPT_CHARACTERS else f"{text[:_KEPT_CHARACTERS]} ... {text[-_KEPT_CHARACTERS:]}"


def _escaped(text: str) -> str:
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
