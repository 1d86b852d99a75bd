"""Products with the Gauss-Newton matrix ``J^T H J`` of a loss that is split at a network's results.

``J`` is the Jacobian of the results in the weights, and ``H`` is the Hessian of the loss in the results.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from curvgan._backends.evaluation.closure import Evaluation
from curvgan._core.types import Gradients
from curvgan._rules.graph import blocking, reached
from curvgan._torch.layout import Pieces

Head = Tensor | GradientEdge
# This takes outputs, their seeds, inputs, and whether the gradients get a graph. It keeps the outputs' graph.
Backward = Callable[[Sequence[Head], Sequence[Tensor], Sequence[Head], bool], Gradients]


class Flaw(NamedTuple):
    """Why a loss cannot be split.

    Attributes:
        bypassed: The parameters that it reaches other than through the results. If there are none, the network
            returns the loss itself.
        uses_results: Whether it uses any result at all.
    """

    bypassed: tuple[int, ...]
    uses_results: bool


class Split:
    """A loss as a function of some results, which in turn are functions of the ``weights``."""

    def __init__(
        self, loss: Tensor, results: Iterable[Head], weights: Mapping[int, Tensor], backward: Backward
    ) -> None:
        self._loss = loss
        self._weights = weights
        self._backward = backward
        by_place = {(edge.node, edge.output_nr): edge for edge in map(edge_of, results)}
        # A result may feed another, as when a network is called on its own output. Only the loss's own uses count.
        self._results: list[GradientEdge] = []
        outer: list[Node] = []
        start = get_gradient_edge(loss) if loss.requires_grad else None
        waiting: list[tuple[Node | None, int]] = [] if start is None else [(start.node, start.output_nr)]
        seen = set(waiting)
        for node, number in waiting:
            if (node, number) in by_place and node is not None:
                self._results.append(by_place[node, number])
            elif node is not None:
                outer.append(node)
                waiting += [place for place in dict.fromkeys(node.next_functions) if place not in seen]
                seen.update(node.next_functions)
        indices = list(weights)
        self._bypassed = tuple(sorted(indices[place] for place in reached(outer, list(weights.values()))))

    def flaw(self) -> Flaw | None:
        if self._bypassed:
            return Flaw(self._bypassed, bool(self._results))
        slopes = [slope for _, slope in self.slopes]
        is_the_loss = slopes and not any(slope.dim() or slope.requires_grad for slope in slopes)
        return Flaw((), True) if is_the_loss else None

    @cached_property
    def slopes(self) -> list[tuple[GradientEdge, Tensor]]:
        """Each result with the loss's gradient in it, which has a graph unless the loss is linear in it."""
        if not self._results:
            return []
        with self._stopping_at_the_results():
            found = self._backward([self._loss], [torch.ones_like(self._loss)], self._results, True)
        return [(result, slope) for result, slope in zip(self._results, found, strict=True) if slope is not None]

    def product(self, vector: Pieces, wrt: Sequence[int]) -> Pieces:
        """Return the rows ``wrt`` of the matrix times a vector."""
        curved, stand_ins, transposed = self._transposed_jacobian
        moving = [index for index in vector if index in transposed]
        if not moving:
            return {}
        tangents = self._backward([transposed[i] for i in moving], [vector[i] for i in moving], stand_ins, False)
        places = [place for place, tangent in zip(curved, tangents, strict=True) if tangent is not None]
        if not places:
            return {}
        with self._stopping_at_the_results():
            bent = self._backward(
                [self.slopes[place][1] for place in places],
                [tangent for tangent in tangents if tangent is not None],
                [result for result, _ in self.slopes],
                False,
            )
        return self.pulled_back({place: own for place, own in enumerate(bent) if own is not None}, wrt)

    def pulled_back(self, seeds: Pieces, wrt: Iterable[int], *, create_graph: bool = False) -> Pieces:
        """Multiply by ``J^T``. The seeds are keyed by their places among the ``slopes``."""
        indices = [index for index in wrt if index in self._weights]
        if not (seeds and indices):
            return {}
        results = [self.slopes[place][0] for place in seeds]
        found = self._backward(results, list(seeds.values()), [self._weights[i] for i in indices], create_graph)
        return {index: piece for index, piece in zip(indices, found, strict=True) if piece is not None}

    @cached_property
    def _transposed_jacobian(self) -> tuple[list[int], list[Tensor], Pieces]:
        """Return the places of the results that the loss is not linear in, a seed ``w`` for each, and ``J^T w``.

        That is linear in ``w``, so its pullback of a vector is ``J`` times the vector, whatever ``w`` is.
        """
        seeds = {place: _irregular_like(slope) for place, (_, slope) in enumerate(self.slopes) if slope.requires_grad}
        transposed = self.pulled_back(seeds, self._weights, create_graph=True)
        return list(seeds), list(seeds.values()), {i: piece for i, piece in transposed.items() if piece.requires_grad}

    @contextmanager
    def _stopping_at_the_results(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for result in self._results:
                if result.node.next_functions:
                    hooks.enter_context(blocking(result.node, result.output_nr))
            yield


def edge_of(head: Head) -> GradientEdge:
    return get_gradient_edge(head) if isinstance(head, Tensor) else head


def split_of(evaluation: Evaluation, loss: int, network: int, weights: Sequence[int], backward: Backward) -> Split:
    reached_weights = {index: evaluation.parameters[index] for index in weights if index in evaluation.reach[loss]}
    return Split(evaluation.losses[loss], evaluation.results[network], reached_weights, backward)


def _irregular_like(tensor: Tensor) -> Tensor:
    """Return a leaf whose values no layer cancels, since a gradient of zero would hide a backward that is opaque."""
    values = torch.arange(tensor.numel(), device=tensor.device, dtype=torch.float32).cos()
    return values.to(tensor.dtype).view(tensor.shape).requires_grad_()
