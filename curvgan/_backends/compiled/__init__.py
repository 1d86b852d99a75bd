"""The compiled backend, and ``curvgan.compile``."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import ParamSpec, TypeVar

import torch

from curvgan._backends.protocol import Derivatives
from curvgan._errors import CurvganError
from curvgan._evaluation.closure import Evaluation
from curvgan._rules.routing import Rules

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@dataclass(frozen=True, kw_only=True)
class Compiled:
    """The compiled backend with settings of your own: pass it as ``backend=``.

    Args:
        dtype: ``torch.bfloat16`` runs the convolutions and matrix products of a float32 model's Hessian products in
            that precision. The loss, the gradient and any solver stay in float32.
    """

    dtype: torch.dtype | None = None

    def __post_init__(self) -> None:
        if self.dtype not in (None, torch.bfloat16):
            raise CurvganError(f"Compiled takes dtype=torch.bfloat16, or None for the model's own, not {self.dtype!r}.")

    def __call__(self, evaluation: Evaluation, rules: Rules) -> Derivatives:
        from curvgan._backends.compiled.derivatives import CompiledDerivatives  # it registers operators

        if self.dtype is not None and evaluation.parameters[0].dtype != torch.float32:
            raise CurvganError("bfloat16 products are for float32 models. Leave out dtype=, or call .float().")
        return CompiledDerivatives(evaluation, rules, self.dtype)


def compile(function: Callable[Arguments, Result], /, *, generate: bool = True) -> Callable[Arguments, Result]:
    """Compile a loss that may hold a gradient penalty. Call it as before, and ``.backward()`` on its result.

    The function may close over modules and call ``torch.autograd.grad(..., create_graph=True)``. What cannot be
    traced runs as under ``fast_double_backward()``, with a warning that names the cause.

    Args:
        generate: ``False`` runs the traced passes without generating machine code, for a quick start.
    """
    from curvgan._backends.compiled.whole import CompiledLoss

    if not callable(function):
        raise CurvganError(
            f"compile takes a function, not a {type(function).__name__}. Pass the loss without calling it."
        )
    compiled = CompiledLoss(function, generate)

    @wraps(function, updated=())
    def loss(*args: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        return compiled(*args, **keywords)

    return loss
