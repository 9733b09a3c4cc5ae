"""Loads the extension if there is one, chooses the back end, and checks arrays before C sees their addresses."""

import functools
import logging
import os
from typing import Any

import numpy as np

from swarm.codec.layout import Floats
from swarm.errors import UsageError

log = logging.getLogger(__name__)

NUMPY = "numpy"
FASTEST_FIRST = ("avx512", "avx2", "neon", "scalar", NUMPY)

ffi: Any = None
lib: Any = None
_why_missing = ""
try:
    import swarm.codec._native as _native
except ImportError as error:
    _why_missing = str(error)
else:
    ffi, lib = _native.ffi, _native.lib


def available_backends() -> list[str]:
    """The back ends that this build and this processor can run, fastest first."""
    return [name for name in FASTEST_FIRST if name == NUMPY or (lib and lib.swarm_backend_named(name.encode()))]


@functools.cache
def backend() -> str:
    """The back end in use: the fastest, unless SWARM_SIMD named another when this was first called."""
    available, wish = available_backends(), os.environ.get("SWARM_SIMD")
    if wish and wish not in available:
        problem = "which this machine cannot run" if wish in FASTEST_FIRST else "which is not a back end"
        raise UsageError(f"SWARM_SIMD is {wish!r}, {problem}: unset it, or use one of {', '.join(available)}")
    if not wish and not lib:
        log.warning(
            "the C codec is missing (%s), so swarm uses numpy, which sends the same bytes but is much slower: "
            "install gcc or clang and Python's headers, then reinstall swarm with SWARM_NATIVE=require",
            _why_missing,
        )
    return wish or available[0]


def backend_pointer() -> Any:
    return lib.swarm_backend_named(backend().encode())


def float_pointer(checked: Floats | None) -> Any:
    """It keeps the array alive."""
    return ffi.NULL if checked is None else ffi.from_buffer("float[]", checked)


def check_floats(name: str, array: Floats, size: int | None = None, *, writable: bool = False) -> Floats:
    """Returns an array that has passed every check that C relies on."""
    if not isinstance(array, np.ndarray):
        raise ValueError(f"{name} must be a numpy array, not {type(array).__name__}")
    if array.dtype != np.float32 or array.ndim != 1:
        raise ValueError(f"{name} must be 1-D float32, not {array.ndim}-D {array.dtype}")
    if size is not None and array.size != size:
        raise ValueError(f"{name} must have {size} elements, not {array.size}")
    if not (array.flags.c_contiguous and array.flags.aligned):
        raise ValueError(f"{name} must be contiguous and aligned")
    if writable and not array.flags.writeable:
        raise ValueError(f"{name} must be writable")
    return array
