"""Three-dimensional convolutions as two-dimensional ones, whose channels hold the slices that the kernel spans."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from curvgan._compiler.passes import convolutions
from curvgan._kernels.choice import LAST
from curvgan._kernels.problem import result_shape


def fits(x: Tensor, geometry: Sequence[Any]) -> bool:
    """Whether this convolution can be rewritten. ``geometry`` is the trailing arguments of ``torch.convolution``."""
    stride, padding, dilation, _, output_padding, groups = geometry
    is_spelt_out = all(len(own) == 3 for own in (stride, padding, dilation, output_padding))
    return x.is_cpu and x.dim() == 5 and x.is_floating_point() and is_spelt_out and groups == dilation[0] == 1


def convolution(x: Tensor, weight: Tensor, geometry: Sequence[Any]) -> Tensor:
    stride, padding, _, transposed, *_ = geometry
    shape = result_shape(x.shape, weight.shape, geometry)
    if transposed:
        return _transposed(x, weight, shape, geometry)
    images = _stacked(x, weight.shape[2], stride[0], padding[0], shape[2])
    filters = weight.transpose(1, 2).flatten(1, 2)
    plane = _in_a_slice(geometry)
    result = convolutions.convolution(images, [len(images), shape[1], *shape[3:]], filters.contiguous(), *plane)
    return result.unflatten(0, (len(x), -1)).transpose(1, 2)


def weight_gradient(x: Tensor, grad: Tensor, shape: Sequence[int], geometry: Sequence[Any]) -> Tensor:
    stride, padding, dilation, transposed, *_ = geometry
    large, small = (grad, x) if transposed else (x, grad)
    images = _stacked(large, shape[2], stride[0], padding[0], small.shape[2])
    plane = stride[1:], padding[1:], dilation[1:], False, [0, 0], 1
    slices = _stacked(small, 1, 1, 0, small.shape[2])
    filters = convolutions.weight_gradient(images, [shape[0], images.shape[1], *shape[3:]], slices, *plane)
    return filters.unflatten(1, (shape[2], -1)).transpose(1, 2)


def _transposed(x: Tensor, weight: Tensor, shape: Sequence[int], geometry: Sequence[Any]) -> Tensor:
    """Compute a transposed convolution.

    Along the depth it becomes a convolution of stride 1, with a set of output channels for each phase of the stride.
    """
    phases = geometry[0][0]
    padding = geometry[1][0]
    depth = shape[2]
    taps = -(-weight.shape[2] // phases)
    first = padding // phases
    positions = (depth - 1 + padding) // phases - first + 1
    images = _stacked(x, taps, 1, taps - 1 - first, positions)
    kernel = F.pad(weight, (0, 0, 0, 0, 0, taps * phases - weight.shape[2])).unflatten(2, (taps, phases))
    filters = kernel.flip(2).permute(2, 0, 3, 1, 4, 5).reshape(images.shape[1], -1, *weight.shape[3:])
    planes = [len(images), filters.shape[1], *shape[3:]]
    result = convolutions.convolution(images, planes, filters.contiguous(), *_in_a_slice(geometry))
    slices = result.unflatten(0, (len(x), -1)).unflatten(2, (phases, -1)).permute(0, 1, 2, 4, 5, 3)
    return slices.flatten(1, 2).narrow(1, padding - first * phases, depth).permute(0, 4, 1, 2, 3)


def _stacked(x: Tensor, taps: int, stride: int, padding: int, positions: int) -> Tensor:
    """Make an image for each sample and depth, whose channels are those of all the slices that the kernel spans.

    It is larger than ``x``, so it is made anew for each product and never kept.
    """
    after = (positions - 1) * stride + taps - padding - x.shape[2]
    windows = F.pad(x, (0, 0, 0, 0, padding, after)).unfold(2, taps, stride)
    pixels = windows.permute(0, 2, 3, 4, 5, 1).reshape(-1, *x.shape[3:], taps * x.shape[1])
    return pixels.permute(0, 3, 1, 2).contiguous(memory_format=LAST)


def _in_a_slice(geometry: Sequence[Any]) -> list[object]:
    return [own[1:] if isinstance(own, Sequence) else own for own in geometry]
