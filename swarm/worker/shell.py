"""Carries out Membership's actions on a trainer and the bus."""

import logging
import time
from collections.abc import Callable

from swarm.bus.channel import Delivery
from swarm.bus.messages import Message, Payload, Stamp, Verdict
from swarm.errors import CodecError, NonFiniteError
from swarm.worker import membership as core
from swarm.worker.tally import Tally
from swarm.worker.trainers import Trainer

log = logging.getLogger(__name__)


class Shell:
    def __init__(self, trainer: Trainer, send: Callable[[Message, Payload], None]) -> None:
        self.trainer, self._send = trainer, send
        overlaps = trainer.plan.mode == "delta"
        seeded = Stamp(0, trainer.replica.digest())
        self._core = core.Membership(overlaps, trainer.plan.manifest.digest(), trainer.frozen_digest, seeded)
        self.has_left = False
        self.tally = Tally(time.monotonic())

    def dispatch(self, event: core.Event) -> bool:
        """Returns whether there was anything to do."""
        if isinstance(event, Delivery) and isinstance(event.message, Verdict):
            self.tally.on_verdict(event.message, time.monotonic())
        actions = self._core.handle(event)
        for action in actions:
            if (answer := self._act(action)) is not None:
                self.dispatch(answer)
        return bool(actions)

    def _act(self, action: core.Action) -> core.Event | None:
        match action:
            case core.Send(message, payload):
                self.tally.on_sent(message, time.monotonic())
                self._send(message, payload)
            case core.LoadFrozen(payload):
                self.trainer.load_frozen(payload)
            case core.LoadSnapshot(digest, payload):
                return self._verified(digest, lambda: self.trainer.load_snapshot(payload))
            case core.ApplyCommit(commit, payload, settles):
                return self._verified(commit.digest, lambda: self.trainer.apply(commit, payload, _encoded(settles)))
            case core.Reset(keeps):
                self.trainer.reset(_encoded(keeps))
            case core.Train() | core.Encode():
                return self._work(action)
            case core.Exit():
                self.has_left = True
        return None

    def _work(self, action: core.Train | core.Encode) -> core.Event:
        started_at = time.monotonic()
        try:
            if isinstance(action, core.Encode):
                return core.Encoded(*self.trainer.encode(*action))
            return core.Trained(self.trainer.train(*action), time.monotonic() - started_at)
        except NonFiniteError as error:
            log.warning("dropped a lease: %s", error)
            self.trainer.recover()
            return core.TrainingFailed(str(error))

    def _verified(self, digest: bytes, change: Callable[[], None]) -> core.Diverged | None:
        try:
            change()
            if self.trainer.replica.digest() == digest:
                return None
        except CodecError as error:
            log.warning("%s", error)
        log.warning("this worker's replica differs from the run's; fetching a snapshot")
        return core.Diverged()


def _encoded(contribution: core.Encoded | None) -> Payload | None:
    return None if contribution is None else memoryview(contribution.payload)[: contribution.header.split]
