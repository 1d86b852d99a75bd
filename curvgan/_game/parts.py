"""Finds the parameters behind a name, such as a profile shows for a layer."""

import difflib
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

from curvgan._core.errors import CurvganError
from curvgan._game.players import Players, Roster

# This is a player's name, the path of a module or a parameter inside one, or several such paths.
Name = str | Sequence[str]


class Part(NamedTuple):
    """Some of one player's trainable parameters, by their indices in the layout."""

    player: str
    indices: tuple[int, ...]


def part_named(name: Name, members: Players, roster: Roster) -> Part:
    layout = roster.layout
    if isinstance(name, str) and name in members.names:
        return Part(name, layout.indices([name]))
    names = name if isinstance(name, list | tuple) and name else [name]
    numbers = {parameter: index for index, parameter in enumerate(layout.parameters)}
    found = [parameter for own in names for parameter in _parameters_of(own, members)]
    indices = tuple(dict.fromkeys(numbers[parameter] for parameter in found if parameter in numbers))
    if not indices:
        raise CurvganError(f"{name!r} has no trainable parameter. Name a layer that holds weights.")
    player, *others = sorted(layout.owners(indices))
    if others:
        raise CurvganError(f"{name!r} spans the players {player!r} and {others[0]!r}. Name the parts of one of them.")
    return Part(player, indices)


def _parameters_of(name: object, members: Players) -> list[Tensor]:
    if not isinstance(name, str):
        members.require(name)
    known: dict[str, nn.Module | Tensor] = dict(members)
    for _, path, module in members.named_members():
        if str(name).startswith(f"{path}."):
            known |= module.named_modules(prefix=path, remove_duplicate=False)
            known |= module.named_parameters(path, remove_duplicate=False)
    if name in members.names:
        return list(members.owned(str(name)))
    if name not in known:
        close = difflib.get_close_matches(str(name), known, 1)
        raise CurvganError(
            f"Unknown player {name!r}, and no layer has that path. Name one of {', '.join(map(repr, members.names))}, "
            "or a module inside one by its dotted path" + (f", such as {close[0]!r}." if close else ".")
        )
    found = known[str(name)]
    return list(found.parameters()) if isinstance(found, nn.Module) else [found]
