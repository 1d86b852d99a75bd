"""The profile of one of a game's Hessian-vector products."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from torch import Tensor

from curvgan._backends import BackendChoice, resolve
from curvgan._backends.eager import layer_by_layer
from curvgan._compiler.timing import Shares, Stage
from curvgan._errors import CurvganError
from curvgan._evaluation.layers import Layer
from curvgan._game.flat import Pattern
from curvgan._game.game import Game
from curvgan._game.point import Point
from curvgan._profiler import kernels
from curvgan._profiler.attribution import Attribution, Clock, Span
from curvgan._profiler.findings import PRODUCT, diagnose
from curvgan._profiler.machine import measure_machine
from curvgan._profiler.records import Machine, Measurement
from curvgan._profiler.report import ProductProfile
from curvgan._profiler.rows import DIVIDED, fill_rows
from curvgan._profiler.trace import Trace
from curvgan._profiler.warming import warm_up
from curvgan.measure import interleaved, timed

USUAL_BLOCK = ("G", "D")


def profile_product(
    game: Game, batch: Sequence[object], block: Sequence[str] | None, backends: Sequence[BackendChoice], repeats: int
) -> ProductProfile:
    for choice in backends:
        resolve(choice)
    if block is USUAL_BLOCK and not set(block) <= set(game.players):
        block = game.players[:2]
    if block is not None and (isinstance(block, str) or len(block) != 2):
        raise CurvganError(f"block must be a pair (row, column) of players, or None for all. It is {block!r}.")
    pair = None if block is None else (game.members.require(block[0]), game.members.require(block[1]))

    layout = game.members.layout()
    trace = Trace()
    machine = measure_machine(layout.device, layout.dtype)
    runs = [
        _Session(game.replace(distributed=False), batch, pair, choice).measure(repeats, machine, trace)
        for choice in backends
    ]
    return ProductProfile(pair, machine, runs, trace)


class _Session:
    def __init__(
        self, game: Game, batch: Sequence[object], block: tuple[str, str] | None, backend: BackendChoice
    ) -> None:
        self._game = game
        self._backend = backend
        self._loss = partial(game.loss, *batch)
        self._block = block
        self._columns = [block[1]] if block else game.players
        self._pattern: Pattern = {block[0]: self._columns} if block else dict.fromkeys(game.players, game.players)
        self._layout = game.members.layout()
        # The time does not depend on the vector's values, and a constant vector leaves the random state alone.
        size = self._layout.size(self._columns)
        self._vector = self._layout.parameters[0].new_full((size,), size**-0.5)

    def measure(self, repeats: int, machine: Machine, trace: Trace) -> Measurement:
        device = self._layout.device
        name = resolve(self._backend).name
        shares: Shares | None = {} if name == "compiled" else None
        self._once()
        if shares is not None:
            warm_up(self._once, shares)
        point, setup_ms = timed(self._prepared, device)
        with point:
            total_ms = interleaved({0: partial(self._product, point)}, device, rounds=repeats, warmup=0)[0]
        run = Measurement(name, total_ms, setup_ms, totals_only=name not in ("autograd", "fast", "compiled"))
        if not run.totals_only:
            self._attribute(run, repeats, trace, shares)
            run.findings = diagnose(run.layers, machine, backend=run.backend, total_ms=total_ms)
            run.notes += [DIVIDED] if shares else []
        return run

    def _once(self) -> None:
        with self._prepared() as point:
            point.require_finite_losses()
            self._product(point)

    def _linearize(self, loss: Callable[[], object]) -> Point:
        with self._game.preserved(), layer_by_layer():
            return Point(self._game, loss, self._backend)

    def _prepared(self) -> Point:
        point = self._linearize(self._loss)
        point.prepare(self._pattern)
        return point

    def _product(self, point: Point) -> Tensor:
        return (point.jacobian() if self._block is None else point.block(*self._block)) @ self._vector

    def _attribute(self, run: Measurement, repeats: int, trace: Trace, shares: Shares | None) -> None:
        clock = Clock(self._layout.device)
        attribution = Attribution(self._game.members.module_names(), clock, shares=shares)
        forward: list[Span] = []
        backward: list[Span] = []
        if shares is None:
            point = self._linearize(partial(attribution.forward, self._loss, forward))
        else:  # Compiled code runs only after the loss function has returned.
            with self._game.preserved():
                point = attribution.forward(partial(Point, self._game, self._loss, self._backend), forward)
        with point:
            attribution.backward(partial(point.prepare, self._pattern), backward)
            product = partial(attribution.backward, partial(self._product, point))
            products = [list[Span]() for _ in range(repeats)]
            for spans in products:
                product(spans)
            # Watching each operator costs more than watching each node, so the rows are timed apart from it.
            launched: list[kernels.TimedOperator] = []
            kept = Counter[Layer]()
            if shares is None:
                given = [self._vector, *self._layout.parameters]
                launched, kept = kernels.record(partial(product, []), attribution, clock, given, is_step=False)
        trace.add(run.backend, {"forward": forward, "first backward": backward, "product": products[-1]}, launched)

        for kernel in launched:
            kernel.stage = Stage.SECOND_BACKWARD
        # The gradient inside a penalty counts as part of the forward pass. Compiled code also prepares the products
        # during that pass.
        setup = [
            own._replace(stage=min(own.stage, Stage.FIRST_BACKWARD) if own.work else Stage.FORWARD) for own in forward
        ]
        setup += _in_stage(backward, Stage.FIRST_BACKWARD)
        timelines = [_in_stage(spans, Stage.SECOND_BACKWARD) for spans in products]
        fill_rows(run, PRODUCT, timelines, launched, attribution.calls, setup=setup, kept=kept)


def _in_stage(spans: Iterable[Span], stage: Stage) -> list[Span]:
    return [span._replace(stage=stage) for span in spans]
