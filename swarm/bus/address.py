"""A host and a port, as people type them and as ZeroMQ wants them."""

import errno
import ipaddress
import re
import socket
from typing import NamedTuple, Self

from swarm.errors import UsageError

_NO_ROUTE = (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH, errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(r"(?:\[([0-9A-Fa-f:.]+)\]|([A-Za-z0-9._-]+)):([0-9]{1,5})", text)
        if not match or int(match[3]) > 65535:
            raise UsageError(f"{text!r} is not an address: write HOST:PORT, as in 0.0.0.0:7000 or [::1]:7000")
        return cls(match[1] or match[2], int(match[3]))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if self.is_ipv6 else f"{self.host}:{self.port}"

    @property
    def is_ipv6(self) -> bool:
        return ":" in self.host

    @property
    def is_wildcard(self) -> bool:
        return self.host in ("0.0.0.0", "::")

    @property
    def is_loopback(self) -> bool:
        return self.host in ("localhost", "::1") or self.host.startswith("127.")

    @property
    def is_private(self) -> bool:
        """Whether it is a numeric address that the internet does not route."""
        try:
            return not ipaddress.ip_address(self.host).is_global
        except ValueError:
            return False

    @property
    def from_here(self) -> "Address":
        """What this machine dials to reach a socket that is bound to this address."""
        return self._replace(host="::1" if self.is_ipv6 else "127.0.0.1") if self.is_wildcard else self

    def source_host(self) -> str:
        """This machine's address on the route to this numeric address. Connecting a UDP socket sends nothing."""
        with socket.socket(socket.AF_INET6 if self.is_ipv6 else socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect(self)
            return str(probe.getsockname()[0])

    def has_route(self) -> bool:
        """Whether this machine has a route to this numeric address."""
        try:
            self.source_host()
        except OSError as error:
            return error.errno not in _NO_ROUTE
        return True

    def resolve(self) -> list["Address"]:
        """Numeric addresses, IPv4 first. libzmq would try only one, so names are resolved here."""
        try:
            found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        except UnicodeError as error:
            raise OSError(str(error)) from None
        unique = dict.fromkeys(Address(str(info[4][0]), self.port) for info in found)
        return sorted(unique, key=lambda address: address.is_ipv6)
