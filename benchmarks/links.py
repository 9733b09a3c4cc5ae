"""Hosts on one machine: network namespaces around a bridge, behind slow and distant links. Linux, as root."""

import ctypes
import os
import secrets
import shutil
import socket
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from benchmarks import delay, harness

_CLONE_NEWUTS, _CLONE_NEWNET = 0x04000000, 0x40000000
_QUEUE_MS = 100


class Link(NamedTuple):
    mbit: float  # of each leaf, in each direction
    round_trip_ms: float  # between any two hosts, so that a star and an all-reduce meet the same delay


class Host(NamedTuple):
    namespace: str
    address: str

    def enter(self) -> None:
        """Move this process there, before it has threads or sockets. Peers that advertise its name find it too."""
        libc = ctypes.CDLL(None, use_errno=True)
        with open(f"/run/netns/{self.namespace}") as namespace:
            if libc.setns(namespace.fileno(), _CLONE_NEWNET) or libc.unshare(_CLONE_NEWUTS):
                raise OSError(ctypes.get_errno(), f"cannot enter {self.namespace}")
        socket.sethostname(self.address)
        os.environ["GLOO_SOCKET_IFNAME"] = "eth0"


def objection() -> str | None:
    if shutil.which("ip") and shutil.which("tc") and os.path.exists("/dev/net/tun") and os.geteuid() == 0:
        return None
    return "shaping links takes Linux, iproute2, /dev/net/tun and root"


@contextmanager
def star(leaves: int, link: Link | None) -> Iterator[list[Host]]:
    """The hub, then the leaves. Nothing leads outside."""
    token = secrets.token_hex(4)
    hub, *others = hosts = [Host(f"swarm-{token}-{index}", f"10.77.0.{index + 1}") for index in range(leaves + 1)]
    with ExitStack() as undo:
        for host in hosts:
            _run(f"ip netns add {host.namespace}")
            undo.callback(_run, f"ip netns delete {host.namespace}")
        _run(f"ip -n {hub.namespace} link add name eth0 type bridge")
        for index, host in enumerate(others):
            _run(f"ip -n {hub.namespace} link add name port{index} type veth peer name eth0 netns {host.namespace}")
            _run(f"ip -n {hub.namespace} link set dev port{index} master eth0 up")
            for end, device in ((hub, f"port{index}"), (host, "eth0")) if link else ():
                _limit(end, device, link.mbit)
        for host in hosts:
            _run(f"ip -n {host.namespace} address add {host.address}/24 dev eth0")
            for device in ("lo", "eth0"):
                _run(f"ip -n {host.namespace} link set dev {device} up")
            if link and link.round_trip_ms:
                _delay(host, link.round_trip_ms / 2000, undo)
        yield hosts


def _limit(host: Host, device: str, mbit: float) -> None:
    burst = max(4000, round(mbit * 1e6 / 8 / 250))  # 4 ms of traffic, so that no message goes as a single burst
    limits = f"rate {mbit}mbit burst {burst} latency {_QUEUE_MS}ms"
    _run(f"tc -n {host.namespace} qdisc add dev {device} root tbf {limits}")


def _delay(host: Host, seconds: float, undo: ExitStack) -> None:
    _run(f"ip -n {host.namespace} tuntap add dev delay0 mode tun")
    _run(f"ip -n {host.namespace} link set dev delay0 txqueuelen 10000 up")
    _run(f"ip -n {host.namespace} route add 10.77.0.0/25 dev delay0 src {host.address}")  # narrower than eth0's
    _run(f"ip netns exec {host.namespace} sysctl -q net.ipv4.conf.all.rp_filter=0 net.ipv4.conf.eth0.rp_filter=0")
    line = harness.start(_hold_packets, host, seconds)
    undo.callback(line.join)
    undo.callback(line.kill)


def _hold_packets(host: Host, seconds: float) -> None:
    host.enter()
    delay.hold_packets("delay0", "eth0", seconds)


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True)
