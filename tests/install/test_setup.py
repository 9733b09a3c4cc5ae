"""What the build does about compilers. The C compilers here are scripts; `make installs` uses real ones."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.processes import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the build always uses zig")

COMPILERS = {
    "working": 'while [ $# -gt 0 ]; do [ "$1" = -o ] && : > "$2"; shift; done; exit 0',
    "without headers": "echo string.h: No such file >&2; exit 1",
    "without a linker": 'case "$*" in *-fsyntax-only*) ;; *) echo cannot find ld >&2; exit 1 ;; esac',
}
HOOK = "import json, sys, setuptools.build_meta as hooks; print(json.dumps(hooks.{}))"


@pytest.fixture
def call(tmp_path):
    """Calls one of the hooks that pip calls, on a copy of the project."""
    project = tmp_path / "project"
    shutil.copytree(ROOT / "csrc", project / "csrc")
    (project / "swarm/codec").mkdir(parents=True)
    for name in ("setup.py", "pyproject.toml", "README.md", "swarm/__init__.py"):
        shutil.copy(ROOT / name, project / name)

    def call(hook, compiler, **variables):
        if compiler in COMPILERS:
            (tmp_path / "cc").write_text(f"#!/bin/sh\n{COMPILERS[compiler]}\n")
            (tmp_path / "cc").chmod(0o755)
        kept = {name: value for name, value in os.environ.items() if not name.startswith("SWARM_")}
        environment = kept | {"CC": str(tmp_path / "cc")} | variables
        command = [sys.executable, "-c", HOOK.format(hook)]
        done = subprocess.run(command, cwd=project, env=environment, capture_output=True, text=True)
        return None if done.returncode else json.loads(done.stdout.splitlines()[-1]), done.stderr

    return call


@pytest.mark.parametrize(
    ("compiler", "variables", "fetched"),
    [
        ("working", {}, {"nvidia-cuda-nvrtc-cu12"}),
        ("absent", {}, {"ziglang", "nvidia-cuda-nvrtc-cu12"}),
        ("without headers", {"SWARM_CUDA": "skip"}, {"ziglang"}),
        ("absent", {"SWARM_NATIVE": "skip", "SWARM_CUDA": "skip"}, set()),
        ("working", {"SWARM_PLATFORM": "macosx_11_0_arm64"}, {"ziglang"}),
    ],
)
def test_the_build_fetches_the_compilers_that_it_lacks(call, compiler, variables, fetched):
    requirements, errors = call("get_requires_for_build_wheel()", compiler, **variables)
    assert {each.partition("==")[0] for each in requirements} == fetched, errors


@pytest.mark.parametrize(
    ("compiler", "variables", "built", "words"),
    [
        ("working", {}, {"libswarm.so"}, ""),
        ("without a linker", {}, set(), "the C codec is left out"),
        ("without a linker", {"SWARM_NATIVE": "require"}, None, "cannot find ld"),
        ("working", {"SWARM_NATIVE": "yes"}, None, "SWARM_NATIVE is 'yes': use auto, skip or require"),
        ("working", {"SWARM_PLATFORM": "windows"}, None, "macosx_11_0_arm64 or win_amd64"),
        ("working", {"SWARM_CUDA": "auto"}, {"libswarm.so"}, "the CUDA codec is left out"),
        ("working", {"SWARM_CUDA": "require"}, None, "NVRTC"),
    ],
)
@pytest.mark.long
def test_each_codec_is_optional_unless_required(call, tmp_path, compiler, variables, built, words):
    (tmp_path / "project/csrc/topk.cu").write_text("#error broken\n")  # for an environment that has NVRTC
    name, errors = call("build_wheel('..')", compiler, **{"SWARM_CUDA": "skip"} | variables)
    assert (name and libraries_in(tmp_path / name)) == built, errors
    assert words.lower() in errors.lower()


@pytest.mark.long
def test_nothing_of_an_earlier_build_gets_into_a_wheel(call, tmp_path):
    assert libraries_in(tmp_path / call("build_wheel('..')", "working", SWARM_CUDA="skip")[0]) == {"libswarm.so"}
    name, _ = call("build_wheel('..')", "working", SWARM_NATIVE="skip", SWARM_CUDA="skip")
    assert libraries_in(tmp_path / name) == set()


def libraries_in(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name.rpartition("/")[2] for name in archive.namelist() if "/codec/" in name} - {"_declarations.py"}
