"""Nobody with a GPU trains on the CPU without a word."""

import pytest
import torch

import swarm
from swarm.trainer import hardware
from swarm.worker import gpu_advice
from tests import tasks
from tests.harness import PATIENCE_S, warnings
from tests.processes import TINY_GPT, flags

CPU_BUILD = "training on the CPU: an NVIDIA driver is here, but torch is a CPU build: install swarm again with uv's"


@pytest.fixture
def machine(monkeypatch):
    def have(vendor, cuda=None, hip=None):
        monkeypatch.setattr(gpu_advice, "_driver_vendor", lambda: vendor)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return have


@pytest.mark.parametrize(
    ("vendor", "build", "words"),
    [
        ("NVIDIA", {"cuda": "13.0"}, "whether nvidia-smi lists one, and a driver for CUDA 13.0"),
        ("NVIDIA", {"hip": "7.2"}, "torch is a ROCm build"),
        ("AMD", {"cuda": "13.0"}, "an AMD driver is here, but torch is a CUDA build"),
        ("AMD", {"hip": "7.2"}, "whether rocminfo lists one"),
    ],
)
def test_the_advice_fits_the_driver_and_the_build(machine, vendor, build, words):
    machine(vendor, **build)
    assert words in gpu_advice.why_unused()


@pytest.mark.parametrize(("vendor", "device", "count"), [("NVIDIA", None, 1), ("NVIDIA", "cpu", 0), (None, None, 0)])
def test_a_worker_warns_unless_it_was_told_to_use_the_cpu(fleet, machine, caplog, vendor, device, count):
    machine(vendor)
    fleet.start(task := tasks.regression(), steps=4)
    fleet.add(task, device=device).result(PATIENCE_S)
    assert [each.startswith(CPU_BUILD) for each in warnings(caplog, "swarm.worker")] == [True] * count


def test_an_own_loop_warns(fleet, machine, caplog):
    machine("NVIDIA")
    with swarm.join(fleet.start(None, own_loop=True, lr=None).join_string, tasks.mlp()):
        assert CPU_BUILD in caplog.text


@pytest.mark.skipif(not torch.__version__.endswith("+cpu"), reason="needs a CPU build of torch")
@pytest.mark.long
def test_swarm_train_warns_once(shell):
    (shell.folder / "nvidia-smi").touch(mode=0o755)
    settings = flags(run_dir=shell.run_dir, steps=4, validation_fraction=0, workers=1, **TINY_GPT)
    assert shell.swarm("train", *settings, PATH=str(shell.folder)).ends().count(f"warning: {CPU_BUILD}") == 1


@pytest.mark.parametrize(("capability", "backend"), [((6, 1), "cu126"), ((12, 0), "auto")])
def test_a_build_without_code_for_the_card_names_the_one_that_has_it(monkeypatch, capability, backend):
    def failing(*shape, device):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch, "zeros", failing)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "card")
    with pytest.raises(swarm.UsageError, match=f"has no code for the card: .* --torch-backend {backend},"):
        hardware.pick_device("cuda")
