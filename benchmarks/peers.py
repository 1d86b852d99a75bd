"""The same product by other means, each given its best. A function sets itself up and returns the work to time."""

import copy
import importlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Work = Callable[[], Any]


class Problem(NamedTuple):
    """The Hessian of the loss on fakes, between two players or, for ``None``, all."""

    networks: nn.Sequential  # Its children are G and D.
    noise: Tensor
    row: str | None
    column: str | None
    vector: Tensor

    def loss(self) -> Tensor:
        return F.softplus(self.networks(self.noise)).mean()

    def parameters(self, player: str | None) -> dict[str, nn.Parameter]:
        return {name: p for name, p in self.networks.named_parameters() if name.startswith(player or "")}

    def pieces(self) -> list[Tensor]:
        columns = self.parameters(self.column).values()
        parts = self.vector.split([p.numel() for p in columns])
        views = ((part.view(p.shape), p) for part, p in zip(parts, columns, strict=True))
        return [v if (v.stride(), v.dtype) == (p.stride(), p.dtype) else torch.empty_like(p).copy_(v) for v, p in views]

    def changed(self, change: Callable[[Any], Any]) -> "Problem":
        return self._replace(networks=change(copy.deepcopy(self.networks)))


def stock(problem: Problem) -> Work:
    rows, columns = (list(problem.parameters(player).values()) for player in (problem.row, problem.column))
    gradient = torch.autograd.grad(problem.loss(), columns, create_graph=True)
    return partial(torch.autograd.grad, gradient, rows, problem.pieces(), retain_graph=True)


def stock_as_a_cuda_graph(problem: Problem) -> Work:
    # A backward pass runs on its forward pass's stream, so that must be the stream that is captured.
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        # Fresh networks: an AccumulateGrad node from an earlier pass belongs to another stream, and voids the capture.
        work = stock(problem.changed(lambda networks: networks))
        for _ in range(2):  # cuDNN tunes itself here, which a capture forbids
            work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        results = work()

    def replayed(_kept: Work = work) -> Any:
        graph.replay()
        return results

    return replayed


def torch_func(problem: Problem) -> Work:
    """It needs BatchNorm without running statistics."""
    rows, columns = (
        {n: p.detach() for n, p in problem.parameters(side).items()} for side in (problem.row, problem.column)
    )
    tangents = dict(zip(columns, problem.pieces(), strict=True))

    def gradient(moved: dict[str, Tensor]) -> dict[str, Tensor]:
        def loss(own: dict[str, Tensor]) -> Tensor:
            return F.softplus(torch.func.functional_call(problem.networks, moved | own, problem.noise)).mean()

        return torch.func.grad(loss)(rows if problem.row else moved)

    return lambda: list(torch.func.jvp(gradient, (columns,), (tangents,))[1].values())


def curvlinops(problem: Problem) -> Work:
    """It offers the whole Hessian only, of a model without running statistics."""
    data = [(problem.noise, problem.noise.new_zeros(len(problem.noise)))]
    hessian = importlib.import_module("curvlinops").HessianLinearOperator(
        problem.networks, nn.BCEWithLogitsLoss(), list(problem.networks.parameters()), data, check_deterministic=False
    )
    return lambda: [hessian @ problem.vector]
