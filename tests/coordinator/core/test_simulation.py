"""The architecture's promises hold through faults. tests/simulation checks them after every event."""

import logging
import random
from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from swarm.coordinator.core.ledger import Ledger
from swarm.coordinator.core.state_machine import CoordinatorStateMachine
from swarm.worker.state_machine import Reset, WorkerStateMachine
from tests.simulation.history import BAD_CONTRIBUTIONS, FAULTS, finish, play, random_rules
from tests.simulation.world import World


@pytest.fixture(autouse=True)
def quiet():
    logging.disable()
    yield
    logging.disable(logging.NOTSET)


@pytest.mark.parametrize("first", [0, *(pytest.param(first, marks=pytest.mark.long) for first in (250, 500, 750))])
def test_a_thousand_histories_keep_the_promises(first):
    seen = Counter()
    for seed in range(first, first + 250):
        try:
            seen += play(seed).seen
        except Exception as error:
            error.add_note(f"replay with: python -m tests.simulation --seed {seed} --histories 1")
            raise
    rare = ["Void", "pending", "missing", "refused", "resumed download", "replaced", "name_taken", "crash at commit"]
    rare += ["quarantined", "flagged"]
    assert [kind for kind in rare if not seen[kind]] == [], "the histories no longer reach these"


def test_own_loops_are_credited_once_for_each_sample_that_they_hand_in():
    seen = Counter()
    for seed in range(100):
        seen += play(seed, own_loop=True).seen
    assert [kind for kind in ("Void", "missing", "refused", "crash at commit") if not seen[kind]] == []
    assert not seen["quarantined"]


def test_a_seed_replays():
    first, second = play(7), play(7)
    assert (first.now, first.seen, first.disk) == (second.now, second.seen, second.disk)


def forget_rivals(monkeypatch):
    """The first contribution wins, but rival leases are not made void."""
    accept = Ledger.accept

    def planted(self, lease, samples):
        hidden = [each for each in self._open if each is not lease]
        for each in hidden:
            del self._open[each]
            self._expired.pop(each, None)
        accept(self, lease, samples)
        self._open.update(dict.fromkeys(hidden))
        self._expired.update({each: None for each in hidden if each.state == "expired"})
        return []

    monkeypatch.setattr(Ledger, "accept", planted)


def keep_refused_work(monkeypatch):
    """A worker is not reset when it loses a lease that it has begun."""
    on_void = WorkerStateMachine._on_void
    monkeypatch.setattr(
        WorkerStateMachine, "_on_void", lambda *given: [a for a in on_void(*given) if not isinstance(a, Reset)]
    )


def strand_leases(monkeypatch):
    """A lease is never taken back from a worker that has died or stalled."""
    monkeypatch.setattr("swarm.coordinator.core.scheduler.LeaseScheduler.expire", lambda self, worker: None)


def forget_verdicts(monkeypatch):
    """A worker that reconnects is not told what became of its contribution."""
    resume = CoordinatorStateMachine._resume_work

    def planted(self, peer, worker, sync):
        resume(self, peer, worker, sync)
        if sync.unanswered is not None:
            self._out.pop()

    monkeypatch.setattr(CoordinatorStateMachine, "_resume_work", planted)


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (forget_rivals, "in two places|credited twice|other work"),
        (keep_refused_work, "other work than it is credited with"),
        (strand_leases, "no progress"),
        (forget_verdicts, "no progress"),
    ],
)
def test_the_histories_catch_a_planted_bug(monkeypatch, plant, symptom):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=symptom):
        for seed in range(1000):
            play(seed)


class Protocol(RuleBasedStateMachine):
    """The same world, with Hypothesis choosing the faults, so that a failure shrinks to a short story."""

    world = None

    @initialize(seed=st.integers(0, 2**16), workers=st.integers(1, 3))
    def begin(self, seed, workers):
        self.world = World(seed, **random_rules(random.Random(seed)))
        self.bad_contributions, self.credited = 0, []
        for _ in range(workers):
            self.world.start_worker()

    @rule(kind=st.sampled_from(sorted(FAULTS)), then_s=st.sampled_from([0, 0.01, 0.1, 0.5, 2]))
    def fault(self, kind, then_s):
        if not self.world.ended:
            self.bad_contributions += kind in BAD_CONTRIBUTIONS
            FAULTS[kind](self.world)
            self.world.run(then_s)

    @invariant()
    def credit_is_given_once_and_in_delta_mode_never_taken_back(self):
        if self.world.coordinator:
            model = self.world.coordinator.model
            assert len(model) == len(set(model))
            assert not self.world.rules.policy.overlaps or model[: len(self.credited)] == self.credited
            self.credited = list(model)

    def teardown(self):
        if self.world:
            finish(self.world, self.bad_contributions)


TestProtocol = Protocol.TestCase
TestProtocol.settings = settings(max_examples=100, stateful_step_count=25)
