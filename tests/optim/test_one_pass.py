"""A consensus step frees its graph in its one product, unless somebody else may need that graph."""

import weakref

import pytest
import torch

import curvgan
from tests.helpers import oracles


def bilinear(loss_of):
    x, y = (torch.nn.Parameter(torch.randn(5, dtype=torch.float64)) for _ in range(2))
    game = curvgan.Game({"x": x, "y": y}, lambda *batch: loss_of(x, y, *batch), maximize="x")
    return game, torch.optim.SGD(game.parameters(), 0.1), x


class Twice(curvgan.optim.Consensus):
    def direction(self, point):
        return (super().direction(point) + super().direction(point)) / 2


@pytest.mark.parametrize(("method", "is_freed"), [(curvgan.optim.Consensus, True), (Twice, False)])
def test_only_the_method_itself_frees_the_graph(method, is_freed):
    saved, seen = [], []

    def loss(x, y):
        inner = x * 2
        inner.register_hook(lambda _: seen.append(saved[0]() is None))
        factor = torch.full_like(x, 3)
        saved.append(weakref.ref(factor.untyped_storage()))
        return (inner.sin() * factor * y).sum()

    game, base, _ = bilinear(loss)
    start, slope = oracles.weights(game), oracles.grad(game.loss(), game.parameters(), create_graph=True)
    expected = start - 0.1 * (oracles.field(game) + oracles.grad(slope @ slope / 2, game.parameters()))
    del slope
    saved.clear()
    method(game, base, gamma=1.0).step()
    assert seen[-1] == is_freed
    assert oracles.error(oracles.weights(game), expected) < 1e-12


def test_a_graph_from_before_the_step_is_left_whole():
    game, base, x = bilinear(lambda x, y, made: (made * y).sum())
    made = (x + 1).exp()
    curvgan.optim.Consensus(game, base).step(made)
    torch.testing.assert_close(torch.autograd.grad(made.sum(), x)[0], made.detach())
