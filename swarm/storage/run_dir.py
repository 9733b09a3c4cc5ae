"""The run directory: its paths, lock, keys and small files. It imports no torch, so control commands start fast."""

import dataclasses
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import filelock
import msgspec
import xxhash
from msgspec import Struct
from msgspec.structs import replace

from swarm.bus.address import Address
from swarm.bus.keys import Keys, Role
from swarm.config import Config, absolute_name, absolute_task_spec, weights_name
from swarm.errors import UsageError
from swarm.events import ValidatedWeights
from swarm.storage import files
from swarm.storage.files import JsonLines, StoredRecipe

CHECKPOINT_RECORD = "checkpoint.json"
FROZEN_FILE = "frozen.safetensors"
_LOCK_WAIT_S = 3.0  # `swarm status` takes the lock for a moment, and a stopping run holds it a little longer


class RunRecord(Struct, frozen=True, kw_only=True):
    format_version: int = files.FORMAT_VERSION
    settings: dict[str, Any]
    steps: int
    recipe: StoredRecipe
    # For the dashboard: what the settings leave open.
    parameters: int = 0  # that are trained
    optimizer: str | None = None  # None if the user's code makes it
    peak_lr: float | None = None


class ValidationLine(Struct, frozen=True, kw_only=True):
    """A line of validation.jsonl as it reads back: JSON has null where a `ValidationEvent` has NaN or infinity."""

    version: int | None = None
    step: int = 0
    validation_loss: float | None = None
    validation_perplexity: float | None = None
    metrics: dict[str, float] = {}
    weights: ValidatedWeights = "master"
    quantize: str | None = None


class _Progress(Struct):
    samples: int


class Access(Struct, frozen=True):
    keys: Keys
    port: int


class RunDir:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.record_file = self.path / "run.json"
        self.access_file = self.path / "keys.json"
        self.join_file = self.path / "join.txt"
        self.control_file = self.path / "control.txt"
        self.metrics_file = self.path / "metrics.jsonl"
        self.validation_file = self.path / "validation.jsonl"
        self.events_file = self.path / "events.jsonl"
        self.tensorboard = self.path / "tensorboard"
        self.status_file = self.path / "status.json"
        self.summary_file = self.path / "summary.json"
        self.checkpoints = self.path / "checkpoints"
        self.frozen_file = self.path / FROZEN_FILE
        self.journal = self.path / "journal"
        self.tokenizer = self.path / "tokenizer"
        self.final_model = self.path / "final" / "model.safetensors"
        self.best_model = self.path / "best" / "model.safetensors"
        self.best_record = self.path / "best" / "best.json"
        self.patience_file = self.path / "patience.json"
        self._lock = filelock.FileLock(self.path / ".lock", thread_local=False)

    def claim(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(timeout=_LOCK_WAIT_S)
        except filelock.Timeout:
            message = f"another coordinator is running on {self.path}: stop it, or use another --run-dir"
            raise UsageError(message) from None
        except OSError as error:
            raise UsageError(
                f"cannot use {self.path} as a run directory: {error.strerror}; fix that, or give another --run-dir"
            ) from None

    def release(self) -> None:
        self._lock.release()

    def is_running(self) -> bool:
        if not os.path.exists(self._lock.lock_file):  # do not create a lock file in a folder that is not a run
            return False
        try:
            with self._lock.acquire(blocking=False):
                return False
        except filelock.Timeout:
            return True
        except OSError:  # a read-only copy
            return False

    def ids(self) -> tuple[bytes, ...]:
        """Ids of this directory. Two processes mean the same one if they share an id; a copy shares none.

        The inode alone is not enough, since a file system's snapshot keeps it. Inside a container the directory has
        another path, and over NFS another device, so either of those may confirm it.
        """
        found = self.path.stat()
        places = (found.st_dev, os.path.realpath(self.path))
        return tuple(xxhash.xxh3_64_digest(ascii((found.st_ino, place)).encode()) for place in places)

    def record(self) -> RunRecord:
        if not self.record_file.is_file():
            if (self.path / CHECKPOINT_RECORD).is_file():
                raise UsageError(
                    f"{self.path} is a checkpoint, not a run directory: name its run and give --step, "
                    "or make a run of it with swarm train --resume-from"
                )
            if (self.path / self.best_record.name).is_file():
                raise UsageError(
                    f"{self.path} is not a run directory: name the run itself, which uses its best weights"
                )
            raise UsageError(f"{self.path} is not a run directory: it has no {self.record_file.name}")
        return files.read_json(self.record_file, RunRecord, versioned=True)

    def last_validation(self, batch_size: int) -> ValidationLine:
        """An empty one, if there has been none. Its step is of `batch_size`."""
        for line in reversed(JsonLines(self.validation_file).tail()):
            with suppress(msgspec.ValidationError):
                last = msgspec.json.decode(line, type=ValidationLine)
                return replace(last, step=self.step_at(last.version or 0, batch_size, default=last.step))
        return ValidationLine()

    def step_at(self, version: int, batch_size: int, default: int) -> int:
        """A resume with another batch size renumbers the steps. `default` is for a version without a record."""
        commit = JsonLines(self.metrics_file).at(version)
        return default if commit is None else msgspec.json.decode(commit, type=_Progress).samples // batch_size

    def access(self) -> Access | None:
        return files.read_json(self.access_file, Access) if self.access_file.exists() else None

    def write_access(self, access: Access, public: Address | None, local: Address | None = None) -> None:
        """keys.json; with the address that workers dial, join.txt; and with the one on this machine, control.txt."""
        files.write_json(self.access_file, access, private=True)
        roles: dict[Role, tuple[Path, Address | None]] = {
            "control": (self.control_file, local),
            "worker": (self.join_file, public),
        }
        for role, (file, address) in roles.items():
            if address:
                files.write_bytes(file, f"{access.keys.join_string(role, address).reveal()}\n".encode(), private=True)


def stored_settings(config: Config) -> dict[str, Any]:
    """The settings as they are stored: with absolute paths, and without the run directory's own.

    The placement is stored in the checkpoints instead, since its file suits only one number of ranks.
    """
    settings = dataclasses.asdict(config)
    del settings["run_dir"], settings["placement"]
    for name in ("data", "validation_data"):
        settings[name] = [os.path.abspath(os.path.expanduser(path)) for path in settings[name]]
    for name in ("model", "tokenizer"):
        settings[name] = settings[name] and absolute_name(settings[name])
    settings["lora_targets"] = list(config.lora_targets)
    settings["init_from"] = config.init_from and weights_name(config.init_from, config)
    for name in ("resume_from", "log_file"):
        settings[name] = settings[name] and os.path.abspath(settings[name])
    settings["task"] = config.task and absolute_task_spec(config.task)
    return settings
