"""One step under way: its batch, its report, and how to take it back."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import methodcaller
from typing import Any, NamedTuple

import torch
from torch import Tensor

from curvgan._backends import FIRST_ORDER, REPLAYING, resolve
from curvgan._core.errors import NotFiniteError
from curvgan._game.batches import Loss, bind
from curvgan._game.finite import extremes_of
from curvgan._game.game import Game
from curvgan._game.point import Point
from curvgan._torch.private.tensors import flattened
from curvgan._torch.undo.snapshot import Snapshot
from curvgan.optim._compiling import CompiledSteps
from curvgan.optim._updates import Update

_SMALL = 4096  # Copying a tensor of up to this many entries costs less than checking it in a call of its own.


@dataclass
class StepInfo:
    """What one step did, as an optimizer's ``step`` returns it.

    Attributes:
        losses: Each player's loss, before the weights moved.
        gradient_norms: The norm of each player's gradient, before the weights moved.
        products: The number of passes through second derivatives. A block's product is one pass, and so is ``J.T @ u``.
        iterations: The iterations of all linear solves together.
        converged: Whether every solve reached ``rtol``. It is true for a method without a solve.
        residual: The largest relative residual of the solves, or 0 if there was none.
        aux: The second value that the loss returned, if it returned a pair.

    Examples:
        >>> info = curvgan.optim.CGD(game, lr=0.01).step(real, z)
        >>> sorted(info.losses)
        ['D', 'G']
    """

    losses: dict[str, Tensor] = field(default_factory=dict)
    gradient_norms: dict[str, float] = field(default_factory=dict)
    products: int = 0
    iterations: int = 0
    converged: bool = True
    residual: float = 0.0
    aux: Any = None


class _Label(NamedTuple):
    """What a value that must be finite stands for. Only the norm of a gradient has a ``player``."""

    what: str
    player: str | None = None


class Step:
    """One step in progress.

    Values that must be finite are collected on the device and read together, so a GPU is waited for only once.

    Attributes:
        unread: Those values, as scalars and vectors.
        turn: The player who alone moves, while ``Alternating`` lets another method take a turn. Else it is empty.
    """

    turn: tuple[str, ...] = ()

    def __init__(
        self,
        owner: object,
        game: Game,
        batch: tuple[Any, ...],
        keywords: dict[str, object],
        compiled: CompiledSteps | None,
    ) -> None:
        self.owner = owner  # This is the optimizer whose step() was called.
        self.game = game
        self.batch = batch
        self.keywords = keywords
        self.snapshot = Snapshot()
        self.info = StepInfo()
        self._roster = game.members.roster()
        self.layout = self._roster.layout
        self.loss = bind(game, batch, keywords, device=self._roster.layout.device)
        self.unread: list[Tensor] = []
        self._labels: list[_Label] = []  # Each entry of the unread values has one.
        self._last: Point | None = None
        self._compiled = compiled
        if compiled is not None:
            compiled.compiler.ledger.count_call()
        # The last update is delayed until nothing else can fail, so that the weights need no backup copy.
        self.last_update: Update | None = None

    @property
    def is_compiled(self) -> bool:
        return self._compiled is not None

    @contextmanager
    def point(
        self, *, second_order: bool, loss: Loss | None = None, wanted: Sequence[str] = (), is_reported: bool = True
    ) -> Iterator[Point]:
        """Evaluate the game. ``wanted`` names the players whose gradients are needed, or is empty for all players.

        If it ``is_reported``, those gradients are taken at once, for the step's info.
        """
        self.settle()  # Otherwise the user's code might run on weights that are not finite.
        snapshot = self.snapshot.nested()
        roster = self._roster if self._last is None else self.game.members.roster()
        loss = loss or self.loss
        backend = resolve(self.game.backend if second_order else FIRST_ORDER)
        snapshot.keep_generators(roster.layout.device)
        # The compiler saves each tensor just before it is written, so a compiled step needs no copies here.
        snapshot.keep_modules(roster.modules, values=self._compiled is None or backend.name in REPLAYING)
        if self._compiled is not None:
            backend = self._compiled.backend(backend, tuple(wanted))
        with Point(self.game, loss, backend, wanted, snapshot, roster) as point:
            self._last = point
            self.layout = point.layout
            point.movers = self.turn or point.players
            self.info.aux = point.aux if self.info.aux is None else self.info.aux
            for player, value in point.losses.items():
                self.info.losses.setdefault(player, value)
                self._expect(_Label(f"loss of {player!r}"), value)
            players = tuple(filter(point.losses.__contains__, wanted or point.players)) if is_reported else ()
            if players:
                for player, size in zip(players, point.gradient_lengths(players), strict=True):
                    self._expect(_Label(f"gradient of {player!r}", player), size)
            yield point
            point.connections.vet_movers(players)
        self.info.products += point.products

    @property
    def generates_code(self) -> bool:
        return self._compiled is not None and self._compiled.compiler.options.generate

    def expect_finite(self, what: str, tensors: Iterable[Tensor]) -> None:
        own = [t for t in tensors if t.is_floating_point() and t.device == self.layout.device]
        if len(small := [t for t in own if t.numel() <= _SMALL]) > 2:
            own = [flattened(small), *(t for t in own if t.numel() > _SMALL)]
        self._expect(_Label(what), *extremes_of(own))

    def _expect(self, label: _Label, *scalars: Tensor) -> None:
        self.unread += map(methodcaller("to", self.layout.device), scalars)
        self._labels += [label] * len(scalars)

    def read_in(self, summary: Tensor, name_of_direction: str) -> None:
        """Take an update's summary in the place of the unread values, with which it begins."""
        self.unread = [summary]
        self._labels += [_Label(name_of_direction)] * 2
        self._labels += [_Label("step")] * (len(summary) - len(self._labels))

    def settle(self) -> None:
        if not (unread := self.unread):
            return
        labels = self._labels
        self.unread = []
        self._labels = []
        values = (torch.hstack(unread) if len(unread) > 1 else unread[0].view(-1)).tolist()
        for (what, player), value in zip(labels, values, strict=True):
            if not math.isfinite(value):
                raise self.not_finite(what)
            if player is not None:
                self.info.gradient_norms.setdefault(player, value)

    def not_finite(self, what: str) -> NotFiniteError:
        if what.startswith("loss"):
            advice = "Look for NaN or infinity in the batch and the weights, and for a log or a division at zero."
        else:
            advice = (self._last and self._last.cause()) or (
                "Go on with the next batch; if it keeps happening, lower the learning rate, or run curvgan.check to "
                "find the layer."
            )
        return NotFiniteError(f"The {what} is not finite, so the step was not taken and nothing has changed. {advice}")
