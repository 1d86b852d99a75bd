"""Knows at each moment, in any pass, which layer the running work belongs to.

An autograd node belongs to the layer that was current when it was made, and that layer is current again while the
node runs. So the nodes of a double backward lead back to the forward pass.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.graph import Node
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from curvgan._backends.evaluation.layers import Layer, LayerTracker
from curvgan._compiler.ir.timing import Shares, Stage, Stopwatch, Workload
from curvgan._core.types import Args, Gradients, Kwargs, Result, TorchFunction
from curvgan._rules.graph import nodes_behind, notes_on
from curvgan._torch.intercept import OnEachCall
from curvgan._torch.patches import EachBackward
from curvgan._torch.private.custom_functions import in_custom_forward
from curvgan._torch.private.engine import in_backward, next_node_number, node_number
from curvgan._torch.private.modes import in_trace
from curvgan._torch.private.trees import tensors_in
from curvgan.measure import Clock

LOSS = Layer("(loss)", "Python")
STEP = Layer("(step)", "Python")
ACCUMULATION = Layer("(gradient accumulation)", "autograd")
FLAT_VECTORS = Layer("(flat vectors)", "curvgan")
UNATTRIBUTED = Layer("(unattributed)", "unknown")
# The profiler's own time is recorded under this layer and left out of the results.
_INSTRUMENT = Layer("(instrument)", "curvgan")


class Span(NamedTuple):
    """An interval of time. ``work`` is the piece of compiled code that ran in it, if there was one."""

    layer: Layer
    stage: Stage
    start_ms: float
    ms: float
    work: Workload | None = None


class _Change(NamedTuple):
    """A moment at which the current layer or pass changed.

    ``laps`` collects the compiled code that runs until the next change.
    """

    layer: Layer | None
    stage: Stage
    stamp: object
    laps: list[Span]


class Attribution(LayerTracker):
    """Records a timeline of which layer is running, in which pass.

    Args:
        outside: The layer that Python code outside all modules is counted under.
        shares: As for ``Stopwatch``. Compiled code cannot run under a function mode, so when this is set, functions
            that are called outside the modules get no rows of their own.

    Attributes:
        stage: The pass that is running.
    """

    def __init__(
        self, names: Mapping[int, str], clock: Clock, outside: Layer = LOSS, shares: Shares | None = None
    ) -> None:
        super().__init__(names)
        self.calls: Counter[Layer] = Counter()
        self.stage = Stage.FORWARD
        self.after_node: Callable[[Node, list[Tensor], list[Tensor]], None] | None = None
        self._clock = clock
        self._outside = outside
        self._key = object()
        self._made_in_backward = object()
        self._first_node = next_node_number()
        self._changes: list[_Change] = []
        self._stopwatch = Stopwatch(self._note_lap, lambda: self.current, shares=shares)

    def owner(self, layer: Layer | None) -> Layer:
        return self._outside if layer is None else layer

    def forward(self, loss: Callable[[], Result], spans: list[Span]) -> Result:
        """Call the loss or the step, and add its timeline to ``spans``."""
        with self.tracking(lambda _: self.calls.update([self.owner(self.current)])), self._timeline(None, spans):
            return loss()

    def backward(self, work: Callable[[], Result], spans: list[Span]) -> Result:
        """Run work that differentiates the loss, and add its timeline to ``spans``."""
        with self._timeline(FLAT_VECTORS, spans):
            return work()

    @contextmanager
    def naming_optimizers(self) -> Iterator[None]:
        def enter(optimizer: Optimizer, *_: object) -> None:
            self._push(Layer(f"(optimizer) {type(optimizer).__name__}", "optimizer"))

        with register_optimizer_step_pre_hook(enter), register_optimizer_step_post_hook(lambda *_: self._pop()):
            yield

    @contextmanager
    def _timeline(self, outer: Layer | None, spans: list[Span]) -> Iterator[None]:
        self._changes.clear()
        watching = OnEachCall(self._on_call) if self._stopwatch.shares is None else self._stopwatch.running()
        with EachBackward(self._on_backward), watching, self.inside(outer):
            yield
        times = [self._clock.ms(change.stamp) for change in self._changes]
        for change, (start, end) in zip(self._changes, pairwise(times), strict=False):
            for lap in change.laps:
                spans.append(lap._replace(start_ms=start))
                start += lap.ms
            if change.layer != _INSTRUMENT:
                spans.append(Span(self.owner(change.layer), change.stage, start, max(end - start, 0)))

    def _note_change(self) -> None:
        super()._note_change()
        self._changes.append(_Change(self.current, self.stage, self._clock.stamp(), []))

    def _note_lap(self, work: Workload, ms: float) -> None:
        """A fused loop's time is divided evenly among its sources. The first of them gets its count and its FLOPs."""
        layers: Sequence[Any] = self._stopwatch.layers
        for place, (call, stage) in enumerate(work.sources):
            layer = self.current if call is None or call >= len(layers) else layers[call]
            own = work._replace(sources=()) if place else work
            self._changes[-1].laps.append(
                Span(self.owner(layer), max(stage, self.stage), 0, ms / len(work.sources), own)
            )

    def _on_call(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
        name = getattr(func, "__name__", "call").strip("_")
        has_no_row = name in ("get", "grad", "backward") or name.startswith("record_function")
        if self.current is not None or has_no_row or in_custom_forward() or in_backward():
            return func(*args, **kwargs)
        with self.inside(self._function(name)):
            return func(*args, **kwargs)

    def _on_backward(
        self, run: Callable[[], Result], outputs: Sequence[Tensor], seeds: Sequence[Tensor], _creates_graph: bool
    ) -> Result:
        if in_backward() or in_trace():  # A backward pass inside another one is counted under the node that started it.
            return run()
        with self.inside(_INSTRUMENT), ExitStack() as hooks:
            nodes = nodes_behind(tensors_in(outputs))
            # Otherwise, the first node that receives a seed would be charged with the seed's own history.
            for node in nodes_behind(tensors_in(seeds)):
                self._layer_of(node)
            for node in nodes:
                layer = self._layer_of(node)
                if node.next_functions:
                    hooks.enter_context(node.register_prehook(partial(self._enter_node, layer)))
                    hooks.enter_context(node.register_hook(partial(self._leave_node, node)))
            is_second = any(self._made_in_backward in notes_on(node) for node in nodes)
            self.stage = Stage.SECOND_BACKWARD if is_second else Stage.FIRST_BACKWARD
            hooks.callback(setattr, self, "stage", Stage.FORWARD)
            with self.inside(ACCUMULATION):
                results = run()
                self._claim(results)
                return results

    def _layer_of(self, node: Node) -> Layer:
        if notes_on(node).get(self._key) is None:
            made_here = self._first_node <= node_number(node) < next_node_number()
            maker = (self.maker(node) or self._maker_outside(node)) if made_here else UNATTRIBUTED
            notes_on(node)[self._key] = maker
        return notes_on(node)[self._key]

    def _maker_outside(self, node: Node) -> Layer:
        """Name the row of a node that was made outside all modules.

        Beside compiled code, the node's name may be one of the compiler's, which would mean nothing to the user.
        """
        return self._function(node.name()) if self._stopwatch.shares is None else self._outside

    def _enter_node(self, layer: Layer, received: Gradients) -> None:
        self._claim(received)
        self._stack[-1] = layer
        self._note_change()

    def _claim(self, gradients: Any) -> None:
        """Assign the nodes that a backward pass has just made to the current layer.

        Their numbers cannot tell the layer, since each thread numbers its nodes separately.
        """
        for node in nodes_behind(tensors_in(gradients), lambda node: self._key not in notes_on(node)):
            if self._key not in notes_on(node) and node.next_functions:
                notes_on(node).update({self._key: self.current, self._made_in_backward: True})

    def _leave_node(self, node: Node, results: Gradients, received: Gradients) -> None:
        self._claim(results)
        if self.after_node is not None:
            self.after_node(node, tensors_in(results), tensors_in(received))
        self._stack[-1] = ACCUMULATION
        self._note_change()

    def _function(self, name: str) -> Layer:
        return Layer(f"{self._outside.name} {name.removesuffix('Backward')}", "function")
