"""From a graph to instructions: what is fused, what is stored, and what is left to PyTorch."""

import math
from collections.abc import Mapping, Sequence
from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx

from curvgan._compiler.codegen.cpp.builder import Builder, Declined, natural_form
from curvgan._compiler.codegen.cpp.instructions import OperatorCall, Origin, arguments_in
from curvgan._compiler.codegen.cpp.operators import FUSING, RULES
from curvgan._compiler.codegen.cpp.recomputing import with_formulas, worth_recomputing
from curvgan._compiler.codegen.cpp.values import (
    C_TYPES,
    COMPUTED_TYPES,
    Buffer,
    Form,
    Formula,
    Value,
    View,
    is_costly,
    terms_of,
    viewed,
    views_in,
)
from curvgan._compiler.ir.aliasing import owner_of, shares_memory
from curvgan._compiler.ir.graph import without_repeats
from curvgan._compiler.ir.phases import Phase, earliest_phases
from curvgan._compiler.ir.sources import source_of
from curvgan._compiler.ir.timing import Source
from curvgan._core.text import shape
from curvgan._torch.private.operators import arguments_of, family
from curvgan._torch.private.trees import tree_leaves

_MOST_TERMS = 64  # A formula with more terms than this is stored.
_RESHAPING = "aten::view", "aten::_unsafe_view", "aten::reshape"
# These views depend on their argument's shape alone, so they can be applied to each of a formula's operands.
_VIEWS = (
    *("t", "transpose", "permute", "squeeze", "unsqueeze", "slice", "select", "diagonal", "unfold"),
    *("alias", "detach", "split", "split_with_sizes", "unbind", "unsafe_split", "unsafe_split_with_sizes"),
)


def is_supported(graph: fx.Graph) -> bool:
    """Whether all tensors are on the host, of known types and shapes, and every view's memory can be found."""
    for node in (node for node in graph.nodes if node.op != "output"):
        for value in tree_leaves(node.meta.get("val")):
            if value is not None and not (isinstance(value, Tensor) and _is_plain(value)):
                return False
        if node.op in ("placeholder", "get_attr") or node.target is getitem:
            continue
        if not hasattr(node.target, "tags") or (_reads_raw_memory(node) and not _has_known_memory(node)):
            return False
    return True


def _is_plain(tensor: Tensor) -> bool:
    is_known = all(type(size) is int for size in tensor.shape)
    return tensor.is_cpu and tensor.layout == torch.strided and tensor.dtype in C_TYPES and is_known


def _name(node: Any) -> str:
    return node.target.name() if hasattr(node.target, "tags") else ""


def _is_view(node: fx.Node) -> bool:
    return _name(node) in (*_RESHAPING, "aten::expand") or (bool(_name(node)) and family(node.target) in _VIEWS)


def _reads_raw_memory(node: fx.Node) -> bool:
    """Whether the node's meaning depends on how its operand lies in memory, as that of ``as_strided`` does."""
    return (shares_memory(node) and not _is_view(node)) or "as_strided" in _name(node)


def _has_known_memory(node: Any) -> bool:
    """Whether the memory that a node reads raw can be laid out as it was in the trace."""
    if shares_memory(node):
        owner = owner_of(node)
        return isinstance(node.meta["val"], Tensor) and (owner.op == "placeholder" or _fills_its_memory(owner))
    return _name(node) == "aten::as_strided_scatter" and _fills_its_memory(node.args[0])


def _fills_its_memory(node: fx.Node) -> bool:
    tensor = node.meta["val"]
    return Form.of(tensor) == _form(node) and tensor.untyped_storage().nbytes() == tensor.nbytes


def _suits_a_rule(node: fx.Node) -> bool:
    tensors = [own.meta["val"] for own in (node, *node.all_input_nodes)]
    return all(own.numel() and own.dtype in COMPUTED_TYPES for own in tensors if isinstance(own, Tensor))


def _form(node: fx.Node) -> Form:
    return Form.of(node.meta["val"]).dense()


