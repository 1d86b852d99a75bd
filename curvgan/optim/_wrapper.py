"""Optimizers that hand a direction to a torch optimizer, in place of the gradient."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from curvgan._errors import CurvganError
from curvgan._game.game import Game
from curvgan._game.linearization import Point
from curvgan._linalg.solvers import norm
from curvgan._ranks import Ranks
from curvgan._torch_internals import tensors_in
from curvgan.optim._base import GameOptimizer, Step, not_finite, require_finite, require_game


class Wrapper(GameOptimizer):
    """It shares the base's groups and state, so a scheduler may be attached to either."""

    max_grad_norm: float | None

    def __init__(self, game: Game, base: torch.optim.Optimizer, **settings: Any) -> None:
        _require_usable(require_game(game), base)
        super().__init__(game, base.param_groups, base.defaults, **settings)
        self.base = base
        self._share(base)
        base.register_load_state_dict_post_hook(self._share)

    def _share(self, base: torch.optim.Optimizer) -> None:
        self.param_groups, self.state = base.param_groups, base.state

    def _kind(self) -> str:
        return f"{type(self).__name__} over {type(self.base).__name__}"

    def _stateful(self) -> torch.optim.Optimizer:
        return self.base

    def _descend(self, step: Step, point: Point, direction: Tensor, players: Sequence[str] = ()) -> None:
        """Take one step of the base optimizer."""
        size = norm(direction)
        if not size < torch.inf:
            raise not_finite("direction")
        if self.max_grad_norm is not None and size > self.max_grad_norm:
            direction = direction * (self.max_grad_norm / size)
        layout = point.layout
        self._groups_of(layout)
        # As in PyTorch, a parameter that no loss uses is skipped, weight decay and all. Ranks may differ in their use.
        pieces = layout.split(direction, players or point.players)
        used = (
            pieces
            if Ranks(layout.device, enabled=self.game.distributed).size > 1
            else point.connections.used.intersection(pieces)
        )
        gradients = {layout.parameters[index]: pieces[index] for index in used}
        states = [self.state[parameter] for parameter in gradients if parameter in self.state]
        step.snapshot.keep_entries(*states)
        step.snapshot.keep([*gradients, *tensors_in(states)])

        kept = {parameter: parameter.grad for parameter in self._listed()}
        try:
            for parameter in kept:
                parameter.grad = _like(parameter, gradients[parameter]) if parameter in gradients else None
            self.base.step()
        finally:
            for parameter, gradient in kept.items():
                parameter.grad = gradient
        moments = tensors_in([self.state.get(parameter) for parameter in gradients])
        require_finite("step", [*gradients, *(moment for moment in moments if moment.device == layout.device)])


def _like(parameter: Tensor, piece: Tensor) -> Tensor:
    """Fused optimizers read a gradient in its parameter's memory order."""
    return piece if piece.stride() == parameter.stride() else torch.empty_like(parameter).copy_(piece)


def _require_usable(game: Game, base: object) -> None:
    if not isinstance(base, torch.optim.Optimizer) or isinstance(base, GameOptimizer):
        raise CurvganError(
            f"base is a {type(base).__name__}. Pass one torch optimizer, such as Adam(game.parameters()); give it a "
            "parameter group for each player that needs its own settings."
        )
    closure = inspect.signature(type(base).step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise CurvganError(
            f"{type(base).__name__} needs a closure, which a game cannot give. Use SGD, RMSprop or Adam."
        )
    if any(group.get("maximize") for group in base.param_groups):
        raise CurvganError("The base optimizer has maximize=True. Remove that: the game gives each player its sign.")
    owned = game.members.paths()
    if any(p not in owned and p.requires_grad for group in base.param_groups for p in group["params"]):
        raise CurvganError("The base optimizer holds a parameter that no player owns. Build it over game.parameters().")
