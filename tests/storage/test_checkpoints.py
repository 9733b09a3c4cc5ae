"""Saving, resuming, and damage."""

import dataclasses
import errno
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import swarm
from swarm.recipes.task_recipe import stored_weights
from swarm.storage import checkpoints, tensors
from swarm.storage.journal import Journal
from swarm.storage.last_status import last_status
from swarm.storage.run_dir import RunDir
from swarm.storage.weights import read_weights
from tests import reference, tasks
from tests.harness import FOREVER, metrics, until
from tests.reference import EXACT, assert_equals_one_process, final_weights


def names(fleet):
    return sorted(path.name for path in (fleet.run_dir / "checkpoints").iterdir())


def assert_same_checkpoints(first, second):
    for name in ("model.safetensors", "state.safetensors"):
        ours, theirs = (load_file(path / name) for path in (first, second))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    ours, theirs = checkpoints.load(first).record, checkpoints.load(second).record
    assert (ours.committed, ours.progress.version, ours.progress.loss, ours.state) == (
        theirs.committed,
        theirs.progress.version,
        theirs.progress.loss,
        theirs.state,
    )


@pytest.mark.parametrize("mode", ["delta", "gradient"])
def test_a_checkpoint_saved_anywhere_restores_everything(fleet, tmp_path, mode):
    coordinator = fleet.start(tasks.tagging(), steps=FOREVER, mode=mode)
    fleet.add(tasks.tagging())
    fleet.wait_for_step(12)
    saved = coordinator.save(tmp_path / "my copies" / "one")
    assert saved == tmp_path / "my copies" / "one"
    coordinator.stop()
    held = load_file(saved / "state.safetensors")
    moment = "momentum" if mode == "delta" else "exp_avg_sq"
    assert held[f"optimizer/tensors/mix.weight/{moment}"].abs().sum() > 0
    assert not held["replica/mix.weight"].equal(load_file(saved / "model.safetensors")["mix.weight"])
    restored = fleet.start(tasks.tagging(), run_dir=tmp_path / "other", steps=FOREVER, mode=mode, resume_from=saved)
    assert_same_checkpoints(saved, restored.save())


def test_saving_never_replaces_a_folder_that_is_not_a_checkpoint(fleet, tmp_path):
    coordinator = fleet.start(tasks.regression())
    for _ in range(2):
        coordinator.save(tmp_path / "photos")
    (tmp_path / "photos/cat.jpg").write_text("cat")
    with pytest.raises(swarm.UsageError, match="is not a checkpoint"):
        coordinator.save(tmp_path / "photos")
    assert (tmp_path / "photos/cat.jpg").read_text() == "cat"


def test_periodic_checkpoints_are_announced_and_pruned_with_their_journal(fleet):
    coordinator = fleet.start(tasks.regression(), steps=FOREVER, checkpoint_every=8, keep_checkpoints=2)
    fleet.add(tasks.regression())
    until(lambda: len(fleet.events["checkpoint"]) >= 4)
    summary = coordinator.stop()
    kept = {event.step: event for event in fleet.events["checkpoint"]}
    older, newer = list(kept.values())[-2:]
    assert names(fleet) == sorted([f"step_{older.step}", f"step_{summary.step}"])
    assert coordinator.status().last_checkpoint == newer.path
    assert [path.name for path in (fleet.run_dir / "journal").iterdir()] == [f"from_{older.version}.bin"]


def test_checkpoints_can_follow_the_clock(fleet):
    fleet.start(tasks.regression(), steps=FOREVER, checkpoint_every="0.1s")
    fleet.add(tasks.regression())
    until(lambda: len({event.version for event in fleet.events["checkpoint"]}) >= 2)


def test_a_save_elsewhere_replaces_only_a_checkpoint_of_its_own_run(fleet, tmp_path):
    for steps in (4, 8):
        fleet.train(tasks.regression(), workers=1, steps=steps)
        with fleet.start(tasks.regression(), steps=99) as coordinator:
            assert checkpoints.load(coordinator.save(tmp_path / "kept")).record.progress.step == steps
    other = {"run_dir": tmp_path / "other", "lr": 1e-3}
    fleet.train(tasks.regression(), workers=1, steps=12, **other)
    with pytest.raises(swarm.UsageError, match="holds a checkpoint of another run"):
        fleet.start(tasks.regression(), steps=99, **other).save(tmp_path / "kept")
    assert checkpoints.load(tmp_path / "kept").record.progress.step == 8