class Lowering:
    """Turns a trace into instructions.

    The ``constants`` are passed after the first phase's inputs. Each result has memory of its own.
    """

    def __init__(self, module: fx.GraphModule, phases: Sequence[Phase], repeats: bool) -> None:
        fixed: Mapping[fx.Node, Tensor] = {
            node: getattr(module, node.target) for node in module.graph.find_nodes(op="get_attr")
        }
        self.instructions = Builder()
        self.constants = list(fixed.values())
        self._values: dict[fx.Node, Any] = {}
        self._taken: set[Buffer] = set()
        self._formulas: dict[View, Formula] = {}  # These are the formulas of the values that this phase has stored.
        # These are the sources of each value that is still a formula.
        self._fused: dict[fx.Node, tuple[Source, ...]] = {}
        times = _times(module.graph, phases, repeats)
        for number, phase in enumerate(phases):
            given = {node: Form.of(t).given() for node, t in {**phase.inputs, **({} if number else fixed)}.items()}
            self._values |= given
            self._taken.update(view.buffer for view in given.values())
            for node in module.graph.nodes:
                if node.op == "call_function" and times[node] == number:
                    self._lower(node)
            self.instructions.end(list(given.values()), [self._result(node) for node in phase.results])
            self._taken.update(view.buffer for instruction in self.instructions for view in arguments_in(instruction))
            if not repeats:
                self._recompute([n for n in self._values if any(times.get(user, 0) > number for user in n.users)])

    def _lower(self, node: fx.Node) -> None:
        fused = (source for operand in node.all_input_nodes for source in self._fused.get(operand, ()))
        sources = tuple(dict.fromkeys([source_of(node), *fused]))
        operator = family(node.target) if _name(node) else self.instructions.origin.operator
        self.instructions.origin = Origin(operator, sources)
        self._values[node] = self._settled(node, self._lowered(node))
        if not isinstance(self._values[node], View):
            self._fused[node] = sources

    def _settled(self, node: fx.Node, value: Value | list[Value]) -> Value | list[Value]:
        if not (isinstance(value, Formula) and _is_worth_storing(node, value)):
            return value
        stored = self.instructions.stored(value, _form(node) if _has_a_set_layout(node) else natural_form(value))
        self._formulas[stored] = value
        return stored

    def _recompute(self, needed_later: Sequence[fx.Node]) -> None:
        values = {node: self._values[node] for node in needed_later if isinstance(self._values[node], Value)}
        chosen = worth_recomputing(self._formulas, values.values())
        self._values |= {node: with_formulas(value, chosen) for node, value in values.items()}
        self._formulas.clear()

    def _lowered(self, node: Any) -> Any:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._values.__getitem__)
        if node.target is getitem:
            return args[0][args[1]]
        if _is_view(node):
            return self._view(node, args[0], lambda tensor: node.target(tensor, *args[1:], **kwargs))
        if _reads_raw_memory(node):
            return self._raw(node, args)
        if _name(node) in RULES and _suits_a_rule(node):
            result = node.meta["val"]
            forms = (
                _form(node) if isinstance(result, Tensor) else [t is not None and Form.of(t).dense() for t in result]
            )
            try:
                return RULES[_name(node)](self.instructions, forms, *arguments_of(node.target, args, kwargs))
            except Declined as declined:
                return self._call(node, declined.title, declined.flops)
        return self._call(node)

    def _view(self, node: fx.Node, value: Value, view: Any) -> object:
        if isinstance(result := node.meta["val"], Sequence):
            return [viewed(value, lambda t, place=place: view(t)[place]) for place in range(len(result))]  # type: ignore[misc]
        if _name(node) == "aten::expand":
            return self.instructions.broadcast(value, result.shape)
        if _name(node) not in _RESHAPING:
            return viewed(value, view)
        # If this reshape must copy, and a change of layout follows, one copy does both.
        return self.instructions.reshaped(
            value, _form(next((own for own in node.users if _name(own) == "aten::clone"), node))
        )

    def _raw(self, node: Any, args: Any) -> View:
        """Lower a view with the strides of the trace, or a write into such a view."""
        if not shares_memory(node):
            whole, part, shape, strides, *offset = args
            parts: Any = [(Tensor.detach, whole), (lambda tensor: tensor.as_strided(shape, strides, *offset), part)]
            return self.instructions.assembled(_form(node.args[0]), parts)
        owner = owner_of(node)
        memory = self.instructions.stored(self._values[owner], Form.of(owner.meta["val"]))
        seen = node.meta["val"]
        if (start := memory.offset * memory.dtype.itemsize) % seen.dtype.itemsize:
            self.instructions.write(memory := memory.form.new(), self._values[owner])
            start = 0
        return View(memory.buffer, *Form.of(seen), start // seen.dtype.itemsize + seen.storage_offset())

    def _call(self, node: fx.Node, title: str = "", flops: int = 0) -> object:
        """Leave an operator to PyTorch.

        Its arguments get the strides that they had in the trace, which it may rely on.
        """
        views = {}
        for given in node.all_input_nodes:
            form = Form.of(given.meta["val"])
            views[given] = self.instructions.stored(self._values[given], form if form == form.dense() else None)
        expected = node.meta.get("val")
        is_one = not isinstance(expected, Sequence)
        wanted = {0} if is_one else {user.args[1] for user in node.users}
        results = [
            Form.of(tensor).dense().given() if place in wanted and tensor is not None else None
            for place, tensor in enumerate([expected] if is_one else expected)  # type: ignore[arg-type]
        ]
        view_of: Any = views.__getitem__
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), view_of)
        reads = list(views.values())
        title = title or f"{family(node.target)} {', '.join(shape(view.shape) for view in reads[:2])}"
        self.instructions.append(
            OperatorCall(node.target, args, kwargs, reads, results, title, flops, self.instructions.origin)
        )
        return results[0] if is_one else results

    def _result(self, node: fx.Node) -> View:
        """Store a phase's result with the very strides of the trace, since a later phase is built for them."""
        form = Form.of(node.meta["val"])
        value = self._values[node]
        is_free = isinstance(value, View) and value.is_whole and value.buffer not in self._taken
        if is_free and form.matches(value.strides):
            self._taken.add(value.buffer)
            value.buffer.form = value.buffer.form or form
            return value._replace(strides=form.strides)
        self.instructions.origin = Origin("result", self._fused.get(node, (source_of(node),)))
        result = form.given()
        distinct = without_repeats(form.strides)
        target, source = (viewed(side, lambda tensor: tensor[distinct]) for side in (result, value))
        self.instructions.write(target, source)
        return result


