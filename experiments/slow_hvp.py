"""The forum report's table, small against dcgan-plain, for every backend. docs/why-slow.md reads the result."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
import tyro

import curvgan
from curvgan._measure.meters import environment, interleaved
from curvgan._text import Table, as_text, milliseconds

PAIRS = {"small": curvgan.models.small, "dcgan-plain": curvgan.models.dcgan_plain}


def measure(name: str, batch_size: int, device: torch.device, rounds: int) -> dict[str, float]:
    G, D = PAIRS[name]()
    G, D = G.to(device), D.to(device)
    noise = torch.randn(batch_size, *G.latent_shape, device=device)
    zeros = torch.zeros(batch_size, device=device)
    game = curvgan.Game({"G": G, "D": D}, lambda: F.binary_cross_entropy_with_logits(D(G(noise)), zeros), maximize="G")
    loss = game.loss()
    work: dict[str, Callable[[], object]] = {
        f"{player} backward": partial(torch.autograd.grad, loss, game.parameters(player), retain_graph=True)
        for player in "DG"
    }
    for backend in curvgan.BACKENDS:
        point = game.linearize(backend=backend)
        work[f"product, {backend}"] = partial(point.block("G", "D").__matmul__, point.grad("D"))
    return interleaved(work, device, rounds=rounds)


def main(
    batch_size: int = 128, device: str = "cpu", quick: bool = False, out: Path = Path("out/slow_hvp.json")
) -> None:
    """Time both backward passes and the product d2f/dG dD . df/dD.

    Args:
        batch_size: The report used 128.
        device: cpu or cuda.
        quick: One round at batch 2, to see that it runs.
        out: Where to write the numbers.
    """
    torch.manual_seed(0)
    out.parent.mkdir(parents=True, exist_ok=True)
    batch_size, rounds = (2, 1) if quick else (batch_size, 5)
    times = {}
    for name in PAIRS:
        print(f"Timing {name} at batch {batch_size}...")
        times[name] = measure(name, batch_size, torch.device(device), rounds)
    small, plain = times.values()
    rows = [
        (key, milliseconds(small[key]), milliseconds(plain[key]), f"{plain[key] / small[key]:.1f}") for key in small
    ]
    print(as_text([Table(("ms", *PAIRS, "ratio"), rows)]))
    record = {
        "format_version": 1,
        "environment": environment(torch.device(device)),
        "batch_size": batch_size,
        "ms": times,
    }
    out.write_text(json.dumps(record, indent=2))


if __name__ == "__main__":
    tyro.cli(main)
