"""What a call from Python needs that a command does not."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count
from pathlib import Path

import torch

from curvgan._core.errors import CurvganError
from curvgan._torch.undo.snapshot import Snapshot

IN_A_COMMAND = ContextVar("in_a_command", default=False)
_SWITCHES = "resume", "overwrite", "new_data", "new_code", "redo", "compile", "amp", "labels", "tensorboard"
# A flag that follows another command's name belongs to that command.
_FLAG = re.compile(r"(?<![\w/-])(?<!curvgan check )--([a-z][a-z0-9-]*)")


@contextmanager
def as_a_python_call() -> Iterator[None]:
    """Leave the caller's random state and warning filters unchanged, and make errors name keywords instead of flags."""
    device = torch.device("cuda" if torch.cuda.is_initialized() else "cpu")
    try:
        with Snapshot(device=device), warnings.catch_warnings():
            yield
    except CurvganError as error:
        if not IN_A_COMMAND.get():
            error.args = (_FLAG.sub(_as_keyword, str(error)),)
        raise


def _as_keyword(flag: re.Match[str]) -> str:
    name = flag[1].replace("-", "_")
    return f"{name}=True" if name in _SWITCHES else f"`{name}`"


def fresh_folder(kind: str) -> Path:
    """Return a folder that does not exist yet, so that running a notebook's cell again overwrites nothing."""
    return next(path for number in count(1) if not (path := Path("runs", f"{kind}-{number}")).exists())
