"""The helpers with which the operators' rules build formulas."""

import math
from collections.abc import Callable, Sequence

import torch

from curvgan._compiler.codegen.cpp.builder import Builder, require
from curvgan._compiler.codegen.cpp.values import FLOATS, Form, Formula, Value, cast, constant, working_type

Rule = Callable[..., Value | Sequence[Value | None]]
Operand = Value | float

# C's functions of a double are not vectorised. On up to this many entries, such as a batch's logits, they still beat a
# call of PyTorch.
_FEW = 1024


def operands(out: Builder, shape: Sequence[int], dtype: torch.dtype, args: Sequence[Operand]) -> tuple[Value, ...]:
    return tuple(
        cast(out.broadcast(arg, shape), dtype) if isinstance(arg, Value) else constant(arg, tuple(shape), dtype)
        for arg in args
    )


def arithmetic(code: str, out: Builder, form: Form, *args: Operand) -> Formula:
    require(form.dtype in FLOATS)
    is_scalar = form.dtype == torch.float64 and "_of(" in code.replace("sqrt_of(", "")
    require(not is_scalar or math.prod(form.shape) <= _FEW)
    return Formula(code, form.shape, form.dtype, operands(out, form.shape, working_type(form.dtype), args))


def step(code: str, out: Builder, first: Value, *others: Operand) -> Formula:
    """Build an intermediate result of a rule. It has its operands' broadcast shape, and is not rounded to bfloat16."""
    shape = torch.broadcast_shapes(*(own.shape for own in (first, *others) if isinstance(own, Value)))
    return arithmetic(code, out, Form.ordered(shape, working_type(first.dtype)), first, *others)


def finished(out: Builder, value: Value, form: Form) -> Value:
    return cast(out.reshaped(value, form._replace(dtype=value.dtype)), form.dtype)
