"""A game's field and Jacobian at one point."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import cycle
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from curvgan._backends import FIRST_ORDER, BackendChoice, resolve
from curvgan._backends.eager import Eager
from curvgan._backends.protocol import Derivatives, Fusing
from curvgan._errors import CurvganError, NotFiniteError
from curvgan._evaluation.closure import Evaluation
from curvgan._game import outputs
from curvgan._game.batches import Loss
from curvgan._game.connections import Connections
from curvgan._game.flat import Flat, Names, Pattern, Task
from curvgan._game.players import Roster
from curvgan._layout import Layout
from curvgan._ranks import Ranks
from curvgan._rules.marks import Kind, Mark
from curvgan._settings import interruptible
from curvgan._state.snapshot import Fingerprint, Snapshot
from curvgan.linalg._operator import Operator
from curvgan.linalg._solvers import length

if TYPE_CHECKING:
    from curvgan._game.game import Game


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

    def __init__(
        self,
        game: Game,
        loss: Loss | Callable[[], Any],
        backend: BackendChoice | None = None,
        wanted: Sequence[str] = (),
        snapshot: Snapshot | None = None,
        roster: Roster | None = None,
    ) -> None:
        """``wanted`` names the players whose turn it is, if not all. ``snapshot`` takes a failed evaluation back."""
        self._members, self._maximize, self._roster = game.members, game.maximize, roster or game.members.roster()
        self._layout = self._roster.layout
        self._loss = loss if isinstance(loss, Loss) else Loss([loss])
        self._backend, self._turn = resolve(game.backend if backend is None else backend), tuple(wanted)
        self._ranks = Ranks(self._layout.device, enabled=game.distributed)
        self._start = snapshot or Snapshot(game.members.modules, self._layout.device if self._loss.several else None)
        self.players, self.zero_sum, self.products = game.players, game.maximize is not None, 0
        self._derivatives: Derivatives | Fusing | None = None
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
        evaluation = Evaluation(closure, self._layout.parameters, self._start, self._roster.names)
        self._derivatives = self._backend.run(evaluation, self._backend.rules)
        scalars, aux = read
        read.clear()
        present = ((p, t.detach()) for p, t in zip(self.players, cycle(scalars)) if t is not None)
        return evaluation, {player: -t if player == self._maximize else t.clone() for player, t in present}, aux

    def _first_sweep(self) -> Tensor | None:
        """Calls the loss on each part. For microbatches it returns their mean gradient, since no graph is kept."""
        self._part_losses: list[dict[str, Tensor]] = []
        reach, called, extras, total = {player: set[int]() for player in self.players}, set[int](), [], None
        for part, weight in zip(self._loss.parts, self._loss.weights, strict=True):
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
            for player, reached in zip(self.players, cycle(evaluation.reach)):
                reach[player] |= reached
            del evaluation
            self._wanted = tuple(player for player in self._turn or self.players if player in losses)
            if len(self._loss.parts) > 1 and self._wanted:
                gradient, self._derivatives = self._local_gradient(self._wanted), None
                total = gradient.mul_(weight) if total is None else total.add_(gradient, alpha=weight)
        self.losses = losses if len(extras) == 1 else {player: self._mean_loss(player) for player in losses}
        self.aux: Any = extras if self._loss.several and any(aux is not None for aux in extras) else extras[0]
        if self._checking:
            self._require_finite_losses()
        self._members.require_current(self._roster)
        self._connections = Connections(self._layout, reach)
        self._connections.vet_calls(self._members, called, self._wanted)
        return None if total is None else total.div_(sum(self._loss.weights))

    def _mean_loss(self, player: str) -> Tensor:
        terms = [weight * own[player] for weight, own in zip(self._loss.weights, self._part_losses, strict=True)]
        return torch.stack(terms).sum() / sum(self._loss.weights)

    def _mean(self, compute: Callable[[], Tensor]) -> Tensor:
        """Of a new tensor, over the microbatches and the ranks."""
        self._require_open()
        return self._ranks.average(compute if len(self._loss.parts) == 1 else partial(self._sweep, compute))

    def _sweep(self, compute: Callable[[], Tensor]) -> Tensor:
        total, before = 0, self.products
        with Snapshot(self._members.modules, self._layout.device):
            self._start.restore()
            for part, weight, expected in zip(self._loss.parts, self._loss.weights, self._part_losses, strict=True):
                self.products = before
                for player, loss in self._evaluate(part)[1].items():
                    if (loss - expected[player]).abs() > 1000 * torch.finfo(loss.dtype).eps * (1 + loss.abs()):
                        raise CurvganError(
                            "The loss of a microbatch changed when it was called again for a product. Draw from "
                            "PyTorch's generators, keep state in buffers, and take data and counters from the batch."
                        )
                result, self._derivatives = compute(), None
                total = result.mul_(weight).add_(total)  # type: ignore[assignment]
        return result.div_(sum(self._loss.weights))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the graphs. Leaving the ``with`` block does this."""
        self._derivatives, self._gradients, self._lent, self._is_open = None, {}, {}, False

    def grad(self, player: str, wrt: str | None = None) -> Tensor:
        """The gradient of a player's loss in its own parameters, or in those of ``wrt``, flat and detached."""
        self._members.require(player)
        if wrt is None or self._members.require(wrt) == player or self.zero_sum:
            own = self._checked("gradient", partial(self._gradient, (wrt or player,)))
            return own if wrt in (None, player) else own.neg_()
        return self._checked("gradient", partial(self._mean, partial(self._own, Flat.cross_gradient, (player, wrt))))

    def field(self) -> Tensor:
        """Every player's own gradient, joined."""
        return self._checked("gradient", partial(self._gradient, self.players))

    def block(self, row: str, column: str) -> Operator:
        """The derivative of the ``row`` player's gradient in the ``column`` player's parameters."""
        return self._operator({self._members.require(row): (self._members.require(column),)}, (column,))

    def jacobian(self, *, off_diagonal: bool = False) -> Operator:
        """The derivative of the field. With ``off_diagonal``, each player's own Hessian is left out."""
        pattern = {row: tuple(c for c in self.players if c != row or not off_diagonal) for row in self.players}
        return self._operator(pattern, self.players)

    def split(self, vector: Tensor) -> dict[str, Tensor]:
        """Each player's part of a flat vector over all players, as a view."""
        return self._layout.parts(self._whole(vector))

    def unflatten(self, vector: Tensor) -> dict[str, Tensor]:
        """Each trainable parameter's part of such a vector, by its path, as a view in its shape."""
        pieces = self._layout.split(self._whole(vector), self.players)
        return dict(zip(self._roster.paths, pieces.values(), strict=True))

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

    def _operator(self, pattern: Pattern, columns: Names) -> Operator:
        self._require_open()
        self._connections.vet_blocks(pattern)

        def shared(product: Callable[..., Tensor], vector: Tensor) -> Tensor:
            compute = partial(self._mean, partial(self._own, product, (pattern, columns), vector))
            return self._checked("product", compute, vector)

        layout, is_square = self._layout, tuple(pattern) == tuple(columns)
        return Operator(
            partial(shared, Flat.product),
            partial(shared, Flat.transposed_product),
            shape=(layout.size(pattern), layout.size(columns)),
            dtype=layout.dtype,
            device=layout.device,
            is_symmetric=is_square and len(columns) == 1,
            parameters=self._shapes_of(columns) if is_square else None,
        )

    def _shapes_of(self, players: Names) -> dict[str, torch.Size]:
        return {self._roster.paths[i]: self._layout.parameters[i].shape for i in self._layout.indices(players)}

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

    def _local_gradient(self, players: Names) -> Tensor:
        return self._own(Flat.gradient, (players,))

    def _own(self, formula: Callable[..., Tensor], settings: tuple[Any, ...], *tensors: Tensor) -> Tensor:
        """One tensor, which the caller may write into."""
        (result,) = self._local(formula, settings, *tensors)
        return result.clone() if isinstance(self._derivatives, Fusing) and not tensors else result

    def _local(self, formula: Callable[..., Any], settings: tuple[Any, ...], *tensors: Tensor) -> list[Tensor]:
        """A ``Task`` on the current microbatch of this rank."""
        derivatives = self._open()
        task = Task(formula, settings, self._layout, self._maximize, torch.float16 in self._dtypes)
        found = derivatives.run(task, tensors) if isinstance(derivatives, Fusing) else task(derivatives, tensors)
        *results, products, empty = found
        self.products += products
        for rows, columns in empty:
            self._connections.note_empty(rows, columns)
        return results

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

    def _open(self) -> Derivatives | Fusing:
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
        derivatives = self._open()
        assert not isinstance(derivatives, Fusing)
        return derivatives

    @property
    def marks(self) -> list[Mark]:
        return self._marks

    def require_finite_losses(self) -> None:
        self._require_finite_losses()

    def cause(self) -> str | None:
        return self._cause()

    def gradients(self, players: Sequence[str]) -> Tensor:
        return self._gradient(tuple(players))

    def gradient_lengths(self, players: Names) -> Sequence[Tensor]:
        """To be called once. The gradient itself goes to the next who asks for it."""
        if self._fuses:
            gradient, *lengths = self._local(_measured_gradient, (players,))
        else:
            gradient = self._gradient(players)
            lengths = [*map(length, self._layout.parts(gradient, players).values())]
        self._lent = {players: gradient}
        return lengths

    def fused(self, formula: Callable[..., Any], settings: tuple[Any, ...], *tensors: Tensor) -> Sequence[Tensor]:
        return self._local(formula, settings, *tensors) if self._fuses else formula(self, *settings, *tensors)

    @property
    def _fuses(self) -> bool:
        return isinstance(self._derivatives, Fusing) and len(self._loss.parts) == self._ranks.size == 1

    def expect_one_pass(self) -> None:
        """Lets the next product free the graph as it goes, which saves memory and fresh pages.

        A microbatch keeps its graph, since the loss may store a part of it for the next one.
        """
        if isinstance(self._derivatives, Eager) and len(self._loss.parts) == 1:
            self._derivatives.is_last_pass = True

    def prepare(self, pattern: Pattern) -> None:
        """Do now the work that the first product with these blocks would do for all later ones."""
        if len(self._loss.parts) == 1 and not isinstance(self._derivatives, Fusing):
            Flat(self.derivatives, self._layout, self._maximize, is_half=False).prepare(pattern)

    def _checked(self, what: str, compute: Callable[[], Tensor], vector: Tensor | None = None) -> Tensor:
        return compute()


def fused(
    point: Linearization, formula: Callable[..., Any], settings: tuple[Any, ...], *tensors: Tensor
) -> Sequence[Tensor]:
    """``formula(point, *settings, *tensors)``, which in a compiled step is one piece of code.

    It must be a ``Task``'s, and may use the point's ``split``, and call a ``block``.
    """
    if isinstance(point, Point):
        return point.fused(formula, settings, *tensors)
    return formula(point, *settings, *tensors)


def _measured_gradient(flat: Flat, players: Names) -> list[Tensor]:
    gradient = flat.gradient(players)
    return [gradient, *map(length, flat.split(gradient, players).values())]


def extremes_of(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [extreme for tensor in tensors if tensor.numel() for extreme in tensor.aminmax()]


def all_finite(tensors: Sequence[Tensor]) -> bool:
    extremes = extremes_of(tensors)
    return not extremes or bool(torch.stack(extremes).isfinite().all())
