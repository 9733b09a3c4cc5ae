"""A run's model with its stored weights."""

from typing import NamedTuple

from torch import nn

from swarm.bus.recipe import TextRecipe
from swarm.checkpoint.newest import read_weights
from swarm.checkpoint.run_dir import RunDir
from swarm.config import layered
from swarm.data.hf_tokenizer import HfTokenizer
from swarm.data.tokenizers import END
from swarm.errors import UsageError
from swarm.models import llama_config
from swarm.task import Task
from swarm.tasks.job import Job
from swarm.tasks.preparing import AnyTokenizer, load_tokenizer
from swarm.tasks.running import validation_loss
from swarm.tasks.text import text_task
from swarm.weights.flat import FlatModel


class TextModel(NamedTuple):
    recipe: TextRecipe
    tokenizer: AnyTokenizer
    module: nn.Module

    def end_tokens(self) -> list[int]:
        """What ends generation: an imported Llama's own end tokens, the tokenizer's, and those of a trained reply."""
        tokenizer, recipe = self.tokenizer, self.recipe
        if not isinstance(tokenizer, HfTokenizer):
            return (
                [tokenizer.end]
                if tokenizer.end is not None and (recipe.conversations or END in recipe.alphabet)
                else []
            )
        ends = [*(llama_config.end_tokens(recipe.origin) if recipe.origin else ()), tokenizer.end]
        ends += tokenizer.stop_tokens if recipe.conversations else ()
        return [token for token in dict.fromkeys(ends) if token is not None]


def evaluate(run: RunDir, task: str | None, step: int | None = None, **paths: list[str] | None) -> float:
    """The task and the paths of the data, where given, replace the run's."""
    record = run.record()
    config = layered(record.settings, {name: value for name, value in {"task": task, **paths}.items() if value})
    if record.recipe is None and config.task is None:
        raise UsageError(f"{run.path} trained a Task that was given in Python: name it with --task")
    job = Job.build(None, config, record.recipe, run.tokenizer, is_resume=not any(paths.values()))
    loss = validation_loss(job.task, _load(run, job.task, step), job.validation_batch(config))
    if loss is None:
        raise UsageError(f"{run.path} has no validation data")
    return loss


def text_model(run: RunDir, step: int | None) -> TextModel:
    recipe = run.record().recipe
    if recipe is None:
        raise UsageError(
            f"{run.path} trained a Task of its own, and this is only for the built-in text task; "
            f"its weights are in {run.final_model} once it has stopped"
        )
    tokenizer = load_tokenizer(recipe.tokenizer, recipe.alphabet, run.tokenizer)
    return TextModel(recipe, tokenizer, _load(run, text_task(recipe), step).module.eval())


def _load(run: RunDir, task: Task, step: int | None) -> FlatModel:
    weights, model = read_weights(run.path, step), FlatModel(task, run.record().settings["seed"])
    model.load(weights.tensors, weights.source)
    return model
