"""What every game optimizer shares: the step's frame, its rollback, and the stored state."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from curvgan._errors import CurvganError, NotFiniteError
from curvgan._evaluation.state import Snapshot
from curvgan._game.game import Game
from curvgan._game.linearization import Point, all_finite
from curvgan._layout import Layout
from curvgan._linalg.solvers import norm
from curvgan.optim._settings import checked

FORMAT_VERSION = 1


@dataclass
class StepInfo:
    """What one step did. Losses, gradient norms and ``aux`` are from before the weights moved.

    Attributes:
        products: Passes through second derivatives. A block is one pass, and so is ``J.T @ u``.
        converged: Whether the linear solve reached ``rtol``. True for a method without one.
        residual: The solve's ``|r| / |b|``, or 0 without one.
    """

    losses: dict[str, Tensor] = field(default_factory=dict)
    gradient_norms: dict[str, float] = field(default_factory=dict)
    products: int = 0
    iterations: int = 0
    converged: bool = True
    residual: float = 0.0
    aux: Any = None


class Step:
    """One step under way: its batch, its report, and how to take it back."""

    def __init__(self, game: Game, batch: tuple[Any, ...], snapshot: Snapshot) -> None:
        self.game, self.batch, self.snapshot, self.info = game, batch, snapshot, StepInfo()

    @contextmanager
    def using(
        self, backend: Any = None, loss: Any = None, wanted: Sequence[str] = ()
    ) -> Iterator[tuple[Point, Tensor]]:
        """Yields a point and the field of the players that it was made for."""
        wanted = wanted or self.game.players
        with Point(self.game, loss or partial(self.game.loss, *self.batch), backend, wanted, self.snapshot) as point:
            xi = point.gradients(wanted)
            if not self.info.losses:
                self.info.losses, self.info.aux = point.losses, point.aux
            for player, part in point.layout.parts(xi, wanted).items():
                point.connections.vet_loss(player, [player])
                self.info.gradient_norms.setdefault(player, size := norm(part))
                if not size < torch.inf:
                    raise not_finite(f"gradient of {player!r}")
            yield point, xi
        self.info.products += point.products


def not_finite(what: str) -> NotFiniteError:
    return NotFiniteError(
        f"The {what} is not finite, so the step was not taken and nothing has changed. Go on with the next batch; if "
        "it keeps happening, lower the learning rate, or run curvgan.check to find the layer."
    )


def require_finite(what: str, tensors: Iterable[Tensor]) -> None:
    if not all_finite([tensor for tensor in tensors if tensor.is_floating_point()]):
        raise not_finite(what)


class GameOptimizer(torch.optim.Optimizer, ABC):
    """Settings become attributes, which may be changed between steps."""

    def __init__(self, game: Game, groups: list[dict[str, Any]], defaults: dict[str, Any], **settings: Any) -> None:
        self.game = game
        self._setting_names = tuple(settings)
        vars(self).update({name: checked(name, value) for name, value in settings.items()})
        super().__init__(groups, defaults)
        self._memory: dict[int, Tensor] = {}  # by position in the groups: state of our own, beside a base optimizer's
        self._groups_of(game.members.layout())
        game.members.ranks(game.distributed).broadcast(game.members.tensors())

    @abstractmethod
    def _step(self, step: Step) -> None: ...

    def step(self, *batch: Any, closure: None = None) -> StepInfo:  # type: ignore[override]
        """Evaluate the game on ``batch`` and move the weights. If this raises, nothing has changed."""
        if closure is not None or (len(batch) == 1 and callable(batch[0]) and not isinstance(batch[0], nn.Module)):
            raise CurvganError("step() takes the batch, not a closure: the game calls its own loss. Use step(*batch).")
        snapshot = Snapshot(self.game.members.modules, self.param_groups[0]["params"][0].device)
        step = Step(self.game, batch, snapshot)
        snapshot.keep_entries(self.state)
        try:
            with torch.no_grad():
                self._step(step)
        except BaseException:
            snapshot.restore()
            raise
        return step.info

    def _listed(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _groups_of(self, layout: Layout) -> list[dict[str, Any]]:
        """The group of each of the layout's parameters."""
        groups = {parameter: group for group in self.param_groups for parameter in group["params"]}
        for parameter in layout.parameters:
            if parameter not in groups:
                raise CurvganError(
                    f"The optimizer does not hold {self.game.members.paths()[parameter]}, which the game trains. "
                    "Build it over game.parameters(), add the parameter with add_param_group, or freeze it."
                )
        return [groups[parameter] for parameter in layout.parameters]

    def _rates(self, layout: Layout) -> Tensor:
        """Each entry's learning rate."""
        rates = layout.empty(layout.players)
        for piece, group in zip(layout.split(rates, layout.players).values(), self._groups_of(layout), strict=True):
            piece.fill_(checked("lr", float(group["lr"])))
        return rates

    def _kind(self) -> str:
        return type(self).__name__

    def _stateful(self) -> torch.optim.Optimizer:
        """Whose ``state`` and ``param_groups`` are stored."""
        return super()  # type: ignore[return-value]

    def state_dict(self) -> dict[str, Any]:
        """A snapshot that later steps leave alone. It loads with ``torch.load(..., weights_only=True)``."""
        stored = {
            "format_version": FORMAT_VERSION,
            "optimizer": self._kind(),
            "shapes": [list(parameter.shape) for parameter in self._listed()],
            "settings": {name: getattr(self, name) for name in self._setting_names},
            "memory": self._memory,
        }
        return copy.deepcopy(stored | self._stateful().state_dict())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore the state, the rates and the settings. If this raises, nothing has changed."""
        self._require_fitting(state_dict)
        stored, listed = copy.deepcopy(dict(state_dict)), self._listed()
        settings = {name: checked(name, stored["settings"][name]) for name in self._setting_names}
        memory = {position: value.to(listed[position]) for position, value in stored["memory"].items()}
        self._stateful().load_state_dict({key: stored[key] for key in ("state", "param_groups")})
        vars(self).update(settings, _memory=memory)

    def _require_fitting(self, stored: Mapping[str, Any]) -> None:
        ours = {"format_version", "optimizer", "shapes", "settings", "memory", "state", "param_groups"}
        version = stored.get("format_version") if isinstance(stored, Mapping) else None
        if version is not None and version != FORMAT_VERSION:
            raise CurvganError(f"This state has format version {version!r}, which needs a later curvgan. Upgrade it.")
        if version is None or not ours <= set(stored):
            raise CurvganError("This is not the state of a curvgan optimizer. Pass all that its state_dict() returned.")
        if stored["optimizer"] != self._kind():
            raise CurvganError(f"This state is from {stored['optimizer']}, not {self._kind()}. Build that optimizer.")
        sizes = [[len(group["params"]) for group in groups] for groups in (stored["param_groups"], self.param_groups)]
        if stored["shapes"] != [list(parameter.shape) for parameter in self._listed()] or sizes[0] != sizes[1]:
            raise CurvganError("This state is for other parameters or groups. Build the same models and groups first.")

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "step"}  # a scheduler's wrapper


def require_game(game: object) -> Game:
    if not isinstance(game, Game):
        raise CurvganError(f"The first argument is a {type(game).__name__}. Pass a curvgan.Game.")
    return game
