"""Time to a validation loss on the reference job: two workers on slow and distant links, swarm beside its peers.

Each run goes to the target, unless that would take over five minutes. Only DDP's and PowerSGD's do, whose steps do not
depend on the link. Those then run for some seconds, and the rest of their steps is projected at the median step time.
"""

import importlib.util
import itertools
import statistics
import sys
from typing import Any

from benchmarks import harness, links, plots
from benchmarks.diloco import Streaming
from benchmarks.harness import Row
from benchmarks.jobs import REFERENCE, at_rate
from benchmarks.links import Link
from benchmarks.sides import Finish, Side, to_target, traced
from benchmarks.sparseloco import Sparse
from benchmarks.trace import Point


def _with(optimizer: str, lr: float, beta1: float | None = None) -> dict[str, Any]:
    return {"optimizer": optimizer, "beta1": beta1} | at_rate(lr)


# What reached the target soonest in a search. Each key is the fastest link, in Mbit/s, that the settings are for.
ANY = float("inf")
SIDES = {
    "swarm, SOAP": {ANY: Side("swarm", _with("soap", 3.2e-3))},
    "swarm, AdamW": {ANY: Side("swarm", _with("adamw", 3.2e-3))},
    "SparseLoCo": {
        2: Side(Sparse(20, kept=256), _with("muon", 10e-3, 0.7)),
        20: Side(Sparse(20, kept=1024), _with("muon", 10e-3, 0.75)),
        ANY: Side(Sparse(10, kept=1024), _with("muon", 7e-3, 0.75)),
    },
    "DiLoCo": {
        2: Side(Streaming(48, fragments=4, overlap=10), _with("muon", 10e-3, 0.85)),
        20: Side(Streaming(20, fragments=2, overlap=4), _with("muon", 10e-3, 0.85)),
        ANY: Side(Streaming(10, mixing=0.0, outer_lr=0.9), _with("muon", 9e-3, 0.85)),
    },
    "PowerSGD": {ANY: Side("powersgd", _with("soap", 4e-3, 0.7))},
    "DDP, Muon": {ANY: Side("ddp", _with("muon", 8e-3, 0.9))},
    "DDP, AdamW": {ANY: Side("ddp", _with("adamw", 4e-3, 0.75))},
}
_WARM_STEPS = 3  # PowerSGD's first are dense
_LONGEST_S, _PROBE_S = 300.0, 10.0
_REPEATED_UP_TO_S = 100.0  # a longer run mostly waits for its link, so its step time is steady


def for_steps(side: Side, link: Link, steps: float) -> Finish:
    def projected(points: list[Point]) -> float:
        return points[-1].seconds + (steps - points[-1].step) * statistics.median(_step_times(points))

    def enough(points: list[Point]) -> bool:
        is_probed = points[-1].seconds > _PROBE_S and len(_step_times(points)) >= 2
        return points[-1].step >= steps or (is_probed and projected(points) > _LONGEST_S)

    with traced(side, link, enough) as trace:
        if (points := trace.points())[-1].step >= steps:
            return Finish(steps, trace.seconds_at(steps))
    return Finish(steps, projected(points), is_projected=True)


def _step_times(points: list[Point]) -> list[float]:
    pairs = itertools.pairwise(points)
    return [(b.seconds - a.seconds) / (b.step - a.step) for a, b in pairs if b.step >= _WARM_STEPS]


def race(
    names: list[str], shaped: list[Link], seeds: list[int], target: float, settings: dict[str, Any]
) -> dict[tuple[Link | None, str], list[Finish | None]]:
    """The sides take turns, so that a drift in the machine's speed falls on all alike."""
    finishes: dict[tuple[Link | None, str], list[Finish | None]] = {}
    for link, seed, name in itertools.product([None, *shaped], seeds, names):
        earlier = finishes.setdefault((link, name), [])
        if earlier and earlier[0] and earlier[0].seconds > _REPEATED_UP_TO_S:
            continue
        side = next(each for mbit, each in SIDES[name].items() if mbit >= (link.mbit if link else ANY))
        side = side._replace(settings=REFERENCE | side.settings | settings | {"seed": seed})
        if own := {key: settings[key] for key in getattr(side.method, "_fields", ()) if key in settings}:
            side = side._replace(method=side.method._replace(**own))  # such as local_steps
        if link and side.method in ("ddp", "powersgd"):
            unshaped = finishes[None, name]
            steps = all(unshaped) and statistics.median(each.steps for each in unshaped)
            earlier.append(for_steps(side, link, steps) if steps else None)
        else:
            earlier.append(to_target(side, link, target))
        print(name, link or "unshaped", f"seed {seed}:", earlier[-1], file=sys.stderr, flush=True)
    return finishes


def summarize(link: Link | None, name: str, finishes: list[Finish | None]) -> Row:
    row: Row = {"Mbit/s": link.mbit if link else "unshaped", "side": name}
    if not all(finishes):
        return row | {"steps": None, "seconds": None, "each run": "", "how": "not reached"}
    return row | {
        "steps": round(statistics.median(each.steps for each in finishes)),
        "seconds": round(statistics.median(each.seconds for each in finishes), 1),
        "each run": " ".join(f"{each.seconds:.0f}" for each in finishes),
        "how": "projected" if finishes[0].is_projected else "measured",
    }


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--data", required=True, help="the path of tinyshakespeare.txt")
    parser.add_argument("--links", type=float, nargs="*", default=[20, 2], metavar="MBIT")
    parser.add_argument("--round-trip", type=float, default=50.0, metavar="MS", help="on those links")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    parser.add_argument("--target", type=float, default=2.05)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--plot", metavar="FILE.svg")
    harness.add_tuning(parser)
    options = parser.parse_args()
    if objection := links.objection():
        parser.error(objection)
    if "DiLoCo" in options.sides and not importlib.util.find_spec("torchft"):
        parser.error("DiLoCo needs torchft: pip install -e '.[benchmarks]', or leave it out of --sides")
    shaped, rows = [Link(mbit, options.round_trip) for mbit in options.links], []
    for rate in options.rates or [None]:
        settings = (at_rate(rate) if rate else {}) | dict(options.set) | {"data": options.data}
        finishes = race(options.sides, shaped, options.seeds, options.target, settings)
        rows += [summarize(*which, each) | ({"rate": rate} if rate else {}) for which, each in finishes.items()]
    rows.sort(key=lambda row: ANY if row["Mbit/s"] == "unshaped" else row["Mbit/s"])
    harness.report(rows, options.json)
    if options.plot:
        plots.time_to_loss(rows, options.target, options.plot)


if __name__ == "__main__":
    main()
