"""A game's field and Jacobian at one point."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from curvgan._backends import FIRST_ORDER, BackendChoice, resolve
from curvgan._backends.protocol import Derivatives
from curvgan._errors import CurvganError, NotFiniteError
from curvgan._evaluation.closure import Evaluation
from curvgan._evaluation.state import Fingerprint, Snapshot
from curvgan._game import outputs
from curvgan._game.batches import Loss
from curvgan._game.connections import Connections
from curvgan._layout import Layout, Pieces
from curvgan._ranks import Ranks
from curvgan._rules.marks import Kind, Mark
from curvgan._settings import interruptible
from curvgan.linalg._operator import Operator
from curvgan.linalg._solvers import length

if TYPE_CHECKING:
    from curvgan._game.game import Game

# For each row player, the column players whose blocks are present.
Pattern = Mapping[str, Sequence[str]]


class Linearization:
    """One evaluation of a game's losses, from ``Game.linearize``. Every product refers to that same evaluation.

    Attributes:
        players: The players' names, in the order of flat vectors.
        losses: Each player's loss, detached.
        aux: What the loss returned beside the losses, detached, or ``None``. For microbatches, a list of those.
        zero_sum: Whether the game is declared so.
        products: The passes through second derivatives so far.
    """

    _checking = True

    @interruptible
    def __init__(
        self,
        game: Game,
        loss: Loss | Callable[[], Any],
        backend: BackendChoice | None = None,
        wanted: Sequence[str] = (),
        snapshot: Snapshot | None = None,
    ) -> None:
        """``wanted`` names the players whose turn it is, if not all. ``snapshot`` takes a failed evaluation back."""
        self._members, self._maximize, (self._layout, self._names, *_) = (
            game.members,
            game.maximize,
            game.members.roster(),
        )
        self._loss = loss if isinstance(loss, Loss) else Loss([loss])
        self._backend, self._turn = resolve(game.backend if backend is None else backend), tuple(wanted)
        self._ranks = Ranks(self._layout.device, enabled=game.distributed)
        self._start = snapshot or Snapshot(game.members.modules, self._layout.device if self._loss.several else None)
        self.players, self.zero_sum, self.products = game.players, game.maximize is not None, 0
        # Each player's loss is a sign times one of the evaluated scalars.
        self._scalar = {name: 0 if self.zero_sum else number for number, name in enumerate(self.players)}
        self._sign = {name: -1 if name == game.maximize else 1 for name in self.players}
        self._derivatives: Derivatives | None = None
        self._gradients: dict[tuple[str, ...], Tensor] = {}  # those that would cost much to get again
        self._lent: dict[tuple[str, ...], Tensor] = {}
        self._dtypes, self._marks, self._is_open = {self._layout.dtype}, list[Mark](), True
        try:
            with self._ranks.together():
                sums = self._first_sweep()
            self._join_ranks(sums)
        except BaseException:
            self.close()
            self._start.restore()
            raise

    def _evaluate(self, part: Callable[[], Any]) -> tuple[Evaluation, dict[str, Tensor], Any]:
        """Makes this the current part. Returns its evaluation, the losses that it has, and its ``aux``."""
        read, dtype, device = list[Any](), self._loss.autocast, self._layout.device

        def closure() -> list[Tensor]:
            with torch.autocast(device.type, dtype) if dtype else nullcontext():
                read[:] = outputs.read(part(), self.players, self._maximize, may_skip=bool(self._turn))
            return [torch.zeros((), device=device) if scalar is None else scalar for scalar in read[0]]

        self._derivatives = None
        evaluation = Evaluation(closure, self._layout.parameters, self._start, self._names)
        self._derivatives = self._backend.run(evaluation, self._backend.rules)
        scalars, aux = read
        read.clear()
        present = {player: scalars[n].detach() for player, n in self._scalar.items() if scalars[n] is not None}
        return evaluation, {player: -t if self._sign[player] < 0 else t.clone() for player, t in present.items()}, aux

    def _first_sweep(self) -> Tensor | None:
        """Calls the loss on each part. For microbatches it returns their mean gradient, since no graph is kept."""
        self._part_losses: list[dict[str, Tensor]] = []
        reach, called, extras, total = {player: set[int]() for player in self.players}, set[int](), [], None
        for part in self._loss.parts:
            evaluation, losses, aux = self._evaluate(part)
            if self._part_losses and losses.keys() != self._part_losses[0].keys():
                raise CurvganError("A player's loss is None for some microbatches only. Skip a turn for all or none.")
            self._part_losses.append(losses)
            extras.append(aux)
            called, self._dtypes, self._marks = (
                called | evaluation.called,
                self._dtypes | evaluation.dtypes,
                self._marks + evaluation.marks,
            )
            for player, number in self._scalar.items():
                reach[player] |= evaluation.reach[number]
            del evaluation
            self._wanted = tuple(player for player in self._turn or self.players if player in losses)
            if len(self._loss.parts) > 1 and self._wanted:
                gradient, self._derivatives = self._local_gradient(self._wanted), None
                total = gradient if total is None else total.add_(gradient)
        count = len(extras)
        self.losses = (
            losses if count == 1 else {p: torch.stack([own[p] for own in self._part_losses]).mean() for p in losses}
        )
        self.aux: Any = extras if self._loss.several and any(aux is not None for aux in extras) else extras[0]
        if self._checking:
            self._require_finite_losses()
        self._members.require_current(self._layout)
        self._connections = Connections(self._layout, reach)
        self._connections.vet_calls(self._members, called, self._wanted)
        return None if total is None else total.div_(count)

    def _mean(self, compute: Callable[[], Tensor]) -> Tensor:
        """Of a new tensor, over the microbatches and the ranks."""
        self._require_open()
        return self._ranks.average(compute if len(self._loss.parts) == 1 else partial(self._sweep, compute))

    def _sweep(self, compute: Callable[[], Tensor]) -> Tensor:
        total, before = 0, self.products
        with Snapshot(self._members.modules, self._layout.device):
            self._start.restore()
            for part, expected in zip(self._loss.parts, self._part_losses, strict=True):
                self.products = before
                for player, loss in self._evaluate(part)[1].items():
                    if (loss - expected[player]).abs() > 1000 * torch.finfo(loss.dtype).eps * (1 + loss.abs()):
                        raise CurvganError(
                            "The loss of a microbatch changed when it was called again for a product. Draw from "
                            "PyTorch's generators, keep state in buffers, and take data and counters from the batch."
                        )
                result, self._derivatives = compute(), None
                total = result.add_(total)  # type: ignore[assignment]
        return result.div_(len(self._loss.parts))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the graphs. Leaving the ``with`` block does this."""
        self._derivatives, self._gradients, self._lent, self._is_open = None, {}, {}, False

    def grad(self, player: str, wrt: str | None = None) -> Tensor:
        """The gradient of a player's loss in its own parameters, or in those of ``wrt``, flat and detached."""
        scalar, layout = self._scalar[self._members.require(player)], self._layout
        if wrt is None or self._members.require(wrt) == player or self.zero_sum:
            own = self._checked("gradient", partial(self._gradient, (wrt or player,)))
            return own if wrt in (None, player) else own.neg_()

        def local() -> Tensor:
            return layout.join(self._open().gradient(scalar, layout.indices([wrt])), [wrt])

        return self._checked("gradient", partial(self._mean, local))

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
        return self._layout.parts(self._whole(vector))

    def unflatten(self, vector: Tensor) -> dict[str, Tensor]:
        """Each trainable parameter's part of such a vector, by its path, as a view in its shape."""
        paths, pieces = self._members.paths(), self._layout.split(self._whole(vector), self.players)
        return {paths[self._layout.parameters[index]]: piece for index, piece in pieces.items()}

    def join(self, parts: Mapping[str, Tensor | float] | float) -> Tensor:
        """A flat vector over all players, from one number, or from a vector or a number for each. The rest is zero."""
        whole = self._layout.empty(self.players)
        if not isinstance(parts, Mapping):
            return whole.fill_(parts)
        given = {self._members.require(player): part for player, part in parts.items()}
        for player, own in self._layout.parts(whole).items():
            part = given.get(player, 0)
            if isinstance(part, Tensor) and part.dim() and part.shape != own.shape:
                raise CurvganError(
                    f"The part of {player!r} has shape {tuple(part.shape)}, not ({len(own)},). Pass a flat one."
                )
            own.copy_(part.detach()) if isinstance(part, Tensor) else own.fill_(part)
        return whole

    def scaled(self, strength: Mapping[str, float] | float, vector: Tensor) -> Tensor:
        """A flat vector over all players, times one number or times one for each player."""
        return (self.join(strength) if isinstance(strength, Mapping) else strength) * self._whole(vector)

    def _whole(self, vector: Tensor) -> Tensor:
        if not isinstance(vector, Tensor) or vector.shape != (self._layout.size(self.players),):
            raise CurvganError(f"This needs a flat tensor over all players, of size {self._layout.size(self.players)}.")
        return vector

    def _operator(self, pattern: Pattern, columns: Sequence[str]) -> Operator:
        self._require_open()
        self._connections.vet_blocks(pattern)

        def shared(product: Callable[..., Tensor], vector: Tensor) -> Tensor:
            compute = partial(self._mean, partial(product, pattern, columns, vector))
            return self._checked("product", compute, vector)

        layout = self._layout
        return Operator(
            partial(shared, self._product),
            partial(shared, self._transposed_product),
            shape=(layout.size(pattern), layout.size(columns)),
            dtype=layout.dtype,
            device=layout.device,
        )

    def _gradient(self, players: tuple[str, ...]) -> Tensor:
        self._require_open()
        lent, self._lent = self._lent, {}
        if players in lent:
            return lent[players]
        for known, flat in self._gradients.items():
            if set(players) <= set(known):
                return torch.cat([self._layout.parts(flat, known)[player] for player in players])
        gradient = self._mean(partial(self._local_gradient, players))
        if self._ranks.size > 1 or self._backend.name == FIRST_ORDER.name:
            self._gradients[players] = gradient.clone()
        return gradient

    def _local_gradient(self, players: Sequence[str]) -> Tensor:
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
            size = length(torch.stack([length(p) for vector in vectors.values() for p in vector.values() if p.numel()]))
            size = torch.where(size == 0, 1, size)
            unit = {loss: _scaled(vector, 1 / size) for loss, vector in vectors.items()}
            result = _scaled(self._open().hessian_product(unit, wrt), size)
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

    def _join_ranks(self, gradient: Tensor | None) -> None:
        if self._checking or self._ranks.size > 1:
            self._fingerprint = Fingerprint(self._layout.parameters)
        if self._ranks.size > 1:
            present = torch.tensor([player in self.losses for player in self.players], device=self._layout.device)
            if not self._ranks.agree(self._fingerprint.checksum):
                raise CurvganError(
                    "The ranks hold different weights, so their derivatives cannot be averaged. Build the models from "
                    "one seed, or create the optimizer first, which copies rank 0's. For separate games pass "
                    "distributed=False."
                )
            if self._turn and not self._ranks.agree(present.long()):
                raise CurvganError("A player's loss is None on some ranks only. Skip a turn on all or none.")
            if self.losses:
                means = self._ranks.average(lambda: torch.stack(list(self.losses.values())))
                self.losses = dict(zip(self.losses, means, strict=True))
        if gradient is not None:
            self._gradients[self._wanted] = self._ranks.average(lambda: gradient)

    @interruptible
    def _checked(self, what: str, compute: Callable[[], Tensor], vector: Tensor | None = None) -> Tensor:
        self._require_open()
        result, intact, finite = None, False, False
        if self._fingerprint.has_the_same_versions():
            result = compute()
            finiteness = torch.stack(extremes_of([result])).isfinite().all()
            intact, finite = torch.stack([self._fingerprint.has_the_same_bits(), finiteness]).tolist()  # one wait
        if result is None or not intact:
            raise CurvganError(
                "The weights have changed since this point was linearized, so its derivatives are stale. "
                "Take every product before the optimizer's step, or linearize again."
            )
        if finite:
            return result
        if vector is not None and not all_finite([vector]):
            raise NotFiniteError("The vector holds NaN or infinity. Pass a finite one.")
        advice = (
            self._cause() or "Look for a log or a division at zero; curvgan.check names the operator and the layer."
        )
        raise NotFiniteError(f"The {what} is not finite, though the loss is. {advice}")

    def _cause(self) -> str | None:
        """Of a derivative that is not finite, if one is known."""
        for mark in self._marks:
            if mark.kind is Kind.SINGULAR and mark.when:
                return (
                    f"{mark.text} is taken of an exact zero, where its derivatives are infinite. Add a small number to "
                    "its base, or mask the zeros before the power."
                )
        if self._layout.dtype == torch.float16:
            return (
                "The weights are float16, in which squared gradients and an optimizer's eps round to zero. Keep them "
                "in float32, and run the loss under torch.autocast."
            )
        return None

    def _require_open(self) -> None:
        if not self._is_open:
            raise CurvganError(
                "This point is closed and its graphs are freed. Use it and its operators inside the "
                "`with game.linearize(...)` block, or linearize again."
            )

    def _open(self) -> Derivatives:
        self._require_open()
        assert self._derivatives is not None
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

    _checking = False

    @property
    def ranks(self) -> Ranks:
        return self._ranks

    @property
    def layout(self) -> Layout:
        return self._layout

    @property
    def connections(self) -> Connections:
        return self._connections

    @property
    def dtypes(self) -> set[torch.dtype]:
        """Of the parameters, and of the results that are differentiated."""
        return self._dtypes

    @property
    def derivatives(self) -> Derivatives:
        return self._open()

    @property
    def marks(self) -> list[Mark]:
        return self._marks

    def require_finite_losses(self) -> None:
        self._require_finite_losses()

    def cause(self) -> str | None:
        return self._cause()

    def gradients(self, players: Sequence[str], *, lend: bool = False) -> Tensor:
        """One that is lent is only to be read, and the next to ask for it gets it."""
        gradient = self._gradient(tuple(players))
        self._lent = {tuple(players): gradient} if lend else {}
        return gradient

    def prepare(self, pattern: Pattern) -> None:
        """Do now the work that the first product with these blocks would do for all later ones."""
        for scalar, rows, columns in self._passes(pattern) if len(self._loss.parts) == 1 else ():
            self._open().prepare(scalar, rows, columns)

    def _checked(self, what: str, compute: Callable[[], Tensor], vector: Tensor | None = None) -> Tensor:
        return compute()


def _scaled(pieces: Pieces, factor: Tensor) -> Pieces:
    return {index: (piece.to(factor.dtype) * factor).to(piece.dtype) for index, piece in pieces.items()}


def extremes_of(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [extreme for tensor in tensors if tensor.numel() for extreme in tensor.aminmax()]


def all_finite(tensors: Sequence[Tensor]) -> bool:
    extremes = extremes_of(tensors)
    return not extremes or bool(torch.stack(extremes).isfinite().all())
