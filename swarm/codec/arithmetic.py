"""In-place arithmetic on dense buffers. Factors are rounded to fp32, and so is every product and sum.

Large buffers are cut among up to `threads` threads, which changes no result.
"""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

from swarm.codec import twin
from swarm.codec.binding import NUMPY, backend, backend_pointer, check_floats, float_pointer, lib
from swarm.codec.layout import Floats
from swarm.codec.spec import BLOCK
from swarm.codec.threads import together, worth


def accumulate(into: Floats, values: Floats, weight: float, *, threads: int = 1) -> None:
    """`into += weight * values`"""
    buffers = check_floats("into", into, writable=True), check_floats("values", values, into.size)
    _apply("accumulate", buffers, threads, weight=weight)


def scale(values: Floats, factor: float, *, threads: int = 1) -> None:
    """`values *= factor`"""
    _apply("scale", [check_floats("values", values, writable=True)], threads, factor=factor)


def outer_step(
    master: Floats,
    momentum: Floats,
    merged: Floats,
    *,
    keep: float,
    gain: float,
    direct: float,
    carried: float,
    threads: int = 1,
) -> None:
    """`momentum = keep * momentum + gain * merged; master += direct * merged + carried * momentum; merged = 0`"""
    buffers = (
        check_floats("master", master, writable=True),
        check_floats("momentum", momentum, master.size, writable=True),
        check_floats("merged", merged, master.size, writable=True),
    )
    _apply("outer_step", buffers, threads, keep=keep, gain=gain, direct=direct, carried=carried)


def _apply(name: str, arrays: Sequence[Floats], threads: int, **named: float) -> None:
    """The factors are named as in the twin, and come in the order of the C."""
    size, factors = len(arrays[0]), named.values()
    parts = worth(threads, size)
    if backend() == NUMPY:
        getattr(twin, name)(*arrays, **named)
        return
    buffers, call = list(map(float_pointer, arrays)), partial(getattr(lib, f"swarm_{name}"), backend_pointer())
    if parts == 1:
        call(*buffers, size, *factors)
        return
    cuts = [*(size * part // parts // BLOCK * BLOCK for part in range(parts)), size]
    together(
        [partial(call, *(each + start for each in buffers), stop - start, *factors) for start, stop in pairwise(cuts)]
    )
