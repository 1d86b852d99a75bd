"""Two-dimensional convolutions as operators of our own, which take and give channels-last tensors.

Beside a 1x1 map the memory format is ambiguous, and Inductor can guess wrongly which one a library's kernel returns.
These operators fix the format.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from curvgan._core.types import Args
from curvgan._kernels.choice import blank, solve
from curvgan._kernels.problem import problem_of

_GEOMETRY = "int[] stride, int[] padding, int[] dilation, bool transposed, int[] output_padding, int groups"


def _convolution(x: Tensor, shape: Sequence[int], weight: Tensor, *geometry: object) -> Tensor:
    return solve(problem_of(x.shape, shape, weight.shape, geometry, for_weight=False), x, weight)


def _weight_gradient(x: Tensor, shape: Sequence[int], grad: Tensor, *geometry: object) -> Tensor:
    problem = problem_of(x.shape, grad.shape, shape, geometry, for_weight=True)
    return solve(problem, grad, x) if geometry[3] else solve(problem, x, grad)


for _name, _kernel, _is_weight in (("convolution", _convolution, False), ("weight_gradient", _weight_gradient, True)):
    torch.library.define(f"curvgan::{_name}", f"(Tensor x, int[] shape, Tensor other, {_GEOMETRY}) -> Tensor")
    torch.library.impl(f"curvgan::{_name}", "default", _kernel)
    torch.library.register_fake(f"curvgan::{_name}", lambda x, shape, *_, w=_is_weight: blank(x, shape, is_weight=w))

convolution = torch.ops.curvgan.convolution.default
weight_gradient = torch.ops.curvgan.weight_gradient.default


def flops_of(operator: object, args: Args) -> int:
    """Return the FLOPs of a call of one of these two operators, or 0 for any other."""
    if operator is convolution:
        return problem_of(args[0].shape, args[1], args[2].shape, args[3:], for_weight=False).flops
    if operator is weight_gradient:
        return problem_of(args[0].shape, args[2].shape, args[1], args[3:], for_weight=True).flops
    return 0
