"""The baselines' own arithmetic: a fault in it would flatter swarm."""

import pytest
import torch

from benchmarks.diloco import dequantize, quantize
from benchmarks.sparseloco import Sparse, SparseLoCo, TopK, tiled


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(("tiles", "size", "kept"), [(12, 4096, 128), (10, 832, 128), (2, 64, 128), (3, 4096, 1)])
def test_sparseloco_sends_each_tiles_largest_values_as_the_means_of_two_bins(tiles, size, kept):
    values, codec = normal(tiles * size), TopK(tiles, size, kept)
    indices, sent = codec.decode(codec.encode(values))
    largest = values.view(tiles, size).abs().topk(min(kept, size)).indices + size * torch.arange(tiles)[:, None]
    assert indices.tolist() == sorted(largest.flatten().tolist())
    levels = sent.abs().unique()
    assert sent.sign().equal(values[indices].sign()) and len(levels) == 2
    for level in levels:
        assert float(values[indices][sent.abs() == level].abs().mean()) == pytest.approx(float(level))


def test_sparseloco_takes_nine_bits_for_a_value_whatever_the_values():
    codec = TopK(12, 4096, 128)
    assert len(codec.encode(normal(12 * 4096))) == len(codec.encode(torch.zeros(12 * 4096))) == 8 + 12 * 128 * 9 // 8


def test_a_tile_is_a_square_of_the_matrix():
    matrix = normal(128, 192)
    assert tiled(matrix)[1, 2].equal(matrix[64:, 128:]) and tiled(normal(65, 128)).shape == (5, 2, 13, 64)


def test_sparselocos_ranks_agree_and_error_feedback_delivers_each_delta_in_the_end():
    shapes = [(128, 64), (65, 64), (64,)]
    weights = [[torch.zeros(shape) for shape in shapes] for _ in range(2)]
    ranks = [SparseLoCo(each, Sparse(1, outer_lr=0.5, error_decay=1.0)) for each in weights]
    for own in weights:
        for tensor in own:
            tensor += normal(*tensor.shape)
    for _ in range(200):
        messages = [each.encode() for each in ranks]
        for rank, each in enumerate(ranks):
            each.apply(messages, rank)
    for shape, first, second in zip(shapes, *weights, strict=True):
        assert first.equal(second)
        torch.testing.assert_close(first, 0.5 * normal(*shape), atol=5e-3, rtol=0)


def test_dilocos_eight_bits_are_within_half_a_level():
    values = torch.cat([torch.zeros(512), normal(700)])
    assert (sent := quantize(values)).nbytes == 3 * 516
    assert (dequantize(sent, len(values)) - values).abs().max() <= values.abs().max() / 254 * 1.001


def test_sparseloco_takes_a_values_mean_over_the_ranks_that_sent_it():
    first, second = weights = torch.zeros(2, 64)
    ranks = [SparseLoCo([each], Sparse(1, kept=2)) for each in weights]
    first[:2], second[1:3] = 1.0, 3.0
    messages = [each.encode() for each in ranks]
    ranks[0].apply(messages, 0)
    assert first[:4].tolist() == [1, 2, 3, 0]
