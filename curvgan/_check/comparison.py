"""Every block of a game, on each backend, against an oracle."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from typing import Any

import torch
from torch import Tensor

from curvgan._backends import resolve
from curvgan._backends.protocol import Backend
from curvgan._check.report import BlockCheck, Trial
from curvgan._errors import UnsupportedError
from curvgan._evaluation.state import Snapshot
from curvgan._game.game import Game
from curvgan._game.linearization import Point
from curvgan._intercept import OnEachCall

# By the coarsest dtype in the loss.
_TOLERANCES = {torch.float64: 1e-5, torch.float32: 2e-3, torch.float16: 5e-2, torch.bfloat16: 2e-1}
_DIFFERENCES_SLACK = 10


class Comparison:
    def __init__(self, game: Game, batch: Sequence[Any], oracle: Backend) -> None:
        self._game, self._batch = game, batch
        layout, generator = game.members.layout(), torch.Generator().manual_seed(0)
        self._probes = {
            name: [
                _unit(torch.randn(layout.size([name]), generator=generator)).to(layout.device, layout.dtype)
                for _ in "vu"
            ]
            for name in game.players
        }
        pairs = list(product(game.players, game.players))
        with self.point(oracle) as point:
            self._references = {pair: self._product(point, *pair) for pair in pairs}
            self.blocks = [
                BlockCheck(row, column, (row, column) not in point.connections.empty_blocks) for row, column in pairs
            ]
            self._tolerance = max(_TOLERANCES.get(dtype, 0.0) for dtype in point.dtypes)
        for block in self.blocks:
            block.finite = bool(self._references[block.row, block.column].isfinite().all())

    @contextmanager
    def point(self, backend: Backend) -> Iterator[Point]:
        """Each point sees the same buffers and the same random draws."""
        game = self._game

        def loss() -> Any:
            with Snapshot() as generators, OnEachCall(generators.watch):
                return game.loss(*self._batch)

        with game.preserved(), Point(game, loss, backend) as point:
            yield point

    def test_reproducibility(self) -> None:
        losses = []
        for _ in range(2):
            with self.point(resolve("auto")) as point:
                losses.append({name: (point.losses[name], point.grad(name)) for name in point.players})
        for block in self.blocks:
            first, second = (run[block.row] for run in losses)
            gaps = [(a - b).norm() <= self._tolerance / 10 * a.norm() for a, b in zip(first, second, strict=True)]
            block.reproducible = all(gaps) or not block.finite

    def try_backend(self, choice: Any) -> None:
        name = resolve(choice).name
        tolerance = min(self._tolerance * (_DIFFERENCES_SLACK if name == "finite-difference" else 1), 0.3)
        remaining = list(self.blocks)
        try:
            with self.point(resolve(choice)) as point:
                while remaining:
                    remaining[0].backends.append(self._trial(point, remaining[0], name, tolerance))
                    remaining.pop(0)
        except UnsupportedError as error:
            for block in remaining:
                block.backends.append(Trial(name, "refused", refusal=str(error)))

    def _trial(self, point: Point, block: BlockCheck, backend: str, tolerance: float) -> Trial:
        row, column = block.row, block.column
        reference, result = self._references[row, column].double(), self._product(point, row, column).double()
        v, noise = self._probes[column][0], self._probes[row][1]
        u = _unit(noise + _unit(result).to(noise.dtype))  # leans toward the product, so that the inner product is large
        transposed = (point.block(row, column).T @ u).double()
        # A block that is zero in theory holds only the rounding errors of its neighbours.
        largest = max(float(self._references[row, other].double().norm()) for other in point.players)
        size = max(float(reference.norm()), largest * min(10 * self._tolerance, 0.1)) or 1.0
        errors = (
            float((result - reference).norm()) / size,
            abs(float(u.double() @ result - transposed @ v.double())) / size,
        )
        if not all(map(math.isfinite, errors)):
            block.finite = False
            return Trial(backend, "not finite")
        return Trial(backend, "ok" if max(errors) <= tolerance else "wrong", *errors, tolerance)

    def _product(self, point: Point, row: str, column: str) -> Tensor:
        return point.block(row, column) @ self._probes[column][0]


def _unit(vector: Tensor) -> Tensor:
    return vector / (float(vector.norm()) or 1.0)
