"""Look-ups along one axis, their adjoints, and the maxima that say where they lie."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from curvgan._compiler.codegen.cpp import loops
from curvgan._compiler.codegen.cpp.builder import Builder, natural_form, require
from curvgan._compiler.codegen.cpp.instructions import OperatorCall, Routine
from curvgan._compiler.codegen.cpp.operators.formulas import Rule, arithmetic, step
from curvgan._compiler.codegen.cpp.values import FLOATS, Form, Formula, Value, View, cast, constant, viewed, views_in

aten = torch.ops.aten
_ALWAYS_LISTED = 1 << 16  # Listing more valid positions than this would cost more than a few look-ups do.
_LONGEST = 1 << 22  # Positions along an axis of up to this length are held exactly in float32, even when doubled.


def _counting(out: Builder, size: int, dtype: torch.dtype) -> View:
    """Return the numbers from zero up to ``size``."""

    def make() -> View:
        numbers = Form.ordered((size,), dtype).new()
        code = loops.function([numbers], [f"{loops.counting('i', 0, size)} p0[i] = i;"])
        out.append(Routine(code, [numbers], [], (out.origin,)))
        return numbers

    return out.once(("counting", size, dtype), make)


def _checked(out: Builder, index: Value, size: int, *, wraps: bool) -> Value:
    """Return positions that are safe to follow. With ``wraps``, a negative one counts from the end.

    PyTorch looks them up among all valid positions, and so raises its own error for one that is out of range.
    """
    require(index.dtype in (torch.int64, torch.int32) and size <= max(_ALWAYS_LISTED, 8 * math.prod(index.shape)))

    def make() -> View:
        flat = Form.ordered((math.prod(index.shape),), index.dtype)
        reads = [_counting(out, size, torch.int64), out.stored(out.reshaped(index, flat), flat)]
        valid, given = reads
        result = flat._replace(dtype=torch.int64).given()
        operator = aten.index.Tensor if wraps else aten.index_select.default
        args = (valid, [given]) if wraps else (valid, 0, given)
        title = f"check of {flat.shape[0]} positions"
        out.append(OperatorCall(operator, args, {}, reads, [result], title, 0, out.origin))
        return result

    checked = out.once((index, size, wraps), make, is_worth_keeping=True)
    return viewed(checked, lambda tensor: tensor.view(index.shape))


def _without_repeats(index: Value) -> Value:
    """Undo an ``expand``, so that each position is checked once."""
    views = views_in(index)
    kept = tuple(slice(None if any(view.strides[axis] for view in views) else 1) for axis in range(len(index.shape)))
    return viewed(index, lambda tensor: tensor[kept])


def _spread(out: Builder, index: Value, shape: Sequence[int], size: int) -> Value:
    """Check the positions of ``gather`` or ``scatter``, which have one for each entry."""
    return out.broadcast(_checked(out, _without_repeats(index), size, wraps=False), shape)


def _along(index: Value, axis: int, shape: Sequence[int]) -> Value:
    """Lay positions along one axis of this shape, and repeat them along the others."""
    sizes = [-1 if own == axis else 1 for own in range(len(shape))]
    return viewed(index, lambda tensor: tensor.view(sizes).expand(shape))


def _place(indexed: View, axis: int) -> str:
    """Return the C++ of an entry's index, where ``position`` stands for its place along the axis."""
    others = [0 if own == axis else stride for own, stride in enumerate(indexed.strides)]
    return f"{loops.index(others)} + position * {indexed.strides[axis]}"


