"""Traces and spectral densities beside PyHessian's, at equal numbers of products, and Gauss-Newton products beside
curvlinops'. A table is left out if its peer is not installed.
"""

import copy
import importlib.util
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import curvgan
from benchmarks.harness import Record, parser, publish
from curvgan import analysis
from curvgan.measure import interleaved, relative_error

PEER = "PyHessian"
GAUSS_NEWTON_PEER = "curvlinops"


class Residual(nn.Module):
    def __init__(self, given: int, width: int) -> None:
        super().__init__()
        stride = width // given
        self.body = nn.Sequential(
            nn.Conv2d(given, width, 3, stride, 1, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(),
            nn.Conv2d(width, width, 3, 1, 1, bias=False),
            nn.BatchNorm2d(width),
        )
        self.skip = nn.Identity() if stride == 1 else nn.Conv2d(given, width, 1, stride, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.body(x) + self.skip(x))


def resnet20(width: int) -> nn.Module:
    """The classifier of PyHessian's paper, at a width of 16."""
    widths = [width] * 4 + [2 * width] * 3 + [4 * width] * 3
    stem = nn.Conv2d(3, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU()
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4 * width, 10)
    return nn.Sequential(*stem, *map(Residual, widths, widths[1:]), *head)


def critic_loss(scores: Tensor, labels: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(scores.flatten(), (labels % 2).to(scores))


class Problem(NamedTuple):
    network: Callable[[int], nn.Module]  # This builds the network from its width.
    criterion: Callable[[Tensor, Tensor], Tensor]


PROBLEMS = {
    "resnet20": Problem(resnet20, F.cross_entropy),
    "dcgan-critic": Problem(lambda width: curvgan.models.dcgan(size=32, width=4 * width)[1], critic_loss),
    "resnet-critic": Problem(lambda width: curvgan.models.resnet(width=2 * width)[1], critic_loss),
}


def _eig(matrix: Tensor, eigenvectors: bool) -> tuple[Tensor, Tensor]:
    """In the form of ``torch.eig``, which PyHessian calls and PyTorch has removed."""
    values, vectors = torch.linalg.eigh(matrix)
    return torch.stack([values, torch.zeros_like(values)], 1), vectors


def set_up(problem: Problem, settings: Any) -> tuple[nn.Module, Tensor, Tensor]:
    torch.manual_seed(0)
    network = problem.network(settings.width).to(settings.device)
    batch = curvgan.data.fashion_mnist(settings.batch_size, size=32, channels=3)
    images, labels = (tensor.to(settings.device) for tensor in batch)
    for _ in range(30):  # These calls fill the running statistics, since both peers work in eval mode.
        network(images)
    return network.eval(), images, labels


class Criterion(nn.Module):
    """A criterion in the form that curvlinops needs."""

    reduction = "mean"

    def __init__(self, function: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self.forward = function


def gauss_newton_rows(problem: Problem, settings: Any) -> dict[str, Record]:
    """Time a further product of an operator that exists, and a new operator with its first product."""
    network, images, labels = set_up(problem, settings)
    vector = torch.randn(sum(parameter.numel() for parameter in network.parameters()), device=settings.device)

    def theirs() -> Any:
        kind = importlib.import_module("curvlinops").GGNLinearOperator
        parameters = list(network.parameters())
        return kind(network, Criterion(problem.criterion), parameters, [(images, labels)], check_deterministic=False)

    def ours(backend: str) -> Any:
        def loss() -> Tensor:
            return problem.criterion(network(images), labels)

        return curvgan.hessian(loss, network, kind="gauss-newton", backend=backend)

    def from_the_start(make: Callable[[], Any]) -> Tensor:
        return make() @ vector

    makers = {GAUSS_NEWTON_PEER: theirs} | {backend: partial(ours, backend) for backend in settings.backends}
    operators = {name: make() for name, make in makers.items()}
    results = {name: operator @ vector for name, operator in operators.items()}
    work: dict[tuple[str, str], Callable[[], object]] = {}
    for name, make in makers.items():
        work[name, "further"] = partial(operators[name].__matmul__, vector)
        work[name, "first"] = partial(from_the_start, make)
    ms = interleaved(work, settings.device, rounds=settings.rounds, warmup=2)
    return {
        name: {
            "product ms": ms[name, "further"],
            "product speed-up": ms[GAUSS_NEWTON_PEER, "further"] / ms[name, "further"],
            "with set-up, ms": ms[name, "first"],
            "with set-up, speed-up": ms[GAUSS_NEWTON_PEER, "first"] / ms[name, "first"],
            "difference": relative_error(results[name], results[GAUSS_NEWTON_PEER]),
        }
        for name in makers
    }


def rows_for(problem: Problem, settings: Any) -> dict[str, Record]:
    """Each timed call starts from the network and the batch, so it includes the forward pass and the gradient."""
    device = settings.device
    products = settings.products
    network, images, labels = set_up(problem, settings)
    twin = copy.deepcopy(network)
    largest: dict[str, float] = {}

    def theirs(task: str) -> None:
        twin.zero_grad()
        peer = importlib.import_module("pyhessian").hessian(
            twin, problem.criterion, (images, labels), cuda=device.type == "cuda"
        )
        if task == "trace":
            peer.trace(maxIter=products, tol=-np.inf)  # With this tolerance it never stops early.
            return
        with mock.patch.object(torch, "eig", _eig, create=True):
            largest[PEER] = float(np.max(peer.density(iter=products, n_v=1)[0]))

    def ours(backend: str, task: str) -> None:
        with curvgan.hessian(lambda: problem.criterion(network(images), labels), network, backend=backend) as hessian:
            if task == "trace":
                analysis.trace(hessian, products)
            else:
                largest[backend] = float(analysis.density(hessian, 1, products).nodes[-1])

    contestants = {PEER: theirs} | {backend: partial(ours, backend) for backend in settings.backends}
    work = {(name, task): partial(own, task) for task in ("trace", "density") for name, own in contestants.items()}
    ms = interleaved(work, device, rounds=settings.rounds)
    return {
        name: {
            "trace ms": ms[name, "trace"],
            "trace speed-up": ms[PEER, "trace"] / ms[name, "trace"],
            "density ms": ms[name, "density"],
            "density speed-up": ms[PEER, "density"] / ms[name, "density"],
            "largest node": largest[name],
        }
        for name in contestants
    }


def main(arguments: Sequence[str] | None = None) -> None:
    flags = parser(__doc__, cpu_batch=32, gpu_batch=128)
    flags.add_argument("--networks", nargs="+", choices=PROBLEMS, default=list(PROBLEMS), help="those to time")
    flags.add_argument("--backends", nargs="+", default=["fast", "compiled"], help="ours")
    flags.add_argument("--width", type=int, default=16, help="ResNet-20's; the critics have 4 and 2 times as much")
    flags.add_argument("--products", type=int, default=32, help="in one trace, and in one density")
    installed = [peer for peer in (PEER, GAUSS_NEWTON_PEER) if importlib.util.find_spec(peer.lower())]
    flags.add_argument("--peers", nargs="+", choices=installed, default=installed, help="those to race")
    settings = flags.parse_args(arguments)
    if not settings.peers:
        flags.error("Install pyhessian or curvlinops-for-pytorch, since this benchmark races those.")
    races = {"Traces and densities": (PEER, rows_for), "Gauss-Newton products": (GAUSS_NEWTON_PEER, gauss_newton_rows)}
    tables = {
        title: [
            {"network": network, "contestant": name, **row}
            for network in settings.networks
            for name, row in race(PROBLEMS[network], settings).items()
        ]
        for title, (peer, race) in races.items()
        if peer in settings.peers
    }
    publish(settings, tables)


if __name__ == "__main__":
    main()
