"""Arithmetic, activations and their derivatives. ``functions.h`` has what they call."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from curvgan._compiler.codegen.cpp.builder import Builder, require
from curvgan._compiler.codegen.cpp.operators.formulas import Operand, Rule, arithmetic, operands, step
from curvgan._compiler.codegen.cpp.values import FLOATS, Form, Formula, Value, constant, viewed, views_in

# A number in braces is the position of an argument in the operator's schema. Each formula passes NaN on as PyTorch
# does.
_ARITHMETIC = {
    "addcmul": "{0} + {3} * {1} * {2}",
    "addcdiv": "{0} + {3} * {1} / {2}",
    "lerp.Scalar lerp.Tensor": "{2} * {2} < 0.25f ? {0} + {2} * ({1} - {0}) : {1} - ({1} - {0}) * (1 - {2})",
    "neg": "-{0}",
    "abs": "{0} <= 0 ? 0 - {0} : {0}",
    "sign sgn": "({0} > 0) - ({0} < 0)",
    "reciprocal": "1 / {0}",
    "maximum clamp_min clamp_min.Tensor": "larger({0}, {1})",
    "minimum clamp_max clamp_max.Tensor": "smaller({0}, {1})",
    "where.self": "{0} != 0 ? {1} : {2}",
    "masked_fill.Scalar masked_fill.Tensor": "{1} != 0 ? {2} : {0}",
    "rsqrt": "1 / sqrt_of({0})",
    **{name: f"{name}_of({{0}})" for name in ("sqrt", "exp", "expm1", "log", "log1p", "erf", "sin", "cos")},
}
_ACTIVATIONS = {
    "relu": "{0} < 0 ? 0 : {0}",
    "threshold": "{0} <= {1} ? {2} : {0}",
    "threshold_backward": "{1} <= {2} ? 0 : {0}",
    "leaky_relu _prelu_kernel": "{0} > 0 ? {0} : {0} * {1}",
    "leaky_relu_backward": "{1} > 0 ? {0} : {0} * {2}",
    "tanh": "tanh_of({0})",
    "tanh_backward": "{0} * (1 - {1} * {1})",
    "sigmoid": "sigmoid_of({0})",
    "sigmoid_backward": "{0} * (1 - {1}) * {1}",
    "softplus": "chosen({0} * {1} > {2}, {0}, log1p_of(exp_of({0} * {1})) / {1})",
    "softplus_backward": "chosen({1} * {2} > {3}, {0}, {0} * sigmoid_of({1} * {2}))",
    "silu": "{0} * sigmoid_of({0})",
    "silu_backward": "{0} * silu_slope_of({1})",
    "mish": "{0} * mish_gate_of({0})",
    "mish_backward": "{0} * mish_slope_of({1})",
    "hardtanh": "clamped({0}, {1}, {2})",
    "hardtanh_backward": "({1} <= {2}) | ({1} >= {3}) ? 0 : {0}",
    "hardsigmoid": "{0} <= -3 ? 0 : {0} >= 3 ? 1 : ({0} + 3) / 6",
    "hardswish": "{0} * ({0} <= -3 ? 0 : {0} >= 3 ? 6 : {0} + 3) / 6",
    "hardswish_backward": "{1} <= -3 ? 0 : {1} < 3 ? {0} * ({1} / 3 + 0.5f) : {0}",
    "softshrink": "{0} > {1} ? {0} - {1} : {0} < -{1} ? {0} + {1} : {0} * 0",
}
# In bfloat16, PyTorch rounds the arguments of these operators first, also the numbers. In those above it does not.
_OF_ROUNDED_ARGUMENTS = {
    "sub.Tensor sub.Scalar": "{0} - {2} * {1}",
    "rsub.Tensor rsub.Scalar": "{1} - {2} * {0}",
    "hardshrink": "({0} >= -{1}) & ({0} <= {1}) ? 0 : {0}",
    "hardshrink_backward softshrink_backward": "({1} >= -{2}) & ({1} <= {2}) ? 0 : {0}",
}
_POWERS: dict[float, str] = {
    0: "1",
    0.5: "sqrt_of({0})",
    1: "{0}",
    2: "{0} * {0}",
    3: "{0} * {0} * {0}",
    4: "({0} * {0}) * ({0} * {0})",
    -0.5: "1 / sqrt_of({0})",
    -1: "1 / {0}",
    -2: "1 / ({0} * {0})",
}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}


def _of_rounded(code: str, out: Builder, form: Form, *args: Operand) -> Value:
    return arithmetic(code, out, form, *operands(out, form.shape, form.dtype, args))


def _scaled(code: str, out: Builder, form: Form, first: Operand, second: Operand) -> Value:
    """Multiply or divide. PyTorch rounds both operands to the result's dtype, unless the second is a single number."""
    if isinstance(second, Value) and any(view.footprint > 1 for view in views_in(second)):
        return _of_rounded(code, out, form, first, second)
    return arithmetic(code, out, form, *operands(out, form.shape, form.dtype, [first]), second)


