import numpy as np
import pytest
import torch

import curvgan
from curvgan import analysis
from tests.helpers import games, oracles


def quadratic(P, B, Q):
    """At the origin of x P x / 2 + x B y - y Q y / 2."""
    x, y = (torch.zeros(len(m), dtype=P.dtype, requires_grad=True) for m in (P, Q))
    return curvgan.Game({"x": x, "y": y}, lambda: x @ P @ x / 2 + x @ B @ y - y @ Q @ y / 2, maximize="y").linearize()


def large(dtype=torch.float64, least=1.0, side=310):
    P = torch.linspace(2, 3, side, dtype=dtype).diag()
    P[0, 0], P[1, 1] = least, 9
    B = torch.randn(side, side, dtype=dtype) / side
    B[2, 2] = 7
    Q = torch.linspace(1, 2, side, dtype=dtype).diag()
    Q[0, 0] = 0.5
    return quadratic(P, B, Q), torch.cat([torch.cat([P, B], 1), torch.cat([-B.T, Q], 1)]).double().numpy()


@pytest.mark.parametrize(("dtype", "rtol"), [(torch.float64, 1e-8), (torch.float32, 1e-3)])
def test_arpack_matches_the_dense_spectrum(dtype, rtol):
    point, dense = large(dtype)
    expected = sorted(np.linalg.eigvals(dense), key=lambda value: (-abs(value), -value.imag))[:3]
    found = analysis.eigenvalues(point.jacobian(), k=3)
    assert found.dtype == np.complex128
    np.testing.assert_allclose(found, expected, rtol=rtol)
    np.testing.assert_allclose(analysis.eigenvalues(point.block("x", "x"), k=1, which="SR", symmetric=True), 1, rtol)


def test_a_step_size_is_exact_only_from_the_whole_spectrum():
    def limit(f):
        return analysis.stable_step_size(games.scalar_game(f).linearize().jacobian())

    assert limit(lambda x, y: x**2 / 2 + 2 * x * y - y**2 / 2) == analysis.StepSize(pytest.approx(0.4), True)
    assert limit(lambda x, y: x * y) == analysis.StepSize(0, True)
    point, dense = large()
    values, bound = np.linalg.eigvals(dense), analysis.stable_step_size(point.jacobian(), k=3)
    assert bound.value == pytest.approx(min(2 * values.real / abs(values) ** 2))
    assert not bound.exact
    assert "upper bound" in str(bound)


@pytest.mark.parametrize(
    ("f", "nash", "minimax"),
    [
        (lambda x, y: x**2 + x * y - y**2, "yes", "yes"),
        (lambda x, y: -3 * x**2 - y**2 + 4 * x * y, "no", "yes"),
        (lambda x, y: 3 * x**2 + y**2 + 4 * x * y, "no", "no"),
        (lambda x, y: -(x**2) - y**2 + x * y, "no", "no"),
        (lambda x, y: -((x - y) ** 2), "no", "undetermined"),
        (lambda x, y: x * y, "undetermined", "undetermined"),
        (lambda x, y: x**2 + x * y - y**2 + x, "no", "no"),
    ],
)
def test_verdicts(f, nash, minimax):
    point = games.scalar_game(f, 0.0, 0.0).linearize()
    assert (analysis.is_local_nash(point).answer, analysis.is_local_minimax(point).answer) == (nash, minimax)


@pytest.mark.parametrize(("least", "answer"), [(1.0, "yes"), (0.0, "undetermined"), (-0.5, "no")])
def test_verdicts_beyond_dense_sizes(least, answer):
    assert analysis.is_local_nash(large(least=least)[0]).answer == answer


def test_operators_average_over_batches():
    game, (x,) = games.three_players()
    batches = x, torch.randn_like(x)
    expected = sum(oracles.dense_jacobian(game, batch) for batch in batches) / 2
    mean = analysis.average(game.linearize(batch).jacobian() for batch in batches)
    assert oracles.error(mean.to_dense(), expected) < 1e-12
    assert oracles.error(mean.T.to_dense(), expected.T) < 1e-12


def test_the_path_angle_tells_rotation_from_attraction():
    start, end = torch.tensor([1.0, 2.0]).double(), torch.zeros(2).double()
    for f, cosines in ((lambda x, y: x * y, [0, 0, 0]), (lambda x, y: x**2 - y**2, [-1, 0, 1])):
        game = games.scalar_game(f, 5.0, 6.0)
        path = analysis.path_angle(game, start, list(end), positions=[0, 1, 1.5])
        np.testing.assert_allclose(path.cosines, cosines, atol=1e-12)
        assert analysis.weights(game).tolist() == [5, 6]
    np.testing.assert_allclose(path.norms, [20**0.5, 0, 5**0.5])


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("square operator", lambda point: analysis.eigenvalues(point.block("G", "D"))),
        ("k must be", lambda point: analysis.eigenvalues(point.jacobian(), k=0)),
        ("Unknown which", lambda point: analysis.eigenvalues(point.jacobian(), which="big")),
        ("not symmetric", lambda point: analysis.eigenvalues(point.jacobian(), symmetric=True)),
        ("one shape", lambda point: analysis.average([point.jacobian(), point.block("G", "G")])),
        ("three values", lambda point: bool(analysis.is_local_nash(point))),
        ("did not converge", lambda _: analysis.eigenvalues(large()[0].jacobian(), which="SI", max_restarts=1)),
    ],
)
def test_bad_requests_are_refused(message, call):
    game, batch = games.zero_sum()
    with pytest.raises(curvgan.CurvganError, match=message):
        call(game.linearize(*batch))


