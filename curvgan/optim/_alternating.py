"""The usual GAN loop."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from curvgan._backends.evaluation.audit import FrozenError
from curvgan._core.errors import CurvganError
from curvgan._core.types import Result
from curvgan._game.batches import Loss, Microbatches, bind
from curvgan._game.game import Game
from curvgan._game.point import Point
from curvgan._torch.private.trees import tree_map_only
from curvgan.optim._base import CLIPPING, DirectionOptimizer, WrappingOptimizer
from curvgan.optim._bases import Base
from curvgan.optim._settings import COUNT, SWITCH
from curvgan.optim._step import Step
from curvgan.optim._stored import require_game


class Alternating(WrappingOptimizer):
    """The usual GAN loop, in which the players take turns. Each sees the weights that the previous turn left.

    A player whose loss is ``None`` skips its turn. With a second-order method as the base, a turn needs all the losses.

    Args:
        game: The game.
        base: A torch optimizer over the game's parameters, a list of them, or a dict with one for each player. It may
            also be another curvgan optimizer of this game. On its turn, a player then takes its part of that method's
            direction, while the other players and their state in the base stay as they are.
        steps: The number of turns for each player, in the order of play, such as ``{"D": 5, "G": 1}``. Players who are
            not named follow with one turn each, in the game's order.
        next_batch: Returns the batch for each of a player's turns after its first. Without it, all turns use the step's
            batch.
        freeze_others: Keep no graph for the other players' modules, as when fakes are made under ``no_grad``. If the
            loss turns out to need that graph, it is called again, and that player's turns keep the graph from then on.
        max_grad_norm: Clip each turn's gradient, or its part of the direction, to this norm.

    Examples:
        >>> optimizer = curvgan.optim.Alternating(game, torch.optim.Adam(game.parameters()), steps={"D": 5})
        >>> info = optimizer.step(real, z)
        >>> sga = curvgan.optim.SGA(game, torch.optim.Adam(game.parameters()), align=False)
        >>> curvgan.optim.Alternating(game, sga).step(real, z).products
        2
    """

    checks = {**CLIPPING, "freeze_others": SWITCH}
    turns: dict[str, int]
    freeze_others: bool

    def __init__(
        self,
        game: Game,
        base: Base,
        *,
        steps: Mapping[str, int] | None = None,
        next_batch: Callable[[], Sequence[object] | Microbatches] | None = None,
        freeze_others: bool = True,
        max_grad_norm: float | None = None,
    ) -> None:
        members = require_game(game).members
        named = {members.require(player): COUNT("steps", count, ()) for player, count in (steps or {}).items()}
        turns = named | {player: 1 for player in game.players if player not in named}
        super().__init__(game, base, turns=turns, freeze_others=freeze_others, max_grad_norm=max_grad_norm)
        self._next_batch = next_batch
        self._thawed: frozenset[str] = frozenset()

    def _usable(self, game: Game, base: object) -> torch.optim.Optimizer:
        if isinstance(base, WrappingOptimizer):
            raise CurvganError(
                f"{type(base).__name__} has no direction of which a player could take its part. Give Alternating the "
                "method itself, and put Lookahead outside: Lookahead(game, Alternating(game, method))."
            )
        return super()._usable(game, base)

    def _advance(self, step: Step) -> None:
        *_, last = self.turns.items()
        method = self.base if isinstance(self.base, DirectionOptimizer) else None
        for player, count in self.turns.items():
            for turn in range(count):
                batch = self._next_batch() if turn and self._next_batch else step.batch
                batch = (batch,) if isinstance(batch, Microbatches) else batch
                is_last = (player, turn + 1) == last
                if method is None:
                    self._descend_gradient(self, step, player, batch, is_last)
                else:
                    self._hand_over(method, step, player, tuple(batch), is_last)

    def _descend_gradient(
        self, method: DirectionOptimizer, step: Step, player: str, batch: Sequence[object], is_last: bool
    ) -> None:
        point, gradient = self._turn(step, player, bind(self.game, batch, step.keywords, player, step.loss))
        if gradient is not None:
            method._descend(step, point, gradient, (player,), is_last=is_last)  # noqa: SLF001

    def _hand_over(
        self, method: DirectionOptimizer, step: Step, player: str, batch: tuple[object, ...], is_last: bool
    ) -> None:
        """Let the method take a step in which only this player moves."""
        # A subclass may have changed the direction, and then nothing is known about its parts.
        is_built_in = getattr(method.direction, "__module__", "").startswith("curvgan.optim.")
        limits = [limit for limit in (self.max_grad_norm, method.max_grad_norm) if limit is not None]
        with step.snapshot.nested() as for_this_turn:
            for_this_turn.change(method, max_grad_norm=min(limits, default=None))
            # The last update may wait until nothing else can fail, if no wrapper has work left after it.
            for_this_turn.change(step, owner=method if is_last and step.owner is self else step.owner)
            if is_built_in and method._follows_its_gradient(player):  # noqa: SLF001
                self._descend_gradient(method, step, player, batch, is_last)
                return
            loss = bind(self.game, batch, step.keywords, like=step.loss)
            for_this_turn.change(step, turn=(player,), batch=batch, loss=loss)
            for_this_turn.change(method, _needed=(player,) if is_built_in else None)
            self._run(method, step)

    def _turn(self, step: Step, player: str, loss: Loss) -> tuple[Point, Tensor | None]:
        def evaluate(loss: Loss) -> tuple[Point, Tensor | None]:
            with step.point(second_order=False, loss=loss, wanted=[player]) as point:
                return point, point.gradients([player]) if player in point.losses else None

        # Compiled code drops the unused parts of the graph by itself.
        if self.freeze_others and player not in self._thawed and not step.is_compiled:
            # Hooking or differentiating a tensor that has no graph raises. The failed call's changes are undone.
            with suppress(FrozenError):
                return evaluate(loss._replace(parts=[partial(self._frozen, step, player, part) for part in loss.parts]))
            self._thawed |= {player}
        return evaluate(loss)

    def _frozen(self, step: Step, player: str, loss: Callable[[], Result]) -> Result:
        others = [module for owner, _, module in self.game.members.named_members() if owner != player]
        parameters = [parameter for module in others for parameter in module.parameters() if parameter.requires_grad]
        with step.snapshot.nested() as thaw:
            thaw.keep_attribute(parameters, "requires_grad")
            for parameter in parameters:
                parameter.requires_grad_(False)
            for module in others:
                thaw.keep_hooks(module)
                module.register_forward_hook(lambda _, __, output: tree_map_only(Tensor, _marked, output))
            try:
                return loss()
            except RuntimeError as error:
                if "require" in str(error) and "grad" in str(error):
                    raise FrozenError from error
                raise


def _marked(tensor: Tensor) -> Tensor:
    """Make a frozen module's output require a gradient, since a penalty may differentiate with respect to it."""
    needs_mark = tensor.is_floating_point() and not tensor.requires_grad and torch.is_grad_enabled()
    return tensor + tensor.new_zeros((), requires_grad=True) if needs_mark else tensor
