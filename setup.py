"""Builds the C codec and the CUDA codec, each if it can. Everything else about the package is in pyproject.toml."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, ExecError, PlatformError

CUDA_MODULE = "swarm.codec._cuda"
ARCHITECTURES = (60, 70, 75, 80, 90, 100, 120)  # code for one also runs on the later ones of its ten
STRICT_FLOATS = ("--fmad=false", "--ftz=false", "--prec-div=true")
WINDOWS = sys.platform == "win32"
BUILD_ERRORS = (CCompilerError, ExecError, PlatformError, OSError)


def wish(variable: str) -> str:
    value = os.environ.get(variable) or "auto"
    if value not in ("auto", "skip", "require"):
        sys.exit(f"{variable} is {value!r}: use auto, skip or require")
    return value


NATIVE, CUDA = wish("SWARM_NATIVE"), wish("SWARM_CUDA")
if CUDA == "require" and WINDOWS:
    sys.exit("SWARM_CUDA is 'require', but the CUDA codec is not built on Windows: unset it")


def find_nvcc() -> str | None:
    if home := os.environ.get("CUDA_HOME"):
        return shutil.which("nvcc", path=Path(home, "bin"))
    return shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")


NVCC = None if CUDA == "skip" or WINDOWS else find_nvcc()
if CUDA == "require" and not NVCC:
    sys.exit("SWARM_CUDA is 'require', but there is no nvcc: put it on PATH, or set CUDA_HOME to its toolkit")


def nvcc(*arguments: str) -> str:
    done = subprocess.run([str(NVCC), *arguments], capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise ExecError(f"{NVCC} ended with status {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout + done.stderr


def architecture_flags() -> list[str]:
    """One PTX, for the oldest: it is assembled for each of the others, and kept for GPUs that are yet to come."""
    known = nvcc("--list-gpu-arch").split()
    numbers = [number for number in ARCHITECTURES if f"compute_{number}" in known]
    if not numbers:
        raise ExecError(f"{NVCC} compiles for none of the architectures {ARCHITECTURES}")
    ptx = f"compute_{numbers[0]}"
    return [f"-arch={ptx}", f"-code={','.join(f'sm_{number}' for number in numbers)},{ptx}"]


def library_dirs() -> list[str]:
    """nvcc may be a wrapper script, so it is asked where its toolkit is. NVIDIA's wheels use lib, but name lib64."""
    settings = nvcc("--dryrun", "-c", "csrc/topk.cu")
    tops = re.findall(r"^#\$ TOP=(.+)$", settings, re.MULTILINE)
    named = [quoted or bare for quoted, bare in re.findall(r'"-L([^"]+)"| -L(\S+)', settings)]
    return [*named, *(f"{top}/lib" for top in tops)]


class BuildExtensions(build_ext):
    def finalize_options(self) -> None:
        super().finalize_options()
        if WINDOWS and not self.compiler and shutil.which(os.environ.get("CC", "gcc")):
            self.compiler = "mingw32"

    def get_libraries(self, extension: Extension) -> list[str]:
        """With mingw, setuptools would link the DLL of this Python alone, in place of the stable one."""
        return [*extension.libraries, "python3"] if WINDOWS else super().get_libraries(extension)

    def build_extensions(self) -> None:
        wanted, self.extensions = self.extensions, []
        for extension in wanted:
            build, choice, loss = (
                (self.build_cuda, CUDA, "the CUDA codec is left out, so a CUDA worker will use the slower host codec")
                if extension.name == CUDA_MODULE
                else (self.build_native, NATIVE, "the C codec is left out, so swarm will use the slower one in numpy")
            )
            try:
                build(extension)
            except BUILD_ERRORS as error:
                if choice == "require":
                    raise
                self.warn(f"{loss}: {error}")
            else:
                self.extensions.append(extension)

    def build_native(self, extension: Extension) -> None:
        if self.compiler.compiler_type == "msvc":
            raise PlatformError("MSVC cannot compile GNU C: put mingw-w64's gcc on PATH")
        self.build_extension(extension)

    def build_cuda(self, extension: Extension) -> None:
        kernels = Path(self.build_temp, "topk.o")
        kernels.parent.mkdir(parents=True, exist_ok=True)
        flags = ["-std=c++17", "-O3", *STRICT_FLOATS, *architecture_flags(), "-Xcompiler=-fPIC,-fvisibility=hidden"]
        print(nvcc(*flags, "-c", "csrc/topk.cu", "-o", str(kernels)), end="")
        extension.extra_objects = [str(kernels)]
        extension.depends = [str(kernels)]
        extension.library_dirs = library_dirs()
        self.build_extension(extension)


setup(
    cffi_modules=["csrc/build_ffi.py:ffi"] * (NATIVE != "skip") + ["csrc/cuda/build_ffi.py:ffi"] * bool(NVCC),
    cmdclass={"build_ext": BuildExtensions},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
