"""A conversation, or a prompt and its reply, as one sample."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from swarm.data.boundaries import Boundaries
from swarm.data.documents import Conversation
from swarm.data.hf_tokenizer import HfTokenizer
from swarm.data.messages import ASSISTANT, REASONING, Message
from swarm.data.notes import Notes
from swarm.data.omissions import find_omissions
from swarm.data.tokenizers import BEFORE, Piece, Tokenised, Tokenizer
from swarm.errors import UsageError


def encode_conversation(
    document: Conversation, tokenizer: Tokenizer, boundaries: Boundaries, notes: Notes
) -> Tokenised | None:
    """None for one that is passed over."""
    template = tokenizer.template if isinstance(tokenizer, HfTokenizer) else None
    note = partial(notes.add, place=document.place)
    messages = [_reply(each, boundaries, note) if each["role"] == ASSISTANT else each for each in document.messages]
    messages[0] = messages[0] | {"content": boundaries.strip_start(messages[0]["content"])}
    if not any(each["role"] == ASSISTANT for each in messages):
        note("conversations without a turn of the assistant, passed over")
        return None
    if not any(each["role"] == ASSISTANT and each.get("weight") != 0 for each in messages):
        note("conversations whose replies are all empty or have weight 0, passed over")
        return None
    while messages[-1]["role"] != ASSISTANT:  # or the template would not write the last reply as the last
        messages.pop()
    if any(each["role"] == "user" and not each["content"].strip() for each in messages):
        note("conversations with an empty prompt, trained on as they are")
    try:
        if document.plain and (not template or template.is_applied_to(messages[-2]["content"])):
            if template and (len(messages) > 2 or document.variables):
                raise UsageError(
                    "the prompt is in the chat template's format already, so it cannot take `system` or `tools`"
                )
            if template:
                note("prompts that are in the chat template's format already, taken as they are")
            return _plain_pair(boundaries.strip_start(document.plain[0]), messages[-1]["content"], tokenizer, note)
        assert template and isinstance(tokenizer, HfTokenizer)
        omissions = find_omissions(template, messages, document.variables)
        for part in omissions.parts:
            note(f"conversations from which the chat template drops {part}" + ", passed over" * omissions.is_fatal)
        if omissions.is_fatal:
            return None
        if header := template.missing_header:
            note(f"conversations whose template has no generation prompt, so outside swarm end prompts with {header!r}")
        return Tokenised(*tokenizer.encode_conversation(messages, document.variables, note))
    except UsageError as error:
        raise UsageError(f"{document.place}: {error}") from None


def _reply(message: Message, boundaries: Boundaries, note: Callable[[str], None]) -> Message:
    """An empty one would teach the model to say nothing."""
    message = message | {"content": boundaries.strip_reply(message["content"])}
    if message["content"].strip() or "weight" in message or message.get("tool_calls") or message.get(REASONING[0]):
        return message
    note("empty replies, which are not learnt")
    return message | {"weight": 0}


def _plain_pair(prompt: str, reply: str, tokenizer: Tokenizer, note: Callable[[str], None]) -> Tokenised:
    """The reply follows the prompt directly, and the prompt has the tokens that it has when the model is given it."""
    ends = tokenizer.stop_tokens[:1] if isinstance(tokenizer, HfTokenizer) else [tokenizer.end]
    end = np.array([token for token in ends if token is not None], np.uint32)
    asked, answered = tokenizer.encode_pieces([Piece("", prompt), Piece(prompt[-BEFORE:] or "\n", reply)])
    if not len(end):
        note("replies after which the model cannot learn to stop, since the tokenizer has no end token")
    elif end[0] in answered:
        note(f"replies that hold {tokenizer.spell(end.tolist())!r}, which is this tokenizer's end of text")
    asked = asked if len(asked) else end  # something must come before the first token that is learnt
    tokens = np.concatenate([asked, answered, end])
    return Tokenised(tokens, np.arange(len(tokens)) >= len(asked))


def cut_to_context(conversation: Tokenised, context: int, place: str, notes: Notes) -> Iterator[Tokenised]:
    (tokens, learnt), longest = conversation, context + 1
    assert learnt is not None
    if not learnt.any():
        notes.add("conversations in which the chat template marks no reply, passed over", place)
    elif not learnt[1:longest].any():
        notes.add(f"conversations whose first reply starts after --context {context}, passed over", place)
    else:
        if learnt[longest:].any():
            notes.add(f"conversations truncated to --context {context}", place)
        stop = np.flatnonzero(learnt[:longest])[-1] + 1  # what follows the last reply teaches nothing
        yield Tokenised(tokens[:stop], learnt[:stop])
