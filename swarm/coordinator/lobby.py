"""A new run of own loops, until its first worker has brought the model.

The workers and followers that connect meanwhile get no answer. Their greetings are kept, and handled once the run has
its state. If the worker that was asked for the model leaves or sends an unusable one, the next is asked.
"""

import logging
from typing import Any

from swarm import host
from swarm.bus import messages as m
from swarm.bus.router import Lost, Received, Router
from swarm.config import Config, min_local_steps
from swarm.coordinator.core import events as e
from swarm.coordinator.core.roster import refusal_of_hello
from swarm.coordinator.own_loop import LoopRecipe
from swarm.coordinator.recipe import warn_if_short
from swarm.errors import UsageError
from swarm.events import RunState, Status, Summary
from swarm.storage import files
from swarm.storage.run_dir import RunDir, RunRecord, stored_settings

log = logging.getLogger(__name__)

_BYTES_PER_PARAMETER = 4 * 4  # in fp32: the master weights, the replica, the outer momentum and the round's sum


class Lobby:
    def __init__(self, config: Config, run: RunDir, router: Router) -> None:
        assert config.steps is not None
        self._config, self._steps, self._router = config, config.steps, router
        self.greetings: dict[int, Received] = {}  # by peer, in the order of arrival
        self.commands: list[e.Event] = []  # such as a pause, which takes effect when the run starts
        self.recipe: LoopRecipe | None = None
        self._asked: tuple[int, str] | None = None  # the peer that is sending its model, and its name
        files.write_json(run.record_file, RunRecord(settings=stored_settings(config), steps=config.steps, recipe=None))
        log.info(
            "a new run in %s, of %s samples (%d steps of %d); the first worker brings the model",
            *(run.path, f"{config.steps * config.batch_size:,}", config.steps, config.batch_size),
        )
        warn_if_short(config, config.steps)

    def receive(self, item: Received | Lost) -> None:
        try:
            match item:
                case Lost():
                    self._forget(item.peer)
                case Received(message=m.Hello() as hello) if item.peer not in self.greetings:
                    self._on_hello(item, hello)
                case Received(message=m.Follow()) if item.peer not in self.greetings:
                    self.greetings[item.peer] = item
                case Received(message=m.Model() as header) if self._asked and item.peer == self._asked[0]:
                    self.recipe = LoopRecipe.offered(self._config, header, item.payload)
                case Received(message=m.Leave()):
                    self._dismiss(item.peer, m.Shutdown("goodbye"))
                case Received(message=message):
                    self._dismiss(item.peer, m.Refusal("bad_message", f"{type(message).__name__} is out of turn"))
        except UsageError as error:
            self._dismiss(item.peer, m.Refusal("other_model", str(error)))
        self._ask_for_a_model()

    def status(self, outcome: RunState | None) -> Status:
        is_paused = self.commands[-1:] == [e.PauseSet(True)]
        awaited = f"the model of {self._asked[1]}" if self._asked else "the first worker, which brings the model"
        return Status(
            state=outcome or ("paused" if is_paused else "waiting"),
            step=0,
            steps=self._steps,
            version=0,
            lr=0.0,
            loss=None,
            validation_loss=None,
            samples=0,
            samples_per_s=0.0,
            waiting_for=None if outcome or is_paused else awaited,
            last_checkpoint=None,
            workers=(),
            local_steps=min_local_steps(self._config),
        )

    def close(self, error: BaseException | None, keep_workers: bool) -> Summary | None:
        """The run has ended without a model."""
        reason = f"the run failed: {error}" if error else "the run stopped before it had a model"
        for peer in list(self.greetings):
            self._router.dismiss(peer, m.RESTARTING if keep_workers else m.Shutdown(reason, failed=True))
        if error:
            return None
        counts = ("step", "version", "samples", "parameters", "bytes_up", "bytes_down", "snapshot_bytes", "dense_bytes")
        zeros: dict[str, Any] = dict.fromkeys(counts, 0)
        return Summary(state="stopped", loss=None, validation_loss=None, seconds=0.0, **zeros)

    def _on_hello(self, greeting: Received, hello: m.Hello) -> None:
        if refusal := refusal_of_hello(hello, own_loop=True):
            self._dismiss(greeting.peer, refusal)
            return
        parameters = hello.loop_parameters or 0
        what = f"a coordinator for {parameters:,} trained parameters"
        host.require_memory(what, "run it on a larger machine, or train adapters", _BYTES_PER_PARAMETER * parameters)
        self.greetings[greeting.peer] = greeting

    def _ask_for_a_model(self) -> None:
        for peer, greeting in self.greetings.items():
            if self._asked is None and isinstance(greeting.message, m.Hello):
                self._asked = peer, greeting.message.name
                log.info("%s is sending its model", greeting.message.name)
                self._router.admit(peer, host.memory_limit() // 2)  # reading it makes a second copy
                self._router.send(peer, m.ModelWanted())

    def _dismiss(self, peer: int, message: m.Refusal | m.Shutdown) -> None:
        if isinstance(message, m.Refusal):
            log.warning("refused a worker: %s", message.reason)
        self._router.dismiss(peer, message)
        self._forget(peer)

    def _forget(self, peer: int) -> None:
        self.greetings.pop(peer, None)
        if self._asked and self._asked[0] == peer:
            self._asked = None
