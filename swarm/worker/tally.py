"""What became of a worker's samples, for its log. Only the coordinator's verdict makes them credited."""

import logging

from swarm.bus.messages import Contribution, Message, Release, Verdict

log = logging.getLogger(__name__)

_TELL_EVERY_S = 30.0
_KEPT_UNANSWERED = 64  # a verdict is lost with its connection if the worker then needs a snapshot


class Tally:
    def __init__(self, now: float) -> None:
        self.credited = self.discarded = 0  # samples
        self._unanswered: dict[int, Contribution] = {}
        self._told_at, self._warned_at = now, now
        self._warned_of: set[str] = set()  # since then

    def __str__(self) -> str:
        return f"{self.credited} samples credited" + f" and {self.discarded} discarded" * bool(self.discarded)

    def on_sent(self, message: Message, now: float) -> None:
        if isinstance(message, Contribution):
            self._unanswered[message.lease] = message
            if len(self._unanswered) > _KEPT_UNANSWERED:
                del self._unanswered[next(iter(self._unanswered))]
        elif isinstance(message, Release) and message.samples:
            self._discard(message.samples, "its lease was taken back", now, logging.INFO)

    def on_verdict(self, verdict: Verdict, now: float) -> None:
        """A verdict may be repeated after a reconnection, and counts once."""
        if verdict.outcome in ("pending", "missing") or not (sent := self._unanswered.pop(verdict.lease, None)):
            return
        if verdict.outcome == "refused":
            self._discard(sent.samples, verdict.reason, now)
            return
        self.credited += sent.samples
        if now - self._told_at >= _TELL_EVERY_S:
            self._told_at = now
            log.info("%s so far; loss %.4f", self, sent.loss)

    def _discard(self, samples: int, reason: str, now: float, level: int = logging.WARNING) -> None:
        self.discarded += samples
        if now - self._warned_at >= _TELL_EVERY_S:
            self._warned_at, self._warned_of = now, set()
        if (cause := reason.partition(":")[0]) not in self._warned_of:  # figures may follow
            self._warned_of.add(cause)
            log.log(level, "the coordinator did not use this worker's last result: %s (%s so far)", reason, self)
