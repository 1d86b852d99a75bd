"""Takes the random draws out of a graph. Made in their order and with their strides, they are the eager ones."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from curvgan._evaluation.program import family

aten = torch.ops.aten
Draw = Callable[[], Tensor]


def hoist_draws(module: fx.GraphModule, position: int) -> list[Draw] | None:
    """They become inputs from ``position`` on. Gives ``None`` if one depends on a tensor's values."""
    graph, draws = module.graph, list[Draw]()
    last = list(graph.find_nodes(op="placeholder"))[position - 1] if position else None
    for node in list(graph.nodes):
        op: Any = node.target
        if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()) or "attention" in family(op):
            continue
        sources, in_place = node.all_input_nodes, op.overloadpacket.__name__.endswith("_")
        drops = op is aten.native_dropout.default
        if sources and (sources != [node.args[0]] or not (in_place or drops or family(op).endswith("_like"))):
            return None
        like = sources[0].meta["val"] if sources else None
        geometry = None if like is None else (like.shape, like.stride(), like.dtype, like.device)
        draws.append(partial(_drawn, op, geometry, node.args[len(sources) :], node.kwargs))
        with graph.inserting_after(last) if last else graph.inserting_before(next(iter(graph.nodes))):
            last = graph.placeholder(f"draw_{len(draws)}")
        with graph.inserting_before(node):
            value: Any = graph.call_function(aten.clone.default, (last,))  # the graph may go on to write into it
            if in_place:
                value = graph.call_function(aten.copy_.default, (sources[0], last))
            elif drops:
                scale = 1 / (1 - node.args[1]) if node.args[1] < 1 else 0.0
                kept = graph.call_function(aten.native_dropout_backward.default, (sources[0], last, scale))
                value = graph.call_function(_pair, (kept, value))
        node.replace_all_uses_with(value)
        graph.erase_node(node)
    return draws


def _pair(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    return first, second


def _drawn(op: Any, like: Any, args: Any, kwargs: Any) -> Tensor:
    if like is None:
        return op(*args, **kwargs)
    shape, strides, dtype, device = like
    blank = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    return op(blank.zero_(), *args, **kwargs)[1] if op is aten.native_dropout.default else op(blank, *args, **kwargs)
