"""What `swarm.join` promises to a training loop."""

import copy
import json
import math
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import swarm
from swarm.storage.journal import Journal
from tests import tasks
from tests.harness import FOREVER, PATIENCE_S, metrics, until, warnings
from tests.loop import loops
from tests.loop.loops import assert_holds, final_weights, finish, in_thread, mlp, seeded, start, train

PLAIN_MEAN = {"up_codec": "none", "down_codec": "none", "outer_lr": 1.0, "outer_momentum": 0.0}


def counter():
    """A model whose weight counts what its loop adds to it."""
    return nn.ParameterDict({"total": nn.Parameter(torch.zeros(1))})


def add(run, model, amount=1.0, samples=1, loss=None):
    with torch.no_grad():
        model["total"] += amount
    run.step(samples, loss)


def test_the_first_worker_brings_the_weights_and_all_end_with_the_final_ones(fleet, caplog):
    join, first, second = start(fleet, min_workers=2), seeded(mlp, 1), seeded(mlp, 2)
    initial, adopted = copy.deepcopy(first.state_dict()), []
    running = in_thread(train, join, first, "first")
    fleet.coordinator.wait_for_workers(1, timeout=PATIENCE_S)
    assert fleet.coordinator.status().worker("first").bytes_down < 2000  # no snapshot of its own weights
    with swarm.join(join, second, name="second") as run:
        assert_holds(second, initial)
        optimizer = torch.optim.AdamW(second.parameters(), lr=1e-2)
        for batch in loops.batches(run.seed):
            run.step(samples=6, loss=loops.train_step(second, optimizer, batch))
            adopted.append(run.progress)
            if run.finished:
                break
    summary = finish(fleet, running)
    assert (summary.state, summary.step, summary.samples) == ("finished", 120, 120 * 12)
    assert adopted == sorted(adopted) and adopted[0] < 0.1 and adopted[-2] > 0.8 and adopted[-1] == 1
    assert 4 <= summary.snapshot_bytes / (4 * summary.parameters) < 5  # up once, down to the second, and twice final
    assert run.seed != running.result().seed
    for model in (first, second):
        assert_holds(model, final_weights(fleet.run_dir))
    (loaded := mlp()).load_state_dict(final_weights(fleet.run_dir))
    assert loops.accuracy(loaded) > 0.95
    assert warnings(caplog) == []


@pytest.mark.parametrize("batch", [1, 7, 50, 1000])
def test_a_loop_of_exactly_the_runs_samples_finishes_it_and_every_step_counts(fleet, batch):
    join, model, total = start(fleet, steps=40, **PLAIN_MEAN), counter(), 40 * 12
    with swarm.join(join, model) as run:
        for done in range(0, total, batch):
            assert not run.finished
            add(run, model, samples=min(batch, total - done))
    assert (run.finished, run.progress, fleet.finish().samples) == (True, 1, total)
    # If batches run past their leases, the last round is short of whole steps, and so is its outer step.
    assert model["total"].item() == pytest.approx(math.ceil(total / batch), abs=12 / batch if 48 % batch else 0)


def test_a_workers_residual_decays_fast_at_first_and_slowly_later(fleet):
    """A value that is far below its neighbours is never sent, so only the decay changes it."""
    model, kept = nn.ParameterDict({"w": nn.Parameter(torch.zeros(4096))}), []
    with swarm.join(start(fleet, steps=40), model) as run:
        for _ in range(9):
            model["w"].data[1:] += 1000
            model["w"].data[0] = 1
            run.step(48)
            kept.append(model["w"][0].item())
    assert kept[0] == pytest.approx(0.6) and kept[-1] == pytest.approx(0.9) and kept == sorted(kept)


