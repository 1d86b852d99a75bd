"""The score of a run: its model's own, a distance between its samples and its data, or the length of its field."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal, get_args

import torch
from torch import Tensor

from curvgan._core.errors import CurvganError, warn
from curvgan._core.precision import widened
from curvgan._runs.model.setup import Setup, seed_everything
from curvgan._runs.recipes.builtin import BuiltinSetup
from curvgan._runs.scores.features import BUILT_IN, FeatureChoice, described
from curvgan._runs.scores.real_samples import real_samples, shaped_like
from curvgan._runs.scores.reference import LEAST_COUNT, Reference, Scores
from curvgan._runs.settings.fields import MIXTURES
from curvgan._runs.settings.usage import flag
from curvgan._runs.sources import user_files
from curvgan._runs.sources.objects import Live
from curvgan.data._mixtures import modes_held

if TYPE_CHECKING:
    from curvgan._runs.results.run import Run

MAX_COUNT = 1_000_000
USUAL_COUNT = 2000
Ranking = Literal["auto", "kid", "frechet", "sliced"]
SLICED = "Sliced distance"


class Scorer:
    """Scores states of one model. It reads the real samples once."""

    def __init__(
        self, features: FeatureChoice, count: int, seed: int = 0, *, real_count: int | None = None, by: Ranking = "auto"
    ) -> None:
        self._count = count
        self._real_count = count if real_count is None else real_count
        for name, value in (("count", self._count), ("real_count", self._real_count)):
            if not isinstance(value, int) or not LEAST_COUNT <= value <= MAX_COUNT:
                raise CurvganError(f"{flag(name)} must be from {LEAST_COUNT} to {MAX_COUNT:,}, not {value!r}.")
        if by not in get_args(Ranking):
            raise CurvganError(f"--rank-by must be one of {', '.join(get_args(Ranking))}, not {by!r}.")
        self._features = features
        self._seed = seed
        self._by = by
        self._real: Reference | None = None

    def __call__(self, run: Run, setup: Setup) -> dict[str, Any]:
        """Return one point of a comparison's curve: the run's score, and the name of its measure."""
        if (value := run.own_score()) is not None:
            return {"measure": "The model's score", "score": value}
        batch = run.batches(self._seed)()
        if run.has_samples and run.settings.model != "cyclegan" and shaped_like(run.sample(1), batch) is not None:
            return self._point_of(self.of_samples(run, setup), run) | self._modes_held(run, setup)
        with setup.game.preserved():
            seed_everything(self._seed, -3)
            with setup.game.linearize(*batch, backend="fast") as point:
                return {"measure": "The field's length", "score": float(widened(point.field()).norm())}

    def _point_of(self, scores: Scores, run: Run) -> dict[str, object]:
        details = {key: value for key, value in scores.to_dict().items() if isinstance(value, float)}
        # On points, KID sees three moments and the Fréchet distance two, so neither tells a ring from a blob.
        if self._by == "sliced" or (self._by == "auto" and self._features in BUILT_IN and run.sample(1).dim() <= 2):
            return {"measure": SLICED, "score": scores.sliced_distance, **details}
        if self._by != "frechet":
            return {"measure": f"KID on {described(scores.features)}", "score": scores.kid, **details}
        if scores.frechet_distance is None:
            raise CurvganError(f"{scores.features} has too many features for a Fréchet distance. Leave out --rank-by.")
        measure = scores.frechet_name + (f" on {described(scores.features)}" if scores.fid is None else "")
        return {"measure": measure, "score": scores.frechet_distance, **details}

    def _modes_held(self, run: Run, setup: Setup) -> dict[str, int]:
        if not isinstance(setup, BuiltinSetup) or run.settings.data not in MIXTURES:
            return {}
        return {"modes": modes_held(str(run.settings.data), run.sample(USUAL_COUNT, self._seed))}

    def of_samples(self, run: Run, setup: Setup) -> Scores:
        if run.settings.model == "cyclegan":
            raise CurvganError("cyclegan translates between two domains, and has no one set of samples to score.")
        if self._real is None:
            like = run.sample(1)
            like = like[:, None] if like.dim() == 3 else like
            is_quick = self._features in BUILT_IN and self._real_count < USUAL_COUNT
            # The real side has a seed of its own, so that it is the same for every run, and is found in the cache.
            self._real = Reference(
                lambda: real_samples(setup, run.batches(0), like, self._real_count),
                _loaded(self._features),
                is_cached=not is_quick,
            )
        return self._real.compare(
            _while_they_differ(run.sample_batches(self._count, self._seed)), may_be_untrained=True
        )


def _loaded(features: FeatureChoice) -> FeatureChoice:
    if isinstance(features, Live):
        return features.target
    if isinstance(features, str) and features.rpartition(":")[0].endswith(".py"):
        return user_files.load(*user_files.locate(features, "features", BUILT_IN))
    return features


def _while_they_differ(batches: Iterator[Tensor]) -> Iterator[Tensor]:
    """Yield batches until one repeats the first. Copies would count as more samples and bias every score."""
    yield (first := next(batches))
    for batch in batches:
        if len(first) >= LEAST_COUNT and torch.equal(batch, first):
            warn(
                f"Setup's sample gives the same {len(first)} samples at each call, so only those are scored. Unless "
                "the generator has collapsed, draw its noise inside that function."
            )
            return
        yield batch
