"""The profile of one of a game's Hessian-vector products."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial

from torch import Tensor

from curvgan._backends import BackendChoice, resolve, with_timed_kernels
from curvgan._backends.eager import layer_by_layer
from curvgan._backends.evaluation.layers import Layer
from curvgan._compiler.ir.timing import Shares, Stage
from curvgan._core.errors import CurvganError
from curvgan._game.flat import Pattern
from curvgan._game.game import Game
from curvgan._game.point import Point
from curvgan._tools.profiler import kernels
from curvgan._tools.profiler.attribution import Attribution, Span
from curvgan._tools.profiler.findings import PRODUCT, diagnose
from curvgan._tools.profiler.machine import Yardstick
from curvgan._tools.profiler.records import Machine, Measurement
from curvgan._tools.profiler.report import ProductProfile
from curvgan._tools.profiler.rounds import Budget
from curvgan._tools.profiler.rows import DIVIDED, fill_rows
from curvgan._tools.profiler.timeline import Timeline
from curvgan._tools.profiler.warming import warm_up
from curvgan.measure import Clock, timed

USUAL_BLOCK = ("G", "D")


def profile_product(
    game: Game, batch: Sequence[object], block: Sequence[str] | None, backends: Sequence[BackendChoice], budget: Budget
) -> ProductProfile:
    for choice in backends:
        resolve(choice)
    if block is USUAL_BLOCK and not set(block) <= set(game.players):
        block = game.players[:2]
    if block is not None and (isinstance(block, str) or len(block) != 2):
        raise CurvganError(f"block must be a pair (row, column) of players, or None for all. It is {block!r}.")
    pair = None if block is None else (game.members.require(block[0]), game.members.require(block[1]))

    layout = game.members.layout()
    yardstick = Yardstick(layout.device, layout.dtype)
    trace = Timeline()
    with ExitStack() as points:
        sessions = [
            _ProductSession(game.replace(distributed=False), batch, pair, choice, points) for choice in backends
        ]
        runs = [session.run for session in sessions]
        budget.spend([yardstick.take_turn, *(own.take_turn for own in sessions)], [run.rounds_ms for run in runs])
        machine = yardstick.machine()
        for session in sessions:
            session.finish(machine, trace)
    return ProductProfile(pair, machine, runs, trace)


class _ProductSession:
    """One backend's point, which stays open while the backends take turns."""

    def __init__(
        self,
        game: Game,
        batch: Sequence[object],
        block: tuple[str, str] | None,
        backend: BackendChoice,
        points: ExitStack,
    ) -> None:
        self._game = game
        self._backend = with_timed_kernels(backend)  # These are the kernels that Game.linearize would use.
        self._loss = partial(game.loss, *batch)
        self._block = block
        self._columns = [block[1]] if block else game.players
        self._pattern: Pattern = {block[0]: self._columns} if block else dict.fromkeys(game.players, game.players)
        self._layout = game.members.layout()
        # The time does not depend on the vector's values, and a constant vector leaves the random state alone.
        size = self._layout.size(self._columns)
        self._vector = self._layout.parameters[0].new_full((size,), size**-0.5)
        name = self._backend.name
        self.run = Measurement(name, totals_only=name not in ("autograd", "fast", "compiled"))
        self._shares: Shares | None = {} if name == "compiled" else None
        self._clock = Clock(self._layout.device)
        self._attribution = Attribution(game.members.module_names(), self._clock, shares=self._shares)
        self._forward: list[Span] = []
        self._backward: list[Span] = []
        self._timelines: list[list[Span]] = []
        self._recordings: list[list[kernels.TimedOperator]] = []
        self._kept = Counter[Layer]()
        self._point = points.enter_context(self._warmed())

    def _warmed(self) -> Point:
        self._once()
        if self._shares is not None:
            warm_up(self._once, self._shares)
        point, self.run.setup_ms = timed(self._prepared, self._layout.device)
        if self.run.totals_only:
            self._product(point)  # A replaying backend prepares some of its work at its first product.
            return point
        point.close()
        attribution = self._attribution
        if self._shares is None:
            point = self._linearize(partial(attribution.forward, self._loss, self._forward))
        else:  # Compiled code runs only after the loss function has returned.
            with self._game.preserved():
                point = attribution.forward(partial(Point, self._game, self._loss, self._backend), self._forward)
        attribution.backward(partial(point.prepare, self._pattern), self._backward)
        return point

    def take_turn(self) -> None:
        plain = partial(self._product, self._point)
        self.run.add_round(timed(plain, self._layout.device)[1])
        if self.run.totals_only:
            return
        product = partial(self._attribution.backward, plain)
        self._timelines.append([])
        product(self._timelines[-1])
        # Watching each operator costs more than watching each node, so the rows are timed apart from it.
        if self._shares is None and len(self._recordings) < kernels.RECORDINGS:
            given = [self._vector, *self._layout.parameters]
            work = partial(product, [])
            launched, self._kept = kernels.record(work, self._attribution, self._clock, given, is_step=False)
            self._recordings.append(launched)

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

    def finish(self, machine: Machine, trace: Timeline) -> None:
        run = self.run
        if run.totals_only:
            return
        passes = {"forward": self._forward, "first backward": self._backward, "product": self._timelines[-1]}
        launched = kernels.fastest(self._recordings)
        trace.add(run.backend, passes, launched)

        for kernel in launched:
            kernel.stage = Stage.SECOND_BACKWARD
        # The gradient inside a penalty counts as part of the forward pass. Compiled code also prepares the products
        # during that pass.
        setup = [
            own._replace(stage=min(own.stage, Stage.FIRST_BACKWARD) if own.work else Stage.FORWARD)
            for own in self._forward
        ]
        setup += _in_stage(self._backward, Stage.FIRST_BACKWARD)
        timelines = [_in_stage(spans, Stage.SECOND_BACKWARD) for spans in self._timelines]
        fill_rows(run, PRODUCT, timelines, launched, self._attribution.calls, setup=setup, kept=self._kept)
        run.findings = diagnose(run.layers, machine, backend=run.backend, total_ms=run.high_ms)
        run.notes += [DIVIDED] if self._shares else []


def _in_stage(spans: Iterable[Span], stage: Stage) -> list[Span]:
    return [span._replace(stage=stage) for span in spans]
