"""The nodes that stand for a graph in autograd.

Each output has a node of its own, a *port*, which only notes the gradient that it receives. The sources lie behind
*sinks*, one for each set of outputs that reaches them. A sink waits for all else that the engine can run, and then asks
for one pullback of all that the ports have noted. So a pass runs one sweep, and touches no source that a plain pass
would not.

Of the nodes that are ready, the engine runs the one with the highest number. Each thread counts its own nodes, so those
numbers say nothing about which came first. For the time of a pass, each sink therefore gets one of the very lowest.

A port also has an edge to each output that feeds it. It sends nothing along that edge, unless somebody is watching the
gradient there. Then its pullback stops at that output, and autograd carries the gradient on.
"""

from __future__ import annotations

import threading
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import count, filterfalse
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import Node, saved_tensors_hooks

from curvgan._compiler.eager.contract import Groups, History
from curvgan._compiler.runtime.steps import Query
from curvgan._rules.graph import with_history_of
from curvgan._torch.private.custom_functions import apply_custom_function
from curvgan._torch.private.engine import Need, backward_pass_number, engine_need_of, node_number, set_node_number
from curvgan._torch.private.tensors import requires_grad

_serials = count()
_unfinished: set[int] = set()  # These are the serials of the parts that a backward pass may still reach.


def edge_to(source: Tensor, *, is_named: bool = False) -> Tensor:
    """Return a tensor through which gradients reach a source, whatever becomes of the source later.

    A change in place may give a computed tensor a new history, so a stand-in holds its present one. A leaf serves
    itself. But where ``autograd.grad`` names it, asking the engine about it is slow, so it then gets an alias.
    """
    if not source.is_leaf:
        return with_history_of(source, _hollow(*_outline(source)))
    if not is_named:
        return source
    with torch.enable_grad():
        return source[...]


@dataclass(eq=False)
class Part:
    """The graph itself, or one extension of it, in one execution. Only its nodes and later parts keep it alive.

    Attributes:
        name: The number of its first result, or ``BASE``.
        sources: For each tensor that its gradients go to, the result of ``edge_to``.
        behind: The nodes behind each of its sinks, with the numbers of their sources.
        before: All the parts that it builds on.
        step: For an extension, the request that made it.
        serial: A part that was made later has a higher one, in whatever thread.
        freed: A bit mask of the nodes that a plain backward pass would have freed by now.
        results: An extension's results, if a later pass with equal seeds may use them too.
        is_shared: Whether a later pass has done so.
    """

    name: int
    histories: Mapping[int, History]
    sources: dict[int, Tensor]
    before: Sequence[Part] = ()
    step: Query | None = None
    serial: int = field(default_factory=_serials.__next__)
    behind: list[tuple[Sequence[int], Sequence[tuple[Node | None, int]]]] = field(default_factory=list)
    freed: int = 0
    results: Sequence[Tensor | None] | None = None
    is_shared: bool = False

    def __post_init__(self) -> None:
        _unfinished.add(self.serial)

    def finish(self) -> None:
        """Note that no backward pass will reach this part any more."""
        _unfinished.discard(self.serial)

    __del__ = finish

    def wanted(self, named: set[int]) -> set[int]:
        """Return the sources whose gradients the running pass needs. Add the leaves that it names to ``named``."""
        found = set()
        for numbers, edges in self.behind:
            for number, (node, _) in zip(numbers, edges, strict=True):
                need = engine_need_of(node)
                if need is not Need.NONE:
                    found.add(number)
                if need is Need.NAMED_LEAF:
                    named.add(number)
        return found


@lru_cache(16)
def _unfinished_at(_backward_pass: int) -> list[int]:
    """Return one list for a whole pass, since parts that end during it must not change the others' places."""
    return sorted(_unfinished)


