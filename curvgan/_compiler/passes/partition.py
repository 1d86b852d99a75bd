"""Sorts a trace's inputs and results into phases. Each code generator then decides when the work between them runs."""

from itertools import islice
from typing import Any

from curvgan._compiler.ir.phases import Phase
from curvgan._compiler.passes.trace import TracedGraph


def partition(trace: TracedGraph) -> TracedGraph:
    graph = trace.module.graph
    signature = trace.signature
    inputs = zip(graph.find_nodes(op="placeholder"), trace.examples, strict=True)
    returned: Any = graph.output_node().args[0]
    places = iter(range(len(returned)))
    first = list(islice(places, signature.results + signature.assumes))
    parts = [(dict(islice(inputs, signature.inputs)), first, frozenset[int]())]
    for answer in signature.answers.values():
        own = list(islice(places, answer.part.stop - answer.part.start))
        if answer.vectors:
            parts.append((dict(islice(inputs, answer.vectors)), own, answer.after))
        else:
            first += own
    phases = [
        Phase(given, [returned[p] for p in own], after, [n for n, p in enumerate(own) if trace.on_host[p]])
        for given, own, after in parts
    ]
    return trace._replace(phases=phases)
