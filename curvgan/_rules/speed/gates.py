"""ReLU and LeakyReLU without the tensors of zeros that their stock second derivatives send down the graph.

A parameter that those zeros alone would reach gets no gradient at all, which plain ``autograd.grad`` reports as an
error. So this rule serves the ``fast`` backend, and not ``fast_double_backward()``.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from curvgan._core.types import RuleResult
from curvgan._rules.routing import Rule, Sparing

_FEW = 1 << 16  # Up to this many activations in a layer, the zeros cost less than this rule's Python code.


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, slope: float | None, inplace: bool) -> Tensor:
        """A ``slope`` of ``None`` means ReLU.

        LeakyReLU with a slope of zero differs, since it turns minus infinity into NaN.
        """
        y = F.relu(x, inplace) if slope is None else F.leaky_relu(x, slope, inplace)
        if inplace:
            ctx.mark_dirty(x)
        ctx.set_materialize_grads(False)
        # Stock LeakyReLU saves its input, so callers may change its output in place.
        ctx.save_for_backward(y if slope is None else x)
        ctx.slope = slope
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        if grad is None:
            return None, None, None
        signs = ctx.saved_tensors[0].detach()
        if ctx.slope is not None:
            return torch.ops.aten.leaky_relu_backward(grad, signs, ctx.slope, False), None, None
        return torch.ops.aten.threshold_backward(grad, signs, 0), None, None


def _leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> RuleResult:
    if negative_slope < 0 or (inplace and input.is_leaf):
        return NotImplemented
    return _Gate.apply(input, negative_slope, inplace)


def _relu(input: Tensor, inplace: bool = False) -> RuleResult:
    return NotImplemented if inplace and input.is_leaf else _Gate.apply(input, None, inplace)


def _is_large(x: Tensor) -> bool:
    return x.dim() > 2 or x.numel() > _FEW


RULES: dict[object, Rule] = {
    F.leaky_relu: _leaky_relu,
    **dict.fromkeys([F.relu, torch.relu, Tensor.relu], _relu),
    **dict.fromkeys([torch.relu_, Tensor.relu_], partial(_relu, inplace=True)),
}
EAGER_RULES = {function: Sparing(_is_large, rule) for function, rule in RULES.items()}
