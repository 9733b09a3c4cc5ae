"""The run's socket, keys and join strings. A restart has the same port and keys, so old join strings work."""

import contextlib
import logging
import socket
import sys
import threading
from collections.abc import Callable, Iterator

import psutil

from swarm.bus.address import Address
from swarm.bus.keys import JoinString, Keys, find_join_string
from swarm.bus.messages import SHARED
from swarm.bus.router import Lost, Received, Router
from swarm.bus.socket_thread import Crashed
from swarm.config import Config, bind_address
from swarm.coordinator.upnp import PortMapping
from swarm.errors import SwarmError, UsageError
from swarm.monitor import directions
from swarm.storage.run_dir import Access, RunDir

log = logging.getLogger(__name__)

_WANTED_DESCRIPTORS = 16384


class Endpoint:
    def __init__(self, config: Config, run: RunDir, emit: Callable[[Received | Lost | Crashed], None]) -> None:
        self._run, self._own_loop = run, config.own_loop
        earlier, bind = run.access(), bind_address(config)
        advertised = Address.parse(config.advertise) if config.advertise else None
        if advertised and advertised.is_wildcard:
            raise UsageError(f"--advertise cannot be {advertised}: give the address that workers dial")
        self.keys = earlier.keys if earlier else Keys()
        self._earlier_join: JoinString | None = None
        with contextlib.suppress(UsageError):  # a damaged join.txt is written anew
            self._earlier_join = find_join_string(run.join_file, wait=lambda: False)
        _raise_descriptor_limit()
        try:
            port = bind.port or (earlier.port if earlier else 0)
            self.router = Router(bind._replace(port=port), self.keys, config.heartbeat_timeout, emit)
        except UsageError:
            if port == bind.port:
                raise
            self.router = Router(bind, self.keys, config.heartbeat_timeout, emit)
            log.warning("port %d is taken now, so the run has another", port)
        bound = self.router.address
        self.local = bound.from_here
        self._hosts = _own_hosts() if bound.is_wildcard else [bound.host]
        self._public, self._advertised = bound._replace(host=self._hosts[0]), advertised
        if advertised:
            self._public = advertised._replace(port=advertised.port or bound.port)
        self._mapping: PortMapping | None = None
        self._moved: str | None = None  # the warning, once the router has got another address
        self._writing = threading.Lock()  # the mapping's thread writes join.txt too

    @property
    def join(self) -> JoinString:
        return self.keys.join_string("worker", self._public)

    @property
    def warnings(self) -> tuple[str, ...]:
        return tuple(filter(None, (self._moved, self._mapping.warning))) if self._mapping else ()

    def open_port(self) -> None:
        """With --advertise, as for a dynamic DNS name, that stays the address in join strings."""
        self._mapping = PortMapping(self.router.address, self._public.port, self._on_moved)
        self._public = self._public if self._advertised else self._mapping.address

    def close_port(self) -> None:
        if self._mapping:
            self._mapping.close()

    def withdraw_outdated(self) -> None:
        """A copied run directory has join files that lead to the original run. Without them, workers wait for ours."""
        control = self.keys.join_string("control", self.local)
        with contextlib.suppress(FileNotFoundError):
            if self._run.control_file.read_bytes().strip() != control.reveal().encode():
                for file in (self._run.join_file, self._run.control_file):
                    file.unlink(missing_ok=True)

    def publish(self) -> None:
        self._store()
        for line in self._directions():
            log.info("%s", line)
        if self._earlier_join and self._earlier_join.address != self._public:
            log.warning(
                "the run's address was %s and is %s now. Workers that wait and join strings that were sent have the "
                "old one: send %s again, or what `swarm invite` prints now",
                *(self._earlier_join.address, self._public, SHARED),
            )

    def set_keys(self, keys: Keys) -> None:
        """They are on disk before they hold, so that no restart brings a revoked key back."""
        try:
            self._store(keys)
        except OSError as error:
            raise SwarmError(f"cannot store the keys in {self._run.path}: {error.strerror}") from None
        self.router.set_keys(keys)

    def invitation(self, name: str) -> JoinString:
        return self.keys.invitation(name, self._public)

    def _store(self, keys: Keys | None = None) -> None:
        with self._writing:
            keys = keys or self.keys
            self._run.write_access(Access(keys, self.router.address.port), self._public, self.local)
            self.keys = keys

    def _on_moved(self, address: Address) -> None:
        if not self._advertised:
            self._public = address
            with contextlib.suppress(OSError):  # `swarm invite` writes it again, and reports a failure
                self._store()
            self._moved = (
                f"the router's public address is {address.host} now, so join strings with the old one fail: "
                "`swarm invite` prints new ones"
            )
            log.warning("%s", self._moved)

    def _directions(self) -> Iterator[str]:
        bound, public, own_loop = self.router.address, self._public, self._own_loop
        task = directions.task_of(self._run.record())
        is_direct = not (self._advertised or self._mapping)
        # Many home routers do not forward their public address from inside the LAN.
        here = directions.join_here(self._run.join_file, task, own_loop, None if is_direct else str(self.local))
        yield f"listening on {bound}; add a worker here with: {here}"
        if public.is_loopback:
            yield "only this machine can reach it" + "; --bind 0.0.0.0:PORT admits others" * bound.is_loopback
            return
        there = directions.join_elsewhere(SHARED, task, own_loop)
        yield f"on a machine that reaches {public}, with a copy of {SHARED}: {there}"
        yield f"to give somebody a key of their own: {directions.invite(self._run.path)}"
        if self._mapping:
            yield f"the router forwards {self._mapping.address} to this machine until the run ends"
        elif is_direct and self._hosts[1:]:
            others = ", ".join(self._hosts[1:])
            yield f"this machine is also {others}; --advertise HOST:{bound.port} puts another address in {SHARED}"
        elif not is_direct and bound.is_loopback:
            yield f"a tunnel must lead from {public} to {bound}; without one, give --bind 0.0.0.0:{bound.port}"
        elif not is_direct and (public.host not in self._hosts or public.port != bound.port):
            yield f"{public} must lead to port {bound.port} of this machine"


def _own_hosts() -> list[str]:
    """This machine's IPv4 addresses, found without sending anything. Container bridges are a last resort."""
    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    hosts = [
        (name.startswith(("docker", "br-", "virbr", "veth", "vEthernet")), entry.address)
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if name in up and entry.family == socket.AF_INET and not entry.address.startswith(("127.", "169.254."))
    ]
    return [host for is_inner, host in hosts if not is_inner] or [host for _, host in hosts] or ["127.0.0.1"]


def _raise_descriptor_limit() -> None:
    """A ROUTER socket that runs out of file descriptors reports nothing and spins."""
    if sys.platform == "win32":
        return
    with contextlib.suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < _WANTED_DESCRIPTORS:
            wanted = _WANTED_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _WANTED_DESCRIPTORS)
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
