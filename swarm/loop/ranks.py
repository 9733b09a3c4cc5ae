"""The ranks of a DDP script as one worker. Rank 0 exchanges with the run, and broadcasts what that changes.

The ranks must take a commit at the same step, or their weights would drift apart. So each call ends with a short
message from rank 0. It goes through gloo in host memory, and waits for no device.
"""

from collections.abc import Callable

import torch
from msgspec import Struct

from swarm.errors import SwarmError, UsageError
from swarm.loop.means import Mean
from swarm.loop.tensors import ModelTensors
from swarm.parallel.group import Group, RankCommands, explaining_lost_ranks

_MAX_DRIFT = 0.1  # between the ranks' weights, as a fraction of how far those of rank 0 have moved


class Outcome(Struct, frozen=True, tag=True):
    """How a call of the loop has ended. If the model has changed, its tensors follow."""

    seed: int
    progress: float
    finished: bool
    has_changed: bool = False
    with_frozen: bool = False


class _TakeLoss(Struct, tag=True):
    pass


class _Failed(Struct, tag=True):
    message: str
    is_usage: bool


class LoopRanks:
    def __init__(self, tensors: ModelTensors, loss: Mean) -> None:
        self._tensors, self._loss, self.group = tensors, loss, Group()
        self.commands = RankCommands[Outcome | _TakeLoss | _Failed](self.group, Outcome | _TakeLoss | _Failed)
        self._first_sample: torch.Tensor | None = None  # of the weights, until the ranks are known to share gradients

    def total(self, samples: int) -> int:
        with explaining_lost_ranks():
            return int(self.group.sum(torch.tensor([samples])))

    def lead(self, call: Callable[[], Outcome]) -> Outcome:
        """On rank 0. The other ranks raise swarm's errors too, rather than wait for a rank that has left."""
        try:
            outcome = call()
        except SwarmError as error:
            if not self.commands.failure:
                with self.commands.running(_Failed(str(error), isinstance(error, UsageError))):
                    pass
            raise
        with self.commands.running(outcome):
            self._share_model(outcome)
        return outcome

    def follow(self) -> Outcome:
        """On the other ranks."""
        with explaining_lost_ranks():
            while not isinstance(command := self.commands.receive(), Outcome):
                if isinstance(command, _Failed):
                    raise (UsageError if command.is_usage else SwarmError)(command.message)
                self._gather_losses()
            self._share_model(command)
        return command

    def take_loss(self) -> tuple[float, int]:
        """On rank 0, before a contribution."""
        with self.commands.running(_TakeLoss()):
            loss_sum, weight, drifting_ranks = self._gather_losses()
        if drifting_ranks:
            raise UsageError(
                "the ranks of this process group hold different weights, and swarm would send only those of rank 0: "
                "wrap the model in DistributedDataParallel, or start each process by itself as a worker of its own"
            )
        return loss_sum, round(weight)

    def _gather_losses(self) -> list[float]:
        has_drifted = False
        if self._first_sample is not None:
            own = self._tensors.sample_of_trained()
            leader = self.group.broadcast(own.clone())
            if moved := (leader - self._first_sample).norm():
                has_drifted, self._first_sample = bool((own - leader).norm() > _MAX_DRIFT * moved), None
        totals: list[float] = self.group.all_gather(*self._loss.take(), has_drifted).sum(0).tolist()
        return totals

    @torch.no_grad()
    def _share_model(self, outcome: Outcome) -> None:
        if not outcome.has_changed:
            return
        tensors = self._tensors
        for tensor in (tensors.trained | tensors.buffers() | (tensors.frozen if outcome.with_frozen else {})).values():
            received = self.group.broadcast(tensor.detach().contiguous())
            if not tensor.is_contiguous():
                tensor.copy_(received)
        if outcome.with_frozen:
            self._first_sample = tensors.sample_of_trained()
