"""Makes each phase a module of its own, for the code generator that takes one function at a time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from curvgan._compiler.graph import Phase
from curvgan._evaluation.program import family, is_alias
from curvgan._torch_internals import tensors_in

_LARGE = 4096  # entries


class LaterPhase(NamedTuple):
    """Its module takes the ``handed`` part of the first phase's results, and then its vectors."""

    module: fx.GraphModule
    handed: slice


def split(whole: fx.GraphModule, phases: Sequence[Phase]) -> tuple[fx.GraphModule, list[LaterPhase]]:
    """The first phase returns its own results, and then what each later one reads."""
    first, later = list(phases[0].results), []
    for inputs, results in phases[1:]:
        handed = _handed_over(whole, list(inputs), results)
        later.append(LaterPhase(part(whole, [*handed, *inputs], results), slice(len(first), len(first) + len(handed))))
        first += handed
    return part(whole, list(phases[0].inputs), first), later


def _handed_over(whole: fx.GraphModule, vectors: Sequence[fx.Node], results: Sequence[fx.Node]) -> list[fx.Node]:
    """What the work on ``vectors`` reads from the work that can be done without them."""
    repeated, needed, handed = set(vectors), set(results), []
    for node in whole.graph.nodes:
        if not repeated.isdisjoint(node.all_input_nodes):
            repeated.add(node)
    for node in reversed(whole.graph.nodes):
        if node in needed:
            if node in repeated or _is_cheaper_to_redo(node):
                needed.update(node.all_input_nodes)
            else:
                handed.append(node)
    return handed[::-1]


def _is_cheaper_to_redo(node: fx.Node) -> bool:
    """Fused into its user, elementwise work costs no more time than reading its result, and no memory."""
    if node.op != "call_function" or not hasattr(node.target, "tags"):
        return node.op == "get_attr"
    operator: Any = node.target
    if (is_blank := "empty" in family(operator)) or node.kwargs.get("memory_format"):
        return is_blank
    large = any(value.numel() > _LARGE for value in tensors_in(node.meta.get("val")))
    is_elementwise = torch.Tag.pointwise in operator.tags or "_like" in operator.name()
    is_stored_anyway = any(getattr(user.target, "namespace", "") == "curvgan" for user in node.users)
    return is_alias(operator) or (large and is_elementwise and not is_stored_anyway)


def part(whole: fx.GraphModule, inputs: Sequence[fx.Node], outputs: Any) -> fx.GraphModule:
    graph = fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in inputs}
    for node, copy in copies.items():
        copy.meta["val"] = node.meta.get("val")
    for node in whole.graph.nodes:
        is_work = node not in copies and node.op not in ("placeholder", "output")
        if is_work and all(operand in copies for operand in node.all_input_nodes):
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in outputs])
    graph.eliminate_dead_code()
    return fx.GraphModule(whole, graph)
