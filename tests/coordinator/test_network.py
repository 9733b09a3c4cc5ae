"""Slow, silent and broken links, and workers that come and go."""

import gc
import socket
import threading
import time

import psutil
import pytest
from torch import nn

import swarm
from swarm.bus import messages as m
from swarm.bus.address import Address
from swarm.bus.dealer import Dealer
from swarm.bus.keys import Keys
from swarm.coordinator.core import commit_log
from swarm.storage import checkpoints
from tests import tasks
from tests.harness import FOREVER, metrics, until
from tests.peers import RawPeer
from tests.reference import EXACT, assert_equals_one_process
from tests.relay import Relay


class Ballast(nn.Module):
    """As many bytes as a large model, all of them moving, at little cost a step."""

    def __init__(self, megabytes):
        super().__init__()
        self.body, self.ballast = tasks.mlp(), nn.Linear(250_000, megabytes, bias=False)

    def forward(self, inputs):
        return self.body(inputs) + 1e-6 * self.ballast.weight.square().sum()


def heavy(megabytes):
    return tasks.regression(lambda: tasks.unseeded(Ballast(megabytes)))


def contributions(fleet, name):
    return fleet.state_of(name) and fleet.coordinator.status().worker(name).contributions


def test_the_bytes_that_a_run_reports_are_those_on_the_wire(fleet):
    fleet.start(heavy(1), steps=80)
    with Relay(fleet.port) as relay:
        worker = fleet.add(heavy(1), connect=relay.address)
        summary = fleet.finish()
        worker.result(60)
    handshake = 1000  # and the last words
    assert 0 <= relay.bytes_up - summary.bytes_up < handshake
    assert 0 <= relay.bytes_down - summary.bytes_down < handshake
    assert summary.snapshot_bytes == pytest.approx(4 * summary.parameters, rel=0.01)
    assert summary.dense_bytes == 2 * 4 * summary.parameters * 80


def test_a_worker_that_builds_the_runs_first_weights_from_the_seed_needs_no_snapshot(fleet):
    fleet.start(tasks.regression(), steps=FOREVER)
    fleet.add(tasks.regression(), "first")
    fleet.wait_for_step(8)
    fleet.coordinator.pause()
    fleet.add(tasks.regression(), "second")  # it replays the commits
    fleet.coordinator.wait_for_workers(2, timeout=60)
    fleet.coordinator.resume()
    until(lambda: contributions(fleet, "second"))
    assert fleet.coordinator.stop().snapshot_bytes == 0


def test_automatic_local_steps_grow_on_a_slow_link(fleet):
    task = tasks.regression(lambda: Ballast(1))
    coordinator = fleet.start(task, steps=FOREVER, local_steps="auto")
    assert coordinator.status().local_steps == 10
    with Relay(fleet.port, bytes_per_s=3e4) as relay:  # a second for an exchange
        fleet.add(task, "far", connect=relay.address)
        until(lambda: coordinator.status().local_steps > 20)
        until(lambda: len(fleet.events["commit"]) > 4)
    before, after = fleet.events["commit"][3:5]
    assert after.step - before.step > 10


def test_a_worker_trains_on_while_its_exchange_is_under_way(fleet, monkeypatch):
    sent, deliver = [], Dealer._deliver

    def note_leases(dealer, channel, delivery, now):
        sent.extend(["Lease"] * isinstance(delivery.message, m.Lease))
        deliver(dealer, channel, delivery, now)

    monkeypatch.setattr(Dealer, "_deliver", note_leases)
    gate = fleet.gate(tasks.squared_error, at_call=7)  # the last step of its second lease
    first = fleet.gate(gate)
    fleet.start(tasks.regression())
    with Relay(fleet.port) as relay:
        running = fleet.add(tasks.regression(loss=first), connect=relay.address, micro_batch=100)
        first.wait()
        until(lambda: sent == ["Lease"] * 2)
        relay.stop_reading()
        first.opened.set()
        gate.wait()
        fleet.wait_for_step(4)
        assert running.worker._client.stamp.version == 0, "it got there without the commit"


@pytest.mark.long
def test_a_joiner_on_1_mb_a_second_to_a_20_mb_model_contributes_or_is_told_what_to_change(fleet):
    fleet.start(heavy(20), steps=FOREVER, local_steps=1)
    fleet.add(heavy(20), "near")
    fleet.wait_for_step(2)
    with Relay(fleet.port, bytes_per_s=1e6) as relay:
        far = fleet.add(heavy(20), "far", connect=relay.address)
        until(lambda: far.done() or contributions(fleet, "far"))
    if far.done():
        with pytest.raises(swarm.SwarmError, match=r"too_slow.*--local-steps"):
            far.result()
    assert fleet.state_of("near") == "active"


