"""Machines, and the switches, shaped cables, routers and ssh servers between them. Nothing leads outside."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from tests.machines.machine import UNSHARE, Machine

_TOOLS = {
    "unshare": "util-linux",
    "nsenter": "util-linux",
    "ip": "iproute2",
    "tc": "iproute2",
    "nft": "nftables",
    "curl": "curl",
    "ssh": "openssh-client",
    "sshd": "openssh-server",
    "miniupnpd": "miniupnpd-nftables",
}
_TRIAL = """
ip link add name switch type bridge
ip link add name one type veth peer name other
tc qdisc add dev one root tbf rate 1mbit burst 4000 latency 100ms
nft 'add table ip trial; add chain ip trial out { type nat hook postrouting priority 100; masquerade; }'
"""
# Like most home routers, it drops unsolicited packets, and does not forward its public address from inside.
_ROUTER = """
table ip home {
    chain arriving { type nat hook prerouting priority -100; }
    chain leaving { type nat hook postrouting priority 100; oifname "wan" masquerade; }
    chain own { type filter hook input priority 0; policy drop; }
    chain passing { type filter hook forward priority 0; iifname "wan" ct state new ct status ! dnat drop; }
}
"""
# The chains that miniupnpd fills, and the way to it from inside.
_UPNP_RULES = """
table inet upnp {
    chain forwarding { }
    chain arriving { }
    chain leaving { }
    chain forward { type filter hook forward priority 0; }
    chain prerouting { type nat hook prerouting priority -100; }
    chain postrouting { type nat hook postrouting priority 100; }
}
flush table inet upnp
add rule inet upnp forward jump forwarding
add rule inet upnp prerouting jump arriving
add rule inet upnp postrouting jump leaving
add rule ip home own iifname "lan" accept
"""
_MINIUPNPD = """
ext_ifname=wan
listening_ip=lan
enable_upnp=yes
enable_natpmp=no
secure_mode=yes
uuid=00000000-0000-0000-0000-000000000001
lease_file=/run/upnp.leases
upnp_table_name=upnp
upnp_nat_table_name=upnp
upnp_forward_chain=forwarding
upnp_nat_chain=arriving
upnp_nat_postrouting_chain=leaving
{more}
allow 1024-65535 192.168.1.0/24 1024-65535
deny 0-65535 0.0.0.0/0 0-65535
"""
_SSHD = """
HostKey {home}/.ssh/host
AuthorizedKeysFile /run/authorized_keys
PasswordAuthentication no
PidFile none
GatewayPorts {gateway_ports}
"""


class Link(NamedTuple):
    down_mbit: float
    up_mbit: float


def objection():
    """The reason why these networks cannot be made on this machine, or None if they can."""
    if sys.platform != "linux" or os.geteuid() != 0:
        return "it takes Linux and root"
    if missing := sorted({package for tool, package in _TOOLS.items() if not shutil.which(tool)}):
        return f"install {' '.join(missing)}"
    trial = subprocess.run([*UNSHARE, "sh", "-ec", _TRIAL], capture_output=True, text=True)
    return f"this system refuses namespaces, shaping or NAT: {trial.stderr.strip()}" if trial.returncode else None


class Network(ExitStack):
    def __init__(self):
        super().__init__()
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="swarm-machines-")))
        self.machines, self._cables = {}, 0

    def __exit__(self, kind, *error):
        for machine in self.machines.values() if kind else ():
            for process in machine.processes:
                print(f"--- {machine.name}: {process.text}\n{process.output[-2000:]}", file=sys.stderr)
        return super().__exit__(kind, *error)

    def machine(self, name):
        self.machines[name] = Machine(name, self._folder / name.replace(" ", "-"))
        self.callback(self.machines[name].close)
        return self.machines[name]

    def switch(self, name):
        switch = self.machine(name)
        switch.do("ip link add name switch type bridge; ip link set switch up")
        return switch

    def plug(self, machine, switch, address, link=None, device="eth0", gateway=None):
        self._cables += 1
        port = f"port{self._cables}"
        ends = f"name {device} netns {machine.pid} type veth peer name {port} netns {switch.pid}"
        subprocess.run(f"ip link add {ends}".split(), check=True)
        switch.do(f"ip link set {port} master switch up")
        machine.do(f"ip address add {address}/24 dev {device}; ip link set {device} up")
        if gateway:
            machine.do(f"ip route add default via {gateway}")
        if link:
            switch.do(_shaping(port, link.down_mbit))
            machine.do(_shaping(device, link.up_mbit))

    def home(self, name, internet, public):
        """A switch for 192.168.1.x, and the router at 192.168.1.1 that hides it behind `public`."""
        switch, router = self.switch(f"{name} switch"), self.machine(f"{name} router")
        self.plug(router, switch, "192.168.1.1", device="lan")
        self.plug(router, internet, public, device="wan")
        (router.home / "rules").write_text(_ROUTER)
        router.do("echo 1 > /proc/sys/net/ipv4/ip_forward; nft -f rules")
        return switch, router


def forward(router, port, address):
    router.do(f"nft add rule ip home arriving iifname wan tcp dport {port} dnat to {address}")


def start_upnp(router, more=""):
    """As a router that has just booted, and so forwards nothing. `more` is for its configuration."""
    (router.home / "upnp-rules").write_text(_UPNP_RULES)
    (router.home / "miniupnpd.conf").write_text(_MINIUPNPD.format(more=more))
    router.do("rm -f /run/upnp.leases; nft -f upnp-rules")
    daemon = router.start("miniupnpd -d -f miniupnpd.conf -P /run/miniupnpd.pid")
    daemon.reaches(lambda: router.do("ss -Hlun sport = :1900") and "HTTP listening" in daemon.output, "its sockets")
    return daemon


def upnp_leases(router):
    """Each forwarded port's machine, and the Unix time at which its lease ends."""
    rows = (line.split(":") for line in router.do("cat /run/upnp.leases 2>/dev/null || true").splitlines())
    return {int(port): (host, int(ends_at)) for _, port, host, _, ends_at, *_ in rows}


def allow_logins(server, address, clients):
    """Throwaway keys, with which each client logs in as `me` and is asked nothing."""
    host_key = _new_key(server, "host")
    for client in clients:
        server.do(f"echo '{_new_key(client, 'id_ed25519')}' >> /run/authorized_keys; chmod 644 /run/authorized_keys")
        (client.home / ".ssh/known_hosts").write_text(f"{address} {host_key}\n")


def start_sshd(server, gateway_ports="no"):
    (server.home / "sshd_config").write_text(_SSHD.format(home=server.home, gateway_ports=gateway_ports))
    server.do("mkdir -p -m 755 /run/sshd")
    sshd = server.start(f"{shutil.which('sshd')} -D -e -f {server.home}/sshd_config")
    sshd.says("Server listening on 0.0.0.0")
    return sshd


def _new_key(machine, name):
    return machine.do(f"mkdir -p .ssh; ssh-keygen -q -t ed25519 -N '' -f .ssh/{name}; cat .ssh/{name}.pub").strip()


def _shaping(device, mbit):
    burst = max(4000, round(mbit * 1e6 / 8 / 250))  # 4 ms of traffic
    return f"tc qdisc add dev {device} root tbf rate {mbit}mbit burst {burst} latency 100ms"
