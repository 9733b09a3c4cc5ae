"""A run stores its frozen weights once."""

import shutil

import pytest
import safetensors.torch
import torch

import swarm
from swarm.bus.messages import Manifest, TensorSpec
from swarm.cli import weights
from swarm.storage import frozen
from swarm.storage.run_dir import RunDir
from swarm.storage.weights import read_weights
from swarm.sync import serialize
from tests.worker.test_downloads import FROZEN_BYTES, TASK, mostly_frozen


@pytest.fixture
def run(fleet):
    fleet.train(TASK, workers=1, steps=12, checkpoint_every=4)
    return RunDir(fleet.run_dir)


def final(run_dir):
    return safetensors.torch.load_file(RunDir(run_dir).final_model)


def test_they_are_in_16_bits_only_if_that_is_exact(tmp_path):
    values = torch.randn(100)
    tensors = {"bf16": values.bfloat16().float(), "fp16": values.half().float(), "fp32": values, "int": torch.arange(3)}
    tensors |= {"scalar": torch.tensor(-0.0), "empty": torch.empty(0, 3), "strided": values.view(10, 10).t()}
    manifest = Manifest([TensorSpec(name, "frozen", x.shape, str(x.dtype)[6:]) for name, x in tensors.items()], 0)
    frozen.write(file := tmp_path / "frozen", tensors)
    stored = frozen.read(file, manifest)
    assert [each.element_size() for each in stored.values()][:5] == [2, 2, 4, 8, 2]
    torch.testing.assert_close(dict(stored), tensors, rtol=0, atol=0, check_dtype=False)
    assert frozen.holds(file, manifest, serialize.digest(tensors))
    assert not frozen.holds(file, manifest, serialize.digest(tensors | {"scalar": torch.tensor(0.0)}))


def test_checkpoints_lack_them_and_every_reader_finds_them(run):
    assert len(list(run.checkpoints.iterdir())) > 1
    assert sum(file.stat().st_size for file in run.checkpoints.rglob("*")) < FROZEN_BYTES / 10
    mostly_frozen().load_state_dict(whole := final(run.path))
    last = run.checkpoints / "step_12"
    for path in (run.path, last, last / "model.safetensors"):
        torch.testing.assert_close(dict(read_weights(path).tensors), whole, rtol=0, atol=0)
    weights.reshard(run, 2)
    assert sum(file.stat().st_size for file in last.iterdir()) < FROZEN_BYTES / 10
    torch.testing.assert_close(dict(read_weights(last).tensors), whole, rtol=0, atol=0)


def test_a_resume_has_the_first_starts_frozen_weights(fleet, run):
    before, written_at = final(run.path), run.frozen_file.stat().st_mtime_ns
    fleet.train(TASK, workers=1, steps=16)
    assert final(run.path)["0.weight"].equal(before["0.weight"]) and run.frozen_file.stat().st_mtime_ns == written_at


def test_the_checkpoints_may_be_on_another_disk(fleet, run, tmp_path):
    run.checkpoints.symlink_to(shutil.move(run.checkpoints, tmp_path / "disk" / "elsewhere"))
    assert fleet.train(TASK, workers=1, steps=16).step == 16


def test_a_checkpoint_that_is_saved_elsewhere_is_complete(fleet, run, tmp_path):
    before = final(run.path)
    fleet.start(TASK, steps=16).save(tmp_path / "saved")
    fleet.coordinator.stop()
    shutil.rmtree(run.path)
    mostly_frozen().load_state_dict(safetensors.torch.load_file(tmp_path / "saved" / "model.safetensors"))
    fleet.train(TASK, workers=1, steps=16, resume_from=tmp_path / "saved")
    assert final(run.path)["0.weight"].equal(before["0.weight"])


def test_a_checkpoint_that_was_copied_out_says_what_it_lacks(fleet, run, tmp_path):
    copy = shutil.copytree(run.checkpoints / "step_12", tmp_path / "elsewhere" / "copy")
    settings = {"steps": 16, "resume_from": copy, "run_dir": tmp_path / "new"}
    with pytest.raises(swarm.UsageError, match=r"copy the run's frozen\.safetensors into it"):
        fleet.start(TASK, **settings)
    shutil.copy(run.frozen_file, copy)
    fleet.train(TASK, workers=1, **settings)
    assert final(tmp_path / "new")["0.weight"].equal(final(run.path)["0.weight"])


def test_a_damaged_file_is_named_and_costs_no_checkpoint(fleet, run):
    intact, checkpoints = run.frozen_file.read_bytes(), sorted(run.checkpoints.iterdir())
    run.frozen_file.write_bytes(intact[:-4] + b"oops")
    with pytest.raises(swarm.UsageError, match=r"frozen\.safetensors is missing, cut short or altered: restore it"):
        fleet.start(TASK, steps=16)
    assert sorted(run.checkpoints.iterdir()) == checkpoints
    run.frozen_file.write_bytes(intact)
    assert fleet.train(TASK, workers=1, steps=16).step == 16
