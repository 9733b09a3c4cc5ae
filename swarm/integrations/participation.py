"""A trainer's part in a run, from one hook to another: what a plain loop has in its `with swarm.join(...)` block."""

import logging
import numbers
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from multiprocessing.context import get_spawning_popen
from typing import Any, NoReturn, Self

from torch import Tensor, nn

from swarm.errors import UsageError, holds_key
from swarm.loop.joined import JoinedRun, join
from swarm.options import short_repr

log = logging.getLogger(__name__)


class Participation:
    """It can join again after it has left. A copy or a pickle of it has not joined."""

    def __init__(self, join: str | os.PathLike[str] | None, options: dict[str, Any]) -> None:
        if not isinstance(join, str | os.PathLike | None):
            raise UsageError(f"SwarmCallback takes the join string or the path of join.txt, not {type(join).__name__}")
        self._join, self._options = join, options
        self.run: JoinedRun | None = None
        self.until_leaving = ExitStack()  # undoes what the callback has changed in the trainer
        self._warned_of: set[str] = set()

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        """A pickle may be written to disk, so it has the key only on its way to a child process, as for ddp_spawn."""
        is_secret = self._join is not None and holds_key(os.fsdecode(self._join))
        return type(self), (None if is_secret and get_spawning_popen() is None else self._join, self._options)

    def __deepcopy__(self, memo: object) -> Self:
        return type(self)(self._join, self._options)

    def join(self, model: nn.Module) -> JoinedRun:
        self._warned_of.clear()
        self.run = self.until_leaving.enter_context(join(self._join, model, **self._options))
        return self.run

    def leave(self, error: BaseException | None = None) -> None:
        """Hands in the steps that are not sent yet, or after an error drops them. Does nothing if it has not joined."""
        self.run = None
        self.until_leaving.__exit__(type(error) if error else None, error, None)

    @contextmanager
    def leaving_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.leave(error)
            raise

    def log(self, metrics: Mapping[Any, object]) -> None:
        """Passes on the numbers. A name that the run cannot take is no reason to end a training."""
        for name, value in metrics.items():
            is_scalar = isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex()
            if self.run and (is_scalar or isinstance(value, numbers.Real)):
                try:
                    self.run.log(**{str(name): value})  # type: ignore[arg-type]
                except UsageError as error:
                    self.warn_once("metrics", f"{short_repr(name)}, and any metric like it, is not sent: {error}")

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned_of:
            self._warned_of.add(topic)
            log.warning("%s", message)

    def replace(self, owner: object, name: str, value: object) -> None:
        """Sets an attribute of this one object, which may hide a method of its class, until the run is left."""
        own = vars(owner)
        if name in own:
            self.until_leaving.callback(own.__setitem__, name, own[name])
        else:
            self.until_leaving.callback(own.pop, name, None)
        own[name] = value


def refuse_sharding(method: str) -> NoReturn:
    raise UsageError(
        f"SwarmCallback does not work with {method}, which shards the weights or keeps its own copy of them: "
        "use DDP, or train the model as a swarm.Task with --parallel fsdp"
    )
