"""Describes the extension `swarm.codec._native` to cffi. setup.py runs this from the project's root."""

import sys
from pathlib import Path

from cffi import FFI

SOURCES = Path("csrc")
WINDOWS = sys.platform == "win32"

# A fused multiply-add rounds once where the scalar back end rounds twice, and replicas would drift apart.
FLAGS = ["-std=c11", "-O3", "-ffp-contract=off"]
# mingw's gcc aligns the stack to 16 bytes, yet spills wider vectors to it with moves that need more (GCC bug 54412).
# Python's headers define MS_WIN64 only for MSVC.
MINGW_FLAGS = ["-Wa,-muse-unaligned-vector-move", "-DMS_WIN64"]

ffi = FFI()
ffi.cdef("\n".join(line for line in (SOURCES / "swarm.h").read_text().splitlines() if not line.startswith("#")))
ffi.set_source(
    "swarm.codec._native",
    '#include "swarm.h"',
    sources=sorted(path.as_posix() for path in SOURCES.glob("*.c")),
    depends=sorted(path.as_posix() for path in SOURCES.glob("*.h")),
    include_dirs=[SOURCES.as_posix()],
    libraries=["m"],
    extra_compile_args=FLAGS + MINGW_FLAGS * WINDOWS,
    extra_link_args=["-static"] * WINDOWS,  # or the module would need mingw's DLLs
    py_limited_api=True,
)
