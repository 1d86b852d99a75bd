"""Looks for NaN and infinity with few kernels, and with at most one wait for the device."""

import math
from collections.abc import Sequence
from itertools import filterfalse
from operator import attrgetter, methodcaller

import torch
from torch import Tensor


def extremes_of(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return each tensor's minimum and maximum, or a scalar itself. They are finite only if all of its entries are."""
    return [end for tensor in tensors if tensor.numel() for end in (tensor.aminmax() if tensor.dim() else [tensor])]


def values_of(scalars: Sequence[Tensor]) -> list[float]:
    """Read scalars together. Some may lie on the host."""
    if not scalars:
        return []
    device = next(filterfalse(attrgetter("is_cpu"), scalars), scalars[0]).device
    return torch.stack(list(map(methodcaller("to", device), scalars))).tolist()


def all_finite(tensors: Sequence[Tensor]) -> bool:
    return all(map(math.isfinite, values_of(extremes_of(tensors))))
