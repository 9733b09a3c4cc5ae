"""The built-in language model as a job and as a coordinator's recipe: from a run's settings to its spec and samples.

Workers get the spec and the tokens from the coordinator, so they need no code or data of their own.
"""

import bisect
import logging
import math
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch.utils.data import ConcatDataset

from swarm import host
from swarm.bus.messages import Ranges
from swarm.config import FINE_TUNING_LR, FIXED_SETTINGS, Config, absolute_name, hf_source, tokenizer_name
from swarm.coordinator.recipe import cannot_resume
from swarm.errors import UsageError, first_few
from swarm.monitor.formatting import plural
from swarm.recipes.fingerprint import TaskDescription
from swarm.recipes.forward import seeded_module
from swarm.recipes.job import Job, ModelSize
from swarm.recipes.order import sample_indices
from swarm.recipes.task_recipe import InitialWeights, TaskRecipe
from swarm.recipes.text import base_files, init_from, language_model
from swarm.recipes.text.base_weights import BaseWeights
from swarm.recipes.text.data.corpora import DataFiles, WeightedCorpus, digest_of
from swarm.recipes.text.data.samples import CLOSE, OPEN, TENSOR_BYTES, Mixture, Samples, preview, train_validation_split
from swarm.recipes.text.data.token_cache import DATA_VERSION
from swarm.recipes.text.data.tokenizers import ByteTokenizer, CharTokenizer, HfTokenizer, Tokenizer, token_dtype
from swarm.recipes.text.init_from import PRETRAINED_CONTEXT, lora_of
from swarm.recipes.text.language_model import perplexity
from swarm.recipes.text.models import hf, llama_config
from swarm.recipes.text.spec import HfModel, TextSpec
from swarm.recipes.text.stop_token import RowBlocks, warn_if_lora_cannot_learn_to_stop
from swarm.storage import files
from swarm.storage.run_dir import RunDir
from swarm.sync import serialize
from swarm.sync.flat import AdapterModel, FlatModel
from swarm.worker.downloads import Downloads

log = logging.getLogger(__name__)


_BUILT_IN_CONTEXT = 64
_VALIDATION_LOGITS = 2**25  # the most in one forward pass
_COORDINATOR_FLOPS = 5e10  # of one CPU thread. Not measured at each start, so that a resume validates as before.

# The least memory that each thing takes, whatever the optimizer and the workers' options.
_COORDINATOR_COPIES = 3  # of the trained weights: master, replica and the round's sum
_CPU_WORKER_COPIES = 2.5  # weights, replica, and a gradient in bf16
_GPU_WORKER_COPIES = 1  # the replica stays in host memory
_PACKING_BYTES = 120  # for each sample of a lease, while the coordinator packs its tokens


