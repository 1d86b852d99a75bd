"""``mixed_hvp(create_graph=True)``, against closed forms and finite differences of the product itself."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import curvgan
from curvgan._game.differentiable import _shared_compilation
from tests.helpers import games, oracles
from tests.helpers.oracles import error

WITH_GRAPHS = "autograd", "fast", "compiled"


@pytest.mark.parametrize("backend", WITH_GRAPHS)
def test_the_closed_form(backend):
    x, y, v = (torch.tensor(value, dtype=torch.float64, requires_grad=True) for value in (2.0, 3.0, 0.5))
    for vector in ([v], None):
        (product,) = curvgan.mixed_hvp(lambda: x**3 * y**2, x, y, vector, create_graph=True, backend=backend)
        # The block is 6 x² y, and the default vector is 2 x³ y.
        expected = [12 * 2 * 3 * 0.5, 6 * 4 * 0.5, 6 * 4 * 3] if vector else [60 * 16 * 9, 24 * 32 * 3, 0]
        assert oracles.grad(product, [x, y, v]).tolist() == pytest.approx(expected)


def plain_size(G, D, real, z):
    loss = F.softplus(-D(real)).mean() + F.softplus(D(G(z))).mean()
    first = torch.autograd.grad(loss, list(D.parameters()), create_graph=True)
    return oracles.flat(torch.autograd.grad(first, list(G.parameters()), [g.detach() for g in first])).square().sum()


def size(G, D, real, z, **options):
    def loss():
        return F.softplus(-D(real)).mean() + F.softplus(D(G(z))).mean()

    return oracles.flat(curvgan.mixed_hvp(loss, G, D, create_graph=True, **options)).square().sum()


def slope_along(direction, tensors, function, step=1e-6):
    values = []
    for move in (step, -2 * step, step):
        oracles.shift(tensors, move * direction)
        values.append(function().item())
    return (values[0] - values[1]) / (2 * step)


@pytest.mark.parametrize("way", [*WITH_GRAPHS, "in a compiled function", "in fast_double_backward"])
def test_third_derivatives_through_batch_norm_reach_the_weights_and_the_batch(way):
    G, D, (real, z) = games.mini_pair()
    tensors = [*G.parameters(), *D.parameters(), z.requires_grad_()]
    function = {
        "in a compiled function": curvgan.compile(size, generate=False, strict=True),
        "in fast_double_backward": curvgan.fast_double_backward()(size),
    }.get(way, lambda *arguments: size(*arguments, backend=way))
    for _ in range(4 if "compiled" in way else 1):
        direction = torch.randn(sum(tensor.numel() for tensor in tensors)).double()
        value = function(G, D, real, z)
        found = oracles.flat(torch.autograd.grad(value, tensors)) @ direction
        assert error(value.detach(), plain_size(G, D, real, z)) < 1e-12
        assert found.item() == pytest.approx(
            slope_along(direction, tensors, lambda: plain_size(G, D, real, z)), rel=1e-6
        )
    if "compiled" in way:
        assert curvgan.explain(_shared_compilation() if way == "compiled" else function).compiled_calls


@pytest.mark.parametrize("compiles", [False, True])
def test_a_games_loss_may_penalise_the_product(compiles):
    G, D, batch = games.mini_pair()
    game = curvgan.Game({"G": G, "D": D}, lambda *batch: size(G, D, *batch), maximize="G")
    optimizer = curvgan.optim.Simultaneous(game, torch.optim.SGD(game.parameters(), 1e-3))
    if compiles:
        optimizer.compile(generate=False, strict=True)
    for _ in range(3):
        own = game.parameters("D")
        direction, start = torch.randn(sum(p.numel() for p in own)).double(), oracles.weights(game)
        expected = slope_along(direction, own, lambda: plain_size(G, D, *batch))
        optimizer.step(*batch)
        moved = (start - oracles.weights(game))[oracles.slices(game)["D"]]
        assert (moved @ direction).item() == pytest.approx(1e-3 * expected, rel=1e-5)


def test_a_flat_vector_keeps_its_graph_and_an_unused_parameter_gets_zeros():
    G, D, z = nn.Linear(2, 2).double(), nn.Linear(2, 1).double(), torch.randn(3, 2).double()
    G.unused = nn.Parameter(torch.ones(2).double())

    def product(vector):
        return oracles.flat(curvgan.mixed_hvp(lambda: D(G(z)).sin().sum(), G, D, vector, create_graph=True))

    vector = torch.randn(3).double().requires_grad_()
    assert torch.autograd.gradcheck(product, vector)
    assert product(vector)[-2:].tolist() == [0, 0]


def test_what_cannot_have_a_graph_is_refused_and_changes_nothing():
    G, D, batch = games.mini_pair()
    before = oracles.snapshot(G, D)
    for backend in ("func", "finite-difference"):
        with pytest.raises(curvgan.CurvganError, match="no graph to keep"):
            size(G, D, *batch, backend=backend)
    with pytest.raises(curvgan.CurvganError, match="not finite"):
        size(G, D, batch[0] * torch.nan, batch[1])
    assert oracles.same(before, oracles.snapshot(G, D))


def test_a_backward_that_has_only_one_derivative_raises_at_the_third():
    class Slope(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, g):
            ctx.save_for_backward(x, g)
            return 3 * x**2 * g

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx, v):
            x, g = ctx.saved_tensors
            return 6 * x * g * v, 3 * x**2 * v

    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x**3

        backward = staticmethod(lambda ctx, g: Slope.apply(*ctx.saved_tensors, g))

    x, y = (torch.tensor(value, dtype=torch.float64, requires_grad=True) for value in (2.0, 3.0))
    (product,) = curvgan.mixed_hvp(lambda: Cube.apply(x * y), x, y, [torch.ones_like(y)], create_graph=True)
    assert product.item() == 9 * 4 * 9
    with pytest.raises(curvgan.CurvganError, match="Slope"):
        torch.autograd.grad(product, x)
