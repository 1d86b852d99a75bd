"""Players and the loss that couples them."""

import copy
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

from curvgan._backends import BackendChoice, resolve
from curvgan._errors import CurvganError
from curvgan._evaluation.state import preserved
from curvgan._game.linearization import Linearization
from curvgan._game.players import Player, Players


class Game:
    """A differentiable game, in which each player minimises its own loss.

    Args:
        players: Two or more, by name. Each is a module, a parameter, or several of them.
        loss: Takes a batch. Returns a scalar or ``{player: scalar}``, or the pair ``(that, aux)``.
        maximize: For a scalar loss, the player who maximises it. This declares the game zero-sum.
        backend: ``"auto"``, a name from ``curvgan.BACKENDS``, or a ``curvgan.FiniteDifference``.
    """

    def __init__(
        self,
        players: Mapping[str, Player],
        loss: Callable[..., Any],
        *,
        maximize: str | None = None,
        backend: BackendChoice = "auto",
    ) -> None:
        self._players = Players(players)
        if not callable(loss):
            raise CurvganError(
                f"The loss is a {type(loss).__name__}, not a function. Pass one, such as lambda: D(G(z)).mean()."
            )
        if maximize is not None:
            self._players.require(maximize)
            if len(self.players) != 2:
                raise CurvganError(
                    f"maximize= declares a zero-sum game of two players, but there are {len(self.players)}. "
                    "Remove it, and return a dict {player: loss}."
                )
        resolve(backend)
        self.loss = loss
        self.maximize = maximize
        self.backend = backend

    @property
    def players(self) -> tuple[str, ...]:
        """The players' names, in the order of flat vectors."""
        return self._players.names

    def parameters(self, player: str | None = None) -> list[Any]:
        """The trainable parameters of one player or of all, in the order of flat vectors."""
        players = self.players if player is None else [self._players.require(player)]
        return [parameter for name in players for parameter in self._players.owned(name) if parameter.requires_grad]

    def linearize(self, *batch: Any, backend: BackendChoice | None = None) -> Linearization:
        """Call the loss once on ``batch``. Use the result in a ``with`` block, which frees its graphs.

        ``backend`` overrides the game's for this point.
        """
        chosen = resolve(self.backend if backend is None else backend)
        return Linearization(self._players, lambda: self.loss(*batch), self.maximize, chosen)

    def _with_loss(self, loss: Callable[..., Any]) -> "Game":
        twin = copy.copy(self)
        twin.loss = loss
        return twin

    def _preserved(self) -> AbstractContextManager[None]:
        """A block whose evaluations leave no trace in buffers or in the random state."""
        return preserved(self._players.modules, self._players.layout().device)
