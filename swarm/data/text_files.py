"""Reading text as people save it: UTF-8 or what a byte-order mark says, with any kind of line end."""

import codecs
import io
import json
from collections.abc import Callable, Generator, Iterator
from pathlib import Path

from swarm.data.opening import Advance, opened
from swarm.errors import UsageError
from swarm.limits import MAX_ROW, MAX_SETTINGS_FILE, long_row, too_large

_PIECE = 2**16  # characters
_BAD_BYTE = 0xDC00


def _mark_bad_byte(error: UnicodeError) -> tuple[str, int]:
    """The decoder reads ahead, so its error has no line. A lone surrogate in the text does."""
    assert isinstance(error, UnicodeDecodeError)
    return chr(_BAD_BYTE + error.object[error.start]), error.end


codecs.register_error("swarm.mark", _mark_bad_byte)


def read_pieces(path: Path, advance: Advance = lambda count: None) -> Iterator[str]:
    """Of the same lengths however the file was saved."""
    return _read(path, advance, lambda file: file.read(_PIECE))


def read_line_pieces(path: Path, advance: Advance = lambda count: None) -> Generator[str, None, None]:
    """A table's lines, the long ones in several pieces. Joined files keep their byte-order marks, which this drops."""
    starts_line = True
    for piece in _read(path, advance, lambda file: file.readline(_PIECE)):
        if piece := piece.lstrip("\ufeff") if starts_line else piece:
            starts_line = piece[-1] == "\n"
            yield piece


def read_lines(path: Path, advance: Advance = lambda count: None) -> Iterator[str]:
    """A table's lines. One that is too long is refused as soon as it passes the limit."""
    pieces: list[str] = []
    number, length = 1, 0
    for piece in read_line_pieces(path, advance):
        is_last = piece[-1] == "\n"
        pieces.append(piece)
        length += len(piece) - is_last
        if length > MAX_ROW:
            raise long_row(f"{path}, line {number}")
        if is_last:
            line, pieces, number, length = "".join(pieces), [], number + 1, 0
            yield line
    if pieces:
        yield "".join(pieces)


def read_text(path: Path) -> str:
    """The whole of a file of settings."""
    pieces, length = [], 0
    for piece in read_pieces(path):
        pieces.append(piece)
        if (length := length + len(piece)) > MAX_SETTINGS_FILE:
            raise too_large(path)
    if not pieces:
        raise UsageError(f"{path} is empty")
    return "".join(pieces)


def _read(path: Path, advance: Advance, take: Callable[[io.TextIOWrapper], str]) -> Iterator[str]:
    with opened(path, advance) as raw:
        detected = json.detect_encoding(raw.peek(4))  # without a mark it guesses, and takes a binary file for UTF-16
        encoding = detected if detected in ("utf-16", "utf-32") else "utf-8-sig"
        file, line = io.TextIOWrapper(raw, encoding, errors="swarm.mark"), 1
        while text := take(file):
            if flaw := _flaw(text, encoding.removesuffix("-sig")):
                line += text.count("\n", 0, flaw[0])
                raise UsageError(f"{path}, line {line}: {flaw[1]}; save it as UTF-8")
            line += text.count("\n")
            yield text


def _flaw(text: str, encoding: str) -> tuple[int, str] | None:
    if "\0" in text:
        return text.index("\0"), "it has NUL bytes, so it is binary, or UTF-16 without its mark"
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return error.start, f"byte 0x{ord(text[error.start]) - _BAD_BYTE:02x} is not {encoding}"
    return None
