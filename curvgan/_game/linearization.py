"""A game's field and Jacobian at one point."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from curvgan._backends import BackendChoice, resolve
from curvgan._backends.protocol import Derivatives
from curvgan._errors import CurvganError, NotFiniteError
from curvgan._evaluation.closure import Evaluation
from curvgan._evaluation.state import Fingerprint, Snapshot
from curvgan._game import outputs
from curvgan._game.connections import Connections
from curvgan._layout import Layout, Pieces
from curvgan._linalg.operator import Operator
from curvgan._ranks import Ranks

if TYPE_CHECKING:
    from curvgan._game.game import Game

# For each row player, the column players whose blocks are present.
Pattern = Mapping[str, Sequence[str]]


class Linearization:
    """One evaluation of a game's losses, from ``Game.linearize``. Every product refers to that same evaluation.

    Attributes:
        players: The players' names, in the order of flat vectors.
        losses: Each player's loss, detached.
        aux: What the loss returned beside the losses, detached, or ``None``.
    """

    def __init__(
        self,
        game: Game,
        loss: Callable[[], Any],
        backend: BackendChoice | None = None,
        wanted: Sequence[str] = (),
        snapshot: Snapshot | None = None,
    ) -> None:
        """``wanted`` names the players whose gradients will be taken, if not all."""
        players, maximize, how = game.members, game.maximize, resolve(game.backend if backend is None else backend)
        self._members, self._layout = players, players.layout()
        self._ranks = ranks = Ranks(self._layout.device, enabled=game.distributed)
        self.zero_sum = maximize is not None
        self.products = 0
        self.players = players.names
        # Each player's loss is a sign times one of the evaluated scalars.
        self._scalar = {name: 0 if self.zero_sum else number for number, name in enumerate(self.players)}
        self._sign = {name: -1 if name == maximize else 1 for name in self.players}
        aux = []

        def closure() -> list[Tensor]:
            scalars, extra = outputs.read(loss(), players.names, maximize)
            aux.append(extra)
            return scalars

        evaluation = Evaluation(
            closure, self._layout.parameters, snapshot or Snapshot(players.modules), players.module_names()
        )
        try:
            with ranks.together():
                self._derivatives: Derivatives | None = how.run(evaluation, how.rules)
                self.losses = {p: self._sign[p] * evaluation.losses[self._scalar[p]].detach() for p in self.players}
                self._require_finite_losses()
                self._connections = Connections(self._layout, {p: evaluation.reach[n] for p, n in self._scalar.items()})
                self._connections.vet_calls(players, evaluation.called, wanted or self.players)
            self._fingerprint = Fingerprint(self._layout.parameters)
            self._join_ranks()
        except BaseException:
            self._derivatives = None
            evaluation.losses = ()
            evaluation.snapshot.restore()
            raise
        self.aux: Any = aux.pop()
        self._dtypes = evaluation.dtypes

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the graphs. Leaving the ``with`` block does this."""
        self._derivatives = None

    def grad(self, player: str, wrt: str | None = None) -> Tensor:
        """The gradient of a player's loss in its own parameters, or in those of ``wrt``, flat and detached."""
        scalar, layout = self._scalar[self._members.require(player)], self._layout
        owner = [self._members.require(player if wrt is None else wrt)]

        def local() -> Tensor:
            return layout.join(self._open().gradient(scalar, layout.indices(owner)), owner).mul_(self._sign[player])

        return self._checked("gradient", partial(self._ranks.average, local))

    def field(self) -> Tensor:
        """Every player's own gradient, joined."""
        return self._checked("gradient", partial(self._gradient, self.players))

    def block(self, row: str, column: str) -> Operator:
        """The derivative of the ``row`` player's gradient in the ``column`` player's parameters."""
        return self._operator({self._members.require(row): [self._members.require(column)]}, [column])

    def jacobian(self, *, off_diagonal: bool = False) -> Operator:
        """The derivative of the field. With ``off_diagonal``, each player's own Hessian is left out."""
        pattern = {row: [c for c in self.players if c != row or not off_diagonal] for row in self.players}
        return self._operator(pattern, self.players)

    def split(self, vector: Tensor) -> dict[str, Tensor]:
        """Each player's part of a flat vector over all players, as a view."""
        return self._layout.parts(vector)

    def _operator(self, pattern: Pattern, columns: Sequence[str]) -> Operator:
        self._open()
        self._connections.vet_blocks(pattern)

        def shared(product: Callable[..., Tensor], vector: Tensor) -> Tensor:
            compute = partial(self._ranks.average, partial(product, pattern, columns, vector))
            return self._checked("product", compute, vector)

        layout = self._layout
        return Operator(
            partial(shared, self._product),
            partial(shared, self._transposed_product),
            shape=(layout.size(pattern), layout.size(columns)),
            dtype=layout.dtype,
            device=layout.device,
        )

    def _gradient(self, players: Sequence[str]) -> Tensor:
        def local() -> Tensor:
            pieces: Pieces = {}
            for scalar in dict.fromkeys(self._scalar[player] for player in players):
                sharing = [player for player in players if self._scalar[player] == scalar]
                pieces |= self._open().gradient(scalar, self._layout.indices(sharing))
            return self._signed(self._layout.join(pieces, players), players)

        return self._ranks.average(local)

    def _passes(self, pattern: Pattern) -> list[tuple[int, tuple[int, ...], tuple[int, ...]]]:
        """The scalar, rows and columns of each pass. Rows with the same scalar and the same columns share one."""
        groups: dict[tuple[int, tuple[int, ...]], list[str]] = {}
        for row, present in pattern.items():
            groups.setdefault((self._scalar[row], self._layout.indices(present)), []).append(row)
        return [(scalar, self._layout.indices(rows), columns) for (scalar, columns), rows in groups.items()]

    def _product(self, pattern: Pattern, columns: Sequence[str], vector: Tensor) -> Tensor:
        """Row i is ``grad_i <grad loss_i, v>``."""
        v = self._layout.split(vector, columns)
        pieces: Pieces = {}
        for scalar, rows, present in self._passes(pattern):
            pieces |= self._hessian_product({scalar: {i: v[i] for i in present}}, rows)
        return self._signed(self._layout.join(pieces, pattern), list(pattern))

    def _transposed_product(self, pattern: Pattern, columns: Sequence[str], vector: Tensor) -> Tensor:
        """Column j is ``grad_j sum_i <grad_i loss_i, u_i>``. Columns with the same rows share a pass."""
        layout = self._layout
        flips = any(self._sign[row] < 0 for row in pattern)
        u = layout.split(self._signed(vector.clone(), list(pattern)) if flips else vector, pattern)
        passes: dict[tuple[str, ...], list[str]] = {}
        for column in columns:
            passes.setdefault(tuple(row for row in pattern if column in pattern[row]), []).append(column)
        pieces: Pieces = {}
        for rows, targets in passes.items():
            vectors: dict[int, Pieces] = {}
            for row in rows:
                vectors.setdefault(self._scalar[row], {}).update({i: u[i] for i in layout.indices([row])})
            pieces |= self._hessian_product(vectors, layout.indices(targets))
        return layout.join(pieces, columns)

    def _hessian_product(self, vectors: Mapping[int, Pieces], wrt: Sequence[int]) -> Pieces:
        self.products += 1
        if torch.float16 in self._dtypes:  # too narrow a range for a very short or long vector
            lengths = [piece.double().norm() for vector in vectors.values() for piece in vector.values()]
            length = float(torch.stack(lengths).norm()) or 1.0
            unit = {loss: _scaled(vector, 1 / length) for loss, vector in vectors.items()}
            result = _scaled(self._open().hessian_product(unit, wrt), length)
        else:
            result = self._open().hessian_product(vectors, wrt)
        if not result:
            self._connections.note_empty(wrt, {index for vector in vectors.values() for index in vector})
        return result

    def _signed(self, vector: Tensor, players: Sequence[str]) -> Tensor:
        """Negate the maximiser's part in place."""
        for player, part in self._layout.parts(vector, players).items():
            if self._sign[player] < 0:
                part.neg_()
        return vector

    def _join_ranks(self) -> None:
        if not self._ranks.agree(self._fingerprint.checksum):
            raise CurvganError(
                "The ranks hold different weights, so their derivatives cannot be averaged. Build the models from one "
                "seed, or create the optimizer first, which copies rank 0's. For separate games pass distributed=False."
            )
        if self._ranks.size > 1:
            means = self._ranks.average(lambda: torch.stack(list(self.losses.values())))
            self.losses = dict(zip(self.players, means, strict=True))

    def _checked(self, what: str, compute: Callable[[], Tensor], vector: Tensor | None = None) -> Tensor:
        self._open()
        if not self._fingerprint.matches():
            raise CurvganError(
                "The weights have changed since this point was linearized, so its derivatives are stale. "
                "Take every product before the optimizer's step, or linearize again."
            )
        result = compute()
        if all_finite([result]):
            return result
        if vector is not None and not all_finite([vector]):
            raise NotFiniteError("The vector holds NaN or infinity. Pass a finite one.")
        raise NotFiniteError(
            f"The {what} is not finite, though the loss is. Look for a power, a log or a division at zero, and put an "
            "epsilon there; curvgan.check names the layer."
        )

    def _open(self) -> Derivatives:
        if self._derivatives is None:
            raise CurvganError(
                "This point is closed and its graphs are freed. Use it and its operators inside the "
                "`with game.linearize(...)` block, or linearize again."
            )
        return self._derivatives

    def _require_finite_losses(self) -> None:
        for player, loss in self.losses.items():
            if not loss.isfinite():
                raise NotFiniteError(
                    f"The loss of {player!r} is not finite ({float(loss)}). Look for NaN or infinity in the batch "
                    "and the weights, and for a log or a division at zero; compute losses from logits."
                )


