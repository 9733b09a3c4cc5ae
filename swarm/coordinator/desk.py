"""Answers the command line's requests."""

from concurrent.futures import Future
from pathlib import Path
from typing import Protocol

import msgspec

from swarm.bus.messages import Outline, Reply, Request
from swarm.bus.router import Router
from swarm.checkpoint.run_dir import RunDir
from swarm.errors import SwarmError, UsageError
from swarm.events import Status, Summary

_OPEN_TO_WORKERS = ("status", "outline")


class Controls(Protocol):
    def status(self) -> Status: ...
    def outline(self) -> Outline: ...
    def set_paused(self, paused: bool) -> None: ...
    def kick(self, name: str) -> None: ...
    def save(self, path: str | None) -> Future[Path]: ...
    def ask_to_stop(self) -> None: ...


class Desk:
    def __init__(self, controls: Controls, router: Router, run: RunDir) -> None:
        self._controls, self._router = controls, router
        self._marks = set(run.marks())
        self._awaiting_end: list[int] = []

    def answer(self, peer: int, may_control: bool, request: Request) -> None:
        if request.run_dir and self._marks.isdisjoint(request.run_dir):
            self._router.send(peer, Reply("this is the coordinator of another directory", other_run_dir=True))
            return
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
                self._reply(peer, self._controls.outline())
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
