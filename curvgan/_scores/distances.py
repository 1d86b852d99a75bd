"""Distances between two clouds of features."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

NEIGHBOURS = 3
_CHUNK = 500


class Gaussian(NamedTuple):
    """Its covariance is ``root.T @ root``."""

    mean: Tensor
    root: Tensor


def frechet_distance(first: Gaussian, second: Gaussian) -> float:
    """``|m1 - m2|^2 + tr(C1 + C2 - 2 (C1 C2)^(1/2))`` (Heusel et al. 2017).

    The trace of that root is the sum of the singular values of ``R1 R2^T``. Unlike a matrix root, those stay real and
    accurate where a covariance is singular, as it is with fewer samples than features.
    """
    overlap = torch.linalg.svdvals(first.root @ second.root.T).sum()
    spreads = first.root.square().sum() + second.root.square().sum()
    return max(float((first.mean - second.mean).square().sum() + spreads - 2 * overlap), 0.0)


def kid(x: Tensor, y: Tensor, parts: int = 5) -> tuple[float, float]:
    """The unbiased squared MMD under the kernel ``(a.b / d + 1)^3``, and a standard error from disjoint parts."""

    def mean_kernel(a: Tensor, b: Tensor) -> float:
        total = sum(float((rows @ b.T / a.shape[1] + 1).pow(3).sum()) for rows in a.split(_CHUNK))
        if a is b:
            return (total - float((a.square().mean(1) + 1).pow(3).sum())) / (len(a) * (len(a) - 1))
        return total / (len(a) * len(b))

    def mmd(a: Tensor, b: Tensor) -> float:
        return mean_kernel(a, a) + mean_kernel(b, b) - 2 * mean_kernel(a, b)

    estimates = torch.tensor([mmd(a, b) for a, b in zip(x.tensor_split(parts), y.tensor_split(parts), strict=True)])
    return mmd(x, y), float(estimates.std()) / parts**0.5


def share_within(points: Tensor, cloud: Tensor) -> float:
    """Of the points, those that are nearer to some member of the cloud than its third neighbour is."""

    def distances(of: Tensor) -> Iterable[Tensor]:
        return (torch.cdist(rows, cloud) for rows in of.split(_CHUNK))

    radii = torch.cat([part.kthvalue(NEIGHBOURS + 1, 1).values for part in distances(cloud)])
    return float(torch.cat([(part <= radii).any(1) for part in distances(points)]).double().mean())


def sliced_distance(first: Tensor, second: Tensor) -> float:
    """The Wasserstein-1 distance between two sets of projections, averaged over the lines, which are the columns."""
    count = min(len(first), len(second))
    return float((first[:count].sort(0).values - second[:count].sort(0).values).abs().mean())
