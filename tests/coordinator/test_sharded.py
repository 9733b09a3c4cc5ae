"""A coordinator on several real processes."""

import dataclasses
import json

import psutil
import pytest
import torch

import swarm
from swarm.cli import control
from swarm.cli.weights import reshard
from swarm.optim.shards import merge
from swarm.storage import checkpoints
from swarm.storage.run_dir import RunDir
from tests.coordinator.ranks import Ranks, commit, coordinate, replay
from tests.harness import FOREVER, PATIENCE_S, metrics, until
from tests.optim import made
from tests.optim.made import BY_HAND, LBFGS, lengthened
from tests.processes import TINY_GPT, flags
from tests.reference import EXACT, final_weights, train_alone

STEADY = {"lr": 1e-2, "min_lr": 1e-2, "warmup_steps": 0, "batch_size": 12}  # so that a run can be lengthened


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    started = Ranks(tmp_path_factory.mktemp("ranks"), 3)
    yield started
    started.close()


def configured(tmp_path, task, **settings):
    return swarm.Config(run_dir=tmp_path / "run", task=f"tests.optim.made:{task}", **settings)


def by_hand(tmp_path):
    (tmp_path / "placement.toml").write_text(BY_HAND)
    return str(tmp_path / "placement.toml")


def newest(run_dir):
    return checkpoints.load(checkpoints.newest_valid(RunDir(run_dir)))


@pytest.mark.long
def test_a_run_resharded_from_1_to_3_to_2_ends_where_one_process_does(ranks, fleet, tmp_path):
    config = configured(tmp_path, "awkward", steps=5, clip_norm=0.5, **EXACT | STEADY)
    run = RunDir(config.run_dir)
    ranks.train(1, fleet, config)
    reshard(run, 3)
    summaries = ranks.train(3, fleet, lengthened(config, 10))
    assert summaries == [summaries[0]] * 3
    assert newest(run.path).placement.ranks == 3
    _, placement = reshard(run, 2, by_hand(tmp_path))
    ranks.train(2, fleet, lengthened(config, 15))
    assert newest(run.path).placement == placement
    expected = train_alone(made.awkward(), lengthened(config, 15)).state_dict()
    torch.testing.assert_close(final_weights(run.path), dict(expected), rtol=1e-4, atol=1e-5)


@pytest.mark.long
def test_sharded_lbfgs_follows_torch_through_changes_in_the_number_of_ranks(ranks, fleet, tmp_path):
    config = configured(tmp_path, "convex", **LBFGS)
    for size, steps in ((2, 3), (3, 8), (1, 10), (2, 12)):
        ranks.train(size, fleet, lengthened(config, steps))
    weights, losses = made.torch_lbfgs(made.convex(), lengthened(config, 12))
    torch.testing.assert_close(final_weights(config.run_dir), weights, rtol=1e-4, atol=1e-5)
    assert [line["loss"] for line in metrics(config.run_dir)] == pytest.approx(losses, rel=1e-5)


@pytest.mark.parametrize(
    ("task", "settings", "tolerance"),
    [
        ("awkward", {}, 0),
        ("awkward", EXACT, 1e-6),
        ("awkward", EXACT | {"optimizer": "sgd"}, 1e-6),
        ("awkward", EXACT | {"optimizer": "lbfgs", "lbfgs_history": 3, "lr": 0.5, "min_lr": 0.5}, 1e-6),
        ("adagrad", EXACT, 1e-6),
        ("adafactor", EXACT, 0),
        ("awkward", {"outer_whitening": 1}, 0),
        ("awkward", EXACT | {"optimizer": "soap"}, 1e-6),
        ("awkward", EXACT | {"optimizer": "muon"}, 1e-6),
    ],
    ids=["outer", "adamw", "sgd", "lbfgs", "adagrad", "adafactor", "whitening", "soap", "muon"],
)
def test_every_optimizer_has_the_unbroken_runs_state_even_if_rounds_overtake_a_checkpoint(
    ranks, tmp_path, task, settings, tolerance
):
    config = configured(tmp_path, task, **STEADY | settings)
    unbroken = checkpoints.load(commit(dataclasses.replace(config, run_dir=tmp_path / "unbroken"), 9))
    commit(config, 3)
    reshard(RunDir(config.run_dir), 3)
    ranks.run(3, replay, config, 3, 2)
    has_whole_matrices = task == "adafactor" or config.optimizer in ("soap", "muon")
    placed = config if has_whole_matrices else dataclasses.replace(config, placement=by_hand(tmp_path))
    sharded = checkpoints.load(ranks.run(2, replay, placed, 3, 2)[0])
    ours, theirs = merge(sharded.shards, sharded.placement), unbroken.shards[0]
    torch.testing.assert_close(dict(ours.tensors), dict(theirs.tensors), rtol=tolerance, atol=tolerance)
    assert sharded.placement.ranks == 2
    assert ("first.weight" in sharded.placement.sliced()) != has_whole_matrices
    assert task != "adafactor" or not sharded.placement.sliced()


