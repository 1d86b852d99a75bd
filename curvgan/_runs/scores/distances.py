"""Distances between two clouds of features."""

from collections.abc import Iterator
from statistics import stdev
from typing import NamedTuple

import torch
from torch import Tensor

NEIGHBOURS = 3
_CHUNK = 500
_PARTS = 5


class Gaussian(NamedTuple):
    """A Gaussian whose covariance is ``root.T @ root``."""

    mean: Tensor
    root: Tensor


def frechet_distance(first: Gaussian, second: Gaussian) -> float:
    """Return ``|m1 - m2|^2 + tr(C1 + C2 - 2 (C1 C2)^(1/2))`` (Heusel et al. 2017).

    The trace of that matrix square root is the sum of the singular values of ``R1 R2^T``. Unlike the square root
    itself, those stay real and accurate for a singular covariance, as with fewer samples than features.
    """
    overlap = torch.linalg.svdvals(first.root @ second.root.T).sum()
    spreads = first.root.square().sum() + second.root.square().sum()
    return max(float((first.mean - second.mean).square().sum() + spreads - 2 * overlap), 0.0)


class PairScores(NamedTuple):
    kid: float
    kid_error: float
    precision: float
    recall: float


def pair_scores(real: Tensor, fake: Tensor) -> PairScores:
    """Return the scores that look at pairs of samples.

    KID's standard error is estimated from disjoint parts. For precision and recall, a point lies among a set if it is
    nearer to some member than that member's third neighbour is.
    """
    of_real = _within(real)
    of_fake = _within(fake)
    across = 0.0
    among_real = torch.zeros_like(of_fake.radii, dtype=torch.bool)
    among_fake = []
    for block, radii in zip(_blocks(real, fake), of_real.radii.split(_CHUNK), strict=True):
        across += block.kernel_sum / (len(real) * len(fake))
        among_real |= (block.squared_distances <= radii[:, None]).any(0)
        among_fake.append((block.squared_distances <= of_fake.radii).any(1))
    parts = [_kid(*pair) for pair in zip(real.tensor_split(_PARTS), fake.tensor_split(_PARTS), strict=True)]
    return PairScores(
        kid=of_real.mean_kernel + of_fake.mean_kernel - 2 * across,
        kid_error=stdev(parts) / _PARTS**0.5,
        precision=int(among_real.sum()) / len(fake),
        recall=int(torch.cat(among_fake).sum()) / len(real),
    )


class _Block(NamedTuple):
    """Some rows of one cloud against all of another. The kernel is ``(a.b / d + 1)^3``."""

    kernel_sum: float
    squared_distances: Tensor


def _blocks(first: Tensor, second: Tensor) -> Iterator[_Block]:
    """Yield all pairs in blocks of rows. One matrix product gives both the kernel and the distances."""
    lengths = second.square().sum(1)
    for rows in first.split(_CHUNK):
        products = rows @ second.T
        kernel_sum = float((products / first.shape[1]).add_(1).pow_(3).sum())
        yield _Block(kernel_sum, products.mul_(-2).add_(lengths).add_(rows.square().sum(1, keepdim=True)))


class _Within(NamedTuple):
    """The kernel's mean over pairs of different points, and each point's squared distance to its third neighbour."""

    mean_kernel: float
    radii: Tensor


def _within(cloud: Tensor) -> _Within:
    total = -float((cloud.square().mean(1) + 1).pow(3).sum())
    radii = []
    for block in _blocks(cloud, cloud):
        total += block.kernel_sum
        radii.append(block.squared_distances.topk(min(NEIGHBOURS + 1, len(cloud)), largest=False).values[:, -1])
    return _Within(total / (len(cloud) * (len(cloud) - 1)), torch.cat(radii))


def _kid(real: Tensor, fake: Tensor) -> float:
    across = sum(block.kernel_sum for block in _blocks(real, fake)) / (len(real) * len(fake))
    return _within(real).mean_kernel + _within(fake).mean_kernel - 2 * across


def sliced_distance(first: Tensor, second: Tensor) -> float:
    """The Wasserstein-1 distance between two sets of projections, averaged over the lines, which are the columns."""
    count = min(len(first), len(second))
    # The larger side is thinned after sorting, since its first rows may all be of one class.
    levels = (torch.arange(count, device=first.device) + 0.5) / count
    ours, theirs = (side.sort(0).values[(levels * len(side)).long()] for side in (first, second))
    return float((ours - theirs).abs().mean())
