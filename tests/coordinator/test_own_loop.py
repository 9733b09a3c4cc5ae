"""A coordinator with --own-loop: before it has a model, and when it resumes."""

import math
from contextlib import contextmanager
from queue import SimpleQueue

import msgspec
import pytest
import torch
from torch import nn

import swarm
from swarm.bus import messages as m
from swarm.bus.dealer import Dealer, DialTimeouts
from swarm.bus.keys import JoinString
from swarm.cli.doctor import Notes, examine_link
from swarm.coordinator.core.roster import WorkerRecord
from swarm.coordinator.core.rules import Rules
from swarm.coordinator.core.scheduler import RoundLength
from swarm.loop.tensors import ModelTensors
from swarm.worker.identity import describe_hardware
from tests import tasks
from tests.harness import FOREVER, PATIENCE_S, until, warnings
from tests.loop.loops import assert_holds, final_weights, finish, in_thread, mlp, seeded, start, train
from tests.loop.test_join import PLAIN_MEAN, add, counter
from tests.loop.test_models import Assorted, adapted
from tests.relay import Relay


def test_commands_work_before_the_run_has_a_model(shell):
    coordinator = shell.swarm("coordinator", "--own-loop", "--steps=100", "--run-dir=run")
    coordinator.says("listening on")
    status = shell.status()
    assert (status["state"], status["steps"]) == ("waiting", 100) and "brings the model" in status["waiting_for"]
    assert "nothing to save" in shell.swarm("save", "run").ends(1)
    shell.swarm("stop", "run").ends()
    assert "the model is in" not in coordinator.ends()
    assert shell.status()["state"] == "stopped" and not (shell.run_dir / "final").exists()


def test_the_doctor_estimates_no_transfers_before_the_run_has_a_model(fleet):
    found = examine_link(JoinString.parse(start(fleet)), notes := Notes())
    assert (found.state, found.download_s, found.exchange_s, notes.problems) == ("waiting", None, None, [])
    assert "calls swarm.join" in notes.hints[0]


def test_a_pause_and_a_follower_wait_for_the_model(fleet):
    join, model, followed = start(fleet), seeded(mlp, 1), seeded(mlp, 2)
    fleet.coordinator.pause()
    assert fleet.coordinator.status().state == "paused"
    with pytest.raises(swarm.UsageError, match="no worker called"):
        fleet.coordinator.kick("nobody")
    following, running = in_thread(next, swarm.follow(followed, join)), in_thread(train, join, model)
    fleet.coordinator.wait_for_workers(timeout=PATIENCE_S)
    assert following.result(PATIENCE_S) == 0 and fleet.coordinator.status().state == "paused"
    assert_holds(followed, model.state_dict())
    fleet.coordinator.resume()
    assert finish(fleet, running).state == "finished"


def damaged(change):
    header, payload = ModelTensors(mlp()).offer()
    offer = msgspec.msgpack.encode(change(msgspec.msgpack.decode(payload[: header.split], type=m.ModelOffer)))
    return m.Model(len(offer)), offer + payload[header.split :]


def not_finite():
    nn.init.constant_((model := mlp())[0].bias, math.inf)
    return ModelTensors(model).offer()


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (None, None),
        (lambda: (m.Model(3), b"not a model"), "its model cannot be read"),
        (lambda: (ModelTensors(mlp()).offer()[0], ModelTensors(mlp()).offer()[1][:-9]), "its model cannot be read"),
        (lambda: damaged(lambda offer: m.ModelOffer(offer.manifest, m.LoopSpec({"a": "b"}, {}))), "cannot be read"),
        (lambda: damaged(lambda offer: m.ModelOffer(m.Manifest(offer.manifest.tensors, 5), offer.spec)), "it lists"),
        (not_finite, "its 0.bias is not finite"),
    ],
)
def test_the_next_worker_is_asked_if_the_first_brings_no_usable_model(fleet, answer, reason):
    join, inbox = start(fleet, steps=8), SimpleQueue()
    hello = m.Hello("first", 1, describe_hardware(torch.device("cpu"), 1), loop_parameters=1)
    first = Dealer(JoinString.parse(join), hello, DialTimeouts(PATIENCE_S, 0), inbox.put)
    try:
        asked = inbox.get(timeout=PATIENCE_S)
        assert asked.message == m.ModelWanted()
        until(lambda: fleet.coordinator.status().waiting_for == "the model of first")
        second = in_thread(train, join, model := seeded(Assorted))
        if answer:
            first.send(asked.connection, *answer())
            assert reason in inbox.get(timeout=PATIENCE_S).message.reason
    finally:
        first.close()
    finish(fleet, second)
    assert_holds(model, final_weights(fleet.run_dir))


def test_a_model_that_cannot_fit_is_refused_before_it_is_sent(fleet, monkeypatch):
    monkeypatch.setattr("swarm.host.total_memory", lambda: 1000)
    with pytest.raises(swarm.UsageError, match="a coordinator for 742 trained parameters needs at least"):
        swarm.join(start(fleet), mlp())


@pytest.mark.parametrize("build", [Assorted, adapted])
def test_a_stopped_run_resumes_without_a_worker_and_goes_on_with_one(fleet, build):
    running = in_thread(train, start(fleet, steps=FOREVER), model := seeded(build))
    fleet.wait_for_step(20)
    stopped = fleet.coordinator.stop()
    assert running.result(PATIENCE_S).finished and running.result().progress < 0.01
    assert_holds(model, final := final_weights(fleet.run_dir))

    (fleet.run_dir / "final" / "model.safetensors").unlink()
    start(fleet, steps=FOREVER)
    assert fleet.coordinator.stop().version == stopped.version
    assert final_weights(fleet.run_dir).keys() == final.keys()
    assert_holds(model, final_weights(fleet.run_dir))

    join = start(fleet, steps=stopped.step + 20)
    with pytest.raises(swarm.UsageError, match="not the run's"):
        swarm.join(join, adapted(base_seed=1))
    model = seeded(build, 1)
    assert finish(fleet, in_thread(train, join, model)).step == stopped.step + 20
    assert_holds(model, final_weights(fleet.run_dir))


