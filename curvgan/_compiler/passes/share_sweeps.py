"""Runs a backward sweep once where several differ only by a factor for each sample.

Take a critic that gives one logit for each sample, and that treats samples separately. For the seed ``s`` it sends back
``s * g``, where ``g`` is what it sends back for a seed of ones. A penalty and the plain loss can then share ``g``, and
their weight gradients merge. With piecewise-linear layers, a step then needs four convolutions for each layer where it
would normally take six.
"""

from collections import Counter
from collections.abc import Hashable, Iterator
from operator import getitem
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from curvgan._compiler.ir.sources import copy_source
from curvgan._compiler.passes.drop_zeros import is_zeros
from curvgan._compiler.passes.trace import TracedGraph
from curvgan._torch.private.operators import family

aten = torch.ops.aten

_HEAVY = "convolution", "mm"
# These operators are linear in their first argument. They keep its samples apart if they keep the first axis, and do
# not act along it.
_LINEAR = {
    *_HEAVY,
    *("view", "_unsafe_view", "reshape", "squeeze", "unsqueeze", "clone", "neg", "expand", "mul", "div"),
    *("leaky_relu_backward", "threshold_backward", "avg_pool2d_backward", "_adaptive_avg_pool2d_backward"),
    *("max_pool2d_with_indices_backward", "reflection_pad1d_backward", "reflection_pad2d_backward"),
    *(f"upsample_{kind}_backward" for kind in ("nearest1d", "nearest2d", "linear1d", "bilinear2d", "bicubic2d")),
    *(f"{name}_backward" for name in ("tanh", "sigmoid", "softplus", "silu", "gelu", "elu", "hardtanh", "mish")),
    "constant_pad_nd",
}
_BROADCASTING = "expand", "mul", "div", "add", "where"
_WEIGHT_ALONE = [False, True, False]


class _Multiple(NamedTuple):
    """A value that equals ``seed`` times the value with the number ``unit``.

    The factor arrives through the arguments at ``places``.
    """

    unit: int
    seed: fx.Node
    places: tuple[int, ...]


def share_sweeps(trace: TracedGraph) -> TracedGraph:
    multiples = _multiples(graph := trace.module.graph)
    uses = Counter(multiple.unit for multiple in multiples.values())
    shared = Counter(m.seed for node, m in multiples.items() if uses[m.unit] > 1 and family(node.target) in _HEAVY)
    units: dict[int, fx.Node] = {}
    factors: dict[fx.Node, tuple[fx.Node, fx.Node]] = {}
    for node, multiple in multiples.items():
        # A Hessian-vector product shares its last layer anyway, and sharing one layer gains nothing.
        if shared[multiple.seed] < 2:
            continue
        with graph.inserting_before(node):
            if multiple.unit not in units:
                args = [_unit_of(a, factors) if place in multiple.places else a for place, a in enumerate(node.args)]
                units[multiple.unit] = _call(node, node.target, *args, **node.kwargs)
            scaled = _times(units[multiple.unit], multiple.seed)
        factors[scaled] = units[multiple.unit], multiple.seed
        node.replace_all_uses_with(scaled)
    graph.eliminate_dead_code()
    _merge_weight_gradients(graph, factors)
    graph.eliminate_dead_code()
    trace.module.recompile()
    return trace


def _multiples(graph: fx.Graph) -> dict[fx.Node, _Multiple]:
    """Find the nodes that are a seed times some unit value. Units that are computed alike get the same number."""
    table: dict[Hashable, int] = {}
    numbers: dict[fx.Node, int] = {}
    found: dict[fx.Node, _Multiple] = {}

    def number(*key: Any) -> int:
        return table.setdefault(repr(fx.node.map_arg(key, lambda node: f"%{numbers[node]}")), len(table))

    for node in graph.nodes:
        if node.target in (aten.detach.default, aten.alias.default):
            numbers[node] = numbers[node.args[0]]
            continue
        is_call = node.op == "call_function"
        numbers[node] = number(node.target, node.args, node.kwargs) if is_call else number(node.name)
        if not (places := _linear_places(node, found)):
            continue
        args = list(node.args)
        seeds = set()
        for place in places:
            given = args[place]
            value = _value(args[place])
            args[place] = "unit", found[given].unit if given in found else (value.shape, value.dtype)
            seeds.add(found[given].seed if given in found else given)
        if len(seeds) == 1:
            args = sorted(args, key=repr) if places == (0, 1) else args
            found[node] = _Multiple(number(node.target, args, node.kwargs), seeds.pop(), places)
    return found


