"""Fine-tunes DistilBERT to classify texts. From the top of the clone, with the hf extra installed:

    swarm train --config examples/distilbert.toml
    swarm export runs/distilbert my-classifier

To use your own texts, set TEXTS_CSV, for both commands, to a CSV file with the columns `text` and `label`. Without it,
the model learns which package of Python's standard library a docstring comes from.
"""

import ast
import csv
import io
import os
import random
import sysconfig
import unicodedata
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import swarm

MODEL = "distilbert/distilbert-base-uncased"
CSV_FILE = os.environ.get("TEXTS_CSV")
MAX_TOKENS = 512 if CSV_FILE else 24  # longer texts are cut. The model takes 512, and fewer are faster
VALIDATION_SHARE = 0.15


def read_csv(path: str) -> list[tuple[str, str]]:
    """A UTF-8 file whose first row names the columns. Commas, semicolons or tabs separate them."""
    try:
        content = unicodedata.normalize("NFC", Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise swarm.UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise swarm.UsageError(f"{path} is not UTF-8 text: save it as CSV UTF-8") from None
    delimiter = max(",;\t", key=content.lstrip().partition("\n")[0].count)
    reader = csv.reader(io.StringIO(content), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        table = [(reader.line_num, [cell.strip() for cell in row]) for row in reader if "".join(row).strip()]
    except csv.Error as error:
        raise swarm.UsageError(f"line {reader.line_num} of {path}: {error}. Check the quotes up to there") from None
    header = table[0][1] if table else []
    columns = [name.lower() for name in header]
    if columns.count("text") != 1 or columns.count("label") != 1:
        raise swarm.UsageError(f"the first row of {path} must name the columns text and label, once each: {header}")
    found, spellings = [], {}
    for line, cells in table:
        if cells == header:  # files that were joined have it several times
            continue
        if any(cells[len(columns) :]):
            raise swarm.UsageError(f"line {line} of {path} has too many cells: quote a text that has {delimiter!r}")
        row = dict(zip(columns, cells, strict=False))
        if not ((text := row.get("text")) and (label := row.get("label"))):
            raise swarm.UsageError(f"line {line} of {path} has no text or no label: fill it in, or remove it")
        first = spellings.setdefault(unicodedata.normalize("NFKC", label).casefold().rstrip("."), label)
        if label != first:
            raise swarm.UsageError(f"line {line} of {path} has the label {label!r}, after {first!r}: use one spelling")
        found.append((text, label))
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


rows = sorted(set(read_csv(CSV_FILE) if CSV_FILE else docstrings()))  # a repeated row would be in both splits
random.Random(0).shuffle(rows)
labels = sorted({label for _, label in rows})
if len(labels) < 2:
    raise swarm.UsageError(f"a classifier needs at least two labels, and {CSV_FILE} has {labels}")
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
