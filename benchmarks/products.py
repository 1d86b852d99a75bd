"""DCGAN's Hessian products and a WGAN-GP step, against stock PyTorch written by hand."""

import argparse
import importlib.util
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

import curvgan
from benchmarks import peers
from benchmarks.harness import Record, parser, publish
from benchmarks.peers import Problem, Work
from curvgan.measure import interleaved, peak_bytes, relative_error, timed

# A contestant sets itself up and returns the work to time. Its peak memory covers both.
Contestant = Callable[[], Work]
STOCK = "stock, by hand"
FLOOR = "floor"
# The FLOP counter cannot see into these.
_UNCOUNTED = ("func", "torch.func", "curvlinops", "compiled", "stock, CUDA graph")


def ours(problem: Problem, backend: str) -> Work:
    """The Jacobian is the Hessian with the maximiser's rows negated, so the signs are arranged to cancel."""
    game = curvgan.Game(
        dict(problem.networks.named_children()), problem.loss, maximize=problem.column or "G", backend=backend
    )
    point = game.linearize()
    if problem.row and problem.column:
        block = point.block(problem.row, problem.column)
        return lambda: [block @ problem.vector]

    def whole() -> list[Tensor]:
        of_G, of_D = point.split(point.jacobian() @ problem.vector).values()
        return [of_G.neg_(), of_D]

    return whole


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
        distance = D(fake).mean() - D(real).mean()
        scores = D(mixed)
    (slope,) = torch.autograd.grad(scores.sum(), mixed, create_graph=True)
    (distance + 10 * (slope.flatten(1).norm(dim=1) - 1).square().mean()).backward()
    D.zero_grad()


def contest(
    contestants: Mapping[str, Contestant], settings: argparse.Namespace, exact: Tensor | None = None
) -> list[Record]:
    def set_up_and_run(contestant: Contestant) -> None:
        contestant()()

    device = settings.device
    for name in [name for name in contestants if name in ("func", "finite-difference")]:
        try:
            set_up_and_run(contestants[name])
        except curvgan.CurvganError as error:
            print(f"{name} is left out: {error}")
            contestants = {key: contestant for key, contestant in contestants.items() if key != name}
    compiling = {
        name: timed(partial(set_up_and_run, c), device)[1] for name, c in contestants.items() if name == "compiled"
    }
    peaks = {name: peak_bytes(partial(set_up_and_run, c), device) for name, c in contestants.items() if name != FLOOR}
    ready = {name: contestant() for name, contestant in contestants.items()}
    times = interleaved(ready, device, rounds=settings.rounds)
    records: list[Record] = []
    for name, work in ready.items():
        with nullcontext() if name in _UNCOUNTED else FlopCounterMode(display=False) as counter:
            result = work()
        records.append(
            {
                "contestant": name,
                "ms": times[name],
                "speed-up": times[STOCK] / times[name],
                "over floor": times[name] / times[FLOOR] if FLOOR in times else None,
                "peak MiB": peaks[name] / 2**20 if name in peaks else None,
                "MFLOP an image": counter and counter.get_total_flops() / settings.batch_size / 1e6,
                "error": None if exact is None or result is None else relative_error(_flat(result), exact),
                "compile s": compiling[name] / 1e3 if name in compiling else None,
            }
        )
    return records


def _flat(pieces: Sequence[Tensor]) -> Tensor:
    return torch.cat([piece.reshape(-1) for piece in pieces])


def compare(problem: Problem, settings: argparse.Namespace) -> list[Record]:
    wide = problem.changed(nn.Module.double)._replace(noise=problem.noise.double())
    last = problem.changed(lambda networks: networks.to(memory_format=torch.channels_last))
    stateless = problem.changed(torch.func.replace_all_batch_norm_modules_)
    contestants: dict[str, Contestant] = {
        STOCK: partial(peers.stock, problem),
        "stock, channels-last": partial(peers.stock, last),
        "torch.func": partial(peers.torch_func, stateless),
    }
    if settings.device.type == "cuda":
        contestants["stock, CUDA graph"] = partial(peers.stock_as_a_cuda_graph, last)
    if problem.column is None and importlib.util.find_spec("curvlinops"):
        contestants["curvlinops"] = partial(peers.curvlinops, stateless)
    contestants |= {backend: partial(ours, problem, backend) for backend in settings.backends}
    if problem.column:
        contestants[FLOOR] = partial(floor, problem.networks[0], problem.networks[1], problem.noise, problem.column)
    return contest(contestants, settings, _flat(peers.stock(wide)()))


def whole_calls(problem: Problem, settings: argparse.Namespace) -> list[Record]:
    """Time the forward pass, the gradient and its mixed product together, as one call of ``mixed_hvp`` takes them."""
    G, D = problem.networks

    def by_hand() -> object:
        gradient = torch.autograd.grad(problem.loss(), list(D.parameters()), create_graph=True)
        return torch.autograd.grad(gradient, list(G.parameters()), [piece.detach() for piece in gradient])

    backends = [backend for backend in settings.backends if backend in ("autograd", "fast", "compiled")]
    calls = {backend: partial(curvgan.mixed_hvp, problem.loss, G, D, backend=backend) for backend in backends}
    times = interleaved({STOCK: by_hand, **calls}, settings.device, rounds=settings.rounds, warmup=2)
    return [{"contestant": name, "ms": ms, "speed-up": times[STOCK] / ms} for name, ms in times.items()]


def main(args: Sequence[str] | None = None) -> None:
    flags = parser(__doc__, cpu_batch=64, gpu_batch=128)
    flags.add_argument("--width", type=int, default=64, help="DCGAN's width")
    flags.add_argument("--backends", nargs="+", default=curvgan.BACKENDS, choices=curvgan.BACKENDS, help="to include")
    settings = flags.parse_args(args)
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    G, D = curvgan.models.dcgan(width=settings.width)
    G = G.to(settings.device)
    D = D.to(settings.device)
    noise = torch.randn(settings.batch_size, *G.latent_shape, device=settings.device)
    networks = nn.Sequential(OrderedDict(G=G, D=D))
    tables = {}
    for title, row, column in (("Vector on D", "G", "D"), ("Vector on G", "D", "G"), ("Whole Jacobian", None, None)):
        problem = Problem(networks, noise, row, column, torch.empty(0))
        gradient = torch.autograd.grad(problem.loss(), list(problem.parameters(column).values()))
        tables[title] = compare(problem._replace(vector=_flat(gradient)), settings)
    tables["Whole call of mixed_hvp"] = whole_calls(Problem(networks, noise, "G", "D", torch.empty(0)), settings)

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