def test_the_status_of_a_killed_run_has_its_settings(fleet):
    fleet.train(tasks.regression(), workers=1, steps=7, local_steps=7)
    (fleet.run_dir / "status.json").unlink()
    status = last_status(RunDir(fleet.run_dir))
    assert (status.state, status.step, status.local_steps) == ("failed", 7, 7)


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-10])


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-3] ^= 1
    path.write_bytes(content)


def spoil_the_recipe(path):
    path.write_text(json.dumps(json.loads(path.read_text()) | {"recipe": {"lazers": 2}}))


def spoil_the_sample_marks(path):
    path.write_text(json.dumps(json.loads(path.read_text()) | {"data_marks": ["x"]}))


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("model.safetensors", cut_short),
        ("state.safetensors", flip_a_bit),
        *(("checkpoint.json", damage) for damage in (cut_short, spoil_the_recipe, spoil_the_sample_marks)),
    ],
)
def test_a_damaged_newest_checkpoint_gives_way_to_the_older_with_a_message(fleet, caplog, file, damage):
    settings = EXACT | {"min_lr": 1e-2, "warmup_steps": 0}
    for steps in (5, 10):
        fleet.train(tasks.regression(), workers=1, steps=steps, **settings)
    damage(fleet.run_dir / "checkpoints/step_10" / file)
    assert stored_weights(fleet.run_dir).source.name == "step_5"
    caplog.clear()
    fleet.train(tasks.regression(), workers=1, steps=15, **settings)
    assert "skipping a damaged checkpoint" in caplog.text and "resuming at step 5" in caplog.text
    assert names(fleet) == ["step_10.damaged", "step_15", "step_5"]
    assert [line["step"] for line in metrics(fleet.run_dir)] == list(range(1, 16))
    assert_equals_one_process(tasks.regression(), fleet.config)


def raise_the_version(path):
    record = json.loads(path.read_text())
    record["progress"]["version"] += 2**20
    path.write_text(json.dumps(record))


@pytest.mark.parametrize("keep", [1, 2])
@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("checkpoint.json", cut_short),
        ("checkpoint.json", raise_the_version),
        ("checkpoint.json", spoil_the_recipe),
        ("state.safetensors", flip_a_bit),
    ],
)
def test_a_checkpoint_that_is_damaged_in_mid_run_never_pushes_a_good_one_out(fleet, keep, file, damage):
    coordinator = fleet.start(tasks.regression(), steps=FOREVER, keep_checkpoints=keep)
    fleet.add(tasks.regression())
    fleet.wait_for_step(4)
    damaged = coordinator.save()
    damage(damaged / file)
    fleet.wait_for_step(coordinator.status().step + 4)
    summary = coordinator.stop()
    expected = [f"step_{summary.step}", *["step_0", f"{damaged.name}.damaged"] * (keep == 2)]
    assert names(fleet) == sorted(expected)
    with fleet.start(tasks.regression(), steps=FOREVER, keep_checkpoints=3) as resumed:
        assert resumed.status().version == summary.version
    if keep == 2:  # the journal still leads from the older one to the end
        cut_short(fleet.run_dir / "checkpoints" / expected[0] / "model.safetensors")
        assert fleet.start(tasks.regression(), steps=FOREVER).status().version == summary.version


def test_a_run_whose_checkpoints_are_all_damaged_or_from_the_future_is_left_alone(fleet):
    fleet.train(tasks.regression(), workers=1, steps=5, **EXACT)
    record = fleet.run_dir / "checkpoints/step_5/checkpoint.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format_version": 99}))
    with pytest.raises(swarm.UsageError, match=r"has format 99 .* upgrade swarm"):
        swarm.Coordinator(tasks.regression(), fleet.config)
    cut_short(record)
    with pytest.raises(swarm.UsageError, match=r"every checkpoint .* is damaged"):
        swarm.Coordinator(tasks.regression(), fleet.config)
    assert names(fleet) == ["step_5"] and len(metrics(fleet.run_dir)) == 5


