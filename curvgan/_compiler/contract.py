"""What a graph promises to the code around it. Everything is stated by the numbers of values, never by address."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch.autograd.graph import Node

from curvgan._compiler.graph import Call, Graph, TensorForm
from curvgan._compiler.rehearsal import Rehearsal, Storage
from curvgan._evaluation.state import storage_of
from curvgan._rules.graph import nodes_behind
from curvgan._torch_internals import node_number, version


class Write(NamedTuple):
    """A change to an input's memory."""

    number: int
    is_counted: bool  # by autograd, which does not see a write through .data or into running statistics


class History(NamedTuple):
    """How an output is differentiated.

    Attributes:
        sources: The inputs, and the leaves made in the graph, that its gradient reaches.
        feeders: The other outputs through which its gradient passes on the way.
        saved: The inputs and outputs that plain autograd would read again, and so forbids changing.
        nodes: The autograd nodes behind it that hold tensors. A backward pass frees them for every output.
    """

    sources: tuple[int, ...]
    feeders: tuple[int, ...]
    saved: tuple[int, ...]
    nodes: frozenset[int]


@dataclass(frozen=True)
class Contract:
    """
    Attributes:
        results: The values that a plan computes, in order. They end with the new values of the written inputs.
        views: The values that share another's memory, each with the user's call that makes it from there.
        leaves: The outputs on which the graph called ``requires_grad_()``.
        histories: Of the outputs and written inputs that have one, and of the values that such views are made from.
        guarded: The inputs that need no copy, since every history forbids changing them.
        dtypes: Of the values that are differentiated.
    """

    inputs: Mapping[int, TensorForm]
    outputs: tuple[int, ...]
    results: Mapping[int, TensorForm]
    writes: tuple[Write, ...]
    views: Mapping[int, Call]
    leaves: frozenset[int]
    histories: Mapping[int, History]
    guarded: frozenset[int]
    dtypes: frozenset[torch.dtype]

    @cached_property
    def groups_behind(self) -> dict[int, list[tuple[int, ...]]]:
        """For each history, its sources in groups. The same outputs reach all the sources of a group."""
        reached_by: dict[int, list[int]] = {}
        for number, history in self.histories.items():
            for source in () if number in self.views else history.sources:
                reached_by.setdefault(source, []).append(number)
        groups: dict[tuple[int, ...], list[int]] = {}
        for source, outputs in reached_by.items():
            groups.setdefault(tuple(outputs), []).append(source)
        return {n: [tuple(group) for outputs, group in groups.items() if n in outputs] for n in self.histories}

    def __str__(self) -> str:
        def listed(numbers: Iterable[int]) -> str:
            return ", ".join(f"%{number}" for number in numbers) or "none"

        lines = [f"results: {listed(self.results)}", f"writes: {listed(write.number for write in self.writes)}"]
        lines += [f"%{number} is a view of {listed(call.operands)}" for number, call in self.views.items()]
        lines += [
            f"%{number} has a gradient in {listed(own.sources)}; through {listed(own.feeders)}; "
            f"saves {listed(own.saved)}"
            for number, own in self.histories.items()
        ]
        return "\n".join(lines)


def contract_of(graph: Graph, rehearsal: Rehearsal) -> Contract:
    """Read off the rehearsal's memory and its autograd graph. The graph of a derivative writes nothing."""
    values, inputs, forms = rehearsal.values, graph.inputs, graph.forms
    views = _views_behind(graph)
    written = () if graph.borrowed else graph.written
    needed = dict.fromkeys([*graph.outputs, *(number for call in views.values() for number in call.operands)])
    results = [number for number in needed if number not in views and number not in inputs]

    visible = [*graph.outputs, *graph.borrowed, *written]
    leaves = frozenset(n for n in visible if n not in inputs and values[n].requires_grad and values[n].is_leaf)
    rewritten = [number for number in written if _has_new_history(rehearsal, number)]
    owned = [n for n in (*graph.outputs, *rewritten) if values[n].grad_fn is not None]
    feeding = [*owned, *(number for number in graph.borrowed if values[number].grad_fn is not None)]
    for number in owned:  # it grows, by whatever a view with a history is made from
        parents = views[number].operands if number in views else ()
        owned += [n for n in parents if n not in inputs and n not in owned and values[n].grad_fn is not None]

    sources = {id(rehearsal.source(number)): number for number in (*rehearsal.sources, *leaves)}
    holders = {storage_of(values[number]): number for number in results} | rehearsal.owners
    histories = {number: _history(rehearsal, number, sources, feeding, holders) for number in owned}
    return Contract(
        inputs=inputs,
        outputs=graph.outputs,
        results={number: forms[number] for number in (*results, *written)},
        writes=tuple(Write(number, version(values[number]) > rehearsal.versions[number]) for number in written),
        views=views,
        leaves=leaves,
        histories=histories,
        guarded=frozenset(inputs).intersection(*(history.saved for history in histories.values())),
        dtypes=frozenset(form.dtype for form in forms.values() if form.requires_grad),
    )


def _views_behind(graph: Graph) -> dict[int, Call]:
    """The outputs that are views, and the views that those are made from."""
    needed, views = set(graph.outputs), dict[int, Call]()
    for call in reversed(graph.calls):
        if call.is_view and not needed.isdisjoint(call.made):
            views |= {number: call for number in call.made if number in needed}
            needed.update(call.operands)
    return views


def _has_new_history(rehearsal: Rehearsal, number: int) -> bool:
    node = rehearsal.values[number].grad_fn
    return node is not None and node.name() != "_GraftBackward"


def _history(
    rehearsal: Rehearsal, number: int, sources: Mapping[int, int], feeding: list[int], holders: Mapping[Storage, int]
) -> History:
    values = rehearsal.values
    nodes = nodes_behind([values[number]])
    edges: set[tuple[Node | None, int]] = {edge for node in nodes for edge in node.next_functions}
    reached = {sources.get(id(node.variable)) for node in nodes if hasattr(node, "variable")}
    numbers = set(map(node_number, nodes))
    saved = [(node, storage) for node, storage in rehearsal.saved if node in numbers]
    return History(
        sources=tuple(sorted(source for source in reached if source is not None)),
        feeders=tuple(other for other in feeding if (values[other].grad_fn, values[other].output_nr) in edges),
        saved=tuple(sorted({holders[storage] for _, storage in saved if storage in holders})),
        nodes=frozenset(node for node, _ in saved),
    )
