"""The three derivatives by PyTorch's own kernels, on any device."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from curvgan._kernels.problem import Problem


def solve(p: Problem, first: Tensor, second: Tensor) -> Tensor:
    """Compute the problem's result from its other two operands, which come in the order large, small, weight."""
    if first.is_cpu and (product := _as_product(p, first, second)) is not None:
        return product
    first = _unambiguous(first)
    second = _unambiguous(second)
    geometry = (p.stride, p.padding, p.dilation)
    if p.direction == "to_small":
        return torch.convolution(first, second, None, *geometry, False, (0, 0), p.groups)
    if p.direction == "to_weight":
        like = torch.empty(p.weight, dtype=first.dtype, device=first.device, memory_format=torch.channels_last)
        wanted = False, True, False
        return torch.ops.aten.convolution_backward(
            second, first, like, None, *geometry, False, (0, 0), p.groups, wanted
        )[1]
    axes = zip(p.large[2:], p.small[2:], p.weight[2:], *geometry, strict=True)
    unreached = tuple(large + 2 * pad - (small - 1) * s - d * (k - 1) - 1 for large, small, k, s, pad, d in axes)
    if is_thin(first, second, *geometry, unreached, p.groups):
        return thin_transposed(first, second)
    return torch.convolution(first, second, None, *geometry, True, unreached, p.groups)


def channels_last_strides(shape: Sequence[int]) -> tuple[int, ...]:
    _, channels, height, width = shape
    return height * width * channels, 1, width * channels, channels


def _unambiguous(image: Tensor) -> Tensor:
    """Return a channels-last tensor with the usual stride along each axis of size 1 too.

    A view from a batch to groups leaves another stride there. PyTorch then takes the tensor for row-major in one place
    and for channels-last in the next, and the weight gradient of a grouped convolution comes out wrong.
    """
    usual = channels_last_strides(image.shape)
    is_last = image.is_contiguous(memory_format=torch.channels_last) and not image.is_contiguous()
    return image.as_strided(image.shape, usual) if is_last and image.stride() != usual else image


def _as_product(p: Problem, first: Tensor, second: Tensor) -> Tensor | None:
    """Compute the convolution as one matrix product if its kernel covers the whole large image, or return ``None``."""
    if p.large[2:] != p.weight[2:] or any(p.padding) or p.groups > 1 or p.dilation != (1, 1):
        return None
    a = first.flatten(1)
    b = second.flatten(1)
    return (a @ b.T if p.direction == "to_small" else a @ b if p.direction == "to_large" else b.T @ a).view(p.result)


def is_thin(x: Tensor, weight: Tensor, *geometry: object) -> bool:
    """Whether this is a transposed convolution to very few channels, as in a generator's last layer.

    CPU libraries run those at a tenth of their usual rate. ``geometry`` is the stride, padding, dilation, output
    padding and groups.
    """
    doubles = (weight.shape[2:], *geometry) == ((4, 4), (2, 2), (1, 1), (1, 1), (0, 0), 1)
    return doubles and weight.shape[1] <= 4 <= len(weight) // 4 and x.is_cpu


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


def is_pointwise(
    image: Tensor, weight: Tensor, stride: Sequence[int], padding: Sequence[int], unreached: Sequence[int], groups: int
) -> bool:
    """Whether this is a 1x1 convolution of a row-major image on a CPU, whose libraries would first reorder it."""
    is_plain = image.is_cpu and image.dtype == weight.dtype in (torch.float32, torch.float64) and groups == 1
    if not (is_plain and {*weight.shape[2:], *stride} == {1} and not any((*padding, *unreached))):
        return False
    # With fewer pixels, a matrix product for each sample would spend most of its time reading the weight.
    return image.is_contiguous() and math.prod(image.shape[2:]) >= max(min(weight.shape[:2]) / 2, 2)


def pointwise(matrix: Tensor, image: Tensor) -> Tensor:
    result = image.new_empty(len(image), len(matrix), *image.shape[2:])
    torch.bmm(matrix.expand(len(image), -1, -1), image.flatten(2), out=result.flatten(2))
    return result


def pointwise_weight(rows: Tensor, columns: Tensor) -> Tensor:
    """Return a 1x1 convolution's weight gradient from the images whose channels are its first and second axis."""
    products = torch.bmm(rows.flatten(2), columns.flatten(2).mT)
    return products.view(*products.shape, *[1] * (rows.dim() - 2)).sum(0)
