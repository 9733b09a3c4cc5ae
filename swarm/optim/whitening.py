"""Whitening of a matrix's pseudo-gradient, after IsoLoCo (arXiv 2607.03011): its singular values are made about equal.

The mean of many workers' deltas is dominated by the few directions in which all of them moved. Those need no outer
learning rate above 1, while the many others add up and need a large one. Whitening lets one learning rate serve both.
"""

import math

import torch
from torch import Tensor

# A matrix is whitened in bands of at most this many rows, so that the cost of a parameter does not grow with the width.
_BAND = 128
_QUINTIC, _ITERATIONS = (3.4445, -4.7750, 2.0315), 4  # Muon's, which takes singular values to between 0.7 and 1.2
_NONE_UP_TO, _FULL_FROM = 4, 8


def derived_strength(effective_workers: float) -> float:
    """A few workers gain nothing from whitening."""
    return min(1.0, max(0.0, (effective_workers - _NONE_UP_TO) / (_FULL_FROM - _NONE_UP_TO)))


def whiten(matrix: Tensor, strength: float) -> None:
    """In place, and at the same Frobenius norm. A `strength` below 1 goes that fraction of the way."""
    if not (norm := float(matrix.norm())):
        return
    wide = matrix if matrix.shape[0] <= matrix.shape[1] else matrix.T
    white = torch.empty_like(wide)
    count = math.ceil(len(wide) / _BAND)
    for band, white_band in zip(wide.tensor_split(count), white.tensor_split(count), strict=True):
        torch.mm(_inverse_root(band @ band.T), band, out=white_band)
    wide.lerp_(white.mul_(norm / (float(white.norm()) or 1.0)), strength)
    matrix.mul_(norm / (float(matrix.norm()) or 1.0))


def _inverse_root(gram: Tensor) -> Tensor:
    """Newton-Schulz on a band's small Gram matrix, so that the band itself is multiplied only twice."""
    a, b, c = _QUINTIC
    scale = float(gram.double().norm())  # at least its largest eigenvalue
    if scale < torch.finfo(gram.dtype).tiny:
        return torch.zeros_like(gram)
    gram, root = gram / scale, None
    for left in reversed(range(_ITERATIONS)):
        factor = torch.addmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal().add_(a)
        root = factor if root is None else factor @ root
        if left:
            gram = factor @ gram @ factor
    assert root is not None
    return root / math.sqrt(scale)
