"""Small fused operators and scans, rewritten in elementary operators that can be differentiated repeatedly."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from curvgan._core.types import Args, Kwargs, RuleResult, TorchFunction
from curvgan._rules.cures.grafting import cure, grafted
from curvgan._rules.cures.roots import vector_norm
from curvgan._rules.routing import Direct
from curvgan._rules.speculation import usually
from curvgan._torch.private.operators import fused_weight_norm
from curvgan._torch.private.transforms import in_transform

# Within these bounds on a filter's squared norm, its third derivatives neither overflow nor vanish in float32.
_LEAST_SQUARES = 1e-8


def _hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    result = grafted(F.hardsigmoid(input.detach()), F.hardtanh(input + 3, 0, 6) / 6)
    return input.copy_(result) if inplace else result


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    others = [axis for axis in range(v.dim()) if axis != dim]
    if others and dim != -1 and v.dtype in (torch.float32, torch.float64) and not in_transform():
        squares = v.square().sum(others, True)
        if usually(((squares > _LEAST_SQUARES) & (squares < 1 / _LEAST_SQUARES)).all()):
            return v * (g * squares.rsqrt())
    return v * (g / (vector_norm(v) if dim == -1 else vector_norm(v, 2, others, True) if others else v.abs()))


_ON_THE_KERNELS_VALUES = cure(_weight_norm)


def has_coarse_weight_norm(v: Tensor) -> bool:
    """Whether PyTorch's kernel would take the root in float32, although ``v`` is in float64.

    CUDA's does. Finite differences of its values are off by per cents, so the formula gives the values there too.
    """
    return v.dtype == torch.float64 and not v.is_cpu


def _cured_weight_norm(func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
    if has_coarse_weight_norm(args[0] if args else kwargs["v"]):
        return _weight_norm(*args, **kwargs)
    return _ON_THE_KERNELS_VALUES.handler(func, args, kwargs)


def _rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    x = input.to(torch.promote_types(input.dtype, torch.float32))
    power = (x.abs() if x.is_complex() else x).square().mean(list(range(-len(normalized_shape), 0)), True)
    y = x * (power + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt()
    return y if weight is None else y * weight


def _scan(x: Tensor, dim: int, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Running totals in a logarithmic number of steps."""
    length = x.size(dim)
    reach = 1
    while reach < length:
        combined = combine(x.narrow(dim, reach, length - reach), x.narrow(dim, 0, length - reach))
        x = torch.cat([x.narrow(dim, 0, reach), combined], dim)
        reach = 2 * reach
    return x if length > 1 else x.clone()


def _cumprod(input: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> RuleResult:
    """Compute running products without division.

    PyTorch's own derivative divides by the factors, and branches where one is zero.
    """
    return _scan(input.to(dtype or input.dtype), dim, torch.mul) if input.dim() else NotImplemented


def _prod(
    input: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> RuleResult:
    if not input.dim() or not input.numel():
        return NotImplemented
    x = (input.flatten() if dim is None else input.movedim(dim, 0)).to(dtype or input.dtype)
    while len(x) > 1:
        half = len(x) // 2
        x = torch.cat([x[:half] * x[half : 2 * half], x[2 * half :]])
    return x[0].clone() if dim is None or not keepdim else x.movedim(0, dim).clone()


def _logcumsumexp(input: Tensor, dim: int) -> RuleResult:
    if not input.dim() or input.is_complex():
        return NotImplemented
    # The sum of two terms of minus infinity would have NaN derivatives.
    floored = input.clamp_min(torch.finfo(input.dtype).min)
    return _scan(floored, dim, lambda a, b: torch.stack([a, b]).logsumexp(0))


RULES: dict[Any, Any] = {
    F.hardsigmoid: _hardsigmoid,
    fused_weight_norm: Direct(_cured_weight_norm),
    **dict.fromkeys([F.rms_norm, torch.rms_norm], cure(_rms_norm)),
    **dict.fromkeys([torch.cumprod, Tensor.cumprod], cure(_cumprod)),
    **dict.fromkeys([torch.prod, Tensor.prod], cure(_prod)),
    **dict.fromkeys([torch.logcumsumexp, Tensor.logcumsumexp], cure(_logcumsumexp)),
}
