"""Checks of an optimizer's settings."""

import math
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any

from curvgan._errors import CurvganError

_Rule = tuple[str, Callable[[Any], bool]]


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


_NOT_NEGATIVE: _Rule = "a finite number, zero or more", lambda v: _is_number(v) and v >= 0
_POSITIVE: _Rule = "a finite number above zero", lambda v: _is_number(v) and v > 0
_FRACTION: _Rule = "a number from 0 up to, but not including, 1", lambda v: _is_number(v) and 0 <= v < 1
_COUNT: _Rule = "an integer, 1 or more", lambda v: _is_number(v) and v >= 1 and isinstance(v, Integral)
_SWITCH: _Rule = "True or False", lambda v: isinstance(v, bool)
_RULES: Mapping[str, _Rule] = {
    **dict.fromkeys(["lr", "gamma", "damping", "eta"], _NOT_NEGATIVE),
    **dict.fromkeys(["eps", "max_grad_norm"], _POSITIVE),
    **dict.fromkeys(["beta", "rtol"], _FRACTION),
    **dict.fromkeys(["max_iter", "restart", "steps"], _COUNT),
    **dict.fromkeys(["align", "freeze_others"], _SWITCH),
    "lam": ("a finite number", _is_number),
}
_OPTIONAL = ("eta", "max_grad_norm")


def checked(name: str, value: Any) -> Any:
    """The value as a plain Python one, which a checkpoint can hold."""
    if name not in _RULES or (value is None and name in _OPTIONAL):
        return value
    wanted, holds = _RULES[name]
    if not holds(value):
        raise CurvganError(f"{name} must be {wanted}, not {value!r}.")
    return value if isinstance(value, bool) else int(value) if _RULES[name] is _COUNT else float(value)
