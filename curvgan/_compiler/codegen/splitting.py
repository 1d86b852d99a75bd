"""Makes each phase a module of its own, for the code generator that takes one function at a time."""

from collections.abc import Mapping, Sequence, Set
from typing import Any, NamedTuple

import torch
from torch import fx

from curvgan._compiler.ir.phases import Phase, earliest_phases
from curvgan._torch.private.operators import family, is_alias
from curvgan._torch.private.trees import tensors_in

_LARGE = 4096  # A tensor with more entries than this is recomputed and not kept, if that is cheap.


class Handed(NamedTuple):
    """A value that a later phase reads: the phase that returns it, and its position there."""

    phase: int
    position: int


class SplitPhase(NamedTuple):
    """One phase as a module. It takes what is ``handed`` to it, in the phases' order, and then its own inputs."""

    module: fx.GraphModule
    handed: Sequence[Handed]


def split(whole: fx.GraphModule, phases: Sequence[Phase]) -> list[SplitPhase]:
    """Split a trace by its phases. Each returns its own results, and then the values that later ones read."""
    times = earliest_phases(whole.graph, phases)
    returned = [list(phase.results) for phase in phases]
    parts = []
    for number in reversed(range(len(phases))):
        read = sorted(_handed_over(whole, times, number, returned[number]), key=times.__getitem__)
        handed = []
        for node in read:
            handed.append(Handed(times[node], len(returned[times[node]])))
            returned[times[node]].append(node)
        redone = {node for node, time in times.items() if time < number}
        module = part(whole, [*read, *phases[number].inputs], returned[number], late=redone)
        parts.append(SplitPhase(module, handed))
    return parts[::-1]


def _handed_over(
    whole: fx.GraphModule, times: Mapping[fx.Node, int], phase: int, results: Sequence[fx.Node]
) -> list[fx.Node]:
    """Return the nodes that a phase reads from the work of earlier ones."""
    needed = set(results)
    handed = []
    for node in reversed(whole.graph.nodes):
        if node in needed:
            if times[node] == phase or _is_cheaper_to_redo(node):
                needed.update(node.all_input_nodes)
            else:
                handed.append(node)
    return handed[::-1]


def _is_cheaper_to_redo(node: fx.Node) -> bool:
    """Whether a later phase should compute this again.

    Fused into its user, elementwise work takes no more time than reading its result, and no memory.
    """
    if node.op != "call_function" or not hasattr(node.target, "tags"):
        return node.op == "get_attr"
    operator: Any = node.target
    if (is_blank := "empty" in family(operator)) or node.kwargs.get("memory_format"):
        return is_blank
    large = any(value.numel() > _LARGE for value in tensors_in(node.meta.get("val")))
    is_elementwise = torch.Tag.pointwise in operator.tags or "_like" in operator.name()
    is_stored_anyway = any(getattr(user.target, "namespace", "") == "curvgan" for user in node.users)
    return is_alias(operator) or (large and is_elementwise and not is_stored_anyway)


def part(
    whole: fx.GraphModule, inputs: Sequence[fx.Node], outputs: list[fx.Node], late: Set[fx.Node] = frozenset()
) -> fx.GraphModule:
    """Cut a part out of a trace.

    Each ``late`` node runs just before its first user, so that they do not all hold memory at once.
    """
    graph = fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in inputs}
    for node, copy in copies.items():
        copy.meta["val"] = node.meta.get("val")
    waiting: dict[fx.Node, int] = {}  # Each node is kept with its position in the whole trace.

    def copy_waiting(needed: Sequence[fx.Node]) -> None:
        due = {}
        unseen = list(needed)
        while unseen:
            if (node := unseen.pop()) in waiting:
                due[waiting.pop(node)] = node
                unseen += node.all_input_nodes
        for _, node in sorted(due.items()):
            copies[node] = graph.node_copy(node, copies.__getitem__)

    for position, node in enumerate(whole.graph.nodes):
        is_work = node not in copies and node.op not in ("placeholder", "output")
        if is_work and all(operand in copies or operand in waiting for operand in node.all_input_nodes):
            waiting[node] = position
            if node not in late:
                copy_waiting([node])
    copy_waiting(outputs)
    graph.output([copies[node] for node in outputs])
    graph.eliminate_dead_code()
    return fx.GraphModule(whole, graph)
