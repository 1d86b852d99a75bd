"""The consensus step of the two MLP families under ``jax.jit``. JAX is an optional peer, imported when it is used."""

import importlib
from collections.abc import Callable
from typing import Any

from torch import nn

from benchmarks.families import Family

FAMILIES = "ring", "pinn"


def consensus(name: str, family: Family, rate: float, gamma: float) -> Callable[[], Any]:
    """The step returns the new weights of G and of D."""
    jax = importlib.import_module("jax")
    weights = [[parameter.detach().numpy() for parameter in network.parameters()] for network in family[:2]]
    gates = [jax.numpy.tanh if nn.Tanh in map(type, network.modules()) else jax.nn.relu for network in family[:2]]
    first, second = (jax.numpy.asarray(tensor.numpy()) for tensor in family[2:])

    def run(weights: Any, player: int, x: Any) -> Any:
        own = weights[player]
        for place in range(0, len(own), 2):
            x = (gates[player](x) if place else x) @ own[place].T + own[place + 1]
        return x

    def loss(weights: Any, first: Any, second: Any) -> Any:
        if name == "ring":
            real = run(weights, 1, first)
            fake = run(weights, 1, run(weights, 0, second))
            return jax.nn.softplus(-real).mean() + jax.nn.softplus(fake).mean()
        bends = jax.vmap(lambda x: jax.hessian(lambda point: run(weights, 0, point)[0])(x).trace())(first)
        inside = run(weights, 1, first)[:, 0]
        edge = run(weights, 1, second)[:, 1]
        return (inside * (bends + 1)).mean() + (edge * run(weights, 0, second)[:, 0]).mean()

    @jax.jit
    def update(weights: Any, squares: Any, first: Any, second: Any) -> Any:
        slopes, pull = jax.vjp(lambda own: jax.grad(loss)(own, first, second), weights)
        field = [jax.tree.map(jax.numpy.negative, slopes[0]), slopes[1]]
        direction = jax.tree.map(lambda xi, h: xi + gamma * h, field, pull(slopes)[0])
        squares = jax.tree.map(lambda v, d: 0.99 * v + 0.01 * d * d, squares, direction)
        return jax.tree.map(lambda w, d, v: w - rate * d / (v**0.5 + 1e-8), weights, direction, squares), squares

    state = [weights, jax.tree.map(jax.numpy.zeros_like, weights)]

    def step() -> Any:
        state[:] = jax.block_until_ready(update(*state, first, second))
        return state[0]

    return step
