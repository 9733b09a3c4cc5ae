"""A run's keys, and the join string that carries one of them to a worker.

A run has these CURVE secrets: the coordinator's own, the shared one of join.txt, one for control commands, and one for
each person who was invited. A join string is an address, the coordinator's public key and one of the client secrets.
Its holder therefore cannot pose as the coordinator.
"""

import base64
import logging
import os
import re
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Literal, Self

import zmq
from zmq.utils import z85

from swarm.bus.address import Address
from swarm.bus.messages import OWNER, SHARED, why_invalid_name
from swarm.errors import UsageError, first_few, holds_key, redact

log = logging.getLogger(__name__)

SCHEME = "swarm://"
JOIN_VARIABLE = "SWARM_JOIN"
MAX_INVITATIONS = 1000
_POLL_S = 0.1
_MAX_FILE_BYTES = 2**16
_KEY_BYTES = 32
# A pathlib.Path keeps only one slash of the scheme, and on Windows makes it a backslash.
_JOIN_STRING = re.compile(r"(?i:swarm):[/\\]{1,2}([^/\\\s]+:[0-9]+)[/\\]([A-Za-z0-9_-]{86})(?![A-Za-z0-9])")

Role = Literal["worker", "control"]
_new_secret = partial(secrets.token_bytes, _KEY_BYTES)


@dataclass(frozen=True)
class JoinString:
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
            addresses = first_few(sorted({address for address, _ in found}))
            raise UsageError(f"that is ambiguous: it has {len(found)} different join strings ({addresses}); keep one")
        address, encoded = found.pop()
        keys = base64.urlsafe_b64decode(encoded + "==")
        return cls(Address.parse(address), keys[:_KEY_BYTES], keys[_KEY_BYTES:])

    def via(self, address: Address | None) -> Self:
        """The same keys at another address, such as a tunnel's. None keeps the address."""
        return replace(self, address=address or self.address)

    def reveal(self) -> str:
        """The text with the keys in it, which `str` and `repr` leave out."""
        keys = base64.urlsafe_b64encode(self.server_key + self.secret).decode().rstrip("=")
        return f"{SCHEME}{self.address}/{keys}"


@dataclass(frozen=True)
class Keys:
    server: bytes = field(default_factory=_new_secret, repr=False)
    worker: bytes = field(default_factory=_new_secret, repr=False)
    control: bytes = field(default_factory=_new_secret, repr=False)
    invitations: dict[str, bytes] = field(default_factory=dict, repr=False)
    shared_serial: int = 0  # how often the shared key has been replaced

    @property
    def clients(self) -> dict[str, bytes]:
        """Every secret that may connect, by the name of its invitation."""
        return self.invitations | {SHARED: self.worker, OWNER: self.control}

    def join_string(self, role: Role, address: Address) -> JoinString:
        return JoinString(address, public_key(self.server), getattr(self, role))

    def invitation(self, name: str, address: Address) -> JoinString:
        return JoinString(address, public_key(self.server), self.invitations[name])

    def inviting(self, name: str) -> Self:
        """Somebody who is invited already keeps their key."""
        if name in self.invitations:
            return self
        if objection := why_invalid_name(name, "an invitation"):
            raise UsageError(objection)
        if name.casefold() in (SHARED, OWNER):
            raise UsageError(f"{name!r} stands for one of the run's own keys: give the name of the person to invite")
        if twin := next((each for each in self.invitations if each.casefold() == name.casefold()), None):
            raise UsageError(f"{twin!r} is invited already: spell it so to get that key again, or choose another name")
        if len(self.invitations) >= MAX_INVITATIONS:
            raise UsageError(f"a run can have {MAX_INVITATIONS:,} invitations: revoke one, or hand out {SHARED}")
        return replace(self, invitations=self.invitations | {name: _new_secret()})

    def revoking(self, name: str) -> Self:
        """The shared key is replaced, so that the run still has a join.txt."""
        if name == SHARED:
            return replace(self, worker=_new_secret(), shared_serial=self.shared_serial + 1)
        if name not in self.invitations:
            known = ", ".join([*self.invitations, SHARED])
            raise UsageError(f"{name!r} has no key to revoke; those who have one are {known}")
        return replace(self, invitations={other: key for other, key in self.invitations.items() if other != name})


def public_key(secret: bytes) -> bytes:
    return bytes(z85.decode(zmq.curve_public(z85.encode(secret))))


class ZapAuthenticator:
    """Tells libzmq (by ZAP) which keys to admit. Each admitted connection gets an id that its peer cannot choose."""

    def __init__(self, keys: Keys) -> None:
        self.set_keys(keys)
        self._admitted = 0

    def set_keys(self, keys: Keys) -> None:
        self.invitations = {public_key(secret).hex(): name for name, secret in keys.clients.items()}  # by public key

    def answer(self, request: list[bytes]) -> list[bytes]:
        """The id is the public key and a number."""
        version, request_id, _domain, _address, _identity, mechanism, *credentials = request
        if mechanism == b"CURVE" and (key := credentials[0].hex()) in self.invitations:
            self._admitted += 1
            return [version, request_id, b"200", b"OK", f"{key}:{self._admitted}".encode(), b""]
        return [version, request_id, b"400", b"unknown key", b"", b""]


def find_join_string(join: str | os.PathLike[str] | None, wait: Callable[[], bool]) -> JoinString | None:
    """`join` is a join string, a file, a run directory, or None for SWARM_JOIN. Waits for a file while `wait()`."""
    text = os.fsdecode(join or os.environ.get(JOIN_VARIABLE, "")).strip()
    if not text:
        raise UsageError(f"give the join string or the path of join.txt, or set {JOIN_VARIABLE}")
    # A damaged join string, or a piece of one, must get its error rather than be waited for as a file name.
    if not os.path.exists(text) and (holds_key(text) or re.search(r"(?i:swarm)://|:\d+(/[\w-]{40,})?$", text)):
        return JoinString.parse(text)
    has_warned = False
    while not (content := _read(path := Path(text, "join.txt") if os.path.isdir(text) else Path(text))):
        if not wait():
            return None
        if not has_warned:
            log.warning("waiting for %s to appear", redact(str(path)))
            has_warned = True
        time.sleep(_POLL_S)
    try:
        return JoinString.parse(content)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def _read(path: Path) -> str:
    """A join string is ASCII, so dropping all other bytes undoes an editor's UTF-16 or byte order mark."""
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
    except FileNotFoundError:
        return ""
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > _MAX_FILE_BYTES:
        raise UsageError(f"{path} is over {_MAX_FILE_BYTES // 1024} KiB, too large for a join file: give join.txt")
    return bytes(byte for byte in content if 0 < byte < 128).decode().strip()
