"""Mixtures of narrow Gaussians in the plane."""

import torch
from torch import Tensor

from curvgan._errors import CurvganError

_DEVIATIONS = {"ring": 0.01, "grid": 0.02}


def mixture_modes(name: str) -> Tensor:
    """The centres of ``"ring"``, 8 on the unit circle, or of ``"grid"``, 5 by 5 in [-1, 1] squared."""
    if name not in _DEVIATIONS:
        raise CurvganError(f"Unknown mixture {name!r}. Choose 'ring' or 'grid'.")
    if name == "grid":
        return torch.cartesian_prod(*[torch.linspace(-1, 1, 5)] * 2)
    angles = torch.arange(8) * torch.pi / 4
    return torch.stack([angles.cos(), angles.sin()], 1)


def mixture(name: str, count: int) -> Tensor:
    """Draw points. The deviation is 0.01 on the ring and 0.02 on the grid."""
    modes = mixture_modes(name)
    return modes[torch.randint(len(modes), (count,))] + _DEVIATIONS[name] * torch.randn(count, 2)
