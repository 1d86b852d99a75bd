"""The players' weights: stored, loaded, and taken from another run or a plain ``state_dict``."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from curvgan._core.errors import CurvganError
from curvgan._game.game import Game
from curvgan._torch.undo.snapshot import Snapshot

_WRAPPERS = "module.", "_orig_mod."  # DataParallel and torch.compile add these prefixes to a state_dict's keys.


def weights_of(game: Game) -> dict[str, object]:
    """A ``state_dict`` for each module, and each bare parameter itself, by path."""
    return {path: m.state_dict() if isinstance(m, nn.Module) else m.detach() for path, m in game.members.items()}


def _shapes(entry: object, prefix: str = "") -> dict[str, tuple[int, ...] | str]:
    if not isinstance(entry, Mapping):
        return {prefix[1:]: tuple(entry.shape) if isinstance(entry, Tensor) else "no tensor"}
    return {path: shape for key, value in entry.items() for path, shape in _shapes(value, f"{prefix}.{key}").items()}


def load_weights(game: Game, stored: Mapping[str, Any], *, whole: bool = True) -> None:
    own = {path: weights for path, weights in weights_of(game).items() if whole or path in stored}
    theirs = _shapes(stored)
    ours = _shapes(own)
    for key in (key for key in ours | theirs if ours.get(key) != theirs.get(key)):
        raise CurvganError(
            f"The checkpoint is of another model than the one built now: {key} is {theirs.get(key, 'missing')} there "
            f"and {ours.get(key, 'missing')} here. Undo changes to the model or its data."
        )
    for path, weights in stored.items():
        member = game.members[path]
        member.load_state_dict(weights) if isinstance(member, nn.Module) else member.detach().copy_(weights)


def substituted(game: Game, stored: Mapping[str, Any]) -> Snapshot:
    """Return a context manager in which these members have these weights.

    Loading them would invalidate graphs that the user holds.
    """
    pairs: list[tuple[Any, Tensor]] = []
    for path, weights in stored.items():
        member = game.members[path]
        own = member.state_dict(keep_vars=True) if isinstance(member, nn.Module) else None
        pairs += (
            [(member, weights)]
            if own is None
            else [(t, weights[key]) for key, t in own.items() if isinstance(t, Tensor)]
        )
    return Snapshot().substitute([tensor for tensor, _ in pairs], [value.to(tensor) for tensor, value in pairs])


def load_plain(game: Game, stored: object, path: Path) -> list[str]:
    """Load a ``state_dict`` of one player or of all players, or a dict that holds some.

    Return the members that were loaded.
    """
    own = weights_of(game)
    found: dict[Any, list[tuple[Any, Any]]] = {}
    tables = {None: stored, **stored} if isinstance(stored, Mapping) else {}
    for name, table in ((name, _unwrapped(table)) for name, table in tables.items() if isinstance(table, Mapping)):
        fitting = [member for member in own if _shapes(table) == _shapes(own[member])]
        if len(fitting) == 1 or name in fitting:
            found.setdefault(name if name in fitting else fitting[0], []).append((name, table))
        elif name in own:
            found[name] = [(name, table)]  # Loading it will fail with an error that names the difference.
        for member in own:
            prefixed = {key.removeprefix(f"{member}."): v for key, v in table.items() if key.startswith(f"{member}.")}
            if prefixed or isinstance(table.get(member), Tensor):
                found[member] = [(member, _unwrapped(prefixed) if prefixed else table[member])]
    chosen = {member: dict(tables).get(member, tables[0][1]) for member, tables in found.items()}
    unclear = [member for member, tables in found.items() if len(tables) > 1 and member not in dict(tables)]
    if not chosen or unclear:
        raise CurvganError(
            f"{path} holds {'several state_dicts that fit' if unclear else 'no state_dict that fits exactly one of'} "
            f"{', '.join(unclear or own)}. Check the model's flags, or save a dict by these names."
        )
    load_weights(game, chosen, whole=False)
    return list(chosen)


def _unwrapped(table: Mapping[Any, Any]) -> dict[str, object]:
    result = {str(key): value for key, value in table.items()}
    for prefix in 2 * _WRAPPERS:
        if result and all(key.startswith(prefix) for key in result):
            result = {key.removeprefix(prefix): value for key, value in result.items()}
    return result
