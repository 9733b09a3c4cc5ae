"""The queue from which the server's thread takes its work: messages from the socket, and commands from any thread."""

from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, TypeVar

from swarm.bus.router import Lost, Received
from swarm.bus.socket_thread import Crashed

T = TypeVar("T")

_WAKE_S = 0.02


class Command(NamedTuple):
    action: Callable[[], Any]
    done: Future[Any]

    def run(self) -> None:
        try:
            self.done.set_result(self.action())
        except BaseException as error:
            self.done.set_exception(error)


Item = Received | Lost | Crashed | Command


class Inbox(SimpleQueue[Item]):
    is_closed = False

    def call(self, action: Callable[[], T]) -> T:
        """Have the server's thread run `action` between two messages, and wait for the result."""
        done: Future[T] = Future()
        self.put(Command(action, done))
        if self.is_closed:  # checked after the put, so that this thread or the server's runs the command
            self.close()
        while not wait([done], _WAKE_S).done:  # an untimed wait misses a Ctrl-C that comes just as it begins
            pass
        return done.result()

    def close(self) -> None:
        """Once the run is over no command changes anything, so any thread may run those that are still queued."""
        self.is_closed = True
        with suppress(Empty):
            while True:
                if isinstance(item := self.get_nowait(), Command):
                    item.run()
