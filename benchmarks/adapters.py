"""--adapters-only: a 1B model's memory, disk and traffic beside the dry run's figures, and QLoRA beside peft's."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

import swarm
from benchmarks import harness
from benchmarks.harness import Row, Run
from swarm import packages
from swarm.options import flag
from swarm.recipes.factory import build_job
from swarm.recipes.order import sample_indices

LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True}
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "tie_word_embeddings": False}
LLAMA = {"model_type": "llama", "vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
LLAMA |= {"max_position_embeddings": 8192, "dtype": "bfloat16"}
SHORT = {"context": 64, "batch_size": 2, "steps": 6, "local_steps": 2, "validation_fraction": 0.0002}
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = {"model": f"hf:{CHAT_MODEL}", "lora_rank": 8, "context": 96, "steps": 200, "batch_size": 4}
_UNITS = {"kB": 1e-6, "MB": 1e-3, "GB": 1.0}


def make_up_model(folder: Path) -> None:
    transformers = packages.require("transformers", "this benchmark")
    config = transformers.AutoConfig.for_model(**LLAMA | LLAMA_1B)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder, max_shard_size="1GB")


def command(*arguments: object, **settings: object) -> list[str]:
    flags = [flag(name) if value is True else f"{flag(name)}={value}" for name, value in settings.items()]
    return [sys.executable, "-m", "swarm", *map(str, arguments), *flags]


def peak_gb(process: subprocess.Popen[bytes]) -> float:
    """Waits for the process. The peak is of its resident memory, with the pages of any files that it has mapped."""
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{process.args} failed")
    return round(usage.ru_maxrss * 1024 / 1e9, 3)


def told_gb(output: str, label: str) -> float:
    number, unit = re.search(rf"^{label} +\D*([\d.]+) (\w+)", output, re.MULTILINE).groups()  # type: ignore[union-attr]
    return round(float(number) * _UNITS[unit], 3)


def memory(data: Path, folder: Path, rank: int, options: dict[str, object]) -> list[Row]:
    harness.start(make_up_model, folder / "base").join()
    run = folder / "run"
    settings = SHORT | {"model": f"hf:{folder / 'base'}", "lora_rank": rank, "adapters_only": True, "run_dir": run}
    settings |= {"data": data, "tokenizer": "byte"}
    options = options | {"device": "cpu", "threads": 1}
    told = subprocess.check_output(command("train", dry_run=True, workers=1, **settings, **options), text=True)
    print(told, file=sys.stderr)
    coordinator = subprocess.Popen(command("coordinator", **settings), stdout=sys.stderr)
    worker = subprocess.Popen(command("worker", run / "join.txt", **options))
    try:
        measured = {"worker memory": peak_gb(worker), "coordinator memory": peak_gb(coordinator)}
    finally:
        worker.kill()
        coordinator.kill()
    measured["disk"] = round(sum(file.stat().st_size for file in run.rglob("*")) / 1e9, 3)
    summary = json.loads((run / "summary.json").read_text())
    merging = subprocess.Popen(command("export", run, folder / "merged", merge=True, dtype="bf16"), stdout=sys.stderr)
    rows: list[Row] = [
        {"GB": name, "measured": each, "dry run": told_gb(told, name)} for name, each in measured.items()
    ]
    traffic = {name: summary[name] for name in ("version", "bytes_up", "bytes_down", "snapshot_bytes")}
    return [*rows, {"GB": "export --merge memory", "measured": peak_gb(merging), "dry run": "-"}, traffic]


def dry_run(data: Path, folder: Path) -> list[Row]:
    """Of an 8B model's config.json alone, in 2 GB of address space."""
    (folder / "8b").mkdir()
    (folder / "8b" / "config.json").write_text(json.dumps(LLAMA | LLAMA_8B))
    settings = {"model": f"hf:{folder / '8b'}", "lora_rank": 16, "adapters_only": True, "context": 2048, "data": data}
    capped = ["sh", "-c", f'ulimit -v {2 * 10**9 // 1024} && exec "$@"', "sh"]
    began_at = time.monotonic()
    process = subprocess.Popen(
        [*capped, *command("train", dry_run=True, run_dir=folder / "none", **settings)], stdout=2
    )
    return [{"8B dry run, GB": peak_gb(process), "seconds": round(time.monotonic() - began_at, 1)}]


