"""Traces and spectral densities beside PyHessian's, at equal numbers of products."""

import copy
import importlib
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
from curvgan.measure import interleaved

PEER = "PyHessian"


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


def rows_for(problem: Problem, settings: Any) -> dict[str, Record]:
    """Each timed call starts from the network and the batch, so it includes the forward pass and the gradient."""
    device = settings.device
    products = settings.products
    torch.manual_seed(0)
    network = problem.network(settings.width).to(device)
    images, labels = (t.to(device) for t in curvgan.data.fashion_mnist(settings.batch_size, size=32, channels=3))
    for _ in range(30):  # These calls fill the running statistics, since PyHessian works in eval mode.
        network(images)
    network.eval()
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
    settings = flags.parse_args(arguments)
    rows = [
        {"network": network, "contestant": name, **row}
        for network in settings.networks
        for name, row in rows_for(PROBLEMS[network], settings).items()
    ]
    publish(settings, {"Traces and densities": rows})


if __name__ == "__main__":
    main()
