"""Forward over reverse: ``torch.func.jvp`` of the gradient, also where PyTorch has only a reverse formula.

The transform runs over a recording of the gradient and never over the user's modules, so running statistics,
random draws and writes to ``.data`` need no special care.
"""

from collections.abc import Callable
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from curvgan._backends.evaluation.closure import Evaluation
from curvgan._backends.replayed.derivatives import Replayed
from curvgan._backends.replayed.operations import Executor, Operation, Recording, execute
from curvgan._core.errors import UnsupportedError
from curvgan._core.types import Args, Kwargs
from curvgan._rules.routing import Rules
from curvgan._torch.layout import Pieces
from curvgan._torch.private.operators import arguments_of, family, schema_names
from curvgan._torch.private.transforms import jvp
from curvgan._torch.private.trees import tensors_in, tree_map_only

_WRONG_FORWARD_FORMULA = frozenset({"triangular_solve"})


def forward_over_reverse(evaluation: Evaluation, rules: Rules) -> Replayed:
    return Replayed(evaluation, rules, lambda program: partial(_tangent, program), create_graph=True)


def _tangent(program: Recording, direction: Pieces) -> Pieces:
    origin = {index: torch.zeros_like(piece) for index, piece in direction.items()}
    return jvp(partial(program.run, executor=execute_with_tangents), (origin,), (direction,))[1]


def is_discrete(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def operands(args: Args, kwargs: Kwargs) -> list[Tensor]:
    return [tensor for tensor in tensors_in((args, kwargs)) if not is_discrete(tensor)]


def on_operands(operation: Operation, call: object, executor: Executor) -> Callable[..., list[Tensor]]:
    """Return the operation as a pure function of its floating-point ``operands``."""

    def function(*tensors: Tensor) -> list[Tensor]:
        remaining = (tensor.clone() if operation.changes else tensor for tensor in tensors)
        replaced = tree_map_only(Tensor, lambda t: t if is_discrete(t) else next(remaining), call)
        return tensors_in(executor(operation, *replaced))

    return function


def execute_with_tangents(operation: Operation, args: Any, kwargs: dict[str, object]) -> object:
    """Execute an operation under ``torch.func.jvp``."""
    if family(operation.op) not in _WRONG_FORWARD_FORMULA:
        try:
            return _as_masked(operation, args, kwargs, execute(operation, args, kwargs))
        except RuntimeError as error:
            if operation.changes:
                raise _unsupported(operation) from error
    try:
        return _ByReverse.apply(operation, (args, kwargs), *operands(args, kwargs))
    except RuntimeError as error:
        raise _unsupported(operation) from error


def _as_masked(operation: Operation, args: Args, kwargs: Kwargs, results: Any) -> object:
    """Leave out the gradients that a backward operator was not asked for.

    PyTorch's forward-mode formulas for the norms return zeros there, which would be taken for the next result.
    """
    names = schema_names(operation.op)
    if "output_mask" not in names:
        return results
    mask: Any = arguments_of(operation.op, args, kwargs)[names.index("output_mask")]
    recorded = len(operation.creates)
    return results if len(tensors_in(results)) == recorded else list(compress(results, mask))


def _unsupported(operation: Operation) -> UnsupportedError:
    return UnsupportedError(f"PyTorch has no forward-mode derivative for {operation}. Use backend='fast'.")


class _ByReverse(torch.autograd.Function):
    """Computes a forward-mode derivative from PyTorch's reverse-mode formula.

    A vector-Jacobian product is linear in its vector, so differentiating it in that vector gives the Jacobian-vector
    product.
    """

    @staticmethod
    def forward(operation: Operation, call: object, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(result.clone() for result in on_operands(operation, call, execute)(*tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        operation, call, *tensors = inputs
        ctx.function = on_operands(operation, call, execute)
        ctx.discrete = [is_discrete(result) for result in output]
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)

    @staticmethod
    def jvp(ctx: Any, _step: None, _call: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        moving = [position for position, tangent in enumerate(tangents) if tangent is not None]

        def smooth(*tensors: Tensor) -> list[Tensor]:
            moved = dict(zip(moving, tensors, strict=True))
            results = ctx.function(*(moved.get(position, t) for position, t in enumerate(ctx.saved_tensors)))
            return [result for result in results if not is_discrete(result)]

        values, pull_back, *_ = torch.func.vjp(smooth, *(ctx.saved_tensors[position] for position in moving))
        push_forward = torch.func.vjp(pull_back, [torch.zeros_like(value) for value in values])[1]
        results = iter(push_forward(tuple(tangents[position] for position in moving))[0])
        return tuple(None if discrete else next(results) for discrete in ctx.discrete)