class TextJob(Job):
    spec: TextSpec

    def __init__(self, config: Config, inherited: TextSpec | None, tokenizer_dir: Path | None, is_resume: bool) -> None:
        """`inherited` and `tokenizer_dir` come with the weights that the run starts from, and fix its architecture."""
        adapter = init_from.initial_adapter(config) if inherited is None else None
        if inherited is None and adapter is None:
            inherited, tokenizer_dir = init_from.initial_spec(config)
        files, revision = DataFiles(config), adapter and init_from.base_revision(adapter, config)
        hf_model, self._source = _hf_model(config, inherited, revision or None)
        parent = inherited if inherited and hf_model is None and inherited.model == config.model else None
        name = absolute_name(config.tokenizer or (parent.tokenizer if parent else tokenizer_name(config)))
        context, alphabet = _context(config, hf_model, parent), ""
        if name == "char":
            alphabet = (inherited and inherited.alphabet) or files.alphabet()
        saved = tokenizer_dir if inherited and inherited.tokenizer == name else None
        tokenizer = load_tokenizer(name, alphabet, adapter.tokenizer if adapter and not config.tokenizer else saved)
        llama = init_from.llama_shape(config, parent, tokenizer.size)
        rows = hf.vocabulary(hf_model) if hf_model else llama.vocabulary if parent and llama else None

        version = DATA_VERSION
        if is_resume and inherited:
            version = files.version_for(inherited.data_version, tokenizer, context)
        corpora, held_out = files.read(tokenizer, context, version)
        largest = max([each.corpus.largest for each in corpora] + [held_out.largest if held_out else 0])
        if rows and largest >= rows:
            raise UsageError(
                f"the data has the token {largest}, and the model only {rows}: use the model's own tokenizer"
            )
        self.spec = TextSpec(
            absolute_name(config.model),
            *((llama.layers, llama.heads, llama.width) if llama else init_from.gpt_sizes(config, parent)),
            context=context,
            tokenizer=name,
            alphabet=alphabet,
            vocabulary=tokenizer.size,
            conversations=corpora[0].corpus.ends is not None,
            hf=hf_model,
            llama=llama,
            z_loss=config.z_loss,
            origin=parent.origin if parent else None,
            data_version=version,
        )
        self.tokenizer = tokenizer
        self.data, validation = train_validation_split(corpora, held_out, self.spec, config)
        self._log_first_samples(corpora)
        self.data_digest = digest_of(corpora)
        super().__init__(language_model.text_task(self.spec, self.data, validation, self._source))

    def _log_first_samples(self, corpora: list[WeightedCorpus]) -> None:
        parts = self.data.parts if isinstance(self.data, Mixture) else [self.data]
        for (name, share, _), part in zip(corpora, parts, strict=True):
            if name:
                message = "%s gives %.3g%% of the samples: %.3g passes an epoch over its %d"
                log.info(message, name, 100 * share, float(share) * len(self.data) / len(part), len(part))
            log.info(
                "the first sample, with what is learnt in %s %s: %s", OPEN, CLOSE, preview(part[0], self.tokenizer)
            )

    def _requested_length(self, config: Config) -> tuple[str, float]:
        if config.epochs is None and config.tokens is not None:
            return f"--tokens {config.tokens}", config.tokens / (config.batch_size * self.data.sample_tokens)
        return super()._requested_length(config)

    @cached_property
    def model_size(self) -> ModelSize:
        return language_model.model_size(self.spec)

    def coordinator_model(self, seed: int) -> FlatModel:
        if self.spec.external_base:
            return AdapterModel(seeded_module(self.task, seed))
        if self._source and self.spec.hf and (base := self.spec.hf.base) and base.files:  # after --adapters-only
            with closing(Downloads()) as downloads:
                base_files.find(base, None, downloads)
        return super().coordinator_model(seed)

    def record_base(self) -> None:
        """For a new run of adapters alone. This may read the whole base, so a dry run leaves it out."""
        if (base := self.spec.external_base) and self.spec.hf and not base.files:
            recorded = msgspec.structs.replace(self.spec.hf, base=base_files.record(base))
            self.spec = msgspec.structs.replace(self.spec, hf=recorded)

    def is_pretraining(self, config: Config) -> bool:
        return not (self.spec.hf or self.spec.origin or config.init_from)

    def with_default_lr(self, config: Config) -> Config:
        """Only the spec remembers that a Llama was imported, and so is being fine-tuned."""
        return replace(config, lr=FINE_TUNING_LR) if self.spec.origin and config.lr is None else config

    def validation_batch_size(self, config: Config) -> int:
        logits = self.spec.context * (self.spec.llama or self.spec).vocabulary
        return max(1, min(config.batch_size, _VALIDATION_LOGITS // logits))

    def validation_seconds(self, config: Config, model: FlatModel | None) -> float:
        if self.spec.external_base:
            return math.inf
        tokens = sum(len(part) * part.sample_tokens for part in self._validation_parts())
        return 2 * sum(self.model_size) * tokens / _COORDINATOR_FLOPS

    def validation_payload(self, start: int, stop: int) -> bytes:
        parts = self._validation_parts()
        starts = [0, *ConcatDataset.cumsum(parts)]  # type: ignore[no-untyped-call]
        numbers = ((bisect.bisect_right(starts, index) - 1, index) for index in range(start, stop))
        return parts[0].join([parts[number].serialize(index - starts[number]) for number, index in numbers])

    def _validation_parts(self) -> list[Samples]:
        """One for each corpus."""
        data: Any = self.task.validation
        return list(getattr(data, "datasets", [data]))

    def lease_payload(self, positions: Ranges, seed: int) -> bytes:
        if isinstance(self.data, Mixture):  # which shuffles each corpus by itself
            return self.data.pack(position for start, stop in positions for position in range(start, stop))
        return self.data.pack(sample_indices(positions, len(self.data), seed))

    def sample_bytes(self) -> tuple[float, float]:
        tokens = self.data.sample_tokens  # a worker holds them as a tensor of int64
        return _PACKING_BYTES + 2 * tokens * token_dtype(self.spec.vocabulary).itemsize, TENSOR_BYTES + 8 * tokens

    def check_model_memory(self, local_workers: int) -> None:
        size = self.model_size
        held = 0 if self.spec.external_base else size.frozen
        coordinator = host.PROCESS_BYTES + 4 * (_COORDINATOR_COPIES * size.trained + held)
        worker = _GPU_WORKER_COPIES * 4 * size.trained
        if not torch.cuda.is_available():
            worker = int(_CPU_WORKER_COPIES * 4 * size.trained) + size.frozen // 2  # which may be in 4 bits
        here, fewer = (
            (f" with {plural(local_workers, 'worker')} here", ", fewer --workers") if local_workers else ("", "")
        )
        adapters_only = "give --adapters-only, or " * bool(held)
        host.require_memory(
            f"training {sum(size):,} parameters ({language_model.shape_in_flags(self.spec)}){here}",
            f"{adapters_only}choose a smaller model{fewer} or a larger machine; --dry-run tells what the run needs",
            coordinator,
            coordinator + local_workers * (host.PROCESS_BYTES + worker),
        )

    def check_model(self, module: torch.nn.Module) -> None:
        """Of a base model on the meta device, this reads the headers and the output head, if its files are here."""
        row_blocks: RowBlocks = torch.split
        if any(parameter.is_meta for parameter in module.parameters()):
            if not (base := self.spec.hf and self.spec.hf.base) or not (paths := base_files.all_on_this_machine(base)):
                return
            row_blocks = BaseWeights(paths, module, base.name).row_blocks
        if self.spec.conversations and self.spec.hf and self.spec.hf.lora and isinstance(self.tokenizer, HfTokenizer):
            warn_if_lora_cannot_learn_to_stop(module, self.tokenizer, row_blocks)


def load_tokenizer(name: str, alphabet: str, saved: Path | None) -> Tokenizer:
    """A run's `saved` copy of a Hugging Face tokenizer is preferred to the original."""
    if source := hf_source(name):
        return HfTokenizer(saved if saved and saved.is_dir() else source)
    return CharTokenizer(alphabet) if name == "char" else ByteTokenizer()


def default_context(model: HfModel | None) -> int:
    return min(PRETRAINED_CONTEXT, hf.positions(model) or PRETRAINED_CONTEXT) if model else _BUILT_IN_CONTEXT


def _context(config: Config, model: HfModel | None, parent: TextSpec | None) -> int:
    most = hf.positions(model) if model else llama_config.positions(parent.origin) if parent and parent.origin else None
    if config.context and most and config.context > most:
        raise UsageError(f"--context {config.context} is more than this model's {most} positions")
    return config.context or (parent.context if parent else default_context(model))


def _hf_model(config: Config, inherited: TextSpec | None, revision: str | None) -> tuple[HfModel | None, str]:
    """The model of `--model hf:NAME`, and the source of its pretrained weights if the run brings none."""
    if config.adapters_only and not config.lora_rank:
        raise UsageError(f"--adapters-only needs --lora-rank, and {config.init_from} has no adapters")
    source = hf_source(config.model)
    if source is None:
        return None, ""
    lora = init_from.lora_of(config)
    if lora and lora.targets and any("all-linear" in names for names in config.lora_targets):
        log.warning("all-linear counts only alone, so just %s get adapters: name each layer", " ".join(lora.targets))
    model = inherited.hf if inherited and inherited.model == absolute_name(config.model) else None
    brings_base = model is not None and not model.adapters_only
    if model and config.adapters_only and model.replaced_tensors:
        raise UsageError(
            f"{config.init_from} has its own {first_few(model.replaced_tensors)} in place of the base model's, which "
            "--adapters-only would not keep: leave that option out"
        )
    if model and config.adapters_only and brings_base:
        log.warning("taking only the adapters of %s: its frozen weights must be those of %s", config.init_from, source)
    if model is None or (config.adapters_only and model.base is None):
        try:
            model = hf.describe(source, lora, revision)
        except UsageError as error:
            if revision is None:
                raise
            raise UsageError(
                f"{error}. That is at the revision {revision!r:.50}, which {config.init_from} names: if the model has "
                "no such revision, remove it from adapter_config.json"
            ) from None
    return msgspec.structs.replace(model, lora=lora, adapters_only=config.adapters_only), "" if brings_base else source


def with_moved_base(spec: TextSpec, config: Config) -> TextSpec | None:
    """A run of adapters alone may be resumed with another --model, if that has the same files."""
    base, source, name = spec.external_base, hf_source(config.model), absolute_name(config.model)
    if not (base and source and spec.hf) or name == spec.model:
        return None
    described = hf.describe(source, spec.hf.lora).base
    assert described
    found = base_files.record(described)
    if [file.sha256 for file in found.files] != [file.sha256 for file in base.files]:
        raise cannot_resume(f"--model was {spec.model}, and {name} has other weights")
    tokenizer = name if spec.tokenizer == spec.model else spec.tokenizer
    return msgspec.structs.replace(
        spec, model=name, tokenizer=tokenizer, hf=msgspec.structs.replace(spec.hf, base=found)
    )


class TextRecipe(TaskRecipe):
    job: TextJob
    perplexity = staticmethod(perplexity)

    def _describe(self) -> None:
        self.job.record_base()
        base = self.job.spec.external_base
        self.base_bytes = sum(file.size for file in base.files) if base else 0
        self.for_workers = TaskDescription(self.job.spec).encode()
        self.stored, self.data_digest = msgspec.to_builtins(self.job.spec), self.job.data_digest

    def _load(self, initial: InitialWeights) -> None:
        """Records which tensors of the base this replaces, since an exported adapter has to bring them along.

        The spec of an earlier run has that record already, and this run inherits it.
        """
        spec, frozen = self.job.spec, self._model.frozen
        if not (spec.hf and spec.hf.lora) or spec.hf.adapters_only or initial.spec:
            super()._load(initial)
            return
        before = serialize.digests(frozen)
        super()._load(initial)
        replaced = tuple(name for name, digest in serialize.digests(frozen).items() if digest != before[name])
        self.job.spec = msgspec.structs.replace(spec, hf=msgspec.structs.replace(spec.hf, replaced_tensors=replaced))
        self._describe()

    def lease_payload(self, positions: Ranges) -> bytes:
        return self.job.lease_payload(positions, self._config.seed)

    def validation_payload(self, start: int, stop: int) -> bytes:
        return self.job.validation_payload(start, stop)

    def base_file(self, digest: str) -> Path | None:
        base = self.job.spec.external_base
        file = next((file for file in base.files if file.sha256 == digest), None) if base else None
        return base_files.on_this_machine(base, file) if base and file else None

    def on_weights_loaded(self, run: RunDir, is_new: bool) -> None:
        if is_new and not (self._config.data or self._config.resume_from):
            log.info("with no --data, it learns Python's help topics")
        super().on_weights_loaded(run, is_new)
        if isinstance(self.job.tokenizer, HfTokenizer) and (is_new or not run.tokenizer.exists()):
            self.job.tokenizer.save(draft := files.temporary_path(run.tokenizer))
            files.sync_within(draft)
            files.publish(draft, run.tokenizer)


def fixed_settings(settings: dict[str, Any], spec: TextSpec) -> dict[str, Any]:
    """The settings that a resume cannot change, with defaults filled in, because naming a default is no change."""
    common = {"seed": settings["seed"], "model": settings["model"]}
    if not spec.hf:
        return common | {name: settings[name] or getattr(spec, name) for name in ("context", "tokenizer")}
    if settings["model"] != spec.model:
        return common
    fixed = {name: settings.get(name, getattr(Config, name)) for name in FIXED_SETTINGS}
    config = Config(**fixed)
    fixed |= {"context": config.context or default_context(spec.hf), "tokenizer": tokenizer_name(config)}
    if lora := lora_of(config):
        fixed |= {"lora_alpha": lora.alpha, "lora_targets": list(lora.targets)}
    return fixed
