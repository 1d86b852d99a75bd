"""Walks between noise vectors, for any sample function that draws them with ``torch.randn``."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from curvgan._core.errors import CurvganError
from curvgan._core.types import Args, Kwargs, TorchFunction
from curvgan._torch.intercept import OnEachCall


def walking(draw: Callable[[], Tensor], frames: int) -> Tensor:
    """Call ``draw`` with its noise replaced, so that each group of ``frames`` rows moves from one noise vector to
    another.
    """
    lengths: list[int] = []

    def walk(func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
        result = func(*args, **kwargs)
        if func in (torch.randn, torch.randn_like) and result.dim() > 1 and len(result) >= frames:
            lengths.append(len(result))
            return _walks(result, frames)
        return result

    with OnEachCall(walk):
        samples = draw()
    if len(samples) not in lengths:
        raise CurvganError(
            f"This model cannot be interpolated: its sample function must draw torch.randn with one row for each "
            f"sample, and give at least {frames}."
        )
    return samples[: len(samples) // frames * frames]


def _walks(noise: Tensor, frames: int) -> Tensor:
    """Independent Gaussian vectors are nearly orthogonal, so a quarter circle keeps the distribution."""
    whole = len(noise) // frames * frames
    angles = torch.linspace(0, math.pi / 2, frames).to(noise)
    rows = noise[:whole].unflatten(0, (-1, frames))
    angles = angles.view(-1, *[1] * (noise.dim() - 1))
    return torch.cat([(rows[:, :1] * angles.cos() + rows[:, -1:] * angles.sin()).flatten(0, 1), noise[whole:]])
