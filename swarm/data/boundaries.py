"""The start and end tokens that a text spells out. They are taken off, since tokenising adds them again."""

from collections.abc import Iterable, Iterator

from swarm.data.hf_tokenizer import HfTokenizer
from swarm.data.tokenizers import Tokenizer

_TAIL = 256  # characters at the end of a document in which its end token is looked for


class Boundaries:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._start = self._separator = ""
        self._document_ends: list[str] = []
        self._reply_ends: list[str] = []
        if isinstance(tokenizer, HfTokenizer):
            self._start = tokenizer.spell(tokenizer.start)
            self._document_ends = [] if tokenizer.end is None else [tokenizer.spell([tokenizer.end])]
            if tokenizer.starts_with_its_end:
                self._separator = self._document_ends[0]
            self._reply_ends = [*self._document_ends, *(tokenizer.spell([token]) for token in tokenizer.stop_tokens)]

    def strip_start(self, text: str, start: str = "") -> str:
        start = start or self._start
        while start and text.lstrip().startswith(start):
            text = text.lstrip().removeprefix(start)
        return text

    def strip_reply(self, text: str) -> str:
        return self._strip_end(text, self._reply_ends)

    def strip_document(self, pieces: Iterable[str]) -> Iterator[str]:
        held: str | None = None
        for piece in pieces:
            if held is not None:
                yield held[:-_TAIL]
            held = self.strip_start(piece, self._separator) if held is None else held[-_TAIL:] + piece
        yield self._strip_end(held or "", self._document_ends)

    @staticmethod
    def _strip_end(text: str, ends: list[str]) -> str:
        while end := next((end for end in ends if end.strip() and text.rstrip().endswith(end)), None):
            text = text.rstrip().removesuffix(end)
        return text
