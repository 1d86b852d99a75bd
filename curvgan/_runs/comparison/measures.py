"""The score of a run: its model's own, a distance between its samples and its data, or the length of its field."""

from typing import Any, Literal, get_args

from curvgan._core.errors import CurvganError
from curvgan._core.flags import flag
from curvgan._core.precision import widened
from curvgan._runs.model.setup import Setup, seed_everything
from curvgan._runs.recipes.builtin import BuiltinSetup
from curvgan._runs.results.run import Run
from curvgan._runs.scores.features import BUILT_IN, FeatureChoice, described
from curvgan._runs.scores.real_samples import shaped_like
from curvgan._runs.scores.reference import Scores
from curvgan._runs.scores.scorer import USUAL_COUNT, Scorer
from curvgan._runs.settings.fields import MIXTURES
from curvgan.data._mixtures import modes_held

Ranking = Literal["auto", "kid", "frechet", "sliced"]
SLICED = "Sliced distance"


class Measurer:
    """Scores the states of one model by the measure that suits it."""

    def __init__(self, features: FeatureChoice, count: int, by: Ranking) -> None:
        self._scorer = Scorer(features, count)
        if by not in get_args(Ranking):
            raise CurvganError(f"{flag('rank_by')} must be one of {', '.join(get_args(Ranking))}, not {by!r}.")
        self._features = features
        self._by = by

    def __call__(self, run: Run, setup: Setup) -> dict[str, Any]:
        """Return one point of a comparison's curve: the run's score, and the name of its measure."""
        if (value := run.own_score()) is not None:
            return {"measure": "The model's score", "score": value}
        batch = run.batches(0)()
        if run.has_samples and run.settings.model != "cyclegan" and shaped_like(run.sample(1), batch) is not None:
            return self._point_of(self._scorer(run, setup), run) | self._modes_held(run, setup)
        with setup.game.preserved():
            seed_everything(0, -3)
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
            raise CurvganError(
                f"{scores.features} has too many features for a Fréchet distance. Leave out {flag('rank_by')}."
            )
        measure = scores.frechet_name + (f" on {described(scores.features)}" if scores.fid is None else "")
        return {"measure": measure, "score": scores.frechet_distance, **details}

    def _modes_held(self, run: Run, setup: Setup) -> dict[str, int]:
        if not isinstance(setup, BuiltinSetup) or run.settings.data not in MIXTURES:
            return {}
        return {"modes": modes_held(str(run.settings.data), run.sample(USUAL_COUNT))}
