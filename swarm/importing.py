"""Importing torch makes a million objects and no garbage. Searching them for it takes a third of a process's start."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module


@contextmanager
def uncollected() -> Iterator[None]:
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def load_torch() -> None:
    """For a process that is swarm's own: what it holds by now, and at its exit, is never searched."""
    with uncollected():
        import_module("torch")
        gc.freeze()
    atexit.register(gc.freeze)
