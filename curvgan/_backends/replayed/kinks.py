"""Keeps finite differences on the smooth piece of the function on which the weights lie.

A step across a ReLU's kink changes the gradient by an amount that does not shrink with the step. So every operator with
a kink is replaced by its tangent at the present weights, and every discrete result keeps the value that it has there.
"""

from typing import Any

import torch
from torch import Tensor

from curvgan._backends.replayed.forward_mode import execute_with_tangents, is_discrete, on_operands, operands
from curvgan._backends.replayed.operations import Operation, execute
from curvgan._core.types import Args, Kwargs
from curvgan._torch.private.operators import family
from curvgan._torch.private.transforms import jvp
from curvgan._torch.private.trees import tensors_in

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
        self._operands: dict[Operation, list[Tensor]] = {}
        self._discrete: dict[Operation, list[Tensor]] = {}

    def observe(self, operation: Operation, args: Any, kwargs: dict[str, object]) -> object:
        if family(operation.op) in _GATES:
            self._operands[operation] = [args[1].clone()]
        elif family(operation.op).removesuffix("_backward") in _KINKED:
            self._operands[operation] = [tensor.clone() for tensor in operands(args, kwargs)]
        result = execute(operation, args, kwargs)
        if discrete := [tensor.clone() for tensor in tensors_in(result) if is_discrete(tensor)]:
            self._discrete[operation] = discrete
        return result

    def widen(self, dtype: torch.dtype) -> None:
        """Prepare to replay in a wider dtype than was observed."""
        for tensors in self._operands.values():
            tensors[:] = [tensor.to(torch.promote_types(tensor.dtype, dtype)) for tensor in tensors]

    def replay(self, operation: Operation, args: Any, kwargs: dict[str, object]) -> object:
        if family(operation.op) in _GATES:
            result = execute(operation, (args[0], *self._operands[operation], *args[2:]), kwargs)
        elif self._operands.get(operation):
            result = _along_tangent(operation, args, kwargs, self._operands[operation])
        else:
            result = execute(operation, args, kwargs)
        if operation in self._discrete:
            for tensor, frozen in zip(filter(is_discrete, tensors_in(result)), self._discrete[operation], strict=True):
                tensor.copy_(frozen)
        return result


def _along_tangent(operation: Operation, args: Args, kwargs: Kwargs, origin: list[Tensor]) -> object:
    def function(*tensors: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        results = on_operands(operation, (args, kwargs), execute_with_tangents)(*tensors)
        return [tensor for tensor in results if not is_discrete(tensor)], results

    shifts = tuple(now - then for now, then in zip(operands(args, kwargs), origin, strict=True))
    derivative: Any = jvp(function, tuple(origin), shifts, has_aux=True)
    changes = iter(derivative[1])
    results = derivative[2]
    moved = [tensor if is_discrete(tensor) else tensor + next(changes) for tensor in results]
    return args[0].copy_(moved[0]) if operation.changes else moved