def test_work_is_weighted_by_samples(fleet):
    """Each worker overruns its first lease of 24 samples in one step, which finishes the run."""
    join = start(fleet, steps=10, min_workers=2, **PLAIN_MEAN)

    def one_step(amount, samples):
        with swarm.join(join, model := counter()) as run:
            add(run, model, amount, samples, loss=amount)
            fleet.wait_for_step(10)
        return model["total"].item()

    running = in_thread(one_step, 1.0, 30), in_thread(one_step, 5.0, 90)
    assert [each.result(PATIENCE_S) for each in running] == [4.0, 4.0]
    summary = fleet.finish()
    assert (summary.loss, summary.dense_bytes) == (4.0, 2 * 2 * 4)  # two steps of one fp32 value, up and down


def test_the_parameters_stay_the_users_own(fleet):
    join, model = start(fleet), seeded(mlp)
    compiled, optimizer = torch.compile(model, backend="eager"), torch.optim.AdamW(model.parameters(), lr=1e-2)
    scheduler, scaler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999), torch.amp.GradScaler("cpu")
    average = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.9))
    parameters, aliases = list(model.parameters()), model.state_dict()
    with swarm.join(join, compiled) as run:
        for inputs, labels in loops.batches(run.seed):
            optimizer.zero_grad()
            scaler.scale(loss := nn.functional.cross_entropy(compiled(inputs), labels)).backward()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            gradients = [(each.grad, each.grad.clone()) for each in parameters]
            run.step(len(labels), loss)
            average.update_parameters(model)
            assert all(p.grad is kept and kept.equal(old) for p, (kept, old) in zip(parameters, gradients, strict=True))
            if run.finished:
                break
    fleet.finish()
    assert all(now is before for now, before in zip(model.parameters(), parameters, strict=True))
    assert all(aliases[name].equal(tensor) for name, tensor in final_weights(fleet.run_dir).items())  # the same memory
    assert min(loops.accuracy(model), loops.accuracy(average)) > 0.95


