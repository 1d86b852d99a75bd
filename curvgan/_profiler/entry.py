"""``curvgan.profile``."""

from collections.abc import Callable, Sequence
from typing import Any

from curvgan._backends import BackendChoice
from curvgan._errors import CurvganError
from curvgan._game.game import Game
from curvgan._profiler.products import USUAL_BLOCK, profile_product
from curvgan._profiler.report import Profile
from curvgan._profiler.steps import profile_step
from curvgan._switches.interrupts import interruptible


@interruptible
def profile(
    game: Game | Callable[..., Any],
    *batch: Any,
    block: Sequence[str] | None = USUAL_BLOCK,
    backend: BackendChoice | Sequence[BackendChoice] | None = None,
    repeats: int = 3,
) -> Profile:
    """Measure a step, or one of a game's products, layer by layer.

    Weights, buffers, ``.grad``, optimizers and the random state stay as they are.

    Args:
        game: A function, which is called as ``step(*batch)``; or a module, which gets a step with R1; or a ``Game``.
        block: For a game, the row and the column player, or ``None`` for the whole Jacobian. A game without players
            named G and D defaults to its first two.
        backend: One, or several to see side by side. A game defaults to ``"autograd"``. A step is by default measured
            as written and also compiled, which takes some seconds; ``"as written"`` leaves the second out.
        repeats: Timed calls. Medians are reported.

    Example:
        ``print(curvgan.profile(critic_step, real, fake))``
    """
    backends: list[Any] | None = None
    if backend is not None:
        backends = list(backend) if isinstance(backend, list | tuple) else [backend]
    if backends == []:
        raise CurvganError("backend= is empty. Name at least one backend.")
    if not isinstance(repeats, int) or repeats < 1:
        raise CurvganError(f"repeats must be a positive integer, not {repeats!r}.")
    if isinstance(game, Game):
        return profile_product(game, batch, block, backends or ["autograd"], repeats)
    if not callable(game):
        raise CurvganError(
            f"profile takes a function, a module or a Game, not a {type(game).__name__}. Pass the step without calling "
            "it, as in profile(step, real, fake) or profile(optimizer.step, real, noise)."
        )
    if block is not USUAL_BLOCK:
        raise CurvganError("block= chooses among a Game's players, and a step has none. Leave it out.")
    return profile_step(game, batch, backends, repeats)