def test_a_crash_at_any_byte_of_the_journal_resumes_at_the_last_complete_commit(fleet, tmp_path):
    fleet.train(tasks.tagging(), workers=1, steps=12)
    entries = [entry for entry, _ in Journal(fleet.run_dir / "journal").entries_after(0)]
    for finished in ("checkpoints/step_12", "final"):
        shutil.rmtree(fleet.run_dir / finished)
    whole, versions = (fleet.run_dir / "journal/from_0.bin").read_bytes(), []
    for size in [*range(0, len(whole), 61), len(whole)]:
        copy = shutil.copytree(fleet.run_dir, tmp_path / f"cut at {size}")
        (copy / "journal/from_0.bin").write_bytes(whole[:size])
        (copy / "metrics.jsonl").write_bytes((fleet.run_dir / "metrics.jsonl").read_bytes()[:300])
        with swarm.Coordinator(tasks.tagging(), dataclasses.replace(fleet.config, run_dir=copy, steps=99)) as resumed:
            stamp = resumed._server.state.stamp
        assert stamp.digest == [entries[0].parent, *(entry.digest for entry in entries)][stamp.version]
        assert metrics(copy) == metrics(fleet.run_dir)[: stamp.version]
        versions.append(stamp.version)
    assert versions == sorted(versions) and set(versions) == {0, 1, 2, 3}


def test_a_crash_between_the_two_renames_of_a_checkpoint_loses_nothing(fleet):
    fleet.train(tasks.regression(), workers=1, steps=5, **EXACT)
    (fleet.run_dir / "checkpoints/step_5").rename(fleet.run_dir / "checkpoints/step_5.replaced")
    assert fleet.start(tasks.regression(), steps=9, **EXACT).status().step == 5


def fill_the_disk(monkeypatch):
    def write(path, *rest):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tensors, "write", write)


def test_a_full_disk_spares_the_older_checkpoint_and_fails_the_final_save(fleet, monkeypatch, caplog):
    fleet.train(tasks.regression(), workers=1, steps=5, **EXACT)
    fill_the_disk(monkeypatch)
    with pytest.raises(swarm.SwarmError, match=r"step_20: No space left"):
        fleet.train(tasks.regression(), workers=1, steps=20, checkpoint_every=10, **EXACT)
    assert "step_10: No space left on device; the older checkpoints are whole" in caplog.text
    assert names(fleet) == ["step_5"]
    assert fleet.coordinator.status().state == "failed"
    monkeypatch.undo()
    assert fleet.start(tasks.regression(), steps=20, **EXACT).status().step == 5


def test_a_commit_that_cannot_be_journalled_never_goes_out(fleet, monkeypatch):
    coordinator = fleet.start(tasks.regression(), steps=FOREVER)
    worker = fleet.add(tasks.regression())
    fleet.wait_for_step(8)

    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.fsync", fail)
    for waiting in (fleet.finish, lambda: worker.result(60)):
        with pytest.raises(swarm.SwarmError, match=r"cannot write the journal .* No space left"):
            waiting()
    monkeypatch.undo()
    sent = coordinator._server.runner.machine.commit_log.version
    assert sent == len(metrics(fleet.run_dir)) == coordinator.status().version - 1
    assert fleet.start(tasks.regression(), steps=FOREVER).status().version >= sent


def test_a_finished_run_says_so_and_goes_on_with_more_steps_and_another_lr(fleet, caplog):
    first = fleet.train(tasks.regression(), workers=1, steps=8)
    again = fleet.start(tasks.regression(), steps=8).wait(60)
    assert "already at step 8" in caplog.text
    assert (again.version, again.validation_loss) == (first.version, first.validation_loss)
    join = (fleet.run_dir / "join.txt").read_text()
    fleet.train(tasks.regression(), workers=1, steps=16, lr=5e-3, min_lr=5e-3)
    assert "--steps was 8; from here on it is 16" in caplog.text
    assert "--lr was 0.01; from here on it is 0.005" in caplog.text
    assert [(line["step"], line["lr"]) for line in metrics(fleet.run_dir)[2:]] == [(12, 5e-3), (16, 5e-3)]
    assert (fleet.run_dir / "join.txt").read_text() == join


