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

from curvgan._rules.pruning import apply, wanted
from curvgan._torch_internals import in_backward, in_trace, is_batched

Size = int | Sequence[int]


class Geometry(NamedTuple):
    """The trailing arguments of ``torch.convolution``."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    transposed: bool
    output_padding: tuple[int, ...]
    groups: int


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    if is_batched(x, weight):
        return torch.convolution(x, weight, bias, *geometry)
    if torch.is_grad_enabled():
        return apply(_Convolution, x, weight, bias, geometry)
    # The forward pass keeps stock's very bits, and a trace keeps whole convolutions.
    if bias is None and is_thin(x, weight, geometry) and in_backward() and not in_trace():
        return thin_transposed(x, weight)
    return torch.convolution(x, weight, bias, *geometry)


def input_gradient(grad: Tensor, weight: Tensor, shape: torch.Size, geometry: Geometry) -> Tensor:
    """The adjoint of ``convolve`` in ``x``, which has this ``shape``."""
    stride, padding, dilation, transposed, _, groups = geometry
    if transposed:
        result = convolve(grad, weight, None, Geometry(stride, padding, dilation, False, (0,) * len(stride), groups))
        # An output padding of a stride or more, which dilation permits, yields positions that x never had.
        return result if result.shape == shape else result[tuple(map(slice, shape))]
    unreached = tuple(
        (size + 2 * p - d * (kernel - 1) - 1) % s
        for size, kernel, s, p, d in zip(shape[2:], weight.shape[2:], stride, padding, dilation, strict=True)
    )
    return convolve(grad, weight, None, Geometry(stride, padding, dilation, True, unreached, groups))


def weight_gradient(x: Tensor, grad: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    """The adjoint of ``convolve`` in the weight. ``weight`` gives only the shape and the memory format."""
    if torch.is_grad_enabled() and not is_batched(x, grad):
        return apply(_WeightGradient, x, grad, weight.detach(), geometry)
    return torch.ops.aten.convolution_backward(grad, x, weight, None, *geometry, (False, True, False))[1]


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
    dims: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Any:
    if not _is_ordinary(dims, input, weight):
        return NotImplemented
    stride, dilation = _expand(stride, dims), _expand(dilation, dims)
    if padding == "same" and set(stride) == {1}:
        spans = [d * (kernel - 1) for d, kernel in zip(dilation, weight.shape[2:], strict=False)]
        padding = [span // 2 for span in spans]
        if any(span % 2 for span in spans):
            input = F.pad(input, [amount for span in reversed(spans) for amount in (0, span % 2)])
    elif padding == "valid":
        padding = 0
    elif isinstance(padding, str):
        return NotImplemented
    return _run(input, weight, bias, Geometry(stride, _expand(padding, dims), dilation, False, (0,) * dims, groups))


def _conv_transpose(
    dims: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
) -> Any:
    if not _is_ordinary(dims, input, weight):
        return NotImplemented
    stride, padding, dilation, output_padding = (_expand(v, dims) for v in (stride, padding, dilation, output_padding))
    return _run(input, weight, bias, Geometry(stride, padding, dilation, True, output_padding, groups))


def _is_ordinary(dims: int, x: Tensor, weight: Tensor) -> bool:
    """Complex, empty and malformed calls go to PyTorch, which also words their errors."""
    return weight.dim() == dims + 2 and x.dim() - dims in (1, 2) and x.is_floating_point() and x.numel() > 0


def _expand(size: Size, dims: int) -> tuple[int, ...]:
    sizes = tuple(map(int, size)) if isinstance(size, Sequence) else (int(size),)
    return sizes * dims if len(sizes) == 1 else sizes


def _run(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
        # Cast out here, so that the rule saves the operands that the kernel really gets.
        dtype = torch.get_autocast_dtype(x.device.type)
        x, weight, bias = x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    if x.dim() < weight.dim():
        return convolve(x.unsqueeze(0), weight, bias, geometry).squeeze(0)
    return convolve(x, weight, bias, geometry)


def is_thin(x: Tensor, weight: Tensor, geometry: Geometry) -> bool:
    """Whether this is the transposed convolution next to an image, which CPU libraries run at a tenth of their rate."""
    stride, padding, dilation, transposed, output_padding, groups = geometry
    doubles = (*weight.shape[2:], *stride, *padding, *dilation, *output_padding) == (4, 4, 2, 2, 1, 1, 1, 1, 0, 0)
    return transposed and doubles and groups == 1 and weight.shape[1] <= 4 <= len(weight) // 4 and x.is_cpu


def thin_transposed(x: Tensor, weight: Tensor) -> Tensor:
    """One matrix product gives every pixel's 4x4 patch. The patches' quarters then add up without overlap."""
    batch, _, height, width = x.shape
    channels = weight.shape[1]
    patches = torch.bmm(weight.flatten(1).T.expand(batch, -1, -1), x.flatten(2))
    patches = patches.view(batch, channels, 2, 2, 2, 2, height, width)
    phases = x.new_zeros(batch, channels, 2, 2, height + 1, width + 1)
    for row in range(2):
        for column in range(2):
            phases[..., row : row + height, column : column + width] += patches[:, :, row, :, column]
    result = x.new_empty(batch, channels, 2 * height, 2 * width)
    for row in range(2):
        for column in range(2):
            phase = phases[:, :, 1 - row, 1 - column, row : row + height, column : column + width]
            result[:, :, row::2, column::2] = phase
    return result


RULES = {
    F.conv1d: partial(_conv, 1),
    F.conv2d: partial(_conv, 2),
    F.conv3d: partial(_conv, 3),
    F.conv_transpose1d: partial(_conv_transpose, 1),
    F.conv_transpose2d: partial(_conv_transpose, 2),
    F.conv_transpose3d: partial(_conv_transpose, 3),
}