def _times(graph: fx.Graph, phases: Sequence[Phase], repeats: bool) -> dict[fx.Node, int]:
    """Assign each node to a phase. Work is put off until it is needed, unless it would then be done twice."""
    times = earliest_phases(graph, phases)
    if not repeats:
        returned = [set(phase.results) for phase in phases]
        for node in reversed(graph.nodes):
            uses = {times[user] for user in node.users if user.op != "output"}
            uses.update(number for number, results in enumerate(returned) if node in results)
            if node.op == "call_function" and len(uses) == 1:
                times[node] = uses.pop()
    return times


def _is_worth_storing(node: fx.Node, value: Formula) -> bool:
    """Whether to store a formula: if a user needs it stored, if several users would each pay much, or if storing frees
    memory.
    """
    if _is_view(node):
        return False
    users = _users(node)
    size = math.prod(value.shape)
    reads = sum(view.footprint for view in views_in(value))
    if any(_name(user) not in FUSING for user in users) or len(list(terms_of(value))) > _MOST_TERMS:
        return True
    if len(users) > 1:
        return reads > 1.5 * size or is_costly(value)
    return reads >= 2 * size and _is_an_early_sum(node, users)


def _is_an_early_sum(node: fx.Node, users: Sequence[fx.Node]) -> bool:
    """Whether this sum is all that keeps its terms' memory alive, and would do so while a kernel runs."""
    if _name(node) != "aten::add.Tensor" or any(len(term.users) > 1 for term in node.all_input_nodes):
        return False
    while (node := node.next) not in users and node.op != "output":
        if _name(node) and _name(node) not in FUSING and not _is_view(node):
            return True
    return False


def _has_a_set_layout(node: fx.Node) -> bool:
    """Whether the value needs the strides of the trace. Otherwise it is stored in the layout of its operands."""
    return _name(node) == "aten::clone" or any(_name(user) not in RULES for user in _users(node))


def _users(node: fx.Node) -> list[fx.Node]:
    """Return the nodes that read this node's entries, through any views."""
    readers = [user for user in node.users if not _name(user).endswith("_like")]
    return [last for user in readers for last in (_users(user) if _is_view(user) else [user])]
