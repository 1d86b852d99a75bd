"""Replaces every change in place by a new value, and drops the terms that no result needs."""

from operator import getitem

import torch
from torch import fx

from curvgan._compiler.ir.sources import KeepingSources
from curvgan._compiler.passes.recording import retraced
from curvgan._compiler.passes.trace import TracedGraph
from curvgan._torch.private.operators import is_alias

aten = torch.ops.aten


def functionalize(trace: TracedGraph) -> TracedGraph:
    _loosen_views(trace.module.graph)
    interpreter = KeepingSources(trace.module)
    module = retraced(torch.func.functionalize(interpreter.run), trace.examples, interpreter.mark)
    if module.graph.find_nodes(op="call_function", target=aten.copy_.default):
        raise RuntimeError("The trace writes into an input that its contract does not name.")
    return trace._replace(module=module)


def _loosen_views(graph: fx.Graph) -> None:
    """Turn views into reshapes where the memory is never written, so that a copy will do.

    Shape inference may foresee other strides than a kernel chose, and a view would then fail.
    """
    bases: dict[fx.Node, fx.Node] = {}
    written = set()
    for node in graph.nodes:
        if hasattr(node.target, "tags") and node.all_input_nodes:
            first = node.all_input_nodes[0]
            if is_alias(node.target):
                bases[node] = bases.get(first, first)
            elif node.target.overloadpacket.__name__.endswith("_"):
                written.add(bases.setdefault(node, bases.get(first, first)))
        elif node.target is getitem and node.args[0] in bases:
            bases[node] = bases[node.args[0]]
    for node, base in bases.items():
        if node.target is aten.view.default and base not in written:
            node.target = aten.reshape.default
