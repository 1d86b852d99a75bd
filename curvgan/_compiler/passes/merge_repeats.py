"""Lets a request read what an earlier one has computed from the same vector, where it would compute that again.

When the seed of a gradient has a history, the last backward pass asks first for the seed's derivative, and later for
all the others. Both need the same forward sweep of the vector.
"""

import torch
from torch import fx

from curvgan._compiler.ir.phases import phases_that_need
from curvgan._compiler.passes.partition import partition
from curvgan._compiler.passes.trace import TracedGraph

_ALIASES = torch.ops.aten.detach.default, torch.ops.aten.alias.default


def merge_repeats(trace: TracedGraph) -> TracedGraph:
    """Merge equal work on the same vectors. Other work is cheap to repeat, and would take memory to keep."""
    graph = trace.module.graph
    phases = partition(trace).phases
    if not any(phase.after for phase in phases):
        return trace
    needed = phases_that_need(graph, phases)
    after_vectors = {node for phase in phases[1:] for node in phase.inputs}
    firsts: dict[str, fx.Node] = {}
    equal: dict[fx.Node, fx.Node] = {}  # This maps each node to the first one that has its value.
    for node in graph.nodes:
        if node.op != "call_function":
            equal[node] = node
            continue
        work = repr((node.target, fx.node.map_arg((node.args, node.kwargs), equal.__getitem__)))
        equal[node] = equal[node.args[0]] if node.target in _ALIASES else firsts.setdefault(work, node)
        if after_vectors.isdisjoint(node.all_input_nodes):
            continue
        after_vectors.add(node)
        first = equal[node]
        if first is not node and first.op == "call_function" and needed[first]:
            maker = min(needed[first])
            if all(maker == user or maker in phases[user].after for user in needed[node]):
                node.replace_all_uses_with(first)
    graph.eliminate_dead_code()
    trace.module.recompile()
    return trace
