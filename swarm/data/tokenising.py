"""Documents to tokens, in bounded memory."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from swarm.data.documents import Conversation, Document, Text, TokenFile
from swarm.data.hf_tokenizer import HfTokenizer
from swarm.data.messages import ASSISTANT, REASONING, Message
from swarm.data.notes import Notes
from swarm.data.omissions import find_omissions
from swarm.data.opening import Advance
from swarm.data.token_files import check_width, read_tokens
from swarm.data.tokenizers import END, CharTokenizer, Piece, Tokenizer, Tokens, code_points
from swarm.errors import UsageError

_PIECE = 2**15  # characters
_BATCH = 2**20  # characters, which a Hugging Face tokenizer spreads over the cores
_BATCH_PIECES = 4096
_SEARCHED = 2**11
_BEFORE = 64
_TAIL = 256  # characters at the end of a document in which its end token is looked for
_WORD_END = re.compile(r"(?<=[^\W_])(?=[ \n\u3002\uff0c])")  # where no usual tokenizer has a token across


class Tokenised(NamedTuple):
    """A run of text; or, with `learnt`, one conversation."""

    tokens: Tokens
    learnt: NDArray[np.bool_] | None = None


def alphabet_of(documents: Iterable[Document]) -> str:
    """Their characters, and one for the end of a reply, or of a document if there are several."""
    seen, count = np.zeros(0x110000, bool), 0
    for document in documents:
        if isinstance(document, Text):
            pieces, count = document.pieces, count + 1
        elif isinstance(document, Conversation) and document.plain:
            pieces = (*document.plain, END)
        else:
            raise _needs_tokenizer(document)
        for piece in pieces:
            seen[code_points(piece)] = True
    seen[ord(END)] |= count > 1
    return "".join(map(chr, np.flatnonzero(seen)))


def tokenise(
    documents: Iterable[Document], tokenizer: Tokenizer, context: int, notes: Notes, advance: Advance
) -> Iterator[Tokenised]:
    texts, boundaries, first = TextEncoder(tokenizer), _Boundaries(tokenizer), None
    for document in documents:
        first = first or document
        if isinstance(document, Conversation) != isinstance(first, Conversation):
            raise UsageError(f"of {first.place} and {document.place}, only one is a conversation: a run takes one kind")
        if isinstance(document, Text):
            yield from texts.add(Text(document.place, boundaries.strip_document(document.pieces)))
        elif isinstance(document, Conversation):
            if sample := _conversation(document, tokenizer, boundaries, notes):
                yield from cut_to_context(sample, context, document.place, notes)
        elif isinstance(tokenizer, CharTokenizer):
            raise _needs_tokenizer(document)
        else:
            yield from texts.finish()
            check_width(Path(document.place), tokenizer.size)
            yield from map(Tokenised, read_tokens(Path(document.place), tokenizer.size, advance))
    yield from texts.finish()


class _Boundaries:
    """Takes off the start and end tokens that a text spells out, since they are added to it again."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        is_hf = isinstance(tokenizer, HfTokenizer)
        self._start = tokenizer.spell(tokenizer.start) if isinstance(tokenizer, HfTokenizer) else ""
        self._document_ends = [tokenizer.spell([tokenizer.end])] if is_hf and tokenizer.end is not None else []
        stop_tokens = tokenizer.stop_tokens if isinstance(tokenizer, HfTokenizer) else []
        self._reply_ends = [*self._document_ends, *(tokenizer.spell([token]) for token in stop_tokens)]

    def strip_start(self, text: str) -> str:
        while self._start and text.lstrip().startswith(self._start):
            text = text.lstrip().removeprefix(self._start)
        return text

    def strip_reply(self, text: str) -> str:
        return self._strip_end(text, self._reply_ends)

    def strip_document(self, pieces: Iterable[str]) -> Iterator[str]:
        held: str | None = None
        for piece in pieces:
            if held is not None:
                yield held[:-_TAIL]
            held = self.strip_start(piece) if held is None else held[-_TAIL:] + piece
        yield self._strip_end(held or "", self._document_ends)

    @staticmethod
    def _strip_end(text: str, ends: list[str]) -> str:
        while end := next((end for end in ends if end.strip() and text.rstrip().endswith(end)), None):
            text = text.rstrip().removesuffix(end)
        return text


