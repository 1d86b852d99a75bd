"""Every backend on one game: time, memory and error."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import permutations

import torch
from torch import Tensor

from curvgan._backends import BackendChoice, with_timed_kernels
from curvgan._backends.replayed.finite_difference import FiniteDifference
from curvgan._core.errors import UnsupportedError
from curvgan._game import outputs
from curvgan._game.game import Game
from curvgan._game.linearization import Linearization
from curvgan._game.point import Point
from curvgan._torch.switches.interrupts import interruptible
from curvgan._torch.undo.snapshot import Snapshot
from curvgan.measure import interleaved, peak_bytes, relative_error, timed

# Receives what is being done, and the fraction of all work that is finished.
Reporter = Callable[[str, float], None]


@dataclass
class BackendRow:
    """One backend on one block. The numbers are ``None`` where the backend refused."""

    backend: str
    setup_ms: float | None = None
    compile_ms: float | None = None
    product_ms: float | None = None
    speedup_over_autograd: float | None = None
    gradient_passes: float | None = None
    peak_bytes: int | None = None
    relative_error: float | None = None
    refusal: str | None = None


@dataclass
class BlockComparison:
    row: str
    column: str
    reference: str | None
    gradient_pass_ms: float
    backends: list[BackendRow]


def compare_backends(
    game: Game, batch: Sequence[object], backends: Sequence[str], *, rounds: int, report: Reporter = lambda *_: None
) -> list[BlockComparison]:
    """Measure each mixed block's product with the column player's gradient."""
    blocks = list(permutations(game.players, 2))
    total = len(blocks) * (1 + 3 * len(backends) + rounds * (len(backends) + 1))
    done = 0

    def tick(label: str, work: int = 1) -> None:
        nonlocal done
        done += work
        report(label, min(done / total, 1.0))

    game = game.replace(distributed=False)
    with game.preserved():
        game.linearize(*batch, backend="auto").close()  # A first call may initialise lazy weights.
        return [_MixedBlock(game, batch, row, column).compare(backends, rounds, tick) for row, column in blocks]


def gradient_pass(game: Game, batch: Sequence[object]) -> None:
    """One forward pass and the field, in plain PyTorch."""
    scalars, _ = outputs.read(game.loss(*batch), game.players, game.maximize)
    for scalar, owner in zip(scalars, game.players if game.maximize is None else [None], strict=True):
        if scalar.requires_grad:
            torch.autograd.grad(scalar, game.parameters(owner), retain_graph=True, allow_unused=True)


class _MixedBlock:
    def __init__(self, game: Game, batch: Sequence[object], row: str, column: str) -> None:
        self._game = game
        self._batch = batch
        self._row = row
        self._column = column
        with game.preserved(), game.linearize(*batch, backend="auto") as point:
            gradient = point.grad(column)
        self._vector = gradient if gradient.any() else torch.ones_like(gradient)

    @interruptible
    def compare(self, backends: Sequence[str], rounds: int, tick: Callable[..., None]) -> BlockComparison:
        device = self._vector.device
        label = f"block ({self._row}, {self._column})"
        tick(f"{label}: float64 reference", 0)
        reference_name, reference = self._reference()
        tick(label)
        rows = [BackendRow(backend) for backend in backends]
        products: dict[str | None, Callable[[], object]] = {None: partial(gradient_pass, self._game, self._batch)}
        with ExitStack() as points:
            for row in rows:
                tick(f"{label}: setting up {row.backend}", 0)
                try:
                    if row.backend == "compiled":
                        row.compile_ms = timed(partial(self._once, row.backend), device)[1]
                    # This call also serves as the warm-up.
                    row.peak_bytes = peak_bytes(partial(self._once, row.backend), device)
                    point, row.setup_ms = timed(partial(self._set_up, row.backend), device)
                    product = partial(self._product, points.enter_context(point))
                    result = product()
                except UnsupportedError as error:
                    row.refusal = str(error)
                    row.peak_bytes = None
                    row.setup_ms = None
                else:
                    row.relative_error = None if reference is None else relative_error(result, reference)
                    products[row.backend] = product
                tick(label, 3)
            times = interleaved(products, device, rounds=rounds, warmup=0, tick=partial(tick, f"{label}: timing"))
        for row in rows:
            if row.backend in times:
                row.product_ms = times[row.backend]
                row.gradient_passes = row.product_ms / times[None]
                row.speedup_over_autograd = times["autograd"] / row.product_ms if "autograd" in times else None
        return BlockComparison(self._row, self._column, reference_name, times[None], rows)

    def _reference(self) -> tuple[str | None, Tensor | None]:
        try:
            # Autograd in float64 is exact up to rounding, and finite differences are not.
            if self._vector.dtype == torch.float64:
                return "autograd", self._once("autograd")
            return "finite-difference", self._once(FiniteDifference(dtype=torch.float64))
        except UnsupportedError:
            return None, None

    def _set_up(self, backend: BackendChoice) -> Linearization:
        # Restoring the snapshot gives every backend the same random numbers and buffers.
        with Snapshot(self._game.members.modules, self._vector.device) as start:
            loss = partial(self._game.loss, *self._batch)
            point = Point(self._game, loss, with_timed_kernels(backend), snapshot=start)
        point.prepare({self._row: [self._column]})
        return point

    def _product(self, point: Linearization) -> Tensor:
        return point.block(self._row, self._column) @ self._vector

    def _once(self, backend: BackendChoice) -> Tensor:
        with self._set_up(backend) as point:
            return self._product(point)
