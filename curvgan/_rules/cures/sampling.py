"""``grid_sample`` in elementary operators. Its second derivative is missing on cuDNN and in older releases."""

import math
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from curvgan._rules.cures.grafting import cure
from curvgan._rules.routing import Rules

_CUBIC = -0.75


def _grid_sample(
    input: Tensor, grid: Tensor, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool | None = None
) -> Any:
    sizes = input.shape[2:]
    corners = bool(align_corners)
    coordinates = grid.to(torch.promote_types(input.dtype, torch.float32)).flatten(1, -2).unbind(-1)[::-1]
    axes = [_taps(x, size, mode, padding_mode, corners) for x, size in zip(coordinates, sizes, strict=True)]
    pixels = input.flatten(2)
    total = 0
    for taps in product(*axes):
        index: Any = sum(position * math.prod(sizes[axis + 1 :]) for axis, (position, _) in enumerate(taps))
        weight: Any = math.prod(weight for _, weight in taps)
        total = total + pixels.gather(2, index[:, None].expand(-1, input.shape[1], -1)) * weight[:, None]
    return total


def _taps(x: Tensor, size: int, mode: str, padding: str, corners: bool) -> list[tuple[Tensor, Tensor]]:
    """The pixels along one axis that a coordinate in [-1, 1] reads, with their weights."""
    x = (x + 1) * (size - 1) / 2 if corners else ((x + 1) * size - 1) / 2
    if mode != "bicubic":
        x = _inside(x, size, padding, corners)
    left = x.detach().floor()
    t = x - left
    if mode == "nearest":
        taps = [(x.detach().round(), 1 + 0 * t)]
    elif mode == "bilinear":
        taps = [(left, 1 - t), (left + 1, t)]
    else:
        weights = _far(1 + t), _near(t), _near(1 - t), _far(2 - t)
        taps = [(_inside(left + offset, size, padding, corners), w) for offset, w in enumerate(weights, -1)]
    return [(at.long().clamp(0, size - 1), weight * ((at >= 0) & (at < size))) for at, weight in taps]


def _inside(x: Tensor, size: int, padding: str, corners: bool) -> Tensor:
    if padding == "zeros":
        return x
    low, span = (0, size - 1) if corners else (-0.5, size)
    if padding == "reflection" and span > 0:
        x = low + span - ((x - low) % (2 * span) - span).abs()
    return torch.where((x > 0) & (x < size - 1), x, x.detach().clamp(0, size - 1))


def _near(d: Tensor) -> Tensor:
    return ((_CUBIC + 2) * d - (_CUBIC + 3)) * d * d + 1


def _far(d: Tensor) -> Tensor:
    return _CUBIC * (((d - 5) * d + 8) * d - 4)


RULES: Rules = {F.grid_sample: cure(_grid_sample)}
