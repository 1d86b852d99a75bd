"""The real side of a run's score."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from curvgan._core.errors import CurvganError
from curvgan._runs.model.setup import Setup
from curvgan._runs.recipes.builtin import BuiltinSetup
from curvgan._runs.scores.statistics import CHUNK, MOST_KEPT, digest_of
from curvgan._torch.private.trees import tensors_in

# The data counts as exhausted after this many repeated samples in a row, plus the number of distinct ones.
_PATIENCE = 200


def shaped_like(samples: Tensor, batch: object) -> Tensor | None:
    """The first tensor of a batch whose rows have the samples' shape."""
    rows = (t for t in tensors_in(batch) if t.is_floating_point() and t.dim() > 1 and len(t))
    return next((t for t in rows if t[0].squeeze().shape == samples[0].squeeze().shape), None)


def real_samples(setup: Setup, draw: Callable[[], object], like: Tensor, count: int) -> Iterator[Tensor]:
    """Yield up to ``count`` distinct real samples. A repeated image would be its own nearest neighbour."""
    dataset = setup.datasets[0] if isinstance(setup, BuiltinSetup) and like.dim() == 4 else None
    # Random batches would take many passes to meet a data set's last images.
    is_whole = dataset is not None and (count >= len(dataset) or count > MOST_KEPT)
    batches = dataset.shuffled(CHUNK) if dataset is not None and is_whole else _drawn(draw, like)
    return (rows.view(-1, *like.shape[1:]).to(like.device) for rows in _distinct(batches, count))


def _drawn(draw: Callable[[], object], like: Tensor) -> Iterator[Tensor]:
    while (rows := shaped_like(like, draw())) is not None:
        yield rows
    raise CurvganError(
        f"No tensor of a batch is shaped like the samples, {tuple(like.shape[1:])}. Put the real ones in."
    )


def _distinct(batches: Iterable[Tensor], count: int) -> Iterator[Tensor]:
    seen: set[int] = set()
    repeats = 0
    for batch in batches:
        new = []
        for row in batch.detach().float().cpu():
            repeats = repeats + 1 if (digest := digest_of(row)) in seen else 0
            if not repeats and len(seen) < count:
                seen.add(digest)
                new.append(row)
        if new:
            yield torch.stack(new)
        if len(seen) == count or repeats >= _PATIENCE + len(seen):
            return
