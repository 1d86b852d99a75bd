"""``curvgan.check``."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from curvgan._backends import AUTO, EAGER_BACKENDS, BackendChoice, resolve
from curvgan._backends.replayed.finite_difference import require_float64
from curvgan._core.errors import CurvganError, CurvganWarning, NotFiniteError, UnsupportedError
from curvgan._game.connections import RECONNECT
from curvgan._game.game import Game
from curvgan._rules.penalties import NO_GRAPH
from curvgan._tools.check import blame
from curvgan._tools.check.cuts import cut_terms
from curvgan._tools.check.examination import Examination
from curvgan._tools.check.oracles import Recorded, Rerun, promoted
from curvgan._tools.check.report import BackendCheck, CheckReport
from curvgan._tools.profiler.backends import Reporter
from curvgan._torch.intercept import OnEachCall, plainly
from curvgan._torch.switches.interrupts import interruptible
from curvgan._torch.switches.precision import FULL_PRECISION
from curvgan._torch.undo.snapshot import Snapshot

_UNFIT = "wrong", "not finite"


def check(game: Game, *batch: object, backends: Sequence[BackendChoice] | None = None) -> CheckReport:
    """Test the backends on your game, against a plain call of the loss and against float64 finite differences.

    Weights, buffers, ``.grad`` and the random state stay as they are.

    Args:
        game: The game to test.
        *batch: The arguments of its loss.
        backends: The backends to try, each of which must then pass. By default all that need no compiling are tried,
            and only ``"auto"`` and the game's own backend can make the game fail.

    Returns:
        A report to print. Its ``ok`` says whether the game has passed.

    Examples:
        >>> curvgan.check(game, real, z).ok
        True
    """
    return run_check(game, batch, backends, lambda *_: None)


@interruptible
def run_check(
    game: Game, batch: Sequence[object], backends: Sequence[BackendChoice] | None, tell: Reporter
) -> CheckReport:
    named = [resolve(choice) for choice in ([backends] if isinstance(backends, BackendChoice) else backends or ())]
    chosen = {backend.name: backend for backend in named or map(resolve, (*EAGER_BACKENDS, game.backend))}
    game = game.replace(distributed=False)
    report = CheckReport()
    with warnings.catch_warnings(record=True) as caught, FULL_PRECISION.held():
        warnings.simplefilter("always", CurvganWarning)
        try:
            leaders = _compare(game, batch, list(chosen.values()), report, tell)
            _judge_connections(game, leaders, report)
            _judge(game, batch, report, set(chosen) if named else None)
            report.notes += cut_terms(game, partial(_rewinding, game, batch))
        except NotFiniteError as error:
            report.problems.append(f"{error}{_where_not_finite(game, batch)}")
        except CurvganError as error:
            report.problems.append(str(error))
    told = [str(warning.message) for warning in caught if RECONNECT not in str(warning.message)]
    report.problems += [NO_GRAPH] if NO_GRAPH in told else []
    refusals = [f"{t.backend} refused. {t.refusal}" for block in report.blocks for t in block.backends if t.refusal]
    report.notes = [note for note in dict.fromkeys([*refusals, *report.notes, *told]) if note != NO_GRAPH]
    return report


def _rewinding(game: Game, batch: Sequence[object]) -> object:
    with Snapshot() as generators, OnEachCall(partial(generators.watch, plainly)):
        return game.loss(*batch)


def _compare(
    game: Game, batch: Sequence[object], backends: Sequence[Any], report: CheckReport, tell: Reporter
) -> list[str]:
    """Fill in the report's blocks, and return the players that act on their losses through others."""
    tell("the references", 0)
    require_float64(game.members.device())
    with Snapshot() as widths:
        try:
            comparison = Examination(game, partial(_rewinding, game, batch), Recorded)
        except UnsupportedError:
            tensors = [tensor for tensor in game.members.tensors() if tensor.is_floating_point()]
            widths.substitute(tensors, [t.data.to(torch.float64, copy=True) for t in tensors])
            comparison = Examination(game, partial(_rewinding, game.replace(loss=promoted(game.loss)), batch), Rerun)
        report.oracle = comparison.oracle
        report.blocks = comparison.blocks
        report.notes = comparison.notes
        comparison.test_reproducibility()
        for number, backend in enumerate(backends, 1):
            tell(resolve(backend).name, number / (len(backends) + 1))
            comparison.try_backend(backend)
    return comparison.leaders


