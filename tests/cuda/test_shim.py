"""The shim shows the faults that it is there to show."""

import faulthandler
import multiprocessing
import resource
import shutil

import pytest
import torch

from swarm.codec import CodecSpec
from swarm.codec.cuda_driver import CudaError
from swarm.errors import NonFiniteError
from swarm.sync.gpu_codec import DeviceCodec, probe
from tests.codec.cases import make
from tests.cuda import shim
from tests.cuda.checks import assert_many_blocks_match, assert_round_trip_matches, filled

SOURCES = shim.ROOT / "csrc"
BARRIERS = [
    (path.name, number)
    for path in sorted(SOURCES.glob("cuda/*.cuh"))
    for number, line in enumerate(path.read_text().splitlines(), 1)
    if "__syncthreads" in line
]


def exercise(device):
    probe(device, CodecSpec.parse("topk:0.03:2"))
    values = filled("normal", 5000, 0)
    assert_round_trip_matches(device, make("topk:0.7:4", 5000), values)
    values[100] = float("nan")
    with pytest.raises(NonFiniteError):
        DeviceCodec(make("none", 5000), device).encode(torch.from_numpy(values))
    assert_many_blocks_match(device)


def survives_without(device, file, line):
    """In a process of its own, since a race may well crash or never end."""

    def run():
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
        device.lib.shim_remove_barrier(file.encode(), line)
        exercise(device)

    process = multiprocessing.get_context("fork").Process(target=run, daemon=True)
    process.start()
    process.join()
    return process.exitcode == 0


def test_the_exercise_passes_with_every_barrier_in_place(shim_device):
    assert BARRIERS
    assert survives_without(shim_device, "no such file", 1)


@pytest.mark.parametrize(("file", "line"), BARRIERS)
def test_a_removed_barrier_is_caught(shim_device, file, line):
    assert not survives_without(shim_device, file, line)


PLANTED = {
    "fused multiply-add": (
        "decode.cuh",
        "__fadd_rn(sum, __fmul_rn(weight, value))",
        "__builtin_fmaf(weight, value, sum)",
        "addition differs",
    ),
    "denormals kept": (
        "select.cuh",
        "{KEY_NORMAL, KEY_INFINITE - KEY_NORMAL, BLOCK",
        "{0, KEY_INFINITE, BLOCK",
        "encoding differs",
    ),
    "lanes that part": (
        "encode.cuh",
        "first < fields.marks; first += LANES",
        "first + lane() < fields.marks; first += LANES",
        "different barriers or warp calls",
    ),
}


@pytest.mark.parametrize("bug", PLANTED)
def test_a_planted_bug_fails_the_probe(tmp_path, scheduler, bug):
    file, right, wrong, complaint = PLANTED[bug]
    path = shutil.copytree(SOURCES, tmp_path / "csrc") / "cuda" / file
    assert right in path.read_text()
    path.write_text(path.read_text().replace(right, wrong))
    device = shim.ShimDevice(shim.compile_kernels(tmp_path, scheduler, tmp_path / "csrc", flags=["-O0"]))
    with pytest.raises(CudaError, match=complaint):
        probe(device, CodecSpec.parse("topk:0.03:2"))
