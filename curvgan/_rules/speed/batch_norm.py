"""BatchNorm on batch statistics, with a second derivative of a few large kernels and a right third one.

Per channel of n elements, let ``r`` be the inverse deviation, ``h = r (x - mean)`` and
``P u = u - mean(u) - h mean(u h)``. ``P`` is symmetric and ``dh = r P dx``. For an output gradient ``g``, the first
derivative is ``(gamma r P g, sum(g h), sum(g))``. For cotangents ``(a, b, c)`` of those three, the second is

    d/dg     = gamma r P a + b h + c
    d/dgamma = r <a, P g>
    d/dx     = r P (b g - gamma r (mean(g h) a + mean(a h) g)) - gamma r^2 h <a, P g> / n
"""

from typing import Any

import torch
from torch import Tensor

from curvgan._core.types import Gradients
from curvgan._rules.cures.grafting import grafted, plain_value
from curvgan._rules.pruning import apply, wanted
from curvgan._rules.speculation import is_speculating
from curvgan._torch.private.modes import in_trace
from curvgan._torch.private.operators import batch_norm_with_statistics
from curvgan._torch.private.transforms import in_transform, is_batched

# The running mean, the running variance and the momentum. The first two are None if the layer keeps no statistics.
Running = tuple[Any, Any, float]


def batch_norm(
    x: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
) -> Tensor:
    """Normalise by the batch's statistics, and advance the running ones as PyTorch does."""
    if in_transform():
        return _in_primitives(x, gamma, beta, (running_mean, running_var, momentum), eps)
    return apply(_BatchNorm, x, gamma, beta, (running_mean, running_var, momentum), eps)


def _in_primitives(x: Tensor, gamma: Tensor | None, beta: Tensor | None, running: Running, eps: float) -> Tensor:
    running_mean, running_var, momentum = running
    stock = plain_value(torch.native_batch_norm, (x, gamma, beta, running_mean, running_var, True, momentum, eps), {})
    _, r, h = _standardised(x.to(torch.promote_types(x.dtype, torch.float32)), eps)
    y = h if gamma is None else h * gamma.view(r.shape)
    return grafted(stock[0], y if beta is None else y + beta.view(r.shape), is_restated=True)


def _with_visible_updates(
    x: Tensor, gamma: Tensor | None, beta: Tensor | None, running: Running, eps: float
) -> tuple[Tensor, ...]:
    """Normalise in elementary operators.

    PyTorch's kernels update the running statistics without declaring it, so a trace would lose the update.
    """
    running_mean, running_var, momentum = running
    dims = [0, *range(2, x.dim())]
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    variance, mean = torch.var_mean(wide, dims, correction=0)
    if running_mean is not None:
        n = x.numel() // x.shape[1]
        running_mean.copy_(running_mean + momentum * (mean - running_mean))
        running_var.copy_(running_var + momentum * (variance * (n / (n - 1)) - running_var))
    r = (variance + eps).rsqrt()
    channel = (-1,) + (1,) * (x.dim() - 2)
    y = (wide - mean.view(channel)) * (r if gamma is None else r * gamma).view(channel)
    return (y if beta is None else y + beta.view(channel)).to(x.dtype), mean, r


def _native_backward(
    g: Tensor, x: Tensor, gamma: Tensor, mean: Tensor, r: Tensor, *, for_x: bool
) -> tuple[Any, Tensor, Tensor]:
    """``gamma r P g`` if asked for, ``sum(g h)`` and ``sum(g)``, from one fused kernel."""
    if len(x) == 1:  # For a batch of one, the kernel mistakes a channels-last operand for a row-major one.
        g = g.contiguous()
        x = x.contiguous()
    return torch.ops.aten.native_batch_norm_backward(g, x, gamma, None, None, mean, r, True, 0.0, (for_x, True, True))


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gamma: Tensor | None, beta: Tensor | None, running: Running, eps: float) -> Tensor:
        running_mean, running_var, momentum = running
        if is_speculating():
            y, mean, r = _with_visible_updates(x, gamma, beta, running, eps)
        else:
            y, mean, r = batch_norm_with_statistics(
                x, gamma, beta, running_mean, running_var, momentum=momentum, eps=eps
            )
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, gamma, mean, r)
        ctx.eps = eps
        return y

    @staticmethod
    def backward(ctx: Any, g: Tensor | None) -> Gradients:
        if g is None:
            return (None,) * 5
        x, gamma, mean, r = ctx.saved_tensors
        scale = torch.ones_like(r) if gamma is None else gamma
        for_x = wanted(ctx)[0]
        if is_batched(g):
            gradients = _first_in_primitives(g, x, scale, ctx.eps)
        elif torch.is_grad_enabled():
            gradients = apply(_BatchNormBackward, g, x, scale, mean, r, ctx.eps, for_x)
        else:
            gradients = _native_backward(g, x, scale, mean, r, for_x=for_x)
        return *(d if needed else None for d, needed in zip(gradients, ctx.needs_input_grad, strict=False)), None, None


