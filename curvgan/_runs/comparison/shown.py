"""What a trial stores for the figure of samples: some real data, and points as numbers, so that panels share axes."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from curvgan._core.files import write_atomically
from curvgan._runs.loop.training import write_picture
from curvgan._runs.results.run import Run
from curvgan._runs.scores.real_samples import shaped_like
from curvgan._runs.store.folder import RunFolder

FORMAT_VERSION = 1
_MOST_POINTS = 2000
_MOST_BATCHES = 64


class Points(NamedTuple):
    generated: np.ndarray
    real: np.ndarray  # This is empty if no tensor of a batch is shaped like the samples.


def keep_for_the_figure(run: Run, samples: Tensor) -> None:
    folder = RunFolder(run.path)
    samples = samples[:_MOST_POINTS]
    found = [samples[:0]]
    draw = run.batches(0)
    for _ in range(_MOST_BATCHES):
        if (rows := shaped_like(samples, draw())) is None:
            break
        found.append(rows.detach().reshape(-1, *samples.shape[1:]).to(samples))
        if sum(map(len, found)) >= len(samples):
            break
    real = torch.cat(found)[: len(samples)]
    if samples.dim() == 2:
        generated, given = (own.detach().float().cpu().numpy() for own in (samples, real))
        write_atomically(
            folder.points, lambda file: np.savez(file, format_version=FORMAT_VERSION, generated=generated, real=given)
        )
    elif len(real):
        write_picture(folder.data_picture, real)


def stored_points(folder: Path) -> Points | None:
    """Return ``None`` for images, and for a trial of a release that stored only a picture."""
    if not (path := RunFolder(folder).points).exists():
        return None
    with np.load(path) as stored:
        return Points(stored["generated"], stored["real"]) if stored["format_version"] == FORMAT_VERSION else None
