"""Data files, tokenized once into the cache and memory-mapped from there.

An entry is a folder named `KEY-STATE`. KEY is a digest of the paths and settings, and STATE one of the files' sizes and
times. An entry is written under another name and then renamed, and it replaces any older entry with the same KEY.
"""

import logging
import os
import shutil
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn

from swarm import cache, host
from swarm.errors import SwarmError, UsageError
from swarm.recipes.text.data import version_1
from swarm.recipes.text.data.columns import ColumnFlags
from swarm.recipes.text.data.documents import DataWarnings, read_documents
from swarm.recipes.text.data.loss_mask import Tokenized
from swarm.recipes.text.data.tokenize import alphabet_of, tokenize
from swarm.recipes.text.data.tokenizers import Tokenizer, Tokens, token_dtype
from swarm.user_files import Advance

log = logging.getLogger(__name__)

DATA_VERSION = 2  # of how files become tokens; a run keeps the version that it started with
_ABOUT, _TOKENS, _LOSS_MASK, _ENDS = "about.json", "tokens.bin", "learnt.bin", "ends.bin"
_LOG_EVERY_S = 10.0

# Fills a draft folder, and returns the entry's result, its largest token id and its final path.
_Build = Callable[[Path, DataWarnings, Advance], tuple[str, int, Path]]


class _About(msgspec.Struct):
    result: str  # an alphabet, or the digest of the tokens
    notes: list[str]  # the warnings, which are logged again at every start
    sizes: dict[str, int]  # of the entry's other files
    largest: int  # token id


class Corpus(NamedTuple):
    tokens: Tokens
    digest: str
    largest: int  # token id
    loss_mask: NDArray[np.bool_] | None = None  # only for conversations, ...
    ends: NDArray[np.uint64] | None = None  # ... as is the index in `tokens` at which each one ends


def load_corpus(
    paths: Sequence[Path],
    flags: ColumnFlags,
    tokenizer: Tokenizer,
    context: int,
    version: int = DATA_VERSION,
    quiet: bool = False,
) -> Corpus:
    """Conversations are truncated to the context, so it is part of their key. An entry of text serves any context."""
    dtype = token_dtype(tokenizer.size)
    paths = paths if version == DATA_VERSION else version_1.known_files(paths)
    text, conversations = (_entry_path(paths, version, tokenizer.identity, flags, each) for each in (None, context))

    def build(draft: Path, warnings: DataWarnings, advance: Advance) -> tuple[str, int, Path]:
        if version == DATA_VERSION:
            parts = tokenize(read_documents(paths, flags, warnings, advance), tokenizer, context, warnings, advance)
        else:
            parts = version_1.tokenize(paths, flags, tokenizer, context, warnings, advance)
        digest, largest = _write(draft, parts, dtype)
        is_text = (draft / _TOKENS).stat().st_size and not (draft / _ENDS).stat().st_size
        return digest, largest, text if is_text else conversations

    entry, about, pin = _find_or_build("tokenizing", paths, [text, conversations], build)
    if not about.sizes[_TOKENS]:
        others = f" or the {len(paths) - 1} other files" if len(paths) > 1 else ""
        raise UsageError("; ".join([f"there is nothing to train on in {paths[0]}{others}", *about.notes]))
    if not quiet:
        for warning in about.notes:
            log.warning("%s", warning)
        log.info("%s tokens, kept in %s", f"{about.sizes[_TOKENS] // dtype.itemsize:,}", entry)
    corpus = Corpus(np.memmap(entry / _TOKENS, dtype, "r"), about.result, about.largest)
    weakref.finalize(corpus.tokens.base, pin.release)  # the mapping lasts as long as any slice of the tokens
    if entry == text:
        return corpus
    return corpus._replace(
        loss_mask=np.memmap(entry / _LOSS_MASK, bool, "r"), ends=np.memmap(entry / _ENDS, "<u8", "r")
    )


def load_alphabet(paths: Sequence[Path], flags: ColumnFlags) -> str:
    entry = _entry_path(paths, DATA_VERSION, "alphabet", flags)

    def build(draft: Path, warnings: DataWarnings, advance: Advance) -> tuple[str, int, Path]:
        return alphabet_of(read_documents(paths, flags, warnings, advance)), 0, entry

    return _find_or_build("finding the characters", paths, [entry], build)[1].result


