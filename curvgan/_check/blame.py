"""Finds the layer behind a failed check."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from curvgan._backends import resolve
from curvgan._backends.fast import FastDerivatives
from curvgan._errors import CurvganError
from curvgan._evaluation.layers import before_each_module, describe
from curvgan._evaluation.program import family
from curvgan._game.game import Game
from curvgan._profiler.attribution import Attribution
from curvgan._profiler.clock import Clock
from curvgan._torch_internals import TorchDispatchMode, tensors_in, tree_map_only, without_function_modes


def first_non_finite(game: Game, batch: Sequence[Any]) -> str | None:
    """The first operator that makes infinity or NaN in the loss, the gradient or a product."""
    layout = game._players.layout()
    attribution = Attribution(game._players.module_names(), Clock(layout.device))
    loss = partial(attribution.forward, partial(game.loss, *batch), [])
    with (
        game._preserved(),
        suppress(CurvganError),
        _Watch(attribution) as watch,
        game._point(loss, resolve("auto")) as point,
    ):
        attribution.backward(lambda: point._product(point._pattern(False), game.players, point._gradient(game.players)))
    return watch.first_infinity or watch.first_nan


class _Watch(TorchDispatchMode):
    def __init__(self, attribution: Attribution) -> None:
        super().__init__()
        self._attribution = attribution
        self.first_nan: str | None = None
        self.first_infinity: str | None = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_function_modes():
            result = op(*args, **(kwargs or {}))
            deliberate = any(word in family(op) for word in ("empty", "fill", "full", "where", "scalar_tensor"))
            values = [t for t in tensors_in(result) if t.layout == torch.strided and t.is_floating_point()]
            if not deliberate and self.first_nan is None and not op.is_view:
                place = describe(family(op), self._attribution.current)
                if any(t.isnan().any() for t in values):
                    self.first_nan = place
                elif self.first_infinity is None and any(t.isinf().any() for t in values):
                    self.first_infinity = place
        return result


def faulty_functions(game: Game, batch: Sequence[Any], is_sound: Callable[[Game], bool]) -> list[str]:
    """The custom Functions in the loss, less those whose layer passes the check when taken alone."""
    names = game._players.module_names()
    calls: dict[str | None, tuple[nn.Module, Any]] = {}

    def remember(module: nn.Module, args: Any) -> None:
        calls[names.get(id(module))] = module, tree_map_only(Tensor, lambda t: t.detach().clone(), args)

    with game._preserved(), before_each_module(remember), game.linearize(*batch, backend="fast") as point:
        derivatives = point._open()
        assert isinstance(derivatives, FastDerivatives)
        suspects = dict.fromkeys(derivatives.custom_functions())
    cleared = set()
    for _, layer in suspects:
        if layer is not None and layer.name in calls:
            # The layer may need arguments that a hook does not see; it then stays a suspect.
            with suppress(CurvganError, TypeError):
                cleared.update([layer] if is_sound(_alone(*calls[layer.name])) else [])
    return [describe(name, layer) for name, layer in suspects if layer not in cleared]


def _alone(module: nn.Module, args: Sequence[Any]) -> Game:
    """A game between two displacements of a layer's inputs; the second also holds its parameters."""
    moved = [position for position, arg in enumerate(args) if isinstance(arg, Tensor) and arg.is_floating_point()]
    first, second = (
        {position: torch.zeros_like(args[position], requires_grad=True) for position in moved} for _ in "ab"
    )

    def loss() -> Tensor:
        inputs = [arg + first[i] + second[i] if i in first else arg for i, arg in enumerate(args)]
        return torch.stack([(y + 1).sin().sum() for y in tensors_in(module(*inputs)) if y.requires_grad]).sum()

    return Game({"a": list(first.values()), "b": [*second.values(), module]}, loss, maximize="b", distributed=False)
