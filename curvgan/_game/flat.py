"""Gradients and products on flat vectors over players, from a backend's derivatives of the evaluated scalars."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from curvgan._backends.protocol import Derivatives, GaussNewton, Movable, Splittable
from curvgan._torch.layout import Layout, Pieces
from curvgan._torch.private.modes import in_trace
from curvgan.linalg._solvers import length

HESSIAN = "hessian"
GAUSS_NEWTON = "gauss-newton"
Names = tuple[str, ...]
Indices = tuple[int, ...]
# A pattern lists, for each row player, the column players whose blocks are present.
Pattern = Mapping[str, Sequence[str]]
# A formula takes a Flat, then settings, and then tensors.
Formula = Callable[..., Tensor | Sequence[Tensor]]
_Multiply = Callable[[Mapping[int, Pieces], Sequence[int]], Pieces]


class Flat:
    """Gradients and products for one microbatch on one rank.

    Attributes:
        products: The number of passes through second derivatives so far.
        empty: The rows and the columns of the passes that had no term at all.
    """

    def __init__(self, derivatives: Derivatives, layout: Layout, maximize: str | None, is_half: bool) -> None:
        self._derivatives = derivatives
        self._layout = layout
        self._maximize = maximize
        self._is_half = is_half
        # Each player's loss is one of the scalars, or for the maximiser its negative.
        self._scalar = {name: number if maximize is None else 0 for number, name in enumerate(layout.players)}
        self.products = 0
        self.empty: list[tuple[Sequence[int], set[int]]] = []

    def split(self, vector: Tensor, players: Names = ()) -> dict[str, Tensor]:
        return self._layout.parts(vector, players)

    def block(self, row: str, column: str) -> Callable[[Tensor], Tensor]:
        return partial(self.product, {row: (column,)}, (column,))

    def gradient(self, players: Names) -> Tensor:
        pieces: Pieces = {}
        for scalar in dict.fromkeys(self._scalar[player] for player in players):
            sharing = [player for player in players if self._scalar[player] == scalar]
            pieces |= self._derivatives.gradient(scalar, self._layout.indices(sharing))
        return self._signed(pieces, players)

    def cross_gradient(self, player: str, wrt: Names) -> Tensor:
        """Return the gradient of one player's loss in the parameters of these players, from one pass."""
        gradient = self._layout.join(self._derivatives.gradient(self._scalar[player], self._layout.indices(wrt)), wrt)
        return gradient.neg_() if player == self._maximize else gradient

    def product(self, pattern: Pattern, columns: Names, vector: Tensor) -> Tensor:
        """Multiply the pattern's blocks by a vector. Row i of the result is ``grad_i <grad loss_i, v>``."""
        v = self._layout.split(vector, columns)
        pieces: Pieces = {}
        for scalar, rows, present in self._passes(pattern):
            pieces |= self._hessian_product({scalar: {i: v[i] for i in present}}, rows)
        return self._signed(pieces, tuple(pattern))

    def transposed_product(self, pattern: Pattern, columns: Names, vector: Tensor) -> Tensor:
        """Multiply by the transpose.

        Part j of the result is ``grad_j sum_i <grad_i loss_i, u_i>``, and columns with the same rows share a pass.
        """
        layout = self._layout
        parts = layout.parts(vector, tuple(pattern)).items()
        u = {row: layout.split(-part if row == self._maximize else part, [row]) for row, part in parts}
        passes: dict[Names, list[str]] = {}
        for column in columns:
            if rows := tuple(row for row in pattern if column in pattern[row]):
                passes.setdefault(rows, []).append(column)
        pieces: Pieces = {}
        for rows, targets in passes.items():
            vectors: dict[int, Pieces] = {}
            for row in rows:
                vectors.setdefault(self._scalar[row], {}).update(u[row])
            pieces |= self._hessian_product(vectors, layout.indices(targets))
        return layout.join(pieces, columns)

    def block_product(self, player: str, rows: Indices, columns: Indices, kind: str, vector: Tensor) -> Tensor:
        """Multiply by some rows and columns of the Hessian of one player's loss, or of its Gauss-Newton matrix."""
        layout = self._layout.regrouped(rows=rows, columns=columns)
        v = layout.split(vector, ["columns"])
        scalar = self._scalar[player]
        if kind == GAUSS_NEWTON:
            matrix = self._split(player)
            pieces = self._hessian_product({scalar: v}, rows, lambda own, wrt: matrix.product(own[scalar], wrt))
        else:
            # One gradient of the whole player serves all its layers, which might otherwise each take a pass.
            self._derivatives.prepare(scalar, rows, self._layout.indices(self._layout.owners(columns)))
            pieces = self._hessian_product({scalar: v}, rows)
        self.empty.clear()  # Two layers may well be unconnected where their players are not.
        product = layout.join(pieces, ["rows"])
        return -product if player == self._maximize else product

    def flaw_of_split(self, player: str) -> list[Any]:
        return [self._split(player).flaw()]

    def _split(self, player: str) -> GaussNewton:
        layout = self._layout
        derivatives = cast(Splittable, self._derivatives)
        return derivatives.split(self._scalar[player], layout.players.index(player), layout.indices([player]))

    def unrolled_gradient(self, leader: str, follower: str, steps: int, scale: float, factor: Tensor) -> list[Tensor]:
        """Return the leader's total derivative after the follower's steps of ``scale * factor``, and its validity."""
        layout = self._layout
        rate = factor * (-scale if follower == self._maximize else scale)
        pieces, is_valid = cast(Movable, self._derivatives).descended(
            self._scalar[leader],
            layout.indices([leader]),
            self._scalar[follower],
            layout.indices([follower]),
            rate,
            steps,
        )
        return [self._signed(pieces, (leader,)), is_valid]

    def prepare(self, pattern: Pattern) -> None:
        for scalar, rows, columns in self._passes(pattern):
            self._derivatives.prepare(scalar, rows, columns)

    def _passes(self, pattern: Pattern) -> list[tuple[int, tuple[int, ...], tuple[int, ...]]]:
        """Return the scalar, rows and columns of each pass.

        Rows with the same scalar and the same columns share one.
        """
        groups: dict[tuple[int, tuple[int, ...]], list[str]] = {}
        for row, present in pattern.items():
            if present:
                groups.setdefault((self._scalar[row], self._layout.indices(present)), []).append(row)
        return [(scalar, self._layout.indices(rows), columns) for (scalar, columns), rows in groups.items()]

    def _hessian_product(
        self, vectors: Mapping[int, Pieces], wrt: Sequence[int], multiply: _Multiply | None = None
    ) -> Pieces:
        multiply = multiply or self._derivatives.hessian_product
        self.products += 1
        # Float16 has too narrow a range for a very short or long vector, so the vector is normalised.
        if self._is_half:
            size = length(torch.stack([length(p) for vector in vectors.values() for p in vector.values() if p.numel()]))
            size = torch.where(size == 0, 1, size)
            unit = {loss: _scaled(vector, 1 / size) for loss, vector in vectors.items()}
            result = _scaled(multiply(unit, wrt), size)
        else:
            result = multiply(vectors, wrt)
        if not result:
            self.empty.append((wrt, {index for vector in vectors.values() for index in vector}))
        return result

    def _signed(self, pieces: Pieces, players: Names) -> Tensor:
        """Join the pieces into one vector, with the maximiser's part negated."""
        if self._maximize is None or self._maximize not in players:
            return self._layout.join(pieces, players)
        if in_trace():  # In compiled code the negations are fused into the copies.
            flipped = self._layout.indices([self._maximize])
            return self._layout.join({i: -piece if i in flipped else piece for i, piece in pieces.items()}, players)
        whole = self._layout.join(pieces, players)
        self._layout.parts(whole, players)[self._maximize].neg_()
        return whole


class Task(NamedTuple):
    """A call of ``formula(flat, *settings, *tensors)`` that may be compiled.

    The formula must read nothing but those arguments, and write nothing.
    """

    formula: Formula
    settings: tuple[object, ...]
    layout: Layout
    maximize: str | None
    is_half: bool

    @property
    def key(self) -> str:
        return f"{self.formula.__qualname__} {self.settings!r} {self.layout.form} {self.maximize!r} {self.is_half}"

    def portable(self) -> "Task":
        return self._replace(layout=self.layout.without_parameters())

    def __call__(self, derivatives: Derivatives, tensors: Sequence[Tensor]) -> list[Any]:
        """Return the formula's tensors, followed by the ``products`` and the ``empty`` passes that ``Flat`` has
        counted.
        """
        flat = Flat(derivatives, self.layout, self.maximize, self.is_half)
        found = self.formula(flat, *self.settings, *tensors)
        return [*([found] if isinstance(found, Tensor) else found), flat.products, flat.empty]


def _scaled(pieces: Pieces, factor: Tensor) -> Pieces:
    return {index: (piece.to(factor.dtype) * factor).to(piece.dtype) for index, piece in pieces.items()}
