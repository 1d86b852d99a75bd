"""C++ loops over formulas. Shapes and strides are constants, so the compiler vectorises them."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from curvgan._compiler.codegen.cpp.values import C_TYPES, Value, View, terms_of, views_in

# PyTorch's flags turn the vectoriser off. GCC would also move work into the arms of a `?:`, and leave that loop scalar.
HEADER = """#pragma GCC optimize("tree-loop-vectorize", "no-tree-sink", "no-tree-pre", "no-trapping-math")
#include <stdint.h>

// Within a few roundings, and without a call, so that it is vectorised. With e = exp(-2 |x|) - 1 it is -e / (e + 2).
static inline __attribute__((always_inline)) float hyperbolic_tangent(float x) {
  const float size = __builtin_fabsf(x), y = -2 * (size < 10 ? size : 10);
  const int32_t n = int32_t(y * 1.44269504f - 0.5f);
  const float r = (y - n * 0.693359375f) + n * 2.12194440e-4f;  // the logarithm of 2, in two parts
  const float tail = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)));
  const float series = r + r * r * (0.5f + r * (1.f / 6 + r * tail));
  const union { int32_t bits; float value; } power = {(n + 127) << 23};
  const float e = power.value * series + (power.value - 1);
  return x == x ? __builtin_copysignf(e / (e + 2), x) : x;
}
"""
PARALLEL = 32_768  # entries, below which threads cost more than they save

Axis = tuple[int, tuple[int, ...]]  # its size, and each view's stride


def storing(target: View, value: Value) -> tuple[str, list[View]]:
    """A function's parameters and body, and the views to call it with."""
    views = [target, *views_in(value)]
    axes = _axes(views, target)
    *outer, inner = (_loop(number, 0, size) for number, (size, _) in enumerate(axes))
    threads = "#pragma omp parallel for" if math.prod(target.shape) >= PARALLEL else ""
    if outer:
        lines = [threads and f"{threads} collapse({len(outer)})", *outer, "{", "#pragma omp simd", inner]
    else:
        lines = ["{", f"{threads or '#pragma omp'} simd", inner]
    lines.append(f"{{ {_computing(value, views, axes)} p0[{_index(axes, 0)}] = result; }} }}")
    return _function(views, lines), views


def adding(sums: View, value: Value, parts: int) -> tuple[str, list[View]]:
    """``sums`` has the value's shape, and no stride where that is summed. Each part adds into a copy of its own."""
    views = [sums, *views_in(value)]
    axes = _axes(views, _leader(views))
    (size, (is_kept, *_)), count = axes[0], sums.footprint
    loops = [_loop(number, 0, size) for number, (size, _) in enumerate(axes)]
    loops[0] = _loop(0, f"{size} * part / {parts}", f"{size} * (part + 1) / {parts}")
    place, body = f"own[{_index(axes, 0)}]", _computing(value, views, axes)
    if axes[-1][1][0]:
        inner = ["#pragma omp simd", loops[-1], f"{{ {body} {place} += result; }}"]
    else:
        inner = ["double sum = 0;", "#pragma omp simd reduction(+ : sum)", loops[-1], f"{{ {body} sum += result; }}"]
        inner.append(f"{place} += sum;")
    lines = [
        f"for (int64_t i = 0; i < {count * copies_of(sums, value, parts)}; i++) p0[i] = 0;",
        "#pragma omp parallel for" * (parts > 1),
        f"for (int64_t part = 0; part < {parts}; part++) {{ double* own = p0 + part * {0 if is_kept else count};",
        *loops[:-1],
        "{",
        *inner,
        "} }",
    ]
    return _function(views, lines), views


def resampling(target: View, source: View, matrices: Sequence[Tensor]) -> tuple[str, list[View]]:
    """``target = rows @ source @ columns.T``, for channels-last images and sparse matrices."""
    lines, taps, kind = [], [], C_TYPES[target.dtype]
    for name, matrix, stride in zip("yx", matrices, source.strides[2:], strict=True):
        taps.append(max(int((matrix != 0).sum(1).max()), 1))
        places = matrix.abs().topk(taps[-1]).indices
        weights = matrix.gather(1, places)
        offsets = stride * torch.where(weights != 0, places, places[:, :1])  # so that no stranger's NaN is read
        lines.append(f"static const int64_t {name}[] = {{{', '.join(map(str, offsets.flatten().tolist()))}}};")
        lines.append(f"static const {kind} w{name}[] = {{{', '.join(w.hex() for w in weights.flatten().tolist())}}};")
    pairs = [(f"i1 * {taps[0]} + {i}", f"i2 * {taps[1]} + {j}") for i in range(taps[0]) for j in range(taps[1])]
    terms = (f"wy[{i}] * wx[{j}] * p1[i0 * {source.strides[0]} + y[{i}] + x[{j}] + i3]" for i, j in pairs)
    axes = [(target.shape[axis], (target.strides[axis],)) for axis in (0, 2, 3, 1)]
    *outer, inner = (_loop(number, 0, size) for number, (size, _) in enumerate(axes))
    threads = "#pragma omp parallel for collapse(2)" * (math.prod(target.shape) >= PARALLEL)
    lines += [threads, *outer, "{", "#pragma omp simd", inner, f"p0[{_index(axes, 0)}] = {' + '.join(terms)}; }}"]
    return _function([target, source], lines), [target, source]


def copies_of(sums: View, value: Value, parts: int) -> int:
    """Parts share the sums if the outermost axis is kept."""
    views = [sums, *views_in(value)]
    return 1 if _axes(views, _leader(views))[0][1][0] else parts


def _leader(views: Sequence[View]) -> View:
    return max(reversed(views), key=lambda view: view.footprint)


def _axes(views: Sequence[View], leader: View) -> list[Axis]:
    """In the leader's memory order. Neighbours that every view runs through evenly become one."""
    axes: list[Axis] = []
    for axis in sorted(range(len(leader.shape)), key=lambda axis: -(leader.strides[axis] or math.inf)):
        size, strides = leader.shape[axis], tuple(view.strides[axis] for view in views)
        if axes and axes[-1][1] == tuple(size * stride for stride in strides):
            axes[-1] = axes[-1][0] * size, strides
        elif size != 1:
            axes.append((size, strides))
    return axes or [(1, (0,) * len(views))]


def _loop(number: int, start: object, end: object) -> str:
    return f"for (int64_t i{number} = {start}; i{number} < {end}; i{number}++)"


def _index(axes: Sequence[Axis], place: int) -> str:
    return " + ".join(f"i{number} * {own[place]}" for number, (_, own) in enumerate(axes) if own[place]) or "0"


def _computing(value: Value, views: Sequence[View], axes: Sequence[Axis]) -> str:
    names: dict[Value, str] = {}
    lines = []
    for term in dict.fromkeys(terms_of(value)):
        if isinstance(term, View):
            code = f"p{(place := views.index(term, 1))}[{_index(axes, place)}]"
        else:
            code = term.code.format(*(names[operand] for operand in term.operands))
        names[term] = "result" if term == value else f"v{len(names)}"
        lines.append(f"const {C_TYPES[term.dtype]} {names[term]} = {code};")
    return " ".join(lines)


def _function(views: Sequence[View], lines: Sequence[str]) -> str:
    parameters = ", ".join(f"{C_TYPES[view.dtype]}* p{place}" for place, view in enumerate(views))
    return "\n".join([f"({parameters}) {{", *filter(None, lines), "}"])
