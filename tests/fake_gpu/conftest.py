"""The fake GPU changes torch for good, so each use gets a process of its own, forked from one that has the imports."""

import hashlib
import inspect
import multiprocessing
import os
import pkgutil
import subprocess
import sys
import textwrap
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from swarm.codec import cuda_driver
from tests.cuda import shim
from tests.fake_gpu.device import FakeGpu

HERE = Path(__file__).parent
TORCH = "2.13.0+cpu"
PRELOADED = ["tests.fake_gpu.jobs", "torch._dynamo", "peft", "transformers.models.qwen2.modeling_qwen2"]


def pytest_collection_modifyitems(items):
    for item in (each for each in items if each.path.is_relative_to(HERE)):
        item.add_marker(pytest.mark.fake_gpu)


@pytest.fixture(scope="session")
def libraries():
    """The device and the stand-in for the driver. Compiling against torch is slow, so they are kept in build/."""
    if (torch.__version__, sys.platform) != (TORCH, "linux"):
        pytest.skip(f"the fake GPU needs torch {TORCH} on Linux")
    sources = [HERE / "device.cpp", *shim.HERE.glob("*.cpp"), *shim.HERE.glob("*.h"), *shim.ROOT.glob("csrc/**/*.cu*")]
    digest = hashlib.sha256(b"".join(each.read_bytes() for each in sorted(sources))).hexdigest()
    (folder := shim.ROOT / "build/fake_gpu" / digest[:16]).mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / "device.so").exists():
            shim.compile_kernels(folder, shim.compile_scheduler(folder), flags=["-O2"])
            include, lib = (Path(torch.__file__).with_name(name) for name in ("include", "lib"))
            flags = ["-std=c++20", "-shared", "-fPIC", f"-I{include}", f"-L{lib}", "-lc10", "-ltorch_cpu"]
            subprocess.run(
                [os.environ.get("CXX", "g++"), HERE / "device.cpp", *flags, "-o", folder / "new"], check=True
            )
            (folder / "new").rename(folder / "device.so")
    return folder


def _plant(name, right, wrong):
    """Changes the source of one of swarm's functions, in this process."""
    function = inspect.unwrap(pkgutil.resolve_name(name))
    source = textwrap.dedent(inspect.getsource(function))
    if source.count(right) != 1:
        raise LookupError(f"{name} has no {right!r}")
    exec(compile(source.replace(right, wrong), inspect.getfile(function), "exec"), function.__globals__, made := {})
    function.__code__ = inspect.unwrap(made[function.__name__]).__code__


def _in_new_process(libraries, card, folder, environment, fault, function, arguments, keywords):
    os.environ.update(environment)
    os.chdir(folder)
    cuda_driver.LIBRARY = str(libraries / "shim.so")
    if fault:
        _plant(*fault)
    return function(card and FakeGpu(libraries / "device.so", card), *arguments, **keywords)


@pytest.fixture
def on(libraries, tmp_path_factory):
    """`on(card, function, ...)` returns `function(gpu, ...)`. Without a card, `gpu` is None.

    With `fault=(function's name, right source, wrong source)`, swarm has that fault wherever there is a card.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)

    def call(card, function, *arguments, fault=None, **keywords):
        place = tmp_path_factory.mktemp("gpu"), dict(os.environ), card and fault
        with ProcessPoolExecutor(1, context) as pool:
            return pool.submit(_in_new_process, libraries, card, *place, function, arguments, keywords).result()

    return call
