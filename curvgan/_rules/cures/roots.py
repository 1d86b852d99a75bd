"""Square roots, norms, distances and angles that stay differentiable where they are zero.

A dead unit or a repeated sample makes such a value exactly zero on a whole neighbourhood, and PyTorch's formulas then
multiply zero by infinity. These entries are masked, so their derivative is zero, as a ReLU's is at its kink.
"""

import math
import threading
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from curvgan._core.types import Args, Dims, Kwargs, RuleResult, TorchFunction
from curvgan._rules.cures.grafting import cure, in_place
from curvgan._rules.marks import Kind, mark
from curvgan._rules.routing import Direct, Rules
from curvgan._rules.speculation import usually
from curvgan._torch.private.transforms import in_transform, is_batched
from curvgan._torch.private.trees import tensors_in

_LARGEST_DIRECT_DISTANCES = 2**26
_probing: set[int] = set()  # The threads that are inside _AtZero's own call of autograd.


class _AtZero(torch.autograd.Function):
    """Passes the square root ``root`` on, and keeps the curvature that a mask alone would lose.

    Where the loss has no gradient in a square root that is zero, it behaves as ``c root^2 / 2``, which is smooth in
    ``total``. That is how ``norm(x) ** 2`` keeps its second derivative at ``x = 0``.
    """

    @staticmethod
    def forward(ctx: Any, total: Tensor, root: Tensor) -> Tensor:
        ctx.save_for_backward(result := root.clone())
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor]:
        thread = threading.get_ident()
        if not (torch.is_grad_enabled() and grad.requires_grad) or thread in _probing or is_batched(grad):
            return None, grad
        (root,) = ctx.saved_tensors
        flat = (root == 0) & (grad == 0)
        try:
            _probing.add(thread)
            (c,) = torch.autograd.grad(grad, root, flat.to(grad.dtype), create_graph=True, allow_unused=True)
        finally:
            _probing.discard(thread)
        return None if c is None else torch.where(flat, c / 2, 0), grad


def _masked_power(x: Tensor, exponent: float) -> Tensor:
    zero = x == 0
    return torch.where(zero, 0, torch.where(zero, 1, x) ** exponent)


def _root(total: Tensor) -> Tensor:
    total = _widened(total)
    if in_transform():
        return _masked_power(total, 0.5)
    if usually(total.all()):
        return total.sqrt()
    result = _AtZero.apply(total, _masked_power(total, 0.5))
    mark(result.grad_fn, Kind.ZERO_ROOT, "a square root of zero")
    return result


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _sqrt(input: Tensor, exponent: float = 0.5) -> RuleResult:
    return _root(input) if input.is_floating_point() else NotImplemented


def _pow(func: TorchFunction, args: Args, kwargs: Kwargs) -> RuleResult:
    """Cure a power of one half as a square root.

    Other fractional powers may have no derivative at zero, so they are marked, and an error can then name them.
    """
    base, exponent = (*args, *kwargs.values())[:2]
    if not isinstance(base, Tensor) or (isinstance(exponent, int | float) and exponent % 1 == 0):
        return NotImplemented
    if isinstance(exponent, float) and exponent == 0.5:
        return _SQRT.handler(func, args, kwargs)
    result = func(*args, **kwargs)
    if not in_transform():
        shown = f"{exponent:g}" if isinstance(exponent, float) else "a tensor"
        mark(result.grad_fn, Kind.SINGULAR, f"pow, with {shown} for its exponent,", when=~base.detach().all())
    return result


