"""Keys, and the string that carries one to a worker.

A run has three CURVE secrets: the coordinator's own, one that all workers share, and one for control. A ticket is an
address, the coordinator's public key and one of the two client secrets, so its holder cannot pose as the coordinator.
"""

import base64
import hmac
import re
import secrets
from dataclasses import dataclass, field, replace
from typing import Literal, Self

import zmq
from zmq.utils import z85

from swarm.address import Address
from swarm.errors import UsageError, listed

SCHEME = "swarm://"
_KEY_BYTES = 32
# A pathlib.Path keeps only one slash of the scheme, and on Windows turns it round.
_JOIN_STRING = re.compile(r"(?i:swarm):[/\\]{1,2}([^/\\\s]+:[0-9]+)[/\\]([A-Za-z0-9_-]{86})(?![A-Za-z0-9])")

Role = Literal["worker", "control"]


def public_key(secret: bytes) -> bytes:
    return bytes(z85.decode(zmq.curve_public(z85.encode(secret))))


@dataclass(frozen=True)
class Ticket:
    address: Address
    server_key: bytes = field(repr=False)
    secret: bytes = field(repr=False)

    @classmethod
    def parse(cls, text: str) -> Self:
        """The one join string in `text`, whatever quotes or words are around it. No error repeats the text."""
        found = set(_JOIN_STRING.findall(text))
        if not found:
            raise UsageError(f"that is not a whole join string: copy the line in join.txt, {SCHEME}HOST:PORT/KEY")
        if len(found) > 1:
            addresses = listed(sorted({address for address, _ in found}))
            raise UsageError(f"that is ambiguous: it has {len(found)} different join strings ({addresses}); keep one")
        address, encoded = found.pop()
        keys = base64.urlsafe_b64decode(encoded + "==")
        return cls(Address.parse(address), keys[:_KEY_BYTES], keys[_KEY_BYTES:])

    def via(self, address: Address | None) -> Self:
        """With another address, if one is given, as for a tunnel."""
        return replace(self, address=address or self.address)

    def reveal(self) -> str:
        keys = base64.urlsafe_b64encode(self.server_key + self.secret).decode().rstrip("=")
        return f"{SCHEME}{self.address}/{keys}"


def _new_secret() -> bytes:
    return secrets.token_bytes(_KEY_BYTES)


@dataclass(frozen=True)
class Keys:
    server: bytes = field(default_factory=_new_secret, repr=False)
    worker: bytes = field(default_factory=_new_secret, repr=False)
    control: bytes = field(default_factory=_new_secret, repr=False)

    def ticket(self, role: Role, address: Address) -> Ticket:
        return Ticket(address, public_key(self.server), getattr(self, role))


class Doorman:
    """Answers libzmq's ZAP requests. Each admitted connection gets a user id that its peer cannot choose."""

    def __init__(self, keys: Keys) -> None:
        self._roles = {role: public_key(getattr(keys, role)) for role in ("worker", "control")}
        self._admitted = 0

    def answer(self, request: list[bytes]) -> list[bytes]:
        version, request_id, _domain, _address, _identity, mechanism, *credentials = request
        for role, key in self._roles.items():
            if mechanism == b"CURVE" and hmac.compare_digest(key, credentials[0]):
                self._admitted += 1
                return [version, request_id, b"200", b"OK", f"{role}:{self._admitted}".encode(), b""]
        return [version, request_id, b"400", b"unknown key", b"", b""]
