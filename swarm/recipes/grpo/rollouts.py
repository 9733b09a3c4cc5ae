"""Rollouts: prompts become tokens, a causal model draws and scores completions, and the user's function rewards them.

A causal model cannot see what stands to a token's right, so rows are padded there and need no mask. Only sampling with
a KV cache pads on the left, since every row must grow at the same place.
"""

import inspect
import math
import numbers
import operator
import reprlib
import traceback
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from swarm.errors import UsageError, first_line
from swarm.limits import MAX_CONVERSATION
from swarm.options import short_repr

Reward = Callable[[Any, Any], Any]

LARGEST_TOKEN = 2**63 - 1  # that a tensor of ids can hold
_TOKENS_PER_WAIT = 8
_CACHE_NAMES = ("cache", "past_key_values")  # in newer and older releases of transformers
_FORMS = "token ids, text, a list of messages, or a dict with one of them under 'prompt'"


class _Brief(reprlib.Repr):
    def repr_int(self, x: int, level: int) -> str:
        return short_repr(x)  # Python refuses to print an integer of thousands of digits


_brief = _Brief()
_brief.maxstring = _brief.maxother = 80
_brief.maxlist = _brief.maxtuple = 12


@dataclass(frozen=True)
class Rollouts:
    """One row for each completion. The rows of a group are adjacent."""

    tokens: Tensor  # (rows, time): prompt, completion, padding
    starts: Tensor  # (rows,): where the completion begins
    mask: Tensor  # (rows, longest completion): true up to and including the end token
    log_probs: Tensor  # shaped like the mask, and 0 outside it: each token's log-probability when it was drawn

    def completions(self, ends: Collection[int]) -> list[list[int]]:
        """The tokens of each completion, without its end token."""
        rows = zip(self.tokens.tolist(), self.starts.tolist(), self.mask.sum(1).tolist(), strict=True)
        return [[token for token in row[start : start + length] if token not in ends] for row, start, length in rows]


@torch.no_grad()
def sample(
    model: nn.Module, prompts: list[list[int]], group_size: int, length: int, ends: Collection[int], temperature: float
) -> Rollouts:
    """Draws completions of up to `length` tokens. A prompt is read once for its group, and finished rows drop out.

    To learn which rows have finished, the host must wait for a GPU, so there it asks only every few tokens. Until then
    a finished row goes on, and what it draws is masked.
    """
    _check_prompts_fit(model, prompts, length)
    device = next(model.parameters()).device
    given, ask_every = [torch.tensor(prompt) for prompt in prompts], 1 if device.type == "cpu" else _TOKENS_PER_WAIT
    groups = torch.arange(len(prompts) * group_size, device=device) // group_size
    starts = groups.new_tensor([len(prompt) for prompt in prompts])[groups]
    tokens = nn.functional.pad(pad_sequence(given, batch_first=True), (0, length)).to(device)[groups]
    mask = torch.zeros(len(groups), length, dtype=torch.bool, device=device)
    log_probs = torch.zeros_like(mask, dtype=torch.float32)
    name = _cache_name(model)
    decoder = _CachedDecoder(model, given, device, name) if name else _PlainDecoder(model, given, device)
    rows, stops = torch.arange(len(groups), device=device), groups.new_tensor(list(ends))
    is_open = torch.ones_like(rows, dtype=torch.bool)  # for each of `rows`: whether it has yet to draw an end token
    sources: Tensor | None = groups  # for each of `rows`, its row in the decoder, unless that is the same
    for step in range(length):
        logits = decoder.next_logits()
        drawn, log_prob = _draw(logits if sources is None else logits[sources], temperature)
        tokens[rows, starts[rows] + step], mask[rows, step] = drawn * is_open, is_open
        log_probs[rows, step] = log_prob.masked_fill(~is_open, 0)
        if ends:  # some versions of MPS leave a reduction over nothing unwritten
            is_open = is_open & (drawn[:, None] != stops).all(1)
        if step == length - 1:
            break
        if ends and (step + 1) % ask_every == 0 and len(kept := is_open.nonzero()[:, 0]) < len(rows):
            if not len(kept):
                break
            sources = kept if sources is None else sources[kept]
            rows, is_open, drawn = rows[kept], is_open[kept], drawn[kept]
        decoder.extend(sources, drawn)
        sources = None
    lengths = mask.sum(1)
    width, longest = torch.stack([(starts + lengths).max(), lengths.max()]).tolist()
    return Rollouts(tokens[:, :width], starts, mask[:, :longest], log_probs[:, :longest])


