"""The user's side of a rollout: prompts to tokens, and completions to rewards."""

import math
import numbers
import operator
import reprlib
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from swarm.errors import UsageError, first_line
from swarm.fields import shown
from swarm.limits import MAX_CONVERSATION

Reward = Callable[[Any, Any], Any]

LARGEST_TOKEN = 2**63 - 1  # that a tensor of ids can hold

_FORMS = "token ids, text, a list of messages, or a dict with one of them under 'prompt'"


class _Brief(reprlib.Repr):
    def repr_int(self, x: int, level: int) -> str:
        return shown(x)  # Python refuses to print an integer of thousands of digits


_brief = _Brief()
_brief.maxstring = _brief.maxother = 80
_brief.maxlist = _brief.maxtuple = 12


def check(name: str, prompts: Any, tokenizer: Any) -> None:
    """The form of all that are in a list, and the tokens of the first. Other data sets may be slow to read."""
    if isinstance(prompts, str | bytes | Mapping) or not all(hasattr(prompts, f) for f in ("__len__", "__getitem__")):
        raise UsageError(f"{name} must be a list or a map-style data set of prompts, not {type(prompts).__name__}")
    if not len(prompts):
        raise UsageError(f"{name} is empty: give at least one prompt")
    for index in range(len(prompts)) if isinstance(prompts, list | tuple) else ():
        try:
            _content(prompts[index], tokenizer)
        except UsageError as error:
            raise UsageError(f"{name}[{index}]: {error}") from None
    encode(prompts[0], tokenizer)


def encode(prompt: Any, tokenizer: Any) -> list[int]:
    content = _content(prompt, tokenizer)
    if isinstance(content, str):
        content = tokenizer.encode(content)
    elif isinstance(content[0], Mapping):
        content = tokenizer.encode(_within_limit(_rendered(content, tokenizer)), add_special_tokens=False)
    try:
        tokens = [operator.index(token) for token in (content.tolist() if hasattr(content, "tolist") else content)]
    except TypeError:
        raise UsageError(f"a prompt must be {_FORMS}, not {_brief.repr(prompt)}") from None
    if not tokens or min(tokens) < 0:
        raise UsageError(f"the prompt {_brief.repr(prompt)} has {'a negative token' if tokens else 'no tokens'}")
    if max(tokens) > LARGEST_TOKEN:
        raise UsageError(f"the prompt {_brief.repr(prompt)} has a token that does not fit in 64 bits: give token ids")
    return tokens


def is_finite(value: Any) -> bool:
    """Whether it is a number that a float can hold."""
    try:
        return isinstance(value, numbers.Real) and math.isfinite(value)
    except OverflowError:
        return False


def reward_of(reward: Reward, prompt: Any, tokens: list[int], tokenizer: Any) -> float:
    completion = tokens if tokenizer is None else tokenizer.decode(tokens, skip_special_tokens=True)
    try:
        value = reward(prompt, completion)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise UsageError(
            f"the reward function raised {type(error).__name__} ({first_line(error)}) at {place.filename}:"
            f"{place.lineno} {_case(prompt, completion)}: it must return a number for any completion"
        ) from error
    if isinstance(value, Tensor | np.ndarray | np.generic) and math.prod(value.shape) == 1:
        value = value.item()
    if not is_finite(value):
        raise UsageError(
            f"the reward function returned {_brief.repr(value)} {_case(prompt, completion)}: "
            "it must return a finite number for any completion"
        )
    return float(value)


def _case(prompt: Any, completion: Any) -> str:
    return f"for the prompt {_brief.repr(prompt)} and the completion {_brief.repr(completion)}"


def _content(prompt: Any, tokenizer: Any) -> Any:
    content: Any = prompt.get("prompt") if isinstance(prompt, Mapping) else prompt
    if not (isinstance(content, str | list | tuple) or getattr(content, "ndim", None) == 1):
        raise UsageError(f"a prompt must be {_FORMS}, not {_brief.repr(prompt)}")
    if not len(content):
        raise UsageError("a prompt is empty, and a completion needs a token to follow")
    if tokenizer is None and (isinstance(content, str) or isinstance(content[0], Mapping)):
        raise UsageError(f"the prompt {_brief.repr(content)} is not token ids: give grpo a tokenizer")
    return _within_limit(content)


def _within_limit(content: Any) -> Any:
    if len(content) > MAX_CONVERSATION:
        unit = "characters" if isinstance(content, str) else "items"
        raise UsageError(f"a prompt has {len(content):,} {unit}, and the limit is {MAX_CONVERSATION:,}: shorten it")
    return content


def _rendered(messages: Any, tokenizer: Any) -> str:
    try:
        return str(tokenizer.apply_chat_template(list(messages), tokenize=False, add_generation_prompt=True))
    except Exception as error:  # a template is a program, and raises what it likes
        raise UsageError(
            f"the tokenizer cannot make a prompt of the conversation {_brief.repr(messages)}: {first_line(error)}"
        ) from None
