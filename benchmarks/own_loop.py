"""Plain training loops with `swarm.join`, beside swarm's own trainer: validation loss, bytes, and the cost of `step`.

Each loop takes an equal part of the job's batch, and has what users bring: AdamW with beta1 = 0.9, and the job's
learning rate, whatever the number of workers. Each shuffles all of the data with `run.seed`.
"""

import itertools
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

import swarm
from benchmarks import harness, reference
from benchmarks.harness import Row, Run
from benchmarks.jobs import REFERENCE, SMALL, at_rate
from swarm.optim import schedule
from swarm.optim.inner import built_in_optimizers
from swarm.recipes.factory import build_job
from swarm.recipes.forward import seeded_model, validation_loss

JOBS = {"small": SMALL, "reference": REFERENCE}
_LOCAL_STEPS = 10  # as auto gives on a fast link; workers that wait for a core would lengthen it


def _loop(join: str, settings: dict[str, Any], batch_size: int, times: Path) -> None:
    config = swarm.Config(**settings)
    task, optimization = build_job(None, config).task, schedule.resolve(config, settings["steps"])
    torch.manual_seed(config.seed)
    torch.set_flush_denormal(True)
    model = task.model()
    [optimizer] = built_in_optimizers(dict(model.named_parameters()), optimization)
    training_s, swarm_s = [], []
    with swarm.join(join, model) as run:
        torch.manual_seed(run.seed)
        order = itertools.chain.from_iterable(torch.randperm(len(task.data)).tolist() for _ in itertools.count())
        while not run.finished:
            began_at = time.thread_time()
            samples = [task.data[index] for index in itertools.islice(order, batch_size)]
            loss, _ = task.loss(model, (task.collate or torch.stack)(samples))
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), optimization.clip_norm, foreach=True)
            for group in optimizer.param_groups:
                group["lr"] = schedule.lr_at(optimization, int(run.progress * optimization.steps))
            optimizer.step()
            stepped_at = time.thread_time()
            run.step(samples=batch_size, loss=loss)
            training_s.append(stepped_at - began_at)
            swarm_s.append(time.thread_time() - stepped_at)
    times.write_text(
        json.dumps([statistics.median(swarm_s) / statistics.median(training_s), sum(swarm_s) / sum(training_s)])
    )


def train_own_loops(workers: int, exchange: dict[str, Any], **settings: Any) -> Row:
    total, length = settings["batch_size"], {name: settings[name] for name in ("steps", "batch_size")}
    with (
        tempfile.TemporaryDirectory() as folder,
        Run(None, own_loop=True, min_workers=workers, **length, **exchange) as run,
    ):
        files = [Path(folder, f"{index}.json") for index in range(workers)]
        loops = [run.spawn(_loop, settings, (total + index) // workers, file) for index, file in enumerate(files)]
        summary = run.coordinator.wait()
        for loop in loops:
            loop.join()
        between, overall = zip(*(json.loads(file.read_text()) for file in files), strict=True)
        task = build_job(None, swarm.Config(**settings)).task
        model = seeded_model(task, settings["seed"])
        model.load(safetensors.torch.load_file(run.path / "final" / "model.safetensors"), "the run's model")
    return {
        "validation loss": round(validation_loss(task, model, 64) or float("nan"), 4),
        "times fewer bytes": round(summary.bytes_saved_ratio),
        "median call, % of a step": round(100 * statistics.median(between), 2),
        "all calls, % of training": round(100 * statistics.median(overall), 1),
    }


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--data", required=True, help="the path of tinyshakespeare.txt")
    parser.add_argument("--job", choices=JOBS, default="reference")
    parser.add_argument("--sides", nargs="+", choices=["own", "trainer"], default=["own", "trainer"])
    parser.add_argument("--workers", type=int, nargs="+", default=[2, 4, 8])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--beta1", type=float, default=0.9, help="of the own loops")
    harness.add_tuning(parser)
    options = parser.parse_args()
    exchange, rows = {"local_steps": _LOCAL_STEPS} | dict(options.set), []
    for rate in options.rates or [JOBS[options.job]["lr"]]:
        for workers in options.workers:
            for seed in options.seeds:
                settings = {"data": options.data, "seed": seed} | JOBS[options.job] | at_rate(rate)
                for side in options.sides:
                    if side == "own":
                        result = train_own_loops(workers, exchange, beta1=options.beta1, **settings)
                    else:
                        result = reference.train(workers=workers, **exchange, **settings)
                    rows.append({"side": side, "rate": rate, "workers": workers, "seed": seed} | result)
                    print(rows[-1], file=sys.stderr, flush=True)
    harness.report(rows, options.json)


if __name__ == "__main__":
    main()
