"""A backward pass under ``vmap`` that creates a graph. Ports would lose their history there, so it runs eagerly."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from curvgan import _rules
from curvgan._compiler.autograd.nodes import Part
from curvgan._compiler.eager.replay import Replay, pull_back
from curvgan._compiler.ir.graph import Call, alike
from curvgan._compiler.runtime.execution import Execution
from curvgan._rules.graph import with_history_of
from curvgan._rules.routing import Routing


def batched_pullback(
    execution: Execution, parts: Sequence[Part], seeds: Mapping[int, Tensor], wrt: Sequence[int], stops: Sequence[int]
) -> list[Tensor | None]:
    """Return the gradients in ``wrt`` and ``stops``.

    ``seeds`` maps each output to its gradient, and ``parts`` are all those that the outputs build on.
    """
    graph = execution.compiled.graph
    inputs = execution.unchanged_inputs()
    replay = _ConnectedReplay({number: edge for part in parts for number, edge in part.sources.items()})
    for number, form in graph.inputs.items():
        replay.take_seed(number, alike(inputs[number]), is_source=form.requires_grad)
    replay.run(graph.calls, keep=graph.outputs)
    for step in (part.step for part in parts if part.step is not None):
        step.request.work(replay, step.vectors)
    heads, ends = ([replay.values[number] for number in numbers] for numbers in (seeds, stops))
    return pull_back(heads, list(seeds.values()), [replay.source(number) for number in wrt], ends)


class _ConnectedReplay(Replay):
    """Makes a graph's calls on copies of its inputs that have the histories of the real ones."""

    def __init__(self, real_sources: Mapping[int, Tensor]) -> None:
        super().__init__(Routing(_rules.REHEARSED, _rules.UNDER_TRANSFORMS, keep=None))
        self._real_sources = real_sources

    def take_seed(self, number: int, vector: Tensor, *, is_source: bool) -> None:
        if number in self._real_sources:
            source = with_history_of(self._real_sources[number], vector)
            self.take(number, with_history_of(source, vector), source)
        else:
            super().take_seed(number, vector, is_source=is_source)

    def record(self, call: Call, results: Sequence[Tensor | None]) -> None:
        super().record(call, results)
        for number, _ in call.switched:
            if number in self._real_sources and self.values[number].is_leaf:
                self.values[number] = with_history_of(self._real_sources[number], self.values[number])
