"""The operators that run from C++. A rule gets the result's form and the schema's arguments, and may decline."""

import itertools
import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from curvgan._compiler.codegen.cpp import loops
from curvgan._compiler.codegen.cpp.instructions import Instructions, Loop
from curvgan._compiler.codegen.cpp.values import FLOATS, Form, Formula, Value, View, cast, constant, viewed
from curvgan._kernels import choice
from curvgan._kernels.native import Library
from curvgan._kernels.problem import problem_of

Rule = Callable[..., Value | None]

_SMALL_PRODUCT = 4_000_000  # multiplications
_THIN = 4
_CHANNELS_LAST = 4, 1, 3, 2
# Each passes NaN on as PyTorch does.
_ARITHMETIC = {
    "add.Tensor add.Scalar": "{0} + {2} * {1}",
    "sub.Tensor sub.Scalar": "{0} - {2} * {1}",
    "rsub.Tensor rsub.Scalar": "{1} - {2} * {0}",
    "mul.Tensor mul.Scalar": "{0} * {1}",
    "div.Tensor div.Scalar": "{0} / {1}",
    "addcmul": "{0} + {3} * {1} * {2}",
    "neg": "-{0}",
    "abs": "{0} <= 0 ? 0 - {0} : {0}",
    "sign sgn": "({0} > 0) - ({0} < 0)",
    "reciprocal": "1 / {0}",
    "relu": "{0} < 0 ? 0 : {0}",
    "leaky_relu": "{0} > 0 ? {0} : {0} * {1}",
    "leaky_relu_backward": "{1} > 0 ? {0} : {0} * {2}",
    "threshold_backward": "{1} <= {2} ? 0 : {0}",
    "tanh_backward": "{0} * (1 - {1} * {1})",
    "sigmoid_backward": "{0} * (1 - {1}) * {1}",
    "where.self": "{0} != 0 ? {1} : {2}",
    "masked_fill.Scalar masked_fill.Tensor": "{1} != 0 ? {2} : {0}",
}
# C's functions take one entry at a time. On a few, such as a batch's logits, that beats a call of PyTorch's.
_FEW = 1024
_FUNCTIONS = {
    "exp": "@exp({0})",
    "sqrt": "@sqrt({0})",
    "rsqrt": "1 / @sqrt({0})",
    "sigmoid": "1 / (1 + @exp(-{0}))",
    "softplus": "{0} * {1} > {2} ? {0} : @log1p(@exp({0} * {1})) / {1}",
    "softplus_backward": "{1} * {2} > {3} ? {0} : {0} / (1 + @exp(-{1} * {2}))",
}
_POWERS: dict[float, str] = {1: "{0}", 2: "{0} * {0}", 3: "{0} * {0} * {0}", -1: "1 / {0}", -2: "1 / ({0} * {0})"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}


def _operands(out: Instructions, shape: Any, dtype: torch.dtype, args: Sequence[Any]) -> tuple[Value, ...]:
    return tuple(
        cast(out.broadcast(arg, shape), dtype) if isinstance(arg, Value) else constant(arg, shape, dtype)
        for arg in args
    )


def _arithmetic(code: str, out: Instructions, form: Form, *args: Any) -> Value | None:
    if form.dtype not in FLOATS:
        return None
    return Formula(code, form.shape, form.dtype, _operands(out, form.shape, form.dtype, args))


def _function(code: str, out: Instructions, form: Form, *args: Any) -> Value | None:
    if math.prod(form.shape) > _FEW:
        return None
    code = re.sub(r"@(\w+)", r"__builtin_\1" + "f" * (form.dtype == torch.float32), code)
    value = _arithmetic(code, out, form, *args)
    return value and out.stored(value, form)


def _tanh(out: Instructions, form: Form, x: Value) -> Value | None:
    value = _arithmetic("hyperbolic_tangent({0})", out, form, x) if x.dtype == torch.float32 else None
    return value and out.stored(value, form)


def _power(out: Instructions, form: Form, base: Value, exponent: float) -> Value | None:
    return _arithmetic(_POWERS[exponent], out, form, base) if exponent in _POWERS else None


def _comparison(sign: str, out: Instructions, form: Form, a: Value, b: Any) -> Value | None:
    if a.dtype not in FLOATS or getattr(b, "dtype", a.dtype) != a.dtype:
        return None
    return Formula(f"{{0}} {sign} {{1}}", form.shape, form.dtype, _operands(out, form.shape, a.dtype, (a, b)))


def _logic(code: str, out: Instructions, form: Form, *args: Value) -> Value | None:
    if form.dtype != torch.bool:
        return None
    return Formula(code, form.shape, form.dtype, _operands(out, form.shape, form.dtype, args))