class Arrival:
    """What autograd knows of a port while a gradient arrives at it."""

    def __init__(self, context: Any) -> None:
        self._context = context

    def stand_ins(self) -> Sequence[Tensor]:
        """Return tensors with the histories of the output and of its feeders."""
        return self._context.saved_tensors

    def put_off_sinks(self, numbers: dict[Node, int]) -> None:
        """Let the port's sinks run after all other nodes, and after the sinks of later parts, which may lead here.

        Their own numbers are added to ``numbers``.
        """
        for sink, _ in self._context.next_functions[: self._context.tokens]:
            if sink not in numbers and (part := getattr(sink, "part", None)) is not None:
                numbers[sink] = node_number(sink)
                set_node_number(sink, bisect_left(_unfinished_at(backward_pass_number()), part.serial))

    def reaches(self, feeder: int) -> bool:
        """Whether the running pass goes on to the feeder at this position, or names it."""
        node, _ = self._context.next_functions[self._context.tokens + feeder]
        return engine_need_of(node) is not Need.NONE


class Receiver(Protocol):
    lock: threading.RLock

    def receive(self, part: Part, number: int, gradient: Tensor | None, port: Arrival) -> list[Tensor | None]: ...

    def hand_out(self, part: Part, numbers: Sequence[int]) -> list[Tensor | None]: ...


class Ports:
    """Makes the ports of one part, and each sink when the first port needs it."""

    def __init__(self, receiver: Receiver, part: Part, groups: Groups) -> None:
        self._receiver = receiver
        self._part = part
        self._groups = groups
        self._tokens: dict[tuple[int, ...], list[Tensor]] = {}

    def port(self, number: int, memory: Tensor, feeders: Sequence[Tensor]) -> Tensor:
        tokens = [token for group in self._groups[number] for token in self._tokens_of(group, memory.device)]
        if not tokens:  # The output depends only on leaves that nobody holds, but it must still require a gradient.
            tokens = [torch.empty(0, device=memory.device, requires_grad=True)]
        facts = self._receiver, self._part, number, memory, len(tokens)
        with _SAVING_OUTLINES:
            return apply_custom_function(_Port, facts, *tokens, *feeders)

    def _tokens_of(self, group: tuple[int, ...], device: torch.device) -> list[Tensor]:
        if group not in self._tokens:
            self._tokens[group] = []
            for owner in (*self._part.before, self._part):
                if numbers := list(filter(owner.sources.__contains__, group)):
                    edges = list(map(owner.sources.__getitem__, numbers))
                    token = _sink((self._receiver, owner, numbers, device), edges)
                    sink: Any = token.grad_fn
                    owner.behind.append((numbers, sink.next_functions))
                    self._tokens[group].append(token)
        return self._tokens[group]


def _sink(facts: tuple[Receiver, Part, Sequence[int], torch.device], edges: Sequence[Tensor]) -> Tensor:
    """Make a sink. A leaf that has been frozen since the forward pass is still one of its sources."""
    frozen = list(filterfalse(requires_grad, edges))
    try:
        for leaf in frozen:
            leaf.requires_grad_(True)
        return apply_custom_function(_Sink, facts, *edges)
    finally:
        for leaf in frozen:
            leaf.requires_grad_(False)


def _outline(tensor: Tensor) -> tuple[torch.Size, torch.dtype, torch.device]:
    return tensor.shape, tensor.dtype, tensor.device


def _hollow(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty_strided(shape, [0] * len(shape), dtype=dtype, device=device)


# A pass that creates a graph needs only the places of a port's tensors in autograd's graph. So their shapes are saved,
# and neither their values nor their versions.
_SAVING_OUTLINES = saved_tensors_hooks(_outline, lambda outline: _hollow(*outline))


class _Sink(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, facts: tuple[Receiver, Part, Sequence[int], torch.device], *sources: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.receiver, ctx.part, ctx.numbers, device = facts
        return torch.empty(0, device=device)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, ...]:
        with ctx.receiver.lock:
            return None, *ctx.receiver.hand_out(ctx.part, ctx.numbers)


class _Port(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, facts: tuple[Receiver, Part, int, Tensor, int], *edges: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.receiver, ctx.part, ctx.number, memory, ctx.tokens = facts
        ctx.save_for_backward(output := memory.detach(), *edges[ctx.tokens :])
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        nothing = (None,) * (1 + ctx.tokens)
        with ctx.receiver.lock:
            return *nothing, *ctx.receiver.receive(ctx.part, ctx.number, gradient, Arrival(ctx))