@pytest.mark.parametrize("tolerance", [float("nan"), -1, "1e-5"])
@pytest.mark.parametrize("verdict", [analysis.is_local_nash, analysis.is_local_minimax])
def test_a_tolerance_that_would_pass_anything_is_refused(verdict, tolerance):
    with pytest.raises(curvgan.CurvganError, match="gradient_tol must be"):
        verdict(games.scalar_game(lambda x, y: x**2 - y**2).linearize(), gradient_tol=tolerance)


def hidden_edges(left):
    """The twenty largest eigenvalues are real and positive. Far below them lie ``left`` and 16 +- 102i."""
    P, Q = torch.linspace(1, 50, 200).double().diag(), torch.linspace(1, 50, 200).double().diag()
    P[:20, :20], B = torch.linspace(300, 400, 20).diag(), torch.zeros_like(P)
    P[20, 20], P[21, 21], Q[21, 21], B[21, 21] = left, 16, 16, 102
    return quadratic(P, B, Q)


def test_the_step_size_heeds_the_left_edge_and_the_fastest_rotation():
    assert analysis.stable_step_size(hidden_edges(-78).jacobian()) == analysis.StepSize(0, True)
    assert analysis.stable_step_size(hidden_edges(1).jacobian()).value == pytest.approx(32 / (16**2 + 102**2), rel=1e-3)


def with_spectrum(blocks, side, *, is_symmetric, dtype=torch.float64):
    """A matrix with these blocks and a cluster of small eigenvalues, in a random basis."""
    rest = torch.linspace(0.01, 0.5, side - sum(map(len, blocks))).diag()
    basis = torch.linalg.qr(torch.randn(side, side, dtype=torch.float64)).Q
    basis = basis if is_symmetric else basis + 0.01 * torch.randn_like(basis)
    matrix = (basis @ torch.block_diag(*map(torch.tensor, blocks), rest).double() @ basis.inverse()).to(dtype)
    options = {"shape": matrix.shape, "dtype": dtype, "device": matrix.device, "is_symmetric": is_symmetric}
    return matrix, curvgan.Operator(matrix.mv, matrix.T.mv, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("side", [40, 320])
@pytest.mark.parametrize(("which", "expected"), [("LM", [3] * 5 + [-2] * 3), ("SR", [-2] * 4 + [-1] * 2)])
@pytest.mark.parametrize("is_symmetric", [False, True])
def test_a_repeated_eigenvalue_comes_as_often_as_it_occurs(is_symmetric, which, expected, side, dtype):
    blocks = [[[value]] for value in [3.0] * 5 + [-2.0] * 4 + [1.9, 1.8, 1.7] + [-1.0] * 3 + [-0.9, -0.8]]
    matrix, operator = with_spectrum(blocks, side, is_symmetric=is_symmetric, dtype=dtype)
    values, vectors = curvgan.analysis.eigenvalues(operator, k=len(expected), which=which, vectors=True)
    assert values == pytest.approx(expected, abs=1e-3)
    assert torch.linalg.svdvals(vectors).min() > 1e-2
    assert (matrix.to(vectors) @ vectors - vectors * torch.tensor(expected)).abs().max() < 1e-3


@pytest.mark.parametrize("side", [40, 320])
@pytest.mark.parametrize("k", range(1, 8))
def test_a_conjugate_pair_is_never_cut(k, side):
    blocks = [[[2.0, 2.0], [-2.0, 2.0]]] * 2 + [[[2.5]], [[0.0, 2.0], [-2.0, 0.0]], [[1.5]]]
    _, operator = with_spectrum(blocks, side, is_symmetric=False)
    expected = [2 + 2j, 2 - 2j, 2 + 2j, 2 - 2j, 2.5, 2j, -2j][: k + (k in (1, 3, 6))]
    assert curvgan.analysis.eigenvalues(operator, k=k) == pytest.approx(expected, abs=1e-7)


def test_a_linear_layer_has_each_eigenvalue_once_for_each_output():
    layer, x = torch.nn.Linear(40, 10, bias=False), torch.randn(200, 40)
    values = curvgan.analysis.eigenvalues(curvgan.hessian(lambda: layer(x).square().sum() / 2, layer), k=12)
    first, second = torch.linalg.svdvals(x)[:2].square().tolist()
    assert values == pytest.approx([first] * 10 + [second] * 2, rel=1e-3)
