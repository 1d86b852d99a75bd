"""Compares each backend with references that use none of our rules, wherever plain PyTorch can supply them."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from curvgan import _rules
from curvgan._backends import AUTO, BackendChoice, resolve
from curvgan._backends.compiled.backend import Compiled
from curvgan._core.errors import CurvganError
from curvgan._core.types import Result
from curvgan._game.game import Game
from curvgan._game.point import Point
from curvgan._rules.marks import Kind
from curvgan._tools.check.oracles import Recorded, Rerun, Values, oracle, plain_call
from curvgan._tools.check.report import BackendCheck, BlockCheck

# The coarsest dtype in the loss chooses the tolerance.
_TOLERANCES = {torch.float64: 1e-5, torch.float32: 2e-3, torch.float16: 5e-2, torch.bfloat16: 2e-1}
_DIFFERENCES_SLACK = 10
_STEPS = 1e-5, 2e-6  # The loss is differenced at both of these steps, and their disagreement estimates the error.


class _LossSlope(NamedTuple):
    direction: Tensor
    value: float
    doubt: float
    weight: float  # This factor turns an error along the direction into an error of the whole gradient.


class Examination:
    def __init__(self, game: Game, loss: Callable[[], object], way: type[Recorded | Rerun]) -> None:
        self._game = game
        self._loss = loss
        self._way = way
        self.oracle = oracle(way, {}).name
        self._layout = game.members.layout()
        generator = torch.Generator().manual_seed(0)
        like = game.parameters()[0]
        self._probes = {
            name: [
                _unit(torch.randn(self._layout.size([name]), generator=generator, device="cpu")).to(like) for _ in "vu"
            ]
            for name in game.players
        }
        self.notes: list[str] = []
        with self._point(AUTO) as point:
            point.require_finite_losses()
            self._ours = _values(point)
            self.leaders = list(filter(point.connections.leads, game.players))
            self._tolerance = max(_TOLERANCES.get(dtype, 0.0) for dtype in point.dtypes)
            cured: dict[Kind, str] = {mark.kind: mark.text for mark in point.marks if mark.kind is not Kind.SINGULAR}
        self._plain = plain_call(game, self._loss)
        self._expected = {player: self._expectation(player, cured) for player in game.players}
        same_loss = all(self._expected[p].loss is self._plain[p].loss for p in game.players)
        same_gradient = all(self._expected[p].gradient is self._plain[p].gradient for p in game.players)
        self.blocks = self._by_oracle(self._take_products, uncured=same_loss and same_gradient and not cured)
        self._slopes = self._by_oracle(self._take_slopes, uncured=same_loss)

    @contextmanager
    def _point(self, backend: BackendChoice) -> Iterator[Point]:
        """Linearize the game with the same weights, buffers and random draws as every other time."""
        with self._game.preserved(), Point(self._game, self._loss, backend) as point:
            yield point

    def _expectation(self, player: str, cured: dict[Kind, str]) -> Values:
        """Return the loss and the gradient that a backend should give.

        They are plain PyTorch's, except where a cure rightly differs from those. There, only the finite differences of
        the loss judge the gradient.
        """
        loss, gradient = self._plain[player]
        ours = self._ours[player]
        if not loss.isfinite() or Kind.SATURATED in cured:
            cause = cured.get(Kind.SATURATED) or cured.get(Kind.ZERO_ROOT) or "an operator that PyTorch gets wrong"
            self.notes.append(
                f"A plain call loses part of the loss at {cause}, so the references use curvgan's corrected operators "
                "there."
            )
            loss = ours.loss
        assert ours.gradient is not None
        if gradient is None or not (gradient - ours.gradient).norm() <= self._tolerance * gradient.norm():
            self.notes.append(
                f"Plain PyTorch gives another gradient of {player!r}, or none, so that gradient is only checked "
                "against finite differences of the loss."
            )
            gradient = ours.gradient
        return Values(loss, gradient)

    def _by_oracle(self, take: Callable[[Point], Result], *, uncured: bool) -> Result:
        # Not every one of PyTorch's kernels can be replayed in float64, so the cures are the second choice.
        with suppress(Exception):
            if uncured:
                with self._point(oracle(self._way, _rules.UNCURED)) as point:
                    return take(point)
        backend = oracle(self._way, _rules.REPLAYED if self._way is Recorded else _rules.FAST)
        with self._point(backend) as point:
            return take(point)

    def _take_products(self, point: Point) -> list[BlockCheck]:
        pairs = list(product(point.players, point.players))
        self._references = {pair: self._product(point, *pair) for pair in pairs}
        empty = point.connections.empty_blocks
        return [BlockCheck(*pair, pair not in empty, bool(self._references[pair].isfinite().all())) for pair in pairs]

    def _take_slopes(self, point: Point) -> dict[str, list[_LossSlope]]:
        """Difference each loss along its gradient, along its gap to the plain gradient, and along a random line."""
        slopes: dict[str, list[_LossSlope]] = {}
        for player, (loss, gradient) in self._ours.items():
            assert gradient is not None
            plain = self._plain[player].gradient
            noise = self._probes[player][0]
            lines = [(gradient, 1.0), (noise, math.sqrt(len(noise)) / 3)]
            lines += [] if plain is None or self._expected[player].gradient is plain else [(plain - gradient, 1.0)]
            slopes[player] = []
            for line, weight in lines:
                if 0 < line.norm() < math.inf:
                    coarse, fine = (self._slope(point, player, _unit(line.double()), step) for step in _STEPS)
                    doubt = 2 * abs(coarse - fine) + 1e-15 * abs(float(loss)) / _STEPS[1]
                    slopes[player].append(_LossSlope(_unit(line.double()), fine, doubt, weight))
        return slopes

    def _slope(self, point: Point, player: str, direction: Tensor, step: float) -> float:
        differences: Any = point.derivatives
        scalar = 0 if point.zero_sum else point.players.index(player)
        sign = -1 if player == self._game.maximize else 1
        ahead, behind = (
            differences.loss_at(scalar, self._layout.split(h * direction, [player])) for h in (step, -step)
        )
        return sign * (ahead - behind) / (2 * step)

    def test_reproducibility(self) -> None:
        with self._point(AUTO) as point:
            again = _values(point)
        for block in self.blocks:
            pairs: Any = zip(self._ours[block.row], again[block.row], strict=True)
            gaps = [(a - b).norm() <= self._tolerance / 10 * a.norm() for a, b in pairs]
            block.reproducible = all(gaps) or not block.finite

    def try_backend(self, choice: BackendChoice) -> None:
        backend = resolve(choice)
        tolerance = min(self._tolerance * (_DIFFERENCES_SLACK if backend.name == "finite-difference" else 1), 0.3)
        if isinstance(backend.run, Compiled) and backend.run.dtype is not None:
            tolerance = max(tolerance, _TOLERANCES[backend.run.dtype])
        remaining = list(self.blocks)
        try:
            with self._point(backend) as point:
                first_order = {player: self._first_order(player, values) for player, values in _values(point).items()}
                while remaining:
                    errors = self._second_order(point, remaining[0]), first_order[remaining[0].row]
                    remaining.pop(0).backends.append(self._trial(backend.name, *errors, tolerance))
        except CurvganError as error:
            for block in remaining:
                block.backends.append(BackendCheck(backend.name, "refused", refusal=str(error)))

    def _trial(
        self, name: str, second: tuple[float, float], first: tuple[float, float], tolerance: float
    ) -> BackendCheck:
        if not all(map(math.isfinite, (*first, *second))):
            return BackendCheck(name, "not finite")
        status = "ok" if max(second) <= tolerance and max(first) <= self._tolerance else "wrong"
        return BackendCheck(name, status, *second, tolerance, None, *first)

    def _floor(self, row: str) -> float:
        """Return the least norm by which errors in this row are divided.

        A block that is zero in theory still holds the rounding errors of its neighbours.
        """
        largest = max(float(self._references[row, other].double().norm()) for other in self._game.players)
        return largest * min(10 * self._tolerance, 0.1) if math.isfinite(largest) else 0.0

    def _first_order(self, player: str, found: Values) -> tuple[float, float]:
        """Return the relative errors of the loss and of the gradient."""
        loss, gradient = self._expected[player]
        assert gradient is not None
        assert found.gradient is not None
        gaps = [float((found.gradient - gradient).double().norm())]
        for direction, value, doubt, weight in self._slopes[player]:
            gaps.append(max(abs(float(found.gradient.double() @ direction) - value) - doubt, 0.0) * weight)
        size = max(float(gradient.double().norm()), self._floor(player)) or 1.0
        return abs(float(found.loss - loss)) / (max(abs(float(loss)), self._floor(player)) or 1.0), max(gaps) / size

    def _second_order(self, point: Point, block: BlockCheck) -> tuple[float, float]:
        """Return the relative errors of the product and of its transpose."""
        row = block.row
        column = block.column
        reference = self._references[row, column].double()
        result = self._product(point, row, column).double()
        v = self._probes[column][0]
        noise = self._probes[row][1]
        # The vector leans toward the product, so that their inner product is large enough to compare.
        u = _unit(noise + _unit(result).to(noise.dtype))
        transposed = (point.block(row, column).T @ u).double()
        size = max(float(reference.norm()), self._floor(row)) or 1.0
        return float((result - reference).norm()) / size, abs(
            float(u.double() @ result - transposed @ v.double())
        ) / size

    def _product(self, point: Point, row: str, column: str) -> Tensor:
        return point.block(row, column) @ self._probes[column][0]


def _values(point: Point) -> dict[str, Values]:
    return {player: Values(point.losses[player], part) for player, part in point.split(point.field()).items()}


def _unit(vector: Tensor) -> Tensor:
    return vector / (float(vector.norm()) or 1.0)
