"""The rows of a JSON, Parquet or Arrow file."""

import itertools
import os
import shutil
import tempfile
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import IO, Any

from swarm import extras
from swarm.data.columns import SAMPLED_ROWS, Chooser, Columns, Row
from swarm.data.json_files import json_values
from swarm.data.opening import Advance, is_compressed, opened
from swarm.data.sources import kind_of
from swarm.errors import UsageError
from swarm.limits import check_first_rows

_BATCH_ROWS = 256
_ARROW_FILE = b"ARROW1"  # the stream format, which `datasets` writes, has no such mark
_BARE = Columns("")  # for a row that is itself the text or the messages

_Done = Callable[[float], object]  # hears of each part of the file that has been read


def json_rows(path: Path, choose: Chooser, advance: Advance) -> Iterator[Row]:
    rows, first, characters = json_values(path, advance), [], 0
    for value in itertools.islice(rows, SAMPLED_ROWS):
        first.append(value)
        check_first_rows(path, characters := characters + value.characters)
    sampled = [row for _, row, _ in first if isinstance(row, dict)]
    names = list({name: None for row in sampled for name in row})
    chosen = choose(names, sampled) if names else Columns("text")
    for place, row, _ in itertools.chain(first, rows):
        for name in (name for name in chosen.required if isinstance(row, dict) and name not in row):
            raise UsageError(f"{path}, {place}: there is no {name!r} in this row")
        yield Row(place, chosen, row) if isinstance(row, dict) else Row(place, _BARE, {"": row})


def arrow_rows(path: Path, choose: Chooser, advance: Advance) -> Iterator[Row]:
    """Of a Parquet or an Arrow file."""
    arrow, is_parquet = extras.need("pyarrow", f"reading {path}"), kind_of(path) == "parquet"
    batches, number = _parquet_batches if is_parquet else _ipc_batches, 0
    try:
        with _seekable(path) as source:
            with closing(batches(source, None, lambda part: None)) as whole:
                first = next(filter(len, whole), None)
                if first is None:
                    return
                chosen = choose(first.schema.names, first.slice(0, SAMPLED_ROWS).to_pylist())
            names, size = list(filter(chosen.reads, first.schema.names)), path.stat().st_size
            for batch in batches(source, names, lambda part: advance(int(size * part))):
                for cells in zip(*(batch.column(name) for name in names), strict=True):
                    number += 1
                    yield Row(f"row {number}", chosen, {n: cell.as_py() for n, cell in zip(names, cells, strict=True)})
    except UnicodeDecodeError:
        raise UsageError(f"{path}, row {number or 1}: the text is not UTF-8") from None
    except MemoryError:  # pyarrow's is an ArrowException too
        raise
    except (arrow.ArrowException, OSError) as error:
        raise UsageError(f"{path} is not a whole {'Parquet' if is_parquet else 'Arrow'} file: {error}") from None


@contextmanager
def _seekable(path: Path) -> Iterator[IO[bytes]]:
    """Both formats are read from their end."""
    with ExitStack() as stack:
        if is_compressed(path):
            source = stack.enter_context(tempfile.TemporaryFile())
            with opened(path) as packed:
                shutil.copyfileobj(packed, source)
            yield source
        else:
            yield stack.enter_context(path.open("rb"))


def _parquet_batches(source: IO[bytes], names: list[str] | None, done: _Done) -> Generator[Any, None, None]:
    file = extras.need("pyarrow.parquet", "Parquet").ParquetFile(source, buffer_size=2**20, pre_buffer=False)
    for group in range(file.num_row_groups):
        for batch in file.iter_batches(_BATCH_ROWS, [group], names, use_threads=False):
            yield batch
            done(len(batch) / file.metadata.num_rows)


def _ipc_batches(source: IO[bytes], names: list[str] | None, done: _Done) -> Generator[Any, None, None]:
    ipc, size = extras.need("pyarrow.ipc", "Arrow"), source.seek(0, os.SEEK_END)
    source.seek(0)
    if source.read(len(_ARROW_FILE)) == _ARROW_FILE:
        file = ipc.open_file(source)
        for index in range(file.num_record_batches):
            yield file.get_batch(index)
            done(1 / file.num_record_batches)
        return
    position = source.seek(0)
    for batch in ipc.open_stream(source):
        yield batch
        done((source.tell() - position) / size)
        position = source.tell()
