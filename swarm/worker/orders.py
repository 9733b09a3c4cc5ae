"""What rank 0 of a worker tells its other ranks. All of them then carry it out together."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import msgspec
from msgspec import Struct

from swarm.bus.messages import Lease
from swarm.bus.plan import Plan
from swarm.errors import NonFiniteError
from swarm.options import Options
from swarm.parallel.group import Group

Part = Literal["frozen", "weights", "buffers"]


class Build(Struct, tag=True):
    plan: Plan
    options: Options
    name: str


class Train(Struct, tag=True):
    lease: Lease
    payload: bytes  # only with the first sample
    start: int
    outdated: tuple[Part, ...]  # to take from rank 0 before


class Do(Struct, tag=True):
    what: Literal["collect", "take_gradient", "check_model", "start_afresh", "stop"]


Order = Build | Train | Do


class Orders:
    def __init__(self, group: Group) -> None:
        self.group = group
        self._is_under_way = False

    @contextmanager
    def giving(self, order: Order) -> Iterator[None]:
        """Only a NonFiniteError comes on every rank at once. After any other, the ranks are out of step for good."""
        self._is_under_way = True
        self.group.order(msgspec.msgpack.encode(order))
        try:
            yield
        except NonFiniteError:
            self._is_under_way = False
            raise
        self._is_under_way = False

    def dismiss(self) -> None:
        if not self._is_under_way:
            self.group.order(msgspec.msgpack.encode(Do("stop")))

    def __iter__(self) -> Iterator[Order]:
        while (order := msgspec.msgpack.decode(self.group.next_order(), type=Order)) != Do("stop"):
            yield order
