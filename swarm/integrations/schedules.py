"""Keeps a torch learning rate scheduler at the run's progress, rather than at this worker's own count of steps.

The trainer's calls of `step` are only counted. `follow` takes the real steps, as many as the run's progress calls for.
That may be several or none, and never goes back, so it also suits schedulers that compute each rate from the last.
"""

import math
import warnings
from typing import Any

from torch.optim.lr_scheduler import ChainedScheduler, LambdaLR, LRScheduler, OneCycleLR, ReduceLROnPlateau

from swarm.integrations.participation import Participation

_ROUNDING = 1e-6  # steps


class RunSchedule:
    def __init__(self, part: Participation, scheduler: Any, length: float) -> None:
        """`length` is the number of steps that the scheduler would take if the trainer ran alone to its end."""
        self.scheduler, self.length, self.calls = scheduler, length, 0
        self._part, self._is_following = part, False
        if isinstance(scheduler, ReduceLROnPlateau) or type(scheduler).__name__ == "GreedyLR":
            return  # they follow a metric, and have no position
        if not isinstance(scheduler, LRScheduler) or type(scheduler).__name__ == "LayerWiseDummyScheduler":
            self._give_up("it is not one of torch's schedulers")
        elif not (isinstance(scheduler, OneCycleLR) or 0 < length < math.inf):
            self._give_up("the trainer does not know how long it will train: set its max_steps or max_epochs")
        else:
            self._is_following, self._step, self._state_dict = True, scheduler.step, scheduler.state_dict
            part.replace(scheduler, "step", self._count_call)
            part.replace(scheduler, "state_dict", self._plain_state_dict)
            assert part.run is not None
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler.step\(\)` before")
                self.follow(part.run.progress)

    def follow(self, progress: float) -> None:
        if not self._is_following:
            return
        scheduler = self.scheduler
        if isinstance(scheduler, OneCycleLR):  # it knows its own length, and fails beyond it
            target = min(int(progress * scheduler.total_steps + _ROUNDING), scheduler.total_steps - 1)
        else:
            target = int(progress * self.length + _ROUNDING)
        if type(scheduler) in (LambdaLR, OneCycleLR):  # closed forms can jump, however long the schedule is
            scheduler.last_epoch = max(scheduler.last_epoch, target - 1)
        for _ in range(target - _position(scheduler)):
            self._step()

    def _count_call(self, *args: Any, **kwargs: Any) -> None:
        self.calls += 1
        if any(each is not None for each in (*args, *kwargs.values())):
            self._give_up("the script passes its own position to `step`")
        if not self._is_following:
            self._step(*args, **kwargs)

    def _plain_state_dict(self) -> dict[str, Any]:
        """A scheduler saves all of its attributes, which now include the two that replace its methods."""
        return {name: value for name, value in self._state_dict().items() if name not in ("step", "state_dict")}

    def _give_up(self, reason: str) -> None:
        self._is_following, name = False, type(self.scheduler).__name__
        self._part.warn_once(name, f"{name} follows this worker's own steps and not the run's progress, since {reason}")


def _position(scheduler: LRScheduler) -> int:
    return _position(scheduler._schedulers[0]) if isinstance(scheduler, ChainedScheduler) else scheduler.last_epoch
