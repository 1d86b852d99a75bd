"""Keeps each gradient with its graph, so that a Hessian-vector product is one more backward pass."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence

from torch import Tensor

from curvgan._torch.layout import Pieces


class KeptGradients(ABC):
    """The gradients of some scalars. Both the scalars and what they are differentiated in are known by number.

    ``reach`` has all that each scalar depends on, if that is known.
    """

    def __init__(self, reach: Sequence[set[int]] = ()) -> None:
        self._reach = reach
        self._kept: dict[int, tuple[set[int], Pieces]] = {}

    @abstractmethod
    def _new_gradient(self, scalar: int, wrt: Sequence[int]) -> Pieces:
        """Take a gradient with a graph. A derivative that is known to be zero is left out."""

    def kept_gradient(self, scalar: int, wrt: Iterable[int]) -> Pieces:
        covered, gradient = self._kept.get(scalar, (set(), {}))
        wanted = self._reach[scalar].intersection(wrt) if self._reach else set(wrt)
        if needed := wanted - covered:
            # One graph covers all that was asked for. With a graph for each part, a product would cross their shared
            # layers twice. The old graph is freed first.
            self._kept.pop(scalar, None)
            del gradient
            gradient = self._new_gradient(scalar, sorted(covered | needed))
            self._kept[scalar] = covered | needed, gradient
        return gradient

    def gradient(self, loss: int, wrt: Sequence[int]) -> Pieces:
        gradient = self.kept_gradient(loss, wrt)
        return {number: gradient[number].detach() for number in wrt if number in gradient}

    def heads_and_seeds(self, vectors: Mapping[int, Pieces]) -> tuple[list[Tensor], list[Tensor]]:
        """Return where the backward pass starts that gives the sum of each scalar's Hessian times its vector."""
        heads = []
        seeds = []
        for scalar, vector in vectors.items():
            gradient = self.kept_gradient(scalar, vector)
            for number, piece in vector.items():
                if number in gradient and gradient[number].requires_grad:
                    heads.append(gradient[number])
                    seeds.append(piece)
        return heads, seeds
