"""A game's field and Jacobian at one point."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from curvgan._backends.protocol import Backend, Derivatives
from curvgan._errors import CurvganError, NotFiniteError
from curvgan._evaluation.closure import Evaluation
from curvgan._evaluation.state import Fingerprint
from curvgan._game import outputs
from curvgan._game.connections import Connections
from curvgan._game.players import Players
from curvgan._layout import Pieces
from curvgan._linalg.operator import Operator
from curvgan._ranks import Ranks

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
        players: Players,
        loss: Callable[[], Any],
        maximize: str | None,
        backend: Backend,
        ranks: Ranks,
        wanted: Sequence[str],
    ) -> None:
        self._players, self._ranks, self._wanted = players, ranks, wanted
        self._layout = players.layout()
        self._zero_sum = maximize is not None
        self._products = 0
        self.players = players.names
        # Each player's loss is a sign times one of the evaluated scalars.
        self._scalar = {name: 0 if self._zero_sum else number for number, name in enumerate(self.players)}
        self._sign = {name: -1 if name == maximize else 1 for name in self.players}
        aux = []

        def closure() -> list[Tensor]:
            scalars, extra = outputs.read(loss(), players.names, maximize)
            aux.append(extra)
            return scalars

        evaluation = Evaluation(closure, self._layout.parameters, players.modules, players.module_names())
        try:
            with ranks.together():
                self._derivatives: Derivatives | None = backend(evaluation)
                self.losses = {p: self._sign[p] * evaluation.losses[self._scalar[p]].detach() for p in self.players}
                self._require_finite_losses()
                self._connections = Connections(self._layout, {p: evaluation.reach[n] for p, n in self._scalar.items()})
                self._connections.vet_calls(players, evaluation.called, wanted)
            self._fingerprint = Fingerprint(self._layout.parameters)
            self._join_ranks()
        except BaseException:
            self._derivatives = None
            evaluation.losses = ()
            evaluation.state_before.restore()
            raise
        self.aux: Any = aux.pop()
        self._dtypes = evaluation.dtypes
        self._state_before = evaluation.state_before

    def __enter__(self) -> Linearization:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the graphs. Leaving the ``with`` block does this."""
        self._derivatives = None

    def grad(self, player: str) -> Tensor:
        """The gradient of a player's loss in its own parameters, flat and detached."""
        return self._checked("gradient", partial(self._gradient, [self._players.require(player)]))

    def field(self) -> Tensor:
        """Every player's own gradient, joined."""
        return self._checked("gradient", partial(self._gradient, self.players))

    def block(self, row: str, column: str) -> Operator:
        """The derivative of the ``row`` player's gradient in the ``column`` player's parameters."""
        return self._operator({self._players.require(row): [self._players.require(column)]}, [column], checked=True)

    def jacobian(self, *, off_diagonal: bool = False) -> Operator:
        """The derivative of the field. With ``off_diagonal``, each player's own Hessian is left out."""
        return self._operator(self._pattern(off_diagonal), self.players, checked=True)

    # An optimizer owns the point and checks its final step, so its products skip the checks and their waits.
    def _block(self, row: str, column: str) -> Operator:
        return self._operator({row: [column]}, [column], checked=False)

    def _jacobian(self, *, off_diagonal: bool = False) -> Operator:
        return self._operator(self._pattern(off_diagonal), self.players, checked=False)

    def _pattern(self, off_diagonal: bool) -> Pattern:
        return {row: [c for c in self.players if c != row or not off_diagonal] for row in self.players}

    def _operator(self, pattern: Pattern, columns: Sequence[str], *, checked: bool) -> Operator:
        self._open()
        self._connections.vet_blocks(pattern)

        def shared(product: Callable[..., Tensor], vector: Tensor) -> Tensor:
            compute = partial(self._ranks.average, partial(product, pattern, columns, vector))
            return self._checked("product", compute, vector) if checked else compute()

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

    def _cross_gradient(self, player: str, wrt: Sequence[str]) -> Tensor:
        """The gradient of one player's loss in other players' parameters."""
        layout, scalar = self._layout, self._scalar[player]
        flat = self._ranks.average(lambda: layout.join(self._open().gradient(scalar, layout.indices(wrt)), wrt))
        return self._sign[player] * flat

    def _passes(self, pattern: Pattern) -> list[tuple[int, tuple[int, ...], tuple[int, ...]]]:
        """The scalar, rows and columns of each pass. Rows with the same scalar and the same columns share one."""
        groups: dict[tuple[int, tuple[int, ...]], list[str]] = {}
        for row, present in pattern.items():
            groups.setdefault((self._scalar[row], self._layout.indices(present)), []).append(row)
        return [(scalar, self._layout.indices(rows), columns) for (scalar, columns), rows in groups.items()]

    def _prepare(self, pattern: Pattern) -> None:
        for scalar, rows, columns in self._passes(pattern):
            self._open().prepare(scalar, rows, columns)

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
        self._products += 1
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


def _scaled(pieces: Pieces, factor: float) -> Pieces:
    return {index: (piece.double() * factor).to(piece.dtype) for index, piece in pieces.items()}


def all_finite(tensors: Sequence[Tensor]) -> bool:
    extremes = [extreme for tensor in tensors if tensor.numel() for extreme in tensor.aminmax()]
    return not extremes or bool(torch.stack(extremes).isfinite().all())
