"""Operators that only move entries: joining, padding with a constant, repeating and shuffling."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from curvgan._compiler.codegen.cpp.builder import Builder, require
from curvgan._compiler.codegen.cpp.operators.formulas import Rule
from curvgan._compiler.codegen.cpp.values import FLOATS, Form, Value, View, constant, restrided, viewed, views_in
from curvgan._torch.private.operators import AtenOperator

Window = Callable[[Tensor], Tensor]


def _laid_out_like(form: Form, parts: Sequence[Value]) -> Form:
    """Give a form the memory order of the largest operand that has one, so that images stay channels-last."""
    views = [
        view for part in parts for view in views_in(part) if all(view.strides) and len(view.shape) == len(form.shape)
    ]
    largest = max(views, key=lambda view: view.footprint, default=None)
    return Form.ordered(form.shape, form.dtype, largest.strides) if largest else form


def _joined(out: Builder, form: Form, parts: Sequence[Value], axis: int) -> Value:
    require(form.dtype in (*FLOATS, torch.bool))
    sizes = [part.shape[axis] for part in parts]
    windows = [
        partial(Tensor.narrow, dim=axis, start=start, length=size)
        for start, size in zip(itertools.accumulate(sizes, initial=0), sizes, strict=False)
    ]
    return out.assembled(_laid_out_like(form, parts), list(zip(windows, parts, strict=True)))


def _stacked(out: Builder, form: Form, parts: Sequence[Value], axis: int) -> Value:
    require(form.dtype in (*FLOATS, torch.bool))
    return out.assembled(form, [(partial(Tensor.select, dim=axis, index=at), part) for at, part in enumerate(parts)])


def _overwritten(window: AtenOperator, out: Builder, form: Form, whole: Value, part: Value, *where: object) -> Value:
    """Lower a scatter into a window.

    PyTorch's own operator would copy its operand's whole storage, which is the arena.
    """
    parts: list[tuple[Window, Value]] = [(Tensor.detach, whole), (lambda tensor: window(tensor, *where), part)]
    return out.assembled(_laid_out_like(form, [whole, part]), parts)


def _embedded(window: AtenOperator, out: Builder, form: Form, part: Value, _shape: object, *where: object) -> Value:
    return _overwritten(window, out, form, constant(0, form.shape, form.dtype), part, *where)


def padded(out: Builder, form: Form, x: Value, amounts: Sequence[int], number: float) -> Value:
    """Pad with a constant. A negative amount cuts entries off."""
    require(form.dtype in FLOATS)
    kept = [slice(None)] * len(x.shape)
    inside = [slice(None)] * len(x.shape)
    borders = []
    for axis, before, after in zip(reversed(range(len(x.shape))), amounts[::2], amounts[1::2], strict=False):
        require(max(-before, 0) + max(-after, 0) < x.shape[axis])
        kept[axis] = slice(max(-before, 0), x.shape[axis] - max(-after, 0))
        inside[axis] = slice(max(before, 0), form.shape[axis] - max(after, 0))
        borders += [(*inside[:axis], edge) for edge in (slice(inside[axis].start), slice(inside[axis].stop, None))]
    rest = viewed(x, _at(kept))
    if rest.shape == form.shape:
        return rest
    filling = constant(number, (), form.dtype)
    return out.assembled(_laid_out_like(form, [x]), [*((_at(own), filling) for own in borders), (_at(inside), rest)])


def _at(slices: Sequence[slice]) -> Window:
    return lambda tensor: tensor[tuple(slices)]


def _tiled(out: Builder, form: Form, x: Value, counts: Sequence[int]) -> Value:
    sizes = (1,) * (len(counts) - len(x.shape)) + x.shape
    apart = viewed(x, lambda tensor: tensor.view([size for own in sizes for size in (1, own)]))
    return out.reshaped(out.broadcast(apart, [size for pair in zip(counts, sizes, strict=True) for size in pair]), form)


def _rolled(out: Builder, form: Form, x: Value, shifts: Sequence[int], axes: Sequence[int]) -> Value:
    require(axes)
    for shift, axis in zip(shifts, axes, strict=True):
        size = x.shape[axis]
        pieces = (size - shift % size, shift % size), (0, size - shift % size)
        parts = [viewed(x, partial(Tensor.narrow, dim=axis, start=start, length=length)) for start, length in pieces]
        x = _joined(out, form, parts, axis)
    return x


def _flipped(out: Builder, form: Form, x: Value, axes: Sequence[int]) -> Value:
    """Reverse some axes.

    The result is stored at once, since PyTorch works out the strides of our views, and knows no negative ones.
    """
    turned = {axis % max(len(x.shape), 1) for axis in axes}

    def backwards(view: View) -> View:
        steps = list(enumerate(view.strides))
        last = sum(stride * (view.shape[axis] - 1) for axis, stride in steps if axis in turned)
        strides = tuple(-stride if axis in turned else stride for axis, stride in steps)
        return view._replace(strides=strides, offset=view.offset + last)

    out.write(result := _laid_out_like(form, [x]).new(), restrided(x, x.shape, backwards))
    return result


def _shuffled(out: Builder, form: Form, x: Value, factor: int) -> Value:
    require(len(x.shape) == 4)
    blocks = viewed(x, lambda tensor: tensor.unflatten(1, (-1, factor, factor)).permute(0, 1, 4, 2, 5, 3))
    return out.reshaped(blocks, Form.channels_last(form.shape, form.dtype))


def _unshuffled(out: Builder, form: Form, x: Value, factor: int) -> Value:
    require(len(x.shape) == 4)
    blocks = viewed(
        x, lambda tensor: tensor.unflatten(3, (-1, factor)).unflatten(2, (-1, factor)).permute(0, 1, 3, 5, 2, 4)
    )
    return out.reshaped(blocks, Form.channels_last(form.shape, form.dtype))


RULES: dict[str, Rule] = {
    "cat": _joined,
    "stack": _stacked,
    "select_backward": partial(_embedded, torch.ops.aten.select.int),
    "slice_backward": partial(_embedded, torch.ops.aten.slice.Tensor),
    "select_scatter": partial(_overwritten, torch.ops.aten.select.int),
    "slice_scatter": partial(_overwritten, torch.ops.aten.slice.Tensor),
    "diagonal_scatter": partial(_overwritten, torch.ops.aten.diagonal.default),
    "constant_pad_nd": padded,
    "repeat": _tiled,
    "flip": _flipped,
    "roll": _rolled,
    "pixel_shuffle": _shuffled,
    "pixel_unshuffle": _unshuffled,
}
