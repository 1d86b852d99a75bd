"""Each thing that the doctor compares, once by curvgan and once in plain PyTorch."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from curvgan import optim
from curvgan._backends import BACKENDS
from curvgan._compiler.entry import compile as compiled
from curvgan._rules import fast_double_backward
from curvgan._tools.doctor.networks import Networks, flat

_RATE = 0.1
_GAMMA = 0.01
_SOLVE_RATE = 0.05
_SOLVE_RTOL = 1e-4
_MOST_ITERATIONS = 50
_EXACT = 2e-3
_DIFFERENCED = 2e-2
# These three relative errors are always allowed: for exact methods, finite differences and half precision.
_HALVED = 0.2

Call = Callable[[], Sequence[Tensor]]  # A call works on the networks with whatever weights they have at that time.
Work = Callable[[Networks], Call]
Base = Callable[[Sequence[Tensor]], torch.optim.Optimizer]

_SGD: Base = partial(torch.optim.SGD, lr=_RATE)
# With the usual eps, rounding would choose the sign of each entry whose gradient is zero.
_ADAM: Base = partial(torch.optim.Adam, lr=_RATE, betas=(0.5, 0.9), eps=1e-2)


class Task(NamedTuple):
    ours: Work
    plain: Work
    least_allowed: float = _EXACT
    is_compiled: bool = False
    drops: bool = False


def _plain_products(networks: Networks) -> Call:
    def call() -> list[Tensor]:
        G = list(networks.G.parameters())
        D = list(networks.D.parameters())
        gradient = flat(torch.autograd.grad(networks.loss(networks.real, networks.noise), D, create_graph=True))
        return [-flat(torch.autograd.grad(gradient, G, vector, retain_graph=True)) for vector in networks.vectors]

    return call


def _products(backend: str, networks: Networks) -> Call:
    def call() -> list[Tensor]:
        with networks.game.linearize(networks.real, networks.noise, backend=backend) as point:
            return [point.block("G", "D") @ vector for vector in networks.vectors]

    return call


def _under_autocast(work: Work, networks: Networks) -> Call:
    return torch.autocast(networks.device.type, torch.bfloat16)(work(networks))


def _moving(networks: Networks, step: Callable[[Tensor, Tensor], object]) -> Call:
    def call() -> list[Tensor]:
        before = networks.weights()
        step(networks.real, networks.noise)
        return [networks.weights() - before, *networks.statistics()]

    return call


def _plain_consensus(base: Base, networks: Networks) -> Call:
    parameters = networks.game.parameters()
    optimizer = base(networks.game.parameters())
    signs = [-1 for _ in networks.G.parameters()] + [1 for _ in networks.D.parameters()]

    def step(real: Tensor, noise: Tensor) -> None:
        gradients = torch.autograd.grad(networks.loss(real, noise), parameters, create_graph=True)
        corrections = torch.autograd.grad(flat(gradients).square().sum() / 2, parameters)
        for parameter, sign, gradient, correction in zip(parameters, signs, gradients, corrections, strict=True):
            parameter.grad = sign * gradient.detach() + _GAMMA * correction
        optimizer.step()

    return _moving(networks, step)


def _consensus(base: Base, networks: Networks, *, is_compiled: bool = True) -> Call:
    optimizer = optim.Consensus(networks.game, base(networks.game.parameters()), gamma=_GAMMA)
    if is_compiled:
        optimizer.compile()
    return _moving(networks, optimizer.step)


def _plain_competitive(networks: Networks) -> Call:
    """Take a step of competitive gradient descent in plain PyTorch. G's move is found by conjugate gradients."""
    G = list(networks.G.parameters())
    D = list(networks.D.parameters())

    def step(real: Tensor, noise: Tensor) -> None:
        gradients = torch.autograd.grad(_SOLVE_RATE * networks.loss(real, noise), G + D, create_graph=True)
        of_G = flat(gradients[: len(G)])
        of_D = flat(gradients[len(G) :])

        def to_G(vector: Tensor) -> Tensor:
            return flat(torch.autograd.grad(of_D, G, vector, retain_graph=True))

        def to_D(vector: Tensor) -> Tensor:
            return flat(torch.autograd.grad(of_G, D, vector, retain_graph=True))

        move_G = _solution(lambda vector: vector + to_G(to_D(vector)), of_G.detach() - to_G(of_D.detach()))
        move_D = -of_D.detach() - to_D(move_G)
        with torch.no_grad():
            for parameter, move in zip(G + D, flat([move_G, move_D]).split([p.numel() for p in G + D]), strict=True):
                parameter.add_(move.view_as(parameter))

    return _moving(networks, step)


def _solution(apply: Callable[[Tensor], Tensor], right_side: Tensor) -> Tensor:
    found = torch.zeros_like(right_side)
    residual = right_side
    direction = right_side
    for _ in range(_MOST_ITERATIONS):
        if residual.norm() <= _SOLVE_RTOL * right_side.norm():
            break
        image = apply(direction)
        square = residual @ residual
        length = square / (direction @ image)
        found = found + length * direction
        residual = residual - length * image
        direction = residual + (residual @ residual) / square * direction
    return found


def _competitive(networks: Networks) -> Call:
    optimizer = optim.CGD(networks.game, lr=_SOLVE_RATE, rtol=_SOLVE_RTOL, max_iter=_MOST_ITERATIONS)
    optimizer.compile()
    return _moving(networks, optimizer.step)


def _penalty(wrap: Callable[[Callable[..., Tensor]], Callable[..., Tensor]], networks: Networks) -> Call:
    loss = wrap(networks.penalised)

    def call() -> list[Tensor]:
        value = loss(networks.real, networks.real.tanh())
        return [flat(torch.autograd.grad(value, list(networks.D.parameters()))), value.detach(), *networks.statistics()]

    return call


def _plain_penalty(networks: Networks) -> Call:
    return _penalty(lambda loss: loss, networks)


def _penalty_of_a_compiled_module(networks: Networks) -> Call:
    compiled(networks.D)
    return _plain_penalty(networks)


def tasks() -> dict[str, Task]:
    step = partial(_consensus, _SGD)
    plain_step = partial(_plain_consensus, _SGD)
    products = {
        f"products, {backend}": Task(
            partial(_products, backend),
            _plain_products,
            _DIFFERENCED if backend == "finite-difference" else _EXACT,
            is_compiled=backend == "compiled",
        )
        for backend in BACKENDS
    }
    return products | {
        "products under autocast": Task(partial(_under_autocast, partial(_products, "fast")), _plain_products, _HALVED),
        "step": Task(partial(_consensus, _SGD, is_compiled=False), plain_step),
        "penalty": Task(partial(_penalty, fast_double_backward()), _plain_penalty),
        "step, compiled": Task(step, plain_step, is_compiled=True),
        "step with dropout, compiled": Task(step, plain_step, is_compiled=True, drops=True),
        "step under autocast, compiled": Task(partial(_under_autocast, step), plain_step, _HALVED, is_compiled=True),
        "step of Adam, compiled": Task(partial(_consensus, _ADAM), partial(_plain_consensus, _ADAM), is_compiled=True),
        "step with a solve, compiled": Task(_competitive, _plain_competitive, is_compiled=True),
        "penalty, compiled": Task(partial(_penalty, compiled), _plain_penalty, is_compiled=True),
        "module, compiled": Task(_penalty_of_a_compiled_module, _plain_penalty, is_compiled=True),
    }
