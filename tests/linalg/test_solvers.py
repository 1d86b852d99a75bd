from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import curvgan
from curvgan import linalg
from curvgan.measure import peak_bytes
from tests.helpers import games, oracles
from tests.helpers.oracles import error

SOLVERS = {"cg": linalg.cg, "minres": linalg.minres, "gmres": partial(linalg.gmres, restart=4)}
every_solver = pytest.mark.parametrize("name", SOLVERS)


def system(name, size=40):
    A, eye = torch.randn(size, size, dtype=torch.float64) / size**0.5, torch.eye(size)
    signs = torch.where(torch.arange(size) % 2 == 0, 3, -3)
    return {"cg": eye + A @ A.T, "minres": signs * eye + (A + A.T) / 2, "gmres": eye + 0.7 * A}[name], A[0] * 5


@every_solver
@pytest.mark.parametrize("scale", [1e-200, 1.0, 1e200])
@pytest.mark.parametrize(("max_iter", "converges"), [(6, False), (None, True)])
def test_the_reported_residual_is_the_true_one(name, scale, max_iter, converges):
    A, b = system(name)
    solution = SOLVERS[name](lambda v: A @ v, b * scale, rtol=1e-9, max_iter=max_iter)
    true = float((A @ (solution.value / scale) - b).norm() / b.norm())
    assert solution.residual == pytest.approx(true, rel=1e-4)
    assert solution.converged is converges is (true <= 1e-9)
    assert solution.iterations == max_iter or (converges and solution.iterations < 100)


@every_solver
def test_a_start_and_a_preconditioner_save_iterations(name):
    A, b = system(name)
    scales = torch.logspace(0, 2, 40).double()
    A, solve = scales[:, None] * A * scales, partial(SOLVERS[name], rtol=1e-8, max_iter=150)
    exact, start = torch.linalg.solve(A, b), torch.ones_like(b)
    helped = solve(A, b, x0=start, preconditioner=linalg.diagonal(scales**-2))
    assert error(helped.value, exact) < 1e-5
    assert helped.iterations < solve(A, b, x0=start).iterations
    assert solve(A, b, x0=exact)[2:] == (True, 0)
    assert start.eq(1).all()


@every_solver
def test_failure_is_reported(name):
    (A, b), solve = system(name), SOLVERS[name]
    assert solve(A, 0 * b, x0=b)[1:] == (0, True, 0)
    assert not solve(A, b * torch.nan).converged
    assert not solve(A * torch.nan, b).converged
    assert not solve(0 * A, b).converged
    assert not solve(A.float(), b.float(), rtol=1e-12).converged  # below what float32 can hold
    singular = solve(torch.tensor([[1.0, 0], [0, 0]]), torch.tensor([3.0, 4]), max_iter=50)
    assert not singular.converged
    assert name == "cg" or singular.residual == pytest.approx(0.8)
    wrong_kind = solve(A.tril() + 9, b, max_iter=30)
    assert wrong_kind.residual == pytest.approx(error((A.tril() + 9) @ wrong_kind.value, b))


def test_gmres_needs_a_few_vectors_of_memory():
    b = torch.randn(100_000)
    A = linalg.diagonal(1 + torch.rand_like(b))
    assert peak_bytes(lambda: linalg.gmres(A, b, rtol=0, max_iter=30, restart=5), b.device) < 14 * b.nbytes


def test_conjugate_gradients_wait_once_an_iteration():
    class Reads(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.count += func is torch.ops.aten._local_scalar_dense.default
            return func(*args, **(kwargs or {}))

    with Reads() as reads:
        linalg.cg(*system("cg"), rtol=0, max_iter=10)
    assert reads.count == 10 + 2


def test_lanczos_finds_the_ends_of_the_spectrum():
    basis = torch.linalg.qr(torch.randn(200, 200).double()).Q
    values = torch.cat([torch.tensor([-5.0]), torch.linspace(0, 1, 198), torch.tensor([9.0])]).double()
    A = basis @ values.diag() @ basis.T
    ritz = linalg.lanczos(A, max_iter=20)
    assert ritz.values[[0, -1]].tolist() == pytest.approx([-5, 9])
    torch.testing.assert_close((A @ ritz.vectors - ritz.vectors * ritz.values).norm(dim=0), ritz.residuals)
    assert linalg.lanczos(linalg.identity(values)).values.tolist() == pytest.approx([1])


def test_a_formula_can_be_typed_as_it_is_printed():
    game, batch = games.general_sum()
    dense, (g, d) = oracles.dense_jacobian(game, *batch), oracles.slices(game).values()
    with game.linearize(*batch) as point:
        P, B, C, e = point.block("G", "G"), point.block("G", "D"), point.block("D", "G"), point.grad("D").abs()
        formula = 2.0 * linalg.identity(P) - B @ linalg.diagonal(e) @ C / 4 + (-P.T) * torch.tensor(3.0)
        expected = 2 * torch.eye(len(dense[g])) - dense[g, d] @ e.diag() @ dense[d, g] / 4 - 3 * dense[g, g].T
        assert error(formula.to_dense(), expected) < 1e-12
        assert error(formula.T.to_dense(), expected.T) < 1e-12
        assert error(point.grad("G", wrt="D"), oracles.grad(game.loss(*batch)["G"], game.parameters("D"))) < 1e-12
        assert point.unflatten(point.field())["D.3.bias"] == point.grad("D")[-1]


TWO, THREE = linalg.diagonal(torch.ones(2)), linalg.diagonal(torch.ones(3))


@pytest.mark.parametrize(
    ("message", "slip"),
    [
        ("linalg.identity", lambda: TWO + 1),
        ("cannot be added", lambda: TWO - THREE),
        ("cannot be composed", lambda: TWO @ THREE),
        ("Use @ for a product", lambda: TWO * torch.ones(2)),
        ("must be a flat tensor", lambda: linalg.diagonal(torch.eye(2))),
        ("must be 3 x 3", lambda: linalg.cg(TWO, torch.ones(3))),
        ("linalg.diagonal", lambda: linalg.cg(TWO, torch.ones(2), preconditioner=torch.ones(2))),
        ("x0 has shape", lambda: linalg.cg(TWO, torch.ones(2), x0=torch.ones(3))),
        ("returned shape", lambda: linalg.gmres(lambda v: v[:1], torch.ones(2))),
        ("rtol must be", lambda: linalg.minres(TWO, torch.ones(2), rtol=float("nan"))),
        ("max_iter must be", lambda: linalg.minres(TWO, torch.ones(2), max_iter=-1)),
        ("starting vector", lambda: linalg.lanczos(lambda v: v)),
        ("symmetric operator", lambda: linalg.lanczos(torch.ones(5, 5).tril())),
    ],
)
def test_slips_are_named(message, slip):
    with pytest.raises(curvgan.CurvganError, match=message):
        slip()


@pytest.mark.parametrize("name", ["product", "cg", "minres", "gmres"])
def test_a_vector_with_a_graph_keeps_it_to_any_order(name):
    root = torch.randn(4, 4, dtype=torch.float64)
    matrix = (root @ root.T if name in ("cg", "minres") else root) + 4 * torch.eye(4)
    A = curvgan.Operator(matrix.mv, matrix.T.mv, shape=(4, 4), dtype=torch.float64, device=matrix.device)

    def apply(v):
        return A @ v if name == "product" else getattr(curvgan.linalg, name)(A, v, rtol=1e-12).value

    v = torch.randn(4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(apply, v)
    assert torch.autograd.gradgradcheck(apply, v)
    assert not apply(v.detach()).requires_grad
