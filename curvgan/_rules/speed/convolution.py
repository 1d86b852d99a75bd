"""One rule for convolution and transposed convolution, in any number of dimensions.

A convolution, its adjoint and its weight gradient are the three partial derivatives of one trilinear form,
``<conv(x, w), g>``. So the derivatives of each are the other two, to any order, and the batch-swapped dilated
convolution of stock double backward never arises.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from curvgan._core.types import RuleResult
from curvgan._kernels import stock
from curvgan._kernels.choice import Solver, solve_eagerly
from curvgan._kernels.problem import as_image, in_the_plane, problem_of, result_shape
from curvgan._rules.pruning import apply, wanted
from curvgan._rules.routing import Rules
from curvgan._torch.memory import is_in_memory
from curvgan._torch.private.engine import in_backward
from curvgan._torch.private.modes import has_operator_modes, in_trace
from curvgan._torch.private.transforms import in_transform, is_batched

Size = int | Sequence[int]
_MANY = 1 << 14  # From this many entries on, testing a gradient for zero costs little compared with its convolutions.


class Geometry(NamedTuple):
    """The trailing arguments of ``torch.convolution``."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    transposed: bool
    output_padding: tuple[int, ...]
    groups: int


class Measured(Geometry):
    """The geometry of a convolution whose derivatives may run on curvgan's kernels, if those are timed as faster."""


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    if is_batched(x, weight):
        return torch.convolution(x, weight, bias, *geometry)
    if torch.is_grad_enabled():
        return apply(_Convolution, x, weight, bias, geometry)
    # The forward pass must give exactly PyTorch's values, and a trace must record whole convolutions.
    if bias is not None or not in_backward() or in_trace():
        return torch.convolution(x, weight, bias, *geometry)

    def plain(x: Tensor, weight: Tensor) -> Tensor:
        if _is_pointwise(x, weight, geometry):
            return stock.pointwise(weight.flatten(1).T if geometry.transposed else weight.flatten(1), x)
        if _is_strided_in_groups(x, weight, geometry):
            like = x.new_empty(result_shape(x.shape, weight.shape, geometry))
            ordinary = geometry._replace(transposed=False, output_padding=(0,))
            return torch.ops.aten.convolution_backward(x, like, weight, None, *ordinary, (True, False, False))[0]
        is_thin = geometry.transposed and stock.is_thin(x, weight, *geometry[:3], *geometry[4:])
        return stock.thin_transposed(x, weight) if is_thin else torch.convolution(x, weight, None, *geometry)

    return _measured(plain, x, weight, geometry) if isinstance(geometry, Measured) else plain(x, weight)


def _is_pointwise(x: Tensor, weight: Tensor, geometry: Geometry) -> bool:
    fits = stock.is_pointwise(x, weight, *geometry[:2], *geometry[4:])
    return fits and not torch.is_autocast_enabled("cpu") and not in_transform()


def _is_strided_in_groups(x: Tensor, weight: Tensor, geometry: Geometry) -> bool:
    """Whether this is a strided, grouped, transposed 1-D convolution.

    On a CPU it is up to three times as fast as the gradient of an ordinary one.
    """
    fits = geometry.transposed and geometry.groups > 1 and x.dim() == 3 and x.is_cpu and x.dtype == weight.dtype
    return fits and geometry.stride[0] > max(geometry.output_padding[0], 1) and not torch.is_autocast_enabled("cpu")


def _is_zero(grad: Tensor) -> bool:
    """Whether a gradient is all zeros, as those are that PyTorch's ReLUs send back from a penalty.

    The first sample nearly always settles it.
    """
    is_final = not (torch.is_grad_enabled() or is_batched(grad) or in_trace() or in_transform())
    return is_final and type(grad) is Tensor and grad.is_cpu and not any(grad[0].aminmax()) and not any(grad.aminmax())


def _measured(plain: Solver, x: Tensor, other: Tensor, geometry: Geometry, weight: Tensor | None = None) -> Tensor:
    """Convolve with the fastest kernel.

    ``other`` is the weight. For a weight gradient it is the result's gradient, and ``weight`` gives the shape.
    """
    are_plain = all(type(t) in (Tensor, torch.nn.Parameter) and t.is_cpu for t in (x, other)) and x.dtype == other.dtype
    if x.dim() > 4 or not are_plain or has_operator_modes() or in_transform() or torch.is_autocast_enabled("cpu"):
        return plain(x, other)
    if not (is_in_memory(x) and is_in_memory(other)):
        return plain(x, other)
    swaps = weight is not None and geometry.transposed
    is_signal = x.dim() == 3

    def on_images(*images: Tensor) -> Tensor:
        result = plain(*(image.squeeze(2) if is_signal else image for image in images[:: -1 if swaps else 1]))
        return as_image(result)

    x = as_image(x)
    other = as_image(other)
    plane = in_the_plane(geometry)
    if weight is None:
        problem = problem_of(x.shape, result_shape(x.shape, other.shape, plane), other.shape, plane, for_weight=False)
    else:
        problem = problem_of(x.shape, other.shape, as_image(weight).shape, plane, for_weight=True)
    first, second = (other, x) if swaps else (x, other)
    result = solve_eagerly(problem, first, second, on_images)
    return result.squeeze(2) if is_signal else result