def test_a_link_too_slow_for_the_commits_is_reported_as_such(fleet, monkeypatch):
    monkeypatch.setattr(commit_log, "_MIN_BACKLOG_BYTES", 0)
    fleet.start(heavy(1), steps=FOREVER, local_steps=1, down_codec="dense:8")
    fleet.add(heavy(1), "near")
    with Relay(fleet.port, bytes_per_s=2e5) as relay, pytest.raises(swarm.SwarmError, match=r"too_slow.*faster link"):
        fleet.add(heavy(1), "far", connect=relay.address).result(60)


def test_a_joiner_catches_up_while_the_others_train(fleet):
    fleet.start(heavy(2), steps=FOREVER, local_steps=10, down_codec="topk:0.01:2")
    fleet.add(heavy(2), "near")
    with Relay(fleet.port, bytes_per_s=1e6) as relay:
        fleet.add(heavy(2), "far", connect=relay.address)
        until(lambda: relay.bytes_down > 100_000)
        version = fleet.coordinator.status().version
        until(lambda: fleet.state_of("far") == "active")
        assert fleet.coordinator.status().version > version
        until(lambda: contributions(fleet, "far"))


@pytest.mark.long
def test_a_transfer_that_lasts_five_timeouts_completes_once(fleet):
    fleet.start(heavy(5), steps=4, heartbeat_timeout=1)
    with Relay(fleet.port, bytes_per_s=1e6) as relay:
        fleet.add(heavy(5), connect=relay.address)
        summary = fleet.finish()
    assert summary.seconds > 5
    assert relay.connections == 1
    assert summary.snapshot_bytes < 1.01 * 4 * summary.parameters


def test_a_download_that_is_cut_goes_on_where_it_was(fleet):
    fleet.start(heavy(5), steps=4)
    with Relay(fleet.port, bytes_per_s=1e7) as relay:
        relay.cut_after_down = 4_000_000
        fleet.add(heavy(5), connect=relay.address)
        fleet.finish()
    assert relay.connections == 2
    assert relay.bytes_down < 6_000_000


@pytest.mark.long
def test_six_join_during_a_checkpoint_and_one_is_killed_in_its_download(fleet, shell, monkeypatch):
    coordinator = fleet.start(tasks.large(), steps=FOREVER, batch_size=7, local_steps=1, lr=1e-5)
    fleet.add(tasks.large(), "first")
    fleet.wait_for_step(2)
    coordinator.pause()
    writing, save = threading.Event(), checkpoints.save
    monkeypatch.setattr(checkpoints, "save", lambda *given: (writing.wait(60), save(*given)))
    saving = coordinator._server.save()
    with Relay(fleet.port, bytes_per_s=1e6) as relay:
        doomed = shell.worker("doomed", task="tests.tasks:large", connect=relay.address)
        for number in range(5):
            fleet.add(tasks.large(), f"w{number}")
        until(lambda: relay.bytes_down > 500_000)
        doomed.kill()
        coordinator.wait_for_workers(6, timeout=60)
        until(lambda: fleet.state_of("doomed") == "dead")
    writing.set()
    assert checkpoints.load(saving.result(60)).record.progress.version == coordinator.status().version
    monkeypatch.setattr(commit_log, "_PIN_S", 0)
    until(lambda: coordinator._server.runner._snapshot is None, "the snapshot to be freed")
    coordinator.resume()
    until(lambda: all(contributions(fleet, f"w{number}") for number in range(5)))
    assert fleet.events["leave"] == []
    assert coordinator.stop().snapshot_bytes < 6.5 * 4 * 5_040_001  # nobody needed a second one


@pytest.mark.long
def test_a_long_model_build_forward_pass_or_validation_kills_nobody(fleet):
    def slowly(function, calls):
        return lambda *given: (time.sleep(1.5 * (next(calls, 0))), function(*given))[1]

    def validating(model, batch):
        return (tasks.squared_error if model.training else slow_loss)(model, batch)

    slow_loss = slowly(tasks.squared_error, iter([1]))
    worker_task = tasks.regression(slowly(tasks.mlp, iter([1])), slowly(tasks.squared_error, iter([0, 0, 0, 0, 0, 1])))
    fleet.train(tasks.regression(loss=validating), [worker_task], heartbeat_timeout=0.6, eval_every=4)
    assert (len(fleet.events["join"]), fleet.events["leave"]) == (1, [])


@pytest.mark.parametrize("mode", [{"mode": "delta"}, EXACT], ids=["delta", "exact"])
@pytest.mark.parametrize("fault", [Relay.go_silent, Relay.cut])
def test_a_worker_whose_connection_dies_rejoins_is_listed_once_and_nothing_counts_twice(fleet, fault, mode):
    gate = fleet.gate(tasks.squared_error, at_call=14)
    fleet.start(tasks.regression(), heartbeat_timeout=1, **mode)
    with Relay(fleet.port) as relay:
        fleet.add(tasks.regression(loss=gate), "laptop", connect=relay.address)
        gate.wait()
        fault(relay)
        gate.opened.set()
        summary = fleet.finish()
    assert relay.connections == 2
    assert [(worker.name, worker.samples) for worker in fleet.coordinator.status().workers] == [("laptop", 60 * 12)]
    assert summary.snapshot_bytes < 1.5 * 4 * summary.parameters, "it should have needed only commits"
    if mode is EXACT:
        assert_equals_one_process(tasks.regression(), fleet.config)


