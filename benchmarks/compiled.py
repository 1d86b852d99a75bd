"""How the compiled backend grows with the batch, and what bfloat16 products cost in accuracy."""

import argparse
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import curvgan
from benchmarks.harness import Record, parser, publish
from curvgan.measure import interleaved, peak_bytes, relative_error


def dcgan_game(settings: argparse.Namespace, batch_size: int, backend: Any) -> curvgan.Game:
    torch.manual_seed(0)
    G, D = curvgan.models.dcgan(width=settings.width)
    G = G.to(settings.device)
    D = D.to(settings.device)
    noise = torch.randn(batch_size, *G.latent_shape, device=settings.device)
    return curvgan.Game({"G": G, "D": D}, lambda: F.softplus(D(G(noise))).mean(), maximize="G", backend=backend)


def product(game: curvgan.Game, vector: Tensor) -> Tensor:
    with game.linearize() as point:
        return point.block("G", "D") @ vector


def growth(settings: argparse.Namespace, vector: Tensor) -> list[Record]:
    games = {size: dcgan_game(settings, size, settings.backend) for size in settings.batch_sizes}
    for game in games.values():
        product(game, vector)
    peaks = {size: peak_bytes(partial(product, game, vector), settings.device) for size, game in games.items()}
    products = {size: partial(game.linearize().block("G", "D").__matmul__, vector) for size, game in games.items()}
    ms = interleaved(products, settings.device, rounds=settings.rounds)
    return [
        {
            "batch": n,
            "ms": ms[n],
            "ms an image": ms[n] / n,
            "peak MiB": peaks[n] / 2**20,
            "MiB an image": peaks[n] / 2**20 / n,
        }
        for n in games
    ]


def precision(settings: argparse.Namespace, vector: Tensor) -> list[Record]:
    """Against float32 products at the same point, so that no gate flips between the two."""
    games = {
        "float32": dcgan_game(settings, settings.batch_size, settings.backend),
        "bfloat16": dcgan_game(settings, settings.batch_size, curvgan.Compiled(dtype=torch.bfloat16)),
    }
    blocks = {name: game.linearize().block("G", "D") for name, game in games.items()}
    results = {name: block @ vector for name, block in blocks.items()}
    ms = interleaved(
        {name: partial(b.__matmul__, vector) for name, b in blocks.items()}, settings.device, rounds=settings.rounds
    )
    steps = {}
    iterations = {}
    for name, game in games.items() if settings.solve else ():
        before = curvgan.analysis.weights(game)
        iterations[name] = curvgan.optim.ACGD(game, lr=1e-4, rtol=1e-2).step().iterations
        steps[name] = curvgan.analysis.weights(game) - before
    return [
        {
            "products in": name,
            "ms": ms[name],
            "product error": relative_error(results[name], results["float32"]),
            "ACGD step error": relative_error(steps[name], steps["float32"]) if steps else None,
            "iterations": iterations.get(name),
        }
        for name in games
    ]


def main(args: Sequence[str] | None = None) -> None:
    flags = parser(__doc__, cpu_batch=16, gpu_batch=128)
    flags.add_argument("--width", type=int, default=64, help="DCGAN's width")
    flags.add_argument("--batch-sizes", nargs="+", type=int, default=[16, 64, 160], help="for the growth table")
    flags.add_argument("--backend", default="compiled", choices=curvgan.BACKENDS, help="for the float32 rows")
    flags.add_argument("--solve", action=argparse.BooleanOptionalAction, default=True, help="also compare an ACGD step")
    settings = flags.parse_args(args)
    torch.backends.cudnn.benchmark = True
    vector = dcgan_game(settings, settings.batch_size, "fast").linearize().grad("D")
    publish(settings, {"Vector on D": growth(settings, vector), "Reduced precision": precision(settings, vector)})


if __name__ == "__main__":
    main()
