"""Fine-tunes DistilBERT to classify texts. From the top of the clone, with the hf extra installed:

    swarm train --config examples/distilbert.toml
    swarm export runs/distilbert my-classifier

To use your own texts, set TEXTS_CSV, for both commands, to a CSV file with the columns `text` and `label`. Without it,
the model learns which package of Python's standard library a docstring comes from.
"""

import ast
import csv
import os
import random
import sysconfig
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import swarm

MODEL = "distilbert/distilbert-base-uncased"
MAX_TOKENS = 24  # enough for a docstring's first line; raise it for longer texts, up to 512
VALIDATION_SHARE = 0.15


def read_csv(path: str) -> list[tuple[str, str]]:
    with open(path, newline="", encoding="utf-8-sig") as file:
        rows = csv.DictReader(file)
        if not {"text", "label"} <= set(rows.fieldnames or ()):
            raise swarm.UsageError(f"{path} needs the columns text and label; it has {rows.fieldnames}")
        found = [(row["text"], row["label"]) for row in rows]
    if gaps := [number for number, row in enumerate(found, 1) if not all(row)]:
        raise swarm.UsageError(f"row {gaps[0]} of {path} has no text or no label: fill it in, or remove it")
    return found


def docstrings() -> list[tuple[str, str]]:
    """The first line of each docstring in four packages. They differ between versions of Python."""
    found = []
    for package in ("asyncio", "email", "importlib", "logging"):
        for file in sorted(Path(sysconfig.get_path("stdlib"), package).glob("*.py")):
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.FunctionDef | ast.ClassDef) and (text := ast.get_docstring(node)):
                    found.append((text.splitlines()[0], package))
    return found


path = os.environ.get("TEXTS_CSV")
rows = sorted(set(read_csv(path) if path else docstrings()))  # a repeated row would be in both splits
random.Random(0).shuffle(rows)
labels = sorted({label for _, label in rows})
if len(labels) < 2:
    raise swarm.UsageError(f"a classifier needs at least two labels, and {path} has {labels}")
held_out = max(1, round(VALIDATION_SHARE * len(rows)))
tokenizer = AutoTokenizer.from_pretrained(MODEL)


def model() -> torch.nn.Module:
    ids = {label: index for index, label in enumerate(labels)}
    classifier = AutoModelForSequenceClassification.from_pretrained(
        MODEL, id2label=dict(enumerate(labels)), label2id=ids
    )
    classifier.get_input_embeddings().requires_grad_(False)  # a third of the weights, and little data improves them
    return classifier


def collate(samples: list[tuple[str, str]]) -> dict[str, torch.Tensor]:
    """`swarm export` saves the tokenizer that this function uses."""
    texts, names = zip(*samples, strict=True)
    batch = tokenizer(list(texts), padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt")
    targets = torch.tensor([labels.index(name) for name in names])
    return {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"], "labels": targets}


def loss(model: torch.nn.Module, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    return model(**batch).loss


def metrics(model: torch.nn.Module, batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {"accuracy": (model(**batch).logits.argmax(-1) == batch["labels"]).float().mean()}


task = swarm.Task(
    model=model, data=rows[held_out:], validation=rows[:held_out], collate=collate, loss=loss, metrics=metrics
)
