"""Compiles the C codec into a shared library, and the CUDA kernels into PTX. setup.py calls this.

Neither needs Python's headers or a CUDA toolkit. The compilers that a machine lacks come as wheels: zig, whose `zig cc`
is clang with the C libraries of every system, and NVRTC, which needs no GPU.
"""

import ctypes
import os
import platform
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from importlib import metadata
from pathlib import Path

from cffi import FFI

SOURCES = Path(__file__).parent
ZIG = "ziglang==0.17.1"
# A driver loads only PTX that is no newer than itself, so this is the oldest NVRTC that has a wheel for the machine.
NVRTC = "nvidia-cuda-nvrtc-cu12==" + ("12.4.127" if platform.machine() == "aarch64" else "12.0.140")

ZIG_TARGETS = {  # by the platform tag of a wheel
    "manylinux_2_17_x86_64": "x86_64-linux-gnu.2.17",
    "manylinux_2_17_aarch64": "aarch64-linux-gnu.2.17",
    "macosx_11_0_arm64": "aarch64-macos.11.0",
    "win_amd64": "x86_64-windows-gnu",
}
# A fused multiply-add rounds once where the scalar back end rounds twice, and replicas would drift apart.
C_FLAGS = ["-std=c11", "-O3", "-ffp-contract=off", "-fPIC", "-shared"]
# The driver compiles PTX for the GPU that it has, which may be any from Pascal (GTX 10xx) on.
PTX_FLAGS = ["-std=c++17", "-arch=compute_60", "--fmad=false", "--ftz=false", "--prec-div=true"]


class BuildError(Exception):
    pass


def own_platform() -> str | None:
    """The key of ZIG_TARGETS that suits this Python, if one does."""
    if sys.platform == "linux":
        tag = f"manylinux_2_17_{platform.machine()}" if platform.libc_ver()[0] == "glibc" else ""
    elif sys.platform == "darwin":
        tag = f"macosx_11_0_{platform.machine()}"
    else:
        tag = sysconfig.get_platform().replace("-", "_")
    return tag if tag in ZIG_TARGETS else None


def system_compiler() -> list[str] | None:
    """$CC or cc, if it can compile the codec.

    Only on Linux. macOS's cc may be a stub that opens a dialog, and on Windows neither MSVC nor a plain gcc will do.
    """
    if sys.platform != "linux":
        return None
    command = shlex.split(os.environ.get("CC") or "cc")
    try:
        _run([*command, "-std=c11", "-fsyntax-only", str(SOURCES / "avx512.c")])
    except BuildError:
        return None
    return command


def zig_compiler(platform_tag: str | None) -> list[str]:
    """The code is for any processor of the architecture. Each SIMD back end names its own instructions."""
    target = ["-target", ZIG_TARGETS[platform_tag]] if platform_tag else ["-mcpu=baseline"]
    return [sys.executable, "-m", "ziglang", "cc", *target, "-s"]


def compile_library(compiler: list[str], library: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:  # a DLL comes with files that only a linker wants
        built = Path(folder, library.name)
        _run([*compiler, *C_FLAGS, *sorted(map(str, SOURCES.glob("*.c"))), "-lm", "-o", str(built)])
        library.write_bytes(built.read_bytes())


def write_declarations(module: Path) -> None:
    """swarm.h as a Python module for cffi's ABI mode, so that no process has to parse C as it starts."""
    ffi = FFI()
    header = (SOURCES / "swarm.h").read_text(encoding="utf-8")
    ffi.cdef("\n".join(line for line in header.splitlines() if not line.startswith("#")))
    ffi.set_source(f"swarm.codec.{module.stem}", None)
    ffi.emit_python_code(str(module))


def compile_kernels(ptx: Path) -> None:
    nvrtc, program, size = _load_nvrtc(), ctypes.c_void_p(), ctypes.c_size_t()

    def strings(values: list[bytes]) -> "ctypes.Array[ctypes.c_char_p]":
        return (ctypes.c_char_p * len(values))(*values)

    def text_of(kind: str) -> bytes:
        getattr(nvrtc, f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
        getattr(nvrtc, f"nvrtcGet{kind}")(program, text := ctypes.create_string_buffer(size.value))
        return text.value

    # The headers are given as text, since NVRTC cannot open every path that Windows allows.
    headers = sorted(SOURCES.glob("cuda/*.cuh"))
    texts, names = strings([each.read_bytes() for each in headers]), strings([each.name.encode() for each in headers])
    source, flags = (SOURCES / "topk.cu").read_bytes(), strings([each.encode() for each in PTX_FLAGS])
    status = nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"topk.cu", len(headers), texts, names)
    if status := status or nvrtc.nvrtcCompileProgram(program, len(flags), flags):
        raise BuildError(f"NVRTC ended with status {status}:\n{text_of('ProgramLog').decode(errors='replace')}")
    ptx.write_bytes(text_of("PTX"))


def _load_nvrtc() -> ctypes.CDLL:
    try:
        files = metadata.files(NVRTC.partition("==")[0]) or []
        paths = [str(each.locate()) for each in files if each.suffix == ".dll" or ".so" in each.suffixes]
        # NVRTC opens its other library by name, and finds it only if that is loaded already.
        _, nvrtc = (ctypes.CDLL(each) for each in sorted(paths, key=lambda path: "builtins" not in Path(path).name))
    except (metadata.PackageNotFoundError, OSError, ValueError) as error:
        raise BuildError(f"cannot load {NVRTC}: {error}") from None
    return nvrtc


def _run(command: list[str]) -> None:
    try:
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace")
    except OSError as error:
        raise BuildError(f"cannot run {command[0]}: {error}") from None
    if done.returncode:
        raise BuildError(f"{shlex.join(command)} ended with status {done.returncode}:\n{done.stdout}")
