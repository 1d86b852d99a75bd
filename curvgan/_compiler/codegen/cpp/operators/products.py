"""Matrix products and convolutions by our kernels, which have no bfloat16 and take such operands in float32."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import fx

from curvgan._compiler.codegen.cpp.builder import Builder, Declined, require
from curvgan._compiler.codegen.cpp.operators.formulas import Rule, arithmetic, finished, step
from curvgan._compiler.codegen.cpp.operators.windows import padded
from curvgan._compiler.codegen.cpp.values import FLOATS, Form, Sizes, Value, View, cast, viewed, views_in, working_type
from curvgan._core.text import shape
from curvgan._kernels import choice, native
from curvgan._kernels.choice import LARGE_PRODUCT
from curvgan._kernels.native import Library
from curvgan._kernels.problem import Problem, problem_of

_LARGE_IN_A_BATCH = 1 << 26
_THIN = 4


def _widened(value: Value) -> Value:
    return cast(value, working_type(value.dtype))


def _contraction(out: Builder, form: Form, a: Value, b: Value) -> Value:
    """Sum over the last axis of ``a`` and the first of ``b`` in a loop, for shapes too thin for a matrix kernel."""
    left = viewed(a, lambda tensor: tensor[(..., *[None] * (len(b.shape) - 1))])
    return finished(out, out.summed(step("{0} * {1}", out, left, b), [len(a.shape) - 1]), form)


def _matrix_product(out: Builder, form: Form, a: Value, b: Value) -> Value:
    rows, depth = a.shape
    columns = b.shape[1]
    if 1 in (rows, columns) or depth <= 2:
        return _contraction(out, form, a, b)
    require(rows * depth * columns < LARGE_PRODUCT)
    stacks = (viewed(own, lambda tensor: tensor[None]) for own in (a, b))
    return viewed(
        _batch_of_products(out, Form.ordered((1, *form.shape), form.dtype), *stacks), lambda tensor: tensor[0]
    )


def _batch_of_products(out: Builder, form: Form, a: Value, b: Value) -> Value:
    count, rows, depth = a.shape
    columns = b.shape[2]
    library = Library("matrix", working_type(form.dtype))
    work = rows * depth * columns
    require(form.dtype in FLOATS and work < _LARGE_IN_A_BATCH and library.load())
    # All products share one right matrix, as when a linear layer gets a transposed input.
    if count > 1 and not any(view.strides[0] for view in views_in(b)):
        all_rows = out.reshaped(a, Form.ordered((1, count * rows, depth), a.dtype))
        shared = viewed(b, lambda tensor: tensor[:1])
        return out.reshaped(
            _batch_of_products(out, Form.ordered((1, count * rows, columns), form.dtype), all_rows, shared), form
        )
    # Here each entry of one factor is used only once, so a loop is as quick as a kernel, and needs no copies.
    if count > 1 and 1 in (rows, depth, columns):
        terms = step("{0} * {1}", out, viewed(a, lambda t: t[..., None]), viewed(b, lambda t: t[:, None]))
        return finished(out, out.summed(terms, [2]), form)
    # The kernel's vectors run along the columns, so a thin result is computed transposed.
    if columns <= _THIN < rows < depth:
        turned = [viewed(own, lambda tensor: tensor.mT) for own in (b, a)]
        result = _batch_of_products(out, Form.ordered((count, columns, rows), form.dtype), *turned)
        return viewed(result, lambda tensor: tensor.mT)
    left = out.stored(_widened(a))
    right = out.stored(_widened(b))
    product = Form.ordered(form.shape, library.dtype).new()
    flops = 2 * count * work
    fields = rows, depth, columns, choice.threads_for(flops), *left.strides[1:], *right.strides[1:]
    title = f"matrix {shape(a.shape[count == 1 :])} by {shape(b.shape[1:])}"
    out.run(
        library,
        "products",
        (*fields, count, left.strides[0], right.strides[0]),
        (left, right, product),
        2,
        title,
        flops,
    )
    return cast(product, form.dtype)


def _affine(
    product: Rule, out: Builder, form: Form, bias: Value, a: Value, b: Value, beta: float, alpha: float
) -> Value:
    require(beta != 0)  # With a beta of zero, PyTorch ignores NaN in the bias, which a multiplication would not.
    unrounded: Any = product(out, form._replace(dtype=working_type(form.dtype)), a, b)
    return arithmetic("{0} * {2} + {1} * {3}", out, form, unrounded, bias, alpha, beta)


def _problem(for_weight: bool, x: Sizes, result: Sizes, other: Sizes, geometry: Sequence[object]) -> Problem:
    y, weight = (other, result) if for_weight else (result, other)
    return problem_of(x, y, weight, geometry, for_weight=for_weight)


def build_kernels_for(graph: fx.Graph) -> None:
    """Build the kernels for all of a trace's convolutions, before any of them is timed."""
    problems = []
    for node in graph.nodes:
        if getattr(node.target, "namespace", None) == "curvgan" and node.meta["val"].dtype in FLOATS:
            x, result, other = (own.meta["val"] for own in (node.args[0], node, node.args[2]))
            for_weight = node.target.name() == "curvgan::weight_gradient"
            asked = _problem(for_weight, x.shape, result.shape, other.shape, node.args[3:])
            problems.append((native.with_whole_vectors(asked, working_type(x.dtype)), working_type(x.dtype)))
    choice.build_ahead(problems)


def _convolution(
    for_weight: bool, out: Builder, form: Form, x: Value, _shape: object, other: Value, *geometry: object
) -> Value:
    require(form.dtype in FLOATS)
    asked = _problem(for_weight, x.shape, form.shape, other.shape, geometry)
    problem = native.with_whole_vectors(asked, working_type(form.dtype))
    given = [other, x] if for_weight and geometry[3] else [x, other]
    operands = [_operand(out, problem, place, given, form.dtype) for place in range(3)]
    strides = [operand.strides for operand in operands]
    if (library := choice.library_for(problem, form.dtype, strides)) is None:
        raise Declined(str(asked), asked.flops)
    fields = problem.fields(strides, choice.threads_for(problem.flops))
    out.run(library, problem.direction, fields, operands, problem.place, f"{library.name} {asked}", asked.flops)
    return cast(viewed(operands[problem.place], lambda tensor: tensor[: form.shape[0], : form.shape[1]]), form.dtype)


def _operand(out: Builder, problem: Problem, place: int, given: Sequence[Value], dtype: torch.dtype) -> View:
    """Return a kernel's operand at ``place``: the large image, the small image or the weight.

    An input is padded with zeros for the channels that it lacks.
    """
    sizes = (problem.large, problem.small, problem.weight)[place]
    is_weight = place == 2
    form = (Form.ordered if is_weight else Form.channels_last)(sizes, working_type(dtype))
    if place == problem.place:
        return form.new()
    value = _widened(given[place - (place > problem.place)])
    if value.shape != sizes:
        value = padded(out, form, value, [0, 0, 0, 0, 0, sizes[1] - value.shape[1], 0, sizes[0] - value.shape[0]], 0)
    return out.stored(value, None if is_weight and isinstance(value, View) else form)


FUSING: dict[str, Rule] = {"mv dot vdot": _contraction}
RULES: dict[str, Rule] = {
    "mm": _matrix_product,
    "bmm": _batch_of_products,
    "addmm": partial(_affine, _matrix_product),
    "baddbmm": partial(_affine, _batch_of_products),
    "curvgan::convolution": partial(_convolution, False),
    "curvgan::weight_gradient": partial(_convolution, True),
}
