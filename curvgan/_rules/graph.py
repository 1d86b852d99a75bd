"""Reads autograd graphs, and attaches tensors to them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import reduce
from operator import or_
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.graph import Node


def nodes_behind(tensors: Iterable[Tensor], within: Callable[[Node], bool] | None = None) -> list[Node]:
    """Every node that these tensors depend on, once. The search stops at nodes that are not ``within``."""
    found = list(dict.fromkeys(tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None))
    seen = set(found)
    for node in found:
        for child, _ in node.next_functions:
            if child is not None and child not in seen and (within is None or within(child)):
                seen.add(child)
                found.append(child)
    return found


def reached(nodes: Iterable[Node], parameters: Sequence[Tensor]) -> set[int]:
    """The indices of the parameters whose leaves are among ``nodes``."""
    leaves = {id(node.variable) for node in nodes if hasattr(node, "variable")}
    return {index for index, parameter in enumerate(parameters) if id(parameter) in leaves}


def add_leaves_behind(node: Node, behind: dict[Node | None, int], bits: Mapping[int, int]) -> int:
    """Return a bit mask of the leaves behind a node. ``bits`` has each leaf's mask, by its id.

    The masks of all nodes on the way are added to ``behind``, and those that it holds already are used.
    """
    behind[None] = 0
    pending = [] if node in behind else [node]
    while pending:
        children = [child for child, _ in pending[-1].next_functions]
        if unknown := [child for child in children if child is not None and child not in behind]:
            pending += unknown
            continue
        own = bits.get(id(getattr(pending[-1], "variable", None)), 0)
        behind[pending.pop()] = reduce(or_, map(behind.__getitem__, children), own)
    return behind[node]


def blocking(node: Node, place: int) -> AbstractContextManager[object]:
    """Stop the gradient at one result of a node. The engine hands it out before it runs that node's hooks."""
    return node.register_prehook(lambda given: (*given[:place], None, *given[place + 1 :]))


def notes_on(node: Node) -> dict[object, Any]:
    """Return the dict in which anybody may keep notes on a node. PyTorch's type stubs take it for a method."""
    return cast(dict[object, Any], node.metadata)


class _Graft(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, memory: list[Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        return memory[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        return gradient, None


def with_history_of(source: Tensor, memory: Tensor) -> Tensor:
    """Return a tensor on ``memory`` whose gradient goes to ``source``.

    It is no view, so its history is not affected by later changes to the source.
    """
    with torch.enable_grad():
        return _Graft.apply(source, [memory])
