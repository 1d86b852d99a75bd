"""Double backward, run by PyTorch's engine."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from curvgan._errors import UnsupportedError
from curvgan._evaluation import guards
from curvgan._evaluation.closure import Evaluation
from curvgan._evaluation.layers import Layer, describe
from curvgan._layout import Pieces
from curvgan._rules.routing import Rules


class Eager:
    """Keeps each gradient's graph if it is to differentiate ``twice``. A product is then one backward pass."""

    def __init__(
        self,
        evaluation: Evaluation,
        rules: Rules,
        observer: AbstractContextManager[Any] | None = None,
        *,
        way_out: str = "finite-difference",
        twice: bool = True,
    ) -> None:
        self._evaluation, self._way_out, self._twice = evaluation, way_out, twice
        self.kept: dict[int, tuple[set[int], Pieces]] = {}
        nodes = self.nodes = evaluation.run(rules, observer)
        self.custom = guards.custom_nodes(nodes)
        # Gradients are still right, so only a product raises this.
        self._refusal = guards.refusal_of_third_derivative(nodes)
        for node in filter(guards.is_once_differentiable, self.custom):
            self._refuse(node, "is marked once_differentiable")

    def custom_functions(self) -> list[tuple[str, Layer | None]]:
        return [(node.name().removesuffix("Backward"), self._evaluation.layers.maker(node)) for node in self.custom]

    def _refuse(self, node: Node, reason: str) -> None:
        culprit = describe(node.name().removesuffix("Backward"), self._evaluation.layers.maker(node))
        self._refusal = (
            f"{culprit} {reason}, so double backward would drop its terms. Write its backward in differentiable "
            "PyTorch operations, or use backend='finite-difference'."
        )

    def _vet_backward(self, node: Node, results: Sequence[Tensor | None], received: Sequence[Tensor | None]) -> None:
        """A backward is linear in what it receives, so a result that is cut off from it was computed elsewhere."""
        cut = [result for result in results if result is not None and not result.requires_grad]
        traceable = all(g is not None and g.requires_grad for g in received)
        if self._refusal is None and traceable and any(result.any() for result in cut):
            self._refuse(node, "has a backward that autograd cannot follow")

    def gradient(self, loss: int, wrt: Sequence[int]) -> Pieces:
        if not self._twice:
            output, reached = self._evaluation.losses[loss], sorted(self._evaluation.reach[loss].intersection(wrt))
            # With one loss there is one pass, which may free the graph as it goes.
            several = len(self._evaluation.losses) > 1
            return self._backward([output], [torch.ones_like(output)], reached, False, several) if reached else {}
        gradient = self.kept_gradient(loss, wrt)
        return {index: gradient[index].detach() for index in wrt if index in gradient}

    def prepare(self, loss: int, rows: Sequence[int], columns: Sequence[int]) -> None:
        self.kept_gradient(loss, columns)

    def hessian_product(self, vectors: Mapping[int, Pieces], wrt: Sequence[int]) -> Pieces:
        outputs, seeds = [], []
        for loss, vector in vectors.items():
            gradient = self.kept_gradient(loss, vector)
            for index, piece in vector.items():
                if index in gradient and gradient[index].requires_grad:
                    outputs.append(gradient[index])
                    seeds.append(piece)
        if self._refusal is not None:
            raise UnsupportedError(self._refusal)
        return self._backward(outputs, seeds, wrt, create_graph=False) if outputs else {}

    def kept_gradient(self, loss: int, wrt: Iterable[int]) -> Pieces:
        covered, gradient = self.kept.get(loss, (set(), {}))
        needed = self._evaluation.reach[loss].intersection(wrt)
        if not needed <= covered:
            # One graph for all that was asked: with a graph per player, a product would cross shared layers twice.
            covered = covered | needed
            self.kept.pop(loss, None)
            del gradient
            output = self._evaluation.losses[loss]
            with ExitStack() as hooks, torch.inference_mode(False):
                for node in self.custom:
                    hooks.enter_context(node.register_hook(partial(self._vet_backward, node)))
                # A seed that needs a gradient shows whether each custom backward passes its history on.
                seed = torch.ones((), dtype=output.dtype, device=output.device, requires_grad=bool(self.custom))
                gradient = self._backward([output], [seed], sorted(covered), create_graph=True)
            self.kept[loss] = covered, gradient
        return gradient

    def _backward(
        self,
        outputs: list[Tensor],
        seeds: list[Tensor],
        wrt: Sequence[int],
        create_graph: bool,
        retain_graph: bool = True,
    ) -> Pieces:
        inputs = [self._evaluation.parameters[index] for index in wrt]
        try:
            with self._evaluation.differentiating():
                results = torch.autograd.grad(
                    outputs, inputs, seeds, retain_graph=retain_graph, create_graph=create_graph, allow_unused=True
                )
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise UnsupportedError(
                f"Double backward failed: {error}\nIf plain PyTorch has this gradient, use backend={self._way_out!r}."
            ) from error
        return {index: result for index, result in zip(wrt, results, strict=True) if result is not None}
