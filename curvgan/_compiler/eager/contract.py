"""What a graph promises to the code around it. Everything is stated by the numbers of values, never by address."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch.autograd.graph import Node

from curvgan._compiler.eager.rehearsal import Rehearsal
from curvgan._compiler.ir.graph import Call, Graph, TensorForm
from curvgan._rules.cures.saturation import remembers_logits
from curvgan._rules.graph import add_leaves_behind, nodes_behind
from curvgan._torch.memory import storage_of
from curvgan._torch.private.engine import node_number
from curvgan._torch.private.tensors import version

Groups = Mapping[int, Sequence[tuple[int, ...]]]
_SMALL = 1 << 18  # An input with more entries is copied only if it is written, or if a later phase reads it.


class Write(NamedTuple):
    """A change to an input's memory."""

    number: int
    is_counted: bool  # Autograd does not count a write through .data, or one into running statistics.


class Saver(NamedTuple):
    """An autograd node that holds a tensor.

    ``part`` and ``place`` name it alike in every rehearsal, and ``sources`` is a bit mask of the sources behind it.
    """

    part: int
    place: int
    sources: int


def _as_bits(savers: Iterable[Saver]) -> dict[int, int]:
    bits: dict[int, int] = {}
    for saver in savers:
        bits[saver.part] = bits.get(saver.part, 0) | 1 << saver.place
    return bits


@dataclass(frozen=True, eq=False)
class History:
    """How an output is differentiated.

    Attributes:
        sources: The inputs, and the leaves made in the graph, that its gradient reaches.
        feeders: The other outputs through which its gradient passes on the way.
        saved: The inputs and outputs that plain autograd would read again, and so forbids changing.
        savers: The autograd nodes behind it that hold tensors. A backward pass frees them for every output.
        nodes: The savers as bit masks, with one mask for the graph and one for each extension of it.
    """

    sources: tuple[int, ...]
    feeders: tuple[int, ...]
    saved: tuple[int, ...]
    savers: tuple[Saver, ...]
    nodes: Mapping[int, int]

    def nodes_towards(self, sources: Iterable[int]) -> dict[int, int]:
        """Return those of the ``nodes`` that lie on the way to these sources."""
        wanted = sum(1 << number for number in sources)
        return _as_bits(saver for saver in self.savers if saver.sources & wanted)

    @cached_property
    def nodes_by_source(self) -> list[dict[int, int]]:
        """For each source that has any, the ``nodes`` that lie on the way to it."""
        return [nodes for source in self.sources if (nodes := self.nodes_towards([source]))]


@dataclass(frozen=True)
class Contract:
    """What a graph reads, writes and returns, and how its outputs are differentiated.

    Attributes:
        results: The values that a plan computes, in order. They end with the new values of the written inputs.
        views: The values that share another's memory, each with the user's call that makes it from there.
        leaves: The outputs on which the graph called ``requires_grad_()``.
        histories: The history of each output and written input that has one, and of what such views are made from.
        feeding: Those values with a history whose gradient the user's code can watch with a hook.
        guarded: The inputs that need no copy, since every history forbids changing them.
        weights: The inputs that are parameters or trainable leaves, and that the graph does not write into.
        probabilities: The results that come from a sigmoid.
        dtypes: The dtypes of the values that are differentiated.
    """

    inputs: Mapping[int, TensorForm]
    outputs: tuple[int, ...]
    results: Mapping[int, TensorForm]
    writes: tuple[Write, ...]
    views: Mapping[int, Call]
    leaves: frozenset[int]
    histories: Mapping[int, History]
    feeding: tuple[int, ...]
    guarded: frozenset[int]
    weights: frozenset[int]
    probabilities: tuple[int, ...]
    dtypes: frozenset[torch.dtype]

    @cached_property
    def groups(self) -> Groups:
        return groups_behind({number: own for number, own in self.histories.items() if number not in self.views})

    @cached_property
    def positions(self) -> dict[int, int]:
        """Each input's position among the inputs."""
        return {number: position for position, number in enumerate(self.inputs)}

    @cached_property
    def given_sources(self) -> list[int]:
        """The inputs that some output's gradient reaches."""
        return sorted({source for own in self.histories.values() for source in own.sources if source in self.inputs})

    @cached_property
    def computed_sources(self) -> list[int]:
        """Those of the ``given_sources`` that have a history of their own."""
        return [number for number in self.given_sources if not self.inputs[number].is_leaf]

    @cached_property
    def saved(self) -> frozenset[int]:
        return frozenset(number for history in self.histories.values() for number in history.saved)

    @cached_property
    def exposed(self) -> list[int]:
        """The inputs that are copied at each call, in case an eager run needs them again after they have changed."""
        unguarded = [
            number
            for number, form in self.inputs.items()
            if not (number in self.guarded or (form.requires_grad and form.is_leaf)) and form.shape.numel() <= _SMALL
        ]
        return list(dict.fromkeys([*(write.number for write in self.writes), *unguarded])) if self.histories else []

    @cached_property
    def saved_weights(self) -> list[list[int]]:
        """The weights that a backward pass reads again, in groups that the same outputs need."""
        groups: dict[tuple[bool, ...], list[int]] = {}
        for number in sorted(self.saved & self.weights):
            groups.setdefault(tuple(number in own.saved for own in self.histories.values()), []).append(number)
        return list(groups.values())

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


