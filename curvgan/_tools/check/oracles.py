"""The references for a check: one plain call, and float64 differences of a recording or of the game run again."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from curvgan._backends.eager import Eager
from curvgan._backends.evaluation.closure import Evaluation
from curvgan._backends.protocol import Backend
from curvgan._backends.replayed.derivatives import Replayed
from curvgan._backends.replayed.finite_difference import Differences, differences_of
from curvgan._core.types import Args, Kwargs, Result, TorchFunction
from curvgan._game import outputs
from curvgan._game.game import Game
from curvgan._rules.routing import Rules
from curvgan._torch.intercept import OnEachCall
from curvgan._torch.layout import Pieces
from curvgan._torch.patches import Uncompiled
from curvgan._torch.private.trees import tensors_in, tree_map_only
from curvgan._torch.undo.snapshot import Snapshot
from curvgan._torch.undo.writes import Writes, writes_of


class Values(NamedTuple):
    """One player's loss and gradient. The gradient is ``None`` if PyTorch raises when it is asked for it."""

    loss: Tensor
    gradient: Tensor | None


def plain_call(game: Game, loss: Callable[[], object]) -> dict[str, Values]:
    """Return what the user's own code and ``autograd.grad`` give, with none of our rules."""
    layout = game.members.layout()
    results = {}
    with game.preserved(), torch.enable_grad(), Uncompiled():
        scalars, _ = outputs.read(loss(), game.players, game.maximize)
        for parameter in layout.parameters:  # The loss may have left some of them frozen.
            parameter.requires_grad_(True)
        for number, player in enumerate(game.players):
            scalar = scalars[number % len(scalars)] * (-1 if player == game.maximize else 1)
            indices = layout.indices([player])
            gradient = None
            with suppress(RuntimeError), torch.autocast(layout.device.type, enabled=False):
                own = [layout.parameters[index] for index in indices]
                found = torch.autograd.grad(scalar, own, retain_graph=True, materialize_grads=True)
                gradient = layout.join(dict(zip(indices, found, strict=True)), [player])
            results[player] = Values(scalar.detach(), gradient)
    return results


class Recorded(Replayed):
    def __init__(self, evaluation: Evaluation, rules: Rules) -> None:
        differences = partial(differences_of, evaluation.parameters, torch.float64, native_gates=True)
        super().__init__(evaluation, rules, differences)
        self._losses = cache(lambda loss: differences(self.program_of(loss)))

    def loss_at(self, loss: int, displacement: Pieces) -> float:
        with self._evaluation.differentiating(), torch.no_grad():
            return float(self._losses(loss).function(displacement).get(0, 0.0))


class Rerun:
    """Takes differences by running the game again.

    ReLUs are free to flip here, so the differences converge only with a step that crosses no kink.
    """

    def __init__(self, evaluation: Evaluation, rules: Rules) -> None:
        self._evaluation = evaluation
        self._rules = rules
        self._randomness = Snapshot(device=evaluation.parameters[0].device)
        eager = Eager.run(evaluation, rules, twice=False)
        self.gradient = cache(eager.gradient)
        self.prepare = eager.prepare

    def hessian_product(self, vectors: Mapping[int, Pieces], wrt: Sequence[int]) -> Pieces:
        ((loss, vector),) = vectors.items()
        reach = self._evaluation.reach[loss]
        if reach.isdisjoint(vector) or reach.isdisjoint(wrt):
            return {}

        def read(eager: Eager, _: Evaluation) -> Pieces:
            return {index: piece.to_dense() for index, piece in eager.gradient(loss, wrt).items()}

        centre = self._at(read, {})
        slope = Differences(
            partial(self._at, read), centre, lambda _: centre, self._evaluation.parameters, torch.float64
        )
        product = slope(vector)
        return product if any(piece.any() for piece in product.values()) else {}

    def loss_at(self, loss: int, displacement: Pieces) -> float:
        return self._at(lambda _, evaluation: float(evaluation.losses[loss].detach()), displacement)

    def _at(self, read: Callable[[Eager, Evaluation], Result], displacement: Pieces) -> Result:
        moved = [self._evaluation.parameters[index] for index in displacement]
        again = self._evaluation.again()
        self._randomness.restore()
        self._evaluation.snapshot.restore()
        with Snapshot().substitute(moved, [p.data + d for p, d in zip(moved, displacement.values(), strict=True)]):
            return read(Eager.run(again, self._rules, twice=False), again)


def oracle(way: type[Recorded | Rerun], rules: Rules) -> Backend:
    whole = "finite differences, with the whole game run in float64"
    return Backend("float64 finite differences" if way is Recorded else whole, rules, way)


def promoted(loss: Callable[..., object]) -> Callable[..., object]:
    def wide(*batch: object) -> object:
        with OnEachCall(_promoting):
            return loss(*_widened(batch))

    return wide


def _widened(tree: object) -> Any:
    return tree_map_only(Tensor, lambda t: t.double() if t.is_floating_point() else t, tree)


def _promoting(func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
    """Cast to float64 whatever meets a float64 tensor. That also reaches the data that a loss has closed over."""
    if any(t.dtype == torch.float64 for t in tensors_in((args, kwargs))) and func is not torch.autograd.grad:
        wide, kwargs = _widened((args, kwargs))
        args = (args[0], *wide[1:]) if writes_of(func) is Writes.FIRST else wide
    return func(*args, **kwargs)
