"""Tries a custom Function and its derivatives on copies of its operands, to see whether a trace can follow them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from curvgan._compiler.capture.functions import FACTS, is_shaped_by_values, traits_of
from curvgan._compiler.eager.replay import is_draw
from curvgan._compiler.ir import obstacles
from curvgan._compiler.ir.custom_functions import CustomFunction
from curvgan._compiler.ir.graph import alike
from curvgan._compiler.ir.obstacles import NotDeferrableError
from curvgan._core.types import Args, Kwargs, TorchFunction
from curvgan._rules.functions.applying import verdict_for_call
from curvgan._rules.graph import nodes_behind, with_history_of
from curvgan._rules.penalties import custom_nodes
from curvgan._torch.intercept import OnEachCall, on_each_operator
from curvgan._torch.memory import storage_of
from curvgan._torch.private.engine import next_node_number, node_number, node_output_forms
from curvgan._torch.private.hooks import SET_HOOKS
from curvgan._torch.private.operators import AtenOperator, written_tensors
from curvgan._torch.private.trees import tensors_in, tree_map_only

_ORDERS = 3  # Derivatives are tried up to this order.
_FROM_DATA = torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new


def probe(function: CustomFunction, args: Args, kwargs: Kwargs) -> None:
    """Raise ``NotDeferrableError`` unless the Function is all PyTorch operators, and its backward is differentiable."""
    args, kwargs = tree_map_only(Tensor, _copy, (args, kwargs))
    verdict = verdict_for_call(function.kind, args, kwargs)
    # Such a Function runs eagerly, where a second derivative through it can be refused.
    if verdict is not None and verdict.is_stale:
        raise NotDeferrableError(obstacles.STALE_FUNCTION)
    watcher = _TraceCheck()
    try:
        first = next_node_number()
        with on_each_operator(watcher), OnEachCall(_vetted_call):
            results = tensors_in(function(*args, **kwargs))
        watcher.guarded = set(map(storage_of, tensors_in((args, kwargs, results))))
        for _ in range(_ORDERS):
            nodes = custom_nodes(nodes_behind(results, lambda node: node_number(node) >= first))  # noqa: B023
            nodes = [node for node in nodes if node_number(node) >= first]
            first = next_node_number()
            results = [gradient for node in nodes for gradient in _backward_of(node, watcher)]
    except (Warning, torch.OutOfMemoryError):
        raise
    except Exception:
        raise NotDeferrableError(obstacles.OPAQUE_FUNCTION) from None


def _copy(value: Tensor) -> Tensor:
    return with_history_of(value.detach().requires_grad_(), alike(value)) if value.requires_grad else alike(value)


def _backward_of(node: Any, watcher: "_TraceCheck") -> Sequence[Tensor]:
    """Call a node's backward directly, since the engine would hide its calls from a function mode."""
    seeds = [_seed(form) for form in node_output_forms(node)]
    with torch.enable_grad(), on_each_operator(watcher), OnEachCall(_vetted_call):
        gradients = tensors_in(node.apply(*seeds))
    # A backward is linear in its seeds, so a result that is cut off from them was computed outside autograd.
    _require(all(gradient.requires_grad or not gradient.any() for gradient in gradients))
    return gradients


def _seed(form: Any) -> Tensor:
    ones = torch.ones(form.shape, dtype=form.dtype, device=form.device)
    return ones.requires_grad_(ones.is_floating_point() or ones.is_complex()).clone()


def _require(condition: bool) -> None:
    if not condition:
        raise NotDeferrableError(obstacles.OPAQUE_FUNCTION)


def _vetted_call(func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
    _require(func in FACTS or func == SET_HOOKS or traits_of(func).barrier is None)
    _require(func not in _FROM_DATA or not any(tensors_in(arg) for arg in args if isinstance(arg, list | tuple)))
    return func(*args, **kwargs)


class _TraceCheck:
    """Refuses the operators that a trace cannot follow, and writes into the storages in ``guarded``."""

    def __init__(self) -> None:
        self.guarded: set[object] = set()

    def __call__(self, operator: AtenOperator, args: Args, kwargs: Kwargs) -> object:
        _require(operator.namespace == "aten" and torch.Tag.data_dependent_output not in operator.tags)
        _require(not is_draw(operator, args, kwargs) and not is_shaped_by_values(operator, args, kwargs))
        _require(self.guarded.isdisjoint(map(storage_of, written_tensors(operator, args, kwargs))))
        return operator(*args, **kwargs)
