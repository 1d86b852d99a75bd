"""A graph's outputs in autograd.

Each output has a node of its own, a *port*, which only notes the gradient that it receives. The sources lie behind
*sinks*, one for each set of outputs that reaches them. The first sink that the engine runs computes one pullback of
all that the ports have noted. So a pass runs one sweep, and touches no source that a plain pass would not.

A port also has an edge to each output that feeds it. It sends nothing along that edge, unless somebody is watching the
gradient there. Then its pullback stops at that output, and autograd carries the gradient on.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node, saved_tensors_hooks

from curvgan._compiler.graph import Request
from curvgan._compiler.replay import Replay, pull_back, with_history_of
from curvgan._compiler.runtime.execution import Execution
from curvgan._torch_internals import (
    after_backward_pass,
    backward_pass_number,
    engine_needs,
    hooks_of,
    keeps_graph,
    reaches_every_leaf,
)

_FREED = (
    "Trying to backward through the graph a second time. The first pass freed what the compiled function had saved. "
    "Specify retain_graph=True in that pass."
)


class Pullback(NamedTuple):
    """The gradients in ``wrt`` and then in ``stops``, from one seed for each of the ``heads``."""

    heads: tuple[int, ...]
    wrt: tuple[int, ...]
    stops: tuple[int, ...]

    def answer(self, replay: Replay, seeds: Sequence[Tensor]) -> list[Tensor | None]:
        heads, stops = ([replay.values[number] for number in numbers] for numbers in (self.heads, self.stops))
        return pull_back(heads, seeds, [replay.source(number) for number in self.wrt], stops)


# Computes a pullback with a history. It also takes stand-ins for the heads and for the outputs that feed them.
Differentiable = Callable[["Backward", Pullback, Sequence[Tensor], Mapping[int, Tensor]], Sequence[Tensor | None]]


class Watch(NamedTuple):
    """The hooks outlive their tensor."""

    tensor: weakref.ref[Tensor]
    hooks: Mapping[int, object]

    def is_watched(self) -> bool:
        """The engine does not tell which tensors ``autograd.grad`` names, so any that is still held may be one."""
        tensor = self.tensor()
        return bool(self.hooks) or (tensor is not None and (tensor.retains_grad or not reaches_every_leaf()))


@dataclass
class _Sweep:
    """The state of one backward pass."""

    seeds: dict[int, Tensor] = field(default_factory=dict)
    stand_ins: dict[int, Tensor] = field(default_factory=dict)
    gradients: dict[int, Tensor] = field(default_factory=dict)
    freed: set[int] = field(default_factory=set)


class Backward:
    """What the ports and sinks of one execution share. It holds nothing that holds them.

    Attributes:
        sources: For each, a tensor whose gradient goes where the source's must.
        orphans: The sources whose gradient nobody can read.
        borrowed: The outputs of an earlier graph that feed this one's, while its ports are being made.
        watches: Of the outputs, and of those that are borrowed.
    """

    def __init__(
        self, execution: Execution, inputs: Mapping[int, Tensor], orphans: Set[int], differentiable: Differentiable
    ) -> None:
        self.execution: Execution | None = execution
        self.contract = execution.compiled.contract
        self.orphans, self._differentiable = orphans, differentiable
        self.sources = {
            number: _lasting(inputs[number]) for number, form in self.contract.inputs.items() if form.requires_grad
        }
        self.borrowed: Mapping[int, Tensor] = {}
        self.watches: dict[int, Watch] = {}
        self.source_nodes: dict[int, Node] = {}
        self._sweeps: dict[int, _Sweep] = {}
        self._freed: set[int] = set()

    def watch(self, number: int, tensor: Tensor) -> None:
        tensor.register_hook(id).remove()  # this makes the dict that later hooks go into
        self.watches[number] = Watch(weakref.ref(tensor), hooks_of(tensor))

    def receive(self, number: int, gradient: Tensor, stand_ins: Callable[[], Sequence[Tensor]]) -> list[Tensor | None]:
        """At a port. Returns the gradient for each of its feeders."""
        history, sweep = self.contract.histories[number], self._sweep()
        if self.execution is None or not self._freed.isdisjoint(history.nodes):
            raise RuntimeError(_FREED)
        self.execution.require_unchanged(history.saved)
        if not keeps_graph():
            sweep.freed |= history.nodes
        if torch.is_grad_enabled():
            sweep.stand_ins |= zip((number, *history.feeders), stand_ins(), strict=True)
        stops = tuple(feeder for feeder in history.feeders if self.watches[feeder].is_watched())
        if not stops:
            sweep.seeds[number] = gradient
            return [None] * len(history.feeders)
        at_stops = dict(zip(stops, self._pull({number: gradient}, stops, sweep), strict=True))
        return [at_stops.get(feeder) for feeder in history.feeders]

    def hand_out(self, numbers: Sequence[int]) -> list[Tensor | None]:
        """At a sink."""
        sweep = self._sweep()
        if sweep.seeds:
            seeds, sweep.seeds = sweep.seeds, {}
            self._pull(seeds, (), sweep)
        return [sweep.gradients.pop(number, None) for number in numbers]

    def _pull(self, seeds: Mapping[int, Tensor], stops: tuple[int, ...], sweep: _Sweep) -> Sequence[Tensor | None]:
        """Adds to the gradients of the sources that this pass wants, and returns those of the stops."""
        assert self.execution is not None
        heads = tuple(sorted(seeds))
        reached = sorted({source for head in heads for source in self.contract.histories[head].sources} - self.orphans)
        pullback = Pullback(heads, tuple(n for n in reached if engine_needs(self.source_nodes[n])), stops)
        vectors = [seeds[head] if seeds[head].layout == torch.strided else seeds[head].to_dense() for head in heads]
        if not pullback.wrt and not stops:
            return []
        if torch.is_grad_enabled():
            found = self._differentiable(self, pullback, vectors, sweep.stand_ins)
        else:
            found = self.execution.derivative(Request(pullback, pullback.answer), vectors)
        for number, gradient in zip(pullback.wrt, found, strict=False):
            if gradient is not None:
                sweep.gradients[number] = sweep.gradients[number] + gradient if number in sweep.gradients else gradient
        return found[len(pullback.wrt) :]

    def _sweep(self) -> _Sweep:
        if (number := backward_pass_number()) not in self._sweeps:
            self._sweeps[number] = _Sweep()
            after_backward_pass(partial(self._end_sweep, number))
        return self._sweeps[number]

    def _end_sweep(self, number: int) -> None:
        self._freed |= self._sweeps.pop(number).freed
        if all(not self._freed.isdisjoint(history.nodes) for history in self.contract.histories.values()):
            self.execution = None


def _lasting(tensor: Tensor) -> Tensor:
    """A tensor with a history may get another through a change in place, so its present one is held by a stand-in."""
    return tensor if tensor.is_leaf else with_history_of(tensor, _hollow(tensor.shape, tensor.dtype, tensor.device))


def _hollow(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty_strided(shape, [0] * len(shape), dtype=dtype, device=device)


class Wiring:
    """Makes the ports of one execution, and each sink when the first port needs it."""

    def __init__(self, backward: Backward) -> None:
        self.backward = backward
        self._tokens: dict[tuple[int, ...], Tensor] = {}

    def port(self, number: int, memory: Tensor, feeders: Mapping[int, Tensor]) -> Tensor:
        tokens = [self._token(group) for group in self.backward.contract.groups_behind[number]]
        if not tokens:  # it depends only on leaves that nobody holds, and must still require a gradient
            tokens = [torch.empty(0, device=memory.device, requires_grad=True)]
        # A pass that creates a graph needs these tensors' places in autograd, and neither their values nor versions.
        with saved_tensors_hooks(lambda tensor: (tensor.shape, tensor.dtype, tensor.device), lambda own: _hollow(*own)):
            return _Port.apply(self.backward, number, [memory], len(tokens), *tokens, *feeders.values())

    def _token(self, group: tuple[int, ...]) -> Tensor:
        if group not in self._tokens:
            # The engine cannot be asked about a leaf, so each leaf goes in behind an alias.
            edges = [
                source[...] if source.is_leaf else source for source in map(self.backward.sources.__getitem__, group)
            ]
            self.backward.source_nodes.update((n, edge.grad_fn) for n, edge in zip(group, edges, strict=True))  # type: ignore[misc]
            self._tokens[group] = _Sink.apply(self.backward, group, *edges)
        return self._tokens[group]


class _Sink(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backward: Backward, numbers: tuple[int, ...], *sources: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.shared, ctx.numbers = backward, numbers
        return torch.empty(0, device=backward.execution.compiled.device)  # type: ignore[union-attr]

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.shared.hand_out(ctx.numbers)


class _Port(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backward: Backward, number: int, memory: list[Tensor], tokens: int, *edges: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.shared, ctx.number, ctx.tokens, ctx.feeders = backward, number, tokens, len(edges) - tokens
        ctx.save_for_backward(output := memory[0].detach(), *edges[tokens:])
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        nothing = (None,) * (4 + ctx.tokens)
        if gradient is None:
            return nothing + (None,) * ctx.feeders
        return *nothing, *ctx.shared.receive(ctx.number, gradient, lambda: ctx.saved_tensors)
