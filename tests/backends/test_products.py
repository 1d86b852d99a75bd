from itertools import product

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import curvgan
from tests.helpers import games, oracles
from tests.helpers.oracles import EXACT, error, flat

TOLERANCE = dict.fromkeys(EXACT, 1e-10) | {"finite-difference": 1e-6}


@pytest.mark.parametrize("backend", TOLERANCE)
@pytest.mark.parametrize("build", games.MINIATURES)
def test_every_operator_matches_the_dense_jacobian(build, backend):
    game, batch = build(backend)
    dense, spans, field = oracles.dense_jacobian(game, *batch), oracles.slices(game), oracles.field(game, *batch)
    off_diagonal = dense.clone()
    for span in spans.values():
        off_diagonal[span, span] = 0
    with game.linearize(*batch) as point:
        assert error(point.field(), field) < 1e-12
        pairs = [(point.jacobian(), dense), (point.jacobian(off_diagonal=True), off_diagonal)]
        pairs += [(point.block(i, j), dense[spans[i], spans[j]]) for i, j in product(spans, repeat=2)]
        for operator, matrix in pairs:
            assert operator.shape == matrix.shape
            v, u = (torch.randn(size, dtype=torch.float64) for size in reversed(matrix.shape))
            assert error(operator @ v, matrix @ v) < TOLERANCE[backend]
            assert error(operator.T @ u, matrix.T @ u) < TOLERANCE[backend]
        for player, span in spans.items():
            assert error(point.grad(player), field[span]) < 1e-12


def test_the_dense_oracle_matches_finite_differences():
    game, batch = games.general_sum()
    dense, v = oracles.dense_jacobian(game, *batch), torch.randn_like(oracles.weights(game))
    oracles.shift(game.parameters(), 1e-6 * v)
    ahead = oracles.field(game, *batch)
    oracles.shift(game.parameters(), -2e-6 * v)
    assert error(dense @ v, (ahead - oracles.field(game, *batch)) / 2e-6) < 1e-7


def test_signs_follow_the_closed_form():
    with games.scalar_game(lambda x, y: 3 * x * y + x**2 - 4 * y**2).linearize() as point:
        assert point.losses == {"x": 0.0, "y": 0.0}
        assert point.field().tolist() == [5, 5]
        assert point.jacobian().to_dense().tolist() == [[2, 3], [-3, 8]]


@pytest.mark.parametrize("pair", [curvgan.models.dcgan, curvgan.models.dcgan_plain, curvgan.models.small])
def test_built_in_pairs_match_stock_autograd(pair):
    G, D = (network.double() for network in pair())
    z = torch.randn(2, *G.latent_shape, dtype=torch.float64)

    def loss():
        return F.softplus(D(G(z))).mean()

    for row, column in ((G, D), (D, G)):
        gradient = oracles.grad(loss(), list(column.parameters()), create_graph=True)
        expected = oracles.grad(gradient @ gradient.detach(), list(row.parameters()))
        for backend in EXACT:
            assert error(flat(curvgan.mixed_hvp(loss, row, column, backend=backend)), expected) < 1e-10


def test_finite_differences_in_float32_on_a_quarter_million_gates():
    G, D = curvgan.models.dcgan(size=32, width=16)
    z, gates = torch.randn(24, *G.latent_shape), []
    for module in (*G.modules(), *D.modules()):
        if isinstance(module, nn.ReLU | nn.LeakyReLU):
            module.register_forward_hook(lambda _, __, y: gates.append(y.numel()))
    D(G(z))
    assert sum(gates) >= 250_000
    for row, column in ((G, D), (D, G)):
        found, exact = (
            flat(curvgan.mixed_hvp(lambda: F.softplus(D(G(z))).mean(), row, column, backend=backend))
            for backend in ("finite-difference", "autograd")
        )
        assert error(found, exact) < 1e-2


def test_a_chosen_step_is_used():
    game = games.scalar_game(lambda x, y: x * y**3, backend=curvgan.FiniteDifference(step=0.5))
    with game.linearize() as point:
        assert point.block("x", "y").to_dense().item() == pytest.approx(3 + 0.5**2)


