"""Notices a call through an ``apply`` that was bound earlier, as in ``quantise = Quantise.apply``.

From torch 2.14 on, such a call goes straight into C++, past the entry that ``applying`` wraps. It cannot be
taken over, but C++ asks the class for its parts, and that tells enough to keep the results right.
"""

import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.graph import Node

from curvgan._core.errors import UnsupportedError
from curvgan._core.types import Result
from curvgan._rules.functions.judging import FunctionVerdict
from curvgan._rules.functions.verdicts import Judged, note
from curvgan._torch.intercept import listeners
from curvgan._torch.private.custom_functions import (
    ASKED_BEFORE_THE_ARGUMENTS,
    ASKED_FOR_THE_NODE,
    apply_custom_function,
)
from curvgan._torch.private.modes import without_function_modes
from curvgan._torch.private.tensors import is_autograd_view, version

Judge = Callable[[type[Function], Any, Any], FunctionVerdict | None]

_call = threading.local()  # This holds the call that has made its node and is about to look up its ``forward``.


def read_unnoticed(owner: object, name: str, default: object = None) -> Any:
    """Call ``getattr``. A plain lookup on a Function's class would be mistaken for the start of a call."""
    return getattr(owner, name, default)


def attribute_of(judge: Judge, function: type[Function], name: str) -> object:
    """The ``__getattribute__`` of every Function's class. It tells each ``Listener`` of the call."""
    value = type.__getattribute__(function, name)
    if name == "forward" and (made := vars(_call).pop("made", None)) is not None:
        return partial(_forward, judge, function, value, *made)
    if name not in (ASKED_BEFORE_THE_ARGUMENTS, ASKED_FOR_THE_NODE):
        return value
    if sys._getframe(2).f_code in (apply_custom_function.__code__, read_unnoticed.__code__):  # noqa: SLF001
        return value
    if name == ASKED_FOR_THE_NODE:
        return partial(_node, value)
    for listener in listeners():
        listener.before_bound_function(function)
    return value


def _node(kind: type) -> object:
    _call.made = (node := kind()), torch.is_grad_enabled()
    return node


def _forward(
    judge: Judge, function: type[Function], forward: Any, node: Node, had_grad: bool, *given: Any, **kwargs: object
) -> object:
    args = given[1:] if given and given[0] is node else given
    with torch.set_grad_enabled(had_grad):
        verdict = judge(function, args, kwargs)
    work = partial(forward, *given, **kwargs)
    if verdict is not None:
        work = partial(_noting, verdict, function, node, [own for own in args if isinstance(own, Tensor)], work)
    for listener in listeners():
        work = partial(listener.bound_function, node, function, verdict, work)
    return work()


def _noting(
    verdict: FunctionVerdict, function: type[Function], node: Node, tensors: list[Tensor], forward: Callable[[], Result]
) -> Result:
    with without_function_modes():
        versions = list(map(version, tensors))
    found = forward()
    with without_function_modes():
        unchanged = [tensor for tensor, before in zip(tensors, versions, strict=True) if version(tensor) == before]
        # A change in place to a view enters the history of its base, in a node that hides this one.
        is_hidden = sum(map(is_autograd_view, tensors)) > sum(map(is_autograd_view, unchanged))
    if is_hidden and (verdict.is_false or verdict.is_stale):
        raise UnsupportedError(
            f"{function.__name__} changes a view in place, has no true second derivative, and is called through an "
            f"`apply` that was bound earlier. Write {function.__name__}.apply(...) where it is called."
        )
    note(node, Judged(function.__name__, verdict, unchanged if verdict.is_stale else ()))
    return found
