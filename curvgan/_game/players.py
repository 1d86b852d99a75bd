"""Who owns which parameters."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, compress
from operator import attrgetter, is_, methodcaller
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from curvgan._backends.evaluation.modules import KnownModules
from curvgan._core.errors import CurvganError
from curvgan._core.ranks import Ranks
from curvgan._torch.layout import Layout
from curvgan._torch.private.modules import families_of

Player = nn.Module | Tensor | Iterable[nn.Module | Tensor]


_TRAITS = attrgetter("requires_grad", "dtype", "device", "shape")
_KEYS = methodcaller("keys")
_VALUES = methodcaller("values")


class Roster(NamedTuple):
    """The players' modules and parameters, as they were at one time."""

    layout: Layout
    paths: list[str]  # These are the paths of the layout's parameters.
    known: KnownModules
    modules: list[nn.Module]
    tensors: list[Tensor]  # These include the frozen parameters.
    family: "_Family"
    # This is None if a tensor, such as a lazy one, may change in ways that these traits do not show.
    traits: list[Any] | None

    def shapes_of(self, indices: Sequence[int]) -> dict[str, torch.Size]:
        """Return the shapes of these trainable parameters, by path."""
        paths = map(self.paths.__getitem__, indices)
        return dict(zip(paths, map(self.layout.shapes.__getitem__, indices), strict=True))

    def has_the_same_members(self) -> bool:
        return self.family.is_that_of(self.modules)

    def is_current(self) -> bool:
        return bool(self.traits) and self.has_the_same_members() and self.traits == list(map(_TRAITS, self.tensors))


class _Family:
    """The children and parameters of some modules.

    The loops are written to run in C, since every step runs them twice.
    """

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        tables = list(families_of(modules))
        self._sizes = list(map(len, tables))
        self._names = list(chain.from_iterable(map(_KEYS, tables)))  # TorchScript's tables cannot be iterated over.
        self.members = list(chain.from_iterable(map(_VALUES, tables)))

    def is_that_of(self, modules: Sequence[nn.Module]) -> bool:
        tables = list(families_of(modules))
        if list(map(len, tables)) != self._sizes:
            return False
        tables = list(compress(tables, self._sizes))
        are_the_same = map(is_, chain.from_iterable(map(_VALUES, tables)), self.members)
        return all(are_the_same) and list(chain.from_iterable(map(_KEYS, tables))) == self._names


