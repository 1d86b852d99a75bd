"""Drops the terms of a derivative that are zero.

Where a second derivative vanishes, as that of pooling does, PyTorch sends a tensor of zeros down the whole network.
The user's own zeros stay, since their product with NaN is NaN and their negation has a sign.
"""

from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.node import Argument

from curvgan._compiler.ir.sources import copy_source, source_of
from curvgan._compiler.ir.timing import Stage
from curvgan._compiler.passes.trace import TracedGraph
from curvgan._torch.private.operators import family

aten = torch.ops.aten

_ZEROS = "zeros", "zeros_like", "new_zeros", "_efficientzerotensor"
_MOVING = """
    view _unsafe_view reshape squeeze unsqueeze permute transpose t expand slice select alias detach clone _to_copy neg
    sum mean flip div avg_pool2d
"""
_GRADIENTS = """
    leaky_relu threshold tanh sigmoid softplus silu gelu elu slice select avg_pool2d avg_pool3d _adaptive_avg_pool2d
    max_pool2d_with_indices upsample_nearest2d upsample_bilinear2d reflection_pad1d reflection_pad2d
"""
_LINEAR_IN_FIRST = {*_MOVING.split(), *(f"{name}_backward" for name in _GRADIENTS.split())}
_BILINEAR = "mul", "mm", "bmm", "convolution"


def drop_zeros(trace: TracedGraph) -> TracedGraph:
    graph = trace.module.graph
    for node in list(graph.nodes):
        if not isinstance(value := node.meta.get("val"), Tensor):
            continue
        is_derivative = not _is_users(node)
        if is_derivative and (term := _only_term(node)) is not None:
            node.replace_all_uses_with(term)
        # The result of new_zeros only seems to depend on its operand.
        elif (is_derivative and _vanishes(node)) or _name(node) == "new_zeros":
            with graph.inserting_before(node):
                options: dict[str, Argument] = {"dtype": value.dtype, "device": value.device}
                zeros = graph.call_function(aten.zeros.default, (list(value.shape),), options)
            zeros.meta["val"] = value
            copy_source(node, zeros)
            node.replace_all_uses_with(zeros)
    graph.eliminate_dead_code()
    trace.module.recompile()
    return trace


def is_zeros(node: object) -> bool:
    """Whether this node is a derivative that is known to be zero."""
    return isinstance(node, fx.Node) and _name(node) in _ZEROS and not _is_users(node)


def _is_users(node: fx.Node) -> bool:
    source = source_of(node)
    return source.call is not None and source.stage is Stage.FORWARD


def _name(node: object) -> str:
    return family(node.target) if isinstance(node, fx.Node) and hasattr(node.target, "tags") else ""


def _only_term(node: fx.Node) -> fx.Node | None:
    """Return the other term if this node adds zeros to it, and else ``None``."""
    if node.target is not aten.add.Tensor or node.kwargs or not any(map(is_zeros, node.args)):
        return None
    other = node.args[1] if is_zeros(node.args[0]) else node.args[0]
    if not isinstance(other, fx.Node):
        return None
    term = other.meta["val"]
    total = node.meta["val"]
    return other if (term.shape, term.dtype) == (total.shape, total.dtype) else None


def _vanishes(node: Any) -> bool:
    name = _name(node)
    if node.target is getitem:
        return _name(node.args[0]) == "convolution_backward" and is_zeros(node.args[0].args[0])
    if name in _BILINEAR:
        return any(map(is_zeros, node.args[:2])) and (name != "convolution" or node.args[2] is None)
    if name == "where":
        return len(node.args) == 3 and all(map(is_zeros, node.args[1:]))
    return name in _LINEAR_IN_FIRST and is_zeros(node.args[0])