@contextmanager
def cut_off(relay):
    """The worker hears nothing of what the coordinator does meanwhile, as if that had been killed."""
    target, relay.target = relay.target, ("127.0.0.1", 0)
    relay.cut()
    yield
    relay.target = target


def test_a_loop_with_a_layer_frozen_for_now_goes_on_when_the_coordinator_returns_with_other_settings(fleet):
    join = start(fleet, steps=FOREVER, **PLAIN_MEAN)
    model = nn.ParameterDict({name: nn.Parameter(torch.zeros(1)) for name in ("resting", "total")})
    with Relay(fleet.port) as relay, swarm.join(join, model, connect=relay.address) as run:
        model["resting"].requires_grad_(False)
        add(run, model, samples=48)
        fleet.wait_for_step(4)
        with cut_off(relay):
            fleet.coordinator.stop()
            start(fleet, steps=8, **PLAIN_MEAN)
        while not run.finished:
            add(run, model, samples=48)
    assert (model["resting"].item(), model["total"].item(), fleet.finish().step) == (0, 2, 8)


def test_a_loop_that_has_ended_does_not_wait_for_a_coordinator_that_returned_with_other_settings(fleet):
    join, model = start(fleet, steps=FOREVER), counter()

    def end_after_a_restart():
        with Relay(fleet.port) as relay, swarm.join(join, model, connect=relay.address) as run:
            add(run, model, samples=48)
            fleet.wait_for_step(4)
            with cut_off(relay):
                fleet.coordinator.stop()
                start(fleet, steps=FOREVER + 1, min_workers=2)
            until(lambda: any(each.memory_bytes for each in fleet.coordinator.status().workers))  # welcomed
        return run

    assert not in_thread(end_after_a_restart).result(PATIENCE_S).finished


def test_a_loop_that_missed_the_end_gets_the_final_weights_from_the_next_start(fleet, monkeypatch):
    monkeypatch.setattr("swarm.coordinator.server._REDIAL_S", PATIENCE_S)
    join = start(fleet, steps=4, **PLAIN_MEAN)
    with Relay(fleet.port) as relay, swarm.join(join, missing := counter(), connect=relay.address) as run:
        with cut_off(relay):
            with swarm.join(join, model := counter()) as other:
                add(other, model, 5.0, samples=48)
            fleet.finish()
            start(fleet, steps=4, **PLAIN_MEAN)
            until(lambda: fleet.coordinator.status().state == "finished")
        while not run.finished:
            add(run, missing, samples=48)
    assert (missing["total"].item(), run.progress, fleet.coordinator.stop().state) == (5, 1, "finished")


def test_staleness_is_counted_in_rounds_of_at_least_one_batch_of_each_loop():
    length = RoundLength(Rules(mode="delta", total_samples=10**9, batch_size=32, local_steps=10, own_loop=True))
    hardware = describe_hardware(torch.device("cpu"), 1)
    for own_batch, round_samples in ((16, 320), (4096, 8192)):
        length.adapt([WorkerRecord(name, 1, hardware, own_batch=own_batch) for name in "ab"], round_samples)
        assert length.longest_samples == round_samples


def test_a_run_with_too_few_rounds_gets_one_warning_at_each_start(fleet, caplog):
    finish(fleet, in_thread(train, start(fleet, steps=8), mlp()))
    start(fleet, steps=40)
    first, second = (text for text in warnings(caplog) if text.startswith("this run has only"))
    assert "2 rounds (8 steps with --local-steps 4)" in first and first.endswith("and at least 20 steps")
    assert "10 rounds" in second and second.endswith("Give --local-steps 2")


def test_a_run_keeps_its_kind(fleet, tmp_path):
    finish(fleet, in_thread(train, start(fleet, steps=8), mlp()))
    with pytest.raises(swarm.UsageError, match="it was started with --own-loop"):
        fleet.start(tasks.regression())
    with pytest.raises(swarm.UsageError, match="the workers are your scripts"):
        swarm.train(None, swarm.Config(run_dir=fleet.run_dir))
    fleet.run_dir = tmp_path / "task"
    with pytest.raises(swarm.UsageError, match="takes no Task"):
        fleet.start(tasks.regression(), own_loop=True, lr=None)
    fleet.train(tasks.regression(), 1, steps=8)
    with pytest.raises(swarm.UsageError, match="it was started without --own-loop"):
        start(fleet)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "--own-loop needs --steps"),
        ({"epochs": 2}, "--own-loop needs --steps"),
        ({"steps": 1, "mode": "gradient"}, "needs --mode delta"),
        ({"steps": 1, "lr": 0.1, "data": ["a.txt"]}, "does not take --data, --lr:"),
        ({"steps": 1, "keep_best": "validation_loss"}, "does not take --keep-best:"),
        ({"steps": 2**50, "batch_size": 2**50}, "the limit is"),
    ],
)
def test_settings_that_would_be_ignored_are_refused(settings, message):
    with pytest.raises(swarm.UsageError, match=message):
        swarm.Config(own_loop=True, **settings)
