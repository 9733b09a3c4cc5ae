"""Which workers are in the run, and what the coordinator knows about each.

pending  --caught up-->  active  <--pause, resume-->  paused
any      --connection lost, left, removed-->  dead  --Hello with its name-->  pending
"""

import re
import statistics
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields

from swarm.bus.messages import (
    OWNER,
    SHARED,
    Hardware,
    Heartbeat,
    Hello,
    Message,
    Payload,
    Refusal,
    Verdict,
    why_invalid_name,
)
from swarm.coordinator.core.events import Send
from swarm.coordinator.core.ledger import LeaseQueue
from swarm.coordinator.core.rules import Rules
from swarm.coordinator.core.timing import ExchangeTimes, SpeedEstimator
from swarm.events import Departure, WorkerState, WorkerStatus
from swarm.storage.credits import KEPT_DEAD, Credits, WorkerCredit

_RECENT_ROUNDS = 20
_KEPT_BANS = 1024
_REFUSALS_TO_WARN = 2
_SLOW_EXCHANGE_S = 0.5
_AGREEMENT_SMOOTHING = 0.3


@dataclass(slots=True)
class Connection:
    opened_at: float = 0.0
    synced: bool = False  # whether the worker is sent commits
    resyncs: int = 0
    applied: int = -1  # the newest version that the worker has reported
    behind_bytes: int = 0  # of commits sent since the worker was last caught up
    last_round: int = 0  # the last that it contributed to, or the one in which it connected
    refused_in_a_row: int = 0
    last_refusal: str = ""


@dataclass(slots=True)
class WorkerTotals:
    samples: int = 0
    contributions: int = 0
    refused: int = 0
    connected_s: float = 0.0  # these three are of connections that have ended
    bytes_up: int = 0
    bytes_down: int = 0


@dataclass(slots=True)
class Trust:
    """What speaks for and against a worker's process. `suspects.py` describes the life cycle."""

    faults: int = 0  # bad contributions in a row that proved to be its own fault
    loss: float | None = None
    copy_of: str | None = None  # in a run of own loops: a worker that trains on the same batches
    agreement: float | None = None
    anomalous_rounds: int = 0
    suspicion: str | None = None  # why it is quarantined
    flagged: bool = False
    evidence: int = 0  # against it, from its checks
    contradicted_by: set[str] = field(default_factory=set)
    times_cleared: int = 0

    @property
    def quarantined(self) -> bool:
        return self.suspicion is not None

    def observe(self, loss: float | None, agreement: float | None) -> None:
        """Sets the numbers in the status. One round's agreement is mostly noise, so that is a moving average."""
        if agreement is not None and self.agreement is not None:
            agreement = self.agreement + _AGREEMENT_SMOOTHING * (agreement - self.agreement)
        self.loss, self.agreement = loss, agreement

    def end_quarantine(self) -> None:
        self.suspicion, self.flagged, self.contradicted_by = None, False, set()
        self.anomalous_rounds = self.evidence = 0


