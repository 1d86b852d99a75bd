"""A backward pass that creates a graph.

Such a pullback is a graph itself: the first one's calls, and one more. It is compiled and handed to autograd like any
other, which gives derivatives of every order. The price is that it runs the forward pass again.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from curvgan import _rules
from curvgan._compiler.contract import contract_of
from curvgan._compiler.graph import Call, Graph, Modes, Ref, TensorForm, alike
from curvgan._compiler.rehearsal import Rehearsal
from curvgan._compiler.replay import Replay, pull_back, with_history_of
from curvgan._compiler.runtime.backward import Backward, Pullback
from curvgan._compiler.runtime.compiled_graph import MOST_REQUESTS, CompiledGraph
from curvgan._compiler.runtime.execution import Execution
from curvgan._compiler.runtime.outputs import deliver
from curvgan._rules.routing import Routing
from curvgan._settings import OutsideModes
from curvgan._torch_internals import is_batched


def differentiable_pullback(
    backward: Backward, pullback: Pullback, seeds: Sequence[Tensor], stand_ins: Mapping[int, Tensor]
) -> Sequence[Tensor | None]:
    assert backward.execution is not None
    parent, kept = backward.execution.compiled, backward.execution.unchanged_inputs()
    with OutsideModes():
        if is_batched(*seeds):  # under which custom Functions lose their graph
            return pullback.answer(_ConnectedReplay.of(parent.graph, kept, backward.sources), seeds)
        first_seed = max(parent.graph.forms) + 1
        given = {number: seed.contiguous() for number, seed in enumerate(seeds, first_seed)}
        inputs = {**kept, **given}
        compiled, rehearsal = _derived(parent, pullback, inputs, given)
        execution = Execution(compiled, inputs)
        if not (compiled.visit() and execution.run_plan()):
            execution.rehearse(rehearsal)
        own = Backward(execution, {**backward.sources, **given}, backward.orphans, differentiable_pullback)
        own.sources = backward.sources | own.sources
        own.borrowed, own.watches = stand_ins, dict(backward.watches)
        outputs = deliver(execution, inputs, {}, own)
        own.borrowed = {}
    return [None if number is None else outputs[number] for number in compiled.graph.calls[-1].results]


def gradients(
    heads: Sequence[Tensor], seeds: Sequence[Tensor], wrt: Sequence[Tensor], stops: Sequence[Tensor]
) -> list[Tensor | None]:
    """Each in memory of its own, since the engine may hand a seed through."""
    return [None if found is None else found.clone() for found in pull_back(heads, seeds, wrt, stops)]


def _derived(
    parent: CompiledGraph, pullback: Pullback, inputs: Mapping[int, Tensor], seeds: Mapping[int, Tensor]
) -> tuple[CompiledGraph, Rehearsal | None]:
    """With the rehearsal that it was learned from, if it is new."""
    forms = {number: TensorForm.of(seed) for number, seed in seeds.items()}
    if (key := (pullback, *forms.values())) in parent.derived:
        return parent.derived[key], None
    histories = [parent.contract.histories[head] for head in pullback.heads]
    leaves = {n for history in histories for n in history.sources if n not in parent.contract.inputs}
    borrowed = tuple(sorted({*pullback.heads, *leaves, *(n for history in histories for n in history.feeders)}))
    rehearsal = Rehearsal.of(Graph(parent.graph.calls, (), borrowed), inputs)
    for number, seed in seeds.items():
        rehearsal.stand_in(number, seed, forms[number])
    call = _pullback_call(rehearsal, pullback, forms)
    graph = Graph((*parent.graph.calls, call), tuple(call.made), borrowed)
    options = parent.options._replace(on_demand=False, product_dtype=None)
    compiled = CompiledGraph(graph, contract_of(graph, rehearsal), options, parent.ledger, parent.place)
    if len(parent.derived) < MOST_REQUESTS:
        parent.derived[key] = compiled
    return compiled, rehearsal


def _pullback_call(rehearsal: Rehearsal, pullback: Pullback, seeds: Mapping[int, TensorForm]) -> Call:
    sources = [Ref(number, is_source=True) for number in pullback.wrt]
    args = [*map(Ref, pullback.heads)], [*map(Ref, seeds)], sources, [*map(Ref, pullback.stops)]
    modes = Modes(grad=True, casts=(), default_dtype=torch.get_default_dtype())
    with modes.entered():
        found = rehearsal.invoke(gradients, args, {})
    numbers = [None if result is None else number for number, result in enumerate(found, max(seeds) + 1)]
    call = Call(
        function=gradients,
        args=args,
        kwargs={},
        modes=modes,
        operands=tuple(ref.number for refs in args for ref in refs),
        inputs=seeds,
        draws=(),
        results=tuple(numbers),
        container=list,
        made={n: TensorForm.of(result) for n, result in zip(numbers, found, strict=True) if n is not None},
        written=(),
        switched=(),
        is_view=False,
        is_heavy=True,
    )
    rehearsal.record(call, found)
    return call


class _ConnectedReplay(Replay):
    """Makes a graph's calls on copies of its inputs that have the histories of the real ones."""

    def __init__(self, real_sources: Mapping[int, Tensor]) -> None:
        super().__init__(Routing(_rules.REHEARSED, _rules.UNDER_TRANSFORMS, keep=None))
        self._real_sources = real_sources

    @classmethod
    def of(cls, graph: Graph, inputs: Mapping[int, Tensor], sources: Mapping[int, Tensor]) -> Replay:
        replay = cls(sources)
        for number in graph.inputs:
            copy = alike(inputs[number])
            if number in sources:
                source = with_history_of(sources[number], copy)
                replay.take(number, with_history_of(source, copy), source)
            else:
                replay.take(number, copy)
        replay.run(graph.calls, keep={*graph.outputs, *graph.borrowed})
        return replay

    def record(self, call: Call, results: Sequence[Tensor | None]) -> None:
        super().record(call, results)
        for number, _ in call.switched:
            if number in self._real_sources and self.values[number].is_leaf:
                self.values[number] = with_history_of(self._real_sources[number], self.values[number])
