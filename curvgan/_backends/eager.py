"""Double backward, run by PyTorch's engine."""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor

from curvgan._backends.evaluation.closure import Evaluation
from curvgan._backends.evaluation.layers import Layer
from curvgan._backends.gauss_newton import Head, Split, split_of
from curvgan._core.errors import CurvganError, UnsupportedError
from curvgan._core.types import Gradients
from curvgan._rules.graph import nodes_behind
from curvgan._rules.kept_gradients import KeptGradients
from curvgan._rules.marks import Kind, marks_on
from curvgan._rules.penalties import custom_nodes, function_name, is_once_differentiable, watch_backward, why_not_twice
from curvgan._rules.routing import Rules
from curvgan._torch.layout import Pieces

_FIRST_ORDER_ONLY = "This method sets second_order = False, so its points have no products. Remove that line."
_LAYER_BY_LAYER = ContextVar("layer_by_layer", default=False)


@contextmanager
def layer_by_layer() -> Iterator[None]:
    """Make compiled modules run eagerly in the games of this block, since a profile needs each layer's own calls."""
    token = _LAYER_BY_LAYER.set(True)
    try:
        yield
    finally:
        _LAYER_BY_LAYER.reset(token)


class Eager(KeptGradients):
    """The derivatives of an evaluation whose closure has been called.

    With ``twice``, each gradient keeps its graph, so that a Hessian-vector product is one more backward pass.
    """

    is_last_pass = False

    def __init__(self, evaluation: Evaluation, *, way_out: str = "finite-difference", twice: bool = True) -> None:
        """``way_out`` names the backend that an error suggests if PyTorch lacks a derivative."""
        self._evaluation = evaluation
        self._way_out = way_out
        self._twice = twice
        self._splits: dict[tuple[int, int], Split] = {}
        self.custom = custom_nodes(evaluation.inspect())
        super().__init__(evaluation.reach)
        self.is_vetted = evaluation.vet_graphs(twice=twice)
        # This says why second derivatives would be wrong. Gradients are still right, so only a product raises it.
        self._refusal: str | None = None
        for node in self.custom if twice else ():
            watch_backward(node, evaluation.layers.name_of(node))
            if is_once_differentiable(node):
                self._refusal = why_not_twice(node, evaluation.layers.name_of(node))

    @classmethod
    def run(cls, evaluation: Evaluation, rules: Rules, **options: Any) -> "Eager":
        evaluation.run(rules)
        return cls(evaluation, **options)

    @classmethod
    def run_with_compiled_parts(cls, evaluation: Evaluation, rules: Rules, **options: Any) -> "Eager":
        if _LAYER_BY_LAYER.get():
            return cls.run(evaluation, rules, **options)
        evaluation.run_with_compiled_parts(rules, twice=options.get("twice", True))
        return cls(evaluation, **options)

    def custom_functions(self) -> list[tuple[str, Layer | None]]:
        return [(function_name(node), self._evaluation.layers.maker(node)) for node in self.custom]

    def gradient(self, loss: int, wrt: Sequence[int]) -> Pieces:
        if not self._twice:
            output = self._evaluation.losses[loss]
            reached = sorted(self._evaluation.reach[loss].intersection(wrt))
            # With one loss there is one pass, which may free the graph as it goes.
            several = len(self._evaluation.losses) > 1
            return self.backward([output], [torch.ones_like(output)], reached, False, several) if reached else {}
        return super().gradient(loss, wrt)

    def prepare(self, loss: int, rows: Sequence[int], columns: Sequence[int]) -> None:
        self.kept_gradient(loss, columns)

    def hessian_product(self, vectors: Mapping[int, Pieces], wrt: Sequence[int]) -> Pieces:
        if not self._twice:
            raise CurvganError(_FIRST_ORDER_ONLY)
        outputs, seeds = self.heads_and_seeds(vectors)
        self.require_right_products()
        keeps_graph = not (self.is_last_pass and self._evaluation.owns_its_graph)
        product = self.backward(outputs, seeds, wrt, create_graph=False, retain_graph=keeps_graph) if outputs else {}
        # This is checked again, since a hook that clips gradients may have acted only in this pass.
        self._evaluation.require_twice_differentiable(by_formulas=True)
        return product

    def differentiable_product(
        self, loss: int, vector: Pieces | None, columns: Sequence[int], wrt: Sequence[int]
    ) -> Pieces:
        """Return a Hessian's product with a graph. Without a ``vector``, it takes the gradient in the ``columns``."""
        gradient = self.kept_gradient(loss, columns)
        outputs, seeds = self.heads_and_seeds({loss: gradient if vector is None else vector})
        self.require_right_products()
        # The backward of a custom Function may itself call one, whose backward is now differentiated in turn.
        for node in custom_nodes(nodes_behind(outputs)):
            watch_backward(node, function_name(node))
        product = self.backward(outputs, seeds, wrt, create_graph=True) if outputs else {}
        self.require_right_products()
        return product

    def split(self, loss: int, network: int, weights: Sequence[int]) -> Split:
        if not self._twice:
            raise CurvganError(_FIRST_ORDER_ONLY)
        if (loss, network) not in self._splits:
            # A cycle would keep the graph until the garbage collector runs.
            backward = partial(Eager.vetted_backward, weakref.proxy(self))
            self._splits[loss, network] = split_of(self._evaluation, loss, network, weights, backward)
        return self._splits[loss, network]

    def require_right_products(self) -> None:
        self._evaluation.require_twice_differentiable(by_formulas=True)
        if self._refusal is not None:
            raise UnsupportedError(self._refusal)

    def vetted_backward(
        self, outputs: Sequence[Head], seeds: Sequence[Tensor], inputs: Sequence[Head], create_graph: bool
    ) -> Gradients:
        """Take a backward pass that is part of a second derivative."""
        options = {"retain_graph": True, "create_graph": create_graph}
        found = self._evaluation.gradients(outputs, inputs, seeds, self._way_out, **options)
        self.require_right_products()
        return found

    def _new_gradient(self, scalar: int, wrt: Sequence[int]) -> Pieces:
        output = self._evaluation.losses[scalar]
        with self._evaluation.differentiating():
            seed = torch.ones((), dtype=output.dtype, device=output.device)
            gradient = self.backward([output], [seed], wrt, create_graph=True)
        for _, mark in marks_on(nodes_behind(gradient.values())) if self.custom else ():
            self._refusal = self._refusal or (mark.text if mark.kind is Kind.BROKEN else None)
        return gradient

    def backward(
        self,
        outputs: list[Tensor],
        seeds: list[Tensor],
        wrt: Sequence[int],
        create_graph: bool,
        retain_graph: bool = True,
    ) -> Pieces:
        inputs = [self._evaluation.parameters[index] for index in wrt]
        options = {"retain_graph": retain_graph, "create_graph": create_graph}
        results = self._evaluation.gradients(outputs, inputs, seeds, self._way_out, **options)
        return {index: result for index, result in zip(wrt, results, strict=True) if result is not None}
