"""Names a setting in a message as the user has to write it: as a flag in a command, and as a keyword in Python."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal

Spelling = Literal["flags", "keywords"]
_SPELLING: ContextVar[Spelling | None] = ContextVar("spelling", default=None)
_SWITCHES = "resume", "overwrite", "new_data", "new_code", "redo", "compile", "amp", "labels", "tensorboard"


@contextmanager
def spelled_as(spelling: Spelling) -> Iterator[None]:
    """Choose the spelling for a block, unless an outer block has chosen it already."""
    token = _SPELLING.set(_SPELLING.get() or spelling)
    try:
        yield
    finally:
        _SPELLING.reset(token)


def flag(name: str) -> str:
    if _SPELLING.get() != "keywords":
        return as_typed(name)
    return f"{name}=True" if name in _SWITCHES else f"`{name}`"


def as_typed(name: str) -> str:
    """Return a setting's flag on the command line."""
    return f"--{name.replace('_', '-')}"
