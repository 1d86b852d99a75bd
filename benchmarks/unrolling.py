"""A step of an unrolled GAN: written by hand, the same under ``curvgan.compile``, and ``optim.Unrolled``."""

import argparse
import copy
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.func import functional_call

import curvgan
from benchmarks.harness import Record, parser, publish
from curvgan.losses import non_saturating
from curvgan.measure import interleaved, peak_bytes, timed

INNER_LR = 0.01
WARM_UP = 3
BY_HAND = "by hand"
Pair = tuple[nn.Module, nn.Module]
Stepper = Callable[[Tensor, Tensor], object]


def by_hand(pair: Pair, steps: int, *, compiles: bool) -> Stepper:
    """The leanest form: the fakes are made once, and the first inner gradient also serves as the critic's own."""
    G, D = copy.deepcopy(pair)
    optimizer = torch.optim.Adam([*G.parameters(), *D.parameters()], 1e-5)

    def unrolled(real: Tensor, z: Tensor) -> tuple[Tensor, list[Tensor]]:
        fake = G(z)
        weights: dict[str, Tensor] = dict(D.named_parameters())
        own: list[Tensor] = []
        for _ in range(steps):
            loss = non_saturating(functional_call(D, weights, (real,)), functional_call(D, weights, (fake,)))["D"]
            gradients = torch.autograd.grad(loss, list(weights.values()), create_graph=True)
            own = own or [gradient.detach() for gradient in gradients]
            weights = {name: w - INNER_LR * g for (name, w), g in zip(weights.items(), gradients, strict=True)}
        return nn.functional.softplus(-functional_call(D, weights, (fake,))).mean(), own

    losses = curvgan.compile(unrolled) if compiles else unrolled

    def step(real: Tensor, z: Tensor) -> None:
        optimizer.zero_grad()
        loss, gradients = losses(real, z)
        loss.backward(inputs=list(G.parameters()))
        for parameter, gradient in zip(D.parameters(), gradients, strict=True):
            parameter.grad = gradient
        optimizer.step()

    return step


def built_in(pair: Pair, steps: int, *, compiles: bool) -> Stepper:
    G, D = copy.deepcopy(pair)
    game = curvgan.Game({"G": G, "D": D}, lambda real, z: non_saturating(D(real), D(G(z))))
    base = torch.optim.Adam(game.parameters(), 1e-5)
    optimizer = curvgan.optim.Unrolled(game, base, steps=steps, inner_lr=INNER_LR)
    if compiles:
        optimizer.compile()
    return optimizer.step


CONTESTANTS = {
    BY_HAND: partial(by_hand, compiles=False),
    "by hand, under curvgan.compile": partial(by_hand, compiles=True),
    "Unrolled": partial(built_in, compiles=False),
    "Unrolled, compiled": partial(built_in, compiles=True),
}


def race(pair: Pair, batch: Sequence[Tensor], settings: argparse.Namespace) -> list[Record]:
    names = [name for name in CONTESTANTS if not (settings.eager and "compile" in name)]
    steps = {name: partial(CONTESTANTS[name](pair, settings.steps), *batch) for name in names}
    first = {name: sum(timed(step, settings.device)[1] for _ in range(WARM_UP)) for name, step in steps.items()}
    ms = interleaved(steps, settings.device, rounds=settings.rounds)
    return [
        {
            "contestant": name,
            "ms": ms[name],
            "speed-up": ms[BY_HAND] / ms[name],
            "peak MiB": peak_bytes(step, settings.device) / 2**20,
            "start in s": first[name] / 1e3,
        }
        for name, step in steps.items()
    ]


def main(arguments: Sequence[str] | None = None) -> None:
    flags = parser(__doc__, cpu_batch=32, gpu_batch=128)
    flags.add_argument("--width", type=int, default=64 if torch.cuda.is_available() else 32, help="DCGAN's width")
    flags.add_argument("--size", type=int, default=64, help="the side of its images")
    flags.add_argument("--steps", type=int, default=5, help="the critic's inner steps")
    flags.add_argument("--ring", action="store_true", help="take the MLPs on the ring, at batch 512, for the DCGAN")
    flags.add_argument("--eager", action="store_true", help="leave the compiled contestants out")
    settings = flags.parse_args(arguments)
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    if settings.ring:
        G, D = curvgan.models.mlp()
        real = curvgan.data.mixture("ring", 512)
    else:
        G, D = curvgan.models.dcgan(width=settings.width, size=settings.size)
        real = curvgan.data.fashion_mnist(settings.batch_size, size=settings.size, channels=3)[0]
    batch = [tensor.to(settings.device) for tensor in (real, torch.randn(len(real), *G.latent_shape))]
    publish(settings, {"Unrolled steps": race((G.to(settings.device), D.to(settings.device)), batch, settings)})


if __name__ == "__main__":
    main()
