"""The oracle for a loss that cannot be replayed: it is run again in float64, at displaced weights."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from curvgan._backends.fast import FastDerivatives
from curvgan._errors import UnsupportedError
from curvgan._evaluation.closure import Evaluation
from curvgan._evaluation.state import RandomState, substituted
from curvgan._layout import Pieces
from curvgan._linalg.operator import relative_error
from curvgan._torch_internals import tensors_in, tree_map_only

_STEPS = (1e-5, 1e-6, 1e-7, 1e-8)


class Promotion(TorchFunctionMode):
    """Widens whatever meets a float64 tensor, which reaches the data that a loss captured."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        in_place = func.__name__.endswith("_") and not func.__name__.endswith("__")
        if any(t.dtype == torch.float64 for t in tensors_in((args, kwargs))) and func is not torch.autograd.grad:
            wide, kwargs = tree_map_only(Tensor, lambda t: t.double() if t.is_floating_point() else t, (args, kwargs))
            args = (args[0], *wide[1:]) if in_place or func is Tensor.__setitem__ else wide
        return func(*args, **kwargs)


class RerunDifferences(FastDerivatives):
    """Nothing is frozen here, so a step counts only if the next shorter one agrees with it."""

    def __init__(self, evaluation: Evaluation) -> None:
        self._randomness = RandomState(evaluation.parameters[0].device)
        super().__init__(evaluation)

    def hessian_product(self, vectors: Mapping[int, Pieces], wrt: Sequence[int]) -> Pieces:
        ((loss, vector),) = vectors.items()
        if self._evaluation.reach[loss].isdisjoint(vector) or not self.gradient(loss, wrt):
            return {}
        previous = None
        for step in _STEPS:
            ahead, behind = (self._gradient_at(loss, wrt, vector, distance) for distance in (step, -step))
            slope = {index: (ahead[index] - behind[index]) / (2 * step) for index in ahead}
            current = torch.cat([piece.to_dense().flatten() for piece in slope.values()])
            if previous is not None and relative_error(current, previous) < 1e-6:
                return slope if current.any() else {}
            previous = current
        raise UnsupportedError("Finite differences settle at no step size: the loss is too rough at this point.")

    def _gradient_at(self, loss: int, wrt: Sequence[int], vector: Pieces, distance: float) -> Pieces:
        moved = [self._evaluation.parameters[index] for index in vector]
        self._randomness.restore()
        self._evaluation.state_before.restore()
        with substituted(moved, [p.data + distance * v for p, v in zip(moved, vector.values(), strict=True)]):
            return FastDerivatives(self._evaluation.again()).gradient(loss, wrt)


def promoted(loss: Callable[..., Any]) -> Callable[..., Any]:
    def wide(*batch: Any) -> Any:
        with Promotion():
            return loss(*tree_map_only(Tensor, lambda t: t.double() if t.is_floating_point() else t, batch))

    return wide