def vector_norm(
    input: Tensor, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    x = _widened(input.to(dtype or input.dtype))
    if not 0 < ord < math.inf or ord == 1 or not x.numel():
        return torch.linalg.vector_norm(_magnitude(x) if x.is_complex() else x, ord, dim, keepdim)
    peak = torch.linalg.vector_norm(x.detach(), math.inf, dim, True)
    scale = torch.where(peak == 0, 1, peak)  # Dividing by the largest entry keeps the powers from overflowing.
    if ord == 2:
        root = _root(_squared(x / scale).sum(dim, True))
    else:
        sizes = (_magnitude(x) if x.is_complex() else x.abs()) / scale
        root = _masked_power(_masked_power(sizes, ord).sum(dim, True), 1 / ord)
    return root * scale if keepdim else (root * scale).sum(dim)


def _squared(x: Tensor) -> Tensor:
    return x.real.square() + x.imag.square() if x.is_complex() else x.square()


def _magnitude(input: Tensor) -> RuleResult:
    return vector_norm(input.unsqueeze(-1), 2, -1) if input.is_complex() else NotImplemented


def _norm(
    input: Tensor,
    p: float | str | None = "fro",
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> RuleResult:
    return (
        NotImplemented if p == "nuc" else vector_norm(input, 2 if p in ("fro", None) else p, dim, keepdim, dtype=dtype)
    )


def _linalg_norm(
    input: Tensor,
    ord: float | str | None = None,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> RuleResult:
    axes = input.dim() if dim is None else 1 if isinstance(dim, int) else len(dim)
    if (ord is None and (dim is None or axes <= 2)) or (ord == "fro" and axes == 2):
        return vector_norm(input, 2, dim, keepdim, dtype=dtype)
    is_vector_norm = axes == 1 and not isinstance(ord, str)
    return vector_norm(input, ord, dim, keepdim, dtype=dtype) if is_vector_norm else NotImplemented


def _matrix_norm(
    input: Tensor,
    ord: float | str | None = "fro",
    dim: Dims = (-2, -1),
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> RuleResult:
    return _linalg_norm(input, ord, dim, keepdim, dtype=dtype)


def _std_mean(input: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    # The square of a float32 deviation can overflow.
    wide = input.to(torch.promote_types(input.dtype, torch.float32 if input.is_mps else torch.float64))
    variance, mean = torch.var_mean(wide, *args, **kwargs)
    return _root(variance), mean


def _clamped_norm(x: Tensor, order: float, dim: Dims, least: float) -> Tensor:
    short = torch.linalg.vector_norm(_widened(x.detach()), order, dim, True) < least
    return torch.where(short, least, vector_norm(torch.where(short, 1, x), order, dim, True))


def _normalize(input: Tensor, p: float = 2.0, dim: Dims = 1, eps: float = 1e-12) -> Tensor:
    return input / _clamped_norm(input, p, dim, eps)


def _cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    x1, x2 = (x / _clamped_norm(x, 2, dim, eps) for x in torch.broadcast_tensors(x1, x2))
    return (x1 * x2).sum(dim)


def _dist(input: Tensor, other: Tensor, p: float = 2) -> Tensor:
    return vector_norm(input - other, p)


def _hypot(input: Tensor, other: Tensor) -> Tensor:
    return vector_norm(torch.stack(torch.broadcast_tensors(input, other)), 2, 0)


def _pairwise_distance(x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> Tensor:
    return vector_norm(x1 - x2 + eps, p, -1, keepdim)


def _cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "") -> Tensor:
    x1 = _widened(x1)
    x2 = _widened(x2)
    if p == 2 and x1.numel() * x2.shape[-2] > _LARGEST_DIRECT_DISTANCES and not compute_mode.startswith("donot"):
        lengths = x1.square().sum(-1).unsqueeze(-1) + x2.square().sum(-1).unsqueeze(-2)
        with torch.autocast(x1.device.type, enabled=False):
            return _root((lengths - 2 * x1 @ x2.mT).clamp_min(0))
    return vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, -1)


def _pdist(input: Tensor, p: float = 2.0) -> Tensor:
    first, second = torch.triu_indices(len(input), len(input), 1, device=input.device)
    return vector_norm(input[first] - input[second], p, -1)


def _off_the_origin(function: TorchFunction, input: Tensor) -> RuleResult:
    return function(torch.where(input == 0, 1, input)) if input.is_complex() else NotImplemented


def _atan2(input: Tensor, other: Tensor) -> Tensor:
    origin = (input == 0) & (other == 0)
    return torch.atan2(torch.where(origin, 0, input), torch.where(origin, 1, other))


def _has_no_zero(stock: object, *_: object) -> bool:
    return usually(tensors_in(stock)[0].detach().all())


def _is_plain_norm(position: int, stock: Tensor, args: Args, kwargs: Kwargs) -> bool:
    """Whether this is a 2-norm that is nowhere zero.

    Other orders raise each zero entry to a power, so they always need the cure.
    """
    order = args[position] if len(args) > position else kwargs.get("ord", kwargs.get("p"))
    return order in (None, "fro", "nuc", 2) and _has_no_zero(stock)


def _avoids_complex_zero(_: Tensor, args: Args, kwargs: Kwargs) -> bool:
    x = tensors_in((args, kwargs))[0]
    return not x.is_complex() or _has_no_zero(x)


def _avoids_origin(_: Tensor, args: Args, kwargs: Kwargs) -> bool:
    y, x = tensors_in((args, kwargs))
    return usually(((y != 0) | (x != 0)).all())


_SQRT = cure(_sqrt, _has_no_zero)
_unary = partial(_is_plain_norm, 1)
_binary = partial(_is_plain_norm, 2)
_ABS = torch.abs, Tensor.abs, Tensor.__abs__, torch.absolute, Tensor.absolute

RULES: Rules = {
    **dict.fromkeys([torch.sqrt, Tensor.sqrt], _SQRT),
    **dict.fromkeys([torch.sqrt_, Tensor.sqrt_], in_place(_SQRT, torch.sqrt)),
    **dict.fromkeys([torch.pow, Tensor.pow, Tensor.__pow__, torch.float_power, Tensor.float_power], Direct(_pow)),
    **dict.fromkeys([torch.norm, Tensor.norm], cure(_norm, _unary)),
    **dict.fromkeys([torch.std, Tensor.std], cure(lambda *args, **kw: _std_mean(*args, **kw)[0], _has_no_zero)),
    **dict.fromkeys([torch.dist, Tensor.dist], cure(_dist, _binary)),
    **dict.fromkeys([torch.hypot, Tensor.hypot], cure(_hypot, _has_no_zero)),
    **dict.fromkeys(_ABS, cure(_magnitude, _avoids_complex_zero)),
    **{
        function: cure(partial(_off_the_origin, function), _avoids_complex_zero)
        for function in (torch.angle, Tensor.angle, torch.sgn, Tensor.sgn)
    },
    **dict.fromkeys([torch.atan2, Tensor.atan2, torch.arctan2, Tensor.arctan2], cure(_atan2, _avoids_origin)),
    torch.linalg.vector_norm: cure(vector_norm, _unary),
    torch.linalg.norm: cure(_linalg_norm, _unary),
    torch.linalg.matrix_norm: cure(_matrix_norm, _unary),
    torch.std_mean: cure(_std_mean, _has_no_zero),
    F.normalize: cure(_normalize),
    F.cosine_similarity: cure(_cosine_similarity),
    F.pairwise_distance: cure(_pairwise_distance, _binary),
    torch.cdist: cure(_cdist),
    F.pdist: cure(_pdist),
}
