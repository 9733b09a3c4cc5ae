"""A worker downloads frozen weights once, and a download that is cut goes on where it was."""

import pytest
import torch
from torch import nn

import swarm
from swarm.bus import messages
from swarm.storage.run_dir import RunDir
from tests import tasks
from tests.harness import FOREVER, PATIENCE_S, until
from tests.relay import Relay

HIDDEN = 30_000
FROZEN_BYTES = 17 * HIDDEN * 4


def mostly_frozen():
    model = tasks.unseeded(nn.Sequential(nn.Linear(tasks.WIDTH, HIDDEN), nn.AdaptiveAvgPool1d(1), nn.Linear(1, 1)))
    model[0].requires_grad_(False)
    return model


TASK = tasks.regression(mostly_frozen)


@pytest.fixture
def run(fleet, monkeypatch):
    monkeypatch.setattr(messages, "MAX_FETCH", 2**16)
    return fleet.start(TASK, steps=FOREVER, min_workers=9)


def join(fleet, name, **options):
    """Returns the bytes that the worker was sent."""
    worker = fleet.add(TASK, name, **options)
    until(lambda: worker.done() or fleet.state_of(name) == "active")
    worker.worker.stop()
    worker.result(PATIENCE_S)
    return fleet.coordinator.status().worker(name).bytes_down


def part_size(cache):
    return sum(file.stat().st_size for file in cache.glob("frozen/*.part"))


def stop_halfway(fleet, cache):
    with Relay(fleet.port, bytes_per_s=FROZEN_BYTES) as relay:
        worker = fleet.add(TASK, "stopped", connect=relay.address)
        until(lambda: part_size(cache) > FROZEN_BYTES / 10)
        relay.stop_reading()
        worker.worker.stop()
        worker.result(PATIENCE_S)
    assert part_size(cache) < 0.9 * FROZEN_BYTES
    return next(cache.glob("frozen/*.part"))


def test_they_are_fetched_once_unless_the_copy_is_damaged(fleet, run, cache):
    assert join(fleet, "first") > FROZEN_BYTES
    assert join(fleet, "restarted") < FROZEN_BYTES / 10
    (kept,) = cache.glob("frozen/*.safetensors")
    assert kept.read_bytes() == RunDir(fleet.run_dir).frozen_file.read_bytes()
    for name, damaged in (("altered", kept.read_bytes()[:-4] + b"oops"), ("cut", b"")):
        kept.write_bytes(damaged)
        assert join(fleet, name) > FROZEN_BYTES
    assert join(fleet, "mended") < FROZEN_BYTES / 10


def test_a_download_goes_on_over_a_new_connection(fleet, run):
    with Relay(fleet.port) as relay:
        relay.cut_after_down = 0.7 * FROZEN_BYTES
        join(fleet, "w", connect=relay.address)
        assert relay.connections == 2 and FROZEN_BYTES < relay.bytes_down < 1.35 * FROZEN_BYTES


def test_a_download_goes_on_in_a_new_worker_and_after_a_restart_of_the_coordinator(fleet, run, cache):
    had = stop_halfway(fleet, cache).stat().st_size
    run.stop()
    fleet.start(
        TASK, steps=FOREVER, min_workers=9, run_dir=fleet.run_dir / "again", resume_from=run.status().last_checkpoint
    )
    assert join(fleet, "new") == pytest.approx(FROZEN_BYTES - had, abs=FROZEN_BYTES / 20)
    assert not part_size(cache)


def test_a_damaged_part_is_fetched_again(fleet, run, cache):
    part = stop_halfway(fleet, cache)
    part.write_bytes(part.read_bytes()[:-4] + b"oops")
    assert join(fleet, "new") > FROZEN_BYTES
    assert next(cache.glob("frozen/*.safetensors")).read_bytes() == RunDir(fleet.run_dir).frozen_file.read_bytes()


def test_workers_on_one_machine_share_one_download(fleet, run):
    for name in "abc":
        fleet.add(TASK, name)
    until(lambda: all(fleet.state_of(name) == "active" for name in "abc"))
    assert FROZEN_BYTES < sum(worker.bytes_down for worker in run.status().workers) < 1.1 * FROZEN_BYTES


def test_a_worker_does_not_wait_for_ever_for_a_download_that_is_stuck(fleet, run, cache, monkeypatch):
    monkeypatch.setattr("swarm.worker.downloads._STUCK_S", 0.5)
    with Relay(fleet.port, bytes_per_s=FROZEN_BYTES / 10) as relay:
        fleet.add(TASK, "stuck", connect=relay.address)
        until(lambda: part_size(cache))
        relay.stop_reading()
        assert join(fleet, "second") > FROZEN_BYTES


def test_without_a_cache_a_worker_joins_with_a_warning(fleet, run, cache, caplog):
    (cache / "frozen").touch()
    assert join(fleet, "w") > FROZEN_BYTES and "a restart fetches it again" in caplog.text


def test_a_download_makes_room_but_not_at_the_cost_of_a_worker_that_runs(fleet, run, cache, monkeypatch):
    def start_another(name):
        with type(fleet)(fleet.run_dir.with_name(name)) as other:
            other.start(TASK, steps=FOREVER, min_workers=9)
            join(other, "w")
        return set(cache.glob("frozen/*.safetensors"))

    monkeypatch.setenv("SWARM_CACHE_LIMIT", "1MB")
    fleet.add(TASK, "stays")
    until(lambda: fleet.state_of("stays") == "active")
    in_use, second, third = set(cache.glob("frozen/*.safetensors")), start_another("2"), start_another("3")
    assert len(second) == len(third) == 2 and second & third == in_use


def test_a_file_that_changed_on_the_coordinator_ends_the_worker_and_not_the_run(fleet, run, cache):
    file = RunDir(fleet.run_dir).frozen_file
    file.write_bytes(file.read_bytes()[:-4] + b"oops")
    with pytest.raises(swarm.SwarmError, match="has changed since the run began"):
        join(fleet, "w")
    file.unlink()
    with pytest.raises(swarm.SwarmError, match=r"cannot read the run's frozen\.safetensors"):
        join(fleet, "w")
    assert run.status().state == "waiting" and not list(cache.glob("frozen/*.safetensors"))


def test_the_end_of_the_run_ends_a_download(fleet, run, cache):
    with Relay(fleet.port, bytes_per_s=FROZEN_BYTES / 10) as relay:
        worker = fleet.add(TASK, "w", connect=relay.address)
        until(lambda: part_size(cache))
        run.stop()
        worker.result(PATIENCE_S)
    assert part_size(cache) < FROZEN_BYTES


def test_a_follower_gets_them_too(fleet, run):
    model = mostly_frozen()
    next(swarm.follow(model, run.join_string))
    torch.testing.assert_close(model[0].weight, run._server.state.master.frozen["0.weight"], rtol=0, atol=0)
