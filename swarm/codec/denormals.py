"""fp32 arithmetic in numpy that keeps denormals, even on a thread that flushes them.

The C sets the processor's mode, which Python cannot. So the results that flushing may have changed are computed again
in fp64, where no fp32 is denormal, and converted through their bits. fp64 has over twice the digits of fp32, so a sum,
product or quotient that is rounded to one and then to the other equals the one that is rounded once.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from swarm.codec.layout import Floats

_UNIT = math.ldexp(1, -149)  # a denormal is a whole number of these
_SMALLEST_NORMAL = math.ldexp(1, -126)
_KEY_NORMAL, _KEY_SAFE, _KEY_INFINITE = 0x0080_0000, 27 << 23, 0x7F80_0000  # no denormal can move 2 ** -100
_PROBE = np.ones(1, np.uint32).view(np.float32)


def exactly(operation: np.ufunc, left: Floats, right: Floats) -> Floats:
    """Adds, subtracts, multiplies or divides two 1-D arrays, of which one may have a single element."""
    result: Floats = operation(left, right)
    if not _is_flushing():
        return result
    keys = result.view(np.uint32) & 0x7FFF_FFFF
    (doubtful,) = ((keys < _KEY_SAFE) | (keys >= _KEY_INFINITE)).nonzero()
    if len(doubtful):
        operands = (widened(each if len(each) == 1 else each[doubtful]) for each in (left, right))
        result[doubtful] = _narrowed(operation(*operands))
    return result


def single(factor: float) -> Floats:
    """The nearest fp32, in an array of its own."""
    return _narrowed(np.array([factor], np.float64))


def widened(values: Floats) -> NDArray[np.float64]:
    """The same numbers in fp64."""
    wide = values.astype(np.float64)
    if not _is_flushing():
        return wide
    keys = values.view(np.uint32) & 0x7FFF_FFFF
    return np.where(keys < _KEY_NORMAL, np.copysign(keys * _UNIT, wide), wide)


def _is_flushing() -> bool:
    return (_PROBE + _PROBE).tobytes() == bytes(4)


def _narrowed(wide: NDArray[Any]) -> Floats:
    values, tiny = wide.astype(np.float32), np.abs(wide) < _SMALLEST_NORMAL
    units = np.rint(np.abs(wide[tiny]) / _UNIT).astype(np.uint32)
    values.view(np.uint32)[tiny] = np.signbit(wide[tiny]).astype(np.uint32) << 31 | units
    return values
