"""``curvgan.score``."""

from collections.abc import Iterable, Iterator, Sized
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from curvgan._core.errors import CurvganError, first_line
from curvgan._runs.scores.features import FeatureChoice
from curvgan._runs.scores.reference import Reference, Scores
from curvgan._runs.scores.statistics import CHUNK
from curvgan._torch.private.trees import tensors_in
from curvgan._torch.undo.snapshot import Snapshot

Samples = Tensor | np.ndarray | Dataset[Any] | Iterable[Any]
_MOST_CHANNELS = 4


def score(
    samples: Samples, real: Samples, *, features: FeatureChoice = "random", device: torch.device | str | None = None
) -> Scores:
    """Compute the Fréchet distance, KID, precision and recall of samples against real data.

    Both sides are read in batches to their ends, so memory does not grow with their size.

    Args:
        samples: Points, or images with their channels first, in [-1, 1] or as uint8. Pass one tensor or array, a
            ``Dataset``, or an iterable of batches such as a ``DataLoader``. Labels are ignored.
        real: The real samples, in any of the same forms. Their statistics are cached on disk, unless this is an
            iterator, which can be read only once.
        features: ``"random"`` for fixed random convolutions, ``"pixels"``, ``"inception"`` for FID, the name of a
            Hugging Face model, a TorchScript file, or a function from a batch of samples to their features.
        device: Where the features and the scores are computed. By default that is the device of ``samples``, or that
            of ``real`` if only those are on a GPU.

    Returns:
        The scores, which print as a table.

    Examples:
        >>> fakes = (G(torch.randn(100, 16)) for _ in range(5))
        >>> distance = curvgan.score(fakes, real).frechet_distance
    """
    chosen = None if device is None else _usable(device)
    with torch.no_grad():
        batches = _batches(samples)
        first = list(islice(batches, 1))
        chosen = chosen or next((batch.device for batch in first if not batch.is_cpu), None)

        def read() -> Iterator[Tensor]:
            return (batch.to(chosen) for batch in _batches(real))

        # Restoring the random state means that a hit in the cache cannot change which samples are drawn.
        with Snapshot(device=chosen or torch.device("cpu")):
            reference = Reference(read, features, is_cached=not isinstance(real, Iterator))
        return reference.compare(chain(first, batches))


def _usable(device: torch.device | str) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError) as error:  # A build without CUDA raises the second.
        raise CurvganError(
            f"Cannot score on device={device!r} ({first_line(error)}). Name one that this machine has, such as 'cpu'."
        ) from error


def _batches(source: Samples) -> Iterator[Tensor]:
    if isinstance(source, Tensor | np.ndarray):
        source = _slices(source)
    elif isinstance(source, Dataset) and isinstance(source, Sized):
        source = DataLoader(source, CHUNK)
    elif isinstance(source, str) or not isinstance(source, Iterable):
        raise CurvganError(
            f"score takes a tensor, a Dataset or an iterable of batches, not a {type(source).__name__}. For a run, "
            "call run.score()."
        )
    shape = None
    for batch in source:
        rows = _first_tensor(batch)
        if shape is None and (rows.dim() == 1 or (rows.dim() == 3 and len(rows) in (1, 3))):
            raise CurvganError(
                f"A batch has the shape {tuple(rows.shape)}, which looks like one sample. Join the samples with "
                "torch.stack, and give single numbers the shape (count, 1)."
            )
        if (shape := shape or rows.shape[1:]) != rows.shape[1:]:
            raise CurvganError(f"The samples have the shapes {tuple(shape)} and {tuple(rows.shape[1:])}. Use one size.")
        yield rows


def _slices(rows: Tensor | np.ndarray) -> Iterator[Tensor | np.ndarray]:
    return (rows[start : start + CHUNK] for start in range(0, len(rows), CHUNK))


def _first_tensor(batch: object) -> Tensor:
    found = [torch.from_numpy(np.array(batch))] if isinstance(batch, np.ndarray) else tensors_in(batch)
    rows = max(found, key=Tensor.dim, default=None)  # The labels may come first, as in a dict.
    if rows is None or not rows.dim():
        raise CurvganError(f"A batch is a {type(batch).__name__} without a tensor of samples. Give tensors or arrays.")
    if rows.dim() == 4 and rows.shape[3] <= _MOST_CHANNELS < rows.shape[1]:
        raise CurvganError(f"A batch has the shape {tuple(rows.shape)}. Put the channels first: x.permute(0, 3, 1, 2).")
    return rows
