"""Knows at each moment, in any pass, which layer the running work belongs to.

An autograd node belongs to the layer that was current when it was made, and that layer is current again while the
node runs. So the nodes of a double backward lead back to the forward pass.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from curvgan._evaluation.layers import Layer, LayerTracker
from curvgan._intercept import OnEachCall
from curvgan._rules.graph import nodes_behind
from curvgan._torch_internals import in_backward, in_custom_forward, next_node_number, node_number, tensors_in

LOSS = Layer("(loss)", "Python")
ACCUMULATION = Layer("(gradient accumulation)", "autograd")
FLAT_VECTORS = Layer("(flat vectors)", "curvgan")
UNATTRIBUTED = Layer("(unattributed)", "unknown")


class Clock:
    """On a GPU a stamp is an event in the stream, so an interval covers the kernels launched within it."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._origin = self.stamp()

    def stamp(self) -> Any:
        if self._stream is None:
            return time.perf_counter()
        return self._stream.record_event(torch.cuda.Event(enable_timing=True))

    def ms(self, stamp: Any) -> float:
        """Milliseconds from the clock's start. Read stamps only after the work."""
        if self._stream is None:
            return (stamp - self._origin) * 1e3
        stamp.synchronize()
        return self._origin.elapsed_time(stamp)


class Span(NamedTuple):
    layer: Layer
    start_ms: float
    ms: float


class Attribution(LayerTracker):
    def __init__(self, names: Mapping[int, str], clock: Clock) -> None:
        super().__init__(names)
        self.calls: Counter[Layer] = Counter()
        self.after_node: Callable[[Node, list[Tensor], list[Tensor]], None] | None = None
        self._clock, self._key = clock, object()
        self._first_node = next_node_number()
        self._changes: list[tuple[Layer | None, Any]] = []

    def owner(self, layer: Layer | None) -> Layer:
        return LOSS if layer is None else layer

    def forward(self, loss: Callable[[], Any], spans: list[Span]) -> Any:
        """Call the loss, and add its timeline to ``spans``."""
        with self.tracking(lambda _: self.calls.update([self.owner(self.current)])), self._timeline(None, spans):
            return loss()

    def backward(self, work: Callable[[], object]) -> list[Span]:
        """The timeline of work that differentiates the loss."""
        spans: list[Span] = []
        with self._timeline(FLAT_VECTORS, spans):
            work()
        return spans

    @contextmanager
    def _timeline(self, outer: Layer | None, spans: list[Span]) -> Iterator[None]:
        self._changes.clear()
        with self.inside(outer), OnEachCall(self.on_call):
            yield
        times = [(layer, self._clock.ms(stamp)) for layer, stamp in self._changes]
        spans += [Span(self.owner(layer), start, end - start) for (layer, start), (_, end) in pairwise(times)]

    def _note_change(self) -> None:
        super()._note_change()
        self._changes.append((self.current, self._clock.stamp()))

    def on_call(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func is torch.autograd.grad:
            with ExitStack() as hooks:
                for node in nodes_behind(tensors_in(args[0])):
                    layer = self._layer_of(node)
                    if node.next_functions:
                        hooks.enter_context(node.register_prehook(partial(self._enter_node, layer)))
                        hooks.enter_context(node.register_hook(partial(self._leave_node, node)))
                with self.inside(ACCUMULATION):
                    results = func(*args, **kwargs)
                    self._claim(results)
                    return results
        name = getattr(func, "__name__", "call").strip("_")
        if self.current is not None or name == "get" or in_custom_forward() or in_backward():
            return func(*args, **kwargs)
        with self.inside(_function(name)):
            return func(*args, **kwargs)

    def _layer_of(self, node: Node) -> Layer:
        if _notes_on(node).get(self._key) is None:
            made_here = self._first_node <= node_number(node) < next_node_number()
            _notes_on(node)[self._key] = (self.maker(node) or _function(node.name())) if made_here else UNATTRIBUTED
        return _notes_on(node)[self._key]

    def _enter_node(self, layer: Layer, received: Any) -> None:
        self._claim(received)
        self._stack[-1] = layer
        self._note_change()

    def _claim(self, gradients: Any) -> None:
        """Label the nodes that a backward pass has just made. On another thread, their numbers would say nothing."""
        made: list[Any] = nodes_behind(tensors_in(gradients), lambda node: self._key not in _notes_on(node))
        for node in made:
            node.metadata.setdefault(self._key, self.current)

    def _leave_node(self, node: Node, results: Any, received: Any) -> None:
        self._claim(results)
        if self.after_node is not None:
            self.after_node(node, tensors_in(results), tensors_in(received))
        self._stack[-1] = ACCUMULATION
        self._note_change()


def _notes_on(node: Any) -> dict[Any, Any]:
    return node.metadata


def _function(name: str) -> Layer:
    return Layer(f"(loss) {name.removesuffix('Backward')}", "function")
