"""The references: float64 differences of a recording, or else of the whole game run again at displaced weights."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from curvgan import _rules
from curvgan._backends.eager import Eager
from curvgan._backends.finite_difference import Differences, differences_of
from curvgan._backends.protocol import Backend
from curvgan._backends.replay import Replayed
from curvgan._evaluation.closure import Evaluation
from curvgan._evaluation.state import Snapshot
from curvgan._intercept import OnEachCall
from curvgan._layout import Pieces
from curvgan._rules.routing import Rules
from curvgan._torch_internals import tensors_in, tree_map_only


def _recorded(evaluation: Evaluation, rules: Rules) -> Replayed:
    return Replayed(evaluation, rules, partial(differences_of, evaluation.parameters, torch.float64, native_gates=True))


class _Rerun:
    def __init__(self, evaluation: Evaluation, rules: Rules) -> None:
        self._evaluation, self._rules = evaluation, rules
        self._randomness = Snapshot(device=evaluation.parameters[0].device)
        eager = Eager(evaluation, rules)
        self.gradient, self.prepare = eager.gradient, eager.prepare

    def hessian_product(self, vectors: Mapping[int, Pieces], wrt: Sequence[int]) -> Pieces:
        ((loss, vector),) = vectors.items()
        at, centre = partial(self._gradient_at, loss, wrt), self.gradient(loss, wrt)
        if self._evaluation.reach[loss].isdisjoint(vector) or not centre:
            return {}
        slope = Differences(at, at({}), lambda _: centre, self._evaluation.parameters, torch.float64)(vector)
        return slope if any(piece.any() for piece in slope.values()) else {}

    def _gradient_at(self, loss: int, wrt: Sequence[int], displacement: Pieces) -> Pieces:
        moved = [self._evaluation.parameters[index] for index in displacement]
        self._randomness.restore()
        self._evaluation.snapshot.restore()
        with Snapshot().substitute(moved, [p.data + d for p, d in zip(moved, displacement.values(), strict=True)]):
            gradient = Eager(self._evaluation.again(), self._rules).gradient(loss, wrt)
        return {index: piece.to_dense() for index, piece in gradient.items()}


RECORDED = Backend("float64 finite differences", _rules.REPLAYED, _recorded)
RERUN = Backend("finite differences, with the whole game run in float64", _rules.FAST, _Rerun)


def promoted(loss: Callable[..., Any]) -> Callable[..., Any]:
    def wide(*batch: Any) -> Any:
        with OnEachCall(_promoting):
            return loss(*_widened(batch))

    return wide


def _widened(tree: Any) -> Any:
    return tree_map_only(Tensor, lambda t: t.double() if t.is_floating_point() else t, tree)


def _promoting(func: Any, args: Any, kwargs: Any) -> Any:
    """Widens whatever meets a float64 tensor, which reaches the data that a loss captured."""
    in_place = func.__name__.endswith("_") and not func.__name__.endswith("__")
    if any(t.dtype == torch.float64 for t in tensors_in((args, kwargs))) and func is not torch.autograd.grad:
        wide, kwargs = _widened((args, kwargs))
        args = (args[0], *wide[1:]) if in_place or func is Tensor.__setitem__ else wide
    return func(*args, **kwargs)
