"""Pooling, interpolation and padding by an image's own entries, with their adjoints. Results are channels-last."""

import itertools
import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from curvgan._compiler.codegen.cpp import loops
from curvgan._compiler.codegen.cpp.builder import Builder, Declined, require
from curvgan._compiler.codegen.cpp.instructions import Routine
from curvgan._compiler.codegen.cpp.operators.formulas import Rule, finished, step
from curvgan._compiler.codegen.cpp.operators.taps import Taps, taps_of
from curvgan._compiler.codegen.cpp.values import (
    C_TYPES,
    FLOATS,
    Form,
    Formula,
    Value,
    View,
    viewed,
    views_in,
    working_type,
)
from curvgan._torch_internals import schema_names

_MOST_CHANNELS = 1 << 14  # a pixel's sums lie on the stack
_FEW_READS = 1.5  # of each entry, up to which a formula is computed at each read


def _resampled(name: str, axes: int, out: Builder, form: Form, x: Value, *options: Any) -> Value:
    """An image without a batch, or a signal, gets axes of size 1 in front."""
    require(form.dtype in FLOATS and x.dtype == form.dtype)
    dtype, operator = working_type(form.dtype), getattr(torch.ops.aten, name).default

    def on_images(images: Tensor) -> Tensor:
        """An adjoint is also told the forward operator's input, or the shape of that."""
        shape = [len(images), 1, *form.shape[-axes:]]
        names = schema_names(operator)
        given = [images.new_empty(shape) if isinstance(own, Value) else own for own in options]
        given = [shape if key == "input_size" else own for key, own in zip(names[1:], given, strict=True)]
        return operator(images[:, None], *given)[:, 0]

    taps = taps_of(on_images, x.shape[-axes:], dtype)
    source = viewed(x, lambda tensor: tensor[(None,) * (axes + 2 - len(x.shape))])
    last = Form.channels_last((*source.shape[:2], *form.shape[-axes:]), form.dtype)
    for way in (_by_tiles, _by_repeats):
        with suppress(Declined):
            return out.reshaped(way(out, last, source, taps), form)
    return out.reshaped(_by_taps(out, last, source, taps), form)


def _scale_of(taps: Sequence[Taps], places: Sequence[Tensor]) -> float:
    """It declines unless each axis reads just these places, all with one weight."""
    scale = 1.0
    for own, expected in zip(taps, places, strict=True):
        used = own.weights != 0
        require((used.sum(1) == expected.shape[1]).all() and len(own.weights[used].unique()) == 1)
        require(torch.equal(own.places[used].view(expected.shape).sort().values, expected))
        scale *= float(own.weights[used][0])
    return scale


def _scaled(out: Builder, value: Value, scale: float) -> Value:
    return value if scale == 1 else step("{0} * {1}", out, value, scale)


