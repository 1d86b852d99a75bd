"""The forum report's table, small against dcgan-plain, for every backend. docs/why-slow.md reads the result."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
import tyro
from rich.progress import track

import curvgan
from curvgan import studies
from curvgan.measure import interleaved
from curvgan.studies import Table, publish

EAGER_BACKENDS = [name for name in curvgan.BACKENDS if name != "compiled"]
PAIRS = {"small": curvgan.models.small, "dcgan-plain": curvgan.models.dcgan_plain}


def measure(name: str, batch_size: int, device: torch.device, rounds: int, backends: Sequence[str]) -> dict[str, float]:
    G, D = PAIRS[name]()
    G = G.to(device)
    D = D.to(device)
    noise = torch.randn(batch_size, *G.latent_shape, device=device)
    zeros = torch.zeros(batch_size, device=device)
    game = curvgan.Game({"G": G, "D": D}, lambda: F.binary_cross_entropy_with_logits(D(G(noise)), zeros), maximize="G")
    loss = game.loss()
    work: dict[str, Callable[[], object]] = {
        f"{player} backward": partial(torch.autograd.grad, loss, game.parameters(player), retain_graph=True)
        for player in "DG"
    }
    for backend in backends:
        point = game.linearize(backend=backend)
        work[f"product, {backend}"] = partial(point.block("G", "D").__matmul__, point.grad("D"))
    return interleaved(work, device, rounds=rounds)


def main(batch_size: int = 128, device: str = "cpu", quick: bool = False, out: Path = Path("out")) -> None:
    """Time both backward passes and the product d2f/dG dD . df/dD.

    Args:
        batch_size: The report used 128.
        device: cpu or cuda.
        quick: One round at batch 2 without compiling, to see that it runs.
        out: Where to write the figure and the numbers.
    """
    torch.manual_seed(0)
    batch_size, rounds, backends = (2, 1, EAGER_BACKENDS) if quick else (batch_size, 3, curvgan.BACKENDS)
    times = {name: measure(name, batch_size, torch.device(device), rounds, backends) for name in track(PAIRS, "timing")}
    small, plain = times.values()
    figure, panels = studies.figure(1, 2, size=(8, 2.6), sharex=True, sharey=True)
    for axes, (name, own) in zip(panels, times.items(), strict=True):
        axes.barh(list(own)[::-1], list(own.values())[::-1])
        axes.set(title=name, xlabel="ms")
    rows = [(key, f"{small[key]:,.1f}", f"{plain[key]:,.1f}", f"{plain[key] / small[key]:.1f}") for key in small]
    publish(
        out, "slow_hvp", figure, Table(("ms", *PAIRS, "ratio"), rows), {"batch_size": batch_size, "ms": times}, device
    )


if __name__ == "__main__":
    tyro.cli(main)
