"""The parts of a trace that each run in one go, and which of them may do each piece of work."""

from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

from torch import Tensor, fx


class Phase(NamedTuple):
    """A part of a trace that runs in one go. The first phase runs once, and each later one may then run on its own
    inputs.

    Attributes:
        inputs: Its input nodes, each with an example tensor.
        after: The later phases that have always run before this one, and whose values it may read.
        on_host: The positions of the results that are computed on a GPU, and belong on the host.
    """

    inputs: Mapping[fx.Node, Tensor]
    results: Sequence[fx.Node]
    after: frozenset[int] = frozenset()
    on_host: Sequence[int] = ()


class Rereads(NamedTuple):
    """The positions of the first phase's inputs and results that a later phase reads."""

    inputs: Set[int]
    results: Set[int]


def phases_that_need(graph: fx.Graph, phases: Sequence[Phase]) -> dict[fx.Node, set[int]]:
    """Return, for each node, the phases whose results depend on it."""
    needed: dict[fx.Node, set[int]] = {node: set() for node in graph.nodes}
    for number, phase in enumerate(phases):
        for node in phase.results:
            needed[node].add(number)
    for node in reversed(graph.nodes):
        for operand in node.all_input_nodes:
            needed[operand] |= needed[node]
    return needed


def earliest_phases(graph: fx.Graph, phases: Sequence[Phase]) -> dict[fx.Node, int]:
    """Return, for each node, the first phase that has its operands and is sure to run before all that need it."""
    sure = [{0, number, *phase.after} for number, phase in enumerate(phases)]
    needed = phases_that_need(graph, phases)
    times = {node: number for number, phase in enumerate(phases) for node in phase.inputs}
    for node in graph.nodes:
        if node not in times and node.op != "output":
            operands = {times[operand] for operand in node.all_input_nodes}
            possible = set(range(len(phases))).intersection(*(sure[user] for user in needed[node]))
            times[node] = min(number for number in possible if operands <= sure[number])
    return times
