"""What outlasts a restart: workers that are kept, their optimizer's state, and everybody's totals."""

import copy
import dataclasses
import shutil

import pytest
import torch

import swarm
from swarm.bus import messages as m
from swarm.bus.router import Router
from swarm.coordinator import server
from swarm.optim import schedule
from swarm.storage.last_status import last_status
from swarm.storage.run_dir import RunDir
from swarm.trainer.local_steps import inner_optimizer
from tests import tasks
from tests.harness import FOREVER, PATIENCE_S, metrics, until
from tests.loop import loops
from tests.peers import RawPeer

TASK = tasks.regression()
OWN_OPTIMIZER = tasks.regression(optimizer=lambda parameters: torch.optim.RMSprop(parameters, lr=1e-3))
HELD = {"min_workers": 9}  # so that nobody trains


def stop_keeping(fleet, task, options=(), **settings):
    """Returns the worker's client."""
    fleet.start(task, steps=FOREVER, **settings)
    worker = fleet.add(task, "kept", **dict(options))
    fleet.wait_for_step(24)
    fleet.coordinator.stop(keep_workers=True)
    assert fleet.coordinator.status().worker("kept").departure == "away"
    return worker.worker._client


def restart(fleet, task, **settings):
    fleet.start(task, **{"steps": FOREVER} | settings).wait_for_workers(1, timeout=PATIENCE_S)


@pytest.mark.parametrize(
    ("task", "settings", "options"),
    [
        (TASK, {}, {}),
        (TASK, {"optimizer": "soap"}, {}),
        (TASK, {"optimizer": "muon"}, {}),
        (TASK, {}, {"moment1_dtype": "bf16"}),
        (OWN_OPTIMIZER, {}, {}),
    ],
    ids=["adamw", "soap", "muon", "bf16 moment", "own"],
)
def test_a_kept_worker_keeps_its_optimizers_state_and_steps_as_a_new_one_with_that_state_would(
    fleet, task, settings, options
):
    client = stop_keeping(fleet, task, options, **settings)
    trainer, before = client.local, metrics(fleet.run_dir)[-1]
    changes = {"lr": 3e-3, "beta1": 0.3, "beta2": 0.9, "weight_decay": 0.5, "clip_norm": 0.01, "up_codec": "dense:8"}
    until(lambda: not client._machine._connected)
    state = copy.deepcopy(trainer._optimizer.state())
    restart(fleet, task, steps=before["step"] + 20, warmup_steps=0, **settings | changes | HELD)
    assert client.local is trainer and client.plan.up_codec == "dense:8"
    assert fleet.coordinator.stop(keep_workers=True).snapshot_bytes == before["snapshot_bytes"]
    until(lambda: not client._machine._connected)

    def weights_after_a_step(optimizer):
        runner, start = trainer.runner, trainer.model.weights.clone()
        runner.clear()
        runner.run(list(range(8)), task.data.__getitem__)
        optimizer.local_step(runner.step_gradient(), before["step"] + 10)
        moved = trainer.model.weights - start
        trainer.model.weights.copy_(start)
        return moved

    new, blank = (inner_optimizer(trainer.runner, client.plan.optimization) for _ in range(2))
    moved = weights_after_a_step(trainer._optimizer)
    new.load(state)
    torch.testing.assert_close(moved, weights_after_a_step(new), rtol=0, atol=0)
    assert not torch.allclose(moved, weights_after_a_step(blank), rtol=0.01)


