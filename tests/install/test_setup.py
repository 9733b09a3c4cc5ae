"""What setup.py does about the C compiler. The compilers here are scripts; `make installs` uses a real one."""

import os
import subprocess
import sys

import pytest

from tests.cuda.test_build import WRITES_ITS_OUTPUT, script
from tests.processes import ROOT

COMPILERS = {"working": WRITES_ITS_OUTPUT, "failing": "echo Python.h: No such file >&2; exit 1"}


@pytest.mark.parametrize(
    ("compiler", "wish", "modules", "words"),
    [
        ("working", "", {"_native"}, ""),
        ("working", "skip", set(), ""),
        ("failing", "", set(), "the C codec is left out"),
        ("failing", "require", None, "Python.h"),
        ("absent", "", set(), "the C codec is left out"),
        ("absent", "require", None, "No such file"),
        ("working", "yes", None, "SWARM_NATIVE is 'yes': use auto, skip or require"),
    ],
)
def test_the_c_is_optional_unless_required(tmp_path, compiler, wish, modules, words):
    cc = script(tmp_path / "cc", COMPILERS[compiler]) if compiler in COMPILERS else str(tmp_path / "cc")
    done = subprocess.run(
        [sys.executable, "setup.py", "build_ext", "--build-lib", tmp_path / "lib", "--build-temp", tmp_path / "temp"],
        cwd=ROOT,
        env=os.environ | {"SWARM_NATIVE": wish, "SWARM_CUDA": "skip", "CC": cc, "LDSHARED": cc},
        capture_output=True,
        text=True,
    )
    built = {path.name.partition(".")[0] for path in tmp_path.glob("lib/swarm/codec/*.so")}
    assert (None if done.returncode else built) == modules, done.stderr
    assert words in done.stderr