@pytest.mark.parametrize("vector_on", ["D", "G"])
def test_convolution_work_is_at_the_floor(vector_on):
    G, D = curvgan.models.dcgan()
    z = torch.randn(2, *G.latent_shape)
    game = curvgan.Game({"G": G, "D": D}, lambda: F.softplus(D(G(z))).mean(), maximize="G")
    megaflops = {}
    for backend in ("fast", "autograd"):
        with game.linearize(backend=backend) as point:
            block, v = point.block("G" if vector_on == "D" else "D", vector_on), point.grad(vector_on)
            megaflops[backend] = oracles.convolution_flops(lambda block=block, v=v: block @ v) / 2e6
    assert megaflops["fast"] <= 1250
    assert round(megaflops["autograd"]) == {"D": 1442, "G": 1658}[vector_on]


@pytest.mark.parametrize("backend", TOLERANCE)
def test_the_loss_runs_once_for_any_number_of_products(backend):
    game, batch = games.zero_sum(backend)
    calls = []
    games.modules(game)[0].register_forward_hook(lambda *_: calls.append(1))
    with game.linearize(*batch) as point:
        first, second = (point.jacobian() @ point.field() for _ in range(2))
    assert len(calls) == 1
    assert torch.equal(first, second)


def test_mixed_hvp_takes_every_form_of_vector():
    G, D, (_, z) = games.mini_pair()
    D[1].bias.requires_grad_(False)
    G.to(memory_format=torch.channels_last), D.to(memory_format=torch.channels_last)
    trainable = [p for p in D.parameters() if p.requires_grad]
    parts = [torch.randn_like(p) for p in trainable]

    def loss():
        return D(G(z)).sigmoid().mean()

    expected = oracles.grad(oracles.grad(loss(), trainable, create_graph=True) @ flat(parts), list(G.parameters()))
    for vector in (parts, flat(parts), iter(parts), [*parts[:2], None, *parts[2:]]):
        result = curvgan.mixed_hvp(loss, G, D, vector)
        assert [r.shape for r in result] == [p.shape for p in G.parameters()]
        assert error(flat(result), expected) < 1e-10


def test_operators_convert_to_dense_and_scipy():
    game, batch = games.three_players()
    spans = oracles.slices(game)
    matrix = oracles.dense_jacobian(game, *batch)[spans["A"], spans["B"]]
    with game.linearize(*batch) as point:
        block = point.block("A", "B")
        assert error(block.to_dense(), matrix) < 1e-12
        assert error(block.T.to_dense(), matrix.T) < 1e-12
        v, u = np.arange(matrix.shape[1]) * (1 + 2j), np.ones(len(matrix))
        np.testing.assert_allclose(block.to_scipy() @ v, matrix.numpy() @ v)
        np.testing.assert_allclose(block.to_scipy().T @ u, matrix.numpy().T @ u, atol=1e-14)


def test_aux_comes_back_detached():
    game = games.scalar_game(lambda x, y: (x * y, {"sum": x + y, "note": "text"}))
    with game.linearize() as point:
        assert point.aux == {"sum": 2.0, "note": "text"}
        assert not point.aux["sum"].requires_grad


@pytest.mark.parametrize("outer", [torch.no_grad, torch.inference_mode])
def test_the_callers_grad_mode_does_not_matter(outer):
    game = games.scalar_game(lambda x, y: x * y**2)
    with outer(), game.linearize() as point:
        assert point.block("x", "y").to_dense().item() == 2


@pytest.mark.cuda
@pytest.mark.parametrize("backend", TOLERANCE)
@pytest.mark.parametrize("build", games.MINIATURES)
def test_products_on_a_gpu(build, backend):
    game, batch = build(backend, device="cuda")
    dense = oracles.dense_jacobian(game, *batch)
    with game.linearize(*batch) as point:
        v = point.field()
        assert error(point.jacobian() @ v, dense @ v) < TOLERANCE[backend]
        assert error(point.jacobian().T @ v, dense.T @ v) < TOLERANCE[backend]
