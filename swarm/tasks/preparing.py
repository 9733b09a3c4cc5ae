"""From a run's settings to the built-in task: its recipe, its tokenizer, and its samples."""

from pathlib import Path
from typing import NamedTuple

import xxhash

from swarm.bus.recipe import HfModel, LlamaShape, Lora, TextRecipe
from swarm.config import Config, absolute_name, hf_source, tokenizer_name
from swarm.data import prepared
from swarm.data.corpus import built_in_text
from swarm.data.hf_tokenizer import HfTokenizer
from swarm.data.prepared import Corpus
from swarm.data.sources import find_files
from swarm.data.tokenizers import ByteTokenizer, CharTokenizer, Piece, Tokenizer
from swarm.errors import UsageError
from swarm.models import hf, llama_config
from swarm.tasks import shaping
from swarm.tasks.splitting import Samples, split
from swarm.tasks.starting import PRETRAINED_CONTEXT

_BUILT_IN_CONTEXT = 64

AnyTokenizer = CharTokenizer | ByteTokenizer | HfTokenizer


class Prepared(NamedTuple):
    recipe: TextRecipe
    tokenizer: AnyTokenizer
    data: Samples
    validation: Samples | None
    digest: str  # of the tokens of --data
    source: str  # of the pretrained weights, if they are needed


def load_tokenizer(name: str, alphabet: str, kept: Path | None) -> AnyTokenizer:
    """`kept` is where a run has its own copy."""
    if source := hf_source(name):
        return HfTokenizer(kept if kept and kept.is_dir() else source)
    return CharTokenizer(alphabet) if name == "char" else ByteTokenizer()


def default_context(model: HfModel | None) -> int:
    return min(PRETRAINED_CONTEXT, hf.positions(model) or PRETRAINED_CONTEXT) if model else _BUILT_IN_CONTEXT


def lora_of(config: Config) -> Lora | None:
    if config.lora_rank is None:
        return None
    targets = {name for names in config.lora_targets for name in names.split(",")} - {"", "all-linear"}
    return Lora(config.lora_rank, config.lora_alpha or 2.0 * config.lora_rank, tuple(sorted(targets)))


def prepare(config: Config, inherited: TextRecipe | None, kept: Path | None) -> Prepared:
    """Weights that a run starts from bring their alphabet and their architecture, in `inherited`."""
    held_out_files = find_files(config.validation_data)
    files = find_files(config.data, but=held_out_files)
    model, source = _hf_model(config, inherited)
    parent = inherited if inherited and model is None and inherited.model == config.model else None
    name = absolute_name(config.tokenizer or (parent.tokenizer if parent else tokenizer_name(config)))
    context, alphabet = _context(config, model, parent), ""
    if name == "char":
        alphabet = (inherited and inherited.alphabet) or _alphabet(files, held_out_files, config.text_column)
    tokenizer = load_tokenizer(name, alphabet, kept if inherited and inherited.tokenizer == name else None)
    llama = _llama(config, parent, tokenizer.size)
    rows = hf.vocabulary(model) if model else llama.vocabulary if parent and llama else None

    def read(paths: list[Path]) -> Corpus:
        found = prepared.corpus(paths, config.text_column, tokenizer, context) if paths else _built_in(tokenizer)
        if rows and found.largest >= rows:
            raise UsageError(
                f"the data has the token {found.largest}, and the model only {rows}: use the model's own tokenizer"
            )
        return found

    corpus = read(files)
    recipe = TextRecipe(
        absolute_name(config.model),
        *((llama.layers, llama.heads, llama.width) if llama else shaping.gpt_sizes(config, parent)),
        context=context,
        tokenizer=name,
        alphabet=alphabet,
        vocabulary=tokenizer.size,
        conversations=corpus.ends is not None,
        hf=model,
        llama=llama,
        z_loss=config.z_loss,
        origin=parent.origin if parent else None,
    )
    data, validation = split(corpus, read(held_out_files) if held_out_files else None, recipe, config)
    return Prepared(recipe, tokenizer, data, validation, corpus.digest, source)


def _hf_model(config: Config, inherited: TextRecipe | None) -> tuple[HfModel | None, str]:
    source = hf_source(config.model)
    if source is None:
        return None, ""
    lora = lora_of(config)
    if inherited and inherited.hf and inherited.model == absolute_name(config.model):
        return HfModel(inherited.hf.config, inherited.hf.generation, lora), ""
    return hf.describe(source, lora), source


def _llama(config: Config, parent: TextRecipe | None, vocabulary: int) -> LlamaShape | None:
    if parent and parent.llama:
        shaping.check_agrees(config, parent.llama)
        return parent.llama
    return shaping.new_shape(config, vocabulary) if config.model == "llama" else None


def _context(config: Config, model: HfModel | None, parent: TextRecipe | None) -> int:
    most = hf.positions(model) if model else llama_config.positions(parent.origin) if parent and parent.origin else None
    if config.context and most and config.context > most:
        raise UsageError(f"--context {config.context} is more than this model's {most} positions")
    return config.context or (parent.context if parent else default_context(model))


def _alphabet(files: list[Path], held_out_files: list[Path], column: str | None) -> str:
    training = prepared.alphabet(files, column) if files else built_in_text()
    return "".join(sorted({*training, *(prepared.alphabet(held_out_files, column) if held_out_files else "")}))


def _built_in(tokenizer: Tokenizer) -> Corpus:
    (tokens,) = tokenizer.encode_pieces([Piece("", built_in_text())])
    return Corpus(tokens, xxhash.xxh3_64_hexdigest(tokens.data), int(tokens.max()))
