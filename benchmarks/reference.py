"""Loss and bytes of the reference job, with the default exchange."""

import statistics
import time
from typing import Any

from benchmarks import harness
from benchmarks.harness import Row, Run
from benchmarks.jobs import REFERENCE
from swarm.trainer.local_steps import DeltaTrainer


def paced_worker(join: str, step_s: float) -> None:
    """It sleeps after each step until that has taken `step_s`, as if it had a slow machine to itself."""
    advance = DeltaTrainer._advance

    def paced(*arguments: Any) -> int:
        done_at = time.monotonic() + step_s
        stop = advance(*arguments)
        if (left := done_at - time.monotonic()) > 0:
            time.sleep(left)
        return stop

    DeltaTrainer._advance = paced
    harness.work(join, None, {})


def _watch_lag(run: Run) -> list[float]:
    """From now on, each round's lag."""
    lags, mode = [], run.coordinator._server.state.mode
    step = mode.step
    mode.step = lambda merged, closing, at: (lags.append(closing.lag), step(merged, closing, at))[1]
    return lags


def train(data: str, workers: int, replace_every: int | None = None, step_s: float = 0.0, **settings: Any) -> Row:
    """With `replace_every`, the oldest worker is killed after so many steps and a new one started."""
    with Run(None, data=data, **settings) as run:
        run.coordinator.pause()
        processes = [run.spawn(paced_worker, step_s) for _ in range(workers)]
        run.coordinator.wait_for_workers(workers, timeout=120)
        lags = _watch_lag(run)
        run.coordinator.resume()
        started_at = time.monotonic()
        for step in range(replace_every, settings["steps"], replace_every) if replace_every else ():
            run.until(lambda step=step: run.commits and run.commits[-1].step >= step)  # type: ignore[misc]
            run.kill(processes.pop(0))
            processes.append(run.add())
        summary = run.coordinator.wait()
    return {
        "validation loss": round(summary.validation_loss or float("nan"), 4),
        "times fewer bytes": round(summary.bytes_saved_ratio),
        "lag": round(statistics.mean(lags), 2),
        "rounds": summary.version,
        "seconds": round(time.monotonic() - started_at),
    }


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--data", required=True, help="the path of tinyshakespeare.txt")
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--lr", type=float, default=REFERENCE["lr"])
    parser.add_argument("--outer-lr", type=float)
    options = parser.parse_args()
    settings = REFERENCE | {"lr": options.lr, "min_lr": options.lr / 10, "outer_lr": options.outer_lr}
    rows = [{"seed": seed} | train(options.data, options.workers, seed=seed, **settings) for seed in options.seeds]
    harness.report(rows, options.json)


if __name__ == "__main__":
    main()