def _linear_places(node: Any, found: dict[fx.Node, _Multiple]) -> tuple[int, ...]:
    """Return the positions of the arguments whose factor for each sample carries over to the result."""
    result = _value(node)
    name = family(node.target) if hasattr(node.target, "tags") else None
    if result is None or result.dtype not in (torch.float32, torch.float64) or not result.dim() or _is_seed(result):
        return ()

    def carries(place: int) -> bool:
        value = _value(given := node.args[place])
        if value is None or not value.dim() or (value.shape[0], value.dtype) != (result.shape[0], result.dtype):
            return False
        return (given in found or _is_seed(value)) and (name not in _BROADCASTING or value.dim() == result.dim())

    if name == "add":
        return (0, 1) if not node.kwargs and carries(0) and carries(1) else ()
    if name == "where":
        return (1, 2) if carries(1) and carries(2) else ()
    if name in ("index_put", "scatter_add"):
        return (place,) if _fills_each_row(node) and carries(place := 2 if name == "index_put" else 3) else ()
    if (
        name not in _LINEAR
        or (name == "convolution" and node.args[2] is not None)
        or (name == "constant_pad_nd" and (len(node.args[1]) >= 2 * result.dim() or any(node.args[2:])))
        or "rounding_mode" in node.kwargs
    ):
        return ()
    return next(((place,) for place in ((0, 1) if name == "mul" else (0,)) if carries(place)), ())


def _fills_each_row(node: Any) -> bool:
    """Whether the node writes each sample's value into that sample's row of zeros, as for the logit of its class."""
    if not is_zeros(node.args[0]):
        return False
    if family(node.target) == "scatter_add":
        return node.args[1] % _value(node).dim() != 0
    rows, *others = node.args[1]
    counts_up = getattr(rows, "target", None) is aten.arange.default and rows.args[0] == len(_value(node))
    return counts_up and all(own is not None and _value(own).shape == _value(rows).shape for own in others)


def _value(node: object) -> Any:
    value = node.meta.get("val") if isinstance(node, fx.Node) else None
    return value if isinstance(value, Tensor) else None


def _is_seed(value: Tensor) -> bool:
    return value.numel() == value.shape[0]


def _call(like: fx.Node, target: Any, *args: Any, **keywords: Any) -> fx.Node:
    node = like.graph.call_function(target, args, keywords)
    node.meta["val"] = _value(like)
    copy_source(like, node)
    return node


def _unit_of(node: Any, factors: dict[fx.Node, tuple[fx.Node, fx.Node]]) -> fx.Node:
    if node in factors:
        return factors[node][0]
    seed = _value(node)
    return _call(node, aten.ones.default, list(seed.shape), dtype=seed.dtype, device=seed.device)


def _times(node: fx.Node, seed: fx.Node) -> fx.Node:
    column = _call(seed, aten.reshape.default, seed, [-1] + [1] * (_value(node).dim() - 1))
    return _call(node, aten.mul.Tensor, node, column)


def _merge_weight_gradients(graph: fx.Graph, factors: dict[fx.Node, tuple[fx.Node, fx.Node]]) -> None:
    """Merge weight gradients by ``W(a, s g) + W(b, t g) = W(s a + t b, g)``.

    The merged one stands where the first stood, so that ``a`` is freed as early as before.
    """
    firsts: dict[Hashable, tuple[fx.Node, int]] = {}
    calls: Any = graph.find_nodes(op="call_function", target=aten.convolution_backward.default)
    for call in calls:
        is_transposed = call.args[7]
        term = next(iter(call.users))
        small, large = (1, 0) if is_transposed else (0, 1)
        if list(call.args[-1]) != _WEIGHT_ALONE or call.args[small] not in factors or len(call.users) > 1:
            continue
        if term.target is not getitem or not (sums := list(_sums_over(term))):
            continue
        unit, seed = factors[call.args[small]]
        shapes = _value(call.args[large]).shape, _value(term).shape
        key = unit, sums[-1], shapes, repr((call.args[4:7], call.args[9]))
        if key not in firsts:
            firsts[key] = call, large
            continue
        first, place = firsts[key]
        for needed in (seed, call.args[large]):
            _hoist(needed, first, {node: position for position, node in enumerate(graph.nodes)})
        with graph.inserting_before(first):
            own: Any = first.args[place]
            own = own if first.args[1 - place] is unit else _times(own, factors[first.args[1 - place]][1])  # type: ignore[index]
            first.update_arg(place, _call(own, aten.add.Tensor, own, _times(call.args[large], seed)))
            first.update_arg(1 - place, unit)
        sums[0].replace_all_uses_with(next(other for other in sums[0].all_input_nodes if other is not term))
        graph.erase_node(sums[0])


def _sums_over(node: fx.Node) -> Iterator[fx.Node]:
    """Yield the chain of additions that are this term's only use."""
    while len(node.users) == 1:
        user = next(iter(node.users))
        if user.target is not aten.add.Tensor or user.kwargs:
            return
        if [_value(term).shape for term in user.all_input_nodes] != [_value(user).shape] * 2:
            return
        yield (node := user)


def _hoist(node: fx.Node, before: fx.Node, positions: dict[fx.Node, int]) -> None:
    late = set()
    pending = [node]
    while pending:
        if (own := pending.pop()) not in late and positions[own] > positions[before]:
            late.add(own)
            pending += own.all_input_nodes
    for own in sorted(late, key=positions.__getitem__):
        before.prepend(own)
