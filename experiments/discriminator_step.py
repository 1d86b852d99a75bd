"""The discriminator's step in plain PyTorch: one backward pass or two; fakes attached, detached or under no_grad."""

from functools import partial
from itertools import product
from pathlib import Path

import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn

import curvgan
from curvgan import studies
from curvgan.measure import interleaved, peak_bytes
from curvgan.studies import Table, publish


def step(G: nn.Module, D: nn.Module, real: Tensor, noise: Tensor, passes: str, fakes: str) -> None:
    on_real = F.softplus(-D(real)).mean()
    if passes == "two passes":
        on_real.backward()
    with torch.set_grad_enabled(fakes != "no_grad"):
        fake = G(noise)
    on_fake = F.softplus(D(fake.detach() if fakes == "detached" else fake)).mean()
    (on_fake if passes == "two passes" else on_real + on_fake).backward()
    G.zero_grad()
    D.zero_grad()


def main(batch_size: int = 64, device: str = "cpu", quick: bool = False, out: Path = Path("out")) -> None:
    """Measure the time and the peak memory of each way, on the 64x64 DCGAN."""
    torch.manual_seed(0)
    batch_size, width, rounds = (2, 2, 1) if quick else (batch_size, 64, 7)
    G, D = (network.to(device) for network in curvgan.models.dcgan(width=width))
    real = curvgan.data.fashion_mnist(batch_size, size=64, channels=3)[0].to(device)
    noise = torch.randn(batch_size, 100, 1, 1, device=device)
    ways = {
        f"{passes}, {fakes}": partial(step, G, D, real, noise, passes, fakes)
        for passes, fakes in product(("one pass", "two passes"), ("attached", "detached", "no_grad"))
    }
    ms = interleaved(ways, real.device, rounds=rounds)
    numbers = {name: {"ms": ms[name], "peak MiB": peak_bytes(way, real.device) / 2**20} for name, way in ways.items()}
    figure, panels = studies.figure(1, 2, size=(8, 2.4), sharey=True)
    for axes, key in zip(panels, ("ms", "peak MiB"), strict=True):
        axes.barh(list(ways)[::-1], [own[key] for own in reversed(numbers.values())])
        axes.set_xlabel(key)
    rows = [[name, *(f"{value:,.0f}" for value in own.values())] for name, own in numbers.items()]
    publish(out, "discriminator_step", figure, Table(("", "ms", "peak MiB"), rows), numbers, device)


if __name__ == "__main__":
    tyro.cli(main)
