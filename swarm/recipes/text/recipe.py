"""The built-in language model as a job and as a coordinator's recipe: from a run's settings to its spec and samples.

Workers get the spec and the tokens from the coordinator, so they need no code or data of their own.
"""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import torch

from swarm import host
from swarm.bus.messages import Ranges
from swarm.config import FINE_TUNING_LR, FIXED_SETTINGS, Config, absolute_name, hf_source, tokenizer_name
from swarm.errors import UsageError
from swarm.monitor.formatting import plural
from swarm.recipes.fingerprint import TaskDescription
from swarm.recipes.job import Job, ModelSize
from swarm.recipes.order import sample_indices
from swarm.recipes.task_recipe import TaskRecipe
from swarm.recipes.text import init_from, language_model
from swarm.recipes.text.data.corpora import DataFiles, WeightedCorpus, digest_of
from swarm.recipes.text.data.samples import CLOSE, OPEN, TENSOR_BYTES, Mixture, preview, train_validation_split
from swarm.recipes.text.data.token_cache import DATA_VERSION
from swarm.recipes.text.data.tokenizers import ByteTokenizer, CharTokenizer, HfTokenizer, Tokenizer, token_dtype
from swarm.recipes.text.init_from import PRETRAINED_CONTEXT, lora_of
from swarm.recipes.text.language_model import perplexity
from swarm.recipes.text.models import hf, llama_config
from swarm.recipes.text.spec import HfModel, TextSpec
from swarm.storage import files
from swarm.storage.run_dir import RunDir

log = logging.getLogger(__name__)


_BUILT_IN_CONTEXT = 64
_VALIDATION_LOGITS = 2**25  # the most in one forward pass
_SAME_ROW = 0.1  # the distance between two rows of the head, over the median row's distance from the mean row
_ROWS_AT_ONCE = 4096

# The least memory that each thing takes, whatever the optimizer and the workers' options.
_COORDINATOR_COPIES = 3  # of the trained weights: master, replica and the round's sum
_CPU_WORKER_COPIES = 2.5  # weights, replica, and a gradient in bf16
_GPU_WORKER_COPIES = 1  # the replica stays in host memory
_PACKING_BYTES = 120  # for each sample of a lease, while the coordinator packs its tokens


