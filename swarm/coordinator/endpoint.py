"""The run's socket and join string. A restart binds the same port with the same keys, so old join strings work."""

import contextlib
import logging
import os
import re
import shlex
import socket
import sys
from collections.abc import Callable, Iterator

import psutil

from swarm.bus.address import Address
from swarm.bus.keys import Keys
from swarm.bus.router import Lost, Received, Router
from swarm.bus.socket_thread import Crashed
from swarm.config import Config
from swarm.errors import UsageError
from swarm.storage.run_dir import Access, RunDir

log = logging.getLogger(__name__)

_WANTED_DESCRIPTORS = 16384


class Endpoint:
    def __init__(self, config: Config, run: RunDir, emit: Callable[[Received | Lost | Crashed], None]) -> None:
        self._run, self._task, self._own_loop = run, config.task, config.own_loop
        earlier, bind = run.access(), Address.parse(config.bind)
        advertised = Address.parse(config.advertise) if config.advertise else None
        if advertised and advertised.is_wildcard:
            raise UsageError(f"--advertise cannot be {advertised}: give the address that workers dial")
        self._keys = earlier.keys if earlier else Keys()
        _raise_descriptor_limit()
        try:
            port = bind.port or (earlier.port if earlier else 0)
            self.router = Router(bind._replace(port=port), self._keys, config.heartbeat_timeout, emit)
        except UsageError:
            if port == bind.port:
                raise
            self.router = Router(bind, self._keys, config.heartbeat_timeout, emit)
            log.warning("port %d is taken now, so workers need the new join string", port)
        bound = self.router.address
        self.local = bound._replace(host="::1" if bound.is_ipv6 else "127.0.0.1") if bound.is_wildcard else bound
        self._hosts = _own_hosts() if bound.is_wildcard else [bound.host]
        public = bound._replace(host=self._hosts[0])
        self._is_direct = advertised is None
        if advertised:
            public = advertised._replace(port=advertised.port or bound.port)
        self.join = self._keys.join_string("worker", public)
        self._control = self._keys.join_string("control", self.local)

    def withdraw_outdated(self) -> None:
        """A copied run directory has join files that lead to the original run. Without them, workers wait for ours."""
        with contextlib.suppress(FileNotFoundError):
            if self._run.control_file.read_bytes().strip() != self._control.reveal().encode():
                for file in (self._run.join_file, self._run.control_file):
                    file.unlink(missing_ok=True)

    def publish(self) -> None:
        access = Access(self._keys, self.router.address.port)
        self._run.write_access(access, self.join, self._control)
        for line in self._directions():
            log.info("%s", line)

    def _directions(self) -> Iterator[str]:
        bound, public, file = self.router.address, self.join.address, self._run.join_file
        # Many home routers do not forward their public address from inside the LAN.
        shortcut = "" if self._is_direct else f" --connect {_quoted(str(self.local))}"
        here = f"swarm worker {_quoted(str(file))}{shortcut}{self._task_flag(as_given=True)}"
        there = f"swarm worker {file.name}{self._task_flag(as_given=False)}"
        if self._own_loop:
            shortcut = "" if self._is_direct else f", connect={str(self.local)!r}"
            here, there = f"swarm.join({str(file)!r}, model{shortcut})", f"swarm.join({file.name!r}, model)"
        yield f"listening on {bound}; add a worker here with: {here}"
        if public.is_loopback:
            yield "only this machine can reach it" + "; --bind 0.0.0.0:PORT admits others" * bound.is_loopback
            return
        yield f"on a machine that reaches {public}, with a copy of {file.name}: {there}"
        if self._is_direct and self._hosts[1:]:
            others = ", ".join(self._hosts[1:])
            yield f"this machine is also {others}; --advertise HOST:{bound.port} puts another address in {file.name}"
        elif not self._is_direct and bound.is_loopback:
            yield f"a tunnel must lead from {public} to {bound}; without one, give --bind 0.0.0.0:{bound.port}"
        elif not self._is_direct and (public.host not in self._hosts or public.port != bound.port):
            yield f"{public} must lead to port {bound.port} of this machine"

    def _task_flag(self, as_given: bool) -> str:
        """On another machine the task's file lies in another folder, so only its name is given."""
        if self._task is None:
            return ""
        return f" --task {_quoted(self._task if as_given else os.path.basename(self._task))}"


def _quoted(word: str) -> str:
    """For this system's shell. Windows' cmd knows only double quotes, which no path there can hold."""
    if sys.platform == "win32":
        return word if re.fullmatch(r"[\w.:/\\-]+", word) else f'"{word}"'
    return shlex.quote(word)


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
