"""Cuts overlapping patches out of a tensor, as ``unfold`` does, and adds them up again, as ``fold`` does."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from curvgan._compiler.codegen.cpp import loops
from curvgan._compiler.codegen.cpp.builder import Builder, natural_form, require
from curvgan._compiler.codegen.cpp.instructions import Routine
from curvgan._compiler.codegen.cpp.operators.formulas import Rule
from curvgan._compiler.codegen.cpp.operators.windows import padded
from curvgan._compiler.codegen.cpp.values import Form, Value, View, constant, viewed, views_in

Pair = Sequence[int]


def _patches(kernel: Pair, dilation: Pair, stride: Pair, images: Tensor) -> Tensor:
    """View images by sample, channel, the kernel's two axes and the two axes of its position."""
    for axis, size, gap, step in zip((2, 3), kernel, dilation, stride, strict=True):
        images = images.unfold(axis, (size - 1) * gap + 1, step)[..., ::gap]
    return images.permute(0, 1, 4, 5, 2, 3)


def _with_border(shape: Sequence[int], padding: Pair) -> tuple[int, ...]:
    return *shape[:2], *(size + 2 * amount for size, amount in zip(shape[2:], padding, strict=True))


def _unfolded(out: Builder, form: Form, x: Value, kernel: Pair, dilation: Pair, padding: Pair, stride: Pair) -> Value:
    require(len(x.shape) == 4)
    whole = Form.ordered(_with_border(x.shape, padding), x.dtype)
    images = out.stored(padded(out, whole, x, [padding[1]] * 2 + [padding[0]] * 2, 0), whole)
    return out.reshaped(viewed(images, partial(_patches, kernel, dilation, stride)), form)


def _overlaid(
    out: Builder, form: Form, window: Callable[[Tensor], Tensor], patches: Value, apart: Sequence[int]
) -> View:
    """Add patches into a window on zeros. The window's entries coincide only along axes that are not ``apart``."""
    require(form.dtype in (torch.float32, torch.float64))
    out.write(result := form.new(), constant(0, form.shape, form.dtype))
    target: Any = viewed(result, window)
    terms = out.reshaped(patches, Form.ordered(target.shape, form.dtype))
    order = natural_form(terms).strides
    axes = sorted(range(len(target.shape)), key=lambda axis: (target.shape[axis] > 1, -order[axis]))
    # The threads divide an axis along which no entries coincide. Any one axis alone may be vectorised.
    widest = max((axis for axis in axes[:-1] if axis in apart), key=target.shape.__getitem__, default=None)
    is_parallel = widest is not None and math.prod(target.shape) >= loops.PARALLEL
    *outer, inner = sorted(axes, key=lambda axis: axis != widest)
    body = loops.Body(views := [target, *views_in(terms), result])
    term = body.name(terms)
    lines = [loops.in_parallel() * is_parallel, *(loops.counting(f"i{axis}", 0, target.shape[axis]) for axis in outer)]
    lines += ["{", "#pragma omp simd", loops.counting(f"i{inner}", 0, target.shape[inner])]
    lines.append(f"{{ {' '.join(body.lines)} {body.place(target)} += {term}; }} }}")
    out.append(Routine(loops.function(views, lines), [target], views[1:], (out.origin,)))
    return result


def _folded(
    out: Builder, form: Form, x: Value, _size: Pair, kernel: Pair, dilation: Pair, padding: Pair, stride: Pair
) -> Value:
    require(len(form.shape) == 4)
    whole = Form.ordered(_with_border(form.shape, padding), form.dtype)
    sums = _overlaid(out, whole, partial(_patches, kernel, dilation, stride), x, apart=(0, 1))
    return padded(out, form, sums, [-padding[1]] * 2 + [-padding[0]] * 2, 0)


def _unfold_backward(out: Builder, form: Form, grad: Value, _shape: object, axis: int, size: int, step: int) -> Value:
    require(form.shape)
    apart = [own for own in range(len(form.shape)) if own != axis % len(form.shape)]
    return _overlaid(out, form, lambda tensor: tensor.unfold(axis, size, step), grad, apart)


RULES: dict[str, Rule] = {"im2col": _unfolded, "col2im": _folded, "unfold_backward": _unfold_backward}