class Operations(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        self.names.add(function.__name__)
        return function(*arguments, **keywords or {})


def test_no_tensor_is_read_between_exchanges(fleet):
    join, model = start(fleet, local_steps=50), nn.Sequential(mlp(), nn.BatchNorm1d(loops.CLASSES))
    with swarm.join(join, model) as run:
        loss = torch.ones((), requires_grad=True)
        with Operations() as between:
            for _ in range(49):
                run.step(12, loss)
                run.log(norm=loss)
        with Operations() as exchange:
            run.step(12, loss)
    assert between.names == {"numel", "detach", "clone"}
    assert "__float__" in exchange.names


def test_training_goes_on_while_a_commit_is_under_way(fleet, monkeypatch):
    stuck, released, append = threading.Event(), threading.Event(), Journal.append

    def slow_append(journal, entry, payload):
        stuck.set()
        assert released.wait(PATIENCE_S)
        append(journal, entry, payload)

    monkeypatch.setattr(Journal, "append", slow_append)
    join, model = start(fleet, steps=8, **PLAIN_MEAN), counter()
    with swarm.join(join, model) as run:
        for _ in range(4):
            add(run, model, samples=12)
        assert stuck.wait(PATIENCE_S)
        for _ in range(3):
            add(run, model, samples=12)
        released.set()
        add(run, model, samples=12)
    assert run.finished and model["total"].item() == 8


@pytest.mark.parametrize("cause", ["paused", "short of workers"])
def test_step_waits_while_the_run_does(fleet, cause, monkeypatch, caplog):
    monkeypatch.setattr("swarm.loop.worker._FIRST_WARNING_S", 0.3)

    def waits():
        return sum(text.startswith("waiting has waited") for text in warnings(caplog, "swarm.loop"))

    join, steps = start(fleet, steps=FOREVER, min_workers=2), []  # for each step, the waits before it
    waiting = in_thread(train, join, seeded(mlp), "waiting", each_step=lambda run, step: steps.append(waits()))
    leave = threading.Event()
    other = in_thread(train, join, seeded(mlp), each_step=lambda run, step: leave.is_set())
    fleet.wait_for_step(20)
    fleet.coordinator.pause() if cause == "paused" else (leave.set(), other.result(PATIENCE_S))
    until(lambda: steps and waits() > steps[-1], "a wait that no step has followed")
    taken = len(steps)
    fleet.coordinator.resume() if cause == "paused" else in_thread(train, join, seeded(mlp))
    until(lambda: len(steps) > taken + 20)
    fleet.coordinator.stop()
    assert waiting.result(PATIENCE_S).finished and waiting.result().progress < 0.01


def test_a_loop_that_ends_early_hands_in_its_steps_and_one_that_raises_does_not(fleet, caplog):
    join = start(fleet, steps=FOREVER, **PLAIN_MEAN)
    with swarm.join(join, model := counter(), name="early") as run:
        for _ in range(5):
            add(run, model, samples=12)
    (warning,) = warnings(caplog, "swarm.loop")
    assert not run.finished and "does not have the final weights" in warning
    until(lambda: fleet.coordinator.status().samples == 60)
    with pytest.raises(swarm.UsageError, match="has left the run"):
        run.step(1)

    with pytest.raises(ZeroDivisionError), swarm.join(join, model := counter(), name="raising") as run:
        credited = model["total"].item()
        add(run, model, 100.0)
        raise ZeroDivisionError("in the user's code")
    until(lambda: len(fleet.events["leave"]) == 2)
    assert [each.reason for each in fleet.events["leave"]] == ["its loop has ended", "it failed: in the user's code"]
    assert fleet.coordinator.stop().samples == 60
    assert final_weights(fleet.run_dir)["total"].item() == credited == 5


def test_weights_that_are_not_finite_end_their_loop_and_not_the_run(fleet):
    join = start(fleet, steps=FOREVER, **PLAIN_MEAN)
    for _ in range(4):  # more often than the same samples may fail in a run of a Task
        with pytest.raises(swarm.SwarmError, match="no longer finite"), swarm.join(join, model := counter()) as run:
            add(run, model, math.nan, samples=48)
        assert model["total"].item() == 0
    with swarm.join(join, model) as run:
        add(run, model, samples=24, loss=math.inf)  # as when a loss scaler skips a step
        add(run, model, samples=24, loss=3.0)
    fleet.wait_for_step(4)
    assert fleet.coordinator.stop().loss == 3.0


def test_a_worker_whose_buffers_are_not_finite_is_removed(fleet):
    join, model = start(fleet, steps=FOREVER), counter()
    model.register_buffer("statistic", torch.zeros(1))
    with pytest.raises(swarm.SwarmError, match="wrong 3 times"), swarm.join(join, model) as run:
        while True:
            model.statistic.fill_(math.nan)
            add(run, model, samples=48)
    assert fleet.coordinator.stop().samples == 0


def test_steps_after_the_end_are_undone(fleet, caplog):
    join, model = start(fleet, steps=8, **PLAIN_MEAN), counter()
    with swarm.join(join, model) as run:
        for _ in range(12):
            add(run, model, samples=12)
        assert model["total"].item() == 8
        model["total"].data += 1
    assert model["total"].item() == 8
    assert ["further steps are undone" in text for text in warnings(caplog)] == [True]


def test_a_loop_that_pauses_to_evaluate_loses_nothing(fleet, caplog):
    join = start(fleet, steps=FOREVER, min_workers=2, max_staleness=1)
    other = in_thread(train, join, seeded(mlp))

    def evaluate(run, step):
        if step == 30:
            version = fleet.coordinator.status().version
            until(lambda: fleet.coordinator.status().version > version + 10)
        return step == 60

    train(join, seeded(mlp), "pausing", each_step=evaluate)
    until(lambda: fleet.coordinator.status().worker("pausing").samples == 60 * 6)
    fleet.coordinator.stop()
    assert other.result(PATIENCE_S).finished
    assert not any("did not use" in text for text in warnings(caplog))


def test_progress_is_the_runs_at_the_first_step_after_a_pause(fleet):
    """Or a schedule would give the loop's next steps a learning rate that the others have long left behind."""
    join, model = start(fleet, steps=400, **PLAIN_MEAN), counter()
    with swarm.join(join, model) as pausing:
        add(pausing, model, samples=4 * 12)
        fleet.wait_for_step(4)
        with swarm.join(join, other := counter()) as run:
            add(run, other, samples=296 * 12)
        until(lambda: pausing.step(0) or model["total"].item() == 2)  # the commit has arrived
        assert pausing.progress == 0.75


def test_a_loop_that_is_busy_when_the_run_ends_gets_the_final_weights(fleet):
    join, busy = start(fleet, min_workers=2), seeded(mlp)
    other = in_thread(train, join, seeded(mlp))
    with swarm.join(join, busy) as run:
        finish(fleet, other)  # the coordinator has gone
    assert run.finished
    assert_holds(busy, final_weights(fleet.run_dir))


def test_rounds_keep_their_steps_when_the_loops_batches_are_larger_than_the_runs(fleet):
    join, model = start(fleet, steps=20_000, batch_size=1, local_steps="auto"), counter()
    with swarm.join(join, model) as run:
        while not run.finished:
            add(run, model, samples=40)
    assert fleet.finish().version <= 2 + 20_000 // (40 * 10)


def test_logged_metrics_reach_the_records(fleet):
    join, model, shared = start(fleet, steps=12), counter(), torch.zeros(())
    with swarm.join(join, model) as run:
        for step in range(12):
            run.log(step=shared.fill_(step), lr=np.float32(0.5), **{"eval/never finite": math.nan})
            if step == 5:
                run.log(accuracy=0.75, self=1)
            add(run, model, samples=12)
    summary = fleet.finish()
    lines = metrics(fleet.run_dir)
    assert [line["metrics"] for line in lines] == [
        {"step": 1.5, "lr": 0.5},
        {"step": 5.5, "lr": 0.5, "accuracy": 0.75, "self": 1},
        {"step": 9.5, "lr": 0.5},
    ]
    assert [(line["lr"], line["loss"]) for line in lines] == [(0.5, None)] * 3
    assert [each.metrics for each in fleet.events["commit"]] == [line["metrics"] for line in lines]
    assert summary.metrics == {"step": 9.5, "lr": 0.5, "accuracy": 0.75, "self": 1}
    assert json.loads((fleet.run_dir / "status.json").read_text())["metrics"] == summary.metrics


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run: run.step(1.5), "number of samples"),
        (lambda run: run.step(-1), "number of samples"),
        (lambda run: run.step(torch.zeros(4, 2)), "number of samples"),
        (lambda run: run.step(1, torch.zeros(4)), r"the loss must be one number, not a tensor of shape \(4,\)"),
        (lambda run: run.log(accuracy="high"), "the metric 'accuracy' must be one number, not str"),
        (lambda run: run.log(**{"a\nb": 1}), "cannot name a metric"),
        (lambda run: run.log(**{f"m{index}": 1 for index in range(129)}), "one too many"),
    ],
)
def test_a_bad_argument_is_explained_and_the_loop_may_go_on(fleet, call, message):
    with swarm.join(start(fleet, steps=1), model := counter()) as run:
        with pytest.raises(swarm.UsageError, match=message):
            call(run)
        add(run, model, samples=12)
    assert run.finished


def test_each_kind_of_worker_is_told_when_it_joins_the_other_kind_of_run(fleet, tmp_path):
    with pytest.raises(swarm.UsageError, match="takes the join string and then"):
        swarm.join(mlp(), "join.txt")
    join = start(fleet, steps=FOREVER)
    for _ in ("before the run has a model", "and after"):
        with pytest.raises(swarm.UsageError, match=r"with swarm\.join"):
            fleet.add(None).result(PATIENCE_S)
        with swarm.join(join, mlp()):
            pass
    with swarm.Coordinator(tasks.regression(), swarm.Config(run_dir=tmp_path / "task")) as other:  # noqa: SIM117
        with pytest.raises(swarm.UsageError, match="needs a coordinator with --own-loop"):
            swarm.join(other.join_string, tasks.mlp())
