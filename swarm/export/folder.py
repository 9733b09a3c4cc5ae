"""Writing the folder: all of it or nothing, with the model and its tokenizer."""

import logging
import os
import shutil
import stat
from pathlib import Path
from typing import Any

import safetensors
import torch

from swarm import extras
from swarm.checkpoint import casts, files
from swarm.checkpoint.published import GENERATION_FILE
from swarm.checkpoint.run_dir import RunDir
from swarm.config import hf_source
from swarm.data.hf_tokenizer import HfTokenizer
from swarm.data.tokenizers import END
from swarm.errors import SwarmError, UsageError
from swarm.export.llama import save_llama
from swarm.models import hf
from swarm.models.gpt import GPT
from swarm.models.gpt2 import as_gpt2
from swarm.trained import TextModel, text_model
from swarm.weights.dtypes import DTYPES

log = logging.getLogger(__name__)


def export(run: RunDir, out: Path, merge: bool = False, step: int | None = None, dtype: str | None = None) -> str:
    """Returns what was written, in words."""
    extras.need("transformers", "swarm export")
    out = Path(os.path.realpath(out))
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise UsageError(f"{out} exists and is not an empty folder: choose a new one")
    model, draft = text_model(run, step), files.draft_of(out)
    try:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        written = _save_model(model, draft, merge, DTYPES[dtype] if dtype else None)
        _save_tokenizer(model, draft)
        _even_out_modes(draft)
        if out.exists():  # somebody may be standing in it
            for entry in list(draft.iterdir()):
                shutil.move(entry, out)
            files.sync_within(out)  # after the move, which is a copy if `out` is a mount point
        else:
            files.sync_within(draft)
            files.publish(draft, out)
    except (OSError, safetensors.SafetensorError) as error:
        raise SwarmError(f"cannot write {out}: {getattr(error, 'strerror', None) or error}") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return written


def _even_out_modes(folder: Path) -> None:
    """safetensors makes files that only their owner can read. Each gets the mode that the umask gives a new file."""
    probe = folder / ".mode"  # asking for the umask would change it, for every thread
    probe.touch()
    mode = probe.stat().st_mode
    probe.unlink()
    for file in filter(Path.is_file, folder.rglob("*")):
        if file.stat().st_mode != mode:  # a file system without modes may refuse chmod
            file.chmod(stat.S_IMODE(mode))


def _save_model(model: TextModel, folder: Path, merge: bool, dtype: torch.dtype | None) -> str:
    module: Any = model.module
    if model.recipe.llama:
        return f"the model, as {save_llama(model, folder, dtype)}"
    if isinstance(module, GPT):
        module = as_gpt2(module, next(iter(model.end_tokens()), None))
    generation, is_hf = module.generation_config, isinstance(model.tokenizer, HfTokenizer)
    own = hf.end_tokens(generation)
    if added := [token for token in model.end_tokens() if is_hf and token not in own]:
        generation.eos_token_id = own + added
        generation._from_model_config = False  # or transformers may prefer the config's ids
    lora = model.recipe.hf and model.recipe.hf.lora
    if lora and not merge:
        base = hf_source(model.recipe.model)
        module.peft_config["default"].base_model_name_or_path = module.config.name_or_path = base
        _round(module, dtype, only_trained=True).save_pretrained(folder, save_embedding_layers=False)
        (folder / "README.md").unlink(missing_ok=True)  # peft's model card, which is all blanks
        if added and model.recipe.conversations:
            generation.to_json_file(folder / GENERATION_FILE)
            log.warning(
                "transformers takes an adapter's stop tokens from its base, which lacks %s: export with --merge, or "
                "give generate() the generation_config=GenerationConfig.from_pretrained(...) of this folder",
                model.tokenizer.spell(added),
            )
        return f"the adapter for {base}"
    module = hf.merged(module) if lora else module
    # transformers reads settings that it refuses to write, and published models have them.
    module.generation_config = type(generation)()
    _round(module, dtype).save_pretrained(folder)
    generation.to_json_file(folder / GENERATION_FILE)
    return "the whole model" if model.recipe.hf else "the model, as GPT-2"


def _round(module: Any, dtype: torch.dtype | None, only_trained: bool = False) -> Any:
    for name, parameter in module.named_parameters():
        if dtype and parameter.is_floating_point() and (parameter.requires_grad or not only_trained):
            parameter.data = casts.rounded(name, parameter.data, dtype)
    return module


def _save_tokenizer(model: TextModel, folder: Path) -> None:
    if isinstance(model.tokenizer, HfTokenizer):
        model.tokenizer.save(folder)
        return
    transformers, tokenizers = (extras.need(name, "swarm export") for name in ("transformers", "tokenizers"))
    symbols = model.recipe.alphabet or _byte_symbols()
    plain = tokenizers.Tokenizer(tokenizers.models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    plain.decoder = tokenizers.decoders.Fuse() if model.recipe.alphabet else tokenizers.decoders.ByteLevel()
    if not model.recipe.alphabet:
        plain.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=plain,
        eos_token=END if END in model.recipe.alphabet else None,
        model_max_length=model.recipe.context,
        clean_up_tokenization_spaces=False,
    ).save_pretrained(folder)


def _byte_symbols() -> str:
    """Byte-level tokenizers write a visible byte as itself, and the others, in order, from U+0100 on."""
    hidden = [byte for byte in range(256) if not chr(byte).isprintable() or chr(byte) == " "]
    return "".join(chr(256 + hidden.index(byte) if byte in hidden else byte) for byte in range(256))
