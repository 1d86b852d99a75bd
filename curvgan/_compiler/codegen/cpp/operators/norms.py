"""The normalisations that reach a trace as one operator. The others reach it as moments and arithmetic."""

import math
from collections.abc import Sequence

from curvgan._compiler.codegen.cpp.builder import Builder, require
from curvgan._compiler.codegen.cpp.operators.formulas import Rule, finished, step
from curvgan._compiler.codegen.cpp.values import FLOATS, Form, Value, cast, working_type


def _weight_norm(out: Builder, forms: Sequence[Form], v: Value, g: Value, axis: int) -> list[Value]:
    require(g.dtype == v.dtype and axis == 0 and g.shape == (v.shape[0], *[1] * (len(v.shape) - 1)))
    norms = out.stored(step("sqrt_of({0})", out, out.summed(step("{0} * {0}", out, v), range(1, len(v.shape)))))
    weight = step("{0} * {1}", out, v, step("{0} / {1}", out, g, norms))
    return [cast(weight, v.dtype), finished(out, norms, forms[1])]


def _batch_norm_backward(
    out: Builder,
    _forms: object,
    g: Value,
    x: Value,
    gamma: Value,
    _running_mean: object,
    _running_var: object,
    mean: Value,
    r: Value,
    is_training: bool,
    *_: object,
) -> list[Value]:
    """Compute the first derivative in training mode. ``_rules/speed/batch_norm.py`` has the formula."""
    require(is_training and gamma is not None and x.dtype in FLOATS and g.dtype == x.dtype)
    require(gamma.dtype == mean.dtype == working_type(x.dtype))
    axes = [0, *range(2, len(x.shape))]
    count = math.prod(x.shape) // x.shape[1]
    channels = Form.ordered((x.shape[1],) + (1,) * (len(axes) - 1), gamma.dtype)
    gamma, mean, r = (out.reshaped(value, channels) for value in (gamma, mean, r))
    sum_g = out.summed(cast(g, gamma.dtype), axes)
    sum_gh = step("{0} * {1}", out, out.summed(step("{0} * ({1} - {2})", out, g, x, mean), axes), r)
    shift = step("{0} / {1}", out, sum_g, count)
    slope = step("{0} * {1} / {2}", out, sum_gh, r, count)
    scale = step("{0} * {1}", out, gamma, r)
    grad = step("({0} - {3} - ({1} - {2}) * {4}) * {5}", out, g, x, mean, shift, slope, scale)
    vector = Form.ordered(x.shape[1:2], gamma.dtype)
    return [cast(grad, x.dtype), out.reshaped(sum_gh, vector), out.reshaped(sum_g, vector)]


RULES: dict[str, Rule] = {"_weight_norm_interface": _weight_norm, "native_batch_norm_backward": _batch_norm_backward}
