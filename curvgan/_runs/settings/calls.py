"""What a call from Python needs that a command does not."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import torch

from curvgan._core.flags import spelled_as
from curvgan._torch.undo.snapshot import Snapshot


@contextmanager
def as_a_python_call() -> Iterator[None]:
    """Leave the caller's random state and warning filters unchanged, and make errors name keywords instead of flags."""
    device = torch.device("cuda" if torch.cuda.is_initialized() else "cpu")
    with Snapshot(device=device), warnings.catch_warnings(), spelled_as("keywords"):
        yield


def fresh_folder(kind: str) -> Path:
    """Return a folder that does not exist yet, so that running a notebook's cell again overwrites nothing."""
    return next(path for number in count(1) if not (path := Path("runs", f"{kind}-{number}")).exists())
