"""What the code below ``Game`` needs to know of a game."""

from collections.abc import Callable
from typing import Any, Protocol

from curvgan._backends import BackendChoice
from curvgan._game.players import Players


class GameDefinition(Protocol):
    """The settings of a ``Game``. A game creates its linearizations, so they cannot import its class in turn."""

    members: Players
    loss: Callable[..., Any]
    maximize: str | None
    backend: BackendChoice
    distributed: bool

    @property
    def players(self) -> tuple[str, ...]: ...
