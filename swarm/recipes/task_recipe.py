"""A Task as the recipe of a coordinator: the model, the optimizer's settings and validation."""

import logging
import shutil
from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import msgspec
from torch import Tensor

from swarm.config import Config, hf_source
from swarm.coordinator.recipe import Recipe, Resumed, Validation
from swarm.errors import UsageError
from swarm.optim.matrices import hidden_matrices
from swarm.recipes import adapters
from swarm.recipes.fingerprint import TaskDescription, fingerprint_task, mark_validation
from swarm.recipes.forward import validation_scores
from swarm.recipes.grpo.policies import has_reference
from swarm.recipes.job import Job, check_lbfgs, log_warnings, optimizer_settings, plan_validation
from swarm.recipes.optimizers import optimizer_factory
from swarm.recipes.stored import parse_record
from swarm.recipes.text.spec import TextSpec, parse_spec
from swarm.storage import files
from swarm.storage.run_dir import RunDir
from swarm.storage.weights import read_weights
from swarm.sync.flat import AdapterModel
from swarm.sync.serialize import is_exact, name_of

log = logging.getLogger(__name__)


class InitialWeights(NamedTuple):
    tensors: Mapping[str, Tensor]
    spec: TextSpec | None  # None for a user's Task
    source: Path
    adapter: adapters.Adapter | None = None  # in place of the tensors


def adapter_weights(name: str) -> InitialWeights | None:
    """None unless `name` is an adapter as peft saves it."""
    adapter = adapters.find(name)
    return adapter and InitialWeights({}, None, adapter.folder, adapter)


def stored_weights(path: Path) -> InitialWeights:
    """The weights that swarm saved in a file, a checkpoint or a run directory."""
    tensors, stored, source = read_weights(path, check=parse_record)
    return InitialWeights(tensors, parse_spec(stored, source), source)


class TaskRecipe(Recipe):
    def __init__(
        self, job: Job, config: Config, initial: InitialWeights | None = None, resumed: Resumed | None = None
    ) -> None:
        self.job, self._config = job, config
        check_lbfgs(config, job.task)
        self._model = job.coordinator_model(config.seed)
        self._describe()  # while the model has the seed's weights, which are all that a new worker has
        if initial:
            self._load(initial)
        had_initial = resumed and any(spec.role == "initial" for spec in resumed.record.manifest.tensors)
        if had_initial or (initial and has_reference(self._model.module)):
            self._model.keep_initial()
        super().__init__(self._model, optimizer_settings(job, config, self._model, resumed is not None))
        self.samples, self.make_optimizer = len(job.task.data), optimizer_factory(job.task, lambda: self._model)
        self.matrices = hidden_matrices(self._model.module) if config.outer_whitening else ()

    def _describe(self) -> None:
        """Sets what workers and checkpoints are told about what is trained."""
        fingerprint = fingerprint_task(self.job.task, self._model)
        self.for_workers, self.needs_user_code = TaskDescription(None, fingerprint).encode(), True
        self.data_marks, self.has_random_loss = fingerprint.samples, fingerprint.has_random_loss

    def _load(self, initial: InitialWeights) -> None:
        model, state, may_round = self._model, self._model.state(), self._config.allow_lossy_cast
        if initial.adapter:
            adapters.load(initial.adapter, model)
            self._warn_if_other_base(initial.adapter.settings, initial.adapter.source)
            return
        if (spec := initial.spec) and spec.hf and spec.hf.lora:
            settings = adapters.Settings.of_run(spec.hf.lora, hf_source(spec.model))
            if isinstance(model, AdapterModel):  # of a whole run too, it takes only the adapters
                initial = initial._replace(tensors={n: initial.tensors[n] for n in initial.tensors if "lora_" in n})
            elif spec.hf.adapters_only:  # the model keeps the base that it was built with
                adapters.check_scale(model.module, settings, initial.source)
                self._warn_if_other_base(settings, initial.source)
                base = {name: tensor for name, tensor in state.items() if name not in model.trained}
                initial = initial._replace(tensors=base | dict(initial.tensors))
            else:
                try:
                    adapters.check_scale(model.module, settings, initial.source)
                except UsageError as error:  # a Task may start from any weights that have its names and shapes
                    log.warning("%s", error)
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

    def _warn_if_other_base(self, settings: adapters.Settings, source: object) -> None:
        """For a user's Task. The built-in one has compared --model before it fetched anything."""
        if self.job.spec is None:
            adapters.warn_if_other_base(settings, adapters.base_of(self._model.module), source)

    def validation(self, on_copy: bool) -> Validation | None:
        task, model = self.job.task, self._model
        if task.validation is None:
            return None
        if on_copy:
            model = self.job.coordinator_model(self._config.seed)
            for name, parameter in model.frozen.items():  # they never change, so both models share them
                parameter.data = self._model.frozen[name].data
        batch_size = self.job.validation_batch_size(self._config)
        return Validation(model, partial(validation_scores, task, model, batch_size))

    def validation_payload(self, start: int, stop: int) -> bytes:
        return self._validation_marks

    @cached_property
    def _validation_marks(self) -> bytes:
        return msgspec.msgpack.encode(mark_validation(self.job.task.validation or ()))

    def on_weights_loaded(self, run: RunDir, is_new: bool) -> None:
        self.job.check_model(self._model.module)
        self.validation_on_workers = plan_validation(self.job, self._config, self._model)
        if is_new or not run.tokenizer.exists():
            for outdated in (files.temporary_path(run.tokenizer), run.tokenizer):  # left by an earlier start
                shutil.rmtree(outdated, ignore_errors=True)

    def on_training_start(self) -> None:
        log_warnings(self.job, self._config, self._model, self.settings)
