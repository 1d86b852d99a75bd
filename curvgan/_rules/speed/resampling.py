"""Halving and doubling a row-major image on a CPU, where PyTorch's kernels take one entry at a time.

Adding up 2x2 windows and repeating entries over them are each other's adjoints.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from curvgan._core.types import RuleResult
from curvgan._rules.routing import Rules
from curvgan._torch.private.transforms import is_batched

_FEW = 1 << 16  # Below this many entries in the larger image, this rule's Python code costs more than it saves.
_TWO = 2, (2, 2), [2, 2]


def _halved(x: Tensor, divisor: int) -> Tensor:
    """Sum each 2x2 window. The terms are added to zero in PyTorch's order, so the result is the same bit for bit."""
    total = x[..., ::2, ::2] + 0.0
    for row, column in ((0, 1), (1, 0), (1, 1)):
        total += x[..., row::2, column::2]
    return total if divisor == 1 else total.div_(divisor)


def _doubled(x: Tensor, divisor: int) -> Tensor:
    share = x if divisor == 1 else x / divisor
    *leading, height, width = x.shape
    result = x.new_empty(*leading, 2 * height, 2 * width)
    lines = torch.stack([share, share], -1)
    result.view(*leading, height, 2, 2 * width).copy_(lines.view(*leading, height, 1, 2 * width))
    return result


class _Resampling(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, halves: bool, divisor: int) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.halves = halves
        ctx.divisor = divisor
        return (_halved if halves else _doubled)(x.contiguous(), divisor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        if grad is None:
            return None, None, None
        if is_batched(grad):
            summed = F.interpolate(grad, scale_factor=2) if ctx.halves else 4 * F.avg_pool2d(grad, 2)
            return summed / ctx.divisor, None, None
        return _Resampling.apply(grad, not ctx.halves, ctx.divisor), None, None


def _gains(x: Tensor, entries: int) -> bool:
    is_plain = x.is_cpu and x.dtype in (torch.float32, torch.float64) and x.dim() == 4 and entries >= _FEW
    return is_plain and x.is_contiguous() and not x.is_contiguous(memory_format=torch.channels_last)


def _avg_pool2d(
    input: Tensor,
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int] | None = None,
    padding: int | Sequence[int] = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> RuleResult:
    tiles = isinstance(kernel_size, int | tuple | list) and kernel_size in _TWO
    tiles = tiles and stride in (None, *_TWO) and padding in (0, (0, 0)) and divisor_override is None
    if not (tiles and _gains(input, input.numel())) or input.shape[2] % 2 or input.shape[3] % 2:
        return NotImplemented
    return _Resampling.apply(input, True, 4)


def _interpolate(
    input: Tensor,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> RuleResult:
    is_number = isinstance(scale_factor, int | float | tuple | list)
    repeats = is_number and scale_factor in _TWO and mode == "nearest" and size is align_corners is None
    if not repeats or antialias or not _gains(input, 4 * input.numel()):
        return NotImplemented
    return _Resampling.apply(input, False, 1)


def _global_average(axes: int, input: Tensor, output_size: int | Sequence[int | None]) -> RuleResult:
    """Pool globally with a mean.

    On channels-last images PyTorch's own version sets raw strides, which our code generator cannot compile.
    """
    is_global = isinstance(output_size, int | tuple | list) and output_size in (1, (1,) * axes, [1] * axes)
    return input.mean(list(range(-axes, 0)), keepdim=True) if is_global else NotImplemented


TRACED_RULES: Rules = {
    F.adaptive_avg_pool2d: partial(_global_average, 2),
    F.adaptive_avg_pool3d: partial(_global_average, 3),
}
RULES: Rules = {F.avg_pool2d: _avg_pool2d, F.interpolate: _interpolate}