class TextJob(Job):
    spec: TextSpec

    def __init__(self, config: Config, inherited: TextSpec | None, tokenizer_dir: Path | None, is_resume: bool) -> None:
        """`inherited` and `tokenizer_dir` come with the weights that the run starts from, and fix its architecture."""
        if inherited is None:
            inherited, tokenizer_dir = init_from.initial_spec(config)
        files = DataFiles(config)
        hf_model, source = _hf_model(config, inherited)
        parent = inherited if inherited and hf_model is None and inherited.model == config.model else None
        name = absolute_name(config.tokenizer or (parent.tokenizer if parent else tokenizer_name(config)))
        context, alphabet = _context(config, hf_model, parent), ""
        if name == "char":
            alphabet = (inherited and inherited.alphabet) or files.alphabet()
        tokenizer = load_tokenizer(name, alphabet, tokenizer_dir if inherited and inherited.tokenizer == name else None)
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
        super().__init__(language_model.text_task(self.spec, self.data, validation, source))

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

    @property
    def model_size(self) -> ModelSize:
        return language_model.model_size(self.spec)

    def is_pretraining(self, config: Config) -> bool:
        return not (self.spec.hf or self.spec.origin or config.init_from)

    def with_default_lr(self, config: Config) -> Config:
        """Only the spec remembers that a Llama was imported, and so is being fine-tuned."""
        return replace(config, lr=FINE_TUNING_LR) if self.spec.origin and config.lr is None else config

    def validation_batch_size(self, config: Config) -> int:
        logits = self.spec.context * (self.spec.llama or self.spec).vocabulary
        return max(1, min(config.batch_size, _VALIDATION_LOGITS // logits))

    def lease_payload(self, positions: Ranges, seed: int) -> bytes:
        if isinstance(self.data, Mixture):  # which shuffles each corpus by itself
            return self.data.pack(position for start, stop in positions for position in range(start, stop))
        return self.data.pack(sample_indices(positions, len(self.data), seed))

    def sample_bytes(self) -> tuple[float, float]:
        tokens = self.data.sample_tokens  # a worker holds them as a tensor of int64
        return _PACKING_BYTES + 2 * tokens * token_dtype(self.spec.vocabulary).itemsize, TENSOR_BYTES + 8 * tokens

    def check_model_memory(self, local_workers: int) -> None:
        size = self.model_size
        coordinator = host.PROCESS_BYTES + 4 * (_COORDINATOR_COPIES * size.trained + size.frozen)
        worker = _GPU_WORKER_COPIES * 4 * size.trained
        if not torch.cuda.is_available():
            worker = int(_CPU_WORKER_COPIES * 4 * size.trained) + 2 * size.frozen  # which may be in bf16
        here, fewer = (
            (f" with {plural(local_workers, 'worker')} here", ", fewer --workers") if local_workers else ("", "")
        )
        host.require_memory(
            f"training {sum(size):,} parameters ({language_model.shape_in_flags(self.spec)}){here}",
            f"choose a smaller model{fewer} or a larger machine; --dry-run tells what the run needs",
            coordinator,
            coordinator + local_workers * (host.PROCESS_BYTES + worker),
        )

    def check_model(self, module: torch.nn.Module) -> None:
        if self.spec.conversations and self.spec.hf and self.spec.hf.lora and isinstance(self.tokenizer, HfTokenizer):
            _warn_if_lora_cannot_learn_to_stop(module, self.tokenizer)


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


def _hf_model(config: Config, inherited: TextSpec | None) -> tuple[HfModel | None, str]:
    """The model of `--model hf:NAME`, and the source of its pretrained weights if the run brings none."""
    source = hf_source(config.model)
    if source is None:
        return None, ""
    lora = init_from.lora_of(config)
    if lora and lora.targets and any("all-linear" in names for names in config.lora_targets):
        log.warning("all-linear counts only alone, so just %s get adapters: name each layer", " ".join(lora.targets))
    if inherited and inherited.hf and inherited.model == absolute_name(config.model):
        return HfModel(inherited.hf.config, inherited.hf.generation, lora), ""
    return hf.describe(source, lora), source


@torch.no_grad()
def _warn_if_lora_cannot_learn_to_stop(module: Any, tokenizer: HfTokenizer) -> None:
    """A base model's chat tokens were often never trained, so their rows in the output head are nearly equal.

    Adapters change only the hidden state, and no hidden state makes one of several equal rows likelier than the others.
    """
    head = module.get_output_embeddings()
    if head is None or any(parameter.requires_grad for parameter in head.parameters()):
        return
    rows = head.weight
    blocks = rows.split(_ROWS_AT_ONCE)
    mean = sum(block.sum(0, dtype=torch.float32) for block in blocks) / len(rows)
    median = torch.cat([(block - mean).norm(dim=1) for block in blocks]).median()
    for token in (token for token in tokenizer.stop_tokens if token < len(rows)):
        distances = torch.cat([(block.float() - rows[token]).norm(dim=1) for block in blocks])
        if alike := int((distances <= _SAME_ROW * median).sum()) - 1:
            names = (name for name, each in module.named_modules() if each is head or hasattr(each, "lora_A"))
            log.warning(
                "LoRA cannot teach this model to stop: its output head is frozen, and the row for %s, which ends a "
                "reply, is untrained and like %d others. Start from the chat model, or adapt the head too: "
                "--lora-targets %s",
                tokenizer.decode_with_special([token]),
                alike,
                " ".join(dict.fromkeys(name.rpartition(".")[2] for name in names)),
            )


class TextRecipe(TaskRecipe):
    job: TextJob
    perplexity = staticmethod(perplexity)

    def _describe(self) -> None:
        self.for_workers = TaskDescription(self.job.spec).encode()
        self.stored, self.data_digest = msgspec.to_builtins(self.job.spec), self.job.data_digest

    def lease_payload(self, positions: Ranges) -> bytes:
        return self.job.lease_payload(positions, self._config.seed)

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
    fixed = {name: settings[name] for name in FIXED_SETTINGS}
    config = Config(**fixed)
    fixed |= {"context": config.context or default_context(spec.hf), "tokenizer": tokenizer_name(config)}
    if lora := lora_of(config):
        fixed |= {"lora_alpha": lora.alpha, "lora_targets": list(lora.targets)}
    return fixed
