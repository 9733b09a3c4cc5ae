"""The launches agree with the PTX that is shipped, and leave the driver as they found it."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from swarm.codec import CodecSpec, cuda
from swarm.codec.cuda_driver import CudaError, Module
from swarm.sync.gpu_codec import probe
from tests.cuda.shim import STREAM

PTX_TYPES = {int: "u64", float: "f64"}


def test_each_kernel_of_the_ptx_gets_the_parameters_that_it_declares(shim_device, monkeypatch):
    entries = re.findall(r"\.entry (\w+)\(([^)]*)\)\s*\.maxntid (\d+), 1, 1", cuda.PTX.read_text())
    declared = {(name, int(threads), *re.findall(r"\.param \.(\w+)", listed)) for name, listed, threads in entries}
    given, launch = set(), Module.launch

    def noting(module, name, blocks, threads, shared_bytes, stream, *parameters):
        given.add((name, threads, *(PTX_TYPES[type(each)] for each in parameters)))
        launch(module, name, blocks, threads, shared_bytes, stream, *parameters)

    monkeypatch.setattr(Module, "launch", noting)
    for spec in ("none", "topk:0.03:2"):
        probe(shim_device, CodecSpec.parse(spec))
    assert len(declared) == 7
    assert given == declared


def test_the_ptx_runs_on_a_gtx_10xx_and_rounds_as_the_host_does():
    ptx = cuda.PTX.read_text()
    assert "\n.target sm_60\n" in ptx
    arithmetic = set(re.findall(r"\b(?:add|sub|mul|div|fma|mad)(?:\.\w+)*\.f(?:32|64)\b", ptx))
    assert arithmetic == {"add.rn.f32", "sub.rn.f32", "mul.rn.f32", "div.rn.f32", "mul.rn.f64", "div.rn.f64"}
    assert ".ftz" not in ptx


def test_any_thread_can_launch_on_the_callers_stream_and_keeps_its_own_context(shim_device):
    def launch():
        probe(shim_device, CodecSpec.parse("topk:0.03:2"))
        return shim_device.lib.shim_context_depth()

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(launch).result() == 0
    assert int(shim_device.ffi.cast("uintptr_t", shim_device.lib.shim_last_stream)) == STREAM


@pytest.mark.parametrize(
    ("name", "threads", "complaint"),
    [
        ("swarm_sort", 256, "cuModuleGetFunction failed: named symbol not found"),
        ("swarm_sum_lengths", 2048, "cuLaunchKernel failed: invalid argument"),
    ],
)
def test_a_launch_that_fails_says_why_and_gives_the_context_back(shim_device, name, threads, complaint):
    with pytest.raises(CudaError, match=complaint):
        shim_device.kernels._module.launch(name, 1, threads, 0, 0, 0, 0)
    assert shim_device.lib.shim_context_depth() == 0
