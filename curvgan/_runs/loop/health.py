"""Notices the two ways in which a GAN fails while all its numbers stay finite."""

import statistics
from collections import deque

import torch
from torch import Tensor

from curvgan._core.flags import flag
from curvgan._core.metrics import Metrics
from curvgan._runs.loop.trainer import Trainer
from curvgan._runs.recipes.games import GAMES
from curvgan._runs.recipes.optimizers import roles
from curvgan._runs.scores.real_samples import shaped_like

WINDOW = 50  # The checks look at this many steps.
SATURATED_LOSS = 0.02
COLLAPSED_VARIETY = 0.15
_COMPARED = 64


class Health:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._losses = deque[float](maxlen=WINDOW)
        self._was_collapsed = False
        self._told: set[str] = set()
        settings = trainer.settings
        players = set(trainer.game.players)
        is_gan = settings.model not in GAMES and (trainer.setup.sample is not None or players == {"G", "D"})
        self._can_saturate = is_gan and settings.loss not in ("wasserstein", "wgan-gp")

    def note(self, record: Metrics) -> None:
        if (loss := record["losses"].get(roles(self._trainer.game)[1])) is not None:
            self._losses.append(loss)

    def news(self) -> list[str]:
        """Return the warnings that are due after a step.

        Each is given once, and a collapse only after it has lasted a whole window.
        """
        if self._trainer.step % WINDOW:
            return []
        faults = self.faults()
        was_collapsed = self._was_collapsed
        self._was_collapsed = "collapsed" in faults
        new = {name for name in faults if was_collapsed or name != "collapsed"} - self._told
        self._told |= new
        return [faults[name] for name in sorted(new)]

    def faults(self) -> dict[str, str]:
        """Return the failures that hold now, each with its message."""
        step = self._trainer.step
        found = {}
        is_telling = self._can_saturate and len(self._losses) == WINDOW and min(self._losses) >= 0
        if is_telling and (loss := statistics.median(self._losses)) < SATURATED_LOSS:
            found["saturated"] = (
                f"At step {step} the discriminator is saturated: its loss is {loss:.1g}, so the generator may learn "
                f"little. Lower {flag('lr_d')}, add a penalty such as {flag('r1')} 1, or use a discriminator without "
                "BatchNorm."
            )
        if step >= WINDOW and (variety := self._variety()) is not None and variety < COLLAPSED_VARIETY:
            found["collapsed"] = (
                f"At step {step} the generator has collapsed: its samples differ from each other {variety:.0%} as "
                f"much as the data's do. Lower {flag('lr')}, or a method's {flag('gamma')} or {flag('lam')}, or add a "
                f"penalty such as {flag('r1')} 1."
            )
        return found

    def _variety(self) -> float | None:
        """Return the spread of the samples as a share of the last real batch's.

        Distances to nearest neighbours also reveal a collapse onto several points.
        """
        fake = self._trainer.sample()
        if not isinstance(fake, Tensor) or fake.dim() < 2 or not len(fake):
            return None
        real = shaped_like(fake, self._trainer.stream.last)
        if real is None or (count := min(len(real), len(fake), _COMPARED)) < 4:
            return None
        fake = fake.clamp(-1, 1) if fake.dim() > 2 else fake
        fakes, reals = (_spacing(side[:count].detach().cpu().double().flatten(1)) for side in (fake, real))
        return min((ours / theirs for ours, theirs in zip(fakes, reals, strict=True) if theirs > 0), default=None)


def _spacing(rows: Tensor) -> tuple[float, float]:
    """The mean distance between rows, and the median distance to the nearest."""
    distances = torch.cdist(rows, rows)
    return float(distances.mean()), float(distances.fill_diagonal_(torch.inf).amin(1).median())
