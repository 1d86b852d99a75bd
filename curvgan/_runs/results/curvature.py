"""The points at which a run's curvature is measured."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from curvgan._backends import BackendChoice
from curvgan._core.errors import CurvganError
from curvgan._core.types import Batch
from curvgan._game.batches import Microbatches
from curvgan._game.game import Game
from curvgan._game.linearization import Linearization
from curvgan._runs.model.setup import seed_everything
from curvgan._runs.settings.usage import require_count


def drawn(draw: Callable[[], Batch], count: int) -> list[Batch]:
    """Return the loss's arguments for each point.

    All points have equal weight, so batches of unequal sizes are joined into one.
    """
    require_count("batches", count)
    batches = [draw() for _ in range(count)]
    try:
        joined = Microbatches(batches)
    except CurvganError:  # Some batches have no single size, such as those of sequences with different lengths.
        return batches
    return batches if len(set(joined.weights)) == 1 else [(joined,)]


@contextmanager
def points_at(
    game: Game, batches: Sequence[Batch], backend: BackendChoice | None, seed: int
) -> Iterator[list[Linearization]]:
    """Linearize the game on each batch.

    The loss's own random numbers follow from the seed, so they are the same at every step of a run.
    """
    with game.preserved(), ExitStack() as stack:
        seed_everything(seed, -5)
        yield [stack.enter_context(game.linearize(*batch, backend=backend)) for batch in batches]
