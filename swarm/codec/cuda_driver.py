"""Loads PTX and launches its kernels through NVIDIA's driver, which is all of CUDA that this needs."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from swarm.errors import SwarmError

LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"

# cuda.h maps some names to a _v2, and the library keeps an older function under the plain name.
_DECLARATIONS = """
int cuInit(unsigned flags);
int cuGetErrorString(int status, const char **text);
int cuDeviceGet(int *device, int ordinal);
int cuDevicePrimaryCtxRetain(void **context, int device);
int cuCtxPushCurrent_v2(void *context);
int cuCtxPopCurrent_v2(void **context);
int cuModuleLoadData(void **module, const char *image);
int cuModuleGetFunction(void **function, void *module, const char *name);
int cuLaunchKernel(void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                   unsigned block_y, unsigned block_z, unsigned shared_bytes, void *stream, void **parameters,
                   void **extra);
"""
_UNSUPPORTED_PTX_VERSION = 222


class CudaError(SwarmError):
    """The CUDA codec is missing, does not launch, or differs from the host's."""


class Module:
    """PTX on one GPU. It lives in that GPU's primary context, as torch's memory and streams do, and is never unloaded.

    The driver compiles the PTX for the GPU, and keeps the result in a cache on disk.
    """

    def __init__(self, ptx: bytes, ordinal: int) -> None:
        self._ffi, self._driver = _open(LIBRARY)
        self._functions: dict[str, Any] = {}
        self._call("cuInit", 0)
        self._context = self._get("void *", "cuDevicePrimaryCtxRetain", self._get("int", "cuDeviceGet", ordinal))
        with self._in_context():
            self._module = self._get("void *", "cuModuleLoadData", ptx)

    def launch(
        self, name: str, blocks: int, threads: int, shared_bytes: int, stream: int, *parameters: int | float
    ) -> None:
        """Queues a kernel on the stream. An int is passed in 64 bits, as an address is, and a float as a double."""
        if not blocks:
            return
        ffi = self._ffi
        cells = [ffi.new("double *" if isinstance(each, float) else "uint64_t *", each) for each in parameters]
        with self._in_context():
            if name not in self._functions:
                self._functions[name] = self._get("void *", "cuModuleGetFunction", self._module, name.encode())
            shape = blocks, 1, 1, threads, 1, 1, shared_bytes
            self._call("cuLaunchKernel", self._functions[name], *shape, ffi.cast("void *", stream), cells, ffi.NULL)

    @contextmanager
    def _in_context(self) -> Iterator[None]:
        """The thread's own context, which is torch's current device, comes back afterwards."""
        self._call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self._driver.cuCtxPopCurrent_v2(self._ffi.new("void **"))

    def _get(self, kind: str, function: str, *arguments: object) -> Any:
        """Calls a function that writes its result through its first parameter."""
        self._call(function, result := self._ffi.new(f"{kind} *"), *arguments)
        return result[0]

    def _call(self, function: str, *arguments: object) -> None:
        if not (status := getattr(self._driver, function)(*arguments)):
            return
        text = self._ffi.new("const char **")
        is_known = not self._driver.cuGetErrorString(status, text)
        reason = str(self._ffi.string(text[0]), "ascii", "replace").rstrip(".") if is_known else f"error {status}"
        way_out = "; update the NVIDIA driver" if status == _UNSUPPORTED_PTX_VERSION else ""
        raise CudaError(f"{function} failed: {reason}{way_out}")


@cache
def _open(library: str) -> tuple[Any, Any]:
    from cffi import FFI  # with its parser of C, which only a GPU's worker needs

    ffi = FFI()
    ffi.cdef(_DECLARATIONS)
    try:
        return ffi, ffi.dlopen(library)
    except OSError:
        raise CudaError(f"cannot load {library}, which comes with the NVIDIA driver") from None
