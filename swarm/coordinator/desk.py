"""Answers the command line's requests."""

from concurrent.futures import Future
from pathlib import Path
from typing import Protocol

import msgspec

from swarm.bus.messages import Outline, Reply, Request
from swarm.bus.router import Router
from swarm.codec import Codec
from swarm.config import codecs
from swarm.coordinator.state import GlobalState
from swarm.errors import SwarmError, UsageError
from swarm.events import Status, Summary
from swarm.version import version

_OPEN_TO_WORKERS = ("status", "outline")
_WEIGHED_SAMPLES = 8


class Controls(Protocol):
    state: GlobalState

    def status(self) -> Status: ...
    def set_paused(self, paused: bool) -> None: ...
    def kick(self, name: str) -> None: ...
    def save(self, path: str | None) -> Future[Path]: ...
    def ask_to_stop(self) -> None: ...


class Desk:
    def __init__(self, controls: Controls, router: Router) -> None:
        self._controls, self._router = controls, router
        self._awaiting_end: list[int] = []

    def answer(self, peer: int, may_control: bool, request: Request) -> None:
        try:
            if request.command not in _OPEN_TO_WORKERS and not may_control:
                raise UsageError(f"{request.command} needs the control key, which stays in the run directory")
            self._obey(peer, request)
        except SwarmError as error:
            self._reply(peer, None, error)

    def announce_end(self, summary: Summary | None, error: BaseException | None) -> None:
        """`stop` is answered only when the checkpoint is safe."""
        for peer in self._awaiting_end:
            self._reply(peer, summary, error)

    def _obey(self, peer: int, request: Request) -> None:
        match request.command:
            case "outline":
                self._reply(peer, _outline(self._controls.state, self._controls.status()))
                return
            case "save":
                self._controls.save(request.argument).add_done_callback(lambda saving: self._saved(peer, saving))
                return
            case "stop":
                self._awaiting_end.append(peer)
                self._controls.ask_to_stop()
                return
            case "pause" | "resume":
                self._controls.set_paused(request.command == "pause")
            case "kick":
                self._controls.kick(request.argument or "")
        self._reply(peer, self._controls.status())

    def _saved(self, peer: int, saving: Future[Path]) -> None:
        error = saving.exception()
        self._reply(peer, None if error else str(saving.result()), error)

    def _reply(self, peer: int, result: object, error: BaseException | None = None) -> None:
        reply = Reply(str(error), isinstance(error, UsageError)) if error else Reply()
        self._router.send(peer, reply, msgspec.json.encode(result))


def _outline(state: GlobalState, status: Status) -> Outline:
    """From sizes alone, since this runs between rounds: nothing is encoded or copied."""
    config, buffer_bytes = state.config, sum(each.nbytes for each in state.replica.buffers.values())
    frozen_bytes = sum(each.nbytes for each in state.master.frozen.values())
    round_samples = status.local_steps * config.batch_size
    share = round_samples / (1 + sum(worker.state != "dead" for worker in status.workers))
    token_bytes = share * len(state.job.lease_payload(((0, _WEIGHED_SAMPLES),), config.seed)) / _WEIGHED_SAMPLES
    is_training = status.state == "running" and status.samples_per_s > 0
    return Outline(
        swarm=version(),
        state=status.state,
        needs_task=state.plan.recipe is None,
        download_bytes=state.replica.values.nbytes + buffer_bytes + frozen_bytes,
        up_bytes=state.merger.max_payload,
        down_bytes=Codec(codecs(config)[1], state.master.layout).capacity + buffer_bytes + round(token_bytes),
        round_s=round_samples / status.samples_per_s if is_training else None,
    )
