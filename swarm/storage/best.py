"""best/ in a run directory: the weights that have validated best, and the record of their step and value.

The record is in the header of the weights' file, so one rename replaces both. best.json repeats it for people and
scripts. A crash may leave best.json missing, but never wrong.
"""

import itertools
import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct
from torch import Tensor

from swarm.errors import UsageError
from swarm.storage import files, tensors
from swarm.storage.files import StoredRecipe
from swarm.storage.run_dir import RunDir

_RECORD_KEY = "swarm.best"
_TIE = 1e-6  # equal accuracies differ by fp32's rounding if the right answers are in other batches


class Best(Struct, frozen=True, kw_only=True):
    """The content of best.json."""

    metric: str
    mode: Literal["min", "max"]
    value: float
    step: int
    version: int

    def is_better_than(self, other: "Best | None") -> bool:
        if other is None:
            return True
        is_tie = math.isclose(self.value, other.value, rel_tol=_TIE)
        return not is_tie and (self.value > other.value) == (self.mode == "max")

    def __str__(self) -> str:
        return f"{self.metric} {self.value:.5g} at step {self.step}"


def save(run: RunDir, best: Best, state: Mapping[str, Tensor], recipe: StoredRecipe) -> None:
    """If the weights cannot be written, it raises OSError and the earlier ones stay."""
    draft = files.temporary_path(run.best_model)
    try:
        run.best_model.parent.mkdir(exist_ok=True)
        tensors.write(draft, state, recipe, {_RECORD_KEY: msgspec.json.encode(best).decode()})
        files.sync(draft)  # a full disk may show only now, and best.json must then stay
        run.best_record.unlink(missing_ok=True)
        files.publish(draft, run.best_model)
    finally:
        with suppress(OSError):  # half of a model would keep the disk full
            draft.unlink()
    files.write_json(run.best_record, best)


def read_record(run: RunDir) -> Best | None:
    """None if the run has kept no weights."""
    if not run.best_model.exists():
        return None
    try:
        return msgspec.json.decode(tensors.read_metadata(run.best_model).get(_RECORD_KEY, ""), type=Best)
    except msgspec.MsgspecError:
        raise UsageError(f"{run.best_model} has no record of its step, so --keep-best did not write it") from None


def repair(run: RunDir, best: Best) -> None:
    """Finishes a `save` that a crash cut short."""
    if not run.best_record.exists():
        files.write_json(run.best_record, best)


def set_aside(run: RunDir) -> Path:
    """Renames best/ to the first free name of best.1, best.2 and so on."""
    folder = run.best_model.parent
    names = (folder.with_suffix(f".{number}") for number in itertools.count(1))
    files.rename(folder, aside := next(path for path in names if not path.exists()))
    return aside
