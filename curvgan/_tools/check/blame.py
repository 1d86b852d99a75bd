"""Finds the layer behind a failed check."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor, nn

from curvgan._backends.eager import Eager
from curvgan._backends.evaluation.layers import describe
from curvgan._core.errors import CurvganError
from curvgan._core.types import Args, Kwargs
from curvgan._game.game import Game
from curvgan._game.point import Point
from curvgan._tools.profiler.attribution import Attribution
from curvgan._torch.intercept import on_each_module, on_each_operator
from curvgan._torch.private.operators import AtenOperator, family
from curvgan._torch.private.trees import tensors_in, tree_map_only
from curvgan.measure import Clock


def first_non_finite(game: Game, batch: Sequence[object]) -> str | None:
    """Name the first operator that makes infinity or NaN in the loss, the gradient or a product."""
    layout = game.members.layout()
    attribution = Attribution(game.members.module_names(), Clock(layout.device))
    loss = partial(attribution.forward, partial(game.loss, *batch), [])
    first: dict[bool, str] = {}  # The key is True for the first NaN, and False for the first infinity.

    def watch(op: AtenOperator, args: Args, kwargs: Kwargs) -> object:
        result = op(*args, **kwargs)
        deliberate = any(word in family(op) for word in ("empty", "fill", "full", "where", "scalar_tensor"))
        for t in () if deliberate or op.is_view or True in first else tensors_in(result):
            if t.layout == torch.strided and t.is_floating_point() and not t.isfinite().all():
                first.setdefault(bool(t.isnan().any()), describe(family(op), attribution.current))
        return result

    with game.preserved(), suppress(CurvganError), on_each_operator(watch), Point(game, loss, "auto") as point:
        attribution.backward(lambda: point.jacobian() @ point.field(), [])
    return first.get(False) or first.get(True)


def faulty_functions(game: Game, batch: Sequence[object], is_sound: Callable[[Game], bool]) -> list[str]:
    """Name the custom Functions in the loss, except those whose layer passes the check when it is taken alone."""
    names = game.members.module_names()
    calls: dict[str | None, tuple[nn.Module, tuple[object, ...]]] = {}

    def remember(module: nn.Module, args: Args) -> None:
        calls[names.get(id(module))] = module, tree_map_only(Tensor, lambda t: t.detach().clone(), args)

    with game.preserved(), on_each_module(remember), Point(game, partial(game.loss, *batch), "fast") as point:
        derivatives = point.derivatives
        assert isinstance(derivatives, Eager)
        suspects = dict.fromkeys(derivatives.custom_functions())
    cleared = set()
    for _, layer in suspects:
        if layer is not None and layer.name in calls:
            # The layer may need arguments that a hook does not see; it then stays a suspect.
            with suppress(CurvganError, TypeError):
                cleared.update([layer] if is_sound(_alone(*calls[layer.name])) else [])
    return [describe(name, layer) for name, layer in suspects if layer not in cleared]


def _alone(module: nn.Module, args: Args) -> Game:
    """Build a game of one layer, whose two players each displace its inputs. The second also owns its parameters."""
    moved = [position for position, arg in enumerate(args) if isinstance(arg, Tensor) and arg.is_floating_point()]
    first, second = (
        {position: torch.zeros_like(args[position], requires_grad=True) for position in moved} for _ in "ab"
    )

    def loss() -> Tensor:
        inputs = [arg + first[i] + second[i] if i in first else arg for i, arg in enumerate(args)]
        return torch.stack([(y + 1).sin().sum() for y in tensors_in(module(*inputs)) if y.requires_grad]).sum()

    return Game({"a": list(first.values()), "b": [*second.values(), module]}, loss, maximize="b", distributed=False)
