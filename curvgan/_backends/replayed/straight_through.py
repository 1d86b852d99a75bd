"""Records a straight-through Function, such as a rounding whose backward passes the gradient on unchanged.

A replay differentiates what the forward pass computed, and rounding has a derivative of zero. So the Function gets a
detached argument, and the gradient bypasses it, as in ``x + (q - x).detach()``.
"""

from collections.abc import Callable

import torch
from torch.autograd import Function

from curvgan._core.types import Args, Kwargs, Result
from curvgan._rules.functions.applying import apply_with_verdict, verdict_for_call
from curvgan._rules.functions.judging import FunctionVerdict
from curvgan._torch.intercept import Handler, Listener, OnEachCall
from curvgan._torch.private.engine import in_backward


class GoingRound(OnEachCall, Listener):
    """A mode that leads gradients around such Functions. ``refuse`` is told of one that cannot be recorded so."""

    def __init__(self, handler: Handler, refuse: Callable[[str], None]) -> None:
        super().__init__(handler)
        self._refuse = refuse

    def bound_function(
        self, _: object, function: type[Function], verdict: FunctionVerdict | None, forward: Callable[[], Result]
    ) -> Result:
        if verdict is not None and not in_backward() and (verdict.is_tangled or verdict.passages):
            self._refuse(f"the straight-through Function {function.__name__}, whose `apply` was bound before the call")
        return forward()

    def custom_function(self, function: type[Function], args: Args, kwargs: Kwargs) -> object:
        verdict = None if in_backward() else verdict_for_call(function, args, kwargs)
        if verdict is not None and (verdict.is_tangled or (verdict.passages and kwargs)):
            self._refuse(f"the straight-through Function {function.__name__}")
        if verdict is None or not verdict.passages or kwargs:
            return apply_with_verdict(function, args, kwargs)
        leaves = {own.argument: args[own.argument].detach().clone().requires_grad_() for own in verdict.passages}
        stand_ins = {position: leaf.clone() for position, leaf in leaves.items()}
        found = apply_with_verdict(function, [stand_ins.get(place, arg) for place, arg in enumerate(args)], kwargs)
        own_results = list(found) if isinstance(found, tuple) else [found]
        results = list(own_results)
        for argument, place in verdict.passages:
            x = args[argument]
            y = own_results[place]
            (passed,) = torch.autograd.grad(y, leaves[argument], torch.ones_like(y), retain_graph=True)
            results[place] = results[place] + (passed.detach() * (x - x.detach())).to(y.dtype)
            if y is stand_ins[argument]:  # The Function works in place.
                results[place] = x.copy_(results[place])
        return tuple(results) if isinstance(found, tuple) else results[0]
