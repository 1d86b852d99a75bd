"""A game's loss under the compiler: the ``compiled`` backend, and what ``optimizer.compile()`` runs its steps with."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from curvgan._backends.compiled.wiring import wiring_of
from curvgan._backends.eager import Eager
from curvgan._backends.evaluation.closure import Evaluation
from curvgan._backends.evaluation.guarded_caller import GuardedCaller
from curvgan._backends.evaluation.guards import ExplainingSlips
from curvgan._backends.protocol import Derivatives, Fusing, Work
from curvgan._compiler.calling import new_compiler
from curvgan._compiler.ir.graph import Request
from curvgan._core.errors import CurvganError
from curvgan._rules.routing import Rules

if TYPE_CHECKING:
    from curvgan._compiler.invocation import Compiler, WholeLoss


@dataclass(frozen=True, kw_only=True)
class Compiled:
    """The compiled backend with settings of your own. Pass it as ``backend=``.

    Args:
        dtype: With ``torch.bfloat16``, the convolutions and matrix products inside a float32 model's Hessian-vector
            products run in that precision. The loss, the gradient and any solver stay in float32.

    Examples:
        >>> fast_game = game.replace(backend=curvgan.Compiled(dtype=torch.bfloat16))
    """

    dtype: torch.dtype | None = None

    def __post_init__(self) -> None:
        if self.dtype not in (None, torch.bfloat16):
            raise CurvganError(f"Compiled takes dtype=torch.bfloat16, or None for the model's own, not {self.dtype!r}.")

    def __call__(self, evaluation: Evaluation, rules: Rules) -> Derivatives | Fusing:
        if self.dtype is not None and evaluation.parameters[0].dtype != torch.float32:
            raise CurvganError("bfloat16 products are for float32 models. Leave out dtype=, or call .float().")
        compiler = shared_compiler(self.dtype)
        compiler.ledger.count_call()
        return evaluate(compiler, evaluation, rules, hooked=evaluation.needs_the_hook)


@cache
def shared_compiler(dtype: torch.dtype | None) -> Compiler:
    """Return the compiler that all games share.

    It is shared because ``mixed_hvp`` makes a new game for every product. It holds none of their tensors.
    """
    return new_compiler(on_demand=True, product_dtype=dtype)


def evaluate(
    compiler: Compiler,
    evaluation: Evaluation,
    rules: Rules,
    *,
    hooked: bool,
    purpose: Hashable = None,
    twice: bool = True,
) -> Derivatives | Fusing:
    """Call the loss while the compiler captures it, and return its derivatives.

    If the loss is one graph, its derivatives are compiled together with the formulas that use them. Otherwise PyTorch's
    engine differentiates it, through the compiled graphs and the eager calls between them.

    Unless it is ``hooked``, the hook on every module is only added at the first obstacle.
    """
    if not compiler.can_capture():
        return Eager.run(evaluation, rules, twice=twice)
    caller = GuardedCaller((purpose, twice), evaluation.snapshot, evaluation.unvetted, evaluation.watch_modules)
    caller.needs_every_node = bool(evaluation.results)
    invocation = compiler.invocation(evaluation.eager, caller)
    whole = evaluation.run_by(partial(invocation.call_loss, evaluation.call), rules, hooked=hooked)
    if whole is not None and whole.execution.is_planned:
        return _OneGraph(whole, evaluation, None)
    eager = Eager(evaluation, twice=twice)
    return _OneGraph(whole, evaluation, eager) if whole is not None and eager.is_vetted else eager


class _OneGraph(Fusing):
    """The derivatives of a loss that was captured as one graph.

    Until that graph is compiled, ``eager`` does the work, and the compiler only notes what is asked for.
    """

    def __init__(self, whole: WholeLoss, evaluation: Evaluation, eager: Eager | None) -> None:
        self._execution = whole.execution
        self._read_elsewhere = whole.read_elsewhere
        self._eager = eager
        self._evaluation = evaluation
        counts = [sum(map(torch.is_tensor, own)) for own in evaluation.results] if evaluation.results else ()
        self._wiring = wiring_of(whole, evaluation.parameters, counts)
        if eager is None:
            evaluation.reach = self._wiring.reach
            evaluation.dtypes = whole.execution.compiled.contract.dtypes

    def run(self, work: Work, tensors: Sequence[Tensor]) -> Sequence[object]:
        execution = self._execution
        wiring = self._wiring
        key = work.key, wiring.key
        if (noted := execution.compiled.requests.get(key)) is not None:
            request = noted.request
        else:
            request = self._request(work, key, tensors)
        with ExplainingSlips():
            if self._eager is not None and not execution.compile_on_demand(request, tensors):
                found = work(self._eager, tensors)
                execution.note(request, tensors)
                return found
            self._eager = None
            # This frees autograd's graph, which compiled code does not need.
            self._evaluation.losses = self._evaluation.results = ()
            execution.require_unchanged(wiring.saved)
            return execution.derivative(request, tensors)

    def run_moving(self, work: Work, tensors: Sequence[Tensor], moving: Sequence[int]) -> Sequence[object] | None:
        parameters = self._evaluation.parameters
        if self._read_elsewhere is None or not self._read_elsewhere.isdisjoint(id(parameters[i]) for i in moving):
            return None
        execution = self._execution
        request = self._request(work, (work.key, self._wiring.key), tensors)._replace(reruns=True)
        with ExplainingSlips():
            if not (execution.is_planned_for(request.key) or execution.compile_on_demand(request, tensors)):
                execution.note(request, tensors)
                return None
            execution.require_unchanged(self._wiring.saved)
            return execution.derivative(request, tensors)

    def _request(self, work: Work, key: Hashable, tensors: Sequence[Tensor]) -> Request:
        return Request(key, partial(self._wiring.run, work.portable()), self._wiring.gradients if tensors else ())
