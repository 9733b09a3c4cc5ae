"""A worker's rounds on a device: the host's results, without copying the model to the host."""

import numpy as np
import pytest
import torch

from swarm.codec import Codec, CodecSpec, cuda
from swarm.errors import CodecError
from swarm.recipes.forward import seeded_model
from swarm.sync import weight_codec
from swarm.sync.flat import CPU, FlatWeights
from swarm.sync.gpu_codec import Device
from swarm.sync.replica import Replica
from swarm.trainer import hardware
from swarm.worker.weights import WeightSync
from tests import tasks
from tests.codec.cases import assert_same_bits, normal
from tests.cuda.shim import ShimDevice
from tests.reference import EXACT, assert_equals_one_process

USED = np.array([True, True, False, True])
CODECS = [("topk:0.03:2", "topk:0.1:2"), ("dense:8", "none"), ("none", "dense:2")]


class Side:
    """The model is in bf16, so that its parameters are copies, which must be pushed."""

    def __init__(self, where, up="topk:0.03:2", down="topk:0.1:2"):
        self.model = seeded_model(tasks.regression(lambda: tasks.mlp(1000).bfloat16()), 0, where)
        self.replica = Replica(self.model.weights, {})
        self.up, self.down = (Codec(CodecSpec.parse(spec), self.model.layout) for spec in (up, down))
        residual_decay = 0.2
        self.exchange = weight_codec.open_weight_codec(self.model, self.replica, self.up, self.down, residual_decay)

    def noise(self, seed):
        return torch.from_numpy(normal(self.model.layout.size, seed)).to(self.model.device)

    def commit(self, seed):
        payload = bytes(self.down.encode(normal(self.model.layout.size, seed), used=USED))
        return memoryview(payload), len(payload)

    def state(self):
        own = torch.cat([parameter.detach().flatten() for parameter in self.model.trained.values()]).float()
        return np.concatenate([self.model.weights.cpu().numpy(), own.cpu().numpy(), self.replica.values])

    def rounds(self):
        """Yields after each step, with the payload if it made one."""
        for seed in range(2):
            self.model.weights += self.noise(seed)
            yield (sent := bytes(self.exchange.encode_delta(USED)))
            yield self.exchange.apply_commit(*self.commit(seed), None)
            yield self.exchange.apply_commit(*self.commit(seed + 2), sent)
            yield self.exchange.reset_to_replica(sent)
        for seed in range(3):
            yield bytes(self.exchange.encode_gradient(self.noise(seed), USED, 0.9))
            yield self.exchange.apply_commit_and_reset(*self.commit(seed))
            if seed == 1:
                self.exchange.clear_residual()


@pytest.fixture
def use(monkeypatch):
    """Makes a worker find this device. A real GPU is found without help."""

    def install(device):
        if isinstance(device, ShimDevice):
            monkeypatch.setattr(weight_codec, "open_device", lambda where: device)

    return install


@pytest.mark.parametrize(("up", "down"), CODECS)
def test_every_step_equals_the_hosts(device, use, up, down):
    host = Side(CPU, up, down)
    use(device)
    ours = Side(device.where, up, down)
    assert (type(host.exchange), type(ours.exchange)) == (weight_codec.HostWeightCodec, weight_codec.DeviceWeightCodec)
    for side in (host, ours):
        side.exchange.load_snapshot(normal(side.model.layout.size, 7).tobytes())
        side.exchange.reset_to_replica()
    for expected, actual in zip(host.rounds(), ours.rounds(), strict=True):
        assert actual == expected
        assert_same_bits(ours.state(), host.state())


def test_only_encoded_bytes_cross_pcie(device, use, monkeypatch):
    use(device)
    side, crossed = Side(device.where), []

    def counting(copy):
        return lambda self, source, into=None: crossed.append(source.nbytes) or copy(self, source, into)

    monkeypatch.setattr(Device, "upload", counting(Device.upload))
    monkeypatch.setattr(Device, "download", counting(Device.download))
    monkeypatch.delattr(FlatWeights, "editing")
    monkeypatch.setattr(torch.Tensor, "cpu", None)
    for _ in side.rounds():
        assert sum(crossed) < side.model.weights.nbytes / 20
        last, crossed[:] = list(crossed), []
    assert last


