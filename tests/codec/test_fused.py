"""Each fused pass gives the bits of the separate calls that it stands for, on every back end and on several threads."""

import numpy as np
import pytest

from swarm.codec import Codec, CodecSpec, Layout, OuterStep, accumulate, native, outer_step
from swarm.errors import CodecError, NonFiniteError
from tests.codec.cases import assert_same_bits, make, normal

SIZES = (9000, 0, 7, 4096, 300, 4097)
SOME, OTHERS = np.array([1, 1, 1, 0, 1, 1], bool), np.array([1, 0, 0, 1, 0, 1], bool)
RATES = {"keep": 0.6, "gain": 0.9, "direct": 1.1, "carried": 0.7}
pytestmark = pytest.mark.usefixtures("each_backend")


@pytest.fixture(params=["topk:0.03:2", "topk:0.7:16", "dense:4", "none"])
def spec(request):
    return request.param


@pytest.fixture(params=[1, 3], ids="{} threads".format)
def codec(request, spec, monkeypatch):
    monkeypatch.setattr(native, "MIN_FLOATS_PER_THREAD", 1000)
    monkeypatch.setattr(native, "PIECE", 3000)
    return Codec(CodecSpec.parse(spec), Layout(SIZES), threads=request.param)


def vectors(count):
    """The same ones twice: for the fused pass, and for the separate calls."""
    return [[normal(sum(SIZES), seed) for seed in range(count)] for _ in range(2)]


def assert_all_same(ours, expected):
    assert_same_bits(np.concatenate(ours), np.concatenate(expected))


@pytest.mark.parametrize("decay", [0, 0.2])
def test_encoding_a_delta_decays_the_gap_of_the_used_tensors(codec, spec, decay):
    ours, (weights, replica) = vectors(2)
    assert codec.encode_delta(*ours, decay, used=SOME) == make(spec, *SIZES).encode(weights, minus=replica, used=SOME)
    for span in map(codec.layout.span, np.flatnonzero(SOME)):
        accumulate(weights[span], weights[span] - replica[span], -decay)
    assert_all_same(ours, [weights, replica])


@pytest.mark.parametrize(("stepped", "decay"), [((), 0), ((0, 1, 4), 0), ((2, 5), 0.2)])
def test_a_commit_steps_encodes_and_moves_the_replica(codec, spec, stepped, decay):
    ours, expected = vectors(4)
    plain, spans = make(spec, *SIZES), {tensor: codec.layout.span(tensor) for tensor in stepped}
    for span in spans.values():
        master, replica, momentum, merged = (each[span] for each in expected)
        accumulate(master, master - replica, -decay)
        outer_step(master, momentum, merged, **RATES)
    payload = plain.encode(expected[0], minus=None if plain.spec.exact else expected[1], used=SOME)
    (plain.assign if plain.spec.exact else plain.add)(payload, expected[1])
    steps = (OuterStep(tensor, ours[3][span], decay, RATES, ours[2][span]) for tensor, span in spans.items())
    assert codec.commit(ours[0], ours[1], SOME, steps) == payload
    assert_all_same(ours, expected)


@pytest.mark.parametrize("has_own", [False, True])
def test_applying_adds_the_commit_to_both_and_the_own_contribution_to_the_weights(codec, has_own):
    ours, (replica, weights) = vectors(2)
    up = make("topk:0.05:1", *SIZES)
    commit, own = codec.encode(normal(sum(SIZES), 5), used=SOME), up.encode(normal(sum(SIZES), 6), used=OTHERS)
    codec.add(commit, replica)
    codec.add(commit, weights)
    if has_own:
        up.add(own, weights, -0.8)
    codec.apply(commit, *ours, (up, own, -0.8) if has_own else None)
    assert_all_same(ours, [replica, weights])
    for damaged in (commit[:-1], bytes(commit) + b"\0", b""):
        with pytest.raises(CodecError):
            codec.apply(damaged, *ours, (up, own, -0.8) if has_own else None)


def test_merging_gives_each_tensors_weighted_sum(codec):
    expected, scratch = np.zeros(sum(SIZES), np.float32), np.zeros(max(SIZES), np.float32)
    uses = [SOME & OTHERS, OTHERS, OTHERS]
    weighted = [(bytes(codec.encode(normal(sum(SIZES), n), used=used)), n + 0.3) for n, used in enumerate(uses)]
    for payload, weight in weighted:
        codec.add(payload, expected, weight)
    seen = []
    for tensor, total in codec.merge(weighted, OTHERS, scratch):
        assert_same_bits(total, expected[codec.layout.span(tensor)])
        total[:] = 0
        seen.append(tensor)
    assert seen == [0, 3, 5]


def test_what_the_c_could_not_survive_is_refused():
    codec, ((master, replica, momentum, merged), _) = make("topk:0.1:2", *SIZES), vectors(4)
    for tensor, size, message in ((3, 4096, "not used"), (0, 8999, "must have 9000 elements")):
        with pytest.raises(ValueError, match=message):
            codec.commit(master, replica, SOME, [OuterStep(tensor, merged[:size], 0, RATES, momentum[:size])])
    with pytest.raises(ValueError, match="at least 9000"):
        next(codec.merge([], SOME, merged[:8999]))
    with pytest.raises(ValueError, match="same layout"):
        codec.apply(codec.encode(master), replica, master, (make("none", 5), b"\0", 1.0))
    merged[5] = np.inf
    with pytest.raises(NonFiniteError):
        codec.commit(master, replica, SOME, [OuterStep(0, merged[:9000], 0.2, RATES, momentum[:9000])])
