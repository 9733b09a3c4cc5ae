"""Journeys behind a router that runs miniupnpd."""

import json
import re
import shutil
import sys
import time

from tests.machines.machine import until
from tests.machines.network import Link, start_upnp, upnp_leases

# Neither miniupnpd nor swarm takes an address that is reserved for examples. These lead nowhere from a namespace.
PUBLIC, MOVED = "11.0.0.5", "11.0.0.6"
_TINY = "--layers 1 --width 16 --heads 2 --context 8 --steps 100000"
# The command as it is, but renewing every second.
_HURRIED = "import swarm.coordinator.upnp as upnp, swarm.cli as cli; upnp.RENEW_S = 1; cli.main()"
_OPEN = (
    "from swarm.bus.address import Address; from swarm.coordinator.upnp import PortMapping; import sys; "
    "sys.tracebacklimit = 0; PortMapping(Address('0.0.0.0', 7000), 7000, print)"
)


def _home(network):
    internet = network.switch("internet")
    switch, router = network.home("our", internet, PUBLIC)
    network.plug(network.machine("coordinator"), switch, "192.168.1.10", gateway="192.168.1.1")
    return internet, switch, router


def _add_friend(network, internet, name, public, link=None):
    theirs, _ = network.home(name, internet, public)
    network.plug(machine := network.machine(name), theirs, "192.168.1.20", link, gateway="192.168.1.1")
    return machine


def friends(network, reader):
    link, (internet, _, router) = Link(16, 4), _home(network)
    here = network.machines["coordinator"]
    first = _add_friend(network, internet, "first friend's machine", "11.0.0.71", link)
    second = _add_friend(network, internet, "second friend's machine", "11.0.0.72")
    start_upnp(router)

    reader.turn_to("Inviting friends")
    coordinator = reader.starts_coordinator(rf"{PUBLIC}:\d+")
    ((port, (host, _)),) = upnp_leases(router).items()
    assert host == "192.168.1.10" and f"the router forwards {PUBLIC}:{port} " in coordinator.output
    keys = []
    for name, machine in (("friend1", first), ("friend2", second)):
        assert "can be reached only" not in reader.types("swarm invite").ends()
        shutil.copy(here.home / f"{name}.txt", machine.home)
        keys += {*re.findall(rf"swarm://{PUBLIC}:{port}/\S+", (machine.home / f"{name}.txt").read_text())}
    assert len({*keys}) == 2
    reader.asks_doctor(link, keys[0])
    stays, goes = reader.starts_worker(as_told=False), reader.starts_worker(as_told=False)
    shown = reader.types("swarm status").ends()
    for worker, name in ((stays, "friend1"), (goes, "friend2")):
        assert re.search(rf"^{worker.name} +{name} +active", shown, re.MULTILINE), shown

    reader.turn_to("Restarting with other settings")
    assert "the workers keep dialling" in reader.types("swarm stop").ends()
    assert upnp_leases(router) == {}, "the port stayed open"
    coordinator.ends()
    before = reader.status()
    coordinator = reader.starts_coordinator(f"{PUBLIC}:{port}")
    for worker in (stays, goes):
        worker.says("keeps its model and its optimizer's state")
        reader.sees_samples_from(worker)
    after = reader.status()
    assert 0 < after["lr"] <= 5e-4 and sum(each["samples"] for each in after["invitations"]) == after["samples"]
    assert after["samples"] > before["samples"] > 0
    last_commit = json.loads((here.home / "runs/a/metrics.jsonl").read_text().splitlines()[-2])
    assert last_commit["snapshot_bytes"] == _snapshot_bytes(here, before["version"]), "a kept worker downloaded again"

    reader.turn_to("Revoking a key")
    reader.types("swarm revoke").ends()
    assert "has revoked its invitation" in goes.ends(1)
    told = re.search(r"swarm worker \S+", (second.home / "friend2.txt").read_text())[0]
    assert "refused the key" in second.start(told).ends(1)
    reader.copies_join_file(second.name)
    assert "friend1" in second.do("swarm status join.txt")
    reader.types("swarm revoke").ends()
    reader.is_refused(second.name, "swarm status join.txt", "refused the key")
    reader.sees_samples_from(stays)
    assert stays.output.count("joined after round") == 2, "the other friend was disturbed"

    coordinator.interrupt()
    assert "--keep-workers" in coordinator.ends()
    stays.ends()
    assert upnp_leases(router) == {}, "the port stayed open"
    logs = [each.output for each in (coordinator, stays, goes)]
    assert not any(key[-40:] in log for key in keys for log in logs), "a key was logged"


def _snapshot_bytes(machine, version):
    lines = map(json.loads, (machine.home / "runs/a/metrics.jsonl").read_text().splitlines())
    return next(line["snapshot_bytes"] for line in lines if line["version"] == version)


def routers(network, reader):
    """Routers that refuse, restart or get another address. The guide has their messages, and no commands for them."""
    internet, switch, router = _home(network)
    here, neighbour = network.machines["coordinator"], network.machine("neighbour")
    network.plug(neighbour, switch, "192.168.1.30", gateway="192.168.1.1")
    friend = _add_friend(network, internet, "friend", "11.0.0.71")
    opening = f'{sys.executable} -c "{_OPEN}"'

    def set_public(address):
        router.do(f"ip address flush dev wan; ip address add {address}/24 dev wan")

    reader.turn_to("When it does not work")
    reader.is_refused("coordinator", f"swarm coordinator {_TINY} --open-port", "no router answered by UPnP")
    daemon = start_upnp(router, "deny 0-65535 192.168.1.10/32 0-65535")
    reader.is_refused("coordinator", opening, "refused to forward port")
    daemon.interrupt()
    set_public("100.64.3.4")
    daemon = start_upnp(router)
    reader.is_refused("coordinator", opening, "has no public address")
    daemon.interrupt()
    set_public(PUBLIC)
    daemon = start_upnp(router)
    neighbour.start(opening).ends()
    reader.is_refused("coordinator", opening, "to another machine or program already")
    assert upnp_leases(router)[7000][0] == "192.168.1.30"

    flags = f"{_TINY} --run-dir run --open-port --bind 0.0.0.0:7001"
    coordinator = here.start(f'{sys.executable} -c "{_HURRIED}" coordinator {flags}')
    coordinator.says(f"the router forwards {PUBLIC}:7001 ")
    _, ends_at = upnp_leases(router)[7001]
    assert 0 < ends_at - time.time() <= 1201
    until(lambda: upnp_leases(router).get(7001, ("", 0))[1] > ends_at, "a renewal")
    daemon.interrupt()
    coordinator.says("cannot renew the port forwarding")
    assert "was not renewed" in here.do("swarm status run")
    set_public(MOVED)
    start_upnp(router)
    coordinator.says(f"the router's public address is {MOVED} now")
    (friend.home / "invitation.txt").write_text(here.do("swarm invite run friend"))
    shown = friend.do("swarm status invitation.txt")
    assert f"public address is {MOVED} now" in shown and "was not renewed" not in shown
    here.do("swarm stop run")
    assert upnp_leases(router) == {}, "the port stayed open"
    coordinator.ends()
