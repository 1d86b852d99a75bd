"""Finds terms whose value depends on a player that their graph does not reach, as after ``fake.data``."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.autograd.graph import Node

from curvgan._backends.evaluation.layers import LayerTracker, describe
from curvgan._core.types import Args, Kwargs, TorchFunction
from curvgan._game import outputs
from curvgan._game.game import Game
from curvgan._rules.graph import add_leaves_behind, nodes_behind
from curvgan._torch.intercept import OnEachCall
from curvgan._torch.memory import storage_of
from curvgan._torch.patches import Uncompiled
from curvgan._torch.private.transforms import in_transform
from curvgan._torch.private.trees import tensors_in

# These functions take only a shape or a dtype from the tensors after their first.
_SHAPED_AS = ("to", "type_as", "view_as", "reshape_as", "expand_as")


class _Flow:
    def __init__(self, game: Game) -> None:
        self._players = game.players
        self._bits = {id(p): 1 << place for place, player in enumerate(game.players) for p in game.parameters(player)}
        self._sources = {storage_of(p): {player} for player in game.players for p in game.parameters(player)}
        self._behind: dict[Node | None, int] = {}
        self.cuts: list[tuple[Node, str]] = []

    def __call__(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if in_transform() or name.endswith("_like") or name.startswith("new"):
            return result
        inputs = tensors_in(args[:1] if name in _SHAPED_AS else (args, kwargs))
        sources = set[str]().union(*(self._sources.get(storage_of(tensor), ()) for tensor in inputs))
        for tensor in tensors_in(result) if sources else ():
            if tensor.layout == torch.strided and (tensor.is_floating_point() or tensor.is_complex()):
                self._sources.setdefault(storage_of(tensor), set()).update(sources)
                if tensor.grad_fn is not None and (reached := self.reach(tensor)):
                    self.cuts += [(tensor.grad_fn, player) for player in sorted(sources - reached)]
        return result

    def reach(self, tensor: Tensor) -> set[str]:
        mask = 0 if tensor.grad_fn is None else add_leaves_behind(tensor.grad_fn, self._behind, self._bits)
        return {player for place, player in enumerate(self._players) if mask >> place & 1}


def cut_terms(game: Game, loss: Callable[[], object]) -> Iterator[str]:
    flow = _Flow(game)
    layers = LayerTracker(game.members.module_names())
    with game.preserved(), torch.enable_grad(), Uncompiled(), layers.tracking(lambda _: None), OnEachCall(flow):
        scalars, _ = outputs.read(loss(), game.players, game.maximize)
    for scalar, owner in zip(scalars, [None] if game.maximize else game.players, strict=True):
        nodes = set(nodes_behind([scalar]))
        first: dict[str, Node] = {}
        for node, player in flow.cuts:
            if node in nodes and player in flow.reach(scalar):
                first.setdefault(player, node)
        for player, node in first.items():
            yield (
                f"A term of the loss{f' of {owner!r}' if owner else ''} is cut off from {player!r}, which the rest of "
                f"that loss reaches: {describe('a value', layers.maker(node))} came from {player!r} through .data, "
                ".detach() or no_grad. The mixed block leaves that term out. Unless that is meant, keep it attached."
            )