def _power(out: Builder, form: Form, base: Value, exponent: float) -> Value:
    require(exponent in _POWERS)
    if form.dtype == torch.bfloat16 and exponent in (3, -2):  # PyTorch rounds the square on the way to these.
        square = arithmetic("{0} * {0}", out, form, base)
        return arithmetic("{0} * {1}" if exponent == 3 else "1 / {0}", out, form, square, base)
    return arithmetic(_POWERS[exponent], out, form, base)


def _clamp(out: Builder, form: Form, x: Value, low: Operand | None, high: Operand | None) -> Value:
    bounds = -torch.inf if low is None else low, torch.inf if high is None else high
    return arithmetic("clamped({0}, {1}, {2})", out, form, x, *bounds)


def _gelu(out: Builder, form: Form, x: Value, approximate: str) -> Value:
    return arithmetic(
        "{0} * gelu_tanh_gate_of({0})" if approximate == "tanh" else "{0} * gelu_gate_of({0})", out, form, x
    )


def _gelu_backward(out: Builder, form: Form, grad: Value, x: Value, approximate: str) -> Value:
    code = "{0} * gelu_tanh_slope_of({1})" if approximate == "tanh" else "{0} * gelu_slope_of({1})"
    return arithmetic(code, out, form, grad, x)


def _elu(out: Builder, form: Form, x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    require(input_scale > 0)
    return arithmetic(
        "chosen({0} > 0, {0} * {2}, {1} * elu_of({0} * {3}))", out, form, x, alpha * scale, scale, input_scale
    )


def _celu(out: Builder, form: Form, x: Value, alpha: float) -> Value:
    return _elu(out, form, x, alpha, 1, 1 / alpha)


def _elu_backward(
    out: Builder, form: Form, grad: Value, alpha: float, scale: float, input_scale: float, is_result: bool, x: Value
) -> Value:
    below = "({1} + {2})" if is_result else "{2} * exp_of({1} * {4})"
    code = "chosen({1} <= 0, {0} * {4} * " + below + ", {0} * {3})"
    return arithmetic(code, out, form, grad, x, alpha * scale, scale, input_scale)


def _prelu_backward(out: Builder, forms: list[Form], grad: Value, x: Value, slope: Value) -> list[Value]:
    return [
        arithmetic("{1} > 0 ? {0} : {0} * {2}", out, forms[0], grad, x, slope),
        arithmetic("{1} > 0 ? 0 : {0} * {1}", out, forms[1], grad, x),
    ]


def _log_sigmoid(out: Builder, forms: list[Form], x: Value) -> list[Value]:
    """Return the value, and the buffer that PyTorch's backward pass reads."""
    return [
        arithmetic("log_sigmoid_of({0})", out, forms[0], x),
        arithmetic("exp_of(-larger({0}, -{0}))", out, forms[1], x),
    ]


def _log_sigmoid_backward(out: Builder, form: Form, grad: Value, x: Value, _buffer: Value) -> Value:
    return arithmetic("{0} * sigmoid_of(-{1})", out, form, grad, x)


def _half(part: int, axis: int, tensor: Tensor) -> Tensor:
    return tensor.chunk(2, axis)[part]


def _glu(out: Builder, form: Form, x: Value, axis: int) -> Value:
    return arithmetic("{0} * sigmoid_of({1})", out, form, *(viewed(x, partial(_half, part, axis)) for part in (0, 1)))


def _glu_backward(out: Builder, form: Form, grad: Value, x: Value, axis: int) -> Value:
    first = partial(_half, 0, axis)
    second = partial(_half, 1, axis)
    gate = step("sigmoid_of({0})", out, viewed(x, second))
    for_gate = step("{0} * {1} * (1 - {2}) * {2}", out, grad, viewed(x, first), gate)
    return out.assembled(form, [(first, step("{0} * {1}", out, grad, gate)), (second, for_gate)])


def _sum(out: Builder, form: Form, x: Value, other: Operand, alpha: float) -> Value:
    """Add floating-point values, or raise a count by one, as BatchNorm does at every call."""
    if form.dtype == getattr(x, "dtype", None) == torch.int64 and type(other) is int and other == alpha == 1:
        return Formula("{0} + 1", form.shape, form.dtype, operands(out, form.shape, form.dtype, [x]))
    return _of_rounded("{0} + {2} * {1}", out, form, x, other, alpha)


def _comparison(sign: str, out: Builder, form: Form, a: Value, b: Operand) -> Value:
    require(a.dtype in FLOATS and getattr(b, "dtype", a.dtype) == a.dtype)
    return Formula(f"{{0}} {sign} {{1}}", form.shape, form.dtype, operands(out, form.shape, a.dtype, (a, b)))


def _is_nan(out: Builder, form: Form, x: Value) -> Value:
    return _comparison("!=", out, form, x, x)


def _logic(code: str, out: Builder, form: Form, *args: Value) -> Value:
    require(form.dtype == torch.bool)
    return Formula(code, form.shape, form.dtype, operands(out, form.shape, form.dtype, args))


def _copy(place: int, out: Builder, form: Form, *args: Any) -> Value:
    """Copy the argument at ``place``. If it is a number, it fills every entry."""
    require(form.dtype in (*FLOATS, torch.bool, getattr(args[place], "dtype", None)))
    return operands(out, form.shape, form.dtype, [args[place]])[0]


def _filled(number: float, out: Builder, form: Form, *_: object) -> Value:
    return constant(number, form.shape, form.dtype)


RULES: dict[str, Rule] = {
    **{names: partial(arithmetic, code) for names, code in (_ARITHMETIC | _ACTIVATIONS).items()},
    **{names: partial(_of_rounded, code) for names, code in _OF_ROUNDED_ARGUMENTS.items()},
    "add.Tensor add.Scalar": _sum,
    "mul.Tensor mul.Scalar": partial(_scaled, "{0} * {1}"),
    "div.Tensor div.Scalar": partial(_scaled, "{0} / {1}"),
    **{f"{name}.Tensor {name}.Scalar": partial(_comparison, sign) for name, sign in _COMPARISONS.items()},
    "isnan": _is_nan,
    "bitwise_and.Tensor logical_and": partial(_logic, "{0} & {1}"),
    "bitwise_or.Tensor logical_or": partial(_logic, "{0} | {1}"),
    "bitwise_not logical_not": partial(_logic, "{0} == 0"),
    "pow.Tensor_Scalar": _power,
    "clamp clamp.Tensor": _clamp,
    "gelu": _gelu,
    "gelu_backward": _gelu_backward,
    "elu": _elu,
    "celu": _celu,
    "elu_backward": _elu_backward,
    "_prelu_kernel_backward": _prelu_backward,
    "log_sigmoid_forward": _log_sigmoid,
    "log_sigmoid_backward": _log_sigmoid_backward,
    "glu": _glu,
    "glu_backward": _glu_backward,
    "clone _to_copy scalar_tensor lift_fresh_copy": partial(_copy, 0),
    "copy fill.Scalar full full_like": partial(_copy, 1),
    "zeros zeros_like new_zeros _efficientzerotensor empty.memory_format empty_like new_empty": partial(_filled, 0),
    "ones ones_like new_ones": partial(_filled, 1),
}
