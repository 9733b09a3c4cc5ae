"""`--open-port`: a port mapping on the home router, by UPnP.

The mapping has a lease, so that one which a killed coordinator leaves behind runs out. It is renewed long before that,
since a router that restarts forgets it, and may come back with another public address.
"""

import asyncio
import ipaddress
import logging
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import urlsplit

from swarm import packages
from swarm.bus.address import Address
from swarm.errors import SwarmError

log = logging.getLogger(__name__)
T = TypeVar("T")

LEASE_S = 1200
RENEW_S = 120.0
_SEARCHES, _SEARCH_S = 3, 1  # a search is a single datagram, which Wi-Fi may drop. A router answers within that time
_REQUEST_S = 5
_SSDP_PORT = 1900
_GATEWAY = "urn:schemas-upnp-org:device:InternetGatewayDevice:1"  # those of version 2 answer to it too
_CONNECTIONS = (":WANIPConnection:", ":WANPPPConnection:")
_CONFLICT, _ONLY_PERMANENT_LEASES = 718, 725  # error codes of AddPortMapping
_CARRIER_RANGES = tuple(map(ipaddress.ip_network, ("100.64.0.0/10", "192.0.0.0/29")))  # the second is DS-Lite's
_OTHER_WAYS = "use Tailscale or an SSH tunnel, or run the coordinator on a machine that has a public address"


class RouterError(SwarmError):
    def __init__(self, cause: str, way_out: str) -> None:
        super().__init__(f"--open-port: {cause}. {way_out} (docs/several-machines.md)")
        self.cause = cause


