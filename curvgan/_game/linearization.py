"""A game's gradients and second derivatives at one set of weights, as users see them."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, Literal, Self

from torch import Tensor

from curvgan._backends import BackendChoice
from curvgan._core.errors import CurvganError, NotFiniteError
from curvgan._game.batches import Loss
from curvgan._game.definition import GameDefinition
from curvgan._game.finite import all_finite, extremes_of, values_of
from curvgan._game.flat import GAUSS_NEWTON, HESSIAN, Flat, Formula, Indices, Names, Pattern
from curvgan._game.mean_loss import MeanLoss
from curvgan._game.parts import Name, Part, part_named
from curvgan._game.players import Roster
from curvgan._torch.switches.interrupts import interruptible
from curvgan._torch.undo.snapshot import Snapshot
from curvgan.linalg._operator import Operator

Kind = Literal["hessian", "gauss-newton"]


class Linearization:
    """A game at one set of weights and on one batch, which the manual calls a *point*.

    ``Game.linearize`` returns one. It calls the loss once, and every gradient and Hessian-vector product refers to
    that same call, with its random draws. Use it in a ``with`` block, which frees the autograd graphs at its end.

    Attributes:
        players: The players' names, in the order in which flat vectors hold them.
        movers: The players who are about to move. That is all of them, except during a turn of ``Alternating``.
        losses: Each player's loss, detached.
        aux: What the loss returned beside the losses, detached, or ``None``. For microbatches, a list of those.
        zero_sum: Whether the game was declared zero-sum with ``maximize=``.

    Examples:
        >>> with game.linearize(real, z) as point:
        ...     correction = point.jacobian().T @ point.field()
        >>> point.products
        1
    """

    _checking = True

    def __init__(
        self,
        game: GameDefinition,
        loss: Loss | Callable[[], object],
        backend: BackendChoice | None = None,
        wanted: Sequence[str] = (),
        snapshot: Snapshot | None = None,
        roster: Roster | None = None,
    ) -> None:
        loss = loss if isinstance(loss, Loss) else Loss([loss])
        self._mean_loss = MeanLoss(game, loss, backend, wanted, snapshot, roster, is_checked=self._checking)
        self._members = game.members
        self._layout = self._mean_loss.layout
        self.players: tuple[str, ...] = game.players
        self.movers: tuple[str, ...] = game.players
        self.zero_sum: bool = game.maximize is not None
        self.losses: dict[str, Tensor] = self._mean_loss.losses
        self.aux: Any = self._mean_loss.aux

    @property
    def products(self) -> int:
        """The number of Hessian-vector products that have been taken at this point."""
        return self._mean_loss.products

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the autograd graphs. Leaving the ``with`` block does the same.

        Examples:
            >>> game.linearize(real, z).close()
        """
        self._mean_loss.close()

    def grad(self, player: Name, wrt: Name | None = None) -> Tensor:
        """Return the gradient of one player's loss.

        Args:
            player: The player whose loss is differentiated. A layer, as for ``block``, stands for its player's loss.
            wrt: The player or the layer in whose parameters it is differentiated. By default that is ``player`` itself.

        Returns:
            A flat, detached vector.

        Examples:
            >>> own = point.grad("D")
            >>> point.grad("G", wrt="D").shape == own.shape
            True
        """
        if player not in self.players or wrt not in (None, *self.players):
            owner = self._part(player).player
            part = self._part(player if wrt is None else wrt)
            return self._restricted(self.grad(owner, part.player), part)
        if wrt in (None, player) or self.zero_sum:
            own = self._checked("gradient", partial(self._mean_loss.gradient, (wrt or player,)))
            return own if wrt in (None, player) else own.neg_()
        self._mean_loss.connections.leaders.add(player)
        return self._checked("gradient", partial(self._mean_loss.mean, Flat.cross_gradient, (player, (wrt,))))

    def field(self) -> Tensor:
        """Return the game's *field* ``xi``: each player's gradient of its own loss, one after the other.

        Returns:
            A flat, detached vector over all players.

        Examples:
            >>> torch.equal(point.field(), torch.cat([point.grad("G"), point.grad("D")]))
            True
        """
        return self._checked("gradient", partial(self._mean_loss.gradient, self.players))

    def block(self, row: Name, column: Name, *, kind: Kind = "hessian") -> Operator:
        """Return one block of the game's Jacobian: the derivative of one player's gradient in another's parameters.

        In a player's place you may name a module inside it by the path that a profile shows, such as ``"D.main.2"``, a
        parameter by its path, or a list of such paths. A module stands for its trainable ``parameters()``, in order.

        Args:
            row: The player or the layer whose gradient is differentiated.
            column: The one in whose parameters it is differentiated. If that is ``row``, the block is a Hessian.
            kind: ``"gauss-newton"`` gives that part of a player's Hessian instead, as ``curvgan.hessian`` describes.

        Returns:
            An operator that takes a flat vector of the column's size.

        Examples:
            >>> mixed_product = point.block("G", "D") @ point.grad("D")
            >>> between_layers = point.block("G.main.0", "D.main.2") @ point.grad("D.main.2")
        """
        if kind == HESSIAN and row in self.players and column in self.players:
            return self._operator({row: (column,)}, (column,))
        if kind not in (HESSIAN, GAUSS_NEWTON):
            raise CurvganError(f"kind must be {HESSIAN!r} or {GAUSS_NEWTON!r}, not {kind!r}.")
        return self._between(self._part(row), self._part(column), kind)

    def jacobian(
        self, *, off_diagonal: bool = False, rows: Collection[str] | None = None, columns: Collection[str] | None = None
    ) -> Operator:
        """Return the game's Jacobian ``J``, which is the derivative of the field in all parameters.

        Args:
            off_diagonal: Replace each player's own Hessian by zeros, so that only the mixed blocks remain.
            rows: Keep only these players' rows. The others become zeros, which cost nothing.
            columns: Keep only these players' columns.

        Returns:
            A square operator on flat vectors over all players.

        Examples:
            >>> J = point.jacobian()
            >>> rotation = 0.5 * (J - J.T)
        """
        pattern = dict.fromkeys(self.players, self.players)
        if off_diagonal:
            pattern = {row: tuple(column for column in self.players if column != row) for row in self.players}
        if rows is not None:
            kept = self._players_among(rows)
            pattern = {row: present if row in kept else () for row, present in pattern.items()}
        if columns is not None:
            kept = self._players_among(columns)
            pattern = {row: tuple(filter(kept.__contains__, present)) for row, present in pattern.items()}
        return self._operator(pattern, self.players)

    def _players_among(self, names: Collection[str]) -> set[str]:
        return set(map(self._members.require, [names] if isinstance(names, str) else names))

    def split(self, vector: Tensor) -> dict[str, Tensor]:
        """Divide a flat vector among the players.

        Args:
            vector: A flat vector over all players.

        Returns:
            A view of each player's part, by the player's name.

        Examples:
            >>> list(point.split(point.field()))
            ['G', 'D']
        """
        return self._layout.parts(self._whole(vector))

    def unflatten(self, vector: Tensor) -> dict[str, Tensor]:
        """Divide a flat vector among the trainable parameters.

        Args:
            vector: A flat vector over all players.

        Returns:
            A view in each parameter's shape, by the parameter's path, such as ``"D.main.0.weight"``.

        Examples:
            >>> norms = {path: part.norm() for path, part in point.unflatten(point.field()).items()}
        """
        pieces = self._layout.split(self._whole(vector), self.players)
        return dict(zip(self._mean_loss.roster.paths, pieces.values(), strict=True))

    def join(self, parts: Mapping[str, Tensor | float] | float) -> Tensor:
        """Build a flat vector over all players.

        Args:
            parts: One number for all entries, or a flat vector or a number for each player. A player who is left out
                gets zeros.

        Returns:
            A new vector.

        Examples:
            >>> only_the_critic = point.join({"D": point.grad("D")})
        """
        whole = self._layout.empty(self.players)
        if not isinstance(parts, Mapping):
            return whole.fill_(parts)
        given = {self._members.require(player): part for player, part in parts.items()}
        for player, own in self._layout.parts(whole).items():
            part = given.get(player, 0)
            if not isinstance(part, Tensor):
                own.fill_(part)
            elif part.dim() and part.shape != own.shape:
                raise CurvganError(
                    f"The part of {player!r} has shape {tuple(part.shape)}, not ({len(own)},). Pass a flat one."
                )
            else:
                own.copy_(part.detach())
        return whole

    def scaled(self, strength: Mapping[str, float] | float, vector: Tensor) -> Tensor:
        """Multiply a flat vector by a factor that may differ between the players.

        Args:
            strength: One number, or a number for each player.
            vector: A flat vector over all players.

        Returns:
            A new vector.

        Examples:
            >>> move = point.scaled({"G": 1e-4, "D": 4e-4}, point.field())
        """
        return (self.join(strength) if isinstance(strength, Mapping) else strength) * self._whole(vector)

    def _whole(self, vector: Tensor) -> Tensor:
        if not isinstance(vector, Tensor) or vector.shape != (self._layout.size(self.players),):
            raise CurvganError(f"This needs a flat tensor over all players, of size {self._layout.size(self.players)}.")
        return vector

    def _part(self, name: Name) -> Part:
        return part_named(name, self._members, self._mean_loss.roster)

    def _restricted(self, vector: Tensor, part: Part) -> Tensor:
        """Return a part's entries of a flat vector over its player."""
        pieces = self._layout.split(vector, [part.player])
        return self._layout.regrouped(part=part.indices).join(pieces, ["part"])

    def _between(self, rows: Part, columns: Part, kind: str) -> Operator:
        mean_loss = self._mean_loss
        layout = self._layout
        mean_loss.require_open()
        mean_loss.connections.vet_blocks({rows.player: (columns.player,)})
        if kind == GAUSS_NEWTON and rows.player != columns.player:
            raise CurvganError(
                f"A Gauss-Newton matrix belongs to one player, but the rows are of {rows.player!r} and the columns of "
                f"{columns.player!r}. Name that player, or layers of it, for both."
            )
        if kind == GAUSS_NEWTON:
            mean_loss.prepare_split(rows.player)

        def multiply(wanted: Indices, given: Indices, vector: Tensor) -> Tensor:
            if kind == GAUSS_NEWTON:
                return mean_loss.gauss_newton_product(rows.player, wanted, given, vector)
            return mean_loss.mean(Flat.block_product, (rows.player, wanted, given, kind), vector)

        def product(wanted: Part, given: Part, vector: Tensor) -> Tensor:
            if not mean_loss.is_compiled:
                return multiply(wanted.indices, given.indices, vector)
            # Each pair of layers would need code of its own, so all of them share that of the two players.
            padded = layout.join(layout.regrouped(part=given.indices).split(vector, ["part"]), [given.player])
            whole = multiply(layout.indices([wanted.player]), layout.indices([given.player]), padded)
            return self._restricted(whole, wanted)

        def checked_product(wanted: Part, given: Part, vector: Tensor) -> Tensor:
            return self._checked("product", partial(product, wanted, given, vector), vector)

        sizes = layout.regrouped(rows=rows.indices, columns=columns.indices)
        return Operator(
            partial(checked_product, rows, columns),
            partial(checked_product, columns, rows),
            shape=(sizes.size(["rows"]), sizes.size(["columns"])),
            dtype=layout.dtype,
            device=layout.device,
            is_symmetric=rows == columns,
            parameters=mean_loss.roster.shapes_of(rows.indices) if rows == columns else None,
        )

    def _operator(self, pattern: Pattern, columns: Names) -> Operator:
        self._mean_loss.require_open()
        self._mean_loss.connections.vet_blocks(pattern)

        def checked_product(formula: Formula, vector: Tensor) -> Tensor:
            compute = partial(self._mean_loss.mean, formula, (pattern, columns), vector)
            return self._checked("product", compute, vector)

        layout = self._layout
        is_square = tuple(pattern) == tuple(columns)
        return Operator(
            partial(checked_product, Flat.product),
            partial(checked_product, Flat.transposed_product),
            shape=(layout.size(pattern), layout.size(columns)),
            dtype=layout.dtype,
            device=layout.device,
            is_symmetric=is_square and len(columns) == 1,
            parameters=self._mean_loss.roster.shapes_of(layout.indices(columns)) if is_square else None,
        )

    @interruptible
    def _checked(self, what: str, compute: Callable[[], Tensor], vector: Tensor | None = None) -> Tensor:
        """Return ``compute()``, unless the weights have changed since the loss was called, or it is not finite."""
        self._mean_loss.require_open()
        fingerprint = self._mean_loss.fingerprint
        result = None
        intact = 0.0
        if fingerprint.has_the_same_versions():
            result = compute()
            # Both answers are read together, so that the host waits for the device only once.
            intact, *extremes = values_of([fingerprint.checksum.holds_on_device(), *extremes_of([result])])
        if result is None or not intact:
            raise CurvganError(
                "The weights have changed since this point was linearized, so its derivatives are stale. "
                "Take every product before the optimizer's step, or linearize again."
            )
        if not all(map(math.isfinite, extremes)):
            raise self._not_finite(what, vector)
        return result

    def _not_finite(self, what: str, vector: Tensor | None) -> NotFiniteError:
        if vector is not None and not all_finite([vector]):
            return NotFiniteError("The vector holds NaN or infinity. Pass a finite one.")
        usual_advice = "Look for a log or a division at zero; curvgan.check names the operator and the layer."
        advice = self._mean_loss.why_not_finite() or usual_advice
        return NotFiniteError(f"The {what} is not finite, though the loss is. {advice}")
