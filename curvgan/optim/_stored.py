"""An optimizer's settings and state, and their stored form."""

import copy
from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor
from torch.optim import Optimizer

from curvgan._core.errors import CurvganError
from curvgan._game.game import Game
from curvgan._torch.private.hooks import optimizer_hooks
from curvgan._torch.private.trees import tree_map_only
from curvgan.optim._bases import Subtract, name_of
from curvgan.optim._settings import Check, storable

FORMAT_VERSION = 1
_KEYS = {"format_version", "optimizer", "shapes", "settings", "memory", "state", "param_groups"}


class StoredOptimizer(Optimizer):
    """An optimizer with a stored form.

    It shares its base's groups and state, so a scheduler may be attached to either.
    """

    checks: ClassVar[Mapping[str, Check]] = {}
    # These settings are stored only if they differ from the values here. A state that lacks one has that value.
    implied: ClassVar[Mapping[str, object]] = {}

    def __init__(self, game: Game, base: Optimizer, settings: Mapping[str, object]) -> None:
        self.game = game
        self.base = base
        self.memory: dict[Any, Any] = {}
        super().__init__(base.param_groups, base.defaults)
        self._share(base)
        base.register_load_state_dict_post_hook(self._share)
        for name in settings:
            if name in vars(self) or callable(getattr(type(self), name, None)):
                raise CurvganError(f"An optimizer needs the name {name!r} itself. Give that setting another name.")
        self._setting_names = tuple(settings)
        vars(self).update(self._checked(settings))

    def _share(self, base: Optimizer) -> None:
        self.param_groups = base.param_groups
        self.state = base.state

    def _checked(self, settings: Mapping[str, object]) -> dict[str, object]:
        return {
            name: self.checks.get(name, storable)(name, value, self.game.players) for name, value in settings.items()
        }

    def _listed(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _kind(self) -> str:
        return type(self).__name__ + ("" if isinstance(self.base, Subtract) else f" over {name_of(self.base)}")

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the optimizer's state, which later steps do not change. It loads with ``weights_only=True``.

        Examples:
            >>> torch.save(curvgan.optim.CGD(game).state_dict(), "optimizer.pt")
        """
        for hook in optimizer_hooks(self, "state_dict_pre"):
            hook(self)
        settings = {name: storable(name, getattr(self, name)) for name in self._setting_names}
        stored = self.base.state_dict()
        stored = {key: stored.pop(key) for key in ("state", "param_groups")} | ({"base": stored} if stored else {})
        stored |= {
            "format_version": FORMAT_VERSION,
            "optimizer": self._kind(),
            "shapes": [list(parameter.shape) for parameter in self._listed()],
            "settings": {k: v for k, v in settings.items() if k not in self.implied or v != self.implied[k]},
            "memory": storable("memory", self.memory),
        }
        # A view would carry its whole storage along.
        stored = copy.deepcopy(tree_map_only(Tensor, lambda t: t.detach().clone(), stored))
        for hook in optimizer_hooks(self, "state_dict_post"):
            stored = hook(self, stored) or stored
        return stored

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore the state, the learning rates and the settings. If this raises, nothing has changed.

        Args:
            state_dict: What ``state_dict`` returned, for the same method and parameters of the same shapes.

        Examples:
            >>> state = curvgan.optim.CGD(game, rtol=0.1).state_dict()
            >>> optimizer = curvgan.optim.CGD(game)
            >>> optimizer.load_state_dict(state)
            >>> optimizer.rtol
            0.1
        """
        for hook in optimizer_hooks(self, "load_state_dict_pre"):
            state_dict = hook(self, given := dict(state_dict)) or given
        self._require_fitting(state_dict)
        stored = copy.deepcopy(dict(state_dict))
        like = self._listed()[0]
        found = {**self.implied, **stored["settings"]}
        settings = self._checked({name: found[name] for name in self._setting_names})
        memory = tree_map_only(Tensor, lambda t: t.to(like if t.is_floating_point() else like.device), stored["memory"])
        self.base.load_state_dict({key: stored[key] for key in ("state", "param_groups")} | stored.get("base", {}))
        vars(self).update(settings, memory=memory)
        for hook in optimizer_hooks(self, "load_state_dict_post"):
            hook(self)

    def _require_fitting(self, stored: Mapping[str, Any]) -> None:
        version = stored.get("format_version") if isinstance(stored, Mapping) else None
        if version is not None and version != FORMAT_VERSION:
            raise CurvganError(f"This state has format version {version!r}, which needs a later curvgan. Upgrade it.")
        if version is None or not set(stored) >= _KEYS:
            raise CurvganError("This is not the state of a curvgan optimizer. Pass all that its state_dict() returned.")
        if stored["optimizer"] != self._kind():
            raise CurvganError(f"This state is from {stored['optimizer']}, not {self._kind()}. Build that optimizer.")
        sizes = [[len(group["params"]) for group in groups] for groups in (stored["param_groups"], self.param_groups)]
        if stored["shapes"] != [list(parameter.shape) for parameter in self._listed()] or sizes[0] != sizes[1]:
            raise CurvganError("This state is for other parameters or groups. Build the same models and groups first.")
        if missing := set(self._setting_names).difference(stored["settings"], self.implied):
            raise CurvganError(
                f"This state is from before {self._kind()} had the setting {min(missing)!r}. Add the value that it "
                "was trained with to state['settings']."
            )

    def __getstate__(self) -> dict[str, object]:
        # A scheduler wraps step(), and its wrapper cannot be pickled.
        return {key: value for key, value in vars(self).items() if key != "step"}


def require_game(game: object) -> Game:
    if not isinstance(game, Game):
        raise CurvganError(f"The first argument is a {type(game).__name__}. Pass a curvgan.Game.")
    return game