class _BatchNormBackward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, g: Tensor, x: Tensor, gamma: Tensor, mean: Tensor, r: Tensor, eps: float, for_x: bool
    ) -> Gradients:
        grad_x, sum_gh, sum_g = _native_backward(g, x, gamma, mean, r, for_x=for_x)
        n = x.numel() // x.shape[1]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(g, x, gamma, mean, r, sum_gh / n, sum_g / n)
        ctx.eps = eps
        return grad_x, sum_gh, sum_g

    @staticmethod
    def backward(ctx: Any, a: Tensor | None, b: Tensor | None, c: Tensor | None) -> Gradients:
        if a is None and b is None and c is None:
            return (None,) * 7
        g, x, gamma, mean, r, mean_gh, mean_g = ctx.saved_tensors
        a = torch.zeros_like(x) if a is None else a
        b, c = (torch.zeros_like(r) if cotangent is None else cotangent for cotangent in (b, c))
        if (
            torch.is_grad_enabled()
            or (x.dtype.itemsize < 4 and not (in_trace() and gamma.dtype == r.dtype))
            or is_batched(a, b, c)
        ):
            return *_second_in_primitives(g, x, gamma, ctx.eps, a, b, c), None, None, None, None

        for_g, for_x, for_gamma, *_ = wanted(ctx)
        g, x, a = (t.to(r.dtype) for t in (g, x, a))
        n = x.numel() // x.shape[1]
        channel = (-1,) + (1,) * (x.dim() - 2)
        grad_g, sum_ah, sum_a = _native_backward(a, x, gamma, mean, r, for_x=for_g)
        b_r = b * r
        if for_g:
            grad_g.addcmul_(x, b_r.view(channel)).add_(torch.addcmul(c, b_r, mean, value=-1).view(channel))
        grad_x = None
        grad_gamma = None
        if for_x or for_gamma:
            # With g in the place of x, the same kernel reduces r <a, g - mean(g)> and makes no temporary.
            centred = _native_backward(a, g, gamma, mean_g, r, for_x=False)[1]
            grad_gamma = torch.addcmul(centred, r * mean_gh, sum_ah, value=-1)
        if for_x:
            # The formula is linear in a, g and x, so three passes apply it.
            k = (gamma * r).mul_(r).div_(-n)
            of_a = (k * mean_gh).mul_(n)
            of_g = torch.addcmul(b_r, k, sum_ah)
            of_x = (k * grad_gamma).sub_((of_a * sum_ah).div_(n).addcmul_(of_g, mean_gh).mul_(r))
            shift = (of_a * sum_a).div_(-n).addcmul_(of_g, mean_g, value=-1).addcmul_(of_x, mean, value=-1)
            grad_x = torch.addcmul(shift.view(channel), x, of_x.view(channel))
            grad_x.addcmul_(a, of_a.view(channel)).addcmul_(g, of_g.view(channel))
        return grad_g, grad_x, grad_gamma, None, None, None, None


def _standardised(x: Tensor, eps: float) -> tuple[list[int], Tensor, Tensor]:
    """The axes of the statistics, ``r`` and ``h``, recomputed so that they can be differentiated."""
    dims = [0, *range(2, x.dim())]
    centred = x - x.mean(dims, keepdim=True)
    r = (centred.square().mean(dims, keepdim=True) + eps).rsqrt()
    return dims, r, centred * r


def _first_in_primitives(g: Tensor, x: Tensor, gamma: Tensor, eps: float) -> Gradients:
    dims, r, h = _standardised(x, eps)
    p_g = g - g.mean(dims, keepdim=True) - h * (g * h).mean(dims, keepdim=True)
    return gamma.view(r.shape) * r * p_g, (g * h).sum(dims), g.sum(dims)


def _second_in_primitives(
    g: Tensor, x: Tensor, gamma: Tensor, eps: float, a: Tensor, b: Tensor, c: Tensor
) -> Gradients:
    """Compute the second derivative in differentiable operators, in float32 or better."""
    g, x, a = (t.to(torch.promote_types(t.dtype, torch.float32)) for t in (g, x, a))
    gamma, b, c = (t.reshape((-1,) + (1,) * (x.dim() - 2)) for t in (gamma, b, c))
    dims, r, h = _standardised(x, eps)
    mean_ah, mean_gh = ((u * h).mean(dims, keepdim=True) for u in (a, g))
    p_a, p_g = (u - u.mean(dims, keepdim=True) - h * mean_uh for u, mean_uh in ((a, mean_ah), (g, mean_gh)))
    inner = (a * p_g).mean(dims, keepdim=True)
    k = gamma * r * r
    return (
        gamma * r * p_a + b * h + c,
        (b * r - k * mean_ah) * p_g - k * mean_gh * p_a - k * inner * h,
        (r * inner).reshape(-1) * (x.numel() // x.shape[1]),
    )
