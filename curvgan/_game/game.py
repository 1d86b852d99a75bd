"""Players and the loss that couples them."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from curvgan._backends import BackendChoice, resolve
from curvgan._backends.protocol import Backend
from curvgan._errors import CurvganError
from curvgan._evaluation.state import preserved
from curvgan._game.linearization import Linearization
from curvgan._game.players import Player, Players
from curvgan._ranks import Ranks


class Game:
    """A differentiable game, in which each player minimises its own loss.

    Args:
        players: Two or more, by name. Each is a module, a parameter, or several of them.
        loss: Takes a batch. Returns a scalar or ``{player: scalar}``, or the pair ``(that, aux)``.
        maximize: For a scalar loss, the player who maximises it. This declares the game zero-sum.
        backend: ``"auto"``, a name from ``curvgan.BACKENDS``, or a ``curvgan.FiniteDifference``.
        distributed: While ``torch.distributed`` is initialised, average losses, gradients and products over its ranks.
    """

    def __init__(
        self,
        players: Mapping[str, Player],
        loss: Callable[..., Any],
        *,
        maximize: str | None = None,
        backend: BackendChoice = "auto",
        distributed: bool = True,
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
        self.distributed = distributed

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
        return self._point(partial(self.loss, *batch), resolve(self.backend if backend is None else backend))

    def _point(self, loss: Callable[[], Any], backend: Backend, wanted: Sequence[str] = ()) -> Linearization:
        """``wanted`` names the players whose gradients will be taken, if not all."""
        return Linearization(self._players, loss, self.maximize, backend, self._ranks(), wanted or self.players)

    def _ranks(self) -> Ranks:
        first = next(iter(self._players.owned(self.players[0])), torch.empty(0))
        return Ranks(first.device, enabled=self.distributed)

    def _alone(self) -> "Game":
        """This game without the other ranks, for tools that one rank may run by itself."""
        twin = copy.copy(self)
        twin.distributed = False
        return twin

    def _preserved(self) -> AbstractContextManager[None]:
        """A block whose evaluations leave no trace in buffers or in the random state."""
        return preserved(self._players.modules, self._players.layout().device)
