"""The first-order baselines. They keep no second-order graph, whatever the game's backend."""

from typing import Literal

from torch import Tensor

from curvgan._game.game import Game
from curvgan._game.linearization import Linearization
from curvgan._torch.undo.snapshot import Snapshot
from curvgan.optim._base import CLIPPING, DirectionOptimizer, tensors_of_states
from curvgan.optim._bases import Base
from curvgan.optim._settings import one_of
from curvgan.optim._step import Step


class Simultaneous(DirectionOptimizer):
    """Simultaneous gradient descent, in which every player descends its own gradient at the same weights.

    Args:
        game: The game.
        base: A torch optimizer over the game's parameters, a list of them, or a dict with one for each player.
        max_grad_norm: Clip the field to this norm.

    Examples:
        >>> info = curvgan.optim.Simultaneous(game, torch.optim.Adam(game.parameters())).step(real, z)
    """

    second_order = False

    def __init__(self, game: Game, base: Base, *, max_grad_norm: float | None = None) -> None:
        super().__init__(game, base, max_grad_norm=max_grad_norm)

    def direction(self, point: Linearization) -> Tensor:
        return point.field()

    def _follows_its_gradient(self, player: str) -> bool:
        return True


class Extragradient(Simultaneous):
    """The extragradient method (Korpelevich 1976). It takes a trial step, and then steps from the start along the field
    found there.

    Both halves use the same batch. Buffers and the base optimizer's moments advance in both.

    Args:
        game: The game.
        base: A torch optimizer over the game's parameters, a list of them, or a dict with one for each player.
        max_grad_norm: Clip the field to this norm.

    Examples:
        >>> info = curvgan.optim.Extragradient(game, torch.optim.Adam(game.parameters())).step(real, z)
    """

    def _follows_its_gradient(self, player: str) -> bool:
        return False

    def _advance(self, step: Step) -> None:
        with step.point(second_order=False) as here:
            xi = here.field()
        waiting = [p for player in here.players if player not in here.movers for p in self.game.parameters(player)]
        states = {parameter: self.state[parameter] for parameter in waiting if parameter in self.state}
        with Snapshot() as start:
            start.keep(self.game.parameters())
            # A player who waits takes part in the trial step, which must leave no trace in its state.
            start.keep_entries(*states.values())
            start.keep(tensors_of_states(states.values()))
            self._descend(step, here, xi)
            with step.point(second_order=False, wanted=step.turn) as ahead:
                xi = ahead.gradients(ahead.movers)
        for parameter in waiting:
            if parameter not in states:
                self.state.pop(parameter, None)
        self._descend(step, ahead, xi, step.turn, is_last=True)


class Optimistic(DirectionOptimizer):
    """Optimistic descent (Daskalakis et al. 2018), which follows twice the present gradient minus the previous one.

    Args:
        game: The game.
        base: A torch optimizer over the game's parameters, a list of them, or a dict with one for each player.
        extrapolate: With ``"gradients"``, the base gets ``2 xi_t - xi_(t-1)``, and the first step is a plain one. With
            ``"updates"``, the base's own updates are extrapolated, starting from zero, which is the published
            optimistic Adam. With SGD as the base, the two differ only in the first step.
        max_grad_norm: Clip the direction to this norm.

    Examples:
        >>> info = curvgan.optim.Optimistic(game, torch.optim.Adam(game.parameters())).step(real, z)
    """

    checks = {**CLIPPING, "extrapolate": one_of("gradients", "updates")}
    implied = {"extrapolate": "gradients"}
    second_order = False
    extrapolate: str

    def __init__(
        self,
        game: Game,
        base: Base,
        *,
        extrapolate: Literal["gradients", "updates"] = "gradients",
        max_grad_norm: float | None = None,
    ) -> None:
        super().__init__(game, base, extrapolate=extrapolate, max_grad_norm=max_grad_norm)

    def direction(self, point: Linearization) -> Tensor:
        xi = point.join({player: point.grad(player) for player in self._needed}) if self._needed else point.field()
        if self.extrapolate == "gradients":
            layout = self._under_way().layout
            pieces = layout.split(xi, point.players)
            moving = {layout.parameters[index]: pieces[index].clone() for index in layout.indices(point.movers)}
            for index, last in zip(layout.indices(point.movers), self._exchange(moving), strict=True):
                if last is not None:
                    pieces[index].mul_(2).sub_(last)
        return xi

    def _advance(self, step: Step) -> None:
        if self.extrapolate == "gradients":
            return super()._advance(step)
        parameters = self.game.parameters(*step.turn)
        step.snapshot.keep(parameters)
        with step.point(second_order=False, wanted=step.turn) as point:
            if point.movers[0] not in point.losses:
                return None
            xi = point.gradients(point.movers)
            before = [parameter.clone() for parameter in parameters]
        self._descend(step, point, xi, step.turn)
        updates = {parameter: parameter - start for parameter, start in zip(parameters, before, strict=True)}
        for (parameter, update), last in zip(updates.items(), self._exchange(updates), strict=True):
            parameter.add_(update if last is None else update - last)
        return step.expect_finite("step", parameters)

    def _exchange(self, pieces: dict[Tensor, Tensor]) -> list[Tensor | None]:
        """Remember a piece for each of these parameters, and return the previous ones.

        They are keyed by position in the groups, which freezing a parameter does not change.
        """
        positions = {parameter: position for position, parameter in enumerate(self._listed())}
        trained = (layout := self._under_way().layout).parameters
        self._groups_of(layout)
        last = self.memory
        waiting = {positions[p]: last[positions[p]] for p in trained if p not in pieces and positions[p] in last}
        self.memory = waiting | {positions[parameter]: piece for parameter, piece in pieces.items()}
        return [last.get(positions[parameter]) for parameter in pieces]
