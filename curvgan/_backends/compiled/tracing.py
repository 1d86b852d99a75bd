"""Turns a backward pass into a pure graph, and splits that by what its parts depend on."""

from collections.abc import Callable, Sequence
from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx

from curvgan._backends.compiled.recording import window
from curvgan._errors import UnsupportedError
from curvgan._evaluation.program import family, is_alias
from curvgan._torch_internals import make_fx, tensors_in

aten = torch.ops.aten


def trace(work: Callable[..., Sequence[Tensor]], vector: Sequence[Tensor]) -> fx.GraphModule:
    with torch.autograd.set_multithreading_enabled(False):
        return make_fx(lambda *pieces: list(work(*pieces)))(*vector)


def as_function(
    traced: fx.GraphModule, known: Sequence[Tensor], vector: Sequence[Tensor], *, allow_constants: bool
) -> tuple[fx.GraphModule, list[int]]:
    """A pure function whose first arguments are the ``known`` tensors that the pass read, and their positions."""
    positions = {window(tensor): position for position, tensor in reversed(list(enumerate(known)))}
    graph, arguments = traced.graph, {}
    first = next(iter(graph.nodes))
    for node in graph.find_nodes(op="get_attr"):
        position = positions.get(window(getattr(traced, node.target)))
        if position is not None:
            if position not in arguments:
                with graph.inserting_before(first):
                    arguments[position] = graph.placeholder(f"known_{position}")
            node.replace_all_uses_with(arguments[position])
        elif not allow_constants or not all(user.target is aten.lift_fresh_copy.default for user in node.users):
            raise UnsupportedError(
                "A backward formula reads a tensor that it did not save with save_for_backward, or computes outside "
                "PyTorch, so compiled code would keep a stale value. Use backend='fast'."
            )
    for node in graph.find_nodes(op="get_attr"):
        if not node.users:
            graph.erase_node(node)
    loosen_views(graph)
    inputs = [*(known[position] for position in arguments), *vector]
    return purified(fx.GraphModule(traced, graph), inputs), list(arguments)


def loosen_views(graph: fx.Graph) -> None:
    """Shape inference may foresee other strides than a kernel chose. Where memory is never written, a copy will do."""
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


def purified(function: Callable[..., Any], inputs: Sequence[Tensor]) -> fx.GraphModule:
    """The same function without changes in place or dead terms, and with each node's shape."""
    # Distinct objects, or the tracer would take two equal inputs for one.
    pure = make_fx(torch.func.functionalize(function), tracing_mode="fake")(*(tensor.detach() for tensor in inputs))
    pure.graph.eliminate_dead_code()
    pure.recompile()
    return pure


def split(whole: fx.GraphModule, fixed_inputs: int) -> tuple[fx.GraphModule, fx.GraphModule]:
    """The part to run once for a point, and the part to run for each vector on the first one's results."""
    inputs: Any = list(whole.graph.find_nodes(op="placeholder"))
    results: Any = whole.graph.output_node().args[0]
    handed = handed_over(whole, inputs[fixed_inputs:], results)
    return part(whole, inputs[:fixed_inputs], handed), part(whole, [*handed, *inputs[fixed_inputs:]], results)


def handed_over(whole: fx.GraphModule, vector: Sequence[fx.Node], results: Sequence[fx.Node]) -> list[fx.Node]:
    """What the work on ``vector`` reads from the work that can be done without it."""
    repeated, needed, handed = set(vector), set(results), []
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


def copied(module: fx.GraphModule) -> fx.GraphModule:
    return part(module, list(module.graph.find_nodes(op="placeholder")), module.graph.output_node().args[0])


def alike(tensor: Tensor) -> Tensor:
    """A copy with the very same strides, which compiled code relies on."""
    twin = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
    distinct(twin).copy_(distinct(tensor.detach()))
    return twin


def distinct(tensor: Tensor) -> Tensor:
    """Without the repeats of an expanded tensor, which cannot be written to."""
    strides = tensor.stride()
    return tensor[tuple(slice(None) if stride else slice(1) for stride in strides)] if 0 in strides else tensor


def _is_cheaper_to_redo(node: fx.Node) -> bool:
    """Fused into its user, an elementwise step costs no more time than reading its result, and no memory."""
    if node.op != "call_function" or not hasattr(node.target, "tags"):
        return node.op == "get_attr"
    operator: Any = node.target
    if (is_blank := "empty" in family(operator)) or node.kwargs.get("memory_format"):
        return is_blank
    large = any(value.numel() > 4096 for value in tensors_in(node.meta.get("val")))
    is_elementwise = torch.Tag.pointwise in operator.tags or "_like" in operator.name()
    is_stored_anyway = any(getattr(user.target, "namespace", "") == "curvgan" for user in node.users)
    return is_alias(operator) or (large and is_elementwise and not is_stored_anyway)


def part(whole: fx.GraphModule, inputs: Sequence[fx.Node], outputs: Any) -> fx.GraphModule:
    graph = fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in inputs}
    for node, copy in copies.items():
        copy.meta["val"] = node.meta.get("val")
    for node in whole.graph.nodes:
        if (
            node not in copies
            and node.op not in ("placeholder", "output")
            and all(n in copies for n in node.all_input_nodes)
        ):
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in outputs])
    graph.eliminate_dead_code()
    return fx.GraphModule(whole, graph)
