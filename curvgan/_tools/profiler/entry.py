"""``curvgan.profile``."""

from collections.abc import Callable, Sequence
from typing import Any

from curvgan._backends import BackendChoice
from curvgan._core.errors import CurvganError
from curvgan._game.game import Game
from curvgan._tools.profiler.products import USUAL_BLOCK, profile_product
from curvgan._tools.profiler.report import Profile
from curvgan._tools.profiler.rounds import Budget
from curvgan._tools.profiler.steps import profile_step
from curvgan._torch.switches.interrupts import interruptible


@interruptible
def profile(
    game: Game | Callable[..., object],
    *batch: object,
    block: Sequence[str] | None = USUAL_BLOCK,
    backend: BackendChoice | Sequence[BackendChoice] | None = None,
    repeats: int | None = None,
    seconds: float = 10.0,
) -> Profile:
    """Measure a training step, or one of a game's Hessian-vector products, layer by layer.

    Weights, buffers, ``.grad``, optimizers and the random state are left as they were.

    Args:
        game: What to measure. A function is called as ``step(*batch)``. A module is given a step with an R1 penalty.
            For a ``Game``, one Hessian-vector product is measured.
        *batch: The arguments of the function, the module or the game's loss.
        block: For a game, the row player and the column player, or ``None`` for the whole Jacobian. A game without
            players named G and D defaults to its first two players.
        backend: One backend, or a list of them to see side by side. A game defaults to ``"autograd"``. By default a
            step is measured both as written and compiled, which takes some seconds. Pass ``"as written"`` to skip
            compiling.
        repeats: The number of timed calls of each backend, which take turns. By default they go on until each median
            is known to 5%, for 3 to 40 rounds.
        seconds: Without ``repeats``, no further round starts after this time.

    Returns:
        A report that prints as tables, followed by the likely causes of slowness.

    Examples:
        >>> report = curvgan.profile(game, real, z, backend=["autograd", "fast"])
        >>> slowest = report.to_dict()["layers"][0]["name"]
    """
    backends: list[Any] | None = None
    if backend is not None:
        backends = list(backend) if isinstance(backend, list | tuple) else [backend]
    if backends == []:
        raise CurvganError("backend= is empty. Name at least one backend.")
    if repeats is not None and (not isinstance(repeats, int) or repeats < 1):
        raise CurvganError(f"repeats must be a positive integer, not {repeats!r}.")
    if not (isinstance(seconds, int | float) and seconds >= 0):
        raise CurvganError(f"seconds must be a number, zero or more, not {seconds!r}.")
    budget = Budget(repeats, seconds)
    if isinstance(game, Game):
        return profile_product(game, batch, block, backends or ["autograd"], budget)
    if not callable(game):
        raise CurvganError(
            f"profile takes a function, a module or a Game, not a {type(game).__name__}. Pass the step without calling "
            "it, as in profile(step, real, fake) or profile(optimizer.step, real, noise)."
        )
    if block is not USUAL_BLOCK:
        raise CurvganError("block= chooses among a Game's players, and a step has none. Leave it out.")
    return profile_step(game, batch, backends, budget)
