"""Finds out, by trying it, which entries a linear operator mixes along each axis of an image.

Paddings, poolings, interpolations and their adjoints all act on each axis by a sparse matrix of its own. Reading
those off PyTorch's operator gives its very conventions at the edges, for every mode and option.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from curvgan._compiler.codegen.cpp.builder import Declined, require

_PERIODS = 1, 2, 4, 8, 16, 32, 64
_MOST_ENTRIES = 1 << 26  # The trial images together have at most this many entries.


class Taps(NamedTuple):
    """The source entries that each result along one axis mixes, and their weights. Rows are filled up with zeros."""

    places: Tensor
    weights: Tensor

    def compacted(self) -> "Taps":
        """Return the same taps with no more columns than the fullest row needs."""
        order = (self.weights == 0).argsort(dim=1, stable=True)[:, : max(int(self.weights.count_nonzero(1).max()), 1)]
        places = self.places.gather(1, order)
        weights = self.weights.gather(1, order)
        return Taps(torch.where(weights != 0, places, places[:, :1]), weights)

    def applied(self, x: Tensor, axis: int) -> Tensor:
        return (x.movedim(axis, -1)[..., self.places] * self.weights).sum(-1).movedim(-1, axis)


def taps_of(operator: Callable[[Tensor], Tensor], sides: Sequence[int], dtype: torch.dtype) -> list[Taps]:
    """Find each axis's taps.

    ``operator`` takes a stack of images with these sides. It is declined unless the taps reproduce it on a random
    image.
    """
    noise = torch.rand(1, *sides, dtype=dtype, device="cpu", generator=torch.Generator().manual_seed(0))
    expected = operator(noise)[0]
    flat = operator(torch.ones_like(noise))[0]
    anchor = [int(place) for place in torch.unravel_index(flat.abs().argmax(), flat.shape)]
    require(flat[tuple(anchor)])
    for period in _PERIODS:
        require(2 * period * max(noise.numel(), flat.numel()) <= _MOST_ENTRIES)
        found = [_along(operator, noise, axis, anchor, period) for axis in range(len(sides))]
        # Each axis was read with the other axes' sums in it, so all but the first are divided by the whole sum.
        found[1:] = [own._replace(weights=own.weights / flat[tuple(anchor)]) for own in found[1:]]
        mixed = noise[0]
        for axis, taps in enumerate(found):
            mixed = taps.applied(mixed, axis)
        if (mixed - expected).abs().max() <= 32 * torch.finfo(dtype).eps * flat.abs().max():
            return found
    raise Declined


def _along(operator: Callable[[Tensor], Tensor], like: Tensor, axis: int, anchor: Sequence[int], period: int) -> Taps:
    """Read one axis's taps off two *combs*, which are images that are zero except at every ``period``-th entry.

    If a result meets only one such tooth, a comb of ones gives its weight, and a comb of rising teeth gives its place.
    """
    side = like.shape[1 + axis]
    places = torch.arange(side, device="cpu")
    offsets = torch.arange(min(period, side), device="cpu")[:, None]
    combs = (places % period == offsets).to(like.dtype)
    probes = torch.cat([combs, combs * (places // period)])
    images = probes.view(len(probes), *(side if own == axis else 1 for own in range(like.dim() - 1)))
    line = [slice(None) if own == axis else place for own, place in enumerate(anchor)]
    weights, moments = operator(images.expand(-1, *like.shape[1:]).contiguous())[(slice(None), *line)].chunk(2)
    teeth = torch.where(weights != 0, moments / weights, 0).round().long()
    return Taps((teeth * period + offsets).clamp(0, side - 1).T, weights.T)
