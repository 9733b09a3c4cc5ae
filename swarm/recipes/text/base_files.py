"""The files of a base model that a run does not store: recording them at the start, and finding them again.

A run knows each file by its SHA-256, which is also what the hub lists for it. So a coordinator records a base on the
hub without downloading it, and whoever loads the base checks every byte of it, wherever it came from.
"""

import hashlib
import logging
import os
import re
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from swarm.errors import UsageError
from swarm.monitor.formatting import size
from swarm.recipes.text import hub
from swarm.recipes.text.spec import Base, BaseFile
from swarm.worker.downloads import Downloads

log = logging.getLogger(__name__)

T = TypeVar("T")


def record(base: Base) -> Base:
    """`base` with its files."""
    with hub.loading(base.name, f"cannot load the model {base.name}"):
        files = [_describe(base, name) for name in hub.weight_files(base.name, base.revision)]
    return Base(base.name, base.revision, tuple(files))


def on_this_machine(base: Base, file: BaseFile) -> Path | None:
    """In the base's own folder or in the hub's cache. Only its size is checked."""
    with suppress(OSError):
        path = _own_path(base, file.name)
        return path if path and path.is_file() and path.stat().st_size == file.size else None
    return None


def all_on_this_machine(base: Base) -> list[Path]:
    """Every file, unchecked, or none if one is not here. The base need not have been recorded."""
    paths = [on_this_machine(base, file) for file in base.files]
    with suppress(UsageError), hub.loading(base.name, ""):
        paths = paths or [_own_path(base, name) for name in hub.weight_files(base.name, base.revision)]
    found = [path for path in paths if path and os.path.isfile(path)]
    return found if found == paths else []


def find(base: Base, folder: str | None, downloads: Downloads) -> list[Path]:
    """Every file, checked: in `folder` if that is given, or else on this machine, the hub or the coordinator."""
    log.info("loading the base model %s: %s", base.name, size(sum(file.size for file in base.files)))
    if folder is not None:
        return [_in_folder(Path(folder).expanduser(), base, file, downloads) for file in base.files]
    hub_failures: list[str] = []
    return [next(_copies(base, file, downloads, hub_failures)) for file in base.files]


def _own_path(base: Base, name: str) -> Path | None:
    return hub.cached_file(base.name, name, base.revision) if base.revision else Path(base.name, name)


def _describe(base: Base, name: str) -> BaseFile:
    listed = hub.listed_file(base.name, name, base.revision) if base.revision else None
    if listed and re.fullmatch("[0-9a-f]{64}", listed[1]):
        return BaseFile(name, *listed)
    if (path := hub.optional_file(base.name, name, base.revision)) is None:
        raise hub.no_safetensors(base.name) if name == hub.WEIGHTS_FILE else UsageError(f"{base.name} lacks {name}")
    return BaseFile(name, path.stat().st_size, _sha256(path))


def _copies(base: Base, file: BaseFile, downloads: Downloads, hub_failures: list[str]) -> Iterator[Path]:
    """The intact ones, cheapest first. Raises when there is none left."""
    is_intact = partial(_is_intact, file, downloads)
    is_foreign_share = downloads.link and re.match(r"[/\\]{2}", base.name)  # Windows would log in to its host
    if (own := None if is_foreign_share else on_this_machine(base, file)) and is_intact(own):
        yield own
    elif own:
        log.warning("%s is not the file that the run began with", own)
    if cached := downloads.cached(file.sha256, is_intact):
        yield cached
    if base.revision and not hub_failures:
        try:
            is_damaged = hub.cached_file(base.name, file.name, base.revision) is not None
            fetch = partial(hub.download, base.name, file.name, base.revision, is_damaged)
            if is_intact(fetched := _meanwhile(downloads, fetch)):
                yield fetched
            hub_failures.append(f"the hub's {file.name} is not the file that the run began with")
        except UsageError as error:
            hub_failures.append(str(error))
        if downloads.link:
            log.warning("%s; asking the coordinator instead", hub_failures[0])
    if served := downloads.fetch(file.sha256, is_intact, f"the base model's {file.name}"):
        yield served
    cause = hub_failures[0] if hub_failures else f"{Path(base.name, file.name)} is missing or has changed"
    restore = f"run `hf download {base.name} --revision {base.revision}`" if base.revision else "restore it"
    also = f". The coordinator does not have it either: {restore} there, or" if downloads.link else ";"
    raise UsageError(f"cannot get the run's base model: {cause}{also} give a folder that holds the model with --base")


def _in_folder(folder: Path, base: Base, file: BaseFile, downloads: Downloads) -> Path:
    if not _is_intact(file, downloads, path := folder / file.name):
        problem = "has other content" if path.is_file() else "is missing"
        at = f" at revision {base.revision}" if base.revision else ""
        raise UsageError(f"--base {folder} is not the run's base model, {base.name}{at}: its {file.name} {problem}")
    return path


def _is_intact(file: BaseFile, downloads: Downloads, path: Path) -> bool:
    with suppress(OSError):
        return os.path.getsize(path) == file.size and _meanwhile(downloads, partial(_sha256, path)) == file.sha256
    return False


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _meanwhile(downloads: Downloads, work: Callable[[], T]) -> T:
    """Work that may take an hour runs on a thread, so that a worker still notices a signal or the end of the run."""
    if downloads.link is None:
        return work()
    done: Future[T] = Future()

    def run() -> None:
        try:
            done.set_result(work())
        except BaseException as error:
            done.set_exception(error)

    threading.Thread(target=run, name="swarm-base", daemon=True).start()
    while not wait([done], 0.1).done:
        downloads.link.wait()
    return done.result()
