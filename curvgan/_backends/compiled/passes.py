"""A loss's graph, run under our rules, and the derivatives that may be asked of it."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from curvgan import _rules
from curvgan._backends.eager import Eager
from curvgan._evaluation.closure import Evaluation
from curvgan._evaluation.state import Snapshot
from curvgan._layout import Pieces


class UntraceableError(Exception):
    """The loss must run eagerly. A passing cause holds for this call alone."""

    def __init__(self, cause: str, *, is_passing: bool = False) -> None:
        super().__init__(cause)
        self.is_passing = is_passing


WRITES_A_PARAMETER = "it writes into a trainable parameter"


class Request(NamedTuple):
    """Work that is asked of a graph's passes. Results that are no tensors are the same at every call."""

    key: Hashable  # the same for the same work, also as text in another process
    work: Callable[["Passes", Sequence[Tensor]], Sequence[Any]]
    twice: Sequence[tuple[int, Sequence[int]]] = ()  # the gradients that it may differentiate, as output and inputs


class Passes:
    """Outputs and inputs go by their places in the graph. A derivative that is known to be zero is left out."""

    def __init__(
        self, module: fx.GraphModule, inputs: Sequence[Tensor], cast: Any, snapshot: Snapshot, *, twice: bool
    ) -> None:
        def forward() -> Sequence[Tensor]:
            with torch.autocast(device_of(inputs).type, cast, enabled=cast is not None):
                return module(*inputs)

        self._trainable = [place for place, tensor in enumerate(inputs) if tensor.requires_grad]
        self._number = {place: index for index, place in enumerate(self._trainable)}
        self._evaluation = Evaluation(forward, [inputs[place] for place in self._trainable], snapshot, {})
        self._eager = Eager(self._evaluation, _rules.TRACED, twice=twice, keeps_graph=True)
        self.outputs, self.dtypes = [output.detach() for output in self._evaluation.losses], self._evaluation.dtypes
        self.reach = tuple(tuple(self._trainable[i] for i in sorted(reach)) for reach in self._evaluation.reach)

    def gradient(self, output: int, wrt: Iterable[int]) -> Pieces:
        return self._by_place(self._eager.gradient(output, self._numbers(wrt)))

    def pullback(self, cotangents: Pieces, wrt: Iterable[int]) -> Pieces:
        outputs = [self._evaluation.losses[output] for output in cotangents]
        return self._by_place(self._eager.backward(outputs, [*cotangents.values()], self._numbers(wrt), False))

    def hessian_product(self, vectors: Mapping[int, Pieces], wrt: Iterable[int]) -> Pieces:
        seeds = {output: dict(zip(self._numbers(v), v.values(), strict=True)) for output, v in vectors.items()}
        return self._by_place(self._eager.hessian_product(seeds, self._numbers(wrt)))

    def _numbers(self, places: Iterable[int]) -> list[int]:
        return [self._number[place] for place in places]

    def _by_place(self, pieces: Pieces) -> Pieces:
        return {self._trainable[index]: piece for index, piece in pieces.items()}


def device_of(tensors: Iterable[Tensor]) -> torch.device:
    """Scalars may lie on the host beside the rest."""
    return next((tensor.device for tensor in tensors if not tensor.is_cpu), torch.device("cpu"))
