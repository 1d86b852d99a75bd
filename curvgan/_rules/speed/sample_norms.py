"""Instance, group and layer normalisation for a trace. PyTorch's versions would convert from channels-last and back.

With the symbols of ``batch_norm.py``, the first derivative is ``r P g``. Here ``h`` and ``r`` are both results of the
Function, so autograd takes all further derivatives of that formula through them.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Extent(NamedTuple):
    """The entries that share their statistics: all along the last ``axes`` axes, in groups of ``channels`` neighbouring
    channels.
    """

    axes: int
    channels: int = 1

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        variances, means = torch.var_mean(x, list(range(-self.axes, 0)), correction=0, keepdim=True)
        if self.channels == 1:
            return variances, means
        mean = self._shared(means)
        return self._shared(variances + (means - mean).square()), mean

    def mean(self, x: Tensor) -> Tensor:
        """Return each group's mean.

        Each channel's mean is taken first, so that the long loop can be vectorised across channels.
        """
        return self._shared(x.mean(list(range(-self.axes, 0)), keepdim=True))

    def _shared(self, means: Tensor) -> Tensor:
        if self.channels == 1:
            return means
        groups = means.reshape(len(means), -1, self.channels)
        return groups.mean(2, keepdim=True).expand(groups.shape).reshape(means.shape)


def standardised(x: Tensor, extent: Extent, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """Normalise ``x``. The weight and the bias are broadcast against it."""
    h, _ = _Standardised.apply(x.to(torch.promote_types(x.dtype, torch.float32)), extent, eps)
    # A later call may change the result in place, and the backward pass reads h.
    y = h.clone() if weight is None else h * weight
    return (y if bias is None else y + bias).to(x.dtype)


def standardised_channels(x: Tensor, channels: int, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    weight, bias = (None if own is None else own.view((-1,) + (1,) * (x.dim() - 2)) for own in (weight, bias))
    return standardised(x, Extent(x.dim() - 2, channels), weight, bias, eps)


class _Standardised(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, extent: Extent, eps: float) -> tuple[Tensor, Tensor]:
        variance, mean = extent.moments(x)
        r = (variance + eps).rsqrt()
        ctx.save_for_backward(h := (x - mean) * r, r)
        ctx.extent = extent
        return h, r

    @staticmethod
    def backward(ctx: Any, g: Tensor, for_r: Tensor) -> tuple[Tensor, None, None]:
        h, r = ctx.saved_tensors
        extent = ctx.extent
        along_h = extent.mean(g * h) + extent.mean(for_r * r) / math.prod(h.shape[-extent.axes :])
        return r * (g - extent.mean(g) - h * along_h), None, None
