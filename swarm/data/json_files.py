"""The values of a JSON file: one on each line, or the elements of one array. Both are read a row at a time."""

import itertools
import json
import re
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from swarm.data.opening import Advance
from swarm.data.text_files import read_line_pieces, read_lines
from swarm.errors import UsageError
from swarm.limits import MAX_ROW, long_row, too_deep

_DECODER = json.JSONDecoder()
_NOT_SPACE = re.compile(r"[^ \t\n\r]")
_AHEAD = 2**20  # characters that are read at a time
_LONGEST_LITERAL = 16  # such as -Infinity, or a pair of \u escapes


class Value(NamedTuple):
    place: str
    value: object
    characters: int


def json_values(path: Path, advance: Advance) -> Iterator[Value]:
    if _is_one_array(path):
        yield from _ArrayReader(path, advance).elements()
        return
    for number, line in enumerate(read_lines(path, advance), 1):
        if line := line.strip():
            try:
                value = json.loads(line)
            except (RecursionError, ValueError) as error:
                raise _unreadable(path, number, error) from None
            yield Value(f"line {number}", value, len(line))


def _is_one_array(path: Path) -> bool:
    """Whether it begins with a bracket, and is no file with a list on each line."""
    with closing(read_line_pieces(path)) as pieces:
        first = next((piece for piece in pieces if not piece.isspace()), "")
        if not first.lstrip().startswith("["):
            return False
        last, length = "", 0
        for piece in itertools.chain([first], pieces):
            last, length = piece.rstrip()[-1:] or last, length + len(piece)
            if piece[-1] == "\n" or length > MAX_ROW:
                break
        second = next((piece for piece in pieces if not piece.isspace()), "")
        return length > MAX_ROW + 1 or not (last == "]" and second.lstrip().startswith("["))


class _ArrayReader:
    """`json` parses each element from a window on the file. The window grows until it holds the whole element."""

    def __init__(self, path: Path, advance: Advance) -> None:
        self._path, self._pieces = path, read_line_pieces(path, advance)
        self._window, self._position = "", 0
        self._first_line = 1  # of the window

    def elements(self) -> Iterator[Value]:
        self._expect("[", "Expecting value")
        if self._peek() == "]":
            self._position += 1
        else:
            for number in itertools.count(1):
                yield self._element(f"row {number}")
                if self._expect(",]", "Expecting ',' delimiter") == "]":
                    break
        if self._peek():
            raise self._refusal(json.JSONDecodeError("Extra data", self._window, self._position))

    def _element(self, place: str) -> Value:
        self._peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._window, self._position)
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated string") or self._is_near_the_end(error.pos)
                refusal = self._refusal(error)
            except (RecursionError, ValueError) as error:
                raise self._refusal(error) from None
            else:
                if (characters := end - self._position) > MAX_ROW:
                    raise long_row(f"{self._path}, {place}")
                if self._is_near_the_end(end) and self._read_on():  # a number may go on beyond the window
                    continue
                self._position += characters
                return Value(place, value, characters)
            if is_cut and len(self._window) - self._position > MAX_ROW:
                raise long_row(f"{self._path}, {place}")
            if not (is_cut and self._read_on()):
                raise refusal

    def _is_near_the_end(self, position: int) -> bool:
        return position > len(self._window) - _LONGEST_LITERAL

    def _peek(self) -> str:
        """Moves to the next character that is not white space and returns it, or nothing at the end of the file."""
        while not (found := _NOT_SPACE.search(self._window, self._position)):
            self._position = len(self._window)
            if not self._read_on():
                return ""
        self._position = found.start()
        return found[0]

    def _expect(self, characters: str, complaint: str) -> str:
        if not (found := self._peek()) or found not in characters:
            raise self._refusal(json.JSONDecodeError(complaint, self._window, self._position))
        self._position += 1
        return found

    def _read_on(self) -> bool:
        """Drops what has been parsed and doubles the rest, so that the time for a long row stays linear."""
        held = len(self._window) - self._position
        pieces, wanted = [], max(_AHEAD, min(held, MAX_ROW - held))
        while wanted > 0 and (piece := next(self._pieces, "")):
            pieces.append(piece)
            wanted -= len(piece)
        if pieces:
            self._first_line += self._window.count("\n", 0, self._position)
            self._window, self._position = "".join([self._window[self._position :], *pieces]), 0
        return bool(pieces)

    def _refusal(self, error: Exception) -> UsageError:
        above = 0 if isinstance(error, json.JSONDecodeError) else self._window.count("\n", 0, self._position)
        return _unreadable(self._path, self._first_line + above, error)


def _unreadable(path: Path, line: int, error: Exception) -> UsageError:
    """`line` is where the text that was parsed begins."""
    if isinstance(error, RecursionError):
        return too_deep(f"{path}, line {line}: the row")
    if isinstance(error, json.JSONDecodeError):
        cause = f"line {line + error.lineno - 1}: this is not JSON ({error.msg.removesuffix(' at')})"
    else:
        cause = f"line {line}: this JSON cannot be read ({error})"
    return UsageError(f"{path}, {cause}; a file must have one whole row on each line, or one array of rows")
