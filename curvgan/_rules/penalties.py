"""Watches the gradients that the user's code takes, since autograd can silently drop terms of a penalty."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction, once_differentiable
from torch.autograd.graph import Node
from torch.utils.weak import WeakTensorKeyDictionary

from curvgan._core.types import Args, Gradients, Kwargs, TorchFunction
from curvgan._rules.cures import matrices
from curvgan._rules.functions.judging import FunctionVerdict
from curvgan._rules.functions.verdicts import Judged, judged_on, why_stale
from curvgan._rules.graph import nodes_behind, notes_on
from curvgan._rules.marks import broken
from curvgan._torch.intercept import Handler
from curvgan._torch.private.custom_functions import function_of
from curvgan._torch.private.engine import next_node_number, node_number
from curvgan._torch.private.transforms import in_transform, is_batched
from curvgan._torch.private.trees import tensors_in

NO_GRAPH = (
    "The loss adds a penalty on a gradient that was taken without create_graph=True, so the penalty is a constant and "
    "trains nothing. Pass create_graph=True to torch.autograd.grad, or detach() the term if that is meant."
)
_ONCE = once_differentiable(id).__code__
_SUMS = frozenset({"add", "sub", "subtract", "radd", "rsub", "iadd", "isub", "stack"})


def custom_nodes(nodes: Iterable[Node | None]) -> list[Node]:
    """Return the nodes of custom Functions that are not curvgan's."""
    custom: Any = (node for node in nodes if isinstance(node, BackwardCFunction))
    return [node for node in custom if not function_of(node).__module__.startswith("curvgan.")]


def is_once_differentiable(node: Node) -> bool:
    return getattr(function_of(node).backward, "__code__", None) is _ONCE


def why_not_twice(node: Node, name: str) -> str:
    reason = (
        "is marked once_differentiable"
        if is_once_differentiable(node)
        else "has a backward that autograd cannot follow"
    )
    return (
        f"{name} {reason}, so double backward would drop its terms. Write its backward in differentiable PyTorch "
        "operations. If no gradient penalty passes through it, backend='finite-difference' may also do."
    )


def watch_backward(node: Any, name: str) -> None:
    """Make a node's gradients raise when they are differentiated, if their derivative would be wrong.

    A backward is linear in the gradient that it receives. So a result that autograd cannot trace to that gradient was
    computed outside autograd.
    """
    if notes_on(node).setdefault(__name__, token := object()) is not token:
        return
    message = why_not_twice(node, name)
    once = is_once_differentiable(node)
    alive = weakref.ref(node)
    finding = judged_on(node) or Judged(name, FunctionVerdict())
    is_stale = finding.verdict.is_stale and not once

    def before(received: Gradients) -> Gradients | None:
        if not torch.is_grad_enabled() or is_batched(*received):
            return None
        return tuple(g if g is None or g.requires_grad else g + g.new_zeros((), requires_grad=True) for g in received)

    def after(results: Gradients, received: Gradients) -> Gradients | None:
        if not torch.is_grad_enabled() or is_batched(*received) or all(g is None for g in received):
            return None

        def vetted(result: Tensor | None) -> Tensor | None:
            if result is None or (not once and not is_stale and (result.requires_grad or not result.any())):
                return result
            context: Any = alive()
            kept = () if context is None else (context.saved_tensors, vars(context))
            sources = [tensor for tensor in tensors_in((received, kept, finding.inputs)) if tensor.requires_grad]
            return broken(result, why_stale(name) if is_stale else message, sources)

        return tuple(map(vetted, results))

    node.register_prehook(before)
    node.register_hook(after)


def function_name(node: Node) -> str:
    return node.name().removesuffix("Backward")


class Penalties:
    """A handler that watches ``autograd.grad`` and passes every call on to ``inner``.

    With ``ahead``, each node is watched as soon as it is made, for gradients that are taken after the handler has gone.
    """

    def __init__(self, inner: Handler, name: Callable[[Node], str] = function_name, *, ahead: bool = False) -> None:
        self.inner = inner
        self._name = name
        self._ahead = ahead
        # The tensors that were computed from a gradient without a graph, each with that gradient's size.
        self._constants: Any = None
        self.adds_a_constant = False
        self.freed: list[Node] = []  # The outputs' nodes of each graph that such a gradient has freed.

    def __call__(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
        if func is torch.autograd.grad:
            return self._gradient(args, kwargs)
        result = self._watching_ahead(func, args, kwargs) if self._ahead else self.inner(func, args, kwargs)
        if self._constants:
            self._follow(getattr(func, "__name__", "").strip("_"), tensors_in((args, kwargs)), tensors_in(result))
        return result

    def _watching_ahead(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
        if in_transform():
            return self.inner(func, args, kwargs)
        operands = args[0] if args and type(args[0]) in (list, tuple) else args
        self._watch(operand.grad_fn for operand in operands if isinstance(operand, Tensor))
        if func not in matrices.DECOMPOSING:
            return self.inner(func, args, kwargs)
        first = next_node_number()
        result = self.inner(func, args, kwargs)
        for node in nodes_behind(tensors_in(result), lambda node: node_number(node) >= first):
            if matrices.is_tied(node):
                matrices.refuse_second_derivative(node)
        return result

    def _watch(self, nodes: Iterable[Node | None]) -> None:
        for node in custom_nodes(nodes):
            watch_backward(node, self._name(node))

    def _gradient(self, args: Args, kwargs: Kwargs) -> object:
        outputs = tensors_in(args[0])
        if in_transform():
            return self.inner(torch.autograd.grad, args, kwargs)
        if kwargs.get("create_graph"):
            nodes = nodes_behind(outputs)
            self._watch(nodes)
            for node in filter(matrices.is_tied, nodes):
                matrices.refuse_second_derivative(node)
            return self.inner(torch.autograd.grad, args, kwargs)
        gradients = self.inner(torch.autograd.grad, args, kwargs)
        self.freed += [] if kwargs.get("retain_graph") else [t.grad_fn for t in outputs if t.grad_fn is not None]
        self._constants = self._constants or WeakTensorKeyDictionary()
        self._constants.update({gradient: gradient.numel() for gradient in tensors_in(gradients)})
        return gradients

    def _follow(self, name: str, inputs: list[Tensor], results: list[Tensor]) -> None:
        """Follow a gradient without a graph through one call, to see whether it becomes a penalty.

        A penalty reduces the gradient and is added to the loss. The legitimate uses differ: an adaptive weight is
        multiplied in, and a perturbation keeps the gradient's size.
        """
        sizes = [(self._constants[t], t.numel()) for t in inputs if t in self._constants]
        for result in results if sizes and name not in ("detach", "get") and "like" not in name else ():
            if not result.requires_grad:
                self._constants[result] = max(whole for whole, _ in sizes)
            elif name in _SUMS and any(now < whole or now == 1 for whole, now in sizes):
                self.adds_a_constant = True