def score(model: nn.Module, rollouts: Rollouts, temperature: float) -> Tensor:
    """What `rollouts.log_probs` would be under this model. It calls the model exactly once, as FSDP needs."""
    rows, steps = rollouts.mask.nonzero(as_tuple=True)
    places, first = rollouts.starts[rows] + steps, int(rollouts.starts.min())
    logits = _logits(model, rollouts.tokens[:, :-1], first - 1)[rows, places - first]
    found = _log_softmax(logits, temperature).gather(1, rollouts.tokens[rows, places, None])
    return torch.zeros_like(rollouts.log_probs).masked_scatter(rollouts.mask, found)


def check_prompts(name: str, prompts: Any, tokenizer: Any) -> None:
    """Checks the form of each prompt in a list, and encodes the first. Other data sets may be slow to read."""
    if isinstance(prompts, str | bytes | Mapping) or not all(hasattr(prompts, f) for f in ("__len__", "__getitem__")):
        raise UsageError(f"{name} must be a list or a map-style data set of prompts, not {type(prompts).__name__}")
    if not len(prompts):
        raise UsageError(f"{name} is empty: give at least one prompt")
    for index in range(len(prompts)) if isinstance(prompts, list | tuple) else ():
        try:
            _content(prompts[index], tokenizer)
        except UsageError as error:
            raise UsageError(f"{name}[{index}]: {error}") from None
    encode_prompt(prompts[0], tokenizer)


def encode_prompt(prompt: Any, tokenizer: Any) -> list[int]:
    content = _content(prompt, tokenizer)
    if isinstance(content, str):
        content = tokenizer.encode(content)
    elif isinstance(content[0], Mapping):
        try:
            text = str(tokenizer.apply_chat_template(list(content), tokenize=False, add_generation_prompt=True))
        except Exception as error:  # a template is a program, and may raise anything
            raise UsageError(
                f"the tokenizer cannot make a prompt of the conversation {_brief.repr(content)}: {first_line(error)}"
            ) from None
        content = tokenizer.encode(_within_limit(text), add_special_tokens=False)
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


def own_end_tokens(model: nn.Module) -> list[int]:
    """The tokens at which transformers' `generate` would stop this model."""
    ends = getattr(getattr(_transformer(model), "generation_config", None), "eos_token_id", None)
    return [] if ends is None else [ends] if isinstance(ends, int) else list(ends)


class _PlainDecoder:
    """Runs the model over every whole row for each new token."""

    def __init__(self, model: nn.Module, prompts: list[Tensor], device: torch.device) -> None:
        self._model, self._tokens = model, pad_sequence(prompts, batch_first=True).to(device)
        lengths = [len(prompt) for prompt in prompts]
        self._lengths, self._shortest, self._longest = self._tokens.new_tensor(lengths), min(lengths), max(lengths)

    def next_logits(self) -> Tensor:
        logits = _logits(self._model, self._tokens[:, : self._longest], self._shortest - 1)
        return logits[torch.arange(len(logits), device=logits.device), self._lengths - self._shortest]

    def extend(self, kept: Tensor | None, tokens: Tensor) -> None:
        """Go on with these rows, which may repeat, or with all, and add a token to each."""
        if kept is not None:
            self._tokens, self._lengths = self._tokens[kept], self._lengths[kept]
            self._shortest, self._longest = torch.stack(self._lengths.aminmax()).tolist()
        self._tokens = nn.functional.pad(self._tokens, (0, 1)).scatter(1, self._lengths[:, None], tokens[:, None])
        self._lengths, self._shortest, self._longest = self._lengths + 1, self._shortest + 1, self._longest + 1


