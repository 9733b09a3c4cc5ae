"""An own loop's side of the rounds, on the sync client. With several ranks, only rank 0 has one.

A lease is a number of samples to train on, from the worker's own data. Between the user's calls the worker always
holds one with samples left, so each call ends in `_advance`, which exchanges and waits until that is so again.
"""

import logging
import math
import secrets
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import xxhash

from swarm.bus import messages as m
from swarm.bus.dealer import DialTimeouts
from swarm.bus.keys import JoinString
from swarm.errors import NonFiniteError, SwarmError
from swarm.loop.flat_copy import LoopModel
from swarm.loop.means import Mean
from swarm.loop.tensors import ModelTensors
from swarm.optim.outer import own_loop_decay_factor
from swarm.worker import gpu_advice
from swarm.worker.client import SyncClient
from swarm.worker.identity import describe_hardware
from swarm.worker.state_machine import Encode, Train
from swarm.worker.weights import LeaseSummary, WeightSync

log = logging.getLogger(__name__)

_WAKE_S = 0.1  # for Ctrl-C, on systems where it does not interrupt a wait
_FIRST_WARNING_S, _WARN_EVERY_S = 15.0, 300.0


class RankHooks(NamedTuple):
    size: int
    take_loss: Callable[[], tuple[float, int]]  # as `Mean.take`, over all ranks
    keep_alive: Callable[[], None]


class LoopWorker:
    def __init__(
        self, tensors: ModelTensors, join: JoinString, timeouts: DialTimeouts, name: str, ranks: RankHooks
    ) -> None:
        self._tensors, self._name, self._ranks = tensors, name, ranks
        self.metrics: dict[str, Mean] = {}
        self.progress, self.has_own_seed = 0.0, False
        self._work: Train | None = None
        self._steps = self._contributions = 0  # the steps are those of the lease under way
        if tensors.device.type == "cpu":
            gpu_advice.warn_if_unused()
        hardware = describe_hardware(tensors.device, torch.get_num_threads(), ranks.size)
        parameters = sum(each.numel() for each in tensors.trained.values())
        hello = m.Hello(name, secrets.randbits(63), hardware, parameters)
        self._client = SyncClient(join, timeouts, self._build, hello, tensors.offer, self._keep_waiting)

    @property
    def finished(self) -> bool:
        return isinstance(self._client.ending, m.Ended)

    def start(self) -> None:
        """Returns once the model has the run's weights, and the run wants samples."""
        self._advance()
        self._tensors.remember_frozen()
        self.take_changed()

    def step(self, samples: int) -> None:
        if self._work and samples:
            self._steps = 1 + (self._steps if self._work.start else 0)
            self._client.step_done(self._work, self._work.start + samples)
        self._advance()

    def leave(self) -> None:
        """Hands in the steps that are not sent yet. If they finish the run, the model gets the final weights."""
        if not self._client.has_ended:
            self._send_metrics()
            self._client.leave(m.Leave("its loop has ended", wants_final_weights=True))
        self._advance()
        if not self.finished:
            log.warning(
                "this loop has ended at %.0f%% of the run, so its model does not have the final weights. The run "
                "goes on with other workers, or waits for some; `swarm stop` ends it and writes its model",
                math.floor(100 * self.progress),
            )

    def take_changed(self) -> bool:
        """Whether swarm has written to the model since the last call."""
        assert self._client.local is not None
        copy = self._client.local.copy
        has_changed, copy.has_changed_model = copy.has_changed_model, False
        return has_changed

    def close(self, error: BaseException | None) -> None:
        self._client.__exit__(None, error, None)

    def _advance(self) -> None:
        client, wait_s, began_at = self._client, 0.0, time.monotonic()
        warn_at, self._work = began_at + _FIRST_WARNING_S, None
        while not (client.has_ended or self._work):
            if client.receive(wait_s):
                wait_s = 0.0
            elif isinstance(work := client.next_work(), Train):
                self._work = work
            elif isinstance(work, Encode):
                self._contribute(work)
            else:
                wait_s = _WAKE_S
                self._ranks.keep_alive()
                if (now := time.monotonic()) > warn_at:
                    warn_at = now + _WARN_EVERY_S
                    log.warning(
                        "%s has waited %.0f s for the run; `swarm status` tells why", self._name, now - began_at
                    )
        if client.local is None:
            raise SwarmError("the run ended before this worker had joined it")
        self._update_progress()
        if isinstance(client.ending, m.Ended):
            if client.stamp is None:
                raise SwarmError("the final weights arrived damaged: load the run's final/model.safetensors")
            self.progress = 1.0 if client.ending.is_complete else self.progress
            self._reset_to_replica()  # which now holds the final weights
        client.local.copy.write_back()

    def _update_progress(self) -> None:
        """A lease is this worker's share of some steps of the run, and the other workers move through them too. If the
        loop is slow or has paused, the commits are further on."""
        assert self._client.plan is not None
        step: float = self._client.step
        if work := self._work:
            step = max(step, work.lease.step + work.lease.steps * work.start / work.lease.samples)
        self.progress = max(self.progress, min(1.0, step / self._client.plan.optimization.steps))

    def _contribute(self, work: Encode) -> None:
        assert self._client.local is not None
        self._tensors.check_trainable()
        self._contributions += 1
        if self._contributions.bit_count() == 1:  # ever more rarely, since it reads a piece of each frozen tensor
            self._tensors.warn_if_frozen_changed()
        loss_sum, weight = self._ranks.take_loss()
        seed = None if self.has_own_seed else xxhash.xxh3_64_digest(str(torch.initial_seed()).encode())
        report = m.LoopReport(self._steps, weight > 0, seed)
        copy = self._client.local.copy
        copy.read()
        self._send_metrics()
        every_tensor = np.ones(len(copy.trained), dtype=bool)  # which ones got a gradient is the optimizer's business
        loss_sum, factor = loss_sum * work.samples / max(1, weight), own_loop_decay_factor(self.progress)
        summary = LeaseSummary(work.samples, loss_sum, every_tensor, loop=report, decay_factor=factor)
        try:
            self._client.contribute(work, summary)
        except NonFiniteError:
            self._reset_to_replica()
            copy.write_back()
            raise SwarmError(
                "this worker's weights are no longer finite, so its last steps were undone and not sent. The run is "
                "unharmed: lower the learning rate or check the data, and join again"
            ) from None

    def _send_metrics(self) -> None:
        totals = {name: mean.take() for name, mean in self.metrics.items()}
        if means := {name: total / count for name, (total, count) in totals.items() if count}:
            self._client.send_metrics(means)

    def _reset_to_replica(self) -> None:
        sync = self._client.sync
        assert isinstance(sync, WeightSync)
        sync.reset(None)
        sync.before_step()

    def _keep_waiting(self) -> bool:
        self._ranks.keep_alive()
        return True

    def _build(self, plan: m.Plan) -> LoopModel:
        self._tensors.check_same(plan)
        self.progress = 0.0  # the coordinator may have come back with more steps
        return LoopModel(self._tensors, plan)