@pytest.mark.parametrize(
    ("first", "second", "is_kept"),
    [
        ({}, {"lr": 3e-3, "batch_size": 6}, True),
        ({"mode": "gradient"}, {"mode": "gradient", "lr": 3e-3, "down_codec": "none"}, True),
        ({}, {"optimizer": "sgd"}, False),
        ({}, {"mode": "gradient"}, False),
        ({}, {"up_codec": "none", "down_codec": "none"}, False),
    ],
)
def test_a_kept_worker_finishes_the_run_with_whatever_settings_it_has_now(fleet, caplog, first, second, is_kept):
    client = stop_keeping(fleet, TASK, **first)
    trainer, samples = client.local, fleet.coordinator.status().samples
    restart(fleet, TASK, steps=samples // second.get("batch_size", 12) + 40, **second | HELD)
    assert (client.local is trainer) == is_kept == ("keeps its model and its optimizer's state" in caplog.text)
    assert client.tally.credited == samples
    plan = client.plan
    fleet.coordinator.stop(keep_workers=True)
    fleet.start(TASK, steps=plan.optimization.steps, **second)
    summary = fleet.finish()
    assert summary.state == "finished" and "differs from the run's" not in caplog.text
    assert metrics(fleet.run_dir)[-1]["lr"] == schedule.lr_at(plan.optimization, summary.step - 1)
    assert fleet.coordinator.status().worker("kept").samples == summary.samples > samples


@pytest.mark.parametrize("slip", [{"steps": 20}, {"steps": 1000, "batch_size": 1}], ids=["steps", "batch size"])
def test_a_restart_that_is_past_its_end_does_not_send_the_kept_workers_away(fleet, monkeypatch, slip):
    def recording(router, peer, message, dismiss=Router.dismiss):
        answers.append(message)
        dismiss(router, peer, message)

    fleet.start(TASK, steps=FOREVER)
    worker, answers = fleet.add(TASK, "kept"), []
    fleet.wait_for_step(100)
    step = fleet.coordinator.stop(keep_workers=True).step
    with monkeypatch.context() as patch:
        patch.setattr(server.Server, "_awaits_peers", lambda *_: not answers)  # or it ends before the worker dials
        patch.setattr(Router, "dismiss", recording)
        assert fleet.start(TASK, **slip).wait(PATIENCE_S).state == "finished"
    assert answers == [m.RESTARTING]
    fleet.start(TASK, steps=step + 8)
    assert fleet.finish().step == step + 8
    worker.result(PATIENCE_S)


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return len(TASK.data)

    def __getitem__(self, index):
        inputs, target = TASK.data[index]
        return inputs + torch.randn_like(inputs), target


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"optimizer": lambda each: torch.optim.RMSprop(each, lr=5e-4)}, "the optimizer is RMSprop(lr=0.0005"),
        ({"loss": lambda model, batch: 2 * tasks.squared_error(model, batch)}, "on the same weights and samples"),
        ({"loss": lambda *both: (2 + torch.rand(())) * tasks.squared_error(*both)}, "on the same weights and samples"),
        ({"data": Augmented()}, "sample 0 of the data differs"),
    ],
    ids=["optimizer", "loss", "random loss", "random data"],
)
def test_a_kept_worker_refuses_a_run_whose_task_has_changed(fleet, change, problem):
    fleet.start(outdated := dataclasses.replace(OWN_OPTIMIZER, **change), steps=FOREVER)
    worker = fleet.add(outdated)
    fleet.wait_for_step(8)
    fleet.coordinator.stop(keep_workers=True)
    fleet.start(OWN_OPTIMIZER, steps=FOREVER)
    assert problem in str(worker.exception(PATIENCE_S))


def test_an_own_loop_and_a_follower_go_on_through_a_stop_that_keeps_them(fleet):
    join, model = loops.start(fleet, steps=FOREVER), loops.seeded(loops.mlp, 1)
    running = loops.in_thread(loops.train, join, model, "loop")
    fleet.wait_for_step(8)
    versions = []
    following = loops.in_thread(lambda: versions.extend(swarm.follow(loops.mlp(), join)))
    until(lambda: versions)
    stopped = fleet.coordinator.stop(keep_workers=True)
    loops.start(fleet, steps=stopped.step + 200, **HELD)
    until(lambda: fleet.coordinator._server.runner.machine.followers)
    fleet.coordinator.stop(keep_workers=True)
    assert not running.done() and not following.done()
    loops.start(fleet, steps=stopped.step + 20)
    assert loops.finish(fleet, running).state == "finished"
    loops.assert_holds(model, loops.final_weights(fleet.run_dir))


@pytest.mark.long
def test_a_group_of_ranks_is_kept_too(shell):
    task = "tests.tasks:regression"
    coordinator = shell.coordinator(task=task, steps=FOREVER)
    worker = shell.worker("group", task=task, device="cpu,cpu", parallel="fsdp")
    shell.wait_for_step(20)
    shell.swarm("stop", shell.run_dir, "--keep-workers").ends()
    coordinator.ends()
    shell.coordinator(steps=shell.status()["step"] + 40, lr=3e-3).ends()
    assert "keeps its model and its optimizer's state" in (output := worker.ends()) and "differs" not in output


def test_a_worker_that_does_not_answer_the_runs_end_keeps_its_bytes(fleet, monkeypatch):
    monkeypatch.setattr(server, "_GOODBYE_S", 0)
    with RawPeer(fleet.start(TASK).join_string) as peer:
        peer.hello()
        peer.expect(m.Welcome)
        summary = fleet.coordinator.stop()
    assert fleet.coordinator.status().worker("raw").bytes_up == summary.bytes_up > 0