class _CachedDecoder:
    """Decodes a model of transformers with its KV cache, so that it reads each token once."""

    def __init__(self, model: nn.Module, prompts: list[Tensor], device: torch.device, cache_name: str) -> None:
        self._model, self._cache_name, self._options = model, cache_name, _last_logits_only(model, 1)
        self._unread, self._mask = (
            pad_sequence(rows, batch_first=True, padding_side="left").to(device)
            for rows in (prompts, [torch.ones_like(each) for each in prompts])
        )
        self._cache: Any = None

    def next_logits(self) -> Tensor:
        output = self._model(
            input_ids=self._unread,
            attention_mask=self._mask,
            position_ids=(self._mask.cumsum(1) - 1).clamp(min=0)[:, -self._unread.shape[1] :],
            use_cache=True,
            **{self._cache_name: self._cache},
            **self._options,
        )
        self._cache = output[self._cache_name]
        logits: Tensor = output.logits[:, -1]
        return logits

    def extend(self, kept: Tensor | None, tokens: Tensor) -> None:
        if kept is not None:
            self._cache.reorder_cache(kept)
            self._mask = self._mask[kept]
        self._unread, self._mask = tokens[:, None], nn.functional.pad(self._mask, (0, 1), value=1)


def _draw(logits: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Tokens and their log-probabilities. A NaN is passed on to the loss, where the worker deals with it."""
    log_probs = _log_softmax(logits, temperature)
    drawn = torch.multinomial(log_probs.exp().nan_to_num(1.0), 1)
    return drawn[:, 0], log_probs.gather(1, drawn)[:, 0]


def _log_softmax(logits: Tensor, temperature: float) -> Tensor:
    return (logits.float() if temperature == 1 else logits.float() / temperature).log_softmax(-1)


def _logits(model: nn.Module, tokens: Tensor, first: int) -> Tensor:
    """The logits from position `first` on."""
    count = tokens.shape[1] - first
    if _transformer(model) is not None:
        logits = model(input_ids=tokens, use_cache=False, **_last_logits_only(model, count)).logits
    else:
        output = model(tokens)
        logits = getattr(output, "logits", output)
        if not isinstance(logits, Tensor) or logits.shape[:-1] != tokens.shape:
            got = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise UsageError(
                f"the policy must turn (batch, time) token ids into (batch, time, vocabulary) logits; "
                f"for {tuple(tokens.shape)} it returned {got}"
            )
    last: Tensor = logits[:, -count:]
    return last


def _transformer(model: Any) -> Any:
    """The causal model of transformers that this is, under the wrappers of DDP, the compiler and peft; or None."""
    model = model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model
    model = getattr(model, "_orig_mod", model)
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    return model if hasattr(model, "prepare_inputs_for_generation") else None


def _takes(model: nn.Module, *names: str) -> bool:
    inner = _transformer(model)
    return inner is not None and set(names) <= inspect.signature(inner.forward).parameters.keys()


def _cache_name(model: nn.Module) -> str | None:
    """The name of the model's KV cache argument, if it also takes the position ids that left padding needs."""
    if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        return None  # peft would put its tokens before every new one
    return next((name for name in _CACHE_NAMES if _takes(model, name, "position_ids")), None)


def _last_logits_only(model: nn.Module, count: int) -> dict[str, int]:
    """The argument that skips the prompt's logits, which may be most of a forward pass's memory."""
    return {"logits_to_keep": count} if _takes(model, "logits_to_keep") else {}


def _check_prompts_fit(model: nn.Module, prompts: list[list[int]], length: int) -> None:
    """Checks the vocabulary and the number of positions, which only a model of transformers tells."""
    if (inner := _transformer(model)) is None:
        return
    config, longest, largest = inner.config.get_text_config(), max(map(len, prompts)), max(map(max, prompts))
    if largest >= config.vocab_size:
        raise UsageError(f"a prompt has the token {largest}, and the policy only {config.vocab_size} tokens")
    positions = getattr(config, "max_position_embeddings", None)
    if isinstance(positions, int) and 0 < positions < longest + length - 1:
        raise UsageError(
            f"a prompt of {longest} tokens and max_new_tokens={length} do not fit the policy's "
            f"{positions} positions: shorten one of them"
        )