def test_a_resume_may_change_mode_codecs_and_batch_size(fleet):
    fleet.train(tasks.regression(), steps=8)
    assert fleet.train(tasks.regression(), steps=30, batch_size=5, **EXACT).samples == 150
    assert fleet.train(tasks.regression(), steps=200, batch_size=7, up_codec="dense:4").validation_loss < 0.1


@pytest.mark.parametrize(
    ("task", "settings", "reason"),
    [
        (tasks.wider(), {}, r"0.weight is \(48, 16\).*here and \(32, 16\)"),
        (tasks.regression(), {"seed": 1}, "--seed was 0 and is 1 now"),
        (dataclasses.replace(tasks.regression(), data=tasks.regression_data(9, 1)), {}, "9 samples here and 512"),
        (tasks.regression(), {"init_from": "weights.safetensors"}, "--init-from is for a new run"),
        (None, {}, "give --task"),
    ],
)
def test_a_resume_with_another_recipe_is_refused_with_the_reason(fleet, task, settings, reason):
    fleet.train(tasks.regression(), workers=1, steps=4)
    with pytest.raises(swarm.UsageError, match=reason):
        swarm.Coordinator(task, dataclasses.replace(fleet.config, **settings))
    assert (fleet.run_dir / "summary.json").exists()


@pytest.mark.long
def test_a_second_coordinator_on_one_run_directory_refuses(fleet, shell):
    fleet.start(tasks.regression())
    assert "another coordinator is running" in shell.coordinator().ends(2)
    fleet.add(tasks.regression())
    assert fleet.finish().state == "finished"


@pytest.mark.parametrize("source", ["final/model.safetensors", "checkpoints/step_8", "."])
def test_init_from_loads_weights_alone(fleet, tmp_path, source):
    fleet.train(tasks.tagging(), workers=1, steps=8)
    begun = fleet.start(tasks.tagging(), run_dir=tmp_path / "new", seed=5, init_from=fleet.run_dir / source).stop()
    assert (begun.step, begun.version) == (0, 0)
    torch.testing.assert_close(final_weights(tmp_path / "new"), final_weights(fleet.run_dir), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda weights: weights.pop("mix.bias"), "mix.bias is missing"),
        (lambda weights: weights.update(extra=torch.ones(1)), "extra is not in the model"),
        (lambda weights: weights.update({"mix.bias": torch.ones(1)}), r"mix.bias is \(1,\), the model's is \(8,\)"),
        (lambda weights: weights["head.weight"].add_(1), "differs from a tensor that it is tied to"),
        (lambda weights: weights["mix.bias"].fill_(torch.nan), "mix.bias is not finite"),
    ],
)
def test_init_from_is_strict(tmp_path, change, reason):
    weights = {name: tensor.clone() for name, tensor in tasks.Tagger().state_dict().items()}
    change(weights)
    save_file(weights, tmp_path / "w.safetensors")
    with pytest.raises(swarm.UsageError, match=reason):
        swarm.Coordinator(tasks.tagging(), swarm.Config(run_dir=tmp_path / "run", init_from=tmp_path / "w.safetensors"))


def test_the_weights_of_a_running_run_include_its_journal(fleet):
    coordinator = fleet.start(tasks.tagging(), steps=FOREVER)
    fleet.add(tasks.tagging())
    fleet.wait_for_step(12)
    coordinator.pause()
    found, state = read_weights(fleet.run_dir), coordinator._server.state
    assert found.source.name == "step_0"
    torch.testing.assert_close(
        found.tensors, state.master.views(torch.from_numpy(state.replica.values)), rtol=0, atol=0
    )


@pytest.mark.parametrize("mode", ["delta", "gradient"])
def test_a_run_that_was_stopped_before_it_trained_starts_again_with_any_settings(fleet, mode):
    fleet.start(tasks.regression(), mode=mode).stop()
    assert fleet.train(tasks.wider(), workers=1, steps=4, mode=mode).step == 4


def test_init_from_takes_no_pickle(tmp_path):
    torch.save(reference.build(tasks.tagging(), swarm.Config()).state_dict(), tmp_path / "w.pt")
    with pytest.raises(swarm.UsageError, match="not a whole safetensors file"):
        swarm.Coordinator(tasks.tagging(), swarm.Config(run_dir=tmp_path / "run", init_from=tmp_path / "w.pt"))
