"""The rows of a CSV file, as spreadsheets and programs write them.

`csv.Sniffer` is of no use for prose. It takes an apostrophe for the quote, a comma in a heading for the delimiter and
a cell's leading space for padding, and it turns off doubled quotes when its sample has none.
"""

import csv
import itertools
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from swarm.data import columns
from swarm.data.columns import SAMPLED_ROWS, Chooser, Row, Wanted
from swarm.data.opening import Advance
from swarm.data.text_files import read_lines
from swarm.errors import UsageError
from swarm.limits import MAX_ROW, check_first_rows, long_row

log = logging.getLogger(__name__)

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\0"  # the text has none, so each row is one cell
_HEADING = re.compile(r"(?![\d\s.+-]+$)[\w .#()/:%-]{0,40}(?<![.])")

_Row = TypeVar("_Row")


def csv_rows(path: Path, wanted: Wanted, choose: Chooser, advance: Advance) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW + 1))
    lines, above = read_lines(path, advance), 0
    while (head := _first(path, lines, len)) and all(line.isspace() for line in head):
        above += len(head)
    if not head:
        return
    start, delimiter = _find_header(path, head, above, wanted)
    rows = _rows(path, itertools.chain(head[start:], lines), above + start, _dialect(head[start:], delimiter))
    (_, header), first = next(rows, (0, [""])), _first(path, rows, lambda row: sum(map(len, row[1])) + len(row[1]))
    chosen = choose(header, [dict(zip(header, row, strict=False)) for _, row in first])
    width = max(count for count, name in enumerate(header, 1) if name or name in chosen.required)
    for line, row in itertools.chain(first, rows):
        if len(row) < width or any(cell.strip() for cell in row[len(header) :]):
            raise UsageError(
                f"{path}, line {line}: the row has {len(row)} cells and the header {len(header)}; "
                f"a cell that holds {delimiter!r} or a line break must be in double quotes"
            )
        if row != header:  # joined files repeat it
            yield Row(f"line {line}", chosen, dict(zip(header, row, strict=False)))


def _first(path: Path, rows: Iterator[_Row], length: Callable[[_Row], int]) -> list[_Row]:
    first, characters = [], 0
    for row in itertools.islice(rows, SAMPLED_ROWS):
        first.append(row)
        check_first_rows(path, characters := characters + length(row))
    return first


def _find_header(path: Path, head: list[str], above: int, wanted: Wanted) -> tuple[int, str]:
    """Its index and its delimiter: the first line, or one below a title that names the column."""
    worded = [index for index, line in enumerate(head) if not re.fullmatch(r"sep=.\s*|\W*", line)]
    for index in worded:
        delimiter, names = _split(head[index])
        title = csv.reader(head[worded[0] : index], delimiter=delimiter)
        if columns.is_header(names, wanted) and all(_filled(row) < max(2, _filled(names)) for row in title):
            if index > worded[0]:
                line = above + index + 1
                log.warning("%s: the header is on line %d, and what is above it is passed over", path, line)
            return index, delimiter
        if '"' in head[index] or index > worded[0] + 5:  # below, a line may be the inside of a cell
            break
    index, (delimiter, names) = (worded[0], _split(head[worded[0]])) if worded else (0, (",", []))
    if not wanted and (len(names) < 2 or not all(map(_HEADING.fullmatch, names))):
        raise UsageError(
            f"{path}, line {above + index + 1}: {head[index].strip()[:80]!r:.80} may not be a header. "
            "If it is, name what to read with --text-column, or with --prompt-column and --reply-column; "
            "if not, add one that calls the column `text`"
        )
    return index, delimiter


def _split(line: str) -> tuple[str, list[str]]:
    ways = ((each, next(csv.reader([line], delimiter=each))) for each in _NO_DELIMITER + _DELIMITERS)
    return max(ways, key=lambda way: len(way[1]))


def _filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _dialect(head: list[str], delimiter: str) -> dict[str, Any]:
    """Spreadsheets quote cells between tabs, and most programs do not."""
    lines = [line for line in head if line.strip()]
    is_spaced = all(f"{delimiter} " in line for line in lines if delimiter in line) and delimiter in head[0]
    dialect = {"delimiter": delimiter, "strict": True, "skipinitialspace": is_spaced}
    if delimiter != "\t" or any(line.count("\t") != head[0].count("\t") for line in lines):
        return dialect
    try:
        is_quoted = len(list(csv.reader(lines, delimiter=delimiter, strict=True))) == len(lines)
    except csv.Error:
        is_quoted = False
    return dialect if is_quoted else dialect | {"quoting": csv.QUOTE_NONE}


def _rows(path: Path, lines: Iterable[str], above: int, dialect: dict[str, Any]) -> Iterator[tuple[int, list[str]]]:
    line, length = above + 1, 0  # of the row that is being read

    def within_limit() -> Iterator[str]:
        """A row may run over many lines, and a quote that is never closed must not take all memory."""
        nonlocal length
        for text in lines:
            length += len(text)
            if length - text.endswith("\n") > MAX_ROW:
                raise UsageError(f"{long_row(f'{path}, line {line}')}. If it is not that long, close its quote")
            yield text

    reader = csv.reader(within_limit(), **dialect)
    try:
        for row in reader:
            if dialect["delimiter"] == "\t" and any(_holds_rows(cell, len(row)) for cell in row):
                raise csv.Error("the cell runs over whole rows")
            if _filled(row):
                yield line, row
            line, length = above + reader.line_num + 1, 0
    except csv.Error as error:
        raise UsageError(
            f"{path}, line {line}: a quote in this row is not closed, or not doubled inside a quoted cell ({error})"
        ) from None


def _holds_rows(cell: str, width: int) -> bool:
    return "\n" in cell and cell.count("\t") == (width - 1) * cell.count("\n") and "\n\t" not in cell