def with_peft(adapter: Path | None = None) -> Any:
    """QLoRA as peft's guide sets it up, without swarm. It computes in fp32, as swarm's workers do on a CPU."""
    transformers, peft = (packages.require(name, "this benchmark") for name in ("transformers", "peft"))
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(CHAT_MODEL, quantization_config=nf4, dtype=torch.float32)
    model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    if adapter:
        return peft.PeftModel.from_pretrained(model, adapter).train()
    rank = CHAT["lora_rank"]
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(model, config).train()


@torch.no_grad()
def validation_loss(task: swarm.Task, model: Any) -> float:
    """In training mode, which has no dropout here: in eval mode, bitsandbytes repacks a CPU's weights for good."""
    samples = [task.validation[index] for index in range(len(task.validation))]
    results = [task.loss(model, task.collate(samples[start : start + 8])) for start in range(0, len(samples), 8)]
    return sum(float(loss) * count for loss, count in results) / sum(count for _, count in results)


def train_alone(task: swarm.Task, model: Any, lr: float) -> None:
    """With swarm's batches and schedule, and AdamW as its gradient mode has it."""
    transformers, steps, size = packages.require("transformers", ""), CHAT["steps"], CHAT["batch_size"]
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr, betas=(0.9, 0.99), weight_decay=0.1)
    schedule = transformers.get_scheduler("cosine_with_min_lr", optimizer, steps // 10, steps, {"min_lr_rate": 0.1})
    for step in range(steps):
        indices = sample_indices(((step * size, (step + 1) * size),), len(task.data), seed=0)
        task.loss(model, task.collate([task.data[index] for index in indices]))[0].backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


def on_two_workers(out: Path, **settings: Any) -> swarm.Summary:
    from swarm.recipes.text.export import export_run

    with Run(None, min_workers=2, adapters_only=True, **settings) as run:
        for _ in range(2):
            run.add(quantize="nf4")
        print(summary := run.coordinator.wait(), file=sys.stderr, flush=True)
        export_run(run.coordinator._server.run, out)
    return summary


def qlora(data: Path, folder: Path) -> list[Row]:
    packages.require("transformers", "this benchmark")  # first, so that nothing fetches kernels from the hub
    from benchmarks.fine_tune import conversations

    chats = {"data": conversations(data, folder), "validation_fraction": 0.1}
    first = on_two_workers(folder / "first", **CHAT, **chats)
    more = {"context": CHAT["context"], "batch_size": CHAT["batch_size"], "steps": 60, "local_steps": 3, "seed": 1}
    second = on_two_workers(folder / "second", init_from=folder / "first", **more, **chats)
    task = build_job(None, swarm.Config(**CHAT, **chats)).task
    torch.manual_seed(0)
    before = validation_loss(task, model := with_peft())
    train_alone(task, model, lr=3e-4)
    after, exported = validation_loss(task, model), validation_loss(task, with_peft(folder / "first"))
    row = {"before": before, "peft alone": after, "swarm, on its workers": first.validation_loss}
    row |= {"its export, in peft": exported, "60 more steps from the export": second.validation_loss}
    gain = {"of peft's gain, %": round(100 * (before - exported) / (before - after), 1)}
    return [{name: round(value, 4) for name, value in row.items()} | gain]


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the path of tinyshakespeare.txt")
    parser.add_argument("--jobs", nargs="+", choices=(jobs := ("memory", "dry-run", "qlora")), default=jobs)
    parser.add_argument("--lora-rank", type=int, default=16, help="of the 1B model")
    parser.add_argument("--quantize", choices=("none", "nf4", "int8"), default="nf4", help="of the 1B model")
    parser.add_argument("--recompute", action="store_true", help="with --recompute block --head-chunks 8")
    options, rows = parser.parse_args(), []
    worker = {"quantize": options.quantize} | ({"recompute": "block", "head_chunks": 8} if options.recompute else {})
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        rows += memory(options.data, folder, options.lora_rank, worker) if "memory" in options.jobs else []
        rows += dry_run(options.data, folder) if "dry-run" in options.jobs else []
        rows += qlora(options.data, folder) if "qlora" in options.jobs else []
    harness.report(rows, options.json)


if __name__ == "__main__":
    main()
