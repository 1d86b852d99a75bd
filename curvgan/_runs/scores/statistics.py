"""All that scores need of a stream of samples, in memory that does not grow with their count."""

import hashlib
import heapq
import io
import random
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from curvgan._core.errors import NotFiniteError
from curvgan._core.precision import widened
from curvgan._kernels import disk_cache
from curvgan._runs.scores.features import FeatureNetwork

MOST_KEPT = 10_000  # At most this many samples are kept for the scores that look at every pair.
MOST_FEATURES = 8192  # A covariance is kept for at most this many features, at which it takes 512 MiB.
MOST_CACHED_BYTES = 2 << 30
CHUNK = 100
_LINES = 256
_PROBES = 16


class Statistics(NamedTuple):
    """What the scores need to know about one side.

    Attributes:
        mean: The mean of all samples' features.
        root: A square root of their covariance, as in ``Gaussian``, or ``None`` if there are too many features.
        kept: The features of all samples, or of a uniform choice of ``MOST_KEPT``, so that their order does not matter.
        projections: The raw values of the same samples, projected on fixed random lines.
    """

    size: int
    mean: Tensor
    root: Tensor | None
    kept: Tensor
    projections: Tensor


def in_chunks(batches: Iterable[Tensor]) -> Iterator[Tensor]:
    """The same rows, ``CHUNK`` at a time."""
    waiting: list[Tensor] = []
    for piece in (piece for batch in batches for piece in batch.split(CHUNK)):
        waiting.append(piece)
        if sum(map(len, waiting)) >= CHUNK:
            joined = torch.cat(waiting)
            yield joined[:CHUNK]
            waiting = [joined[CHUNK:]]
    if sum(map(len, waiting)):
        yield torch.cat(waiting)


@torch.no_grad()
def statistics_of(chunks: Iterable[Tensor], network: FeatureNetwork) -> Statistics:
    moments = _Moments()
    choice = _UniformChoice()
    lines = None
    for chunk in chunks:
        if lines is None:
            lines = torch.randn(chunk[0].numel(), _LINES, generator=torch.Generator().manual_seed(0), device="cpu")
            lines = F.normalize(lines, dim=0).to(chunk)
        features = network.extract(chunk).to(chunk)
        if not features.isfinite().all():
            raise NotFiniteError(f"The {network.name} features are not finite. Check that function's output.")
        moments.add(widened(features))
        choice.add(torch.cat([chunk.flatten(1) @ lines, features], 1))
    rows = choice.rows()
    projections = rows[:, :_LINES]
    kept = rows[:, _LINES:]
    # With so few samples, the centred samples are themselves the smaller square root of the covariance.
    if moments.size <= min(kept.shape):
        root: Tensor | None = (widened(kept) - moments.mean) / max(moments.size - 1, 1) ** 0.5
    else:
        root = moments.root()
    return Statistics(moments.size, moments.mean, root, kept, projections)


class _Moments:
    """A running mean and covariance.

    Each chunk is centred on its own mean (Chan et al. 1979), so a large mean loses no digits.
    """

    def __init__(self) -> None:
        self.size = 0
        self.mean = torch.zeros(())
        self._scatter: Tensor | None = None

    def add(self, rows: Tensor) -> None:
        own_mean = rows.mean(0)
        size = self.size + len(rows)
        self.mean = self.mean if self.size else own_mean
        shift = own_mean - self.mean
        if rows.shape[1] <= MOST_FEATURES:
            spread = torch.cat([rows - own_mean, shift[None] * (self.size * len(rows) / size) ** 0.5])
            self._scatter = spread.T @ spread if self._scatter is None else self._scatter.addmm_(spread.T, spread)
        self.size = size
        self.mean = self.mean + shift * len(rows) / size

    def root(self) -> Tensor | None:
        if self._scatter is None:
            return None
        variances, directions = torch.linalg.eigh(self._scatter / (self.size - 1))
        return (directions * variances.clamp(min=0).sqrt()).T


class _UniformChoice:
    """Reservoir sampling (Vitter 1985), with a generator of its own."""

    def __init__(self) -> None:
        self._first: list[Tensor] = []
        self._seen = 0
        self._generator = random.Random(0)

    def add(self, rows: Tensor) -> None:
        room = max(MOST_KEPT - self._seen, 0)
        self._first += [rows[:room]] if room else []
        for count, row in enumerate(rows[room:], self._seen + room + 1):
            if (place := self._generator.randrange(count)) < MOST_KEPT:
                self.rows()[place] = row
        self._seen += len(rows)

    def rows(self) -> Tensor:
        if len(self._first) > 1:
            self._first = [torch.cat(self._first)]
        return self._first[0]


def remembered_statistics(read: Callable[[], Iterable[Tensor]], network: FeatureNetwork) -> Statistics:
    """Return the statistics, from the cache if these samples have been through this network before.

    Both are recognised by their contents.
    """
    contents = _Contents()
    for chunk in read():
        contents.note(chunk)
    with torch.no_grad():
        answers = network.extract(probes := contents.probes()).float()
    key = network.name, contents.digest, probes.shape, digest_of(answers), MOST_KEPT
    if (stored := disk_cache.read("statistics", key)) is not None:
        size, *tensors = torch.load(io.BytesIO(stored), map_location="cpu", weights_only=True)
        place = widened(probes).device
        mean, root = (None if own is None else own.to(place) for own in tensors[:2])
        assert mean is not None
        return Statistics(size, mean, root, *(own.to(probes.device) for own in tensors[2:]))
    again = _Contents()
    found = statistics_of(map(again.note, read()), network)
    # Data that is augmented at random differs at each reading, so caching it would be useless.
    if again.digest == contents.digest:
        torch.save(tuple(found), file := io.BytesIO())
        disk_cache.write("statistics", key, file.getvalue())
        disk_cache.trim("statistics", MOST_CACHED_BYTES)
    return found


def digest_of(values: Tensor) -> int:
    return int.from_bytes(hashlib.sha256(values.detach().cpu().contiguous().numpy().data).digest()[:16])


class _Contents:
    """A digest of the samples in a stream, which does not depend on their order."""

    def __init__(self) -> None:
        self.digest = 0
        self._peak = 0.0
        self._lowest: list[tuple[int, Tensor]] = []

    def note(self, chunk: Tensor) -> Tensor:
        digests = list(map(digest_of, chunk.cpu()))
        self.digest += sum(digests)
        self._peak = max(self._peak, float(chunk.abs().max()))
        lowest = heapq.nsmallest(_PROBES, [*self._lowest, *zip(digests, chunk, strict=True)], key=lambda own: own[0])
        self._lowest = [(digest, row.clone()) for digest, row in lowest]
        return chunk

    def probes(self) -> Tensor:
        """Return some of the samples, and noise over their whole range.

        Two networks that agree on these count as the same.
        """
        rows = torch.stack([row for _, row in self._lowest])
        noise = torch.rand(2, *rows.shape[1:], generator=torch.Generator().manual_seed(0), device="cpu").to(rows)
        return torch.cat([rows, (2 * noise - 1) * self._peak])
