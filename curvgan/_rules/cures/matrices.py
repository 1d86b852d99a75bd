"""Matrix functions whose stock formulas are right to first order only."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import Node

from curvgan._core.types import Args, Gradients, Kwargs, TorchFunction
from curvgan._rules.cures.grafting import cure
from curvgan._rules.marks import broken
from curvgan._rules.routing import Direct, Rules
from curvgan._torch.private.engine import saved_spectrum
from curvgan._torch.private.transforms import in_forward_mode

TIED = (
    "has singular values or eigenvalues that are equal to within rounding, as an orthogonal or a rank-deficient matrix "
    "has, and PyTorch's second derivative divides by their gap. Write the term without the decomposition, break the "
    "tie with a little noise, or use backend='finite-difference'."
)
# The functions that may call one of those decompositions.
DECOMPOSING = frozenset(
    [getattr(torch.linalg, name) for name in "svd svdvals eig eigvals eigh eigvalsh norm matrix_norm cond".split()]  # noqa: SIM905
    + [torch.svd, Tensor.svd, torch.norm, Tensor.norm, torch.nuclear_norm, torch.svd_lowrank, torch.pca_lowrank]
)


def is_tied(node: Node) -> bool:
    """Whether this is a decomposition with a gap so narrow that rounding decides its second derivative."""
    values = saved_spectrum(node)
    if values is None or values.shape[-1] < 2:
        return False
    count = values.shape[-1]
    eps = torch.finfo(values.dtype).eps
    if values.is_complex():
        gaps = (values.unsqueeze(-1) - values.unsqueeze(-2)).abs().flatten(-2).sort().values[..., count:]
    else:
        gaps = values.diff().abs()
    # One pair's error is about eps / gap, and its share of a product about 1 / count.
    least = 1e-10 if eps < 1e-10 else eps * max(500 / count, 8)
    return bool((gaps <= least * values.abs().amax(-1, True)).any())


def refuse_second_derivative(node: Node) -> None:
    def after(results: Gradients, _: object) -> Gradients | None:
        if not torch.is_grad_enabled():
            return None
        return tuple(None if g is None else broken(g, f"A matrix in the loss {TIED}") for g in results)

    node.register_hook(after)


def _slogdet(input: Tensor) -> tuple[Tensor, Tensor]:
    permutation, _, upper = torch.linalg.lu(input)
    pivots = upper.diagonal(0, -2, -1)
    return torch.linalg.det(permutation.detach()) * pivots.sgn().prod(-1), pivots.abs().log().sum(-1)


def _det(input: Tensor) -> Tensor:
    sign, size = _slogdet(input)
    return sign * size.exp()


def _solve(A: Tensor, B: Tensor, *, left: bool = True, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    inverse, info = torch.linalg.inv_ex(A)
    if B.dim() == 1 or B.shape == A.shape[:-1]:
        return (inverse @ B.unsqueeze(-1)).squeeze(-1), info
    return inverse @ B if left else B @ inverse, info


def _tensorsolve(A: Tensor, B: Tensor, dims: Sequence[int] | None = None) -> Tensor:
    A = A.movedim(tuple(dims), tuple(range(-len(dims), 0))) if dims else A
    return _solve(A.reshape(B.numel(), -1), B.flatten())[0]


def _householder_product(input: Tensor, tau: Tensor) -> Tensor:
    identity = torch.eye(*input.shape[-2:], dtype=input.dtype, device=input.device)
    result = identity.expand_as(input)
    reflectors = input.tril(-1) + identity
    for number in reversed(range(tau.shape[-1])):
        v = reflectors[..., number, None]
        result = result - tau[..., number, None, None] * v @ (v.mH @ result)
    return result


def _under_jvp(rule: Direct, func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
    """Apply the cure in forward mode only.

    PyTorch's tangents reuse a factorisation that has no history, so the gradient of a tangent is wrong.
    """
    return rule.handler(func, args, kwargs) if in_forward_mode() else NotImplemented


FORWARD_RULES: Rules = {
    function: Direct(partial(_under_jvp, cure(surrogate)))
    for functions, surrogate in (
        ((torch.linalg.det, torch.det, Tensor.det), _det),
        ((torch.linalg.slogdet, torch.slogdet, Tensor.slogdet), _slogdet),
        ((torch.logdet, Tensor.logdet), lambda input: _slogdet(input)[1]),
        ((torch.linalg.solve, torch.linalg.solve_ex), _solve),
        ((torch.linalg.tensorsolve,), _tensorsolve),
        ((torch.linalg.householder_product, torch.orgqr, Tensor.orgqr), _householder_product),
    )
    for function in functions
}
