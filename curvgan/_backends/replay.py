"""The shared part of the backends that differentiate a recording of the gradient."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache

import torch
from torch.autograd.graph import get_gradient_edge

from curvgan._evaluation.closure import Evaluation
from curvgan._evaluation.program import Program
from curvgan._evaluation.tape import Tape
from curvgan._layout import Pieces
from curvgan._rules.marks import Kind
from curvgan._rules.routing import Rules

# A slope takes a direction, and returns the derivative of a recorded function along it.
Slope = Callable[[Pieces], Pieces]


class Replayed:
    """Derivatives that come from replaying a recording of the gradient.

    ``create_graph`` applies while recording, since some operators choose a differentiable backward formula only then.
    """

    def __init__(
        self, evaluation: Evaluation, rules: Rules, slope_of: Callable[[Program], Slope], *, create_graph: bool = False
    ) -> None:
        self._evaluation = evaluation
        self._slope_of = cache(slope_of)
        self._tape = Tape(evaluation)
        self._recorded: dict[tuple[int, tuple[int, ...]], tuple[Pieces, Program]] = {}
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
            self._evaluation.require_twice_differentiable(by_formulas=self._by_formulas)
            affected = program.affected(vector)
            if affected:
                with self._evaluation.differentiating(), torch.no_grad():
                    derivative = self._slope_of(program)(vector)
                for index in affected:
                    total[index] = total[index] + derivative[index] if index in total else derivative[index]
        return total

    def program_of(self, loss: int) -> Program:
        """Return the recorded operations that compute the loss itself."""
        with torch.no_grad():
            return self._tape.program({0: self._evaluation.losses[loss]})

    def _record(self, loss: int, wrt: Sequence[int]) -> tuple[Pieces, Program]:
        indices = tuple(index for index in wrt if index in self._evaluation.reach[loss])
        if (loss, indices) not in self._recorded:
            gradient = self._backward(loss, indices) if indices else {}
            with torch.no_grad():
                program = self._tape.program(gradient)
            self._recorded[loss, indices] = {index: piece.detach() for index, piece in gradient.items()}, program
        return self._recorded[loss, indices]

    def _backward(self, loss: int, indices: Sequence[int]) -> Pieces:
        with self._evaluation.differentiating():
            output = self._evaluation.losses[loss]
            # If autograd.grad is given edges in place of tensors, it leaves the tape's function mode on, so that the
            # tape also sees custom backward functions.
            root, *leaves = map(get_gradient_edge, (output, *(self._evaluation.parameters[i] for i in indices)))
            seed = torch.ones_like(output)
            with self._tape.recording():
                results = self._evaluation.gradients(
                    [root], leaves, [seed], "fast", retain_graph=True, create_graph=self._create_graph
                )
        return {index: result for index, result in zip(indices, results, strict=True) if result is not None}