def test_a_rank_may_hold_nothing_and_a_wrong_placement_lets_every_rank_go(ranks, tmp_path):
    (tmp_path / "file").write_text('pieces = [{ tensor = "*", rank = 1 }]')
    for name, settings in (("outer", {}), ("adamw", EXACT), ("lbfgs", LBFGS)):
        config = configured(tmp_path, "convex", placement=tmp_path / "file", **settings)
        for _ in range(2):
            path = ranks.run(2, replay, dataclasses.replace(config, run_dir=tmp_path / name), 2)[0]
        assert (path.name, checkpoints.load(path).placement.loads()) == ("step_4", [0, 21])
    (tmp_path / "file").write_text('pieces = [{ tensor = "*", rank = 2 }]')
    errors = [each.exception(PATIENCE_S) for each in ranks.start(2, coordinate, config)]
    assert "rank out of range" in str(errors[0])
    assert "rank 0 has the reason" in str(errors[1])


def launch(shell, fleet, **settings):
    """torchrun, and its ranks in order, once they have trained."""
    join = shell.run_dir / "join.txt"
    join.unlink(missing_ok=True)
    launcher = shell.torchrun(2, "swarm.coordinator", *flags(run_dir=shell.run_dir, **settings))
    launcher.says("the optimizer is on 2 ranks")
    until(join.exists, "the join string")
    before, worker = len(metrics(shell.run_dir)), fleet.add(None, join=str(join))
    until(lambda: len(metrics(shell.run_dir)) > before + 2, "some rounds")
    children = psutil.Process(launcher.pid).children()
    return launcher, sorted(children, key=lambda child: child.environ()["RANK"]), worker


@pytest.mark.long
def test_under_torchrun_commands_and_signals_work_and_a_lost_rank_loses_no_round(shell, fleet, capsys):
    run = str(shell.run_dir)
    launcher, processes, _ = launch(shell, fleet, steps=FOREVER, **TINY_GPT)
    control.pause(run)
    control.save(run, str(shell.folder / "copy"))
    paused = metrics(run)[-1]["step"]
    assert checkpoints.load(shell.folder / "copy").record.progress.step == paused
    with pytest.raises(swarm.UsageError, match="a coordinator is running"):
        reshard(RunDir(run), 3)
    control.resume(run)
    shell.wait_for_step(paused + 1)
    launcher.terminate()
    launcher.wait(PATIENCE_S)
    assert json.loads((shell.run_dir / "summary.json").read_text())["state"] == "stopped"
    assert not any(process.is_running() for process in processes)
    stopped = newest(run)
    assert (stopped.placement.ranks, stopped.record.progress.version) == (2, len(metrics(run)))

    launcher, processes, worker = launch(shell, fleet)
    processes[1].kill()
    assert launcher.wait(PATIENCE_S) == 1
    assert "error: another rank of this group is gone" in launcher.output
    assert "swarm/coordinator" not in launcher.output, "a traceback of ours"
    assert not any(process.is_running() for process in processes)
    assert "another rank" in str(worker.exception(PATIENCE_S))
    assert newest(run).record == stopped.record
    reshard(RunDir(run), 3)
    assert fleet.start(None, steps=FOREVER, **TINY_GPT).status().version == len(metrics(run))
