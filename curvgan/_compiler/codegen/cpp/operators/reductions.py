"""Sums, and the moments, norms, softmaxes and losses that are made of them."""

import math
from collections.abc import Sequence
from functools import partial

import torch

from curvgan._compiler.codegen.cpp.builder import Builder, require
from curvgan._compiler.codegen.cpp.operators.formulas import Rule, finished, step
from curvgan._compiler.codegen.cpp.values import FLOATS, Form, Formula, Value, cast, viewed, working_type

Axes = Sequence[int] | None  # None stands for all axes.

_NO_REDUCTION = 0
_MEAN = 1  # This is how the losses' schemas number their reductions.


def axes_of(x: Value, axes: Axes) -> list[int]:
    return sorted(axis % len(x.shape) for axis in axes) if axes and x.shape else list(range(len(x.shape)))


def mean_over(out: Builder, x: Value, axes: Sequence[int]) -> Value:
    return out.summed(x, axes, math.prod(x.shape[axis] for axis in axes))


def summed(out: Builder, form: Form, x: Value, axes: Axes = None, *_: object) -> Value:
    require(form.dtype in FLOATS)
    return out.reshaped(out.summed(cast(x, form.dtype), axes_of(x, axes)), form)


def _mean(out: Builder, form: Form, x: Value, axes: Axes = None, *_: object) -> Value:
    require(form.dtype in FLOATS)
    return out.reshaped(mean_over(out, cast(x, form.dtype), axes_of(x, axes)), form)


def _of_all(rule: Rule, out: Builder, form: Form, x: Value, *_: object) -> Value | Sequence[Value | None]:
    return rule(out, form, x)


def _truth(count: str, verdict: str, out: Builder, form: Form, x: Value, axes: Axes | int = None, *_: object) -> Value:
    """Compute ``all`` or ``any``, by counting the entries that are false, or those that are true."""
    require(form.dtype == torch.bool and axes != [])
    entries = Formula(count, x.shape, torch.float32, (x,))
    total = out.summed(entries, axes_of(x, [axes] if isinstance(axes, int) else axes))
    return out.reshaped(Formula(verdict, total.shape, torch.bool, (total,)), form)


