"""Validation loss against bytes at equal tokens: swarm's worker processes beside dense AdamW, SOAP, Muon and PowerSGD.

A dense optimizer and PowerSGD step on the mean gradient, so one rank with the whole batch learns what any number would.
"""

import multiprocessing
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import distributed

from benchmarks import harness, jobs, plots, reference
from benchmarks.harness import Row
from benchmarks.peers import Peer

EXCHANGES: dict[str, dict[str, Any]] = {
    "default": {"local_steps": 10},  # as auto gives on a fast link; workers that wait for a core would lengthen it
    "leaner": {"local_steps": 10, "up_codec": "topk:0.035:1", "down_codec": "topk:0.047:1"},
    "richer": {"local_steps": 8, "up_codec": "topk:0.05:4", "down_codec": "dense:4"},
    "longer": {"local_steps": 30},
    "whitened": {"local_steps": 10, "outer_whitening": "auto"},
    # Long enough that sixteen workers of the small job leave cores idle.
    "paced": {"local_steps": 10, "outer_whitening": "auto", "step_s": 0.11},
}


class Side(NamedTuple):
    method: str  # dense, PowerSGD or swarm
    optimizer: str
    lr: float  # with `beta1`, what gave it its lowest loss; --rates and --set try others
    beta1: float | None = None
    workers: int = 1
    exchange: str = ""

    @property
    def name(self) -> str:
        workers = f", {self.workers} workers" if self.method == "swarm" else ""
        return f"{self.method} {self.optimizer}{workers}"


def _swarm(optimizer: str, lr: float, workers: int, *exchanges: str) -> list[Side]:
    return [Side("swarm", optimizer, lr, None, workers, exchange) for exchange in exchanges or ["default"]]


SIDES = {
    "reference": [
        Side("dense", "adamw", 4e-3, 0.75),
        Side("dense", "soap", 4e-3, 0.75),
        Side("dense", "muon", 8e-3, 0.9),
        Side("PowerSGD", "adamw", 4e-3, 0.7),
        *_swarm("adamw", 2.25e-3, 4),
        *_swarm("soap", 3.2e-3, 4, "default", "leaner"),
        *_swarm("soap", 3.2e-3, 16, "whitened"),
    ],
    "small": [
        Side("dense", "adamw", 16e-3, 0.75),
        Side("dense", "soap", 16e-3, 0.75),
        Side("dense", "muon", 16e-3, 0.9),
        *_swarm("adamw", 7e-3, 4, "richer", "default", "longer"),
        *_swarm("adamw", 7e-3, 16, "default", "whitened"),
        *_swarm("soap", 7e-3, 16, "default", "whitened", "paced"),
    ],
    "llama": [
        Side("dense", "adamw", 1e-3, 0.75),
        Side("dense", "soap", 1e-3, 0.75),
        Side("dense", "muon", 2e-3, 0.9),
        *_swarm("soap", 1e-3, 4),
    ],
}


def peer_run(method: str, settings: dict[str, Any]) -> Row:
    peer = Peer(settings)
    if method == "PowerSGD":
        peer.use_ddp(distributed.HashStore(), powersgd=True)
    for _ in peer.steps():
        pass
    if method == "PowerSGD":
        distributed.destroy_process_group()
    saved = peer.powersgd_bytes_saved_ratio() if method == "PowerSGD" else 1
    return {"validation loss": peer.validation_loss(), "times fewer bytes": saved}


def measure(side: Side, settings: dict[str, Any], seeds: list[int]) -> Row:
    seeded = [settings | {"seed": seed} for seed in seeds]
    if side.method == "swarm":
        runs = [reference.train(workers=side.workers, **each) for each in seeded]
    else:  # a peer's loss does not depend on timing, so its seeds may run side by side
        with ProcessPoolExecutor(mp_context=multiprocessing.get_context("forkserver")) as pool:
            runs = list(pool.map(partial(peer_run, side.method), seeded))
    losses = [run["validation loss"] for run in runs]
    return {
        "rate": settings["lr"],
        "times fewer bytes": round(statistics.mean(run["times fewer bytes"] for run in runs)),
        "lag": round(statistics.mean(run.get("lag", 0) for run in runs), 2),
        "by seed": " ".join(f"{loss:.3f}" for loss in losses),
        "validation loss": round(statistics.mean(losses), 4),
    }


def with_gaps(rows: list[Row]) -> list[Row]:
    """Of one job: adds how far each loss is above dense AdamW's, and above the best dense optimizer's."""
    dense = {row["side"]: row["validation loss"] for row in rows if row["side"].startswith("dense")}
    bases = {
        "above dense AdamW, %": dense.get("dense adamw"),
        "above the best dense, %": min(dense.values(), default=0),
    }
    return [
        row | {name: round(100 * (row["validation loss"] / base - 1), 1) for name, base in bases.items() if base}
        for row in rows
    ]


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--data", required=True, help="the path of tinyshakespeare.txt")
    parser.add_argument("--jobs", nargs="+", choices=SIDES, default=list(SIDES))
    parser.add_argument("--peers", nargs="*", choices=["dense", "PowerSGD"], default=["dense", "PowerSGD"])
    parser.add_argument("--workers", type=int, nargs="*", default=[4, 16])
    parser.add_argument("--optimizers", nargs="+", choices=["adamw", "soap", "muon"], default=["adamw", "soap", "muon"])
    parser.add_argument("--exchanges", nargs="+", choices=EXCHANGES, default=list(EXCHANGES))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--plot", metavar="FILE.svg")
    harness.add_tuning(parser)
    options = parser.parse_args()

    def is_chosen(side: Side) -> bool:
        if side.method == "swarm":
            return side.workers in options.workers and side.exchange in options.exchanges
        return side.method in options.peers

    rows: list[Row] = []
    for title in options.jobs:
        with tempfile.TemporaryDirectory() as folder:
            job = (
                jobs.llama(Path(folder)) if title == "llama" else getattr(jobs, title.upper()) | {"data": options.data}
            )
            best = []
            for side in (each for each in SIDES[title] if is_chosen(each) and each.optimizer in options.optimizers):
                own = job | EXCHANGES.get(side.exchange, {}) | {"optimizer": side.optimizer, "beta1": side.beta1}
                which, tried = {"job": title, "side": side.name, "exchange": side.exchange}, []
                for rate in options.rates or [side.lr]:
                    tried.append(which | measure(side, own | jobs.at_rate(rate) | dict(options.set), options.seeds))
                    print(tried[-1], file=sys.stderr, flush=True)
                best.append(min(tried, key=lambda row: row["validation loss"]))
        rows += with_gaps(best)
    harness.report(rows, options.json)
    if options.plot:
        plots.loss_against_bytes(rows, options.plot)


if __name__ == "__main__":
    main()
