"""A loss's graph, run under our rules, and the derivatives that may be asked of it."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from curvgan import _rules
from curvgan._backends.eager import Eager
from curvgan._evaluation.closure import Evaluation
from curvgan._evaluation.state import Snapshot


class UntraceableError(Exception):
    """The loss must run eagerly. A passing cause holds for this call alone."""

    def __init__(self, cause: str, *, is_passing: bool = False) -> None:
        super().__init__(cause)
        self.is_passing = is_passing


WRITES_A_PARAMETER = "it writes into a trainable parameter"


class Request(NamedTuple):
    """A derivative in the inputs ``wrt``. Outputs and inputs go by their positions in the graph."""

    kind: str  # the "gradient" of one output, the "pullback" of cotangents, or a Hessian "product"
    sources: tuple[tuple[int, tuple[int, ...]], ...]  # each output, with the inputs that its vector covers
    wrt: tuple[int, ...]


class Passes:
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
        self.reach = [{self._trainable[index] for index in reach} for reach in self._evaluation.reach]

    def prepare(self, requests: Sequence[Request]) -> None:
        """One graph of each gradient then serves every request."""
        for output in range(len(self.outputs)):
            needed = [r.wrt if r.kind == "gradient" else own for r in requests for o, own in r.sources if o == output]
            self._eager.gradient(output, sorted({self._number[place] for places in needed for place in places}))

    def derivative(self, request: Request, vectors: Iterable[Tensor]) -> dict[int, Tensor]:
        """By the input's position. One that is known to be zero is left out."""
        wrt, given = [self._number[place] for place in request.wrt], iter(vectors)
        if request.kind == "gradient":
            pieces = self._eager.gradient(request.sources[0][0], wrt)
        elif request.kind == "pullback":
            sources = [self._evaluation.losses[output] for output, _ in request.sources]
            pieces = self._eager.backward(sources, [next(given) for _ in sources], wrt, create_graph=False)
        else:
            seeds = {output: {self._number[place]: next(given) for place in own} for output, own in request.sources}
            pieces = self._eager.hessian_product(seeds, wrt)
        return {self._trainable[index]: piece for index, piece in pieces.items()}


def device_of(tensors: Iterable[Tensor]) -> torch.device:
    """Scalars may lie on the host beside the rest."""
    return next((tensor.device for tensor in tensors if not tensor.is_cpu), torch.device("cpu"))


@contextmanager
def plain_state(device: torch.device) -> Iterator[None]:
    casts = torch.is_autocast_enabled(device.type)
    with torch.autocast(device.type, enabled=False) if casts else nullcontext(), torch.no_grad():
        yield
