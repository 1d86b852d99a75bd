"""Instance normalisation for a trace. As a BatchNorm of one sample it would leave channels-last, and come back.

With ``batch_norm.py``'s symbols, the first derivative is ``r P g``. Here ``h`` and ``r`` are both results, so autograd
takes all further derivatives of that formula through them.
"""

from typing import Any

import torch
from torch import Tensor


def standardised_instances(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    channel = (-1,) + (1,) * (x.dim() - 2)
    h, _ = _Standardised.apply(x.to(torch.promote_types(x.dtype, torch.float32)), eps)
    # A later call may change the result in place, and the backward pass reads h.
    y = h.clone() if weight is None else h * weight.view(channel)
    return (y if bias is None else y + bias.view(channel)).to(x.dtype)


class _Standardised(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        variance, mean = torch.var_mean(x, list(range(2, x.dim())), correction=0, keepdim=True)
        r = (variance + eps).rsqrt()
        ctx.save_for_backward(h := (x - mean) * r, r)
        return h, r

    @staticmethod
    def backward(ctx: Any, g: Tensor, for_r: Tensor) -> tuple[Tensor, None]:
        h, r = ctx.saved_tensors
        dims, count = list(range(2, h.dim())), h[0, 0].numel()
        along_h = (g * h).mean(dims, keepdim=True) + for_r * r / count
        return r * (g - g.mean(dims, keepdim=True) - h * along_h), None