class PortMapping:
    """Leads `public_port` of the router to `bound`. The constructor raises RouterError if that cannot be done.

    `on_moved` is called, on another thread, when the router has got a new public address.
    """

    def __init__(self, bound: Address, public_port: int, on_moved: Callable[[Address], None]) -> None:
        self._aiohttp, self._factory, self._search, self._errors = (
            packages.require(f"async_upnp_client.{name}", "--open-port")
            for name in ("aiohttp", "client_factory", "search", "exceptions")
        )
        self._bound, self._on_moved = bound, on_moved
        self._rule = {"NewRemoteHost": "", "NewExternalPort": public_port, "NewProtocol": "TCP"}
        self._service: Any = None  # the router's connection to the internet
        self.warning: str | None = None  # while it cannot be renewed
        self.address = Address(_run(self._forward()), public_port)
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._keep_renewing, name="swarm-upnp", daemon=True)
        self._thread.start()

    def close(self) -> None:
        if self._closing.is_set():
            return
        self._closing.set()
        self._thread.join()
        try:
            _run(self._service.action("DeletePortMapping").async_call(**self._rule))
            log.info("the router no longer forwards port %d", self.address.port)
        except Exception as error:  # whatever the router answers, the run has ended well
            log.warning(
                "the router did not remove the forwarding of port %d (%s): look for it in the router's settings",
                *(self.address.port, _describe(error)),
            )

    def _keep_renewing(self) -> None:
        while not self._closing.wait(RENEW_S):
            try:
                address = self.address._replace(host=asyncio.run(self._renew()))
            except RouterError as error:
                if self.warning is None:
                    log.warning("cannot renew the port forwarding: %s; trying again every %g s", error.cause, RENEW_S)
                self.warning = f"new workers may not get in, since the port forwarding was not renewed: {error.cause}"
                continue
            if self.warning:
                log.info("the router forwards port %d again", address.port)
            self.warning, has_moved, self.address = None, address != self.address, address
            if has_moved:
                self._on_moved(address)

    async def _renew(self) -> str:
        with suppress(RouterError):
            return await self._map(self._service)
        return await self._forward()  # a router that has restarted may listen on another port

    async def _forward(self) -> str:
        """Returns the public address. A router lists its idle connections too, so each is tried."""
        failures: list[RouterError] = []
        for service in await self._discover():
            try:
                host, self._service = await self._map(service), service
                return host
            except RouterError as error:
                failures.append(error)
        raise max(failures, key=lambda error: not isinstance(error, _NoAddressError))

    async def _discover(self) -> list[Any]:
        locations: dict[str, None] = {}

        async def on_answer(headers: Any) -> None:
            with suppress(ValueError):
                if urlsplit(location := headers.get("location", "")).hostname == headers["_host"]:  # and no other host
                    locations[location] = None

        source = None if self._bound.is_wildcard else (self._bound.host, 0)
        factory = self._factory.UpnpFactory(self._aiohttp.AiohttpRequester(_REQUEST_S), non_strict=True)
        for _ in range(_SEARCHES):
            with suppress(OSError):  # there is no network
                await self._search.async_search(on_answer, _SEARCH_S, _GATEWAY, source)
            services = []
            for location in list(locations):
                # Other devices answer too, and on a bad description the library may raise any error.
                with suppress(Exception):
                    services += (await factory.async_create_device(location)).all_services
            if found := [each for each in services if any(kind in each.service_type for kind in _CONNECTIONS)]:
                return found
        raise RouterError("no router answered by UPnP", f"Switch UPnP on in the router's settings. {self._by_hand()}")

    async def _map(self, service: Any) -> str:
        router = urlsplit(service.control_url).hostname
        try:
            host = (await service.action("GetExternalIPAddress").async_call()).get("NewExternalIPAddress")
            _check_public(host or "", router)
            try:
                await self._add(service, router, LEASE_S)
            except self._errors.UpnpActionError as error:
                if error.error_code != _ONLY_PERMANENT_LEASES:
                    raise
                await self._add(service, router, 0)
        except RouterError:
            raise
        except Exception as error:  # the library lets some faults in an answer through as they are
            port = self._rule["NewExternalPort"]
            if getattr(error, "error_code", None) == _CONFLICT:
                cause = f"the router at {router} forwards port {port} to another machine or program already"
                raise RouterError(cause, "Give another port, as in --bind 0.0.0.0:7001") from None
            cause = f"the router at {router} refused to forward port {port} ({_describe(error)})"
            raise RouterError(cause, f"Allow this machine to use UPnP in its settings. {self._by_hand()}") from None
        return str(host)

    async def _add(self, service: Any, router: str, lease_s: int) -> None:
        own_host = Address(router, _SSDP_PORT).source_host() if self._bound.is_wildcard else self._bound.host
        await service.action("AddPortMapping").async_call(
            **self._rule,
            NewInternalClient=own_host,
            NewInternalPort=self._bound.port,
            NewEnabled=True,
            NewPortMappingDescription="swarm",
            NewLeaseDuration=lease_s,
        )

    def _by_hand(self) -> str:
        port = self._bound.port
        return (
            f"Or forward TCP port {port} there by hand, and start with --no-open-port --bind 0.0.0.0:{port} "
            f"--advertise PUBLIC_ADDRESS:{port}. If the router is not yours, {_OTHER_WAYS}"
        )


class _NoAddressError(RouterError):
    pass


def _check_public(host: str, router: str) -> None:
    way_out = f"Ask your provider for a public IPv4 address; or start with --no-open-port, and {_OTHER_WAYS}"
    try:
        address = ipaddress.IPv4Address(host)
    except ValueError:
        address = ipaddress.IPv4Address(0)
    if address.is_unspecified:  # as miniupnpd reports any address that is not public
        cause = f"the router at {router} has no public address: it is offline, or behind a carrier's NAT (CGNAT)"
        raise _NoAddressError(f"{cause} or another router", way_out)
    if any(address in each for each in _CARRIER_RANGES):
        cause = (
            f"the router's own address, {host}, is a carrier's (CGNAT), so no port of it can be reached from outside"
        )
        raise RouterError(cause, way_out)
    if not address.is_global:
        cause = f"the router's own address, {host}, is private, so it is behind another router or a carrier's NAT"
        raise RouterError(cause, f"If that router is yours, put it in bridge mode. {way_out}")


def _describe(error: Exception) -> str:
    if (code := getattr(error, "error_code", None)) is None:
        return "it did not answer as UPnP asks"
    return f"UPnP error {code}: {str(getattr(error, 'error_desc', ''))[:80]!r}"


def _run(work: Coroutine[Any, Any, T]) -> T:
    """On a thread of its own, since the caller's may have an event loop already, as a notebook's has."""
    with ThreadPoolExecutor(1, "swarm-upnp") as thread:
        return thread.submit(asyncio.run, work).result()
