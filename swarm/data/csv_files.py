"""The rows of a CSV file, as spreadsheets and programs write them.

`csv.Sniffer` is of no use for prose. It takes an apostrophe for the quote, a comma in a heading for the delimiter and
a cell's leading space for padding, and it turns off doubled quotes when its sample has none.
"""

import csv
import itertools
import logging
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from swarm.data import columns
from swarm.data.columns import SAMPLED_ROWS, Chooser, Row, Wanted
from swarm.data.opening import Advance
from swarm.data.text_files import read_lines
from swarm.errors import UsageError

log = logging.getLogger(__name__)

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\0"  # the text has none, so each row is one cell
_MAX_CELL = 2**27  # characters; a quote that is never closed must not take all memory
_HEADING = re.compile(r"(?![\d\s.+-]+$)[\w .#()/:%-]{0,40}(?<![.])")


def csv_rows(path: Path, wanted: Wanted, choose: Chooser, advance: Advance) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL))
    lines = (line.lstrip("\ufeff") for line in read_lines(path, advance))  # joined files keep their marks
    head: list[str] = []
    while not any(line.strip() for line in head):
        if not (more := list(itertools.islice(lines, SAMPLED_ROWS))):
            return
        head += more
    start, delimiter = _find_header(path, head, wanted)
    rows = _rows(path, itertools.chain(head[start:], lines), start, _dialect(head[start:], delimiter))
    (_, header), first = next(rows, (0, [""])), list(itertools.islice(rows, SAMPLED_ROWS))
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


def _find_header(path: Path, head: list[str], wanted: Wanted) -> tuple[int, str]:
    """Its index and its delimiter: the first line, or one below a title that names the column."""
    splits = [(index, *_split(line)) for index, line in enumerate(head) if not re.fullmatch(r"sep=.\s*|\W*", line)]
    for index, delimiter, names in splits:
        above = csv.reader(head[splits[0][0] : index], delimiter=delimiter)
        if columns.is_header(names, wanted) and all(_filled(row) < max(2, _filled(names)) for row in above):
            if index > splits[0][0]:
                log.warning("%s: the header is on line %d, and what is above it is passed over", path, index + 1)
            return index, delimiter
        if '"' in head[index] or index > splits[0][0] + 5:  # below, a line may be the inside of a cell
            break
    index, delimiter, names = splits[0] if splits else (0, ",", [])
    if not wanted and (len(names) < 2 or not all(map(_HEADING.fullmatch, names))):
        raise UsageError(
            f"{path}, line {index + 1}: {head[index].strip()!r:.80} may not be a header. "
            "If it is, name what to read with --text-column, or with --prompt-column and --reply-column; "
            "if not, add one that calls the column `text`"
        )
    return index, delimiter


def _split(line: str) -> tuple[str, list[str]]:
    ways = [(each, next(csv.reader([line], delimiter=each))) for each in _NO_DELIMITER + _DELIMITERS]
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
    reader, line = csv.reader(lines, **dialect), above + 1
    try:
        for row in reader:
            if dialect["delimiter"] == "\t" and any(_holds_rows(cell, len(row)) for cell in row):
                raise csv.Error("the cell runs over whole rows")
            if _filled(row):
                yield line, row
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise UsageError(
            f"{path}, line {line}: a quote in this row is not closed, or not doubled inside a quoted cell ({error})"
        ) from None


def _holds_rows(cell: str, width: int) -> bool:
    return "\n" in cell and cell.count("\t") == (width - 1) * cell.count("\n") and "\n\t" not in cell
