"""Speed-up over one machine: the steps that 1 to 16 workers need to reach a validation loss, with a fixed batch each.

Dense training on the same samples in one process shows what the larger batch alone allows.
"""

import statistics
import sys
from typing import Any

from benchmarks import harness, links
from benchmarks.harness import Row
from benchmarks.jobs import SMALL
from benchmarks.sides import Side, to_target

JOB = SMALL | {"optimizer": "soap", "schedule": "constant", "min_lr": None, "warmup_steps": 30, "steps": 4000}
BATCH_EACH = 8
# Learning rates by the number of workers, from a search with seed 0. --rates tries others.
DENSE_RATES = {1: 5e-3, 2: 7e-3, 4: 10e-3, 8: 14e-3, 16: 20e-3}
SWARM_RATES = {2: 6e-3, 4: 5e-3, 8: 5.5e-3, 16: 5.5e-3}
_STEP_S_EACH = 0.006  # so that no worker waits for a core, which would make it lag as if its link were slow


def side_of(method: str, workers: int, settings: dict[str, Any]) -> Side:
    settings = JOB | {"batch_size": BATCH_EACH * workers} | settings
    if method == "dense":
        return Side("ddp", {"beta1": 0.75} | settings, workers=1)
    return Side("swarm", {"local_steps": 10, "outer_whitening": "auto"} | settings, workers, _STEP_S_EACH * workers)


def fewest_steps(
    method: str, workers: int, rates: list[float], seeds: list[int], target: float, settings: dict[str, Any]
) -> Row:
    tried = []
    for rate in rates:
        sides = [side_of(method, workers, settings | {"lr": rate, "seed": seed}) for seed in seeds]
        steps = [finish.steps if (finish := to_target(side, None, target)) else float("inf") for side in sides]
        row: Row = {"workers": workers, "side": method, "rate": rate, "steps": round(statistics.mean(steps), 0)}
        tried.append(row | {"by seed": " ".join(f"{each:.0f}" for each in steps)})
        print(tried[-1], file=sys.stderr, flush=True)
    return min(tried, key=lambda row: row["steps"])


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--data", required=True, help="the path of tinyshakespeare.txt")
    parser.add_argument("--workers", type=int, nargs="*", choices=SWARM_RATES, default=list(SWARM_RATES))
    parser.add_argument("--target", type=float, default=2.1)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2])
    harness.add_tuning(parser)
    options = parser.parse_args()
    if objection := links.objection():
        parser.error(objection)
    settings = dict(options.set) | {"data": options.data}
    rows = [
        fewest_steps(method, workers, options.rates or [rates[workers]], options.seeds, options.target, settings)
        for workers in [1, *options.workers]
        for method, rates in (("dense", DENSE_RATES), ("swarm", SWARM_RATES))
        if workers in rates
    ]
    harness.report([row | {"speed-up": round(rows[0]["steps"] / row["steps"], 1)} for row in rows], options.json)


if __name__ == "__main__":
    main()