class TextEncoder:
    """Encodes many pieces at a time, and ends each document with the tokenizer's token for that."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._waiting: list[tuple[str, Piece]] = []
        self._characters = self._documents = 0
        self._end: list[Tokens] = [] if tokenizer.end is None else [np.array([tokenizer.end], np.uint32)]

    def add(self, text: Text) -> Iterator[Tokenised]:
        for piece in _cut(text.pieces):
            self._waiting.append((text.place, piece))
            self._characters += len(piece.text)
            if self._characters >= _BATCH or len(self._waiting) >= _BATCH_PIECES:
                yield from self._flush()

    def finish(self) -> Iterator[Tokenised]:
        """Characters and bytes do not mark the end of a lone document."""
        yield from self._flush()
        if self._documents > (0 if isinstance(self._tokenizer, HfTokenizer) else 1):
            yield from map(Tokenised, self._end)
        self._documents = 0

    def _flush(self) -> Iterator[Tokenised]:
        parts: list[Tokens] = []
        for (_, piece), tokens in zip(self._waiting, self._encode(), strict=True):
            parts += [*self._end, tokens] if self._documents and not piece.before else [tokens]
            self._documents += not piece.before
        self._waiting, self._characters = [], 0
        if parts:
            yield Tokenised(np.concatenate(parts))

    def _encode(self) -> list[Tokens]:
        try:
            return self._tokenizer.encode_pieces([piece for _, piece in self._waiting])
        except UsageError:
            for place, piece in self._waiting:
                try:
                    self._tokenizer.encode_pieces([piece])
                except UsageError as error:
                    raise UsageError(f"{place}: {error}") from None
            raise


def _cut(pieces: Iterable[str]) -> Iterator[Piece]:
    before, rest = "", ""
    for piece in pieces:
        rest, start = rest + piece, 0
        while len(rest) - start > _PIECE + _SEARCHED:
            found = _WORD_END.search(rest, start + _PIECE, start + _PIECE + _SEARCHED)
            stop = found.start() if found else start + _PIECE
            yield Piece(before, rest[start:stop])
            before, start = rest[stop - _BEFORE : stop], stop
        rest = rest[start:]
    yield Piece(before, rest)


def _conversation(
    document: Conversation, tokenizer: Tokenizer, boundaries: _Boundaries, notes: Notes
) -> Tokenised | None:
    """None for one that is passed over."""
    template, note = (
        tokenizer.template if isinstance(tokenizer, HfTokenizer) else None,
        partial(notes.add, place=document.place),
    )
    if not template and not document.plain:
        raise _needs_tokenizer(document)
    messages = [_reply(each, boundaries, note) if each["role"] == ASSISTANT else each for each in document.messages]
    messages[0] = messages[0] | {"content": boundaries.strip_start(messages[0]["content"])}
    if not any(each["role"] == ASSISTANT for each in messages):
        note("conversations without a turn of the assistant, passed over")
        return None
    if not any(each["role"] == ASSISTANT and each.get("weight") != 0 for each in messages):
        note("conversations whose replies are all empty or have weight 0, passed over")
        return None
    try:
        if document.plain and (not template or template.is_applied_to(document.plain[0])):
            if template:
                note("prompts that are in the chat template's format already, taken as they are")
            return _plain_pair(boundaries.strip_start(document.plain[0]), messages[-1]["content"], tokenizer)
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


def _reply(message: Message, boundaries: _Boundaries, note: Callable[[str], None]) -> Message:
    """An empty one would teach the model to say nothing."""
    message = message | {"content": boundaries.strip_reply(message["content"])}
    if message["content"].strip() or message.keys() & {"tool_calls", REASONING[0], "weight"}:
        return message
    note("empty replies, which are not learnt")
    return message | {"weight": 0}


def _plain_pair(prompt: str, reply: str, tokenizer: Tokenizer) -> Tokenised:
    """The reply follows the prompt directly, and the prompt has the tokens that it has when the model is given it."""
    ends = tokenizer.stop_tokens[:1] if isinstance(tokenizer, HfTokenizer) else [tokenizer.end]
    end = np.array([token for token in ends if token is not None], np.uint32)
    asked, answered = tokenizer.encode_pieces([Piece("", prompt), Piece(prompt[-_BEFORE:] or "\n", reply)])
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


def _needs_tokenizer(document: Conversation | TokenFile) -> UsageError:
    if isinstance(document, TokenFile):
        return UsageError(
            f"{document.place} holds token ids: give the --tokenizer that made them "
            "(for nanoGPT's it is hf:openai-community/gpt2)"
        )
    return UsageError(
        f"{document.place} is a conversation, and the tokenizer has no chat template: "
        "use a chat model, or give its --tokenizer hf:NAME_OR_DIR"
    )
