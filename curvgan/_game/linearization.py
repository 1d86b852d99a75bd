"""A game's field and Jacobian at one point."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from curvgan._backends.protocol import Backend, Derivatives
from curvgan._errors import CurvganError, NotFiniteError, warn
from curvgan._evaluation.closure import Evaluation
from curvgan._evaluation.state import Fingerprint
from curvgan._game import outputs
from curvgan._game.players import Players
from curvgan._layout import Pieces
from curvgan._linalg.operator import Operator

# For each row player, the column players whose blocks are present.
Pattern = Mapping[str, Sequence[str]]

RECONNECT = (
    "If the loss calls fake.detach() or makes fakes under no_grad, remove that: curvgan separates the players itself."
)


class Linearization:
    """One evaluation of a game's losses, from ``Game.linearize``. Every product refers to that same evaluation.

    Attributes:
        players: The players' names, in the order of flat vectors.
        losses: Each player's loss, detached.
        aux: What the loss returned beside the losses, detached, or ``None``.
    """

    def __init__(self, players: Players, loss: Callable[[], Any], maximize: str | None, backend: Backend) -> None:
        self._players = players
        self._layout = players.layout()
        self.players = players.names
        self.aux: Any = None
        # Each player's loss is a sign times one of the evaluated scalars.
        self._scalar = {name: number if maximize is None else 0 for number, name in enumerate(self.players)}
        self._sign = {name: -1 if name == maximize else 1 for name in self.players}
        aux = []

        def closure() -> list[Tensor]:
            scalars, extra = outputs.read(loss(), players.names, maximize)
            aux.append(extra)
            return scalars

        evaluation = Evaluation(closure, self._layout.parameters, players.modules, players.module_names())
        try:
            self._derivatives: Derivatives | None = backend(evaluation)
            self.losses = {p: self._sign[p] * evaluation.losses[self._scalar[p]].detach() for p in self.players}
            self._require_usable(evaluation)
        except BaseException:
            self._derivatives = None
            evaluation.losses = ()
            evaluation.state_before.restore()
            raise
        self.aux = aux.pop()
        self._reach = evaluation.reach
        self._dtypes = evaluation.dtypes
        self._empty_blocks: set[tuple[str, str]] = set()
        self._warned: set[str] = set()
        self._warn_if_never_called(evaluation)
        self._state_before = evaluation.state_before
        self._fingerprint = Fingerprint(self._layout.parameters)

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
        return self._operator({self._players.require(row): [self._players.require(column)]}, [column])

    def jacobian(self, *, off_diagonal: bool = False) -> Operator:
        """The derivative of the field. With ``off_diagonal``, each player's own Hessian is left out."""
        return self._operator(self._pattern(off_diagonal), self.players)

    def _pattern(self, off_diagonal: bool) -> Pattern:
        return {row: [c for c in self.players if c != row or not off_diagonal] for row in self.players}

    def _operator(self, pattern: Pattern, columns: Sequence[str]) -> Operator:
        self._open()
        self._warn_if_disconnected(pattern)
        layout = self._layout
        return Operator(
            lambda v: self._checked("product", partial(self._product, pattern, columns, v), v),
            lambda u: self._checked("product", partial(self._transposed_product, pattern, columns, u), u),
            shape=(layout.size(pattern), layout.size(columns)),
            dtype=layout.dtype,
            device=layout.device,
        )

    def _gradient(self, players: Sequence[str]) -> Tensor:
        pieces: Pieces = {}
        for scalar in dict.fromkeys(self._scalar[player] for player in players):
            sharing = [player for player in players if self._scalar[player] == scalar]
            pieces |= self._open().gradient(scalar, self._layout.indices(sharing))
        return self._signed(self._layout.join(pieces, players), players)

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
        pieces = [piece for vector in vectors.values() for piece in vector.values()]
        if torch.float16 in self._dtypes:  # too narrow a range for a very short or long vector
            length = torch.stack([torch.linalg.vector_norm(piece, dtype=torch.float64) for piece in pieces]).norm()
            scale = float(length) or 1.0
            unit = {
                loss: {i: (v.double() / scale).to(v.dtype) for i, v in vector.items()}
                for loss, vector in vectors.items()
            }
            result = {i: (p.double() * scale).to(p.dtype) for i, p in self._open().hessian_product(unit, wrt).items()}
        else:
            result = self._open().hessian_product(vectors, wrt)
        moved = {index for vector in vectors.values() for index in vector}
        if not result:
            rows, columns = (self._layout.owners(indices) for indices in (wrt, moved))
            self._empty_blocks.update(product(rows, columns))
            if not self._warned and rows.isdisjoint(columns) and len(self.players) == 2:
                self._warn(self.players[0], f"No term of the loss joins {self.players[0]!r} with {self.players[1]!r}")
        return result

    def _signed(self, vector: Tensor, players: Sequence[str]) -> Tensor:
        """Negate the maximiser's part in place."""
        for player, part in zip(players, vector.split([self._layout.size([p]) for p in players]), strict=True):
            if self._sign[player] < 0:
                part.neg_()
        return vector

    def _checked(self, what: str, compute: Callable[[], Tensor], vector: Tensor | None = None) -> Tensor:
        self._require_current()
        result = compute()
        require_finite(what, [result], [] if vector is None else [vector])
        return result

    def _open(self) -> Derivatives:
        if self._derivatives is None:
            raise CurvganError(
                "This point is closed and its graphs are freed. Use it and its operators inside the "
                "`with game.linearize(...)` block, or linearize again."
            )
        return self._derivatives

    def _require_current(self) -> None:
        self._open()
        if not self._fingerprint.matches():
            raise CurvganError(
                "The weights have changed since this point was linearized, so its derivatives are stale. "
                "Take every product before the optimizer's step, or linearize again."
            )

    def _require_usable(self, evaluation: Evaluation) -> None:
        for player, loss in self.losses.items():
            if not loss.isfinite():
                raise NotFiniteError(
                    f"The loss of {player!r} is not finite ({float(loss)}). Look for NaN or infinity in the batch "
                    "and the weights, and for a log or a division at zero; compute losses from logits."
                )

    def _warn_if_never_called(self, evaluation: Evaluation) -> None:
        used = {self._layout.parameters[index] for reach in self._reach for index in reach}
        for player, path, module in self._players.named_members():
            trainable = {parameter for parameter in module.parameters() if parameter.requires_grad}
            if trainable and used.isdisjoint(trainable) and evaluation.called.isdisjoint(map(id, module.modules())):
                self._warned.update(self.players)
                warn(
                    f"The loss never calls {path} ({type(module).__name__}), so it is disconnected and its derivatives "
                    f"are zero. Call this very module inside the loss, not a copy, or leave it out of {player!r}."
                )

    def _warn_if_disconnected(self, pattern: Pattern) -> None:
        for row, present in pattern.items():
            others = [column for column in present if column != row]
            for needed in ([row], others) if others else ():
                if self._reach[self._scalar[row]].isdisjoint(self._layout.indices(needed)):
                    self._warn(row, f"The loss of {row!r} does not depend on {' or '.join(map(repr, needed))}")

    def _warn(self, player: str, cause: str) -> None:
        if player not in self._warned:
            self._warned.add(player)
            warn(f"{cause}, so the mixed block is disconnected and zero. {RECONNECT}")


def require_finite(what: str, results: Sequence[Tensor], vectors: Sequence[Tensor] = ()) -> None:
    if _all_finite(results):
        return
    if not _all_finite(vectors):
        raise NotFiniteError("The vector holds NaN or infinity. Pass a finite one.")
    raise NotFiniteError(
        f"The {what} is not finite, though the loss is. Look for a root, a power, a log or a division at zero, and "
        "put an epsilon there; torch.autograd.detect_anomaly() shows the operator."
    )


def _all_finite(tensors: Sequence[Tensor]) -> bool:
    extremes = [extreme for tensor in tensors if tensor.numel() for extreme in tensor.aminmax()]
    return not extremes or bool(torch.stack(extremes).isfinite().all())
