"""Bringing a joiner, a returning worker or a follower up to date, from recent commits and one pinned snapshot.

A follower (`swarm.follow`) only reads. It gets the commits, and has no part in rounds or in the roster.
"""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from swarm.bus import messages as m
from swarm.coordinator.core.events import Action, Dismiss, Send, SendFile, SendSnapshot, SendWelcome

_MIN_KEPT_BYTES = 4 * 2**20
_FEW_BYTES = 2**18
_MAX_KEPT_COMMITS = 512
_PIN_S = 60.0  # how long an unused snapshot is kept, so that a download can be resumed
_CAUGHT_UP_S = 1.0
# A joiner on a link L, with commits at a rate C, takes C / (L - C) snapshots' worth of commits to catch up.
_BACKLOG_SNAPSHOTS = 4
_MIN_BACKLOG_BYTES = 32 * 2**20


class _Record(NamedTuple):
    commit: m.Commit
    payload: m.Payload
    sent_at: float


class CommitLog:
    def __init__(self, base: m.Stamp, snapshot_bytes: int) -> None:
        self._base = base  # the replica before the oldest record
        self._snapshot_bytes = snapshot_bytes
        self._records: deque[_Record] = deque()
        self._bytes = 0
        self.pinned: m.Stamp | None = None  # `RoundRunner` keeps this snapshot, and no other
        self._pin_used_at = 0.0
        self.downloaders: set[str] = set()  # who has been sent the pinned snapshot, and has not caught up yet
        self.backlog_limit = max(_MIN_BACKLOG_BYTES, _BACKLOG_SNAPSHOTS * snapshot_bytes)

    @property
    def version(self) -> int:
        return self._base.version + len(self._records)

    def append(self, commit: m.Commit, payload: m.Payload, now: float) -> None:
        self._records.append(_Record(commit, payload, now))
        self._bytes += len(payload)
        # Past half a snapshot of commits, a new snapshot costs little more, unless the pinned one is being downloaded.
        limit = max(_MIN_KEPT_BYTES, self._snapshot_bytes * (2 if self.pinned and self.downloaders else 0.5))
        while len(self._records) > 1 and (self._bytes > limit or len(self._records) > _MAX_KEPT_COMMITS):
            oldest = self._records.popleft()
            self._bytes -= len(oldest.payload)
            self._base = m.Stamp(oldest.commit.version, oldest.commit.digest)
        if self.pinned and not self.leads_on_from(self.pinned):
            self.pinned = None

    def leads_on_from(self, replica: m.Stamp | None) -> bool:
        """Whether the kept commits turn exactly this replica into the current one."""
        if replica is None or not self._base.version <= replica.version <= self.version:
            return False
        return replica == self._replica(replica.version)

    def is_worth_replaying(self, replica: m.Stamp) -> bool:
        """Whether the commits since this replica take fewer bytes than a snapshot, or too few to matter."""
        return self.leads_on_from(replica) and self._bytes_since(replica) <= max(_FEW_BYTES, self._snapshot_bytes)

    def is_caught_up(self, version: int, now: float, round_trip_s: float = 0.0) -> bool:
        if version >= self.version - 1:
            return True
        index = version - self._base.version
        return index >= 0 and now - self._records[index].sent_at < _CAUGHT_UP_S + round_trip_s

    def catch_up(self, peer: int, name: str, sync: m.Sync, now: float) -> list[Action]:
        actions: list[Action] = []
        start = sync.replica
        if start is None or not self.leads_on_from(start):
            resumes = self.pinned is not None and sync.download == self.pinned
            if self.pinned is None or (not resumes and self._bytes_since(self.pinned) > self._snapshot_bytes / 2):
                self.pinned, self.downloaders = self._replica(self.version), set()
            self.downloaders.add(name)
            start, self._pin_used_at = self.pinned, now
            actions.append(SendSnapshot(peer, start, sync.downloaded if resumes else 0))
        return [*actions, *(Send(peer, record.commit, record.payload) for record in self._since(start))]

    def expire_pin(self, in_use: bool, now: float) -> None:
        if in_use:
            self._pin_used_at = now
        elif self.pinned and now - self._pin_used_at > _PIN_S:
            self.pinned = None

    def _bytes_since(self, replica: m.Stamp) -> int:
        return sum(len(record.payload) for record in self._since(replica))

    def _since(self, replica: m.Stamp) -> list[_Record]:
        return list(self._records)[replica.version - self._base.version :]

    def _replica(self, version: int) -> m.Stamp:
        index = version - self._base.version
        return m.Stamp(version, self._records[index - 1].commit.digest) if index else self._base


@dataclass
class _Follower:
    synced: bool = False
    fetch: m.Fetch | None = None  # its latest
    behind_bytes: int = 0


class Followers:
    def __init__(self, commit_log: CommitLog, out: list[Action]) -> None:
        self._log, self._out = commit_log, out
        self._by_peer: dict[int, _Follower] = {}

    def __contains__(self, peer: int) -> bool:
        return peer in self._by_peer

    def __len__(self) -> int:
        return len(self._by_peer)

    def admit(self, peer: int) -> None:
        self._by_peer[peer] = _Follower()
        self._out.append(SendWelcome(peer, None))

    def forget(self, peer: int) -> None:
        self._by_peer.pop(peer, None)
        self._log.downloaders.discard(_name(peer))

    def on_message(self, peer: int, message: m.Message, now: float) -> None:
        follower = self._by_peer[peer]
        match message:
            case m.Fetch(file, offset, size):
                follower.fetch = message
                self._out.append(SendFile(peer, file, offset, size))
            case m.Sync() if not follower.synced:
                follower.synced = True
                self._out.extend([*self._log.catch_up(peer, _name(peer), message, now), Send(peer, m.Resume())])
            case m.Sync():
                pass  # the run ended while this was on its way, and `on_end` has answered it
            case m.Applied(version=version):
                if self._log.is_caught_up(version, now):
                    follower.behind_bytes = 0
                    self._log.downloaders.discard(_name(peer))
            case m.Leave():
                self._dismiss(peer, m.Shutdown("goodbye"))
            case _:
                self._dismiss(peer, m.Refusal("bad_message", f"{type(message).__name__} is not for a follower to send"))

    def on_commit(self, commit: m.Commit, payload: m.Payload) -> None:
        for peer, follower in list(self._by_peer.items()):
            if follower.behind_bytes > self._log.backlog_limit:  # it will reconnect when it is ready
                self._dismiss(peer, m.Refusal("dropped", "it has fallen too far behind"))
            elif follower.synced:
                follower.behind_bytes += len(payload)
                self._out.append(Send(peer, commit, payload))

    def on_end(self, reason: str, failed: bool, now: float) -> None:
        """A follower that has been too busy to send its Sync, or is downloading, gets the last version all the same."""
        for peer, follower in self._by_peer.items():
            if not follower.synced and not failed:
                if follower.fetch:
                    self._out.append(SendFile(peer, follower.fetch.file, follower.fetch.offset))
                self.on_message(peer, m.Sync(b""), now)
            self._out.append(Send(peer, m.Ended(reason, failed, self._log.version)))

    def dismiss_all(self, message: m.Message) -> None:
        for peer in list(self._by_peer):
            self._dismiss(peer, message)

    def _dismiss(self, peer: int, message: m.Message) -> None:
        self.forget(peer)
        self._out.append(Dismiss(peer, message))


def _name(peer: int) -> str:
    return f"follower #{peer}"  # no worker can have such a name
