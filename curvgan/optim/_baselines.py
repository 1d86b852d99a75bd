"""First-order methods. They keep no second-order graph, whatever the game's backend."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from curvgan._backends import FIRST_ORDER
from curvgan._evaluation.state import Snapshot
from curvgan._game.game import Game
from curvgan._game.linearization import Point
from curvgan._torch_internals import tree_map_only
from curvgan.optim._base import Step, require_game
from curvgan.optim._settings import checked
from curvgan.optim._wrapper import Wrapper


class _FirstOrder(Wrapper):
    def __init__(self, game: Game, base: Optimizer, *, max_grad_norm: float | None = None) -> None:
        super().__init__(game, base, max_grad_norm=max_grad_norm)

    def _field(self, step: Step) -> tuple[Point, Tensor]:
        return _gradient_at(step)


class Simultaneous(_FirstOrder):
    """Every player descends its own gradient, all at the same point."""

    def _step(self, step: Step) -> None:
        self._descend(step, *self._field(step))


class Extragradient(_FirstOrder):
    """Steps from the present point along the field at a look-ahead point (Korpelevich 1976).

    Both halves use the same batch. Buffers, and the base optimizer's moments, advance in both.
    """

    def _step(self, step: Step) -> None:
        here, start = self._field(step), Snapshot()
        start.keep(self.game.parameters())
        self._descend(step, *here)
        ahead = self._field(step)
        start.restore()
        self._descend(step, *ahead)


class Optimistic(_FirstOrder):
    """Descends ``2 xi_t - xi_(t-1)`` (Daskalakis et al. 2018). The first step is a plain one."""

    def _step(self, step: Step) -> None:
        point, xi = self._field(step)
        layout, direction = point.layout, xi.clone()
        positions = {parameter: position for position, parameter in enumerate(self._listed())}
        self._groups_of(layout)
        now = {positions[layout.parameters[i]]: piece for i, piece in layout.split(xi, point.players).items()}
        for position, piece in zip(now, layout.split(direction, point.players).values(), strict=True):
            if position in self._memory:
                piece.mul_(2).sub_(self._memory[position])
        self._descend(step, point, direction)
        self._memory = now


class Alternating(Wrapper):
    """The players take turns, each at the point that the last one left.

    Args:
        steps: Turns for each player, in the order of play, such as ``{"D": 5, "G": 1}``. Players who are not named
            follow with one turn each, in the game's order.
        next_batch: Gives the batch for each turn after a player's first. Without it all turns share the step's.
        freeze_others: Keep no graph for the other players' modules, as when fakes are made under ``no_grad``. Turn
            it off if the loss itself takes a gradient in a player's parameters.
    """

    turns: dict[str, int]
    freeze_others: bool

    def __init__(
        self,
        game: Game,
        base: Optimizer,
        *,
        steps: Mapping[str, int] | None = None,
        next_batch: Callable[[], Sequence[Any]] | None = None,
        freeze_others: bool = True,
        max_grad_norm: float | None = None,
    ) -> None:
        named = {require_game(game).members.require(player): checked("steps", n) for player, n in (steps or {}).items()}
        turns = named | {player: 1 for player in require_game(game).players if player not in named}
        super().__init__(game, base, turns=turns, freeze_others=freeze_others, max_grad_norm=max_grad_norm)
        self._next_batch = next_batch

    def _step(self, step: Step) -> None:
        for player, count in self.turns.items():
            for turn in range(count):
                batch = self._next_batch() if turn and self._next_batch else step.batch
                self._descend(step, *_gradient_at(step, partial(self._loss, player, batch), [player]), [player])

    def _loss(self, player: str, batch: Sequence[Any]) -> Any:
        members = self.game.members.named_members() if self.freeze_others else ()
        with ExitStack() as stack:
            for owner, _, module in members:
                if owner != player:
                    stack.enter_context(_frozen(module))
            return self.game.loss(*batch)


def _gradient_at(step: Step, loss: Any = None, wanted: Sequence[str] = ()) -> tuple[Point, Tensor]:
    with step.using(FIRST_ORDER, loss, wanted) as result:
        return result


@contextmanager
def _frozen(module: torch.nn.Module) -> Iterator[None]:
    """The outputs still ask for a gradient, since a penalty may be taken in them."""

    def marked(tensor: Tensor) -> Tensor:
        needs_mark = tensor.is_floating_point() and not tensor.requires_grad
        return tensor + tensor.new_zeros((), requires_grad=True) if needs_mark else tensor

    frozen = [parameter for parameter in module.parameters() if parameter.requires_grad]
    try:
        for parameter in frozen:
            parameter.requires_grad_(False)
        with module.register_forward_hook(lambda _, __, output: tree_map_only(Tensor, marked, output)):
            yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(True)
