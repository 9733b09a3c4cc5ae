"""Documents to tokens, in bounded memory."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from swarm.data.boundaries import Boundaries
from swarm.data.conversations import cut_to_context, encode_conversation
from swarm.data.documents import Conversation, Document, Text, TokenFile
from swarm.data.hf_tokenizer import HfTokenizer
from swarm.data.notes import Notes
from swarm.data.opening import Advance
from swarm.data.token_files import check_width, read_tokens
from swarm.data.tokenizers import BEFORE, END, CharTokenizer, Piece, Tokenised, Tokenizer, Tokens, code_points
from swarm.errors import UsageError

_PIECE = 2**15  # characters
_BATCH = 2**20  # characters, which a Hugging Face tokenizer spreads over the cores
_BATCH_PIECES = 4096
_SEARCHED = 2**11
_WORD_END = re.compile(r"(?<=[^\W_])(?=[ \n\u3002\uff0c])")  # where no usual tokenizer has a token across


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
    texts, boundaries, first = TextEncoder(tokenizer), Boundaries(tokenizer), None
    for document in documents:
        first = first or document
        if isinstance(document, Conversation) != isinstance(first, Conversation):
            raise UsageError(f"of {first.place} and {document.place}, only one is a conversation: a run takes one kind")
        if isinstance(document, Text):
            yield from texts.add(Text(document.place, boundaries.strip_document(document.pieces)))
        elif isinstance(document, Conversation):
            if (not document.plain or "tools" in document.variables) and not (
                isinstance(tokenizer, HfTokenizer) and tokenizer.template
            ):
                raise _needs_tokenizer(document)
            if sample := encode_conversation(document, tokenizer, boundaries, notes):
                yield from cut_to_context(sample, context, document.place, notes)
        elif isinstance(tokenizer, CharTokenizer):
            raise _needs_tokenizer(document)
        else:
            yield from texts.finish()
            check_width(Path(document.place), tokenizer.size)
            yield from map(Tokenised, read_tokens(Path(document.place), tokenizer.size, advance))
    yield from texts.finish()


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
            before, start = rest[stop - BEFORE : stop], stop
        rest = rest[start:]
    yield Piece(before, rest)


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
