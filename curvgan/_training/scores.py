"""How close samples are to the data: KID (Binkowski et al. 2018), precision and recall (Kynkaanniemi et al. 2019)."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from curvgan._errors import CurvganError, NotFiniteError
from curvgan._precision import widened
from curvgan._torch_internals import tensors_in
from curvgan._training.features import BUILT_IN, feature_network
from curvgan._training.run import Run
from curvgan._training.setup import seed_everything

NEIGHBOURS = 3
MAX_COUNT = 20_000
_CHUNK = 500


def score(run: Run, *, features: str = "random", count: int = 2000, seed: int = 0) -> dict[str, Any]:
    """Scores compare only at the same ``features`` and ``count``."""
    if run.settings.model == "cyclegan":
        raise CurvganError("cyclegan translates between two domains, and has no one set of samples to score.")
    return Scorer(features, count, seed).of_samples(run)


class Scorer:
    """Scores states of one model. It reads the real samples once."""

    def __init__(self, features: str, count: int, seed: int = 0) -> None:
        if not 4 * NEIGHBOURS <= count <= MAX_COUNT:
            raise CurvganError(f"--count must be from {4 * NEIGHBOURS} to {MAX_COUNT:,}, not {count}.")
        self._features, self._count, self._seed = features, count, seed
        self._real: Reference | None = None

    def __call__(self, run: Run) -> dict[str, Any]:
        """The model's own score, or else KID, or for a game without samples of its data the length of the field."""
        if (value := run.own_score()) is not None:
            return {"measure": "The model's score", "score": value}
        batch = run.batches(self._seed)()
        if run.has_samples and run.settings.model != "cyclegan" and shaped_like(run.sample(1), batch) is not None:
            scores = self.of_samples(run)
            details = {key: scores[key] for key in ("kid_error", "precision", "recall", "sliced_distance")}
            return {"measure": f"KID on {scores['features']} features", "score": scores["kid"], **details}
        with run.game.preserved():
            seed_everything(self._seed, -3)
            with run.game.linearize(*batch, backend="fast") as point:
                return {"measure": "The field's length", "score": float(widened(point.field()).norm())}

    def of_samples(self, run: Run) -> dict[str, Any]:
        fake = run.sample(self._count, self._seed).float()
        fake = fake[:, None] if fake.dim() == 3 else fake
        if not fake.isfinite().all():
            raise NotFiniteError("The samples are not finite. Score an earlier --step.")
        self._real = self._real or Reference(_distinct_real(run.batches(self._seed), fake, self._count), self._features)
        return self._real.compare(fake)


class Reference:
    """Real samples, with their features."""

    def __init__(self, real: Tensor, features: str) -> None:
        self._name, self._real = features if real.dim() == 4 else "pixels", real
        self._extract = feature_network(self._name, real.device)
        self._found = self._features_of(real)

    @torch.no_grad()
    def _features_of(self, samples: Tensor) -> Tensor:
        return widened(torch.cat([self._extract(part) for part in samples.split(100)]))

    def compare(self, fake: Tensor) -> dict[str, Any]:
        x, y = self._found, self._features_of(fake := _clipped(fake))
        if self._name in BUILT_IN:  # these have no scale of their own
            mean, deviation = x.mean(0), x.std(0)
            x, y = ((side - mean) / (deviation + 0.1 * deviation.mean() + 1e-12) for side in (x, y))
        value, error = kid(x, y)
        return {
            "features": self._name,
            "real_count": len(x),
            "fake_count": len(y),
            "kid": value,
            "kid_error": error,
            "precision": share_within(y, x),
            "recall": share_within(x, y),
            "sliced_distance": sliced_distance(self._real, fake),
        }


def sliced_distance(real: Tensor, fake: Tensor, directions: int = 256) -> float:
    """The Wasserstein-1 distance between the raw samples, averaged over their projections on fixed random lines."""
    lines = F.normalize(torch.randn(real[0].numel(), directions, generator=torch.Generator().manual_seed(0)), dim=0)
    x, y = ((side.flatten(1)[: min(len(real), len(fake))] @ lines.to(side)).sort(0).values for side in (real, fake))
    return float((x - y).abs().mean())


def shaped_like(samples: Tensor, batch: Any) -> Tensor | None:
    """The first tensor of a batch whose rows have the samples' shape."""
    rows = (t for t in tensors_in(batch) if t.is_floating_point() and t.dim() > 1 and len(t))
    return next((t for t in rows if t[0].squeeze().shape == samples[0].squeeze().shape), None)


def _clipped(samples: Tensor) -> Tensor:
    return samples.clamp(-1, 1) if samples.dim() == 4 else samples


def _distinct_real(draw: Callable[[], Any], fake: Tensor, count: int) -> Tensor:
    """A repeated image would be its own nearest neighbour."""
    rows: dict[bytes, Tensor] = {}
    stale = 0  # rows since the last new one
    while len(rows) < count and stale < 200 + len(rows):
        if (fitting := shaped_like(fake, draw())) is None:
            raise CurvganError(
                f"No tensor of a batch is shaped like the samples, {tuple(fake.shape[1:])}. Put the real ones in."
            )
        for row in fitting.detach().float().cpu():
            stale = stale + 1 if (key := row.numpy().tobytes()) in rows else 0
            rows.setdefault(key, row.view(fake.shape[1:]))
    if len(rows) < 4 * NEIGHBOURS:
        raise CurvganError(f"The data has {len(rows)} distinct samples, and a score needs {4 * NEIGHBOURS}.")
    return torch.stack(list(rows.values())[:count]).to(fake.device)


def kid(x: Tensor, y: Tensor, parts: int = 5) -> tuple[float, float]:
    """The unbiased squared MMD under the kernel ``(a.b / d + 1)^3``, and a standard error from disjoint parts."""

    def mean_kernel(a: Tensor, b: Tensor) -> float:
        total = sum(float((rows @ b.T / a.shape[1] + 1).pow(3).sum()) for rows in a.split(_CHUNK))
        if a is b:
            return (total - float((a.square().mean(1) + 1).pow(3).sum())) / (len(a) * (len(a) - 1))
        return total / (len(a) * len(b))

    def mmd(a: Tensor, b: Tensor) -> float:
        return mean_kernel(a, a) + mean_kernel(b, b) - 2 * mean_kernel(a, b)

    estimates = torch.tensor([mmd(a, b) for a, b in zip(x.tensor_split(parts), y.tensor_split(parts), strict=True)])
    return mmd(x, y), float(estimates.std()) / parts**0.5


def share_within(points: Tensor, cloud: Tensor) -> float:
    """Of the points, those that are nearer to some member of the cloud than its third neighbour is."""

    def distances(of: Tensor) -> Iterable[Tensor]:
        return (torch.cdist(rows, cloud) for rows in of.split(_CHUNK))

    radii = torch.cat([part.kthvalue(NEIGHBOURS + 1, 1).values for part in distances(cloud)])
    return float(torch.cat([(part <= radii).any(1) for part in distances(points)]).double().mean())
