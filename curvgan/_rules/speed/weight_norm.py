"""Weight norm on PyTorch's fused kernels, with the cure's formula only in a backward pass that creates a graph."""

from typing import Any

import torch
from torch import Tensor

from curvgan._core.types import Args, Kwargs, RuleResult, TorchFunction
from curvgan._rules.cures import composed
from curvgan._rules.routing import Direct, Rules
from curvgan._torch.private.operators import fused_weight_norm, weight_norm_gradients, weight_norm_with_norms
from curvgan._torch.private.transforms import is_batched


class _WeightNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, v: Tensor, g: Tensor) -> Tensor:
        weight, norms = weight_norm_with_norms(v, g)
        ctx.save_for_backward(v, g, norms)
        return weight

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        v, g, norms = ctx.saved_tensors
        if not (torch.is_grad_enabled() or is_batched(gradient)):
            return weight_norm_gradients(gradient, v, g, norms)
        others = list(range(1, v.dim()))
        length = torch.linalg.vector_norm(v, dim=others, keepdim=True)
        direction = v / length
        for_g = (gradient * direction).sum(others, keepdim=True)
        return g / length * (gradient - for_g * direction), for_g


def _weight_norm(func: TorchFunction, args: Args, kwargs: Kwargs) -> RuleResult:
    if not kwargs and len(args) > 1 and _fits_the_kernels(*args):
        return _WeightNorm.apply(*args[:2])
    return composed.RULES[fused_weight_norm].handler(func, args, kwargs)


def _fits_the_kernels(v: Tensor, g: Tensor, dim: int = 0) -> bool:
    has_filters = dim == 0 and v.dim() > 1 and v.numel() > 0 and g.shape == (len(v), *[1] * (v.dim() - 1))
    is_dense = v.is_contiguous() and g.is_contiguous()
    is_precise = v.dtype == g.dtype in (torch.float32, torch.float64) and not composed.has_coarse_weight_norm(v)
    return has_filters and is_dense and is_precise


RULES: Rules = {fused_weight_norm: Direct(_weight_norm)}
