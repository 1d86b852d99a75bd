"""``curvgan.profile``."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from curvgan._backends import BackendChoice, resolve
from curvgan._backends.eager import layer_by_layer
from curvgan._errors import CurvganError
from curvgan._evaluation.layers import Layer
from curvgan._game.flat import Pattern
from curvgan._game.game import Game
from curvgan._game.linearization import Point
from curvgan._profiler import kernels
from curvgan._profiler.attribution import UNATTRIBUTED, Attribution, Clock, Span
from curvgan._profiler.findings import diagnose
from curvgan._profiler.machine import measure_machine
from curvgan._profiler.records import Machine, Measurement, Row
from curvgan._profiler.report import Profile
from curvgan._profiler.trace import Trace
from curvgan._settings import interruptible
from curvgan.measure import interleaved, timed

_USUAL_BLOCK = ("G", "D")


@interruptible
def profile(
    game: Game,
    *batch: Any,
    block: Sequence[str] | None = _USUAL_BLOCK,
    backend: BackendChoice | Sequence[BackendChoice] = "autograd",
    repeats: int = 3,
) -> Profile:
    """Measure one product layer by layer. Weights, buffers, ``.grad`` and the random state stay as they are.

    Args:
        block: The row and the column player, or ``None`` for the whole Jacobian. A game without players named G and D
            defaults to its first two.
        backend: One backend, or several to see side by side.
        repeats: Timed products. Medians are reported.
    """
    backends: list[Any] = list(backend) if isinstance(backend, list | tuple) else [backend]
    if not backends:
        raise CurvganError("backend= is empty. Name at least one backend.")
    for choice in backends:
        resolve(choice)
    if not isinstance(repeats, int) or repeats < 1:
        raise CurvganError(f"repeats must be a positive integer, not {repeats!r}.")
    if block is _USUAL_BLOCK and not set(block) <= set(game.players):
        block = game.players[:2]
    if block is not None and (isinstance(block, str) or len(block) != 2):
        raise CurvganError(f"block must be a pair (row, column) of players, or None for all. It is {block!r}.")
    pair = None if block is None else (game.members.require(block[0]), game.members.require(block[1]))

    layout, trace = game.members.layout(), Trace()
    machine = measure_machine(layout.device, layout.dtype)
    runs = [
        _Session(game.replace(distributed=False), batch, pair, choice).measure(repeats, machine, trace)
        for choice in backends
    ]
    return Profile(pair, machine, runs, trace)


class _Session:
    def __init__(self, game: Game, batch: Sequence[Any], block: tuple[str, str] | None, backend: BackendChoice) -> None:
        self._game, self._backend, self._loss = game, backend, partial(game.loss, *batch)
        self._block = block
        self._columns = [block[1]] if block else game.players
        self._pattern: Pattern = {block[0]: self._columns} if block else dict.fromkeys(game.players, game.players)
        self._layout = game.members.layout()
        # The time does not depend on the values, and these take nothing from the random state.
        size = self._layout.size(self._columns)
        self._vector = self._layout.parameters[0].new_full((size,), size**-0.5)

    def measure(self, repeats: int, machine: Machine, trace: Trace) -> Measurement:
        device = self._layout.device
        with self._prepared() as point:  # the warm-up
            point.require_finite_losses()
            self._product(point)
            by_layer = resolve(self._backend).name in ("autograd", "fast")
        point, setup_ms = timed(self._prepared, device)
        with point:
            total_ms = interleaved({0: partial(self._product, point)}, device, rounds=repeats, warmup=0)[0]
        run = Measurement(resolve(self._backend).name, total_ms, setup_ms, totals_only=not by_layer)
        if by_layer:
            self._attribute(run, repeats, trace)
            run.findings = diagnose(run.layers, machine, backend=run.backend, total_ms=total_ms)
        return run

    def _linearize(self, loss: Callable[[], Any]) -> Point:
        with self._game.preserved(), layer_by_layer():
            return Point(self._game, loss, self._backend)

    def _prepared(self) -> Point:
        point = self._linearize(self._loss)
        point.prepare(self._pattern)
        return point

    def _product(self, point: Point) -> Any:
        return (point.jacobian() if self._block is None else point.block(*self._block)) @ self._vector

    def _attribute(self, run: Measurement, repeats: int, trace: Trace) -> None:
        clock = Clock(self._layout.device)
        attribution = Attribution(self._game.members.module_names(), clock)
        forward: list[Span] = []
        with self._linearize(partial(attribution.forward, self._loss, forward)) as point:
            backward = attribution.backward(partial(point.prepare, self._pattern))
            product = partial(self._product, point)
            # Watching each operator costs more than watching each node, so the rows are timed apart from it.
            products = [attribution.backward(product) for _ in range(repeats)]
            launched, kept = kernels.record(product, attribution, clock, [self._vector, *self._layout.parameters])
        trace.add(run.backend, {"forward": forward, "first backward": backward, "product": products[-1]}, launched)

        forward_ms, backward_ms, *product_ms = map(_by_layer, (forward, backward, *products))
        launched_by = defaultdict(list)
        for kernel in launched:
            launched_by[kernel.layer].append(kernel)
        for layer in dict.fromkeys([*forward_ms, *backward_ms, *product_ms[0]]):
            own = launched_by[layer]
            hvp_ms = statistics.median(times[layer] for times in product_ms)
            wasted = sum(k.wasted_ms for k in own) / (sum(k.ms for k in own) or 1)
            row = Row(*layer, attribution.calls[layer], forward_ms[layer], backward_ms[layer], hvp_ms, wasted * hvp_ms)
            row.hvp_flops, row.wasted_flops = sum(k.flops for k in own), sum(k.wasted_flops for k in own)
            row.kernels, row.kept_bytes = len(own), kept[layer]
            row.convolutions = [convolution for k in own for *_, convolution in k.parts if convolution]
            run.layers.append(row)
        run.layers.sort(key=lambda row: -row.hvp_ms)
        run.instrumented_ms = sum(row.hvp_ms for row in run.layers)
        run.attributed_fraction = 1 - sum(k.ms for k in launched_by[UNATTRIBUTED]) / sum(k.ms for k in launched)


def _by_layer(spans: Sequence[Span]) -> dict[Layer, float]:
    totals: dict[Layer, float] = defaultdict(float)
    for span in spans:
        totals[span.layer] += span.ms
    return totals
