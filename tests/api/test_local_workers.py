"""How `swarm train` divides a machine's GPUs among its workers."""

import pytest
import torch

import swarm
import swarm.api.train as train
from swarm.cli import run
from swarm.options import Options
from swarm.trainer import hardware


@pytest.fixture
def with_gpus(monkeypatch):
    def have(count, mps=False):
        monkeypatch.setattr(hardware, "cuda_gpus", lambda: count)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
        monkeypatch.setattr(hardware, "pick_devices", lambda wanted: (wanted or "cpu").split(","))

    return have


@pytest.mark.parametrize(
    ("gpus", "device", "settings", "expected"),
    [
        (0, None, {}, [("cpu", None)] * 2),
        (1, None, {}, [("cuda:0", None)]),
        (3, None, {}, [("cuda:0", None), ("cuda:1", None), ("cuda:2", None)]),
        (3, "cuda", {}, [("cuda:0", None)]),
        (3, None, {"max_workers": 2}, [("cuda:0", None), ("cuda:1", None)]),
        (3, "cuda:1", {}, [("cuda:1", None)]),
        (2, "cuda:0,cuda:1", {}, [("cuda:0,cuda:1", None)]),
        (2, "cpu", {}, [("cpu", None)] * 2),
        ("mps", None, {}, [("mps", None)]),
        (1, None, {"min_workers": 2}, [("cuda:0", 0.45)] * 2),  # or a command that once ran would wait for ever
    ],
)
def test_by_default_each_gpu_gets_one_worker(with_gpus, gpus, device, settings, expected):
    with_gpus(0 if gpus == "mps" else gpus, mps=gpus == "mps")
    workers = train.default_workers(options := Options(device=device), swarm.Config(**settings))
    assert [(each.device, each.memory_fraction) for each in train._worker_options(options, workers)] == expected


def test_workers_that_share_a_gpu_divide_its_memory_unless_told_otherwise(with_gpus):
    with_gpus(2)
    assert [each.memory_fraction for each in train._worker_options(Options(), 3)] == [0.45, None, 0.45]
    assert [each.memory_fraction for each in train._worker_options(Options(memory_fraction=0.3), 3)] == [0.3] * 3


@pytest.mark.parametrize(("gpus", "expected"), [(0, [1, "2 workers"]), (1, ["1 workers"])])
def test_the_coordinator_keeps_its_threads_beside_a_gpu(with_gpus, monkeypatch, tmp_path, gpus, expected):
    with_gpus(gpus)
    calls = []
    monkeypatch.setattr(torch, "set_num_threads", calls.append)
    monkeypatch.setattr(train, "LocalRun", lambda task, config, workers, options: f"{workers} workers")
    monkeypatch.setattr(run, "_run_to_the_end", calls.append)
    for name in ("signals.stop_with", "drop_unwritable_output", "load_torch"):  # they change the whole process
        monkeypatch.setattr(f"swarm.cli.run.{name}", lambda *given: None)
    run.train(None, None, run_dir=str(tmp_path / "run"))
    assert calls == expected
