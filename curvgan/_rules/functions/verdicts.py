"""Remembers each Function's verdict, so that it is tested once, and holds the messages for those that fail."""

import inspect
from collections.abc import Hashable, Sequence
from contextlib import suppress
from numbers import Real
from types import FunctionType
from typing import NamedTuple

from torch import Tensor
from torch.autograd import Function
from torch.autograd.graph import Node

from curvgan._rules.functions.trial import Verdict, judge
from curvgan._rules.graph import notes_on
from curvgan._torch_internals.custom_functions import apply_custom_function
from curvgan._types import Args, Kwargs

# A numeric argument may start at a harmless value, such as 0 or 1, and then be annealed. So a Function is tested again
# for this many values of its numbers.
_MOST_VARIANTS = 8
_verdicts: dict[Hashable, dict[tuple[Real, ...], Verdict]] = {}


class Finding(NamedTuple):
    """The verdict that is stored on a node.

    For a stale Function it includes the ``inputs``, on which the gradients really depend.
    """

    name: str
    verdict: Verdict
    inputs: Sequence[Tensor] = ()


def is_trusted(function: type[Function]) -> bool:
    """Whether a Function is curvgan's or PyTorch's.

    Those in which ``torch.library`` wraps the user's formulas are not trusted.
    """
    home = function.__module__
    return home.startswith(("curvgan.", "torch.")) and not home.startswith("torch._library")


def verdict_on(function: type[Function], args: Args, kwargs: Kwargs) -> Verdict:
    """Return the verdict on a call, testing the Function if needed. At least one argument must require a gradient."""
    arguments = [*args, *kwargs.values()]
    numbers: list[Real] = []
    # A Function is recognised by its code, since a factory may define the same class again for every call.
    kind = function.__qualname__, _described((function.forward, function.backward, *arguments), numbers, 4)
    variants = _verdicts.setdefault(kind, {})
    if tuple(numbers) not in variants:
        if len(variants) >= _MOST_VARIANTS:
            return max(variants.values())

        def apply(*values: object) -> object:
            keywords = dict(zip(kwargs, values[len(args) :], strict=True))
            return apply_custom_function(function, *values[: len(args)], **keywords)

        variants[tuple(numbers)] = judge(apply, arguments, function)
    return variants[tuple(numbers)]


def _described(value: object, numbers: list[Real], depth: int) -> Hashable:
    """Describe the parts of a value that may select among a Function's formulas.

    Its numbers are appended to ``numbers`` instead.
    """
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
            with suppress(ValueError):  # The variable has no value yet.
                cells.append(cell.cell_contents)
        return value.__code__, _described(cells, numbers, max(depth - 1, 0))
    elif inspect.isbuiltin(value) or inspect.ismethoddescriptor(value):
        return getattr(value, "__name__", None)
    return type(value).__qualname__


def note(node: Node, finding: Finding) -> None:
    notes_on(node)[__name__] = finding


def finding_on(node: Node) -> Finding | None:
    return notes_on(node).get(__name__)


def why_false(name: str) -> str:
    return (
        f"{name} has a backward that is not the derivative of its forward, so the result is not the gradient of any "
        "loss, and Hessian-vector products of it would be meaningless. Correct the backward. To reverse or scale a "
        "gradient, give each player its own loss; for a surrogate gradient write soft + (hard - soft).detach()."
    )


def why_stale(name: str) -> str:
    return (
        f"{name} has a backward whose own derivative is wrong, as when it uses a value that the forward pass computed "
        "or detached and put on ctx. Keep only inputs and outputs, with ctx.save_for_backward, and compute the rest "
        "again in the backward. If no gradient penalty passes through it, backend='finite-difference' may also do."
    )
