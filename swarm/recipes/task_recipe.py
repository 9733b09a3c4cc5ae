"""A Task as the recipe of a coordinator: the model, the optimizer's settings and validation."""

import shutil
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from swarm.config import Config
from swarm.coordinator.recipe import Recipe, Validation
from swarm.errors import UsageError
from swarm.optim.matrices import hidden_matrices
from swarm.recipes.fingerprint import TaskDescription, fingerprint_task
from swarm.recipes.forward import seeded_model, validation_scores
from swarm.recipes.job import Job, check_lbfgs, check_validation, log_warnings, optimizer_settings
from swarm.recipes.optimizers import optimizer_factory
from swarm.recipes.stored import parse_record
from swarm.recipes.text.spec import TextSpec, parse_spec
from swarm.storage import files
from swarm.storage.run_dir import RunDir
from swarm.storage.weights import read_weights
from swarm.sync.serialize import is_exact, name_of


class InitialWeights(NamedTuple):
    tensors: Mapping[str, Tensor]
    spec: TextSpec | None  # None for a user's Task
    source: Path


def stored_weights(path: Path) -> InitialWeights:
    """The weights that swarm saved in a file, a checkpoint or a run directory."""
    tensors, stored, source = read_weights(path, check=parse_record)
    return InitialWeights(tensors, parse_spec(stored, source), source)


class TaskRecipe(Recipe):
    def __init__(
        self, job: Job, config: Config, initial: InitialWeights | None = None, is_resumed: bool = False
    ) -> None:
        self.job, self._config = job, config
        check_lbfgs(config, job.task)
        self._model = seeded_model(job.task, config.seed)
        self._describe()  # while the model has the seed's weights, which are all that a new worker has
        if initial:
            self._load(initial)
        super().__init__(self._model, optimizer_settings(job, config, self._model, is_resumed))
        self.samples, self.make_optimizer = len(job.task.data), optimizer_factory(job.task, lambda: self._model)
        self.matrices = hidden_matrices(self._model.module) if config.outer_whitening else ()

    def _describe(self) -> None:
        """Sets what workers and checkpoints are told about what is trained."""
        fingerprint = fingerprint_task(self.job.task, self._model)
        self.for_workers, self.needs_user_code = TaskDescription(None, fingerprint).encode(), True
        self.data_marks, self.has_random_loss = fingerprint.samples, fingerprint.has_random_loss

    def _load(self, initial: InitialWeights) -> None:
        model, state, may_round = self._model, self._model.state(), self._config.allow_lossy_cast
        for name, own_name in model.aliases.items():
            dtype = state[own_name].dtype
            if not may_round and name in initial.tensors and not is_exact(tensor := initial.tensors[name], dtype):
                raise UsageError(
                    f"{name} of {initial.source} has {name_of(tensor.dtype)} values that {name_of(dtype)} "
                    "cannot hold: give --allow-lossy-cast to round them"
                )
        model.load(initial.tensors, initial.source)
        for name in model.trained:
            if may_round and not state[name].isfinite().all():
                raise UsageError(f"{name} of {initial.source} has values that are too large for float32")

    def validation(self, on_copy: bool) -> Validation | None:
        task, model = self.job.task, self._model
        if task.validation is None:
            return None
        if on_copy:
            model = seeded_model(task, self._config.seed)
            for name, parameter in model.frozen.items():  # they never change, so both models share them
                parameter.data = self._model.frozen[name].data
        batch_size = self.job.validation_batch_size(self._config)
        return Validation(model, partial(validation_scores, task, model, batch_size))

    def on_weights_loaded(self, run: RunDir, is_new: bool) -> None:
        self.job.check_model(self._model.module)
        check_validation(self.job, self._config, self._model)
        if is_new or not run.tokenizer.exists():
            for outdated in (files.temporary_path(run.tokenizer), run.tokenizer):  # left by an earlier start
                shutil.rmtree(outdated, ignore_errors=True)

    def on_training_start(self) -> None:
        log_warnings(self.job, self._config, self._model, self.settings)
