"""Unrolling on the ring (Metz et al. 2017): the generator's samples over time, with and without inner steps."""

import itertools
from pathlib import Path
from typing import NamedTuple

import torch
import tyro
from torch import Tensor, nn

import curvgan
from curvgan import studies
from curvgan.studies import Table, publish, run_jobs

LATENT = 64
BATCH = 256
LOOKS = 5
UNSEEN_SEEDS = 101, 102, 103, 104, 105  # The settings were chosen on seed 0.


class Method(NamedTuple):
    inner_steps: int
    lr: float


METHODS = {
    "Adam at 0.001": Method(inner_steps=0, lr=1e-3),
    "Adam at 0.0003": Method(inner_steps=0, lr=3e-4),
    "Adam at 0.0001": Method(inner_steps=0, lr=1e-4),
    "1 inner step": Method(inner_steps=1, lr=1e-3),
    "5 inner steps": Method(inner_steps=5, lr=1e-3),
}


class Job(NamedTuple):
    method: str
    seed: int
    steps: int
    compiles: bool


def network(*widths: int) -> nn.Module:
    """Return a ReLU network with orthogonal weights."""
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(widths):
        linear = nn.Linear(inputs, outputs)
        nn.init.orthogonal_(linear.weight, gain=0.8)
        nn.init.zeros_(linear.bias)
        layers += [linear, nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def train(job: Job) -> list[Tensor]:
    """Return the generator's samples at equally spaced steps."""
    torch.manual_seed(job.seed)
    method = METHODS[job.method]
    G = network(LATENT, 64, 64, 2)
    D = network(2, 128, 1)
    game = curvgan.Game({"G": G, "D": D}, lambda real, z: curvgan.losses.minimax(D(real), D(G(z))), maximize="G")
    base = torch.optim.Adam(game.parameters(), method.lr, betas=(0.5, 0.999))
    optimizer = curvgan.optim.Unrolled(game, base, steps=method.inner_steps, inner_lr=0.1)
    if job.compiles:
        optimizer.compile()
    looks = []
    for _ in range(LOOKS):
        for _ in range(job.steps // LOOKS):
            optimizer.step(curvgan.data.mixture("ring", BATCH), torch.randn(BATCH, LATENT))
        looks.append(G(torch.randn(2048, LATENT)).detach())
    return looks


def main(steps: int = 5000, quick: bool = False, workers: int = 2, out: Path = Path("out")) -> None:
    """A mode is held if 2% of the samples lie within 0.1 of it. The pictures are of the first seed."""
    steps, seeds = (LOOKS, UNSEEN_SEEDS[:1]) if quick else (steps, UNSEEN_SEEDS)
    jobs = [Job(method, seed, steps, compiles=not quick) for method in METHODS for seed in seeds]
    samples = dict(zip(jobs, run_jobs(train, jobs, workers), strict=True))

    figure, panels = studies.figure(len(METHODS), LOOKS, size=(8, 8))
    rows = []
    numbers = {}
    for method, row in zip(METHODS, panels, strict=True):
        runs = [looks for job, looks in samples.items() if job.method == method]
        for axes, points in zip(row, runs[0], strict=True):
            axes.plot(*curvgan.data.mixture_modes("ring").T, "o", color="lightgray", markersize=8, zorder=0)
            axes.scatter(*points[:600].T, s=2)
            axes.set(xlim=(-1.6, 1.6), ylim=(-1.6, 1.6), xticks=[], yticks=[], aspect=1)
        row[0].set_ylabel(method)
        shares = torch.stack([studies.shares_of_modes("ring", looks[-1]) for looks in runs])
        modes = (shares >= 0.02).sum(1).tolist()
        near = shares.sum(1)
        numbers[method] = {"modes": modes, "near_a_mode": near.tolist()}
        rows.append([method, " ".join(map(str, modes)), f"{near.mean():.0%}"])
    for number, axes in enumerate(panels[0], start=1):
        axes.set_title(f"step {number * (steps // LOOKS):,}")
    publish(out, "unrolled_ring", figure, Table(("method", "modes held", "near a mode"), rows), numbers)


if __name__ == "__main__":
    tyro.cli(main)
