"""Refuses a loss that carries state from step to step which a checkpoint would lose.

It simulates resuming. Everything that the loss can reach is reset to how it was built, and a checkpoint's contents are
loaded. Whatever then differs would be lost. That is harmless for a cache, a scratch tensor or a log, so the loss is
called from both states to see whether its results differ.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from curvgan._errors import CurvganError
from curvgan._game.game import Game
from curvgan._state.reachable import Reachable, Route
from curvgan._torch_internals.trees import tensors_in

_MOST_NAMED = 4
Values = Mapping[Route, object]


class Outcome(NamedTuple):
    """The outcome of one call of the loss. ``values`` is the state after the call."""

    losses: Tensor | None
    values: Values


class LostState:
    """Detects state that a checkpoint would lose. Create it before the game has taken any step."""

    def __init__(self, game: Game) -> None:
        self._game = game
        self._as_built = self._reachable()
        self._rebuild = self._as_built.keep()

    def require_none(self, load_stored: Callable[[], None], call_loss: Callable[[], object]) -> None:
        """Raise if resuming would change the run. The present state is left unchanged."""
        present = self._reachable()
        now = _copied(present)
        undos = [self._as_built.keep(), present.keep()]

        def come_back() -> None:
            for undo in undos:
                undo()

        try:
            self._rebuild()
            load_stored()
            resumed = _copied(self._reachable())
            if not (lost := [route for route in {**now, **resumed} if _distance(now.get(route), resumed.get(route))]):
                return
            after_resuming = self._outcome(call_loss)
            going_on = []
            for _ in range(2):  # It runs twice, to learn how much a GPU's results vary from call to call.
                come_back()
                going_on.append(self._outcome(call_loss))
        finally:
            come_back()
        results = {route for route, value in present.values.items() if getattr(value, "grad_fn", None) is not None}
        tensors = [route for route in lost if isinstance(now.get(route), Tensor) and route not in results]
        lasting = [
            route
            for route in tensors
            if _is_state(route, now[route], resumed, after_resuming.values)
            and _differs(*(outcome.values.get(route) for outcome in (after_resuming, *going_on)))
        ]
        if lasting or _differs(*(outcome.losses for outcome in (after_resuming, *going_on))):
            raise CurvganError(_message(lasting or tensors or lost))

    def _reachable(self) -> Reachable:
        return Reachable({**self._game.members, "loss": self._game.loss}, ignored=self._game.parameters())

    def _outcome(self, call_loss: Callable[[], object]) -> Outcome:
        with self._game.preserved(), torch.enable_grad():
            try:
                result = call_loss()
            except Exception:  # The loss may fail for lack of the very state that was lost.
                return Outcome(None, {})
            losses = tensors_in(result[0] if isinstance(result, tuple) else result)
            joined = torch.tensor([float(loss.detach()) for loss in losses], dtype=torch.float64)
            return Outcome(joined, _copied(self._reachable()))


def _is_state(route: Route, value: Any, resumed: Values, after_resuming: Values) -> bool:
    """Whether a lost tensor is real state.

    A list that gains single numbers is a log, and a new entry that this call did not recreate belongs to a cache.
    """
    if route in resumed:
        return True
    return value.numel() > 1 if route.is_listed else route in after_resuming


def _copied(reachable: Reachable) -> Values:
    return {route: v.detach().clone() if isinstance(v, Tensor) else v for route, v in reachable.values.items()}


def _differs(value: object, reference: object, reference_again: object) -> bool:
    noise = _distance(reference, reference_again)
    return _distance(value, reference) > max(10 * noise, 1e-6)


def _distance(first: object, second: object) -> float:
    """Return the relative distance between tensors of one shape.

    Any other two values are either equal or infinitely far apart.
    """
    if not isinstance(first, Tensor) or not isinstance(second, Tensor):
        is_tensor = isinstance(first, Tensor) or isinstance(second, Tensor)
        return math.inf if is_tensor or repr(first) != repr(second) else 0.0
    if first.shape != second.shape:
        return math.inf
    if first.device == second.device and torch.equal(first, second):
        return 0.0
    ours, theirs = (side.cpu().to(torch.complex128).nan_to_num(0, 0, 0) for side in (first, second))
    if torch.equal(ours, theirs):
        return 0.0
    return float((ours - theirs).abs().max() / max(ours.abs().max(), theirs.abs().max()))


def _message(routes: list[Route]) -> str:
    labels = list(dict.fromkeys(route.label for route in routes))
    named = ", ".join(labels[:_MOST_NAMED]) + (f" and {len(labels) - _MOST_NAMED} more" * (len(labels) > _MOST_NAMED))
    return (
        f"The loss carries {named} from step to step, and no checkpoint holds that, so a resumed run would differ. "
        "Give it to Setup, as in Setup(game, batches, state={'name': it}). A number, or a tensor that is bound anew, "
        "must live in that dict or in an object in it."
    )
