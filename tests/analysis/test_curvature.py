"""Hessians of one network, traces, densities and eigenvectors, against dense matrices."""

import copy
import csv
import io

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.stats import wasserstein_distance
from torch import nn

import curvgan
from curvgan import analysis
from curvgan.analysis import _density
from tests.helpers import compiling, games, oracles


def classifier():
    layers = nn.Conv2d(1, 2, 3), nn.Tanh(), nn.Flatten(), nn.Linear(8, 3)
    return nn.Sequential(*layers).double(), torch.randn(7, 1, 4, 4).double(), torch.randint(3, (7,))


def dense_hessian(loss, parameters):
    flat = torch.cat([g.flatten() for g in torch.autograd.grad(loss, parameters, create_graph=True)])
    rows = (torch.autograd.grad(entry, parameters, retain_graph=True, materialize_grads=True) for entry in flat)
    return torch.stack([torch.cat([part.flatten() for part in row]) for row in rows])


def operator_of(matrix):
    return curvgan.Operator(matrix.mv, matrix.T.mv, shape=tuple(matrix.shape), dtype=matrix.dtype, device=matrix.device)


def with_eigenvalues(values):
    basis = torch.linalg.qr(torch.randn(len(values), len(values), dtype=values.dtype)).Q
    return basis @ values.diag() @ basis.T


@pytest.mark.parametrize("backend", curvgan.BACKENDS)
def test_a_hessian_is_the_dense_one(backend, monkeypatch):
    compiling.without_machine_code(monkeypatch)
    net, x, y = classifier()
    loss = F.cross_entropy(net(x), y)
    with curvgan.hessian(lambda: F.cross_entropy(net(x), y), net, backend=backend) as hessian:
        assert oracles.error(hessian.to_dense(), dense_hessian(loss, list(net.parameters()))) < 1e-6
        gradient = hessian.unflatten(hessian.gradient())
    assert list(gradient) == [name for name, _ in net.named_parameters()]
    torch.testing.assert_close(tuple(gradient.values()), torch.autograd.grad(loss, list(net.parameters())))
    assert net.training
    assert all(parameter.grad is None for parameter in net.parameters())


def test_uneven_microbatches_give_the_curvature_of_the_whole_data_set():
    net, x, y = classifier()
    net[0].bias.requires_grad_(False)
    dense = dense_hessian(F.cross_entropy(net(x), y), [p for p in net.parameters() if p.requires_grad])
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), batch_size=3)
    hessian = curvgan.hessian(lambda x, y: F.cross_entropy(net(x), y), net, curvgan.Microbatches(loader))
    assert oracles.error(hessian.to_dense(), dense) < 1e-12
    assert analysis.trace(hessian, 4).value == pytest.approx(analysis.trace(operator_of(dense), 4).value)
    assert analysis.density(hessian, 1, 30).nodes[-1] == pytest.approx(torch.linalg.eigvalsh(dense)[-1].item())


def test_a_trace_and_its_layers_lie_within_their_errors():
    net, x, y = classifier()
    dense = dense_hessian(F.cross_entropy(net(x), y), list(net.parameters()))
    state = torch.get_rng_state()
    found = analysis.trace(curvgan.hessian(lambda: F.cross_entropy(net(x), y), net), probes=1600)
    assert torch.equal(state, torch.get_rng_state())
    # With random signs, the variance of one probe is twice the sum of the squares off the diagonal.
    variance = 2 * (dense.square().sum() - dense.diag().square().sum())
    assert found.error == pytest.approx((variance / 1600).sqrt().item(), rel=0.2)
    assert abs(found.value - dense.trace()) < 3 * found.error
    assert [(name, own.size) for name, own in found.layers.items()] == [("0", 20), ("3", 27)]
    for own, block in zip(found.layers.values(), dense.diag().split([20, 27]), strict=True):
        assert abs(own.value - block.sum()) < 3 * own.error < 0.3 * block.sum()
    rows = list(csv.DictReader(io.StringIO(found.to_csv())))
    assert float(rows[-1]["trace"]) == found.value == pytest.approx(sum(float(row["trace"]) for row in rows[:-1]))


def test_a_diagonal_has_an_exact_trace_also_in_half_precision():
    found = analysis.trace(curvgan.linalg.diagonal(torch.full((100_000,), 3.0, dtype=torch.float16)), 2)
    assert (found.value, found.error) == (300_000, 0)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("basis_entries", [0, 1 << 20])