def moments(out: Builder, x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    """Return the variance and the mean. For float32, sums in float64 are so precise that one pass will do."""
    require(x.dtype in FLOATS)
    if x.dtype == torch.float64:
        mean = mean_over(out, x, axes)
        return mean_over(out, step("({0} - {1}) * ({0} - {1})", out, x, mean), axes), mean
    corner = tuple(slice(1 if axis in axes else None) for axis in range(len(x.shape)))
    first = cast(viewed(x, lambda tensor: tensor[corner]), torch.float64)
    distance = step("{0} - {1}", out, cast(x, torch.float64), first)
    shift = mean_over(out, distance, axes)
    power = mean_over(out, step("{0} * {0}", out, distance), axes)
    variance = step("{0} - {1} * {1}", out, power, shift)
    mean = step("{0} + {1}", out, first, shift)
    return cast(variance, working_type(x.dtype)), cast(mean, working_type(x.dtype))


def _variance_and_mean(
    out: Builder, forms: Sequence[Form], x: Value, axes: Axes, correction: float | None, _keepdim: bool
) -> list[Value]:
    count = math.prod(x.shape) // math.prod(forms[0].shape)
    fewer = 1 if correction is None else correction
    require(count > fewer)
    variance, mean = moments(out, x, axes_of(x, axes))
    variance = step("{0} * {1}", out, variance, count / (count - fewer)) if fewer else variance
    return [finished(out, variance, forms[0]), finished(out, mean, forms[1])]


def _spread(
    code: str, out: Builder, form: Form, x: Value, axes: Axes, correction: float | None, keepdim: bool
) -> Value:
    wide = form._replace(dtype=working_type(form.dtype))
    variance, _ = _variance_and_mean(out, [wide, wide], x, axes, correction, keepdim)
    return finished(out, step(code, out, variance), form)


def _length(out: Builder, form: Form, x: Value, order: float, axes: Axes, *_: object) -> Value:
    require(order == 2 and x.dtype in FLOATS)
    squares = step("{0} * {0}", out, cast(x, torch.float64))
    return finished(out, step("sqrt_of({0})", out, out.summed(squares, axes_of(x, axes))), form)


def _below_the_largest(out: Builder, x: Value, axis: int) -> tuple[Value, list[int]]:
    axes = axes_of(x, [axis])
    require(x.dtype in FLOATS)
    largest = out.reduced(x, axes, "max")
    return step("{0} - {1}", out, x, largest), axes


def _softmax(is_safe: bool, out: Builder, form: Form, x: Value, axis: int, *_: object) -> Value:
    """Compute a softmax. With ``is_safe``, a row that is masked throughout gives zeros and not NaN."""
    shifted, axes = _below_the_largest(out, cast(x, form.dtype), axis)
    shifted = step("{1} == {2} ? {2} : {0}", out, shifted, x, -math.inf) if is_safe else shifted
    powers = out.stored(step("exp_of({0})", out, shifted))
    inverse = step("{0} == 0 ? 0 : 1 / {0}", out, out.summed(powers, axes))
    return cast(step("{0} * {1}", out, powers, inverse), form.dtype)


def _log_softmax(out: Builder, form: Form, x: Value, axis: int, *_: object) -> Value:
    shifted, axes = _below_the_largest(out, x, axis)
    total = out.summed(step("exp_of({0})", out, shifted), axes)
    return cast(step("{0} - {1}", out, shifted, step("log_of({0})", out, total)), form.dtype)


def _softmax_backward(out: Builder, form: Form, grad: Value, y: Value, axis: int, *_: object) -> Value:
    along = out.summed(step("{0} * {1}", out, grad, y), axes_of(y, [axis]))
    return cast(step("{1} * ({0} - {2})", out, grad, y, along), form.dtype)


def _log_softmax_backward(out: Builder, form: Form, grad: Value, y: Value, axis: int, *_: object) -> Value:
    total = out.summed(cast(grad, working_type(grad.dtype)), axes_of(y, [axis]))
    return cast(step("{0} - exp_of({1}) * {2}", out, grad, y, total), form.dtype)


def _loss(out: Builder, form: Form, losses: Value, reduction: int) -> Value:
    if reduction == _NO_REDUCTION:
        return cast(losses, form.dtype)
    return finished(
        out, out.summed(losses, axes_of(losses, None), math.prod(losses.shape) if reduction == _MEAN else 1), form
    )


def _squared_error(out: Builder, form: Form, x: Value, target: Value, reduction: int) -> Value:
    return _loss(out, form, step("({0} - {1}) * ({0} - {1})", out, cast(x, form.dtype), target), reduction)


def _squared_error_backward(out: Builder, form: Form, grad: Value, x: Value, target: Value, reduction: int) -> Value:
    require(x.shape == form.shape and x.dtype == target.dtype)
    factor = 2 / math.prod(x.shape) if reduction == _MEAN else 2
    return cast(step("{3} * ({0} - {1}) * {2}", out, x, target, grad, factor), form.dtype)


def _cross_entropy_of_logits(
    out: Builder,
    form: Form,
    x: Value,
    target: Value,
    weight: Value | None,
    positive_weight: Value | None,
    reduction: int,
) -> Value:
    require(positive_weight is None and x.dtype == target.dtype)
    losses = step("((1 - {1}) * {0} - log_sigmoid_of({0})) * {2}", out, x, target, 1 if weight is None else weight)
    return _loss(out, form, losses, reduction)


RULES: dict[str, Rule] = {
    "sum": partial(_of_all, summed),
    "mean": partial(_of_all, _mean),
    "sum.dim_IntList": summed,
    "mean.dim": _mean,
    "all all.dim all.dims": partial(_truth, "{0} == 0", "{0} == 0"),
    "any any.dim any.dims": partial(_truth, "{0} != 0", "{0} != 0"),
    "var_mean.correction": _variance_and_mean,
    "var.correction": partial(_spread, "{0}"),
    "std.correction": partial(_spread, "sqrt_of({0})"),
    "linalg_vector_norm": _length,
    "_softmax": partial(_softmax, False),
    "_safe_softmax": partial(_softmax, True),
    "_log_softmax": _log_softmax,
    "_softmax_backward_data": _softmax_backward,
    "_log_softmax_backward_data": _log_softmax_backward,
    "mse_loss": _squared_error,
    "mse_loss_backward": _squared_error_backward,
    "binary_cross_entropy_with_logits": _cross_entropy_of_logits,
}
