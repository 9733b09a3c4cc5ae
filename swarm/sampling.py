"""`swarm sample`: text from a run's language model."""

import itertools

import torch

from swarm.checkpoint.run_dir import RunDir
from swarm.data.hf_tokenizer import HfTokenizer
from swarm.data.tokenizers import END, Piece
from swarm.errors import UsageError
from swarm.fields import check_at_most
from swarm.limits import MAX_FACTOR, MAX_GENERATED_TOKENS
from swarm.models import hf, llama_config, llama_sampling
from swarm.models.gpt import GPT
from swarm.models.llama import Llama
from swarm.trained import TextModel, text_model


def sample(run: RunDir, prompt: str, length: int, temperature: float, seed: int | None, step: int | None = None) -> str:
    """The prompt and what the model makes of it. After training on conversations, the reply to it."""
    if length < 0 or not temperature >= 0:
        raise UsageError("--length and --temperature cannot be negative")
    # Beyond these bounds the choice is greedy or uniform anyway, and the division of the logits would overflow.
    temperature = 0.0 if temperature < 1 / MAX_FACTOR else min(temperature, MAX_FACTOR)
    model = text_model(run, step)
    recipe, tokenizer = model.recipe, model.tokenizer
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(torch.seed() if seed is None else seed % 2**63)
        if not isinstance(tokenizer, HfTokenizer):
            start = prompt or ("\n" if "\n" in recipe.alphabet or not recipe.alphabet else recipe.alphabet[0])
            ends = model.end_tokens() if recipe.conversations else []
            made = _generate(model, tokenizer.encode(start).tolist(), length, temperature, ends)
            return prompt + tokenizer.decode(made).replace(END, "\n")
        prompt = prompt.encode(errors="surrogateescape").decode(errors="replace")  # the C locale leaves bytes
        ends = model.end_tokens()
        if recipe.conversations and tokenizer.template:
            return tokenizer.decode(_generate(model, tokenizer.encode_prompt(prompt), length, temperature, ends))
        tokens = tokenizer.encode_pieces([Piece("", prompt)])[0].tolist() or [tokenizer.end or 0]
        return tokenizer.decode(tokens + _generate(model, tokens, length, temperature, ends))


def _generate(model: TextModel, prompt: list[int], length: int, temperature: float, ends: list[int]) -> list[int]:
    if not ends and not model.recipe.hf:
        check_at_most("length", length, MAX_GENERATED_TOKENS, "this model has no end token that would stop it sooner")
    if isinstance(model.module, GPT):
        made = model.module.generate(prompt, length, temperature)
        return list(itertools.takewhile(lambda token: token not in ends, made))
    if isinstance(model.module, Llama):
        window = llama_config.positions(model.recipe.origin) if model.recipe.origin else model.recipe.context
        if (largest := max(prompt)) >= (rows := model.module.shape.vocabulary):
            raise UsageError(f"the prompt has the token {largest}, and the model only {rows}")
        made = llama_sampling.generate(model.module, prompt, length, temperature, model.tokenizer.size, window)
        return list(itertools.takewhile(lambda token: token not in ends, made))
    most = hf.positions(model.recipe.hf) if model.recipe.hf else None
    if most and len(prompt) >= most:
        raise UsageError(f"the prompt has {len(prompt)} tokens, and the model only {most} positions")
    count = min(length, most - len(prompt)) if most else length
    return hf.generate(model.module, prompt, count, temperature, ends, model.tokenizer.size) if count else []
