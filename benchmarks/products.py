"""DCGAN's Hessian products and a WGAN-GP step, against stock PyTorch written by hand."""

import argparse
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

import curvgan
from benchmarks.harness import Record, parser, publish
from curvgan._measure.meters import interleaved, peak_bytes

Work = Callable[[], object]
# A contestant sets itself up and returns the work to time. Its peak memory covers both.
Contestant = Callable[[], Work]
STOCK = "stock, by hand"
FLOOR = "floor"


def stock(game: curvgan.Game, row: str | None, column: str | None, vector: Tensor) -> Work:
    rows, columns = game.parameters(row), game.parameters(column)
    gradient = torch.autograd.grad(game.loss(), columns, create_graph=True)
    seeds = [part.view_as(p) for part, p in zip(vector.split([p.numel() for p in columns]), columns, strict=True)]
    return partial(torch.autograd.grad, gradient, rows, seeds, retain_graph=True)


def ours(game: curvgan.Game, backend: str, row: str | None, column: str | None, vector: Tensor) -> Work:
    point = game.linearize(backend=backend)
    operator = point.block(row, column) if row and column else point.jacobian()
    return lambda: operator @ vector


def floor(G: nn.Module, D: nn.Module, noise: Tensor, column: str) -> Work:
    """The convolutions that a mixed product needs and nothing else, on ready operands in channels-last."""
    calls: list[Work] = []
    x = noise
    for network in (G, D):
        layers = [layer for layer in network.modules() if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d)]
        for layer in layers:
            x, w = (torch.randn_like(t).contiguous(memory_format=torch.channels_last) for t in (x, layer.weight))
            shape = layer.stride, layer.padding, layer.dilation, layer.transposed, layer.output_padding, layer.groups
            forward = partial(torch.convolution, x, w, None, *shape)  # type: ignore[arg-type]
            y = forward().contiguous(memory_format=torch.channels_last)
            to_input, to_weight = (
                partial(torch.ops.aten.convolution_backward, y, x, w, None, *shape, mask)
                for mask in ((True, False, False), (False, True, False))
            )
            # Tangents sweep forward and cotangents back; a first layer has no input to perturb or to reach.
            inner = layer is not layers[0]
            if column == "D" and network is D:
                calls += [forward] * (1 + inner) + [to_input] * 2
            elif column == "D":
                calls += [to_weight] + [to_input] * inner
            elif network is G:
                calls += [forward] * (1 + inner)
            else:
                calls += [forward, to_weight, to_weight] + [to_input] * inner
            x = y

    def work() -> None:
        for call in calls:
            call()

    return work


def penalty_step(D: nn.Module, real: Tensor, fake: Tensor, scope: Callable[[], AbstractContextManager[Any]]) -> None:
    mixed = torch.lerp(real, fake, torch.rand(len(real), 1, 1, 1, device=real.device, requires_grad=True))
    with scope():
        distance, scores = D(fake).mean() - D(real).mean(), D(mixed)
    (slope,) = torch.autograd.grad(scores.sum(), mixed, create_graph=True)
    (distance + 10 * (slope.flatten(1).norm(dim=1) - 1).square().mean()).backward()
    D.zero_grad()


def contest(contestants: Mapping[str, Contestant], settings: argparse.Namespace) -> list[Record]:
    def set_up_and_run_twice(contestant: Contestant) -> None:
        work = contestant()
        work()
        work()

    peaks = {name: peak_bytes(partial(set_up_and_run_twice, c), settings.device) for name, c in contestants.items()}
    ready = {name: contestant() for name, contestant in contestants.items()}
    times = interleaved(ready, settings.device, rounds=settings.rounds, warmup=2)
    records: list[Record] = []
    for name, work in ready.items():
        with FlopCounterMode(display=False) if name != "func" else nullcontext() as counter:
            work()
        records.append(
            {
                "contestant": name,
                "ms": times[name],
                "speed-up": times[STOCK] / times[name],
                "peak MiB": None if name == FLOOR else peaks[name] / 2**20,
                "MFLOP an image": counter and counter.get_total_flops() / settings.batch_size / 1e6,
            }
        )
    return records


def main(args: Sequence[str] | None = None) -> None:
    flags = parser(__doc__, cpu_batch=64, gpu_batch=128)
    flags.add_argument("--width", type=int, default=64, help="DCGAN's width")
    flags.add_argument("--backends", nargs="+", default=curvgan.BACKENDS, choices=curvgan.BACKENDS, help="to include")
    settings = flags.parse_args(args)
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    G, D = curvgan.models.dcgan(width=settings.width)
    G, D = G.to(settings.device), D.to(settings.device)
    noise = torch.randn(settings.batch_size, *G.latent_shape, device=settings.device)
    game = curvgan.Game({"G": G, "D": D}, lambda: F.softplus(D(G(noise))).mean(), maximize="G")

    tables = {}
    for title, row, column in (("Vector on D", "G", "D"), ("Vector on G", "D", "G"), ("Whole Jacobian", None, None)):
        with game.linearize() as point:
            vector = point.grad(column) if column else point.field()
        contestants: dict[str, Contestant] = {STOCK: partial(stock, game, row, column, vector)}
        contestants |= {backend: partial(ours, game, backend, row, column, vector) for backend in settings.backends}
        if column:
            contestants[FLOOR] = partial(floor, G, D, noise, column)
        tables[title] = contest(contestants, settings)

    real = curvgan.data.fashion_mnist(settings.batch_size, size=64, channels=3)[0].to(settings.device)
    step = partial(penalty_step, D, real, G(noise).detach())
    steps: dict[str, Contestant] = {
        STOCK: lambda: partial(step, nullcontext),
        "with fast_double_backward()": lambda: partial(step, curvgan.fast_double_backward),
    }
    tables["WGAN-GP discriminator step"] = contest(steps, settings)
    publish(settings, tables)


if __name__ == "__main__":
    main()
