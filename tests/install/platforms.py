"""`make platforms`: the wheels of `make wheels`, each on the nearest thing to its system that runs on x86-64 Linux.

Windows' Python runs under Wine, and ARM's under qemu. Both are conda-forge's, and micromamba fetches them. The library
for macOS is loaded by hand into ARM's.
"""

import json
import os
import re
import shutil
import struct
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path
from typing import NamedTuple

import pytest

from csrc import toolchain
from swarm.codec.native import LIBRARY, available_backends
from tests.harness import metrics
from tests.install import macos_library
from tests.install.check import LIBRARIES, check_wheel, tracked_files
from tests.processes import ROOT, TINY_GPT

pytestmark = pytest.mark.timeout(1200)

PINNED = ["--quiet", "--constraint", ROOT / "constraints.txt"]
CODEC_NEEDS = ["cffi", "numpy", "msgspec", "pytest", "hypothesis"]
QEMU_ARM = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]
BACKENDS = "from swarm.codec.native import *; print(*available_backends())"
# Code in Rust, such as safetensors, imports this from a DLL of Windows 10 that Wine 8 lacks.
PROCESS_PRNG = """
unsigned char SystemFunction036(void *bytes, unsigned long count);
__declspec(dllexport) int ProcessPrng(void *bytes, unsigned long long count) { return SystemFunction036(bytes, count); }
"""


def wheel(platform):
    (found,) = ROOT.glob(f"dist/swarm_train-*-py3-none-{platform}.whl")
    return found


def output_of(*command, status=0, **options):
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run(list(map(str, command)), errors="replace", timeout=600, **streams, **options)
    assert done.returncode == status, done.stdout
    return done.stdout.strip()


def zig(platform):
    return [ROOT / "build/tools/bin/python", *toolchain.zig_compiler(platform)[1:]]


def fetch_python(folder, platform):
    channel = ["--override-channels", "--channel=conda-forge"]
    output_of("micromamba", "create", "--yes", "--prefix", folder, "--platform", platform, *channel, "python=3.11")


def install(site, platforms, *requirements):
    """With this machine's pip, which is many times as fast as an emulated one."""
    foreign = ["--python-version=3.11", "--only-binary=:all:", *(f"--platform={each}" for each in platforms)]
    output_of(sys.executable, "-m", "pip", "install", *PINNED, *foreign, "--target", site, *requirements)


def assert_golden(folder, python, backends, **options):
    """The tests run on a copy, from which only the installed swarm can be imported."""
    shutil.copytree(ROOT / "tests/codec", folder / "tests/codec", ignore=shutil.ignore_patterns("__pycache__"))
    told = output_of(*python, "-m", "pytest", "-rp", "tests/codec/test_golden.py", cwd=folder, **options)
    for backend in backends:
        assert sum(line.startswith("PASSED") and f"[{backend}" in line for line in told.splitlines()) >= 13, backend
    return told


@pytest.fixture(scope="module")
def fuzzed(tmp_path_factory):
    """Asserts that a wheel's library gives the fuzzer's 600 cases the bytes, floats and verdicts of gcc's build."""

    def digest(compiler, library, name, *runner, **options):
        program = library.with_name(name)
        output_of(*compiler, "-O3", "-ffp-contract=off", ROOT / "csrc/fuzz/fuzz.c", library, "-lm", "-o", program)
        return re.search(r"digest (\w+)", output_of(*runner, program, 0, 1, 600, **options))[1]

    def check(platform, *runner, **options):
        folder = tmp_path_factory.mktemp(platform)
        with zipfile.ZipFile(wheel(platform)) as archive:
            library = Path(archive.extract(f"swarm/codec/{LIBRARIES[platform][0]}", folder))
        assert digest(zig(platform), library, "fuzz.exe", *runner, **options) == expected

    expected = digest(["gcc"], Path(shutil.copy(LIBRARY, tmp_path_factory.mktemp("gcc"))), "fuzz")
    return check


@pytest.mark.parametrize("platform", LIBRARIES)
def test_a_wheel_has_its_systems_library_and_no_stray_file(platform):
    check_wheel(wheel(platform), tracked_files(), platform)


def test_the_library_for_macos_is_signed_and_needs_only_the_system():
    """Apple silicon refuses to load code that has no signature."""
    arm64, load_dylib, code_signature = 0x0100000C, 0xC, 0x1D
    with zipfile.ZipFile(wheel("macosx_11_0_arm64")) as archive:
        library = archive.read("swarm/codec/libswarm.dylib")
    assert struct.unpack_from("<2I", library) == (0xFEEDFACF, arm64)
    commands = [(kind, body[24:].rstrip(b"\0")) for kind, body in macos_library.load_commands(library)]
    assert code_signature in dict(commands)
    assert [name for kind, name in commands if kind == load_dylib] == [b"/usr/lib/libSystem.B.dylib"]


@pytest.fixture
def linux_wheel(tmp_path):
    """The environment in which this Python imports the wheel."""
    with zipfile.ZipFile(wheel("manylinux_2_17_x86_64")) as archive:
        archive.extractall(tmp_path / "site")
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    place = output_of(sys.executable, "-c", "import swarm; print(swarm.__file__)", cwd=tmp_path, env=environment)
    assert place.startswith(str(tmp_path))
    return environment


def test_linux_gives_the_golden_bytes(tmp_path, linux_wheel, fuzzed):
    assert_golden(tmp_path, [sys.executable], available_backends(), env=linux_wheel)
    fuzzed("manylinux_2_17_x86_64")