def contract_of(graph: Graph, rehearsal: Rehearsal, weights: Collection[int]) -> Contract:
    """Read a graph's contract off its rehearsal's memory and autograd graph."""
    values = rehearsal.values
    inputs = graph.inputs
    forms = graph.forms
    views = _views_behind(graph)
    written = graph.written
    needed = dict.fromkeys([*graph.outputs, *(number for call in views.values() for number in call.operands)])
    results = [number for number in needed if number not in views and number not in inputs]

    visible = [*graph.outputs, *written]
    leaves = frozenset(n for n in visible if n not in inputs and values[n].requires_grad and values[n].is_leaf)
    rewritten = [number for number in written if _has_new_history(rehearsal, number)]
    owned = [n for n in (*graph.outputs, *rewritten) if values[n].grad_fn is not None]
    feeding = tuple(owned)
    for number in owned:  # The list grows during the loop, by whatever a view with a history is made from.
        parents = views[number].operands if number in views else ()
        owned += [n for n in parents if n not in inputs and n not in owned and values[n].grad_fn is not None]

    histories = _histories(rehearsal, owned, leaves, results, feeding)
    return Contract(
        inputs=inputs,
        outputs=graph.outputs,
        results={number: forms[number] for number in (*results, *written)},
        writes=tuple(Write(number, version(values[number]) > rehearsal.versions[number]) for number in written),
        views=views,
        leaves=leaves,
        histories=histories,
        feeding=feeding,
        guarded=frozenset(inputs).intersection(*(history.saved for history in histories.values())),
        weights=frozenset(weights).difference(written),
        probabilities=tuple(number for number in results if remembers_logits(values[number])),
        dtypes=frozenset(form.dtype for form in forms.values() if form.requires_grad),
    )


def extension_of(
    contract: Contract, rehearsal: Rehearsal, results: Sequence[int]
) -> tuple[dict[int, TensorForm], dict[int, History]]:
    """Return the forms and the histories of a pullback's results, which the rehearsal has just made."""
    values = {number: rehearsal.values[number] for number in results if number in rehearsal.values}
    owned = [number for number, value in values.items() if value.requires_grad]
    histories = _histories(rehearsal, owned, contract.leaves, contract.results, contract.feeding)
    # No copy was made of the guarded inputs, and compiled code may read them for any derivative.
    guarding = {n: replace(own, saved=tuple({*own.saved, *contract.guarded})) for n, own in histories.items()}
    return {number: TensorForm.of(value) for number, value in values.items()}, guarding


def groups_behind(histories: Mapping[int, History]) -> Groups:
    """Divide each history's sources into groups, so that the same outputs reach all the sources of a group."""
    reached_by: dict[int, list[int]] = {}
    for number, history in histories.items():
        for source in history.sources:
            reached_by.setdefault(source, []).append(number)
    groups: dict[tuple[int, ...], list[int]] = {}
    for source, outputs in reached_by.items():
        groups.setdefault(tuple(outputs), []).append(source)
    return {n: [tuple(group) for outputs, group in groups.items() if n in outputs] for n in histories}


def _views_behind(graph: Graph) -> dict[int, Call]:
    """Return the outputs that are views, and the views that those are made from."""
    needed = set(graph.outputs)
    views: dict[int, Call] = {}
    for call in reversed(graph.calls):
        if call.is_view and not needed.isdisjoint(call.made):
            views |= {number: call for number in call.made if number in needed}
            needed.update(call.operands)
    return views


def _has_new_history(rehearsal: Rehearsal, number: int) -> bool:
    node = rehearsal.values[number].grad_fn
    return node is not None and node.name() != "_GraftBackward"


def _histories(
    rehearsal: Rehearsal, owned: Sequence[int], leaves: Iterable[int], results: Iterable[int], feeding: Collection[int]
) -> dict[int, History]:
    values = rehearsal.values
    sources = {id(rehearsal.source(number)): number for number in (*rehearsal.sources, *leaves)}
    holders = {storage_of(values[number]): number for number in results} | rehearsal.owners
    bits = {key: 1 << number for key, number in sources.items()}
    behind: dict[Node | None, int] = {}
    histories = {}
    for number in owned:
        head = values[number].grad_fn
        reached = 0 if head is None else add_leaves_behind(head, behind, bits)
        nodes = {node_number(node): node for node in nodes_behind([values[number]])}
        edges: set[tuple[Node | None, int]] = {edge for node in nodes.values() for edge in node.next_functions}
        saved = {
            Saver(part, place, behind[nodes[own.node]]): own.storage
            for part, in_order in rehearsal.saved.items()
            for place, own in enumerate(in_order)
            if own.node in nodes
        }
        histories[number] = History(
            sources=tuple(sorted(source for source in sources.values() if reached >> source & 1)),
            feeders=tuple(other for other in feeding if (values[other].grad_fn, values[other].output_nr) in edges),
            saved=tuple(sorted({holders[storage] for storage in saved.values() if storage in holders})),
            savers=tuple(saved),
            nodes=_as_bits(saved),
        )
    return histories
