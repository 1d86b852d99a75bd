"""Mixtures of narrow Gaussians in the plane."""

import torch
from torch import Tensor

from curvgan._core.errors import CurvganError

_DEVIATIONS = {"ring": 0.01, "grid": 0.02}


def mixture_modes(name: str) -> Tensor:
    """Return the centres of a mixture of Gaussians.

    Args:
        name: ``"ring"`` for 8 centres on the unit circle, or ``"grid"`` for 5 by 5 centres from -1 to 1.

    Returns:
        A tensor with a row for each centre.

    Examples:
        >>> curvgan.data.mixture_modes("grid").shape
        torch.Size([25, 2])
    """
    if name not in _DEVIATIONS:
        raise CurvganError(f"Unknown mixture {name!r}. Choose 'ring' or 'grid'.")
    if name == "grid":
        return torch.cartesian_prod(*[torch.linspace(-1, 1, 5)] * 2)
    angles = torch.arange(8) * torch.pi / 4
    return torch.stack([angles.cos(), angles.sin()], 1)


def mixture(name: str, count: int) -> Tensor:
    """Draw points from a mixture of Gaussians, with PyTorch's global random generator.

    Args:
        name: ``"ring"``, whose Gaussians have a standard deviation of 0.01, or ``"grid"``, with 0.02.
        count: The number of points.

    Returns:
        A tensor of shape ``(count, 2)``.

    Examples:
        >>> real = curvgan.data.mixture("ring", 64)
    """
    modes = mixture_modes(name)
    return modes[torch.randint(len(modes), (count,))] + _DEVIATIONS[name] * torch.randn(count, 2)


def shares_of_modes(name: str, points: Tensor) -> Tensor:
    """Return the share of the points that lies within 0.1 of each centre of a mixture.

    Args:
        name: ``"ring"`` or ``"grid"``.
        points: A tensor of shape ``(count, 2)``.

    Returns:
        A tensor with one share for each centre.

    Examples:
        >>> from curvgan import studies
        >>> studies.shares_of_modes("ring", curvgan.data.mixture_modes("ring")[:2]).tolist()
        [0.5, 0.5, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0]
    """
    return (torch.cdist(points.float().cpu(), mixture_modes(name)) < 0.1).float().mean(0)


def modes_held(name: str, points: Tensor) -> int:
    """Count the Gaussians that have, within 0.1 of their centre, at least a sixth of their share of these points."""
    shares = shares_of_modes(name, points)
    return int((shares >= 1 / (6 * len(shares))).sum())