@pytest.mark.parametrize(
    ("processor", "expected"),
    [("Haswell", "avx2 scalar"), ("Haswell,-bmi2", "scalar"), ("Haswell,-xsave", "scalar"), ("Nehalem", "scalar")],
)
def test_an_older_processor_gets_only_what_it_can_run(tmp_path, linux_wheel, processor, expected):
    """The choice needs no numpy, whose import runs OpenBLAS kernels that may be set for the real processor."""
    script = "import sys, unittest.mock as m; sys.modules['numpy'] = sys.modules['numpy.typing'] = m.MagicMock()"
    script += f"; {BACKENDS}"
    found = output_of("qemu-x86_64", "-cpu", processor, sys.executable, "-c", script, cwd=tmp_path, env=linux_wheel)
    assert found.splitlines()[-1] == f"{expected} numpy"


@pytest.fixture(scope="module")
def arm_python(tmp_path_factory):
    fetch_python(prefix := tmp_path_factory.mktemp("arm") / "python", "linux-aarch64")
    site, platforms = prefix / "lib/python3.11/site-packages", ["manylinux_2_28_aarch64", "manylinux_2_17_aarch64"]
    install(site, [*platforms, "manylinux2014_aarch64"], *CODEC_NEEDS)
    install(site, platforms, "--no-deps", wheel("manylinux_2_17_aarch64"))
    return [*QEMU_ARM, prefix / "bin/python3.11"]


def test_arm_gives_the_golden_bytes(tmp_path, arm_python, fuzzed):
    assert_golden(tmp_path, arm_python, ["neon", "scalar"])
    fuzzed("manylinux_2_17_aarch64", *QEMU_ARM)


def test_the_code_for_macos_gives_the_golden_bytes_on_arm_linux(tmp_path, arm_python):
    with zipfile.ZipFile(wheel("macosx_11_0_arm64")) as archive:
        library = archive.extract("swarm/codec/libswarm.dylib", tmp_path / "wheel")
    shutil.copy(macos_library.__file__, tmp_path)
    environment = os.environ | {"PYTEST_PLUGINS": "macos_library", "MACOS_LIBRARY": library}
    assert "with the library for macOS" in assert_golden(tmp_path, arm_python, ["neon", "scalar"], env=environment)


class Wine(NamedTuple):
    python: list
    environment: dict


@pytest.fixture(scope="module")
def wine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("windows")
    fetch_python(folder / "python", "win-64")
    # This pip would follow torch's requirements for Linux, so torch is installed alone, and those for Windows by name.
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["dependencies"]
    needs = [each for each in needs if not each.startswith("torch")]
    of_torch = ["fsspec", "jinja2", "networkx", "setuptools", "sympy", "typing-extensions"]
    site = folder / "python/Lib/site-packages"
    install(site, ["win_amd64"], *needs, *of_torch, *CODEC_NEEDS, "colorama")
    install(site, ["win_amd64"], "--no-deps", "torch", wheel("win_amd64"))
    (folder / "random.c").write_text(PROCESS_PRNG)
    stand_in = ["-O3", "-shared", folder / "random.c", "-ladvapi32", "-o", folder / "python/bcryptprimitives.dll"]
    output_of(*zig("win_amd64"), *stand_in)
    settings = {
        "WINEPREFIX": str(folder / "prefix"),
        "WINEDEBUG": "-all",
        # Wine's C runtime lacks functions that numpy calls, so Microsoft's is used, which came with Python. Wine is
        # not to download its .NET or its browser.
        "WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree=;mshtml=",
        "KMP_AFFINITY": "disabled",  # torch's OpenMP would ask for NUMA nodes, which Wine does not answer
    }
    yield (made := Wine(["wine", folder / "python/python.exe"], os.environ | settings))
    subprocess.run(["wineserver", "--kill"], env=made.environment)  # the server of this prefix, and its processes
    subprocess.run(["wineserver", "--wait"], env=made.environment)
    shutil.rmtree(folder)


def test_windows_gives_the_golden_bytes(tmp_path, wine, fuzzed):
    assert_golden(tmp_path, wine.python, available_backends(), env=wine.environment)
    fuzzed("win_amd64", "wine", env=wine.environment)


def test_a_worker_on_windows_trains_with_a_coordinator_on_linux(shell, wine):
    """The worker compares its replica's digest with the coordinator's at every commit, and says if they differ."""
    coordinator = shell.coordinator(steps=200, **TINY_GPT)
    told = output_of(*wine.python, "-m", "swarm", "worker", "run/join.txt", cwd=shell.folder, env=wine.environment)
    coordinator.ends()
    assert "is done: the run finished" in told and "replica differs" not in told, told
    (status,) = json.loads((shell.run_dir / "status.json").read_text())["workers"]
    assert (status["hardware"]["description"], status["samples"]) == ("AMD64 CPU", 200 * 8)
    assert status["hardware"]["simd"] == available_backends()[0]
    first, *_, last = metrics(shell.run_dir)
    assert last["loss"] < 0.7 * first["loss"]


def test_a_group_of_ranks_is_refused_on_windows(tmp_path, wine):
    command = [*wine.python, "-m", "swarm", "worker", "join.txt", "--device=cpu,cpu"]
    told = output_of(*command, status=2, cwd=tmp_path, env=wine.environment)
    assert told.splitlines()[-1].startswith("error: a worker cannot have several ranks on Windows")
