"""Rules that keep Python's values out of the compiled code."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from curvgan._errors import UnsupportedError


def _lifted(function: Callable[..., Tensor], *operands: Any) -> Any:
    """A factor becomes a saved tensor, so that a weight on a schedule compiles nothing anew."""
    like = next(operand for operand in operands if isinstance(operand, Tensor))
    if like.dtype not in (torch.float32, torch.float64) or not any(isinstance(o, int | float) for o in operands):
        return NotImplemented
    return function(*(like.new_full((), o) if isinstance(o, int | float) else o for o in operands))


def _refuse_hook(*_: Any) -> None:
    raise UnsupportedError("The loss registers a gradient hook, whose Python cannot be compiled. Use backend='fast'.")


RULES: dict[Any, Any] = {
    **{f: partial(_lifted, f) for f in (torch.mul, Tensor.mul, Tensor.mul_, torch.div, Tensor.div, Tensor.div_)},
    Tensor.__rtruediv__: partial(_lifted, lambda tensor, number: tensor.reciprocal() * number),
    Tensor.register_hook: _refuse_hook,
}
