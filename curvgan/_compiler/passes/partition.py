"""Sorts a trace's inputs and results into phases. Each code generator then decides when the work between them runs."""

from itertools import islice
from typing import Any

from curvgan._compiler.passes.trace import Trace
from curvgan._compiler.phases import Phase


def partition(trace: Trace) -> Trace:
    graph = trace.module.graph
    signature = trace.signature
    inputs = zip(graph.find_nodes(op="placeholder"), trace.examples, strict=True)
    returned: Any = graph.output_node().args[0]
    results = iter(returned)
    first = list(islice(results, signature.results + signature.assumes))
    phases = [Phase(dict(islice(inputs, signature.inputs)), first)]
    for answer in signature.answers.values():
        own = list(islice(results, answer.part.stop - answer.part.start))
        if answer.vectors:
            phases.append(Phase(dict(islice(inputs, answer.vectors)), own, answer.after))
        else:
            first += own
    return trace._replace(phases=phases)
