"""The shared part of the backends that differentiate a recording of the gradient."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from curvgan._backends.evaluation.closure import Evaluation
from curvgan._backends.gauss_newton import Flaw, Head, Split, edge_of, split_of
from curvgan._backends.replayed.operations import Recording
from curvgan._backends.replayed.tape import Tape
from curvgan._core.types import Gradients
from curvgan._rules.marks import Kind
from curvgan._rules.routing import Rules
from curvgan._torch.layout import Pieces

# A slope takes a direction, and returns the derivative of a recorded function along it.
Slope = Callable[[Pieces], Pieces]


class Replayed:
    """Derivatives that come from replaying a recording of the gradient.

    ``create_graph`` applies while recording, since some operators choose a differentiable backward formula only then.
    """

    def __init__(
        self,
        evaluation: Evaluation,
        rules: Rules,
        slope_of: Callable[[Recording], Slope],
        *,
        create_graph: bool = False,
    ) -> None:
        self._evaluation = evaluation
        self._slope_of = cache(slope_of)
        self._tape = Tape(evaluation)
        self._recorded: dict[tuple[int, tuple[int, ...]], tuple[Pieces, Recording]] = {}
        self._splits: dict[tuple[int, int], tuple[Split, Recording]] = {}
        evaluation.run(rules, self._tape.recording())
        evaluation.inspect()
        self._by_formulas = create_graph
        self._create_graph = create_graph or evaluation.has(Kind.ZERO_ROOT)
        with torch.enable_grad():
            self._tape.inspect(evaluation.losses)

    def gradient(self, loss: int, wrt: Sequence[int]) -> Pieces:
        return dict(self._record(loss, wrt)[0])

    def prepare(self, loss: int, rows: Sequence[int], columns: Sequence[int]) -> None:
        self._record(loss, rows)

    def hessian_product(self, vectors: Mapping[int, Pieces], wrt: Sequence[int]) -> Pieces:
        total: Pieces = {}
        for loss, vector in vectors.items():
            _, program = self._record(loss, wrt)
            for index, piece in self.slope(program, vector).items():
                total[index] = total[index] + piece if index in total else piece
        return total

    def split(self, loss: int, network: int, weights: Sequence[int]) -> "_ReplayedSplit":
        if (loss, network) not in self._splits:
            evaluation = self._evaluation
            tape = self._tape

            def backward(
                outputs: Sequence[Head], seeds: Sequence[Tensor], inputs: Sequence[Head], create_graph: bool
            ) -> Gradients:
                # Only the pass to the results has a graph, and only that one is replayed.
                return _backward(evaluation, tape if create_graph else None, outputs, seeds, inputs, create_graph)

            split = split_of(evaluation, loss, network, weights, backward)
            with torch.no_grad():
                program = self._tape.program({place: slope for place, (_, slope) in enumerate(split.slopes)})
            self._splits[loss, network] = split, program
        return _ReplayedSplit(self, *self._splits[loss, network])

    def slope(self, program: Recording, vector: Pieces) -> Pieces:
        """Return the derivative of a recorded gradient along a vector, without the results that it cannot move."""
        self._evaluation.require_twice_differentiable(by_formulas=self._by_formulas)
        if not (affected := program.affected(vector)):
            return {}
        with self._evaluation.differentiating(), torch.no_grad():
            derivative = self._slope_of(program)(vector)
        return {index: derivative[index] for index in affected}

    def program_of(self, loss: int) -> Recording:
        """Return the recorded operations that compute the loss itself."""
        with torch.no_grad():
            return self._tape.program({0: self._evaluation.losses[loss]})

    def _record(self, loss: int, wrt: Sequence[int]) -> tuple[Pieces, Recording]:
        indices = tuple(index for index in wrt if index in self._evaluation.reach[loss])
        if (loss, indices) not in self._recorded:
            gradient = self._recorded_gradient(loss, indices) if indices else {}
            with torch.no_grad():
                program = self._tape.program(gradient)
            self._recorded[loss, indices] = {index: piece.detach() for index, piece in gradient.items()}, program
        return self._recorded[loss, indices]

    def _recorded_gradient(self, loss: int, indices: Sequence[int]) -> Pieces:
        output = self._evaluation.losses[loss]
        leaves = [self._evaluation.parameters[index] for index in indices]
        results = _backward(
            self._evaluation, self._tape, [output], [torch.ones_like(output)], leaves, self._create_graph
        )
        return {index: result for index, result in zip(indices, results, strict=True) if result is not None}


def _backward(
    evaluation: Evaluation,
    tape: Tape | None,
    outputs: Sequence[Head],
    seeds: Sequence[Tensor],
    inputs: Sequence[Head],
    create_graph: bool,
) -> Gradients:
    with evaluation.differentiating():
        # If autograd.grad is given edges in place of tensors, it leaves the tape's function mode on, so that the tape
        # also sees custom backward functions.
        roots, leaves = (list(map(edge_of, heads)) for heads in (outputs, inputs))
        with nullcontext() if tape is None else tape.recording():
            return evaluation.gradients(roots, leaves, seeds, "fast", retain_graph=True, create_graph=create_graph)


class _ReplayedSplit(NamedTuple):
    """The loss's gradient in the results is a function of the weights, and its slope along ``v`` is ``H J v``."""

    derivatives: Replayed
    split: Split
    program: Recording

    def flaw(self) -> Flaw | None:
        return self.split.flaw()

    def product(self, vector: Pieces, wrt: Sequence[int]) -> Pieces:
        return self.split.pulled_back(self.derivatives.slope(self.program, vector), wrt)
