"""The commands that use a run's weights."""

import json
from pathlib import Path

from swarm import sampling, trained
from swarm.checkpoint.run_dir import RunDir
from swarm.export import export as write_folder
from swarm.logs import logging_to
from swarm.monitor import words
from swarm.tasks.job import perplexity


def evaluate(run: str, task: str | None, step: int | None, as_json: bool, **paths: list[str] | None) -> None:
    with logging_to("warning"):
        loss = trained.evaluate(RunDir(run), task, step, **paths)
    per_token = perplexity(loss) if RunDir(run).record().recipe else None
    figures = {"validation_loss": loss, "validation_perplexity": per_token}
    print(json.dumps(figures) if as_json else words.validation(loss, per_token))


def sample(run: str, prompt: str, length: int, temperature: float, seed: int | None, step: int | None) -> None:
    with logging_to("warning"):
        text = sampling.sample(RunDir(run), prompt, length, temperature, seed, step)
    print("".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text))  # no terminal escapes


def export(run: str, out: str, merge: bool, dtype: str | None, step: int | None) -> None:
    with logging_to("warning"):
        written = write_folder(RunDir(run), Path(out), merge, step, dtype)
    print(f"wrote {written} to {out}")