def _entry_path(paths: Sequence[Path], version: int, *settings: object) -> Path:
    try:
        state = [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in map(Path.stat, paths)]
    except OSError as error:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}") from None
    key = (version, [os.path.abspath(path) for path in paths], settings)
    return host.cache_folder("data") / "-".join(xxhash.xxh3_64_hexdigest(ascii(part).encode()) for part in (key, state))


def _find_or_build(
    label: str, paths: Sequence[Path], candidates: list[Path], build: _Build
) -> tuple[Path, _About, cache.Pin]:
    """Returns the first of the candidate entries that is complete, or else builds one."""
    cache.limit()  # a mistake in it is reported before the work
    draft = candidates[0].with_name(f"{_key(candidates[0])}.draft")
    try:
        draft.parent.mkdir(parents=True, exist_ok=True)
        pins = {entry: cache.Pin(entry) for entry in candidates}
        with filelock.FileLock(draft.with_suffix(".lock")):
            for entry in candidates:
                with suppress(OSError, msgspec.MsgspecError):
                    about = msgspec.json.decode((entry / _ABOUT).read_bytes(), type=_About)
                    if all((entry / name).stat().st_size == size for name, size in about.sizes.items()):
                        return entry, about, pins[entry]
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            try:
                warnings = DataWarnings()
                with _progress(label, sum(path.stat().st_size for path in paths)) as advance:
                    result, largest, entry = build(draft, warnings, advance)
                sizes = {file.name: file.stat().st_size for file in draft.iterdir()}
                about = _About(result, warnings.lines(), sizes, largest)
                (draft / _ABOUT).write_bytes(msgspec.json.encode(about))
                for outdated in entry.parent.glob(f"{_key(entry)}-*"):
                    shutil.rmtree(outdated, ignore_errors=True)
                draft.rename(entry)
                cache.evict()
                return entry, about, pins[entry]
            finally:
                shutil.rmtree(draft, ignore_errors=True)
    except MemoryError:
        others = f" or one of the {len(paths) - 1} other files" if len(paths) > 1 else ""
        raise UsageError(
            f"a row of {paths[0]}{others} is too large for this machine's memory: split it into several rows"
        ) from None
    except OSError as error:
        raise SwarmError(
            f"cannot cache the tokens in {draft.parent}: {error.strerror or error}; "
            f"set {host.CACHE_VARIABLE} to another folder"
        ) from None


def _key(entry: Path) -> str:
    return entry.name.partition("-")[0]


def _write(folder: Path, parts: Iterable[Tokenized], dtype: np.dtype[Any]) -> tuple[str, int]:
    """Returns the digest of all that it wrote, and the largest token id."""
    hasher, count, largest = xxhash.xxh3_64(), 0, 0
    with (
        (folder / _TOKENS).open("wb") as tokens,
        (folder / _LOSS_MASK).open("wb") as loss_mask,
        (folder / _ENDS).open("wb") as ends,
    ):
        for part in parts:
            count, largest = count + len(part.tokens), int(max(largest, part.tokens.max(initial=0)))
            writes = [(tokens, part.tokens.astype(dtype, copy=False).tobytes())]
            if part.loss_mask is not None:
                writes += (loss_mask, part.loss_mask.tobytes()), (ends, count.to_bytes(8, "little"))
            for file, content in writes:
                file.write(content)
                hasher.update(content)
        for file in (tokens, loss_mask, ends):
            file.flush()
            os.fsync(file.fileno())
    return hasher.hexdigest(), largest


@contextmanager
def _progress(label: str, total_bytes: int) -> Iterator[Advance]:
    """Shows a progress bar on a terminal, and anywhere else logs a line now and then."""
    console = Console(stderr=True)
    is_live = console.is_interactive and log.isEnabledFor(logging.INFO)
    columns = TextColumn(label), BarColumn(bar_width=None), DownloadColumn(), TimeRemainingColumn()
    bar = Progress(*columns, console=console, transient=True)
    task, done, logged_at = bar.add_task("", total=total_bytes), 0, time.monotonic()

    def advance(count: int) -> None:
        nonlocal done, logged_at
        done += count
        if is_live:
            bar.update(task, completed=done)
        elif time.monotonic() - logged_at > _LOG_EVERY_S:
            logged_at = time.monotonic()
            log.info("%s: %d%%", label, 100 * done // max(1, total_bytes))

    with bar if is_live else nullcontext():
        yield advance
