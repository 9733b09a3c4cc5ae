"""What miniupnpd cannot be made to do. Nothing is sent here; `tests/machines` has the router."""

from types import SimpleNamespace

import pytest
from async_upnp_client.exceptions import UpnpActionError

import swarm
from swarm.bus.address import Address
from swarm.config import bind_address
from swarm.coordinator.upnp import LEASE_S, PortMapping


class Connection:
    control_url = "http://127.0.0.1/"

    def __init__(self, address, has_leases=True):
        self.address, self.has_leases, self.calls = address, has_leases, []

    def action(self, name):
        async def call(**arguments):
            self.calls.append((name, arguments.get("NewLeaseDuration")))
            if arguments.get("NewLeaseDuration") and not self.has_leases:
                raise UpnpActionError(error_code=725, error_desc="OnlyPermanentLeasesSupported")
            return {"NewExternalIPAddress": self.address}

        return SimpleNamespace(async_call=call)


@pytest.fixture
def mapping(monkeypatch):
    def through(*connections):
        async def discover(self):
            return connections

        monkeypatch.setattr(PortMapping, "_discover", discover)
        return PortMapping(Address("192.168.1.10", 7000), 7000, print)

    return through


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("100.72.1.2", r"100.72.1.2, is a carrier's \(CGNAT\)"),
        ("192.0.0.2", "is a carrier's"),
        ("192.168.0.7", "192.168.0.7, is private, so it is behind another router"),
        ("0.0.0.0", "has no public address"),
        ("<b>", "has no public address"),
    ],
)
def test_a_router_without_a_public_address_is_asked_for_nothing(mapping, address, cause):
    with pytest.raises(swarm.SwarmError, match=f"{cause}.*Tailscale"):
        mapping(Connection(""), connection := Connection(address))
    assert connection.calls == [("GetExternalIPAddress", None)]


def test_a_router_with_an_idle_connection_and_only_permanent_rules(mapping):
    opened = mapping(Connection(""), connection := Connection("11.0.0.5", has_leases=False))
    opened.close()
    assert opened.address == ("11.0.0.5", 7000)
    assert connection.calls[1:] == [("AddPortMapping", LEASE_S), ("AddPortMapping", 0), ("DeletePortMapping", None)]


def test_an_answer_that_the_library_cannot_read_is_a_refusal_and_spoils_no_end(mapping, caplog):
    opened = mapping(connection := Connection("11.0.0.5"))
    connection.action = lambda name: int("")
    opened.close()
    assert "did not remove the forwarding of port 7000" in caplog.text
    with pytest.raises(swarm.SwarmError, match="refused to forward port 7000"):
        mapping(connection)


def test_it_is_off_by_default_and_needs_an_address_in_the_lan():
    assert not swarm.Config().open_port and bind_address(swarm.Config()).is_loopback
    assert bind_address(swarm.Config(open_port=True)) == ("0.0.0.0", 0)
    for bind in ("127.0.0.1:7000", "[::]:7000"):
        with pytest.raises(swarm.UsageError, match=r"give --bind 0\.0\.0\.0:7000, or --no-open-port"):
            swarm.Config(open_port=True, bind=bind)
    with pytest.raises(swarm.UsageError, match="give --advertise= to clear it"):
        swarm.Config(open_port=True, advertise="100.64.0.10:7000")
    assert swarm.Config(open_port=True, advertise="home.example:7000").advertise
