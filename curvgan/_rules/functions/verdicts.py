"""Remembers each Function's verdict until what it reads changes, and holds the messages for those that fail."""

import inspect
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from itertools import islice
from numbers import Real
from types import FunctionType, ModuleType
from typing import NamedTuple

from torch import Tensor, nn
from torch.autograd import Function
from torch.autograd.graph import Node

from curvgan._core.origins import is_users_module
from curvgan._core.types import Args, Kwargs
from curvgan._rules.functions.judging import FunctionVerdict, judge
from curvgan._rules.graph import notes_on
from curvgan._torch.private.custom_functions import apply_custom_function
from curvgan._torch.private.engine import in_backward
from curvgan._torch.private.modules import registries
from curvgan._torch.undo.reachable import names_in

# A number may start at a harmless value, such as 0 or 1, and then be annealed. So a Function is tested again for this
# many sets of values. After that it is tested once more only when another of its numbers moves, or one changes sign.
_MOST_VARIANTS = 8
_MOST_ITEMS = 32  # Only so many items of a container are followed, since it may be a log or a data set.
_MOST_LISTED = 4
_DEPTH = 4

Variant = tuple[Hashable, ...]
_verdicts: dict[Hashable, dict[Variant, FunctionVerdict]] = {}
_last_readings: dict[Hashable, "_Circumstances"] = {}


class Judged(NamedTuple):
    """The verdict that is stored on a node.

    For a stale Function it includes the ``inputs``, on which the gradients really depend.
    """

    name: str
    verdict: FunctionVerdict
    inputs: Sequence[Tensor] = ()


def is_trusted(function: type[Function]) -> bool:
    """Whether a Function is curvgan's or PyTorch's.

    Those in which ``torch.library`` wraps the user's formulas are not trusted.
    """
    home = function.__module__
    return home.startswith(("curvgan.", "torch.")) and not home.startswith("torch._library")


def verdict_on(function: type[Function], args: Args, kwargs: Kwargs) -> FunctionVerdict:
    """Return the verdict on a call, testing the Function if needed. At least one argument must require a gradient."""
    arguments = [*args, *kwargs.values()]
    steps = function.forward, function.backward
    # A Function is recognised by its code, since a factory may define the same class again for every call.
    given = _Circumstances((*steps, *arguments), steps, follows_names=False)
    call = function.__qualname__, given.kind
    # A flag may be switched for the time of one backward pass, as StyleGAN's for weight gradients is. The Functions
    # that run in that pass are then meant to leave terms out, so the flag does not count.
    if not in_backward() or call not in _last_readings:
        _last_readings[call] = _Circumstances((*steps, *arguments), steps, follows_names=True)
    reading = _last_readings[call]
    kind = call, reading.kind
    numbers = *given.numbers, *reading.numbers
    variants = _verdicts.setdefault(kind, {})
    variant: Variant = numbers
    if variant not in variants and len(variants) >= _MOST_VARIANTS:
        first = next(iter(variants))
        variant = tuple((now == then, now > 0, now < 0) for now, then in zip(numbers, first, strict=True))
    if variant not in variants:

        def apply(*values: object) -> object:
            keywords = dict(zip(kwargs, values[len(args) :], strict=True))
            return apply_custom_function(function, *values[: len(args)], **keywords)

        variants[variant] = judge(apply, arguments, function)
    return variants[variant]


class _Circumstances:
    """The present state of whatever may select among a Function's formulas.

    That is its arguments and its closures and, with ``follows_names``, the globals and attributes that its code names.

    Attributes:
        numbers: The numbers among those.
        kind: A description of all the rest.
    """

    def __init__(self, values: Sequence[object], steps: Sequence[object], *, follows_names: bool) -> None:
        self._follows_names = follows_names
        self.numbers: list[float] = []
        codes = [step.__code__ for step in steps if follows_names and isinstance(step, FunctionType)]
        attributes = [name for code in codes for name in names_in(code).attributes]
        self.kind = tuple(self._described(value, attributes, _DEPTH) for value in values)

    def _described(self, value: object, attributes: Sequence[str], depth: int) -> Hashable:
        if isinstance(value, Tensor):
            is_a_number = type(value) is Tensor and value.is_cpu and value.numel() == 1 and not value.requires_grad
            if is_a_number and not value.is_complex():
                self.numbers.append(value.flatten().tolist()[0])
            return Tensor, value.requires_grad, is_a_number
        if isinstance(value, bool | str | None):
            return value
        if isinstance(value, Real):
            self.numbers.append(float(value))
            return Real
        if inspect.isbuiltin(value) or inspect.ismethoddescriptor(value):
            return getattr(value, "__name__", None)
        name = value.__code__ if isinstance(value, FunctionType) else type(value).__qualname__
        if not depth:
            return name
        if self._follows_names and isinstance(value, FunctionType):
            attributes = [*attributes, *names_in(value.__code__).attributes]
        return name, *[self._described(part, attributes, depth - 1) for part in self._parts(value, attributes, depth)]

    def _parts(self, value: object, attributes: Sequence[str], depth: int) -> Iterable[object]:
        if isinstance(value, tuple) or (isinstance(value, list) and depth == _DEPTH):
            return value[:_MOST_ITEMS]
        if isinstance(value, FunctionType):
            return self._variables_of(value)
        if not self._follows_names:
            return ()
        if isinstance(value, list):
            return value[:_MOST_LISTED]
        if isinstance(value, dict):
            return islice(value.values(), _MOST_ITEMS)
        if isinstance(value, ModuleType) and not is_users_module(value.__name__):
            return ()
        # The tables are read directly, since a property would run the user's code.
        tables = [getattr(value, "__dict__", {}), vars(type(value))]
        tables += registries([value], "buffers") if isinstance(value, nn.Module) else []
        return [table[name] for table in tables for name in attributes if name in table]

    def _variables_of(self, function: FunctionType) -> list[object]:
        found = []
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # The variable has no value yet.
                found.append(cell.cell_contents)
        if self._follows_names and is_users_module(function.__globals__.get("__name__", "")):
            found += map(function.__globals__.get, names_in(function.__code__).variables)
        return found


def note(node: Node, finding: Judged) -> None:
    notes_on(node)[__name__] = finding


def judged_on(node: Node) -> Judged | None:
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
