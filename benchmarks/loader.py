"""`--loader-workers`: samples a second of one worker whose dataset is slow.

Both the dataset and the model only wait: for a decoder on a spare core, and for a GPU. So the figures show the overlap
and swarm's own cost of moving images between processes, on a machine that has neither.
"""

import multiprocessing
import statistics
import time
import warnings
from itertools import pairwise

import torch
from torch import Tensor, nn

import swarm
from benchmarks import harness

BATCH, LOCAL_STEPS, TIMED_STEPS = 32, 4, 24
DECODE_S, MODEL_S = 0.008, 0.002  # for each sample
IMAGE = (3, 224, 224)


class SlowImages:
    def __len__(self) -> int:
        return 100_000

    def __getitem__(self, index: int) -> Tensor:
        time.sleep(DECODE_S)
        return torch.full(IMAGE, index % 256, dtype=torch.uint8)


def loss(model: nn.Module, images: Tensor) -> Tensor:
    time.sleep(MODEL_S * len(images))
    return model(images[:, :, 0, 0] / 255).square().mean()


def task() -> swarm.Task:
    return swarm.Task(model=lambda: nn.Linear(3, 1), data=SlowImages(), loss=loss)


def work(join: str, loader_workers: int) -> None:
    warnings.filterwarnings("ignore", "This DataLoader will create")  # more processes than cores
    multiprocessing.set_start_method(None, force=True)  # the platform's, as in `swarm worker`
    swarm.Worker(join, "benchmarks.loader:task", device="cpu", threads=1, loader_workers=loader_workers).run()


def samples_per_s(mode: str, loader_workers: int) -> int:
    """From the median time between commits, which leaves out the worker's start."""
    steps_a_round, times = LOCAL_STEPS if mode == "delta" else 1, []
    with harness.Run(task(), mode=mode, steps=harness.FOREVER, batch_size=BATCH, local_steps=LOCAL_STEPS) as run:
        run.coordinator.on("commit", lambda _: times.append(time.perf_counter()))
        worker = run.spawn(work, loader_workers)
        first, *_, last = commits = run.rounds(TIMED_STEPS // steps_a_round)
        assert last.step - first.step == (len(commits) - 1) * steps_a_round
        run.coordinator.stop()
        worker.join()
    return round(steps_a_round * BATCH / statistics.median(b - a for a, b in pairwise(times)))


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--loader-workers", type=int, nargs="+", default=[0, 2, 4, 8], metavar="N")
    options = parser.parse_args()
    rows: list[harness.Row] = [
        {"loader workers": count} | {f"{mode} mode": samples_per_s(mode, count) for mode in ("delta", "gradient")}
        for count in options.loader_workers
    ]
    harness.report(rows, options.json)


if __name__ == "__main__":
    main()
