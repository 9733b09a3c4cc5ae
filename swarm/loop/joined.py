"""`swarm.join` and `swarm.JoinedRun`: the calls that a user's own training loop makes."""

import logging
import operator
import os
import secrets
from collections.abc import Callable
from typing import Self, SupportsIndex

from torch import Tensor, nn

from swarm.bus.address import Address
from swarm.bus.dealer import CONNECT_TIMEOUT_S, DialTimeouts
from swarm.bus.keys import find_join_string
from swarm.bus.messages import MAX_METRICS, MAX_NAME
from swarm.errors import UsageError
from swarm.loop.means import Mean, as_number
from swarm.loop.ranks import LoopRanks, Outcome
from swarm.loop.tensors import ModelTensors
from swarm.loop.worker import LoopWorker, RankHooks
from swarm.options import check_above_zero, short_repr
from swarm.parallel.group import in_process_group, is_multi_rank
from swarm.worker.identity import worker_name

log = logging.getLogger(__name__)

_MAX_SAMPLES = 2**40  # in one step


def join(
    join: str | os.PathLike[str] | None,
    model: nn.Module,
    *,
    name: str | None = None,
    connect: str | None = None,
    connect_timeout: float = CONNECT_TIMEOUT_S,
    reconnect_timeout: float = 3600.0,
) -> "JoinedRun":
    """Make this training loop a worker of a run that was started with `swarm coordinator --own-loop`.

        with swarm.join("join.txt", model) as run:
            for batch in loader:
                ...
                optimizer.step()
                run.step(samples=len(batch), loss=loss)
                if run.finished:
                    break

    It returns once `model` has the run's weights. The first worker's model gives the run its initial ones. The other
    arguments are as for `swarm.Worker`. Under DDP every rank calls it, and together they are one worker.
    """
    if not isinstance(model, nn.Module):
        raise UsageError(f"swarm.join takes the join string and then a torch.nn.Module, not {type(model).__name__}")
    check_above_zero(connect_timeout=connect_timeout, reconnect_timeout=reconnect_timeout)
    name, address = worker_name(name), None if connect is None else Address.parse(connect)
    if is_multi_rank() and not in_process_group():
        raise UsageError("this process is one of several ranks: call swarm.join after init_process_group")
    tensors = ModelTensors(model)

    def dial(ranks: RankHooks) -> LoopWorker:
        def keep_waiting() -> bool:
            ranks.keep_alive()
            return True

        join_string = find_join_string(join, keep_waiting)
        assert join_string is not None
        timeouts = DialTimeouts(connect_timeout, reconnect_timeout)
        return LoopWorker(tensors, join_string.via(address), timeouts, name, ranks)

    return JoinedRun(tensors, dial)


class JoinedRun:
    """A training loop's part in a run, as `swarm.join` returns it. Use it in a `with` block, from one thread.

    Leaving the block hands in the steps that are not sent yet. Leaving it by an exception drops them.
    """

    def __init__(self, tensors: ModelTensors, dial: Callable[[RankHooks], LoopWorker]) -> None:
        self._loss, self._has_left, self._late_steps = Mean(), False, 0
        self._ranks = ranks = LoopRanks(tensors, self._loss) if is_multi_rank() else None
        self._worker: LoopWorker | None = None  # only on rank 0
        self._outcome = Outcome(seed=secrets.randbits(31), progress=0.0, finished=False)

        def start() -> Outcome:
            if ranks:
                self._worker = dial(RankHooks(ranks.group.size, ranks.take_loss, ranks.commands.keep_alive))
            else:
                self._worker = dial(RankHooks(1, self._loss.take, lambda: None))
            self._worker.start()
            return Outcome(self._outcome.seed, self._worker.progress, self._worker.finished, True, with_frozen=True)

        self._on_every_rank(start)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None and not self._has_left:
            self._call(LoopWorker.leave)
        self._close(error)

    @property
    def finished(self) -> bool:
        """Whether the run has ended, or was stopped. The model then has the run's final weights."""
        return self._outcome.finished

    @property
    def progress(self) -> float:
        """From 0 to 1 over the whole run, counting every worker's samples. Use it for learning rate schedules."""
        return self._outcome.progress

    @property
    def seed(self) -> int:
        """A seed for shuffling and dropout. It differs between workers and joins, and a worker's ranks share it."""
        if self._worker:
            self._worker.has_own_seed = True
        return self._outcome.seed

    def step(self, samples: SupportsIndex, loss: Tensor | float | None = None) -> None:
        """Call it after each optimizer step, with the number of samples in that step and, if you like, their mean loss.

        When an exchange is due, it changes the model's parameters and buffers in place. It waits while the run is
        paused or short of workers. Under DDP, each rank gives its own samples and loss.
        """
        if self._has_left:
            raise UsageError("this loop has left the run: call step inside the `with` block, or join again")
        count = _checked_count(samples)
        if loss is not None:
            self._loss.add(as_number("the loss", loss), count)
        self._late_steps += self.finished
        if self._late_steps == 2 and self._worker:  # one may come from a loop that checks before it steps
            log.warning("the run has ended, so further steps are undone: leave your loop when `run.finished` is true")
        total = self._ranks.total(count) if self._ranks else count
        self._call(lambda worker: worker.step(total))

    def log(self, /, **metrics: Tensor | float) -> None:
        """Report numbers for the run's records, dashboard and TensorBoard.

        Each is averaged over a round and over the workers. Under DDP, those of rank 0 count.
        """
        numbers = {name: as_number(f"the metric {name!r}", value) for name, value in metrics.items()}
        if not self._worker or self.finished:
            return
        means = self._worker.metrics
        for name, number in numbers.items():
            if name not in means:
                if not (0 < len(name) <= MAX_NAME and name.isprintable()):
                    raise UsageError(
                        f"{short_repr(name)} cannot name a metric: use 1 to {MAX_NAME} printable characters"
                    )
                if len(means) == MAX_METRICS:
                    raise UsageError(f"the metric {name!r} is one too many: a worker may log {MAX_METRICS} names")
                means[name] = Mean()
            means[name].add(number)

    def _call(self, action: Callable[[LoopWorker], None]) -> None:
        def call() -> Outcome:
            assert self._worker is not None
            action(worker := self._worker)
            return Outcome(self._outcome.seed, worker.progress, worker.finished, worker.take_changed())

        self._on_every_rank(call)

    def _on_every_rank(self, call: Callable[[], Outcome]) -> None:
        """Rank 0 makes the call. An error may leave an exchange half done, so the worker then leaves the run."""
        try:
            if self._ranks is None:
                self._outcome = call()
            else:
                self._outcome = self._ranks.follow() if self._ranks.group.rank else self._ranks.lead(call)
        except BaseException as error:
            self._close(error)
            raise

    def _close(self, error: BaseException | None) -> None:
        worker, self._worker, self._has_left = self._worker, None, True
        if worker:
            worker.close(error)


def _checked_count(samples: SupportsIndex) -> int:
    try:
        if 0 <= (count := operator.index(samples)) <= _MAX_SAMPLES:
            return count
    except TypeError:
        pass
    raise UsageError(
        f"samples must be the number of samples in the step, such as len(batch), not {short_repr(samples)}"
    )
