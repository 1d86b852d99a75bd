"""Keeps a replay on the smooth piece of the function that holds the point.

A step across a ReLU's kink changes the gradient by an amount that does not shrink with the step. So every
operator with a kink is replaced by its tangent at the point, and every discrete result keeps its value there.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from curvgan._evaluation.program import Step, execute, family
from curvgan._torch_internals import tensors_in, tree_map_only

aten = torch.ops.aten

_KINKED = frozenset(
    """
    relu leaky_relu _prelu_kernel rrelu_with_noise threshold hardtanh hardshrink softshrink hardsigmoid hardswish
    elu celu abs sgn copysign clamp clamp_min clamp_max maximum minimum fmax fmin frac fmod remainder nan_to_num
    max min amax amin aminmax cummax cummin sort topk kthvalue median nanmedian mode
    max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d
    fractional_max_pool2d fractional_max_pool3d scatter_reduce index_reduce
    smooth_l1_loss huber_loss linalg_vector_norm norm dist renorm
    """.split()  # noqa: SIM905
)
# These are linear in the incoming gradient and take only the gate from their second argument.
_GATES = frozenset(
    f"{name}_backward"
    for name in ("threshold", "leaky_relu", "hardtanh", "hardshrink", "softshrink", "hardsigmoid", "rrelu_with_noise")
)


class FrozenKinks:
    """Run a program with ``observe`` at the point, and then with ``replay`` at points near it."""

    def __init__(self) -> None:
        self._operands: dict[Step, list[Tensor]] = {}
        self._discrete: dict[Step, list[Tensor]] = {}

    def observe(self, step: Step, args: Any, kwargs: Any) -> Any:
        if family(step.op) in _GATES:
            self._operands[step] = [args[1].clone()]
        elif family(step.op).removesuffix("_backward") in _KINKED:
            self._operands[step] = [tensor.clone() for tensor in _operands(args, kwargs)]
        result = execute(step, args, kwargs)
        if discrete := [tensor.clone() for tensor in tensors_in(result) if _is_discrete(tensor)]:
            self._discrete[step] = discrete
        return result

    def replay(self, step: Step, args: Any, kwargs: Any) -> Any:
        if family(step.op) in _GATES:
            result = execute(step, (args[0], *self._operands[step], *args[2:]), kwargs)
        elif self._operands.get(step):
            result = _along_tangent(step, args, kwargs, self._operands[step])
        else:
            result = execute(step, args, kwargs)
        if step in self._discrete:
            for tensor, frozen in zip(filter(_is_discrete, tensors_in(result)), self._discrete[step], strict=True):
                tensor.copy_(frozen)
        return result


def _is_discrete(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def _operands(args: Any, kwargs: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in((args, kwargs)) if not _is_discrete(tensor)]


def _along_tangent(step: Step, args: Any, kwargs: Any, origin: list[Tensor]) -> Any:
    def function(*operands: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        remaining = (tensor.clone() if step.changes else tensor for tensor in operands)
        replace: Callable[[Tensor], Tensor] = lambda t: t if _is_discrete(t) else next(remaining)  # noqa: E731
        results = tensors_in(execute(step, *tree_map_only(Tensor, replace, (args, kwargs))))
        return [tensor for tensor in results if not _is_discrete(tensor)], results

    shifts = tuple(now - then for now, then in zip(_operands(args, kwargs), origin, strict=True))
    derivative: Any = torch.func.jvp(function, tuple(origin), shifts, has_aux=True)
    changes, results = iter(derivative[1]), derivative[2]
    moved = [tensor if _is_discrete(tensor) else tensor + next(changes) for tensor in results]
    return args[0].copy_(moved[0]) if step.changes else moved
