"""Scores samples against real ones: the Fréchet distance, KID, precision and recall."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from curvgan._core.errors import CurvganError, NotFiniteError, warn
from curvgan._core.precision import widened
from curvgan._core.text import Block, Record, Table, TableReport, number
from curvgan._runs.scores.distances import NEIGHBOURS, Gaussian, frechet_distance, pair_scores, sliced_distance
from curvgan._runs.scores.features import INCEPTION, FeatureChoice, described, feature_network
from curvgan._runs.scores.statistics import MOST_KEPT, Statistics, in_chunks, remembered_statistics, statistics_of

LEAST_COUNT = 4 * NEIGHBOURS
_WIDEST_PIXEL = 1.5  # Resizing with a sharp filter can push a pixel a little beyond 1.
_MOST_OVERSHOOTING = 0.05  # A generator without a final tanh may put this share of its pixels beyond that.
_NOT_ALIKE = "The samples reach from {:.3g} to {:.3g}, and the real images from {:.3g} to {:.3g}. Bring both to [-1, 1]"


@dataclass(frozen=True, repr=False)
class Scores(TableReport):
    """How close samples are to the real data. Scores are comparable only for the same features and sample counts.

    Attributes:
        features: The name of the feature network.
        real_count: The number of real samples.
        fake_count: The number of generated samples.
        frechet_distance: The distance between Gaussians fitted to the features of all samples. It is ``None`` if there
            are more than 8,192 features and also too many samples to work without their covariance.
        kid: The unbiased squared MMD under a cubic kernel (Binkowski et al. 2018).
        kid_error: The standard error of ``kid``.
        precision: The share of samples that lie among the real data (Kynkaanniemi et al. 2019).
        recall: The share of the real data that lies among the samples.
        sliced_distance: The sliced Wasserstein distance between the raw values, without features.

    Examples:
        >>> scores = curvgan.score(G(z), real)
        >>> covered = scores.recall
    """

    features: str
    real_count: int
    fake_count: int
    frechet_distance: float | None
    kid: float
    kid_error: float
    precision: float
    recall: float
    sliced_distance: float

    @property
    def fid(self) -> float | None:
        """The Fréchet distance on Inception's features, and ``None`` on any others."""
        return self.frechet_distance if self.features == INCEPTION else None

    @property
    def frechet_name(self) -> str:
        return "FID" if self.features == INCEPTION else "Fréchet distance"

    def to_dict(self) -> dict[str, Any]:
        """Return the scores as plain data.

        Examples:
            >>> kid = curvgan.score(G(z), real).to_dict()["kid"]
        """
        return asdict(self) | ({} if self.fid is None else {"fid": self.fid})

    def _records(self) -> list[Record]:
        return [self.to_dict()]

    def _blocks(self, full: bool) -> Iterator[Block]:
        yield f"{self.fake_count:,} samples against {self.real_count:,} real ones, on {described(self.features)}"
        rows = [
            [self.frechet_name, "lower is better", number(self.frechet_distance, ".5g")],
            ["KID", "lower is better", f"{self.kid:.4g} ± {self.kid_error:.2g}"],
            ["precision", "samples that lie among the data", f"{self.precision:.3f}"],
            ["recall", "data that lies among the samples", f"{self.recall:.3f}"],
            ["sliced distance", "between the raw values; lower is better", f"{self.sliced_distance:.4f}"],
        ]
        yield Table(("score", "", "value"), rows, labels=2)
        if max(self.real_count, self.fake_count) > MOST_KEPT:
            yield f"The first row is of all samples, and the others are of {MOST_KEPT:,} that were chosen at random."


