"""The global random generators of torch, numpy and Python, from which dropout and augmentation draw."""

import random
import secrets
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_apart() -> None:
    """A Task's file seeds every process alike, so without this all workers and ranks would make the same draws."""
    torch.manual_seed(secrets.randbits(63))
    np.random.seed([secrets.randbits(32) for _ in range(4)])
    random.seed(secrets.randbits(128))


@contextmanager
def forked(device: torch.device | None = None) -> Iterator[None]:
    """Puts the generators back afterwards: a function that builds a model in mid-run may well seed them all."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[device] if device and device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
