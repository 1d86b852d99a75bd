"""Measures what the compiler costs one call, and what plain PyTorch would take for the work that it does instead."""

import math
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor

from curvgan import _rules
from curvgan._compiler.graph import Function, Graph, alike
from curvgan._compiler.passes.trace import Example
from curvgan._compiler.replay import Replay, with_history_of
from curvgan._intercept import Handler, OnEachCall, plainly
from curvgan._types import Args, Kwargs

Result = TypeVar("Result")

FORWARD = None  # This is the key of the forward pass's time, beside the keys of the requests.
_MOST_TURNS = 5
_ENOUGH_SECONDS = 0.5

clock = time.perf_counter


@dataclass
class Cost:
    """The times of one call, with the backward passes through it, in seconds.

    Attributes:
        ours: The time in the compiler and its code, without the user's Python and eager calls.
        plain: What PyTorch takes for the work of that code.
        whole: The call itself, from start to end.
        is_usual: False if it rehearsed or compiled something.
        needs_watching: Whether it did something that only the full set of rules keeps right.
        needs_cures: Whether it called a function whose derivatives PyTorch may get wrong.
    """

    ours: float = 0.0
    plain: float = 0.0
    whole: float = 0.0
    is_usual: bool = True
    needs_watching: bool = False
    needs_cures: bool = False

    def add(self, work: Callable[..., Result], /, *args: object, **kwargs: object) -> Result:
        start = clock()
        try:
            return work(*args, **kwargs)
        finally:
            self.ours += clock() - start

    def weigh(self, call: Callable[..., Result], /, *args: object) -> Result:
        start = clock()
        result = self.add(call, *args)
        self.whole = clock() - start
        return result

    def leave_out(self, work: Callable[..., Result], /, *args: object, **kwargs: object) -> Result:
        start = clock()
        try:
            return work(*args, **kwargs)
        finally:
            self.ours -= clock() - start


def plain_seconds(graph: Graph, inputs: Mapping[int, Tensor], examples: Sequence[Example]) -> dict[Hashable, float]:
    """Time the forward pass and each request in plain PyTorch, as the least of a few turns.

    The result is empty if PyTorch cannot do them.
    """
    seconds: dict[Hashable, float] = {}
    needs_cures = any(_rules.needs_a_cure(call.function, call.args) for call in graph.calls)
    for turn in range(_MOST_TURNS):
        if turn > 1 and sum(seconds.values()) * turn > _ENOUGH_SECONDS:
            break
        try:
            found = _one_turn(_PlainReplay(_rules.cures_alone() if needs_cures else None), graph, inputs, examples)
        except (RuntimeError, Warning):
            return {}
        seconds = {key: min(own, seconds.get(key, math.inf)) for key, own in found.items()}
    return seconds


def _one_turn(
    replay: "_PlainReplay", graph: Graph, inputs: Mapping[int, Tensor], examples: Sequence[Example]
) -> dict[Hashable, float]:
    for number, form in graph.inputs.items():
        source = alike(inputs[number]).requires_grad_(form.requires_grad)
        value = source if form.is_leaf else with_history_of(source, alike(source))
        replay.take(number, value, source if form.requires_grad else None)
    replay.run(graph.calls, keep=graph.outputs)
    seconds: dict[Hashable, float] = {FORWARD: replay.seconds}
    for request, vectors, _ in examples:
        start = clock()
        request.work(replay, vectors)
        seconds[request.key] = clock() - start
    return seconds


class _PlainReplay(Replay):
    """A replay that times the calls themselves, without its own work between them."""

    def __init__(self, handler: Handler | None) -> None:
        super().__init__(handler or plainly)
        self._has_cures = handler is not None
        self.seconds = 0.0

    def invoke(self, function: Function, args: Args, kwargs: Kwargs) -> object:
        args, kwargs = self.resolved((args, kwargs))
        with OnEachCall(self._handler) if self._has_cures else nullcontext():
            start = clock()
            result = function(*args, **kwargs)
            self.seconds += clock() - start
        return result