def _judge_connections(game: Game, leaders: Sequence[str], report: CheckReport) -> None:
    mixed = [block for block in report.blocks if block.connected and block.row != block.column]
    for player in (player for player in game.players if not any(block.row == player for block in mixed)):
        finding = f"The gradient of {player!r} depends on no other player"
        if player in leaders and any(block.column == player for block in mixed):
            report.notes.append(
                f"{finding}, so it acts only through their response, as in a bilevel game. Train it with a method that "
                "follows that response, such as Stackelberg. In a GAN, look for a detach() in that player's loss."
            )
        else:
            report.problems.append(f"{finding}: it is disconnected. {RECONNECT}")


def _judge(game: Game, batch: Sequence[object], report: CheckReport, named: set[str] | None) -> None:
    """Add the problems to the report. Only the named backends, or else ``auto`` and the game's own, can fail a game."""
    problems = report.problems
    decisive = named or {AUTO, resolve(game.backend).name}
    trials = [trial for block in report.blocks for trial in block.backends]
    failing = [trial for trial in trials if trial.backend in decisive and trial.status != "ok"]
    for block in report.blocks:
        block.finite &= not any(t.status == "not finite" and t.backend in decisive for t in block.backends)
    if not all(block.finite for block in report.blocks):
        where = _where_not_finite(game, batch)
        problems.append(f"A derivative is not finite, though the loss is.{where} Keep its operand away from zero.")
    elif not all(block.reproducible for block in report.blocks):
        problems.append(
            "Two runs from the same random state give different results, so backends cannot be compared. Draw from "
            "PyTorch's generators, and take data and counters from the batch."
        )
    elif wrong := [trial for trial in failing if trial.status == "wrong"]:
        problems.append(_why_wrong(game, batch, wrong))
    refusals = {trial.backend: trial.refusal for trial in failing if trial.refusal}
    if named or set(refusals) == decisive:
        problems += [f"{backend} cannot differentiate the game twice. {why}" for backend, why in refusals.items()]
    for backend in dict.fromkeys(t.backend for t in trials if t.backend not in decisive and t.status in _UNFIT):
        if not problems:
            report.notes.append(f"Do not use {backend} on this game: its results are wrong or not finite.")


def _why_wrong(game: Game, batch: Sequence[object], wrong: Sequence[BackendCheck]) -> str:
    suspects = blame.faulty_functions(game, batch, partial(_is_sound, backend=wrong[0].backend))
    cause = (
        f"Look at {', '.join(suspects)}: a custom backward must be the true derivative, written in differentiable "
        "operations on saved inputs and outputs."
        if suspects
        else "Look for hooks that change gradients, for a tensor that is changed through .data after the loss has used "
        "it (use a clone() of it), and for a loss so ill-conditioned that it needs float64."
    )
    what = "losses" if any((t.loss_error or 0) > (t.tolerance or 0) for t in wrong) else "products"
    what = (
        "gradients" if what == "products" and any((t.gradient_error or 0) > (t.tolerance or 0) for t in wrong) else what
    )
    return f"The {what} of {', '.join(dict.fromkeys(trial.backend for trial in wrong))} are wrong. {cause}"


def _is_sound(game: Game, backend: str) -> bool:
    report = CheckReport()
    _compare(game, (), [backend], report, lambda *_: None)
    return all(trial.status == "ok" for block in report.blocks for trial in block.backends)


def _where_not_finite(game: Game, batch: Sequence[object]) -> str:
    place = blame.first_non_finite(game, batch)
    return "" if place is None else f" It starts at {place}."
