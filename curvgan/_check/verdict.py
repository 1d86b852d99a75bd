"""``curvgan.check``."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from curvgan._backends import AUTO, EAGER_BACKENDS, BackendChoice, resolve
from curvgan._check import blame
from curvgan._check.comparison import Comparison
from curvgan._check.oracles import RECORDED, RERUN, promoted
from curvgan._check.report import CheckReport
from curvgan._errors import CurvganError, CurvganWarning, NotFiniteError, UnsupportedError
from curvgan._evaluation.state import Snapshot
from curvgan._game.connections import RECONNECT
from curvgan._game.game import Game
from curvgan._profiler.backends import Reporter


def check(game: Game, *batch: Any, backends: Sequence[BackendChoice] | None = None) -> CheckReport:
    """Compare the backends with float64 finite differences on this game, block by block.

    Print the result, or read its ``ok``. Weights, buffers, ``.grad`` and the random state stay as they are.

    Args:
        backends: Those to try. By default all that need no compiling, and the game's own.
    """
    return run_check(game, batch, backends, lambda *_: None)


def run_check(
    game: Game, batch: Sequence[Any], backends: Sequence[BackendChoice] | None, tell: Reporter
) -> CheckReport:
    named = [backends] if isinstance(backends, str) else backends or [*EAGER_BACKENDS, game.backend]
    for choice in named:
        resolve(choice)
    chosen = list({resolve(choice).name: choice for choice in named}.values())
    game, report = game.replace(distributed=False), CheckReport()
    with warnings.catch_warnings(record=True) as caught, _full_precision():
        warnings.simplefilter("always", CurvganWarning)
        try:
            _compare(game, batch, chosen, report, tell)
            report.problems += _problems(game, batch, report)
        except NotFiniteError as error:
            report.problems.append(f"{error}{_where_not_finite(game, batch)}")
        except CurvganError as error:
            report.problems.append(str(error))
    told = [str(warning.message) for warning in caught if RECONNECT not in str(warning.message)]
    refusals = [f"{t.backend} refused. {t.refusal}" for block in report.blocks for t in block.backends if t.refusal]
    report.notes += dict.fromkeys([*refusals, *told])
    return report


def _compare(game: Game, batch: Sequence[Any], backends: Sequence[Any], report: CheckReport, tell: Reporter) -> None:
    tell("float64 finite differences", 0)
    with ExitStack() as stack:
        try:
            comparison = Comparison(game, batch, RECORDED)
            report.oracle = RECORDED.name
        except UnsupportedError:
            tensors = [tensor for tensor in game.members.tensors() if tensor.is_floating_point()]
            stack.enter_context(Snapshot().substitute(tensors, [t.data.to(torch.float64, copy=True) for t in tensors]))
            comparison = Comparison(game.replace(loss=promoted(game.loss)), batch, RERUN)
            report.oracle = RERUN.name
        report.blocks = comparison.blocks
        comparison.test_reproducibility()
        for number, backend in enumerate(backends, 1):
            tell(resolve(backend).name, number / (len(backends) + 1))
            comparison.try_backend(backend)


def _problems(game: Game, batch: Sequence[Any], report: CheckReport) -> Iterator[str]:
    for player in game.players:
        if not any(block.connected for block in report.blocks if block.row == player != block.column):
            yield f"The gradient of {player!r} depends on no other player: it is disconnected. {RECONNECT}"
    if not all(block.finite for block in report.blocks):
        yield f"A product is not finite, though the loss is.{_where_not_finite(game, batch)} Put an epsilon there."
    elif not all(block.reproducible for block in report.blocks):
        yield (
            "Two runs from the same random state give different results, so backends cannot be compared. Draw from "
            "PyTorch's generators, and take data and counters from the batch."
        )
    elif wrong := dict.fromkeys(t.backend for block in report.blocks for t in block.backends if t.status == "wrong"):
        suspects = blame.faulty_functions(game, batch, partial(_is_sound, backend=next(iter(wrong))))
        cause = (
            f"Look at {', '.join(suspects)}: a custom backward must be the true derivative, written in differentiable "
            "operations on saved inputs and outputs."
            if suspects
            else "Look for hooks that change gradients, and for a loss so ill-conditioned that it needs float64."
        )
        yield f"The products of {', '.join(wrong)} are wrong. {cause}"
    needed = [t for block in report.blocks for t in block.backends if t.backend in (AUTO, resolve(game.backend).name)]
    if needed and {t.backend for t in needed} == {t.backend for t in needed if t.refusal}:
        yield f"The game's backend cannot differentiate it twice. {next(t.refusal for t in needed if t.refusal)}"


def _is_sound(game: Game, backend: str) -> bool:
    report = CheckReport()
    _compare(game, (), [backend], report, lambda *_: None)
    return all(trial.status == "ok" for block in report.blocks for trial in block.backends)


def _where_not_finite(game: Game, batch: Sequence[Any]) -> str:
    place = blame.first_non_finite(game, batch)
    return "" if place is None else f" It starts at {place}."


@contextmanager
def _full_precision() -> Iterator[None]:
    """TF32 alone moves a product by several per cent, which would hide a wrong formula."""
    cudnn: Any = torch.backends.cudnn
    kinds = [cudnn.conv, torch.backends.cuda.matmul] if torch.cuda.is_available() else []
    before = [kind.fp32_precision for kind in kinds]
    try:
        for kind in kinds:
            kind.fp32_precision = "ieee"
        yield
    finally:
        for kind, precision in zip(kinds, before, strict=True):
            kind.fp32_precision = precision
