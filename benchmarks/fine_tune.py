"""Fine-tuning pretrained models on two workers with the default exchange, beside one process; and their exports."""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks import harness
from benchmarks.harness import Row, Run
from benchmarks.peers import Peer
from swarm.recipes.text.export import export_run
from swarm.recipes.text.trained import load_text_model
from swarm.storage.run_dir import RunDir

COMMON = {"steps": 200, "batch_size": 4, "validation_fraction": 0.015}
JOBS: dict[str, dict[str, Any]] = {
    "full": {"model": "hf:distilbert/distilgpt2", "context": 48},
    "lora": {"model": "hf:HuggingFaceTB/SmolLM2-135M-Instruct", "lora_rank": 8, "context": 96},
}
_SPEECH = 80  # characters at most


def conversations(play: Path, folder: Path) -> Path:
    """Each short speech is a question, and the next one its answer."""
    speeches = play.read_text(encoding="utf-8").split("\n\n")
    pairs = [pair for pair in zip(speeches[::2], speeches[1::2], strict=False) if max(map(len, pair)) <= _SPEECH]
    with (file := folder / "conversations.jsonl").open("w") as out:
        for pair in pairs:
            turns = zip(("system", "user", "assistant"), ("Go on.", *pair), strict=True)
            print(json.dumps({"messages": [{"role": role, "content": text} for role, text in turns]}), file=out)
    return file


def alone(settings: dict[str, Any]) -> tuple[float, float]:
    """The validation loss before and after plain AdamW, in one process, on the same batches."""
    peer = Peer(settings | {"mode": "gradient"})
    before = peer.validation_loss()
    for _ in peer.steps():
        pass
    return before, peer.validation_loss()


@torch.no_grad()
def export_error(run: RunDir, folder: Path, merge: bool) -> float:
    export_run(run, folder, merge)
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(
        "Now is the winter of our", return_tensors="pt"
    ).input_ids
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return float((theirs(tokens).logits - load_text_model(run, None).module(tokens).logits).abs().max())


def compare(name: str, settings: dict[str, Any], folder: Path) -> Row:
    with Run(None, min_workers=2, **settings) as run:
        for _ in range(2):
            run.add()
        summary = run.coordinator.wait()
        print(summary, file=sys.stderr, flush=True)
        merges = (False, True) if "lora_rank" in settings else (False,)
        errors = [export_error(run.coordinator._server.run, folder / f"{name}-{each}", each) for each in merges]
    before, after = alone(settings)
    return {
        "job": name,
        "before": round(before, 4),
        "one process": round(after, 4),
        "swarm": round(summary.validation_loss, 4),
        "of its gain, %": round(100 * (before - summary.validation_loss) / (before - after)),
        "times fewer bytes": round(summary.bytes_saved_ratio),
        "exported logits differ by": f"{max(errors):.0e}",
    }


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the path of tinyshakespeare.txt")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--whitening", type=float, default=0.0, metavar="X", help="as --outer-whitening")
    options, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        for name in options.jobs:
            data = {"data": options.data}
            if name == "lora":
                data = {"data": conversations(options.data, Path(folder)), "validation_fraction": 0.1}
            rows.append(
                compare(name, COMMON | JOBS[name] | data | {"outer_whitening": options.whitening}, Path(folder))
            )
    harness.report(rows, options.json)


if __name__ == "__main__":
    main()
