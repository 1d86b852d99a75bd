"""Translates between a game's parameters and losses, and the numbers of a compiled graph's values."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import count, islice
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from curvgan._backends.gauss_newton import Split
from curvgan._backends.protocol import Work
from curvgan._compiler.eager.replay import Replay, gradient_of
from curvgan._compiler.eager.reruns import Reruns
from curvgan._compiler.ir.graph import in_order_of
from curvgan._core.types import Gradients
from curvgan._torch.layout import Pieces

if TYPE_CHECKING:
    from curvgan._compiler.eager.contract import History
    from curvgan._compiler.invocation import WholeLoss


def wiring_of(whole: WholeLoss, parameters: Sequence[Tensor], counts: Sequence[int]) -> Wiring:
    """``counts`` says how many results of each network follow the losses."""
    histories = whole.execution.compiled.contract.histories
    indices = dict(zip(map(id, parameters), count()))
    owners = tuple(map(indices.get, map(id, whole.inputs.values())))
    losses = whole.losses[: len(whole.losses) - sum(counts)]
    following = iter(whole.losses[len(losses) :])
    results = tuple(tuple(islice(following, own)) for own in counts) if counts else ()
    return _wiring(tuple(whole.inputs), owners, losses, tuple(map(histories.get, losses)), results)  # type: ignore[arg-type]


class Wiring:
    """Which of a compiled graph's numbered values are the game's losses and parameters.

    Attributes:
        reach: For each loss, the indices of the parameters that it depends on.
        gradients: Each loss that has a gradient, with the values that it is differentiated in.
        results: For each network, the values that its calls have returned, if those were noted.
        saved: The inputs that must not change before a derivative is taken.
    """

    def __init__(
        self,
        inputs: Sequence[int],
        indices: Sequence[int | None],
        losses: Sequence[int | None],
        histories: Sequence[History | None],
        results: Sequence[Sequence[int | None]],
    ) -> None:
        """``indices`` has, for each input, its index among the game's parameters, or ``None``."""
        trained = tuple((number, index) for number, index in zip(inputs, indices, strict=True) if index is not None)
        self.key = repr((trained, losses, results))
        self.results = results
        self.losses = losses
        self.index = dict(trained)
        self.number = {index: number for number, index in trained}
        sources = [() if own is None else tuple(n for n in own.sources if n in self.index) for own in histories]
        self.reach = [{self.index[number] for number in numbers} for numbers in sources]
        self.gradients = [(loss, own) for loss, own in zip(losses, sources, strict=True) if loss is not None and own]
        self.saved = {number for own in histories if own is not None for number in own.saved}.difference(losses)

    def run(self, work: Work, replay: Replay, tensors: Sequence[Tensor]) -> list[object]:
        return work(_Wired(replay, self), tensors)


_wiring = lru_cache(64)(Wiring)


class _Wired:
    """Offers a replay's derivatives through the interface of a backend."""

    def __init__(self, replay: Replay, wiring: Wiring) -> None:
        self._replay = replay
        self._wiring = wiring

    def gradient(self, loss: int, wrt: Sequence[int]) -> Pieces:
        numbers = self._numbers([loss], wrt)
        output = self._wiring.losses[loss]
        return self._by_index(self._replay.gradient(output, numbers)) if numbers and output is not None else {}

    def prepare(self, loss: int, rows: Sequence[int], columns: Sequence[int]) -> None:
        self.gradient(loss, columns)

    def hessian_product(self, vectors: Mapping[int, Pieces], wrt: Sequence[int]) -> Pieces:
        seeds: dict[Any, Pieces] = {}
        for loss, vector in vectors.items():
            for number in self._numbers([loss], vector):
                own = seeds.setdefault(self._wiring.losses[loss], {})
                piece = vector[self._wiring.index[number]]
                # Two players may share one loss, so their vectors add up.
                own[number] = own[number] + piece if number in own else piece
        rows = self._numbers(vectors, wrt)
        return self._by_index(self._replay.hessian_product(seeds, rows)) if seeds and rows else {}

    def split(self, loss: int, network: int, weights: Sequence[int]) -> Split:
        replay = self._replay
        output = self._wiring.losses[loss]
        results = [replay.values[number] for number in self._wiring.results[network] if number is not None]
        sources = {self._wiring.index[number]: replay.source(number) for number in self._numbers([loss], weights)}
        head = torch.zeros(()) if output is None else replay.values[output]
        return Split(head, [result for result in results if result.requires_grad], sources, _backward)

    def descended(
        self, outer: int, wrt: Sequence[int], inner: int, moving: Sequence[int], rate: Tensor, steps: int
    ) -> tuple[Pieces, Tensor]:
        replay = self._replay
        inner_output, outer_output = (self._wiring.losses[loss] for loss in (inner, outer))
        numbers = self._numbers([inner], moving)
        rows = self._numbers([inner, outer], wrt)
        weights = {number: replay.source(number) for number in numbers}
        values: Mapping[int, Tensor] = replay.values
        reruns = Reruns(replay, numbers)
        replay.assumed = []
        with torch.enable_grad():
            for done in range(steps if numbers and inner_output is not None else 0):
                assert inner_output is not None
                if done:
                    gradient = gradient_of(values[inner_output], weights)
                else:
                    gradient = replay.kept_gradient(inner_output, numbers)
                weights |= {n: _descended(weights[n], rate, gradient[n]) for n in numbers if n in gradient}
                values = reruns.outputs_at(weights)
        with torch.no_grad():
            sources = {number: replay.source(number) for number in rows}
            total = {} if outer_output is None else gradient_of(values[outer_output], sources)
        conditions = [torch.ones((), dtype=torch.bool, device=rate.device), *replay.assumed]
        return self._by_index(total), torch.cat([own.to(rate.device).view(1) for own in conditions]).all()

    def _numbers(self, losses: Collection[int], indices: Iterable[int]) -> list[int]:
        reach = set[int]().union(*(self._wiring.reach[loss] for loss in losses))
        return [self._wiring.number[index] for index in indices if index in reach]

    def _by_index(self, pieces: Pieces) -> Pieces:
        return {self._wiring.index[number]: piece for number, piece in pieces.items()}


def _descended(weight: Tensor, rate: Tensor, gradient: Tensor) -> Tensor:
    """The result has the weight's strides, since the graph's calls were made for those."""
    return in_order_of(weight - rate * gradient, weight.stride())


def _backward(outputs: Sequence[Any], seeds: Sequence[Tensor], inputs: Sequence[Any], create_graph: bool) -> Gradients:
    with torch.autograd.set_multithreading_enabled(False):
        return torch.autograd.grad(outputs, inputs, seeds, True, create_graph, allow_unused=True)
