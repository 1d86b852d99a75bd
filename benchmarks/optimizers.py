"""An ACGD step against the CGDs package, and every method's step as a multiple of Adam's."""

import argparse
import copy
import importlib.util
import inspect
import statistics
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import curvgan
from benchmarks.harness import Record, parser, publish
from curvgan import optim
from curvgan.measure import interleaved, peak_bytes, timed

RTOL = 1e-2
WARM_UP = 3
WHOLE = "compile"  # Among the backends, this name stands for optimizer.compile().
# The rate and the relative residual of a short solve, and of a long one.
SOLVES = (1e-5, RTOL), (2e-4, 1e-5)
Pair = tuple[nn.Module, nn.Module]
Batch = tuple[Tensor, Tensor]
# Takes one step, and returns the solver's iterations.
Stepper = Callable[[], int]


def game_of(pair: Pair, backend: str = "fast") -> curvgan.Game:
    G, D = copy.deepcopy(pair)
    return curvgan.Game(
        {"G": G, "D": D}, lambda real, z: curvgan.losses.minimax(D(real), D(G(z))), maximize="G", backend=backend
    )


def peer(pair: Pair, batches: Callable[[], Batch], rate: float, rtol: float) -> Stepper:
    game = game_of(pair)
    players = game.parameters("G"), game.parameters("D")
    # Its tolerance bounds the squared residual.
    options = {"lr_max": rate, "lr_min": rate, "tol": rtol**2, "collect_info": True}
    optimizer: Any = importlib.import_module("CGDs").ACGD(*players, **options)

    def step() -> int:
        optimizer.zero_grad()
        optimizer.step(game.loss(*batches()))
        return optimizer.get_info()["iter_num"]

    return step


def ours(backend: str, pair: Pair, batches: Callable[[], Batch], rate: float, rtol: float) -> Stepper:
    optimizer = optim.ACGD(game_of(pair, "fast" if backend == WHOLE else backend), lr=rate, rtol=rtol)
    if backend == WHOLE:
        optimizer.compile()
    return lambda: optimizer.step(*batches()).iterations


def race(
    pair: Pair, batches: Sequence[Batch], solve: tuple[float, float], settings: argparse.Namespace
) -> list[Record]:
    """All start from the same weights and see the same batches."""
    makers = {"CGDs": peer} if importlib.util.find_spec("CGDs") else {}
    makers |= {backend: partial(ours, backend) for backend in settings.backends}
    steps = {name: make(pair, iter(batches).__next__, *solve) for name, make in makers.items()}
    first = {name: sum(timed(step, settings.device)[1] for _ in range(WARM_UP)) for name, step in steps.items()}
    peaks = {name: peak_bytes(step, settings.device) for name, step in steps.items()}
    runs: dict[str, list[tuple[int, float]]] = {name: [] for name in steps}
    for _ in range(settings.rounds):
        for name, step in steps.items():
            runs[name].append(timed(step, settings.device))
    # Steps differ in their iterations, so the mean is what a run pays.
    ms = {name: statistics.mean(time for _, time in run) for name, run in runs.items()}
    return [
        {
            "contestant": name,
            "ms": ms[name],
            "speed-up": next(iter(ms.values())) / ms[name],
            "iterations": float(statistics.mean(count for count, _ in run)),
            "peak MiB": peaks[name] / 2**20,
            "start in s": first[name] / 1e3,
        }
        for name, run in runs.items()
    ]


def multiples_of_adam(pair: Pair, batch: Batch, settings: argparse.Namespace) -> list[Record]:
    optimizers: dict[str, Any] = {}
    for method in optim.METHODS.values():
        kind: Any = method.kind
        game = game_of(pair)
        declared = inspect.signature(kind).parameters
        given = {
            "base": torch.optim.Adam(game.parameters(), 1e-5),
            "lr": 1e-5,
            "rtol": RTOL,
            "max_iter": 10,
            "damping": 1.0,
        }
        optimizers[kind.__name__] = kind(game, **{key: value for key, value in given.items() if key in declared})
    products: dict[str, list[int]] = {name: [] for name in optimizers}

    def step(name: str) -> None:
        products[name].append(optimizers[name].step(*batch).products)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", curvgan.CurvganWarning)  # The solves are cut off at ten iterations.
        ms = interleaved({name: partial(step, name) for name in optimizers}, settings.device, rounds=settings.rounds)
    return [
        {
            "method": name,
            "ms": ms[name],
            "Adam steps": ms[name] / ms["Simultaneous"],
            "products": statistics.median_low(products[name][1:]),
        }
        for name in sorted(ms, key=ms.__getitem__)
    ]


def accumulation(pair: Pair, batch: Batch, settings: argparse.Namespace) -> list[Record]:
    """An ACGD step of three iterations on so many microbatches, and on their joined batch."""
    records: list[Record] = []
    for count in (1, 2, 4, 8):
        joined = [tensor.repeat(count, *[1] * (tensor.dim() - 1)) for tensor in batch]
        record: dict[str, float] = {"microbatches": count}
        for name, arguments in (("", [curvgan.Microbatches([batch] * count)]), ("joined, ", joined)):
            step = partial(optim.ACGD(game_of(pair), lr=1e-5, rtol=0.0, max_iter=3).step, *arguments)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", curvgan.CurvganWarning)
                record[f"{name}peak MiB"] = peak_bytes(step, settings.device) / 2**20
                record[f"{name}ms"] = timed(step, settings.device)[1]
        records.append(record)
    return records


def main(args: Sequence[str] | None = None) -> None:
    flags = parser(__doc__, cpu_batch=32, gpu_batch=128)
    flags.add_argument("--width", type=int, default=64 if torch.cuda.is_available() else 32, help="DCGAN's width")
    flags.add_argument(
        "--backends", nargs="+", default=["fast"], choices=(*curvgan.BACKENDS, WHOLE), help="for our ACGD"
    )
    flags.add_argument("--ring", action="store_true", help="take the MLPs on the ring, at batch 512, for the DCGAN")
    flags.add_argument("--only-acgd", action="store_true", help="leave the other methods out")
    settings = flags.parse_args(args)
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    G, D = curvgan.models.dcgan(width=settings.width)
    images = curvgan.data.fashion_mnist(size=64, channels=3)[0]
    draws = [
        (images[torch.randint(len(images), (settings.batch_size,))], torch.randn(settings.batch_size, *G.latent_shape))
        for _ in range(settings.rounds + WARM_UP + 1)
    ]
    if settings.ring:
        G, D = curvgan.models.mlp()
        draws = [(curvgan.data.mixture("ring", 512), torch.randn(512, *G.latent_shape)) for _ in draws]
    pair = G.to(settings.device), D.to(settings.device)
    batches = [(real.to(settings.device), z.to(settings.device)) for real, z in draws]
    tables = {"ACGD at rate {:g}, rtol {:g}".format(*solve): race(pair, batches, solve, settings) for solve in SOLVES}
    if not settings.only_acgd:
        tables["Every method on fast"] = multiples_of_adam(pair, batches[0], settings)
        tables["Microbatches"] = accumulation(pair, batches[0], settings)
    publish(settings, tables)


if __name__ == "__main__":
    main()
