"""Builds the C codec and the CUDA kernels, each if it can. Everything else about the package is in pyproject.toml.

SWARM_NATIVE and SWARM_CUDA say whether each is wanted. SWARM_PLATFORM builds a wheel for another system.
"""

import os
import platform
import sys
from collections.abc import Callable
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).parent / "csrc"))
import toolchain


def choice(variable: str, allowed: list[str]) -> str | None:
    value = os.environ.get(variable) or None
    if value and value not in allowed:
        sys.exit(f"{variable} is {value!r}: use {', '.join(allowed[:-1])} or {allowed[-1]}")
    return value


NATIVE, CUDA = (choice(name, ["auto", "skip", "require"]) for name in ("SWARM_NATIVE", "SWARM_CUDA"))
PLATFORM = choice("SWARM_PLATFORM", list(toolchain.ZIG_TARGETS))
SYSTEM = PLATFORM or sys.platform
FOR_MACOS = SYSTEM.startswith(("macosx", "darwin"))
LIBRARY = "libswarm" + (".dll" if SYSTEM.startswith("win") else ".dylib" if FOR_MACOS else ".so")

SYSTEM_COMPILER = None if PLATFORM or NATIVE == "skip" else toolchain.system_compiler()
HAS_NVRTC = sys.platform != "darwin" and toolchain.own_platform() is not None
WANTS_KERNELS = CUDA != "skip" and not FOR_MACOS
if CUDA == "require" and WANTS_KERNELS and not HAS_NVRTC:
    sys.exit(f"SWARM_CUDA is 'require', but NVIDIA has no NVRTC for {platform.platform()}: build on Linux or Windows")


class BuildCodec(build_ext):
    def run(self) -> None:
        folder = Path("" if self.inplace or self.editable_mode else self.build_lib, "swarm", "codec")
        folder.mkdir(parents=True, exist_ok=True)
        for stale in (*folder.glob("libswarm.*"), *folder.glob("topk.ptx")):
            stale.unlink()
        toolchain.write_declarations(folder / "_declarations.py")
        if NATIVE != "skip":
            compiler = SYSTEM_COMPILER or toolchain.zig_compiler(PLATFORM or toolchain.own_platform())
            loss = "the C codec is left out, so swarm will use the slower one in numpy"
            self.attempt(lambda: toolchain.compile_library(compiler, folder / LIBRARY), NATIVE, loss)
        if WANTS_KERNELS and HAS_NVRTC:
            loss = "the CUDA codec is left out, so a CUDA worker will use the slower host codec"
            self.attempt(lambda: toolchain.compile_kernels(folder / "topk.ptx"), CUDA, loss)

    def attempt(self, build: Callable[[], None], wish: str | None, loss: str) -> None:
        try:
            build()
        except toolchain.BuildError as error:
            if wish == "require":
                sys.exit(f"error: {error}")
            self.warn(f"{loss}: {error}")


class BuildWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        """The library does not link to Python, so any version will do."""
        return "py3", "none", PLATFORM or super().get_tag()[2]


class NativeDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


setup(
    distclass=NativeDistribution,
    cmdclass={"build_ext": BuildCodec, "bdist_wheel": BuildWheel},
    # An installer asks for these before it builds, and puts them into the build's own environment.
    setup_requires=[
        *[toolchain.ZIG] * (NATIVE != "skip" and not SYSTEM_COMPILER),
        *[toolchain.NVRTC] * (WANTS_KERNELS and HAS_NVRTC),
    ],
)
