"""Files of token ids, as nanoGPT and llm.c write them."""

import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from swarm.data.opening import Advance, opened
from swarm.data.tokenizers import Tokens
from swarm.errors import UsageError

_HEADER_BYTES = 1024
_WIDTHS = {20240520: 2, 20240801: 4}  # by the number that llm.c's header starts with
_PIECE = 2**20
_MAX_ID = 2**19


def check_width(path: Path, vocabulary: int) -> None:
    """Ids that were cast to 16 bits wrap round to other valid ids, so nothing in the file would show the fault."""
    with opened(path) as file:
        if vocabulary > 2**16 and (piece := file.read(_PIECE)) and _width(piece) == 2:
            raise UsageError(
                f"{path} holds 16-bit token ids, and the tokenizer has {vocabulary:,} tokens, which need more bits: "
                "give the --tokenizer that made the file, or write it again as uint32"
            )


def read_tokens(path: Path, vocabulary: int, advance: Advance) -> Iterator[Tokens]:
    with opened(path, advance) as file:
        piece, done = file.read(_PIECE), 0
        magic, _, announced = struct.unpack_from("<3I", piece.ljust(12, b"\0"))
        width = _width(piece)
        piece = piece[_HEADER_BYTES:] if magic in _WIDTHS else piece
        while piece:
            if len(piece) % width:
                raise UsageError(f"{path} ends inside a token of {8 * width} bits: it is cut short, or holds no tokens")
            tokens = np.frombuffer(piece, f"<u{width}")
            if tokens.max() >= vocabulary:
                index = int((tokens >= vocabulary).argmax())
                raise UsageError(
                    f"{path}, token {done + index + 1}: the id {tokens[index]} is outside the tokenizer's "
                    f"{vocabulary}; give the --tokenizer that made the file"
                )
            yield tokens
            piece, done = file.read(_PIECE), done + len(tokens)
        if magic in _WIDTHS and done != announced:
            raise UsageError(f"{path} has {done} tokens and its header says {announced}: it is cut short")


def _width(piece: bytes) -> int:
    """Only llm.c's header says it. But narrow ids that are read as wide ones are huge, unless all are tiny."""
    if announced := _WIDTHS.get(int.from_bytes(piece[:4], "little")):
        return announced
    for width in (8, 4):
        if piece and len(piece) % width == 0:
            wide = np.frombuffer(piece, f"<u{width}")
            if wide.max() < _MAX_ID and (wide & 0xFFFF).max() >= _MAX_ID >> 16:
                return width
    return 2