class Reference:
    """The statistics of the real samples.

    ``read`` returns their batches, and is called more than once if ``is_cached``.
    """

    def __init__(self, read: Callable[[], Iterable[Tensor]], features: FeatureChoice, *, is_cached: bool) -> None:
        stream = _checked(read(), "real samples")
        self._like = next(stream)
        self._network = feature_network(features, self._like)
        self._are_pixels = self._like.dim() == 4 and float(self._like.abs().max()) <= _WIDEST_PIXEL
        if self._network.needs_pixels:
            self._require_pixels(self._like, "real images")
        if is_cached and self._network.name != "pixels":
            self._real = remembered_statistics(lambda: _checked(read(), "real samples"), self._network)
        else:
            self._real = statistics_of(chain([self._like], stream), self._network)

    def _require_pixels(self, images: Tensor, what: str) -> None:
        if not self._are_pixels:
            raise CurvganError(
                f"The {what} reach from {float(images.min()):.3g} to {float(images.max()):.3g}, and "
                f"{self._network.name} needs -1 for black and 1 for white. Scale them so, or pass them as uint8."
            )
        if images.min() >= 0:
            warn(f"The {what} have no value below 0, and -1 is black here. If they are in [0, 1], pass 2 * x - 1.")

    def compare(self, samples: Iterable[Tensor], *, may_be_untrained: bool = False) -> Scores:
        """Score the samples. If they ``may_be_untrained``, another range is their own fault, and is scored."""
        stream = _checked(samples, "samples")
        first = next(stream)
        overshoots = float((first.abs() > _WIDEST_PIXEL).float().mean()) > _MOST_OVERSHOOTING
        if first.dim() == self._like.dim() == 4 and not may_be_untrained:
            self._require_the_same_range(first, overshoots)
        clips = self._are_pixels and not overshoots
        chunks = (self._as_real(chunk.clamp(-1, 1) if clips else chunk) for chunk in chain([first], stream))
        return self._scores(statistics_of(chunks, self._network))

    def _require_the_same_range(self, samples: Tensor, overshoots: bool) -> None:
        ends = [float(end) for side in (samples, self._like) for end in side.aminmax()]
        low, high, real_low, real_high = ends
        if self._are_pixels and overshoots:
            raise CurvganError(f"{_NOT_ALIKE.format(*ends)}, by scaling or with clamp, or pass bytes as uint8.")
        # A poor generator could give these too, so they are no reason to refuse.
        has_other_black = (low >= 0 and real_low < -0.5) or (real_low >= 0 and low < -0.5)
        if has_other_black or (high <= _WIDEST_PIXEL and real_high > 10 * _WIDEST_PIXEL):
            warn(f"{_NOT_ALIKE.format(*ends)}, unless that difference is the generator's own fault.")

    def _scores(self, fake: Statistics) -> Scores:
        real = self._real
        centre, scale = self._units()

        def gaussian(side: Statistics) -> Gaussian | None:
            return None if side.root is None else Gaussian((side.mean - centre) / scale, side.root / scale)

        first = gaussian(real)
        second = gaussian(fake)
        distance = frechet_distance(first, second) if first and second else None
        x, y = ((widened(side.kept) - centre).div_(scale) for side in (real, fake))
        return Scores(
            features=self._network.name,
            real_count=real.size,
            fake_count=fake.size,
            frechet_distance=distance,
            **pair_scores(x, y)._asdict(),
            sliced_distance=sliced_distance(real.projections, fake.projections),
        )

    def _as_real(self, samples: Tensor) -> Tensor:
        if samples.shape[1:] != self._like.shape[1:]:
            raise CurvganError(
                f"Each sample has the shape {tuple(samples.shape[1:])}, and each real one "
                f"{tuple(self._like.shape[1:])}. Bring both to one size."
            )
        return samples.to(self._like.device)

    def _units(self) -> tuple[Tensor | float, Tensor | float]:
        """The centre and the scale of each feature."""
        if not self._network.has_no_scale:
            return 0.0, 1.0
        deviation = widened(self._real.kept).std(0)
        return self._real.mean, deviation + 0.1 * deviation.mean() + 1e-12


def _checked(batches: Iterable[Tensor], what: str) -> Iterator[Tensor]:
    """Yield the samples in float32 chunks, after checking them. Images without a channel axis are given one."""
    count = 0
    for chunk in in_chunks(batch.detach() for batch in batches):
        chunk = chunk / 127.5 - 1 if chunk.dtype == torch.uint8 else chunk.float()
        if not chunk.isfinite().all():
            raise NotFiniteError(f"The {what} are not finite. For a run that diverged, score an earlier step.")
        count += len(chunk)
        if count >= LEAST_COUNT:
            yield chunk[:, None] if chunk.dim() in (1, 3) else chunk
    if count < LEAST_COUNT:
        raise CurvganError(f"There are {count} distinct {what}, and a score needs {LEAST_COUNT}. Give more.")
