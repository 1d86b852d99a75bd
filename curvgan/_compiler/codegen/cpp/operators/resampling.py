"""Pooling, interpolation and padding by an image's own entries, with their adjoints. Results are channels-last."""

import itertools
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from curvgan._compiler.codegen.cpp import loops
from curvgan._compiler.codegen.cpp.builder import Builder, Declined, require
from curvgan._compiler.codegen.cpp.instructions import Origin, Routine
from curvgan._compiler.codegen.cpp.operators.formulas import Rule, finished, step
from curvgan._compiler.codegen.cpp.operators.taps import Taps, taps_of
from curvgan._compiler.codegen.cpp.values import (
    C_TYPES,
    FLOATS,
    Form,
    Value,
    View,
    cast,
    viewed,
    views_in,
    working_type,
)
from curvgan._torch.private.operators import schema_names

_MOST_TAPS = 6  # A *tap* is one weighted source entry of a result. One pass over several axes takes at most this many.


def _resampled(name: str, axes: int, out: Builder, form: Form, x: Value, *options: object) -> Value:
    """Lower a resampling operator. An input without a batch axis first gets axes of size 1 in front."""
    require(form.dtype in FLOATS and x.dtype == form.dtype)
    dtype = working_type(form.dtype)
    operator = getattr(torch.ops.aten, name).default

    def on_images(images: Tensor) -> Tensor:
        """Apply PyTorch's operator. An adjoint must also be told the forward operator's input, or its shape."""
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
    """Return the common weight of all taps. Decline unless each axis reads exactly these places, with one weight."""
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
    """Lower windows that lie side by side as a plain sum, which can fuse with the loops around it."""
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


def _by_taps(out: Builder, form: Form, x: Value, taps: Sequence[Taps]) -> Value:
    """Lower any resampling as weighted sums. If there are many taps, the axes are taken one after the other."""
    by_axis = {axis: own.compacted() for axis, own in enumerate(taps, 2)}
    count = math.prod(own.places.shape[1] for own in by_axis.values())
    is_smooth = all(view.strides[1] <= 1 or view.shape[1] == 1 for view in views_in(x))
    if count > 1 or not is_smooth:
        x = out.stored(x, Form.channels_last(x.shape, x.dtype))
    stages = [by_axis] if count <= _MOST_TAPS else [{axis: own} for axis, own in by_axis.items()]
    for stage in stages:
        shape = [len(stage[axis].places) if axis in stage else size for axis, size in enumerate(x.shape)]
        result = Form.channels_last(shape, form.dtype if stage is stages[-1] else working_type(form.dtype)).new()
        out.append(_mixing(result, x, stage, out.origin))
        x = result
    return x


def _mixing(target: View, source: Value, taps: Mapping[int, Taps], origin: Origin) -> Routine:
    """Write the C++ of the weighted sums. Its indices ``o`` run over the result, and ``i`` over the source."""
    kind = C_TYPES[working_type(target.dtype)]
    axes = range(len(target.shape))
    body = loops.Body(views := [target, *views_in(source)])
    entry = body.name(source)
    lines = []
    for axis, own in taps.items():
        for name, entries, table in (("places", "int32_t", own.places), ("weights", kind, own.weights)):
            numbers = ", ".join(map(repr, table.flatten().tolist()))
            lines.append(f"static const {entries} {name}{axis}[] = {{{numbers}}};")
    if max(math.prod(target.shape), math.prod(source.shape)) >= loops.PARALLEL:
        lines.append(f"{loops.in_parallel()} collapse(2)")
    lines += [loops.counting(f"o{axis}", 0, target.shape[axis]) for axis in axes if axis != 1]
    lines.append("{")
    terms = []
    for number, choice in enumerate(itertools.product(*(range(own.places.shape[1]) for own in taps.values()))):
        at = {
            axis: f"o{axis} * {own.places.shape[1]} + {tap}"
            for (axis, own), tap in zip(taps.items(), choice, strict=True)
        }
        lines.append(f"const {kind} weight{number} = {' * '.join(f'weights{axis}[{at[axis]}]' for axis in taps)};")
        lines += [f"const int64_t place{number}_{axis} = places{axis}[{at[axis]}];" for axis in taps]
        indices = ", ".join(
            f"i{axis} = place{number}_{axis}" if axis in taps else f"i{axis} = o{axis}" for axis in axes
        )
        terms.append(
            f"{{ const int64_t {indices}; {' '.join(body.lines)} sum += weighted<{kind}>(weight{number}, {entry}); }}"
        )
    lines += ["#pragma omp simd", loops.counting("o1", 0, target.shape[1]), f"{{ {kind} sum = 0;", *terms]
    lines.append(f"p0[{loops.index(target.strides, 'o')}] = {loops.in_memory('sum', target.dtype)}; }} }}")
    return Routine(loops.function(views, lines), [target], views[1:], (origin,))


def _max_pool_backward(out: Builder, form: Form, grad: Value, _x: Value, *options: Any) -> Value:
    """Add each gradient at the pixel that the pooling's index names."""
    require(len(form.shape) == 4 and form.dtype in FLOATS)
    dtype = working_type(form.dtype)
    indices = options[-1]
    result = Form.channels_last(form.shape, dtype).new()
    sources = [out.stored(own, Form.channels_last(own.shape, own.dtype)) for own in (cast(grad, dtype), indices)]
    channels = form.shape[1]
    pixels = math.prod(form.shape[2:])
    windows = math.prod(grad.shape[2:])
    lines = [
        loops.in_parallel() * (result.footprint >= loops.PARALLEL),
        f"{loops.counting('image', 0, form.shape[0])} {{ auto* sums = p0 + image * {pixels * channels};",
        f"{loops.counting('i', 0, pixels * channels)} sums[i] = 0;",
        loops.counting("window", f"image * {windows}", f"(image + 1) * {windows}"),
        f"{loops.counting('c', 0, channels)} {{ const uint64_t pixel = p2[window * {channels} + c];",
        f"if (pixel < {pixels}) sums[pixel * {channels} + c] += p1[window * {channels} + c]; }} }}",
    ]
    out.append(Routine(loops.function([result, *sources], lines), [result], sources, (out.origin,)))
    return cast(result, form.dtype)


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