def _nest(positions: View, axis: int, order: Sequence[int], statement: str, sums: int | None) -> list[str]:
    """Write loops that run a statement at each of the positions, to which ``p1`` points.

    The loops follow the strides ``order``. ``sums`` is the length of the axis if the statement adds into it.
    """
    shape = positions.shape
    *outer, inner = sorted(range(len(shape)), key=lambda own: (shape[own] > 1, -order[own]))
    by_rows = inner != axis and not positions.strides[inner]
    threads = torch.get_num_threads() if outer and math.prod(shape) >= loops.PARALLEL else 1
    look_up = f"const int64_t position = p1[{loops.index(positions.strides)}];"
    lines = [loops.counting(f"i{own}", 0, shape[own]) for own in outer]
    if threads > 1 and sums is None:
        lines.insert(0, f"{loops.in_parallel()} collapse({len(outer)})")
    elif threads > 1 and by_rows:
        # Each thread owns a range of the sums. So they are added in the same order on any number of threads.
        lines = [loops.in_parallel(), loops.counting("part", 0, threads), *lines]
        look_up += f" if (position * {threads} / {sums} != part) continue;"
    row = loops.counting(f"i{inner}", 0, shape[inner])
    if by_rows:
        return [*lines, f"{{ {look_up}", "#pragma omp simd", f"{row} {{ {statement} }} }}"]
    return [*lines, f"{row} {{ {look_up} {statement} }}"]


def _fetched(out: Builder, x: Value, axis: int, positions: Value) -> View:
    """Return the entries of ``x`` at these checked positions along an axis."""
    source = out.stored(x)
    result = Form.ordered(positions.shape, x.dtype, source.strides).new()
    reads = [out.stored(positions), source]
    statement = f"p0[{loops.index(result.strides)}] = p2[{_place(source, axis)}];"
    code = loops.function([result, *reads], _nest(reads[0], axis, result.strides, statement, None))
    out.append(Routine(code, [result], reads, (out.origin,)))
    return result


def _added(out: Builder, base: Value, axis: int, positions: Value, terms: Value) -> View:
    """Add the terms to a copy of ``base``, at these checked positions along an axis."""
    require(base.dtype == terms.dtype in (torch.float32, torch.float64))
    order = natural_form(terms).strides
    result = Form.ordered(base.shape, base.dtype, order).new()
    reads = [out.stored(positions), *views_in(terms), result]
    out.write(result, base)
    body = loops.Body([result, *reads])
    term = body.name(terms)
    statement = f"{' '.join(body.lines)} p0[{_place(result, axis)}] += {term};"
    code = loops.function([result, *reads], _nest(reads[0], axis, order, statement, base.shape[axis]))
    out.append(Routine(code, [result], reads, (out.origin,)))
    return result


def _with_size(shape: Sequence[int], axis: int, size: int) -> list[int]:
    return [size if own == axis else other for own, other in enumerate(shape)]


def _flat(out: Builder, index: Value, size: int, *, wraps: bool) -> Value:
    return viewed(_checked(out, index, size, wraps=wraps), Tensor.flatten)


def _select(out: Builder, form: Form, x: Value, axis: int, index: Value, *, wraps: bool = False) -> Value:
    require(x.shape)
    axis %= len(x.shape)
    positions = _flat(out, index, x.shape[axis], wraps=wraps)
    return out.reshaped(
        _fetched(out, x, axis, _along(positions, axis, _with_size(x.shape, axis, *positions.shape))), form
    )


def _only_index(indices: Sequence[Value | None]) -> tuple[int, Value]:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    require(len(given) == 1)
    return given[0]


def _index(out: Builder, form: Form, x: Value, indices: Sequence[Value | None]) -> Value:
    return _select(out, form, x, *_only_index(indices), wraps=True)


def _embedding(out: Builder, form: Form, table: Value, index: Value, *_: object) -> Value:
    return _select(out, form, table, 0, index)


def _gather(out: Builder, form: Form, x: Value, axis: int, index: Value, *_: object) -> Value:
    require(x.shape and len(x.shape) == len(index.shape))
    return _fetched(out, x, axis % len(x.shape), _spread(out, index, form.shape, x.shape[axis]))


def _index_add(
    out: Builder, _form: Form, base: Value, axis: int, index: Value, terms: Value, alpha: float, *, wraps: bool = False
) -> Value:
    require(base.shape and alpha == 1)
    axis %= len(base.shape)
    positions = _flat(out, index, base.shape[axis], wraps=wraps)
    shape = _with_size(base.shape, axis, *positions.shape)
    return _added(
        out, base, axis, _along(positions, axis, shape), out.reshaped(terms, Form.ordered(shape, terms.dtype))
    )


