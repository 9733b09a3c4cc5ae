"""Inputs and small tools that the codec's tests share."""

from contextlib import contextmanager

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st

from swarm.codec import Codec, CodecSpec, Layout
from swarm.codec.spec import VALUE_BITS

LARGEST, SMALLEST_NORMAL = np.finfo(np.float32).max, np.finfo(np.float32).smallest_normal
LOSSY = [f"{kind}:{bits}" for kind in ("topk:0.1", "dense") for bits in VALUE_BITS]


def examples(count):
    return settings(max_examples=count, derandomize=True, deadline=None, database=None)


def make(spec, *sizes):
    return Codec(CodecSpec.parse(spec), Layout(sizes))


def normal(n, seed=0):
    return np.random.default_rng(seed).standard_normal(n, dtype=np.float32)


def decode(codec, payload):
    decoded = np.zeros(codec.layout.size, np.float32)
    codec.assign(payload, decoded)
    return decoded


def round_trip(spec, values):
    codec = make(spec, len(values))
    return decode(codec, codec.encode(values))


def assert_same_bits(actual, expected):
    np.testing.assert_array_equal(actual.view(np.uint32), expected.view(np.uint32))


@contextmanager
def flushing(on=True):
    import torch  # only here, so that the golden bytes can be checked on a system without it

    if on and not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush denormals")
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


def _keys(low, high):
    return lambda rng, n: rng.integers(low, high, n, dtype=np.uint32).view(np.float32)


MAGNITUDES = {
    "normal": lambda rng, n: rng.standard_normal(n),
    "ties": lambda rng, n: rng.integers(0, 4, n),
    "constant": lambda rng, n: np.full(n, rng.random()),
    "zeros": lambda rng, n: np.zeros(n),
    "mostly zeros": lambda rng, n: rng.standard_normal(n) * (rng.random(n) < 0.01),
    "few zeros": lambda rng, n: rng.standard_normal(n) * (rng.random(n) < 0.99),
    "rows": lambda rng, n: rng.standard_normal(n) * np.repeat(10.0 ** rng.integers(-9, 6, n // 200 + 1), 200)[:n],
    "any exponent": _keys(0, 0x7F80_0000),
    "around denormal": _keys(0, 0x0100_0000),
    "just normal": _keys(0x007F_FFFE, 0x0080_0003),
    "around one": _keys(0x3F7F_FFFE, 0x3F80_0002),
    "near largest": _keys(0x7F70_0000, 0x7F80_0000),
    "extremes": lambda rng, n: rng.choice([LARGEST, SMALLEST_NORMAL, 1.0], n),
}


@st.composite
def floats(draw, n):
    """Finite, in up to three stretches of different character. A seed fills them, as Hypothesis would be too slow."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    kinds = draw(st.lists(st.sampled_from(sorted(MAGNITUDES)), min_size=1, max_size=3))
    lengths = rng.multinomial(n, rng.dirichlet([1] * len(kinds)))
    parts = [MAGNITUDES[kind](rng, length).astype(np.float32) for kind, length in zip(kinds, lengths, strict=True)]
    return np.concatenate(parts) * rng.choice(np.float32([-1, 1]), n)


densities = st.sampled_from([0.0001, 0.001, 0.03, 0.1, 0.5, 0.9, 1.0]) | st.floats(0.0001, 1)
specs = st.sampled_from(["none", *LOSSY]) | st.builds("topk:{}:{}".format, densities, st.sampled_from(VALUE_BITS))
lengths = st.integers(0, 70) | st.integers(0, 9000) | st.sampled_from([4095, 4096, 4097, 12288])
factors = st.sampled_from([1.0, -1.0, 0.0, 0.9, 1 / 3, 1e-40])


@st.composite
def messages(draw):
    """A codec, values for it, and a mask of used tensors or None."""
    sizes = draw(st.lists(lengths, min_size=1, max_size=3))
    used = draw(st.none() | st.lists(st.booleans(), min_size=len(sizes), max_size=len(sizes)).map(np.array))
    return make(draw(specs), *sizes), draw(floats(sum(sizes))), used
