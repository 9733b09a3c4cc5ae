"""Compiles csrc/topk.cu against the shim, into a stand-in for NVIDIA's driver, and offers that as a device."""

import os
import subprocess
from pathlib import Path
from unittest.mock import patch

import torch
from cffi import FFI

from swarm.codec import cuda_driver
from swarm.codec.cuda import Kernels
from swarm.sync.gpu_codec import Device

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
FLAGS = ["-std=c++17", "-O1", "-fPIC", "-ffp-contract=off", "-Wall", "-Wextra", "-Werror", "-Wno-unknown-pragmas"]
# A fibre's jump would break a shadow stack.
FLAGS += ["-fcf-protection=none", *os.environ.get("SHIM_FLAGS", "").split()]
CHECKS = ["-fsanitize=undefined,bounds-strict,float-cast-overflow", "-fno-sanitize-recover=all"]
STREAM = 0x7F00_1234_5678  # a handle is an address, and needs more than 32 bits
CONTROLS = """
void shim_seed(unsigned seed);
void shim_remove_barrier(const char *file, int line);
size_t shim_context_depth(void);
extern double shim_newest_ptx;
extern void *shim_last_stream;
"""


def compile_scheduler(folder):
    # A tail call would give up the frame that a fibre jumps back into.
    _compile("-O2", "-fno-optimize-sibling-calls", "-c", HERE / "shim.cpp", "-o", folder / "shim.o")
    return folder / "shim.o"


def compile_kernels(folder, scheduler, sources=ROOT / "csrc", flags=CHECKS):
    inputs = ["-I", sources, "-I", sources / "cuda", scheduler, HERE / "driver.cpp"]
    _compile(*flags, "-shared", "-Wl,-Bsymbolic", *inputs, "-o", folder / "shim.so")
    return folder / "shim.so"


def _compile(*arguments):
    subprocess.run([os.environ.get("CXX", "g++"), *FLAGS, *arguments], check=True)


class ShimDevice(Device):
    """Its tensors are the CPU's. `ordinal` 0 is the only device that the shim has."""

    def __init__(self, library, ordinal=0):
        self.ffi = FFI()
        self.ffi.cdef(CONTROLS)
        self.lib = self.ffi.dlopen(str(library), self.ffi.RTLD_NODELETE)
        with patch.object(cuda_driver, "LIBRARY", str(library)):
            super().__init__(torch.device("cpu"), Kernels(ordinal))

    def stream(self):
        return STREAM

    def host_bytes(self, count):
        return torch.full((count,), 0xA5, dtype=torch.uint8)

    def empty(self, count, dtype):
        return torch.full((count * dtype.itemsize,), 0xA5, dtype=torch.uint8).view(dtype)