@dataclass(eq=False, slots=True)
class WorkerRecord:
    name: str
    instance: int  # tells apart the processes that have had this name
    hardware: Hardware
    invitation: str = SHARED
    shared_serial: int = 0
    state: WorkerState = "dead"
    departure: Departure | None = None
    peer: int | None = None
    heartbeat: Heartbeat | None = None
    verdict: Verdict | None = None  # on its last committed contribution
    expected_norm: float = 0.0  # of its last merged contribution
    own_batch: float = 0.0  # the batch size of its own loop, if it has one
    quantize: str = "none"  # of its frozen weights
    leases: LeaseQueue = field(default_factory=LeaseQueue)
    connection: Connection = field(default_factory=Connection)
    speed: SpeedEstimator = field(default_factory=SpeedEstimator)
    exchanges: ExchangeTimes = field(default_factory=ExchangeTimes)
    trust: Trust = field(default_factory=Trust)
    totals: WorkerTotals = field(default_factory=WorkerTotals)

    @property
    def round_trip_s(self) -> float:
        return (self.heartbeat and self.heartbeat.round_trip_s) or 0.0

    def send(self, message: Message, payload: Payload = b"") -> list[Send]:
        """Nothing is sent to a worker that is not synced. Its Sync will ask for what it has missed."""
        return [Send(self.peer, message, payload)] if self.peer is not None and self.connection.synced else []

    def credit(self, now: float, bytes_up: int = 0, bytes_down: int = 0) -> WorkerCredit:
        """The bytes are those of its open connection."""
        totals = self.totals
        return WorkerCredit(
            name=self.name,
            invitation=self.invitation,
            hardware=self.hardware,
            samples=totals.samples,
            contributions=totals.contributions,
            refused=totals.refused,
            bytes_up=totals.bytes_up + bytes_up,
            bytes_down=totals.bytes_down + bytes_down,
            connected_s=totals.connected_s + (0.0 if self.peer is None else now - self.connection.opened_at),
            departure=self.departure,
            shared_serial=self.shared_serial,
        )

    def status(self, credit: WorkerCredit, recent_share: float | None) -> WorkerStatus:
        heartbeat = self.heartbeat
        return credit.status(
            state=self.state,
            samples_per_s=0.0 if self.peer is not None and self.leases.is_stalled else self.speed.samples_per_s,
            recent_share=recent_share,
            round_trip_s=heartbeat.round_trip_s if heartbeat else None,
            memory_bytes=heartbeat.memory_bytes if heartbeat else None,
            micro_batch=heartbeat.micro_batch if heartbeat else None,
            exchange_s=statistics.median(self.exchanges.recent_s) if self.exchanges.recent_s else None,
            loss=self.trust.loss,
            agreement=self.trust.agreement,
        )

    def flagged_warning(self) -> str:
        return (
            f"{self.name} is far from the other workers, so its work gets no weight: {self.trust.suspicion}. "
            "Check its data, code and hardware"
        )

    def copy_warning(self) -> str:
        return (
            f"the contributions of {self.name} and {self.trust.copy_of} are nearly identical, so the second adds "
            "nothing. They probably train on the same batches: shuffle the data with `run.seed`"
        )

    def warning(self, idle_rounds: int, patience: int) -> str | None:
        """For the status: why this worker's work is not reaching the model, if that has gone on for a while."""
        if self.trust.flagged:
            return self.flagged_warning()
        if self.trust.copy_of:
            return self.copy_warning()
        refused, exchange_s = self.connection.refused_in_a_row, self.exchanges.median_s
        if refused >= _REFUSALS_TO_WARN and not self.trust.quarantined:  # the count stands still in quarantine
            link = f"; its exchanges take {exchange_s:.1f} s" if exchange_s >= _SLOW_EXCHANGE_S else ""
            return f"the last {refused} contributions of {self.name} were refused: {self.connection.last_refusal}{link}"
        if idle_rounds < patience:
            return None
        if self.state == "pending":
            reason = "it is still catching up"
        elif self.trust.quarantined:
            reason = f"it is quarantined until checks against the other workers clear it, since {self.trust.suspicion}"
        else:
            reason = "it has not sent its contribution" if self.leases else "it is too slow to get a share"
        return f"{self.name} has contributed nothing for {idle_rounds} rounds: {reason}"


def refusal_of_hello(hello: Hello, own_loop: bool) -> Refusal | None:
    """The reasons that do not depend on who else is in the run."""
    if objection := why_invalid_name(hello.name):
        return Refusal("bad_name", objection)
    if own_loop and hello.loop_parameters is None:
        return Refusal("other_model", "this run has --own-loop: join it from a training script, with swarm.join")
    if not own_loop and hello.loop_parameters is not None:
        return Refusal("other_model", "swarm.join needs a coordinator with --own-loop; join this run with swarm worker")
    return None