def test_a_damaged_commit_changes_nothing(device, use):
    use(device)
    side = Side(device.where)
    before, (commit, split) = side.state(), side.commit(0)
    with pytest.raises(CodecError):
        side.exchange.apply_commit(commit, split - 1, None)
    side.exchange.reset_to_replica()
    assert_same_bits(side.state(), before)


def missing(library, monkeypatch):
    monkeypatch.setattr(cuda, "PTX", library.with_name("topk.ptx"))
    return ShimDevice(library)


def no_driver(library, monkeypatch):
    monkeypatch.setattr("swarm.codec.cuda_driver.LIBRARY", "libabsent.so.1")
    return cuda.Kernels(0)


def old_driver(library, monkeypatch):
    monkeypatch.setattr(ShimDevice(library).lib, "shim_newest_ptx", 7.8)
    return ShimDevice(library)


def no_such_gpu(library, monkeypatch):
    return ShimDevice(library, ordinal=1)


def wrong(library, monkeypatch):
    device = ShimDevice(library)
    device.accumulate = lambda into, values, weight: Device.accumulate(device, into, values, weight * (1 + 1e-7))
    return device


def full(library, monkeypatch):
    def empty(count, dtype):
        raise torch.OutOfMemoryError("out of memory")

    device = ShimDevice(library)
    device.empty = empty
    return device


@pytest.mark.parametrize(
    ("opened", "reason"),
    [
        (missing, "SWARM_CUDA=require"),
        (no_driver, "cannot load libabsent.so.1, which comes with the NVIDIA driver"),
        (old_driver, "unsupported toolchain; update the NVIDIA driver"),
        (no_such_gpu, "cuDeviceGet failed: invalid device ordinal"),
        (wrong, "accumulation differs"),
        (full, "out of memory"),
    ],
)
def test_a_worker_falls_back_to_the_host_and_says_why(shim_library, monkeypatch, caplog, opened, reason):
    monkeypatch.setattr(weight_codec, "open_device", lambda where: opened(shim_library, monkeypatch))
    assert isinstance(Side(CPU).exchange, weight_codec.HostWeightCodec)
    assert [(record.levelname, reason in record.message) for record in caplog.records] == [("WARNING", True)]


@pytest.fixture
def started(device, monkeypatch):
    """The WeightSyncs of a run in which one worker has the device, and the other the host's codec."""
    made, places, devices = [], iter([device.where, CPU]), iter([device, None])
    pick, create = hardware.pick_device, WeightSync.__init__

    def noting(weights, *arguments):
        create(weights, *arguments)
        made.append(weights)

    monkeypatch.setattr(hardware, "pick_device", lambda wanted: pick(str(next(places))))
    monkeypatch.setattr(WeightSync, "__init__", noting)
    if isinstance(device, ShimDevice):
        monkeypatch.setattr(weight_codec, "open_device", lambda where: next(devices))
    return made


@pytest.mark.parametrize("settings", [{}, {"down_codec": "none"}, {"mode": "gradient"}, EXACT], ids=str)
def test_a_run_with_one_worker_of_each_kind_keeps_equal_replicas(fleet, started, caplog, settings):
    task = tasks.regression(lambda: tasks.mlp(300))
    fleet.train(task, workers=2, steps=24, **settings)
    host, ours = sorted(started, key=lambda weights: isinstance(weights._codec, weight_codec.DeviceWeightCodec))
    assert (type(host._codec), type(ours._codec)) == (weight_codec.HostWeightCodec, weight_codec.DeviceWeightCodec)
    assert_same_bits(ours._codec._mirror.cpu().numpy(), ours.replica.values)
    assert not np.array_equal(ours.replica.values, seeded_model(task, fleet.config.seed).weights.numpy())
    assert "differs" not in caplog.text  # each commit's digest matched
    assert all(worker.samples > 0 for worker in fleet.coordinator.status().workers)
    if settings is EXACT and ours.model.device == CPU:  # a GPU's matrix products round otherwise
        assert_equals_one_process(task, fleet.config)


def test_a_run_goes_on_after_falling_back(fleet, shim_library, monkeypatch, caplog):
    monkeypatch.setattr(weight_codec, "open_device", lambda where: ShimDevice(shim_library, ordinal=1))
    fleet.train(tasks.regression(), workers=1, steps=10, **EXACT)
    assert "not using the CUDA codec" in caplog.text
    assert_equals_one_process(tasks.regression(), fleet.config)
