"""Players and the loss that couples them."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from curvgan._backends import BackendChoice, resolve, with_timed_kernels
from curvgan._core.errors import CurvganError
from curvgan._game.batches import SeparateLosses, bind
from curvgan._game.linearization import Linearization
from curvgan._game.players import Player, Players
from curvgan._torch.intercept import on_each_module
from curvgan._torch.switches.interrupts import interruptible
from curvgan._torch.undo.snapshot import Snapshot


class Game:
    """A differentiable game: several *players*, such as a generator and a critic, that each minimise their own loss.

    Args:
        players: Two or more, by name. Each is a module, a parameter, or a list or dict of them.
        loss: A function of the batch. It returns a scalar or a dict ``{player: scalar}``, or a pair of that and any
            ``aux`` value. It may also be a dict with one function for each player, of which ``Alternating`` calls only
            the one whose turn it is.
        maximize: For a scalar loss, the player who maximises it. This declares the game zero-sum.
        backend: How second derivatives are computed: ``"auto"``, a name from ``curvgan.BACKENDS``, or a
            ``curvgan.Compiled`` or ``curvgan.FiniteDifference`` object.
        distributed: While ``torch.distributed`` is initialised, average losses, gradients and products over its ranks.

    Attributes:
        members: The modules and bare parameters that were given, by path.

    Examples:
        >>> game = curvgan.Game({"G": G, "D": D}, lambda x, z: D(G(z)).mean() - D(x).mean(), maximize="G")
        >>> game.players
        ('G', 'D')
    """

    _least_players = 2

    def __init__(
        self,
        players: Mapping[str, Player],
        loss: Callable[..., Any] | Mapping[str, Callable[..., Any]],
        *,
        maximize: str | None = None,
        backend: BackendChoice = "auto",
        distributed: bool = True,
    ) -> None:
        are_named = isinstance(players, Mapping) and all(isinstance(name, str) for name in players)
        if not are_named or len(players) < self._least_players:
            raise CurvganError(
                "A game needs two players or more, by name: Game({'G': G, 'D': D}, loss, ...). For one network, use "
                "curvgan.hessian(loss_fn, module), or curvgan.profile(step, *batch)."
            )
        self.members = Players(players)
        self._set_up(loss, maximize, backend, distributed)

    def _set_up(
        self,
        loss: Callable[..., Any] | Mapping[str, Callable[..., Any]],
        maximize: str | None,
        backend: BackendChoice,
        distributed: bool,
    ) -> None:
        if isinstance(loss, Mapping):
            if set(loss) != set(self.players) or not all(map(callable, loss.values())) or maximize is not None:
                raise CurvganError(
                    f"A dict of losses needs one function for each of {list(self.players)}, and no maximize=. For "
                    "losses that are already computed use curvgan.linearize."
                )
            loss = SeparateLosses({player: loss[player] for player in self.players})
        if not callable(loss):
            raise CurvganError(
                f"The loss is a {type(loss).__name__}, not a function. Pass one, such as lambda: D(G(z)).mean()."
            )
        if maximize is not None:
            self.members.require(maximize)
            if len(self.players) != 2:
                raise CurvganError(
                    f"maximize= declares a zero-sum game of two players, but there are {len(self.players)}. "
                    "Remove it, and return a dict {player: loss}."
                )
        resolve(backend)
        self.loss: Callable[..., Any] = loss
        self.maximize = maximize
        self.backend = backend
        self.distributed = distributed

    @property
    def players(self) -> tuple[str, ...]:
        """The players' names, in the order of flat vectors."""
        return self.members.names

    def parameters(self, player: str | None = None) -> list[Tensor]:
        """List the trainable parameters, in the order in which flat vectors hold them.

        Args:
            player: One player's name. By default all players are included.

        Returns:
            The parameters themselves, without the frozen ones.

        Examples:
            >>> base = torch.optim.Adam(game.parameters(), lr=2e-4)
        """
        players = self.players if player is None else [self.members.require(player)]
        return [parameter for name in players for parameter in self.members.owned(name) if parameter.requires_grad]

    @interruptible
    def linearize(self, *batch: object, backend: BackendChoice | None = None, **keywords: object) -> Linearization:
        """Call the loss once, and return its derivatives at the present weights.

        Args:
            *batch: The arguments of the loss, or one ``Microbatches``.
            backend: Overrides the game's backend for this call.
            **keywords: Further arguments of the loss.

        Returns:
            A *point*, which offers gradients and Hessian-vector products. Use it in a ``with`` block, which frees its
            graphs.

        Examples:
            >>> with game.linearize(real, z) as point:
            ...     mixed_product = point.block("G", "D") @ point.grad("D")
        """
        chosen = with_timed_kernels(self.backend if backend is None else backend)
        return Linearization(self, bind(self, batch, keywords), chosen)

    def replace(self, **changes: Any) -> "Game":
        """Make a game with the same players and other settings.

        Args:
            **changes: New values of ``loss``, ``maximize``, ``backend`` or ``distributed``.

        Returns:
            A new game. This one stays as it is.

        Examples:
            >>> game.replace(backend="autograd").backend
            'autograd'
        """
        settings = {name: getattr(self, name) for name in ("loss", "maximize", "backend", "distributed")}
        for name in sorted(changes.keys() - settings.keys()):
            raise CurvganError(
                f"replace cannot change {name!r}. It takes {', '.join(settings)}; other players need a new Game."
            )
        twin = copy.copy(self)
        Game._set_up(twin, **settings | changes)
        return twin

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Open a block that leaves no trace in the random state, or in the weights and buffers of the modules it calls.

        Returns:
            A context manager, which restores all of those at its end.

        Examples:
            >>> before = curvgan.analysis.weights(game)
            >>> with game.preserved():
            ...     info = curvgan.optim.CGD(game).step(real, z)
            >>> torch.equal(curvgan.analysis.weights(game), before)
            True
        """
        with (
            Snapshot(self.members.modules, self.members.layout().device, whole=True) as snapshot,
            on_each_module(lambda module, _: snapshot.keep_module(module)),
        ):
            snapshot.guard(list(self.members.paths()))
            yield
