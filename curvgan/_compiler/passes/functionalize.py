"""Replaces every change in place by a new value, and drops the terms that no result needs."""

from collections.abc import Callable, Sequence
from operator import getitem

import torch
from torch import Tensor, fx

from curvgan._compiler.passes.trace import Trace
from curvgan._compiler.sources import KeepingSources
from curvgan._evaluation.program import is_alias
from curvgan._torch_internals.compilers import make_fx
from curvgan._torch_internals.trees import tensors_in

aten = torch.ops.aten


def functionalize(trace: Trace) -> Trace:
    _loosen_views(trace.module.graph)
    module = purified(lambda *inputs: KeepingSources(trace.module).run(*inputs), trace.examples)
    if module.graph.find_nodes(op="call_function", target=aten.copy_.default):
        raise RuntimeError("The trace writes into an input that its contract does not name.")
    values = tensors_in([node.meta.get("val") for node in module.graph.nodes])
    if any(type(size) is not int for value in values for size in value.shape):
        raise RuntimeError("The trace holds a shape that depends on a tensor's values.")
    return trace._replace(module=module)


def purified(function: Callable[..., object], inputs: Sequence[Tensor]) -> fx.GraphModule:
    """Trace a function without its changes in place and its dead terms, and with each node's shape."""
    # The inputs must be distinct objects, or the tracer would take two equal ones for one.
    pure = make_fx(torch.func.functionalize(function), tracing_mode="fake")(*(tensor.detach() for tensor in inputs))
    pure.graph.eliminate_dead_code()
    pure.recompile()
    return pure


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