def _by_tiles(out: Builder, form: Form, x: Value, taps: Sequence[Taps]) -> Value:
    """Windows that lie side by side are a plain sum, which the loops around it can take in."""
    sides = list(zip(form.shape[2:], x.shape[2:], strict=True))
    require(not any(large % small for small, large in sides))
    scale = _scale_of(taps, [torch.arange(large, device="cpu").view(small, -1) for small, large in sides])
    shape = [*x.shape[:2], *(size for small, large in sides for size in (small, large // small))]
    sums = out.summed(step("{0}", out, viewed(x, lambda tensor: tensor.view(shape))), range(3, len(shape), 2))
    return finished(out, _scaled(out, sums, scale), form)


def _by_repeats(out: Builder, form: Form, x: Value, taps: Sequence[Taps]) -> Value:
    sides = list(zip(x.shape[2:], form.shape[2:], strict=True))
    require(not any(large % small for small, large in sides))
    scale = _scale_of(taps, [torch.arange(large, device="cpu")[:, None] // (large // small) for small, large in sides])
    shape = [*x.shape[:2], *(size for small, large in sides for size in (small, large // small))]
    share = finished(out, _scaled(out, x, scale), Form.ordered(x.shape, form.dtype))
    spread = viewed(share, lambda tensor: tensor[(slice(None),) * 2 + (slice(None), None) * len(sides)].expand(shape))
    return out.reshaped(spread, form)


def _by_taps(out: Builder, form: Form, x: Value, taps: Sequence[Taps]) -> View:
    require(x.shape[1] <= _MOST_CHANNELS)
    reads = math.prod(int(own.weights.count_nonzero()) for own in taps)
    is_smooth = all(view.strides[1] <= 1 or view.shape[1] == 1 for view in views_in(x))
    if reads > _FEW_READS * math.prod(x.shape[2:]) or not is_smooth:
        x = out.stored(x, Form.channels_last(x.shape, x.dtype))
    out.append(_mixing(result := form.new(), x, taps, out.origin))
    return result


def _mixing(target: View, source: Value, taps: Sequence[Taps], origin: str) -> Routine:
    """The indices ``o`` run over the result, and ``i`` over the source. No entry is read for a weight of zero."""
    kind, axes = C_TYPES[working_type(target.dtype)], range(2, len(target.shape))
    body = loops.Body(views := [target, *views_in(source)])
    entry, lines = body.name(source), []
    for axis, own in zip(axes, taps, strict=True):
        used = own.weights != 0
        starts = itertools.accumulate(used.sum(1).tolist(), initial=0)
        lines.append(f"static const int32_t starts{axis}[] = {{{', '.join(map(str, starts))}}};")
        lines.append(f"static const int32_t places{axis}[] = {{{', '.join(map(str, own.places[used].tolist()))}}};")
        lines.append(
            f"static const {kind} weights{axis}[] = {{{', '.join(map(float.hex, own.weights[used].tolist()))}}};"
        )
    channels = "#pragma omp simd\n" + loops.counting("i1", 0, target.shape[1])
    if max(math.prod(target.shape), math.prod(source.shape)) >= loops.PARALLEL:
        lines.append("#pragma omp parallel for collapse(2)")
    lines += [loops.counting(f"o{axis}", 0, target.shape[axis]) for axis in (0, *axes)]
    lines.append(f"{{ const int64_t i0 = o0; {kind} sums[{target.shape[1]}] = {{}};")
    lines += [loops.counting(f"t{axis}", f"starts{axis}[o{axis}]", f"starts{axis}[o{axis} + 1]") for axis in axes]
    lines.append("{ " + " ".join(f"const int64_t i{axis} = places{axis}[t{axis}];" for axis in axes))
    lines.append(f"const {kind} weight = {' * '.join(f'weights{axis}[t{axis}]' for axis in axes)};")
    lines += [channels, f"{{ {' '.join(body.lines)} sums[i1] += weight * {entry}; }} }}"]
    place = loops.index((target.strides[0], 0, *target.strides[2:]), "o")
    lines += [channels, f"p0[{place} + i1] = {loops.in_memory('sums[i1]', target.dtype)}; }}"]
    return Routine(loops.function(views, lines), [target], views[1:], (origin,))


def _max_pool_backward(out: Builder, form: Form, grad: Value, _x: Value, *options: Any) -> Value:
    """Where the windows lie side by side, each entry takes its window's gradient if the index names it."""
    kernel, stride, padding, dilation, _, indices = options
    require(len(form.shape) == 4 and len(kernel) == 2 and [*(stride or kernel)] == [*kernel])
    require(not any(padding) and set(dilation) == {1} and form.dtype in FLOATS)
    (height, width), (down, across) = grad.shape[2:], kernel
    require(form.shape[2:] == (height * down, width * across))
    places = Form.ordered((height, down, width, across), torch.int64).new()
    counting_up = f"{loops.counting('i', 0, places.footprint)} p0[i] = i;"
    out.append(Routine(loops.function([places], [counting_up]), [places], [], (out.origin,)))
    shape = (*grad.shape[:2], *places.shape)
    stored = (out.stored(own, Form.channels_last(own.shape, own.dtype)) for own in (grad, indices))
    spread = [viewed(own, lambda tensor: tensor[:, :, :, None, :, None].expand(shape)) for own in stored]
    chosen = Formula("{1} == {2} ? {0} : 0", shape, form.dtype, (*spread, out.broadcast(places, shape)))
    return out.reshaped(chosen, Form.channels_last(form.shape, form.dtype))


_FAMILIES = {
    1: ("upsample_linear1d",),
    2: (
        "upsample_bilinear2d",
        "upsample_bicubic2d",
        "_upsample_bilinear2d_aa",
        "_upsample_bicubic2d_aa",
        "avg_pool2d",
        "_adaptive_avg_pool2d",
    ),
    3: ("upsample_trilinear3d", "avg_pool3d", "_adaptive_avg_pool3d"),
}
_IN_ANY_DIMENSION = "upsample_nearest", "_upsample_nearest_exact", "reflection_pad", "replication_pad"
RULES: dict[str, Rule] = {
    name: partial(_resampled, name, axes)
    for axes, families in _FAMILIES.items()
    for family in (*families, *(f"{stem}{axes}d" for stem in _IN_ANY_DIMENSION))
    for name in (family, f"{family}_backward")
}
RULES["max_pool2d_with_indices_backward"] = _max_pool_backward
