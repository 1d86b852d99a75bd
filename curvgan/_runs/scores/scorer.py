"""Scores the samples of a model against its data."""

from collections.abc import Callable, Iterator
from typing import Protocol

import torch
from torch import Tensor

from curvgan._core.errors import CurvganError, warn
from curvgan._core.flags import flag
from curvgan._core.types import Batch
from curvgan._runs.model.setup import Setup
from curvgan._runs.scores.features import BUILT_IN, FeatureChoice
from curvgan._runs.scores.real_samples import real_samples
from curvgan._runs.scores.reference import LEAST_COUNT, Reference, Scores
from curvgan._runs.settings.fields import Settings
from curvgan._runs.sources import user_files

MAX_COUNT = 1_000_000
USUAL_COUNT = 2000


class Sampled(Protocol):
    """A model at one step of its training."""

    settings: Settings

    def sample(self, count: int, seed: int = 0) -> Tensor: ...
    def sample_batches(self, count: int, seed: int = 0) -> Iterator[Tensor]: ...
    def batches(self, seed: int = 0) -> Callable[[], Batch]: ...


class Scorer:
    """Scores states of one model. It reads the real samples once."""

    def __init__(self, features: FeatureChoice, count: int, seed: int = 0, *, real_count: int | None = None) -> None:
        self._count = count
        self._real_count = count if real_count is None else real_count
        for name, value in (("count", self._count), ("real_count", self._real_count)):
            if not isinstance(value, int) or not LEAST_COUNT <= value <= MAX_COUNT:
                raise CurvganError(f"{flag(name)} must be from {LEAST_COUNT} to {MAX_COUNT:,}, not {value!r}.")
        self._features = features
        self._seed = seed
        self._real: Reference | None = None

    def __call__(self, run: Sampled, setup: Setup) -> Scores:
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
        samples = _while_they_differ(run.sample_batches(self._count, self._seed))
        return self._real.compare(samples, may_be_untrained=True)


def _loaded(features: FeatureChoice) -> FeatureChoice:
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
