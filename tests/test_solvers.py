import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from curvgan.linalg._solvers import conjugate_gradients
from curvgan.linalg._solvers import restarted_gmres as gmres
from curvgan.measure import peak_bytes


def system(symmetric, size=40):
    A = torch.randn(size, size, dtype=torch.float64) / size**0.5
    return torch.eye(size) + (A @ A.T if symmetric else 0.7 * A), torch.randn(size, dtype=torch.float64)


def solve(symmetric, A, b, **options):
    if symmetric:
        return conjugate_gradients(A.__matmul__, b, **options)
    return gmres(A.__matmul__, b, restart=4, **options)


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("scale", [1e-200, 1.0, 1e200])
@pytest.mark.parametrize(("max_iter", "converges"), [(6, False), (300, True)])
def test_the_reported_residual_is_the_true_one(symmetric, scale, max_iter, converges):
    A, b = system(symmetric)
    solution = solve(symmetric, A, b * scale, rtol=1e-9, max_iter=max_iter)
    true = float((A @ (solution.value / scale) - b).norm() / b.norm())
    assert solution.residual == pytest.approx(true, rel=1e-4)
    assert solution.converged is converges is (true <= 1e-9)
    assert converges or solution.iterations == max_iter


@pytest.mark.parametrize("symmetric", [True, False])
def test_a_zero_right_hand_side_costs_nothing(symmetric):
    A, b = system(symmetric)
    value, *rest = solve(symmetric, A, 0 * b, rtol=1e-3, max_iter=5)
    assert (value.any().item(), *rest) == (False, 0, True, 0)


def test_gmres_reports_a_singular_system():
    solution = solve(False, torch.tensor([[1.0, 0], [0, 0]]), torch.tensor([3.0, 4]), rtol=1e-3, max_iter=50)
    assert (solution.converged, solution.residual) == (False, pytest.approx(0.8))


def test_gmres_needs_a_few_vectors_of_memory():
    b = torch.randn(100_000)
    diagonal = 1 + torch.rand_like(b)
    assert peak_bytes(lambda: gmres(diagonal.mul, b, rtol=0, max_iter=30, restart=5), b.device) < 12 * b.nbytes


def test_conjugate_gradients_wait_once_an_iteration():
    class Reads(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.count += func is torch.ops.aten._local_scalar_dense.default
            return func(*args, **(kwargs or {}))

    with Reads() as reads:
        solve(True, *system(True), rtol=0, max_iter=10)
    assert reads.count == 11
