"""Runs a page's commands in order, in a folder that has the files that the pages mention.

A command runs as it is written, but scaled down to this machine: a few steps of a small batch, on loopback, with CPUs
in place of GPUs and two ranks at most. Models from the Hugging Face hub are tiny stand-ins under the real names.
"""

import gzip
import itertools
import json
import re
import shutil
import string
import tomllib
import urllib.request

import pyarrow
import pyarrow.parquet
import torch
import transformers

from swarm.recipes.text.data.corpora import built_in_text
from swarm.task import load_task
from tests import hf
from tests.harness import FOREVER, PATIENCE_S, Fleet, metrics, until
from tests.manual import pages
from tests.processes import MEETING, ROOT, TINY_GPT

NOT_RUN = {
    "pip install": "`make installs` does",
    "hf upload": "it needs an account",
    "sbatch": "it needs Slurm",
    "torchrun --nnodes": "it needs other nodes; tests/parallel has two on one machine",
}
_SMALLER = {"0.0.0.0:7000": "127.0.0.1:0", "cuda:0,cuda:1": "cpu,cpu"}
_WANDB = """
from contextlib import contextmanager
from types import SimpleNamespace

@contextmanager
def init(project):
    rows = []
    yield SimpleNamespace(define_metric=lambda name, step_metric: None, log=rows.append)
    assert {name for row in rows for name in row} == {"step", "loss", "lr", "validation_loss"}
"""  # a stand-in, since the real one needs an account


def value(words, flag, default=None):
    return words[words.index(flag) + 1] if flag in words else default


def without(words, *flags):
    return [word for before, word in itertools.pairwise(["", *words]) if not {before, word} & {*flags}]


def role(words):
    if words[0] == "swarm":
        return words[1]
    return value(words, "-m", "").removeprefix("swarm.") or words[0]


class Reader:
    def __init__(self, shell):
        self._shell, self._folder = shell, shell.folder
        self._steps = itertools.count(2)  # more each time, so that a resume has something to do
        self._behind = []
        _furnish(self._folder)

    def follow(self, page):
        shared = pages.files("docs/own-model.md") | pages.files("docs/own-loop.md")
        for name, body in (shared | pages.files(page)).items():
            (self._folder / name).write_text(body, encoding="utf-8")
        todo = [words for words in pages.commands(page) if not " ".join(words).startswith(tuple(NOT_RUN))]
        assert todo
        while todo:
            self._do(todo.pop(0), todo)
        for process in self._behind:
            process.ends()

    def _do(self, words, later):
        if words[0] == "make":
            assert re.search(rf"^{words[1]}:", (ROOT / "Makefile").read_text(), re.MULTILINE)
        elif role(words).startswith("benchmarks."):
            told = self._start([*words, "--help"]).ends()
            assert all(word in told for word in words if word.startswith("--"))
        elif "--own-loop" in words:
            self._join(words, later)
        elif role(words) in ("train", "coordinator"):
            self._train(words, later)
        elif role(words) == "worker":
            self._work(words)
        elif role(words) in ("dashboard", "tensorboard"):
            self._visit(words)
        elif words[-1] == "watch.py":
            self._watch(words)
        elif words[-1] == "sharded.py":
            self._serve(self._start(words), "runs/b", "my_task.py:task")
        else:
            self._start(words).ends()

    def _train(self, words, later):
        settings = tomllib.loads((self._folder / file).read_text()) if (file := value(words, "--config")) else {}
        run_dir = value(words, "--run-dir", settings.get("run-dir", "runs/default"))
        if "--dry-run" in words:
            if "--context" in words:  # a dry run takes real passes: for a full-size GPT, over a minute in all
                words = [*without(words, "--context"), "--context", 128]
            words += ["--micro-batch", "1"] * (role(words) == "train")
            assert "slowest link" in self._start(words).ends()
        elif ["swarm", "stop", run_dir] in later:
            self._behind.append(self._start(words))
            until(lambda: self._behind[-1].poll() is not None or metrics(self._folder / run_dir))
        else:
            joiners = list(itertools.takewhile(lambda each: role(each) == "worker", later))
            del later[: len(joiners)]
            self._train_briefly(words, run_dir, joiners)

    def _train_briefly(self, words, run_dir, joiners):
        """The run waits for the workers that the page starts next. If there are none, one is started for it."""
        steps, workers = next(self._steps), 2 * (role(words) == "train") + len(joiners)
        brief = [
            *without(words, "--steps", "--epochs", "--decay-steps"),
            "--steps",
            steps,
            "--min-workers",
            max(1, workers),
        ]
        process = self._start([*brief, "--batch-size", value(words, "--batch-size", 4)])
        if not workers:
            self._serve(process, run_dir, None)
        if joiners:
            process.says("listening on")
            shutil.copy(self._folder / run_dir / "join.txt", self._folder)
        for each in [process, *map(self._start, joiners)]:
            each.ends()
        status = json.loads((self._folder / run_dir / "status.json").read_text())
        assert (status["state"], status["step"], len(status["workers"])) == ("finished", steps, max(1, workers))

    def _join(self, words, later):
        """The scripts that the page starts next are the workers. If there are none, the guide's own script is."""
        scripts = list(itertools.takewhile(lambda each: each[0] in ("python", "torchrun"), later))
        del later[: len(scripts)]
        scripts, run_dir = scripts or [["python", "loop.py"]], self._folder / value(words, "--run-dir", "runs/default")
        coordinator = self._start([*without(words, "--steps"), "--steps", 20, "--min-workers", len(scripts)])
        coordinator.says("listening on")
        shutil.copy(run_dir / "join.txt", self._folder)
        for each in [*map(self._start, scripts), coordinator]:
            each.ends()
        assert json.loads((run_dir / "summary.json").read_text())["state"] == "finished"

    def _serve(self, coordinator, run_dir, task):
        coordinator.says("listening on")
        self._start(["swarm", "worker", f"{run_dir}/join.txt", *(["--task", task] if task else [])]).ends()
        coordinator.ends()

    def _work(self, words):
        with Fleet(self._folder / f"hosted-{next(self._steps)}") as fleet:
            fleet.start(None, steps=8, **TINY_GPT)
            shutil.copy(fleet.run_dir / "join.txt", self._folder)
            self._start(words).ends()
            assert fleet.finish().step == 8

    def _watch(self, words):
        with Fleet(self._folder / "watched") as fleet:
            coordinator = fleet.start(task := load_task(f"{self._folder / 'my_task.py'}:task"), steps=FOREVER)
            shutil.copy(fleet.run_dir / "join.txt", self._folder)
            follower = self._start(words)
            follower.says("\n")
            fleet.add(task)
            fleet.wait_for_step(1)
            last = coordinator.stop().version
            assert follower.ends().splitlines()[-1].startswith(f"{last} ")

    def _visit(self, words):
        server = self._start([*words, *["--port", "0"] * (words[0] == "tensorboard")])
        server.says("http://")
        address = until(lambda: re.search(r"http://(?:localhost|127\.0\.0\.1):(\d+)/", server.output))
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(address[0], timeout=PATIENCE_S) as answer:
            assert b"<!doctype html" in answer.read().lower()
        server.terminate()
        server.wait(PATIENCE_S)

    def _start(self, words):
        program, *arguments = [_SMALLER.get(word, word) for word in words if word != "&"]
        if program == "torchrun":
            arguments = [*MEETING, "--nproc-per-node=2", *without(arguments, "--nproc-per-node")]
        module = {"swarm": "swarm", "torchrun": "torch.distributed.run", "tensorboard": "tensorboard.main"}
        arguments = arguments if program == "python" else ["-m", module[program], *arguments]
        return self._shell.python(*arguments, HF_HUB_CACHE=str(self._folder / "hub"), PYTHONUNBUFFERED="1")


