"""A run's trained language model, as `swarm sample` and `swarm export` use it."""

import itertools
from contextlib import closing
from typing import NamedTuple

import torch
from torch import nn

from swarm.errors import UsageError
from swarm.limits import MAX_GENERATED_TOKENS
from swarm.options import check_at_most
from swarm.recipes.forward import trained_model
from swarm.recipes.frozen_layers import Storage
from swarm.recipes.stored import parse_record
from swarm.recipes.text import base_files
from swarm.recipes.text.data.tokenizers import END, HfTokenizer, Tokenizer
from swarm.recipes.text.language_model import text_task, with_base
from swarm.recipes.text.models import gpt, hf, llama, llama_config
from swarm.recipes.text.recipe import load_tokenizer
from swarm.recipes.text.spec import TextSpec, parse_spec
from swarm.storage.run_dir import RunDir
from swarm.storage.weights import weights_to_use
from swarm.sync.flat import CPU, AdapterModel, FlatModel
from swarm.worker.downloads import Downloads


class TextModel(NamedTuple):
    spec: TextSpec
    tokenizer: Tokenizer
    module: nn.Module

    def end_tokens(self) -> list[int]:
        """What ends generation: an imported Llama's own end tokens, the tokenizer's, and those of a trained reply."""
        tokenizer, spec = self.tokenizer, self.spec
        if not isinstance(tokenizer, HfTokenizer):
            has_eos = spec.conversations or END in spec.alphabet
            return [tokenizer.eos_id] if tokenizer.eos_id is not None and has_eos else []
        ends = [*(llama_config.end_tokens(spec.origin) if spec.origin else ()), tokenizer.eos_id]
        ends += tokenizer.stop_tokens if spec.conversations else ()
        return [token for token in dict.fromkeys(ends) if token is not None]

    def generate(self, prompt: list[int], length: int, temperature: float, ends: list[int]) -> list[int]:
        """Up to `length` tokens that follow the prompt, without the one of `ends` that stops them."""
        spec, tokenizer, module = self
        if spec.hf:
            positions = hf.positions(spec.hf)
            if positions and len(prompt) >= positions:
                raise UsageError(f"the prompt has {len(prompt)} tokens, and the model only {positions} positions")
            count = min(length, positions - len(prompt)) if positions else length
            return hf.generate(module, prompt, count, temperature, ends, tokenizer.size) if count else []
        if not ends:
            check_at_most(
                "length", length, MAX_GENERATED_TOKENS, "this model has no end token that would stop it sooner"
            )
        if isinstance(module, llama.Llama):
            window = llama_config.positions(spec.origin) if spec.origin else spec.context
            if (largest := max(prompt)) >= (rows := module.shape.vocabulary):
                raise UsageError(f"the prompt has the token {largest}, and the model only {rows}")
            tokens = llama.generate(module, prompt, length, temperature, tokenizer.size, window)
        else:
            assert isinstance(module, gpt.GPT)
            tokens = module.generate(prompt, length, temperature)
        return list(itertools.takewhile(lambda token: token not in ends, tokens))


class BaseOptions(NamedTuple):
    """The flags of `swarm eval`, `sample` and `export` for a run with --adapters-only. They are as a worker's."""

    base: str | None = None
    quantize: str | None = None
    device: torch.device = CPU


def load_text_model(run: RunDir, step: int | None, options: BaseOptions | None = None) -> TextModel:
    spec = text_spec(run)
    tokenizer = load_tokenizer(spec.tokenizer, spec.alphabet, run.tokenizer)
    return TextModel(spec, tokenizer, load_weights(run, spec, step, options or BaseOptions()).module.eval())


def load_without_base(run: RunDir, step: int | None) -> TextModel:
    """A base that the run does not hold stays on the meta device."""
    if not (spec := text_spec(run)).external_base:
        return load_text_model(run, step)
    weights, model = weights_to_use(run, step, parse_record), AdapterModel(text_task(spec).model())
    model.load(weights.tensors, weights.source)
    return TextModel(spec, load_tokenizer(spec.tokenizer, spec.alphabet, run.tokenizer), model.module.eval())


def load_weights(run: RunDir, spec: TextSpec, step: int | None, options: BaseOptions) -> FlatModel:
    """This fetches the base model if the run does not hold it."""
    if not (base := spec.external_base):
        return trained_model(text_task(spec), run, step)
    weights, storage = weights_to_use(run, step, parse_record), Storage(options.device, options.quantize or "none")
    with closing(Downloads()) as downloads:
        model = with_base(spec, 0, base_files.find(base, options.base, downloads), storage)
    model.load(weights.tensors, weights.source)
    return model


def text_spec(run: RunDir) -> TextSpec:
    if (spec := parse_spec(run.record().recipe, run.record_file)) is None:
        raise UsageError(
            f"`swarm sample` is for swarm's built-in language models; {run.path} trained your own "
            f"Task, whose weights are in {run.final_model} once it has stopped"
        )
    return spec
