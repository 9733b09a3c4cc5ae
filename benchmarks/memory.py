"""Peak memory and tokens/s of a worker under each of its options, beside transformers with AdamW.

Each row is a process of its own, which trains a Llama of SmolLM2-135M's shape on random tokens. swarm's is a real
worker's trainer in delta mode, with its replica; after the timed steps it also goes through an exchange.
"""

import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch

import swarm
from benchmarks import harness
from swarm import packages
from swarm.bus.messages import Commit, Lease, Manifest, Plan
from swarm.optim import schedule
from swarm.optim.inner import built_in_optimizers
from swarm.options import Options
from swarm.recipes.fingerprint import TaskDescription
from swarm.recipes.forward import seeded_model
from swarm.recipes.text.data.samples import TextSequences
from swarm.recipes.text.language_model import text_task
from swarm.recipes.text.spec import LlamaShape, TextSpec
from swarm.trainer.build import PlannedTask
from swarm.trainer.micro_batches import MicroBatchRunner
from swarm.worker.state_machine import Encode
from swarm.worker.weights import DeltaSync

SHAPE = {"vocabulary": 49152, "heads": 9, "kv_heads": 3, "width": 576, "head_size": 64, "ffn_width": 1536}
SETTINGS = schedule.resolve(swarm.Config(), steps=1000)
_STATE = dict.fromkeys(("gradient_dtype", "moment1_dtype", "moment2_dtype"), "bf16")
_LEAN = {"recompute": "block", "head_chunks": 8} | _STATE
PEERS = {"transformers": False, "transformers, checkpointing": True}
ROWS: dict[str, dict[str, Any]] = {
    "plain": {},
    "lean": _LEAN,
    "lean, bf16": _LEAN | {"precision": "bf16"},
    **{part: {"recompute": part} for part in ("swiglu", "norm", "ffn", "qkv", "attention", "block")},
    "head-chunks": {"head_chunks": 8},
    "attention-chunks": {"attention_chunks": 4},
    "bf16": {"precision": "bf16"},
    "gradient-dtype": {"gradient_dtype": "bf16"},
    "moment-dtypes": {"moment1_dtype": "bf16", "moment2_dtype": "bf16"},
    "compile": {"compile": True},
}
_OFFLOADS = ("replica", "optimizer", "gradients", "residuals")
GPU_ROWS: dict[str, dict[str, Any]] = {  # a CPU has nowhere to offload to, and emulates fp16 many times more slowly
    "fp16": {"precision": "fp16"},
    **{f"offload {part}": {"offload": part} for part in _OFFLOADS},
    "lean, bf16, offload": _LEAN | {"precision": "bf16", "offload": _OFFLOADS},
}


class Job(NamedTuple):
    device: str
    layers: int
    context: int
    samples: int
    steps: int

    def tokens(self) -> Any:
        return np.random.default_rng(0).integers(SHAPE["vocabulary"], size=self.samples * self.context + 1, dtype="<u2")

    def time(self, step: Callable[[], object]) -> float:
        """Tokens a second. The first step, which makes the optimizer's state and compiles, is left out."""
        seconds = []
        for _ in range(1 + self.steps):
            started_at = time.perf_counter()
            step()
            seconds.append(time.perf_counter() - started_at)
        return self.samples * self.context / statistics.median(seconds[1:])

    def peak(self) -> int:
        if self.device == "cpu":
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        return torch.cuda.max_memory_reserved(self.device)


def peer(job: Job, checkpointing: bool) -> tuple[int, float]:
    transformers = packages.require("transformers", "this benchmark")
    torch.set_flush_denormal(True)
    config = transformers.LlamaConfig(
        vocab_size=SHAPE["vocabulary"],
        hidden_size=SHAPE["width"],
        intermediate_size=SHAPE["ffn_width"],
        num_hidden_layers=job.layers,
        num_attention_heads=SHAPE["heads"],
        num_key_value_heads=SHAPE["kv_heads"],
        tie_word_embeddings=True,
        use_cache=False,
    )
    model = transformers.LlamaForCausalLM(config).to(job.device).train()
    if checkpointing:
        model.gradient_checkpointing_enable()
    [optimizer] = built_in_optimizers(dict(model.named_parameters()), SETTINGS)
    tokens = torch.from_numpy(job.tokens()[:-1].astype(np.int64)).view(job.samples, -1).to(job.device)

    def step() -> float:
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), SETTINGS.clip_norm, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    speed = job.time(step)
    return job.peak(), speed


def worker(job: Job, options: dict[str, Any]) -> tuple[int, float]:
    torch.set_flush_denormal(True)
    shape = LlamaShape(layers=job.layers, **SHAPE)
    spec = TextSpec("llama", job.layers, shape.heads, shape.width, job.context, "", "", shape.vocabulary, llama=shape)
    meta = torch.device("meta")
    with meta:
        manifest = Manifest(seeded_model(text_task(spec), 0, meta).specs(), job.samples)
    plan = Plan(
        manifest, TaskDescription(spec).encode(), 0, "delta", "topk:0.03:2", "topk:0.03:2", SETTINGS, residual_decay=0.2
    )
    planned, device = PlannedTask(None, plan), torch.device(job.device)
    chosen = planned.fit(Options(**{"precision": "fp32", "micro_batch": job.samples} | options), device)
    trainer = planned.trainer(MicroBatchRunner(*planned.build(device, chosen), chosen))
    weights = DeltaSync(plan, trainer)
    payload = TextSequences(job.tokens(), job.context).pack(list(range(job.samples)))
    speed = job.time(lambda: trainer.train(Lease(1, ((0, job.samples),), 0, steps=1), payload, start=0))
    _, sent = weights.encode(Encode(1, job.samples, 0.0), trainer.finish_lease())
    weights.apply(Commit(1, b"", len(sent)), memoryview(sent), sent)
    return job.peak(), speed


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--device", default="cpu", help="cpu measures the process's memory, and cuda the GPU's")
    parser.add_argument("--layers", type=int, default=30)
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--samples", type=int, default=2, help="in a step, which is one pass")
    parser.add_argument("--steps", type=int, default=1, help="to time")
    parser.add_argument("--only", nargs="+", choices=[*PEERS, *ROWS, *GPU_ROWS], metavar="ROW")
    given = parser.parse_args()
    job = Job(given.device, given.layers, given.context, given.samples, given.steps)
    sides: dict[str, Any] = PEERS | ROWS | GPU_ROWS
    names = given.only or [name for name in sides if job.device != "cpu" or name not in GPU_ROWS]
    results = {}
    for name in dict.fromkeys(["transformers", *names]):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results[name] = process.submit(peer if name in PEERS else worker, job, sides[name]).result()
        print(f"{name}: {results[name][0] / 1e6:.0f} MB, {results[name][1]:.1f} tokens/s", file=sys.stderr)
    their_peak, their_speed = results["transformers"]
    rows: list[harness.Row] = [
        {
            "row": name,
            "peak MB": round(peak / 1e6),
            "of transformers'": round(peak / their_peak, 2),
            "tokens/s": round(speed, 1),
            "times its": round(speed / their_speed, 2),
        }
        for name, (peak, speed) in results.items()
    ]
    harness.report(rows, given.json)


if __name__ == "__main__":
    main()