class Players(Mapping[str, nn.Module | Tensor]):
    """The modules and bare parameters that were given, by path.

    It holds modules and not their parameters, so that freezing or replacing one takes effect at the next point.
    """

    _roster: "Roster | None" = None
    # This is set once a Gauss-Newton matrix has been asked for. Compiled code then keeps what the networks return.
    hold_results = False

    def __init__(self, players: Mapping[str, Player]) -> None:
        self.names = tuple(players)
        self._members = {name: _members(name, player) for name, player in players.items()}
        self.modules = [module for *_, module in self.named_members()]
        self._by_path = {path: member for members in self._members.values() for path, member in members.items()}
        self._refuse_sharing()

    def __getitem__(self, path: str) -> nn.Module | Tensor:
        return self._by_path[path]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_path)

    def __len__(self) -> int:
        return len(self._by_path)

    def require(self, player: object) -> str:
        return require_player(self.names, player)

    def roster(self) -> "Roster":
        """Return the current roster.

        Listing parameters costs as much as a small network's forward pass, so it is done again only after a change.
        """
        roster = self._roster
        if roster and roster.is_current():
            return roster
        layout = self._new_layout()
        modules = [module for root in self.modules for module in root.modules()]
        family = _Family(modules)
        paths = self.paths()
        tensors = [member for member in (*self.values(), *family.members) if isinstance(member, Tensor)]
        traits = list(map(_TRAITS, tensors)) if {*map(type, tensors)} <= {Tensor, nn.Parameter} else None
        named = [paths[parameter] for parameter in layout.parameters]
        self._roster = Roster(layout, named, KnownModules(self.module_names()), modules, tensors, family, traits)
        return self._roster

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_roster": None}

    def owned(self, player: str) -> dict[Tensor, str]:
        """Return a player's parameters with their paths, each once and in order. Frozen ones are included."""
        paths: dict[Tensor, str] = {}
        for prefix, member in self._members[player].items():
            named = member.named_parameters(prefix) if isinstance(member, nn.Module) else [(prefix, member)]
            for path, parameter in named:
                paths.setdefault(parameter, path)
        return paths

    def paths(self) -> dict[Tensor, str]:
        return {parameter: path for player in self.names for parameter, path in self.owned(player).items()}

    def paths_of(self, player: str) -> list[str]:
        return list(self._members[player])

    def tensors(self) -> list[Tensor]:
        """Return every parameter and buffer, once."""
        return list(dict.fromkeys([*self.paths(), *(buffer for module in self.modules for buffer in module.buffers())]))

    def ranks(self, enabled: bool) -> Ranks:
        return Ranks(self.device(), enabled=enabled)

    def device(self) -> torch.device:
        tensors = (p for m in self.values() for p in (m.parameters() if isinstance(m, nn.Module) else [m]))
        return next((tensor.device for tensor in tensors if tensor.requires_grad), torch.device("cpu"))

    def named_members(self) -> Iterator[tuple[str, str, nn.Module]]:
        """Yield the player, the path and the module, for each module that was given."""
        for player, members in self._members.items():
            yield from ((player, path, member) for path, member in members.items() if isinstance(member, nn.Module))

    def module_names(self) -> dict[int, str]:
        """Return the path of every module, by its ``id``."""
        names: dict[int, str] = {}
        for _, prefix, member in self.named_members():
            for path, module in member.named_modules(prefix=prefix):
                names.setdefault(id(module), path)
        return names

    def layout(self) -> Layout:
        """Return the layout of the parameters that are trainable now."""
        return self.roster().layout

    def _new_layout(self) -> Layout:
        trainable = self._refuse_sharing()
        for player, paths in trainable.items():
            if not any(nn.parameter.is_lazy(parameter) or parameter.numel() for parameter in paths):
                raise CurvganError(
                    f"Player {player!r} has no trainable parameter. If it was frozen for the other player's step, "
                    "call requires_grad_(True) on it: Game separates the players itself."
                )
        _require_uniform({parameter: path for paths in trainable.values() for parameter, path in paths.items()})
        return Layout({player: list(paths) for player, paths in trainable.items()})

    def require_current(self, roster: Roster) -> None:
        """Refuse a loss that has put another parameter in the place of one that it was to be differentiated in."""
        if roster.has_the_same_members():
            return
        now = {id(parameter) for module in self.modules for parameter in module.parameters()}
        if not now.union(map(id, self.values())).issuperset(map(id, roster.layout.parameters)):
            raise CurvganError(
                "The loss replaces a parameter of a player with a new one, so the derivatives would be those of the "
                "old. Write into it under no_grad, or call the model once before the first step."
            )

    def _refuse_sharing(self) -> dict[str, dict[Tensor, str]]:
        trainable = {name: {p: path for p, path in self.owned(name).items() if p.requires_grad} for name in self.names}
        owners: dict[Tensor, tuple[str, str]] = {}
        for player, paths in trainable.items():
            for parameter, path in paths.items():
                other, other_path = owners.setdefault(parameter, (player, path))
                if other != player:
                    raise CurvganError(
                        f"Players {other!r} and {player!r} share a parameter ({other_path} is {path}), but each "
                        "parameter needs one owner. Give the other player only the modules that it trains."
                    )
        return trainable


def require_player(names: Sequence[str], player: object) -> str:
    if not isinstance(player, str) or player not in names:
        shown = repr(player) if isinstance(player, str) else f"of type {type(player).__name__}"
        raise CurvganError(f"Unknown player {shown}. Name one of {', '.join(map(repr, names))}.")
    return player


def _members(name: str, player: Player) -> dict[str, nn.Module | Tensor]:
    if isinstance(player, nn.Module | Tensor):
        members = {name: player}
    elif isinstance(player, set | frozenset):
        raise CurvganError(f"Player {name!r} is a set, whose order changes between runs. Pass a list.")
    elif isinstance(player, Mapping):
        members = {f"{name}.{key}": member for key, member in player.items()}
    else:
        listed = player if isinstance(player, Iterable) else [player]
        members = {f"{name}.{position}": member for position, member in enumerate(listed)}
    if not members:
        raise CurvganError(f"Player {name!r} is empty. If it is an iterator that was used up, pass the module itself.")
    for path, member in members.items():
        if not isinstance(member, nn.Module | Tensor):
            raise CurvganError(
                f"Player {name!r} holds a {type(member).__name__}. Pass a module, a parameter or a list of them."
            )
        if isinstance(member, Tensor) and not member.is_leaf:
            raise CurvganError(
                f"{path} is the result of an operation, not a parameter. Pass the leaf that it came from."
            )
    return members


def _require_uniform(paths: Mapping[Tensor, str]) -> None:
    first, first_path = next(iter(paths.items()))
    for parameter, path in paths.items():
        if nn.parameter.is_lazy(parameter):
            raise CurvganError(f"{path} belongs to a lazy module that has no shape yet. Call the module once first.")
        if not parameter.is_floating_point():
            raise CurvganError(
                f"{path} has dtype {parameter.dtype}. Store it as real numbers, with torch.view_as_real."
            )
        for what, ours, theirs in (("dtype", parameter.dtype, first.dtype), ("device", parameter.device, first.device)):
            if ours != theirs:
                raise CurvganError(
                    f"{path} has {what} {ours}, but {first_path} has {theirs}. Give all players one {what} with .to()."
                )
