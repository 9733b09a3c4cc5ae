"""Answers the requests of `swarm status`, `pause`, `save`, `stop`, `doctor` and the other commands."""

from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from swarm.bus.messages import OWNER, Reply, Request, RunOutline
from swarm.errors import SwarmError, UsageError
from swarm.events import Summary
from swarm.packages import version

if TYPE_CHECKING:
    from swarm.coordinator.server import Server

_OPEN_TO_WORKERS = ("status", "outline")
_WEIGHED_SAMPLES = 8


class ControlHandler:
    """`status` is answered on the socket's thread, from the published status. The rest run on the server's thread."""

    def __init__(self, server: "Server") -> None:
        self._server, self._router = server, server.endpoint.router
        self._marks = set(server.run.ids())
        self._awaiting_end: list[int] = []

    def answer(self, peer: int, invitation: str, request: Request) -> None:
        if request.run_dir and self._marks.isdisjoint(request.run_dir):
            self._router.send(peer, Reply("this is the coordinator of another directory", other_run_dir=True))
            return
        try:
            if request.command not in _OPEN_TO_WORKERS and invitation != OWNER:
                raise UsageError(f"{request.command} needs the control key, which stays in the run directory")
            self._run(peer, request)
        except SwarmError as error:
            self._reply(peer, None, error)

    def announce_end(self, summary: Summary | None, error: BaseException | None) -> None:
        """`stop` is answered only when the checkpoint is safe."""
        for peer in self._awaiting_end:
            self._reply(peer, summary, error)

    def _run(self, peer: int, request: Request) -> None:
        match request.command:
            case "outline":
                self._reply(peer, self._outline())
                return
            case "save":
                self._server.save(request.argument).add_done_callback(lambda saving: self._saved(peer, saving))
                return
            case "stop":
                self._awaiting_end.append(peer)
                self._server.ask_to_stop(request.keep_workers)
                return
            case "pause" | "resume":
                self._server.set_paused(request.command == "pause")
            case "kick":
                self._server.kick(request.argument or "")
            case "invite":
                self._server.invite(request.argument or "")
            case "revoke":
                self._server.revoke(request.argument or "")
        self._reply(peer, self._server.status())

    def _outline(self) -> RunOutline:
        """What joining would cost a worker. From sizes alone, since this runs between rounds."""
        status = self._server.status()
        if self._server.lobby:
            return RunOutline(version(), status.state, False, 0, 0, 0, None, own_loop=True)
        state = self._server.state
        buffer_bytes = sum(each.nbytes for each in state.replica.buffers.values())
        frozen_bytes = sum(each.nbytes for each in state.master.constants().values()) + state.recipe.base_bytes
        round_samples = status.local_steps * state.config.batch_size
        share = round_samples / (1 + sum(worker.state != "dead" for worker in status.workers))
        token_bytes = share * len(state.recipe.lease_payload(((0, _WEIGHED_SAMPLES),))) / _WEIGHED_SAMPLES
        is_training = status.state == "running" and status.samples_per_s > 0
        return RunOutline(
            swarm=version(),
            state=status.state,
            needs_user_code=state.recipe.needs_user_code,
            download_bytes=state.replica.values.nbytes + buffer_bytes + frozen_bytes,
            up_bytes=state.merger.max_payload,
            down_bytes=state.down_codec.capacity + buffer_bytes + round(token_bytes),
            round_s=round_samples / status.samples_per_s if is_training else None,
            own_loop=state.config.own_loop,
        )

    def _saved(self, peer: int, saving: Future[Path]) -> None:
        error = saving.exception()
        self._reply(peer, None if error else str(saving.result()), error)

    def _reply(self, peer: int, result: object, error: BaseException | None = None) -> None:
        reply = Reply(str(error), isinstance(error, UsageError)) if error else Reply()
        self._router.send(peer, reply, msgspec.json.encode(result))