class Point(Linearization):
    """For the package's own optimizers and tools. They own the point and judge the results, so nothing is checked."""

    @property
    def layout(self) -> Layout:
        return self._layout

    @property
    def connections(self) -> Connections:
        return self._connections

    @property
    def dtypes(self) -> set[torch.dtype]:
        """Of the parameters, and of the results that are differentiated."""
        return {self._layout.dtype, *self._dtypes}

    @property
    def derivatives(self) -> Derivatives:
        return self._open()

    def gradients(self, players: Sequence[str]) -> Tensor:
        return self._gradient(players)

    def prepare(self, pattern: Pattern) -> None:
        """Do now the work that the first product with these blocks would do for all later ones."""
        for scalar, rows, columns in self._passes(pattern):
            self._open().prepare(scalar, rows, columns)

    def _checked(self, what: str, compute: Callable[[], Tensor], vector: Tensor | None = None) -> Tensor:
        return compute()


def _scaled(pieces: Pieces, factor: float) -> Pieces:
    return {index: (piece.double() * factor).to(piece.dtype) for index, piece in pieces.items()}


def all_finite(tensors: Sequence[Tensor]) -> bool:
    extremes = [extreme for tensor in tensors if tensor.numel() for extreme in tensor.aminmax()]
    return not extremes or bool(torch.stack(extremes).isfinite().all())
