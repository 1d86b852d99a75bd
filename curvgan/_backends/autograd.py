"""Stock double backward: the baseline."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from curvgan._evaluation.closure import Evaluation
from curvgan._layout import Pieces
from curvgan._rules.scope import Rules


class AutogradDerivatives:
    """Keeps each gradient's graph, so that a product is one backward pass seeded with the vector."""

    rules: Rules = {}

    def __init__(self, evaluation: Evaluation) -> None:
        self._evaluation = evaluation
        self._kept: dict[int, tuple[set[int], Pieces]] = {}
        evaluation.run(self.rules)

    def gradient(self, loss: int, wrt: Sequence[int]) -> Pieces:
        gradient = self._kept_gradient(loss, wrt)
        return {index: gradient[index].detach() for index in wrt if index in gradient}

    def prepare(self, loss: int, rows: Sequence[int], columns: Sequence[int]) -> None:
        self._kept_gradient(loss, columns)

    def hessian_product(self, vectors: Mapping[int, Pieces], wrt: Sequence[int]) -> Pieces:
        outputs, seeds = [], []
        for loss, vector in vectors.items():
            gradient = self._kept_gradient(loss, vector)
            for index, piece in vector.items():
                if index in gradient and gradient[index].requires_grad:
                    outputs.append(gradient[index])
                    seeds.append(piece)
        return self._backward(outputs, seeds, wrt, create_graph=False) if outputs else {}

    def _kept_gradient(self, loss: int, wrt: Iterable[int]) -> Pieces:
        covered, gradient = self._kept.get(loss, (set(), {}))
        needed = self._evaluation.reach[loss].intersection(wrt)
        if not needed <= covered:
            # One graph for all that was asked: with a graph per player, a product would cross shared layers twice.
            covered = covered | needed
            self._kept.pop(loss, None)
            del gradient
            gradient = self._backward([self._evaluation.losses[loss]], None, sorted(covered), create_graph=True)
            self._kept[loss] = covered, gradient
        return gradient

    def _backward(
        self, outputs: list[Tensor], seeds: list[Tensor] | None, wrt: Sequence[int], *, create_graph: bool
    ) -> Pieces:
        inputs = [self._evaluation.parameters[index] for index in wrt]
        with self._evaluation.differentiating():
            results = torch.autograd.grad(
                outputs, inputs, seeds, retain_graph=True, create_graph=create_graph, allow_unused=True
            )
        return {index: result for index, result in zip(wrt, results, strict=True) if result is not None}