class Roster:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self.rounds = 0  # since the coordinator started
        self._by_name: dict[str, WorkerRecord] = {}
        self.by_peer: dict[int, WorkerRecord] = {}
        self._dead: deque[WorkerRecord] = deque()
        self._bans: dict[int, Refusal] = {}
        self.invited: frozenset[str] = frozenset()
        self.shared_serial = 0
        self.samples_by_invitation: Counter[str] = Counter()
        self._recent_rounds: deque[Counter[str]] = deque()  # the samples of each worker
        self._recent_samples: Counter[str] = Counter()  # their sum

    def restore(self, credits: Credits, departure: Departure) -> None:
        """List the workers of the run's earlier starts. Those that were connected at the end get this `departure`."""
        for each in credits.listed(departure):
            totals = WorkerTotals(**{total.name: getattr(each, total.name) for total in fields(WorkerTotals)})
            worker = WorkerRecord(
                each.name,
                -1,
                each.hardware,
                each.invitation,
                each.shared_serial,
                departure=each.departure,
                totals=totals,
            )
            self._by_name[each.name] = worker
            self._dead.append(worker)
        self.samples_by_invitation.update(credits.invitations)

    def set_keys(self, invited: frozenset[str], shared_serial: int) -> None:
        self.invited, self.shared_serial = invited, shared_serial
        for worker in self._dead:
            if worker.departure == "away" and self._is_revoked(worker):
                worker.departure = "removed"

    def __iter__(self) -> Iterator[WorkerRecord]:
        return iter(self._by_name.values())

    def named(self, name: str) -> WorkerRecord | None:
        return self._by_name.get(name)

    def at(self, peer: int) -> WorkerRecord | None:
        return self.by_peer.get(peer)

    def connected(self) -> list[WorkerRecord]:
        return list(self.by_peer.values())

    def dead(self) -> list[WorkerRecord]:
        """In the order of their leaving."""
        return list(self._dead)

    def caught_up(self) -> list[WorkerRecord]:
        return [worker for worker in self.by_peer.values() if worker.state != "pending"]

    def trusted(self) -> list[WorkerRecord]:
        return [worker for worker in self.caught_up() if not worker.trust.quarantined]

    def refusal_for(self, hello: Hello, invitation: str) -> Refusal | None:
        if refusal := refusal_of_hello(hello, self._rules.own_loop):
            return refusal
        if hello.instance in self._bans:
            return self._bans[hello.instance]
        if invitation in self.invited and re.fullmatch(r"local-\d+", hello.name):
            return Refusal("name_taken", f"swarm train calls its own workers {hello.name}: choose another --name")
        known = self.named(hello.name)
        if known and not self._may_have_name_of(known, invitation):
            reason = f"the name {hello.name} belongs to a worker of another invitation: choose another --name"
            return Refusal("name_taken", reason)
        if known and known.peer is not None:
            if known.instance != hello.instance and not self._rules.rejoin:
                return Refusal("name_taken", f"a worker called {hello.name} is in the run: choose another --name")
        elif self._rules.max_workers is not None and len(self.by_peer) >= self._rules.max_workers:
            return Refusal("run_full", f"the run is full: it takes {self._rules.max_workers} workers (--max-workers)")
        return None

    def connect(self, peer: int, hello: Hello, invitation: str, now: float) -> None:
        worker = self._by_name.setdefault(hello.name, WorkerRecord(hello.name, hello.instance, hello.hardware))
        if worker in self._dead:
            self._dead.remove(worker)
        if worker.invitation != invitation:  # any totals were somebody else's
            worker.totals = WorkerTotals()
        worker.invitation, worker.shared_serial, worker.departure = invitation, self.shared_serial, None
        self.samples_by_invitation[invitation] += 0
        if worker.instance != hello.instance:  # a new process has taken the name
            worker.instance, worker.hardware, worker.verdict = hello.instance, hello.hardware, None
            worker.speed, worker.trust = SpeedEstimator(), Trust()
        worker.state, worker.peer, worker.connection = "pending", peer, Connection(now, last_round=self.rounds)
        worker.exchanges.reset()
        self.by_peer[peer] = worker

    def disconnect(self, worker: WorkerRecord, departure: Departure, now: float) -> None:
        assert worker.peer is not None
        del self.by_peer[worker.peer]
        worker.departure = departure
        worker.totals.connected_s += now - worker.connection.opened_at
        worker.state, worker.peer, worker.connection.synced = "dead", None, False
        self._dead.append(worker)

    def credit_round(self, contributions: Iterable[tuple[str, str, int]]) -> None:
        """Each is a worker's name, its invitation and its samples. The name may have changed hands since."""
        shares: Counter[str] = Counter()
        for name, invitation, samples in contributions:
            if (worker := self.named(name)) and worker.invitation == invitation:
                worker.totals.samples += samples
                worker.totals.contributions += 1
            self.samples_by_invitation[invitation] += samples
            shares[name] += samples
        self._recent_rounds.append(shares)
        self._recent_samples.update(shares)
        if len(self._recent_rounds) > _RECENT_ROUNDS:
            self._recent_samples -= self._recent_rounds.popleft()

    def recent_shares(self) -> dict[str, float]:
        """Empty until this start's first round."""
        total = self._recent_samples.total()
        return {name: self._recent_samples[name] / total for name in self._by_name} if total else {}

    def forget_one(self) -> WorkerRecord | None:
        """Drops and returns the worker that has been dead longest, if there are too many to remember."""
        return self._by_name.pop(self._dead.popleft().name) if len(self._dead) > KEPT_DEAD else None

    def ban(self, worker: WorkerRecord, refusal: Refusal) -> None:
        """The refusal may get lost on its way, so the same process gets it again if it reconnects."""
        self._bans[worker.instance] = refusal
        if len(self._bans) > _KEPT_BANS:
            del self._bans[next(iter(self._bans))]

    def _may_have_name_of(self, known: WorkerRecord, invitation: str) -> bool:
        """A name stays with its invitation even while the worker is away, until that invitation is revoked."""
        if invitation in (known.invitation, OWNER):  # swarm train cannot choose other names
            return True
        return known.peer is None and self._is_revoked(known)

    def _is_revoked(self, worker: WorkerRecord) -> bool:
        if worker.invitation == SHARED:
            return worker.shared_serial != self.shared_serial
        return worker.invitation not in (*self.invited, OWNER)
