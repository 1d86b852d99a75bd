"""Looks for NaN and infinity with few kernels, and with at most one wait for the device."""

from collections.abc import Sequence

import torch
from torch import Tensor


def extremes_of(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return each tensor's minimum and maximum. They are finite only if all of its entries are."""
    return [extreme for tensor in tensors if tensor.numel() for extreme in tensor.aminmax()]


def all_finite(tensors: Sequence[Tensor]) -> bool:
    extremes = extremes_of(tensors)
    return not extremes or bool(torch.stack(extremes).isfinite().all())
