"""Notices each call of a custom Function.

Function modes miss those calls, so PyTorch's ``apply`` is wrapped meanwhile.
"""

from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.overrides import BaseTorchFunctionMode

from curvgan._core.errors import CurvganError
from curvgan._core.types import Args, Kwargs
from curvgan._rules.functions import bound
from curvgan._rules.functions.judging import FunctionVerdict
from curvgan._rules.functions.verdicts import Judged, is_trusted, note, verdict_on
from curvgan._torch.intercept import Listener, listeners
from curvgan._torch.patches import for_the_rules
from curvgan._torch.private.custom_functions import apply_custom_function
from curvgan._torch.private.engine import in_backward
from curvgan._torch.private.modes import in_trace, without_function_modes
from curvgan._torch.private.tensors import base_of, is_autograd_view
from curvgan._torch.private.transforms import in_transform
from curvgan._torch.switches.holds import Hold, SharedSetting

_IS_WATCHING = ContextVar("is_watching", default=False)


class WatchingFunctions(Hold):
    """In this block and thread, each Function is tried at its first call, and its nodes carry the verdict.

    A ``Listener`` gets the calls first. ``others`` are further settings to hold.
    """

    def __init__(self, *others: SharedSetting) -> None:
        _require_calls_to_be_seen()
        self._settings = _ENTRY, *others

    def __enter__(self) -> None:
        self._was_watching = _IS_WATCHING.get()
        super().__enter__()
        _IS_WATCHING.set(True)

    def __exit__(self, *_: object) -> None:
        _IS_WATCHING.set(self._was_watching)
        super().__exit__()


def _apply(function: type[Function], *args: Any, **kwargs: Any) -> object:
    # PyTorch removes a mode from the stack while it handles a call, so the Functions of our own rules are not reported
    # to it.
    if found := listeners():
        return found[0].custom_function(function, args, kwargs)
    return apply_with_verdict(function, args, kwargs)


def _attribute(function: type[Function], name: str) -> object:
    return bound.attribute_of(verdict_for_call, function, name)


_ENTRY = for_the_rules(_apply, _attribute)


@cache
def _require_calls_to_be_seen() -> None:
    """Raise if this release of PyTorch calls custom Functions in a way that we miss, which could give wrong results."""

    class Probe(Function):
        forward = staticmethod(lambda ctx, x: x.clone())

    class Witness(Listener, BaseTorchFunctionMode):
        def custom_function(self, *_: object) -> None:
            seen.append("call")

        def before_bound_function(self, _: object) -> None:
            seen.append("start")

        def bound_function(self, *told: Any) -> Any:
            seen.append("forward")
            return told[-1]()

    def call_both_ways(bound_earlier: Any = Probe.apply) -> None:
        x = torch.zeros(1, device="cpu")
        with _ENTRY.held(), Witness():
            Probe.apply(x)
            bound_earlier(x)

    seen: list[str] = []
    with ThreadPoolExecutor(1) as thread:  # A new thread has none of the caller's modes and transforms.
        thread.submit(call_both_ways).result()
    if seen != ["call", "call"] and list(dict.fromkeys(seen)) != ["call", "start", "forward"]:
        raise CurvganError(
            f"curvgan cannot see custom autograd Functions under torch {torch.__version__}, so its results could be "
            "wrong. Install a release of PyTorch that docs/platforms.md lists, and please report this."
        )


def verdict_for_call(function: type[Function], args: Args, kwargs: Kwargs) -> FunctionVerdict | None:
    """Return the verdict on a Function, or ``None`` if the call needs none or its tensors have no values."""
    if is_trusted(function) or not _IS_WATCHING.get() or not torch.is_grad_enabled() or in_trace() or in_transform():
        return None
    with without_function_modes():
        tensors = [argument for argument in (*args, *kwargs.values()) if isinstance(argument, Tensor)]
        if not any(t.requires_grad for t in tensors) or any(type(t) not in (Tensor, nn.Parameter) for t in tensors):
            return None
        verdict = verdict_on(function, args, kwargs)
    # A backward may call a Function with both an input and a value computed from it, and give the whole gradient to the
    # input. The sum is still right, and the trial of the outer Function has checked that.
    return verdict._replace(is_false=False) if in_backward() else verdict


def apply_with_verdict(function: type[Function], args: Args, kwargs: Kwargs) -> Any:
    verdict = verdict_for_call(function, args, kwargs)
    found = apply_custom_function(function, *args, **kwargs)
    if verdict is None:
        return found
    with without_function_modes():
        results = [result for result in (found if isinstance(found, tuple) else [found]) if isinstance(result, Tensor)]
        # An argument that was changed in place has become a result, and the node must not hold those.
        inputs = [a for a in args if isinstance(a, Tensor) and verdict.is_stale and all(a is not r for r in results)]
        for result in results:
            # A change in place to a view enters the history of its base, in a node that hides the Function's own.
            is_hidden = is_autograd_view(result) and any(result is argument for argument in args)
            if (node := (base_of(result) if is_hidden else result).grad_fn) is not None:
                note(node, Judged(function.__name__, verdict, inputs))
    return found
