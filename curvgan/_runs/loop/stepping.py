"""The one loop that takes a run's steps, whether it is trained alone or in a comparison."""

from collections.abc import Callable
from contextlib import suppress

from curvgan._core.errors import CurvganError
from curvgan._core.metrics import Metrics
from curvgan._runs.loop.health import Health
from curvgan._runs.loop.trainer import Trainer
from curvgan._runs.store.folder import RunFolder


class Keeper:
    """Keeps what every run's folder has, which is its metrics and its checkpoint, and watches the run's health."""

    def __init__(self, trainer: Trainer, folder: RunFolder) -> None:
        self.trainer = trainer
        self.folder = folder
        self.health = Health(trainer)
        for record in folder.cut(trainer.step):
            self.remember(record)

    def remember(self, record: Metrics) -> None:
        self.health.note(record)

    def keep(self, record: Metrics) -> None:
        self.folder.add_metrics(record)
        self.remember(record)

    def save(self) -> None:
        self.folder.write_state(self.folder.checkpoint, self.trainer.state())


def advance_until(is_done: Callable[[], bool], trainer: Trainer, keeper: Keeper | None, first_timed: int = 0) -> None:
    """Take steps, and save the last complete one after an error. Only the first rank has a ``keeper``."""
    try:
        while not is_done():
            record = trainer.advance(counts_time=trainer.step >= first_timed)
            with trainer.ranks.together():
                if keeper is not None:
                    keeper.keep(record)
    except Exception:
        if keeper is not None:
            with suppress(CurvganError):  # The first error is the more informative one.
                keeper.save()
        raise