def _all(out: Instructions, form: Form, x: Value) -> Value | None:
    """It counts the entries that are false."""
    if x.dtype != torch.bool:
        return None
    failures = out.summed(Formula("{0} == 0", x.shape, torch.float64, (x,)), range(len(x.shape)))
    return out.reshaped(Formula("{0} == 0", failures.shape, torch.bool, (failures,)), form)


def _copy(place: int, out: Instructions, form: Form, *args: Any) -> Value | None:
    """Of a tensor, or of a number into every entry."""
    fits = form.dtype in (*FLOATS, torch.bool, getattr(args[place], "dtype", None))
    return _operands(out, form.shape, form.dtype, [args[place]])[0] if fits else None


def _filled(number: float, out: Instructions, form: Form, *_: Any) -> Value | None:
    return constant(number, form.shape, form.dtype)


def _sum(out: Instructions, form: Form, x: Value, axes: Any = None, *_: Any, divisor: int = 1) -> Value | None:
    if form.dtype not in FLOATS or not x.shape:
        return None
    axes = [axis % len(x.shape) for axis in axes] if axes else range(len(x.shape))
    return out.reshaped(out.summed(cast(x, form.dtype), axes, divisor), form)


def _mean(out: Instructions, form: Form, x: Value, axes: Any = None, *_: Any) -> Value | None:
    return _sum(out, form, x, axes, divisor=math.prod(x.shape) // math.prod(form.shape))


def _of_all(rule: Rule, out: Instructions, form: Form, x: Value, *_: Any) -> Value | None:
    return rule(out, form, x)


def _contraction(out: Instructions, form: Form, a: Value, b: Value) -> Value | None:
    """Over the last axis of ``a`` and the first of ``b``, where a kernel for matrices would idle."""
    axis, shape = len(a.shape) - 1, (*a.shape, *b.shape[1:])
    left = viewed(a, lambda tensor: tensor[(..., *[None] * (len(b.shape) - 1))])
    terms = _arithmetic("{0} * {1}", out, Form.ordered(shape, form.dtype), left, b)
    return terms and _sum(out, form, terms, [axis])


def _matrix_product(out: Instructions, form: Form, a: Value, b: Value) -> Value | None:
    (rows, depth), columns, library = a.shape, b.shape[1], Library("matrix", form.dtype)
    if form.dtype not in FLOATS or (work := rows * depth * columns) >= _SMALL_PRODUCT:
        return None
    if 1 in (rows, columns) or depth <= 2:
        return _contraction(out, form, a, b)
    if library.load() is None:
        return None
    if columns <= _THIN < rows < depth:  # the kernel's vectors run along the columns
        flipped = Form.ordered((columns, rows), form.dtype)
        turned: Any = _matrix_product(out, flipped, viewed(b, Tensor.t), viewed(a, Tensor.t))
        return viewed(turned, Tensor.t)
    a, b, result = out.stored(a), out.stored(b), Form.ordered(form.shape, form.dtype).new()
    fields = rows, depth, columns, choice.threads_for(2 * work), *a.strides, *b.strides
    out.run(library, "product", fields, a, b, result)
    return result


def _affine(out: Instructions, form: Form, bias: Value, a: Value, b: Value, beta: float, alpha: float) -> Value | None:
    product = _matrix_product(out, form, a, b) if beta == alpha == 1 else None
    return product and _arithmetic("{0} + {1}", out, form, product, bias)


def _convolution(
    for_weight: bool, out: Instructions, form: Form, x: Value, _: Any, other: Value, *geometry: Any
) -> Any:
    def image(value: Value) -> View:
        return out.stored(value, Form.ordered(value.shape, value.dtype, _CHANNELS_LAST))

    result = Form.ordered(form.shape, form.dtype, () if for_weight else _CHANNELS_LAST).new()
    x, y, weight = (image(x), image(other), result) if for_weight else (image(x), result, out.stored(other))
    problem = problem_of(x.shape, y.shape, weight.shape, geometry, for_weight=for_weight)
    operands = (y, x, weight) if geometry[3] else (x, y, weight)
    strides = [operand.strides for operand in operands]
    if (library := choice.library_for(problem, form.dtype, strides)) is None:
        return None
    out.run(library, problem.direction, problem.fields(strides, choice.threads_for(problem.flops)), *operands)
    return result


def _factors(small: Sequence[int], large: Sequence[int], given: Sequence[Any]) -> list[int] | None:
    """Whole ones between two images, if the operator's own sizes or scales say the same."""
    factors = [big // little for little, big in zip(small[2:], large[2:], strict=True)]
    is_whole = [factor * little for factor, little in zip(factors, small[2:], strict=True)] == [*large[2:]]
    is_exact = len(small) == 4 and {*factors} <= {1, 2, 4, 8}  # PyTorch rounds the inverse of another
    return (
        factors
        if is_whole and is_exact and all(own in (None, f) for own, f in zip(given, factors, strict=True))
        else None
    )


def _gathered(out: Instructions, form: Form, x: Value, _size: Any, _shape: Any, *scales: Any) -> Value | None:
    if form.dtype not in FLOATS or not (factors := _factors(form.shape, x.shape, scales)):
        return None
    shape = *form.shape[:3], factors[0], form.shape[3], factors[1]
    return out.reshaped(out.summed(viewed(x, lambda tensor: tensor.view(shape)), (3, 5)), form)


def _repeated(out: Instructions, form: Form, x: Value, _size: Any, *scales: Any) -> Value | None:
    if not (factors := _factors(x.shape, form.shape, scales)):
        return None
    shape = *x.shape[:3], factors[0], x.shape[3], factors[1]
    return out.reshaped(
        viewed(x, lambda tensor: tensor[:, :, :, None, :, None].expand(shape)),
        Form.ordered(form.shape, form.dtype, _CHANNELS_LAST),
    )


def _tile_of(x: Value, kernel: Any, stride: Any, padding: Any, *others: Any) -> list[int] | None:
    """The window of an average pooling, if the windows lie side by side."""
    is_plain = len(x.shape) == 4 and len(kernel) == 2 and [*(stride or kernel)] == [*kernel] and not any(padding)
    return kernel if is_plain and others[-1] is None else None


def _pooled(out: Instructions, form: Form, x: Value, *geometry: Any) -> Value | None:
    total = _gathered(out, form, x, None, None, *tile) if (tile := _tile_of(x, *geometry)) else None
    return total and tile and _arithmetic("{0} / {1}", out, form, total, math.prod(tile))  # type: ignore[return-value]


def _unpooled(out: Instructions, form: Form, grad: Value, _: Value, *geometry: Any) -> Value | None:
    if not (tile := _tile_of(grad, *geometry)):
        return None
    share = _arithmetic("{0} / {1}", out, Form.ordered(grad.shape, form.dtype), grad, math.prod(tile))
    return share and _repeated(out, form, share, None, *tile)


def _interpolated(operator: Any, out: Instructions, form: Form, x: Value, size: Any, *options: Any) -> Value | None:
    """By a sparse matrix for each axis, which PyTorch's operator makes of the identity, or by its transpose."""
    is_adjoint = len(options) == 4
    (aligned, *scales), sides = options[-3:], (form if is_adjoint else x).shape[2:]
    if form.dtype not in FLOATS or any(a == b or a * b > _SMALL_PRODUCT for a, b in zip(sides, size, strict=True)):
        return None
    matrices = [
        operator(torch.eye(side, dtype=form.dtype, device="cpu")[:, None, :, None], [new, 1], aligned, scale)[
            :, 0, :, 0
        ]
        for side, new, scale in zip(sides, size, scales, strict=True)
    ]
    source = out.stored(x, Form.ordered(x.shape, x.dtype, _CHANNELS_LAST))
    result = Form.ordered(form.shape, form.dtype, _CHANNELS_LAST).new()
    out.append(Loop(*loops.resampling(result, source, [m if is_adjoint else m.T for m in matrices]), False))
    return result


def _moments(out: Instructions, forms: Sequence[Form], x: Value, axes: Any, correction: Any, _keepdim: bool) -> Any:
    if x.dtype not in FLOATS or not axes or correction != 0 or not x.shape:
        return None
    kept = [1 if axis in [a % len(x.shape) for a in axes] else size for axis, size in enumerate(x.shape)]
    mean: Any = _mean(out, small := Form.ordered(kept, x.dtype), x, axes)
    squares: Any = _arithmetic("({0} - {1}) * ({0} - {1})", out, Form.ordered(x.shape, x.dtype), x, mean)
    variance: Any = _mean(out, small, squares, axes)
    return [out.reshaped(value, form) for value, form in zip((variance, mean), forms, strict=True)]


def _weight_norm(out: Instructions, forms: Sequence[Form], v: Value, g: Value, axis: int) -> Any:
    if v.dtype not in FLOATS or g.dtype != v.dtype or axis != 0 or g.shape != (v.shape[0], *[1] * (len(v.shape) - 1)):
        return None
    large, small = Form.ordered(v.shape, v.dtype), Form.ordered(g.shape, g.dtype)
    squares: Any = _power(out, large, v, 2)
    code = "__builtin_sqrtf({0})" if v.dtype == torch.float32 else "__builtin_sqrt({0})"
    norms = out.stored(Formula(code, g.shape, g.dtype, (out.summed(squares, range(1, len(v.shape))),)))
    weight = _arithmetic("{0} * {1}", out, large, v, _arithmetic("{0} / {1}", out, small, g, norms))
    return [weight, out.reshaped(norms, forms[1])]


def _normalised_back(out: Instructions, _forms: Any, g: Value, x: Value, gamma: Any, *others: Any) -> Any:
    """BatchNorm's first derivative on batch statistics. ``speed/batch_norm.py`` has the formula."""
    _, _, mean, r, is_training, *_ = others
    if (
        not is_training
        or gamma is None
        or {g.dtype, x.dtype, gamma.dtype, mean.dtype} != {x.dtype}
        or x.dtype not in FLOATS
    ):
        return None
    axes, count = [0, *range(2, len(x.shape))], math.prod(x.shape) // x.shape[1]
    large, small = Form.ordered(x.shape, x.dtype), Form.ordered((x.shape[1],) + (1,) * (len(axes) - 1), x.dtype)
    gamma, mean, r = (out.reshaped(value, small) for value in (gamma, mean, r))
    moment: Any = _arithmetic("{0} * ({1} - {2})", out, large, g, x, mean)
    sum_g: Any = _sum(out, small, g, axes)
    sum_gh: Any = _arithmetic("{0} * {1}", out, small, _sum(out, small, moment, axes), r)
    shift, slope, scale = (
        _arithmetic(code, out, small, sum_g, sum_gh, gamma, r, count)
        for code in ("{0} / {4}", "{1} * {3} / {4}", "{2} * {3}")
    )
    grad = _arithmetic("({0} - {3} - ({1} - {2}) * {4}) * {5}", out, large, g, x, mean, shift, slope, scale)
    return [grad, *(out.reshaped(total, Form.ordered(x.shape[1:2], x.dtype)) for total in (sum_gh, sum_g))]


def _joined(out: Instructions, form: Form, parts: Sequence[Value], axis: int) -> Value | None:
    if form.dtype not in (*FLOATS, torch.bool):
        return None
    sizes = [part.shape[axis] for part in parts]
    windows = [
        partial(Tensor.narrow, dim=axis, start=start, length=size)
        for start, size in zip(itertools.accumulate(sizes, initial=0), sizes, strict=False)
    ]
    return out.assembled(form, list(zip(windows, parts, strict=True)))


def _embedded(window: Any, out: Instructions, form: Form, part: Value, _shape: Any, *where: Any) -> Value:
    zeros = constant(0, form.shape, form.dtype)
    return out.assembled(form, [(Tensor.detach, zeros), (lambda tensor: window(tensor, *where), part)])


# Their operands may be formulas.
_FUSING: dict[str, Rule] = {
    **{names: partial(_arithmetic, code) for names, code in _ARITHMETIC.items()},
    **{f"{name}.Tensor {name}.Scalar": partial(_comparison, sign) for name, sign in _COMPARISONS.items()},
    "bitwise_and.Tensor logical_and": partial(_logic, "{0} & {1}"),
    "bitwise_or.Tensor logical_or": partial(_logic, "{0} | {1}"),
    "bitwise_not logical_not": partial(_logic, "{0} == 0"),
    "all": _all,
    "pow.Tensor_Scalar": _power,
    "tanh": _tanh,
    "clone _to_copy scalar_tensor lift_fresh_copy": partial(_copy, 0),
    "copy fill.Scalar full full_like": partial(_copy, 1),
    "zeros zeros_like new_zeros _efficientzerotensor empty.memory_format empty_like new_empty": partial(_filled, 0),
    "ones ones_like new_ones": partial(_filled, 1),
    "sum": partial(_of_all, _sum),
    "mean": partial(_of_all, _mean),
    "sum.dim_IntList": _sum,
    "mean.dim": _mean,
    "upsample_nearest2d": _repeated,
    "upsample_nearest2d_backward": _gathered,
    "avg_pool2d": _pooled,
    "avg_pool2d_backward": _unpooled,
    "cat": _joined,
    "select_backward": partial(_embedded, torch.ops.aten.select.int),
    "slice_backward": partial(_embedded, torch.ops.aten.slice.Tensor),
    "mv dot": _contraction,
    "var_mean.correction": _moments,
    "native_batch_norm_backward": _normalised_back,
}
FUSING = {f"aten::{name}": rule for names, rule in _FUSING.items() for name in names.split()}
RULES: dict[str, Rule] = FUSING | {
    **{f"aten::{name}": partial(_function, code) for name, code in _FUNCTIONS.items()},
    "aten::upsample_bilinear2d": partial(_interpolated, torch.ops.aten.upsample_bilinear2d.default),
    "aten::upsample_bilinear2d_backward": partial(_interpolated, torch.ops.aten.upsample_bilinear2d.default),
    "aten::_weight_norm_interface": _weight_norm,
    "aten::mm": _matrix_product,
    "aten::addmm": _affine,
    "curvgan::convolution": partial(_convolution, False),
    "curvgan::weight_gradient": partial(_convolution, True),
}