def _furnish(folder):
    text = built_in_text()[:40_000]
    for name in ("my.txt", "notes.txt", "corpus/a.txt"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    (folder / "wandb.py").write_text(_WANDB)
    (folder / "more/a").mkdir(parents=True)
    (folder / "more/a/b.jsonl.gz").write_bytes(gzip.compress(json.dumps({"text": text[:999]}).encode()))
    pyarrow.parquet.write_table(pyarrow.table({"text": [text[:999]]}), folder / "held-out.parquet")
    shutil.copy(shutil.copytree(ROOT / "examples", folder / "examples") / "conversations.jsonl", folder / "chats.jsonl")
    hf.llama(_on_the_hub(folder, "HuggingFaceTB/SmolLM2-135M-Instruct"), max_position_embeddings=512)
    hf.model(_on_the_hub(folder, "openai-community/gpt2"), "gpt2")
    large = _on_the_hub(folder, "meta-llama/Llama-3.1-8B-Instruct")
    hf.llama(large, dtype=torch.bfloat16, shard="30KB", max_position_embeddings=2048)
    distilbert_on_the_hub(folder)


def distilbert_on_the_hub(folder):
    """A tiny stand-in. Returns the folder of its files."""
    path = _on_the_hub(folder, "distilbert/distilbert-base-uncased")
    letters = string.ascii_lowercase + string.digits + string.punctuation
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{letter}" for letter in letters)]
    config = transformers.DistilBertConfig(vocab_size=400, dim=32, hidden_dim=32, n_layers=1, n_heads=2)
    torch.manual_seed(1)
    transformers.DistilBertModel(config).save_pretrained(path)
    transformers.DistilBertTokenizer({word: index for index, word in enumerate(words)}).save_pretrained(path)
    return path


def _on_the_hub(folder, name):
    """The folder in which the hub's cache keeps this model's files."""
    model, revision = folder / "hub" / f"models--{name.replace('/', '--')}", "0" * 40
    (model / "refs").mkdir(parents=True)
    (model / "refs/main").write_text(revision)
    return model / "snapshots" / revision
