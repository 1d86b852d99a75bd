"""A verdict on a node that was made while nobody watched, as in a loss that ``curvgan.linearize`` is given."""

import inspect
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.graph import Node, get_gradient_edge

from curvgan._rules.functions.judging import FunctionVerdict
from curvgan._rules.functions.verdicts import verdict_on
from curvgan._torch.private.custom_functions import function_of
from curvgan._torch.private.engine import node_output_forms
from curvgan._torch.private.trees import tensors_in


def guessed_verdict(node: Any) -> FunctionVerdict:
    """Any call that the Function accepts will do for its trial, so one is put together from what the node holds."""
    function = function_of(node)
    held = tensors_in((node.saved_tensors, vars(node)))
    constants = [tensor for tensor in held if not tensor.requires_grad]
    arguments = _arguments(node, function, held, constants)
    if arguments is not None and (verdict := verdict_on(function, arguments, {})).is_judged:
        return verdict
    # The node may hold more constants than the call was given. Masks and signs have no derivative, but any other such
    # value should have had one.
    smooth = [tensor for tensor in constants if tensor.is_floating_point() and len(tensor.unique()) > 3]
    return FunctionVerdict(is_stale=len(smooth) > sum(source is None for source, _ in node.next_functions))


def _arguments(node: Any, function: type[Function], held: list[Tensor], constants: list[Tensor]) -> list[object] | None:
    takes_a_context = function.setup_context is Function.setup_context
    declared = list(inspect.signature(function.forward).parameters.values())[takes_a_context:]
    sources = [edge for edge in node.next_functions if edge[0] is not None]
    unnamed_tensors = constants[: len(node.next_functions) - len(sources)]
    attributes = vars(node)
    names = {parameter.name for parameter in declared}
    unnamed_numbers = [value for name, value in attributes.items() if name not in names and isinstance(value, Real)]
    arguments: list[object] = []
    for position, is_differentiable in enumerate(node.needs_input_grad):
        parameter = declared[min(position, len(declared) - 1)]
        if is_differentiable:
            arguments.append(_value_of(sources.pop(0), held))
        elif parameter.name in attributes:
            arguments.append(attributes[parameter.name])
        elif unnamed_tensors or unnamed_numbers:
            arguments.append((unnamed_tensors or unnamed_numbers).pop(0))
        elif parameter.default is not parameter.empty:
            arguments.append(parameter.default)
        else:
            return None
    return arguments


def _value_of(edge: tuple[Node, int], held: list[Tensor]) -> Tensor:
    """Return the argument itself if the node holds it.

    Otherwise return numbers from 0.1 to 0.9, where most functions are defined.
    """
    for tensor in held:
        if tensor.requires_grad and get_gradient_edge(tensor)[:2] == edge:
            return tensor
    source, number = edge
    form = node_output_forms(source)[number]
    values = torch.rand(form.shape, generator=torch.Generator().manual_seed(0), device="cpu") * 0.8 + 0.1
    return values.to(form.device, form.dtype).requires_grad_()
