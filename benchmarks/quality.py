"""Validation loss against bytes at equal tokens: swarm with 2, 4 and 16 worker processes, beside dense and PowerSGD.

Both peers are linear in the gradients, so one rank with the whole batch learns what any number of ranks would.
"""

import statistics
import sys
from typing import Any, NamedTuple

from torch import distributed

from benchmarks import harness, plots, reference
from benchmarks.harness import Row
from benchmarks.jobs import REFERENCE, SMALL, at_rate
from benchmarks.peers import Peer

EXCHANGES: dict[str, dict[str, Any]] = {
    "richer": {"local_steps": 8, "up_codec": "topk:0.05:4", "down_codec": "dense:4"},
    "default": {"local_steps": 10},  # as auto gives on a fast link; workers that wait for a core would lengthen it
    "leaner": {"local_steps": 30},
}


class Job(NamedTuple):
    settings: dict[str, Any]
    best: dict[str, dict[str, float]]  # what gave each side its lowest loss; --rates and --set try others
    fleets: dict[int, list[str]]  # the exchanges for each number of workers


def _best(dense: float, powersgd: float, two_workers: float, more_workers: float) -> dict[str, dict[str, float]]:
    peers = {"dense": {"lr": dense, "beta1": 0.75}, "PowerSGD": {"lr": powersgd, "beta1": 0.7}}
    return peers | {"swarm, 2 workers": {"lr": two_workers}, "swarm": {"lr": more_workers}}


JOBS = {
    "small": Job(
        SMALL,
        _best(dense=16e-3, powersgd=8e-3, two_workers=10e-3, more_workers=7e-3),
        {workers: list(EXCHANGES) for workers in (2, 4, 16)},
    ),
    "reference": Job(
        REFERENCE,
        _best(dense=4e-3, powersgd=4e-3, two_workers=3.2e-3, more_workers=2.25e-3),
        {2: ["default"], 4: ["richer", "default"], 16: ["default"]},
    ),
    "second-corpus": Job(
        SMALL | {"data": ()},
        _best(dense=16e-3, powersgd=8e-3, two_workers=10e-3, more_workers=7e-3),
        {workers: ["default"] for workers in (2, 4, 16)},
    ),
}


def peer_run(side: str, settings: dict[str, Any]) -> Row:
    peer = Peer(settings)
    if side == "PowerSGD":
        peer.use_ddp(distributed.HashStore(), powersgd=True)
    for _ in peer.steps():
        pass
    if side == "PowerSGD":
        distributed.destroy_process_group()
    saved = peer.powersgd_bytes_saved_ratio() if side == "PowerSGD" else 1
    return {"validation loss": peer.validation_loss(), "times fewer bytes": saved}


def measure(side: str, workers: int | None, settings: dict[str, Any], seeds: list[int]) -> Row:
    seeded = [settings | {"seed": seed} for seed in seeds]
    runs = [reference.train(workers=workers, **each) if workers else peer_run(side, each) for each in seeded]
    return {
        "rate": settings["lr"],
        "times fewer bytes": round(statistics.median(run["times fewer bytes"] for run in runs)),
        "validation loss": round(statistics.median(run["validation loss"] for run in runs), 4),
    }


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--data", required=True, help="the path of tinyshakespeare.txt")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--peers", nargs="*", choices=["dense", "PowerSGD"], default=["dense", "PowerSGD"])
    parser.add_argument("--workers", type=int, nargs="*", default=[2, 4, 16])
    parser.add_argument("--exchanges", nargs="+", choices=EXCHANGES, default=list(EXCHANGES))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--plot", metavar="FILE.svg")
    harness.add_tuning(parser)
    options = parser.parse_args()
    rows: list[Row] = []
    for title in options.jobs:
        job, dense = JOBS[title], None
        runs = [(side, None, "") for side in options.peers]
        runs += [("swarm", n, name) for n in options.workers for name in job.fleets.get(n, ["default"])]
        for side, workers, exchange in (run for run in runs if run[2] in ("", *options.exchanges)):
            which = {"job": title, "side": f"swarm, {workers} workers" if workers else side, "exchange": exchange}
            best, tried = job.best.get(which["side"], job.best[side]), []
            for rate in options.rates or [best["lr"]]:
                settings = {"data": options.data} | job.settings | EXCHANGES.get(exchange, {}) | best | at_rate(rate)
                tried.append(which | measure(side, workers, settings | dict(options.set), options.seeds))
                print(tried[-1], file=sys.stderr, flush=True)
            row = min(tried, key=lambda row: row["validation loss"])
            dense = row["validation loss"] if side == "dense" else dense
            rows.append(row | {"above dense, %": dense and round(100 * (row["validation loss"] / dense - 1), 1)})
    harness.report(rows, options.json)
    if options.plot:
        plots.loss_against_bytes(rows, options.plot)


if __name__ == "__main__":
    main()
