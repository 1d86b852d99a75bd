"""Two-dimensional convolutions as operators of our own, which take and give channels-last tensors.

Beside a 1x1 map the memory format is ambiguous, and the compiler's guess at a library's choice can be wrong. These
pin it, and choose the fastest kernel by shape alone, so that results repeat bit for bit.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from curvgan._backends.compiled import winograd
from curvgan._rules.speed.convolution import Geometry, is_thin, thin_transposed

_GEOMETRY = "int[] stride, int[] padding, int[] dilation, bool transposed, int[] output_padding, int groups"
LAST = torch.channels_last


def weight_format(like: Tensor) -> torch.memory_format:
    """cuDNN wants weights channels-last. On a CPU they stay as flat vectors have them."""
    return torch.contiguous_format if like.is_cpu else LAST


def _weight_result(like: Tensor, shape: Sequence[int], *_: Any) -> Tensor:
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=weight_format(like))


def _result(like: Tensor, shape: Sequence[int], *_: Any) -> Tensor:
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=LAST)


def _pinned(tensor: Tensor) -> Tensor:
    _, channels, height, width = tensor.shape
    strides = height * width * channels, 1, width * channels, channels
    return tensor.contiguous(memory_format=LAST).as_strided(tensor.shape, strides)


def _geometry(given: Sequence[Any]) -> Geometry:
    return Geometry._make(tuple(value) if isinstance(value, list) else value for value in given)


def _tile_size(large: Sequence[int], small: Sequence[int], weight: Sequence[int], g: Geometry, x: Tensor) -> int | None:
    stride = {(4, 4): 2, (3, 3): 1}.get((weight[2], weight[3]), 0)
    plain = g._replace(transposed=False) == Geometry((stride, stride), (1, 1), (1, 1), False, (0, 0), 1)
    suits = plain and tuple(large[2:]) == (stride * small[2], stride * small[3]) and x.is_cpu and x.dtype.itemsize >= 4
    return winograd.tile_size(small, large[1], weight[2]) if suits and winograd.is_available() else None


def _is_product(large: Sequence[int], weight: Sequence[int], g: Geometry, x: Tensor) -> bool:
    """Whether the kernel covers the whole large image."""
    return (
        x.is_cpu
        and tuple(large[2:]) == tuple(weight[2:])
        and not any(g.padding)
        and g.groups == 1
        and g.dilation == (1, 1)
    )


def _convolution(x: Tensor, shape: Sequence[int], weight: Tensor, *given: Any) -> Tensor:
    g, x, weight = _geometry(given), x.contiguous(memory_format=LAST), weight.contiguous(memory_format=weight_format(x))
    large, small = (shape, x.shape) if g.transposed else (x.shape, shape)
    if m := _tile_size(large, small, weight.shape, g, x):
        (winograd.to_large if g.transposed else winograd.to_small)(x, weight, m, into=(result := _result(x, shape)))
        return result
    if _is_product(large, weight.shape, g, x):
        return _pinned((x.flatten(1) @ (weight.flatten(1) if g.transposed else weight.flatten(1).T)).view(shape))
    return _pinned(thin_transposed(x, weight) if is_thin(x, weight, g) else torch.convolution(x, weight, None, *g))


def _weight_gradient(x: Tensor, shape: Sequence[int], grad: Tensor, *given: Any) -> Tensor:
    g, x, grad = _geometry(given), x.contiguous(memory_format=LAST), grad.contiguous(memory_format=LAST)
    large, small = (grad, x) if g.transposed else (x, grad)
    if m := _tile_size(large.shape, small.shape, shape, g, x):
        winograd.to_weight(large, small, m, into=(result := _weight_result(x, shape)))
        return result
    if _is_product(large.shape, shape, g, x):
        return (small.flatten(1).T @ large.flatten(1)).view(shape)
    result = torch.ops.aten.convolution_backward(grad, x, _result(x, shape), None, *g, (False, True, False))[1]
    return _weight_result(x, shape).copy_(result) if x.is_cpu else _pinned(result)


for _name, _kernel, _shape_only in (
    ("curvgan::convolution", _convolution, _result),
    ("curvgan::weight_gradient", _weight_gradient, _weight_result),
):
    torch.library.define(_name, f"(Tensor x, int[] shape, Tensor other, {_GEOMETRY}) -> Tensor")
    torch.library.impl(_name, "default", _kernel)
    torch.library.register_fake(_name, _shape_only)

convolution = torch.ops.curvgan.convolution.default
weight_gradient = torch.ops.curvgan.weight_gradient.default
