"""Remembers each Function's verdict, so that it is tried once, and words the refusals."""

import inspect
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from numbers import Real
from types import FunctionType
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd import Function
from torch.autograd.graph import Node

from curvgan._rules.functions.trial import Verdict, judge
from curvgan._torch_internals.custom_functions import apply_custom_function

# A strength may be harmless at first, as 0 or 1, and then be annealed. So a few values of the numbers are tried.
_MOST_VARIANTS = 8
_verdicts: dict[Hashable, dict[tuple[Real, ...], Verdict]] = {}


class Finding(NamedTuple):
    """What a node is known to be. A stale one has its ``inputs`` too, on which its gradients really depend."""

    name: str
    verdict: Verdict
    inputs: Sequence[Tensor] = ()


def is_trusted(function: type[Function]) -> bool:
    """Ours and PyTorch's are, except those in which ``torch.library`` wraps the user's formulas."""
    home = function.__module__
    return home.startswith(("curvgan.", "torch.")) and not home.startswith("torch._library")


def verdict_on(function: type[Function], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Verdict:
    """At least one argument must require a gradient."""
    arguments = [*args, *kwargs.values()]
    numbers: list[Real] = []
    # By code and not by identity, since a factory may make the same class anew for every call.
    kind = function.__qualname__, _described((function.forward, function.backward, *arguments), numbers, 4)
    variants = _verdicts.setdefault(kind, {})
    if tuple(numbers) not in variants:
        if len(variants) >= _MOST_VARIANTS:
            return max(variants.values())

        def apply(*values: Any) -> Any:
            keywords = dict(zip(kwargs, values[len(args) :], strict=True))
            return apply_custom_function(function, *values[: len(args)], **keywords)

        variants[tuple(numbers)] = judge(apply, arguments, function)
    return variants[tuple(numbers)]


def _described(value: object, numbers: list[Real], depth: int) -> Hashable:
    """What may choose among a Function's formulas. Numbers are moved into the list."""
    if isinstance(value, Tensor):
        return Tensor, value.requires_grad
    if isinstance(value, bool | str | None):
        return value
    if isinstance(value, Real):
        numbers.append(value)
    elif isinstance(value, tuple | list) and depth and len(value) < 100:
        return tuple(_described(item, numbers, depth - 1) for item in value)
    elif isinstance(value, FunctionType):
        cells = []
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # the variable has no value yet
                cells.append(cell.cell_contents)
        return value.__code__, _described(cells, numbers, max(depth - 1, 0))
    elif inspect.isbuiltin(value) or inspect.ismethoddescriptor(value):
        return getattr(value, "__name__", None)
    return type(value).__qualname__


def note(node: Any, finding: Finding) -> None:
    node.metadata[__name__] = finding


def finding_on(node: Node) -> Finding | None:
    metadata: Any = node.metadata
    return metadata.get(__name__)


def why_false(name: str) -> str:
    return (
        f"{name} has a backward that is not the derivative of its forward, so the gradient is the slope of no function "
        "and has no true Jacobian. Correct the backward. To reverse or scale a gradient, give each player its own "
        "loss; for a surrogate gradient write soft + (hard - soft).detach()."
    )


def why_stale(name: str) -> str:
    return (
        f"{name} has a backward whose own derivative is wrong, as when it uses a value that the forward pass computed "
        "or detached and put on ctx. Keep only inputs and outputs, with ctx.save_for_backward, and compute the rest "
        "again in the backward. If no gradient penalty passes through it, backend='finite-difference' may also do."
    )
