"""A Hugging Face tokenizer: for documents of any length, and for conversations."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from swarm import extras, hub
from swarm.data.chat_template import ChatTemplate
from swarm.data.loss_mask import RenderedConversation
from swarm.data.messages import Message
from swarm.data.tokenizers import Piece, Tokens, token_dtype
from swarm.errors import UsageError


class HfTokenizer:
    def __init__(self, source: str | Path) -> None:
        transformers = extras.need("transformers", f"the tokenizer of {source}")
        with hub.loading(source, f"cannot load a fast tokenizer from {source}"):
            self._own = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
            self._fast = type(self._own.backend_tokenizer).from_str(self._own.backend_tokenizer.to_str())
        self._fast.no_truncation()
        self._fast.no_padding()
        self.size: int = max(self._fast.get_vocab().values(), default=-1) + 1
        if self.size <= len(self._own.all_special_ids) + 1:  # transformers makes an empty one where there are no files
            raise UsageError(f"{source} has no tokenizer: give one with --tokenizer hf:NAME_OR_DIR")
        self.end: int | None = self._own.eos_token_id if self._own.eos_token_id is not None else self._own.sep_token_id
        self.template = ChatTemplate(self._own, self._fast) if self._own.chat_template else None
        self.is_qwens = type(self._own).__name__.startswith("Qwen2")
        self.start = [token for token in self._fast.encode("a").ids[:1] if token == self._own.bos_token_id]
        self.starts_with_its_end = self.end is not None and self.end == self._own.bos_token_id  # as GPT-2 does
        self._dtype = token_dtype(self.size)
        described = (self._fast.to_str(), self._own.chat_template, self.start, self.end)
        self.identity = xxhash.xxh3_128_hexdigest(repr(described).encode())

    def save(self, folder: Path) -> None:
        self._own.save_pretrained(folder)

    def encode_pieces(self, pieces: Sequence[Piece]) -> list[Tokens]:
        """A later piece is encoded behind the end of the one before, or it would be taken for a document's start."""
        encoded = []
        for piece, ids in zip(pieces, self._ids([piece.before + piece.text for piece in pieces]), strict=True):
            if not piece.before:
                ids = self.start + ids
            elif ids[: len(lead := self._ids([piece.before])[0])] == lead:
                ids = ids[len(lead) :]
            else:  # the cut is inside a token
                ids = self._ids([piece.text])[0]
            encoded.append(np.array(ids, self._dtype))
        return encoded

    def decode(self, tokens: Iterable[int]) -> str:
        return str(self._fast.decode(list(tokens), skip_special_tokens=True))

    def spell(self, tokens: Iterable[int]) -> str:
        return str(self._fast.decode(list(tokens), skip_special_tokens=False))

    @property
    def stop_tokens(self) -> list[int]:
        """Those that end a reply."""
        return self.template.stop_tokens if self.template else [] if self.end is None else [self.end]

    def encode_prompt(self, prompt: str) -> list[int]:
        """As a user's turn, up to where the reply begins."""
        assert self.template
        return self._ids([self.template.prompt([{"role": "user", "content": prompt}], {})])[0]

    def encode_conversation(
        self,
        messages: list[Message],
        variables: Mapping[str, Any] | None = None,
        note: Callable[[str], None] = lambda what: None,
    ) -> tuple[Tokens, NDArray[np.bool_]]:
        """The tokens, and which of them are learnt."""
        assert self.template
        ids, learnt = RenderedConversation(self.template, messages, variables or {}).tokens_and_mask(note)
        return np.array(ids, self._dtype), learnt

    def _ids(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._fast.encode_batch_fast(texts, add_special_tokens=False)]