def test_a_density_has_the_bulk_and_the_outliers(dtype, basis_entries, monkeypatch):
    monkeypatch.setattr(_density, "_BASIS_ENTRIES", basis_entries)
    values = torch.cat([0.3 * torch.randn(397), torch.tensor([-4.0, 9.0, 30.0])]).to(dtype)
    found = analysis.density(operator_of(with_eigenvalues(values)), probes=32, steps=48)
    assert found.weights.sum() == pytest.approx(1)
    assert (found.nodes[0], found.nodes[-1]) == pytest.approx((-4, 30), rel=1e-4)
    assert found.weights[found.nodes > 20].sum() == pytest.approx(1 / 400, rel=0.6)
    assert wasserstein_distance(found.nodes, values, found.weights) < 0.05
    places, heights = found.curve()
    assert heights.sum() * (places[1] - places[0]) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("entries", [[0.0] * 4, [2.0] * 4, [-1.0, 5.0, 5.0, 5.0], [1e-30, 2e-30, 3e-30, 4e-30]])
def test_a_small_diagonal_has_an_exact_density(entries):
    found = analysis.density(curvgan.linalg.diagonal(torch.tensor(entries)), probes=1)
    values, counts = np.unique(entries, return_counts=True)
    np.testing.assert_allclose(found.nodes, values, rtol=1e-5)
    np.testing.assert_allclose(found.weights, counts / 4, rtol=1e-5)
    assert found.figure().png()


def test_a_game_has_the_densities_of_its_two_parts():
    game, batch = games.three_players()
    dense = oracles.dense_jacobian(game, *batch)
    found = analysis.game_density(game.linearize(*batch).jacobian(), probes=1, steps=len(dense))
    many = analysis.game_density(operator_of(dense), probes=200)
    parts = {"symmetric": (dense + dense.T) / 2, "rotation": 1j * (dense - dense.T) / 2}
    for name, part in parts.items():
        values, own, averaged = torch.linalg.eigvalsh(part).numpy(), getattr(found, name), getattr(many, name)
        assert own.nodes[[0, -1]] == pytest.approx(values[[0, -1]])
        assert wasserstein_distance(averaged.nodes, values, averaged.weights) < 0.08 * values.std()


@pytest.mark.parametrize("side", [12, 320])
@pytest.mark.parametrize("symmetric", [True, False])
def test_eigenvectors_belong_to_their_values(side, symmetric):
    matrix = torch.randn(side, side, dtype=torch.float64)
    matrix = matrix + matrix.T if symmetric else matrix
    values, vectors = analysis.eigenvalues(operator_of(matrix), k=3, symmetric=symmetric, vectors=True)
    count = 3 + (values[2].imag > 0)
    assert abs(values) == pytest.approx(sorted(torch.linalg.eigvals(matrix).abs().tolist(), reverse=True)[:count])
    assert vectors.is_complex() != symmetric
    vectors = vectors.to(torch.complex128)
    torch.testing.assert_close(matrix.to(vectors) @ vectors, vectors * torch.from_numpy(values))
    torch.testing.assert_close(vectors.norm(dim=0), torch.ones(count).double())


def test_a_hessian_advances_buffers_as_one_plain_call():
    net, x = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Tanh()), torch.randn(5, 2)
    twin = copy.deepcopy(net)
    twin(x)
    analysis.trace(curvgan.hessian(lambda: net(x).sum(), net), 3)
    torch.testing.assert_close(net.state_dict(), twin.state_dict())


def test_a_hessian_of_a_network_that_the_loss_ignores_warns():
    net, x, _ = classifier()
    with pytest.warns(curvgan.CurvganWarning, match="never calls"):
        curvgan.hessian(lambda: net(x).sum(), copy.deepcopy(net))


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("game_density", lambda point: analysis.density(point.jacobian())),
        ("square operator", lambda point: analysis.trace(point.block("G", "D"))),
        ("probes must be", lambda point: analysis.trace(point.jacobian(), probes=0)),
        ("steps must be", lambda point: analysis.density(point.block("G", "G"), steps=10**9)),
        ("Unknown which", lambda point: analysis.spectrum(point, which="big")),
        ("not finite", lambda _: analysis.density(curvgan.linalg.diagonal(torch.full((3,), torch.nan)))),
        ("not finite", lambda _: analysis.trace(curvgan.linalg.diagonal(torch.full((3,), torch.inf)))),
        ("function first", lambda _: curvgan.hessian(nn.Linear(1, 1), lambda: 0)),
        ("not a scalar", lambda _: curvgan.hessian((net := nn.Linear(2, 2)), net, torch.ones(2))),
    ],
)
def test_bad_requests_are_refused(message, call):
    game, batch = games.zero_sum()
    with pytest.raises(curvgan.CurvganError, match=message):
        call(game.linearize(*batch))