def input_gradient(grad: Tensor, weight: Tensor, shape: torch.Size, geometry: Geometry) -> Tensor:
    """The adjoint of ``convolve`` in ``x``, which has this ``shape``."""
    stride, padding, dilation, transposed, *_ = geometry
    if transposed:
        result = convolve(grad, weight, None, geometry._replace(transposed=False, output_padding=(0,) * len(stride)))
        # An output padding of a stride or more, which dilation permits, yields positions that x never had.
        return result if result.shape == shape else result[tuple(map(slice, shape))]
    unreached = tuple(
        (size + 2 * p - d * (kernel - 1) - 1) % s
        for size, kernel, s, p, d in zip(shape[2:], weight.shape[2:], stride, padding, dilation, strict=True)
    )
    return convolve(grad, weight, None, geometry._replace(transposed=True, output_padding=unreached))


def weight_gradient(x: Tensor, grad: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    """The adjoint of ``convolve`` in the weight. ``weight`` gives only the shape and the memory format."""
    if torch.is_grad_enabled() and not is_batched(x, grad):
        return apply(_WeightGradient, x, grad, weight.detach(), geometry)

    def plain(x: Tensor, grad: Tensor) -> Tensor:
        if _is_pointwise(x, weight, geometry) and grad.is_contiguous() and not (in_trace() or is_batched(x, grad)):
            return stock.pointwise_weight(*((x, grad) if geometry.transposed else (grad, x)))
        return torch.ops.aten.convolution_backward(grad, x, weight, None, *geometry, (False, True, False))[1]

    is_measured = isinstance(geometry, Measured) and not is_batched(x, grad)
    return _measured(plain, x, grad, geometry, weight) if is_measured else plain(x, grad)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, weight)
        ctx.geometry = geometry
        return convolve(x, weight, bias, geometry)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        x, weight = ctx.saved_tensors
        for_x, for_weight, *for_bias = wanted(ctx)
        if not (grad.is_cpu or torch.is_grad_enabled() or in_trace() or is_batched(grad)):
            # Nothing will differentiate these gradients, so a device gets them from one call, as in plain PyTorch.
            needed = for_x, for_weight, any(for_bias)
            sizes = [grad.shape[1]] if any(for_bias) else None
            return *torch.ops.aten.convolution_backward(grad, x, weight, sizes, *ctx.geometry, needed), None
        if isinstance(ctx.geometry, Measured) and grad.numel() >= _MANY and _is_zero(grad):
            zeros = (torch.zeros_like(t) if is_wanted else None for t, is_wanted in ((x, for_x), (weight, for_weight)))
            return *zeros, grad.new_zeros(grad.shape[1]) if any(for_bias) else None, None
        return (
            input_gradient(grad, weight, x.shape, ctx.geometry) if for_x else None,
            weight_gradient(x, grad, weight, ctx.geometry) if for_weight else None,
            grad.sum([0, *range(2, grad.dim())]) if any(for_bias) else None,
            None,
        )


class _WeightGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, grad: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, grad)
        ctx.geometry = geometry
        return weight_gradient(x, grad, weight, geometry)

    @staticmethod
    def backward(ctx: Any, vector: Tensor | None) -> tuple[Tensor | None, ...]:
        if vector is None:
            return None, None, None, None
        x, grad = ctx.saved_tensors
        for_x, for_grad, _ = wanted(ctx)
        return (
            input_gradient(grad, vector, x.shape, ctx.geometry) if for_x else None,
            convolve(x, vector, None, ctx.geometry) if for_grad else None,
            None,
            None,
        )


def _conv(
    kind: type[Geometry],
    dims: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> RuleResult:
    if not _is_ordinary(dims, input, weight):
        return NotImplemented
    stride = _expand(stride, dims)
    dilation = _expand(dilation, dims)
    if padding == "same" and set(stride) == {1}:
        spans = [d * (kernel - 1) for d, kernel in zip(dilation, weight.shape[2:], strict=False)]
        padding = [span // 2 for span in spans]
        if any(span % 2 for span in spans):
            input = F.pad(input, [amount for span in reversed(spans) for amount in (0, span % 2)])
    elif padding == "valid":
        padding = 0
    elif isinstance(padding, str):
        return NotImplemented
    return _run(input, weight, bias, kind(stride, _expand(padding, dims), dilation, False, (0,) * dims, groups))


def _conv_transpose(
    kind: type[Geometry],
    dims: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
) -> RuleResult:
    if not _is_ordinary(dims, input, weight):
        return NotImplemented
    stride, padding, dilation, output_padding = (_expand(v, dims) for v in (stride, padding, dilation, output_padding))
    return _run(input, weight, bias, kind(stride, padding, dilation, True, output_padding, groups))


def _is_ordinary(dims: int, x: Tensor, weight: Tensor) -> bool:
    """Whether the rule handles this call.

    Complex, empty and malformed calls go to PyTorch, which also raises their errors.
    """
    return weight.dim() == dims + 2 and x.dim() - dims in (1, 2) and x.is_floating_point() and x.numel() > 0


def _expand(size: Size, dims: int) -> tuple[int, ...]:
    sizes = tuple(map(int, size)) if isinstance(size, Sequence) else (int(size),)
    return sizes * dims if len(sizes) == 1 else sizes


def _run(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
        # The cast is made outside the Function, so that it saves the operands that the kernel really gets.
        dtype = torch.get_autocast_dtype(x.device.type)
        x = x.to(dtype)
        weight = weight.to(dtype)
        bias = None if bias is None else bias.to(dtype)
    if x.dim() < weight.dim():
        return convolve(x.unsqueeze(0), weight, bias, geometry).squeeze(0)
    return convolve(x, weight, bias, geometry)


def rules(kind: type[Geometry]) -> Rules:
    plain = (F.conv1d, F.conv2d, F.conv3d)
    transposed = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)
    return {
        function: partial(rule, kind, dims)
        for rule, functions in ((_conv, plain), (_conv_transpose, transposed))
        for dims, function in enumerate(functions, 1)
    }


RULES = rules(Geometry)
MEASURED_RULES = rules(Measured)