def test_a_worker_that_went_after_the_last_round_is_remembered_as_it_went_through_a_kill(fleet, tmp_path):
    fleet.start(TASK, steps=FOREVER)
    fleet.add(TASK, "kicked")
    fleet.wait_for_step(8)
    fleet.coordinator.kick("kicked")
    until(lambda: "removed" in RunDir(fleet.run_dir).events_file.read_text())
    killed = shutil.copytree(fleet.run_dir, tmp_path / "killed")
    fleet.coordinator.stop()
    for status in (last_status(RunDir(killed)), fleet.start(TASK, steps=FOREVER, run_dir=killed).status()):
        assert status.worker("kicked").departure == "removed"


def test_an_own_loop_that_is_interrupted_has_left_and_is_not_lost(fleet):
    with pytest.raises(KeyboardInterrupt), swarm.join(loops.start(fleet), loops.mlp(), name="loop"):
        raise KeyboardInterrupt
    assert until(lambda: fleet.coordinator.status().worker("loop").departure) == "left"


def totals(status):
    workers = {each.name: (each.invitation, each.samples, each.contributions) for each in status.workers}
    return workers, {each.name: each.samples for each in status.invitations}


@pytest.mark.parametrize("mode", ["delta", "gradient"])
def test_totals_come_back_with_exactly_the_rounds_that_a_resume_recovers(fleet, tmp_path, mode):
    coordinator = fleet.start(TASK, steps=FOREVER, mode=mode)
    early = fleet.add(TASK, "early", coordinator.invite("friend"))
    fleet.wait_for_step(12)
    early.worker.stop()
    early.result(PATIENCE_S)
    until(lambda: fleet.state_of("early") == "dead")
    coordinator.save()
    at_checkpoint = coordinator.status()
    fleet.add(TASK, "late")
    fleet.wait_for_step(at_checkpoint.step + 100)
    coordinator.pause()
    live = coordinator.status()
    assert (live.worker("early").recent_share, live.worker("late").recent_share) == (0, 1)
    assert sum(each.samples for each in live.workers) == live.samples
    killed = shutil.copytree(fleet.run_dir, tmp_path / "killed")  # as a kill would leave it
    coordinator.stop()
    assert {each.name: each.departure for each in coordinator.status().workers} == {"early": "left", "late": "done"}

    recovered = live if mode == "delta" else at_checkpoint  # gradient mode has no journal
    assert totals(last_status(RunDir(killed))) == totals(recovered)
    assert totals(fleet.start(TASK, steps=FOREVER, mode=mode, run_dir=killed).status()) == totals(recovered)
    fleet.coordinator.stop()
    resumed = fleet.start(TASK, steps=live.step + 8, mode=mode).status()
    assert totals(resumed) == totals(live) and resumed.worker("late").bytes_up >= live.worker("late").bytes_up
    assert [(each.state, each.departure) for each in resumed.workers] == [("dead", "left"), ("dead", "away")]
    fleet.add(TASK, "late")
    summary, final = fleet.finish(), fleet.coordinator.status()
    assert final.worker("late").samples == summary.samples - live.worker("early").samples
    assert sum(each.bytes_up for each in final.workers) == summary.bytes_up
    assert (final.bytes_saved_ratio, final.seconds) == (summary.bytes_saved_ratio, summary.seconds)


def test_an_invitation_keeps_the_work_of_a_worker_whose_name_changed_hands_within_the_round(fleet, tmp_path):
    coordinator, gate = fleet.start(TASK, steps=FOREVER, min_workers=2), fleet.gate(tasks.squared_error)
    fleet.add(TASK, "pc", coordinator.invite("first"))
    fleet.add(tasks.regression(loss=gate), "slow")
    until(lambda: coordinator._server.runner.machine._round.accepted)
    coordinator.pause()
    coordinator.revoke("first")
    with RawPeer(coordinator.invite("second")) as peer:
        peer.hello("pc")
        peer.expect(m.Welcome)
        gate.opened.set()
        coordinator.resume()
        fleet.wait_for_step(1)
    coordinator.pause()
    _, live = totals(coordinator.status())
    killed = shutil.copytree(fleet.run_dir, tmp_path / "killed")
    assert live["first"] > 0 and totals(last_status(RunDir(killed)))[1] == live