def _index_put(
    out: Builder, form: Form, base: Value, indices: Sequence[Value | None], terms: Value, adds: bool
) -> Value:
    axis, index = _only_index(indices)
    shape = *base.shape[:axis], *index.shape, *base.shape[axis + 1 :]
    require(adds and len(terms.shape) <= len(shape) and index.dtype in (torch.int64, torch.int32))
    return _index_add(out, form, base, axis, index, out.broadcast(terms, shape), 1, wraps=True)


def _embedding_backward(
    out: Builder, form: Form, grad: Value, index: Value, _rows: int, padding_row: int, by_frequency: bool
) -> Value:
    require(padding_row < 0 and not by_frequency)
    return _index_add(out, form, constant(0, form.shape, form.dtype), 0, index, grad, 1)


def _scatter_add(out: Builder, _form: Form, base: Value, axis: int, index: Value, terms: Value) -> Value:
    require(base.shape and len(base.shape) == len(index.shape) and terms.shape == index.shape)
    return _added(out, base, axis % len(base.shape), _spread(out, index, index.shape, base.shape[axis]), terms)


def _positions_along(out: Builder, shape: Sequence[int], axis: int) -> Value:
    require(shape and shape[axis] <= _LONGEST)
    return _along(_counting(out, shape[axis], torch.float32), axis % len(shape), shape)


def _scatter_one(out: Builder, form: Form, base: Value, axis: int, index: Value, entries: Value) -> Value:
    """Replace one entry along an axis, as the gradient of a maximum does. That needs no loop of its own."""
    require(form.shape and form.dtype in FLOATS)
    require(index.shape == entries.shape == tuple(_with_size(form.shape, axis % len(form.shape), 1)))
    chosen = out.stored(cast(_checked(out, index, form.shape[axis], wraps=False), torch.float32))
    return arithmetic(
        "{0} == {1} ? {2} : {3}", out, form, _positions_along(out, form.shape, axis), chosen, entries, base
    )


def _extreme(sign: int, out: Builder, forms: Sequence[Form], x: Value, axis: int, *_: object) -> list[Value]:
    """Return the largest entry along an axis, or the smallest, and its position.

    As in PyTorch, that is the first NaN if there is one, and else the first of the equal entries.
    """
    require(x.dtype in FLOATS and x.shape)
    axis %= len(x.shape)
    size = x.shape[axis]
    places = _positions_along(out, x.shape, axis)
    x = out.stored(x)
    signed = step("{0} * {1}", out, x, sign)
    largest = out.reduced(signed, [axis], "max")
    merit = step(
        "chosen({0} != {0}, 2 * {3} - {2}, chosen({0} == {1}, {3} - {2}, 0 * {2}))", out, signed, largest, places, size
    )
    best = out.reduced(merit, [axis], "max")
    position = Formula(f"({{0}} > {size} ? {2 * size} : {size}) - {{0}}", best.shape, torch.int64, (best,))
    positions = out.stored(position)
    return [out.reshaped(_fetched(out, x, axis, positions), forms[0]), out.reshaped(positions, forms[1])]


def _part_of_extreme(part: int, sign: int, out: Builder, form: Form, x: Value, axes: Any, *_: object) -> Value:
    axes = [axes] if isinstance(axes, int) else axes or []
    require(len(axes) == 1)
    forms = [form._replace(dtype=dtype) for dtype in (x.dtype, torch.int64)]
    return _extreme(sign, out, forms, x, axes[0])[part]


FUSING: dict[str, Rule] = {
    "index_add": _index_add,
    "index_put": _index_put,
    "embedding_dense_backward": _embedding_backward,
    "scatter_add": _scatter_add,
    "scatter.src": _scatter_one,
}
RULES: dict[str, Rule] = {
    "index_select": _select,
    "index.Tensor": _index,
    "embedding": _embedding,
    "gather": _gather,
    **{f"{name}.dim": partial(_extreme, sign) for name, sign in (("max", 1), ("min", -1))},
    **{f"a{name}": partial(_part_of_extreme, 0, sign) for name, sign in (("max", 1), ("min", -1))},
    **{f"arg{name}": partial(_part_of_extreme, 1, sign) for name, sign in (("max", 1), ("min", -1))},
}