def test_min_workers_waits_for_a_real_second_worker_and_says_so(fleet, caplog):
    coordinator = fleet.start(tasks.regression(), min_workers=2)
    first = fleet.add(tasks.regression(), "first")
    coordinator.wait_for_workers(1, timeout=60)
    first.worker.stop()
    first.result(60)
    fleet.add(tasks.regression(), "second")
    until(lambda: fleet.state_of("second") == "active")
    with pytest.raises(TimeoutError, match="1 of 2 workers"):
        coordinator.wait_for_workers(timeout=0.3)
    status = coordinator.status()
    assert (status.state, status.step, status.waiting_for) == ("waiting", 0, "workers: 1 of 2 here")
    assert "training waits for workers: 0 of 2 here" in caplog.text
    fleet.add(tasks.regression(), "third")
    assert fleet.finish().step == 60
    assert metrics(fleet.run_dir)[0]["worker_count"] == 2


def has_ipv6_loopback():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.mark.parametrize(("bind", "advertise"), [("localhost:0", "localhost:0"), ("[::1]:0", None)])
def test_names_and_ipv6_work(fleet, bind, advertise):
    if "::" in bind and not has_ipv6_loopback():
        pytest.skip("no IPv6 loopback")
    assert fleet.train(tasks.regression(), workers=1, steps=4, bind=bind, advertise=advertise).step == 4
    assert fleet.coordinator.join_string.startswith(f"swarm://{bind[:-1]}")


def test_a_closed_port_is_named_with_its_likely_cause(fleet):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = Address(*unheard.getsockname())
        with pytest.raises(swarm.SwarmError, match=f"{address}: nothing listens there"):
            fleet.add(None, join=Keys().join_string("worker", address).reveal(), connect_timeout=0.5).result(60)


def test_a_name_is_resolved_anew_for_each_try(fleet, monkeypatch):
    fleet.start(tasks.regression(), steps=4)
    answers = iter([None, None])

    def lookup(host, port, **options):
        if next(answers, "known") is None:
            raise socket.gaierror(socket.EAI_NONAME, "not yet")
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", ("127.0.0.1", port))]

    monkeypatch.setattr(socket, "getaddrinfo", lookup)
    fleet.add(tasks.regression(), connect=f"moved.invalid:{fleet.port}")
    assert fleet.finish().step == 4


def test_a_worker_that_stops_reading_and_twenty_aborted_joins_leave_nothing_behind(fleet):
    coordinator = fleet.start(heavy(2), steps=FOREVER, heartbeat_timeout=1)
    fleet.add(heavy(2), "steady")
    fleet.wait_for_step(8)
    server, process = coordinator._server, psutil.Process()
    gc.collect()
    descriptors, threads = process.num_fds(), threading.active_count()
    for number in range(20):
        with RawPeer(coordinator.join_string) as peer:
            peer.hello("quitter", number)
            peer.expect(m.Welcome)
            peer.send(m.Sync(server.state.plan.manifest.digest()))
            peer.expect(m.Snapshot)
    with Relay(fleet.port) as relay:
        deaf = fleet.add(heavy(2), "deaf", connect=relay.address)
        until(lambda: contributions(fleet, "deaf"))
        relay.stop_reading()
        until(lambda: fleet.events["leave"])
        deaf.worker.stop()
        deaf.result(60)
    until(lambda: len(server.endpoint.router._connections) == 1, "the channels to be freed")
    until(lambda: process.num_fds() <= descriptors and threading.active_count() <= threads, "descriptors and threads")
    assert {event.name for event in fleet.events["leave"]} == {"deaf"}
    assert len(coordinator.status().workers) == 3


def test_a_worker_that_falls_far_behind_in_one_long_pass_comes_back_by_a_snapshot(fleet):
    gate = fleet.gate(tasks.squared_error, at_call=2)
    fleet.start(heavy(4), steps=FOREVER, min_workers=1, **EXACT)
    fleet.add(heavy(4), "steady")
    stuck = fleet.add(tasks.regression(lambda: Ballast(4), gate), "stuck")
    assert "too far behind" in until(lambda: fleet.events["leave"])[0].reason
    before = contributions(fleet, "stuck")
    gate.opened.set()
    until(lambda: stuck.done() or contributions(fleet, "stuck") > before)
    assert not stuck.done()
