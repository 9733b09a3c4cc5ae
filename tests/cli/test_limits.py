"""Past a limit, a command ends with one plain message, in far less memory than its input asks for."""

import gzip
import json
import re

import pytest

from tests import hf
from tests.cli.capped import on_linux, run_capped

pytestmark = on_linux

GIB = 2**30
LLAMA_8B = "--model llama --layers 32 --heads 32 --kv-heads 8 --width 4096 --ffn-width 14336"
DIGITS = "9" * 5000
TOO_DEEP = "is nested more than 200 levels deep, which is the limit: flatten it"
LONG_ROW = "the row has more than 268,435,456 characters, which is the limit: split it"


def nested(levels):
    return "[" * levels + "]" * levels


def gzipped(start, filling, end, size=GIB):
    """A gzip file of about a megabyte, made quickly by concatenating copies of one gzip member."""
    piece = gzip.compress(filling * (2**22 // len(filling)))
    return gzip.compress(start) + piece * (size // 2**22) + gzip.compress(end)


def check_refusals(shell, messages, cap_bytes=GIB, more=()):
    """`messages` has a pattern for each command's flags. Returns the outcomes of the commands in `more`."""
    commands = [f"train --run-dir run-{number} {flags}".split() for number, flags in enumerate([*messages, *more])]
    outcomes = run_capped(shell, cap_bytes, commands)
    for (flags, message), (status, output) in zip(messages.items(), outcomes, strict=False):
        assert status == 2 and re.search(f"^error: .*{message}.*\n$", output, re.MULTILINE), (flags[:80], output)
        assert len(output) < 2000, flags[:80]
    assert not list(shell.folder.glob("run-*/run.json"))  # so no later start inherits a refused setting
    return outcomes[len(messages) :]


@pytest.mark.long
def test_settings_and_files(shell):
    files = {
        "deep.jsonl": '{"text": "a"}\n{"text": ' + nested(100_000) + "}",
        "parsable.jsonl": '{"text": "a"}\n{"text": ' + nested(600) + "}",
        "deep.json": '[\n{"text": "a"},\n' + nested(100_000) + "]",
        "deep.csv": f"id,messages\n1,{nested(100_000)}\n",
        "parsable.csv": f"id,messages\n1,{nested(900)}\n",
        "arrays.toml": f"data = {nested(100_000)}",
        "parsable.toml": f"run_dir = {nested(300)}",
        "keys.toml": "a." * 100_000 + "a = 1",
        "inline.toml": "a = {" + "a." * 1_000_000 + "a = 1}",
        "digits.toml": f"steps = {DIGITS}",
        "hex.toml": f"steps = 0x{DIGITS}",
        "width.toml": "width = 1_000_000",
        "nan.toml": "epochs = nan",
        "saved/dataset_dict.json": '{"a": ' + nested(100_000) + "}",
        "huge.py": "import swarm, torch; task = swarm.Task(lambda: torch.nn.Linear(10**5, 10**5), [0], print)",
        "deep/config.json": '{"a": ' + nested(600) + "}",
    }
    for name, text in files.items():
        (shell.folder / name).parent.mkdir(exist_ok=True)
        (shell.folder / name).write_text(text)
    (shell.folder / "line.jsonl.gz").write_bytes(gzipped(b'{"text": "a"}\n{"text": "', b"a", b'"}\n'))
    (shell.folder / "line.csv.gz").write_bytes(gzipped(b"id,text\n1,", b"a", b"\n"))
    (shell.folder / "large.toml").write_bytes(gzipped(b"#", b"a", b"\n"))
    parameters = r"--width 1000000 .* would have 48,000,\d+,000,000 parameters, and the limit is 10,000,000,000,000"
    round_size = r"a round of 100,000,000 samples \(--batch-size 10000000 times 10 steps\) needs at least .*smaller"
    too_long = r"makes a run of more than 9.2e\+18 samples, which is the limit: give a shorter length"
    messages = {
        "--width 1000000": parameters,
        "--width 1000000 --dry-run": parameters,
        "--config width.toml": parameters,
        f"--model llama --ffn-width {2**50} --dry-run": f"--ffn-width {2**50}.* and the limit is 10,000,000,000,000",
        f"--model llama --head-size {2**40}": f"--head-size {2**40}.* and the limit is 10,000,000,000,000",
        LLAMA_8B: r"training 6,9[\d,]+ parameters .* with 2 workers here needs at least .* GB: choose a smaller model",
        "--layers 1000000000": "--layers cannot be 1000000000: the limit is 10,000",
        "--context 1000000000": "one sample takes 1000000001: give more text or a smaller --context",
        "--batch-size 10000000": round_size,
        "--batch-size 10000000 --dry-run": round_size,
        "--batch-size 100000000 --task tests.tasks:regression": "a round of 1,000,000,000 samples .* needs at least",
        "--steps 1000000000 --local-steps 100000000": "a round of 3,200,000,000 samples .* or fewer --local-steps",
        "--epochs 1e30": rf"--epochs 1e\+30 {too_long}",
        "--epochs 1e308 --dry-run": too_long,
        f"--steps {2**50} --batch-size 10000": f"--steps {2**50} with --batch-size 10000 {too_long}",
        "--workers 5000": "--workers 5000 is past the limit of 1,024 processes on one machine: give about one",
        "--workers 600 --device cpu,cpu": "--workers 600 with 2 ranks each is past the limit of 1,024 processes",
        f"--workers {10**400} --dry-run": "--workers cannot be 1000.*: expected int <=",
        "--threads 1000000": "--threads cannot be 1000000: the limit is 4,096",
        "--optimizer sgd --lr 1e300": r"--lr cannot be 1e\+300: the limit is 1e\+30",
        f"--local-steps {DIGITS}": "--local-steps cannot be '999.*a whole number above 0, or auto",
        f"--data a:{DIGITS} b": "the weight of a has 5,000 digits",
        "--config nan.toml": "--epochs cannot be nan",
        "--config digits.toml": "digits.toml is not valid TOML",
        "--config hex.toml": "--steps cannot be a number of thousands of digits",
        "--config large.toml": "large.toml has more than 67,108,864 characters, which is the limit",
        **{f"--config {name}.toml": f"{name}.toml {TOO_DEEP}" for name in ("arrays", "parsable", "keys", "inline")},
        "--data deep.jsonl": f"deep.jsonl, line 2: .* {TOO_DEEP}",
        "--data parsable.jsonl": f"parsable.jsonl, line 2: 'text' {TOO_DEEP}",
        "--data deep.json": f"deep.json, line 3: .* {TOO_DEEP}",
        "--data deep.csv": f"deep.csv, line 2: the JSON of the messages {TOO_DEEP}",
        "--data parsable.csv": f"parsable.csv, line 2: the JSON of the messages {TOO_DEEP}",
        "--data saved": f"dataset_dict.json {TOO_DEEP}",
        "--model llama --init-from deep": f"the config.json of .*deep {TOO_DEEP}",
        "--data line.jsonl.gz": f"line.jsonl.gz, line 2: {LONG_ROW}",
        "--data line.csv.gz": f"line.csv.gz, line 2: {LONG_ROW}",
    }
    more = [f"{LLAMA_8B} --tokenizer byte --dry-run", "--task huge.py:task"]
    (status, output), own_model = check_refusals(shell, messages, more=more)
    assert own_model.status == 1 and own_model.output.startswith("error: this machine ran out of memory"), own_model
    assert status == 0 and "6,980,636,672 trained" in output and "about 140 GB" in output, output
    assert "the figures come from its shape" in output and "not measured" in output


FIRST_ROWS = "its first rows, .* have more than 1,073,741,824 characters"
FILLING = {  # the arguments of `gzipped`, how often its result is repeated, and the message
    "array.json.gz": ((b'[{"text": "a"}, {"text": "', b"a", b'"}]'), 1, f"row 2: {LONG_ROW}"),
    "quote.csv.gz": ((b'id,text\n1,"', b"a" * 1023 + b"\n", b""), 1, f"line 2: {LONG_ROW}.*close its quote"),
    "cells.csv.gz": ((b"id,text\n", b'"' + b"a" * 1020 + b'\n",', b""), 1, f"line 2: {LONG_ROW}"),
    "rows.jsonl.gz": ((b'{"text": "', b"a", b'"}\n', GIB // 16), 100, FIRST_ROWS),
    "rows.csv.gz": ((b"1,", b"a", b"\n", GIB // 16), 100, FIRST_ROWS),
    "lists.jsonl.gz": ((b'{"text": [', b"[],", b"[]]}\n", GIB // 5), 1, "too large for this machine's memory"),
    "chat.jsonl.gz": ((b'{"prompt": "a", "completion": "', b"a", b'"}\n', GIB // 8), 1, "the limit is 67,108,864"),
}


@pytest.mark.long
@pytest.mark.parametrize("name", FILLING)
def test_other_ways_to_fill_memory_from_a_small_file(shell, name):
    parts, times, message = FILLING[name]
    (shell.folder / name).write_bytes(gzipped(*parts) * times)
    check_refusals(shell, {f"--data {name}": f"{name}.*{message}"}, 2 * GIB)


@pytest.mark.long
def test_an_array_and_a_text_on_one_line_may_be_longer_than_a_row(shell):
    row = json.dumps({"text": "a" * 1000, "unread": "b" * (2**16 - 1028)}).encode() + b", "
    assert len(row) == 2**16
    (shell.folder / "array.json.gz").write_bytes(gzipped(b"[", row, b'{"text": "end"}]'))
    (shell.folder / "text.txt.gz").write_bytes(gzipped(b"", b"a", b"", 5 * 2**26))
    flags = "--tokenizer byte --layers 1 --width 8 --dry-run"
    array, text = check_refusals(shell, {}, more=[f"--data array.json.gz {flags}", f"--data text.txt.gz {flags}"])
    assert array.status == 0 and f"{2**14 * 1001 + 4:,} tokens" in array.output, array.output
    assert text.status == 0 and f"{5 * 2**26:,} tokens" in text.output, text.output


@pytest.mark.long
def test_the_configs_of_hugging_face_models(shell):
    real = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
    real |= {"num_attention_heads": 32, "num_key_value_heads": 8, "model_type": "llama", "dtype": "bfloat16"}
    for name, changes in {
        "real": {},
        "layers": {"model_type": "qwen3", "num_hidden_layers": 10**10},
        "vocabulary": {"vocab_size": 10**12},
        "overflow": {"vocab_size": 10**18},
        "deep": {"extra": json.loads(nested(300))},
        "large": {},
        "generation": {},
    }.items():
        hf.tokenizer(shell.folder / name)
        (shell.folder / name / "config.json").write_text(json.dumps(real | changes))
    (shell.folder / "generation" / "generation_config.json").write_text('{"a": ' + nested(300) + "}")
    with (shell.folder / "large" / "config.json").open("ab") as file:
        file.truncate(4 * GIB)
    messages = {
        "--model hf:real": r"training 8,030,261,248 parameters \(--model hf:.*real\) .* needs at least",
        "--model hf:real --lora-rank 10000000": "--lora-rank cannot be 10000000: the limit is 1,000,000",
        "--model hf:layers": "has num_hidden_layers 10000000000, and the limit is 10,000",
        "--model llama --init-from layers": "Expected int <= 10000 - at num_hidden_layers",
        "--model hf:vocabulary --dry-run": "parameters, and the limit is 10,000,000,000,000",
        "--model llama --init-from vocabulary --dry-run": "a vocabulary of 1,000,000,000,000.* and the limit is",
        "--model hf:overflow": "cannot build the model that its config.json describes",
        "--model hf:deep": TOO_DEEP,
        "--model hf:generation": f"generation_config.json of generation {TOO_DEEP}",
        "--model hf:large": "config.json has more than 67,108,864 characters",
        "--model llama --init-from large": "config.json has more than 67,108,864 characters",
    }
    more = ["--model hf:real --lora-rank 16 --dry-run", "--model llama --init-from real --dry-run"]
    lora, imported = check_refusals(shell, messages, 2 * GIB, more)
    assert lora.status == 0 and "41,943,040 trained, 8,030,261,248 frozen" in lora.output, lora.output
    assert "16.1 GB in each worker's cache" in lora.output
    assert imported.status == 0 and "8,030,261,248 trained" in imported.output, imported.output
