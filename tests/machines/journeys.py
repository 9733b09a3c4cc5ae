"""Each journey builds a network that the guide describes, and runs the matching sections of the guide on it."""

import re
import shutil

from tests.machines.guide import ROOT
from tests.machines.machine import until
from tests.machines.network import Link, allow_logins, forward, start_sshd
from tests.machines.upnp import friends, routers


def lan(network, reader):
    link, switch = Link(20, 20), network.switch("switch")
    here, there = network.machine("coordinator"), network.machine("worker")
    network.plug(here, switch, "192.168.1.10")
    network.plug(there, switch, "192.168.1.20", link)

    reader.turn_to("On one network")
    coordinator = reader.starts_coordinator("192.168.1.10:7000")
    reader.copies_join_file("worker")
    reader.asks_doctor(link)
    worker = reader.starts_worker()
    assert re.search(rf"^{worker.name} +active", reader.types("swarm status").ends(), re.MULTILINE)

    _watch(reader, here, there, worker)
    _leave_stop_and_resume(reader, coordinator, worker)

    reader.turn_to("Your own task")
    for machine in (here, there):
        shutil.copy(ROOT / "examples/classifier.py", machine.home / "my_task.py")
    reader.starts_coordinator("192.168.1.10:7000")
    reader.is_refused("worker", "swarm status join.txt", "the handshake failed")
    reader.copies_join_file("worker")
    reader.starts_worker()


def _watch(reader, here, there, worker):
    reader.turn_to("Watching from elsewhere")
    allow_logins(here, "192.168.1.10", [there])
    start_sshd(here)
    assert worker.name in reader.types("swarm status").ends()
    reader.types("swarm dashboard").says("http://127.0.0.1:8600/")
    reader.types("ssh").reaches(lambda: there.listens(8600), "a tunnel")
    assert "<html" in there.do("curl -fsS http://127.0.0.1:8600/")
    assert worker.name in there.do("curl -fsS http://127.0.0.1:8600/metrics")


def _leave_stop_and_resume(reader, coordinator, worker):
    reader.turn_to("Leaving, stopping and resuming")
    worker.interrupt()
    worker.ends()
    coordinator.says(f"{worker.name} left")
    worker = reader.sees_samples_from(reader.repeats(worker.command))
    step = int(re.search(r"stopped at step (\d+)", reader.types("swarm stop").ends())[1])
    coordinator.ends()
    worker.ends()
    coordinator = reader.starts_coordinator("192.168.1.10:7000")
    assert reader.status()["step"] == step > 0
    worker = reader.starts_worker()
    coordinator.interrupt()
    assert "stopped at step" in coordinator.ends()
    worker.ends()


def _two_homes(network, link):
    """The coordinator behind one router, and the worker behind another."""
    internet = network.switch("internet")
    ours, router = network.home("our", internet, "203.0.113.5")
    theirs, _ = network.home("their", internet, "203.0.113.77")
    network.plug(network.machine("coordinator"), ours, "192.168.1.10", gateway="192.168.1.1")
    network.plug(network.machine("worker"), theirs, "192.168.1.20", link, gateway="192.168.1.1")
    return internet, ours, router


def router(network, reader):
    link = Link(16, 2)  # so unequal that the two directions cannot be mistaken for each other
    _, switch, box = _two_homes(network, link)
    network.plug(network.machine("worker at home"), switch, "192.168.1.30", gateway="192.168.1.1")

    reader.turn_to("Behind a home router")
    coordinator = reader.starts_coordinator("203.0.113.5:7000")
    coordinator.says("203.0.113.5:7000 must lead to port 7000 of this machine")
    reader.copies_join_file("worker", "worker at home")
    reader.is_refused("worker", "swarm status join.txt", "no answer; a firewall")
    reader.is_refused("worker", "swarm doctor join.txt --connect 192.168.1.10:7000", "is a private address")
    forward(box, 7000, "192.168.1.10")
    reader.asks_doctor(link)
    reader.starts_worker().interrupt()
    reader.starts_worker(as_told=False).interrupt()
    reader.sees_samples_from(network.machines["coordinator"].start(reader.is_told("here")))


def tailscale(network, reader):
    """A second network interface on each machine stands in for Tailscale."""
    link = Link(1, 1)
    _two_homes(network, None)
    here, there, overlay = network.machines["coordinator"], network.machines["worker"], network.switch("overlay")
    network.plug(here, overlay, "100.64.0.10", device="tailscale0")
    network.plug(there, overlay, "100.64.0.20", link, device="tailscale0")

    reader.turn_to("Tailscale")
    reader.starts_coordinator("100.64.0.10:7000")
    assert here.do("ss -Hltn").split()[3::5] == ["100.64.0.10:7000"]
    reader.copies_join_file("worker")
    reader.asks_doctor(link)
    reader.starts_worker()


def ssh(network, reader):
    link = Link(8, 8)
    internet, _, _ = _two_homes(network, link)
    here, there, host = network.machines["coordinator"], network.machines["worker"], network.machine("host")
    network.plug(host, internet, "203.0.113.9")
    allow_logins(host, "203.0.113.9", [here, there])
    sshd = start_sshd(host, "clientspecified")

    def is_open():
        return host.listens(7000)

    def close(tunnel):
        tunnel.interrupt()
        until(lambda: not is_open(), "the host to close the port")

    reader.turn_to("Through an ssh host")
    coordinator = reader.starts_coordinator("203.0.113.9:7000")
    coordinator.says("a tunnel must lead from 203.0.113.9:7000 to 127.0.0.1:7000")
    tunnel = reader.types("ssh")
    tunnel.reaches(is_open, "a tunnel")
    reader.copies_join_file("worker")
    reader.asks_doctor(link)
    worker = reader.starts_worker()
    close(tunnel)
    worker.says("lost the coordinator")
    tunnel = reader.repeats(tunnel.command)
    worker.reaches(lambda: worker.output.count(" joined after round ") > 1, "its return")
    reader.sees_samples_from(worker).interrupt()

    close(tunnel)
    sshd.interrupt()
    start_sshd(host, "no")
    reader.repeats(tunnel.command).reaches(is_open, "a tunnel")
    reader.is_refused("worker", "swarm status join.txt", "nothing listens there")
    reader.types("ssh").reaches(lambda: there.listens(7000), "a tunnel")
    reader.asks_doctor(link)
    reader.starts_worker(as_told=False)


JOURNEYS = {each.__name__: each for each in (lan, friends, routers, router, tailscale, ssh)}
